"""A moment on the monotonic clock by which work must end. A cancel may bring it forward."""

import math
import time
from collections.abc import Callable

Deadline = Callable[[], float]


def no_deadline() -> float:
    return math.inf


def within(seconds: float, deadline: Deadline) -> Deadline:
    """The deadline, or that many seconds from now if that is sooner."""
    end = time.monotonic() + seconds
    return lambda: min(end, deadline())
