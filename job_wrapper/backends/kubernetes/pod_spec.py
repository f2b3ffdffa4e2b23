"""The pod that runs a kit, and the Secrets that carry the kit and its variables there."""

import base64
import contextlib
import os
import re
from dataclasses import dataclass
from typing import Any

from job_wrapper.backends.contract import Job, bad_config
from job_wrapper.backends.kit import Kit, entry_command, pack, stop_seconds
from job_wrapper.backends.kubernetes.api import Object
from job_wrapper.backends.kubernetes.cluster import WORKLOAD_ANNOTATION, labels_for, settings_of
from job_wrapper.suite.schema.backends import Image
from job_wrapper.units import format_size

# The cluster's database holds the whole kit, and is not made for bulk.
MOST_KIT_BYTES = 32 << 20
_SECRET_BYTES = 1 << 20
_LONGEST_VARIABLE = 128 << 10  # Linux starts no program with a longer one
_PARTS, _KIT = "/job-wrapper/parts", "/job-wrapper/kit"
# A node keeps the order of lines only within one stream. Process 1 gets no signal without a trap.
_JOIN_AND_START = f"""exec 2>&1; trap 'exit 143' TERM; set -e
for part in {_PARTS}/*.000; do whole=${{part%.000}}; cat "$whole".* > "{_KIT}/${{whole##*/}}"; done
exec {" ".join(entry_command(_KIT))}"""
_DO_NOT_DISRUPT = {"karpenter.sh/do-not-disrupt": "true"}
_DO_NOT_EVICT = {"cluster-autoscaler.kubernetes.io/safe-to-evict": "false"}
# These are the node labels by which a pod asks GKE for Spot capacity.
_GKE_SPOT = {
    "cloud.google.com/gke-spot": "true",
    "cloud.google.com/gke-preemptible": "true",
    "cloud.google.com/gke-provisioning": "spot",
    "cloud.google.com/compute-class": "autopilot-spot",
}


@dataclass(frozen=True)
class Payload:
    """A kit as a pod is given it, through Secrets. One that starts no wrapper has no files."""

    name: str
    run_id: str
    kit: Kit

    def __post_init__(self) -> None:
        sizes = {key: len(os.fsencode(f"{key}={text}")) for key, text in self.kit.secrets.items()}
        for name, size in sizes.items():
            if not re.fullmatch(r"[A-Za-z_-][\w.-]{0,252}", name, re.ASCII):
                raise bad_config(f"Kubernetes cannot pass on a variable named {name!r}")
            if size >= _LONGEST_VARIABLE:
                raise bad_config(
                    f"the variable {name} is longer than {format_size(_LONGEST_VARIABLE)}"
                )
        if sum(sizes.values()) > _SECRET_BYTES:
            raise bad_config(
                f"the variables come to more than a Secret's {format_size(_SECRET_BYTES)}"
            )

    @property
    def variables_name(self) -> str:
        return f"{self.name}-variables"

    def secrets(self, *, masked: bool = False) -> list[Object]:
        """List the variables' Secret first: a pod waits quietly for a volume, but not for it."""
        variables = {name: os.fsencode(text) for name, text in self.kit.secrets.items()}
        contents = ({self.variables_name: variables} if variables else {}) | self.parts()
        return [
            {
                "apiVersion": "v1",
                "kind": "Secret",
                "metadata": {"name": name, "labels": labels_for(self.run_id)},
                "immutable": True,
                "data": {
                    key: "***" if masked else base64.b64encode(value).decode()
                    for key, value in data.items()
                },
            }
            for name, data in contents.items()
        ]

    def parts(self) -> dict[str, dict[str, bytes]]:
        """The files, cut up to fill as few Secrets as will hold them."""
        filled: list[dict[str, bytes]] = []
        room = 0
        for name, content in self.kit.files.items():
            offset = number = 0
            while offset < len(content):
                if not room:
                    filled.append({})
                    room = _SECRET_BYTES
                part = filled[-1][f"{name}.{number:03d}"] = content[offset : offset + room]
                offset, number, room = offset + len(part), number + 1, room - len(part)
        return {f"{self.name}-kit-{index}": parts for index, parts in enumerate(filled)}


