"""JUnit XML, whose tests become cases called CLASS.NAME.

A test that passed is `finished`, and its time is the metric CLASS.NAME.time. One that failed or was
skipped has the state `failed` or `skipped`, a `message`, and no metric.
"""

import re

from job_wrapper.formats.reader import Document, Reading, Report, Unreadable
from job_wrapper.record.case import Case
from job_wrapper.units import finite

MOST_PASSED_CASES = 10_000
_LONGEST_TEXT = 1000
_STATES = {"failure": "failed", "error": "failed", "skipped": "skipped"}


def recognises(document: Document) -> bool:
    is_xml = re.match(r"\s*<", document.text)
    return bool(is_xml and re.search(r"<testsuites?[\s>/]", document.text))


def read(document: Document) -> Report:
    from xml.parsers import expat  # Every other results file can do without it.

    tests, parser = _Tests(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = tests.start, tests.end
    parser.EntityDeclHandler = _refuse
    try:
        parser.Parse(document.text.lstrip(), True)
    except expat.ExpatError as error:
        fault = f"is cut off or is not valid XML ({error}), so only the tests before that are read"
        tests.report.messages.append(fault)
    if tests.left_out:
        remark = f"has {tests.left_out:,} more tests that passed than are kept as cases"
        tests.report.remarks.append(remark)
    return tests.report


def _refuse(*_declaration: object) -> None:
    raise Unreadable("is not read, because it declares XML entities, which can expand without end")


class _Tests:
    def __init__(self) -> None:
        self.report = Report("JUnit")
        self.left_out = 0
        self._suites: list[str] = []
        self._case: Case | None = None
        self._time: str | None = None

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        if tag == "testsuite":
            self._suites.append(attributes.get("name", ""))
        elif tag == "testcase":
            group = attributes.get("classname") or "".join(self._suites[-1:])
            parts = (part[:_LONGEST_TEXT] for part in (group, attributes.get("name")) if part)
            # Google Test and CTest mark a test that did not run with an attribute alone.
            state = "skipped" if attributes.get("status") in ("notrun", "disabled") else "finished"
            seconds = finite(attributes.get("time"))
            self._case = Case(".".join(parts), state, elapsed_seconds=seconds)
            self._time = attributes.get("time")
        elif tag in _STATES and self._case and self._case.state != "failed":
            self._case.state = _STATES[tag]
            self._case.message = attributes.get("message", "")[:_LONGEST_TEXT]

    def end(self, tag: str) -> None:
        if tag == "testsuite":
            self._suites.pop()
        elif tag == "testcase" and (case := self._case):
            self._case, metric = None, f"{case.name}.time"
            if case.state == "failed":
                self.report.readings.append(Reading(metric, None, error="the test failed"))
            elif case.is_finished and self._time:
                self.report.readings.append(Reading(metric, self._time, "s"))
                case.metrics = {"time": case.elapsed_seconds}
            if case.is_finished and len(self.report.cases) >= MOST_PASSED_CASES:
                self.left_out += 1
            else:
                self.report.cases.append(case)
