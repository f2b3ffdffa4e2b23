"""The JSON Schema of a suite file, for editors.

The models describe a test after expansion. In a file any key may be left to DEFAULTS, set to null
or filled by a placeholder, so their schema is loosened here.
"""

from typing import Any

from pydantic.json_schema import models_json_schema

from job_wrapper.suite.expansion import ALERTS, SUFFIX
from job_wrapper.suite.schema.test import Definition, Rule
from job_wrapper.suite.schema.values import SCALAR

Schema = dict[str, Any]

_PLACEHOLDER = {"type": ["string", "null"], "pattern": r"\{\{.+\}\}"}
_QUOTED = {"integer": r"^-?\d+$", "boolean": "^([Tt]rue|[Ff]alse)$"}


def suite_schema() -> Schema:
    _, generated = models_json_schema([(Definition, "validation"), (Rule, "validation")])
    sections = {
        name: _mapping({key: _loosened(value) for key, value in section["properties"].items()})
        if "properties" in section
        else section
        for name, section in generated["$defs"].items()
    }
    keys = sections.pop("Definition")["properties"]
    limits = {"anyOf": [_ref("Limit"), _ref("Limits"), {"type": "null"}]}
    sections["Limits"] = {"type": "object", "additionalProperties": limits}
    for holder in (keys, sections["Rule"]["properties"], sections["Stage"]["properties"]):
        holder["expect"]["anyOf"] = [_ref("Limits"), {"type": "null"}]
    declared = {"anyOf": [_ref("MetricSettings"), {"type": "null"}]}
    for holder in (keys, sections["Stage"]["properties"]):
        holder["metrics"]["anyOf"][0]["additionalProperties"] = declared

    same = {key: _ref(f"Entry/properties/{key}") for key in keys}
    smoke_keys = {key: same[key] for key in keys if key not in ("name", "smoke_test")}
    for key in ("run", "cluster"):
        names = sections[key.title()]["properties"]
        inside = {name: _ref(f"{key.title()}/properties/{name}") for name in names}
        smoke_keys[key] = {"type": ["object", "null"], "properties": inside}
    sections["SmokeTest"] = _mapping(smoke_keys)
    keys["smoke_test"]["anyOf"] = [_ref("SmokeTest"), {"type": "null"}]

    sections["Scalar"], sections["PlaceholderOrNull"] = SCALAR, _PLACEHOLDER
    sections["Variation"] = _mapping({SUFFIX: SCALAR} | same, SUFFIX)
    sections["Matrix"] = _matrix()
    variations = {"type": ["array", "null"], "minItems": 1, "items": _ref("Variation")}
    sections["Entry"] = _mapping(
        keys | {"variations": variations, "matrix": _ref("Matrix")}, "name"
    )
    rules = {"anyOf": [_ref("Rule"), {"type": "array", "items": _ref("Rule")}]}
    is_alerts = {"properties": {"name": {"const": ALERTS}}, "required": ["name"]}
    sections["Alerts"] = {"type": "object", **is_alerts, "additionalProperties": rules}
    return {
        "$schema": "https://json-schema.org/draft/2020-12/schema",
        "title": "A job-wrapper suite",
        "type": "array",
        "items": {"if": is_alerts, "then": _ref("Alerts"), "else": _ref("Entry")},
        "$defs": dict(sorted(sections.items())),
    }


def _loosened(field: Schema) -> Schema:
    notes = {key: field[key] for key in ("description", "default") if field.get(key) is not None}
    kind = field.get("anyOf", [field])[0]
    kind = {key: kind[key] for key in kind if key not in ("title", "description", "default")}
    if kind == {"type": "string"}:
        return notes | _ref("Scalar")
    forms = [kind, _ref("PlaceholderOrNull")]
    if pattern := _QUOTED.get(str(kind.get("type"))):
        forms.append({"type": "string", "pattern": pattern})
    return notes | {"anyOf": forms}


def _matrix() -> Schema:
    values = {"type": "array", "items": SCALAR}
    adjustment = _mapping({"with": {"type": "object", "additionalProperties": SCALAR}}, "with")
    keys = {
        "setup": {"type": "object", "minProperties": 1, "additionalProperties": values},
        "adjustments": {"type": ["array", "null"], "items": adjustment},
    }
    return _mapping(keys) | {"type": ["object", "null"]}


def _mapping(keys: Schema, *required: str) -> Schema:
    schema = {"type": "object", "additionalProperties": False, "properties": keys}
    return schema | ({"required": list(required)} if required else {})


def _ref(name: str) -> Schema:
    return {"$ref": f"#/$defs/{name}"}