def pack_kit(job: Job, **options: Any) -> Kit:
    with contextlib.suppress(OverflowError):
        there = settings_of(job).remote_dir
        packed = pack(job, working_dir=there, most_work_bytes=MOST_KIT_BYTES, **options)
        if sum(map(len, packed.files.values())) <= MOST_KIT_BYTES:
            return packed
    raise bad_config(
        f"the working_dir and the wrapper, zipped, come to more than the "
        f"{format_size(MOST_KIT_BYTES)} that goes to a pod; list large files in .gitignore, or "
        "put the folder in the image or a volume and set `kubernetes.remote_dir`"
    )


def image_of(job: Job) -> Image:
    if image := settings_of(job).workload_image:
        return image
    raise bad_config(
        "`kubernetes.image` is missing: name an image that has bash and Python 3.10 or later"
    )


def pod_template(job: Job, payload: Payload, image: str, container: Object, spec: Object) -> Object:
    """Build the pod. `container` and `spec` are defaults, which the user's template overrides."""
    settings = settings_of(job)
    template = settings.pod_template or {}
    variables = [
        {"name": name, "valueFrom": {"secretKeyRef": {"name": payload.variables_name, "key": name}}}
        for name in payload.kit.secrets
    ]
    ours: Object = {"image": image, "env": variables}
    if settings.resources:
        ours["resources"] = settings.resources.model_dump(exclude_none=True)
    volumes = []
    if payload.kit.files:
        sources = [{"secret": {"name": name}} for name in payload.parts()]
        volumes = [
            {"name": "job-wrapper-parts", "projected": {"sources": sources}},
            {"name": "job-wrapper-kit", "emptyDir": {}},
        ]
        ours["command"] = ["sh", "-c", _JOIN_AND_START]
        ours["volumeMounts"] = [
            {"name": "job-wrapper-parts", "mountPath": _PARTS, "readOnly": True},
            {"name": "job-wrapper-kit", "mountPath": _KIT},
        ]
    whole = merged({"name": "workload", **container}, settings.container, ours)
    least = stop_seconds(job)
    grace = {"terminationGracePeriodSeconds": least}
    metadata = {
        "labels": labels_for(job.run_id),
        "annotations": {WORKLOAD_ANNOTATION: whole["name"]},
    }
    # GKE Autopilot adds no Spot node for a pod that may not be evicted, so it would never start.
    protection = _DO_NOT_DISRUPT | ({} if _asks_for_gke_spot(template) else _DO_NOT_EVICT)
    pod: Object = merged(
        {"metadata": {"annotations": protection}, "spec": grace | spec},
        template,
        {"metadata": metadata, "spec": {"volumes": volumes}},
    )
    given = pod["spec"]["terminationGracePeriodSeconds"]
    if payload.kit.files and not (isinstance(given, int) and given >= least):
        raise bad_config(f"the wrapper needs a `terminationGracePeriodSeconds` of {least} or more")
    pod["spec"]["containers"] = [whole]
    return pod


def _asks_for_gke_spot(part: Any) -> bool:
    """Look through the template for a node selector, or a node affinity, that says so."""
    if isinstance(part, list):
        return any(map(_asks_for_gke_spot, part))
    if not isinstance(part, dict):
        return False
    return any(
        part.get(label) == value
        or (part.get("key") == label and part.get("operator") == "In" and value in _values(part))
        for label, value in _GKE_SPOT.items()
    ) or _asks_for_gke_spot([*part.values()])


def _values(expression: Object) -> list[Any]:
    return values if isinstance(values := expression.get("values"), list) else []


def merged(base: Any, *layers: Any) -> Any:
    """Mappings merge, and so do lists of named things. Otherwise the later layer wins."""
    for layer in layers:
        if isinstance(base, dict) and isinstance(layer, dict):
            base = base | {key: merged(base.get(key), value) for key, value in layer.items()}
        elif _is_named_list(base) and _is_named_list(layer):
            replaced = [item["name"] for item in layer]
            base = [*layer, *(item for item in base if item["name"] not in replaced)]
        else:
            base = layer
    return base


def _is_named_list(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(v, dict) and "name" in v for v in value)
