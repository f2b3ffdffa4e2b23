"""Finding a secret's base64 after line breaks have cut it, as the `base64` command does."""

import bisect
import itertools
import re
from collections.abc import Iterable, Iterator

from job_wrapper.masking.searching import spans_of, unfinished_from

# A line break may be followed by indentation, and both may be escaped as they are in JSON.
_BREAK = rb"((?:\s|\\[rnt]?)+)"
# In lines of twice this length or more, no two breaks fall within a form's two clues.
_LONGEST_CLUE = 20
# Many lines end in a shorter start by chance, and holding those back would delay a live log.
_SHORTEST_HELD = 4


class WrappedBase64:
    def __init__(self, forms: Iterable[bytes]) -> None:
        self._forms = set(forms)
        # The breaks and their indentation make a form longer than it is.
        self._reach = 4 * max(map(len, self._forms), default=0)
        # Each form has two clues, of which a break leaves one whole for the fast search.
        self.clues: dict[bytes, set[bytes]] = {}
        for form in self._forms:
            size = min(len(form) // 2, _LONGEST_CLUE)
            for clue in (form[:size], form[size : 2 * size]):
                self.clues.setdefault(clue, set()).add(form)

    def spans(self, data: bytes, found: Iterable[bytes]) -> Iterator[tuple[int, int]]:
        """Where the forms are, whole or cut. `found` has the clues that are in the data."""
        forms = {form for clue in found for form in self.clues.get(clue, ())}
        if not forms:
            return
        joined = _Joined(data)
        for form in forms:
            # After a backslash, the first letter of a whole form can look like an escape.
            yield from spans_of(form, data)
            for start, end in spans_of(form, joined.text):
                yield joined.position(start), joined.position(end - 1) + 1

    def undecided_from(self, data: bytes, shortest: int = _SHORTEST_HELD) -> int:
        """Where the tail begins that more data could turn into one of the forms."""
        start = max(0, len(data) - self._reach)
        # Every chunk comes here, and this way of joining lines is much faster than `_Joined`.
        rough = data[start:].replace(b"\\n", b"").replace(b"\\r", b"").replace(b"\\t", b"")
        if self._begun_at(rough.translate(None, b" \t\n\v\f\r\\"), shortest) is None:
            return len(data)
        joined = _Joined(data[start:])
        begun = self._begun_at(joined.text, shortest)
        return len(data) if begun is None else start + joined.position(begun)

    def _begun_at(self, text: bytes, shortest: int) -> int | None:
        starts = (unfinished_from(text, form, shortest) for form in self._forms)
        return min((start for start in starts if start < len(text)), default=None)


class _Joined:
    """Some data without its line breaks, and the way back to positions in that data."""

    def __init__(self, data: bytes) -> None:
        parts = re.split(_BREAK, data)
        self.text = b"".join(parts[::2])
        self._ends = list(itertools.accumulate(map(len, parts[::2])))
        self._removed = list(itertools.accumulate(map(len, parts[1::2]), initial=0))

    def position(self, at: int) -> int:
        return at + self._removed[bisect.bisect_right(self._ends, at)]
