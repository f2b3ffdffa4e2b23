"""The one exception that the command line turns into a message instead of a traceback."""

from collections.abc import Callable

USAGE = 2
INTERNAL = 70
UNDELIVERED = 75

Warn = Callable[[str], object]  # It is told of a fault that does not stop the work.


class Refusal(Exception):
    """We will not or cannot do what was asked. The message names the cause."""

    def __init__(self, message: str, exit_code: int = USAGE) -> None:
        super().__init__(message)
        self.exit_code = exit_code


def missing_extra(needed_by: str, extra: str) -> str:
    """This project is on no package index, where its name would fetch a stranger's package."""
    return (
        f"{needed_by} needs the `{extra}` extra: "
        f"in your clone of job-wrapper, run pip install '.[{extra}]'"
    )
