"""What to run, under which limits, and where the record goes."""

import json
import math
from dataclasses import asdict, dataclass, field
from typing import Any

from job_wrapper.record.context import Origin
from job_wrapper.store.delivery import Destinations

DEFAULT_TIMEOUT = 3600.0


@dataclass(frozen=True)
class Step:
    """Shell text and its time limit, which is None for no limit."""

    command: str
    timeout: float | None = DEFAULT_TIMEOUT


@dataclass
class Plan:
    """All that a wrapper is told."""

    name: str
    workload: Step
    prepare: tuple[Step, ...] = ()
    timeout_is_a_pass: bool = False
    grace: float = 5.0
    # Set where a platform kills a cancelled job sooner than `grace` would allow.
    longest_cancel_grace: float | None = None
    tty: bool = False
    passes_input: bool = False  # The workload reads our standard input.
    idle_timeout: float | None = None
    memory_limit: int | None = None
    log_limit: int = 1 << 30
    log_format: str = "text"
    secret_variables: tuple[str, ...] = ()
    case_start_patterns: tuple[str, ...] = ()
    case_result_patterns: tuple[str, ...] = ()
    artifact_path: str | None = None
    results: tuple[str, ...] = ()  # Globs, which start from the working directory.
    outputs: tuple[str, ...] = ()  # of a stage, relative to the working directory
    destinations: Destinations = field(default_factory=Destinations)
    upload_timeout: float = 300.0
    require_upload: bool = False
    output_file: str | None = None
    summary_file: str | None = None
    # Set by the runner, which names the run before it starts and says which test it is.
    run_id: str | None = None
    working_dir: str | None = None
    origin: Origin = field(default_factory=Origin)
    warnings: tuple[str, ...] = ()  # for the summary

    @property
    def steps(self) -> tuple[Step, ...]:
        """Every command, in the order in which they run."""
        return *self.prepare, self.workload

    @property
    def total_timeout(self) -> float:
        """The seconds that the commands may take together, which is infinite without a limit."""
        return sum(step.timeout or math.inf for step in self.steps)

    @property
    def cancel_grace(self) -> float:
        return min(self.grace, self.longest_cancel_grace or self.grace)

    def to_json(self) -> str:
        return json.dumps(asdict(self))

    @classmethod
    def from_json(cls, text: str | bytes) -> "Plan":
        return cls.from_values(json.loads(text))

    @classmethod
    def from_values(cls, plain: dict[str, Any]) -> "Plan":
        values: dict[str, Any] = {
            key: tuple(value) if isinstance(value, list) else value for key, value in plain.items()
        }
        values["workload"] = Step(**values["workload"])
        values["prepare"] = tuple(Step(**step) for step in values["prepare"])
        values["destinations"] = Destinations(**values["destinations"])
        values["origin"] = Origin.from_json(values["origin"])
        return cls(**values)
