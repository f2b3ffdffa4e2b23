"""A test: the keys that a suite gives it, and what follows from them."""

import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, ClassVar, Literal, get_args

from pydantic import Field, InstanceOf, ValidationError, model_validator

from job_wrapper.errors import Refusal
from job_wrapper.record.metric import Declarations
from job_wrapper.suite.faults import BAD_SELECTION, BAD_SUITE, SuiteLine, quoted
from job_wrapper.suite.schema.backends import (
    SECTIONS,
    Anyscale,
    Cluster,
    Image,
    Kubernetes,
    SageMaker,
)
from job_wrapper.suite.schema.metrics import Limit, Limits, Metrics
from job_wrapper.suite.schema.stage import Stage
from job_wrapper.suite.schema.values import (
    CasePatterns,
    Duration,
    Line,
    Lines,
    Memory,
    Script,
    Section,
    TimeLimit,
)
from job_wrapper.suite.schema.variables import (
    NameOrVariables,
    Variables,
    find_env_file,
    pairs,
    read_env_file,
    resolve,
)
from job_wrapper.suite.smoke import smoke_script

DEFAULT_SUITE = Path("release_tests.yaml")

Frequency = Literal["manual", "multi", "nightly", "nightly-3x", "weekly", "monthly", "disabled"]
FREQUENCIES: tuple[str, ...] = get_args(Frequency)
DEFAULT_ALERT = "default"
# A loaded test's `smoke_test` holds these keys in full, and not only where they differ.
WHOLE_IN_SMOKE_TEST = ("expect", "alert_limits")
# This stands in for `run.script` in a staged test, whose `run` only has what its stages share.
NO_SCRIPT = "(stages)"


class WaitForNodes(Section):
    num_nodes: int = Field(ge=0, description="Live nodes to wait for, the head included")
    timeout: Duration = Field(3000, description="How long to wait")


