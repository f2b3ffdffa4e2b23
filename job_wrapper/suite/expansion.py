"""Expanding DEFAULTS, variations and matrices, so that each test has one mapping."""

import contextlib
import itertools
import math
import re
from collections.abc import Iterator
from typing import Any

from job_wrapper.suite.faults import Findings, Unreadable, did_you_mean, quoted
from job_wrapper.suite.reading import (
    LARGEST_FILE,
    MOST_TESTS,
    NODE_WEIGHT,
    YamlList,
    YamlMap,
    as_python_prints,
)

DEFAULTS = "DEFAULTS"
ALERTS = "ALERTS"
SUFFIX = "__suffix__"
EXPANDING = ("matrix", "variations")

_PLACEHOLDER = re.compile(r"\{\{\s*(\w[\w.-]*)\s*\}\}")
_HEAVIEST_SUITE = 16 * LARGEST_FILE


class Budget:
    """A cap on the tests and text of a suite, so that a small file cannot ask for endless work."""

    def __init__(self) -> None:
        self._tests, self._weight = MOST_TESTS, _HEAVIEST_SUITE

    def spend(self, line: int, *, tests: int = 0, weight: int = 0) -> None:
        self._tests -= tests
        self._weight -= weight
        if self._tests < 0:
            raise Unreadable(line, f"the suite expands to more than {MOST_TESTS:,} tests")
        if self._weight < 0:
            raise Unreadable(line, f"the suite expands to more than {_HEAVIEST_SUITE >> 20} MiB")


def merge(base: YamlMap, over: YamlMap, findings: Findings) -> YamlMap:
    """A mapping merges key by key. Any other value, lists and null included, replaces."""
    merged = base.without()
    for key, value in over.items():
        line, inherited = over.lines[key], base.get(key)
        if isinstance(value, YamlMap) and inherited is not None:
            if isinstance(inherited, YamlMap):
                value = merge(inherited, value, findings)
            elif not value:
                continue
            else:
                other = f"line {base.lines[key]}, which it is merged over"
                findings.fault(line, f"{quoted(key)} is a mapping here but not on {other}")
        merged.put(key, value, line)
    return merged


def entries_of(document: Any, findings: Findings, budget: Budget) -> list[YamlMap]:
    """Merge each entry over its defaults. Its tests are budgeted, but not yet made."""
    if not isinstance(document, YamlList | None):
        line = getattr(document, "line", 1)
        raise Unreadable(line, "a suite is a list of tests, each of which starts with `- name:`")
    written: list[tuple[YamlMap, YamlMap]] = []
    defaults, weight_of_defaults = YamlMap(), 0
    for entry in _tables(document or YamlList(), "an entry", findings):
        if entry.get("name") == DEFAULTS:
            defaults = entry.without("name")
            weight_of_defaults = _weight(defaults.without(*EXPANDING))
        elif entry.get("name") == ALERTS:
            written.append((YamlMap(), entry))
        else:
            inherits_tests = not defaults.keys().isdisjoint(EXPANDING)
            count = _count_tests(merge(defaults, entry, findings) if inherits_tests else entry)
            shared = weight_of_defaults + _weight(entry.without(*EXPANDING))
            budget.spend(entry.line, tests=count, weight=count * shared)
            written.append((defaults, entry))
    # Merging copies the defaults, so it waits until the budget has allowed them all.
    entries = []
    for defaults, entry in written:
        entries.append(merge(defaults, entry, findings))
        entries[-1].line = entry.line
    return entries


def expand(entry: YamlMap, findings: Findings, budget: Budget) -> Iterator[YamlMap]:
    matrix, variations = entry.get("matrix"), entry.get("variations")
    base = entry.without(*EXPANDING)
    if matrix is not None and variations is not None:
        findings.fault(entry.lines["matrix"], "an entry has `matrix` or `variations`, not both")
        tests: Iterator[YamlMap] = iter(())
    elif variations is not None:
        tests = _vary(base, variations, entry.lines["variations"], findings)
    elif matrix is not None:
        rows = _rows(matrix, entry.lines["matrix"], findings)
        tests = (_substitute(base, row, base.line, budget) for row in rows)
    else:
        tests = iter([base])
    for test in tests:
        _find_placeholders(test, test.line, _setup(matrix), findings)
        yield test


def _tables(items: YamlList, what: str, findings: Findings) -> Iterator[YamlMap]:
    for item, line in zip(items, items.lines, strict=True):
        if isinstance(item, YamlMap):
            yield item
        else:
            findings.fault(line, f"{what} must be a mapping of keys to values")


def _setup(matrix: Any) -> YamlMap:
    setup = matrix.get("setup") if isinstance(matrix, YamlMap) else None
    return setup if isinstance(setup, YamlMap) else YamlMap()


def _count_tests(entry: YamlMap) -> int:
    def length(value: Any) -> int:
        return len(value) if isinstance(value, YamlList) else 0

    if isinstance(matrix := entry.get("matrix"), YamlMap):
        return math.prod(map(length, _setup(matrix).values())) + length(matrix.get("adjustments"))
    return length(entry.get("variations")) or 1


def _weight(value: Any) -> int:
    if isinstance(value, dict | list):
        return NODE_WEIGHT + sum(map(_weight, value.values() if isinstance(value, dict) else value))
    return NODE_WEIGHT + len(value or "")


