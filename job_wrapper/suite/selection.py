"""Choosing tests by name, frequency, team, group and Ray's filters."""

import re
from collections.abc import Iterable, Mapping, Sequence
from fnmatch import fnmatchcase
from glob import escape as glob_escape
from typing import Any

from job_wrapper.errors import Refusal
from job_wrapper.suite.faults import BAD_SELECTION, did_you_mean, quoted
from job_wrapper.suite.schema.test import FREQUENCIES, Test, first_by_name

Filters = dict[str, list[re.Pattern[str]]]


def select(
    tests: Sequence[Test],
    names: Sequence[str] = (),
    *,
    frequency: str | None = None,
    teams: Sequence[str] = (),
    groups: Sequence[str] = (),
    filters: Sequence[str] = (),
    smoke: bool = False,
    prefer_smoke: bool = False,
) -> list[Test]:
    """Return the tests that meet every condition, in order, and in smoke form where asked for."""
    wanted = _check_frequency(frequency)
    if wanted == "any-smoke":
        wanted, prefer_smoke = "any", True
    patterns = _parse_filters(filters)
    exact, globs = _resolve_names(tests, names)
    selected = []
    for test in tests:
        is_named = exact.get(test.name) is test
        if not is_named:
            if names and not any(fnmatchcase(test.name, glob) for glob in globs):
                continue
            if test.frequency == "disabled" or (smoke and test.smoke_test is None):
                continue
        if (teams and test.team not in teams) or (groups and test.group not in groups):
            continue
        if patterns and not _matches_filters(test.definition(), patterns):
            continue
        form = _form_at_frequency(test, wanted, smoke, prefer_smoke)
        if form and (is_named or form.frequency != "disabled"):
            selected.append(form)
    if not selected:
        frequencies = [] if wanted == "any" else [wanted]
        asked = {"name": names, "frequency": frequencies, "team": teams, "group": groups}
        raise Refusal(_explain_empty_selection(tests, asked, filters, smoke), BAD_SELECTION)
    return selected


def as_argument(name: str) -> str:
    """A test's name for a command line: a glob, if the name would be read as a flag.

    Before Python 3.13, argparse cannot be relied on to honour `--` among intermixed arguments.
    """
    return f"[-]{glob_escape(name[1:])}" if name.startswith("-") else name


def _form_at_frequency(test: Test, frequency: str, smoke: bool, prefer_smoke: bool) -> Test | None:
    smoke_frequency = (test.smoke_test or {}).get("frequency")
    if frequency in ("any", test.frequency):
        can_smoke = test.smoke_test is not None and smoke_frequency != "disabled"
        return test.smoke() if smoke or (prefer_smoke and can_smoke) else test
    return test.smoke() if frequency == smoke_frequency else None


def _check_frequency(frequency: str | None) -> str:
    known = [*FREQUENCIES, "any", "any-smoke"]
    if (wanted := (frequency or "any").strip().lower()) not in known:
        hint = did_you_mean(wanted, known) or f"; there are {', '.join(known)}"
        raise Refusal(f"there is no frequency {quoted(frequency)}{hint}", BAD_SELECTION)
    return wanted


def _resolve_names(
    tests: Sequence[Test], names: Iterable[str]
) -> tuple[dict[str, Test], list[str]]:
    """Split the names into exact ones and globs. A test's own name is never read as a glob."""
    first = first_by_name(tests)
    exact = {name: first[name] for name in names if name in first}
    globs = [name for name in names if name not in first]
    unknown = []
    for glob in globs:
        if not any(fnmatchcase(name, glob) for name in first):
            variations = sorted(name for name in first if name.startswith(f"{glob}."))
            hint = did_you_mean(glob, variations, 3) or did_you_mean(glob, first, 3)
            unknown.append(f"no test is named {quoted(glob)}{hint or '; see `job-wrapper list`'}")
    if unknown:
        raise Refusal("\n".join(unknown), BAD_SELECTION)
    return exact, globs


def _parse_filters(filters: Iterable[str]) -> Filters:
    patterns: Filters = {}
    for line in filter(None, (line.strip() for text in filters for line in text.splitlines())):
        attribute, colon, regex = map(str.strip, line.partition(":"))
        if not (attribute and colon):
            raise Refusal(f"the filter {quoted(line)} is not ATTRIBUTE:REGEX", BAD_SELECTION)
        if attribute == "prefix":
            attribute, regex = "name", f"{re.escape(regex)}.*"
        if (key := attribute.split("/")[0]) not in Test.model_fields:
            hint = did_you_mean(key, Test.model_fields) or "; write a nested one as run/script"
            raise Refusal(f"tests have no attribute {quoted(key)}{hint}", BAD_SELECTION)
        try:
            patterns.setdefault(attribute, []).append(re.compile(regex, re.DOTALL))
        except (re.error, OverflowError, RecursionError) as error:
            message = f"the filter {quoted(line)} is not a regular expression: {error}"
            raise Refusal(message, BAD_SELECTION) from None
    return patterns


def _matches_filters(definition: dict[str, Any], patterns: Filters) -> bool:
    for attribute, alternatives in patterns.items():
        value: Any = definition
        for key in attribute.split("/"):
            value = value.get(key) if isinstance(value, dict) else None
        text = "" if value is None else str(value)
        # Ray's filters say True, and the suite says true.
        forms = (text, text.lower()) if isinstance(value, bool) else (text,)
        if not any(pattern.fullmatch(form) for pattern in alternatives for form in forms):
            return False
    return True


def _explain_empty_selection(
    tests: Sequence[Test], asked: Mapping[str, Sequence[str]], filters: Sequence[str], smoke: bool
) -> str:
    if not tests:
        return "the suite has no tests"
    conditions = [
        f"{kind} {' or '.join(map(quoted, values))}" for kind, values in asked.items() if values
    ]
    conditions += [f"a match for {quoted(text)}" for text in filters]
    conditions += ["a smoke test"] if smoke else []
    if not conditions:
        return "every test is disabled; a disabled test runs only by its exact name"
    hints = [
        did_you_mean(value, known)
        for kind in ("team", "group")
        for value in asked[kind]
        if value not in (known := {getattr(test, kind) or "" for test in tests})
    ]
    return f"no enabled test has {' and '.join(conditions)}{next(filter(None, hints), '')}"
