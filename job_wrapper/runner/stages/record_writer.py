"""The record of a staged test as a whole, kept up to date as its stages go by."""

import os
import signal
import threading
import time
from dataclasses import dataclass, field, replace
from typing import Any

from job_wrapper.analysis.limits import Reported
from job_wrapper.record.case import Case
from job_wrapper.record.context import Origin
from job_wrapper.record.home import fallback_warning
from job_wrapper.record.log import LogWriter
from job_wrapper.record.parts import StageRecord, StageState
from job_wrapper.record.summary import TIMEOUT_CODE, Outcome, Summary, timestamp
from job_wrapper.record.verdict import Status, Verdict
from job_wrapper.runner.poll import PrefixedLines
from job_wrapper.runner.session import Reporter
from job_wrapper.runner.stages.numbers import StageNumbers
from job_wrapper.store.recorder import Recorder
from job_wrapper.suite import Test
from job_wrapper.units import format_duration
from job_wrapper.wrapper.context import describe_context
from job_wrapper.wrapper.plan import Plan, Step


@dataclass(frozen=True)
class StageResult:
    verdict: Verdict
    summary: Summary | None = None  # the summary of the run that decided the verdict
    numbers: Reported = field(default_factory=Reported)
    reused_from: str | None = None
    goes_on: bool = False  # it is a triggered test that is not waited for

    @property
    def state(self) -> StageState:
        if self.goes_on:
            return StageState.STARTED
        return StageState.REUSED if self.reused_from else state_of(self.verdict)


def state_of(verdict: Verdict) -> StageState:
    if verdict.status is Status.CANCELLED:
        return StageState.CANCELLED
    return StageState.PASSED if verdict.passed else StageState.FAILED


