"""Telling what a file or folder holds, and reading the runs in it."""

import contextlib
import functools
import gzip
import io
import itertools
import json
import os
import sys
import zlib
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from job_wrapper.formats.findings import Findings, find_metrics
from job_wrapper.history.importing.importer import ImportedRun
from job_wrapper.history.importing.logs import CiLogParser
from job_wrapper.history.importing.summaries import (
    is_ours,
    is_summary,
    new_summary,
    parse_json,
    read_summary,
)
from job_wrapper.masking.masker import Masker
from job_wrapper.record.folder import LARGEST_SUMMARY, RunFolder
from job_wrapper.record.parts import SourceKind
from job_wrapper.record.summary import Outcome
from job_wrapper.store.measuring import printed_in

STANDARD_INPUT = "-"
HOLDS_NOTHING = "it holds no finished run, summary or results file"

_LINES_SUFFIXES = (".jsonl", ".ndjson")
_SUFFIXES = (".json", *_LINES_SUFFIXES, ".log", ".txt", ".out")
_GZIP = b"\x1f\x8b"
_LARGEST_JSON = 64 << 20
_LINES_TO_TELL_BY = 20


class Reader:
    """Whatever cannot be read goes to `on_fault`, with its place, and the reading goes on."""

    def __init__(self, name: str | None, label: str | None, on_fault: Callable[[str], None]):
        self._name, self._label, self._report = name, label, on_fault
        self._fault_count = 0
        self._masker = Masker.for_environment()

    def read(self, source: str) -> Iterator[ImportedRun]:
        path = source if source == STANDARD_INPUT else os.path.abspath(source)
        is_folder = source != STANDARD_INPUT and os.path.isdir(source)
        faults_before, is_empty = self._fault_count, True
        for run in self._folder(path) if is_folder else self._file(path, self._name):
            is_empty = False
            yield run
        if is_empty and self._fault_count == faults_before:
            self._on_fault(f"{source}: {HOLDS_NOTHING}")

    def _on_fault(self, fault: str) -> None:
        self._fault_count += 1
        self._report(fault)

    def _folder(self, top: str) -> Iterator[ImportedRun]:
        def complain(error: OSError) -> None:
            self._on_fault(f"{error.filename}: {error.strerror}")

        # A CI job's files have a junit.xml beside its runs, which only repeats their verdicts.
        suffixes = (*_SUFFIXES, ".xml") if self._label else _SUFFIXES
        for path, folders, files in os.walk(top, onerror=complain):
            if (folder := RunFolder(Path(path))).holds_a_record:
                folders.clear()
                if folder.is_finished:  # or else it is still under way
                    with self._reporting(path):
                        yield read_run_folder(folder, "folder", path, self._name)
                continue
            folders[:] = sorted(name for name in folders if not name.startswith("."))
            for name in sorted(files):
                file = os.path.join(path, name)
                if _suffix(name) in suffixes and name[0] != "." and os.path.isfile(file):
                    yield from self._file(file, None)

    def _file(self, path: str, results_name: str | None) -> Iterator[ImportedRun]:
        with self._reporting(path), _opened(path) as stream:
            rest = self._pieces(stream.readline, path)
            head = list(itertools.islice(rest, _LINES_TO_TELL_BY))
            lines, suffix = itertools.chain(head, rest), _suffix(path)
            is_lines = suffix in _LINES_SUFFIXES or _are_summary_lines(head)
            # An array may give each summary a line, and may be misnamed.
            is_array = "".join(line.strip()[:2] for line in head).startswith("[{")
            if is_lines and not is_array:
                yield from self._summary_lines(lines, path)
            elif is_lines or suffix in (".json", ".xml"):
                whole = _whole(itertools.chain(head, self._pieces(stream.read, path)))
                yield from self._document(whole, path, results_name)
            else:
                yield from self._log(lines, path, results_name)

    def _log(self, lines: Iterable[str], path: str, name: str | None) -> Iterator[ImportedRun]:
        def as_results(log: Path) -> Iterator[ImportedRun]:
            if (found := find_metrics(printed=printed_in(log))).metrics:
                run = self._results(found, [each.as_json() for each in found.metrics], path, name)
                yield replace(run, log=log)

        return CiLogParser(path, self._name, self._masker, self._on_fault).read(lines, as_results)

    def _pieces(self, read: Callable[[int], str], path: str) -> Iterator[str]:
        try:
            yield from iter(functools.partial(read, LARGEST_SUMMARY), "")
        except (EOFError, zlib.error, gzip.BadGzipFile):
            self._on_fault(f"{path}: its gzip data is cut off or damaged; the start was read")

    def _summary_lines(self, lines: Iterator[str], path: str) -> Iterator[ImportedRun]:
        for number, line in enumerate(lines, 1):
            if _is_cut_short(line):
                next(itertools.dropwhile(_is_cut_short, lines), None)
                self._on_fault(f"{path}:{number}: it is longer than {LARGEST_SUMMARY >> 20} MiB")
            # Files that were joined have a byte order mark at the start of each.
            elif (text := line.removeprefix("\ufeff")).strip():
                with self._reporting(f"{path}:{number}"):
                    yield self._summary(parse_json(text), path)

    def _summary(self, value: Any, path: str) -> ImportedRun:
        return ImportedRun("summary", path, read_summary(value, self._name), not is_ours(value))

    def _document(self, content: bytes, path: str, name: str | None) -> Iterator[ImportedRun]:
        try:
            value = parse_json(content)
        except ValueError:
            masked = self._masker.mask(content)
            # A tool's file may be XML or cut off. Any other is more likely a damaged list of runs.
            if not (found := find_metrics([("It", masked)])).tools - {"JSON"}:
                if _suffix(path) == ".xml":
                    raise ValueError("it is not JUnit XML with tests in it") from None
                raise
            run = self._results(found, masked.decode(errors="replace"), path, name)
            yield replace(run, results=masked)
            return
        items = value if isinstance(value, list) else [value]
        if any(map(is_summary, items)):
            for number, item in enumerate(items, 1):
                with self._reporting(f"{path}:{number}"):
                    yield self._summary(item, path)
        elif _is_buildkite_log(value):
            yield from self._log(io.StringIO(value["content"], newline=""), path, name)
        else:
            results = self._masker.mask_results(value)
            # The text is read, because parsing it has kept only the last value of a repeated key.
            text = content.decode(json.detect_encoding(content), "replace").encode()
            found = find_metrics([("It", self._masker.mask_json(text))])
            if not (isinstance(value, dict) or found.metrics):
                raise ValueError("a results file holds one JSON object, or a list of results")
            yield replace(self._results(found, value, path, name), results=results)

    def _results(self, found: Findings, content: Any, path: str, name: str | None) -> ImportedRun:
        """The run's id follows from `content`."""
        if not self._label:
            raise ValueError("a results file has no date, so it needs --label VERSION")
        # Ray's tooling keeps the results of successful runs only.
        outcome = Outcome.SUCCESS
        reason = "Only its results file is known, which is taken to mean success."
        if any(case.state == "failed" for case in found.cases):
            outcome, reason = Outcome.FAILED, "Its results file lists tests that failed."
        elif found.gaps:
            outcome, reason = Outcome.LOST, "Only its results file is known, and not all of that."
        summary = new_summary(
            name or Path(path.removesuffix(".gz")).stem,
            None,
            [self._label, content],
            outcome=outcome,
            reason=reason,
            warnings=found.messages,
        )
        return ImportedRun("results", path, summary, cases=found.cases, measured=found)

    @contextlib.contextmanager
    def _reporting(self, place: str) -> Iterator[None]:
        try:
            yield
        except RecursionError:
            self._on_fault(f"{place}: its JSON is nested too deeply")
        except MemoryError:
            self._on_fault(f"{place}: there is not enough memory to read it")
        except (OSError, ValueError, OverflowError, EOFError, zlib.error) as error:
            self._on_fault(f"{place}: {getattr(error, 'strerror', None) or error}")


