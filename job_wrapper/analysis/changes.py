"""How a test has changed between two versions: its result, and its metrics beyond their noise."""

import itertools
import math
import statistics
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Literal

from job_wrapper.analysis.regressions import times_worse
from job_wrapper.analysis.runs import Numbers
from job_wrapper.analysis.states import Result, standing_failures
from job_wrapper.analysis.versions import Version, at_nearest_ancestor, of_branch, version_of

_SMALLEST_SHARE = 0.05
_RUNS_FOR_NOISE = 10
_FEWEST_FOR_NOISE = 5
# For normal noise, one difference in 150 between two runs is this many times the median one.
_MEDIAN_DIFFERENCES = 4
_STANDARD_ERRORS = 3


@dataclass(frozen=True)
class MetricChange:
    metric: str
    unit: str | None
    before: float
    after: float | None  # None if it is no longer measured
    is_worse: bool
    factor: float | None  # at least 1; None unless both values are positive


@dataclass(frozen=True)
class Progress:
    """How a test has changed since an earlier version."""

    before: Literal["passed", "failed"] | None  # None if it has no result there
    metrics: list[MetricChange] = field(default_factory=list)
    caveat: str | None = None


def progress_since(
    since: Version,
    results: Sequence[Result],
    judged: Sequence[Result],
    numbers_of: Callable[[Result], Numbers],
) -> Progress:
    """`results` are those of the later version, and `judged` all its test's passes and failures."""
    # A tag is often on a commit that only sets the version, which no nightly build saw.
    own = [each for each in judged if since.holds(each.run)]
    if not (then := of_branch(own or at_nearest_ancestor(judged, since), None)):
        return Progress(None)
    has_failed = any(not each.run.only_regressed for each in standing_failures(then))
    caveat = None if own else f"Compared with {version_of(then[0].run)}, an ancestor."
    changes = []
    if pair := comparable_pair(then, results):
        changes = changes_beyond_noise(*pair, judged, numbers_of)
    elif all(any(each.run.ran_through for each in side) for side in (then, results)):
        caveat = "It ran on other hardware, so no number is compared."
    return Progress("failed" if has_failed else "passed", changes, caveat)


def comparable_pair(olds: Sequence[Result], news: Sequence[Result]) -> tuple[Result, Result] | None:
    """The newest two that both got to their end, on like hardware."""
    pairs = (
        (old, new)
        for new in news
        for old in olds
        if old.run.ran_through and new.run.ran_through
        if new.run.is_like(old.run) or not new.run.backend
    )
    return next(pairs, None)


def changes_beyond_noise(
    old: Result, new: Result, history: Sequence[Result], numbers_of: Callable[[Result], Numbers]
) -> list[MetricChange]:
    """The largest change comes first. The runs up to the later one show each metric's noise."""
    earlier = (
        each
        for each in history
        if each.run.ran_through
        and each.run.environment == old.run.environment
        and each.run.position <= max(old.run.position, new.run.position)
    )
    series = [numbers_of(each) for each in itertools.islice(earlier, _RUNS_FOR_NOISE)]
    return _metric_changes(numbers_of(old), numbers_of(new), series)


def _metric_changes(old: Numbers, new: Numbers, series: Sequence[Numbers]) -> list[MetricChange]:
    changes = []
    for metric, before in old.items():
        if (after := new.get(metric)) is None:
            if before.better:
                changes.append(MetricChange(metric, before.unit, before.value, None, True, None))
            continue
        if not after.better or max(abs(before.value), abs(after.value)) < (after.floor or 0):
            continue
        share = _SMALLEST_SHARE if after.threshold is None else after.threshold
        margin = max(
            share * min(abs(before.value), abs(after.value)),
            _STANDARD_ERRORS * math.hypot(before.error or 0, after.error or 0),
            _noise([each[metric].value for each in series if metric in each], before.value),
        )
        if abs(after.value - before.value) > margin:
            worse = times_worse(before.value, after.value, after.better)
            is_worse = (after.value > before.value) == (after.better == "lower")
            factor = worse and max(worse, 1 / worse)
            changes.append(
                MetricChange(metric, after.unit, before.value, after.value, is_worse, factor)
            )
    return sorted(changes, key=lambda each: (-(each.factor or math.inf), each.metric))


def _noise(values: Sequence[float], level: float) -> float:
    """A step is one large difference among many, so it hardly moves their median."""
    if len(values) < _FEWEST_FOR_NOISE:
        return 0
    # Noise grows with a metric's level, which may have been far lower when it was `level`.
    scale = min(1, abs(level) / (statistics.median(map(abs, values)) or 1))
    differences = (abs(one - other) for one, other in itertools.pairwise(values))
    return _MEDIAN_DIFFERENCES * statistics.median(differences) * scale
