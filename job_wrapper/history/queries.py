"""Finding runs in the index."""

import sqlite3
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

from job_wrapper.analysis.regressions import median_of_copies
from job_wrapper.analysis.runs import (
    DATED,
    DEFAULT_LINE,
    FAILURES,
    PASSES,
    UNJUDGED,
    USUAL_DEFAULT_BRANCHES,
    Numbers,
    Run,
    fields_of,
)
from job_wrapper.analysis.states import REMEMBERED, Result, State, deciding, results_among, state_of
from job_wrapper.history.entries import line_of, parse_numbers
from job_wrapper.history.index import RUN_COLUMNS, Index, rows_of, run_from
from job_wrapper.record.verdict import Code

RAN_THROUGH = f"(+status IN {(*PASSES, UNJUDGED)} OR exit_code = {Code.LIMIT_BROKEN.value})"
_PAGE = 1000
# These order and group runs, and mean nothing outside the index.
INTERNAL_COLUMNS = (
    "position",
    "line",
    "base",
    "build",
    "reused_stages",
    "has_details",
    "invocation",
)


@dataclass(frozen=True)
class Filter:
    """Which runs are wanted. A field that is None lets every run through."""

    name: str | None = None
    status: str | None = None
    team: str | None = None
    label: str | None = None
    backend: str | None = None
    environment: str | None = None
    since: str | None = None  # started at or after; RFC 3339 in UTC, or the start of it
    until: str | None = None  # started before
    kind: str = "test"
    line: str | None = None  # as `line_named` gives it

    def condition(self, before: str | None = None) -> tuple[str, list[Any]]:
        equal = vars(self) | {"since": None, "until": None}
        # A plus keeps SQLite from an index, and that of the name is always the narrowest.
        plus = {key: "+" * bool(self.name and key not in ("name", "kind")) for key in equal}
        tests = {f"{plus[key]}{key} = ?": value for key, value in equal.items()}
        if self.since or self.until:  # by position, which has an index
            tests["position >= ?"] = f"{DATED}{self.since or ''}"
        ends = filter(None, (before, self.until and f"{DATED}{self.until}"))
        tests["position < ?"] = min(ends, default=before)
        given = {test: value for test, value in tests.items() if value is not None}
        return " AND ".join(given), [storable(value) for value in given.values()]


@dataclass(frozen=True)
class Page:
    runs: list[Run]  # newest first
    next_cursor: str | None


def storable(text: str) -> str:
    """Arguments and URLs can carry text that is not UTF-8, which SQLite refuses."""
    return text.encode(errors="replace").decode()


def list_runs(index: Index, wanted: Filter, limit: int = 50, cursor: str | None = None) -> Page:
    with index.reading() as database:
        runs = select_runs(database, *wanted.condition(cursor), limit + 1)
    return Page(runs[:limit], runs[limit - 1].position if runs[limit:] else None)


def count_runs(index: Index) -> dict[str, int]:
    query = "SELECT status, count(*) FROM runs WHERE kind = 'test' GROUP BY status"
    return dict(index.query(query))


def find_run(index: Index, run_id: str) -> Run | None:
    if not run_id.isprintable():
        return None
    with index.reading() as database:
        return next(iter(select_runs(database, "run_id = ?", [run_id], 1)), None)


def export_runs(index: Index, wanted: Filter) -> Iterator[dict[str, Any]]:
    """Each run's summary, newest first, with the fields of `Run` and `measurements` by name."""
    columns, cursor = f"summary, measurements, {RUN_COLUMNS}", None
    while True:
        condition, values = wanted.condition(cursor)
        query = f"SELECT {columns} FROM runs JOIN details USING (run_id) WHERE {condition}"
        page = index.query(f"{query} ORDER BY position DESC LIMIT {_PAGE}", values)
        for summary, measured, *row in page:
            run = run_from(row)
            line = fields_of(run) | line_of(run, summary, measured) | {"verdict_reason": run.reason}
            cursor = run.position
            yield {key: value for key, value in line.items() if key not in INTERNAL_COLUMNS}
        if len(page) < _PAGE:
            return


def find_runs_starting_with(index: Index, name: str, start: str) -> list[Run]:
    condition, values = Filter(name).condition()
    with index.reading() as database:
        condition += " AND instr(run_id, ?) = 1"
        return select_runs(database, condition, [*values, storable(start)], 2)


def runs_of_command(index: Index, invocation: str | None, run_id: str) -> list[Run]:
    """That run, and the others that the same `test` or `rerun` command made."""
    with index.reading() as database:
        return select_runs(database, "invocation = ? OR run_id = ?", [invocation, run_id], -1)


def last_good_before(index: Index, run: Run) -> Run | None:
    """The newest earlier pass of its branch or its base, on like hardware if there is one."""
    with index.reading() as database:
        for environment in (run.environment, None):
            condition, values = Filter(run.name, environment=environment).condition(run.position)
            condition += f" AND +status IN {PASSES} AND smoke = ? AND line IN (?, ?)"
            condition += " AND is_dirty <= ?"
            values += run.smoke, run.line, run.base, run.is_dirty
            if found := select_runs(database, condition, values, 1):
                return found[0]
    return None


