"""Loading suite files: each is read, expanded and checked, and its faults are collected."""

import os
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from job_wrapper.suite.alerts import Alert, built_in_alerts
from job_wrapper.suite.checking import check, line_of, stage_problems
from job_wrapper.suite.expansion import ALERTS, DEFAULTS, Budget, entries_of, expand, merge
from job_wrapper.suite.faults import (
    Fault,
    Findings,
    SuiteError,
    SuiteLine,
    Unreadable,
    did_you_mean,
    place,
    quoted,
)
from job_wrapper.suite.reading import MOST_TESTS, YamlList, YamlMap, decode, read_bytes, read_yaml
from job_wrapper.suite.schema.backends import Cluster
from job_wrapper.suite.schema.test import WHOLE_IN_SMOKE_TEST, Rule, Run, Test, first_by_name
from job_wrapper.suite.stage_tests import BadTrigger, with_triggered

# These keys of Ray's are accepted, so that its suites load, and change nothing here.
IGNORED_KEYS = (
    "cluster.anyscale_sdk_2026",
    "cluster.autosuspend_mins",
    "cluster.byod.pre_run_cmds",
    "cluster.credential_config_secret",
    "cluster.maximum_uptime_minutes",
    "concurrency_group",
    "driver_setup",
    "jailed",
    "legacy",
    "run.build_timeout",
    "run.file_manager",
    "run.session_timeout",
    "run.type",
)
_MOST_ITEMS = 20 * MOST_TESTS
_FIRST_ENTRY = re.compile(r"^( *)-\s", re.MULTILINE)
_NOT_FOR_SUITES = dict.fromkeys(("triggered", "image", "stage", "inputs", "outputs"))


@dataclass(frozen=True)
class Suite:
    files: tuple[Path, ...]
    tests: tuple[Test, ...]
    warnings: tuple[Fault, ...]
    tolerated: tuple[Fault, ...]  # faults that Ray's parser lets pass, such as a duplicate name


def load_suite(paths: Sequence[Path], *, strict: bool = False) -> Suite:
    """Load the files, or raise SuiteError with every fault. `strict` tolerates no fault."""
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


def _read(findings: Findings, budget: Budget) -> list[YamlMap]:
    try:
        data = read_bytes(findings.file)
        _refuse_oversized(decode(data, "replace"))
        return entries_of(read_yaml(data, findings), findings, budget)
    except Unreadable as error:
        findings.fault(error.line, str(error))
        return []


def _refuse_oversized(text: str) -> None:
    """Estimate the size by counting characters, since parsing up to the limits takes seconds."""
    if first := _FIRST_ENTRY.search(text):
        entries = 1 + sum(text.count(f"\n{first[1]}-{end}", first.end()) for end in " \n")
        if entries - text.count(DEFAULTS) - text.count(ALERTS) > MOST_TESTS:
            raise Unreadable(0, f"has more than {MOST_TESTS:,} entries")
    if text.count(",") + text.count("- ") > _MOST_ITEMS:
        raise Unreadable(0, f"has more than {_MOST_ITEMS:,} items, going by its commas and dashes")


def _alerts(entries: list[tuple[YamlMap, Findings]]) -> dict[str, Alert]:
    """Alerts apply across files, so that limits can be added to a suite without editing it."""
    rules: dict[str, list[Rule]] = {}
    for entry, findings in entries:
        for name, written in entry.without("name").items():
            rules.setdefault(name, [])
            for table in written if isinstance(written, YamlList) else [written]:
                if not isinstance(table, YamlMap):
                    message = (
                        f"alert {quoted(name)} must be a mapping with `expect`, or a list of them"
                    )
                    findings.fault(entry.lines[name], message)
                elif rule := check(Rule, table, findings):
                    rules[name].append(rule)
    return built_in_alerts() | {name: Alert(each) for name, each in rules.items()}


