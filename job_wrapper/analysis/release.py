"""Whether a commit can ship, from its tests' results. docs/release.md gives the rules."""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

from job_wrapper.analysis.changes import Progress, progress_since
from job_wrapper.analysis.regressions import Acceptance, Finding
from job_wrapper.analysis.runs import Numbers, Run
from job_wrapper.analysis.states import REMEMBERED, Result, deciding, standing_failures, state_of
from job_wrapper.analysis.versions import (
    Version,
    at_nearest_ancestor,
    has_a_say,
    of_branch,
    version_of,
)
from job_wrapper.record.run import RUNNING
from job_wrapper.record.summary import timestamp
from job_wrapper.record.verdict import Code, Status
from job_wrapper.suite import Test
from job_wrapper.units import format_duration

Readiness = Literal["ready", "incomplete", "blocked"]
Condition = Literal["passed", "failed", "regressed", "suspect", "missing"]

EXIT_CODES: dict[Readiness, int] = {
    "ready": Code.PASSED,
    "incomplete": Code.RESULTS_UNOBTAINABLE,
    "blocked": Code.LIMIT_BROKEN,
}
WORDS = ("failed", "regressed", "suspect", "missing", "waived", "unstable", "passed")
_NEAR_THE_LIMIT = 0.8
_RUN_EVERY_DAY = ("nightly", "multi")


@dataclass(frozen=True)
class Question:
    version: Version
    now: float
    branch: str | None = None  # None for the default one
    max_age: float | None = None  # of an ancestor's result that may stand, in seconds
    since: Version | None = None


@dataclass(frozen=True)
class Waiver:
    """A person's word that a test's known failure does not block a release for a while."""

    id: str
    test: str
    reason: str
    who: str
    made_at: str
    until: str  # RFC 3339 in UTC, like `made_at`
    branch: str | None = None  # None for every branch
    # The waivers that this one ends. They are named, so that no clock decides which is the newer.
    replaces: tuple[str, ...] = ()
    is_shared: bool = False  # it is in a store, and not only on this machine

    def sentence(self) -> str:
        scope = f" on {self.branch}" if self.branch else ""
        until = f"{self.until[:16].replace('T', ' ')} UTC"
        return f"Waived{scope} by {self.who} until {until}: {self.reason}"


@dataclass(frozen=True)
class Evidence:
    """What is on record of one test. The functions look up what only a few of its runs need."""

    test: Test  # in its full form
    name: str  # as its runs have it, with any secret masked
    triggered_by: str | None  # the selected test that starts it, if it is not selected itself
    line: str  # that of the branch that is asked about
    results: Sequence[Result]  # of the full form and of committed code, newest first
    waivers: Sequence[Waiver]  # those in force
    acceptances: Sequence[Acceptance]
    stage_runs: Sequence[Run]
    recent_runs: Callable[[], Sequence[Run]]  # whether or not they count, newest first
    regressions_at: Callable[[Run], list[Finding]]
    numbers_of: Callable[[Result], Numbers]

    @cached_property
    def judged(self) -> list[Result]:
        """The results that are a pass or a failure."""
        return [each for each in self.results if each.passed or each.failed]


@dataclass(frozen=True)
class TestAnswer:
    name: str
    team: str | None
    stable: bool
    triggered_by: str | None
    condition: Condition
    effect: Readiness  # the best answer that this test allows
    cause: str  # empty if it passed
    run: Run | None  # the one that decides
    backend: str | None  # where it last ran, if the suite says otherwise
    regressions: list[Finding]
    waiver: Waiver | None  # also if there is nothing to waive
    flaky: str | None
    near_limit: str | None
    notes: list[str]
    progress: Progress | None

    @property
    def word(self) -> str:
        """The one of WORDS that it is counted under."""
        if self.effect != "ready" or self.condition == "passed":
            return self.condition
        return "waived" if self.waiver and self.condition != "missing" else "unstable"


@dataclass(frozen=True)
class Answer:
    question: Question
    readiness: Readiness
    tests: list[TestAnswer]
    cause: str | None = None  # where no single test is the cause

    @property
    def counts(self) -> dict[str, int]:
        counts = Counter(test.word for test in self.tests)
        return {word: counts[word] for word in WORDS}


