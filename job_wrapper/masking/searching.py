"""Searching every chunk of a workload's output and artifacts, which is most of their cost.

With 8 secrets, Python's `in` for each needle takes five times as long as this module, both on
random bytes and on a log.
"""

import collections
import ctypes
import functools
import re
from collections.abc import Iterable, Iterator

_WORTH_THE_CALL = 4096
_WORD = re.compile(rb"[A-Za-z0-9]{12,}")
# A needle this long covers five sampled bytes in a row, wherever it lies.
_STRIDE, _SIEVED_LENGTH = 4, 20
_SIEVE_COSTS_PASSES = 16
_BYTES_PER_CANDIDATE = 512  # with more candidates than that, sieving saves nothing

_memmem = ctypes.CDLL(None).memmem
_memmem.argtypes = [ctypes.c_char_p, ctypes.c_size_t, ctypes.c_char_p, ctypes.c_size_t]
_memmem.restype = ctypes.c_void_p


def contains(data: bytes, wanted: bytes) -> bool:
    """Like `wanted in data`. The C library's search is about three times as fast as Python's."""
    if len(data) < _WORTH_THE_CALL:
        return wanted in data
    return _memmem(data, len(data), wanted, len(wanted)) is not None


class Needles:
    """Many byte strings to look for, in far fewer passes over the data than one for each."""

    def __init__(self, needles: Iterable[bytes]) -> None:
        self._needles = list(needles)

    def found_in(self, data: bytes) -> list[bytes]:
        if len(data) < _WORTH_THE_CALL:
            return [needle for needle in self._needles if needle in data]
        stretches = self._with_all_bytes_in(data)
        long = [stretch for stretch in stretches if len(stretch) >= _SIEVED_LENGTH]
        sieved = _sieve(data, self._alphabet) if len(long) > _SIEVE_COSTS_PASSES else data
        return [
            needle
            for stretch in stretches
            if contains(sieved if len(stretch) >= _SIEVED_LENGTH else data, stretch)
            for needle in self._by_stretch[stretch]
            if needle == stretch or contains(data, needle)
        ]

    @functools.cached_property
    def _by_stretch(self) -> dict[bytes, list[bytes]]:
        """Needles that share their longest word, as a secret's escaped forms do, share a search."""
        sharing = collections.defaultdict(list)
        for needle in self._needles:
            sharing[max(_WORD.findall(needle), key=len, default=needle)].append(needle)
        return {word if group[1:] else group[0]: group for word, group in sharing.items()}

    @functools.cached_property
    def _by_byte(self) -> list[tuple[int, set[bytes]]]:
        """The stretches that hold each byte, with the byte that most of them hold first."""
        holding = collections.defaultdict(set)
        for stretch in self._by_stretch:
            for byte in set(stretch):
                holding[byte].add(stretch)
        return sorted(holding.items(), key=lambda item: -len(item[1]))

    @functools.cached_property
    def _alphabet(self) -> bytes:
        """A table that translates the bytes of any stretch to 1, and the others to 0."""
        used = dict(self._by_byte)
        return bytes(byte in used for byte in range(256))

    def _with_all_bytes_in(self, data: bytes) -> set[bytes]:
        """Looking for one byte is very fast, and text usually lacks a few that rule out most."""
        left = set(self._by_stretch)
        for byte, stretches in self._by_byte:
            if not left.isdisjoint(stretches) and byte not in data:
                left -= stretches
        return left


def _sieve(data: bytes, alphabet: bytes) -> bytes:
    """The parts of the data that could hold a long needle. Of binary data, little is left."""
    sample, run = data[::_STRIDE].translate(alphabet) + b"\0", b"\1" * (_SIEVED_LENGTH // _STRIDE)
    parts: list[bytes] = []
    end = 0
    while (start := sample.find(run, end)) >= 0:
        if len(parts) > 16 + start * _STRIDE // _BYTES_PER_CANDIDATE:
            return data
        end = sample.index(0, start)
        parts.append(data[max(0, start - 1) * _STRIDE : end * _STRIDE])
    return b"\0".join(parts)


def spans_of(form: bytes, data: bytes) -> Iterator[tuple[int, int]]:
    """Each place where the data has `form`, those that overlap too."""
    start = data.find(form)
    while start >= 0:
        yield start, start + len(form)
        start = data.find(form, start + 1)


def unfinished_from(data: bytes, form: bytes, shortest: int = 1) -> int:
    """Where the data ends in the start of `form`, or its length if it does not."""
    start = data.find(form[:shortest], max(0, len(data) - len(form) + 1))
    while start >= 0 and not form.startswith(data[start:]):
        start = data.find(form[:shortest], start + 1)
    return start if start >= 0 else len(data)
