"""Following all of a test's metrics through comparable builds, and what is found on the way."""

import math
import statistics
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any, Literal, NamedTuple

from job_wrapper.analysis.runs import Number, Numbers, Run
from job_wrapper.analysis.steps import Judgement, MetricVerdict, Step, Tracker
from job_wrapper.record.metric_units import Direction, format_value
from job_wrapper.record.verdict import Violation
from job_wrapper.units import finite

Ending = Literal["mended", "accepted", "improved"]

_PAST_STEPS_A_METRIC = 10
_NOISE_IN_A_STEP = 0.5  # The first runs of a step may lie this share of it beyond its level.


class Point(NamedTuple):
    """One build in a series, named by its newest run."""

    run_id: str
    label: str | None
    started_at: str | None
    commit: str | None
    passed: bool
    reused_stages: str  # one name a line
    accepted: tuple[str | None, ...] = ()  # the metrics whose level was accepted here; None for all

    @property
    def title(self) -> str:
        return self.label or self.run_id


@dataclass
class Finding:
    """One metric of one run, or one of its open steps."""

    test: str
    metric: str
    run_id: str
    label: str | None
    started_at: str | None
    value: float  # for a step, the level now
    better: Direction | None
    unit: str | None = None
    environment: str = ""
    verdict: MetricVerdict | None = None  # None where the metric is not judged
    baseline: float | None = None  # for a step, the level before
    limit: float | None = None  # anything worse is flagged
    earlier_runs: int = 0  # that it was judged on
    since: str | None = None  # the label or id of the run where the change first showed
    first_bad_run: str | None = None
    last_good_commit: str | None = None
    first_bad_commit: str | None = None
    is_reset: bool = False  # a person accepted this level

    @property
    def is_flagged(self) -> bool:
        return self.verdict in ("suspect", "regressed")

    @property
    def times_worse(self) -> float | None:
        return times_worse(self.baseline, self.value, self.better)

    @property
    def commits(self) -> str | None:
        """The range that holds the cause, as git writes it."""
        good, bad = self.last_good_commit, self.first_bad_commit
        return f"{good[:12]}..{bad[:12]}" if good and bad and good != bad else None

    def rank(self) -> tuple[bool, float, str, str]:
        """Sorts the flagged ones first, and of those the worst."""
        return not self.is_flagged, -(self.times_worse or math.inf), self.test, self.metric

    def sentence(self) -> str:
        value, before = (format_value(n or 0, self.unit) for n in (self.value, self.baseline))
        if self.verdict == "improved":
            change = f"has improved from {before} to {value} since {self.since}"
            return f"{self.metric} {change}, and that is its baseline now."
        worse = f" ({self.times_worse:.2f}x worse)" if self.times_worse else ""
        is_older = self.first_bad_run != self.run_id
        since = f", and has been worse since {self.since}" if is_older else ""
        commits = f"; the change is in {self.commits}" if self.commits else ""
        return f"{self.metric} is {value} against a baseline of {before}{worse}{since}{commits}."

    def as_violation(self) -> Violation:
        low, high = (None, self.limit) if self.better == "lower" else (self.limit, None)
        return Violation(self.sentence(), self.metric, "regression", self.value, low, high)


@dataclass(frozen=True)
class Series:
    metric: str
    better: Direction | None
    environment: str
    points: list[Finding]  # oldest first


@dataclass(frozen=True)
class PastStep:
    """A regression that is over, or an improvement."""

    metric: str
    unit: str | None
    better: Direction | None
    before: float
    after: float
    ending: Ending
    first: Point  # where it first showed
    last: Point  # where it was found mended, was accepted, or became the baseline


@dataclass(frozen=True)
class Acceptance:
    """A person has accepted the level of one run."""

    run_id: str | None
    position: str
    line: str
    environment: str | None  # A reset of format 1 or 2 holds on any hardware.
    metric: str | None  # None for all
    steps: list[dict[str, Any]]  # those that were open at that run

    def covers_run(self, run: Run) -> bool:
        is_alike = self.environment in (None, run.environment)
        return is_alike and self.line in (run.line, run.base) and run.position <= self.position

    def covers_step(self, finding: Finding) -> bool:
        return any(_covers(step, finding) for step in self.steps)


