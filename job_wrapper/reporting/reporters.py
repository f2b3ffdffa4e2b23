"""What `test`, `rerun` and `attach` show: the tests as they run, and then their verdicts."""

import json
import math
import os
import threading
import time
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from rich.console import Console as Terminal
from rich.live import Live
from rich.table import Table

from job_wrapper.analysis.tracebacks import latest_line, log_lines
from job_wrapper.record.files import overwrite
from job_wrapper.record.run import RunRecord
from job_wrapper.record.text import printable
from job_wrapper.record.verdict import Status
from job_wrapper.reporting.annotations import report_to_ci
from job_wrapper.reporting.diagnosis import TestReport
from job_wrapper.reporting.display import Screen, can_redraw, duration, format_table, plain
from job_wrapper.reporting.junit import junit_xml
from job_wrapper.reporting.metrics import unjudged_hint
from job_wrapper.runner.poll import PrefixedLines
from job_wrapper.runner.request import TestResult
from job_wrapper.runner.session import Reporter, Session
from job_wrapper.runner.undelivered import undelivered_of
from job_wrapper.units import format_duration
from job_wrapper.wrapper.process.cancel_budget import Allow, Leave

_COLOURS = {Status.PASSED: "green", Status.FLAKY: "yellow", Status.CANCELLED: "yellow"}


class SuiteReporter(Reporter):
    """Reports the end of a command. Each subclass shows the tests in its own way as they run."""

    def __init__(self, screen: Screen, junit: str | None = None) -> None:
        self._screen, self._junit = screen, junit
        self._reports: dict[int, TestReport] = {}

    def cancelling(self) -> None:
        self._screen.console.stop_pushing_back()

    def test_ended(self, result: TestResult, session: Session) -> None:
        # Each report is made now, so that a cancel need not find the time for them all.
        in_a_hurry = session.at_most(math.inf) < Leave.AFTER_REVIEW
        self._reports[id(result)] = TestReport.of(result, in_a_hurry=in_a_hurry)

    def finished(self, results: list[TestResult], session: Session) -> None:
        self.close()
        reports = [self._reports.get(id(r)) or TestReport.of(r, in_a_hurry=True) for r in results]
        for problem in (*self._write_junit(reports), *report_to_ci(reports, session)):
            self._screen.say(f"job-wrapper: {problem}")
        print_report(self._screen, reports)
        soonest = time.monotonic() + Allow.PRINTING
        self._screen.finish(
            [run.summary.to_line() for report in reports for run in report.result.attempts],
            lambda: max(soonest, session.clock.must_exit_by),
        )

    def _write_junit(self, reports: list[TestReport]) -> Iterator[str]:
        try:
            if self._junit:
                overwrite(Path(self._junit), junit_xml(reports))
        except OSError as error:
            yield f"Could not write {self._junit}: {error.strerror}."


def print_report(screen: Screen, reports: list[TestReport]) -> None:
    for report in reports:
        if report.failures and report.result.verdict.status is not Status.CANCELLED:
            diagnosis = report.failures[-1]
            title = diagnosis.title + ("" if report.diagnosis else ", and then passed")
            screen.say_in_group(title, diagnosis.as_text())
        if report.regressions:
            title = f"{report.result.name}: passed, but worse than its history"
            lines = report.regressions[:10] + [f"Bisect: {report.bisect}"] * bool(report.bisect)
            screen.say_in_group(title, *(f"  {line}" for line in lines))

    for report in reports:
        if report.result.passed and (hint := unjudged_hint(report.result.attempts[-1])):
            screen.say("", f"{report.result.name}: {hint}")

    results = [report.result for report in reports]
    counts = Counter(result.verdict.status.value for result in results)
    heading = ", ".join(f"{count} {status}" for status, count in counts.items())
    if undelivered := sum(bool(undelivered_of(result)) for result in results):
        heading += f"; {undelivered} undelivered"
    screen.say("", *screen.groups.begin(f"Verdicts: {heading}", expanded=True))
    headers = ("VERDICT", "TEST", "TOOK", "RUN", "WHY")
    table = format_table(map(_row, results), headers, os.isatty(screen.descriptor))
    screen.console.say(table.encode())  # `screen.say` would spoil its colours.
    screen.say(*screen.groups.end())
    if screen.as_json:
        for result in results:
            screen.stdout.say(json.dumps(_as_data(result), sort_keys=True).encode())


def _row(result: TestResult) -> tuple[object, ...]:
    verdict = result.verdict
    why = "" if verdict.status is Status.PASSED else " ".join(verdict.reason.split())[:200]
    remarks = ["A retry is due."] if result.retry_is_due else []
    remarks += map(str, undelivered_of(result))
    return (
        plain(verdict.status.value, _COLOURS.get(verdict.status, "red")),
        result.name + (" (smoke)" if result.test.is_smoke else ""),
        duration(result.seconds if result.attempts else None),
        result.attempts[-1].run_id if result.attempts else "",
        " ".join([why, *remarks]).strip(),
    )


