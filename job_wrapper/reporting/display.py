"""Printing for people and for programs: tables, JSON lines, and the log of a CI job."""

import json
import math
import os
import re
import sys
import time
from collections.abc import Iterable, Sequence
from typing import Any

from rich.console import Console as Terminal
from rich.table import Table
from rich.text import Text

from job_wrapper.deadline import Deadline
from job_wrapper.record.home import home
from job_wrapper.record.summary import Outcome, Summary
from job_wrapper.record.text import printable
from job_wrapper.units import format_duration
from job_wrapper.wrapper.output.console import Console
from job_wrapper.wrapper.process.cancel_budget import Leave

# The agent looks for a mark after it has taken the colours out, as those of a diff's header.
_BUILDKITE_MARK = re.compile(
    rb"\n(?=(?:\x1b\[[;\d]*[mK])*(?:---|\+\+\+|~~~|\^\^\^)(?:\x1b\[[;\d]*[mK])*[ \t])"
)
_PATIENCE_SECONDS = 300  # how long the last lines wait for a slow reader


def print_json(*values: Any) -> None:
    """Print each value on a line of its own."""
    for value in values:
        print(json.dumps(value, sort_keys=True))


def warn(message: str) -> None:
    print(f"job-wrapper: {message}", file=sys.stderr)


def plain(value: object, style: str = "") -> Text:
    """A record's text stays text: it is neither markup nor a command to the terminal."""
    return Text(printable("" if value is None else str(value)), style)


def outcome_of(summary: Summary) -> Text:
    if summary.outcome is None:
        return plain("running", "yellow")
    return plain(summary.outcome.value, "green" if summary.outcome is Outcome.SUCCESS else "red")


def duration(seconds: float | None) -> str:
    return "" if seconds is None else format_duration(seconds)


def print_table(rows: Iterable[Sequence[object]], *headers: str) -> None:
    print(format_table(rows, headers, sys.stdout.isatty()))


def print_section(rows: Iterable[Sequence[object]], *headers: str) -> None:
    """Print a table after a blank line, unless it has no rows."""
    if listed := list(rows):
        print()
        print_table(listed, *headers)


def format_table(rows: Iterable[Sequence[object]], headers: Sequence[str], colour: bool) -> str:
    table = Table(box=None, pad_edge=False, show_header=bool(headers))
    for header in headers:
        table.add_column(header)
    for row in rows:
        table.add_row(*(cell if isinstance(cell, Text) else plain(cell) for cell in row))
    # Lines are left for the terminal to wrap, so that an id or a command can be copied whole.
    console = Terminal(width=10_000, force_terminal=colour)
    with console.capture() as captured:
        console.print(table)
    return "\n".join(line.rstrip() for line in captured.get().splitlines())


def can_redraw(descriptor: int) -> bool:
    """Buildkite gives its jobs a terminal, and keeps every frame of a live table."""
    in_ci = any(os.environ.get(name) for name in ("CI", "BUILDKITE", "GITHUB_ACTIONS"))
    return os.isatty(descriptor) and not in_ci


class LogGroups:
    """The marks with which a CI service folds a log. Outside CI, a group is only a heading."""

    def begin(self, title: str, *, expanded: bool = False) -> list[str]:
        return [f"== {title}"]

    def end(self, *, failed: bool = False) -> list[str]:
        return []

    def escape_marks(self, data: bytes) -> bytes:
        """Keep relayed text from being taken for a mark. `data` must hold the byte before it."""
        return data


class _Buildkite(LogGroups):
    def begin(self, title: str, *, expanded: bool = False) -> list[str]:
        return [f"{'+++' if expanded else '---'} {title}"]

    def end(self, *, failed: bool = False) -> list[str]:
        return ["^^^ +++"] if failed else []

    def escape_marks(self, data: bytes) -> bytes:
        return _BUILDKITE_MARK.sub(b"\n ", data)


class _GitHub(LogGroups):
    def __init__(self) -> None:
        self._token = os.urandom(8).hex()
        self._closing: list[str] = []

    def begin(self, title: str, *, expanded: bool = False) -> list[str]:
        self._closing = [f"::{self._token}::", *([] if expanded else ["::endgroup::"])]
        stop = f"::stop-commands::{self._token}"
        return (
            [stop, f"== {title}"] if expanded else [f"::group::{title.replace('%', '%25')}", stop]
        )

    def end(self, *, failed: bool = False) -> list[str]:
        closing, self._closing = self._closing, []
        return closing


def log_groups() -> LogGroups:
    if os.environ.get("BUILDKITE"):
        return _Buildkite()
    return _GitHub() if os.environ.get("GITHUB_ACTIONS") else LogGroups()


class Screen:
    """The output of a command that runs tests. A stuck reader cannot block it."""

    def __init__(self, groups: LogGroups, *, as_json: bool) -> None:
        """With `as_json`, standard output is kept for JSON alone."""
        self.groups, self.as_json = groups, as_json
        self.descriptor = 2 if as_json else 1
        self.stderr = Console(2, home())
        self.stdout = self.stderr if os.path.sameopenfile(1, 2) else Console(1, home())
        self.console = self.stderr if as_json else self.stdout

    def say(self, *lines: str) -> None:
        for line in lines:
            self.console.say(printable(line).encode())

    def say_in_group(self, title: str, *lines: str) -> None:
        """Say the lines after a blank one, in a group that a CI service leaves open."""
        self.say("", *self.groups.begin(title, expanded=True), *lines, *self.groups.end())

    def finish(self, last_lines: list[str], cut_off: Deadline = lambda: math.inf) -> None:
        """Nothing follows `last_lines`, which go to standard error."""
        end = time.monotonic() + _PATIENCE_SECONDS
        self.stdout.drain_or_skip(lambda: min(end, cut_off() - Leave.AFTER_RELAYED_OUTPUT))
        for line in last_lines:
            self.stderr.say(line.encode())
        self.stderr.drain_or_skip(lambda: min(end, cut_off()))
