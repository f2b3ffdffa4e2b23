"""The wrapper on each instance of a training job."""

import json
import re
import tempfile
import threading
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from job_wrapper.backends.contract import (
    Backend,
    Fault,
    Handle,
    Job,
    JobState,
    JobStatus,
    UnconfirmedSubmit,
)
from job_wrapper.backends.images import ImageBuilder
from job_wrapper.backends.sagemaker import records
from job_wrapper.backends.sagemaker.aws import (
    Aws,
    explained,
    ignoring,
    partition_of,
)
from job_wrapper.backends.sagemaker.monitoring import JobLog, read_status, tags_of_live_jobs
from job_wrapper.backends.sagemaker.request import (
    LONGEST_CANCEL_GRACE,
    RUN_TAG,
    Payload,
    build_request,
    launch_files,
    pack_kit,
    read_payload,
    state_name,
)
from job_wrapper.backends.sagemaker.resources import (
    Resources,
    Storage,
    ensure_role,
    find_role,
    job_name,
    policy_for,
    prepare_push,
)
from job_wrapper.backends.sagemaker.storage import ABSENT, Bucket
from job_wrapper.errors import Refusal
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.summary import Summary
from job_wrapper.record.verdict import Code, Verdict
from job_wrapper.suite.schema.backends import SageMaker
from job_wrapper.units import format_duration
from uploaders.aws_credentials import known_expiry

_DOWNLOADS = ("output", "model", "state")
_NO_SUCH_JOB = ("ValidationException", "ResourceNotFound")
_ROLE_DELAY_SECONDS = 60
_LOG_DELAY_SECONDS = 5


