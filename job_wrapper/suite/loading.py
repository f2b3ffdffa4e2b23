"""Reading suite files into tests."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from job_wrapper.suite.alerts import Alert, Rule
from job_wrapper.suite.checking import check, line_of
from job_wrapper.suite.cluster import Cluster
from job_wrapper.suite.expansion import ALERTS, DEFAULTS, Budget, entries_of, expand, merge
from job_wrapper.suite.faults import (
    Fault,
    Findings,
    Source,
    SuiteError,
    Unreadable,
    did_you_mean,
    place,
    quoted,
)
from job_wrapper.suite.ignored import ignored_keys
from job_wrapper.suite.model import WHOLE_IN_SMOKE_TEST, Test
from job_wrapper.suite.reading import MOST_TESTS, Items, Table, read_bytes, read_yaml
from job_wrapper.suite.run import Run
from job_wrapper.suite.stage_checks import BadTrigger, stage_problems, with_triggered

_MOST_ITEMS = 20 * MOST_TESTS
_FIRST_ENTRY = re.compile(rb"^( *)-\s", re.MULTILINE)
_NOT_FOR_SUITES = dict.fromkeys(("triggered", "stage", "inputs", "outputs"))


@dataclass(frozen=True)
class Suite:
    files: tuple[Path, ...]
    tests: tuple[Test, ...]
    warnings: tuple[Fault, ...]
    tolerated: tuple[Fault, ...]  # faults that Ray's parser lets pass, such as a duplicate name


def load_suite(paths: Sequence[Path], *, strict: bool = False) -> Suite:
    """Raises SuiteError with every fault. With `strict`, none is tolerated."""
    files = [Findings(path) for path in dict.fromkeys(Path(os.path.abspath(p)) for p in paths)]
    budget = Budget()
    entries = [(entry, findings) for findings in files for entry in _read(findings, budget)]
    loader = _Loader(_alerts([pair for pair in entries if pair[0].get("name") == ALERTS]))
    for entry, findings in entries:
        try:
            for table in expand(entry, findings, budget) if entry.get("name") != ALERTS else ():
                loader.add(table, findings)
                if findings.is_full:
                    raise Unreadable(entry.line, "there are too many faults to check any further")
        except Unreadable as error:
            findings.fault(error.line, str(error))
            break
    loader.link_triggers()

    warnings = tuple(fault for findings in files for fault in sorted(findings.warnings))
    tolerated = tuple(fault for findings in files for fault in sorted(findings.tolerated))
    if any(findings.faults for findings in files) or (strict and tolerated):
        faults = [fault for each in files for fault in sorted(each.faults + each.tolerated)]
        raise SuiteError(faults, warnings)
    return Suite(tuple(each.file for each in files), tuple(loader.tests), warnings, tolerated)


def _read(findings: Findings, budget: Budget) -> list[Table]:
    try:
        _refuse_at_a_glance(data := read_bytes(findings.file))
        return entries_of(read_yaml(data, findings), findings, budget)
    except Unreadable as error:
        findings.fault(error.line, str(error))
        return []


def _refuse_at_a_glance(data: bytes) -> None:
    """Parsing as far as the exact limits takes seconds, and counting bytes does not."""
    if first := _FIRST_ENTRY.search(data):
        entries = 1 + sum(data.count(b"\n%s-%c" % (first[1], end), first.end()) for end in b" \r\n")
        if entries - data.count(DEFAULTS.encode()) - data.count(ALERTS.encode()) > MOST_TESTS:
            raise Unreadable(0, f"has more than {MOST_TESTS:,} entries")
    if data.count(b",") + data.count(b"- ") > _MOST_ITEMS:
        raise Unreadable(0, f"has more than {_MOST_ITEMS:,} items, going by its commas and dashes")


def _alerts(entries: list[tuple[Table, Findings]]) -> dict[str, Alert]:
    """They hold in every file, so that limits can be added to a suite without editing it."""
    alerts: dict[str, Alert] = {}
    for entry, findings in entries:
        for name, written in entry.without("name").items():
            alert = alerts.setdefault(name, Alert())
            for table in written if isinstance(written, Items) else [written]:
                if not isinstance(table, Table):
                    message = (
                        f"alert {quoted(name)} must be a mapping with `expect`, or a list of them"
                    )
                    findings.fault(entry.lines[name], message)
                elif rule := check(Rule, table, findings):
                    alert.add(rule)
    return alerts


class _Loader:
    def __init__(self, alerts: dict[str, Alert]) -> None:
        self.tests: list[Test] = []
        self._alerts = alerts
        self._names: dict[str, tuple[Path, int]] = {}
        self._warned: set[str] = set()
        self._staged: dict[int, tuple[Table, Findings]] = {}

    def add(self, table: Table, findings: Findings) -> None:
        self._check_name(table, findings)
        for key, line in ignored_keys(table).items():
            if self._is_news(warning := f"`{key}` is accepted and has no effect"):
                findings.warn(line, warning)
        test = self._form(table, findings, is_smoke=False)
        if isinstance(changes := table.get("smoke_test"), Table):
            changes = _without_stray_keys(changes, findings)
            merged = merge(table.without("smoke_test"), changes, findings)
            smoke = self._form(merged, findings, is_smoke=True)
            if test and smoke:
                test = test.model_copy(update={"smoke_test": _smoke_changes(changes, smoke)})
        if not test:
            return
        if test.stages or "stages" in (test.smoke_test or ()):
            self._staged[len(self.tests)] = table, findings
        self.tests.append(test)

    def link_triggers(self) -> None:
        by_name = {test.name: test for test in reversed(self.tests)}
        faulty = self._names.keys() - by_name.keys()
        for index, (table, findings) in self._staged.items():
            try:
                self.tests[index] = with_triggered(self.tests[index], by_name)
            except BadTrigger as error:
                if error.missing not in faulty:  # one fault is enough for one mistake
                    findings.fault(line_of(table, error.where), str(error))

    def _form(self, table: Table, findings: Findings, *, is_smoke: bool) -> Test | None:
        name, alert = str(table.get("name")), str(table.get("alert") or "default")
        limits = self._alerts[alert].limits(name, is_smoke) if alert in self._alerts else None
        source = Source(findings.file, table.line)
        known = {"source": source, "is_smoke": is_smoke, "alert_limits": limits}
        test = check(Test, table, findings, **known, **_NOT_FOR_SUITES)
        for where, message in stage_problems(test) if test else ():
            findings.fault(line_of(table, where), message)
        if test and (warning := test.alert_warning) and self._is_news(warning):
            hint = did_you_mean(alert, self._alerts) if limits is None else ""
            findings.warn(table.lines["alert"], warning + hint)
        return test

    def _check_name(self, table: Table, findings: Findings) -> None:
        if not isinstance(name := table.get("name"), str):
            return
        here = findings.file, table.lines["name"]
        if (first := self._names.setdefault(name, here)) is here:
            return
        cause = (
            "its matrix gives it more than once" if first == here else f"first at {place(*first)}"
        )
        findings.tolerate(here[1], f"duplicate name {quoted(name)}: {cause}", "duplicate name")

    def _is_news(self, warning: str) -> bool:
        is_new = warning not in self._warned
        self._warned.add(warning)
        return is_new


def _without_stray_keys(changes: Table, findings: Findings) -> Table:
    for key in changes.keys() & {"name", "smoke_test"}:
        findings.fault(changes.lines[key], f"`smoke_test` cannot hold `{key}`")
    changes = changes.without("name", "smoke_test")
    # Ray does not check these two sections of a smoke test, and its own suites have strays there.
    for name, known in (("run", Run.model_fields), ("cluster", Cluster.model_fields)):
        if isinstance(section := changes.get(name), Table):
            strays = section.keys() - known.keys()
            for key in strays:
                message = f"smoke_test.{name} ignores the unknown key {quoted(key)}"
                findings.warn(section.lines[key], message + did_you_mean(key, known))
            changes[name] = section.without(*strays)
    return changes


def _smoke_changes(changes: Table, smoke: Test) -> dict[str, Any]:
    """The keys under `smoke_test`, with values in the form that the rest of a definition has."""
    checked = smoke.definition()
    limits = {key: checked[key] for key in WHOLE_IN_SMOKE_TEST if key in checked}
    return dict(_pick(changes, checked)) | limits


def _pick(written: Table, checked: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in written.items():
        is_nested = isinstance(value, Table) and isinstance(checked.get(key), dict)
        yield key, dict(_pick(value, checked[key])) if is_nested else checked.get(key)
