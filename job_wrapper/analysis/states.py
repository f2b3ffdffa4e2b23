"""A test's state, which follows from its results alone, so that every machine agrees on it."""

import itertools
from collections.abc import Sequence
from typing import Literal, NamedTuple

from job_wrapper.analysis.runs import FAILURES, PASSES, UNJUDGED, Run, rebuilds
from job_wrapper.record.verdict import Status

State = Literal["unknown", "passing", "flaky", "failing", "consistently_failing", "jailed"]

REMEMBERED = 30
_PASSES_TO_RECOVER = 10
_BY_FAILURES_IN_A_ROW: tuple[State, ...] = ("failing", "consistently_failing", "jailed")


class Result(NamedTuple):
    """What one build says of a test, however many copies and retries it ran."""

    run: Run  # the one that decides
    status: str
    runs: list[Run]  # oldest first
    failures: list[Run]  # those that no retry made good

    @property
    def passed(self) -> bool:
        return self.status in PASSES

    @property
    def failed(self) -> bool:
        return self.status in FAILURES


def results_among(runs: Sequence[Run]) -> list[Result]:
    """Group the runs of one test and form by build. Both lists are newest first."""
    builds: dict[str, list[Run]] = {}
    key, last = "", None
    for run in reversed(runs):
        if run.build or not (last and _retries(run, last)):
            key = run.build or run.run_id
        builds.setdefault(key, []).append(last := run)
    return [_result_of(copies) for copies in reversed(builds.values())]


def deciding(results: Sequence[Result]) -> list[Result]:
    """The results that a state follows from. Platform faults, cancels and rebuilds say nothing."""
    kept: list[Result] = []
    oldest_first = results[::-1]
    is_late = rebuilds(each.run.git_commit for each in oldest_first)
    for result in [each for each in oldest_first if not next(is_late)]:
        # To reproduce a failure must not jail the test.
        is_repeat = result.failed and kept and kept[-1].failed and result.runs[0].rerun_of
        if (result.passed or result.failed or result.status == UNJUDGED) and not is_repeat:
            kept.append(result)
    return kept[::-1][:REMEMBERED]


def state_of(results: Sequence[Result]) -> State:
    if failures := len(standing_failures(results)):
        return _BY_FAILURES_IN_A_ROW[min(failures, len(_BY_FAILURES_IN_A_ROW)) - 1]
    if not (results and results[0].passed):
        return "unknown"
    judged = [result for result in results if result.status != UNJUDGED]
    recent = judged[:_PASSES_TO_RECOVER]
    if any(result.status == Status.FLAKY for result in recent):
        return "flaky"
    # To break once and be mended is not flaky.
    lapses = sum(not passed for passed, _ in itertools.groupby(each.passed for each in judged))
    return "flaky" if lapses > 1 and not all(each.passed for each in recent) else "passing"


def standing_failures(results: Sequence[Result]) -> list[Result]:
    """The failed results that no later pass on like hardware has cleared, newest first."""
    standing, passes = [], dict[str, Run]()
    for result in results:
        if not all(any(run.is_like(bad) for run in passes.values()) for bad in result.failures):
            standing.append(result)
        for run in result.runs:
            if run.passed and not any(map(run.is_like, result.failures)):
                passes[run.environment] = run
    return standing


def _retries(run: Run, earlier: Run) -> bool:
    return not earlier.passed and (run.attempt or 1) > (earlier.attempt or 1)


def _result_of(runs: list[Run]) -> Result:
    if len(runs) == 1 and (only := runs[0]).status != Status.FLAKY:  # as nearly all are
        return Result(only, only.status, runs, runs * only.failed)
    copies: list[list[Run]] = []  # the attempts of each
    for run in runs:
        retried = [c for c in copies if _retries(run, c[-1]) or run.rerun_of == c[-1].run_id]
        if retried:
            # A retry does not say which copy it is of, and must not hide another's failure.
            min(retried, key=lambda attempts: attempts[-1].failed).append(run)
        else:
            copies.append([run])
    ends = [next((r for r in reversed(c) if r.passed or r.failed), c[-1]) for c in copies]
    run = max(reversed(ends), key=lambda end: (end.failed, end.status == UNJUDGED, end.passed))
    status = run.status
    if run.passed:  # a pass on a retry is flaky only if the test itself had failed
        status = (Status.FLAKY if any(each.failed for each in runs) else Status.PASSED).value
    return Result(run, status, runs, [end for end in ends if end.failed])
