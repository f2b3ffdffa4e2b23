"""A run in one row: what lists, states and baselines need to know of its record."""

import math
import re
import time
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, fields, replace
from operator import attrgetter
from typing import Any, NamedTuple

from job_wrapper.analysis.levels import error_of_median
from job_wrapper.record.context import Context, Purpose
from job_wrapper.record.metric import Metric
from job_wrapper.record.metric_units import Direction
from job_wrapper.record.run import DURATION, RUNNING, RunRecord
from job_wrapper.record.summary import timestamp
from job_wrapper.record.text import printable
from job_wrapper.record.verdict import Code, Status, Verdict
from job_wrapper.units import finite, format_size

DATED = "2 "  # how the position of a run with a date starts; the date follows
DEFAULT_LINE = ""
USUAL_DEFAULT_BRANCHES = ("main", "master", "trunk")
UNJUDGED = "unjudged"  # the status of a suite's run that got to its end and has no verdict
PASSES = (Status.PASSED.value, Status.FLAKY.value)
FAILURES = (Status.FAILED.value, Status.TIMEOUT.value)
STATUSES = (*(status.value for status in Status), RUNNING, UNJUDGED)

# Below this, a run's or a stage's own duration is mostly the start of its interpreter.
_SHORTEST_JUDGED_SECONDS = 10
_CLOCK_SLACK_SECONDS = 60
_FURTHEST_AHEAD_SECONDS = 400 * 86400
_BEFORE_DETAILS = "; "  # in an environment, before what records of formats 1 and 2 do not say
_VERSION = re.compile(r"(?:[a-z]+-?)?(\d{1,9}(?:\.\d{1,9})+)[-.]?((?:a|b|rc|dev|pre)?)(.*)")


class Number(NamedTuple):
    """What history keeps of one metric of one run."""

    value: float
    better: Direction | None = None
    unit: str | None = None
    threshold: float | None = None
    error: float | None = None  # the standard error of the value, from its samples
    floor: float | None = None  # a smaller value is not judged

    @property
    def is_judged(self) -> bool:
        return bool(self.better) and (self.floor is None or self.value >= self.floor)


Numbers = dict[str, Number]  # by metric


