"""Writing the record. A disk that refuses costs a warning, never the run."""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

from job_wrapper.deadline import Deadline, no_deadline
from job_wrapper.masking.files import Unmaskable, copy_masked, masked_path
from job_wrapper.masking.masker import Masker
from job_wrapper.record import layout
from job_wrapper.record.case import Case
from job_wrapper.record.codes import code_of_outcome, status_of
from job_wrapper.record.context import Context, RecordedTest
from job_wrapper.record.files import replace_file, to_json_bytes
from job_wrapper.record.folder import Journal, RunFolder
from job_wrapper.record.machine_metrics import Metrics, has_numbers
from job_wrapper.record.summary import Outcome, Summary, fit_name, timestamp
from job_wrapper.store import old_outputs, secrets_check
from job_wrapper.store.artifacts import ArtifactCopier
from job_wrapper.store.delivery import Delivery, Destinations, OnRetry
from job_wrapper.store.workload_files import ResultsFile, Stamps
from uploaders import Courier

if TYPE_CHECKING:  # Loading these would slow the start of every run.
    from job_wrapper.record.metric import Measured
    from job_wrapper.record.paired import PairedResult
    from job_wrapper.record.parts import JobRef, OutputList, StageRecord
    from job_wrapper.record.verdict import Verdict

_UNKNOWN_SECRETS = (
    "it may hold a secret of the run, which this shell cannot mask; "
    "run `job-wrapper upload` where the same secrets are set"
)


