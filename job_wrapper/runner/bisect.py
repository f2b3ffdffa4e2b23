"""Finding the first commit on which a test fails, breaks a limit, or has a worse level."""

import contextlib
import math
import time
from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from job_wrapper.analysis.bisection import Inconclusive, LevelTest, Mark, Trial, check_ends, search
from job_wrapper.analysis.limits import Reported, check_limits
from job_wrapper.analysis.paired import PairedMetric, difference, threshold_of
from job_wrapper.errors import Refusal
from job_wrapper.history import Index, find_test
from job_wrapper.record.metric import Measured, Metric
from job_wrapper.record.metric_units import format_value
from job_wrapper.record.paired import PairedResult, Ratio
from job_wrapper.record.run import DURATION, RunRecord
from job_wrapper.record.text import printable
from job_wrapper.record.verdict import Code, Status, Verdict
from job_wrapper.runner.checkouts import Cancelled, Checkout, Checkouts
from job_wrapper.runner.paired_record import save_paired
from job_wrapper.runner.pairs import Pairs, SideFailed, numbers_of
from job_wrapper.runner.profiling import Profiled, Profiler
from job_wrapper.runner.session import run_all
from job_wrapper.suite import Limit, Test

RUNS_IF_FLAKY = 5
MOST_PAIRS = 200  # of one comparison


class Ends(NamedTuple):
    checkouts: Checkouts
    good: str
    bad: str


class Bisect(ABC):
    """Runs today's definition of a test on each commit's own code."""

    def __init__(self, ends: Ends) -> None:
        """Raises Refusal."""
        self._checkouts = ends.checkouts
        self.commits = ends.checkouts.repository.commits_between(ends.good, ends.bad)
        self.expected_trials = 2 + math.ceil(math.log2(len(self.commits) - 1))
        self._ratios: list[Ratio] = []
        # This compares the culprit with its parent, if it was measured or profiled.
        self.record: RunRecord | None = None

    def run(
        self,
        on_trial: Callable[[Trial], None],
        warn: Callable[[str], None],
        profiler: Profiler | None,
    ) -> list[str]:
        """Return what `search` does, or nothing."""
        self._on_trial, self._warn, self._profiler = on_trial, warn, profiler
        suspects: list[str] = []
        began = time.time()

        def work() -> None:
            try:
                suspects.extend(self._search())
                if len(suspects) == 1 and (self._ratios or self._profiler):
                    self._explain(suspects[0], began)
            except (Inconclusive, SideFailed) as why:
                warn(printable(str(why)))
            except Cancelled:
                warn("the bisect was cancelled")

        run_all([work], self._checkouts.session)
        return suspects

    @abstractmethod
    def _search(self) -> list[str]:
        """Raises Inconclusive."""

    @abstractmethod
    def _checked_out(self, parent: str, culprit: str) -> tuple[Checkout, Checkout]:
        """Return a checkout of each commit, ready to run."""

    def _explain(self, culprit: str, began: float) -> None:
        parent, profiled = self._parent(culprit), Profiled()
        if self._profiler:
            self._warn("profiling the commit and its parent under py-spy")
            profiled = self._profiler.compare(*self._checked_out(parent, culprit))
        pairs = max((each.pairs for each in self._ratios), default=0)
        result = PairedResult(parent, culprit, pairs, ratios=self._ratios)
        verdict = Verdict.of(Code.LIMIT_BROKEN, f"The first bad commit is {culprit}.")
        self.record = save_paired(self._checkouts, result, verdict, profiled, began)

    def _parent(self, commit: str) -> str:
        return self.commits[self.commits.index(commit) - 1]

    def _trial(self, commit: str, mark: Mark, reason: str, run_ids: list[str]) -> Trial:
        subject = self._checkouts.repository.subject(commit)
        self._on_trial(trial := Trial(commit, subject, mark, reason, run_ids))
        return trial


