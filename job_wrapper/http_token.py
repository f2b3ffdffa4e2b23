"""What both a suite and `stress` must know of HTTP. Neither may import the other."""

import re


def is_token(text: str) -> bool:
    """Whether it can be a method or a header's name."""
    return bool(re.fullmatch(r"[-!#$%&'*+.^_`|~0-9A-Za-z]+", text))
