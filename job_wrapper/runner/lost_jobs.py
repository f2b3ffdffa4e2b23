"""What a retry of a CI step does about the jobs that a lost agent left running.

It attaches to one that is doing exactly the work that is asked for now, and stops any other.
"""

import time
from collections import defaultdict
from collections.abc import Iterator, Mapping

from job_wrapper.backends import Backend, Fault, JobState, find_backend
from job_wrapper.errors import Refusal
from job_wrapper.record.home import is_run_id, new_run_id
from job_wrapper.record.parts import JobRef
from job_wrapper.record.run import RunRecord
from job_wrapper.record.verdict import Status
from job_wrapper.runner.attempt import AttemptRunner, job_ref, record_unstarted
from job_wrapper.runner.ci_step import (
    ATTEMPT_TAG,
    CI_JOB_TAG,
    STEP_TAG,
    WORK_TAG,
    CiStep,
    current_step,
    tags_for,
)
from job_wrapper.runner.definitions import masker_for
from job_wrapper.runner.request import RunRequest
from job_wrapper.runner.session import Reporter, Session
from job_wrapper.runner.stages.requests import script_requests
from job_wrapper.store.handles import note_stored_handle, was_judged_at

Tags = Mapping[str, str]

_WINDING_DOWN_SECONDS = 300


def settle_lost_jobs(request: RunRequest, session: Session) -> RunRecord | None:
    """Return the run that stands for this attempt, or None if a new job may be started."""
    if not ((step := current_step()) and step.attempt):
        return None
    for own in _remote_requests(request):
        try:
            if record := _settle(own, step, session):
                return record
        except Refusal as refusal:
            # A role that may not list jobs can still run them.
            _say(own, session, f"Warning: no job of an earlier attempt was looked for: {refusal}.")
        except Fault as fault:
            why = f"an earlier attempt's job may be running, and could not be looked for: {fault}"
            return record_unstarted(request, session, Fault(why, fault.code))
    return None


def _remote_requests(request: RunRequest) -> Iterator[RunRequest]:
    """A triggered test is left out, since it looks for its own jobs when its turn comes."""
    requests = script_requests(request) if request.test.stages else [request]
    return (each for each in requests if find_backend(each.backend).is_remote)


def _settle(request: RunRequest, step: CiStep, session: Session) -> RunRecord | None:
    backend = request.new_backend()
    try:
        job = request.job(backend, new_run_id(), request.origin())
        handle, ours = backend.handle(job), tags_for(job)
    except (Refusal, Fault):
        return None  # The attempt itself will say what is wrong.
    live = session.with_retries(
        lambda: backend.live_jobs(handle, STEP_TAG, ours[STEP_TAG]), lambda _text: None
    )
    earlier = {
        run_id: tags
        for run_id, tags in live.items()
        if is_run_id(run_id) and _attempt_of(tags) < step.attempt
    }
    is_sure = step.may_stop and not _are_of_several_legs(earlier)
    for run_id, tags in earlier.items():
        if not is_sure:
            _say(request, session, _doubt_about(request, run_id))
            continue
        is_same_work = len(earlier) == 1 and tags.get(WORK_TAG, "") == ours.get(WORK_TAG)
        if record := _take_over(request, run_id, session, may_attach=is_same_work):
            return record
    return None


def _attempt_of(tags: Tags) -> float:
    text = tags.get(ATTEMPT_TAG, "")
    return int(text) if text.isdecimal() else float("inf")


def _are_of_several_legs(jobs: Mapping[str, Tags]) -> bool:
    """One attempt at one leg is one CI job. Two show that the step has legs which look alike."""
    ci_jobs = defaultdict(set)
    for tags in jobs.values():
        ci_jobs[_attempt_of(tags)].add(tags.get(CI_JOB_TAG))
    return any(len(each) > 1 for each in ci_jobs.values())


def _doubt_about(request: RunRequest, run_id: str) -> str:
    uri = request.recorder(run_id).delivery.run_uri
    advice = f"If its agent was lost, `job-wrapper cancel {uri}` stops it. " if uri else ""
    return (
        f"Warning: the job of run {run_id} is left running, as it may be that of a parallel leg. "
        f"{advice}Give each leg a JOB_WRAPPER_STEP of its own, and a retry will know its job."
    )


def _take_over(
    request: RunRequest, run_id: str, session: Session, *, may_attach: bool
) -> RunRecord | None:
    """See the job to its end. Return its run if that is the result, or if the job is left."""
    recorder = request.recorder(run_id)
    folder, uri = recorder.folder, recorder.delivery.run_uri
    # Whoever gave the run its verdict has stopped the job, which is only winding down.
    if folder.is_finished or (uri and was_judged_at(uri, session.deadline_in(30))):
        return None
    folder.create()
    with folder.owned_if_free() as is_ours:
        if not is_ours:
            return None
        # The handle is made here, so nothing that the platform said decides where requests go.
        origin, maker = request.origin(), request.new_backend()
        job = request.job(maker, run_id, origin)
        ref = job_ref(request, maker, job)
        note_stored_handle(recorder.delivery)
        recorder.save_job(ref)
        recorder.save_summary()
        # A job that still waits has done no work, and may have been told to stop already.
        watcher = request.new_backend()
        attaches = may_attach and _is_running(watcher, ref)
        action = "Attaching to it." if attaches else "Stopping it first."
        _say(request, session, f"An earlier attempt left the job of run {run_id} running. {action}")
        if attaches:
            session.reporter.began(run_id, recorder.summary.name, 1)
        else:
            folder.note_cancel_request()
            try:
                session.with_retries(lambda: watcher.cancel(ref.handle), lambda _text: None)
            except (Fault, Refusal) as error:
                _say(request, session, f"It could not be stopped, so we wait for its end: {error}")
        with session.branch(session.reporter if attaches else Reporter()) as own:
            runner = AttemptRunner(request.test, recorder, own, origin)
            runner.save_context()
            record = runner.run(request.new_backend(), ref, None)
    # An agent that was only cut off stops its job once it hears that it has been given up on.
    was_stopped_by_agent = record.verdict.status is Status.CANCELLED and not (
        session.cancelled.is_set() or folder.cancel_was_requested
    )
    if not folder.is_finished or (attaches and not was_stopped_by_agent):
        return record
    # A stopped job may still be saving its state, where the new job will look for it.
    deadline = session.deadline_in(_WINDING_DOWN_SECONDS)
    while time.monotonic() < deadline() and _is_running(watcher, ref):
        session.cancelled.wait(watcher.poll_seconds)
    return None


def _is_running(backend: Backend, ref: JobRef) -> bool:
    try:
        return backend.status(ref.handle).state is JobState.RUNNING
    except (Fault, Refusal):
        return False


def _say(request: RunRequest, session: Session, text: str) -> None:
    session.reporter.note("", masker_for(request.test).mask_text(f"{request.test.name}: {text}"))
