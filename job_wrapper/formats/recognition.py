"""Finding the reader of a results file by the file's shape."""

import functools
import json
from collections.abc import Iterator
from typing import Any

from job_wrapper.formats.files import (
    asv,
    benchmarkdotnet,
    fio,
    google_benchmark,
    hyperfine,
    jmh,
    junit,
    plain,
    pyperf,
    pytest_benchmark,
)
from job_wrapper.formats.json_text import parse_json
from job_wrapper.formats.reader import LARGEST_FILE, Document, FileReader, Report, Unreadable
from job_wrapper.formats.scanner import LogScanner

ENTRY_POINTS = "job_wrapper.formats"

_BUILT_IN: dict[str, FileReader] = {
    "pytest-benchmark": pytest_benchmark,
    "Google Benchmark": google_benchmark,
    "hyperfine": hyperfine,
    "pyperf": pyperf,
    "asv": asv,
    "JMH": jmh,
    "BenchmarkDotNet": benchmarkdotnet,
    "fio": fio,
    "JUnit": junit,
}


def read_file(name: str, content: bytes) -> list[Report]:
    """The first reader to recognise the file reads it: ours, a plug-in, then plain JSON."""
    notes = Report("")
    if len(content) > LARGEST_FILE:
        notes.messages.append(f"is not read, because it is over {LARGEST_FILE >> 20} MiB")
        return [notes]
    text = content.decode(json.detect_encoding(content), "replace")
    if not text or text.isspace():
        notes.remarks.append("is empty")
        return [notes]
    value, fault = None, "is neither a JSON object nor a list"
    repeats: list[tuple[dict[str, Any], str]] = []
    try:
        value, is_cut_off, repeats = parse_json(text)
        if is_cut_off:
            notes.messages.append("was cut off, so only its whole entries are read")
    except (ValueError, RecursionError) as error:
        fault = f"is in no format that we know, and is not valid JSON ({error})"
    if value in ({}, []):
        return [notes]
    document = Document(name, content, text, value)
    if report := _read_by_tool(document, notes):
        return [notes, report]
    if plain.recognises(document):
        # Only here is a repeated key a fault, since a tool's reader may have no use for that key.
        for members, key in repeats:
            members[key] = "written twice"
        if repeats:
            notes.messages.append(f"has different values for one key, {repeats[0][1][:200]!r}")
        return [notes, plain.read(document)]
    # It may be what a tool printed, as after `go test -bench . > bench.txt`.
    scanner = LogScanner()
    scanner.feed(text.encode(errors="replace"))
    if not (reports := scanner.finish()):
        notes.messages.append(fault)
    return [notes, *reports]


def _read_by_tool(document: Document, notes: Report) -> Report | None:
    for tool, reader in _readers(notes.remarks):
        try:
            if reader.recognises(document):
                return _checked(reader.read(document))
        except Unreadable as error:
            notes.messages.append(str(error))
            return Report(tool)
        # Whatever a reader does wrong, the run still needs its record.
        except (Exception, SystemExit) as error:
            notes.messages.append(f"could not be read by the reader for {tool}: {error!r}")
    return None


def _checked(report: Report) -> Report:
    """A plug-in's mistake must surface while we still know whose it is."""
    for reading in report.readings:
        texts = (reading.name, reading.key, reading.unit or "", reading.error or "")
        if not all(isinstance(text, str) for text in texts):
            raise TypeError("a reading's name, key, unit and error must be text")
        if reading.better not in (None, "lower", "higher", "none"):
            raise ValueError("a reading's `better` must be lower, higher or none")
        if not isinstance(reading.deviation, int | float | None):
            raise TypeError("a reading's deviation must be a number")
    cases = [case.as_json() for case in report.cases]
    json.dumps([report.tool, cases, report.messages, report.remarks], allow_nan=False)
    return report


def _readers(remarks: list[str]) -> Iterator[tuple[str, FileReader]]:
    yield from _BUILT_IN.items()
    plug_ins, faults = _plug_ins()
    remarks += faults
    yield from plug_ins.items()


@functools.cache
def _plug_ins() -> tuple[dict[str, FileReader], list[str]]:
    # This import and its search take longer than all the rest, and our own tools need neither.
    from importlib.metadata import entry_points

    readers, faults = {}, []
    try:
        listed = sorted(entry_points(group=ENTRY_POINTS), key=lambda point: point.name)
    except Exception as error:  # Any installed package can break the list with a bad file.
        return {}, [f"was read without plug-ins, which could not be listed: {error!r}"]
    for point in listed:
        try:
            readers[point.name] = point.load()
        except (Exception, SystemExit) as error:
            faults.append(f"was read without the plug-in {point.name}, which raised {error!r}")
    return readers, faults
