"""A test as a Kubernetes Job with one pod."""

import contextlib
import math
import re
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
)
from job_wrapper.backends.images import ImageBuilder, image_name
from job_wrapper.backends.kubernetes import pod_state
from job_wrapper.backends.kubernetes.api import NotConnected, Object, ignoring
from job_wrapper.backends.kubernetes.cluster import (
    Cluster,
    Connection,
    labels_for,
    name_for,
    settings_of,
)
from job_wrapper.backends.kubernetes.login import Login
from job_wrapper.backends.kubernetes.logs import ContainerLog
from job_wrapper.backends.kubernetes.pod_spec import Payload, image_of, pack_kit, pod_template
from job_wrapper.errors import Refusal
from job_wrapper.record.verdict import Code
from job_wrapper.units import format_duration

# Unless `cleanup` removes it, an ended Job stays this long, for `attach` or for its unread log.
_KEPT_SECONDS = 24 * 3600
# A node that is alive confirms a pod's end within this long after its grace period.
_NODE_SECONDS = 30
# An evicted pod may be gone between two polls, and this has the Job say why.
_NOTE_DISRUPTION = {"action": "FailJob", "onPodConditions": [{"type": "DisruptionTarget"}]}
# The controller tries again for ever, but only a quota or a webhook may yet let the pod in.
_NEVER_ADMITTED = ("violates PodSecurity", "is invalid", "must specify", "usage per")


class KubernetesBackend(Backend):
    poll_seconds = 1.0

    def __init__(self, address: str | None) -> None:
        super().__init__(address)
        self._connection = Connection(address)
        self._builder = ImageBuilder()
        self._payload: Payload | None = None
        self._image: str | None = None
        self._pod: Object | None = None  # as it was last seen
        self._log: ContainerLog | None = None
        self._must_be_gone_by = math.inf
        self._has_run = self._has_ended = self._has_unread_log = False

    def render(self, job: Job) -> dict[str, Any]:
        settings, payload = settings_of(job), self._payload_of(job)
        return {
            "context": self.address or settings.context,
            "namespace": settings.namespace,
            "job": _job_object(job, payload, image_name(image_of(job), job.test.folder)),
            "secrets": payload.secrets(masked=True),
            "kit": payload.kit.describe(),
        }

    def handle(self, job: Job) -> Handle:
        return self._connection.handle(job, name_for(job.test.name, job.run_id))

    def submit(self, job: Job, handle: Handle) -> Handle:
        cluster, payload = self._connection.cluster(handle), self._payload_of(job)
        self._image = self._image or self._builder.provide(image_of(job), job, self.note)
        # The Job comes first, so that a Secret is never without an owner that expires.
        try:
            created = cluster.create_once(cluster.jobs_path, _job_object(job, payload, self._image))
            cluster.create_secrets(created, payload.secrets())
        except NotConnected:
            raise  # Without all of its Secrets, no pod can start.
        except Fault as fault:
            raise UnconfirmedSubmit(str(fault), fault.code) from None
        self.note(f"Created the Job {handle['name']} in the namespace {cluster.namespace}.")
        return handle

    def status(self, handle: Handle) -> JobStatus:
        cluster = self._connection.cluster(handle)
        # The pod is read first, because by the time that a pod is gone, its Job says why.
        pod, job = next(iter(cluster.pods()), None), cluster.api.get(cluster.job_path)
        self._pod = pod or self._pod
        status = self._status_of(cluster, job, pod) if pod else self._without_pod(cluster, job)
        if pod and pod_state.has_started(pod) and not self._has_run:
            # A pod that ended between two polls is shown running once, in case its log is lost.
            self._has_run, status = True, JobStatus(JobState.RUNNING)
        self._has_ended = status.state is JobState.ENDED
        return status

    def logs(self, handle: Handle) -> bytes:
        cluster = self._connection.cluster(handle)
        if not self._pod:
            self.status(handle)
        if not (self._pod and pod_state.has_started(self._pod)):
            return b""
        container = pod_state.workload_of(self._pod)["name"]
        self._log = self._log or ContainerLog(cluster.api, cluster.pod_path(self._pod), container)
        if not self._has_ended:
            return self._log.read()
        self._has_unread_log = "deletionTimestamp" not in self._pod["metadata"]
        if not (data := self._log.read_rest()):
            self._has_unread_log = False
        return data

    def cancel(self, handle: Handle) -> None:
        self._builder.cancel()
        cluster = self._connection.cluster(handle)
        pod = next(iter(cluster.pods()), None)
        if not pod or pod["status"]["phase"] == "Pending":
            cluster.api.delete(cluster.job_path)
        elif pod["status"]["phase"] not in ("Succeeded", "Failed"):
            # A deleted pod would take its log along, and the summary in it. This one stays.
            with ignoring(404):
                cluster.api.patch(cluster.pod_path(pod), {"spec": {"activeDeadlineSeconds": 1}})

    def hurry(self, handle: Handle) -> None:
        self._builder.cancel()
        cluster = self._connection.cluster(handle)
        for pod in cluster.pods():
            cluster.api.delete(cluster.pod_path(pod), gracePeriodSeconds=1)
        cluster.api.delete(cluster.job_path)

    def cleanup(self, handle: Handle) -> None:
        cluster = self._connection.cluster(handle)
        if self._has_unread_log:
            self.cancel(handle)  # a container beside ours would keep the Job from expiring
            raise Refusal(
                f"the unread end of its log may hold its record, so the Job stays for "
                f"{format_duration(_KEPT_SECONDS)}; `kubectl logs -n {cluster.namespace} "
                f"job/{handle['name']}` prints the log, and `job-wrapper cancel "
                f"{handle['run_id']}` removes the Job",
                Code.RESULTS_UNOBTAINABLE,
            )
        cluster.api.delete(cluster.job_path)

    def live_jobs(self, handle: Handle, tag: str, value: str) -> dict[str, Mapping[str, str]]:
        return {
            run_id: job["metadata"]["labels"]
            for run_id, job in self._connection.cluster(handle).jobs_with(tag, value).items()
            if not _has_finished(job) and "deletionTimestamp" not in job["metadata"]
        }

    def credentials_expiry(self, handle: Handle) -> float | None:
        return self._connection.cluster(handle).api.login.expiry

    def checked_handle(self, stored: Handle, run_id: str) -> Handle:
        """Another machine's kubeconfig may have another name for the cluster's context."""
        name, namespace = stored["name"], stored["namespace"]
        is_plain = all(re.fullmatch("[a-z0-9-]+", each) for each in (name, namespace))
        if not (is_plain and name.endswith(run_id) and stored["run_id"] == run_id):
            raise ValueError("it names another job")
        for context in [self.address] if self.address else [stored["context"], None]:
            with contextlib.suppress(Refusal):
                if (login := Login(context)).server == stored["server"]:
                    return stored | {"context": login.context}
        raise Refusal(
            f"the job is on {stored['server']}; give a context of your kubeconfig for that server "
            "with --address",
            Code.SETUP,
        )

    def _payload_of(self, job: Job) -> Payload:
        name = name_for(job.test.name, job.run_id)
        self._payload = self._payload or Payload(name, job.run_id, pack_kit(job))
        return self._payload

    def _status_of(self, cluster: Cluster, job: Object | None, pod: Object) -> JobStatus:
        phase, container = pod["status"]["phase"], pod_state.workload_of(pod)
        if fault := pod_state.start_fault(pod):
            if "terminated" in container["state"] or phase == "Failed":
                return JobStatus(JobState.ENDED, str(fault), fault)
            return JobStatus(JobState.STARTING, str(fault), fault)
        if phase in ("Succeeded", "Failed") or "terminated" in container["state"]:
            return _ended(job, pod)
        is_leaving = "deletionTimestamp" in pod["metadata"]
        if not pod_state.has_started(pod):
            if is_leaving or not job:
                return _ended(job, pod)
            return JobStatus(JobState.STARTING, pod_state.waiting_for(cluster, pod))
        if not is_leaving:
            return JobStatus(JobState.RUNNING)
        # The wrapper has had its SIGTERM, and its summary is worth the wait.
        patience = pod["metadata"].get("deletionGracePeriodSeconds", 0) + _NODE_SECONDS
        self._must_be_gone_by = min(self._must_be_gone_by, time.monotonic() + patience)
        if time.monotonic() < self._must_be_gone_by:
            return JobStatus(JobState.RUNNING, "The pod is being stopped.")
        silent = Fault(f"the node {pod['spec'].get('nodeName')} does not answer")
        return JobStatus(JobState.ENDED, str(silent), pod_state.disruption(pod) or silent)

    def _without_pod(self, cluster: Cluster, job: Object | None) -> JobStatus:
        if not job or self._pod or _has_finished(job):
            return _ended(job, self._pod)
        if not (warning := cluster.last_warning(job, "FailedCreate")):
            return JobStatus(JobState.STARTING)
        is_final = any(words in warning for words in _NEVER_ADMITTED)
        fault = Fault(f"the pod was not admitted: {warning}", Code.CONFIGURATION)
        message = f"The pod has not been admitted: {warning}"
        return JobStatus(JobState.STARTING, message, fault if is_final else None)


