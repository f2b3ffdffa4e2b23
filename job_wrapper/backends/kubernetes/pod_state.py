"""What the status of a pod or a service's object says: its fault, its readiness, its address."""

from job_wrapper.backends.contract import Fault, OutOfMemory
from job_wrapper.backends.kubernetes.api import Object
from job_wrapper.backends.kubernetes.cluster import WORKLOAD_ANNOTATION, Cluster
from job_wrapper.record.verdict import Code

_PULL_ERRORS = ("ErrImagePull", "ImagePullBackOff", "ErrImageNeverPull", "InvalidImageName")
_START_ERRORS = ("CreateContainerConfigError", "RunContainerError", "StartError")
# The node gets over these by itself: it pulls too fast, or has not heard of our Secret yet.
_TRANSIENT = ("pull QPS exceeded", "failed to sync")
_DISRUPTIONS = {
    "PreemptionByScheduler": "the pod was preempted",
    "DeletionByTaintManager": "the pod's node was lost or tainted",
    "DeletionByPodGC": "the pod's node was lost",
}
# KServe's words for a model that it has given up on.
_FAILED_MODEL = ("BlockedByFailedLoad", "InvalidSpec")


def condition(found: Object, kind: str, status: str | None = "True") -> Object | None:
    """Return the object's condition of this kind and status. A `status` of None matches any."""
    conditions = (found.get("status") or {}).get("conditions") or []
    matches = (c for c in conditions if c.get("type") == kind and status in (None, c.get("status")))
    return next(matches, None)


def explanation(state: Object) -> str:
    words = (str(state.get(key) or "").strip() for key in ("reason", "message"))
    return ": ".join(filter(None, words))


def workload_of(pod: Object) -> Object:
    """Return the status of the workload's container. A cluster may have put others beside it."""
    names = [container["name"] for container in pod["spec"]["containers"]]
    marked = pod["metadata"].get("annotations", {}).get(WORKLOAD_ANNOTATION)
    name = marked if marked in names else names[0]
    statuses = pod["status"].get("containerStatuses", [])
    return next((each for each in statuses if each["name"] == name), {"name": name, "state": {}})


def ending_of(container: Object) -> Object | None:
    """How the container ended, even if it has been started again."""
    states = (container["state"], container.get("lastState", {}))
    endings = (state["terminated"] for state in states if "terminated" in state)
    # A node says this of a container that it never made.
    return next((e for e in endings if e.get("reason") != "ContainerStatusUnknown"), None)


def has_started(pod: Object) -> bool:
    container = workload_of(pod)
    ending = ending_of(container)
    return "running" in container["state"] or bool(ending and ending.get("reason") != "StartError")


def describe_ending(ending: Object) -> str:
    return f"exited {ending['exitCode']} ({explanation(ending) or 'no reason is given'})"


def waiting_for(cluster: Cluster, pod: Object) -> str:
    if unscheduled := condition(pod, "PodScheduled", "False"):
        return f"The pod is unschedulable: {unscheduled.get('message') or explanation(unscheduled)}"
    # The Secrets come a moment after their owner, so the first mount may fail.
    warning = cluster.last_warning(pod)
    if warning and not ('"job-wrapper-parts"' in warning and "not found" in warning):
        return f"The pod is starting: {warning}"
    return f"The pod {pod['metadata']['name']} is starting."


def start_fault(pod: Object) -> Fault | None:
    """Why the pod will not start, if it is plain that it will not."""
    helpers = pod["status"].get("initContainerStatuses", [])
    for container in (*helpers, *pod["status"].get("containerStatuses", [])):
        state = container["state"].get("waiting") or container["state"].get("terminated") or {}
        why = explanation(state)
        if any(words in why for words in _TRANSIENT):
            continue
        if state.get("reason") in _PULL_ERRORS:
            message = f"the image {container['image']} cannot be pulled: {why}"
            return Fault(message, Code.IMAGE_BUILD)
        if state.get("reason") in _START_ERRORS:
            message = f"the container {container['name']} cannot start: {why}"
            return Fault(message, Code.REMOTE_SETUP)
    if pod["status"].get("phase") == "Failed" and not has_started(pod):
        for helper in helpers:
            if (ending := ending_of(helper)) and ending["exitCode"]:
                message = f"the init container {helper['name']} {describe_ending(ending)}"
                return Fault(message, Code.REMOTE_SETUP)
    return None


