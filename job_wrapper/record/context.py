"""A run's context: what ran, on which machine, and how the run relates to others.

Every field has a default, because an ingested run or one that never started says little. The types
are not frozen, since that would double what they add to the start of every run.
"""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, field
from enum import Enum
from typing import Any, TypeVar

from job_wrapper.record.summary import Summary, known_fields

Kind = TypeVar("Kind", bound="Origin")

# Readers tell a run's kind by whether these are present, so they are not written as null.
_ONLY_IF_SET = ("test", "backend", "invocation", "parent", "stage", "triggered_by")


class Purpose(str, Enum):
    """Why a run was made. Only a TEST counts towards a test's state and baseline."""

    TEST = "test"
    BISECT = "bisect"
    AB = "ab"  # one trial of a paired comparison, or the record of its result
    REPRODUCTION = "reproduction"  # a rerun on code that may be older than the original's


@dataclass
class RecordedTest:
    """A suite's test, with a placeholder for each of its secrets."""

    definition: dict[str, Any] = field(default_factory=dict)
    is_whole: bool = False  # no part of the definition was lost to masking
    is_smoke: bool = False
    suite_file: str = ""
    suite_file_in_repository: str | None = None
    # The wrapper needs these two to mask as the runner does.
    name: str | None = None
    secret_variables: Sequence[str] = ()

    @property
    def team(self) -> str | None:
        return self._text("team")

    @property
    def frequency(self) -> str | None:
        return self._text("frequency")

    @property
    def image(self) -> str | None:
        return self._text("image")

    @property
    def inputs(self) -> Sequence[str]:
        return inputs if isinstance(inputs := self.definition.get("inputs"), list | tuple) else ()

    @property
    def has_cluster(self) -> bool:
        return bool(self.definition.get("cluster"))

    @property
    def declared_metrics(self) -> dict[str, Any]:
        return declared if isinstance(declared := self.definition.get("metrics"), dict) else {}

    @property
    def metric_prefix(self) -> str:
        """A stage's metrics are declared under the names that they have in the whole test."""
        return f"{stage}." if (stage := self.definition.get("stage")) else ""

    @property
    def limited_names(self) -> list[str]:
        """The names and globs that have a limit."""
        sections = (self.definition.get(key) for key in ("expect", "alert_limits"))
        names = (name for each in sections if isinstance(each, dict) for name in each)
        return [name.removeprefix("perf_metrics.") for name in names]

    @property
    def is_stable(self) -> bool:
        return self.definition.get("stable") is not False

    @property
    def compute_file(self) -> str | None:
        cluster = self.definition.get("cluster")
        return cluster.get("cluster_compute") if isinstance(cluster, dict) else None

    def _text(self, key: str) -> str | None:
        return text if isinstance(text := self.definition.get(key), str) else None


@dataclass
class BackendChoice:
    """The back end that was asked for."""

    name: str | None = None
    address: str | None = None


@dataclass
class Build:
    """The CI build that started the run."""

    service: str | None = None
    build: str | None = None
    url: str | None = None
    job: str | None = None
    pipeline: str | None = None
    branch: str | None = None
    commit: str | None = None
    attempt: str | None = None  # GitHub counts how often a person has run the build again.


