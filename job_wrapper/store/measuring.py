"""Working out a run's metrics when it has ended, and storing them with it."""

import contextlib
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from job_wrapper.formats.reader import LARGEST_FILE, Report
from job_wrapper.formats.scanner import LogScanner
from job_wrapper.masking.searching import contains
from job_wrapper.record import layout
from job_wrapper.record.case import Case
from job_wrapper.record.files import chunks_of
from job_wrapper.store.recorder import Recorder

WORKLOAD_STARTS = "### Starting entrypoint ###"

# A cancel leaves seconds, and a MiB of plain JSON can take one.
_MOST_BYTES_IN_A_HURRY = 1 << 20
_LOG_SECONDS_IN_A_HURRY = 0.5
_NOT_SCANNED = "There was no time to read the results that were printed."


def measure(
    recorder: Recorder,
    printed: Sequence[Report] | None,
    cases: Sequence[Case],
    gaps: Iterable[str] = (),
    *,
    in_a_hurry: bool = False,
) -> None:
    """The results files are in the record by now, masked. `gaps` say which are missing.

    `printed` is None if there was no time to scan the output.
    """
    missing = list(gaps)
    files = list(_results_files(recorder, missing, in_a_hurry))
    if not (files or printed or cases or missing or printed is None):
        recorder.note_measurements({})
        return
    # Most short runs report nothing, and do not load the readers.
    from job_wrapper.formats.findings import Findings, find_metrics

    declared, prefix = recorder.test.declared_metrics, recorder.test.metric_prefix
    try:
        found = find_metrics(files, printed or (), cases, declared, prefix, missing)
    except MemoryError:
        missing.append("There was not enough memory to read the results.")
        found = Findings(gaps=[*missing])
    if printed is None:
        missing.append(_NOT_SCANNED)
        found.gaps.append(_NOT_SCANNED)
    if layout.RESULTS in recorder.delivery.unscreened:
        recorder.save_unscreened(found)
        return
    for message in (*missing, *found.messages):
        recorder.warn(message)
    if failed := [case.name for case in found.cases if case.state == "failed"]:
        recorder.warn(f"The results list {len(failed)} failed test(s), such as {failed[0]}.")
    if found.cases:
        recorder.save_cases([*cases, *found.cases])
    if found.context:
        recorder.save_tool_notes(found.context)
    recorder.save_measured(found)


def measure_leftovers(recorder: Recorder, *, in_a_hurry: bool = False) -> None:
    """Measure a run whose wrapper was killed or lost, from the files that it left."""
    folder = recorder.folder
    if isinstance(stored := folder.read_json(layout.MEASURED), dict):
        if layout.MEASURED not in recorder.delivery.unscreened:
            recorder.note_measurements({each["name"]: each["value"] for each in stored["metrics"]})
    else:
        # A staged test's log repeats those of its stages, whose metrics have other names here.
        is_staged = (folder / layout.STAGES).exists()
        printed = [] if is_staged else printed_in(folder.log_path, in_a_hurry)
        cases = [Case.from_json(row) for row in folder.cases_at_the_end()]
        measure(recorder, printed, cases, in_a_hurry=in_a_hurry)


def printed_in(log: Path, in_a_hurry: bool = False) -> list[Report]:
    """What tools printed in a saved log, less what came before the workload."""
    scanner, end = LogScanner(contains), time.monotonic() + _LOG_SECONDS_IN_A_HURRY
    marker = WORKLOAD_STARTS.encode()
    has_started, tail = False, b""
    with contextlib.suppress(OSError):
        for chunk in chunks_of(log):
            if not has_started and marker in tail + chunk:
                has_started, scanner = True, LogScanner(contains)
                chunk = (tail + chunk).partition(marker)[2]
            tail = chunk[-len(marker) :]
            scanner.feed(chunk)
            if in_a_hurry and time.monotonic() > end:
                unread = Report("")
                unread.messages.append("was too long to read in the time that was left")
                return [*scanner.finish(), unread]
    return scanner.finish()


def _results_files(
    recorder: Recorder, gaps: list[str], in_a_hurry: bool
) -> Iterator[tuple[str, bytes]]:
    room = _MOST_BYTES_IN_A_HURRY if in_a_hurry else LARGEST_FILE
    why = f"a run's results may take {LARGEST_FILE >> 20} MiB"
    why = "the run was stopped, and there was no time" if in_a_hurry else why
    named = recorder.folder / layout.RESULTS_FILES
    paths = {str(path.relative_to(named)): path for path in sorted(named.rglob("*"))}
    if unsaved := recorder.delivery.unsaved.get(layout.RESULTS):
        yield "The results file", unsaved
    else:
        paths = {"The results file": recorder.folder.results_path} | paths
    for name, path in paths.items():
        try:
            if not path.is_file():
                continue
            if (size := path.stat().st_size) > room:
                gaps.append(f"{name} is kept but not read, because {why}.")
                continue
            content = path.read_bytes()
            if (not content or content.isspace()) and path != recorder.folder.results_path:
                gaps.append(f"{name} is empty.")  # A tool leaves that when its export fails.
                continue
            room -= size
            yield name, content
        except (OSError, MemoryError) as error:
            gaps.append(f"{name} could not be read: {error!r}.")
