"""One attempt at a staged test: its stages in order, its verdict, and the teardown."""

import math
import signal
import threading
import time
from dataclasses import replace

from job_wrapper.backends import Fault
from job_wrapper.errors import Refusal
from job_wrapper.record.parts import StageState
from job_wrapper.record.run import RunRecord
from job_wrapper.record.summary import Outcome
from job_wrapper.record.verdict import Code, Verdict
from job_wrapper.runner.publish import Publisher, Trouble, code_of
from job_wrapper.runner.request import RunRequest
from job_wrapper.runner.session import Reporter, Session
from job_wrapper.runner.stages.cache import input_files
from job_wrapper.runner.stages.record_writer import StagedRecordWriter, StageReporter, StageResult
from job_wrapper.runner.stages.requests import (
    Upstream,
    render_request,
    stage_request,
    triggered_request,
)
from job_wrapper.runner.stages.scripts import copy_outputs, reuse_for_rerun, run_script
from job_wrapper.runner.stages.services import LiveService, ServiceState
from job_wrapper.runner.stages.triggers import DetachedTest, RunTest, run_triggered
from job_wrapper.store.checkpoints import record_cancel_early
from job_wrapper.suite.schema.stage import Stage
from job_wrapper.suite.stage_tests import stage_test
from job_wrapper.wrapper.process.cancel_budget import Allow, Leave, extension_for

_TICK_SECONDS = 0.1


def make_staged_attempt(
    request: RunRequest, number: int, retry_of: str | None, session: Session, run_test: RunTest
) -> RunRecord:
    with request.new_run() as recorder, session.branch(Reporter()) as own_session:
        writer = StagedRecordWriter(request.test, recorder, session.reporter)
        publisher = Publisher(recorder, request.settings.upload_timeout, session.at_most)
        staged = _StagedRun(request, writer, publisher, own_session, run_test)
        # While we hold this lock, nobody takes the run for lost.
        with recorder.folder.claimed_if_free(), publisher:
            session.reporter.began(recorder.folder.run_id, writer.summary.name, number)
            writer.open(request.origin(number, retry_of))
            verdict = staged.run()
            writer.close()
            record = publisher.publish(verdict)
        for child in staged.detached:
            child.release()
    session.reporter.ended(record)
    return record


