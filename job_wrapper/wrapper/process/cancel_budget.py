"""The time that a cancel may take, and each step's share of it."""

import contextlib
import math
import time
from collections.abc import Iterator

from job_wrapper.wrapper.plan import Plan

# Buildkite kills a cancelled command after about 9 s, so we promise 8.
_SECONDS = 7.5
_SECONDS_AFTER_A_SECOND_SIGNAL = 2.5


class Leave:
    """The seconds of the budget that each step must leave for later ones, in order of time."""

    # These are the wrapper's steps.
    AFTER_ANNOUNCING = 7.0
    AFTER_PROBING = 6.0
    AFTER_CHECKS = 5.0
    AFTER_GIVING_UP = 5.0
    AFTER_GRACE = 2.4
    AFTER_COPIES = 2.2
    AFTER_LAST_CASE = 2.0
    AFTER_PROMETHEUS = 1.9
    AFTER_LOG = 1.6
    AFTER_KILL = 1.5
    AFTER_FILE_UPLOADS = 1.1
    AFTER_SUMMARY_UPLOAD = 0.4
    AFTER_CONSOLE = 0.35
    AFTER_SUMMARY_LINE = 0.1

    # These are the runner's. Its wrappers may use the whole budget, so the last two run over.
    AFTER_STARTING_A_STAGE = 3.5
    AFTER_STAGES = 3.0
    AFTER_REVIEW = 2.0
    AFTER_STARTING_TO_PUBLISH = 0.5
    AFTER_TEARDOWN = 0.3
    AFTER_PUBLISHED_FILES = 0.3
    AFTER_RELAYED_OUTPUT = 0.2
    AFTER_VERDICTS = -0.7
    # The report keeps to the clock by itself, and is abandoned only if it hangs.
    AFTER_REPORT = -2.5


class Allow:
    """The seconds that a step of the runner gets, wherever in the budget it comes."""

    # A platform may keep a stopped job in its queue, and end it only when its turn comes.
    A_QUEUED_JOB = 3.0
    # Most stages stop sooner than this, and the final record is then the only one.
    A_STAGE_BEFORE_AN_EARLY_RECORD = 0.5
    # The verdicts are printed even if the budget is spent.
    PRINTING = 0.4
    # This is for whoever waits for a whole `test` command with the default grace period.
    A_COMMAND = _SECONDS - Leave.AFTER_REPORT


def extension_for(grace: float | None) -> float:
    """The budget holds the default grace period. A longer one adds the difference."""
    return max(0.0, (grace or 0) - Plan.grace)


class CancelClock:
    """Says when a cancelled process must have exited. Until a cancel, that is never."""

    def __init__(self) -> None:
        self.began = self._hurried_until = math.inf
        self._extensions: list[float] = []
        self._extension_used = 0.0

    def start(self) -> None:
        self.began = time.monotonic()

    def hurry(self) -> None:
        if not self.is_hurried:
            self._hurried_until = time.monotonic() + _SECONDS_AFTER_A_SECOND_SIGNAL

    @property
    def is_hurried(self) -> bool:
        return self._hurried_until < math.inf

    @property
    def must_exit_by(self) -> float:
        extension = max([*self._extensions, self._extension_used])
        return min(self.began + _SECONDS + extension, self._hurried_until)

    @contextlib.contextmanager
    def honouring(self, grace: float | None) -> Iterator[None]:
        """Inside, a cancel has time for this grace period. What it does not use is given back."""
        self._extensions.append(extension := extension_for(grace))
        try:
            yield
        finally:
            used = min(extension, time.monotonic() - self.began)
            self._extension_used = max(self._extension_used, used)
            self._extensions.remove(extension)
