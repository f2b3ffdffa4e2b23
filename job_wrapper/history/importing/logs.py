"""Finding runs in a raw CI log, ours or Ray's."""

import collections
import contextlib
import io
import itertools
import re
import tempfile
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from job_wrapper.formats.findings import find_metrics
from job_wrapper.history.importing.importer import ImportedRun
from job_wrapper.history.importing.summaries import (
    is_ours,
    is_summary,
    new_summary,
    parse_json,
    precise_timestamp,
    read_summary,
    unix_time,
)
from job_wrapper.masking.masker import Masker
from job_wrapper.record.case import Case
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.log import LogWriter
from job_wrapper.record.summary import LINE, LINE_START, TIMEOUT_CODE, Summary
from job_wrapper.record.text import without_colours
from job_wrapper.store.measuring import printed_in
from job_wrapper.units import finite
from job_wrapper.wrapper.output.cases import LONGEST_LINE, MOST_CASES, TOO_MANY_CASES, CaseBook
from job_wrapper.wrapper.plan import Plan

_CASE = re.compile(r"Running case: |Result of case ")
_MARKER = re.compile(r"### Starting|### JSON| case|Time taken: |Running command | is recorded in ")
_BUILDKITE_STAMP = re.compile(r"\x1b_bk;t=\d+\x07")
_TIME = re.compile(r"\d{4}-\d\d-\d\d[ T]\d\d:\d\d:\d\d(?:[.,]\d+)?(?:Z|[+-]\d\d:\d\d)?")
# A shell's trace shows a command before its output, so an `echo` would count twice.
_ECHO = re.compile(r"(?:^|\s)\++ (?:echo|printf) ")
_START = "### Starting ###"
_SUMMARY = re.compile(LINE)
_RUN_ID = re.compile(r"Run (\d{8}-\d{6}-\d{3}-[0-9a-f]{6}) is recorded in ")
_COMMAND = re.compile(r"\.py: \d+ +Running command (.*)")
_ENDING = re.compile(
    r"(?:Finished with return code (-?\d{1,9})|Timed out)\. Time taken: ([\d.e-]+)"
)
_SUMMARIES_REMEMBERED = 100
_BLOCK = 16 << 10
# This is twice what a CaseBook keeps, in text and in lines, so no log can fill the memory.
_MOST_CASE_TEXT = 16 << 20
_LEAST_A_LINE_COSTS = _MOST_CASE_TEXT // (4 * MOST_CASES)


@dataclass
class _LoggedRun:
    """What a log says of one run."""

    line_number: int
    has_start_line: bool = False
    started: float | None = None
    finished: float | None = None
    run_id: str | None = None
    command: str | None = None
    ending: re.Match[str] | None = None
    summary: dict[str, Any] | None = None
    case_lines: list[str] = field(default_factory=list)
    late_lines: list[str] = field(default_factory=list)
    room: int = _MOST_CASE_TEXT
    has_lost_cases: bool = False

    def add_case_line(self, line: str) -> None:
        self.room -= max(len(line), _LEAST_A_LINE_COSTS)
        if self.room >= 0:
            (self.late_lines if self.summary else self.case_lines).append(line)

    def cases(self) -> list[Case]:
        book = CaseBook()
        for line in self.case_lines:
            book.read_line(line)
        in_time = [case.state for case in book.cases()]
        for line in self.late_lines:
            book.read_line(line)
        self.has_lost_cases = book.overflowed or self.room < 0
        # No limit judges an old log, so the summary's warning is enough to tell of lost cases.
        kept = (case for case in book.cases() if not case.stands_for_more)
        # The book times cases by our clock, which says nothing about an old log.
        cases = [replace(case, started_at=None, elapsed_seconds=None) for case in kept]
        for number, case in enumerate(cases):
            if in_time[number : number + 1] != [case.state]:
                case.late = True
        return [case.ended() for case in cases]

    def split_off_late_lines(self) -> list[str]:
        """Return the late lines that belong to the next run: all but this run's last results."""
        lines, self.late_lines = self.late_lines, []
        unfinished = {case.name for case in self.cases() if not case.is_finished}
        self.late_lines = list(
            itertools.takewhile(lambda line: _case_ended_by(line) in unfinished, lines)
        )
        return lines[len(self.late_lines) :]


