"""Limits on what a run measured."""

import itertools
import math
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from fnmatch import fnmatchcase
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, model_validator

from job_wrapper.record.measurements import Reading, as_number, readings
from job_wrapper.suite.faults import nearest, quoted
from job_wrapper.suite.values import Bound, Section
from job_wrapper.units import format_duration, format_size

_AGE = "last_update_diff"


class Limit(Section):
    min: Bound | None = Field(None, description="The least value that passes")
    max: Bound | None = Field(None, description="The greatest value that passes")

    @model_validator(mode="after")
    def _can_pass_and_fail(self) -> "Limit":
        if self.min is None and self.max is None:
            raise ValueError("needs `min` or `max`")
        if self.min is not None and self.max is not None and self.min > self.max:
            raise ValueError("`min` is more than `max`, so nothing would pass")
        return self


def _names_a_metric(key: str, value: Any) -> bool:
    return isinstance(value, dict) or (value is None and key not in Limit.model_fields)


def _flatten(limits: Any) -> Any:
    """`{a: {b: {max: 1}}}` means `{a.b: {max: 1}}`, and null lifts an inherited limit."""
    if not isinstance(limits, dict):
        return limits
    flat: dict[str, Any] = {}
    for name, limit in limits.items():
        if isinstance(limit, dict) and any(itertools.starmap(_names_a_metric, limit.items())):
            flat |= {f"{name}.{inner}": item for inner, item in _flatten(limit).items()}
        elif limit is not None:
            flat[name] = limit
    return flat


Limits = Annotated[dict[str, Limit], BeforeValidator(_flatten)]


@dataclass(frozen=True)
class Violation:
    metric: str
    message: str


def check_limits(
    limits: Mapping[str, Limit], results: Any, cases: list[dict[str, Any]], now: float
) -> list[Violation]:
    """`now` is the Unix time at which the run ended."""
    if not limits:
        return []
    if isinstance(results, dict) and "last_update" in results:
        updated = as_number(results["last_update"])
        results = results | {_AGE: results["last_update"] if updated is None else now - updated}
    found: dict[str, list[Reading]] = {}
    for reading in readings(results, cases):
        found.setdefault(reading.name, []).append(reading)
    violations = []
    for metric, limit in limits.items():
        if matched := _matching(metric, found):
            violations += [each for reading in matched for each in _judge(reading, limit)]
        else:
            violations.append(Violation(metric, _not_reported(metric, limit, found)))
    return violations


def _matching(metric: str, found: dict[str, list[Reading]]) -> list[Reading]:
    if metric in found:
        return found[metric]
    if metric.startswith("perf_metrics."):
        return _matching(metric.removeprefix("perf_metrics."), found)
    return [reading for name in found if fnmatchcase(name, metric) for reading in found[name]]


def _judge(reading: Reading, limit: Limit) -> Iterator[Violation]:
    name, number = reading.name, as_number(reading.value)
    if number is None or math.isnan(number):
        value = "null" if reading.value is None else quoted(reading.value)
        problem = f"{value}, not a number; it must be {_wanted(name, limit)}"
    elif limit.min is not None and number < limit.min:
        problem = _beyond(name, number, "below the minimum", limit.min)
    elif limit.max is not None and number > limit.max:
        problem = _beyond(name, number, "above the maximum", limit.max)
    else:
        return
    yield Violation(name, f"{name} is {problem}")


def _beyond(metric: str, number: float, side: str, bound: float) -> str:
    value, limit = _show(metric, number), _show(metric, bound)
    if value == limit:  # rounding would hide the difference
        value, limit = repr(number), repr(bound)
    return f"{value}, {side} of {limit}"


def _not_reported(metric: str, limit: Limit, names: Iterable[str]) -> str:
    if metric == _AGE:
        hint = "the results have no `last_update`"
    elif close := nearest(metric, names, cutoff=0):
        hint = f"the nearest name is {quoted(close[0])}"
    else:
        hint = "the run reported no metrics at all"
    return f"{metric} matches no metric, and must be {_wanted(metric, limit)}; {hint}"


def _wanted(metric: str, limit: Limit) -> str:
    bounds = {"at least": limit.min, "at most": limit.max}
    return " and ".join(
        f"{side} {_show(metric, bound)}" for side, bound in bounds.items() if bound is not None
    )


def _show(metric: str, number: float) -> str:
    if metric == _AGE and math.isfinite(number):
        return format_duration(number)
    if metric.endswith("_bytes") and 1024 <= number < math.inf:
        return format_size(number)
    return f"{number:.0f}" if 1e6 <= abs(number) < 1e15 else f"{number:g}"
