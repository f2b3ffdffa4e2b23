"""Checking what a run reported against the limits of its test."""

import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from fnmatch import fnmatchcase
from typing import Any, NamedTuple

from job_wrapper.record.aliases import ALIAS, alias_of
from job_wrapper.record.case import NOT_KEPT, Case
from job_wrapper.record.metric import Measured, Metric
from job_wrapper.record.metric_units import format_value
from job_wrapper.record.run import DURATION, RunRecord
from job_wrapper.record.verdict import Violation
from job_wrapper.suite import Limit
from job_wrapper.suite.faults import nearest, quoted

_UPDATE, _AGE = "last_update", "last_update_diff"
# A name from a file that is not JSON has the bare mask in place of an alias.
_HIDDEN = re.compile(rf"{ALIAS.pattern}|\*\*\*")

Unmask = Callable[[str], str]


@dataclass(frozen=True)
class Reported:
    """A run's metrics and cases, and its results as it wrote them."""

    measured: Measured = field(default_factory=Measured)
    cases: Sequence[Case] = ()
    results: Any = None
    seconds: float | None = None  # the workload's duration, which only its exact name matches

    @classmethod
    def of(cls, record: RunRecord) -> "Reported":
        measured = record.measured
        gaps = [Case.not_kept(why, may_repeat=measured.lacks_a_file) for why in measured.gaps]
        seconds = record.summary.workload_time_taken
        return cls(measured, [*record.cases, *gaps], record.results, seconds)


class _Unusable(NamedTuple):
    name: str
    words: str  # what was reported in place of a number


def check_limits(
    limits: Mapping[str, Limit], reported: Reported, now: float, unmask: Unmask = str
) -> list[Violation]:
    """`now` is the Unix time at which the run ended. `unmask` puts secrets back into a name."""
    report = _Report(limits, _with_age(reported.measured, now), reported.cases, unmask)
    violations = []
    for metric, limit in limits.items():
        matched, doubts = report.matching(metric, limit), report.doubts(metric, limit)
        if metric == DURATION and reported.seconds is not None:
            matched = [*matched, Metric(DURATION, reported.seconds, "s")]
        violations += [each for reading in matched for each in _judge(reading, limit)] + doubts
        if not (matched or doubts):
            violations.append(
                _violation(_not_reported(metric, limit, report.shown_names), metric, limit)
            )
    return violations


def limits_on(
    limits: Mapping[str, Limit], reported: Reported, unmask: Unmask = str
) -> dict[str, Limit]:
    """The limits that apply to these numbers, or that something unreadable among them breaks."""
    report = _Report(limits, reported.measured, reported.cases, unmask)
    return {
        metric: limit
        for metric, limit in limits.items()
        if report.matching(metric, limit) or report.doubts(metric, limit)
    }


def _with_age(measured: Measured, now: float) -> Measured:
    """Ray's tooling adds how long before the end the workload last wrote its results."""
    unusable, metrics = dict(measured.unusable), list(measured.metrics)
    if _UPDATE in unusable:
        unusable[_AGE] = unusable[_UPDATE]
    if update := next((each for each in metrics if each.name == _UPDATE), None):
        metrics = [each for each in metrics if each.name != _AGE]
        metrics.append(Metric(_AGE, now - update.value, "s"))
    return replace(measured, metrics=metrics, unusable=unusable)


class _Report:
    """What a run reported. Names are matched as the workload wrote them, and shown as recorded."""

    def __init__(
        self, metrics: Iterable[str], measured: Measured, cases: Sequence[Case], unmask: Unmask
    ) -> None:
        patterns = [each.removeprefix("perf_metrics.") for each in metrics]

        def as_written(name: str) -> str:
            return _spell_out(unmask(name), patterns)

        self._found: dict[str, list[Metric | _Unusable]] = {}
        readings: list[Metric | _Unusable] = [*measured.metrics]
        readings += map(_Unusable._make, measured.unusable.items())
        for reading in readings:
            self._found.setdefault(as_written(reading.name), []).append(reading)
        self.shown_names = [each[0].name for each in self._found.values()]
        self._unread = [(as_written(c.name), c) for c in cases if _is_unread(c)]
        self._finished = {as_written(f"{case.name}.") for case in cases if case.metrics}
        # The results' names, under each prefix that could be a case's name.
        self._in_results: dict[str, list[str]] = {}
        printed = set(map(as_written, measured.from_cases))
        for name in self._found.keys() - printed if self._unread else ():
            for dot in re.finditer(r"\.", name):
                self._in_results.setdefault(name[: dot.start()], []).append(name)

    def matching(self, metric: str, limit: Limit) -> list[Metric | _Unusable]:
        """A glob passes over metrics in another unit, as `*Get*: {max: 60ns}` does `Get.B/op`."""
        if (pattern := self._pattern(metric)) in self._found:
            return self._found[pattern]
        fitting = [
            each for name, found in self._found.items() if _fits(name, pattern) for each in found
        ]
        units = {None, *(bound[1] for bound in limit.bounds if bound)}
        if units == {None}:
            return fitting
        in_unit = [each for each in fitting if isinstance(each, _Unusable) or each.unit in units]
        return in_unit or fitting

    def doubts(self, metric: str, limit: Limit) -> list[Violation]:
        """What cannot be shown to keep the limit, which might apply to it."""
        pattern, wanted = self._pattern(metric), _wanted(metric, limit)
        is_open = any(sign in pattern for sign in "*?[") and pattern not in self._found
        doubts = [
            _violation(f"{metric} must be {wanted}, but {_why_unread(case)}", metric, limit)
            for name, case in self._unread
            if self._might_hide(name, case, pattern, is_open)
        ]
        for name, found in self._found.items() if is_open else ():
            if _might_fit(name, pattern) and not _fits(name, pattern):
                why = f"a secret is masked in that name, so {metric} may apply to it"
                broken = (each for reading in found for each in _judge(reading, limit))
                doubts += [replace(each, message=f"{each.message}; {why}") for each in broken]
        return doubts

    def _pattern(self, metric: str) -> str:
        return metric if metric in self._found else metric.removeprefix("perf_metrics.")

    def _might_hide(self, name: str, case: Case, pattern: str, is_open: bool) -> bool:
        if case.stands_for_more:
            is_answered = pattern in self._found and not case.may_repeat
            return not is_answered and _might_begin(name.removesuffix(NOT_KEPT), pattern)
        # A case may report in the results file, which counts before what it prints.
        reported = self._in_results.get(name, [])
        if case.is_finished:
            read = [*reported, *(f"{name}.{key}" for key in case.metrics)]
            read += [name] if name in self._found else []  # Its result was one bare figure.
            reported = [each for each in read if each == pattern or _fits(each, pattern)]
        if reported:
            return False
        if is_open:
            return _might_begin(f"{name}.", pattern)
        return pattern.startswith(f"{name}.") and not self._is_of_another_case(pattern, name)

    def _is_of_another_case(self, metric: str, case: str) -> bool:
        """Whether a longer case owns the metric, as `read.v2` owns `read.v2.time`."""
        return any(metric.startswith(each) for each in self._finished if len(each) > len(case) + 1)