class CiLogParser:
    """A run begins at its start line, or else after the run before it, and ends with the next."""

    def __init__(
        self, source: str, name: str | None, masker: Masker, on_fault: Callable[[str], None]
    ) -> None:
        self._source, self._name, self._masker, self._on_fault = source, name, masker, on_fault
        self._logged = _LoggedRun(1)
        self._summaries = collections.deque[dict[str, Any]](maxlen=_SUMMARIES_REMEMBERED)
        # `job-wrapper test` prints all summaries at its end, so each run waits here with its log.
        self._waiting: dict[str, tuple[_LoggedRun, Path]] = {}
        self._waiting_room = _MOST_CASE_TEXT

    def read(
        self, lines: Iterable[str], without_runs: Callable[[Path], Iterator[ImportedRun]]
    ) -> Iterator[ImportedRun]:
        """An imported run's copy of the log lasts until the next one is asked for.

        A log with no sign of a run may be a tool's own output, and goes to `without_runs`.
        """
        with tempfile.TemporaryDirectory() as scratch:
            folder = RunFolder(Path(scratch))
            log = LogWriter(folder, Plan.log_limit)
            number, first = 1, self._logged
            for text, has_marker in self._pieces(lines):
                if has_marker and (following := self._read_line(text, number)):
                    log.close()
                    yield from self._conclude(folder)
                    self._logged, log = following, LogWriter(folder, Plan.log_limit)
                log.write(text.encode())
                number += text.count("\n")
            log.close()
            if self._logged is first and not (first.summary or first.has_start_line):
                yield from without_runs(folder.log_path)
            yield from self._conclude(folder)
            for waiting in self._waiting.values():
                yield from self._import(*waiting)

    def _pieces(self, lines: Iterable[str]) -> Iterator[tuple[str, bool]]:
        """Yield text, and whether it may say something of a run. Most blocks pass unsplit."""
        for block in _blocks(lines):
            text = self._mask(_BUILDKITE_STAMP.sub("", block))
            if _MARKER.search(text):
                for line in io.StringIO(text, newline=""):
                    yield line, bool(_MARKER.search(line))
            else:
                yield text, False

    def _mask(self, block: str) -> str:
        """The lines that name a case or a test get aliases, as in a run's own record."""
        masked = self._masker.mask_text(block)
        if masked == block or not _MARKER.search(block):
            return masked
        lines = (
            self._masker.mask_name(line) if _CASE.search(line) or LINE_START in line else line
            for line in io.StringIO(block, newline="")
        )
        return self._masker.mask_text("".join(lines))

    def _read_line(self, raw: str, number: int) -> _LoggedRun | None:
        """Return the next run, if this line belongs to it."""
        line, logged = without_colours(raw).rstrip("\r\n"), self._logged
        if _ECHO.search(line[:200]):
            return None
        if command := _COMMAND.search(line):
            logged.command = command[1]  # the workload's comes after those that prepare
        elif _START in line:
            return _LoggedRun(number, True, _time_in(line.partition(_START)[0]))
        elif LINE_START in line:
            return self._read_summary_line(line, number)
        elif case := _CASE.search(line):
            # It may follow an endless progress bar, or have an endless result of its own.
            start = case.start() if len(line) > LONGEST_LINE else 0
            logged.add_case_line(line[start : start + LONGEST_LINE])
        elif run_id := _RUN_ID.search(line):
            logged.run_id = logged.run_id or run_id[1]  # a staged test has no start line
        elif raw.endswith(("\n", "\r")):  # or its number may have lost digits
            logged.ending = _ENDING.search(line) or logged.ending
        return None

    def _read_summary_line(self, line: str, number: int) -> _LoggedRun | None:
        logged = self._logged
        try:
            summary = _summary_in(line)
        except ValueError as error:
            if not logged.has_start_line or line.endswith("###"):
                self._on_fault(f"{self._source}:{number}: {error}")
            return None
        finished = _time_in(line.partition("### JSON")[0])
        if waiting := self._waiting.get(str(summary.get("run_id"))):
            waiting[0].summary = summary
        elif not logged.summary and logged.run_id in (None, summary.get("run_id")):
            logged.summary, logged.finished = summary, finished
        elif logged.summary and _is_judged_form(summary, logged.summary):
            logged.summary = summary
        elif summary in self._summaries:  # orchestrators print the end of a job's log again
            repeated = set(logged.case_lines) if logged.late_lines else set()
            logged.late_lines = [late for late in logged.late_lines if late not in repeated]
        else:
            self._summaries.append(summary)
            lines = logged.split_off_late_lines()
            return _LoggedRun(number, finished=finished, summary=summary, case_lines=lines)
        self._summaries.append(summary)
        return None

    def _conclude(self, folder: RunFolder) -> Iterator[ImportedRun]:
        logged, log = self._logged, folder.log_path
        if logged.run_id and not logged.summary and self._waiting_room > 0:
            self._waiting_room -= _LEAST_A_LINE_COSTS + _MOST_CASE_TEXT - logged.room
            self._waiting[logged.run_id] = logged, log.rename(folder / logged.run_id)
        else:
            yield from self._import(logged, log)

    def _import(self, logged: _LoggedRun, log: Path) -> Iterator[ImportedRun]:
        if logged.summary or logged.has_start_line:
            try:
                run = self._imported(logged, log if log.exists() else None)
            except ValueError as error:
                self._on_fault(f"{self._source}:{logged.line_number}: {error}")
            else:
                yield run
        log.unlink(missing_ok=True)

    def _imported(self, logged: _LoggedRun, log: Path | None) -> ImportedRun:
        summary, cases = self._summary(logged), logged.cases()
        is_rays = not (logged.summary and is_ours(logged.summary))
        if logged.has_lost_cases and is_rays:  # ours has said so itself
            summary.warnings.append(TOO_MANY_CASES)
        measured = find_metrics((), printed_in(log) if log else (), cases)
        return ImportedRun(
            "log", self._source, summary, is_rays, logged.command, None, cases, measured, log
        )

    def _summary(self, logged: _LoggedRun) -> Summary:
        started = logged.started
        if logged.summary and is_ours(logged.summary):
            return read_summary(logged.summary, None)
        if not logged.summary:
            return self._cut_off_summary(logged)
        total = finite(logged.summary.get("total_time_taken"))
        if started is None and logged.finished and total and 0 < total < logged.finished:
            started = logged.finished - total
        summary = read_summary(logged.summary, self._name, started)
        if logged.finished:
            summary.finished_at = precise_timestamp(logged.finished)
        return summary

    def _cut_off_summary(self, logged: _LoggedRun) -> Summary:
        code, seconds = None, None
        if logged.ending:
            code, seconds = int(logged.ending[1] or TIMEOUT_CODE), finite(logged.ending[2])
        summary = new_summary(
            self._name,
            logged.started,
            [logged.command, logged.case_lines, seconds],
            return_code=code,
            workload_time_taken=seconds,
            warnings=["The log is cut off before this run's summary."],
        )
        return replace(summary, run_id=logged.run_id or summary.run_id)