def _as_data(result: TestResult) -> dict[str, Any]:
    return result.verdict.as_json() | {
        "name": result.name,
        "retry_is_due": result.retry_is_due,
        "undelivered": sorted({name for each in undelivered_of(result) for name in each.names}),
        "run_id": result.attempts[-1].run_id if result.attempts else None,
        "attempts": [json.loads(attempt.summary.to_json()) for attempt in result.attempts],
    }


def _title(name: str, number: int) -> str:
    return name if number == 1 else f"{name} (attempt {number})"


def _verdict_line(attempt: RunRecord) -> str:
    return f"{attempt.name}: {attempt.verdict.status.value}. {attempt.verdict.reason}"


class OneAtATime(SuiteReporter):
    """Shows each attempt's log as it is, in a group of its own."""

    _last_byte = b"\n"

    def began(self, run_id: str, name: str, number: int) -> None:
        self._screen.say(*self._screen.groups.begin(_title(name, number)))

    def output(self, run_id: str, data: bytes) -> None:
        self._screen.console.relay(self._screen.groups.escape_marks(self._last_byte + data)[1:])
        self._last_byte = data[-1:]

    def note(self, run_id: str, text: str) -> None:
        self._screen.say(f"job-wrapper: {' '.join(text.splitlines())}")
        self._last_byte = b"\n"

    def ended(self, attempt: RunRecord) -> None:
        self.note(attempt.run_id, _verdict_line(attempt))
        self._screen.say(*self._screen.groups.end(failed=not attempt.verdict.passed))


class SideBySide(SuiteReporter):
    """Shows the logs of several tests at once, each line behind its test's name."""

    def __init__(self, screen: Screen, junit: str | None = None) -> None:
        super().__init__(screen, junit)
        self._logs: dict[str, PrefixedLines] = {}
        screen.say(*screen.groups.begin("Running tests"))

    def began(self, run_id: str, name: str, number: int) -> None:
        title = printable(_title(name, number))
        self._logs[run_id] = PrefixedLines(title, self._screen.console.relay)

    def output(self, run_id: str, data: bytes) -> None:
        self._logs[run_id].feed(data)

    def note(self, run_id: str, text: str) -> None:
        prefix = self._logs[run_id].prefix if run_id in self._logs else "job-wrapper: "
        self._screen.say(prefix + " ".join(text.splitlines()))

    def ended(self, attempt: RunRecord) -> None:
        self._logs[run_id := attempt.run_id].flush()
        self.note(run_id, f"{attempt.verdict.status.value}. {attempt.verdict.reason}")

    def close(self) -> None:
        self._screen.say(*self._screen.groups.end())


@dataclass
class _Row:
    began: float = field(default_factory=time.monotonic)
    unfinished: bytes = b""
    latest: str = ""


class LiveTable(SuiteReporter):
    """Shows each running test's latest line in a table, below a line for each that has ended."""

    def __init__(self, screen: Screen, junit: str | None, total: int) -> None:
        super().__init__(screen, junit)
        self._total, self._ended = total, set[str]()
        self._rows: dict[str, _Row] = {}
        self._titles: dict[str, str] = {}
        self._lock = threading.Lock()
        terminal = Terminal(stderr=screen.descriptor == 2)
        self._live = Live(console=terminal, get_renderable=self._render, transient=True)
        self._live.start()

    def began(self, run_id: str, name: str, number: int) -> None:
        with self._lock:
            self._titles[run_id] = _title(name, number)
            self._rows[run_id] = _Row()
            self._ended.discard(name)

    def output(self, run_id: str, data: bytes) -> None:
        row = self._rows[run_id]
        tail = (row.unfinished + data)[-2000:]
        row.unfinished = tail.rpartition(b"\n")[2]
        row.latest = latest_line(log_lines(tail)) or row.latest

    def note(self, run_id: str, text: str) -> None:
        title = self._titles.get(run_id, "job-wrapper")
        self._live.console.print(plain(f"{title}: {text}", "dim"))

    def ended(self, attempt: RunRecord) -> None:
        with self._lock:
            del self._rows[attempt.run_id]
            self._ended.add(attempt.name)
        colour = "green" if attempt.verdict.passed else "red"
        self._live.console.print(plain(_verdict_line(attempt), colour))

    def close(self) -> None:
        self._live.stop()

    def _render(self) -> Table:
        table = Table.grid(padding=(0, 2), expand=True)
        table.add_column(no_wrap=True, style="bold")
        table.add_column(no_wrap=True, justify="right")
        table.add_column(no_wrap=True, ratio=1, style="dim")
        with self._lock:
            for run_id, row in self._rows.items():
                elapsed = format_duration(int(time.monotonic() - row.began))
                table.add_row(plain(self._titles[run_id]), elapsed, plain(row.latest))
            table.add_row(f"{len(self._ended)} of {self._total} done")
        return table


def choose_reporter(screen: Screen, junit: str | None, tests: int, jobs: int) -> SuiteReporter:
    if tests > 1 and can_redraw(screen.descriptor):
        return LiveTable(screen, junit, tests)
    return SideBySide(screen, junit) if min(tests, jobs) > 1 else OneAtATime(screen, junit)