class _Past(NamedTuple):
    """A past step as a state holds it, with each build as its place among the points."""

    before: float
    after: float
    ending: Ending
    first: int
    last: int


@dataclass
class _Track:
    """One metric that has a direction, and the last that was seen of it."""

    number: Number
    tracker: Tracker = field(default_factory=Tracker)
    judgement: Judgement = Judgement("too_few_runs")  # noqa: RUF009
    count: int = 0
    is_expected: bool = True  # a run that lacks it has lost it
    past: list[_Past] = field(default_factory=list)  # oldest first

    def remember(self, steps: Iterable[Step], ending: Ending, at: int) -> None:
        self.past += (_Past(s.before, s.after, ending, int(s.first_run), at) for s in steps)
        del self.past[:-_PAST_STEPS_A_METRIC]


class Baseline:
    """What the builds of one test on one branch and environment have shown so far."""

    def __init__(
        self,
        test: str,
        environment: str,
        points: Sequence[Point] = (),
        state: Mapping[str, Any] | None = None,
    ) -> None:
        """`state` is what `state()` gave after those `points`."""
        self.test, self.environment, self.points = test, environment, list(points)
        self.newest: Numbers = {}  # those of the last build that was added
        self._tracks = {metric: _resumed(*each) for metric, each in (state or {}).items()}

    def state(self) -> dict[str, Any]:
        """All that the builds so far have shown, as plain JSON for a checkpoint."""
        return {
            metric: [
                each.number,
                each.tracker.state(),
                each.judgement,
                each.count,
                each.is_expected,
                list(each.past),
            ]
            for metric, each in self._tracks.items()
        }

    def copy(self) -> "Baseline":
        return Baseline(self.test, self.environment, self.points, self.state())

    def add(self, point: Point, numbers: Numbers, width: int | None = None) -> None:
        """`width` is how many metrics the test has judged, if `numbers` are only some of them."""
        at, width = str(len(self.points)), width or width_of(numbers)
        self.points.append(point)
        self.newest = numbers
        for metric in self.missing(point, numbers) if point.passed else ():
            self._tracks[metric].is_expected = False
        for metric, number in numbers.items():
            self._follow(at, metric, number, width)
        for accepted in point.accepted:
            for metric in [each for each in self._tracks if accepted in (None, each)]:
                self._accept(metric, is_there=metric in numbers or _is_reused(metric, point))

    def missing(self, point: Point, numbers: Numbers) -> list[str]:
        """The metrics that earlier builds had and that this one lacks."""
        return [
            metric
            for metric, track in self._tracks.items()
            if metric not in numbers and track.is_expected and track.number.floor is None
            if not _is_reused(metric, point)
        ]

    def last_value(self, metric: str) -> float | None:
        return self._tracks[metric].number.value if metric in self._tracks else None

    def finding(self, metric: str, number: Number) -> Finding:
        """The finding on a metric of the newest build. It describes the oldest open step."""
        point, track = self.points[-1], self._tracks.get(metric)
        found = Finding(
            self.test,
            metric,
            point.run_id,
            point.label,
            point.started_at,
            number.value,
            number.better,
            number.unit,
            self.environment,
            is_reset=bool({None, metric} & {*point.accepted}),
        )
        if track and number.is_judged:
            judgement, found.earlier_runs = track.judgement, track.count - 1
            found.verdict, found.baseline = judgement.verdict, judgement.before
            found.limit = judgement.limit
            if judgement.first_run and judgement.previous_run:
                self._blame(found, judgement.first_run, judgement.previous_run)
        return found

    def findings(self, numbers: Numbers) -> list[Finding]:
        """A finding on each judged metric of the newest build: the flagged first, worst first."""
        found = (self.finding(metric, n) for metric, n in numbers.items() if n.is_judged)
        return sorted(found, key=Finding.rank)

    def open_steps(self) -> list[Finding]:
        """A metric that is no longer reported keeps its steps: to drop it mends nothing."""
        found = []
        for metric, track in self._tracks.items():
            steps = track.judgement.steps if track.number.is_judged else ()
            for step in steps:
                now = track.judgement.now if step is steps[-1] else None
                each = replace(
                    self.finding(metric, track.number),
                    value=step.after if now is None else now,
                    verdict="regressed" if step.confirmed else "suspect",
                    baseline=step.before,
                    limit=step.limit,
                )
                self._blame(each, step.first_run, step.previous_run)
                found.append(each)
        return found

    def past_steps(self) -> list[PastStep]:
        """The last ten of each metric, the newest first."""
        found = [(past, metric) for metric, track in self._tracks.items() for past in track.past]
        return [
            PastStep(
                metric,
                self._tracks[metric].number.unit,
                self._tracks[metric].number.better,
                *past[:3],
                self.points[past.first],
                self.points[past.last],
            )
            for past, metric in sorted(found, key=lambda each: -each[0].first)
        ]

    def _follow(self, at: str, metric: str, number: Number, width: int) -> None:
        track = self._tracks.get(metric)
        if not number.better:
            self._tracks.pop(metric, None)
            return
        if not track or len({track.number.unit, number.unit} - {None}) > 1:
            track = self._tracks[metric] = _Track(number)
        # A new direction or threshold closes steps too, without mending them.
        is_same_rule = (track.number.better, track.number.threshold) == (
            number.better,
            number.threshold,
        )
        were_open = track.tracker.confirmed_steps if is_same_rule and number.is_judged else ()
        track.number, track.is_expected = number, True
        track.count += 1
        track.judgement = judged = track.tracker.add(
            at,
            number.value,
            number.better,
            error=number.error,
            threshold=number.threshold,
            metrics=width,
        )
        if were_open:
            track.remember(were_open[len(track.tracker.confirmed_steps) :], "mended", int(at))
        if judged.verdict == "improved" and number.is_judged:
            gain = Step(judged.before or 0, judged.now or 0, 0, judged.first_run or at, "", True)
            track.remember([gain], "improved", int(at))

    def _accept(self, metric: str, is_there: bool) -> None:
        track = self._tracks[metric]
        if track.number.is_judged:
            track.remember(track.judgement.steps, "accepted", len(self.points) - 1)
        track.tracker.accept()
        track.is_expected = is_there
        if track.judgement.steps:
            track.judgement = Judgement("ok", track.judgement.now, track.judgement.now)

    def _blame(self, finding: Finding, first: str, previous: str) -> None:
        """Trackers know a build by its place among the points."""
        bad, good = self.points[int(first)], self.points[int(previous)]
        finding.since, finding.first_bad_run = bad.title, bad.run_id
        finding.last_good_commit, finding.first_bad_commit = good.commit, bad.commit


