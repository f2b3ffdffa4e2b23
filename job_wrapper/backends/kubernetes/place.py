"""The namespace that holds a run's objects, and how they are named and found."""

import re
import threading

from job_wrapper.backends.contract import Handle, Job, bad
from job_wrapper.backends.kubernetes.api import Api, Object, ignoring
from job_wrapper.errors import Refusal
from job_wrapper.record.verdict import Code
from job_wrapper.suite.kubernetes import Kubernetes

WORKLOAD_MARK = "kubectl.kubernetes.io/default-container"
_RUN_LABEL = "job-wrapper/run-id"
# With the run's id that makes 42, which leaves KServe room for its endings within 63.
_LONGEST_STEM = 15


def settings_of(job: Job) -> Kubernetes:
    return job.test.kubernetes or Kubernetes.model_validate({})


def name_for(title: str, run_id: str) -> str:
    """Legal for any kind of object. A Service's name must start with a letter."""
    stem = re.sub(r"[^a-z0-9]+", "-", title.lower()).lstrip("-0123456789")
    return f"{stem[:_LONGEST_STEM].rstrip('-') or 'test'}-{run_id}"


def labels_for(run_id: str) -> dict[str, str]:
    return {"app.kubernetes.io/managed-by": "job-wrapper", _RUN_LABEL: run_id}


def owned_by(owner: Object, body: Object) -> Object:
    """The garbage collector removes it with its owner."""
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    reference["blockOwnerDeletion"] = True  # so an owner that is gone vouches for it
    return body | {"metadata": body["metadata"] | {"ownerReferences": [reference]}}


class Place:
    def __init__(self, api: Api, handle: Handle) -> None:
        self.api, self.namespace, self._run_id = api, handle["namespace"], handle["run_id"]
        self.job_path = f"{self.path('jobs', 'batch/v1')}/{handle['name']}"

    def path(self, plural: str, version: str = "v1") -> str:
        return f"{group_path(version)}/namespaces/{self.namespace}/{plural}"

    def pod_path(self, pod: Object) -> str:
        return f"{self.path('pods')}/{pod['metadata']['name']}"

    def pods(self) -> list[Object]:
        pods = self.api.find(self.path("pods"), labelSelector=f"{_RUN_LABEL}={self._run_id}")
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def is_ours(self, found: Object | None) -> bool:
        return bool(found and found["metadata"].get("labels", {}).get(_RUN_LABEL) == self._run_id)

    def create_once(self, path: str, body: Object) -> Object:
        """An earlier try may have gone through, though its answer was lost."""
        with ignoring(409):
            return self.api.create(path, body)
        name = body["metadata"]["name"]
        found = self.api.get(f"{path}/{name}")
        if not (found and self.is_ours(found)):
            raise bad(f"the namespace {self.namespace} already has a {body['kind']} named {name}")
        return found

    def create_secrets(self, owner: Object, secrets: list[Object]) -> None:
        for secret in secrets:
            with ignoring(409):  # it is not read back, so we need no right to read secrets
                self.api.create(self.path("secrets"), owned_by(owner, secret))

    def last_warning(self, about: Object, *reasons: str) -> str:
        """Some causes are told only in events. They are a help, so we can do without the right."""
        events = []
        with ignoring(403):
            chosen = f"involvedObject.uid={about['metadata']['uid']},type=Warning"
            events = self.api.find(self.path("events"), fieldSelector=chosen)
        events = [event for event in events if not reasons or event.get("reason") in reasons]
        events.sort(key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "")
        return str(events[-1].get("message", "")).strip() if events else ""


class Connection:
    """Made on first use, from any thread."""

    def __init__(self, address: str | None) -> None:
        self._address = address
        self._lock = threading.Lock()
        self._api: Api | None = None

    def handle(self, job: Job, name: str) -> Handle:
        settings = settings_of(job)
        api = self._connect(self._address or settings.context)
        namespace = settings.namespace or api.default_namespace
        where = {"context": api.context, "server": api.server, "namespace": namespace}
        return {**where, "name": name, "run_id": job.run_id}

    def place(self, handle: Handle) -> Place:
        api = self._connect(handle["context"])
        if api.server != handle["server"]:  # where the job would seem not to exist
            raise Refusal(
                f"this ran on {handle['server']}, but the kubeconfig now points at {api.server}; "
                "set KUBECONFIG as it was",
                Code.SETUP,
            )
        return Place(api, handle)

    def _connect(self, context: str | None) -> Api:
        with self._lock:
            self._api = self._api or Api(context)
            return self._api


def group_path(version: str) -> str:
    return f"/apis/{version}" if "/" in version else f"/api/{version}"
