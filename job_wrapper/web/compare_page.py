"""Two runs, versions or commits side by side, for one test or for all of them."""

import collections
import math
from functools import partial

from pydantic import BaseModel

from job_wrapper.analysis.comparison import Comparison, compare
from job_wrapper.analysis.runs import Run
from job_wrapper.analysis.versions import Version
from job_wrapper.history import Filter, find_run, list_runs
from job_wrapper.history.queries import names_of_tests, revisions_of_tests
from job_wrapper.history.versions import TestComparison, compare_test
from job_wrapper.web.pages import Ordinal, Pages, Ref, Sheet, View
from job_wrapper.web.records import Fetching, Problem, record_of, unknown_test
from job_wrapper.web.versions import ref_of
from job_wrapper.web.wording import when, words

OUTCOMES = ("worse", "better", "not compared", "not recorded", "within noise")
_TESTS_A_PAGE = 25
_LISTED_RUNS = 100
_AB_RESULTS = 50


class CompareQuery(BaseModel):
    """A side that is not given is the newest version, or the one before the other side."""

    before: Ref = ""
    after: Ref = ""
    test: str = ""
    branch: str = ""
    page: Ordinal = 1


def compare_page(pages: Pages, asked: CompareQuery) -> View:
    index, versions = pages.source.index, pages.releases.versions

    def side_named(ref: str) -> Run | Version | None:
        return (find_run(index, ref) or versions.named(ref)) if ref else None

    chosen = versions.branch(asked.branch)
    old, new = side_named(asked.before), side_named(asked.after)
    test = asked.test or next((side.name for side in (new, old) if isinstance(side, Run)), "")
    with index.reading() as database:
        names = names_of_tests(database)
    if test and test not in names and not isinstance(new or old, Run):
        raise unknown_test(test)
    runs = list_runs(index, Filter(test), _LISTED_RUNS).runs if test else []
    choices = versions.choices(None, *(side for side in (old, new) if isinstance(side, Version)))
    if not new:
        newest = next(iter(versions.choices(chosen)), None)
        new = versions.named(newest) if newest else next(iter(runs), None)
    if not old and isinstance(new, Run):
        old = next((run for run in runs if run.position < new.position), None)
    elif not old and isinstance(new, Version) and (previous := versions.previous(new)):
        old = versions.named(previous)

    found: list[TestComparison] = []
    wanted = [test] if test else names
    if old and new:
        known = revisions_of_tests(index)
        work = partial(compare_test, index, before=old, after=new, branch=chosen.name)
        question = _ref(old), _ref(new), chosen
        revisions = {name: known.get(name) for name in wanted}
        found = list(pages.comparisons.get(question, revisions, work, pages.patience).values())
    details, fault = _details(pages, found[0]) if test and found else (None, None)
    for side in (old, new):  # Each side can be chosen, however old it is.
        if isinstance(side, Version):
            choices.setdefault(ref_of(side), _title(pages, side))
        elif side and side not in runs:
            runs.append(side)
    return pages.view(
        f"Compare {test}".strip(),
        "compare.html",
        test=test,
        names=names,
        branch=asked.branch,
        refs={"before": _ref(old), "after": _ref(new)},
        titles={"before": _title(pages, old), "after": _title(pages, new)},
        version_choices=choices,
        run_choices={run.run_id: f"{_title(pages, run)} · {words(run.status)}" for run in runs},
        waiting_for=len(wanted) - len(found) if old and new else 0,
        counts=collections.Counter(map(outcome_of, found)),
        outcome_of=outcome_of,
        sheet=Sheet.of(sorted(found, key=_rank), asked.page, _TESTS_A_PAGE),
        details=details,
        fault=fault,
        is_fetching=isinstance(fault, Fetching),
        ab_results=pages.source.ab_results(test or None, _AB_RESULTS),
    )


def outcome_of(each: TestComparison) -> str:
    """Return one of OUTCOMES."""
    if not (each.before and each.after):
        return "not recorded"
    if (each.after.failed and not each.before.failed) or any(c.is_worse for c in each.changes):
        return "worse"
    if (each.before.failed and each.after.passed) or each.changes:
        return "better"
    return "within noise" if each.is_judged else "not compared"


def _rank(each: TestComparison) -> tuple[int, float, str]:
    outcome = outcome_of(each)
    has_broken = each.before and each.after and each.after.failed and not each.before.failed
    factors = [c.factor or math.inf for c in each.changes if c.is_worse == (outcome == "worse")]
    return OUTCOMES.index(outcome), -math.inf if has_broken else -max(factors, default=0), each.name


def _details(pages: Pages, each: TestComparison) -> tuple[Comparison | None, Problem | None]:
    """The cases, resources and machines are only in the records, which may be far away or gone."""
    records, fault = [], None
    for side in filter(None, (each.before, each.after)):
        try:
            records.append(record_of(pages.source, side.run))
        except Problem as problem:
            fault = problem
    return compare(*records) if len(records) == 2 else None, fault


def _ref(side: Run | Version | None) -> str:
    if isinstance(side, Version):
        return ref_of(side)
    return side.run_id if side else ""


def _title(pages: Pages, side: Run | Version | None) -> str:
    if isinstance(side, Run):
        parts = (
            side.label or when(side.started_at),
            (side.git_commit or "")[:10],
            side.smoke * "smoke",
        )
        return " · ".join(filter(None, parts)) or side.run_id
    return pages.releases.versions.title(ref_of(side), not side.commit) if side else ""
