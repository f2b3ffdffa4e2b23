"""The `kubernetes` section."""

import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field, WithJsonSchema

from job_wrapper.suite.faults import quoted
from job_wrapper.suite.image import Image
from job_wrapper.suite.reading import Unquoted
from job_wrapper.suite.values import Line, Section

_QUANTITY = re.compile(r"(\d+\.?\d*|\.\d+)([KMGTPE]i|[numkMGTPE]|[eE][+-]?\d+)?", re.ASCII)
_BOOLEANS = {"true": True, "yes": True, "on": True, "false": False, "no": False, "off": False}


def as_kubectl_reads(value: Any) -> Any:
    """Plain JSON. Here no key of ours says which scalars are numbers, so YAML decides."""
    if isinstance(value, dict):
        return {str(key): as_kubectl_reads(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [as_kubectl_reads(item) for item in value]
    if isinstance(value, Unquoted):
        if re.fullmatch(r"0o?[0-7]{1,18}", value):  # a file's mode
            return int(value, 8)
        if re.fullmatch(r"-?[0-9]{1,18}", value):
            return int(value)
        if re.fullmatch(r"-?[0-9]{1,18}\.[0-9]+", value):
            return float(value)
        return _BOOLEANS.get(value.lower(), str(value))
    return value


def _namespace(name: str) -> str:
    if not re.fullmatch(r"[a-z0-9]([a-z0-9-]{0,61}[a-z0-9])?", name):
        raise ValueError(f"{quoted(name)} must be at most 63 of a-z, 0-9 and -")
    return name


def _quantity(value: Any) -> str:
    if not _QUANTITY.fullmatch(text := str(value)):
        raise ValueError(f"{quoted(text)} is not a quantity, such as 2, 500m or 4Gi")
    return text


def _absolute(path: str) -> str:
    if not path.startswith("/"):
        raise ValueError(f"{quoted(path)} must start with /")
    return path


def _pod_template(written: dict[str, Any]) -> dict[str, Any]:
    template: dict[str, Any] = as_kubectl_reads(written)
    for key, part in template.items():
        if key not in ("metadata", "spec") or not isinstance(part, dict):
            raise ValueError(f"takes the mappings `metadata` and `spec`, and not {quoted(key)}")
    spec = template.get("spec", {})
    containers = spec.get("containers", [{}])
    if not (isinstance(containers, list) and [type(each) for each in containers] == [dict]):
        raise ValueError(
            "`containers` must hold one, the workload's; "
            "a sidecar goes in `initContainers`, with `restartPolicy: Always`"
        )
    if not isinstance(containers[0].get("image", ""), str):
        raise ValueError("takes only a reference as `image`; build one with `kubernetes.image`")
    taken = [key for key in ("restartPolicy", "activeDeadlineSeconds") if key in spec]
    taken += [key for key in ("command", "args") if key in containers[0]]
    if taken:
        raise ValueError(f"cannot set `{taken[0]}`, which follows from the test")
    return template


Quantities = dict[
    str, Annotated[str, BeforeValidator(_quantity), WithJsonSchema({"type": ["number", "string"]})]
]


class Resources(Section):
    requests: Quantities | None = None
    limits: Quantities | None = None


class Kubernetes(Section):
    image: Image | None = Field(None, description="A reference, or how to build it")
    context: Line | None = Field(None, description="Of the kubeconfig; --address overrides it")
    namespace: Annotated[str, AfterValidator(_namespace)] | None = Field(
        None, description="By default, the context's"
    )
    resources: Resources | None = Field(None, description="Of the workload's container")
    pod_template: Annotated[dict[str, Any], AfterValidator(_pod_template)] | None = Field(
        None, description="A pod's `metadata` and `spec`, merged with ours"
    )
    remote_dir: Annotated[Line, AfterValidator(_absolute)] | None = Field(
        None, description="A folder in the pod to run in, in place of a copy of working_dir"
    )
    service_type: Literal["ClusterIP", "NodePort", "LoadBalancer"] | None = Field(
        None, description="How a service stage is reached; by default, ClusterIP"
    )

    @property
    def container(self) -> dict[str, Any]:
        """What the template says of the workload's."""
        return dict((self.pod_template or {}).get("spec", {}).get("containers", [{}])[0])

    @property
    def workload_image(self) -> Image | None:
        return self.image or self.container.get("image")
