"""Judging a run that has ended, and sending its verdict to the store."""

import contextlib
import math
import time
from collections.abc import Callable
from dataclasses import replace

from job_wrapper.analysis.limits import Reported
from job_wrapper.analysis.tracebacks import exception_at_the_end
from job_wrapper.analysis.verdict import Circumstances, evaluate, is_gated
from job_wrapper.backends import Fault
from job_wrapper.errors import Refusal
from job_wrapper.record.run import RunRecord
from job_wrapper.record.summary import Outcome
from job_wrapper.record.verdict import Code, Verdict
from job_wrapper.runner.definitions import masker_for
from job_wrapper.runner.shared_history import SharedHistory
from job_wrapper.store.delivery import describe_failures
from job_wrapper.store.recorder import Recorder
from job_wrapper.suite import Test
from job_wrapper.wrapper.process.cancel_budget import Leave
from uploaders import Courier

Trouble = Fault | Refusal

_SECOND_CHANCE_SECONDS = 10


class Publisher(contextlib.ExitStack):
    """Judges and sends one run, in a `with` block.

    `seconds` limits the upload, and `at_most` shortens a wait to what a cancel has left.
    """

    def __init__(
        self, recorder: Recorder, seconds: float, at_most: Callable[[float], float] = float
    ) -> None:
        super().__init__()
        self._recorder, self._seconds, self._at_most = recorder, seconds, at_most
        self._courier: Courier | None = None
        self._history = SharedHistory(recorder.delivery.destinations.root, self._connect, at_most)

    def judge(
        self,
        test: Test,
        trouble: Trouble | None = None,
        cancelled_by: int = 0,
        reused: Reported | None = None,
    ) -> Verdict:
        """Gather what `evaluate` needs. `trouble` is what the platform reported."""
        record = RunRecord(self._recorder.folder, self._recorder.summary)
        has_failed, baseline, history_fault = record.summary.outcome is Outcome.FAILED, None, None
        if is_gated(record, test) and record.verdict.passed:
            try:
                baseline = self._history.baseline_for(record, self._recorder.announce)
            except (Refusal, OSError, ValueError) as error:
                history_fault = str(error)
        known = Circumstances(
            cancelled_by=cancelled_by,
            fault=str(trouble) if trouble else None,
            fault_code=code_of(trouble) if trouble else Code.PLATFORM,
            exception=exception_at_the_end(record.folder) if has_failed else None,
            reused=reused,
            history_fault=history_fault,
            failed_earlier=record.verdict.passed
            and self._history.failed_earlier(record, self._seconds),
            unmask=masker_for(test).unmask_name,
        )
        return evaluate(record, test, baseline, known)

    def publish(self, verdict: Verdict) -> RunRecord:
        """Save the verdict, send it with all else that the store lacks, and close the record."""
        recorder, masker = self._recorder, self._recorder.masker
        verdict = verdict.reworded(masker.mask_text)
        named = [
            replace(v, metric=v.metric and masker.mask_name(v.metric)) for v in verdict.violations
        ]
        recorder.save_verdict(verdict := replace(verdict, violations=named))
        self._deliver()
        recorder.complete()
        record = RunRecord(recorder.folder, recorder.summary)
        record.stored_verdict = verdict  # a full disk may have refused the file
        self._history.add(record, self._seconds, recorder.announce)
        return record

    def _deliver(self) -> None:
        recorder, seconds, at_most = self._recorder, self._seconds, self._at_most
        # A store that has just used up the wrapper's time is not given as long again.
        seconds = min(seconds, _SECOND_CHANCE_SECONDS) if recorder.summary.undelivered else seconds
        if (
            not recorder.delivery.destinations
            or at_most(seconds) <= Leave.AFTER_STARTING_TO_PUBLISH
        ):
            return
        end = time.monotonic() + seconds

        def deadline(spare: float) -> float:
            left = at_most(math.inf) - min(spare, Leave.AFTER_PUBLISHED_FILES)
            return min(end - spare, time.monotonic() + left)

        for failure in describe_failures(recorder.deliver(self._connect(), seconds, deadline)):
            recorder.announce(failure)

    def _connect(self) -> Courier:
        """History and the upload share a courier, since each takes half a second to load an SDK."""
        self._courier = self._courier or self.enter_context(Courier())
        return self._courier


def code_of(trouble: Trouble) -> int:
    if isinstance(trouble, Fault):
        return trouble.code
    is_rays = Code.COMMAND_LINE <= trouble.exit_code < Code.WORKLOAD_FAILED
    return trouble.exit_code if is_rays else Code.SETUP
