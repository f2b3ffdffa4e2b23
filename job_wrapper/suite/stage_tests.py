"""The ordinary tests that a staged test is made of: its stages, and those that it triggers."""

import os
from collections.abc import Iterator, Mapping, Sequence

from job_wrapper.suite.faults import did_you_mean, quoted
from job_wrapper.suite.reading import Location
from job_wrapper.suite.schema.metrics import Limit, MetricSettings
from job_wrapper.suite.schema.stage import Stage
from job_wrapper.suite.schema.test import DEFAULT_ALERT, NO_SCRIPT, Test, Triggered
from job_wrapper.suite.schema.variables import pairs

_MOST_TRIGGERED = 100


def stage_test(test: Test, stage: Stage) -> Test:
    """Return the test that a stage runs. The runner supplies the script of a stress stage."""
    run = {
        "script": stage.script or (stage.service and stage.service.script) or NO_SCRIPT,
        "timeout": _timeout(test, stage),
        "env": pairs(test.run.env or {}) | pairs(stage.env or {}) or None,
        "results": stage.results,
    }
    if not stage.script:  # these keys apply only to a workload and its machines
        run |= dict.fromkeys(("prepare", "wait_for_nodes", "idle_timeout", "memory_limit"))
    cleared = dict.fromkeys(("stages", "triggered", "smoke_test", "alert_limits"))
    return test.model_copy(
        update=cleared
        | {
            "name": f"{test.name}/{stage.name}",
            "stage": stage.name,
            "run": test.run.model_copy(update=run),
            "backend": stage.backend or test.backend,
            "inputs": stage.inputs,
            "outputs": stage.outputs,
            "expect": _limits(test, stage),
            "metrics": _metrics(test, stage),
            "alert": DEFAULT_ALERT,
            "fail_on_regression": False,
        }
    )


def triggered_test(test: Test, name: str) -> Test:
    """A smoke run triggers a smoke run, where there is one."""
    child = _full_form(test, name)
    return child.smoke() if test.is_smoke and child.smoke_test is not None else child


def given(test: Test, variables: Mapping[str, str], files: Sequence[str]) -> Test:
    """Return the test with the variables and files that earlier stages pass on to it."""
    run = test.run.model_copy(update={"env": {**pairs(test.run.env or {}), **variables} or None})
    inputs = tuple(dict.fromkeys([*files, *(test.inputs or ())])) or None
    return test.model_copy(update={"run": run, "inputs": inputs})


def parts_of(test: Test) -> Iterator[Test]:
    """Yield every test whose keys this one's definition holds, itself included."""
    for whole in (test, *(_full_form(test, name) for name in test.triggered or ())):
        for form in whole.forms():
            yield form
            yield from (stage_test(form, stage) for stage in form.stages or ())


class BadTrigger(Exception):
    def __init__(self, where: Location, message: str, missing: str = "") -> None:
        super().__init__(message)
        self.where, self.missing = where, missing


def with_triggered(test: Test, by_name: Mapping[str, Test]) -> Test:
    """Add every test that its triggers lead to, so that its record suffices for a rerun."""
    found: dict[str, Triggered] = {}

    def visit(name: str, path: list[str], where: Location) -> None:
        if name in path:
            cycle = " -> ".join(map(quoted, [*path[path.index(name) :], name]))
            raise BadTrigger(where, f"the triggers form a cycle: {cycle}")
        if name in found:
            return
        if not (child := by_name.get(name)):
            message = f"there is no test {quoted(name)} to trigger{did_you_mean(name, by_name)}"
            raise BadTrigger(where, message, name)
        if len(found) == _MOST_TRIGGERED:
            raise BadTrigger(where, f"the triggers lead to more than {_MOST_TRIGGERED} tests")
        suite_file = os.path.relpath(child.source.file, test.source.file.parent)
        found[name] = Triggered(definition=child.definition(), suite_file=suite_file)
        for _, further in _triggers(child):
            if further in by_name:  # if not, it is reported where it is written
                visit(further, [*path, name], where)

    for where, name in _triggers(test):
        visit(name, [test.name], where)
    return test.model_copy(update={"triggered": found}) if found else test


def _triggers(test: Test) -> Iterator[tuple[Location, str]]:
    for index, stage in enumerate(test.stages or ()):
        if stage.trigger:
            yield ["stages", index, "trigger"], stage.trigger
    # A smoke form that has a fault is still as it was written, and may be of any shape.
    for index, written in enumerate((test.smoke_test or {}).get("stages") or ()):
        name = isinstance(written, dict) and written.get("trigger")
        if name and isinstance(name, str):
            yield ["smoke_test", "stages", index, "trigger"], name


def _full_form(test: Test, name: str) -> Test:
    others = dict(test.triggered or {})
    recorded = others.pop(name)
    suite_file = os.path.join(test.source.file.parent, recorded.suite_file)
    child = Test.from_definition(recorded.definition, suite_file)
    if not (child.stages or child.smoke_test):
        return child
    here, there = test.source.file.parent, child.source.file.parent
    seen_from_child = {
        key: each.model_copy(update={"suite_file": os.path.relpath(here / each.suite_file, there)})
        for key, each in others.items()
    }
    return child.model_copy(update={"triggered": seen_from_child or None})


def _timeout(test: Test, stage: Stage) -> float:
    if stage.service:
        return 0
    if stage.timeout is not None:
        return stage.timeout
    sending = (stage.stress and stage.stress.duration) or 0
    return test.run.timeout and test.run.timeout + sending


def _metrics(test: Test, stage: Stage) -> dict[str, MetricSettings] | None:
    """Metrics go by their names in the whole test. The stage's own settings win, one by one."""
    declared = dict(test.metrics or {})
    for name, own in (stage.metrics or {}).items():
        shared = declared.pop(whole_name := f"{stage.name}.{name}", own)
        declared[whole_name] = shared.model_copy(update=own.model_dump(exclude_none=True))
    return declared or None


def _limits(test: Test, stage: Stage) -> dict[str, Limit] | None:
    """A stress check in which requests failed does not pass unless the suite says so."""
    limited = {*(stage.expect or ()), *(key.removeprefix(f"{stage.name}.") for key in test.limits)}
    if stage.stress and not limited & {"failed", "error_rate"}:
        return {"failed": Limit.model_validate({"max": 0})} | (stage.expect or {})
    return stage.expect
