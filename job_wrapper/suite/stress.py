"""The `stress` section of a stage: the load to send, and where."""

import json
import re
from typing import Annotated, Any

from pydantic import BeforeValidator, Field, WithJsonSchema, model_validator

from job_wrapper.http_token import is_token
from job_wrapper.suite.faults import quoted
from job_wrapper.suite.reading import Unquoted
from job_wrapper.suite.values import Duration, Line, Section
from job_wrapper.units import as_limit, parse_duration

_NUMBER_OR_BOOLEAN = r"true|false|-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?(e[-+]?[0-9]{1,2})?"
_ALTERNATIVES = (
    ("service", "url"),
    ("body", "bodies"),
    ("requests", "duration"),
    ("concurrency", "rate"),
)
_PLAIN_FLAGS = ("method", "bodies", "warmup", "request_timeout")
_AMOUNTS = ("requests", "duration", "concurrency", "rate")


def _numbers_as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _typed(value: Any) -> Any:
    """A suite's scalars are all text, but a server must get `n: 1` as a number."""
    if isinstance(value, dict):
        return {str(key): _typed(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_typed(item) for item in value]
    if isinstance(value, Unquoted) and re.fullmatch(_NUMBER_OR_BOOLEAN, value.lower()):
        return json.loads(value.lower())
    return str(value) if isinstance(value, str) else value


def _warmup(value: Any) -> str:
    text = str(value).strip()
    if not re.fullmatch("[0-9]{1,15}", text) and not (
        text[-1:].isalpha() and as_limit(parse_duration(text))
    ):
        raise ValueError("must be a number of requests, or a duration with its unit, such as 5s")
    return text


_NUMBER_OR_TEXT = WithJsonSchema({"type": ["number", "string"]})
_HeaderValue = Annotated[Line, BeforeValidator(_numbers_as_text), _NUMBER_OR_TEXT]
_Body = Annotated[Any, BeforeValidator(_typed)]
_Warmup = Annotated[str, BeforeValidator(_warmup), _NUMBER_OR_TEXT]


class Stress(Section):
    service: Line | None = Field(None, description="The stage whose service takes the load")
    url: Line | None = Field(None, description="Where to send it, if not to a service")
    path: Line | None = Field(None, description="Added to the URL")
    method: Line | None = Field(None, description="By default GET, or POST with a body")
    headers: dict[str, _HeaderValue] | None = Field(None, description="A value may hold ${NAME}")
    body: _Body = Field(None, description="Text is sent as it is, anything else as JSON")
    bodies: Line | None = Field(None, description="A JSON-lines file of bodies, sent in turn")
    requests: int | None = Field(None, ge=1, description="How many to send; by default 100")
    duration: Duration | None = Field(None, description="How long to send")
    concurrency: int | None = Field(None, ge=1, le=10_000, description="Requests under way at once")
    rate: float | None = Field(None, gt=0, le=1e6, description="Requests to begin each second")
    warmup: _Warmup | None = Field(None, description="Uncounted requests first: 20, or 5s")
    request_timeout: Duration | None = Field(None, description="For each request; by default 30s")

    @model_validator(mode="after")
    def _can_be_sent(self) -> "Stress":
        for one, other in _ALTERNATIVES:
            if getattr(self, one) is not None and getattr(self, other) is not None:
                raise ValueError(f"takes `{one}` or `{other}`, not both")
        if not (self.service or self.url):
            raise ValueError("needs `service` or `url`")
        if self.url and not re.match(r"(?i)https?://[^/?#\s]", self.url):
            raise ValueError("`url` must begin with http:// or https:// and a host")
        for key in ("duration", "request_timeout"):
            if getattr(self, key) == 0:
                raise ValueError(f"`{key}` must be more than zero")
        if self.method and not is_token(self.method):
            raise ValueError(f"{quoted(self.method)} is not an HTTP method")
        for name in self.headers or ():
            if not is_token(name):
                raise ValueError(f"{quoted(name)} is not a header's name")
        return self

    def arguments(self, url: str | None = None) -> list[str]:
        """What follows `job-wrapper stress`. `url` is the service's; `path` is added to it."""
        target = self.url or url or ""
        if self.path:
            target = f"{target.rstrip('/')}/{self.path.removeprefix('/')}"
        flags = [(key.replace("_", "-"), getattr(self, key)) for key in (*_AMOUNTS, *_PLAIN_FLAGS)]
        flags += [("header", f"{name}: {value}") for name, value in (self.headers or {}).items()]
        if self.body is not None:
            is_text = isinstance(self.body, str)
            flags.append(("body", self.body if is_text else json.dumps(self.body)))
        # With `=`, a value may begin with a dash.
        return [target, *(f"--{flag}={value}" for flag, value in flags if value is not None)]
