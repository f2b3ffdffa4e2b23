"""What on-call asks first about a run that failed. The console, CI and the dashboard show it."""

import contextlib
import textwrap
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from job_wrapper.analysis.comparison import compare
from job_wrapper.analysis.regressions import Finding
from job_wrapper.analysis.runs import Run
from job_wrapper.analysis.tracebacks import (
    find_traceback,
    last_words,
    log_lines,
    output_after,
    went_on_from,
)
from job_wrapper.errors import Refusal
from job_wrapper.history import Index, judge_run, last_good_before
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.home import is_run_id
from job_wrapper.record.log import log_tail
from job_wrapper.record.run import RunRecord
from job_wrapper.record.summary import Outcome
from job_wrapper.record.verdict import Status, Verdict
from job_wrapper.reporting.bisect_command import (
    bisect_command,
    bisect_regression,
    command_line,
    flags_to_run_like,
)
from job_wrapper.reporting.comparison import in_brief
from job_wrapper.runner.request import TestResult
from job_wrapper.store.local import shared_uri, undelivered, uri_of
from job_wrapper.units import first_few, format_duration

_SEARCHED_BYTES = 2 << 20
_MOST_NAMES = 10
_MOST_REASONS = 50
_NO_HISTORY = (Refusal, OSError, ValueError)

Labelled = list[tuple[str, str]]


@dataclass(frozen=True)
class Diagnosis:
    """All of it is plain text, since each way of showing it does its own escaping."""

    verdict: Verdict
    title: str
    reasons: list[str]
    facts: Labelled  # the reasons first
    excerpts: Labelled  # to be shown preformatted
    commands: Labelled

    def as_text(self) -> str:
        excerpts = (f"{head}:\n{textwrap.indent(text, '    ')}" for head, text in self.excerpts)
        return "\n\n".join([_aligned(self.facts), *excerpts, _aligned(self.commands)])


@dataclass(frozen=True)
class TestReport:
    """All that the console, JUnit and the CI service say of one test, worked out once."""

    result: TestResult
    failures: list[Diagnosis]  # of each attempt that did not pass
    regressions: list[str]  # of a test that passed, the worst first
    bisect: str | None  # the command that finds the commit behind that one

    @classmethod
    def of(cls, result: TestResult, *, in_a_hurry: bool = False) -> "TestReport":
        """In a hurry, neither the logs nor the history are read."""
        attempts = [*result.attempts]  # a cancel may not have waited for the test's thread
        result, index = replace(result, attempts=attempts), None if in_a_hurry else Index()
        with contextlib.suppress(*_NO_HISTORY):
            if index:
                index.refresh()  # the runner has not done so after a cancel, or if a retry is due
        failures = [
            diagnose(record, attempts[:at], index, reads_log=not in_a_hurry)
            for at, record in enumerate(attempts)
            if not record.verdict.passed
        ]
        steps = []
        with contextlib.suppress(*_NO_HISTORY):
            steps = _regressions(index, attempts[-1]) if index and result.passed else []
        command = bisect_regression(steps[0], flags_to_run_like(attempts[-1])) if steps else None
        return cls(result, failures, [each.sentence() for each in steps], command)

    @property
    def diagnosis(self) -> Diagnosis | None:
        """The diagnosis of the last attempt, if the test did not pass."""
        return self.failures[-1] if self.failures and not self.result.passed else None


def diagnose(
    record: RunRecord,
    earlier: Sequence[RunRecord] = (),
    index: Index | None = None,
    *,
    reads_log: bool = True,
) -> Diagnosis:
    """`earlier` are the attempts before it. With an `index`, it is compared with the last pass."""
    verdict, stage, test = record.verdict, record.failed_stage, record.context.test
    reasons = [each.message for each in verdict.violations[:_MOST_REASONS]] or [verdict.reason]
    if more := len(verdict.violations[_MOST_REASONS:]):
        reasons.append(f"`job-wrapper show` lists {more} more broken limit(s)")
    interrupted = [
        f"{case.name} (after at least {format_duration(case.elapsed_seconds or 0)})"
        for case in record.cases
        if case.is_cut_short
    ]
    finished = [case.name for case in record.cases if case.is_finished]
    failed = [
        f"{case.name} ({textwrap.shorten(case.message, 100)})" if case.message else case.name
        for case in record.cases
        if case.state == "failed"
    ]
    facts = [
        *(("Why", text) for text in reasons),
        *(("Warning", text) for text in record.summary.warnings),
        ("Owner", (test and test.team) or "no team is named"),
        ("Failed", first_few(failed, _MOST_NAMES)),
        ("Finished", first_few(finished, _MOST_NAMES)),
        ("Stopped in" if stage else "Interrupted", first_few(interrupted, _MOST_NAMES)),
        *(("Earlier", f"{past.run_id}: {past.verdict.reason}") for past in earlier),
        ("Files", str(record.folder.path)),
        ("Store", shared_uri(record) or ""),
        ("Undelivered", ", ".join(undelivered(record))),
    ]
    excerpts, commands = _excerpts(record) if reads_log else [], list(_commands(record))
    if index and verdict.status in (Status.FAILED, Status.TIMEOUT):
        with contextlib.suppress(*_NO_HISTORY):
            if (run := Run.of(record)).kind == "test" and (good := last_good_before(index, run)):
                before = RunRecord(index.folder(good.run_id))
                heading = f"Against the last good run, {good.title}"
                excerpts.append((heading, _differences(before, record)))
                if command := _bisect_command(index, good, record):
                    commands.append(("Bisect", command))
    title = f"{record.name}: {verdict.status.value} (exit {verdict.exit_code})"
    return Diagnosis(verdict, title, reasons, [f for f in facts if f[1]], excerpts, commands)


