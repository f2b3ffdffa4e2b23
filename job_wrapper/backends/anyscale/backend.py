"""A test as an Anyscale job."""

import contextlib
import json
import math
import os
import re
import shutil
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future
from pathlib import Path
from typing import Any

from job_wrapper.backends.anyscale.api import (
    Api,
    JobLog,
    default_host,
    finish_submit,
    job_config,
    may_have_made_a_job,
)
from job_wrapper.backends.anyscale.compute import in_current_schema, without_nulls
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
from job_wrapper.backends.images import ImageBuilder, image_name
from job_wrapper.backends.kit.packing import FOLDER, LOG_RECORD_BYTES
from job_wrapper.backends.kit.working_dir import is_executable, open_source
from job_wrapper.backends.ray.driver import ENTRYPOINT, RuntimeEnv, wait_for_nodes
from job_wrapper.errors import Refusal
from job_wrapper.record.home import folder_of
from job_wrapper.record.verdict import Code
from job_wrapper.suite import Test
from job_wrapper.suite.compute import ComputeError, compute_file, render_compute
from job_wrapper.suite.schema.backends import Anyscale, Cluster
from job_wrapper.wrapper.plan import Step

_RUN_TAG = "job-wrapper-run"
_WAITING = ("PENDING", "AWAITING_CLUSTER_START")
_FAILED = ("OUT_OF_RETRIES", "BROKEN")
_ENDED = ("SUCCESS", "TERMINATED", *_FAILED)
# How long after a job's end the last of its log may still arrive.
_LOG_DELAY_SECONDS = 30
_LOG_DELAY_AFTER_CANCEL = 2
_LONGEST_PAUSE_SECONDS = 5
_CLOUD_VARIABLES = ("ANYSCALE_CLOUD_NAME", "ANYSCALE_CLOUD_ID", "RELEASE_DEFAULT_CLOUD_ID")
_PROJECT_VARIABLES = ("ANYSCALE_PROJECT", "RELEASE_DEFAULT_PROJECT")
_LONGEST_TIMEOUT = 2**31 - 1


class Submission:
    """What is sent to Anyscale: a JobConfig, and a working directory with the kit in it.

    Making one raises Refusal for anything that the SDK would refuse.
    """

    def __init__(self, job: Job) -> None:
        test = job.test
        section = test.anyscale or Anyscale.model_validate({})
        cluster = test.cluster or Cluster.model_validate({})
        self.image = section.image
        self._env = env = RuntimeEnv(job, (".gitignore",), LOG_RECORD_BYTES)
        # We have applied each .gitignore. The SDK would apply it to the kit and to inputs too.
        env.own_files = {n: path for n, path in env.own_files.items() if path.name != ".gitignore"}

        compute = None if section.compute_config else _compute_of(test)
        in_compute_file = compute.pop("cloud", None) if compute else None
        in_cluster = cluster.cloud or cluster.cloud_name or cluster.cloud_id
        cloud = section.cloud or in_compute_file or in_cluster or _first_set(test, _CLOUD_VARIABLES)
        name = re.sub(r"[^A-Za-z0-9_-]+", "-", test.name)[:60]
        self.name = f"{name}-{job.run_id}".lstrip("-_")
        self._config = without_nulls(
            {
                "name": self.name,
                "entrypoint": ENTRYPOINT,
                "image_uri": section.image and image_name(section.image, test.folder),
                "ray_version": section.ray_version,
                "registry_login_secret": section.registry_login_secret,
                "compute_config": section.compute_config or compute,
                "cloud": cloud and str(cloud),
                "project": section.project
                or cluster.project_id
                or _first_set(test, _PROJECT_VARIABLES),
                "requirements": env.pip or None,
                "max_retries": 0,
                "timeout_s": _backstop(job),
                "tags": (section.tags or {})
                | {**job.tags, "job-wrapper-test": name, _RUN_TAG: job.run_id},
            }
        )
        try:
            job_config(self._config)
        except (TypeError, ValueError) as error:
            raise bad_config(f"Anyscale would refuse the job: {error}") from None

    def describe(self) -> dict[str, Any]:
        env = self._env
        return {
            "JobConfig": self._config | {"env_vars": env.variables(masked=True)},
            "working_dir": {"files": sorted(env.own_files), FOLDER: env.kit.describe()},
        }

    def stage(self, folder: Path, image_uri: str | None) -> dict[str, Any]:
        """Fill the folder that the SDK is to upload, and return the JobConfig's fields."""
        try:
            for name, given in self._env.files.items():
                (path := folder / name).parent.mkdir(parents=True, exist_ok=True)
                with open_source(given) as source, path.open("wb") as target:
                    shutil.copyfileobj(source, target)
                path.chmod(0o755 if is_executable(given) else 0o644)
        except OSError as error:
            raise Refusal(f"the working_dir cannot be staged: {error}", Code.SETUP) from None
        return self._config | {
            "image_uri": image_uri,
            "working_dir": str(folder),
            "env_vars": self._env.variables(),
        }


