"""All of a run's metrics, from its results files, its log and its cases."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from job_wrapper.formats.reader import MOST_METRICS, Reading, Report
from job_wrapper.record.case import Case
from job_wrapper.record.metric import Declaration, Declarations, Measured
from job_wrapper.units import first_few

_MOST_NOTES = 100
_LONGEST_NOTE = 300


@dataclass
class Findings(Measured):
    cases: list[Case] = field(default_factory=list)  # From files.
    context: dict[str, dict[str, Any]] = field(default_factory=dict)  # Each tool's own notes.
    tools: set[str] = field(default_factory=set)  # Those whose readers found something.
    messages: list[str] = field(default_factory=list)  # The gaps, and harmless remarks.


def find_metrics(
    files: Sequence[tuple[str, bytes]] = (),
    printed: Iterable[Report] = (),
    cases: Iterable[Case] = (),
    declarations: Mapping[str, Mapping[str, Any]] | None = None,
    prefix: str = "",
    missing: Sequence[str] = (),
) -> Findings:
    """`files` are names with their content, and `printed` is what LogScanner reported.

    A name counts once: the files come first, then the log, then the cases. Nothing in them makes
    this raise, but a declaration that Declarations refuses does. The declarations have
    `prefix` in front of each name. `missing` says which files could not be had.
    """
    declared = Declarations(declarations or {})
    found = Findings()
    in_files = _in_files(files)
    # The whole entries of a lone file are all that it had to say under their names.
    speaks_for_itself = len(files) == 1 and any(report.readings for _, report in in_files)
    has_gaps = any(report.messages for _, report in in_files)
    found.lacks_a_file = bool(missing) or (has_gaps and not speaks_for_itself)
    named: dict[str, list[Reading]] = {}
    for sources in (in_files, [("The log", each) for each in printed]):
        named |= _by_name(sources, named, found)
    named |= (of_cases := _by_name(_in_cases(cases), named, found))
    found.from_cases = list(of_cases)
    found.gaps += missing
    if named:
        _make_metrics(named, lambda name: declared.of(prefix + name), found)
    return found


def _in_files(files: Sequence[tuple[str, bytes]]) -> list[tuple[str, Report]]:
    if not files:
        return []
    # Readers load on use, here and below, because most short runs need none.
    from job_wrapper.formats.recognition import read_file

    # A glob may match a file that is also given by name.
    unique = {content: name for name, content in reversed(files)}
    return [
        (name, report)
        for content, name in reversed(unique.items())
        for report in read_file(name, content)
    ]


def _in_cases(cases: Iterable[Case]) -> list[tuple[str, Report]]:
    if not (cases := list(cases)):
        return []
    from job_wrapper.formats.files.plain import read_cases

    return [("The log", read_cases(cases))]


def _by_name(
    sources: list[tuple[str, Report]], earlier: Mapping[str, object], found: Findings
) -> dict[str, list[Reading]]:
    named: dict[str, list[Reading]] = {}
    first_source: dict[str, str] = {}
    pooled: dict[str, None] = {}
    for source, report in sources:
        found.cases.extend(report.cases)
        found.tools |= {report.tool} if report.readings or report.cases else set()
        gaps = [f"{source} {message}." for message in report.messages]
        found.gaps += gaps
        found.messages += [*gaps, *(f"{source} {remark}." for remark in report.remarks)]
        if notes := _notes(report.context):
            found.context.setdefault(report.tool, notes)
        for reading in report.readings:
            if (name := reading.name) in earlier:
                continue
            if name in named and not (reading.is_plain and first_source[name] == source):
                pooled[name] = None
            named.setdefault(name, []).append(reading)
            first_source.setdefault(name, source)
    if pooled:
        found.messages.append(
            f"Several results share a name, and count as samples of one metric: {_some(pooled)}."
        )
    return named


def _make_metrics(
    named: dict[str, list[Reading]], declared: Callable[[str], Declaration], found: Findings
) -> None:
    from job_wrapper.formats.numbers import combine

    lost = []
    for number, (name, readings) in enumerate(named.items()):
        if number >= MOST_METRICS:
            # The name is kept, or a glob's limit would pass without having seen it.
            found.unusable[name] = "not read"
            continue
        declaration = declared(name)
        metric, fault, is_lost = combine(readings, declaration)
        if metric:
            found.metrics.append(metric)
            if not (metric.better or declaration.better or readings[-1].better):
                found.unjudged.append(name)
        if fault:
            found.unusable[name] = fault
        if is_lost:
            lost.append(f"{name[:_LONGEST_NOTE]}: {fault}")
    if lost:
        found.messages.append(f"Some results are no finite numbers: {_some(lost)}.")
    if len(named) > MOST_METRICS:
        found.messages.append(f"Of {len(named):,} results, the first {MOST_METRICS:,} are read.")


def _some(names: Iterable[str]) -> str:
    return first_few([name[: 2 * _LONGEST_NOTE] for name in names], separator="; ")


def _notes(context: Any, depth: int = 2) -> dict[str, Any]:
    """The short values of a tool's context, flat and fit for strict JSON."""
    notes: dict[str, Any] = {}
    for key, value in context.items() if isinstance(context, dict) and depth else ():
        if isinstance(value, str):
            notes[str(key)] = value[:_LONGEST_NOTE]
        elif isinstance(value, int) or (isinstance(value, float) and math.isfinite(value)):
            notes[str(key)] = value
        else:
            notes |= {f"{key}.{inner}": note for inner, note in _notes(value, depth - 1).items()}
    return dict(list(notes.items())[:_MOST_NOTES])