@dataclass
class Origin:
    """The part of the context that the runner knows before the job starts."""

    test: RecordedTest | None = None
    purpose: Purpose = Purpose.TEST
    backend: BackendChoice | None = None
    backend_is_for_all: bool = True  # if not, a stage may have a back end of its own
    upload: str | None = None
    invocation: str | None = None  # shared by the runs of one `test` or `rerun` command
    invocation_size: int = 0
    invocation_position: int | None = None
    attempt: int | None = None
    retry_of: str | None = None
    rerun_of: str | None = None
    parent: str | None = None  # the staged run that this run is a stage of
    stage: str | None = None
    triggered_by: str | None = None
    waits_for_nodes: bool = False  # the first prepare command is ours, and does that
    # A wrapper finds these out for itself, unless it is on a machine that cannot know them.
    git_commit: str | None = None
    ci: Build | None = None
    branch: str | None = None  # None for a detached HEAD, and in records of formats 1 and 2
    pull_request: str | None = None  # its number
    base_branch: str | None = None  # the branch that the pull request is to be merged into
    default_branch: str | None = None
    is_dirty: bool | None = None  # tracked files had uncommitted changes

    @classmethod
    def from_json(cls: type[Kind], stored: dict[str, Any]) -> Kind:
        """The inverse of `as_json`. It checks no types, as RunRecord does for its readers."""
        values = known_fields(cls, stored)
        values["purpose"] = Purpose(values.get("purpose", "test"))
        for key, kind in _NESTED.items():
            if nested := values.pop(key, None):
                values[key] = kind(**known_fields(kind, nested))
        return cls(**values)

    def describe_in(self, summary: Summary) -> None:
        """Give the summary the facts that it lacks."""
        build = self.ci or Build()
        summary.commit = summary.commit or self.git_commit or build.commit
        summary.branch = summary.branch or self.branch
        summary.pull_request = summary.pull_request or self.pull_request
        summary.build_url = summary.build_url or build.url
        summary.team = summary.team or (self.test.team if self.test else None)

    @property
    def is_part_of_another(self) -> bool:
        return bool(self.parent or self.triggered_by)

    def as_json(self, mask: Callable[[Any], Any] = dict) -> dict[str, Any]:
        values = mask(asdict(self)) | {"purpose": self.purpose.value}
        return {key: value for key, value in values.items() if value or key not in _ONLY_IF_SET}


@dataclass
class RunLimits:
    """The workload's limits, in seconds and bytes."""

    timeout: int | float | None = None
    timeout_is_a_pass: bool = False
    idle_timeout: int | float | None = None
    grace: int | float | None = None
    memory_bytes: int | None = None


@dataclass
class Collecting:
    """The flags that say what to collect, under the names that they have in a suite."""

    secrets: tuple[str, ...] = ()
    case_start: tuple[str, ...] = ()
    case_result: tuple[str, ...] = ()
    artifact_path: str | None = None
    results: tuple[str, ...] = ()
    tty: bool = False


@dataclass
class Cpu:
    """The machine's processor."""

    model: str | None = None
    count: int | None = None  # the machine's
    usable: int | float | None = None  # what its affinity and its cgroup's quota leave the run


@dataclass
class Gpu:
    """The GPUs that the run can see."""

    model: str | None = None
    count: int | None = None
    driver: str | None = None


@dataclass
class Memory:
    """The machine's memory."""

    total_bytes: int | float | None = None
    cgroup_limit_bytes: int | None = None


@dataclass
class Context(Origin):
    """The origin, with what the wrapper knows of its command and its machine."""

    command: str | None = None
    prepare_commands: tuple[str, ...] = ()
    command_is_whole: bool = False  # no part of the commands was lost to masking
    working_dir: str | None = None
    limits: RunLimits = field(default_factory=RunLimits)
    collecting: Collecting = field(default_factory=Collecting)
    host: str | None = None
    platform: str | None = None
    cpu: Cpu = field(default_factory=Cpu)
    gpu: Gpu | None = None
    memory: Memory = field(default_factory=Memory)
    python: str | None = None
    job_wrapper: str | None = None
    # A benchmark tool's own notes on the machine, by the tool's name.
    tools: dict[str, dict[str, Any]] = field(default_factory=dict)

    @property
    def commit(self) -> str | None:
        """The checkout's commit, or the one that the CI service names."""
        return self.git_commit or (self.ci.commit if self.ci else None)


_NESTED = {
    "test": RecordedTest,
    "backend": BackendChoice,
    "ci": Build,
    "limits": RunLimits,
    "collecting": Collecting,
    "cpu": Cpu,
    "gpu": Gpu,
    "memory": Memory,
}
