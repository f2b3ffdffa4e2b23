"""A service stage on Kubernetes, which ends by itself even with nothing of ours running.

Only a Job can expire. So a service's objects belong to one that has no pods, and is thus finished
from the start. When its time to live is up, the garbage collector removes them too.
"""

import contextlib
import math
import threading
import time
from collections.abc import Iterator
from typing import Any

from job_wrapper.backends.contract import Fault, Handle, bad_config
from job_wrapper.backends.images import ImageBuilder, image_name
from job_wrapper.backends.kubernetes import pod_state
from job_wrapper.backends.kubernetes.api import Object, group_path, ignoring
from job_wrapper.backends.kubernetes.cluster import (
    Cluster,
    Connection,
    labels_for,
    owned_by,
    settings_of,
)
from job_wrapper.backends.kubernetes.logs import ContainerLog
from job_wrapper.backends.kubernetes.service_objects import ServiceObjects, main_object
from job_wrapper.backends.services import Deployment, ServiceHost, ServiceStatus, probe
from job_wrapper.errors import Refusal

# Only the kubeconfig knows the default namespace, and a dry run does not read it.
_UNKNOWN_NAMESPACE = "NAMESPACE"
# How long a service outlives a runner that was killed, if nobody runs `teardown`.
_ORPHAN_SECONDS = 3600
_RENEWAL_SECONDS = 300