class _StagedRun:
    def __init__(
        self,
        request: RunRequest,
        writer: StagedRecordWriter,
        publisher: Publisher,
        session: Session,
        run_test: RunTest,
    ) -> None:
        self._request, self._writer, self._run_test = request, writer, run_test
        self._publisher, self._session = publisher, session
        # Stages with `always` run even after a cancel, so they need a session that it leaves alone.
        self._after_cancel = Session(Reporter(), session.clock)
        self._upstream = Upstream(writer.folder.run_id, list(request.test.inputs or ()))
        self._failure: StageResult | None = None
        self._is_over = threading.Event()
        self._services: list[LiveService] = []
        self.detached: list[DetachedTest] = []

    def run(self) -> Verdict:
        threading.Thread(target=self._watch_for_cancel, daemon=True).start()
        provisional = threading.Thread(target=self._record_a_long_cancel, daemon=True)
        provisional.start()
        verdict = None
        try:
            verdict = self._render_first() or self._run_stages()
        finally:  # a fault of our own must not leave a service either
            left_behind = self._tear_down(verdict)
            self._is_over.set()
            provisional.join()
        if left_behind and verdict.passed:
            return Verdict.of(Code.SETUP, f"Every stage passed. {left_behind[0]}")
        return verdict

    def _render_first(self) -> Verdict | None:
        """Find mistakes in any stage before the first one runs."""
        try:
            render_request(self._request)
            return None
        except (Refusal, Fault) as trouble:
            verdict = _verdict_on(trouble, "The test did not start: ")
        for name in self._writer.stages:
            self._writer.update(name, state=StageState.SKIPPED, reason="The test did not start.")
        summary = self._writer.summary
        summary.outcome = Outcome.NOT_STARTED
        summary.reason = self._writer.masker.mask_text(verdict.reason)
        return verdict

    def _run_stages(self) -> Verdict:
        for stage in self._request.test.stages or ():
            self._notice_cancel()
            if why := self._reason_to_skip(stage):
                self._writer.skip(stage.name, why)
                continue
            self._writer.begin(stage.name)
            result = self._run_stage(stage)
            self._writer.end(stage.name, result)
            self._notice_deaths(stage)
            if result.verdict.passed:
                self._upstream.outputs += stage.outputs or ()
            else:
                self._fail(stage, result)
        self._notice_cancel()
        self._writer.describe_end(self._failure)
        if self._failure:
            return self._failure.verdict
        verdict = self._publisher.judge(self._request.test, reused=self._writer.reused.reported)
        self._deactivate_if_gated(verdict)
        return verdict

    def _reason_to_skip(self, stage: Stage) -> str | None:
        if self._failure and not stage.always:
            return "The test had already stopped."
        if self._session.at_most(math.inf) < Leave.AFTER_STARTING_A_STAGE:
            return "The cancel left no time for it."
        service = stage.stress.service if stage.stress else None
        if self._failure and service and service not in self._upstream.urls:
            return "Its service was never ready."
        return None

    def _run_stage(self, stage: Stage) -> StageResult:
        request, reporter = self._request, StageReporter(self._writer, stage.name)
        parent = self._after_cancel if self._session.cancelled.is_set() else self._session
        try:
            with parent.branch(reporter) as session:
                if request.resumption and stage.name in request.resumption.runs:
                    return reuse_for_rerun(request, stage)
                if stage.service:
                    return self._deploy(stage, session)
                if stage.trigger:
                    return self._trigger(stage, session)
                return run_script(request, stage, self._upstream, session)
        except (Refusal, Fault) as trouble:
            if parent.cancelled.is_set():
                return StageResult(Verdict.of(128 + parent.cancel_signal, "It was cancelled."))
            return StageResult(_verdict_on(trouble, "It could not be run: "))
        finally:
            reporter.lines.flush()

    def _deploy(self, stage: Stage, session: Session) -> StageResult:
        request = stage_request(self._request, stage, self._upstream)
        input_files(stage_test(self._request.test, stage))
        self._services.append(service := LiveService(request, stage, self._writer))
        verdict = service.start(session)
        if service.url:
            self._upstream.add_service(stage, service.url)
        return StageResult(verdict)

    def _trigger(self, stage: Stage, session: Session) -> StageResult:
        request = triggered_request(self._request, stage, self._upstream)
        copy_outputs(self._upstream.outputs, self._request.test.folder, request.test.folder)
        if stage.wait is not False:
            return run_triggered(request, session, self._run_test)
        self.detached.append(child := DetachedTest(request, stage.name))
        self._writer.update(stage.name, run_id=child.run_id)
        reason = f"The test {request.test.name} goes on by itself, as run {child.run_id}."
        return StageResult(Verdict.of(0, reason), goes_on=True)

    def _fail(self, stage: Stage, result: StageResult) -> None:
        verdict = result.verdict.reworded(lambda text: f"Stage {stage.name}: {text}")
        if self._failure:
            self._writer.recorder.warn(verdict.reason)
        else:
            self._failure = replace(result, verdict=verdict)
            self._deactivate_if_gated(verdict)

    def _notice_deaths(self, during: Stage) -> None:
        """A service's death comes first: it is why the stage that used it failed."""
        for service in self._services if not self._session.cancelled.is_set() else ():
            if how := service.cause_of_death():
                reason = f"The service {service.name} died by the end of {during.name}: {how}."
                service.entry.deactivate(self._writer.masker.mask_text(f"it died: {how}."))
                self._writer.update(service.name, state=StageState.FAILED, reason=reason)
                self._writer.say(reason)
                self._failure = self._failure or StageResult(
                    Verdict.of(Code.WORKLOAD_FAILED, reason)
                )

    def _notice_cancel(self) -> None:
        if self._session.cancelled.is_set() and not self._failure:
            code = 128 + self._session.cancel_signal
            self._failure = StageResult(Verdict.of(code, "The test was cancelled between stages."))

    def _deactivate_if_gated(self, verdict: Verdict) -> None:
        for service in self._services if verdict.exit_code == Code.LIMIT_BROKEN else ():
            if service.entry.state is ServiceState.DEPLOYED:
                service.entry.deactivate(self._writer.masker.mask_text(verdict.reason))

    def _tear_down(self, verdict: Verdict | None) -> list[str]:
        """End the triggered tests and the services, last first. Return a warning for each left.

        After a pass, triggered tests go on, and so do services with `keep`.
        """
        has_passed = bool(verdict and verdict.passed)
        if not has_passed:
            for child in self.detached:
                child.cancel()
            for child in self.detached:
                patience = 60 + extension_for(child.grace)
                changes = child.outcome(self._session.at_most(patience) - Leave.AFTER_STAGES)
                state = StageState(changes.pop("state", StageState.CANCELLED))
                self._writer.update(child.stage, state=state, **changes)
        problems = []
        for service in reversed(self._services):
            if not (has_passed and service.keep()):
                problems.append(service.tear_down(self._session))
        for problem in (left_behind := list(filter(None, problems))):
            self._writer.recorder.warn(problem)
        return left_behind

    def _record_a_long_cancel(self) -> None:
        """We may be killed during a long grace period, so the outcome does not wait for its end."""
        if not extension_for(self._request.test.run.grace):
            return
        while not self._session.cancelled.is_set():
            if self._is_over.wait(_TICK_SECONDS):
                return
        if self._is_over.wait(Allow.A_STAGE_BEFORE_AN_EARLY_RECORD):
            return
        number = signal.Signals(self._session.cancel_signal)
        summary = replace(
            self._writer.summary,
            outcome=Outcome.CANCELLED,
            return_code=128 + number,
            signal=number.name,
            reason=f"The test was cancelled by {number.name}.",
        )
        record_cancel_early(
            self._writer.recorder, summary, lambda: 0 if self._is_over.is_set() else math.inf
        )

    def _watch_for_cancel(self) -> None:
        """Pass on `job-wrapper cancel`, and start the teardown if a stage is slow to stop."""
        folder, session = self._writer.folder, self._session
        while session.at_most(math.inf) > Leave.AFTER_STAGES:
            if self._is_over.wait(_TICK_SECONDS):
                return
            if not session.cancelled.is_set() and folder.cancel_was_requested:
                session.cancel(signal.SIGTERM)
        for hurry in (False, True):
            self._after_cancel.cancel(session.cancel_signal)
            for service in self._services[::-1]:
                if not service.entry.kept_until:
                    service.request_teardown(hurry)
            time.sleep(_TICK_SECONDS)


def _verdict_on(trouble: Trouble, opening: str) -> Verdict:
    return Verdict.of(code_of(trouble), f"{opening}{str(trouble).rstrip('.')}.")
