"""Numbers, durations, sizes and counts, as people write and read them."""

import math
import re
from collections.abc import Sequence
from typing import Any

_NUMBER = r"[0-9]+(?:\.[0-9]*)?|\.[0-9]+"
_SECONDS = {"d": 86400, "h": 3600, "m": 60, "s": 1, "ms": 0.001}
_LONGEST_TEXT = 64
_LONGEST_DURATION = 1e15
_GROUPED = r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d+)?"


def as_number(value: Any) -> float | None:
    """Numeric text counts, and so do `18,149`, NaN and infinity. A boolean does not."""
    if isinstance(value, bool) or not isinstance(value, int | float | str):
        return None
    if isinstance(value, str) and "," in value and re.fullmatch(_GROUPED, value.strip()):
        value = value.replace(",", "")
    try:
        return float(value)
    except (ValueError, OverflowError):
        return None


def finite(value: Any) -> float | None:
    number = as_number(value)
    return number if number is not None and math.isfinite(number) else None


def parse_duration(text: str) -> float:
    """Seconds in `90`, `90s`, `30m` or `1h30m`. A bare number may be negative or `inf`."""
    try:
        seconds = float(text)
    except ValueError:
        seconds = _sum_of_parts(text.strip().lower())
    if math.isnan(seconds):
        raise ValueError(f"{text[:_LONGEST_TEXT]!r} is not a duration; write 90, 90s, 30m or 1h30m")
    return seconds


def _sum_of_parts(text: str) -> float:
    pattern = "".join(f"(?:({_NUMBER}) ?{unit} ?)?" for unit in _SECONDS)
    match = re.fullmatch(pattern, text) if 0 < len(text) <= _LONGEST_TEXT else None
    if not match:
        return math.nan
    parts = zip(match.groups("0"), _SECONDS.values(), strict=True)
    return sum(float(number) * scale for number, scale in parts)


def as_limit(seconds: float) -> float | None:
    """Zero, a negative number and infinity all mean that there is no limit."""
    return seconds if 0 < seconds < _LONGEST_DURATION else None


def parse_size(text: str) -> int:
    """Bytes in `512MiB` or `2G`. As in Kubernetes, G is 1000**3 and Gi is 1024**3."""
    match = re.fullmatch(f"({_NUMBER}) ?(?:([kmgt])(i?))?b?", text.strip().lower()[:_LONGEST_TEXT])
    if not match or len(text) > _LONGEST_TEXT:
        raise ValueError(f"{text[:_LONGEST_TEXT]!r} is not a size; write 512MiB or 2G")
    number, prefix, binary = match.groups()
    power = "kmgt".index(prefix) + 1 if prefix else 0
    return int(float(number) * (1024 if binary else 1000) ** power)


def format_duration(seconds: float) -> str:
    if round(seconds, 1) < 60:
        return f"{round(seconds, 1 if seconds >= 10 else 2):g}s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = {"h": hours, "m": minutes, "s": rest}
    return "".join(f"{count}{unit}" for unit, count in parts.items() if count)


def format_size(size: float) -> str:
    for unit in ("B", "KiB", "MiB", "GiB"):
        if size < 1024:
            return f"{round(size, 1):g} {unit}"
        size /= 1024
    return f"{round(size, 1):g} TiB"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def first_few(names: Sequence[str], most: int = 3, separator: str = ", ") -> str:
    """The start of a list, as in `a, b, c and 4 more`."""
    more = f" and {len(names) - most:,} more" if names[most:] else ""
    return separator.join(names[:most]) + more
