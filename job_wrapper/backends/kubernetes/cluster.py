"""How a run's objects are named, labelled and found in a cluster."""

import re
import threading

from job_wrapper.backends.contract import Handle, Job, bad_config
from job_wrapper.backends.kubernetes.api import Api, Object, group_path, ignoring
from job_wrapper.errors import Refusal
from job_wrapper.record.verdict import Code
from job_wrapper.suite.schema.backends import Kubernetes

WORKLOAD_ANNOTATION = "kubectl.kubernetes.io/default-container"
_RUN_LABEL = "job-wrapper/run-id"
# With the run's id that makes 42, which leaves KServe room for its endings within 63.
_LONGEST_STEM = 15


def settings_of(job: Job) -> Kubernetes:
    return job.test.kubernetes or Kubernetes.model_validate({})


def name_for(title: str, run_id: str) -> str:
    """Make a name that is legal for any kind of object. A Service's must start with a letter."""
    stem = re.sub(r"[^a-z0-9]+", "-", title.lower()).lstrip("-0123456789")
    return f"{stem[:_LONGEST_STEM].rstrip('-') or 'test'}-{run_id}"


def labels_for(run_id: str) -> dict[str, str]:
    return {"app.kubernetes.io/managed-by": "job-wrapper", _RUN_LABEL: run_id}


def owned_by(owner: Object, body: Object) -> Object:
    """Give `body` an owner, so that the garbage collector removes the two together."""
    reference = {key: owner[key] for key in ("apiVersion", "kind")}
    reference |= {key: owner["metadata"][key] for key in ("name", "uid")}
    reference["blockOwnerDeletion"] = True  # once the owner is gone, so is this
    return body | {"metadata": body["metadata"] | {"ownerReferences": [reference]}}


class Cluster:
    """The cluster as one run sees it: its namespace, and the objects there that have its label."""

    def __init__(self, api: Api, handle: Handle) -> None:
        self.api, self.namespace, self._run_id = api, handle["namespace"], handle["run_id"]
        self.jobs_path = self.path("jobs", "batch/v1")
        self.job_path = f"{self.jobs_path}/{handle['name']}"

    def path(self, plural: str, version: str = "v1") -> str:
        return f"{group_path(version)}/namespaces/{self.namespace}/{plural}"

    def pod_path(self, pod: Object) -> str:
        return f"{self.path('pods')}/{pod['metadata']['name']}"

    def pods(self) -> list[Object]:
        pods = self.api.find(self.path("pods"), labelSelector=f"{_RUN_LABEL}={self._run_id}")
        return sorted(pods, key=lambda pod: pod["metadata"]["creationTimestamp"])

    def jobs_with(self, label: str, value: str) -> dict[str, Object]:
        """Find the Jobs of any run that have this label, by the run's id."""
        jobs = self.api.find(self.jobs_path, labelSelector=f"{_RUN_LABEL},{label}={value}")
        return {job["metadata"]["labels"][_RUN_LABEL]: job for job in jobs}

    def is_ours(self, found: Object | None) -> bool:
        return bool(found and found["metadata"].get("labels", {}).get(_RUN_LABEL) == self._run_id)

    def create_once(self, path: str, body: Object) -> Object:
        """Create an object, or return the one that an earlier try made with its answer lost."""
        with ignoring(409):
            return self.api.create(path, body)
        name = body["metadata"]["name"]
        found = self.api.get(f"{path}/{name}")
        if not (found and self.is_ours(found)):
            raise bad_config(
                f"the namespace {self.namespace} already has a {body['kind']} named {name}"
            )
        return found

    def create_secrets(self, owner: Object, secrets: list[Object]) -> None:
        for secret in secrets:
            with ignoring(409):  # it is not read back, so we need no right to read secrets
                self.api.create(self.path("secrets"), owned_by(owner, secret))

    def last_warning(self, about: Object, *reasons: str) -> str:
        """Return the latest warning event's text. Without the right to read events, it is empty."""
        events = []  # some causes are told only in events
        with ignoring(403):
            chosen = f"involvedObject.uid={about['metadata']['uid']},type=Warning"
            events = self.api.find(self.path("events"), fieldSelector=chosen)
        events = [event for event in events if not reasons or event.get("reason") in reasons]
        events.sort(key=lambda event: event.get("lastTimestamp") or event.get("eventTime") or "")
        return str(events[-1].get("message", "")).strip() if events else ""


class Connection:
    """Connects to the API server on first use, from any thread."""

    def __init__(self, address: str | None) -> None:
        self._address = address
        self._lock = threading.Lock()
        self._api: Api | None = None

    def handle(self, job: Job, name: str) -> Handle:
        settings = settings_of(job)
        login = self._connect(self._address or settings.context).login
        namespace = settings.namespace or login.namespace
        where = {"context": login.context, "server": login.server, "namespace": namespace}
        return {**where, "name": name, "run_id": job.run_id}

    def cluster(self, handle: Handle) -> Cluster:
        api = self._connect(handle["context"])
        if api.server != handle["server"]:  # there, the job would seem not to exist
            raise Refusal(
                f"this ran on {handle['server']}, but the kubeconfig now points at {api.server}; "
                "set KUBECONFIG as it was",
                Code.SETUP,
            )
        return Cluster(api, handle)

    def _connect(self, context: str | None) -> Api:
        with self._lock:
            self._api = self._api or Api(context)
            return self._api