def decide(question: Question, tests: Sequence[TestAnswer]) -> Answer:
    # A test that stops early never reaches its triggers, and answers for them itself.
    unfinished = {each.name for each in tests if each.condition in ("failed", "missing")}
    tests = [t for t in tests if not (t.condition == "missing" and t.triggered_by in unfinished)]
    effects = {each.effect for each in tests}
    if "blocked" in effects:
        return Answer(question, "blocked", tests)
    if all(each.condition == "missing" for each in tests):
        return Answer(question, "incomplete", tests, "No test has a result.")
    return Answer(question, "incomplete" if "incomplete" in effects else "ready", tests)


def condition_of(
    failures: Sequence[Run], regressions: Sequence[Finding], acceptances: Sequence[Acceptance]
) -> Condition:
    """The test must have a result. A gate's failure ends when its regressions are accepted."""
    is_accepted = all(
        run.only_regressed and any(each.covers_run(run) for each in acceptances) for run in failures
    )
    if failures and (regressions or not is_accepted):
        return "failed"
    if any(each.verdict == "regressed" for each in regressions):
        return "regressed"
    return "suspect" if regressions else "passed"


def effect_of(condition: Condition, *, stable: bool, has_waiver: bool) -> Readiness:
    """A waiver is for a known failure, and nobody knows what a test that has not run would say."""
    if condition == "passed" or not stable or (has_waiver and condition != "missing"):
        return "ready"
    return "incomplete" if condition in ("missing", "suspect") else "blocked"


def answer_for(evidence: Evidence, question: Question) -> TestAnswer:
    test, version, since = evidence.test, question.version, question.since
    results, notes = _results_for(evidence, question)
    failures = _failures(results, evidence, version)
    regressions = _regressions(results, evidence, version) if results else []
    condition: Condition = "missing"
    if results:
        condition = condition_of(failures, regressions, evidence.acceptances)
    run = results[0].run if results else None
    if condition == "missing":
        cause = _why_missing(evidence, question)
    elif condition == "failed":
        run = min(failures, key=lambda each: each.only_regressed)
        cause = run.reason
        if any(each.passed and each.run.position > run.position for each in results):
            cause += f" That was on {run.environment}, and its later pass was on other hardware."
    else:
        cause = " ".join(each.sentence() for each in regressions[:1])
        cause += f" {len(regressions) - 1} more regression(s) are open." if regressions[1:] else ""
    if run and not version.holds(run):
        notes.append(f"The result is from {version_of(run)}, of {(run.started_at or '')[:10]}.")
    branches = (None, question.branch or (run and run.branch))
    waiver = next((each for each in evidence.waivers if each.branch in branches), None)
    backend = next((each.run.backend for each in evidence.results if each.run.backend), None)
    has_passed = condition not in ("failed", "missing")
    progress = (
        progress_since(since, results, evidence.judged, evidence.numbers_of) if since else None
    )
    return TestAnswer(
        name=evidence.name,
        team=test.team,
        stable=test.stable,
        triggered_by=evidence.triggered_by,
        condition=condition,
        effect=effect_of(condition, stable=test.stable, has_waiver=bool(waiver)),
        cause=cause,
        run=run,
        backend=None if backend == (test.backend or "local") else backend,
        regressions=regressions,
        waiver=waiver,
        flaky=_why_flaky(results, evidence) if has_passed else None,
        near_limit=_near_limit(results, evidence) if has_passed else None,
        notes=notes,
        progress=progress,
    )


