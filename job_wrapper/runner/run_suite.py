"""The way into the runner. A test goes through these modules in this order:

turns      it waits until no other test uses its paths
retry      it gets attempts until one passes or another cannot help
attempt    each is submitted, followed by `poll` and collected; stages/staged.py has stages
publish    each is judged by its history, and its verdict is saved and sent to the store
"""

from collections.abc import Sequence
from dataclasses import replace

from job_wrapper.backends import find_backend
from job_wrapper.errors import UNDELIVERED, Refusal
from job_wrapper.record.home import new_run_id
from job_wrapper.record.verdict import Code
from job_wrapper.runner import pending_tests
from job_wrapper.runner.request import RunRequest, TestResult
from job_wrapper.runner.retry import run_test
from job_wrapper.runner.session import Reporter, Session, run_all
from job_wrapper.runner.turns import RequestQueue
from job_wrapper.runner.undelivered import undelivered_of


def as_one_invocation(requests: Sequence[RunRequest], timeout: float | None) -> list[RunRequest]:
    """Number the requests of one command. Raises Refusal if one cannot be carried out."""
    numbered = []
    for position, request in enumerate(requests):
        find_backend(request.backend)
        if request.settings.require_upload and not request.settings.upload:
            message = "--require-upload needs somewhere to upload to, such as --upload URI"
            raise Refusal(message, Code.COMMAND_LINE)
        settings = replace(request.settings, invocation_size=len(requests), position=position)
        test = request.test if timeout is None else request.test.with_timeout(timeout)
        numbered.append(replace(request, test=test, settings=settings))
    return numbered


def run_suite(requests: Sequence[RunRequest], reporter: Reporter, jobs: int = 1) -> int:
    """Run what `as_one_invocation` gave, `jobs` at a time, and return the command's exit code."""
    session, results = Session(reporter), [TestResult.of(each.test) for each in requests]
    for request, result in zip(requests, results, strict=True):
        result.requires_upload = request.settings.require_upload
    queue = RequestQueue(requests)

    def work() -> None:
        for request in queue:
            if session.cancelled.is_set():
                return
            result = results[request.settings.position]
            run_test(request, result, session)
            reporter.test_ended(result, session)

    def report() -> None:
        if all(result.attempts for result in results):
            pending_tests.forget(requests)
        reporter.finished(results, session)

    try:
        _require_writable_stores(requests)
        pending_tests.save(requests)
        run_all([work] * min(jobs, len(requests)), session, report)
    except BaseException:
        reporter.close()  # or a live table would draw over the error
        raise
    return 128 + session.cancel_signal if session.cancel_signal else _exit_code(results)


def _require_writable_stores(requests: Sequence[RunRequest]) -> None:
    """Raises Refusal. Each store is tried once, in the folder of a test that it is to hold."""
    for request in {each.settings.upload: each for each in requests}.values():
        if request.settings.require_upload:
            delivery = request.recorder(new_run_id()).delivery
            delivery.require_writable(request.settings.upload_timeout)


def _exit_code(results: list[TestResult]) -> int:
    """Return the highest code. Ray's codes rise from the platform's faults to the test's own."""
    if not (failures := [result for result in results if result.verdict.exit_code]):
        has_lacking = any(result.requires_upload and undelivered_of(result) for result in results)
        return UNDELIVERED if has_lacking else 0
    if all(result.retry_is_due for result in failures):
        return Code.RETRY_DUE
    return max(result.verdict.exit_code for result in failures)
