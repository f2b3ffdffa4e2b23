"""What a suite says of a run's metrics: their limits, and how to read them."""

import itertools
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, model_validator

from job_wrapper.record.metric import parse_threshold
from job_wrapper.record.metric_units import parse_quantity
from job_wrapper.suite.schema.values import NUMBER_OR_TEXT, Bound, Line, Section


class Limit(Section):
    min: Bound | None = Field(None, description="The least value that passes")
    max: Bound | None = Field(None, description="The greatest value that passes")

    @model_validator(mode="after")
    def _can_pass_and_fail(self) -> "Limit":
        if self.min is None and self.max is None:
            raise ValueError("needs `min` or `max`")
        low, high = self.bounds
        if low and high and low[1] and high[1] and low[1] != high[1]:
            raise ValueError("`min` and `max` measure different things, so nothing would pass")
        if low and high and low[1] == high[1] and low[0] > high[0]:
            raise ValueError("`min` is more than `max`, so nothing would pass")
        return self

    @property
    def bounds(self) -> list[tuple[float, str | None] | None]:
        """The least and the greatest value, each with its base unit if it was given one."""
        return [
            None if each is None else parse_quantity(str(each)) for each in (self.min, self.max)
        ]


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


def _threshold(text: str) -> str:
    parse_threshold(text)
    return text


_Threshold = Annotated[str, BeforeValidator(str), AfterValidator(_threshold), NUMBER_OR_TEXT]


class MetricSettings(Section):
    unit: Line | None = Field(None, description="What the workload's number is in, such as ms")
    better: Literal["lower", "higher", "none"] | None = Field(
        None, description="Which way is better; with none it is shown, and never judged"
    )
    threshold: _Threshold | None = Field(None, description="The least change that counts: 10%")


def _without_nulls(declared: Any) -> Any:
    """Null lifts an inherited entry."""
    if not isinstance(declared, dict):
        return declared
    return {name: entry for name, entry in declared.items() if entry is not None}


Metrics = Annotated[dict[str, MetricSettings], BeforeValidator(_without_nulls)]
