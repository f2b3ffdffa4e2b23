"""A test: the keys that a suite gives it, and what follows from them."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

from pydantic import Field, InstanceOf, ValidationError, model_validator

from job_wrapper.errors import Refusal
from job_wrapper.suite.anyscale import Anyscale
from job_wrapper.suite.cluster import Cluster
from job_wrapper.suite.faults import BAD_SELECTION, BAD_SUITE, Source, quoted
from job_wrapper.suite.kubernetes import Kubernetes
from job_wrapper.suite.limits import Limit, Limits
from job_wrapper.suite.run import Run
from job_wrapper.suite.sagemaker import SageMaker
from job_wrapper.suite.smoke import smoke_script
from job_wrapper.suite.stage import Stage
from job_wrapper.suite.values import Line, Section
from job_wrapper.suite.variables import (
    NameOrVariables,
    find_env_file,
    pairs,
    read_env_file,
    resolve,
)

DEFAULT_SUITE = Path("release_tests.yaml")

Frequency = Literal["manual", "multi", "nightly", "nightly-3x", "weekly", "monthly", "disabled"]
FREQUENCIES: tuple[str, ...] = get_args(Frequency)
DEFAULT_ALERT = "default"
# A loaded test's `smoke_test` holds these in full, and not only where they differ.
WHOLE_IN_SMOKE_TEST = ("expect", "alert_limits")
# The `run.script` of a staged test, whose `run` only has what its stages share.
NO_SCRIPT = "(stages)"


class Legacy(Section):
    test_name: str | None = None
    test_suite: str | None = None


class Definition(Section):
    """What a suite may say of a test. A new section is a Section of its own and a key here."""

    name: Line = Field(description="Unique in the suite")
    team: Line | None = Field(None, description="Who owns the test")
    group: Line | None = Field(None, description="Its group in a pipeline")
    frequency: Frequency = Field("manual", description="Which scheduled builds run it")
    stable: bool = Field(True, description="If false, its failure does not fail a build")
    working_dir: str = Field(".", description="From the suite's folder; // is the repository")
    backend: Line | None = Field(None, description="Where it runs")
    env: NameOrVariables | None = Field(None, description="Variables, or an <env>.env file's name")
    run: Run = Field(description="What to execute, and within which limits")
    stages: tuple[Stage, ...] | None = Field(None, min_length=1, description="Steps, in order")
    cluster: Cluster | None = None
    anyscale: Anyscale | None = Field(None, description="For the anyscale back end")
    sagemaker: SageMaker | None = Field(None, description="For the sagemaker back end")
    kubernetes: Kubernetes | None = Field(None, description="For the kubernetes back end")
    expect: Limits | None = Field(None, description="Limits on results and cases, by metric")
    fail_on_regression: bool = Field(False, description="A metric worse than its history fails it")
    alert: Line = Field(DEFAULT_ALERT, description="A set of limits from an ALERTS entry")
    repeated_run: int = Field(1, ge=1, le=1000, description="How many steps a pipeline gives it")
    smoke_test: dict[str, Any] | None = Field(None, description="What differs on a smoke run")
    python: Line | None = None
    driver_setup: str | None = None
    legacy: Legacy | None = None
    jailed: bool | None = None
    concurrency_group: Line | None = None

    @model_validator(mode="before")
    @classmethod
    def _stages_need_no_script(cls, data: Any) -> Any:
        if not isinstance(data, dict) or data.get("stages") is None:
            return data
        if isinstance(run := data.get("run") or {}, dict) and run.get("script") is None:
            return data | {"run": run | {"script": NO_SCRIPT}}
        return data


class Triggered(Section):
    definition: dict[str, Any]
    suite_file: str  # from the folder of the suite file of the test that leads to it


class Test(Definition):
    __test__: ClassVar[bool] = False  # or pytest would collect it wherever it is imported

    source: InstanceOf[Source] = Field(exclude=True)
    is_smoke: bool = Field(False, exclude=True)
    alert_limits: Limits | None = None  # None if the suite does not define the alert
    triggered: dict[str, Triggered] | None = None  # every test that its triggers lead to
    # Of a test that was made from a stage. Paths are from `folder`; an input may be a glob.
    stage: str | None = None
    inputs: tuple[str, ...] | None = None
    outputs: tuple[str, ...] | None = None

    @classmethod
    def from_definition(
        cls, definition: Mapping[str, Any], suite_file: Path | str, is_smoke: bool = False
    ) -> "Test":
        """The test that `definition()` was taken from. The suite file need not exist."""
        source = Source(Path(os.path.abspath(suite_file)))
        try:
            return cls.model_validate({**definition, "source": source, "is_smoke": is_smoke})
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            message = f"the test's definition is not valid: {'; '.join(faults)}"
            raise Refusal(message, BAD_SUITE) from None

    def definition(self) -> dict[str, Any]:
        """Plain JSON with the suite's own keys. Values that the suite spells out are not masked."""
        definition = self.model_dump(mode="json", exclude_none=True)
        if self.stages:
            del definition["run"]["script"]
        return definition

    def with_timeout(self, seconds: float) -> "Test":
        """The new limit is part of the definition, so that a rerun has it too."""
        definition = self.definition()
        definition["run"]["timeout"] = seconds
        for stage in definition.get("stages", ()):
            stage.pop("timeout", None)
        return Test.from_definition(definition, self.source.file, self.is_smoke)

    def smoke(self) -> "Test":
        if self.is_smoke:
            return self
        if self.smoke_test is None:
            message = f"{self.source}: {quoted(self.name)} has no `smoke_test`"
            raise Refusal(message, BAD_SELECTION)
        full = self.definition()
        for key in ("smoke_test", *WHOLE_IN_SMOKE_TEST):
            full.pop(key, None)
        smoke = Test.from_definition(_overlaid(full, self.smoke_test), self.source.file, True)
        return smoke.model_copy(update={"source": self.source})

    @property
    def script(self) -> str:
        if self.is_smoke and not (self.stage or self.stages):
            return smoke_script(self.run.script).text
        return self.run.script

    @property
    def folder(self) -> Path:
        base, path = self.source.file.parent, self.working_dir
        if path.startswith("//"):
            # Without a checkout, assume Ray's layout, where the suite is in release/.
            base, path = repository_root(base) or base.parent, path.lstrip("/")
        return Path(os.path.normpath(base / path))

    @property
    def limits(self) -> dict[str, Limit]:
        return (self.alert_limits or {}) | (self.expect or {})

    @property
    def alert_warning(self) -> str | None:
        """Says so if the test names an alert that checks nothing."""
        if self.alert == DEFAULT_ALERT or self.alert_limits:
            return None
        if self.alert_limits is None:
            return (
                f"alert {quoted(self.alert)} is not defined in an ALERTS entry, and checks nothing"
            )
        return f"alert {quoted(self.alert)} has no limits for {quoted(self.name)}"

    @property
    def declared_variables(self) -> list[tuple[str, str | None]]:
        """Later ones override earlier ones. None stands for a copy from the environment."""
        byod = self.cluster.byod if self.cluster else None
        layers = byod.runtime_env if byod else None, self.env, self.run.env
        written = (pairs(layer) for layer in layers if isinstance(layer, dict | tuple))
        return [pair for layer in written for pair in layer.items()]

    def env_file_variables(self) -> dict[str, str]:
        """Read when asked for, so that what the file holds is in no definition."""
        if not isinstance(self.env, str):
            return {}
        path = find_env_file(self.source.file.parent, self.env)
        return read_env_file(path) if path else {}

    def variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """What to add to the workload's environment."""
        variables = self.env_file_variables()
        variables |= resolve(dict(self.declared_variables), {**environ, **variables})
        return variables | ({"IS_SMOKE_TEST": "1"} if self.is_smoke else {})


def repository_root(folder: Path) -> Path | None:
    return next((root for root in (folder, *folder.parents) if os.path.exists(root / ".git")), None)


def _overlaid(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: _overlaid(base.get(key), value) for key, value in over.items()}
