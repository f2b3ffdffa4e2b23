"""JSON of no particular tool, which includes Ray's format, and the results that cases print."""

import math
import re
from collections.abc import Collection, Iterable, Iterator
from typing import Any

from job_wrapper.formats.reader import Document, Reading, Report
from job_wrapper.record.case import Case
from job_wrapper.record.metric import Better
from job_wrapper.record.metric_units import (
    BASE_UNITS,
    direction_of,
    is_count,
    is_statistic,
    parse_unit,
    unit_in_name,
)
from job_wrapper.units import as_number

_DEEPEST = 32
_LONGEST_PREFIX = 2000  # Each number below a key gets a copy of it.
_RAY_TYPES: dict[str, Better] = {"LATENCY": "lower", "MEMORY": "lower", "THROUGHPUT": "higher"}
_NAME_KEYS = ("name", "benchmark", "metric", "test", "case", "label", "id")
_UNIT_KEYS = ("unit", "units")
_QUANTITY = re.compile(r"\s*([+-]?[\d,.]{1,40}(?:e[+-]?\d+)?) ?([^\W\d][\w/]{0,20})\s*")
_LIST_WORDS = re.compile(r"(?i)(?<![a-z])(?:samples|data|runs|(time|result)s)(?![a-z_])")


def recognises(document: Document) -> bool:
    return isinstance(document.json, dict | list)


def read(document: Document) -> Report:
    report = Report("JSON")
    results = document.json
    if isinstance(results, dict):
        report.readings += _in_results(results)
    elif any(isinstance(item, dict) for item in results):
        report.readings += _in_list(results, "", _DEEPEST)
    else:
        report.messages.append("is a list of values without a name")
    return report


def read_cases(cases: Iterable[Case]) -> Report:
    report = Report("cases")
    for case in cases:
        if not case.is_finished:
            continue
        report.readings += readings_in(case.metrics, f"{case.name}.")
        # A result may be one bare figure, as in `Result of case read: 1.5 s`.
        whole = _reading(case.name, case.unparsed, "", None)
        if as_number(whole.value) is not None:
            report.readings.append(whole)
    return report


def readings_in(mapping: dict[str, Any], prefix: str = "") -> Iterator[Reading]:
    """Nested names are joined by dots. A case called `read_errors` says nothing of its keys."""
    return _in_mapping(mapping, prefix, "", _DEEPEST)


def added_to(document: Document, *own_keys: str) -> Iterator[Reading]:
    """The numbers that a script put into a tool's file beside the tool's own keys."""
    added = {key: value for key, value in document.json.items() if key not in own_keys}
    return _in_results(added)


def _in_results(results: dict[str, Any]) -> Iterator[Reading]:
    listed = results.get("perf_metrics")
    declared = set()
    for item in listed if isinstance(listed, list) else ():
        if isinstance(item, dict) and isinstance(name := item.get("perf_metric_name"), str):
            declared.add(name)
            # Microbenchmarks report each name twice, and only the pair has the deviation.
            _, deviation = _pair(results.get(name)) or (None, None)
            reading = _reading(name, item.get("perf_metric_value"), name, _stated_unit(item))
            better = _RAY_TYPES.get(str(item.get("perf_metric_type")).upper())
            yield reading._replace(better=better, deviation=deviation)
    rest = {
        key: value
        for key, value in results.items()
        if (key not in declared or isinstance(value, dict))
        and not (key == "perf_metrics" and declared and isinstance(value, list))
    }
    pairs = {key: pair for key, value in rest.items() if (pair := _pair(value))}
    for reading in readings_in(rest | {key: mean for key, (mean, _) in pairs.items()}):
        pair = pairs.get(reading.name)
        yield reading._replace(deviation=pair[1]) if pair else reading


def _pair(value: Any) -> tuple[float, float | None] | None:
    """At the top level, two numbers are Ray's `[mean, standard deviation]`."""
    if not (isinstance(value, list) and len(value) == 2):
        return None
    mean, deviation = map(as_number, value)
    if mean is None or deviation is None:
        return None
    return mean, deviation if math.isfinite(deviation) else None


