"""Finding the test, branch, metric or run that a person names, or refusing with the cause."""

import difflib

from job_wrapper.analysis.regressions import Series
from job_wrapper.analysis.runs import Run
from job_wrapper.errors import Refusal
from job_wrapper.history.baselines import what_to_accept
from job_wrapper.history.index import Index
from job_wrapper.history.overview import Overview, find_test, list_tests
from job_wrapper.history.queries import (
    Filter,
    find_run,
    find_runs_starting_with,
    line_named,
    list_runs,
    newest_whole_run,
    other_lines,
)
from job_wrapper.history.trends import metric_series
from job_wrapper.store.local import find_local

_MOST_NAMED = 5


def known_test(index: Index, name: str, branch: str | None) -> Overview:
    if test := find_test(index, name, branch):
        return test
    if list_runs(index, Filter(name), 1).runs:
        where = f"on {branch!r}" if branch else "on the default branch"
        raise Refusal(f"{name!r} has no run {where}{other_branches(index, name)}")
    close = difflib.get_close_matches(name, [test.name for test in list_tests(index)], n=1)
    hint = f"did you mean {close[0]!r}?" if close else "see `job-wrapper history`"
    raise Refusal(f"no run of {name!r} is on record; {hint}")


def check_branch(index: Index, branch: str | None) -> None:
    """A mistyped branch has no failure and no regression, which must not look like good news."""
    line = line_named(index, branch)
    if line and not list_runs(index, Filter(line=line), 1).runs:
        raise Refusal(f"no run of the branch {branch!r} is on record{other_branches(index)}")


def known_series(
    index: Index, test: Overview, metric: str, branch: str | None, last: int = 20
) -> Series:
    if found := metric_series(index, test.name, metric, branch=branch, last=last):
        return found[0]
    known = [series.metric for series in metric_series(index, test.name, branch=branch, last=1)]
    close = difflib.get_close_matches(metric, known, n=1, cutoff=0)
    hint = f"; the nearest is {close[0]!r}" if close else ""
    raise Refusal(f"the recent runs of {test.name!r} have no metric {metric!r}{hint}")


def start_of_baseline(index: Index, test: Overview, reference: str = "") -> Run:
    """The run that is named, or else the newest that got to its end."""
    if reference:
        run = _named_run(index, test, reference)
    else:
        with index.reading() as database:
            run = newest_whole_run(database, Filter(test.name, line=test.latest.line))
    if not (run and run.ran_through and not run.is_dirty):
        raise Refusal("a baseline can start only at a run of committed code that got to its end")
    return run


def runs_to_accept(
    index: Index, test: Overview, branch: str | None, metric: str | None, reference: str | None
) -> list[Run]:
    """The run that is named, or else the newest on each hardware where something is flagged."""
    if not reference and (runs := what_to_accept(index, test.name, branch, metric)):
        return runs
    if metric and not reference:
        known_series(index, test, metric, branch)
    return [start_of_baseline(index, test, reference)] if reference else []


def other_branches(index: Index, name: str | None = None) -> str:
    lines = ", ".join(other_lines(index, name)[:_MOST_NAMED])
    return f"; --branch gives the runs of {lines}" if lines else ""


def _named_run(index: Index, test: Overview, reference: str) -> Run | None:
    """The index is asked first, because the run may be in the store only."""
    found = find_runs_starting_with(index, test.name, reference)
    run = found[0] if len(found) == 1 else find_run(index, find_local(reference).run_id)
    if not run or run.name != test.name:
        raise Refusal(f"{reference!r} is not a run of {test.name!r}")
    return run