class Run(Section):
    script: Script = Field(description="The workload, as shell text")
    timeout: TimeLimit = Field(3600, description="The workload's time limit; 0 for none")
    long_running: bool = Field(False, description="Reaching run.timeout passes; exit 124 does not")
    idle_timeout: TimeLimit | None = Field(None, description="Stop after this long with no output")
    memory_limit: Memory | None = Field(None, description="Stop above this much memory")
    grace: Duration | None = Field(None, description="Time between SIGTERM and SIGKILL")
    tty: bool | None = Field(None, description="Give the workload a terminal to write to")
    prepare: str | None = Field(None, description="Shell text to run before the workload")
    prepare_timeout: TimeLimit | None = Field(None, description="By default, run.timeout")
    wait_for_nodes: WaitForNodes | None = Field(None, description="Wait for the cluster first")
    env: Variables | None = Field(None, description="Variables; a bare name is copied")
    secrets: Lines | None = Field(None, description="More variables whose values are masked")
    case_start: CasePatterns | None = Field(
        None, description="Regex with (?P<name>...) for a case's first line"
    )
    case_result: CasePatterns | None = Field(None, description="Regex for a line that ends one")
    artifact_path: Line | None = Field(None, description="A file or folder to keep with the run")
    results: Lines | None = Field(None, description="Globs for the files that a tool writes")
    num_retries: int = Field(1, ge=0, le=10, description="The whole budget for retries")
    retry_on_failure: bool = Field(False, description="The test's own failures are retried too")
    type: Literal["anyscale_job", "job", "command", "sdk_command", "client"] | None = None
    file_manager: Literal["sdk", "client", "job"] | None = None
    build_timeout: TimeLimit | None = None
    session_timeout: TimeLimit | None = None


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
    backend: Line | None = Field(None, description="Where it runs; by default, on this machine")
    env: NameOrVariables | None = Field(None, description="Variables, or an <env>.env file's name")
    run: Run = Field(description="What to execute, and within which limits")
    stages: tuple[Stage, ...] | None = Field(None, min_length=1, description="Steps, in order")
    cluster: Cluster | None = None
    anyscale: Anyscale | None = Field(None, description="For the anyscale back end")
    sagemaker: SageMaker | None = Field(None, description="For the sagemaker back end")
    kubernetes: Kubernetes | None = Field(None, description="For the kubernetes back end")
    expect: Limits | None = Field(None, description="Limits on results and cases, by metric")
    metrics: Metrics | None = Field(None, description="Units and directions, by name or glob")
    fail_on_regression: bool = Field(False, description="A metric worse than its history fails it")
    alert: Line = Field(DEFAULT_ALERT, description="A set of limits: built in, or from ALERTS")
    repeated_run: int = Field(1, ge=1, le=1000, description="How many steps a pipeline gives it")
    smoke_test: dict[str, Any] | None = Field(None, description="What differs on a smoke run")
    python: Line | None = Field(None, description="The Python of its image, for --image")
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
    __test__: ClassVar[bool] = False  # otherwise pytest collects it wherever it is imported

    source: InstanceOf[SuiteLine] = Field(exclude=True)
    is_smoke: bool = Field(False, exclude=True)
    alert_limits: Limits | None = None  # None if the suite does not define the alert
    triggered: dict[str, Triggered] | None = None  # every test that its triggers lead to
    image: str | None = None  # what --image came to for this test
    # Only a test made from a stage has these. Paths start from `folder`; an input may be a glob.
    stage: str | None = None
    inputs: tuple[str, ...] | None = None
    outputs: tuple[str, ...] | None = None

    @classmethod
    def from_definition(
        cls, definition: Mapping[str, Any], suite_file: Path | str, is_smoke: bool = False
    ) -> "Test":
        """Rebuild the test that `definition()` was taken from. The suite file need not exist."""
        source = SuiteLine(Path(os.path.abspath(suite_file)))
        try:
            return cls.model_validate({**definition, "source": source, "is_smoke": is_smoke})
        except ValidationError as error:
            faults = (f"{'.'.join(map(str, e['loc']))}: {e['msg']}" for e in error.errors())
            message = f"the test's definition is not valid: {'; '.join(faults)}"
            raise Refusal(message, BAD_SUITE) from None

    def definition(self) -> dict[str, Any]:
        """Return plain JSON with the suite's own keys. Secrets in the suite are not masked."""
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

    def forms(self) -> list["Test"]:
        """Return the test itself and, if it has one, its smoke form."""
        return [self] if self.smoke_test is None else [self, self.smoke()]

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
    def declarations(self) -> Declarations:
        return Declarations({name: vars(each) for name, each in (self.metrics or {}).items()})

    @property
    def alert_problem(self) -> str | None:
        """Why the test must not start, if it names an alert that checks nothing."""
        if self.alert == DEFAULT_ALERT or self.alert_limits:
            return None
        if self.alert_limits is None:
            return f"alert {quoted(self.alert)} is neither built in nor in an ALERTS entry"
        form = "the smoke form of " if self.is_smoke else ""
        return (
            f"alert {quoted(self.alert)} has no limits for {form}{quoted(self.name)}; "
            f"give it some in an ALERTS entry, or set `alert: {DEFAULT_ALERT}`"
        )

    def image_on(self, backend: str) -> Image | None:
        """The image in the test's section for that back end."""
        section = getattr(self, backend) if backend in SECTIONS else None
        if isinstance(section, Kubernetes):
            return section.workload_image
        return section.image if section else None

    @property
    def declared_variables(self) -> list[tuple[str, str | None]]:
        """Later variables override earlier ones. None stands for a copy from the environment."""
        byod = self.cluster.byod if self.cluster else None
        layers = byod.runtime_env if byod else None, self.env, self.run.env
        written = (pairs(layer) for layer in layers if isinstance(layer, dict | tuple))
        return [pair for layer in written for pair in layer.items()]

    @property
    def env_name(self) -> str | None:
        """Names the `<env>.env` file. As in Ray, a test with a cluster has `aws` by default."""
        if isinstance(self.env, str):
            return self.env
        return "aws" if self.cluster else None

    def env_file_variables(self) -> dict[str, str]:
        """The file is read only now, so that its values never enter a definition."""
        path = self.env_name and find_env_file(self.source.file.parent, self.env_name)
        return read_env_file(path) if path else {}

    def variables(self, environ: Mapping[str, str]) -> dict[str, str]:
        """Return the variables to add to the workload's environment."""
        variables = self.env_file_variables()
        variables |= resolve(dict(self.declared_variables), {**environ, **variables})
        return variables | ({"IS_SMOKE_TEST": "1"} if self.is_smoke else {})


def first_by_name(tests: Sequence[Test]) -> dict[str, Test]:
    """Where two tests share a name, the name means the first."""
    return {test.name: test for test in reversed(tests)}


def repository_root(folder: Path) -> Path | None:
    return next((root for root in (folder, *folder.parents) if os.path.exists(root / ".git")), None)


def _overlaid(base: Any, over: Any) -> Any:
    if not (isinstance(base, dict) and isinstance(over, dict)):
        return over
    return base | {key: _overlaid(base.get(key), value) for key, value in over.items()}


class Rule(Section):
    tests: Lines = Field(("*",), description="Names or globs of the tests that it applies to")
    smoke: bool | None = Field(None, description="Only smoke runs, or only full ones")
    expect: Limits = Field(description="Limits, by metric")