def disruption(pod: Object) -> Fault | None:
    """Why the cluster is taking the pod away, if it is."""
    if pod["status"].get("reason") == "Evicted":
        return Fault(f"the pod was evicted: {pod['status'].get('message', '').strip()}")
    if target := condition(pod, "DisruptionTarget"):
        what = _DISRUPTIONS.get(target.get("reason", ""), "the pod was evicted")
        return Fault(f"{what}: {explanation(target)}")
    return None


def oom_kill(pod: Object) -> Fault | None:
    container = workload_of(pod)
    if (ending_of(container) or {}).get("reason") != "OOMKilled":
        return None
    spec = next(each for each in pod["spec"]["containers"] if each["name"] == container["name"])
    if limit := spec.get("resources", {}).get("limits", {}).get("memory"):
        return OutOfMemory(f"its container was OOMKilled, with a memory limit of {limit}")
    node = pod["spec"].get("nodeName")
    return Fault(f"the container was OOMKilled with no limit of its own, so node {node} ran out")


def why_dead(main: Object, pods: list[Object]) -> str:
    """Why the service has died, if it has. Kubernetes would restart it, and so hide that."""
    if "deletionTimestamp" in main["metadata"]:
        return f"{_title_of(main)} was deleted"
    model = (main.get("status") or {}).get("modelStatus") or {}
    if model.get("transitionStatus") in _FAILED_MODEL:
        cause = explanation(model.get("lastFailureInfo") or {})
        return f"the model did not load: {cause or model['transitionStatus']}"
    for pod in pods:
        if fault := start_fault(pod) or disruption(pod):
            return str(fault)
        # An autoscaler may stop a pod, and a manifest's Job may finish.
        if "deletionTimestamp" in pod["metadata"] or pod["status"]["phase"] == "Succeeded":
            continue
        helpers = pod["status"].get("initContainerStatuses", [])
        for container in (*helpers, *pod["status"].get("containerStatuses", [])):
            ending = ending_of(container)
            if ending and (ending["exitCode"] or container not in helpers):
                return f"the container {container['name']} {describe_ending(ending)}"
    return ""


def why_not_ready(cluster: Cluster, main: Object, pods: list[Object], kind: str | None) -> str:
    """What the service still waits for, if anything. `kind` is the user's `ready_condition`."""
    if not kind and main["kind"] in ("Deployment", "StatefulSet"):
        ready, wanted = main["status"].get("readyReplicas", 0), main["spec"]["replicas"]
        if ready >= max(wanted, 1):
            return ""
        failure = condition(main, "ReplicaFailure")
        general = explanation(failure) if failure else f"{ready} of {wanted} pods are ready"
    else:
        kind = kind or "Ready"
        if condition(main, kind):
            return ""
        why = explanation(condition(main, kind, None) or {})
        general = f"{_title_of(main)} is not {kind}{': ' * bool(why)}{why}"
    for pod in pods:
        if pod["status"]["phase"] == "Pending":
            return f"{general}. {waiting_for(cluster, pod)}"
        if not condition(pod, "Ready") and (probe := cluster.last_warning(pod, "Unhealthy")):
            return f"{general}. {probe}"
    return general


def published_url(main: Object) -> str | None:
    """The URL in the object's status, where KServe and Knative put it."""
    status = main.get("status") or {}
    address = status.get("address")
    url = status.get("url") or (address.get("url") if isinstance(address, dict) else None)
    return url.rstrip("/") if isinstance(url, str) else None


def service_url(service: Object, pods: list[Object]) -> str | None:
    """The URL of a Service, or None until it has an address."""
    spec, metadata = service["spec"], service["metadata"]
    port = next(iter(spec.get("ports", [])), {"port": 80})
    if spec.get("type") == "LoadBalancer":
        entries = service["status"].get("loadBalancer", {}).get("ingress") or [{}]
        return _url(entries[0].get("ip") or entries[0].get("hostname"), port["port"])
    if spec.get("type") == "NodePort":
        return _url(next((pod["status"].get("hostIP") for pod in pods), None), port["nodePort"])
    return _url(f"{metadata['name']}.{metadata['namespace']}.svc", port["port"])


def _title_of(found: Object) -> str:
    return f"the {found['kind']} {found['metadata']['name']}"


def _url(host: str | None, port: int) -> str | None:
    return host and (f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}")
