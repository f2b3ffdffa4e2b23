"""Checking a test against its model, and its stages against each other."""

import functools
from collections.abc import Iterator
from typing import Any, TypeVar, get_args

from pydantic import ValidationError

from job_wrapper.suite.expansion import ALERTS, DEFAULTS, EXPANDING, SUFFIX
from job_wrapper.suite.faults import Findings, did_you_mean, nearest, quoted
from job_wrapper.suite.reading import Location, YamlList, YamlMap
from job_wrapper.suite.schema.stage import Stage
from job_wrapper.suite.schema.test import NO_SCRIPT, Definition, Test
from job_wrapper.suite.schema.values import Section

Model = TypeVar("Model", bound=Section)

# A missing key may be a misspelt one. Only this many unknown keys are tried, since that is slow.
_MOST_GUESSES = 20
_MUST_BE = {
    "bool": "true or false",
    "dict": "a mapping",
    "int": "a whole number",
    "model": "a mapping",
    "string": "text",
    "tuple": "a list",
}


def check(model: type[Model], table: YamlMap, findings: Findings, **more: Any) -> Model | None:
    """Return the model, or note its faults. `more` are fields that a suite may not set."""
    for key in more.keys() & table.keys():
        hint = "; it belongs in a stage" if key in Stage.model_fields else ""
        if key == "image":
            hint = "; it belongs in a back end's section, such as `anyscale`"
        findings.fault(table.lines[key], f"unknown key {quoted(key)}{hint}")
    try:
        return model.model_validate(table | more)
    except ValidationError as error:
        problems = error.errors(include_url=False)
    written = Definition if model is Test else model
    unknown = [problem["loc"] for problem in problems if problem["type"] == "extra_forbidden"]
    del unknown[_MOST_GUESSES:]
    for problem in problems:
        if findings.is_full:
            break
        where = problem["loc"]
        line, path = line_of(table, where), _dotted(where)
        if findings.has(line, path):
            continue
        if problem["type"] == "too_short" and problem["input"]:
            continue  # its items were bad, and each has been reported
        if problem["type"] == "extra_forbidden":
            findings.fault(line, _unknown_key(written, where), path)
        elif problem["type"] != "missing":
            findings.fault(line, f"{path}: {_explain(problem)}", path)
        elif not any(f"{_guess_key(written, key)}.".startswith(f"{path}.") for key in unknown):
            if path in ("run", "run.script"):  # the `run` that lacks it may be that of DEFAULTS
                findings.fault(table.line, _no_script(str(table.get("name", ""))), "run.script")
            else:
                findings.fault(line, f"`{path}` is missing", path)
    return None


def _no_script(name: str) -> str:
    meant = nearest(name, (DEFAULTS, ALERTS), cutoff=0.8)
    hint = f"; did you mean `name: {meant[0]}`?" if meant else ""
    return f"{quoted(name) if name else 'the test'} has no `run.script`{hint}"


def _dotted(where: Location) -> str:
    return quoted(".".join(key for key in where if isinstance(key, str)))[1:-1]


def line_of(value: Any, where: Location) -> int:
    """Return the line of the deepest part of the location that is written."""
    line: int = value.line
    for key in where:
        if isinstance(value, YamlMap) and isinstance(key, str):
            # A nested limit is known by its dotted name.
            while key not in value and isinstance(value.get(start := key.split(".")[0]), YamlMap):
                value, key = value[start], key.partition(".")[2]
            if key not in value:
                break
            line, value = value.lines[key], value[key]
        elif isinstance(value, YamlList) and isinstance(key, int):
            line, value = value.lines[key], value[key]
    return line