class SageMakerBackend(Backend):
    def __init__(self, address: str | None) -> None:
        super().__init__(address)
        self._cancelled, self._builder = threading.Event(), ImageBuilder()
        self._clients: Aws | None = None
        self._payload: Payload | None = None
        self._log: JobLog | None = None
        self._status = JobStatus(JobState.STARTING)
        self._log_ends_by = 0.0
        # A handle that we were given may stand for a job. One that we made does not, at first.
        self._may_have_files = self._may_have_job = True
        self._has_filed_records = self._has_finished_its_work = False

    def render(self, job: Job) -> dict[str, Any]:
        resources = Resources.of(job)
        recipe, kit = resources.recipe(job.test.folder), pack_kit(job, resources)
        image = recipe.name if recipe else resources.image[0]
        shown = {
            "region": resources.region,
            "CreateTrainingJob": build_request(job, resources, self._read(job, resources), image),
            "secrets": kit.masked_secrets,
            "kit": kit.describe(),
        }
        if resources.section.create_role:
            shown["role_policy"] = policy_for(resources)
        return shown

    def handle(self, job: Job) -> Handle:
        self._may_have_files = self._may_have_job = False
        resources = Resources.of(job)
        section, has_secrets = resources.section, bool(pack_kit(job, resources).secrets)
        return {
            "name": job_name(job.test.name, job.run_id),
            "run_id": job.run_id,
            "region": resources.region,
            "storage": section.storage,
            "instances": section.instance_count,
            "state": state_name(job),
            "download": [*(_DOWNLOADS if section.download is None else section.download)],
            "secret": resources.secret_name(job.run_id) if has_secrets else None,
            "timeout_is_a_pass": job.plan.timeout_is_a_pass,
        }

    def submit(self, job: Job, handle: Handle) -> Handle:
        # Preparing again would empty the state under a job whose answer was merely lost.
        if not (self._may_have_job and self._describe(handle)):
            self._create(handle, self._prepare(job, handle), Resources.of(job).section.create_role)
        self._payload = None  # it holds the whole working directory
        if job.plan.grace > LONGEST_CANCEL_GRACE:
            self.note(
                f"Warning: run.grace is {format_duration(job.plan.grace)}, but a job that "
                f"SageMaker stops is soon killed, so a cancel allows only {LONGEST_CANCEL_GRACE} s."
            )
        region = handle["region"]
        console = f"https://{region}.console.aws.amazon.com/sagemaker/home?region={region}"
        is_public = partition_of(region)["name"] == "aws"
        return handle | ({"url": f"{console}#/jobs/{handle['name']}"} if is_public else {})

    def status(self, handle: Handle) -> JobStatus:
        if self._cancelled.is_set() and self._log and self._log.has_ended:
            # The record is whole, and SageMaker takes longer to wind down than a cancel may wait.
            return JobStatus(JobState.ENDED)
        unknown = JobStatus(JobState.ENDED, f"SageMaker has no job {handle['name']}")
        self._status = read_status(job) if (job := self._describe(handle)) else unknown
        if job and job.get("TrainingStartTime") and self._status.state is JobState.ENDED:
            self._log_ends_by = time.monotonic() + _LOG_DELAY_SECONDS
        return self._status

    def logs(self, handle: Handle) -> bytes:
        log = self._log = self._log or JobLog(handle["name"], handle["run_id"], handle["instances"])
        with explained("read the job's log"):
            while not (data := log.read(self._aws(handle).client("logs"))):
                # A job's last lines reach CloudWatch after it has ended.
                is_over = log.has_ended or time.monotonic() > self._log_ends_by
                if is_over or self._cancelled.wait(1):
                    break
        return data

    def cancel(self, handle: Handle) -> None:
        self._cancelled.set()
        self._builder.cancel()
        if self._may_have_job:
            # A job that has ended gets the same answers as one that never was.
            with explained("stop the job"), ignoring(*_NO_SUCH_JOB):
                sagemaker = self._aws(handle).client("sagemaker")
                sagemaker.stop_training_job(TrainingJobName=handle["name"])
            self._delete_secret(handle)  # there may be no time left for `cleanup`

    def collect(self, handle: Handle, into: RunFolder) -> Summary | None:
        if not self._may_have_job:
            return None
        hosts = [f"algo-{number}" for number in range(1, handle["instances"] + 1)]
        with (
            explained("file the record"),
            tempfile.TemporaryDirectory(prefix=".fetch-", dir=into.path) as scratch,
        ):
            summaries, are_whole = self._fetch_records(handle, hosts, Path(scratch))
            host = records.deciding_host(
                summaries,
                timeout_is_a_pass=handle["timeout_is_a_pass"],
                platform_failed=bool(self._status.fault),
            )
            records.file_records(Path(scratch), host, into, are_several=len(hosts) > 1)
        self._has_filed_records = are_whole  # until now, S3 had the only copy
        if not (summary := records.run_summary(summaries, host)):
            return None
        by_outcome = Verdict.of_outcome(summary, handle["timeout_is_a_pass"])
        self._has_finished_its_work = by_outcome.passed
        for name, own in summaries.items() if len(hosts) > 1 else ():
            self.note(f"{name}: {own.outcome.value if own and own.outcome else 'lost'}")
        for kind in handle["download"]:
            if warning := self._download(handle, kind, into.artifacts / "sagemaker"):
                self.note(warning)
                summary.warnings.append(warning)
        return summary

    def cleanup(self, handle: Handle) -> None:
        if not self._may_have_files:
            return
        self._delete_secret(handle)
        with explained("remove the job's files"), ignoring(*ABSENT):
            bucket = self._bucket(handle)
            bucket.remove(bucket.storage.launch(handle["run_id"]))
            if self._has_filed_records:
                bucket.remove(bucket.storage.records(handle["run_id"]))
            if self._has_finished_its_work and handle["state"]:
                bucket.remove(bucket.storage.unfinished(handle["state"]))

    def live_jobs(self, handle: Handle, tag: str, value: str) -> dict[str, Mapping[str, str]]:
        # The jobs of one test have names that differ only in the run's id.
        stem = handle["name"].removesuffix(handle["run_id"])
        with explained("list the jobs"):
            found = tags_of_live_jobs(self._aws(handle).client("sagemaker"), stem)
            return {tags[RUN_TAG]: tags for tags in found if tags.get(tag) == value}

    def credentials_expiry(self, handle: Handle) -> float | None:
        return known_expiry()

    def checked_handle(self, stored: Handle, run_id: str) -> Handle:
        """Requests go only to AWS, but what is stopped and deleted there must be the run's own."""
        section = SageMaker.model_validate(
            {key: stored[key] for key in ("region", "storage", "download")}
            | {"instance_count": stored["instances"]}
        )
        own = re.escape(run_id)
        patterns = {
            "run_id": own,
            "name": rf"([A-Za-z0-9-]+-)?{own}",
            "secret": rf"(job-wrapper/[^/]+/{own})?",
            "state": r"([^./][^/]*/(smoke|full))?",
        }
        is_own = all(re.fullmatch(pattern, stored[key] or "") for key, pattern in patterns.items())
        if not (is_own and section.region and "timeout_is_a_pass" in stored):
            raise ValueError("it names another job")
        return stored | {"instances": section.instance_count}

    def _prepare(self, job: Job, handle: Handle) -> dict[str, Any]:
        """Put in place all that the request names, and return it."""
        aws = self._aws(handle)
        resources = Resources.of(job, aws.account())
        image = resources.image[0]
        if recipe := resources.recipe(job.test.folder):
            recipe, logins = prepare_push(aws, recipe)
            image = self._builder.publish(recipe, job, self.note, logins)
        if resources.section.create_role and ensure_role(aws, resources):
            self.note(f"Created the role {resources.role_arn}.")
        payload, kit = self._read(job, resources), pack_kit(job, resources)
        with explained(f"write to {resources.storage.root}"):
            bucket = self._bucket(handle)
            if not resources.section.storage:
                bucket.create_for(resources.account)
            for name, tree in payload.folders.items():
                sent = bucket.sync(tree)
                self.note(f"{name}: {sent} file(s) sent, {len(tree.files) - sent} unchanged.")
            if resources.section.state == "fresh":
                bucket.freshen_state(handle["state"], job.plan.origin)
            self._may_have_files = True
            bucket.put(
                launch_files(job, resources, payload, kit), resources.storage.launch(job.run_id)
            )
        if kit.secrets:
            with explained("store the job's secrets"), ignoring("ResourceExistsException"):
                secrets = aws.client("secretsmanager")
                secrets.create_secret(Name=handle["secret"], SecretString=json.dumps(kit.secrets))
        request = build_request(job, resources, payload, image)
        return request | {"RoleArn": find_role(aws, resources)}

    def _create(self, handle: Handle, request: dict[str, Any], role_may_be_new: bool) -> None:
        give_up = time.monotonic() + _ROLE_DELAY_SECONDS * role_may_be_new
        self._may_have_job = True
        while not self._cancelled.is_set():
            try:
                with explained("create the job"), ignoring("ResourceInUse"):
                    self._aws(handle).client("sagemaker").create_training_job(**request)
                return
            except Fault as fault:
                raise UnconfirmedSubmit(str(fault), fault.code) from None
            except Refusal as refusal:
                if not _is_about_the_jobs_role(refusal) or time.monotonic() > give_up:
                    raise
            self.note("Waiting for SageMaker to see the role.")
            self._cancelled.wait(3)
        raise Refusal("the run was cancelled")

    def _delete_secret(self, handle: Handle) -> None:
        if handle["secret"]:
            gone = ignoring("ResourceNotFoundException", "InvalidRequestException")
            with explained("delete the job's secrets"), gone:
                secrets = self._aws(handle).client("secretsmanager")
                secrets.delete_secret(SecretId=handle["secret"], ForceDeleteWithoutRecovery=True)

    def _describe(self, handle: Handle) -> dict[str, Any] | None:
        with explained("ask about the job"), ignoring(*_NO_SUCH_JOB):
            sagemaker = self._aws(handle).client("sagemaker")
            return dict(sagemaker.describe_training_job(TrainingJobName=handle["name"]))
        return None

    def _fetch_records(
        self, handle: Handle, hosts: list[str], into: Path
    ) -> tuple[records.Summaries, bool]:
        """Return the summaries, and whether all that S3 has came with them."""
        logged = self._log.summaries if self._log else {}
        try:
            with explained("list the job's records"):
                stored = records.fetch_records(self._bucket(handle), handle["run_id"], into)
        except (Fault, Refusal) as error:
            if len(logged) < len(hosts):
                raise
            self.note(f"Only the summary came back, through the log: {error}")
            return {host: logged.get(host) for host in hosts}, False
        summaries = logged | {host: own for host, own in stored.items() if own.outcome}
        return {host: summaries.get(host) for host in hosts}, True

    def _download(self, handle: Handle, kind: str, folder: Path) -> str | None:
        """Download one kind of output. If any stays behind, return a warning and do not fail."""
        try:
            with explained("download it"):
                bucket = self._bucket(handle)
                if kind != "state":
                    location = bucket.storage.archive(handle["name"], kind)
                    left_out = bucket.fetch_archive(location, folder / kind)
                elif handle["state"]:
                    location = bucket.storage.state(handle["state"])
                    left_out = bucket.fetch_folder(location, folder / kind)
                else:
                    return None
        except (Fault, Refusal) as error:
            return f"The job's {kind} stays in S3: {error}."
        if left_out:
            return f"{len(left_out)} link(s) or odd name(s) stay in {location}: {left_out[0]!r}."
        return None

    def _read(self, job: Job, resources: Resources) -> Payload:
        self._payload = self._payload or read_payload(job, resources)
        return self._payload

    def _aws(self, handle: Handle) -> Aws:
        self._clients = self._clients or Aws(handle["region"])
        return self._clients

    def _bucket(self, handle: Handle) -> Bucket:
        aws = self._aws(handle)
        account = "" if handle["storage"] else aws.account()  # It names only the default bucket.
        return Bucket(aws, Storage.of(handle["storage"], aws.region, account), self._cancelled)


def _is_about_the_jobs_role(refusal: Refusal) -> bool:
    """Whether the role's trust or policy was refused. A denial of the caller has the code SETUP."""
    is_invalid = refusal.exit_code == Code.CONFIGURATION
    return is_invalid and bool(re.search("assume|access denied", str(refusal), re.IGNORECASE))