class AnyscaleBackend(Backend):
    poll_seconds = 0.5  # `status` itself waits longer as the job grows older

    def __init__(self, address: str | None) -> None:
        super().__init__(address)
        self._cancelled = threading.Event()
        self._builder, self._log = ImageBuilder(), JobLog()
        self._client: Api | None = None
        self._submission: Submission | None = None
        self._submitting: Future[str] | None = None
        self._id: str | None = None
        self._job_run: str | None = None
        self._last_error = ""
        self._ended_at: float | None = None
        self._since = time.monotonic()

    def node_wait(self, test: Test) -> Step | None:
        return wait_for_nodes(test)

    def render(self, job: Job) -> dict[str, Any]:
        return {"host": _host_of(job.test), **self._submission_of(job).describe()}

    def handle(self, job: Job) -> Handle:
        return {
            "host": _host_of(job.test),
            "name": self._submission_of(job).name,
            "run_id": job.run_id,
            "has_bucket": not (job.plan.destinations.root or "file:").startswith("file:"),
        }

    def submit(self, job: Job, handle: Handle) -> Handle:
        """Anyscale takes two jobs of one name, so once a job may exist, we only look for it."""
        if not (self._submitting and may_have_made_a_job(self._submitting)):
            self._submitting = self._begin_submit(job, handle)
        try:
            self._id = finish_submit(self._submitting, self._cancelled)
        except Fault as fault:
            if not may_have_made_a_job(self._submitting):
                raise Fault(str(fault), Code.SUBMISSION) from None
            with contextlib.suppress(Fault, Refusal):
                self._find(handle)
            if not self._id:
                raise UnconfirmedSubmit(str(fault), Code.SUBMISSION) from None
        self._submission = None
        shutil.rmtree(_staging(handle), ignore_errors=True)
        return handle | {"id": self._id, "url": f"{handle['host']}/jobs/{self._id}"}

    def status(self, handle: Handle) -> JobStatus:
        self._cancelled.wait(min((time.monotonic() - self._since) / 30, _LONGEST_PAUSE_SECONDS))
        job = self._api(handle).job(job_id) if (job_id := self._find(handle)) else None
        if job is None:
            self._job_run, self._ended_at = None, 0
            message = f"Anyscale does not know the job {handle['name']}"
            return JobStatus(JobState.ENDED, message, Fault(message))
        state, self._job_run = job.state.current_state, job.last_job_run_id
        # The state that has the error may be passed on the way to the last one.
        self._last_error = " ".join((job.state.error or self._last_error).split())[:1000]
        if state not in _ENDED:
            if state in _WAITING or not self._job_run:
                message = self._last_error or job.state.operation_message
                return JobStatus(JobState.STARTING, message or "Waiting for the cluster.")
            return JobStatus(JobState.RUNNING)
        if self._ended_at is None:
            self._ended_at = min(time.time(), job.state.state_transitioned_at.timestamp())
        message = f"Anyscale says {state}" + (f": {self._last_error}" if self._last_error else "")
        if state in _FAILED or (state == "TERMINATED" and job.state.error):
            code = Code.PLATFORM if self._job_run else Code.SUBMISSION
            return JobStatus(JobState.ENDED, message, Fault(message, code))
        return JobStatus(JobState.ENDED, message)

    def logs(self, handle: Handle) -> bytes:
        while self._job_run:
            data = self._log.read(self._api(handle).log_chunks(self._job_run))
            if data or not self._awaits_more_log(handle):
                return data
            time.sleep(0.5)
        return b""

    def cancel(self, handle: Handle) -> None:
        self._cancelled.set()
        self._builder.cancel()
        self._terminate(handle)

    def live_jobs(self, handle: Handle, tag: str, value: str) -> dict[str, Mapping[str, str]]:
        api = self._api(handle)
        live = (job for job in api.jobs_with(tag, value) if job.state.current_state not in _ENDED)
        found = (api.tags_of(job.id) for job in live)
        return {tags[_RUN_TAG]: tags for tags in found if tags.get(tag) == value}

    def checked_handle(self, stored: Handle, run_id: str) -> Handle:
        name = stored["name"]
        if not re.fullmatch(rf"([\w-]+-)?{re.escape(run_id)}", name):
            raise ValueError("it names another job")
        if (host := stored["host"]) != default_host():
            raise UntrustedHandle(
                f"the record says that the job is at {host}, and your token goes there only if "
                "you set ANYSCALE_HOST to that"
            )
        return {"host": host, "name": name, "run_id": run_id, "has_bucket": stored["has_bucket"]}

    def cleanup(self, handle: Handle) -> None:
        """An ended job stays in the console for people to see."""
        shutil.rmtree(_staging(handle), ignore_errors=True)
        if self._ended_at is None:  # a submit that failed may have come through by now
            self._terminate(handle)

    def _begin_submit(self, job: Job, handle: Handle) -> "Future[str]":
        submission = self._submission_of(job)
        wanted = submission.image
        image = self._builder.provide(wanted, job, self.note) if wanted else None
        config = submission.stage(_staging(handle) / "working_dir", image)
        if self._cancelled.is_set():
            raise Refusal("the job was cancelled before it was sent", Code.SUBMISSION)

        def stop_if_cancelled(submit: "Future[str]") -> None:
            if self._cancelled.is_set() and not submit.exception():
                with contextlib.suppress(Fault, Refusal):
                    self._api(handle).terminate(submit.result())

        submitting = self._api(handle).begin_submit(config)
        submitting.add_done_callback(stop_if_cancelled)
        return submitting

    def _terminate(self, handle: Handle) -> None:
        is_unsent = self._submission and not (
            self._submitting and may_have_made_a_job(self._submitting)
        )
        is_being_sent = self._submitting and not self._submitting.done()
        if not is_unsent and (job_id := self._find(handle)):
            self._api(handle).terminate(job_id)
        elif is_being_sent:
            # The SDK's call outlives our wait for it, so finding no job proves nothing yet.
            raise Fault("Anyscale has not yet answered the request that makes it")

    def _find(self, handle: Handle) -> str | None:
        """Return the job's id. A handle that was saved before the id was known has only a name."""
        job_id = self._id or handle.get("id") or self._api(handle).find(handle["name"])
        if job_id:  # A cancel that finds nothing must not erase what `submit` has just learnt.
            self._id = job_id
        return job_id

    def _awaits_more_log(self, handle: Handle) -> bool:
        if self._ended_at is None or self._log.is_complete(handle["run_id"], handle["has_bucket"]):
            return False
        delay = _LOG_DELAY_AFTER_CANCEL if self._cancelled.is_set() else _LOG_DELAY_SECONDS
        return time.time() < self._ended_at + delay

    def _api(self, handle: Handle) -> Api:
        self._client = self._client or Api(handle["host"])
        return self._client

    def _submission_of(self, job: Job) -> Submission:
        self._submission = self._submission or Submission(job)
        return self._submission


