"""Environment variables, as a suite and its `<env>.env` files give them."""

import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import BeforeValidator, WithJsonSchema

from job_wrapper.suite.faults import MOST_FAULTS, Fault, SuiteError, Unreadable, quoted
from job_wrapper.suite.reading import as_python_prints, read_text
from job_wrapper.suite.schema.values import SCALAR

_NAME = re.compile(r"[^\s=\0]+")
_ENV_FOLDERS = ("", "environments", "ray_release/environments")

# A list stays a list, because a list replaces what it is merged over and a mapping does not.
Written = dict[str, str | None] | tuple[str, ...]


def pairs(variables: Written) -> dict[str, str | None]:
    """Return each variable's value, or None where it is to be copied from the environment."""
    if isinstance(variables, dict):
        return variables
    parts = (item.partition("=") for item in variables)
    return {name: value if equals else None for name, equals, value in parts}


def resolve(variables: Written, environ: Mapping[str, str]) -> dict[str, str]:
    return {
        name: environ.get(name, "") if value is None else value
        for name, value in pairs(variables).items()
    }


def _check(value: Any) -> Written:
    # No message quotes a value, which may be a secret.
    if isinstance(value, list | tuple) and all(isinstance(item, str) for item in value):
        value = tuple(value)
    elif not isinstance(value, dict):
        raise ValueError("must be a mapping of NAME: value, or a list of NAME=value and NAME")
    for name, text in pairs(value).items():
        if not _NAME.fullmatch(name):
            start = quoted(re.split(r"[\s=]", name)[0])
            raise ValueError(f"the name of the variable {start} is empty or holds a space or =")
        if not isinstance(text, str | None):
            raise ValueError(f"the value of {quoted(name)} must be text; quote it")
    checked: Written = value
    return checked


def _check_as_ray_reads(value: Any) -> Written:
    if isinstance(checked := _check(value), dict):
        return {name: text and as_python_prints(text) for name, text in checked.items()}
    return checked


def _check_name_or_variables(value: Any) -> str | Written:
    if not isinstance(value, str):
        return _check(value)
    if not re.fullmatch(r"[\w.-]+", value):
        raise ValueError("must be an environment's name, or a mapping of NAME: value")
    return value


def _schema(*kinds: str) -> WithJsonSchema:
    return WithJsonSchema(
        {"type": [*kinds], "items": {"type": "string"}, "additionalProperties": SCALAR}
    )


Variables = Annotated[Written, BeforeValidator(_check), _schema("object", "array")]
RayVariables = Annotated[Written, BeforeValidator(_check_as_ray_reads), _schema("object", "array")]
NameOrVariables = Annotated[
    str | Written, BeforeValidator(_check_name_or_variables), _schema("string", "object", "array")
]


def find_env_file(suite_folder: Path, name: str) -> Path | None:
    candidates = (suite_folder / folder / f"{name}.env" for folder in _ENV_FOLDERS)
    return next((path for path in candidates if os.path.isfile(path)), None)


def read_env_file(path: Path) -> dict[str, str]:
    try:
        text = read_text(path)
    except Unreadable as error:
        raise SuiteError([Fault(path, 0, str(error))]) from None
    variables, faults = {}, []
    for number, line in enumerate(map(str.strip, text.split("\n")), 1):
        name, equals, value = map(str.strip, line.removeprefix("export ").partition("="))
        if not line or line.startswith("#"):
            continue
        if equals and _NAME.fullmatch(name) and "\0" not in value:
            is_quoted = len(value) > 1 and value[0] == value[-1] == '"'
            variables[name] = value[1:-1] if is_quoted else value
        else:
            faults.append(Fault(path, number, "must be NAME=value"))
        if len(faults) >= MOST_FAULTS:
            break
    if faults:
        raise SuiteError(faults)
    return variables
