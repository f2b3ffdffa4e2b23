"""A test as a Ray job."""

import contextlib
import hashlib
import math
import time
from collections.abc import Mapping
from typing import Any

from job_wrapper.backends.contract import (
    Backend,
    Fault,
    Handle,
    Job,
    JobState,
    JobStatus,
    UnconfirmedSubmit,
    UntrustedHandle,
    bad_config,
)
from job_wrapper.backends.kit.log_protocol import MOST_RECORD_BYTES
from job_wrapper.backends.kit.packing import FOLDER, make_zip
from job_wrapper.backends.ray.api import Dashboard, JobLog, find_address, token_expiry
from job_wrapper.backends.ray.driver import ENTRYPOINT, RuntimeEnv, wait_for_nodes
from job_wrapper.errors import Refusal
from job_wrapper.record.verdict import Code
from job_wrapper.suite import Test
from job_wrapper.units import format_size
from job_wrapper.wrapper.plan import Step

_SLOWEST_POLL_SECONDS = 2.0
_LIVE = ("PENDING", "RUNNING")
_CODES = {
    "RUNTIME_ENV_SETUP_FAILURE": Code.REMOTE_SETUP,
    "JOB_SUPERVISOR_ACTOR_START_TIMEOUT": Code.START_TIMEOUT,
    "JOB_SUPERVISOR_ACTOR_UNSCHEDULABLE": Code.RESOURCES,
}
_MOST_CHARACTERS = 700
_MOST_PACKAGE_BYTES = 100 << 20


class Submission:
    """What is sent to Ray: one package with the working directory and the kit, and one request."""

    def __init__(self, job: Job) -> None:
        self._job, self.id = job, _id_of(job.run_id)
        self._env = env = RuntimeEnv(job, (".gitignore", ".rayignore"), MOST_RECORD_BYTES)
        try:
            # The plan makes each run's package unique, so no run sees the files that another wrote.
            self.package = make_zip(env.files, _MOST_PACKAGE_BYTES)
        except OverflowError:
            largest = max(env.own_files, key=lambda name: env.own_files[name].stat().st_size)
            raise bad_config(
                f"zipped, the working_dir is more than the {format_size(_MOST_PACKAGE_BYTES)} that "
                f"Ray takes; list large files, such as {largest}, in its .rayignore or .gitignore"
            ) from None
        self.package_name = f"_ray_pkg_{hashlib.sha256(self.package).hexdigest()[:32]}.zip"

    def describe(self) -> dict[str, Any]:
        package = {"bytes": len(self.package), "working_dir": sorted(self._env.own_files)}
        return {
            f"PUT /api/packages/gcs/{self.package_name}": package
            | {FOLDER: self._env.kit.describe()},
            "POST /api/jobs/": self.request(masked=True),
        }

    def request(self, *, masked: bool = False) -> dict[str, Any]:
        job = self._job
        runtime_env: dict[str, Any] = {
            "working_dir": f"gcs://{self.package_name}",
            "env_vars": self._env.variables(masked=masked),
            # Ray ends a `pip install` that takes longer, whether or not we are still there.
            "config": {"setup_timeout_seconds": math.ceil(min(job.start_timeout, 1e9)) + 60},
        }
        if self._env.pip:
            runtime_env["pip"] = {"packages": self._env.pip, "pip_check": False}
        return {
            "submission_id": self.id,
            "entrypoint": ENTRYPOINT,
            "runtime_env": runtime_env,
            "metadata": {**job.tags, "test": job.test.name, "run_id": job.run_id},
        }