def _staging(handle: Handle) -> Path:
    """The folder to upload. It is in the run's, so `attach` can remove it after a killed submit."""
    return folder_of(handle["run_id"]) / ".staging"


def _compute_of(test: Test) -> dict[str, Any] | None:
    """The test's compute file, in the current schema and accepted by the SDK."""
    if not (path := compute_file(test)):
        return None
    written = render_compute(test, os.environ)
    try:
        # YAML makes a date of 2025-01-31, as in a tag, and a request can hold only JSON.
        compute = in_current_schema(json.loads(json.dumps(written, default=str)))
        job_config({"entrypoint": "true", "compute_config": compute})
    except (TypeError, ValueError) as error:
        raise ComputeError(path, str(error)) from None
    return compute


def _host_of(test: Test) -> str:
    """As in Ray, the test's env file overrides the environment: each cloud may have its own."""
    return test.env_file_variables().get("ANYSCALE_HOST", "").rstrip("/") or default_host()


def _first_set(test: Test, variables: tuple[str, ...]) -> str | None:
    environ = {**os.environ, **test.env_file_variables()}
    return next(filter(None, map(environ.get, variables)), None)


def _backstop(job: Job) -> int | None:
    """The job's time limit. Anyscale's clock may start early, while packages are installed."""
    if job.time_limit is None:
        return None
    return min(math.ceil(job.time_limit + job.start_timeout), _LONGEST_TIMEOUT)
