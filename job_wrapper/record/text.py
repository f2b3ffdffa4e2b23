"""Making text from a log or a record safe to show."""

import re

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
# Terminals obey these, and XML forbids most of them. Tab and newline are fine.
_UNPRINTABLE = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff\ufffe\uffff]")


def without_colours(text: str) -> str:
    return _COLOUR.sub("", text)


def printable(text: str) -> str:
    return _UNPRINTABLE.sub("\ufffd", text)
