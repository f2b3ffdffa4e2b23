"""Judging runs by their history, and accepting a new level."""

from collections.abc import Sequence
from dataclasses import dataclass, field

from job_wrapper.analysis.regressions import Baseline, Finding, Point, width_of
from job_wrapper.analysis.runs import Run
from job_wrapper.history.index import Index
from job_wrapper.history.notes import ACCEPTANCE, Note, acceptances_of, add_note
from job_wrapper.history.queries import (
    Filter,
    line_named,
    names_of_tests,
    select_numbers,
    select_runs,
)
from job_wrapper.history.replay import Replay, replaying


@dataclass
class Survey:
    """Where the metrics of some tests stand."""

    open_steps: list[Finding] = field(default_factory=list)  # worst first
    newest: list[Finding] = field(default_factory=list)  # on each metric of the newest builds


def baseline_of(index: Index, run: Run) -> Baseline:
    """The baseline of a run that has just ended. All known runs count, whatever the clocks say."""
    with replaying(index) as replay:
        return replay.baseline_before(run)


def judge_run(index: Index, run: Run) -> list[Finding]:
    """A finding for each judged metric of an indexed run: flagged ones first, worst first."""
    with replaying(index) as replay:
        numbers = select_numbers(replay.database, [run.run_id]) if run.kind == "test" else {}
        if not width_of(numbers):
            return []
        baseline = replay.baseline_before(run, run.position)
        known = run.run_id, run.label, run.started_at, run.git_commit
        point = Point(*known, run.passed, run.reused_stages, replay.accepted_at(run))
    baseline.add(point, numbers)
    return baseline.findings(numbers)


def survey(index: Index, names: Sequence[str], branch: str | None, label: str | None) -> Survey:
    """Survey those tests or else all, in each form and environment: now, or as of a label."""
    line, found = line_named(index, branch), Survey()
    with replaying(index) as replay:
        for name in names or names_of_tests(replay.database):
            for run in replay.newest_of_each_environment(Filter(name, label=label, line=line)):
                baseline = replay.baseline_through(run, run.position if label else None)
                found.open_steps += baseline.open_steps()
                found.newest += baseline.findings(baseline.newest)
    found.open_steps.sort(key=Finding.rank)
    return found


def open_steps(replay: Replay, name: str, line: str, until: str | None = None) -> list[Finding]:
    """The open steps of the full form, on any hardware, worst first."""
    found = []
    for run in replay.newest_of_each_environment(Filter(name, line=line), until, smoke=False):
        found += replay.baseline_through(run, until).open_steps()
    return sorted(found, key=Finding.rank)


def open_regressions(index: Index, run: Run) -> list[Finding]:
    """The steps that were open once the run's build was in, less those accepted since."""
    with replaying(index) as replay:
        found = open_steps(replay, run.name, run.line, run.position)
    acceptances = acceptances_of(index, run.name) if found else []
    ours = [each for each in acceptances if each.line in (run.line, run.base)]
    return [step for step in found if not any(each.covers_step(step) for each in ours)]


def what_to_accept(index: Index, name: str, branch: str | None, metric: str | None) -> list[Run]:
    """The newest run of each environment that has an open step or has lost a metric."""
    wanted, found = Filter(name, line=line_named(index, branch)), []
    with replaying(index) as replay:
        for run in replay.newest_of_each_environment(wanted):
            baseline = replay.baseline_through(run)
            due = [step.metric for step in baseline.open_steps()]
            due += baseline.missing(baseline.points[-1], baseline.newest)
            if metric in due or (due and not metric):
                found += select_runs(replay.database, "run_id = ?", [baseline.points[-1].run_id], 1)
    return found


def accept(
    index: Index,
    run: Run,
    metric: str | None,
    reason: str | None,
    upload: str | None,
    by: str | None = None,
) -> Note:
    """Make the level of that run the baseline of its branch and environment. Raises Refusal."""
    with replaying(index) as replay:
        found = replay.baseline_through(run, run.position).open_steps()
    keys = "metric", "baseline", "value", "unit", "first_bad_run"
    content = {key: getattr(run, key) for key in ("run_id", "position", "line", "environment")}
    steps = [{k: vars(each)[k] for k in keys} for each in found if metric in (None, each.metric)]
    content |= {"metric": metric, "reason": reason, "steps": steps, "who": by}
    return add_note(index, run.name, ACCEPTANCE, content, upload)
