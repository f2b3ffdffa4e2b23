"""Whether a metric differs between two commits, from runs made in pairs. docs/ab.md has the why.

A pair gives one difference, log(HEAD / BASE). Its runs are made in random order, so the difference
is as likely to fall any distance above the truth as below it, however the machine drifts. Someone
who bets on "above" at the true level thus plays a fair game, and by Ville's inequality multiplies
the stake by 40 at any time in only one game of 40. A level at which that happens is ruled out.
"""

import math
import statistics
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace

from job_wrapper.record.metric import Metric
from job_wrapper.record.paired import PairedVerdict, Ratio

RISK = 0.05  # that any interval of a comparison ever misses the truth
DEFAULT_THRESHOLD = 0.02

# The best bet depends on the noise, which is not known, so the stake is split between these.
_BOLDNESS = (1.5, 3, 6, 12, 24, 48, 100, 300, 10_000)
# A wild run can cost this share of the stake, and no more.
_MOST_AT_RISK = 0.9
# This is the difference between zero and something, which have no ratio.
_FAR = 50.0
_TRIMMED_SHARE = 0.2
_PRECISION = 1e-4
_CHANCES_TO_RETURN = 5
_ORDER = ("worse", "unsure", "better", "same")


def difference(base: float, head: float) -> float:
    """The logarithm of the ratio, which is positive if `head` is the greater."""
    if base == head:
        return 0.0
    if max(base, head) < 0:
        return difference(-head, -base)
    if min(base, head) <= 0:
        return math.copysign(_FAR, head - base)
    return max(-_FAR, min(math.log(head) - math.log(base), _FAR))


def fewest_pairs(metrics: int) -> int:
    """Even the clearest difference takes this many pairs, since a few may agree by chance."""
    return math.ceil(math.log(2 * metrics / RISK, 1 + _MOST_AT_RISK))


class Bet:
    """The bet that differences fall above a level, or with a `side` of -1, below it."""

    def __init__(self, level: float, side: int) -> None:
        self._level, self._side = level, side
        self._wealth = [1.0] * len(_BOLDNESS)

    def play(self, difference: float) -> float:
        """Return what a stake of 1 has become."""
        lead = self._side * (difference - self._level)
        self._wealth = [
            wealth * (1 + _MOST_AT_RISK * math.tanh(boldness * lead))
            for wealth, boldness in zip(self._wealth, _BOLDNESS, strict=True)
        ]
        return sum(self._wealth) / len(_BOLDNESS)


class PairedMetric:
    """One metric's pairs so far. It shares the risk with the other `metrics` of its comparison."""

    def __init__(self, metric: Metric, threshold: float, metrics: int = 1) -> None:
        self.metric, self._metrics, self._threshold = metric, metrics, threshold
        self.differences: list[float] = []
        self.verdict: PairedVerdict = "unsure"
        # An unsure metric may still be known to be same or better, and only not which.
        self.is_no_worse = False
        self.missing_at_base = self.missing_at_head = 0  # in how many pairs
        self._values: list[tuple[float, float]] = []
        self._pairs_behind_verdict = 0
        self._proof = 2 * metrics / RISK
        self._margin = margin = math.log1p(threshold)
        # Two checkouts may differ a little for no fault of the code, so a mere "not 1" is no alarm.
        levels = ((margin / 2, 1), (-margin / 2, -1), (-margin, 1), (margin, -1))
        self._bets = [Bet(level, side) for level, side in levels]

    def add(self, base: float, head: float) -> None:
        self._values.append((base, head))
        self.differences.append(latest := difference(base, head))
        rose, fell, *is_within = (bet.play(latest) >= self._proof for bet in self._bets)
        verdict: PairedVerdict | None = None
        if all(is_within):
            verdict = "same"
        elif (rose or fell) and self.metric.better and abs(self.estimate) > self._margin:
            verdict = "worse" if rose == (self.metric.better == "lower") else "better"
        # Every interval so far holds, so one that has widened again takes nothing back.
        if verdict:
            self.verdict, self._pairs_behind_verdict = verdict, len(self.differences)
        self.is_no_worse |= verdict == "better" or is_within[self.metric.better == "lower"]

    @property
    def has_vanished(self) -> bool:
        """Whether most pairs lack it, so that more of them would not help."""
        missing = max(self.missing_at_base, self.missing_at_head)
        return missing > max(len(self.differences), _CHANCES_TO_RETURN)

    @property
    def estimate(self) -> float:
        return _trimmed_mean(self.differences)

    def ratio(self, seconds_a_pair: float = 0) -> Ratio:
        metric, pairs = self.metric, self._pairs_behind_verdict or len(self.differences)
        ratio = Ratio(metric.name, self.verdict, pairs, unit=metric.unit, better=metric.better)
        missing = {"BASE": self.missing_at_base, "HEAD": self.missing_at_head}
        note = " ".join(
            f"{count} run(s) of {side} lack it." for side, count in missing.items() if count
        )
        ratio = replace(ratio, threshold=self._threshold, note=note)
        if not (differences := self.differences[:pairs]):
            return replace(ratio, note=note or "No pair has measured it.")
        base, head = map(statistics.median, zip(*self._values[:pairs], strict=True))
        low, high = sorted(_bound(differences, side, self._proof) for side in (1, -1))
        estimate = min(max(_trimmed_mean(differences), low), high)
        # Of two negative numbers, the greater is the smaller multiple of the other.
        shown = (-estimate, -high, -low) if max(base, head) < 0 else (estimate, low, high)
        factor, least, most = map(_exp, shown)
        ratio = replace(ratio, base=base, head=head, ratio=factor, low=least, high=most)
        if self.verdict != "unsure" or self.has_vanished:
            return ratio
        if not metric.better:
            return replace(ratio, note="It is not judged: say in `metrics:` which way is better.")
        needed = self._pairs_needed(estimate, low, high)
        return replace(ratio, seconds_to_know=max(needed - pairs, 1) * seconds_a_pair)

    def _pairs_needed(self, estimate: float, low: float, high: float) -> float:
        """A rough guess, which takes the estimate for the truth."""
        pairs, size = len(self.differences), abs(estimate)
        # Of a proof, about two units of its logarithm go to splitting the stake.
        evidence = 2 * (math.log(self._proof) + 2)
        spread = statistics.median(abs(each - estimate) for each in self.differences) * 1.5
        reach = (high - low) / 2 if pairs > evidence else spread * math.sqrt(evidence / pairs)
        room = max(size - self._margin / 2, self._margin - size, _PRECISION)
        return max(pairs * (min(reach, _FAR) / room) ** 2, fewest_pairs(self._metrics) + 1)