def _blocks(lines: Iterable[str]) -> Iterator[str]:
    block = io.StringIO(newline="")
    for line in lines:
        if block.write(line) and block.tell() >= _BLOCK:
            yield block.getvalue()
            block = io.StringIO(newline="")
    yield block.getvalue()


def _case_ended_by(line: str) -> str | None:
    """Return the name of the case whose result the line gives."""
    book = CaseBook()
    book.read_line(line)
    return next((case.name for case in book.cases() if case.is_finished), None)


def _is_judged_form(summary: dict[str, Any], earlier: dict[str, Any]) -> bool:
    """A remote job prints its summary without a verdict, and the runner prints it again with it."""
    is_same_run = is_ours(summary) and summary["run_id"] == earlier.get("run_id")
    return is_same_run and bool(summary.get("status")) and not earlier.get("status")


def _summary_in(line: str) -> dict[str, Any]:
    if not (found := _SUMMARY.search(line)):
        raise ValueError("the summary line is cut off")
    # A logger that writes JSON has put the line inside a string.
    text = parse_json(f'"{found[1]}"') if found[1].startswith('{\\"') else found[1]
    if not is_summary(summary := parse_json(text)):
        raise ValueError("it is not a run's summary")
    return dict(summary)


def _time_in(prefix: str) -> float | None:
    """The wrapper's own stamp comes after any that the CI service has put in front."""
    with contextlib.suppress(ValueError, IndexError):
        return unix_time(_TIME.findall(prefix)[-1])
    return None
