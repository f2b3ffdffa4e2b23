"""What stands for a secret inside the name of a test, a case or a metric."""

import functools
import re

ALIAS = re.compile(r"\*\*\*[0-9a-f]{8}")
_ROUNDS = 100_000


@functools.cache
def alias_of(secret: bytes) -> str:
    """An alias is the same on every machine, so its hash has no key, and is slow to deter guesses.

    Stored names hold aliases, so a change here would break their history in two.
    """
    import hashlib  # few runs get here, and loading it would slow the start of all

    return "***" + hashlib.pbkdf2_hmac("sha256", secret, b"job-wrapper alias", _ROUNDS, 4).hex()
