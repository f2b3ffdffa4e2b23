"""A metric, and what a suite may declare about it."""

import fnmatch
import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from typing import Any, Literal, NamedTuple

from job_wrapper.record.metric_units import Direction, to_base

Better = Direction | Literal["none"]

MOST_SAMPLES = 1001


@dataclass(frozen=True)
class Metric:
    """Every number is finite and in `unit`. A metric of unknown unit is as it was written."""

    name: str
    value: float  # The median of all the samples, or else the tool's own figure.
    unit: str | None = None
    better: Direction | None = None
    samples: tuple[float, ...] = ()  # Empty for a single figure.
    deviation: float | None = None  # Of Ray's `[mean, standard deviation]` pair.
    threshold: float | None = None  # The least relative change that counts; 0.1 is 10%.
    scale: float = 1.0  # Turns a limit without a unit into `unit`: 0.001 for `time_ms`.
    extremes: tuple[float, float] | None = None  # The least and greatest of several reports.

    @property
    def limited_values(self) -> tuple[float, ...]:
        """What a limit must hold for. A case that ran twice must pass both times."""
        return self.extremes or (self.value,)

    def bound(self, number: float, unit: str | None = None) -> float | None:
        """A limit's bound in this metric's unit, or None if the two cannot be compared.

        A bound with a `unit` comes in that base unit. One without is in the unit that the workload
        wrote, so `time_ms: {max: 5}` means 5 ms.
        """
        if unit is None:
            return to_base(number, self.scale)
        if self.unit is None:
            return number
        return float(f"{number:.15g}") if self.unit == unit else None

    @property
    def as_written(self) -> float:
        """The value in the unit that the workload chose."""
        return to_base(self.value, 1 / self.scale)

    def as_json(self) -> dict[str, Any]:
        """Defaults are left out, since a run may have very many metrics."""
        return {key: value for key, value in vars(self).items() if value != _DEFAULTS.get(key)}


_DEFAULTS = {"samples": (), "scale": 1.0}


@dataclass
class Measured:
    """All that a run reported: its metrics, and what could not be made into one."""

    metrics: list[Metric] = field(default_factory=list)  # One for each name.
    # What was reported but is no finite number, in words. A limit on such a name must fail, even
    # if the name is a metric too because its other samples were numbers.
    unusable: dict[str, str] = field(default_factory=dict)
    # Neither a tool, a name nor the suite says which way these metrics are better.
    unjudged: list[str] = field(default_factory=list)
    from_cases: list[str] = field(default_factory=list)  # Only a printed case gave these names.
    gaps: list[str] = field(default_factory=list)  # Each sentence says why names may be missing.
    # A results file was not read, and may have had a name that another source gave.
    lacks_a_file: bool = False

    def add(self, other: "Measured", prefix: str = "") -> None:
        self.metrics += [replace(each, name=prefix + each.name) for each in other.metrics]
        self.unusable |= {prefix + name: words for name, words in other.unusable.items()}
        self.unjudged += [prefix + name for name in other.unjudged]
        self.from_cases += [prefix + name for name in other.from_cases]

    def without_cases(self) -> "Measured":
        printed = set(self.from_cases)
        return Measured(
            [each for each in self.metrics if each.name not in printed],
            {name: words for name, words in self.unusable.items() if name not in printed},
            [name for name in self.unjudged if name not in printed],
            gaps=self.gaps,
        )

    def as_json(self) -> dict[str, Any]:
        values = {each.name: getattr(self, each.name) for each in fields(Measured)}
        return values | {"metrics": [each.as_json() for each in self.metrics]}


def median(numbers: Sequence[float]) -> float:
    """The statistics module takes longer to import than a short run takes."""
    ordered, middle = sorted(numbers), len(numbers) // 2
    return ordered[middle] if len(ordered) % 2 else ordered[middle - 1] / 2 + ordered[middle] / 2


def thinned(samples: Sequence[float]) -> tuple[float, ...]:
    """Keep at most MOST_SAMPLES, in their order, at even ranks so that the quantiles stay."""
    if len(samples) <= MOST_SAMPLES:
        return tuple(samples)
    ranked = sorted(range(len(samples)), key=samples.__getitem__)
    step = (len(samples) - 1) / (MOST_SAMPLES - 1)
    return tuple(samples[at] for at in sorted(ranked[round(n * step)] for n in range(MOST_SAMPLES)))


class Declaration(NamedTuple):
    """What a suite's `metrics:` says of one metric."""

    unit: str | None = None
    better: Better | None = None
    threshold: float | None = None


class Declarations:
    """For each setting, a name wins over a glob, and then the glob with the most plain text."""

    def __init__(self, declared: Mapping[str, Mapping[str, Any]]) -> None:
        """Raises ValueError, naming the entry, for a setting that makes no sense."""
        self._named = {name: _settings(name, entry) for name, entry in declared.items()}
        globs = sorted((name for name in declared if re.search(r"[*?[]", name)), key=_specificity)
        self._globs = [(re.compile(fnmatch.translate(glob)), self._named[glob]) for glob in globs]

    def of(self, metric: str) -> Declaration:
        settings: dict[str, Any] = {}
        for pattern, entry in self._globs:
            if pattern.match(metric):
                settings |= entry
        settings |= self._named.get(metric, {})
        return Declaration(**settings) if settings else _UNDECLARED

    def applied_to(self, metric: Metric, prefix: str = "") -> Metric:
        """Give a duration that we measured its declared direction and threshold, but no unit."""
        _, better, threshold = self.of(prefix + metric.name)
        direction = None if better == "none" else better or metric.better
        return replace(metric, better=direction, threshold=threshold)


_UNDECLARED = Declaration()


def _specificity(glob: str) -> int:
    return len(re.sub(r"[*?]|\[.+?\]", "", glob))


def _settings(name: str, entry: Any) -> dict[str, Any]:
    if not isinstance(entry, Mapping):
        raise ValueError(f"{name}: must be a mapping, such as {{better: higher}}")
    settings = {key: value for key, value in entry.items() if value is not None}
    if unknown := sorted(settings.keys() - {"unit", "better", "threshold"}):
        raise ValueError(f"{name}: `{unknown[0]}` is not `unit`, `better` or `threshold`")
    if settings.get("better", "none") not in ("lower", "higher", "none"):
        raise ValueError(f"{name}: `better` must be lower, higher or none")
    if not isinstance(settings.get("unit", ""), str):
        raise ValueError(f"{name}: `unit` must be text, such as ms or MB/s")
    if "threshold" in settings:
        try:
            settings["threshold"] = parse_threshold(settings["threshold"])
        except ValueError as error:
            raise ValueError(f"{name}: {error}") from None
    return settings


def parse_threshold(written: object) -> float:
    text = str(written).strip()
    try:
        fraction = float(text[:-1]) / 100 if text.endswith("%") else float(text)
    except ValueError:
        fraction = math.nan
    if not 0 <= fraction < math.inf:
        raise ValueError("a threshold must be a share, such as 10% or 0.1")
    return fraction