@dataclass(slots=True)  # With this many fields, slots make a run three times as quick to build.
class Run:
    """A run's row in the index. `RunRecord` is its whole folder."""

    run_id: str
    name: str
    position: str  # sorts runs from old to new, dated or not; not for showing
    kind: str  # "test"; or "stage", "ab" (its result) or "bisect", which count towards nothing
    status: str  # one of STATUSES
    outcome: str | None
    exit_code: int | None  # the verdict's, for a suite's run
    reason: str
    started_at: str | None  # a results file has no date
    finished_at: str | None
    seconds: float | None  # the workload's
    label: str | None
    team: str | None
    stable: bool
    smoke: bool
    backend: str | None
    environment: str  # in words; runs of one name and environment are comparable
    git_commit: str | None
    attempt: int | None
    parent: str | None  # of a stage
    ingested_from: str | None  # a file, folder or URI
    uri: str | None  # in a store, which has the files that this machine may lack
    rerun_of: str | None
    branch: str | None = None
    pull_request: str | None = None
    is_dirty: bool = False  # it ran uncommitted code, and so changes no state or baseline
    time_limit: float | None = None  # None also where reaching it is a pass
    line: str = DEFAULT_LINE  # the history that it adds to: its branch's, or the default one
    base: str = DEFAULT_LINE  # the line that its own goes on from
    build: str | None = None  # shared by the copies and retries in one CI build
    only_regressed: bool = False  # it failed by regressions, and by nothing else
    reused_stages: str = ""  # one name a line
    has_details: bool = False  # its environment would name a GPU or a CPU quota
    invocation: str | None = None

    @classmethod
    def of(cls, record: RunRecord, uri: str | None = None, verdict: Verdict | None = None) -> "Run":
        """`verdict` stands in for one that the record lacks."""
        summary, context, came = record.summary, record.context, record.provenance
        if summary.branch and not context.branch:  # a store may lack the context
            context = replace(context, branch=summary.branch, pull_request=summary.pull_request)
        test, status = context.test, verdict.status.value if verdict else record.status
        verdict = verdict or record.stored_verdict
        label, order = (_text(came.label), _text(came.order)) if came else (None, None)
        broken = {(v.kind, v.value is not None) for v in verdict.violations} if verdict else set()
        limits = context.limits
        return cls(
            run_id=record.run_id,
            name=printable(summary.name),
            position=f"{_place(_text(summary.started_at), label, order)} {record.run_id}",
            kind=_kind(record),
            status=status,
            outcome=summary.outcome.value if summary.outcome else None,
            exit_code=_small_number(verdict.exit_code if verdict else None),
            reason=printable((verdict.reason if verdict else "") or summary.reason),
            started_at=_text(summary.started_at),
            finished_at=_text(summary.finished_at),
            seconds=finite(summary.workload_time_taken),
            label=label,
            team=_text(test.team if test else None),
            stable=not test or test.is_stable,
            smoke=record.is_smoke,
            backend=_text(context.backend.name if context.backend else None),
            environment=_environment(record),
            git_commit=_text(context.commit),
            attempt=_small_number(_attempt(context)),
            parent=_text(context.parent),
            ingested_from=_text(came.source if came else None),
            uri=_text(uri or (came.source if came and came.kind == "bucket" else None)),
            rerun_of=_text(context.rerun_of),
            branch=_text(context.branch),
            pull_request=_text(context.pull_request),
            is_dirty=bool(context.is_dirty),
            time_limit=None if limits.timeout_is_a_pass else finite(limits.timeout),
            line=_own_line(context),
            base=_line_of(context.base_branch, context),
            build=_build(context),
            only_regressed=broken == {("regression", True)},
            reused_stages="\n".join(printable(s.name) for s in record.stages if s.reused_from),
            has_details=context.cpu.usable is not None,
            invocation=_text(context.invocation),
        )

    @property
    def passed(self) -> bool:
        return self.status in PASSES

    @property
    def failed(self) -> bool:
        return self.status in FAILURES

    @property
    def ran_through(self) -> bool:
        """Whether its numbers are whole, even if they broke a limit."""
        return self.passed or self.status == UNJUDGED or self.exit_code == Code.LIMIT_BROKEN

    @property
    def is_plain(self) -> bool:
        """Whether `run` made it, which checks none of a suite's limits."""
        is_imported = self.label or (self.ingested_from and not self.uri)
        return self.backend is None and self.exit_code is None and not is_imported

    @property
    def is_in_buildkite(self) -> bool:
        return (self.build or "").startswith("buildkite ")

    @property
    def title(self) -> str:
        return self.label or self.run_id

    def is_like(self, other: "Run") -> bool:
        """Whether it ran on the other's hardware, as far as the other's record describes that."""
        if other.has_details:
            return self.environment == other.environment
        return _parts(other.environment) <= _parts(self.environment)


COLUMNS = tuple(field.name for field in fields(Run))
values_of = attrgetter(*COLUMNS)  # gives a run's row


def fields_of(value: object) -> dict[str, Any]:
    """The fields by name. `vars` cannot give them, since a run has slots."""
    return {key: getattr(value, key) for key in COLUMNS} if isinstance(value, Run) else vars(value)


def place_no_later_than(runs: Iterable[Run], arrival: float) -> None:
    """No run began after its record was stored. One that says so had a clock that is ahead."""
    impossible = DATED + timestamp(arrival + _CLOCK_SLACK_SECONDS)
    # An archive may give its files a time long ago, which says nothing about a run in the past.
    far, now = DATED + timestamp(arrival + _FURTHEST_AHEAD_SECONDS), DATED + timestamp(time.time())
    for run in runs:
        if run.position > impossible and not far < run.position < now:
            run.position = f"{DATED}{timestamp(arrival)} {run.run_id}"


def rebuilds(commits: Iterable[str | None]) -> Iterator[bool]:
    """Whether the branch had already moved on from each build's commit, oldest first."""
    seen, newest = set(), None
    for commit in commits:
        if commit and commit not in seen:
            seen.add(newest := commit)
        yield bool(commit) and commit != newest


