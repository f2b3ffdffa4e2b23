"""The verdict on one attempt at a suite's test: whether it passed, and if not, whose fault."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, Literal

from job_wrapper.record.codes import Code, Status, code_of_outcome, status_of
from job_wrapper.record.summary import Summary

__all__ = ["Code", "Status", "Verdict", "Violation"]


@dataclass(frozen=True)
class Violation:
    """One metric that broke its limit, regressed, or could not be shown not to."""

    message: str
    metric: str | None = None  # None in a record of format 1 or 2, which kept only the message
    kind: Literal["limit", "regression"] = "limit"
    value: float | None = None  # None if it is missing or no number
    min: float | None = None
    max: float | None = None


@dataclass(frozen=True)
class Verdict:
    status: Status
    exit_code: int
    reason: str = ""
    violations: Sequence[Violation] = ()

    @classmethod
    def of(cls, code: int, reason: str, violations: Sequence[Violation] = ()) -> "Verdict":
        return cls(status_of(code), int(code), reason, violations)

    @classmethod
    def of_outcome(cls, summary: Summary, timeout_is_a_pass: bool) -> "Verdict":
        """What the outcome alone implies. A run without one has not passed."""
        is_soaked = timeout_is_a_pass and summary.hit_our_deadline
        reason = "It ran until its time limit, as it should." if is_soaked else summary.reason
        return cls.of(code_of_outcome(summary, timeout_is_a_pass), reason)

    @staticmethod
    def fields_of(stored: Any) -> Any:
        """The inverse of `as_json`, before its types are checked."""
        if not (isinstance(stored, dict) and isinstance(stored.get("violations"), list)):
            return stored
        messages = [{"message": text} for text in stored["violations"]]
        return stored | {"violations": stored.get("violation_details", messages)}

    def as_json(self) -> dict[str, Any]:
        return vars(self) | {
            "violations": [each.message for each in self.violations],
            "violation_details": [vars(each) for each in self.violations],
        }

    def reworded(self, change: Callable[[str], str]) -> "Verdict":
        """The verdict with each sentence changed, as to mask it or to name a stage in it."""
        violations = [replace(each, message=change(each.message)) for each in self.violations]
        return replace(self, reason=change(self.reason), violations=violations)

    @property
    def ran_through(self) -> bool:
        """Whether the run's numbers are whole, even if they broke a limit."""
        return self.passed or self.exit_code == Code.LIMIT_BROKEN

    @property
    def passed(self) -> bool:
        return self.status in (Status.PASSED, Status.FLAKY)

    @property
    def is_infrastructure(self) -> bool:
        return self.status in (Status.INFRA_ERROR, Status.INFRA_TIMEOUT)