def _unknown_key(model: type[Section], where: Location) -> str:
    inside = f" in {_dotted(where[:-1])}" if len(where) > 1 else ""
    message = f"unknown key {quoted(where[-1])}{inside}"
    if not str(where[-1]).isascii():
        message += f", which is not ASCII ({str(where[-1])[:60]!a})"
    if not (meant := _guess_key(model, where)):
        return f"{message}; the keys are {', '.join(_keys_at(model, where[:-1]))}"
    if meant == where[-1] and len(where) == 1:
        return f"{message}; it has no meaning at this level"
    is_beside = meant.rpartition(".")[0] == _dotted(where[:-1])
    return f"{message}; did you mean {quoted(meant.rpartition('.')[2] if is_beside else meant)}?"


def _guess_key(model: type[Section], where: Location) -> str:
    """Guess the path that an unknown key meant. It may be misspelt, or at the wrong level."""
    key, beside = str(where[-1]), _keys_at(model, where[:-1])
    if model is Definition and len(where) == 1:
        beside = [*beside, *EXPANDING, SUFFIX]
    # The keys of a stage are likelier inside `stages`, and unlikely anywhere else.
    ranked = sorted(_paths(model), key=lambda p: p.startswith("stages.") != (where[0] == "stages"))
    paths = {path.rpartition(".")[2]: path for path in reversed(ranked)}
    paths |= {name: _dotted([*where[:-1], name]) for name in beside}
    close = [key] if key in paths else nearest(key, beside, cutoff=0.7) or nearest(key, paths)
    return paths[close[0]] if close else ""


def _section_in(annotation: Any) -> type[Section] | None:
    if not (inner := get_args(annotation)):
        is_section = isinstance(annotation, type) and issubclass(annotation, Section)
        return annotation if is_section else None
    return next(filter(None, map(_section_in, inner)), None)


def _keys_at(model: type[Section], where: Location) -> list[str]:
    for key in where:
        # A list's index or a metric's name is no field, and leaves the section as it is.
        if field := model.model_fields.get(str(key)):
            model = _section_in(field.annotation) or model
    return list(model.model_fields)


@functools.cache
def _paths(model: type[Section]) -> list[str]:
    paths = list(model.model_fields)
    for name, field in model.model_fields.items():
        if name not in ("expect", "metrics") and (section := _section_in(field.annotation)):
            paths += [f"{name}.{path}" for path in _paths(section)]
    return paths


def _explain(problem: Any) -> str:
    kind, value, context = problem["type"], problem["input"], problem.get("ctx", {})
    if kind == "value_error":
        return str(context["error"])
    if kind == "too_short":
        return "must not be empty"
    if kind == "literal_error":
        choices = context["expected"].replace(" or ", ", ").replace("'", "").split(", ")
        hint = did_you_mean(str(value), choices)
        return f"{quoted(value)} is not one of {', '.join(choices)}{hint}"
    if "ge" in context or "le" in context:
        bound = f"at least {context['ge']}" if "ge" in context else f"at most {context['le']}"
        return f"must be {bound}, not {quoted(value)}"
    if not (wanted := _MUST_BE.get(kind.split("_")[0])):
        return str(problem["msg"])
    if kind == "model_type" and "expect" in problem["loc"]:
        wanted = "a mapping such as {max: 5}"
    elif kind == "model_type" and "metrics" in problem["loc"]:
        wanted = "a mapping such as {better: higher}"
    if isinstance(value, str):  # where a mapping belongs it may be a whole script, secrets and all
        return f"must be {wanted}, not {quoted(value) if kind.endswith('parsing') else 'text'}"
    found = "empty" if value is None else "a list" if isinstance(value, list) else "a mapping"
    return f"must be {wanted}, not {found}"


def stage_problems(test: Test) -> Iterator[tuple[Location, str]]:
    """Yield each fault that no stage has by itself, with its place in the test."""
    if not test.stages:
        return
    if test.run.script != NO_SCRIPT:
        yield ["run", "script"], "a test has `run.script` or `stages`, not both"
    if test.run.artifact_path:
        yield ["run", "artifact_path"], "with `stages`, name the file in a stage's `outputs`"
    if test.run.results:
        yield ["run", "results"], "with `stages`, give `results` to the stage that writes them"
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
