"""One attempt at a test: submit the job, follow it, collect its record, judge and publish."""

import contextlib
import os
import shlex
import signal
import time
from collections.abc import Iterator
from dataclasses import replace

from job_wrapper.backends import Backend, CredentialsRefused, Fault, Job
from job_wrapper.backends.contract import OutOfMemory
from job_wrapper.errors import Refusal
from job_wrapper.record.context import Context, Origin
from job_wrapper.record.home import fallback_warning
from job_wrapper.record.log import LogWriter, put_back_if_needed, set_aside
from job_wrapper.record.parts import JobRef
from job_wrapper.record.run import RunRecord
from job_wrapper.record.summary import Outcome, Summary, timestamp
from job_wrapper.record.verdict import Code, Verdict
from job_wrapper.runner.ci_step import tags_for
from job_wrapper.runner.collect import collect_from_backend, collect_from_store
from job_wrapper.runner.expiry import expiry_warnings
from job_wrapper.runner.job_control import JobControl
from job_wrapper.runner.pace import PaceWatch
from job_wrapper.runner.poll import Poller, Relay
from job_wrapper.runner.publish import Publisher, Trouble
from job_wrapper.runner.request import RunRequest
from job_wrapper.runner.session import Session
from job_wrapper.store.handles import send_handle, was_cancelled_at
from job_wrapper.store.measuring import measure_leftovers
from job_wrapper.store.recorder import Recorder
from job_wrapper.store.recovery import recover
from job_wrapper.suite import Test
from job_wrapper.wrapper.checkout import with_checkout
from job_wrapper.wrapper.plan import Plan
from job_wrapper.wrapper.process.endings import KILLED_CODE

# The store is not needed to run a test, so one that is down holds up a job no longer than this.
_STORE_SECONDS = 10
_SLOW_SUBMIT_SECONDS = 1
_ENDED_FROM_OUTSIDE = (None, Outcome.CANCELLED, Outcome.LOST, Outcome.NOT_STARTED)


def make_attempt(
    request: RunRequest, number: int, retry_of: str | None, session: Session
) -> RunRecord:
    test, settings = request.test, request.settings
    origin = request.origin(number, retry_of)
    with _begin(request, origin, session) as runner:
        try:
            backend = request.new_backend()
            job = request.job(backend, runner.run_id, origin)
            job = replace(job, tags=tags_for(job)) if backend.is_remote else job
            backend.render(job)
            ref = job_ref(request, backend, job)
            for warning in expiry_warnings(backend, ref, job):
                runner.note(warning)
        except (Refusal, Fault) as trouble:
            return runner.conclude(trouble, settings.upload_timeout, has_started=False)
        if test.run.wait_for_nodes and not job.plan.origin.waits_for_nodes:
            runner.note(f"wait_for_nodes means nothing on the {request.backend} back end.")
        return runner.run(backend, ref, job)


def job_ref(request: RunRequest, backend: Backend, job: Job) -> JobRef:
    settings = request.settings
    limits = job.start_timeout, job.time_limit, settings.upload_timeout
    return JobRef(request.backend, settings.address, backend.handle(job), *limits)


def record_unstarted(
    request: RunRequest, session: Session, trouble: Trouble | None = None
) -> RunRecord:
    """Record an attempt that got no job. With no `trouble`, it was cancelled before its turn."""
    with _begin(request, request.origin(), session) as runner:
        return runner.conclude(trouble, request.settings.upload_timeout, has_started=False)


@contextlib.contextmanager
def _begin(request: RunRequest, origin: Origin, session: Session) -> Iterator["AttemptRunner"]:
    with request.new_run() as recorder:
        session.reporter.began(recorder.folder.run_id, recorder.summary.name, origin.attempt or 1)
        yield AttemptRunner(request.test, recorder, session, origin)


