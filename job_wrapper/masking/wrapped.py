"""Finding a secret's base64 after line breaks have cut it, as the `base64` command does."""

import re
from collections.abc import Iterable, Iterator

# A line break may be followed by indentation, or be escaped as it is in JSON.
_BREAK = rb"(?:\s|\\[rn]?)"
# Encoders write lines of 60 characters or more, so no two breaks fall within two such clues.
_LONGEST_CLUE = 24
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
        """`found` has the clues that are in the data."""
        for form in {form for clue in found for form in self.clues.get(clue, ())}:
            pattern = (_BREAK + b"*").join(re.escape(bytes([byte])) for byte in form)
            yield from (match.span() for match in re.finditer(pattern, data))

    def undecided_from(self, data: bytes) -> int:
        """Where the tail begins that more data could turn into one of the forms."""
        start = max(0, len(data) - self._reach)
        tail = re.sub(_BREAK, b"", data[start:])
        begun = [
            at
            for form in self._forms
            if (at := unfinished_from(tail, form, _SHORTEST_HELD)) < len(tail)
        ]
        if not begun:
            return len(data)
        kept = [match for match in re.finditer(_BREAK + b"|(.)", data[start:]) if match[1]]
        return start + kept[min(begun)].start()


def unfinished_from(data: bytes, form: bytes, shortest: int = 1) -> int:
    """Where the data ends in the start of `form`, or its length if it does not."""
    start = data.find(form[:shortest], max(0, len(data) - len(form) + 1))
    while start >= 0 and not form.startswith(data[start:]):
        start = data.find(form[:shortest], start + 1)
    return start if start >= 0 else len(data)