class Comparison:
    """The metrics of two sides. They are fixed before the first pair, as the risk is shared."""

    def __init__(
        self, metrics: Sequence[Metric], threshold: float | None, not_awaited: Collection[str] = ()
    ) -> None:
        """Without a `threshold`, a metric has its own or the default."""
        self.pairs = 0
        self.metrics = [
            PairedMetric(each, threshold_of(each, threshold), len(metrics)) for each in metrics
        ]
        judged = (each for each in self.metrics if each.metric.better)
        self.awaited = [each for each in judged if each.metric.name not in not_awaited]
        self._first_worse_at = math.inf

    def add(self, base: Mapping[str, Metric], head: Mapping[str, Metric]) -> None:
        self.pairs += 1
        for each in self.metrics:
            one, other = base.get(each.metric.name), head.get(each.metric.name)
            if one and other and one.unit == other.unit:
                each.add(one.value, other.value)
            else:
                each.missing_at_base += not (one and one.unit == each.metric.unit)
                each.missing_at_head += not (other and other.unit == each.metric.unit)
            if each.verdict == "worse":
                self._first_worse_at = min(self._first_worse_at, self.pairs)

    def is_settled(self) -> bool:
        """Once one metric is worse the answer is known, and the rest get as many pairs again."""
        is_known = all(each.verdict != "unsure" or each.has_vanished for each in self.awaited)
        return is_known or self.pairs >= 2 * self._first_worse_at

    def unproved(self) -> list[str]:
        """Name the metrics that may be worse by more than their threshold, for all we know."""
        return [each.metric.name for each in self.awaited if not each.is_no_worse]

    def lost(self) -> list[str]:
        """Name the metrics that only runs of HEAD lack. Those may be its worst runs."""
        lacking = (each for each in self.metrics if each.missing_at_head and each.metric.better)
        return [each.metric.name for each in lacking if not each.missing_at_base]

    def ratios(self, seconds_a_pair: float = 0, most: int | None = None) -> list[Ratio]:
        """The worst comes first."""

        def rank(each: PairedMetric) -> tuple[int, float]:
            return _ORDER.index(each.verdict), -abs(each.estimate) if each.differences else 0

        return [each.ratio(seconds_a_pair) for each in sorted(self.metrics, key=rank)[:most]]


def threshold_of(metric: Metric, asked: float | None = None) -> float:
    return next(each for each in (asked, metric.threshold, DEFAULT_THRESHOLD) if each is not None)


def _trimmed_mean(values: Sequence[float]) -> float:
    cut = int(_TRIMMED_SHARE * len(values))
    return statistics.fmean(sorted(values)[cut : len(values) - cut])


def _bound(differences: Sequence[float], side: int, proof: float) -> float:
    """The lower end of the interval, or with a `side` of -1 the upper. It may be infinite."""
    leads = [side * each for each in differences]

    def is_ruled_out(level: float) -> bool:
        wealth = (
            math.prod([1 + _MOST_AT_RISK * math.tanh(boldness * (x - level)) for x in leads])
            for boldness in _BOLDNESS
        )
        return sum(wealth) / len(_BOLDNESS) >= proof

    out, possible = min(leads) - 3, max(leads)
    if not is_ruled_out(out):
        return -side * math.inf
    while possible - out > _PRECISION:
        middle = (out + possible) / 2
        out, possible = (middle, possible) if is_ruled_out(middle) else (out, middle)
    return side * out


def _exp(difference: float) -> float | None:
    return math.exp(difference) if abs(difference) < _FAR / 2 else None