def _job_object(job: Job, payload: Payload, image: str) -> Object:
    spec = {
        "backoffLimit": 0,
        "podFailurePolicy": {"rules": [_NOTE_DISRUPTION]},
        "ttlSecondsAfterFinished": _KEPT_SECONDS,
        "template": pod_template(job, payload, image, {}, {"restartPolicy": "Never"}),
    }
    if job.time_limit:  # the Job's clock also runs while its pod waits
        spec["activeDeadlineSeconds"] = math.ceil(job.start_timeout + job.time_limit)
    metadata = {"name": payload.name, "labels": {**job.tags, **labels_for(job.run_id)}}
    return {"apiVersion": "batch/v1", "kind": "Job", "metadata": metadata, "spec": spec}


def _ended(job: Object | None, pod: Object | None) -> JobStatus:
    fault = (pod_state.disruption(pod) or pod_state.oom_kill(pod)) if pod else None
    if not fault and job and (failure := _failure_of(job)):
        why = pod_state.explanation(failure)
        if failure.get("reason") == "PodFailurePolicy":
            fault = Fault(f"the pod was evicted or preempted, or its node was lost: {why}")
        elif failure.get("reason") == "DeadlineExceeded":
            fault = Fault(f"Kubernetes ended the Job at its own time limit: {why}")
    if fault:
        return JobStatus(JobState.ENDED, str(fault), fault)
    if pod and (ending := pod_state.ending_of(pod_state.workload_of(pod))):
        return JobStatus(JobState.ENDED, f"its container {pod_state.describe_ending(ending)}")
    if pod and pod["status"]["phase"] == "Failed":
        return JobStatus(JobState.ENDED, f"the pod failed: {pod_state.explanation(pod['status'])}")
    return JobStatus(JobState.ENDED, f"the {'pod' if job else 'Job'} was deleted")


def _failure_of(job: Object) -> Object | None:
    return pod_state.condition(job, "Failed") or pod_state.condition(job, "FailureTarget")


def _has_finished(job: Object) -> bool:
    return bool(_failure_of(job) or pod_state.condition(job, "Complete"))
