"""Attempts at one test, until it passes or another attempt cannot help."""

import os
import random
from pathlib import Path

from job_wrapper.record.files import append_line
from job_wrapper.record.run import RunRecord
from job_wrapper.record.verdict import Code, Status, Verdict
from job_wrapper.runner.attempt import make_attempt, record_unstarted
from job_wrapper.runner.ci_step import number_in
from job_wrapper.runner.lost_jobs import settle_lost_jobs
from job_wrapper.runner.request import RunRequest, TestResult
from job_wrapper.runner.session import Session
from job_wrapper.runner.shared_history import index_result
from job_wrapper.runner.turns import turn
from job_wrapper.units import format_duration

_LONGEST_DELAY = 1800
# Mistakes in the request would only be made again, and a failed upload never reruns a workload.
# The last is also the code of a job that may still be running.
_NEVER_RETRIED = (Code.COMMAND_LINE, Code.CONFIGURATION, Code.SETUP, Code.RESULTS_UNOBTAINABLE)


def run_test(request: RunRequest, result: TestResult, session: Session) -> None:
    """Add each attempt to `result` as it ends, and then say if the test's state has changed."""
    with turn(request, session) as has_its_turn, session.clock.honouring(request.test.run.grace):
        if has_its_turn:
            _make_attempts(request, result, session)
        else:
            result.attempts.append(attempt := record_unstarted(request, session))
            _append_summary(attempt, request.settings.summary_file, session)
    if not (session.cancelled.is_set() or result.retry_is_due):
        run_id = result.attempts[-1].run_id
        if change := index_result(run_id, os.environ.get("JOB_WRAPPER_WEBHOOK_URL")):
            session.reporter.note(run_id, change)


def most_retries() -> int | None:
    """Return Ray's cap on the retries of a Buildkite step."""
    return number_in("BUILDKITE_MAX_RETRIES")


def _make_attempts(request: RunRequest, result: TestResult, session: Session) -> None:
    """Make attempts until one passes, or another cannot help.

    There is one budget of retries, and those that Buildkite has made count against it. A step
    that runs just this test leaves its retries to Buildkite, which gives each a fresh agent.
    """
    used = number_in("BUILDKITE_RETRY_COUNT") or 0
    if (budget := request.settings.retries) is None:
        budget = request.test.run.num_retries
    in_buildkite = os.environ.get("BUILDKITE") == "true" or "BUILDKITE_RETRY_COUNT" in os.environ
    if in_buildkite and (most := most_retries()) is not None:
        budget = min(budget, most)
    while True:
        previous = result.attempts[-1].run_id if result.attempts else None
        result.attempts.append(attempt := _attempt(request, used + 1, previous, session))
        _append_summary(attempt, request.settings.summary_file, session)
        is_cancelled = session.cancelled.is_set() or attempt.folder.cancel_was_requested
        if used >= budget or is_cancelled or not _may_help(request, attempt.verdict):
            return
        if in_buildkite and request.settings.invocation_size == 1 and not request.triggered_by:
            result.retry_is_due = True
            return
        first_delay = request.settings.retry_delay if attempt.verdict.is_infrastructure else 0
        delay = _backoff(first_delay, used)
        used += 1
        when = f"in {format_duration(delay)}" if delay else "now"
        session.reporter.note(attempt.run_id, f"Retry {used} of {budget} starts {when}.")
        if session.cancelled.wait(delay):
            return


def _attempt(request: RunRequest, number: int, retry_of: str | None, session: Session) -> RunRecord:
    if earlier := settle_lost_jobs(request, session):
        return earlier
    if not request.test.stages:
        return make_attempt(request, number, retry_of, session)
    from job_wrapper.runner.stages.staged import make_staged_attempt  # most tests need none of it

    return make_staged_attempt(request, number, retry_of, session, run_test)


def _append_summary(attempt: RunRecord, path: str | None, session: Session) -> None:
    try:
        if path:
            append_line(Path(path), attempt.summary.to_json())
    except OSError as error:
        session.reporter.note(attempt.run_id, f"Could not append to {path}: {error.strerror}.")


def _may_help(request: RunRequest, verdict: Verdict) -> bool:
    if verdict.is_infrastructure:
        return verdict.exit_code not in _NEVER_RETRIED
    return verdict.status in (Status.FAILED, Status.TIMEOUT) and request.test.run.retry_on_failure


def _backoff(first: float, retries_so_far: int) -> float:
    return min(first * 2.0 ** min(retries_so_far, 20), _LONGEST_DELAY) * random.uniform(0.5, 1)