def width_of(numbers: Numbers) -> int:
    return sum(number.is_judged for number in numbers.values())


def median_of_copies(copies: Sequence[Numbers]) -> Numbers:
    """One build's numbers. The newest copy says what each metric is."""
    if len(copies) == 1:
        return copies[0]
    return {
        metric: number._replace(
            value=statistics.median_low(each[metric].value for each in copies if metric in each)
        )
        for metric, number in {k: n for each in copies for k, n in each.items()}.items()
    }


def times_worse(before: float | None, after: float, better: Direction | None) -> float | None:
    """Above 1 is worse. None unless both are positive and the direction is known."""
    if not (better and before and before > 0 and after > 0):
        return None
    ratio = after / before if better == "lower" else before / after
    return ratio if math.isfinite(ratio) else None


def _covers(step: dict[str, Any], finding: Finding) -> bool:
    """To accept what is left of a step that was partly mended is not to accept all of it."""
    before, level = finite(step.get("baseline")), finite(step.get("value"))
    is_same = all(step.get(key) == vars(finding)[key] for key in ("metric", "first_bad_run"))
    if not is_same or before is None or level is None:
        return False
    excess = finding.value - level if finding.better == "lower" else level - finding.value
    return excess <= abs(level - before) * _NOISE_IN_A_STEP


def _is_reused(metric: str, point: Point) -> bool:
    return any(metric.startswith(f"{stage}.") for stage in point.reused_stages.splitlines())


def _resumed(
    number: Any, tracker: Any, judgement: Any, count: int, is_expected: bool, past: Any
) -> _Track:
    last = Judgement(*judgement)._replace(steps=tuple(Step(*step) for step in judgement[-1]))
    steps = [_Past(*each) for each in past]
    return _Track(Number(*number), Tracker.resume(tracker), last, count, is_expected, steps)
