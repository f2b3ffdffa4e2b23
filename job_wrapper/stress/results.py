"""What became of the requests: their latencies and failures, as numbers, warnings and text."""

import math
import time
from bisect import bisect_right
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from itertools import accumulate
from signal import Signals
from typing import NamedTuple

from job_wrapper.units import format_duration

KINDS = ("3xx", "4xx", "5xx", "timeout", "connect", "disconnect", "protocol", "unsent")
LATE_SECONDS = 0.01
PERCENTS = (5, *range(10, 100, 10), 95, 99)
_STATISTICS = ("mean", "min", *(f"p{percent}" for percent in PERCENTS), "max")
_LONGEST_BAR = 40
_MOST_BARS = 10

MOST_EXACT = 100_000
RELATIVE_ERROR = 0.001

# Each bucket is this much wider than the last, so its middle is within the error of both ends.
_GROWTH = (1 + RELATIVE_ERROR) ** 2
_PER_LOG = 1 / math.log(_GROWTH)
_SHORTEST = 1e-9


class Bar(NamedTuple):
    up_to: float
    requests: int


class Latencies:
    """Latencies in bounded memory: every sample while there are few, then counts in buckets."""

    def __init__(self) -> None:
        self.count = 0
        self.total, self.least, self.most = 0.0, math.inf, 0.0
        self._samples: list[float] = []
        self._buckets: defaultdict[int, int] = defaultdict(int)

    def add(self, seconds: float) -> None:
        self.count += 1
        self.total += seconds
        self.least = min(self.least, seconds)
        self.most = max(self.most, seconds)
        # Buckets are filled from the start, since filling them later would stall the requests.
        self._buckets[math.floor(math.log(seconds or _SHORTEST) * _PER_LOG)] += 1
        if self.count <= MOST_EXACT:
            self._samples.append(seconds)

    def percentiles(self, percents: Iterable[int]) -> list[float]:
        """Interpolate each percentile between the two nearest ranks. There must be a sample."""
        values, counts = zip(*self._counted(), strict=True)
        ranks = list(accumulate(counts))

        def at(position: float) -> float:
            low, high = (values[bisect_right(ranks, f(position))] for f in (math.floor, math.ceil))
            return float(low + (high - low) * (position % 1))

        return [at((self.count - 1) * percent / 100) for percent in percents]

    def histogram(self) -> list[Bar]:
        """The bars widen by a constant factor, so that a long tail does not hide the bulk."""
        if not self.count:
            return []
        bars = min(_MOST_BARS, self.count) if self.most > self.least else 1
        least = self.least or _SHORTEST
        inner = [least * (self.most / least) ** (step / bars) for step in range(1, bars)]
        heights = [0] * bars
        for value, count in self._counted():
            heights[bisect_right(inner, value)] += count
        return list(map(Bar, [*inner, self.most], heights))

    def _counted(self) -> list[tuple[float, int]]:
        if self.count <= MOST_EXACT:
            return [(sample, 1) for sample in sorted(self._samples)]
        return [
            (min(max(_GROWTH ** (bucket + 0.5), self.least), self.most), count)
            for bucket, count in sorted(self._buckets.items())
        ]


class Failure(NamedTuple):
    kind: str
    # Causes come from a small set, so that counting them takes bounded memory and shows no secret.
    cause: str


@dataclass
class RequestCounts:
    """The counts of one phase: the warm-up, or the requests that are measured."""

    latencies: Latencies = field(default_factory=Latencies)  # of the requests that succeeded
    failures: Counter[Failure] = field(default_factory=Counter)
    begun: int = 0
    sent_late: int = 0
    started_at: float = field(default_factory=time.monotonic)
    elapsed: float = 0.0

    @property
    def failed(self) -> int:
        return self.failures.total()

    @property
    def requests(self) -> int:
        return self.latencies.count + self.failed


def numbers(counts: RequestCounts) -> dict[str, float | None]:
    """The keys are always the same, so that a limit on any of them finds its metric."""
    latencies = counts.latencies
    found: dict[str, float | None] = {
        "requests": counts.requests,
        "failed": counts.failed,
        "error_rate": counts.failed / counts.requests if counts.requests else None,
        "elapsed": counts.elapsed,
        "throughput": latencies.count / counts.elapsed if counts.requests else None,
    }
    found |= dict.fromkeys(_STATISTICS)
    if latencies.count:
        mean, percentiles = latencies.total / latencies.count, latencies.percentiles(PERCENTS)
        found.update(
            zip(_STATISTICS, (mean, latencies.least, *percentiles, latencies.most), strict=True)
        )
    for kind in KINDS:
        found[f"failed_{kind}"] = sum(n for each, n in counts.failures.items() if each.kind == kind)
    return found


def warnings(
    warmup: RequestCounts, counts: RequestCounts, stopped_by: Signals | None = None
) -> Iterator[str]:
    if warmup.failed:
        yield f"{warmup.failed:,} of {warmup.requests:,} warm-up requests failed"
    samples = counts.latencies.count
    # With fewer samples than this, no sample can be expected to lie beyond the percentile.
    needed = {percent: math.ceil(100 / min(percent, 100 - percent)) for percent in PERCENTS}
    if not samples:
        yield "no request succeeded, so there are no latencies"
    elif doubtful := [f"p{p} (needs {least})" for p, least in needed.items() if samples < least]:
        yield f"too few samples ({samples}) for {', '.join(doubtful)}"
    if counts.sent_late > counts.begun / 100:
        yield (
            f"{counts.sent_late:,} requests left over {LATE_SECONDS * 1000:g} ms late, for lack of"
            " CPU or connections here; their latencies include that wait"
        )
    if stopped_by:
        yield (
            f"stopped by {stopped_by.name}: the numbers are partial, and leave out"
            f" {counts.begun - counts.requests:,} request(s) that were under way"
        )


def details(counts: RequestCounts) -> dict[str, object]:
    """Return what `--json` shows besides the numbers."""
    return {
        "failures": [each._asdict() | {"requests": n} for each, n in counts.failures.most_common()],
        "histogram": [bar._asdict() for bar in counts.latencies.histogram()],
    }


def headline(counts: RequestCounts) -> str:
    elapsed = format_duration(counts.elapsed)
    return f"{counts.requests:,} request(s) in {elapsed}, {counts.failed:,} failed"


def describe(counts: RequestCounts) -> Iterator[str]:
    yield headline(counts)
    for failure, count in counts.failures.most_common():
        yield f"  {count:,} {failure.kind}: {failure.cause}"
    if not counts.latencies.count:
        return
    found, bars = numbers(counts), counts.latencies.histogram()
    yield f"\n{counts.latencies.count:,} succeeded ({found['throughput']:,.1f} a second):"
    yield from (f"  {name:<5}{_latency(found[name] or 0):>10}" for name in _STATISTICS)
    yield ""
    tallest = max(bar.requests for bar in bars)
    for up_to, count in bars:
        bar = "#" * math.ceil(_LONGEST_BAR * count / tallest)
        yield f"  up to {_latency(up_to):>9} {count:>{len(f'{tallest:,}') + 1},} {bar}".rstrip()


def _latency(seconds: float) -> str:
    return f"{seconds:.3f} s " if seconds >= 1 else f"{seconds * 1000:#.4g} ms"
