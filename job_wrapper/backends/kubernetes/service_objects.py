"""The objects that make up a service: a Deployment and a Service, or those of a manifest."""

import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from job_wrapper.backends.contract import bad_config
from job_wrapper.backends.kit import Kit, split_variables
from job_wrapper.backends.kubernetes.api import Object
from job_wrapper.backends.kubernetes.cluster import labels_for, name_for, settings_of
from job_wrapper.backends.kubernetes.pod_spec import (
    Payload,
    image_of,
    merged,
    pack_kit,
    pod_template,
)
from job_wrapper.backends.services import Deployment
from job_wrapper.store.delivery import Destinations
from job_wrapper.suite import templates
from job_wrapper.suite.faults import Findings, Unreadable, place
from job_wrapper.suite.reading import read_text, read_yaml
from job_wrapper.suite.schema.backends import Image, as_kubectl_reads

_DEFAULT_PORT = 8080
_DOCUMENT_START = re.compile(r"(?m)^(?=---(?:\s|$))")
_NAME = re.compile(r"[A-Za-z0-9][\w.:-]{0,252}", re.ASCII)
_VERSION = re.compile(r"([a-z0-9][a-z0-9.-]*/)?v[a-z0-9]+")
_PROBE_KINDS = {"exec", "httpGet", "tcpSocket", "grpc"}
_MAKE_PODS = {"Deployment", "StatefulSet", "DaemonSet", "ReplicaSet", "Job"}
_NEVER_READY = {
    *("Service", "Ingress", "NetworkPolicy", "ConfigMap", "Secret", "PersistentVolumeClaim"),
    *("ServiceAccount", "Role", "RoleBinding", "HorizontalPodAutoscaler", "PodDisruptionBudget"),
}


