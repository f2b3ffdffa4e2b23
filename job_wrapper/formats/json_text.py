"""Parsing JSON that a timeout may have cut off, or that has a key twice."""

import json
import re
from collections.abc import Callable
from typing import Any, NamedTuple

_DEEPEST = 8  # Each level parses the rest of the text again.
_SPACE = re.compile(r"\s*")
_SEPARATOR = re.compile(r"\s*[,:]?\s*")
_HALF_A_TOKEN = re.compile(r"[\w.+\\-]{0,12}\s*")
# fio writes its notes, and the signal that ended it, above its JSON.
_FIO_NOTES = re.compile(r'(?:(?:fio|note): .*\n|\r?\n){1,999}(?=\{\s*"fio version")')

_MakeObject = Callable[[list[tuple[str, Any]]], dict[str, Any]]


class Parsed(NamedTuple):
    value: Any
    is_cut_off: bool
    # Each key that had different values, with its object, which holds the last of them.
    repeats: list[tuple[dict[str, Any], str]]


def parse_json(text: str) -> Parsed:
    """Raises ValueError or RecursionError."""
    repeats: list[tuple[dict[str, Any], str]] = []

    def make_object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if len(members := dict(pairs)) < len(pairs):
            # The values are compared as text, since NaN differs from itself.
            last = {key: repr(value) for key, value in members.items()}
            repeats.extend((members, key) for key, value in pairs if repr(value) != last[key])
        return members

    if notes := _FIO_NOTES.match(text):
        text = text[notes.end() :]
    try:
        return Parsed(json.loads(text, object_pairs_hook=make_object), False, repeats)
    except json.JSONDecodeError as error:
        ran_out = error.msg.startswith("Unterminated") or _HALF_A_TOKEN.fullmatch(text, error.pos)
        start = _after(_SPACE, text, 0)
        if not ran_out or error.msg == "Extra data" or not text.startswith(("{", "["), start):
            raise
    return Parsed(_whole_entries(text, start, 0, make_object), True, repeats)


def _after(pattern: re.Pattern[str], text: str, at: int) -> int:
    match = pattern.match(text, at)
    return match.end() if match else at


def _whole_entries(text: str, start: int, depth: int, make_object: _MakeObject) -> Any:
    """What is whole of the unfinished object or list that opens at `start`."""
    decode = json.JSONDecoder(object_pairs_hook=make_object).raw_decode
    tokens, at = [], _after(_SPACE, text, start + 1)
    while True:
        try:
            token, end = decode(text, at)
        except json.JSONDecodeError:
            break
        # The 12 at the very end may be the start of 1234 or of 12e-9.
        if isinstance(token, int | float) and _HALF_A_TOKEN.fullmatch(text, end):
            break
        tokens.append(token)
        at = _after(_SEPARATOR, text, end)
    if text[start] == "[":
        # Half of a list of numbers has another median, and an entry may yet name its unit.
        return [token for token in tokens if isinstance(token, dict)]
    pairs = list(zip(tokens[::2], tokens[1::2], strict=False))
    if depth:
        pairs = [(key, value) for key, value in pairs if isinstance(value, dict | list)]
    is_inside = len(tokens) % 2 and text.startswith(("{", "["), at) and depth < _DEEPEST
    if is_inside and (inner := _whole_entries(text, at, depth + 1, make_object)):
        pairs.append((tokens[-1], inner))
    return make_object(pairs)
