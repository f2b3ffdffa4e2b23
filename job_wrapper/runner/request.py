"""What the runner is asked to do, the job that it makes of that, and what comes of it."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

from job_wrapper.backends import Backend, Job, find_backend
from job_wrapper.errors import Refusal
from job_wrapper.record.context import BackendChoice, Origin, Purpose
from job_wrapper.record.home import folder_of, new_run_id
from job_wrapper.record.run import RunRecord
from job_wrapper.record.verdict import Code, Status, Verdict
from job_wrapper.runner.definitions import masker_for, record_definition
from job_wrapper.store.delivery import Destinations
from job_wrapper.store.recorder import Recorder
from job_wrapper.suite import Test
from job_wrapper.suite.byod import without_expanded
from job_wrapper.wrapper.plan import Plan, Step


@dataclass(frozen=True)
class Settings:
    """The choices of one `test` or `rerun` command. None leaves it to the test."""

    invocation: str = field(default_factory=new_run_id)
    invocation_size: int = 1  # how many tests the command runs
    position: int = 0  # which of them this is
    purpose: Purpose = Purpose.TEST
    backend: str | None = None
    address: str | None = None
    upload: str | None = None
    upload_timeout: float = Plan.upload_timeout
    require_upload: bool = False  # a record that does not reach the store fails the command
    # These two are templates, which runner/placement.py fills in for each test.
    image: str | None = None
    image_repository: str | None = None
    start_timeout: float = 1800.0
    retries: int | None = None
    retry_delay: float = 5.0
    summary_file: str | None = None
    junit: str | None = None
    force: bool = False  # no stage is reused


@dataclass(frozen=True)
class Resumption:
    """The run of each stage that is not repeated, and the store that may have those runs."""

    runs: Mapping[str, str]
    upload: str | None


@dataclass(frozen=True)
class RunRequest:
    test: Test
    settings: Settings
    rerun_of: str | None = None
    resumption: Resumption | None = None
    parent: str | None = None  # the staged run that this is a stage of
    stage: str | None = None
    triggered_by: str | None = None

    @property
    def backend(self) -> str:
        return self.settings.backend or self.test.backend or "local"

    def new_backend(self) -> Backend:
        return find_backend(self.backend)(self.settings.address)

    def recorder(self, run_id: str) -> Recorder:
        """Return an empty record of that run of the test. Nothing is written yet."""
        test = self.test
        return Recorder.begin(folder_of(run_id), test.name, self.settings.upload, masker_for(test))

    @contextlib.contextmanager
    def new_run(self) -> Iterator[Recorder]:
        """Make a run's folder, which we own until the block ends. Raises Refusal."""
        recorder = self.recorder(new_run_id())
        try:
            recorder.folder.path.mkdir(parents=True)
        except OSError as error:
            problem = f"cannot create {recorder.folder.path}: {error.strerror}"
            raise Refusal(f"{problem}; set JOB_WRAPPER_HOME", Code.SETUP) from None
        with recorder.folder.owned_if_free():
            yield recorder

    def origin(self, attempt: int = 1, retry_of: str | None = None) -> Origin:
        """What a run's context says of the test, and of how the run relates to others."""
        settings = self.settings
        return Origin(
            test=record_definition(self.test),
            purpose=Purpose(settings.purpose),
            backend=BackendChoice(self.backend, settings.address),
            backend_is_for_all=bool(settings.backend or not self.test.stages),
            upload=settings.upload,
            invocation=settings.invocation,
            invocation_size=settings.invocation_size,
            invocation_position=settings.position,
            attempt=attempt,
            retry_of=retry_of,
            rerun_of=self.rerun_of,
            parent=self.parent,
            stage=self.stage,
            triggered_by=self.triggered_by,
        )

    def job(self, backend: Backend, run_id: str, origin: Origin) -> Job:
        test, run, settings = self.test, self.test.run, self.settings
        node_wait = backend.node_wait(test) if run.wait_for_nodes else None
        prepare_timeout = run.timeout if run.prepare_timeout is None else run.prepare_timeout
        prepare = Step(run.prepare, prepare_timeout or None) if run.prepare else None
        plan = Plan(
            name=test.name,
            workload=Step(test.script, run.timeout or None),
            prepare=tuple(step for step in (node_wait, prepare) if step),
            timeout_is_a_pass=run.long_running,
            grace=Plan.grace if run.grace is None else run.grace,
            tty=bool(run.tty),
            idle_timeout=run.idle_timeout or None,
            memory_limit=run.memory_limit,
            secret_variables=run.secrets or (),
            case_start_patterns=run.case_start or (),
            case_result_patterns=run.case_result or (),
            artifact_path=run.artifact_path,
            results=run.results or (),
            outputs=test.outputs or (),
            destinations=Destinations(root=settings.upload),
            upload_timeout=settings.upload_timeout,
            run_id=run_id,
            working_dir=str(test.folder),
            origin=replace(origin, waits_for_nodes=bool(node_wait)),
        )
        layer = getattr(test.image_on(self.backend), "layer", None)
        variables = without_expanded(test.variables(os.environ), layer)
        return Job(run_id, test, plan, variables, settings.start_timeout)


@dataclass
class TestResult:
    """A test and its attempts. There are none if a cancel came before its turn."""

    test: Test
    name: str  # with any secret masked
    attempts: list[RunRecord] = field(default_factory=list)
    retry_is_due: bool = False  # a retry is due, and is left to Buildkite
    requires_upload: bool = False  # a record that is missing from the store fails the command

    @classmethod
    def of(cls, test: Test) -> "TestResult":
        return cls(test, masker_for(test).mask_name(test.name))

    @property
    def passed(self) -> bool:
        return self.verdict.passed

    @property
    def seconds(self) -> float:
        return sum(attempt.summary.total_time_taken or 0 for attempt in self.attempts)

    @property
    def verdict(self) -> Verdict:
        if self.attempts:
            return self.attempts[-1].verdict
        reason = "The tests were cancelled before this one had a record."
        return Verdict(Status.CANCELLED, 0, reason)