def read_run_folder(
    folder: RunFolder, kind: SourceKind, source: str, name: str | None
) -> ImportedRun:
    """The folder's summary may be Ray's. Raises OSError or ValueError."""
    return ImportedRun(
        kind, source, read_summary(parse_json(folder.raw_summary()), name), original=folder
    )


@contextlib.contextmanager
def _opened(path: str) -> Iterator[io.TextIOWrapper]:
    is_piped = path == STANDARD_INPUT
    with open(sys.stdin.fileno() if is_piped else path, "rb", closefd=not is_piped) as file:
        data = gzip.GzipFile(fileobj=file) if file.peek(2).startswith(_GZIP) else file
        encoding = json.detect_encoding(data.peek(4)[:4])
        yield io.TextIOWrapper(data, encoding, errors="replace", newline="")


def _suffix(path: str) -> str:
    return os.path.splitext(path.lower().removesuffix(".gz"))[1]


def _is_cut_short(piece: str) -> bool:
    return len(piece) == LARGEST_SUMMARY and not piece.endswith(("\n", "\r"))


def _is_buildkite_log(value: Any) -> bool:
    """Buildkite's API gives a job's log inside an object, unless it is asked for text."""
    return (
        isinstance(value, dict)
        and {"size", "header_times"} <= value.keys()
        and isinstance(value.get("content"), str)
    )


def _are_summary_lines(head: list[str]) -> bool:
    """At least half the lines must be objects, since a log may print a summary too."""
    are_objects = [line.lstrip().startswith("{") for line in head if line.strip()]
    return 2 * sum(are_objects) >= len(are_objects) and any(map(_is_summary_line, head))


def _is_summary_line(line: str) -> bool:
    with contextlib.suppress(ValueError):
        return is_summary(parse_json(line))
    return False


def _whole(pieces: Iterable[str]) -> bytes:
    data = bytearray()  # as text, one wide character would make it take four times the room
    for piece in pieces:
        data += piece.encode()
        if len(data) > _LARGEST_JSON:
            raise ValueError(f"it is larger than {_LARGEST_JSON >> 20} MiB")
    return bytes(data)
