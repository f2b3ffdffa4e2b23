"""Where each test stands on a branch. It is worked out once after a change, and then kept."""

import json
from dataclasses import dataclass
from typing import Any

from job_wrapper.analysis.regressions import Finding
from job_wrapper.analysis.runs import Run, fields_of
from job_wrapper.analysis.states import State, standing_failures, state_of
from job_wrapper.history.baselines import open_steps
from job_wrapper.history.index import Index, batches
from job_wrapper.history.queries import (
    Filter,
    line_named,
    list_runs,
    names_of_tests,
    recent_results,
    select_runs,
)
from job_wrapper.history.replay import Replay, put_checkpoints

STRIP_RUNS = 20
_TESTS_A_TRANSACTION = 20


@dataclass
class Tick:
    run_id: str
    status: str
    started_at: str | None
    label: str | None


@dataclass(frozen=True)
class Overview:
    name: str
    team: str | None
    stable: bool
    state: State  # of the full form
    smoke_state: State
    run_count: int
    latest: Run
    failing_since: Run | None  # the first failure of the last 30 results that no pass has cleared
    last_failure: Run | None  # the newest of them
    last_result_at: str | None  # when the newest pass or failure of the full form began
    strip: list[Tick]  # oldest first
    regressions: list[Finding]  # the open steps of the full form, worst first
    environments: list[str]


def list_tests(index: Index, branch: str | None = None) -> list[Overview]:
    """The tests by name. The first call after a refresh works out those that changed."""
    with index.reading() as database:
        names = names_of_tests(database)
    return _overviews(index, names, line_named(index, branch))


def find_test(index: Index, name: str, branch: str | None = None) -> Overview | None:
    names = [run.name for run in list_runs(index, Filter(name), 1).runs]
    found = _overviews(index, names, line_named(index, branch))
    return found[0] if found else None


def _overviews(index: Index, names: list[str], line: str) -> list[Overview]:
    with index.reading() as database:
        query = "SELECT name, overview FROM overviews WHERE name = ? AND line = ?"
        stored = dict(row for name in names for row in database.execute(query, [name, line]))
    for batch in batches((name for name in names if name not in stored), _TESTS_A_TRANSACTION):
        with index.writing() as database:
            replay = Replay(index, database)
            for name in batch:
                stored[name] = text = json.dumps(_survey(replay, name, line), default=fields_of)
                row = name, line, text
                database.execute("INSERT OR REPLACE INTO overviews VALUES (?, ?, ?)", row)
            put_checkpoints(database, replay.made)
    return [_restore(kept) for name in names if (kept := json.loads(stored[name]))]


def _survey(replay: Replay, name: str, line: str) -> Overview | None:
    database, (condition, values) = replay.database, Filter(name, line=line).condition()
    if not (runs := select_runs(database, condition, values, STRIP_RUNS)):
        return None
    results = recent_results(database, name, line)
    query = f"SELECT environment, count(*) FROM runs WHERE {condition} GROUP BY environment"
    counts = dict(database.execute(query, values))
    # An ingested run does not know its test's definition.
    defined = next((run for run in runs if run.backend and not run.is_dirty), runs[0])
    failures = standing_failures(results)
    return Overview(
        name=name,
        team=defined.team,
        stable=defined.stable,
        state=state_of(results),
        smoke_state=state_of(recent_results(database, name, line, smoke=True)),
        run_count=sum(counts.values()),
        latest=runs[0],
        failing_since=failures[-1].run if failures else None,
        last_failure=failures[0].run if failures else None,
        last_result_at=next((e.run.started_at for e in results if e.passed or e.failed), None),
        strip=[Tick(run.run_id, run.status, run.started_at, run.label) for run in runs[::-1]],
        regressions=open_steps(replay, name, line),
        environments=list(counts),
    )


def _restore(kept: dict[str, Any]) -> Overview:
    for key in ("latest", "failing_since", "last_failure"):
        kept[key] = kept[key] and Run(**kept[key])
    kept["strip"] = [Tick(**tick) for tick in kept["strip"]]
    kept["regressions"] = [Finding(**finding) for finding in kept["regressions"]]
    return Overview(**kept)
