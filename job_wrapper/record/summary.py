"""The summary: one line of JSON that says how a run ended."""

import fnmatch
import itertools
import json
import re
import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields
from enum import Enum
from typing import Any, ClassVar

from job_wrapper.record import layout

# `run` leaves a copy of the summary in the working directory, where Ray's tooling looks for it.
OUTPUT_FILE = layout.SUMMARY
SCHEMA_VERSION = 1
MAX_BYTES = 4000
TIMEOUT_CODE = 124
LINE_START = "### JSON |"
LINE = r"### JSON \|([^|]*)\| ###"  # the pattern with which log readers find a summary

_MOST_MEASUREMENTS = MAX_BYTES // len('"a":0.0,')
_BYTES_KEPT_FOR_MEASUREMENTS = 1000
# A part of one of these would be untrue, so one that does not fit is null.
_WHOLE_OR_NULL = ("build_url", "uri", "team", "branch", "pull_request", "commit")


class Outcome(str, Enum):
    SUCCESS = "success"
    FAILED = "failed"
    TIMEOUT = "timeout"
    STALLED = "stalled"
    CRASHED = "crashed"
    OUT_OF_MEMORY = "out_of_memory"
    CANCELLED = "cancelled"
    PREPARE_FAILED = "prepare_failed"
    PREPARE_TIMEOUT = "prepare_timeout"
    NOT_STARTED = "not_started"
    LOST = "lost"


def timestamp(unix_time: float) -> str:
    """RFC 3339 in UTC, to the millisecond."""
    whole = time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(unix_time))
    return f"{whole}.{int(unix_time % 1 * 1000):03d}Z"


def _nothing_measured() -> dict[str, float | None]:
    return {"cpu_seconds": None, "peak_memory_bytes": None}


@dataclass
class Summary:
    """docs/record.md defines each field. `outcome` is None while the run is under way.

    The flags and counts are None only for an ingested run whose source does not give them.
    """

    # This has RunRecord check the fields of an instance, which pydantic would take on trust.
    __pydantic_config__: ClassVar = {"revalidate_instances": "always"}

    run_id: str
    name: str
    started_at: str | None  # None for an ingested run whose source has no date
    schema_version: int = SCHEMA_VERSION
    outcome: Outcome | None = None
    reason: str = "The run is under way."
    return_code: int | None = None
    signal: str | None = None
    deadline_hit: bool | None = False
    leaked_processes: int | None = 0
    finished_at: str | None = None
    prepare_return_codes: list[int] = field(default_factory=list)
    last_prepare_time_taken: float | None = None
    workload_time_taken: float | None = None
    total_time_taken: float | None = None
    resources: dict[str, float | None] = field(default_factory=_nothing_measured)
    collected_metrics: bool | None = False
    uploaded_results: bool | None = False
    uploaded_metrics: bool | None = False
    uploaded_artifact: bool | None = False
    undelivered: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    status: str | None = None
    exit_code: int | None = None
    commit: str | None = None
    branch: str | None = None
    pull_request: str | None = None
    build_url: str | None = None
    team: str | None = None
    uri: str | None = None
    # These are None until the run has been measured, and in records of formats 1 and 2.
    measurements: dict[str, float] | None = None
    measurements_omitted: int | None = None

    @classmethod
    def from_json(cls, text: str | bytes) -> "Summary":
        """Raises ValueError if the text is not a summary that this version can read."""
        try:
            stored = json.loads(text, parse_constant=lambda _: None)
        except RecursionError:
            raise ValueError("it is nested too deeply") from None
        return cls.from_values(stored)

    @classmethod
    def from_values(cls, stored: Any) -> "Summary":
        if not isinstance(stored, dict) or not {"run_id", "name", "started_at"} <= stored.keys():
            raise ValueError("it is not a job-wrapper summary")
        if (version := stored.get("schema_version")) != SCHEMA_VERSION:
            raise ValueError(f"its schema_version is {version}; upgrade job-wrapper to read it")
        summary = cls(**known_fields(cls, stored))
        summary.outcome = Outcome(summary.outcome) if summary.outcome else None
        return summary

    @property
    def hit_our_deadline(self) -> bool:
        """An ingested summary does not say whose deadline it was, and is taken to mean ours."""
        return self.outcome is Outcome.TIMEOUT and self.deadline_hit is not False

    def set_measurements(self, values: Mapping[str, float], limited: Sequence[str]) -> None:
        """Keep as many as could fit, and first those that a name or glob in `limited` covers."""
        globs = re.compile("|".join(map(fnmatch.translate, limited)) or "(?!)")
        named = (name for name in limited if name in values)
        ordered = dict.fromkeys(itertools.chain(named, filter(globs.match, values), values))
        kept = itertools.islice(ordered, _MOST_MEASUREMENTS)
        self.measurements = {name: values[name] for name in kept}
        self.measurements_omitted = len(values) - len(self.measurements)

    def to_json(self) -> str:
        """One line of ASCII within MAX_BYTES. No number is ever shortened to fit."""
        values = dict(sorted(vars(self).items()))
        values["resources"] = dict(sorted(self.resources.items()))
        values["reason"] = _shorten(self.reason, 900)
        values["warnings"] = warnings = [_shorten(text, 300) for text in self.warnings]
        wanted = self.measurements or {}
        if wanted:
            values["measurements"] = {}
            values["measurements_omitted"] = (self.measurements_omitted or 0) + len(wanted)

        def room() -> int:
            return MAX_BYTES - len(_encode(values))

        spare = min(len(_encode(wanted)), _BYTES_KEPT_FOR_MEASUREMENTS) if warnings[1:] else 0
        while warnings and room() < (spare if warnings[1:] else 0):
            warnings.pop()
        for key in _WHOLE_OR_NULL:
            if (left := room()) >= 0:
                break
            values[key] = None
        for name, value in wanted.items():
            # The braces stand in for a comma.
            if (size := len(_encode({name: value})) - 1) <= left:
                values["measurements"][name], left = value, left - size
                values["measurements_omitted"] -= 1
        return _encode(values)

    def to_line(self) -> str:
        """The form that log readers search for."""
        return f"{LINE_START}{self.to_json()}| ###"


def known_fields(kind: Any, stored: dict[str, Any]) -> dict[str, Any]:
    """The values for which the dataclass has a field. A newer version may have stored more."""
    return {each.name: stored[each.name] for each in fields(kind) if each.name in stored}


def fit_name(name: str) -> str:
    """A name as the summary can hold it."""
    return _shorten(name, 1000)


def _encode(value: Any) -> str:
    # Readers take the summary to end at the first bar.
    return json.dumps(value, separators=(",", ":")).replace("|", "\\u007c")


def _shorten(text: str, encoded_bytes: int) -> str:
    if len(_encode(text)) <= encoded_bytes:
        return text
    text = text[:encoded_bytes]
    while (excess := len(_encode(text + "...")) - encoded_bytes) > 0:
        text = text[: -max(1, excess // 12)]  # one character takes at most 12 bytes
    return text + "..."