def _in_mapping(mapping: dict[str, Any], prefix: str, above: str, depth: int) -> Iterator[Reading]:
    """`above` is the key that holds the mapping, which `mean` and `p99` need to mean anything."""
    unit = _stated_unit(mapping)
    measured = _measured_in(mapping, unit) if unit else ()
    for key, value in mapping.items():
        if key in _UNIT_KEYS and value == unit and unit:
            continue
        name, words = f"{prefix}{key}", str(key)
        if isinstance(value, list):  # `latency_samples` is a latency if a list, and else a count.
            words = _LIST_WORDS.sub(lambda match: match[1] or "values", words)
        if above and is_statistic(words):
            words = f"{above} {words}"
        may_descend = depth and len(name) < _LONGEST_PREFIX
        if isinstance(value, dict) and may_descend:
            inner = _with_unit(value, unit) if key in measured else value
            yield from _in_mapping(inner, f"{name}.", words, depth - 1)
        elif isinstance(value, list) and may_descend and any(map(_is_nested, value)):
            items = [_with_unit(item, unit) for item in value] if key in measured else value
            yield from _in_list(items, f"{name}.", depth - 1)
        else:
            own = mapping.get(f"{key}_unit")
            stated = own if isinstance(own, str) else unit if key in measured else None
            yield _reading(name, value, words, stated)


def _with_unit(value: Any, unit: str | None) -> Any:
    """A mapping that names no unit takes the one above it."""
    inherits = isinstance(value, dict) and "unit" not in value and not _stated_unit(value)
    return value | {"unit": unit} if inherits else value


def _is_nested(value: Any) -> bool:
    return isinstance(value, dict | list)


def _in_list(items: list[Any], prefix: str, depth: int) -> Iterator[Reading]:
    """An entry is called by its own name, or else by its position."""
    for position, item in enumerate(items):
        keys = _NAME_KEYS if isinstance(item, dict) else ()
        name_key = next((key for key in keys if _is_name(item.get(key))), None)
        if name_key is None:
            yield from _in_mapping({str(position): item}, prefix, "", depth)
            continue
        name, rest = prefix + item[name_key], {k: v for k, v in item.items() if k != name_key}
        for reading in _in_mapping(rest, f"{name}.", item[name_key], depth):
            yield reading._replace(name=name) if reading.name == f"{name}.value" else reading


def _is_name(value: Any) -> bool:
    return isinstance(value, str) and 0 < len(value) < _LONGEST_PREFIX


def _stated_unit(mapping: dict[str, Any]) -> str | None:
    texts = (unit for key in _UNIT_KEYS if isinstance(unit := mapping.get(key), str))
    return next((unit for unit in texts if 0 < len(unit) < 100 and as_number(unit) is None), None)


def _measured_in(mapping: dict[str, Any], unit: str) -> Collection[str]:
    """The keys that a `unit` is meant for: the `time` beside it, but not the `batch` too."""
    keys = [
        key
        for key, value in mapping.items()
        if isinstance(value, list)
        or (
            (isinstance(value, dict) or as_number(value) is not None)
            and not (is_count(str(key)) or unit_in_name(str(key)))
        )
    ]
    better = direction_of("", unit)
    likely = {
        key
        for key in keys
        if is_statistic(str(key))
        or (isinstance(mapping[key], list) and _LIST_WORDS.fullmatch(str(key)))
        or (better and direction_of(str(key)) == better)
    }
    return likely or set(keys)


def _reading(name: str, value: Any, words: str, unit: str | None) -> Reading:
    quantity = _QUANTITY.fullmatch(value) if isinstance(value, str) else None
    # `7B` is the size of a model far more often than it is seven bytes.
    if quantity and quantity[2] not in ("B", "b") and parse_unit(quantity[2]).base in BASE_UNITS:
        value, unit = quantity.groups()
    return Reading(name, value, unit, key=words, is_plain=True)
