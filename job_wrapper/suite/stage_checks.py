"""What must hold between a test's stages, and between tests that trigger each other."""

import os
from collections.abc import Iterator, Mapping, Sequence

from job_wrapper.suite.faults import did_you_mean, quoted
from job_wrapper.suite.model import NO_SCRIPT, Test, Triggered

# Where in the test, and what is wrong there.
Problem = tuple[Sequence[str | int], str]

_MOST_TRIGGERED = 100


def stage_problems(test: Test) -> Iterator[Problem]:
    if not test.stages:
        return
    if test.run.script != NO_SCRIPT:
        yield ["run", "script"], "a test has `run.script` or `stages`, not both"
    if test.run.artifact_path:
        yield ["run", "artifact_path"], "with `stages`, name the file in a stage's `outputs`"
    if test.run.long_running:
        yield ["run", "long_running"], "`run.long_running` cannot be used with `stages`"
    seen, services, unkept = set[str](), set[str](), list[str]()
    for index, stage in enumerate(test.stages):
        if stage.url_variable in seen:
            yield ["stages", index, "name"], f"an earlier stage is named like {quoted(stage.name)}"
        seen.add(stage.url_variable)
        if stage.stress and (name := stage.stress.service) and name not in services:
            message = f"no earlier stage {quoted(name)} has a service{did_you_mean(name, services)}"
            yield ["stages", index, "stress", "service"], message
        if stage.service:
            services.add(stage.name)
            unkept += [] if stage.service.keep else [stage.name]
        if stage.wait is False and unkept:
            message = (
                f"with `wait: false`, {quoted(unkept[0])} would be torn down under the "
                "triggered test; give that service a `keep`"
            )
            yield ["stages", index, "wait"], message


class BadTrigger(Exception):
    def __init__(self, where: Sequence[str | int], message: str, missing: str = "") -> None:
        super().__init__(message)
        self.where, self.missing = where, missing


def with_triggered(test: Test, by_name: Mapping[str, Test]) -> Test:
    """The test with every test that it leads to, so that its record is enough for a rerun."""
    found: dict[str, Triggered] = {}

    def visit(name: str, path: list[str], where: Sequence[str | int]) -> None:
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


def _triggers(test: Test) -> Iterator[tuple[Sequence[str | int], str]]:
    for index, stage in enumerate(test.stages or ()):
        if stage.trigger:
            yield ["stages", index, "trigger"], stage.trigger
    for index, written in enumerate((test.smoke_test or {}).get("stages") or ()):
        if written.get("trigger"):
            yield ["smoke_test", "stages", index, "trigger"], written["trigger"]