def without_details(environment: str) -> str:
    """The environment as a record of format 1 or 2 would give it for the same machine."""
    return environment.partition(_BEFORE_DETAILS)[0]


def numbers_of(record: RunRecord, metrics: Iterable[Metric] | None = None) -> Numbers:
    """The numbers that the run measured, or the given metrics of its stages."""
    durations = {DURATION, *(f"{stage.name}.seconds" for stage in record.stages)}
    return {
        each.name: Number(
            each.value,
            each.better,
            each.unit,
            each.threshold,
            error_of_median(each.samples),
            _SHORTEST_JUDGED_SECONDS if each.name in durations else None,
        )
        for each in (record.metrics if metrics is None else metrics)
    }


def _kind(record: RunRecord) -> str:
    context = record.context
    if context.parent:
        return "stage"
    if context.purpose is Purpose.TEST:
        return "test"
    return "ab" if context.purpose is Purpose.AB and record.paired else "bisect"


def _place(started_at: str | None, label: str | None, order: str | None) -> str:
    """Undated runs come first: by version, or failing that in the order of their ingestion."""
    if started_at:
        return f"{DATED}{started_at}"
    if version := _VERSION.fullmatch((label or "").lower()):
        numbers = ".".join(number.zfill(9) for number in version[1].split("."))
        rest = re.sub(r"\d+", lambda digits: digits[0].zfill(9), version[3])
        return f"0 {numbers} {version[2] or '~'}{rest} {order}"  # 2.0rc1 is before 2.0
    return f"1 {order}"


def _line_of(branch: str | None, context: Context) -> str:
    defaults = (context.default_branch,) if context.default_branch else USUAL_DEFAULT_BRANCHES
    return DEFAULT_LINE if not branch or branch in defaults else printable(branch)


def _own_line(context: Context) -> str:
    """A pull request from a fork may come from a branch with the name of one of ours."""
    line = _line_of(context.branch, context)
    if context.pull_request and line in (DEFAULT_LINE, context.base_branch):
        return printable(f"pull/{context.pull_request}")
    return line


def _attempt(context: Context) -> int | None:
    """A job that is run again retries its tests, and is no further copy of them."""
    again = finite(context.ci.attempt) if context.ci else None
    return context.attempt + int(again) - 1 if context.attempt and again else context.attempt


def _build(context: Context) -> str | None:
    if not ((ci := context.ci) and (ci.build or ci.url)):
        return None
    # GitLab's URL is that of one job, so a number is preferred.
    parts = ci.service, ci.pipeline, ci.build or ci.url, (context.commit or "")[:12]
    return printable(" ".join(filter(None, parts)))


def _environment(record: RunRecord) -> str:
    context = record.context
    cpu, gpu, memory = context.cpu, context.gpu, finite(context.memory.total_bytes)
    parts = (
        context.backend and context.backend.name,
        context.test and context.test.compute_file,
        cpu.model,
        cpu.count and f"{cpu.count} CPUs",
        memory and memory >= 1 and _memory_range(memory),
        record.is_smoke and "smoke",
    )
    details = (
        cpu.usable not in (None, cpu.count) and f"{cpu.usable} usable CPUs",
        gpu and gpu.model and f"{gpu.count or 1} x {gpu.model}",
    )
    words, more = (", ".join(str(part) for part in each if part) for each in (parts, details))
    return printable(f"{words}{_BEFORE_DETAILS}{more}" if more else words)


def _parts(environment: str) -> set[str]:
    return set(filter(None, re.split("[,;] ", environment)))


def _memory_range(total_bytes: float) -> str:
    """Machines of one type report slightly different totals, so round to a power of two."""
    least = 2 ** (round(math.log2(total_bytes)) - 0.5)
    return f"{format_size(least)} to {format_size(2 * least)}"


def _text(value: str | None) -> str | None:
    """SQLite refuses text that is not valid Unicode."""
    return printable(value) if value else None


def _small_number(value: int | None) -> int | None:
    """SQLite refuses an integer past 64 bits."""
    return value if value is not None and abs(value) < 1 << 31 else None