def _is_unread(case: Case) -> bool:
    """Our own deadline fails any test but a long-running one, which it is meant to cut short."""
    if case.is_finished:
        return case.unparsed is not None
    # A JUnit test that failed has an unusable time, and one that was skipped owes none.
    return case.is_cut_short and not case.cut_by_deadline


def _why_unread(case: Case) -> str:
    name = case.name
    if case.stands_for_more:
        stage = name.removesuffix(NOT_KEPT).rstrip(".")
        return f"not all that {stage or 'the run'} reported could be checked. {case.unparsed}"
    if not case.is_finished:
        return f"the case {name} started and never reported"
    why = "is no mapping, or its line is over 64 KiB, or it came after 8 MiB of results"
    return f"the result of the case {name} could not be read: it {why}"


def _judge(reading: Metric | _Unusable, limit: Limit) -> Iterator[Violation]:
    name = reading.name
    if isinstance(reading, _Unusable):
        is_masked = "***" in reading.words
        what = "masked, since it held a secret's value"
        what = what if is_masked else f"{reading.words}, not a number"
        yield _violation(f"{name} is {what}; it must be {_wanted(name, limit)}", name, limit)
        return
    low, high = (reading.bound(*each) if each else None for each in limit.bounds)
    if (low is None) != (limit.min is None) or (high is None) != (limit.max is None):
        shown, wanted = format_value(reading.value, reading.unit), _wanted(name, limit)
        yield _violation(f"{name} is {shown}, which cannot be held to {wanted}", name, limit)
        return
    least, most = min(reading.limited_values), max(reading.limited_values)
    if low is not None and least < low:
        value, problem = least, _beyond(least, "below the minimum", low, reading.unit)
    elif high is not None and most > high:
        value, problem = most, _beyond(most, "above the maximum", high, reading.unit)
    else:
        return
    yield Violation(f"{name} is {problem}", name, "limit", value, low, high)


def _violation(message: str, metric: str, limit: Limit) -> Violation:
    low, high = (each[0] if each else None for each in limit.bounds)
    return Violation(message, metric, "limit", None, low, high)


def _beyond(number: float, side: str, bound: float, unit: str | None) -> str:
    value, limit = format_value(number, unit), format_value(bound, unit)
    if value == limit:  # rounding would hide the difference
        value, limit = (
            f"{repr(each).removesuffix('.0')} {unit or ''}".rstrip() for each in (number, bound)
        )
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


def _show(metric: str, bound: float | str) -> str:
    if isinstance(bound, str):
        return bound
    return format_value(bound, "s" if metric == _AGE else None)


def _fits(name: str, pattern: str) -> bool:
    """Whether the name fits the pattern whatever its aliases stand for."""
    # Only a `*` can match more characters than the pattern has.
    return fnmatchcase(_HIDDEN.sub("\0" * (len(pattern) + 1), name), pattern)


def _might_fit(name: str, pattern: str) -> bool:
    """Whether the name has an alias, and could fit depending on what that stands for."""
    head, *rest = _HIDDEN.split(name)
    endings = (pattern[start:] for start in range(len(pattern) + 1))
    return (
        bool(rest)
        and _might_begin(head, pattern)
        and any(fnmatchcase(rest[-1], ending) for ending in endings)
    )


def _might_begin(prefix: str, pattern: str) -> bool:
    """Whether a name that starts with the prefix could fit."""
    known = _HIDDEN.split(prefix)[0]
    beginnings = (pattern[:end] for end in range(len(pattern) + 1))
    return pattern.startswith(known) or any(fnmatchcase(known, each) for each in beginnings)


def _spell_out(name: str, patterns: Iterable[str]) -> str:
    """The name without the aliases whose text a pattern gives away, by naming that metric."""
    head, *rest = ALIAS.split(name)
    if not rest:
        return name
    guesses = set()
    for pattern in patterns:
        guesses |= set(pattern.split("."))
        if pattern.startswith(head) and pattern.endswith(rest[-1]):
            guesses.add(pattern.removeprefix(head).removesuffix(rest[-1]))
    known = {alias_of(guess.encode(errors="replace")): guess for guess in guesses}
    return ALIAS.sub(lambda alias: known.get(alias[0], alias[0]), name)