def line_named(index: Index, branch: str | None) -> str:
    """The line that a branch's runs are in. Each run knows whether its branch is the default."""
    if not branch:
        return DEFAULT_LINE
    branch = storable(branch)
    # The newest runs nearly always tell, which spares a pass over all of them.
    newest = "(SELECT * FROM runs WHERE kind = 'test' ORDER BY position DESC LIMIT 200)"
    for table in (newest, "runs"):
        query = f"SELECT line FROM {table} WHERE branch = ? AND line IN (branch, ?)"
        if found := index.query(f"{query} ORDER BY +position DESC LIMIT 1", [branch, DEFAULT_LINE]):
            return str(found[0][0])
    return DEFAULT_LINE if branch in USUAL_DEFAULT_BRANCHES else branch


def other_lines(index: Index, name: str | None = None) -> list[str]:
    """The branches besides the default one that have runs, the most recently used first."""
    condition, values = Filter(name).condition()
    query = f"SELECT line FROM runs WHERE {condition} AND line != '' GROUP BY line"
    return [line for (line,) in index.query(f"{query} ORDER BY max(position) DESC", values)]


def states_of(index: Index, names: Iterable[str], branch: str | None = None) -> dict[str, State]:
    line = line_named(index, branch)
    with index.reading() as database:
        return {name: state_of(recent_results(database, name, line)) for name in names}


def recent_results(
    database: sqlite3.Connection, name: str, line: str, smoke: bool = False, without: str = ""
) -> list[Result]:
    """The results that decide a test's state, newest first, less the run with the id `without`."""
    condition, values = Filter(name, line=line).condition()
    condition += " AND smoke = ? AND NOT is_dirty AND run_id != ?"
    query = f"SELECT {RUN_COLUMNS} FROM runs WHERE {condition} ORDER BY position DESC"
    runs, builds = [], set()
    for run in map(run_from, database.execute(query, [*values, smoke, without])):
        if (run.passed or run.failed) and (run.attempt or 1) == 1 and not run.rerun_of:
            builds.add(run.build or run.run_id)
        if len(builds) > REMEMBERED:
            break
        runs.append(run)
    return deciding(results_among(runs))


def full_results(
    index: Index, name: str, commit: str | None = None, line: str = DEFAULT_LINE
) -> list[Result]:
    """The full form's results on committed code, on any branch, newest first.

    With `commit`, those long before it are left out where they cannot bear on it: it has passed
    or failed on the default branch, and the test has never run on other hardware. Those that the
    test's state on `line` follows from are always kept.
    """
    condition, values = Filter(name).condition()
    condition += " AND NOT smoke AND NOT is_dirty"
    has_result = f"status IN {(*PASSES, *FAILURES)}"
    is_judged = f"line = '' AND backend IS NOT NULL AND {has_result}"
    is_first_try = "coalesce(attempt, 1) = 1 AND rerun_of IS NULL"
    build = (
        f"CASE WHEN line = ? AND {has_result} AND {is_first_try} THEN coalesce(build, run_id) END"
    )
    query = f"SELECT git_commit = ?, {is_judged}, environment, {build} FROM runs WHERE {condition}"
    with index.reading() as database:
        found = database.execute(f"{query} ORDER BY position DESC", [commit, line, *values])
        rows, limit = found.fetchall(), -1
        own = [at for at, row in enumerate(rows) if row[0]]
        if any(rows[at][1] for at in own) and len({row[2] for row in rows}) == 1:
            oldest_run_of_each = {row[3]: at for at, row in enumerate(rows) if row[3]}
            # A state passes over rebuilds of old commits, so it can need more than it remembers.
            needed = list(oldest_run_of_each.values())[: 2 * REMEMBERED]
            limit = max(own[-1] + REMEMBERED, max(needed, default=0) + 1)
        return results_among(select_runs(database, condition, values, limit))


def revisions_of_tests(index: Index) -> dict[str, int]:
    """A number for each name that changes whenever one of its runs or notes does."""
    return dict(index.query("SELECT name, revision FROM revisions"))


def numbers_of_result(index: Index, result: Result) -> Numbers:
    """The median over the copies that ran through on the hardware of the deciding one."""
    alike = [run for run in result.runs if run.environment == result.run.environment]
    with index.reading() as database:
        ids = [run.run_id for run in alike if run.ran_through] or [result.run.run_id]
        return select_numbers(database, ids)


def newest_whole_run(database: sqlite3.Connection, wanted: Filter) -> Run | None:
    """A run of committed code, and then one of the full form, is preferred to a newer one."""
    condition, values = wanted.condition()
    for preferred in ("NOT smoke AND NOT is_dirty", "NOT is_dirty", "1"):
        if found := select_runs(
            database, f"{condition} AND {RAN_THROUGH} AND {preferred}", values, 1
        ):
            return found[0]
    return None


def names_of_tests(database: sqlite3.Connection) -> list[str]:
    """Each name is found by one look-up, where DISTINCT would go through every run."""
    names: list[str] = []
    query = "SELECT min(name) FROM runs WHERE kind = 'test' AND name > ?"
    while (name := database.execute(query, names[-1:] or [""]).fetchone()[0]) is not None:
        names.append(name)
    return names


def select_runs(
    database: sqlite3.Connection, condition: str, values: list[Any], limit: int
) -> list[Run]:
    query = f"SELECT {RUN_COLUMNS} FROM runs WHERE {condition} ORDER BY position DESC LIMIT ?"
    return [run_from(row) for row in database.execute(query, [*values, limit])]


def select_numbers(database: sqlite3.Connection, run_ids: list[str]) -> Numbers:
    """The numbers of one build. `run_ids` are its copies, oldest first."""
    texts = dict(rows_of(database, "run_id, measurements", "details", run_ids))
    return median_of_copies([parse_numbers(texts[each]) for each in run_ids if each in texts])
