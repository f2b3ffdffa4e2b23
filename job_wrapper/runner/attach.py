"""Following and cancelling a run that another process started."""

import contextlib
import signal
import time
from collections.abc import Iterator
from dataclasses import replace

from job_wrapper.backends import Backend, Fault, find_backend
from job_wrapper.backends.contract import UntrustedHandle
from job_wrapper.errors import Refusal
from job_wrapper.masking.masker import Masker
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.home import folder_of
from job_wrapper.record.log import LogReader
from job_wrapper.record.parts import JobRef, StageState
from job_wrapper.record.run import RunRecord
from job_wrapper.record.verdict import Code, Verdict
from job_wrapper.runner.attempt import AttemptRunner
from job_wrapper.runner.publish import Publisher
from job_wrapper.runner.session import Reporter, Session
from job_wrapper.runner.stages.record_writer import state_of
from job_wrapper.runner.stages.services import countdown, services_of_run, tear_down
from job_wrapper.store.handles import open_here, request_cancel_in, stored_handle
from job_wrapper.store.local import fetch, find_local, load
from job_wrapper.store.recorder import Recorder
from job_wrapper.store.remote import PATIENCE_SECONDS, Parts, RunStore, is_uri
from job_wrapper.suite import Test
from job_wrapper.wrapper.plan import Plan
from job_wrapper.wrapper.process.cancel_requests import request_cancel

_POLL_SECONDS = 0.1
_STORE_SECONDS = 60


def recorded_test(record: RunRecord) -> Test | None:
    """Return the test as recorded, with placeholders for its secrets. A plain `run` has none."""
    if not (test := record.context.test):
        return None
    return Test.from_definition(test.definition, test.suite_file, test.is_smoke)


def find_run(reference: str, address: str | None, *, trusts_record: bool) -> RunFolder:
    """Find a run on this machine. One that is given by its URI is first put on record here."""
    if not is_uri(reference):
        return find_local(reference)
    with RunStore(reference, _STORE_SECONDS) as store, store.download(Parts.RECORD) as copy:
        folder = folder_of(copy.run_id)
        if folder.is_run and not load(folder).provenance:  # It was started or opened here.
            return folder
        if not (copy.stored_verdict or folder.is_run) and (job := stored_handle(store)):
            open_here(copy, store, _checked(job, copy, address, trusts_record), folder)
            return folder
        if not copy.summary.outcome:
            where = copy.context.host or "another machine"
            message = f"{copy.run_id} has no remote job, so it can be reached only on {where}"
            raise Refusal(message, Code.SETUP)
    fetch(reference, None, lambda _warning: None)
    return folder


def _checked(job: JobRef, copy: RunRecord, address: str | None, trusts_record: bool) -> JobRef:
    """Requests carry the user's credentials, so the record alone does not say where they go."""
    backend = find_backend(job.backend)(address)
    if not (backend.is_remote and recorded_test(copy)):
        raise Refusal(f"the record of {copy.run_id} is not that of a remote job", Code.SETUP)
    try:
        return replace(job, address=address, handle=backend.checked_handle(job.handle, copy.run_id))
    except UntrustedHandle as doubt:
        if trusts_record:
            return job
        advice = "if you trust all who can write to the store, add --trust-record"
        raise Refusal(f"{doubt}; {advice}", Code.SETUP) from None
    except (KeyError, TypeError, ValueError):
        raise Refusal(f"the stored handle is not that of {copy.run_id}", Code.SETUP) from None


def attach(folder: RunFolder, reporter: Reporter) -> RunRecord:
    """Relay the run's log until it is over. If its runner is gone, take its place."""
    reader, shown = LogReader(folder), 0
    while True:
        with folder.owned_if_free() as is_ours:
            record = load(folder)
            if is_ours and not record.stored_verdict and (test := recorded_test(record)):
                if not test.stages:
                    return _take_over(test, record, Session(_ResumedReporter(reporter, shown)))
                _relay(reader, folder, reporter)
                return _finish_abandoned_stages(record, reporter)
        is_over = is_ours and _has_stopped(folder)
        shown += _relay(reader, folder, reporter)
        if is_over:
            return load(folder)
        time.sleep(_POLL_SECONDS)


