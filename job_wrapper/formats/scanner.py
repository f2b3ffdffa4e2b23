"""Finding the lines in which tools print results, without slowing all the other output."""

import importlib
import operator
import re
from collections.abc import Callable, Iterable

from job_wrapper.formats.reader import Cue, LineReader, Report
from job_wrapper.record.text import without_colours

MOST_LINES = 1_000_000
LONGEST_LINE = 4096
# Go names its package, and criterion a long-named benchmark, shortly before the line with the cue.
_LINES_BEFORE = 5
_BYTES_BEFORE = 2048

_GO_RESULT = rb"\S{0,999}(?: *\t| +\d+ +\d)"
# Go prints a name alone with `-v` and after `--- FAIL:`, but never at the end of a sentence.
_GO_NAME_ALONE = rb"(?<![a-z] Benchmark)\w\S{0,999}[\r\n]"
# The first sign of each tool, by its module in `lines`. Each different text can cost one pass over
# all output, and a longer text is found faster.
_FIRST_CUES = {
    "go": Cue(b"Benchmark", rb"(?![a-z])(?:%b|%b)" % (_GO_RESULT, _GO_NAME_ALONE)),
    "google_benchmark": Cue(b"Benchmark", rb" +Time +CPU +Iterations"),
    "libtest": Cue(b"s/iter (+/- "),
    "criterion": Cue(b"time:   ["),
}
_LINE_END = rb"[\r\n]"
_RESET = r"\x1b\(B|\x0f"  # libtest ends a colour as terminfo says, with one of these.
_TRACE = r"\++ "  # A script's own `set -x` shows an `echo` before its output.


class LogScanner:
    """Reads one stream. What it finds does not depend on where the chunks are cut."""

    def __init__(
        self,
        contains: Callable[[bytes, bytes], bool] = operator.contains,
        mask: Callable[[str], str] = str,
    ) -> None:
        """`contains(chunk, text)` may be a faster search, and `mask` hides a line's secrets."""
        self._contains, self._mask = contains, mask
        self._readers: dict[str, LineReader] = {}
        self._tail = b""  # The last lines, of which the very last is unfinished.
        self._position = 0  # How many bytes of the stream came before the tail.
        self._read_up_to: dict[str, int] = {}
        self._lines_left = MOST_LINES

    def feed(self, chunk: bytes) -> None:
        last_newline = chunk.rfind(b"\n")
        if (
            end := max(last_newline, chunk.rfind(b"\r", last_newline + 1)) + 1
        ) and self._lines_left:
            unread = _line_start(self._tail, len(self._tail))
            # The chunk is searched where it lies, since a copy would cost as much as a search.
            seam = self._tail[unread:] + chunk[: _line_end(chunk, 0)]
            seen: dict[bytes, bool] = {}

            def has(text: bytes) -> bool:
                if text not in seen:
                    seen[text] = text in seam or self._has(chunk, text)
                return seen[text]

            for tool in _FIRST_CUES:
                if any(has(cue.text) for cue in self._cues(tool)):
                    self._read(tool, self._tail + chunk[:end], unread, has)
        kept = LONGEST_LINE + _BYTES_BEFORE
        tail = (self._tail + chunk if len(chunk) < kept else chunk)[-kept:]
        self._position += len(self._tail) + len(chunk) - len(tail)
        self._tail = tail

    def finish(self) -> list[Report]:
        """Call it once, when the stream has ended."""
        self.feed(b"\n")
        reports = [reader.report() for reader in self._readers.values()]
        reports = [report for report in reports if report.readings or report.messages]
        if not self._lines_left:
            reports.append(Report(""))
            reports[-1].messages.append(
                f"has over {MOST_LINES:,} lines of results; the rest is unread"
            )
        return reports

    def _has(self, chunk: bytes, text: bytes) -> bool:
        # Finding that one byte is absent takes a tenth of the time of a search for the text.
        return all(byte in chunk for byte in text) and self._contains(chunk, text)

    def _cues(self, tool: str) -> tuple[Cue, ...]:
        reader = self._readers.get(tool)
        return (_FIRST_CUES[tool], *reader.cues) if reader else (_FIRST_CUES[tool],)

    def _read(self, tool: str, data: bytes, start: int, has: Callable[[bytes], bool]) -> None:
        if tool not in self._readers:
            if not (first := _positions(data, start, [_FIRST_CUES[tool]])):
                return
            module = importlib.import_module(f"job_wrapper.formats.lines.{tool}")
            self._readers[tool], start = module.Reader(), first[0]
        done = max(0, self._read_up_to.get(tool, 0) - self._position)
        for at in _positions(data, start, (cue for cue in self._cues(tool) if has(cue.text))):
            if at >= done and self._lines_left:
                self._lines_left -= 1
                begin, end = _line_start(data, at), _line_end(data, at)
                lines = _last_lines(data[max(done, begin - _BYTES_BEFORE) : begin])
                self._pass_on(self._readers[tool], [*lines, data[begin : end - 1]])
                done = end
                self._read_up_to[tool] = self._position + end

    def _pass_on(self, reader: LineReader, lines: list[bytes]) -> None:
        for raw in lines:
            line = without_colours(self._mask(raw[-LONGEST_LINE:].decode(errors="replace")))
            if not re.match(_TRACE, line):
                reader.read_line(re.sub(_RESET, "", line))


def _positions(data: bytes, start: int, cues: Iterable[Cue]) -> list[int]:
    patterns = (re.compile(re.escape(cue.text) + cue.then) for cue in cues)
    return sorted(match.start() for pattern in patterns for match in pattern.finditer(data, start))


def _last_lines(before: bytes) -> list[bytes]:
    # What follows the last newline is a progress bar that the next line has overwritten.
    lines = before[: before.rfind(b"\n") + 1 or None].splitlines()
    return [line for line in lines if line][-_LINES_BEFORE:]


def _line_start(data: bytes, at: int) -> int:
    earliest = max(0, at - LONGEST_LINE)
    return max(earliest - 1, data.rfind(b"\n", earliest, at), data.rfind(b"\r", earliest, at)) + 1


def _line_end(data: bytes, at: int) -> int:
    """The position just past the line's end, which must be in `data`."""
    match = re.compile(_LINE_END).search(data, at)
    return match.end() if match else len(data)
