"""A case of a run. Every run loads this, and few need the record's other parts."""

import re
from dataclasses import dataclass, field, replace
from typing import Any

from job_wrapper.record.summary import known_fields

NOT_KEPT = "(not kept)"


@dataclass
class Case:
    """One benchmark that the workload printed, or one stage of a staged test."""

    name: str
    state: str = "running"  # then "finished" or "interrupted"; from JUnit, "failed" or "skipped"
    metrics: dict[str, Any] = field(default_factory=dict)
    started_at: str | None = None
    elapsed_seconds: float | None = None
    unparsed: str | None = None  # the text of a result that was no mapping
    message: str | None = None  # why a JUnit test failed or was skipped
    late: bool = False  # an ingested log printed it after the run's summary
    cut_by_deadline: bool = False  # our own time limit ended the run while it ran
    stands_for_more: bool = False  # it is no case, and says in `unparsed` why some are missing
    may_repeat: bool = False  # what it stands for may have names that were also reported elsewhere

    @classmethod
    def not_kept(cls, why: str, *, may_repeat: bool = False) -> "Case":
        """An entry for the list of cases, which says that the list is not whole."""
        return cls(NOT_KEPT, "finished", unparsed=why, stands_for_more=True, may_repeat=may_repeat)

    @classmethod
    def from_json(cls, row: dict[str, Any]) -> "Case":
        """Read a row without pydantic, for completing the record of a wrapper that was killed."""
        known = known_fields(cls, row)
        known["name"] = str(row.get("name"))
        known["metrics"] = row["metrics"] if isinstance(row.get("metrics"), dict) else {}
        return cls(**known)

    @property
    def is_finished(self) -> bool:
        return self.state == "finished"

    @property
    def is_cut_short(self) -> bool:
        """Whether it began and has not reported."""
        return self.state not in ("finished", "failed", "skipped")

    def ended(self) -> "Case":
        """The case as it stands once the run is over."""
        return replace(self, state="interrupted") if self.state == "running" else self

    def as_json(self) -> dict[str, Any]:
        rare = ("unparsed", "message", "late", "cut_by_deadline", "stands_for_more", "may_repeat")
        values = vars(self).items()
        return {
            key: value for key, value in values if key not in rare or value not in (None, False)
        }


def check_case_pattern(pattern: str) -> str:
    """Raises ValueError unless a user's pattern can find a case's name."""
    try:
        groups = re.compile(pattern).groupindex
    except (re.error, OverflowError, RecursionError) as error:
        raise ValueError(f"{pattern[:200]!r} is not a regular expression: {error}") from None
    if "name" not in groups:
        raise ValueError(f"{pattern[:200]!r} needs a group for the case's name: (?P<name>...)")
    return pattern