def cancel(folder: RunFolder, uri: str | None = None) -> bool:
    """Ask the run to stop. Return False if it was over already.

    With `uri`, the run's runner may be on another machine, and is told through the store.
    """
    has_stopped, record = _has_stopped(folder), load(folder)
    # A staged run has no wrapper of its own, and is not over before its teardown and verdict.
    if has_stopped and (record.stored_verdict or not record.stages):
        _clean_up_leftover_job(record)
        return False
    folder.note_cancel_request()
    if record.stages:
        return True
    if job := folder.job():
        if uri:
            with RunStore(uri, _STORE_SECONDS, patience=PATIENCE_SECONDS) as store:
                request_cancel_in(store)
        with _backend_to_cancel(folder, job) as backend:
            backend.cancel(job.handle)
        return True
    # The wrapper opens its pipe a moment after its record first shows, and closes it to upload.
    give_up = time.monotonic() + 5
    while not request_cancel(folder) and load(folder).summary.outcome is None:
        if time.monotonic() > give_up:
            raise Refusal(f"the wrapper of {folder.run_id} is not on this machine", Code.SETUP)
        time.sleep(_POLL_SECONDS)
    return True


def _clean_up_leftover_job(record: RunRecord) -> None:
    """A run that is over still refers to its job if that could not be stopped or cleaned up."""
    with (folder := record.folder).owned_if_free() as is_ours:
        if is_ours and record.stored_verdict and (job := folder.job()):
            with _backend_to_cancel(folder, job) as backend:
                backend.cancel(job.handle)
                backend.cleanup(job.handle)
            folder.forget_job()


@contextlib.contextmanager
def _backend_to_cancel(folder: RunFolder, job: JobRef) -> Iterator[Backend]:
    try:
        yield find_backend(job.backend)(job.address)
    except Fault as fault:
        raise Refusal(f"could not cancel {folder.run_id}: {fault}", fault.code) from None


def _relay(reader: LogReader, folder: RunFolder, reporter: Reporter) -> int:
    size = 0
    for data in reader.read():
        size += len(data)
        reporter.output(folder.run_id, data)
    return size


def _take_over(test: Test, record: RunRecord, session: Session) -> RunRecord:
    folder = record.folder
    job = folder.job() or JobRef("local", None, {"run_id": folder.run_id}, start_timeout=60)
    backend = find_backend(job.backend)(job.address)
    recorder = Recorder.reopen(folder, Masker.for_environment())
    return AttemptRunner(test, recorder, session, record.context).run(backend, job, None)


def _finish_abandoned_stages(record: RunRecord, reporter: Reporter) -> RunRecord:
    """Follow the stage that was running to its end. Later ones are left to `rerun --from`."""
    folder = record.folder
    recorder = Recorder.reopen(folder, Masker.for_environment())
    recorder.announce = lambda text: reporter.note(folder.run_id, text)
    for stage in record.stages:
        is_open = stage.state is StageState.LOST and stage.kind != "service"
        if is_open and stage.run_id and (own := folder_of(stage.run_id)).is_run:
            if folder.cancel_was_requested:
                cancel(own)
            if not _has_stopped(own):
                recorder.announce(f"Waiting for the stage's run {own.run_id}.")
            if verdict := attach(own, Reporter()).stored_verdict:
                stage.state, stage.reason = state_of(verdict), verdict.reason
    recorder.save_stages(record.stages)
    for service in services_of_run(folder.run_id):
        if problem := tear_down(service, countdown()):
            recorder.warn(f"The service {service.stage} may be left behind: {problem}.")
    code = 128 + signal.SIGTERM if folder.cancel_was_requested else Code.PLATFORM
    verdict = Verdict.of(code, "The command that ran the stages was killed before their end.")
    with Publisher(recorder, Plan.upload_timeout) as publisher:
        return publisher.publish(verdict)


def _has_stopped(folder: RunFolder) -> bool:
    load(folder)  # this records a run whose wrapper has vanished
    with folder.claimed_if_free() as free:
        return free and not folder.is_under_way


class _ResumedReporter(Reporter):
    """Leaves out the start of the log, which has been shown already."""

    def __init__(self, reporter: Reporter, shown: int) -> None:
        self._reporter, self._shown = reporter, shown

    def output(self, run_id: str, data: bytes) -> None:
        if rest := data[self._shown :]:
            self._reporter.output(run_id, rest)
        self._shown = max(0, self._shown - len(data))

    def note(self, run_id: str, text: str) -> None:
        self._reporter.note(run_id, text)