class _Loader:
    def __init__(self, alerts: dict[str, Alert]) -> None:
        self.tests: list[Test] = []
        self._alerts = alerts
        self._names: dict[str, tuple[Path, int]] = {}
        self._warned: set[str] = set()
        self._staged: dict[int, tuple[YamlMap, Findings]] = {}

    def add(self, table: YamlMap, findings: Findings) -> None:
        self._check_name(table, findings)
        for key, line in _ignored_keys(table).items():
            if self._is_first_warning(warning := f"`{key}` is accepted and has no effect"):
                findings.warn(line, warning)
        test = self._checked_test(table, findings, is_smoke=False)
        if isinstance(changes := table.get("smoke_test"), YamlMap):
            changes = _without_stray_keys(changes, findings)
            merged = merge(table.without("smoke_test"), changes, findings)
            smoke = self._checked_test(merged, findings, is_smoke=True)
            if test and smoke:
                test = test.model_copy(update={"smoke_test": _smoke_changes(changes, smoke)})
        if not test:
            return
        if test.stages or "stages" in (test.smoke_test or ()):
            self._staged[len(self.tests)] = table, findings
        self.tests.append(test)

    def link_triggers(self) -> None:
        by_name = first_by_name(self.tests)
        faulty = self._names.keys() - by_name.keys()
        for index, (table, findings) in self._staged.items():
            try:
                self.tests[index] = with_triggered(self.tests[index], by_name)
            except BadTrigger as error:
                if error.missing not in faulty:  # one fault is enough for one mistake
                    findings.fault(line_of(table, error.where), str(error))

    def _checked_test(self, table: YamlMap, findings: Findings, *, is_smoke: bool) -> Test | None:
        name, alert = str(table.get("name")), str(table.get("alert") or "default")
        limits = self._alerts[alert].limits(name, is_smoke) if alert in self._alerts else None
        source = SuiteLine(findings.file, table.line)
        known = {"source": source, "is_smoke": is_smoke, "alert_limits": limits}
        test = check(Test, table, findings, **known, **_NOT_FOR_SUITES)
        for where, message in stage_problems(test) if test else ():
            findings.fault(line_of(table, where), message)
        if test and (warning := test.alert_problem) and self._is_first_warning(warning):
            hint = did_you_mean(alert, self._alerts) if limits is None else ""
            findings.warn(table.lines["alert"], f"{warning}{hint}")
        return test

    def _check_name(self, table: YamlMap, findings: Findings) -> None:
        if not isinstance(name := table.get("name"), str):
            return
        here = findings.file, table.lines["name"]
        if (first := self._names.setdefault(name, here)) is here:
            return
        cause = (
            "its matrix gives it more than once" if first == here else f"first at {place(*first)}"
        )
        findings.tolerate(here[1], f"duplicate name {quoted(name)}: {cause}", "duplicate name")

    def _is_first_warning(self, warning: str) -> bool:
        is_new = warning not in self._warned
        self._warned.add(warning)
        return is_new


def _without_stray_keys(changes: YamlMap, findings: Findings) -> YamlMap:
    for key in changes.keys() & {"name", "smoke_test"}:
        findings.fault(changes.lines[key], f"`smoke_test` cannot hold `{key}`")
    changes = changes.without("name", "smoke_test")
    # Ray does not check these two sections of a smoke test, and its own suites have strays there.
    for name, known in (("run", Run.model_fields), ("cluster", Cluster.model_fields)):
        if isinstance(section := changes.get(name), YamlMap):
            strays = section.keys() - known.keys()
            for key in strays:
                message = f"smoke_test.{name} ignores the unknown key {quoted(key)}"
                findings.warn(section.lines[key], message + did_you_mean(key, known))
            changes[name] = section.without(*strays)
    return changes


def _smoke_changes(changes: YamlMap, smoke: Test) -> dict[str, Any]:
    """Return the keys under `smoke_test`, with their values normalized like a definition's."""
    checked = smoke.definition()
    limits = {key: checked[key] for key in WHOLE_IN_SMOKE_TEST if key in checked}
    return dict(_pick(changes, checked)) | limits


def _pick(written: YamlMap, checked: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in written.items():
        is_nested = isinstance(value, YamlMap) and isinstance(checked.get(key), dict)
        yield key, dict(_pick(value, checked[key])) if is_nested else checked.get(key)


def _ignored_keys(table: YamlMap, prefix: str = "") -> dict[str, int]:
    """Return the ignored keys that a test has, each with its line."""
    found = {}
    for key, value in table.items():
        if prefix + key in IGNORED_KEYS:
            found[prefix + key] = table.lines[key]
        elif isinstance(value, YamlMap):
            found |= _ignored_keys(value, "" if key == "smoke_test" else f"{prefix}{key}.")
    return found
