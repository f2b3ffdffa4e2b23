"""The one exception that the server turns into an answer."""


class Problem(Exception):
    """We will not or cannot answer. The message names the cause."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


def unknown_test(name: str) -> Problem:
    return Problem(404, f"no test named {name[:200]!r} has a run on record")
