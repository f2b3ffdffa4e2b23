"""From a run's record to the test's verdict. Every screen shows the verdict that was saved."""

import time
from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import datetime

from job_wrapper.analysis.levels import FEWEST_RUNS
from job_wrapper.analysis.limits import Reported, Unmask, check_limits, limits_on
from job_wrapper.analysis.regressions import Baseline, Point
from job_wrapper.analysis.runs import Run, numbers_of
from job_wrapper.record.context import Purpose
from job_wrapper.record.metric import Declarations, Measured
from job_wrapper.record.run import RunRecord
from job_wrapper.record.summary import Outcome
from job_wrapper.record.verdict import Code, Status, Verdict, Violation
from job_wrapper.suite import Test
from job_wrapper.units import first_few


@dataclass(frozen=True)
class Circumstances:
    """What the runner knows of a run, and its record does not say."""

    cancelled_by: int = 0  # a signal, if a person asked
    fault: str | None = None  # what the platform reported
    fault_code: int = Code.PLATFORM
    exception: str | None = None  # the one that the log ends with
    reused: Reported | None = None  # what the reused stages measured when they ran
    history_fault: str | None = None  # why there is no baseline
    failed_earlier: bool = False  # in an earlier job of the same CI build
    unmask: Unmask = str  # puts the secrets back into a metric's name


def evaluate(
    record: RunRecord,
    test: Test,
    baseline: Baseline | None = None,
    circumstances: Circumstances | None = None,
) -> Verdict:
    """Judge a run from the arguments alone. A gated test cannot pass without a `baseline`."""
    known = circumstances or Circumstances()
    verdict = Verdict.of_outcome(record.summary, test.run.long_running)
    if not verdict.passed:
        return _explain_failure(record, verdict, known)
    has_gate = is_gated(record, test)
    if (test.limits or has_gate) and not record.has_its_numbers:
        reason = "The workload succeeded, but its results did not come back to be checked."
        return Verdict.of(Code.RESULTS_UNOBTAINABLE, reason)
    violations, caveat = _broken_limits(record, test, known), ""
    if has_gate and baseline:
        regressions, caveat = _check_gate(record, test, baseline, known)
        violations += regressions
    if violations:
        more = f" {len(violations) - 1} more limit(s) are broken." if violations[1:] else ""
        reason = f"{violations[0].message.rstrip('.')}.{more}"
        return Verdict.of(Code.LIMIT_BROKEN, reason, violations)
    if has_gate and not baseline:
        why = (known.history_fault or "its history is not at hand").rstrip(".")
        reason = f"The workload succeeded, but could not be checked for regressions: {why}."
        return Verdict.of(Code.RESULTS_UNOBTAINABLE, reason)
    # The attempt's number alone proves nothing, since Buildkite also counts repeats of a pass.
    if record.context.retry_of:
        verdict = Verdict(Status.FLAKY, 0, f"It passed only on attempt {record.context.attempt}.")
    elif known.failed_earlier:
        verdict = Verdict(Status.FLAKY, 0, "It passed, but had failed earlier in this build.")
    return replace(verdict, reason=f"{verdict.reason} {caveat}") if caveat else verdict


def is_gated(record: RunRecord, test: Test) -> bool:
    """A reproduction enters no baseline, but must fail as the original did."""
    is_exempt = record.context.parent or record.context.purpose in (Purpose.BISECT, Purpose.AB)
    return bool(test.fail_on_regression and not is_exempt)


