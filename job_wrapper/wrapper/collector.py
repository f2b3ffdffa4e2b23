"""Taking the files that a workload leaves into the record: results, artifact and outputs."""

import contextlib
import filecmp
import glob
import os
import threading
import time
from collections.abc import Container, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from job_wrapper.deadline import Deadline
from job_wrapper.masking.files import masked_path
from job_wrapper.record.files import digest_of
from job_wrapper.record.folder import Journal, RunFolder
from job_wrapper.record.summary import Outcome
from job_wrapper.store import old_outputs, secrets_check
from job_wrapper.store.folder_walk import files_below
from job_wrapper.store.recorder import Recorder
from job_wrapper.store.workload_files import ResultsFile, Stamp, Stamps, stamp_of, stamps_below
from job_wrapper.wrapper.plan import Plan
from job_wrapper.wrapper.user_files import is_someone_elses, move_aside, withdraw_summary

# File times move in ticks of up to 10 ms, so a write within one would not change a stamp.
_TICK_SECONDS = 0.011
_MOST_RESULTS_FILES = 1000


class Collector:
    """A collector is made before any command runs, to tell this run's files from older ones."""

    def __init__(self, plan: Plan, recorder: Recorder, env: Mapping[str, str]) -> None:
        self._plan, self._recorder = plan, recorder
        folder, masker = recorder.folder, recorder.masker
        recorder.has_run_secrets = True
        if masker.secrets:
            secrets_check.note_secrets(folder)
        for notice in plan.warnings:
            recorder.warn(notice)
        withdraw_summary(plan.output_file)

        self.results = ResultsFile(Path(env["TEST_OUTPUT_JSON"]).absolute(), masker)
        self._output_file = plan.output_file and ResultsFile(Path(plan.output_file), masker)
        self._watched = [file for file in (self.results, self._output_file) if file]
        self._named = _NamedResults(plan, folder, self.results)
        self.gaps: list[str] = []  # Each sentence says why the record lacks a results file.
        self._journal = Journal()
        if plan.outputs:
            self._note(outputs_dir=os.getcwd())
        if plan.prepare:
            self._note(is_preparing=True)
            for file in self._watched:
                file.workload_has_started = False

        inputs = plan.origin.test.inputs if plan.origin.test else ()
        self.outputs = _Outputs(plan.outputs, inputs, folder)
        self._older = stamps_below(Path(plan.artifact_path), folder) if plan.artifact_path else {}
        self._checking = threading.Thread(target=recorder.save_secrets_check, daemon=True)

    def before_workload(self) -> None:
        """The prepare commands have ended, and the workload is about to start."""
        if self._plan.prepare:
            self.outputs.before_workload()
            stamps = [stamp_of(file.path) for file in self._watched]
            self._start_workload(stamps)
            self._named.older = self._named.stamps()
            self._note(is_preparing=False, prepared=stamps, prepared_results=self._named.older)
            if self._plan.outputs or any(stamps) or self._named.older:
                time.sleep(_TICK_SECONDS)
        if self._recorder.masker.secrets:
            with contextlib.suppress(RuntimeError):  # there is a limit on processes
                self._checking.start()

    def collect(self, deadline: Deadline) -> None:
        """Take the files, once every process of the run is gone."""
        recorder = self._recorder
        self._collect_files(recorder, deadline)
        if recorder.summary.outcome is Outcome.SUCCESS:
            self.outputs.collect(recorder, deadline)
        if self._plan.outputs:
            self._note(is_collected=True)
        recorder.put_back_outputs(self._journal, deadline)
        if recorder.delivery.unscreened and self._checking.is_alive():
            self._checking.join()

    def recover(self, recorder: Recorder, deadline: Deadline) -> None:
        """`collect` for the reaper, whose copy of this object dates from the start of the run."""
        recorder.has_run_secrets = True
        journal = recorder.folder.journal() or self._journal
        self._start_workload(journal.prepared)
        self._named.older = journal.prepared_results or self._named.older
        if not journal.is_collected:  # Outputs that were put back would look new.
            self._collect_files(recorder, deadline)
        recorder.put_back_outputs(journal, deadline)
        if recorder.delivery.unscreened:
            recorder.save_secrets_check()

    def _start_workload(self, prepared: Sequence[Stamp | None]) -> None:
        for file, stamp in zip(self._watched, prepared, strict=False):
            file.start_workload(stamp)

    def _collect_files(self, recorder: Recorder, deadline: Deadline) -> None:
        recorder.collect_results(self.results, deadline)
        if self._plan.results and self.results.workload_has_started:
            self.gaps += self._named.collect(recorder, deadline)
        if self._plan.artifact_path:
            recorder.collect_artifact(Path(self._plan.artifact_path), deadline, self._older)
        if self._output_file and is_someone_elses(self._output_file.path):
            self._keep_output_file(self._output_file, recorder, deadline)

    def _keep_output_file(self, file: ResultsFile, recorder: Recorder, deadline: Deadline) -> None:
        """The summary is about to take the place of an output.json that is not ours."""
        copy = None
        if file.was_written and file.is_same_as(self.results):
            copy = recorder.folder.results_path
        elif file.was_written and not self.results.was_written:
            copy = recorder.folder.results_path
            recorder.collect_results(file, deadline)
        elif not file.is_stale:
            copy = recorder.keep_output_file(file.path)
        with contextlib.suppress(OSError):
            if copy and filecmp.cmp(file.path, copy, shallow=False):
                file.path.resolve().unlink()
                name = copy.relative_to(recorder.folder.path)
                recorder.announce(f"The run wrote {file.path}; it is kept as {name} in the record.")
                return
        with contextlib.suppress(OSError):  # then the summary is not written there either
            kept = move_aside(file.path, recorder.folder.run_id)
            recorder.warn(f"{file.path} was not a summary of ours, and is now {kept}.")

    def _note(self, **facts: Any) -> None:
        self._journal = self._journal._replace(**facts)
        self._recorder.folder.save_journal(self._journal)


