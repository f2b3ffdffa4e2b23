"""The kinds of value that a suite's keys take, and the base of its sections."""

import math
import re
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, model_validator
from pydantic import WithJsonSchema as Schema

from job_wrapper.record.case import check_case_pattern
from job_wrapper.record.metric_units import parse_quantity
from job_wrapper.suite.faults import quoted
from job_wrapper.units import as_limit, parse_duration, parse_size

_CONTROL = re.compile(r"[\x00-\x1f\x7f-\x9f]")
SCALAR = {"type": ["string", "number", "boolean", "null"]}
NUMBER_OR_TEXT = Schema({"type": ["number", "string"]})
# Whole numbers stay whole, so that a definition prints as it was written.
Number = int | float


class Section(BaseModel):
    """A mapping in a suite. Unknown keys are faults, and null means the default."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _null_means_default(cls, data: Any) -> Any:
        if not (isinstance(data, dict) and None in data.values()):
            return data
        known = cls.model_fields
        return {key: item for key, item in data.items() if item is not None or key not in known}


def _scalar_text(value: Any, kind: str) -> str:
    if isinstance(value, dict | list) or value is None:
        raise ValueError(f"must be {kind}")
    return str(value)


def _whole_if_possible(number: float) -> Number:
    return int(number) if number % 1 == 0 and abs(number) < 2**53 else number


def _time_limit(value: Any) -> Number:
    seconds = parse_duration(_scalar_text(value, "a duration, such as 30m"))
    return _whole_if_possible(as_limit(seconds) or 0)


def _duration(value: Any) -> Number:
    seconds = parse_duration(_scalar_text(value, "a duration, such as 30s"))
    if seconds and not as_limit(seconds):
        raise ValueError("must be finite and not negative")
    return _whole_if_possible(seconds)


def _minutes(value: Any) -> Any:
    """Ray's keys that count minutes take a duration too."""
    if isinstance(value, str) and value[-1:].isalpha():
        return math.ceil(_duration(value) / 60)
    return value


def _memory(value: Any) -> int:
    if (size := parse_size(_scalar_text(value, "a size, such as 2G"))) < 1 << 20:
        raise ValueError(f"{quoted(value)} is less than 1MiB; a bare number means bytes")
    return size


def parse_bound(value: Any) -> Number | str:
    """A bound with a unit stays as it was written. A bare number is in the metric's own unit."""
    text = _scalar_text(value, "a number").strip()
    try:
        number, unit = parse_quantity(text)
    except ValueError:
        number, unit = math.nan, None
    if not math.isfinite(number):
        kinds = "a duration (60us, 5m), a size (2GiB) or a rate (5k/s, 100MB/s)"
        raise ValueError(f"{quoted(text)} is not a number, {kinds}")
    return text if unit else _whole_if_possible(number)


def _filled(text: str) -> str:
    if not text.strip():
        raise ValueError("must not be empty")
    return text


def _one_line(text: str) -> str:
    if _CONTROL.search(_filled(text)):
        raise ValueError(f"{quoted(text)} must be one line, without control characters")
    return text


def matching(pattern: str, complaint: str) -> AfterValidator:
    """Return a validator that refuses, with the complaint, any text that the pattern rejects."""

    def check(text: str) -> str:
        if not re.fullmatch(pattern, text, re.ASCII):
            raise ValueError(f"{quoted(text)} {complaint}")
        return text

    return AfterValidator(check)


def _listed(value: Any) -> Any:
    return [value] if isinstance(value, str) else value


_TEXTS = Schema({"type": ["string", "array"], "items": {"type": "string"}})

Line = Annotated[str, AfterValidator(_one_line)]
Script = Annotated[str, AfterValidator(_filled)]
Lines = Annotated[tuple[Line, ...], BeforeValidator(_listed), _TEXTS]
CasePatterns = Annotated[
    tuple[Annotated[str, AfterValidator(check_case_pattern)], ...], BeforeValidator(_listed), _TEXTS
]
TimeLimit = Annotated[Number, BeforeValidator(_time_limit), NUMBER_OR_TEXT]  # 0 is no limit
Duration = Annotated[Number, BeforeValidator(_duration), NUMBER_OR_TEXT]
Minutes = Annotated[int, BeforeValidator(_minutes), NUMBER_OR_TEXT]
Memory = Annotated[int, BeforeValidator(_memory), NUMBER_OR_TEXT]
Bound = Annotated[Number | str, BeforeValidator(parse_bound), NUMBER_OR_TEXT]