class ServiceObjects:
    def __init__(self, deployment: Deployment) -> None:
        self._service, self._job = deployment.service, deployment.job
        self.name = name_for(deployment.stage, self._job.run_id)
        self.port = self._service.port or _DEFAULT_PORT
        self._plain, secret = split_variables(self._job)
        kit = Kit(files={}, secrets=secret)
        if self._service.script:
            # The runner writes a service's record, so this wrapper sends none.
            job = replace(
                self._job,
                plan=replace(self._job.plan, destinations=Destinations()),
                variables={**self._job.variables, "PORT": str(self.port)},
            )
            kit = pack_kit(job, log_record_limit=0)
        self.payload = Payload(self.name, self._job.run_id, kit)

    @property
    def image(self) -> Image | None:
        """A manifest may do without."""
        if self._service.manifest:
            return self._service.image or settings_of(self._job).image
        return self._service.image or image_of(self._job)

    def objects(self, namespace: str, image: str | None) -> list[Object]:
        if not self._service.manifest:
            return self._deployment_and_service(str(image))
        path = self._job.test.folder / self._service.manifest
        try:
            text = read_text(path, templates.LONGEST_OUTPUT)
            found = list(_documents(self._fill(text, namespace, image), path))
            objects = [self._labelled(each, namespace) for each in found]
            _check_together(objects)
            return objects
        except Unreadable as error:
            cause = f"line {error.line}, once rendered: {error}" if error.line else str(error)
        except (templates.TemplateFault, ValueError) as error:
            cause = str(error)
        raise bad_config(f"manifest {place(path)}: {cause}")

    def url(self, namespace: str) -> str | None:
        if not self._service.url:
            return None
        try:
            url = self._fill(self._service.url, namespace, None).rstrip("/")
        except templates.TemplateFault as error:
            raise bad_config(f"the service's `url`: {error}") from None
        if not re.fullmatch(r"https?://[^\s/@]+(/\S*)?", url):
            raise bad_config(
                "the service's `url` must start with http:// or https://, and have no login"
            )
        return url

    def _fill(self, text: str, namespace: str, image: str | None) -> str:
        values = {"name": self.name, "namespace": namespace, "port": self.port}
        values |= {"replicas": self._service.replicas or 1, **({"image": image} if image else {})}
        values |= {"secret": self.payload.variables_name if self.payload.kit.secrets else ""}
        return templates.render(text, self._plain, strict=True, **values)

    def _deployment_and_service(self, image: str) -> list[Object]:
        service, labels = self._service, labels_for(self._job.run_id)
        probe: Object = {"tcpSocket": {"port": self.port}}
        if service.ready:
            probe = {"httpGet": {"port": self.port, "path": service.ready}}
        # A kit sets the plain variables itself. Otherwise Kubernetes does, and reads $$ as $.
        plain = {} if service.script else self._plain | {"PORT": str(self.port)}
        container = {
            "env": [{"name": k, "value": v.replace("$", "$$")} for k, v in plain.items()],
            "ports": [{"name": "http", "containerPort": self.port}],
            # Under a stress stage's load, a slow answer must not take it out of service.
            "readinessProbe": {"periodSeconds": 2, "timeoutSeconds": 5, "failureThreshold": 30},
        }
        template = pod_template(self._job, self.payload, image, container, {})
        own_probe = template["spec"]["containers"][0]["readinessProbe"]
        if isinstance(own_probe, dict) and _PROBE_KINDS.isdisjoint(own_probe):
            own_probe |= probe
        metadata = {"name": self.name, "labels": labels}
        deployed = {
            "replicas": service.replicas or 1,
            "selector": {"matchLabels": labels},
            "template": template,
        }
        exposed = {
            "type": settings_of(self._job).service_type or "ClusterIP",
            "selector": labels,
            "ports": [{"name": "http", "port": self.port}],
        }
        return [
            {"apiVersion": "apps/v1", "kind": "Deployment", "metadata": metadata, "spec": deployed},
            {"apiVersion": "v1", "kind": "Service", "metadata": metadata, "spec": exposed},
        ]

    def _labelled(self, found: Any, namespace: str) -> Object:
        """Check a manifest's object, and put our labels on it and on its pods."""
        if not (isinstance(found, dict) and isinstance(found.get("metadata"), dict)):
            raise ValueError("each document needs `apiVersion`, `kind` and `metadata`")
        kind, name = found.get("kind"), found["metadata"].get("name")
        for key, value, form in (
            ("apiVersion", found.get("apiVersion"), _VERSION),
            ("kind", kind, _NAME),
            ("metadata.name", name, _NAME),
        ):
            if not (isinstance(value, str) and form.fullmatch(value)):
                raise ValueError(f"`{key}` is missing or is not a name: {value!r:.80}")
        if found["metadata"].pop("namespace", namespace) != namespace:
            raise ValueError(f"{kind} {name} names a namespace; set `kubernetes.namespace` instead")
        labelled = {"metadata": {"labels": labels_for(self._job.run_id)}}
        pods = {"spec": {"template": labelled}} if _is_among(found, _MAKE_PODS) else {}
        adopted: Object = merged(found, labelled, pods)
        return adopted


def main_object(objects: list[Object]) -> Object:
    """Return the object whose readiness is the service's."""
    return next(each for each in objects if not _is_among(each, _NEVER_READY))


def _is_among(found: Object, kinds: set[str]) -> bool:
    """Whether it is one of these built-in kinds. Knative's Service only shares a name with one."""
    group = found["apiVersion"].rpartition("/")[0]
    return found["kind"] in kinds and ("." not in group or group.endswith(".k8s.io"))


def _documents(text: str, path: Path) -> Iterator[Any]:
    lines_before = 0
    for document in _DOCUMENT_START.split(text):
        try:
            found = read_yaml(document.encode(), Findings(path))
        except Unreadable:
            # Read again from its place in the file, for the lines that the message names.
            found = read_yaml(("\n" * lines_before + document).encode(), Findings(path))
        lines_before += document.count("\n")
        if found is not None:
            yield as_kubectl_reads(found)


def _check_together(objects: list[Object]) -> None:
    if all(_is_among(each, _NEVER_READY) for each in objects):
        raise ValueError("holds nothing that serves, such as a Deployment or an InferenceService")
    names = Counter(f"{each['kind']} {each['metadata']['name']}" for each in objects)
    if repeated := [name for name, count in names.items() if count > 1]:
        raise ValueError(f"holds {repeated[0]} twice")