def _explain_failure(record: RunRecord, implied: Verdict, known: Circumstances) -> Verdict:
    summary, outcome = record.summary, record.summary.outcome
    # The platform's word counts only where the workload did not end by its own doing.
    if outcome in (Outcome.CANCELLED, Outcome.LOST, Outcome.NOT_STARTED):
        if known.cancelled_by:
            return Verdict.of(128 + known.cancelled_by, summary.reason)
        if known.fault is not None:
            is_said = outcome is not Outcome.CANCELLED and known.fault in summary.reason
            cause = "" if is_said else f" Cause: {known.fault.rstrip('.')}."
            return Verdict.of(known.fault_code, summary.reason + cause)
        if summary.signal == "SIGKILL":  # nobody who cancels a test starts with that
            return Verdict.of(Code.PLATFORM, summary.reason)
    failed_first = outcome is Outcome.PREPARE_FAILED and len(summary.prepare_return_codes) == 1
    if failed_first and record.context.waits_for_nodes:
        return Verdict.of(Code.PREPARE_TIMEOUT, "The cluster's nodes did not all come up in time.")
    if known.exception:
        reason = f"{summary.reason} Its last traceback: {known.exception}"
        return Verdict.of(implied.exit_code, reason)
    return implied


def _broken_limits(record: RunRecord, test: Test, known: Circumstances) -> list[Violation]:
    """A limit on a reused stage holds for what that stage measured when it ran."""
    if not (limits := test.limits):
        return []
    own, now, broken = Reported.of(record), _end_of(record), []
    if known.reused and (on_reused := limits_on(limits, known.reused, known.unmask)):
        only_reused = on_reused.keys() - limits_on(limits, own, known.unmask).keys()
        limits = {name: limit for name, limit in limits.items() if name not in only_reused}
        broken = check_limits(on_reused, known.reused, now, known.unmask)
    return check_limits(limits, own, now, known.unmask) + broken


def _end_of(record: RunRecord) -> float:
    """Freshness is judged at the workload's end, by its machine's clock, however late we look."""
    if (finished_at := record.summary.finished_at) is None:
        return time.time()
    return datetime.fromisoformat(finished_at.replace("Z", "+00:00")).timestamp()


def _check_gate(
    record: RunRecord, test: Test, baseline: Baseline, known: Circumstances
) -> tuple[list[Violation], str]:
    """Return what `fail_on_regression` has against the run, and what a pass would not prove.

    A run passes only if its metrics are shown not to have regressed. So it also fails if it has
    lost a metric, or has none to judge.
    """
    reused = known.reused.measured if known.reused else Measured()
    run, own, old = Run.of(record), numbers_of(record), numbers_of(record, reused.metrics)
    point = Point(run.run_id, run.label, run.started_at, run.git_commit, False, "")
    numbers, unusable = old | own, reused.unusable | record.measured.unusable
    # A stage's numbers may be in the baseline already, and are then as they were judged there.
    news = {name: n for name, n in old.items() if n.value != baseline.last_value(name)} | own
    (after := baseline.copy()).add(point, news)
    findings = after.findings(numbers)

    violations = [each.as_violation() for each in findings if each.is_flagged]
    lost = baseline.missing(point, numbers)
    lost += [each.metric for each in findings if each.metric in unusable]
    declared = Declarations(test.definition().get("metrics") or {})
    lost = [name for name in lost if declared.of(known.unmask(name)).better != "none"]
    violations += [_lost(name, unusable.get(name)) for name in lost]
    if not (findings or violations):
        undirected = numbers.keys() & record.measured.unjudged
        violations.append(_nothing_to_judge([*undirected], [*unusable]))
    if not (young := [each for each in findings if each.verdict == "too_few_runs"]):
        return violations, ""
    runs = f"{min(each.earlier_runs for each in young)} of the {FEWEST_RUNS} that it takes"
    names = first_few([each.metric for each in young])
    return violations, f"There are too few earlier runs to judge {names}: {runs}."


def _lost(metric: str, reported: str | None) -> Violation:
    what = f"is {reported}, not a number" if reported else "is missing, though earlier runs had it"
    advice = "if that is meant, `job-wrapper accept` the test and run it again"
    return Violation(f"{metric} {what}; {advice}.", metric, "regression")


def _nothing_to_judge(undirected: Sequence[str], unusable: Sequence[str]) -> Violation:
    why = "the run reported no metric with a direction, and was too short to judge its duration"
    if unusable:
        why = f"{first_few(unusable)} gave no number"
    elif undirected:
        why = f"say under `metrics:` which way is better for {first_few(sorted(undirected))}"
    return Violation(f"fail_on_regression has nothing to judge: {why}.", None, "regression")