def _results_for(evidence: Evidence, question: Question) -> tuple[list[Result], list[str]]:
    """The passes and failures that answer the question, and a note on any that is overruled."""
    judged = evidence.judged
    candidates = [each for each in judged if question.version.holds(each.run)]
    if not candidates and question.max_age and evidence.test.frequency not in _RUN_EVERY_DAY:
        oldest = timestamp(max(0, question.now - question.max_age))
        ancestors = [each for each in judged if each.run.git_commit in question.version.ancestors]
        recent = [each for each in ancestors if (each.run.started_at or "") >= oldest]
        candidates = at_nearest_ancestor(of_branch(recent, question.branch), question.version)
    results = [
        each
        for each in of_branch(candidates, question.branch)
        if (each.failed or not _why_no_proof(each, evidence))
        and not _why_accepted_elsewhere(each, evidence, question.branch)
    ]
    strays = [each for each in results if _is_stray(each, results, evidence)]
    notes = [f"It failed outside CI on {s.run.environment}, which does not count." for s in strays]
    return [each for each in results if each not in strays], notes[:1]


def _regressions(results: Sequence[Result], evidence: Evidence, version: Version) -> list[Finding]:
    """The run of a tag or a branch clears a suspicion on its own hardware, and nothing more."""
    newest = results[0].run
    found = evidence.regressions_at(newest)
    for run in {each.run.line: each.run for each in reversed(results)}.values():
        found += (
            each
            for each in (evidence.regressions_at(run) if run.line != newest.line else ())
            if each.verdict == "regressed" or each.environment != newest.environment
        )
    if all(each.run.line for each in results):
        # What was open on the default branch before this commit stands where it has not run.
        default = [each for each in evidence.results if not each.run.line and each.run.ran_through]
        tried = {run.environment for each in results for run in each.runs}
        for earlier in at_nearest_ancestor(default, version)[:1]:
            found += (e for e in evidence.regressions_at(earlier.run) if e.environment not in tried)
    once = {(each.metric, each.first_bad_run): each for each in found}
    return sorted(once.values(), key=Finding.rank)


def _is_stray(result: Result, results: Sequence[Result], evidence: Evidence) -> bool:
    """To try a failure on a laptop must not block a commit that passes in CI."""
    is_tried_outside = result.failed and not result.run.build
    passes_in_ci = any(each.passed and each.run.build for each in results)
    return (
        is_tried_outside and passes_in_ci and bool(_usual_hardware_unless(result, evidence.results))
    )


def _failures(results: Sequence[Result], evidence: Evidence, version: Version) -> list[Run]:
    """The commit's own, or else an earlier commit's on hardware where nothing has passed since."""
    standing = standing_failures(results)
    if results and not standing:
        first = results[-1].run
        earlier = [
            each
            for each in evidence.judged
            if each.run.line == first.line
            and each.run.position < first.position
            and (version.is_shallow or each.run.git_commit in version.ancestors)
        ]
        standing = standing_failures([*results, *earlier][:REMEMBERED])
        standing = [each for each in standing if not _is_stray(each, results, evidence)]
    return [run for each in standing for run in each.failures]


def _why_accepted_elsewhere(result: Result, evidence: Evidence, branch: str | None) -> str | None:
    """What was accepted for a pull request must not ship with its merge, unasked."""
    line = result.run.line
    if has_a_say(line, branch) or not any(each.line == line for each in evidence.acceptances):
        return None
    if any(not run.only_regressed for run in result.failures):
        return None
    return f"It has run only on {line}, whose accepted level counts only with --branch."


def _why_no_proof(result: Result, evidence: Evidence) -> str | None:
    """Why a pass proves nothing, if that is so."""
    if all(run.is_plain for run in result.runs if run.passed):
        return "Only a plain `run` of that name has passed, which checks nothing of the suite's."
    if usual := _usual_hardware_unless(result, evidence.results):
        where = f"It passed only on {result.run.environment}, and it usually runs on {usual}"
        return f"{where}, so run it there."
    copies = sum((run.attempt or 1) == 1 for run in result.runs)
    if result.run.is_in_buildkite and not evidence.triggered_by:
        # The pipeline has a step for each copy, and one that waits or never started has no record.
        copies = max(copies, evidence.test.repeated_run)
    passes = sum(run.passed for run in result.runs)
    is_running = any(run.status == RUNNING for run in result.runs)
    if is_running or passes < min(copies, evidence.test.repeated_run):
        return f"Only {passes} of the {copies} copies in its build have a result."
    return None