def _commands(record: RunRecord) -> Iterator[tuple[str, str]]:
    context, uri = record.context, shared_uri(record)
    if not record.can_be_rerun:
        return
    if context.parent or _runs_only_if_triggered(record):
        # It cannot run alone, so the whole test is repeated.
        whole = _neighbour(record, context.parent or context.triggered_by)
        if whole and whole.run_id < record.run_id:  # This also ends a cycle in damaged records.
            yield from _commands_of_whole(whole, record)
        return
    if stage := record.failed_stage:
        yield "Resume", _rerun_command(record, "--from", stage.name)
    yield "Rerun", _rerun_command(record)
    if uri and not record.provenance:
        yield "Elsewhere", command_line("rerun", uri)


def _commands_of_whole(whole: RunRecord, part: RunRecord) -> Iterator[tuple[str, str]]:
    """A test resumes at the part's stage, or at an earlier one that did not pass."""
    if _runs_only_if_triggered(whole):
        yield from _commands(whole)
        return
    starts = (s for s in whole.stages if s.run_id == part.run_id or s is whole.failed_stage)
    if stage := next(starts, None):
        yield "Resume", _rerun_command(whole, "--from", stage.name)


def _rerun_command(record: RunRecord, *flags: str) -> str:
    # Whoever reads of a run that came from a store is on another machine than the one with its id.
    uri = record.provenance and shared_uri(record)
    return command_line("rerun", uri or record.run_id, *flags)


def _runs_only_if_triggered(record: RunRecord) -> bool:
    test = record.context.test
    return bool(record.context.triggered_by and test and test.frequency == "disabled")


def _differences(good: RunRecord, record: RunRecord) -> str:
    pair = [
        each.run_id if undelivered(each) else uri_of(each) or each.run_id for each in (good, record)
    ]
    return f"{in_brief(compare(good, record))}\nIn full: {command_line('compare', *pair)}"


def _bisect_command(index: Index, good: Run, record: RunRecord) -> str | None:
    flags, violations = flags_to_run_like(record), record.verdict.violations
    if not (violations and all(each.kind == "regression" for each in violations)):
        return bisect_command(record.name, good.git_commit, record.context.commit, flags)
    # A bisect has no history to judge by, and the step may be older than the last run that passed.
    steps = _regressions(index, record)
    return bisect_regression(steps[0], flags) if steps else None


def _regressions(index: Index, record: RunRecord) -> list[Finding]:
    flagged = (each for each in judge_run(index, Run.of(record)) if each.is_flagged)
    return sorted(flagged, key=Finding.rank)


def _excerpts(record: RunRecord) -> Labelled:
    if record.summary.outcome in (None, Outcome.SUCCESS):
        return []  # if a limit was broken, the log has nothing to say about that
    stage = record.failed_stage
    if stage and (own := _run_of_stage(record, stage.run_id)):
        return _excerpts(own)  # a staged test's own log ends with its teardown
    lines = log_lines(log_tail(record.folder, _SEARCHED_BYTES))
    if stage and stage.run_id:
        prefix = f"[{stage.name}] "
        lines = [line.removeprefix(prefix) for line in lines if line.startswith(prefix)] or lines
    processes = record.snapshot.processes if record.snapshot else ()
    stacks = (each.python_stack or "" for each in processes)
    stack = next((text for text in stacks if text.startswith("Process")), "")
    excerpts = [
        ("Where it was when we stopped it", "\n".join(stack.strip().splitlines()[:30])),
        *_from_the_log(lines, has_exited=record.summary.outcome is Outcome.FAILED),
    ]
    return [(heading, text) for heading, text in excerpts if text]


def _from_the_log(lines: list[str], *, has_exited: bool) -> Labelled:
    """The likelier cause comes first, and a traceback stands alone only if nothing follows it."""
    end = "End of the log", last_words(lines)
    if not (traceback := find_traceback(lines)):
        return [end]
    after = len(output_after(traceback, lines))
    if went_on_from(traceback, lines) or (after and not has_exited):
        return [end, ("An earlier traceback, after which the run went on", traceback)]
    if after:
        return [(f"Traceback, {after:,} line(s) before the end of the output", traceback), end]
    return [("Traceback", traceback)]


def _run_of_stage(record: RunRecord, run_id: str | None) -> RunRecord | None:
    """Return the stage's own run, if it is on this machine with its log."""
    own = _neighbour(record, run_id)
    is_ours = own and record.run_id in (own.context.parent, own.context.triggered_by)
    return own if own and is_ours and own.folder.log_path.exists() else None


def _neighbour(record: RunRecord, run_id: str | None) -> RunRecord | None:
    """Return another run from the same state folder."""
    if run_id and is_run_id(run_id) and run_id != record.run_id:
        with contextlib.suppress(OSError, ValueError):
            return RunRecord(RunFolder(record.folder.path.parent / run_id))
    return None


def _aligned(pairs: Labelled) -> str:
    return "\n".join(f"{label + ':':<13}{' '.join(text.splitlines())}" for label, text in pairs)