class StagedRecordWriter:
    def __init__(self, test: Test, recorder: Recorder, reporter: Reporter) -> None:
        self._test, self.recorder, self._reporter = test, recorder, reporter
        self.folder, self.masker, self.summary = recorder.folder, recorder.masker, recorder.summary
        recorder.announce = self.say
        self.stages = {each.name: StageRecord(each.name, each.kind) for each in test.stages or ()}
        # What a reused stage measured when it ran is judged, and never recorded as new.
        self.measured, self.reused = (StageNumbers(test.declarations) for _ in range(2))
        self._log = LogWriter(self.folder, Plan.log_limit)
        self._began = self._stage_began = time.monotonic()
        self._open_case: Case | None = None
        self._summaries: list[Summary] = []
        self._lock = threading.RLock()

    def open(self, origin: Origin) -> None:
        test = self._test
        plan = Plan(test.name, Step(f"stages: {', '.join(self.stages)}", None), origin=origin)
        self.recorder.save_context(describe_context(plan, os.environ, str(test.folder)))
        self._save()
        self.recorder.save_summary()
        self.say(f"Run {self.folder.run_id} is recorded in {self.folder.path}")
        if warning := fallback_warning():
            self.recorder.warn(warning)

    def say(self, text: str) -> None:
        text = self.masker.mask_text(text)
        with self._lock:
            self._log.write(f"job-wrapper: {text}\n".encode())
            self._reporter.note(self.folder.run_id, text)

    def write(self, lines: bytes) -> None:
        lines = self.masker.mask(lines)
        with self._lock:
            self._log.write(lines)
            self._reporter.output(self.folder.run_id, lines)

    def update(self, stage: str, **changes: Any) -> None:
        with self._lock:
            vars(self.stages[stage]).update(changes)
            self._save()

    def begin(self, stage: str) -> None:
        self._stage_began = time.monotonic()
        self._open_case = Case(stage, started_at=timestamp(time.time()), elapsed_seconds=0.0)
        self.update(stage, state=StageState.RUNNING)
        self.say(
            f"Stage {stage} ({list(self.stages).index(stage) + 1} of {len(self.stages)}) begins."
        )

    def end(self, stage: str, result: StageResult) -> None:
        assert self._open_case
        seconds, verdict = round(time.monotonic() - self._stage_began, 3), result.verdict
        state = "finished" if verdict.ran_through else "interrupted"
        case = replace(self._open_case, state=state, elapsed_seconds=seconds)
        with self._lock:
            self._open_case = None
            if not result.goes_on:
                (self.reused if result.reused_from else self.measured).add(case, result.numbers)
            if result.summary and self.stages[stage].kind != "trigger":
                self._summaries.append(result.summary)
            changes = {"state": result.state, "seconds": seconds, "reason": verdict.reason}
            self.update(stage, reused_from=result.reused_from, **changes)
        self.say(
            f"Stage {stage}: {result.state.value} ({format_duration(seconds)}). {verdict.reason}"
        )

    def skip(self, stage: str, why: str) -> None:
        self.update(stage, state=StageState.SKIPPED, reason=why)
        self.say(f"Stage {stage}: skipped. {why}")

    def describe_end(self, failure: StageResult | None) -> None:
        """Fill in the summary, without saving it: the run is not over before its teardown is."""
        summary, theirs = self.summary, failure and failure.summary
        summary.workload_time_taken = time.monotonic() - self._began
        summary.finished_at = timestamp(time.time())
        for key, combine in (("cpu_seconds", sum), ("peak_memory_bytes", max)):
            used = [value for each in self._summaries if (value := each.resources.get(key))]
            summary.resources[key] = combine(used) if used else None
        summary.leaked_processes = sum(each.leaked_processes or 0 for each in self._summaries)
        if not failure:
            reused = sum(record.state is StageState.REUSED for record in self.stages.values())
            of_which = f", {reused} of them in an earlier run" if reused else ""
            summary.outcome, summary.return_code = Outcome.SUCCESS, 0
            summary.reason = f"Its {len(self.stages)} stage(s) passed{of_which}."
            return
        verdict = failure.verdict
        summary.reason = self.masker.mask_text(verdict.reason)
        if verdict.status is Status.CANCELLED:
            summary.outcome, summary.return_code = Outcome.CANCELLED, verdict.exit_code
            summary.signal = _signal_name(verdict.exit_code - 128)
        elif theirs and theirs.outcome not in (Outcome.SUCCESS, Outcome.NOT_STARTED):
            summary.outcome, summary.return_code = theirs.outcome, theirs.return_code
            summary.signal, summary.deadline_hit = theirs.signal, theirs.deadline_hit
        elif verdict.status is Status.TIMEOUT:
            summary.outcome, summary.return_code = Outcome.TIMEOUT, TIMEOUT_CODE
            summary.deadline_hit = True
        else:
            summary.outcome, summary.return_code = Outcome.FAILED, 1

    def close(self) -> None:
        self._log.close()
        self._save_measured()  # Only now is the whole duration known.
        self.summary.finished_at = timestamp(time.time())
        self.summary.total_time_taken = time.monotonic() - self._began

    def _save_measured(self) -> None:
        has_reused = any(each.reused_from for each in self.stages.values())
        self.recorder.save_measured(self.measured.measured, with_duration=not has_reused)

    def _save(self) -> None:
        self.recorder.save_stages(self.stages.values())
        self.recorder.save_cases([*self.measured.cases, *filter(None, [self._open_case])])
        self._save_measured()
        if self.measured.results:
            self.recorder.save_results(self.measured.results)


def _signal_name(number: int) -> str | None:
    return next((each.name for each in signal.Signals if each == number), None)


class StageReporter(Reporter):
    """Puts a stage's log into the test's, in whole lines, since a service prints all the while."""

    def __init__(self, writer: StagedRecordWriter, stage: str) -> None:
        self._writer, self._stage = writer, stage
        self.lines = PrefixedLines(stage, writer.write)

    def began(self, run_id: str, name: str, number: int) -> None:
        self._writer.update(self._stage, run_id=run_id)

    def output(self, run_id: str, data: bytes) -> None:
        self.lines.feed(data)

    def note(self, run_id: str, text: str) -> None:
        self._writer.say(self.lines.prefix + text)
