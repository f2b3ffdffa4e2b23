"""The charts of metrics, of machine use and of `ab`, as coordinates. The templates draw them."""

import collections
import itertools
import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from job_wrapper.analysis import regressions
from job_wrapper.analysis.regressions import Finding, Series, times_worse
from job_wrapper.history.trends import Trend
from job_wrapper.record.metric_units import BASE_UNITS, Direction, format_value
from job_wrapper.record.paired import PairedResult, Ratio
from job_wrapper.record.parts import Samples
from job_wrapper.units import format_duration, format_size
from job_wrapper.web.wording import amount, build_title, change, short_number, tone, when

WIDTH, HEIGHT = 520, 190
LEFT, RIGHT, TOP, BOTTOM = 62, 500, 16, 166
_LARGEST = 1e300  # beyond it, the height of the axis would overflow
_LEAST_SPAN = 0.2  # of a metric's axis, as a share of its values
_MOST_SPARKLINE_POINTS = 50
_MOST_X_TICKS = 6
_MOST_LINES = 12
_MOST_POINTS = 300
_RATIO_MARGIN = 1.15
_WIDEST_RATIO = 100  # One wild interval must not squeeze all others onto the line at 1.


@dataclass(frozen=True)
class Point:
    x: float
    y: float


@dataclass(frozen=True)
class Chart:
    lines: list[str]  # each as SVG points
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


class Mark(NamedTuple):
    """Something that happened at a build."""

    x: float
    kind: str  # regressed, suspect, ended, improved or accepted
    title: str


@dataclass(frozen=True)
class TrendChart:
    """The chart of one metric. Its shapes are SVG paths."""

    line: str
    baseline: str
    band: str
    dots: dict[str, str]  # by the class that colours them
    marks: list[Mark]
    readouts: list[str]  # for each build
    x_ticks: list[tuple[float, str]]
    y_ticks: list[tuple[float, str]]


class _YAxis:
    """Its ticks are round numbers of `unit`."""

    def __init__(self, low: float, high: float, unit: float) -> None:
        self.levels = [
            step * unit for step in round_steps(_bounded(low) / unit, _bounded(high) / unit)
        ]

    def place(self, value: float) -> float:
        share = (_bounded(value) - self.levels[0]) / (self.levels[-1] - self.levels[0])
        return round(BOTTOM - max(0, min(share, 1)) * (BOTTOM - TOP), 1)

    def ticks(self, label: Callable[[float], str]) -> list[tuple[float, str]]:
        return [(self.place(level), label(level)) for level in self.levels]


def draw(
    series: Sequence[Sequence[Point]],
    x_ticks: Sequence[tuple[float, str]],
    y_label: Callable[[float], str],
    seconds: float,
    y_unit: float = 1,
) -> Chart:
    """Lines over that many seconds, on an axis that starts at zero."""
    heights = [0, *(point.y for line in series for point in line)]
    axis = _YAxis(min(heights), max(heights), y_unit)

    def x_of(x: float) -> float:
        return round(LEFT + 6 + (x / seconds if seconds else 0.5) * (RIGHT - LEFT - 12), 1)

    return Chart(
        lines=[" ".join(f"{x_of(p.x):g},{axis.place(p.y):g}" for p in line) for line in series],
        x_ticks=[(x_of(x), text) for x, text in x_ticks if x <= seconds],
        y_ticks=axis.ticks(y_label),
    )


def trend_chart(series: Series, trend: Trend, tags: Mapping[str, str]) -> TrendChart | None:
    """Each build has the same place in all of a test's charts, whichever metrics it lacks."""
    by_run = {each.run_id: each for each in series.points}
    findings = [by_run.get(point.run_id) for point in trend.points]
    if not (present := [each for each in findings if each]):
        return None
    width = (RIGHT - LEFT) / len(findings)
    xs = [round(LEFT + (at + 0.5) * width, 1) for at in range(len(findings))]
    bands = [_noise_band(each) if each else None for each in findings]
    unit = present[-1].unit
    axis = _trend_axis(present, [band for band in bands if band], unit in ("B", "B/s"))

    def steps(values: Sequence[float | None]) -> str:
        """A level holds for the whole width of its build."""
        return _path(
            None if value is None else (round(x + side * width / 2, 1), axis.place(value))
            for x, value in zip(xs, values, strict=True)
            for side in (-1, 1)
        )

    dots = collections.defaultdict[str, str](str)
    for x, each in zip(xs, findings, strict=True):
        if each:
            dots[tone(each.verdict) if each.is_flagged else ""] += (
                f"M{x:g} {axis.place(each.value):g}h0"
            )
    every = math.ceil(len(xs) / _MOST_X_TICKS)
    return TrendChart(
        line=_path(
            (x, axis.place(each.value)) if each else None
            for x, each in zip(xs, findings, strict=True)
        ),
        baseline=steps([each.baseline if each else None for each in findings]),
        band="".join(
            f"M{left:.1f} {low:g}H{left + count * width:.1f}V{high:g}H{left:.1f}z"
            for left, count, (low, high) in _stretches(bands, axis, width)
        ),
        dots=dict(dots),
        marks=_marks(series.metric, trend, xs, width),
        readouts=[_readout(each) if each else "not recorded" for each in findings],
        # They are counted from the right, so that the newest build always has one.
        x_ticks=[(x, _tick(p, tags)) for x, p in zip(xs, trend.points, strict=True)][::-every],
        y_ticks=axis.ticks(
            lambda y: format_value(y, unit) if unit in BASE_UNITS else short_number(y)
        ),
    )