class _NamedResults:
    """The files that --results names. Only those that the workload wrote are its results."""

    def __init__(self, plan: Plan, folder: RunFolder, results: ResultsFile) -> None:
        self._patterns, self._output_file = plan.results, plan.output_file
        self._runs, self._results = os.path.realpath(folder.path.parent), results
        self.older = self.stamps()

    def stamps(self) -> dict[str, Stamp | None]:
        paths = (path for pattern in self._patterns for path in self._matches(pattern))
        return {path: stamp_of(Path(path)) for path in paths}

    def collect(self, recorder: Recorder, deadline: Deadline) -> list[str]:
        """Return a sentence for each file that is missing."""
        files: dict[str, str] = {}
        gaps = []
        for pattern in self._patterns:
            found = self._matches(pattern)
            new = [path for path in found if stamp_of(Path(path)) != self.older.get(path)]
            if not new:
                why = f"the {len(found)} that it matches are older" if found else "none matches"
                gaps.append(f"The workload wrote no results file {pattern}: {why}.")
            files |= {os.path.realpath(path): path for path in new}
        files.pop(os.path.realpath(self._results.path), None)  # The record has this one already.
        if len(files) > _MOST_RESULTS_FILES:
            gaps.append(f"Of {len(files)} results files, only {_MOST_RESULTS_FILES} are kept.")
        kept = {
            _name_in_record(path): Path(path) for path in [*files.values()][:_MOST_RESULTS_FILES]
        }
        gaps += recorder.collect_results_files(kept, deadline)
        return [recorder.masker.mask_text(gap) for gap in gaps]

    def _matches(self, pattern: str) -> list[str]:
        found = [pattern] if os.path.isfile(pattern) else glob.glob(pattern, recursive=True)
        return sorted(path for path in found if os.path.isfile(path) and not self._is_ours(path))

    def _is_ours(self, path: str) -> bool:
        """A wide glob also matches our summary, and the records of runs."""
        if os.path.abspath(path) == self._output_file:
            return not is_someone_elses(Path(path))
        return Path(os.path.realpath(path)).is_relative_to(self._runs)


def _name_in_record(path: str) -> str:
    """The path from the working directory, or the whole path of a file outside it."""
    relative = os.path.relpath(path)
    return os.path.abspath(path).lstrip("/") if relative.startswith("../") else relative


class _Outputs:
    """A stage's declared outputs, which are kept as artifacts with a list to check them against.

    Making this object sets aside the old outputs that are not `inputs`.
    """

    def __init__(self, paths: Sequence[str], inputs: Sequence[str], folder: RunFolder) -> None:
        self._paths, self._folder = paths, folder
        if paths:
            old_outputs.tidy_up(folder)
        for path in paths:
            old_outputs.set_aside(path, set(_inputs_in(Path(path), inputs)), folder)
        self._older = self._before_workload = self._stamps()

    def before_workload(self) -> None:
        self._before_workload = self._stamps()

    def missing(self) -> str | None:
        """The end of a sentence, if the workload wrote no file of one of them."""
        absent = [path for path in self._paths if not self._was_written(path)]
        return f"it did not write its output {', '.join(absent)}." if absent else None

    def collect(self, recorder: Recorder, deadline: Deadline) -> None:
        if not self._paths:
            return
        from job_wrapper.record.parts import OutputFile, OutputList  # Only a stage needs these.

        files = {}
        faults: dict[str, str] = {}
        for path in self._paths:
            copier = recorder.collect_output(path, deadline, self._older)
            faults |= copier.masked | copier.lost
            if copier.ran_out_of_time:
                faults[path] = "there was no time to copy it"
            for file in copier.taken:
                digest = ""
                with contextlib.suppress(OSError):  # Without a digest, it is never restored.
                    digest = digest_of(self._folder.output_copy(str(file)))
                files[str(file)] = OutputFile(digest, is_program=os.access(file, os.X_OK))
        older = (masked_path(str(file), recorder.masker) for file in self._others(files))
        recorder.save_outputs(OutputList(files, faults, tuple(older)))

    def _others(self, made: Container[str]) -> set[Path]:
        """The files from before the run that are still among the outputs, or will be put back."""
        waiting = old_outputs.waiting(self._folder)
        return {file for file in (*self._older, *waiting) if str(file) not in made}

    def _was_written(self, path: str) -> bool:
        found = files_below(Path(path))
        return any(stamp_of(file) != self._before_workload.get(file) for file in found)

    def _stamps(self) -> Stamps:
        each = (stamps_below(Path(path), self._folder) for path in self._paths)
        return {file: stamp for stamps in each for file, stamp in stamps.items()}


def _inputs_in(output: Path, inputs: Sequence[str]) -> Iterator[Path]:
    """An input as wide as `.` or `*.txt` covers an output without meaning that it is read."""
    for pattern in inputs:
        if Path(pattern).is_relative_to(output):
            is_literal = os.path.exists(pattern)
            for path in [pattern] if is_literal else glob.glob(pattern, recursive=True):
                yield from files_below(Path(path))
        elif pattern != "." and output.is_relative_to(pattern):
            yield from files_below(output)