def _usual_hardware_unless(result: Result, results: Sequence[Result]) -> str | None:
    """The hardware of the test's earlier results, unless this result's is among it.

    Once CI has run a test, only CI's hardware is usual. New hardware is so from its second build.
    """
    run = result.run
    earlier = [
        each
        for other in results
        if other is not result and other.run.position < run.position
        for each in other.runs
        if each.backend and (each.passed or each.failed)  # an ingested run names no hardware
    ]
    in_ci = [each for each in earlier if each.build]
    usual = in_ci if in_ci or run.build else earlier
    passes = [each for each in result.runs if each.passed] or [run]
    is_usual = any(each.is_like(other) for each in passes for other in usual)
    return usual[0].environment if usual and run.backend and not is_usual else None


def _why_missing(evidence: Evidence, question: Question) -> str:
    version = question.version
    tried = [each for each in evidence.results if version.holds(each.run)]
    for result in tried:
        if result.passed and (why := _why_no_proof(result, evidence)):
            return why
        if why := _why_accepted_elsewhere(result, evidence, question.branch):
            return why
    if tried:
        run = tried[0].run
        if run.status == RUNNING:
            return "It is still running."
        said = "lost" if run.outcome == "lost" else run.status.replace("_", " ")
        return f"Its run gave no result ({said}). {run.reason}".strip()
    for run in evidence.recent_runs():
        if version.holds(run) and (run.smoke or run.is_dirty):
            ran = "in its smoke form" if run.smoke else "with uncommitted changes"
            return f"At {version.title} it has run only {ran}."
    return f"It has not run at {version.title}. {_why_no_ancestor(evidence, question)}".strip()


def _why_no_ancestor(evidence: Evidence, question: Question) -> str:
    frequency, version, judged = evidence.test.frequency, question.version, evidence.judged
    if not judged:
        return "It has no result on record."
    ancestors = at_nearest_ancestor(judged, version)
    last = (ancestors or judged)[0]
    said = f"It last {'passed' if last.passed else 'failed'} at {version_of(last.run)}"
    said += f", on {last.run.started_at[:10]}" if last.run.started_at else ""
    if not question.max_age:
        may_stand = ancestors and frequency not in _RUN_EVERY_DAY
        return f"{said}{'; --max-age can let that stand' if may_stand else ''}."
    if frequency in _RUN_EVERY_DAY:
        return f"{said}, and --max-age is not for a test whose frequency is {frequency}."
    if ancestors:
        why = _why_no_proof(last, evidence) if last.passed else None
        return f"{said}. {why}" if why else f"{said}, which is past --max-age."
    if version.is_shallow:
        return f"{said}, which this shallow clone cannot place: run `git fetch --unshallow`."
    return f"{said}, which is not an ancestor."


def _why_flaky(results: Sequence[Result], evidence: Evidence) -> str | None:
    if results[0].passed and any(each.failed for each in results):
        return "It failed and then passed at the same commit."
    if results[0].status == Status.FLAKY:
        return "It passed only on a retry."
    state = state_of(deciding([e for e in evidence.results if e.run.line == evidence.line]))
    return "It has failed and passed by turns lately." if state == "flaky" else None


def _near_limit(results: Sequence[Result], evidence: Evidence) -> str | None:
    own = {run.run_id: run for result in results for run in result.runs if run.ran_through}
    stages = [run for run in evidence.stage_runs if run.parent in own]
    # A run that was given more time with --timeout is measured against the suite's limit.
    usual = (not evidence.test.stages and evidence.test.run.timeout) or math.inf
    timed = [
        (run.seconds / (limit := min(run.time_limit, usual)), run.seconds, limit, run)
        for run in (*own.values(), *stages)
        if run.seconds and run.time_limit
    ]
    if not timed:
        return None
    share, seconds, limit, run = max(timed, key=lambda each: each[0])
    took = f"took {format_duration(seconds)} of its {format_duration(limit)} ({share:.0%})"
    return f"{run.name if run.parent else 'It'} {took}." if share >= _NEAR_THE_LIMIT else None