class ByVerdict(Bisect):
    """Without a limit, any failure is bad. With one, only a value beyond it is."""

    def __init__(self, ends: Ends, limits: dict[str, Limit], repeat: int) -> None:
        """`limits` is empty, or has the one metric. A good commit must pass `repeat` times."""
        super().__init__(ends)
        self._limits, self._repeat = limits, repeat

    def _search(self) -> list[str]:
        self._side = self._checkouts.add()
        check_ends(self.commits, self._try_commit)
        return search(self.commits, self._try_commit)

    def _checked_out(self, parent: str, culprit: str) -> tuple[Checkout, Checkout]:
        (other := self._checkouts.add()).switch_to(parent)
        self._side.switch_to(culprit)
        return other, self._side

    def _try_commit(self, commit: str) -> Trial:
        run_ids: list[str] = []
        passes = skips = 0
        while True:
            mark, reason = self._run_once(commit, run_ids)
            passes, skips = passes + (mark == "good"), skips + (mark == "skip")
            # A first skip may be a passing fault of the platform, so it gets another run.
            if mark == "bad" or passes == self._repeat or skips > 1:
                return self._trial(commit, mark, reason, run_ids)

    def _run_once(self, commit: str, run_ids: list[str]) -> tuple[Mark, str]:
        try:
            self._side.switch_to(commit)
        except Refusal as refusal:
            return "skip", str(refusal)
        run_ids.append((record := self._side.run()).run_id)
        return self._judge(record)

    def _judge(self, attempt: RunRecord) -> tuple[Mark, str]:
        verdict, name = attempt.verdict, next(iter(self._limits), None)
        if verdict.is_infrastructure:
            return "skip", verdict.reason
        if not name:
            return "good" if verdict.passed else "bad", verdict.reason
        if metric := numbers_of(attempt).get(name):
            if broken := check_limits(self._limits, Reported(Measured([metric])), 0):
                return "bad", f"{broken[0].message}."
            if verdict.ran_through or name != DURATION:
                return "good", f"{name} is {format_value(metric.value, metric.unit)}."
        if verdict.status is Status.TIMEOUT:
            return "bad", f"It timed out before it reported {name}."
        return "skip", f"It did not report {name}. {verdict.reason}"