def sparkline(values: Sequence[float | None]) -> str:
    """A path in a box of 100 by 20."""
    values = values[-_MOST_SPARKLINE_POINTS:]
    known = [_bounded(each) for each in values if each is not None]
    low, high = _with_room(min(known, default=0), max(known, default=0))
    return _path(
        None
        if value is None
        else (
            round((at + 0.5) * 100 / len(values)),
            round(18 - 16 * ((_bounded(value) - low) / (high - low)), 1),
        )
        for at, value in enumerate(values)
    )


def bar_length(before: float | None, after: float | None, better: Direction | None) -> float:
    """The length runs from -50 for four times better to 50 for four times worse."""
    worse = after is not None and times_worse(before, after, better)
    return round(max(-1, min(math.log(worse, 4), 1)) * 50, 1) if worse else 0


def round_steps(low: float, high: float) -> list[float]:
    """Return about five evenly spaced round numbers that span the range."""
    if high - low < 1 / _LARGEST:
        high = low + 1
    power = 10.0 ** math.floor(math.log10((high - low) / 4))
    step = next(power * factor for factor in (1, 2, 5, 10) if power * factor * 5 >= high - low)
    return [step * n for n in range(math.floor(low / step), math.ceil(high / step) + 1)]


def thinned(points: Sequence[Point], most: int) -> list[Point]:
    """Keep the lowest and the highest of each stretch, so that no peak is lost."""
    size = math.ceil(len(points) / (most // 2)) if len(points) > most else 1
    kept: list[Point] = []
    for start in range(0, len(points), size):
        stretch = sorted(points[start : start + size], key=lambda point: point.y)
        kept += sorted({stretch[0], stretch[-1]}, key=lambda point: point.x)
    return kept


def _bounded(value: float) -> float:
    return max(-_LARGEST, min(value, _LARGEST))


class _Resource(NamedTuple):
    title: str
    keys: tuple[str, str]  # of the run's own processes, and of the machines
    is_bytes: bool


_RESOURCES = (
    _Resource("CPU cores in use", ("workload_cpu_utilization", "cpu_utilization"), False),
    _Resource("Memory in use", ("workload_resident_memory", "memory_usage"), True),
)
USE_KEYS = tuple(key for use in _RESOURCES for key in use.keys)


def use_charts(samples: list[Samples]) -> list[tuple[str, str, Chart]]:
    """Chart a run's use of CPU and memory. Each chart comes with a title and a caption."""
    charts = []
    times = [moment for each in samples for moment, _ in each.points]
    start = min(times, default=0)
    seconds = max(times, default=0) - start
    for use in _RESOURCES:
        own, machines = ([each for each in samples if each.metric == key] for key in use.keys)
        # On a cluster, the run's own processes are only its driver.
        chosen = machines if machines[1:] or not own else own
        lines = [
            thinned([Point(moment - start, value) for moment, value in each.points], _MOST_POINTS)
            for each in chosen[:_MOST_LINES]
        ]
        if any(line[1:] for line in lines):
            unit = _binary_step(max(p.y for line in lines for p in line)) if use.is_bytes else 1
            label: Callable[[float], str] = format_size if use.is_bytes else short_number
            chart = draw(lines, _time_ticks(seconds), label, seconds, unit)
            subject = "the run's processes" if chosen is own else "a line for each machine"
            if chosen[_MOST_LINES:]:
                subject = f"{_MOST_LINES} of {len(chosen)} machines"
            charts.append((use.title, subject, chart))
    return charts


def _binary_step(highest: float) -> float:
    """Sizes are shown in powers of 1024, so their ticks must be round in those."""
    return 1024.0 ** int(math.log(max(1, _bounded(highest)), 1024))


def _time_ticks(seconds: float) -> list[tuple[float, str]]:
    unit = next((unit for unit in (3600, 60) if seconds >= 3 * unit), 1)
    steps = round_steps(0, min(seconds, 1e9) / unit)
    return [(step * unit, format_duration(step * unit)) for step in steps]


def _with_room(low: float, high: float) -> tuple[float, float]:
    """An axis that fitted the values tightly would make a wobble of 1% look like a cliff."""
    lacking = max(_LEAST_SPAN * max(abs(low), abs(high)), 1 / _LARGEST) - (high - low)
    return (low - lacking / 2, high + lacking / 2) if lacking > 0 else (low, high)


def _trend_axis(
    findings: Sequence[Finding], bands: Sequence[tuple[float, float]], is_bytes: bool
) -> _YAxis:
    values = [
        _bounded(v) for each in findings for v in (each.value, each.baseline) if v is not None
    ]
    low, high = _with_room(min(values), max(values))
    # The band is wide while there are few runs, and must not squash the line for that.
    slack = (high - low) / 4
    low = max(low - slack, min([low, *(band[0] for band in bands)]))
    high = min(high + slack, max([high, *(band[1] for band in bands)]))
    low = max(low, 0) if min(values) >= 0 else low
    return _YAxis(low, high, _binary_step(high) if is_bytes else 1)


def _noise_band(finding: Finding) -> tuple[float, float] | None:
    """The band reaches from the run's limit to as far on the other side of its baseline."""
    if (level := finding.baseline) is None or (limit := finding.limit) is None:
        return None
    other = level * (level / limit) if level > 0 and limit > 0 else 2 * level - limit
    return min(limit, other), max(limit, other)


def _stretches(
    bands: Sequence[tuple[float, float] | None], axis: _YAxis, width: float
) -> Iterator[tuple[float, int, tuple[int, int]]]:
    """The start, length and edges of each row of builds that share a band."""
    edges = (band and (round(axis.place(band[0])), round(axis.place(band[1]))) for band in bands)
    left = float(LEFT)
    for band, builds in itertools.groupby(edges):
        count = len(list(builds))
        if band:
            yield left, count, band
        left += count * width


def _path(places: Iterable[tuple[float, float] | None]) -> str:
    """None breaks the line. A straight stretch keeps only its ends."""
    parts = []
    for is_drawn, stretch in itertools.groupby(places, bool):
        kept = []
        for _, level in itertools.groupby(filter(None, stretch), lambda place: place[1]):
            first, *rest = level
            kept += [first, *rest[-1:]]
        if is_drawn:
            parts.append("M" + " ".join(f"{x:g},{y:g}" for x, y in kept) + "h0")
    return "".join(parts)


def _marks(metric: str, trend: Trend, xs: Sequence[float], width: float) -> list[Mark]:
    """A step lies between two builds, and an acceptance is of one build."""
    places = {point.run_id: x for point, x in zip(trend.points, xs, strict=True)}
    steps: list[tuple[str | None, str, str]] = [
        (each.first_bad_run, str(each.verdict), change(each.baseline, each.value, each.better))
        for each in trend.open_steps
        if each.metric == metric
    ]
    steps += (
        (
            each.first.run_id,
            "improved" if each.ending == "improved" else "ended",
            change(each.before, each.after, each.better),
        )
        for each in trend.past_steps
        if each.metric == metric
    )
    marks = [
        Mark(round(places[run] - width / 2, 1), *rest) for run, *rest in steps if run in places
    ]
    accepted = (point for point in trend.points if {None, metric} & {*point.accepted})
    return marks + [Mark(places[point.run_id], "accepted", "accepted") for point in accepted]


def _tick(point: regressions.Point, tags: Mapping[str, str]) -> str:
    title = build_title(point, tags)
    return title[5:] if title == when(point.started_at) else title[:12]


def _readout(finding: Finding) -> str:
    parts = (
        amount(finding.value, finding.unit),
        finding.baseline is not None and f"baseline {amount(finding.baseline, finding.unit)}",
        finding.is_flagged and finding.verdict,
        finding.is_reset and "accepted",
    )
    return ", ".join(part for part in parts if part)


@dataclass(frozen=True)
class RatioAxis:
    """The log axis that an `ab` result's ratios share. Twice and half are equally far from 1."""

    reach: float  # the logarithm of the ratio at the right edge
    threshold: float

    @classmethod
    def of(cls, result: PairedResult) -> "RatioAxis":
        limit = 1 + abs(result.threshold)
        values = [v for each in result.ratios for v in (each.low, each.ratio, each.high)]
        farthest = max((abs(math.log(v)) for v in values if v and v > 0), default=0)
        reach = max(min(farthest, math.log(_WIDEST_RATIO)), 2 * math.log(limit), 0.01)
        return cls(reach * _RATIO_MARGIN, abs(result.threshold))

    @property
    def edge(self) -> float:
        return math.exp(self.reach)

    def limit_of(self, ratio: Ratio) -> float:
        """The ratio up to which a change counts as none."""
        return 1 + (self.threshold if ratio.threshold is None else ratio.threshold)

    def x(self, ratio: float) -> float:
        """Place a ratio, in percent of the width. What lies beyond an edge is put on it."""
        share = math.log(ratio) / self.reach if ratio > 0 else -1
        return round(50 + 50 * max(-1, min(1, share)), 2)
