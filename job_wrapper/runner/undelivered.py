"""What the store lacks of a test's runs."""

from dataclasses import dataclass

from job_wrapper.runner.request import TestResult
from job_wrapper.store.local import undelivered
from job_wrapper.units import first_few

_MOST_NAMES = 4


@dataclass(frozen=True)
class Undelivered:
    """The files of one attempt that have not arrived."""

    run_id: str
    names: list[str]
    can_be_sent: bool  # An incomplete artifact cannot, and nor can a file on a job's machine.

    def __str__(self) -> str:
        purpose, verb = ("To send the rest", "upload") if self.can_be_sent else ("For why", "show")
        return (
            f"The store lacks {first_few(self.names, _MOST_NAMES)}. "
            f"{purpose}: job-wrapper {verb} {self.run_id}"
        )


def undelivered_of(result: TestResult) -> list[Undelivered]:
    found = []
    for attempt in result.attempts:
        pending = undelivered(attempt)
        if names := sorted({*pending, *attempt.summary.undelivered}):
            found.append(Undelivered(attempt.run_id, names, bool(pending)))
    return found