class AttemptRunner:
    """Sees one job through to its verdict. The caller must own the run's folder.

    `recorder` holds a stand-in for the record, until the wrapper's own has been collected.
    """

    def __init__(self, test: Test, recorder: Recorder, session: Session, origin: Origin) -> None:
        self._test, self._recorder, self._session = test, recorder, session
        self._folder, self._origin = recorder.folder, origin
        self.run_id = recorder.folder.run_id
        self._handle_is_in_store = bool(recorder.delivery.checkpoints)
        recorder.announce = self.note

    def note(self, text: str) -> None:
        self._session.reporter.note(self.run_id, self._recorder.masker.mask_text(text))

    def run(self, backend: Backend, ref: JobRef, job: Job | None) -> RunRecord:
        """Submit the job and follow it. `job` is None if we take over a running one."""
        backend.note = self.note
        if backend.is_remote and not job:
            set_aside(self._folder)
        log = LogWriter(self._folder, Plan.log_limit) if backend.is_remote else None

        def write_log(data: bytes) -> None:
            if log:
                log.write(data)
            self._session.reporter.output(self.run_id, data)

        timeout, upload = self._test.run.timeout, self._origin.upload
        pace = PaceWatch(self.run_id, timeout, upload, write_log, self.note)
        relay = Relay(self.run_id, pace.feed)
        poller = Poller(backend, relay, self._session, self.note)
        control = JobControl(backend, ref, self._session, poller.say, is_submitted=not job)
        with contextlib.ExitStack() as stack:
            if backend.is_remote:
                stack.enter_context(self._session.if_abandoned(lambda: self._last_words(control)))
            with self._session.stopping_with(control.stop_for_cancel), pace:
                trouble, platform_message = self._follow(backend, job, control, poller)
            if log:  # The job is remote, so its record has to be brought here.
                log.close()
                put_back_if_needed(self._folder)
                if trouble and (poller.may_run_on or control.may_run_on):
                    return self._leave_for_attach("The job may still be running", trouble)
                refused = self._collect(backend, ref, relay, poller) or poller.refused_log
                if refused and not self._recorder.summary.outcome:
                    return self._leave_for_attach(
                        "The job's record could not be collected", refused
                    )
            else:
                self._load_local_record(relay.summary)
            if platform_message and not (trouble or self._recorder.summary.outcome):
                trouble = Fault(platform_message)
            has_started = poller.has_started or relay.has_output
            attempt = self.conclude(trouble, ref.upload_timeout, has_started=has_started)
        try:
            self._session.with_retries(lambda: backend.cleanup(ref.handle), poller.say)
            self._folder.forget_job()
        except (Fault, Refusal) as error:
            self.note(f"Could not clean up after the job: {error}")
        return attempt

    def conclude(
        self, trouble: Trouble | None, upload_timeout: float, *, has_started: bool
    ) -> RunRecord:
        """Fill in what the record lacks, and then judge and publish it."""
        recorder, cancelled_by = self._recorder, self._cancelled_by()
        if recorder.summary.outcome is None and isinstance(trouble, OutOfMemory):
            recorder.summary.return_code, recorder.summary.signal = KILLED_CODE, "SIGKILL"
            reason = f"The workload ran out of memory: {trouble}."
            self._record_absence(Outcome.OUT_OF_MEMORY, reason)
        if recorder.summary.outcome is None:
            outcome = Outcome.LOST if has_started else Outcome.NOT_STARTED
            what = "ended without a record" if has_started else "did not start"
            why = "it was cancelled" if cancelled_by else str(trouble or "no cause is known")
            self._record_absence(outcome, f"The job {what}: {why.rstrip('.')}.")
        if not self._folder.has_context:
            self.save_context()
        if recorder.summary.measurements is None:  # Its wrapper did not get that far.
            measure_leftovers(recorder, in_a_hurry=bool(cancelled_by))
        # A stage leaves this warning to its test.
        if (warning := fallback_warning()) and not self._origin.stage:
            recorder.warn(warning)
        with Publisher(recorder, upload_timeout, self._session.at_most) as publisher:
            attempt = publisher.publish(publisher.judge(self._test, trouble, cancelled_by))
        self._session.reporter.ended(attempt)
        return attempt

    def save_context(self, origin: Origin | None = None) -> None:
        """Save a stand-in for the wrapper's context, which may never come."""
        origin = with_checkout(origin or self._origin, str(self._test.folder), os.environ)
        self._recorder.save_context(Context(**vars(origin), command=self._test.script))

    def _follow(
        self, backend: Backend, job: Job | None, control: JobControl, poller: Poller
    ) -> tuple[Trouble | None, str]:
        """Return what went wrong on the platform, if anything, and its word on the job's end."""
        ref = control.ref
        trouble = self._submit(backend, job, control) if job else None
        # A submit that seemed to fail may have gone through, and so may one that met a cancel.
        if trouble or self._cancelled_by():
            control.stop()
        if trouble:
            return trouble, ""
        status = poller.follow(ref.handle, ref.start_timeout, ref.time_limit)
        return status.fault, status.message

    def _submit(self, backend: Backend, job: Job, control: JobControl) -> Trouble | None:
        ref = control.ref
        if backend.is_remote:
            self.save_context(job.plan.origin)
            self._recorder.save_job(ref)
            self._recorder.save_summary()
            self._send_handle(ref)
            if self._cancelled_by():
                return Fault("it was cancelled")
        began = time.monotonic()
        try:
            control.submit(job)
        except (Fault, Refusal) as trouble:
            return trouble
        if backend.is_remote:
            self._recorder.save_job(ref)
        if url := ref.handle.get("url"):
            self.note(f"The job is at {url}")
        # Another machine's cancel finds no job to stop while the submit is under way.
        if time.monotonic() - began > _SLOW_SUBMIT_SECONDS:
            self._notice_cancel_in_store()
        return None

    def _send_handle(self, ref: JobRef) -> None:
        if not self._recorder.delivery.run_uri:
            return
        deadline = self._session.deadline_in(min(_STORE_SECONDS, ref.upload_timeout))
        failures = send_handle(self._recorder, ref, deadline)
        self._recorder.save_summary()
        self._handle_is_in_store = not failures
        if failures and not self._session.cancelled.is_set():
            self.note(f"Warning: only this machine can attach to the run. {failures[0]}")

    def _notice_cancel_in_store(self) -> None:
        uri = self._recorder.delivery.run_uri
        if not (uri and self._handle_is_in_store) or self._cancelled_by():
            return
        if was_cancelled_at(uri, self._session.deadline_in(_STORE_SECONDS)):
            self._folder.note_cancel_request()

    def _collect(
        self, backend: Backend, ref: JobRef, relay: Relay, poller: Poller
    ) -> CredentialsRefused | None:
        """Bring back a remote job's record. Return the refusal, if credentials were in the way."""
        kept, refused = None, None
        try:
            kept = self._session.with_retries(
                lambda: backend.collect(ref.handle, self._folder), poller.say
            )
        except (Fault, Refusal) as error:
            self.note(f"Could not collect the job's files: {error}")
            refused = error if isinstance(error, CredentialsRefused) else None
        if kept:
            collect_from_backend(self._recorder, kept)
        else:
            collect_from_store(self._recorder, relay.summary, self._session.at_most(3600))
        if self._recorder.summary.outcome in _ENDED_FROM_OUTSIDE:
            self._notice_cancel_in_store()
        return refused

    def _leave_for_attach(self, what: str, trouble: Trouble) -> RunRecord:
        """End our part, and keep the run open for `attach`, here and in the store.

        The exit code is one that is never retried, since a retry would pay for a second job.
        """
        why = str(trouble).rstrip(".")
        reason = self._recorder.masker.mask_text(f"{what}. {self._commands()} Cause: {why}.")
        cancelled_by = self._session.cancel_signal
        code = 128 + cancelled_by if cancelled_by else Code.RESULTS_UNOBTAINABLE
        verdict = Verdict.of(code, reason)
        summary = replace(self._recorder.summary, outcome=Outcome.LOST, reason=reason)
        summary.status, summary.exit_code = verdict.status.value, verdict.exit_code
        attempt = RunRecord(self._folder, summary)
        attempt.stored_verdict = verdict
        self._session.reporter.ended(attempt)
        return attempt

    def _last_words(self, control: JobControl) -> str:
        state = "has been told to stop" if control.is_stopped else "may still be running"
        text = f"The job of {self._test.name} {state}. {self._commands()}"
        return self._recorder.masker.mask_text(text)

    def _commands(self) -> str:
        uri = self._recorder.delivery.run_uri if self._handle_is_in_store else None
        run = shlex.quote(uri or self.run_id)
        return f"`job-wrapper cancel {run}` stops it, and `attach` collects its record."

    def _load_local_record(self, from_log: Summary | None) -> None:
        """Load the record that a wrapper on this machine has written."""
        with contextlib.suppress(OSError, ValueError):
            if not from_log or self._folder.is_finished:
                recover(self._folder)
                self._recorder = Recorder.reopen(self._folder, self._recorder.masker)
                self._recorder.announce = self.note
        if from_log and not self._recorder.summary.outcome:  # the disk was full
            self._recorder.summary = from_log
            self._recorder.delivery.take_over(from_log, is_stored=False)

    def _record_absence(self, outcome: Outcome, reason: str) -> None:
        """Make the record of a job that left none. Its times and resources stay null."""
        summary = self._recorder.summary
        summary.outcome, summary.reason = outcome, self._recorder.masker.mask_text(reason)
        summary.finished_at = timestamp(time.time())
        self._recorder.interrupt_cases()

    def _cancelled_by(self) -> int:
        from_another_shell = self._folder.cancel_was_requested
        return self._session.cancel_signal or (signal.SIGTERM if from_another_shell else 0)