class KubernetesService(ServiceHost):
    def __init__(self, address: str | None) -> None:
        super().__init__(address)
        self._connection = Connection(address)
        self._builder = ImageBuilder()
        self._renewing, self._stop_renewing = threading.Lock(), threading.Event()
        self._planned: ServiceObjects | None = None
        self._kinds: dict[str, dict[str, Object]] = {}
        self._logs: dict[str, ContainerLog] = {}
        self._reading, self._unread = threading.Lock(), list[bytes]()
        self._has_answered = self._has_warned = False

    def render(self, deployment: Deployment) -> dict[str, Any]:
        planned, settings = self._plan(deployment), settings_of(deployment.job)
        namespace = settings.namespace or _UNKNOWN_NAMESPACE
        return {
            "context": self.address or settings.context,
            "namespace": settings.namespace,
            "owner": _owner_job(planned.name, deployment.job.run_id),
            "secrets": planned.payload.secrets(masked=True),
            "objects": self._preview(deployment, namespace),
            "url": planned.url(namespace),
            "kit": planned.payload.kit.describe() if deployment.service.script else None,
        }

    def handle(self, deployment: Deployment) -> Handle:
        service, planned = deployment.service, self._plan(deployment)
        handle = self._connection.handle(deployment.job, planned.name)
        objects = self._preview(deployment, handle["namespace"])
        return handle | {
            "objects": [_reference(each) for each in objects],
            "main": _reference(main_object(objects)),
            "ready_condition": service.ready_condition,
            # A Deployment of ours is probed by its node.
            "ready_path": service.ready if service.manifest else None,
            "given_url": planned.url(handle["namespace"]),
            "created_at": time.time(),
        }

    def deploy(self, deployment: Deployment, handle: Handle) -> Handle:
        cluster, planned = self._connection.cluster(handle), self._plan(deployment)
        paths = [self._collection(cluster, reference) for reference in handle["objects"]]
        if None in paths:
            version, kind, _ = handle["objects"][paths.index(None)]
            message = f"the cluster has no {kind} of {version} that lives in a namespace"
            raise bad_config(f"{message}; is its operator installed?")
        wanted = planned.image
        image = self._builder.provide(wanted, deployment.job, self.note) if wanted else None
        objects = planned.objects(cluster.namespace, image)
        if [_reference(each) for each in objects] != handle["objects"]:
            raise bad_config("the manifest must name the same objects each time")

        handle = handle | {"created_at": time.time()}
        owner = cluster.create_once(cluster.jobs_path, _owner_job(planned.name, handle["run_id"]))
        cluster.create_secrets(owner, planned.payload.secrets())
        for path, body in zip(paths, objects, strict=True):
            cluster.create_once(str(path), owned_by(owner, body))
        threading.Thread(target=self._renew, args=[cluster, handle], daemon=True).start()
        return handle

    def status(self, handle: Handle) -> ServiceStatus:
        cluster = self._connection.cluster(handle)
        if not (main := self._find(cluster, handle["main"])):
            _, kind, name = handle["main"]
            return ServiceStatus(has_died=True, message=f"the {kind} {name} does not exist")
        pods = cluster.pods()
        if death := pod_state.why_dead(main, pods):
            if self._planned:  # we deployed it, and so somebody reads its log
                self._save_final_logs(cluster, pods)
            return ServiceStatus(has_died=True, message=death)
        if wait := pod_state.why_not_ready(cluster, main, pods, handle["ready_condition"]):
            return ServiceStatus(message=wait)
        url = handle["given_url"] or pod_state.published_url(main)
        if not (url := url or self._service_url(cluster, handle, pods)):
            return ServiceStatus(message="it is ready, but has no address; `url` can give one")
        if ".svc" in url and handle["context"] and not self._has_warned:
            self._has_warned = True
            self.note(f"{url} resolves only inside the cluster; see `service_type` and `url`.")
        if handle["ready_path"] and not self._has_answered:
            if error := probe(url + handle["ready_path"]):
                return ServiceStatus(message=error, url=url)
            self._has_answered = True
        return ServiceStatus(is_ready=True, url=url)

    def logs(self, handle: Handle) -> bytes:
        cluster = self._connection.cluster(handle)
        pods = cluster.pods()
        with self._reading:
            pieces, self._unread = self._unread, []
            for pod in pods:
                with contextlib.suppress(Fault, Refusal):  # one pod's trouble is not the others'
                    pieces.append(self._read_log(cluster, pod))
            # A pod that has gone since the last call is not listed, but its last lines are here.
            return b"".join([*pieces, *(log.take() for log in self._logs.values())])

    def keep(self, handle: Handle, seconds: float) -> None:
        cluster = self._connection.cluster(handle)
        self._stop_renewing.set()
        with self._renewing:
            _expire_in(cluster, handle, seconds)

    def teardown(self, handle: Handle) -> None:
        self._builder.cancel()
        self._stop_renewing.set()
        cluster = self._connection.cluster(handle)
        try:
            for path, found in self._remaining_objects(cluster, handle):
                # In the foreground, an object stays until its pods are gone, whatever their labels.
                only_this = {"uid": found["metadata"]["uid"]}
                with ignoring(409):
                    cluster.api.delete(
                        path, propagationPolicy="Foreground", preconditions=only_this
                    )
        finally:
            cluster.api.delete(cluster.job_path, propagationPolicy="Foreground")

    def is_gone(self, handle: Handle) -> bool:
        cluster = self._connection.cluster(handle)
        return not (
            cluster.api.get(cluster.job_path)
            or any(self._remaining_objects(cluster, handle))
            or cluster.pods()
        )

    def _renew(self, cluster: Cluster, handle: Handle) -> None:
        """Put the expiry off for as long as this process lives, or until told to stop."""
        while not self._stop_renewing.wait(_RENEWAL_SECONDS):
            with self._renewing, contextlib.suppress(Fault, Refusal):
                if not self._stop_renewing.is_set():
                    _expire_in(cluster, handle, _ORPHAN_SECONDS)

    def _read_log(self, cluster: Cluster, pod: Object) -> bytes:
        if not pod_state.has_started(pod):
            return b""
        path, container = cluster.pod_path(pod), pod_state.workload_of(pod)
        log = self._logs.setdefault(path, ContainerLog(cluster.api, path, container["name"]))
        if not pod_state.ending_of(container):
            return log.read()
        # After a restart, the log that matters is that of the container that ended.
        has_restarted = container["restartCount"] and "waiting" not in container["state"]
        return log.read_rest(has_restarted=bool(has_restarted))

    def _save_final_logs(self, cluster: Cluster, pods: list[Object]) -> None:
        """Read the logs of dead pods now, before the teardown that follows takes them away."""
        ended = (pod for pod in pods if pod_state.ending_of(pod_state.workload_of(pod)))
        with self._reading, contextlib.suppress(Fault, Refusal):
            for pod in ended:
                while data := self._read_log(cluster, pod):
                    self._unread.append(data)

    def _plan(self, deployment: Deployment) -> ServiceObjects:
        self._planned = self._planned or ServiceObjects(deployment)
        return self._planned

    def _preview(self, deployment: Deployment, namespace: str) -> list[Object]:
        planned = self._plan(deployment)
        image = image_name(planned.image, deployment.job.test.folder) if planned.image else None
        return planned.objects(namespace, image)

    def _collection(self, cluster: Cluster, reference: list[str]) -> str | None:
        version, kind, _ = reference
        if version not in self._kinds:
            listed = (cluster.api.get(group_path(version)) or {}).get("resources", [])
            self._kinds[version] = {r["kind"]: r for r in listed if "/" not in r["name"]}
        resource = self._kinds[version].get(kind)
        return (
            cluster.path(resource["name"], version) if resource and resource["namespaced"] else None
        )

    def _find(self, cluster: Cluster, reference: list[str]) -> Object | None:
        """Return the object if it exists and is ours. Somebody else's of that name is not."""
        path = self._collection(cluster, reference)
        found = cluster.api.get(f"{path}/{reference[2]}") if path else None
        return found if cluster.is_ours(found) else None

    def _remaining_objects(self, cluster: Cluster, handle: Handle) -> Iterator[tuple[str, Object]]:
        for reference in reversed(handle["objects"]):
            if found := self._find(cluster, reference):
                yield f"{self._collection(cluster, reference)}/{reference[2]}", found

    def _service_url(self, cluster: Cluster, handle: Handle, pods: list[Object]) -> str | None:
        for reference in handle["objects"]:
            if reference[:2] == ["v1", "Service"] and (service := self._find(cluster, reference)):
                return pod_state.service_url(service, pods)
        return None


def _reference(body: Object) -> list[str]:
    return [body["apiVersion"], body["kind"], body["metadata"]["name"]]


def _owner_job(name: str, run_id: str) -> Object:
    never_run = {"restartPolicy": "Never", "containers": [{"name": "none", "image": "none"}]}
    return {
        "apiVersion": "batch/v1",
        "kind": "Job",
        "metadata": {"name": name, "labels": labels_for(run_id)},
        "spec": {
            "completions": 0,
            "parallelism": 0,
            "ttlSecondsAfterFinished": _ORPHAN_SECONDS,
            "template": {"spec": never_run},
        },
    }


def _expire_in(cluster: Cluster, handle: Handle, seconds: float) -> None:
    age = max(0.0, time.time() - handle["created_at"])
    lifetime = min(math.ceil(age + seconds), 2**31 - 1)
    cluster.api.patch(cluster.job_path, {"spec": {"ttlSecondsAfterFinished": lifetime}})
