"""One item of a test's `stages`, with its `service` and `stress` sections."""

import json
import re
from pathlib import PurePosixPath
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, field_validator, model_validator

from job_wrapper.http_token import is_token
from job_wrapper.suite.faults import quoted
from job_wrapper.suite.reading import to_plain
from job_wrapper.suite.schema.metrics import Limits, Metrics
from job_wrapper.suite.schema.values import (
    NUMBER_OR_TEXT,
    Duration,
    Line,
    Lines,
    Script,
    Section,
    TimeLimit,
    matching,
)
from job_wrapper.suite.schema.variables import Variables
from job_wrapper.units import as_limit, parse_duration

# Each kind of stage, and the keys that it takes besides `name` and `always`.
_KEYS_BY_KIND = {
    "script": (
        "timeout",
        "env",
        "expect",
        "metrics",
        "results",
        "backend",
        "inputs",
        "outputs",
        "cache",
    ),
    "service": ("env", "inputs"),
    "stress": ("timeout", "env", "expect", "metrics"),
    "trigger": ("wait",),
}
_NAME = matching(r"[A-Za-z0-9][\w-]{0,62}", "must be up to 63 letters, digits, _ and -")
_NUMBER_OR_BOOLEAN = r"true|false|-?(0|[1-9][0-9]{0,99})(\.[0-9]+)?(e[-+]?[0-9]{1,2})?"
_STRESS_ALTERNATIVES = (
    ("service", "url"),
    ("body", "bodies"),
    ("requests", "duration"),
    ("concurrency", "rate"),
)
_PLAIN_FLAGS = ("method", "bodies", "warmup", "request_timeout")
_AMOUNTS = ("requests", "duration", "concurrency", "rate")
_ONLY_ON_KUBERNETES = ("image", "port", "replicas", "manifest", "ready_condition", "url")


class Service(Section):
    script: Script | None = Field(None, description="Shell text that serves HTTP on $PORT")
    ready: Line | None = Field(None, description="A path that answers 2xx once it is ready")
    ready_timeout: Duration = Field(300, description="How long it may take to become ready")
    keep: Duration | None = Field(None, description="How long it stays after the test has passed")
    backend: Literal["local", "kubernetes"] | None = Field(None, description="Where it runs")
    image: Line | None = Field(None, description="By default, the test's image")
    port: int | None = Field(None, ge=1, le=65535, description="$PORT in the container")
    replicas: int | None = Field(None, ge=1, description="How many pods serve")
    manifest: Line | None = Field(None, description="A Jinja template of objects to create")
    ready_condition: Line | None = Field(None, description="The manifest's; by default, Ready")
    url: Line | None = Field(None, description="Where it is reached, if not where Kubernetes says")

    @field_validator("ready")
    @classmethod
    def _is_a_path(cls, path: str) -> str:
        if not path.startswith("/") or " " in path or not path.isascii():
            raise ValueError(f"{quoted(path)} must be a URL's path, such as /health")
        return path

    @model_validator(mode="after")
    def _can_be_deployed(self) -> "Service":
        if self.script and self.manifest:
            raise ValueError("takes `script` or `manifest`, not both")
        if not (self.script or self.manifest or self.image):
            raise ValueError("needs `script`, `image` or `manifest`")
        if self.ready_condition and not self.manifest:
            raise ValueError("`ready_condition` needs `manifest`")
        if self.backend == "local" and (keys := self.kubernetes_keys):
            raise ValueError(f"`{keys[0]}` means nothing with `backend: local`")
        if not self.ready_timeout:
            raise ValueError("`ready_timeout` must be more than 0")
        return self

    @property
    def kubernetes_keys(self) -> list[str]:
        return [key for key in _ONLY_ON_KUBERNETES if getattr(self, key) is not None]


def _numbers_as_text(value: Any) -> Any:
    return str(value) if type(value) in (int, float) else value


def _json_scalar(text: str) -> Any:
    """A suite's scalars are all text, but a server must get `n: 1` as a number."""
    return json.loads(text.lower()) if re.fullmatch(_NUMBER_OR_BOOLEAN, text.lower()) else text


def _warmup(value: Any) -> str:
    text = str(value).strip()
    if not re.fullmatch("[0-9]{1,15}", text) and not (
        text[-1:].isalpha() and as_limit(parse_duration(text))
    ):
        raise ValueError("must be a number of requests, or a duration with its unit, such as 5s")
    return text


_HeaderValue = Annotated[Line, BeforeValidator(_numbers_as_text), NUMBER_OR_TEXT]
_Body = Annotated[Any, BeforeValidator(lambda value: to_plain(value, _json_scalar))]
_Warmup = Annotated[str, BeforeValidator(_warmup), NUMBER_OR_TEXT]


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
        for one, other in _STRESS_ALTERNATIVES:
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
        """Return the arguments of `job-wrapper stress`. `url` is that of the service, if any."""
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


def _inputs(paths: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(str(PurePosixPath(path)) for path in paths))


def _outputs(paths: tuple[str, ...]) -> tuple[str, ...]:
    for path in map(PurePosixPath, paths):
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise ValueError(f"{quoted(path)} must be a file or folder inside working_dir")
        if re.search(r"[*?]", str(path)):
            raise ValueError(f"{quoted(path)} cannot be a pattern; name the folder")
    return _inputs(paths)


class Stage(Section):
    name: Annotated[str, _NAME] = Field(description="Unique in the test")
    script: Script | None = Field(None, description="Shell text to run under the wrapper")
    service: Service | None = Field(None, description="A server to deploy, and wait for")
    stress: Stress | None = Field(None, description="Load to send")
    trigger: Line | None = Field(None, description="Another test of the suite to start")
    always: bool | None = Field(None, description="It runs even after a failure")
    timeout: TimeLimit | None = Field(None, description="By default, run.timeout")
    env: Variables | None = Field(None, description="Variables, over the test's")
    expect: Limits | None = Field(None, description="Limits on this stage's numbers")
    metrics: Metrics | None = Field(None, description="Units and directions of its numbers")
    results: Lines | None = Field(None, description="Globs for the files that a tool writes")
    backend: Line | None = Field(None, description="Where it runs, if not where the test does")
    inputs: Annotated[Lines, AfterValidator(_inputs)] | None = Field(
        None, description="Files, folders or globs that it reads"
    )
    outputs: Annotated[Lines, AfterValidator(_outputs)] | None = Field(
        None, description="Files or folders that it makes for later stages"
    )
    cache: bool | None = Field(None, description="Reuse it while it and its inputs are unchanged")
    wait: bool | None = Field(None, description="If false, the triggered test runs on by itself")

    @model_validator(mode="after")
    def _is_of_one_kind(self) -> "Stage":
        if len(kinds := [kind for kind in _KEYS_BY_KIND if getattr(self, kind)]) != 1:
            has = f", and has `{'` and `'.join(kinds)}`" if kinds else ""
            raise ValueError(
                f"{quoted(self.name)} needs one of `script`, `service`, `stress` and `trigger`{has}"
            )
        for key in sorted(
            self.model_fields_set - {"name", "always", self.kind, *_KEYS_BY_KIND[self.kind]}
        ):
            hint = "; use `service.ready_timeout`" if self.service and key == "timeout" else ""
            raise ValueError(f"`{key}` means nothing in a {self.kind} stage{hint}")
        return self

    @property
    def kind(self) -> str:
        return next(kind for kind in _KEYS_BY_KIND if getattr(self, kind))

    @property
    def url_variable(self) -> str:
        return f"SERVICE_URL_{self.name.upper().replace('-', '_')}"
