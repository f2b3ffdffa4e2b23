"""Named sets of limits: an ALERTS entry defines them, and a test's `alert` picks one."""

import fnmatch
import re

from pydantic import Field

from job_wrapper.suite.limits import Limit, Limits
from job_wrapper.suite.values import Lines, Section


class Rule(Section):
    tests: Lines = Field(("*",), description="Names or globs of the tests that it applies to")
    smoke: bool | None = Field(None, description="Only smoke runs, or only full ones")
    expect: Limits = Field(description="Limits, by metric")


class Alert:
    """Its rules are looked up by name, since a suite may well have one for each test."""

    def __init__(self) -> None:
        self._rules: list[Rule] = []
        self._by_name: dict[str, list[int]] = {}
        self._by_glob: list[tuple[re.Pattern[str], int]] = []

    def add(self, rule: Rule) -> None:
        for name in rule.tests:
            self._by_name.setdefault(name, []).append(len(self._rules))
            if re.search(r"[*?[]", name):
                self._by_glob.append((re.compile(fnmatch.translate(name)), len(self._rules)))
        self._rules.append(rule)

    def limits(self, name: str, is_smoke: bool) -> dict[str, Limit]:
        """For one metric, the last rule wins."""
        matching = [index for glob, index in self._by_glob if glob.match(name)]
        rules = (self._rules[index] for index in sorted(matching + self._by_name.get(name, [])))
        expected = (rule.expect for rule in rules if rule.smoke in (None, is_smoke))
        return {metric: limit for limits in expected for metric, limit in limits.items()}