def _vary(base: YamlMap, variations: Any, line: int, findings: Findings) -> Iterator[YamlMap]:
    if not (isinstance(variations, YamlList) and variations):
        findings.fault(line, "`variations` must be a list with at least one item")
        yield base
        return
    for variation in _tables(variations, "a variation", findings):
        if not isinstance(suffix := variation.get(SUFFIX), str):
            findings.fault(variation.line, f"a variation needs `{SUFFIX}`, the end of its name")
            suffix = f"line-{variation.line}"
        named = base.without()
        if isinstance(base.get("name"), str):
            named.put("name", f"{base['name']}.{suffix}", variation.line)
        yield merge(named, variation.without(SUFFIX), findings)


def _rows(matrix: Any, line: int, findings: Findings) -> Iterator[dict[str, str]]:
    """Yield the values of the variables, for each test of a matrix."""
    if isinstance(matrix, YamlMap):
        _refuse_other_keys(matrix, ("setup", "adjustments"), "matrix", findings)
    if not (setup := _setup(matrix)):
        findings.fault(line, "the matrix is empty: it needs `setup: {VARIABLE: [VALUE, ...]}`")
        return
    columns = []
    for name, values in setup.items():
        if not isinstance(values, YamlList):
            findings.fault(setup.lines[name], f"matrix variable {quoted(name)} must be a list")
            values = [values]
        columns.append([_text(value, setup.lines[name], findings) for value in values])
    adjusted = list(_adjustments(matrix, setup, findings))
    for name, values in setup.items():
        if values == [] and not adjusted:
            findings.tolerate(
                setup.lines[name], f"the matrix is empty: {quoted(name)} has no values"
            )
    for row in itertools.product(*columns):
        yield dict(zip(setup, row, strict=True))
    yield from adjusted


def _adjustments(matrix: YamlMap, setup: YamlMap, findings: Findings) -> Iterator[dict[str, str]]:
    adjustments = matrix.get("adjustments") or YamlList()
    if not isinstance(adjustments, YamlList):
        findings.fault(matrix.lines["adjustments"], "`adjustments` must be a list")
        return
    for adjustment in _tables(adjustments, "an adjustment", findings):
        _refuse_other_keys(adjustment, ("with",), "an adjustment", findings)
        row = adjustment.get("with")
        if isinstance(row, YamlMap) and row.keys() == setup.keys():
            yield {name: _text(value, row.lines[name], findings) for name, value in row.items()}
        else:
            names = ", ".join(map(quoted, setup))
            findings.fault(adjustment.line, f"an adjustment's `with` must set exactly {names}")


def _refuse_other_keys(
    table: YamlMap, known: tuple[str, ...], where: str, findings: Findings
) -> None:
    for key in table.keys() - known:
        hint = did_you_mean(key, known)
        findings.fault(table.lines[key], f"unknown key {quoted(key)} in {where}{hint}")


def _text(value: Any, line: int, findings: Findings) -> str:
    """Return a matrix value as Ray writes it into a test, and warn if that changes it."""
    if isinstance(value, YamlMap | YamlList):
        findings.fault(line, "a matrix value must be text, a number or a boolean")
    text = as_python_prints(value)
    if "\\" in text:
        # Ray hands the value to re.sub. Where that would fail, the backslash is itself.
        with contextlib.suppress(re.error, IndexError):
            text = re.sub("^", text, "")
    if isinstance(value, str) and text.lower() != value.lower():
        mend = "double its backslashes" if "\\" in value else "quote it"
        findings.warn(
            line, f"matrix value {quoted(value)} becomes {quoted(text)}; {mend} to keep it"
        )
    return text


def _substitute(value: Any, row: dict[str, str], line: int, budget: Budget) -> Any:
    if isinstance(value, YamlMap):
        table = value.without()
        for key, item in value.items():
            table[key] = _substitute(item, row, value.lines[key], budget)
        return table
    if isinstance(value, YamlList):
        items = YamlList(value.line)
        for item, item_line in zip(value, value.lines, strict=True):
            items.add(_substitute(item, row, item_line, budget), item_line)
        return items
    # Variables are filled in order, so that a value may refer to a later variable.
    for name, text in row.items():
        if value is None or "{{" not in value:
            break
        pieces = re.split(r"\{\{\s*" + re.escape(name) + r"\s*\}\}", value)
        if len(pieces) > 1:
            budget.spend(line, weight=(len(pieces) - 1) * len(text))
            value = text.join(pieces)
    return value


def _find_placeholders(value: Any, line: int, setup: YamlMap, findings: Findings) -> None:
    if isinstance(value, YamlMap):
        for key, item in value.items():
            _find_placeholders(item, value.lines[key], setup, findings)
    elif isinstance(value, YamlList):
        for item, item_line in zip(value, value.lines, strict=True):
            _find_placeholders(item, item_line, setup, findings)
    elif value and "{{" in value:
        for name in _PLACEHOLDER.findall(value):
            if findings.has(line, topic := "{{" + name + "}}"):
                continue
            if name in setup:
                message = f"{topic} is left over: a value may refer only to a later variable"
                findings.tolerate(line, message, topic)
            elif setup:
                hint = (
                    did_you_mean(name, setup) or f"; the matrix has {', '.join(map(quoted, setup))}"
                )
                findings.tolerate(line, f"unknown placeholder {topic}{hint}", topic)
            else:  # it may be meant for a template that the script fills
                findings.warn(
                    line, f"placeholder {topic} stays as it is: there is no matrix", topic
                )
