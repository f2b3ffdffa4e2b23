"""Finding the part of a log that explains a failure."""

import itertools
import re

from job_wrapper.record.folder import RunFolder
from job_wrapper.record.log import log_tail
from job_wrapper.record.text import without_colours

_MOST_LINES = 60
_LONGEST_LINE = 400
_TAIL_LINES = 15
_FEW_LINES = 1  # A program that catches an error, prints it and exits may add a last word.
_GAP = "+ ..."

_WORKER_PREFIX = re.compile(r"\((?=[^()]*pid=\d)[^()]*\) ")
_HEADER = re.compile(r"(Exception Group )?Traceback \(most recent call last\):\s*$")
_OTHER_HEADERS = re.compile(
    r"Fatal Python error: |Exception in thread \"|panic: |thread '.*' (\(\d+\) )?panicked at "
)
_FRAME = re.compile(r'\s+(File "|at )|\t')
_PYTHON_FRAME = re.compile(r'\s+File "(.*)", line \d+, in (.*)')
_OUTERMOST = ("<module>", "_run_module_as_main")
_CHAINED = ("During handling of the above exception", "The above exception was the direct cause")
_AT_SHUTDOWN = re.compile(r"Exception ignored |Error in atexit|Error in sys\.excepthook")
_OURS = re.compile(r"\[[A-Z]+ [\d :,-]+\] \w+\.py: \d+  |Subprocess return code: ")
# Bash's trace looks like this, but so does a line of a diff, and a log cannot tell them apart.
_LIKE_THE_TRACE = re.compile(r"\++ ")


def log_lines(log: bytes) -> list[str]:
    """The lines as a terminal leaves them: no colours, and a progress bar's last state alone."""
    lines = without_colours(log.decode(errors="replace")).split("\n")
    return [line.rstrip("\r").rpartition("\r")[2] for line in lines]


def find_traceback(lines: list[str]) -> str | None:
    """The last traceback with its causes. The driver's wins over a worker's, and one that is
    only noise from shutting down is passed over. So is one that was caught long before the end,
    if an earlier one was not."""
    from_workers = [_WORKER_PREFIX.sub("", line, 1) for line in lines if _WORKER_PREFIX.match(line)]
    from_driver = [line for line in lines if not _WORKER_PREFIX.match(line) and _is_output(line)]
    for source in (from_driver, from_workers):
        if found := _last_traceback(source):
            return _clip(found)
    return None


def output_after(traceback: str, lines: list[str]) -> list[str]:
    """What the workload printed after the traceback, less Python's complaints at shutdown."""
    after, kept, index = _lines_after(traceback, lines), [], 0
    while index < len(after):
        if _AT_SHUTDOWN.match(after[index]):
            has_header = bool(_HEADER.search("".join(after[index + 1 : index + 2])))
            index = _end_of_block(after, index + 1 + has_header)
        else:
            kept.append(after[index])
            index += 1
    return [line for line in kept if line.strip() and _is_output(line)]


def went_on_from(traceback: str, lines: list[str]) -> bool:
    """Whether the script ran another command, or the program caught the exception and printed
    more. Such a traceback may be harmless."""
    if any(line.startswith("+ ") for line in _lines_after(traceback, lines)):
        return True
    return _was_caught(traceback.splitlines()) and len(output_after(traceback, lines)) > _FEW_LINES


def exception_at_the_end(folder: RunFolder) -> str | None:
    """The log's last exception, such as `KeyError: 'row'`, unless the run may have got past it."""
    lines = log_lines(log_tail(folder, 64 << 10))
    traceback = find_traceback(lines) or ""
    raised = traceback.rpartition("\n")[2]
    if not raised[:1].strip() or went_on_from(traceback, lines):
        return None
    return raised[:200] if len(output_after(traceback, lines)) <= _TAIL_LINES else None


def last_words(lines: list[str]) -> str:
    """The end of the log without our messages. A long trace does not push the output out of it."""
    kept: list[str] = []
    traced = printed = 0
    for line in reversed(lines):
        if printed == _TAIL_LINES:
            break
        if not line.strip() or _OURS.match(line):
            continue
        if not _LIKE_THE_TRACE.match(line):
            kept.append(line)
            printed += 1
        elif (traced := traced + 1) <= _TAIL_LINES:
            kept.append(line)
        elif kept[-1] != _GAP:
            kept.append(_GAP)
    return _clip(kept[::-1])


def latest_line(lines: list[str]) -> str:
    return next((line for line in reversed(lines) if line.strip() and _is_output(line)), "")


def _is_output(line: str) -> bool:
    return not (_OURS.match(line) or _LIKE_THE_TRACE.match(line))


def _lines_after(traceback: str, lines: list[str]) -> list[str]:
    last_line = traceback.rpartition("\n")[2]
    return list(itertools.takewhile(lambda line: last_line not in line, reversed(lines)))[::-1]


def _was_caught(traceback: list[str]) -> bool:
    """A Python traceback starts at the frame that caught it, or else at the top of the program.
    One that is caught at the top cannot be told from one that is not caught at all."""
    headers = [at for at, line in enumerate(traceback) if _HEADER.match(line)]
    frames = map(_PYTHON_FRAME.match, traceback[headers[-1] :] if headers else ())
    first = next(filter(None, frames), None)
    return first is not None and first[2] not in _OUTERMOST


def _last_traceback(lines: list[str]) -> list[str]:
    last: list[str] = []
    uncaught: list[str] = []
    index = last_end = 0
    while index < len(lines):
        header = _HEADER.search(lines[index]) or _OTHER_HEADERS.match(lines[index])
        if not header:
            index += 1
            continue
        before = next((line for line in lines[max(0, index - 2) : index][::-1] if line.strip()), "")
        end = _end_of_block(lines, index + 1)
        block = [lines[index][header.start() :], *lines[index + 1 : end]]
        if before.startswith(_CHAINED):
            last += ["", before, "", *block]
        elif not _AT_SHUTDOWN.match(before):
            uncaught = last if last and not _was_caught(last) else uncaught
            last = block
        index = last_end = end
    is_long_past = len(lines) - last_end > _TAIL_LINES
    return uncaught if uncaught and is_long_past and _was_caught(last) else last


def _end_of_block(lines: list[str], index: int) -> int:
    """Past the frames and the exception's line. Ray puts a remote task's frames after that line."""
    while index < len(lines):
        line, following = lines[index], "".join(lines[index + 1 : index + 2])
        if not line.strip() or line[0] in " \t":
            index += 1
        elif _HEADER.search(line) or line.startswith(_CHAINED):
            break
        elif _FRAME.match(following):
            index += 1
        else:
            return index + 1
    return index


def _clip(lines: list[str]) -> str:
    if (extra := len(lines) - _MOST_LINES) > 0:
        lines = [*lines[:10], f"... {extra} lines left out ...", *lines[10 + extra :]]
    return "\n".join(line[:_LONGEST_LINE] for line in lines).strip("\n")
