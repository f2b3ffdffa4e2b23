"""The commits and labels that have runs, and how a test differs between two of them."""

from dataclasses import dataclass, field
from functools import partial

from job_wrapper.analysis.changes import MetricChange, changes_beyond_noise, comparable_pair
from job_wrapper.analysis.comparison import Difference, differences_between
from job_wrapper.analysis.runs import Run
from job_wrapper.analysis.states import Result, results_among
from job_wrapper.analysis.versions import Version, of_branch
from job_wrapper.history.index import Index
from job_wrapper.history.queries import full_results, numbers_of_result


@dataclass(frozen=True)
class TestedVersion:
    """A commit or a label, and its first run in one line of history."""

    line: str
    label: str | None
    commit: str | None
    started_at: str | None
    branch: str | None

    @property
    def ref(self) -> str:
        return self.label or self.commit or ""


@dataclass(frozen=True)
class TestComparison:
    """A side is None where the test has no result."""

    name: str
    before: Result | None
    after: Result | None
    metrics: list[Difference]  # all of either side, worst first
    is_judged: bool = False  # both got to their end, on like hardware
    changes: list[MetricChange] = field(default_factory=list)  # those beyond noise, if judged


def tested_versions(index: Index) -> list[TestedVersion]:
    """The versions that have runs, newest first. A rebuild does not make an old commit newer."""
    query = """
        SELECT line, label, git_commit, started_at, branch, min(position) AS first FROM runs
        WHERE kind = 'test' GROUP BY line, label, git_commit ORDER BY first DESC
    """
    return [TestedVersion(*row[:-1]) for row in index.query(query)]


def names_on(index: Index, line: str) -> list[str]:
    query = "SELECT DISTINCT +name FROM runs WHERE kind = 'test' AND line = ?"
    return [name for (name,) in index.query(query, [line])]


def compare_test(
    index: Index, name: str, before: Version | Run, after: Version | Run, branch: str | None
) -> TestComparison:
    """A change is beyond noise by the same rule as in `release --since`."""
    judged = [each for each in full_results(index, name) if each.passed or each.failed]
    olds, news = (
        results_among([side])
        if isinstance(side, Run)
        else of_branch([each for each in judged if side.holds(each.run)], branch)
        for side in (before, after)
    )
    numbers_of = partial(numbers_of_result, index)
    pair = comparable_pair(olds, news)
    old, new = pair or (next(iter(olds), None), next(iter(news), None))
    metrics = differences_between(*(numbers_of(each) if each else {} for each in (old, new)))
    changes = changes_beyond_noise(*pair, judged, numbers_of) if pair else []
    # The numbers may be those of an earlier run, but a failure since then must still show.
    old, new = (
        side[0] if side and side[0].failed else shown for side, shown in ((olds, old), (news, new))
    )
    return TestComparison(name, old, new, metrics, bool(pair), changes)
