"""Showing a paired comparison: as it narrows, in the console, and in Markdown."""

import math
import sys
import time
from collections.abc import Iterator, Sequence

from rich.console import Console as Terminal
from rich.live import Live
from rich.table import Table

from job_wrapper.analysis.paired import Comparison
from job_wrapper.record.metric_units import format_value
from job_wrapper.record.paired import PairedResult, Ratio
from job_wrapper.record.run import RunRecord
from job_wrapper.record.text import printable
from job_wrapper.reporting.annotations import markdown_table, markdown_text
from job_wrapper.reporting.display import can_redraw, format_table, plain, warn
from job_wrapper.runner.ab import Progress
from job_wrapper.store.local import shared_uri
from job_wrapper.units import format_duration

_RATIO_HEADERS = ("Metric", "Verdict", "BASE", "HEAD", "Ratio", "Interval", "Pairs", "Note")
_FUNCTION_HEADERS = ("Function", "Where", "BASE", "HEAD", "Growth")
_COLOURS = {"worse": "red", "better": "green", "same": "", "unsure": "yellow"}
# GitHub takes 65,536 characters in a comment.
_MOST_MARKDOWN_CHARACTERS = 50_000
_LIVE_ROWS = 10
_BAR_CELLS = 15  # on each side of 1
_SECONDS_BETWEEN_LINES = 10


def as_text(result: PairedResult, colour: bool) -> str:
    blocks = []
    if result.ratios:
        cells = zip(result.ratios, map(_ratio_row, result.ratios), strict=True)
        rows = ([row[0], plain(row[1], _COLOURS[it.verdict]), *row[2:]] for it, row in cells)
        blocks.append(format_table(rows, [*map(str.upper, _RATIO_HEADERS)], colour))
    if result.functions:
        headers = [*map(str.upper, _FUNCTION_HEADERS)]
        blocks.append(format_table(_function_rows(result), headers, colour))
    return "\n\n".join([*blocks, *map(printable, filter(None, [result.profile_note]))])


def as_markdown(record: RunRecord, result: PairedResult) -> list[str]:
    head = result.head[:10] if result.head else "the working tree"
    title = f"{record.name}: {head} against {result.base[:10]}"
    blocks = [f"### {markdown_text(title)}", *map(markdown_text, answer(record, result))]
    rows, room = [], _MOST_MARKDOWN_CHARACTERS
    for row in map(_ratio_row, result.ratios):
        if (room := room - len(markdown_text(" | ".join(row)))) > 0:
            rows.append(row)
    if rows:
        blocks.append(markdown_table(_RATIO_HEADERS, rows))
        more = f" {left} more are in the log." if (left := len(result.ratios) - len(rows)) else ""
        how = " Both sides ran at once on the same cores." if result.together else ""
        blocks.append(
            "A ratio is HEAD over BASE. The intervals all hold together with 95% confidence."
            + f"{how}{more}"
        )
    if result.functions:
        blocks.append(markdown_table(_FUNCTION_HEADERS, _function_rows(result)))
    notes = result.profile_note, (uri := shared_uri(record)) and f"The record is at {uri}"
    return blocks + [markdown_text(note) for note in notes if note]


def answer(record: RunRecord, result: PairedResult) -> list[str]:
    sentences = filter(None, [record.verdict.reason, result.failure])
    return list(dict.fromkeys(map(_one_line, sentences)))


def _one_line(text: str) -> str:
    """A metric's name may hold a line break."""
    return " ".join(text.split())


def _ratio_row(each: Ratio) -> list[str]:
    values = ("" if x is None else format_value(x, each.unit) for x in (each.base, each.head))
    note = each.note
    if each.seconds_to_know:
        rough = format_duration(float(f"{each.seconds_to_know:.1g}"))
        note = f"{note} About {rough} more would tell.".lstrip()
    ratio = f"{each.ratio:.3f}x" if each.ratio else ""
    name = _one_line(each.metric)
    return [name, each.verdict, *values, ratio, _interval(each), str(each.pairs), note]


def _interval(each: Ratio) -> str:
    if each.low and each.high:
        return f"{each.low:.3f} to {each.high:.3f}"
    return f"over {each.low:.3f}" if each.low else f"under {each.high:.3f}" if each.high else ""


def _function_rows(result: PairedResult) -> Iterator[list[str]]:
    for each in result.functions:
        seconds = each.base_seconds, each.head_seconds, each.head_seconds - each.base_seconds
        before, after, growth = (format_value(value, "s") for value in seconds)
        yield [each.function, f"{each.file}:{each.line}", before, after, f"+{growth}"]


class ProgressLines(Progress):
    """Progress for a log: now and then, a line on the metric that looks worst."""

    def __init__(self) -> None:
        self._due = 0.0

    def note(self, text: str) -> None:
        warn(text)

    def paired(self, comparison: Comparison, seconds: float) -> None:
        if time.monotonic() >= self._due:
            self._due = time.monotonic() + max(_SECONDS_BETWEEN_LINES, seconds / 10)
            name, verdict, _, _, ratio, interval, *_ = _ratio_row(comparison.ratios(most=1)[0])
            found = f"{name} {ratio} ({interval or 'no interval yet'}), {verdict}"
            warn(printable(f"{comparison.pairs} pair(s) in {format_duration(seconds)}: {found}"))

    def close(self) -> None:
        """End the display, since the result is about to be printed."""


class LiveIntervals(ProgressLines):
    """Progress for a terminal. It is drawn only between runs, so as to take no time from them."""

    def __init__(self, budget: float) -> None:
        self._budget = budget
        self._live = Live(console=Terminal(stderr=True), auto_refresh=False, transient=True)

    def note(self, text: str) -> None:
        self._live.console.print(plain(text, "dim"))

    def paired(self, comparison: Comparison, seconds: float) -> None:
        ratios = comparison.ratios(seconds / comparison.pairs, _LIVE_ROWS)
        # The scale follows the estimates and not the intervals, so that these are seen to narrow.
        scale = max([0.2, *(2 * abs(math.log(each.ratio)) for each in ratios if each.ratio)])
        table = Table.grid(padding=(0, 2))
        for each in ratios:
            name, verdict, _, _, ratio, interval, *_ = _ratio_row(each)
            cells: Sequence[str] = name[-28:], _bar(each, scale), ratio, interval, verdict
            table.add_row(*(plain(cell, _COLOURS[each.verdict]) for cell in cells))
        spent = f"{format_duration(round(seconds))} of {format_duration(self._budget)}"
        table.add_row("", f"{comparison.pairs} pair(s), {spent}")
        self._live.start()
        self._live.update(table, refresh=True)

    def close(self) -> None:
        self._live.stop()


def choose_progress(budget: float) -> ProgressLines:
    return LiveIntervals(budget) if can_redraw(sys.stderr.fileno()) else ProgressLines()


def _bar(each: Ratio, scale: float) -> str:
    def cell(ratio: float) -> int:
        return _BAR_CELLS + round(_BAR_CELLS * max(-1, min(math.log(ratio) / scale, 1)))

    cells = [" "] * (2 * _BAR_CELLS + 1)
    for at in range(cell(each.low or 1e-9), cell(each.high or 1e9) + 1):
        cells[at] = "="
    cells[_BAR_CELLS] = "|"
    if each.ratio:
        cells[cell(each.ratio)] = "o"
    return "".join(cells)