class ByLevel(Bisect):
    """Each commit runs in pairs with the good end, so that a drifting machine blames none."""

    def __init__(self, ends: Ends, metric: str) -> None:
        super().__init__(ends)
        self._name = metric
        self._first_runs: dict[str, RunRecord] = {}

    def _search(self) -> list[str]:
        self._pairs = Pairs(self._checkouts.add(), self._checkouts.add())
        good, bad = self.commits[0], self.commits[-1]
        self._metric = self._metric_at_the_ends()
        self._ends = self._compare(good, bad, threshold_of(self._metric))
        if not self._has_changed(self._ends):
            found = self._describe(self._ends, "the good end")
            raise Inconclusive(f"the bad end, {bad[:10]}, was not shown to be worse: {found}")
        self._mark(good, "good", "It is the level that the others are compared with.")
        self._mark(bad, "bad", self._describe(self._ends, "the good end"))
        # A wrong turn leads to a commit that its parent matches, and earns a more careful search.
        for caution in (1, 3):
            suspects = search(self.commits, partial(self._try_commit, caution=caution))
            if len(suspects) > 1 or self._is_confirmed(suspects[0]):
                return suspects
        raise Inconclusive("no one commit was shown to be worse; the change may be gradual")

    def _checked_out(self, parent: str, culprit: str) -> tuple[Checkout, Checkout]:
        for side, commit in zip(self._pairs.sides, (parent, culprit), strict=True):
            if side.commit != commit or not side.is_prepared:
                side.switch_to(commit)
                self._first_runs[commit] = self._pairs.warm_up(side)
        return self._pairs.sides

    def _metric_at_the_ends(self) -> Metric:
        self._checked_out(self.commits[0], self.commits[-1])
        for commit in (self.commits[-1], self.commits[0]):
            numbers = numbers_of(self._first_runs[commit])
            if self._name not in numbers:
                some = ", ".join(list(numbers)[:10])
                raise Inconclusive(f"{commit[:10]} does not report {self._name}; it has {some}")
        return numbers[self._name]

    def _compare(self, one: str, other: str, threshold: float) -> PairedMetric:
        self._checked_out(one, other)
        # A metric with no direction is searched for whichever way it went.
        metric = replace(self._metric, better=self._metric.better or "lower")
        paired = PairedMetric(metric, threshold)
        while paired.verdict == "unsure" and len(paired.differences) < MOST_PAIRS:
            paired.add(*self._next_pair())
        return paired

    def _has_changed(self, paired: PairedMetric) -> bool:
        if self._metric.better:
            return paired.verdict == "worse"
        return paired.verdict in ("worse", "better") and paired.verdict == self._ends.verdict

    def _try_commit(self, commit: str, caution: int) -> Trial:
        test = LevelTest(self._ends.differences, self._ends.estimate, caution)
        paired, mark = PairedMetric(self._metric, 0), None
        try:
            self._checked_out(self.commits[0], commit)
            while not mark:
                paired.add(*(values := self._next_pair()))
                mark = test.add(difference(*values))
        except SideFailed as failure:
            if failure.side is self._pairs.sides[0]:
                raise
            # The bad end ran through, so even a timeout is another fault than the one we look for.
            record = failure.record
            return self._trial(commit, "skip", record.verdict.reason, [record.run_id])
        except (Refusal, Inconclusive) as why:
            return self._mark(commit, "skip", str(why))
        return self._mark(commit, mark, self._describe(paired, "the good end"))

    def _is_confirmed(self, culprit: str) -> bool:
        paired, parent = self._ends, self._parent(culprit)
        if len(self.commits) > 2:
            # This is the proof, so it takes new pairs and none of those that led here.
            threshold = min(threshold_of(self._metric), abs(math.expm1(self._ends.estimate)) / 2)
            paired = self._compare(parent, culprit, threshold)
        if not self._has_changed(paired):
            self._warn(f"{culprit[:10]} is not confirmed: {self._describe(paired, 'its parent')}")
            return False
        if abs(paired.estimate) < abs(self._ends.estimate) / 2:
            self._warn(f"{culprit[:10]} explains less than half of the change between the ends")
        self._ratios = [replace(paired.ratio(), better=self._metric.better)]
        return True

    def _next_pair(self) -> tuple[float, float]:
        try:
            pair = self._pairs.next()
        except SideFailed as failure:
            if not failure.record.verdict.is_infrastructure:
                raise
            pair = self._pairs.next()  # A fault of the platform gets one more try.
        one, other = (numbers.get(self._name) for numbers in pair)
        if not (one and other):
            raise Inconclusive(f"a run did not report {self._name}")
        if one.unit != other.unit:
            raise Inconclusive(f"two commits report {self._name} in different units")
        return one.value, other.value

    def _mark(self, commit: str, mark: Mark, reason: str) -> Trial:
        first = self._first_runs.get(commit)
        return self._trial(commit, mark, reason, [first.run_id] if first else [])

    def _describe(self, paired: PairedMetric, other: str) -> str:
        found = paired.ratio()
        head, base = (format_value(value or 0, found.unit) for value in (found.head, found.base))
        ratio = f" ({found.ratio:.3f}x)" if found.ratio else ""
        return f"{self._name} is {head} against {base} at {other}{ratio}, in {found.pairs} pairs."


def default_repeat(test: Test) -> int:
    """One pass says little of a test that the history knows to be flaky."""
    with contextlib.suppress(Refusal):
        (index := Index()).refresh()
        if (known := find_test(index, test.name)) and known.state == "flaky":
            return RUNS_IF_FLAKY
    return 1
