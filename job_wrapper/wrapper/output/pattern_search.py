"""Searching lines with a user's patterns, in a process of its own, which runs this file.

A search holds the interpreter's lock, and only a signal to the main thread ends it. In the wrapper,
a pattern that backtracks without end would hold up the time limit. That process has only the
standard library.
"""

import contextlib
import marshal
import os
import re
import signal
import subprocess
import sys
from collections.abc import Sequence
from typing import IO, Any

_LONGEST_LINE = 1000
_SLOWEST_SEARCH_SECONDS = 0.1

# Where in the line each group lies. What is around a group tells whether it is part of a secret.
Groups = dict[str, tuple[int, int]]
# The index of the first pattern that fits a line, and its groups.
Hit = tuple[int, Groups]


def named_groups(pattern: re.Pattern[str], line: str, offset: int = 0) -> Groups | None:
    """The groups of the match in line[offset:], or None unless the pattern finds a name."""
    if (match := pattern.search(line[offset:])) and (match["name"] or "").strip():
        found = (key for key, text in match.groupdict().items() if text is not None)
        return {key: (offset + match.start(key), offset + match.end(key)) for key in found}
    return None


class PatternSearch:
    def __init__(self, patterns: Sequence[str]) -> None:
        self._patterns = list(patterns)
        self.dropped: dict[str, str] = {}  # with the reason
        # The mask is inherited. Platforms signal every process at once, and the lines that a
        # cancelled workload prints last still count. It ends with its input.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-I", "-S", __file__],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
            )
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def search(self, lines: list[str]) -> dict[int, Hit]:
        """The hits by the index of their line."""
        requests, replies = self._process.stdin, self._process.stdout
        assert requests
        assert replies
        try:
            _send((self._patterns, lines), requests)
            hits, too_slow = _receive(replies)
        except (OSError, EOFError):
            self.dropped = (
                dict.fromkeys(self._patterns, "had not searched all of the output") | self.dropped
            )
            return {}
        self.dropped |= dict.fromkeys(too_slow, "was too slow on a line")
        return dict(hits)

    def close(self) -> None:
        self._process.kill()
        self._process.wait()


def _send(value: Any, pipe: IO[bytes]) -> None:
    # As one piece of bytes, or marshal would ask the pipe for each line by itself.
    marshal.dump(marshal.dumps(value), pipe)
    pipe.flush()


def _receive(pipe: IO[bytes]) -> Any:
    return marshal.loads(marshal.load(pipe))


def _serve() -> None:
    signal.signal(signal.SIGVTALRM, _interrupt)
    signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGVTALRM])
    too_slow, wrapper = set[str](), os.getppid()
    while True:
        patterns, lines = _receive(sys.stdin.buffer)
        hits: dict[int, Hit] = {}
        for index, pattern in enumerate(map(re.compile, patterns)):
            try:
                for number, line in enumerate([] if pattern.pattern in too_slow else lines):
                    if os.getppid() != wrapper:  # it was killed, and many lines can take minutes
                        return
                    if number not in hits and (groups := _search(pattern, line)):
                        hits[number] = index, groups
            except TimeoutError:
                too_slow.add(pattern.pattern)
        _send((hits, too_slow), sys.stdout.buffer)


def _search(pattern: re.Pattern[str], line: str) -> Groups | None:
    # It counts our CPU time, so a busy machine does not make a pattern seem slow.
    signal.setitimer(signal.ITIMER_VIRTUAL, _SLOWEST_SEARCH_SECONDS)
    end_begins = max(0, len(line) - _LONGEST_LINE)
    groups = named_groups(pattern, line, end_begins)
    # Many patterns are slow on a long line, so all of it is searched only if its two ends fit.
    if end_begins and not groups:
        ends = line[: min(end_begins, _LONGEST_LINE)] + line[end_begins:]
        groups = named_groups(pattern, ends) and named_groups(pattern, line)
    signal.setitimer(signal.ITIMER_VIRTUAL, 0)
    return groups


def _interrupt(_number: int, _frame: object) -> None:
    raise TimeoutError


if __name__ == "__main__":
    with contextlib.suppress(EOFError):
        _serve()
