"""The smaller parts of a record: stages, processes, samples, and where it came from."""

from dataclasses import dataclass, field
from enum import Enum
from typing import Any, Literal


class StageState(str, Enum):
    PENDING = "pending"
    RUNNING = "running"
    PASSED = "passed"
    FAILED = "failed"
    REUSED = "reused"
    SKIPPED = "skipped"
    CANCELLED = "cancelled"
    STARTED = "started"  # a triggered test that is not waited for
    LOST = "lost"


@dataclass
class StageRecord:
    name: str
    kind: str = "script"
    state: StageState = StageState.PENDING
    run_id: str | None = None
    seconds: float | None = None
    reused_from: str | None = None
    reason: str = ""


@dataclass(frozen=True)
class Process:
    pid: int
    command: str | None = None
    state: str = ""
    cores_in_use: float | None = None
    cpu_seconds: float | None = None
    memory_bytes: int = 0
    python_stack: str | None = None


@dataclass(frozen=True)
class Snapshot:
    """The run's busiest processes, just before we stopped them."""

    process_count: int = 0
    processes: tuple[Process, ...] = ()


@dataclass(frozen=True)
class Samples:
    """One measure of the machine or the workload over the time of the run."""

    metric: str
    instance: str | None
    points: list[tuple[float, float]]  # Unix time and value


@dataclass(frozen=True)
class OutputFile:
    sha256: str
    is_program: bool


@dataclass(frozen=True)
class OutputList:
    """The files that a stage's run made, by their paths from its working directory."""

    files: dict[str, OutputFile]
    faults: dict[str, str] = field(default_factory=dict)  # why the record has no true copy
    older: tuple[str, ...] = ()  # the files among the outputs that the run only found there


@dataclass
class JobRef:
    """All that it takes to follow a job. A remote one's is saved, for `attach` and `cancel`."""

    backend: str
    address: str | None
    handle: dict[str, Any]
    start_timeout: float = 0
    time_limit: float | None = None
    upload_timeout: float = 300


SourceKind = Literal["summary", "results", "log", "bucket", "folder"]


@dataclass(frozen=True)
class Provenance:
    """Where a run that was not made on this machine came from."""

    kind: SourceKind
    source: str
    label: str | None = None
    order: str | None = None  # sorts the runs that have neither a date nor a version

    @property
    def is_whole_record(self) -> bool:
        """Whether the source was a run's own folder, of which another copy thus exists."""
        return self.kind in ("bucket", "folder")
