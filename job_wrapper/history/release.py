"""Gathering what a release is decided on, and grouping the dashboard's tests by the same rule."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Literal, get_args

from job_wrapper.analysis.release import (
    Answer,
    Evidence,
    Question,
    TestAnswer,
    Waiver,
    answer_for,
    condition_of,
    decide,
    effect_of,
)
from job_wrapper.analysis.runs import Run
from job_wrapper.history.baselines import open_regressions
from job_wrapper.history.index import Index
from job_wrapper.history.notes import acceptances_of
from job_wrapper.history.overview import Overview, list_tests
from job_wrapper.history.queries import (
    Filter,
    full_results,
    line_named,
    list_runs,
    numbers_of_result,
)
from job_wrapper.history.waivers import waivers_of
from job_wrapper.masking.masker import Masker
from job_wrapper.record.verdict import Status
from job_wrapper.suite import Test
from job_wrapper.suite.stage_tests import triggered_test

Group = Literal["blocking", "doubtful", "passing"]
GROUPS: tuple[Group, ...] = get_args(Group)

_NO_RESULT = (Status.INFRA_ERROR, Status.INFRA_TIMEOUT)
_RECENT_RUNS = 50


@dataclass(frozen=True)
class Required:
    """A test that a release needs a result of."""

    test: Test
    triggered_by: str | None = None

    def stage_names(self, name: str) -> list[str]:
        """A stage has runs and a time limit of its own."""
        return [f"{name}/{stage.name}" for stage in self.test.stages or () if stage.script]


@dataclass(frozen=True)
class Standing(Overview):
    group: Group
    waiver: Waiver | None


def required_tests(selected: Sequence[Test]) -> dict[str, Required]:
    """The tests, and those that they trigger, by the names that their runs have."""
    mask = Masker.for_environment().mask_name
    required = {mask(test.name): Required(test) for test in selected}
    for test in sorted(selected, key=lambda each: not each.stable):
        for name in _triggered_by(test):
            child = triggered_test(test, name)
            child = child.model_copy(update={"stable": child.stable and test.stable})
            required.setdefault(mask(name), Required(child, mask(test.name)))
    return required


def names_to_read(required: Mapping[str, Required]) -> list[str]:
    return [*required, *(s for name, each in required.items() for s in each.stage_names(name))]


def answer_release(
    index: Index, required: Mapping[str, Required], question: Question, *, only_shared: bool
) -> Answer:
    """`only_shared` leaves out the waivers that no store has."""
    line = line_named(index, question.branch)
    tests = [
        answer_test(index, name, each, question, line, only_shared=only_shared)
        for name, each in required.items()
    ]
    return decide(question, tests)


def answer_test(
    index: Index, name: str, required: Required, question: Question, line: str, *, only_shared: bool
) -> TestAnswer:
    """One test's part of the answer. `line` is that of the question's branch."""
    commit = None if question.since else question.version.commit
    stages = required.stage_names(name)
    evidence = Evidence(
        test=required.test,
        name=name,
        triggered_by=required.triggered_by,
        line=line,
        results=full_results(index, name, commit, line),
        waivers=waivers_of(index, name, only_shared=only_shared),
        acceptances=acceptances_of(index, name),
        stage_runs=[run for stage in stages for run in _recent_runs(index, stage, "stage")],
        recent_runs=partial(_recent_runs, index, name, "test"),
        regressions_at=partial(open_regressions, index),
        numbers_of=partial(numbers_of_result, index),
    )
    return answer_for(evidence, question)


def standing_of(index: Index, test: Overview) -> Standing:
    """Where the test's newest results leave it, whichever commits they are of."""
    branches = (None, test.latest.branch)
    waiver = next((each for each in waivers_of(index, test.name) if each.branch in branches), None)
    failures = [test.last_failure] if test.last_failure else []
    acceptances = acceptances_of(index, test.name) if failures else []
    condition = condition_of(failures, test.regressions, acceptances)
    group: Group = "passing"
    if effect_of(condition, stable=test.stable, has_waiver=bool(waiver)) == "blocked":
        group = "blocking"
    elif test.state != "passing" or test.regressions or test.latest.status in _NO_RESULT:
        group = "doubtful"
    return Standing(**vars(test), group=group, waiver=waiver)


def list_standings(index: Index) -> list[Standing]:
    """The worst group first; in a group, by team and name."""
    return sorted(
        (standing_of(index, test) for test in list_tests(index)),
        key=lambda test: (GROUPS.index(test.group), not test.team, test.team or "", test.name),
    )


def _triggered_by(test: Test) -> list[str]:
    """`Test.triggered` would also name those that only the smoke form triggers."""
    names = list(dict.fromkeys(stage.trigger for stage in test.stages or () if stage.trigger))
    for name in names:  # the list grows as it is read
        stages = triggered_test(test, name).stages or ()
        names += sorted({stage.trigger for stage in stages if stage.trigger} - set(names))
    return names


def _recent_runs(index: Index, name: str, kind: str) -> list[Run]:
    return list_runs(index, Filter(name, kind=kind), _RECENT_RUNS).runs