class Recorder:
    """Writes one run's files, masked, and keeps the account of their delivery."""

    def __init__(
        self, folder: RunFolder, summary: Summary, delivery: Delivery, masker: Masker
    ) -> None:
        self.folder, self.summary, self.delivery, self.masker = folder, summary, delivery, masker
        self.announce: Callable[[str], object] = lambda _warning: None
        # The wrapper and its reaper have the run's secrets. Any other process has to show it.
        self.has_run_secrets = False
        self._context: Context | None = None  # Its secrets are masked, as in the file.
        self._is_complete = False
        self._lock = threading.RLock()

    @classmethod
    def begin(cls, folder: RunFolder, name: str, upload: str | None, masker: Masker) -> "Recorder":
        """The record of a test's run, which stands in until its wrapper's own is there."""
        summary = Summary(folder.run_id, fit_name(masker.mask_name(name)), timestamp(time.time()))
        return cls(folder, summary, Delivery(folder, summary.name, Destinations(upload)), masker)

    @classmethod
    def reopen(cls, folder: RunFolder, masker: Masker) -> "Recorder":
        """Go on from what a wrapper saved. Raises OSError or ValueError."""
        summary = folder.summary()
        recorder = cls(folder, summary, Delivery.load(folder, summary), masker)
        with contextlib.suppress(TypeError, ValueError, AttributeError):  # It may be missing.
            recorder._context = Context.from_json(folder.read_json(layout.CONTEXT))
        return recorder

    @property
    def test(self) -> RecordedTest:
        """The run's test. A plain `run` gets one that declares and limits nothing."""
        return (self._context and self._context.test) or RecordedTest()

    def warn(self, text: str) -> None:
        """Announce a warning now, and keep it in the summary."""
        if (text := self.masker.mask_text(text)) not in self.summary.warnings:
            self.summary.warnings.append(text)
            self.announce(text)

    def save_context(self, context: Context) -> None:
        commands = [context.command or "", *context.prepare_commands]
        is_whole = self.masker.mask_values(commands) == commands
        masked = replace(context, command_is_whole=is_whole).as_json(self.masker.mask_values)
        self._context = Context.from_json(masked)
        self._save_json(layout.CONTEXT, masked)

    def save_tool_notes(self, notes: dict[str, dict[str, Any]]) -> None:
        # On the runner, the file may be a remote wrapper's, which says more than our own.
        own = self._context.as_json() if self._context else {}
        context = self.folder.read_json(layout.CONTEXT) or own
        self._save_json(layout.CONTEXT, context | {"tools": notes})

    def save_results(self, results: Any) -> None:
        self._save_json(layout.RESULTS, results)

    def save_measured(self, measured: "Measured", *, with_duration: bool = True) -> None:
        self._save_json(layout.MEASURED, measured.as_json())
        values = {each.name: each.value for each in measured.metrics}
        self.note_measurements(values, with_duration=with_duration)

    def save_unscreened(self, measured: "Measured") -> None:
        """Metrics that may hold a secret stay out of the summary, and are masked before sending."""
        self._save_json(layout.MEASURED, measured.as_json())
        self.delivery.unscreened.add(layout.MEASURED)

    def note_measurements(self, values: dict[str, float], *, with_duration: bool = True) -> None:
        """Put the metrics' values into the summary."""
        if with_duration and (seconds := self.summary.workload_time_taken) is not None:
            values.setdefault("workload_time_taken", seconds)
        self.summary.set_measurements(values, self.test.limited_names)

    def save_cases(self, cases: Iterable[Case]) -> None:
        self._save_json(layout.CASES, [case.as_json() for case in cases])

    def save_stages(self, stages: "Iterable[StageRecord]") -> None:
        mask_name, mask_text = self.masker.mask_name, self.masker.mask_text
        masked = (replace(s, name=mask_name(s.name), reason=mask_text(s.reason)) for s in stages)
        self._save_json(layout.STAGES, [vars(stage) for stage in masked])
        self.delivery.note_change(layout.STAGES)

    def save_metrics(self, metrics: Metrics) -> bytes:
        """Save the samples and return them, since the workload may write over the file."""
        self.summary.collected_metrics = has_numbers(metrics)
        self._save(layout.METRICS, content := self.masker.mask_json(to_json_bytes(metrics)))
        return content

    def save_snapshot(self, snapshot: dict[str, Any]) -> None:
        self._save_json(layout.SNAPSHOT, snapshot)

    def save_outputs(self, outputs: "OutputList") -> None:
        self._save_json(layout.OUTPUT_LIST, asdict(outputs))

    def save_paired(self, result: "PairedResult") -> None:
        self._save_json(layout.PAIRED, self.masker.mask_values(asdict(result)))

    def save_verdict(self, verdict: "Verdict") -> None:
        self._save_json(layout.VERDICT, verdict.as_json())
        self.summary.status, self.summary.exit_code = verdict.status.value, verdict.exit_code
        self.delivery.note_verdict()

    def save_job(self, job: "JobRef") -> None:
        self._save_json(layout.REMOTE_JOB, vars(job))

    def interrupt_cases(self) -> None:
        """Close the cases that are still open, since the run is over and they will never report."""
        self._save_json(layout.CASES, self.folder.cases_at_the_end())

    def interrupt_stages(self) -> None:
        """Close the open stages, since the test's runner is gone and none will end or begin."""
        if rows := self.folder.read_rows(layout.STAGES):
            ended = {"running": "lost", "pending": "skipped"}
            rows = [row | {"state": ended.get(row["state"], row["state"])} for row in rows]
            self._save_json(layout.STAGES, rows)

    def save_summary(self) -> None:
        """Save the summary with the account of the delivery, which it must agree with."""
        with self._lock:
            self._describe_run()
            if self.summary.outcome:
                self.delivery.update(self.summary)
            try:
                self.delivery.save()
                self.folder.save_summary(self.summary)
            except OSError as error:
                self.announce(f"Could not save the record in {self.folder.path}: {error.strerror}")

    def complete(self) -> None:
        """Close the record. Each of the run's files is in the folder, or the disk refused it."""
        for name, content in list(self.delivery.unsaved.items()):
            self._save(name, content)
        if refused := ", ".join(self.delivery.unsaved):
            self.warn(f"The disk refused the final {refused}.")
        self.save_summary()
        if self.folder.is_finished:
            self.folder.mark_complete()
        with self._lock:
            self._is_complete = True
            self._drop_secrets_check()

    def save_secrets_check(self) -> None:
        """The check is slow on purpose, so the wrapper calls it in a thread."""
        check = secrets_check.check_for(self.folder, self.masker)
        with self._lock:
            if not self._is_complete:
                secrets_check.save_check(self.folder, check)

    def collect_results(self, results: ResultsFile, deadline: Deadline = no_deadline) -> None:
        if results.is_stale:
            self.warn(f"{results.path} was left by an earlier run, so it is not in this record.")
        elif os.path.isdir(results.path):
            self.warn(f"{results.path} is a folder, so this record has no results.")
        if results.is_from_prepare:
            self.warn(f"Only a prepare command wrote {results.path}, so it is not the results.")
            if results.path == self.folder.results_path:
                with self._reporting("set it aside"):
                    results.path.rename(self.folder / layout.PREPARE_RESULTS)
                self.mask_document(layout.PREPARE_RESULTS)
        if not results.was_written:
            return
        with self._reporting("keep the results file"):
            if results.is_small:
                content, was_masked = results.read()
                self._save(layout.RESULTS, content)
                if was_masked:
                    self.warn("The results file held a secret's value, which is masked.")
                return
            try:
                replace_file(self.folder.results_path, results.masked_chunks(deadline))
            except OSError as error:
                # It may hold secrets, so it must not stay where it would be uploaded.
                path = results.path
                if path == self.folder.results_path:
                    path = path.rename(path.with_name(f".{path.name}"))
                self.warn(f"The results file stays at {path}, out of the record: {error.strerror}.")

    def collect_results_files(self, files: Mapping[str, Path], deadline: Deadline) -> list[str]:
        """Keep the files that --results named. Return a sentence for each that is missing."""
        gaps = []
        with self._copying(deadline) as copier:
            for name, path in files.items():
                copier.take_new(path, f"{layout.RESULTS_FILES}/{name}", {})
                shown = masked_path(name, self.masker)
                if not (copy := self.folder / layout.RESULTS_FILES / shown).is_file():
                    gaps.append(f"{shown} is not read, because the record has no copy of it.")
                elif copier.taken[-1:] != [path]:
                    # Masking it as plain text may have broken its JSON, or made two names one.
                    with self._reporting(f"mask {shown}"):
                        if (file := ResultsFile(path, self.masker)).is_small and file.is_json:
                            replace_file(copy, file.read()[0])
        return gaps

    def mask_document(self, name: str, deadline: Deadline = no_deadline) -> bool:
        """Mask a file that a command wrote into the run's folder. Return whether that worked."""
        file = ResultsFile(self.folder / name, self.masker)
        with self._reporting(f"mask {name}"):
            replace_file(
                file.path, file.read()[0] if file.is_small else file.masked_chunks(deadline)
            )
            return True
        return False

    def collect_artifact(self, source: Path, deadline: Deadline, older: Stamps) -> None:
        """Copy the files whose stamps are not among those from before the run."""
        name = Path(os.path.abspath(source)).name or "root"
        with self._copying(deadline) as copier:
            copier.take_new(source, f"{layout.ARTIFACTS}/{name}", older)

    def collect_output(self, path: str, deadline: Deadline, older: Stamps) -> ArtifactCopier:
        """Copy one of a stage's outputs in the same way. The copier tells what became of it."""
        with self._copying(deadline) as copier:
            copier.take_new(Path(path), f"{layout.STAGE_OUTPUTS}/{path}", older)
        return copier

    def put_back_outputs(self, journal: Journal, deadline: Deadline) -> None:
        """Give back the old outputs that a stage set aside and did not make again."""
        place = journal.outputs_dir
        if place and (kept := old_outputs.put_back(Path(place), self.folder, deadline)):
            say = self.announce if self.summary.outcome is Outcome.SUCCESS else self.warn
            say(f"The outputs that this run replaced are in {kept}.")

    def screen_artifacts(self) -> None:
        """Search the artifacts that a platform gathered, which no wrapper has seen."""
        with self._copying() as copier, self._reporting("search the artifacts for secrets"):
            copier.screen_copies()

    def keep_output_file(self, source: Path) -> Path:
        """Copy ./output.json before it is replaced. Return where the copy is, if it was made."""
        copy = self.folder / layout.OUTPUT_FILE_COPY
        with contextlib.suppress(OSError, Unmaskable):
            copy_masked(source, copy, self.masker, no_deadline)
        return copy

    def deliver(
        self,
        courier: Courier,
        seconds: float,
        deadline: Callable[[float], float],
        on_retry: OnRetry | None = None,
        before_summary: Callable[[], None] = lambda: None,
    ) -> dict[str, str]:
        """Send the files, then a summary that says which arrived. Return the errors by URI.

        `deadline(spare)` is the moment that leaves `spare` of the `seconds` allowed.
        """
        # The summary keeps a share of the time that no other file can use up.
        for_files = functools.partial(deadline, min(seconds / 4, 10))
        errors = self.delivery.send_files(courier, for_files, on_retry)
        # Only now, so that searching large files takes no time from the small ones.
        if self.delivery.unscreened or self.delivery.unlisted:
            cause = "there was no time, or no room, to mask its secrets"
            if not self._screen(for_files):
                cause = _UNKNOWN_SECRETS
            errors = {uri: why for uri, why in errors.items() if not uri.endswith("/")}
            errors |= self.delivery.send_files(courier, for_files, on_retry, tried=errors)
            errors |= dict.fromkeys(self.delivery.unscreened_uris(), cause)
        before_summary()
        self.save_summary()
        return errors | self.delivery.finish(self.summary, courier, lambda: deadline(0), on_retry)

    def _describe_run(self) -> None:
        summary, context, uri = self.summary, self._context, self.delivery.run_uri
        summary.uri = self.masker.mask_text(uri) if uri else summary.uri
        if context:
            context.describe_in(summary)
            goes_by_outcome = not context.test
        else:  # A run that was killed before it had a context is no pass, whatever it was.
            goes_by_outcome = summary.outcome in (Outcome.CANCELLED, Outcome.LOST)
        if summary.outcome and goes_by_outcome and not summary.status:
            is_soak = bool(context and context.limits.timeout_is_a_pass)
            summary.exit_code = code_of_outcome(summary, is_soak)
            summary.status = status_of(summary.exit_code).value

    def _save(self, name: str, content: bytes) -> None:
        with self._lock:
            try:
                replace_file(self.folder / name, content)
                self.delivery.unsaved.pop(name, None)
            except OSError:
                self.delivery.unsaved[name] = content

    def _save_json(self, name: str, value: Any) -> None:
        self._save(name, to_json_bytes(value))

    def _screen(self, deadline: Deadline) -> bool:
        """Make fit to send what the run left as it was. False if its secrets are not known here."""
        delivery = self.delivery
        if delivery.unscreened and not self.has_run_secrets:
            if not (masker := secrets_check.masker_of_run(self.folder, self.masker)):
                return False
            self.masker = masker
        for name in delivery.unscreened.intersection(layout.DOCUMENTS):
            if not (self.folder / name).exists() or self.mask_document(name, deadline):
                delivery.unscreened.remove(name)
        with self._copying(deadline) as copier:
            if not self.has_run_secrets:  # A cancelled wrapper has no time for a long list.
                copier.list_folders()
            copier.screen_uncopied()
        self._drop_secrets_check()
        return True

    @contextlib.contextmanager
    def _copying(self, deadline: Deadline = no_deadline) -> Iterator[ArtifactCopier]:
        """Yield a copier, and then put on record what it has masked or left out."""
        copier = ArtifactCopier(self.folder, self.delivery, self.masker, deadline)
        yield copier
        for warning in copier.warnings():
            self.warn(warning)
        if copier.lost:
            earlier = self.folder.read_json(layout.LEFT_OUT) or {}
            self._save_json(layout.LEFT_OUT, earlier | copier.lost)

    def _drop_secrets_check(self) -> None:
        if not self.delivery.unscreened:
            with contextlib.suppress(OSError):
                (self.folder / layout.SECRETS_CHECK).unlink()

    @contextlib.contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.warn(f"Could not {action}: {error.strerror}.")