class RayBackend(Backend):
    poll_seconds = 0.1  # `status` and `logs` slow down by themselves

    def __init__(self, address: str | None) -> None:
        super().__init__(address)
        self._submission: Submission | None = None
        self._log: JobLog | None = None
        self._status = JobStatus(JobState.STARTING)
        self._node_id: str | None = None  # where the job runs or ran
        self._asked_at, self._since = 0.0, time.monotonic()
        self._is_cancelled = False

    def node_wait(self, test: Test) -> Step | None:
        return wait_for_nodes(test)

    def render(self, job: Job) -> dict[str, Any]:
        return {"address": find_address(self.address), **self._submission_of(job).describe()}

    def handle(self, job: Job) -> Handle:
        return {"address": find_address(self.address), "id": _id_of(job.run_id)}

    def submit(self, job: Job, handle: Handle) -> Handle:
        dashboard, submission = Dashboard(handle["address"]), self._submission_of(job)
        try:
            dashboard.upload(submission.package_name, submission.package)
        except Fault as fault:
            raise Fault(str(fault), Code.SUBMISSION) from None
        if self._is_cancelled:
            raise Refusal("the job was cancelled before it was sent", Code.SUBMISSION)
        try:
            dashboard.submit(submission.request())
        except Fault as fault:
            raise UnconfirmedSubmit(str(fault), Code.SUBMISSION) from None
        self._submission, self._since = None, time.monotonic()
        return handle | {"url": f"{handle['address']}/#/jobs/{handle['id']}"}

    def status(self, handle: Handle) -> JobStatus:
        if time.monotonic() - self._asked_at >= self._pause():
            self._asked_at = time.monotonic()
            try:
                details = Dashboard(handle["address"]).job(handle["id"])
            except (Fault, Refusal):
                time.sleep(_SLOWEST_POLL_SECONDS / 4)
                self._asked_at = 0  # the last answer must not pass for a new one
                raise
            self._status = read_status(details)
            self._node_id = (details or {}).get("driver_node_id") or self._node_id
        return self._status

    def logs(self, handle: Handle) -> bytes:
        if not self._node_id:
            return b""
        self._log = self._log or JobLog(Dashboard(handle["address"]), handle["id"], self._node_id)
        return self._log.read(self._pause(), job_has_ended=self._status.state is JobState.ENDED)

    def cancel(self, handle: Handle) -> None:
        self._is_cancelled, self._since = True, time.monotonic()
        Dashboard(handle["address"]).stop(handle["id"])

    def live_jobs(self, handle: Handle, tag: str, value: str) -> dict[str, Mapping[str, str]]:
        jobs = Dashboard(handle["address"]).jobs()
        found = (job.get("metadata") or {} for job in jobs if job.get("status") in _LIVE)
        return {tags["run_id"]: tags for tags in found if tags.get(tag) == value}

    def credentials_expiry(self, handle: Handle) -> float | None:
        return token_expiry()

    def checked_handle(self, stored: Handle, run_id: str) -> Handle:
        with contextlib.suppress(Refusal):
            if find_address(self.address) == stored["address"]:
                return {"address": stored["address"], "id": _id_of(run_id)}
        raise UntrustedHandle(
            f"the record says that the job is at {stored['address']}, and your token goes there "
            "only if you give that as --address"
        )

    def cleanup(self, handle: Handle) -> None:
        """Ray drops the package by itself, and the job stays in the dashboard for people to see."""

    def _submission_of(self, job: Job) -> Submission:
        self._submission = self._submission or Submission(job)
        return self._submission

    def _pause(self) -> float:
        """The time between polls: short just after a submit or a cancel, when news is near."""
        return min((time.monotonic() - self._since) / 20, _SLOWEST_POLL_SECONDS)


def _id_of(run_id: str) -> str:
    return f"job-wrapper-{run_id}"


def read_status(details: dict[str, Any] | None) -> JobStatus:
    if details is None:
        message = "Ray no longer knows the job, as after a restart of its head node"
        return JobStatus(JobState.ENDED, message, Fault(message))
    state, message = details["status"], _condense(details.get("message") or "")
    if state == "PENDING":
        return JobStatus(JobState.STARTING, message)
    if state == "RUNNING":
        return JobStatus(JobState.RUNNING)
    exit_code = details.get("driver_exit_code")
    # If the wrapper exited with a code of its own, its record says why.
    if state == "FAILED" and (exit_code is None or exit_code < 0):
        code = _CODES.get(details.get("error_type") or "", Code.PLATFORM)
        return JobStatus(JobState.ENDED, message, Fault(message, code))
    return JobStatus(JobState.ENDED, message)


def _condense(message: str) -> str:
    """Shorten Ray's message, which has what went wrong first, then a traceback, then the cause."""
    text = " ".join(message.partition(", last available logs")[0].split())
    if len(text) <= _MOST_CHARACTERS:
        return text
    head = text.partition(" Traceback (")[0][: _MOST_CHARACTERS // 4]
    return f"{head} ... {text[len(head) - _MOST_CHARACTERS :]}"
