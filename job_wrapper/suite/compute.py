"""Compute files: Jinja2 templates of YAML that describe a cluster."""

import os
import time
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from job_wrapper.errors import Refusal
from job_wrapper.suite.faults import BAD_SUITE, Findings, SuiteError, Unreadable, place
from job_wrapper.suite.model import Test
from job_wrapper.suite.reading import LOADER, read_text, read_yaml

_LARGEST_TEMPLATE = 1 << 20


class ComputeError(Refusal):
    def __init__(self, path: Path, cause: str) -> None:
        super().__init__(f"compute file {place(path)}: {cause}", BAD_SUITE)


def compute_file(test: Test) -> Path | None:
    name = test.cluster and test.cluster.cluster_compute
    return Path(os.path.normpath(test.folder / name)) if name else None


def render_compute(test: Test, environ: Mapping[str, str]) -> dict[str, Any]:
    """Empty if the test names no compute file."""
    if not (path := compute_file(test)):
        return {}
    from job_wrapper.suite.templates import TemplateFault, render  # Jinja2 is slow to import

    try:
        text = read_text(path, _LARGEST_TEMPLATE)
        rendered = render(text, _template_variables(test, environ)).encode()
        read_yaml(rendered, Findings(path))  # refuses what would crash or hang the loader
        compute = yaml.load(rendered, LOADER)
    except Unreadable as error:
        where = f"line {error.line}, once rendered: " if error.line else ""
        raise ComputeError(path, f"{where}{error}") from None
    except (TemplateFault, SuiteError, yaml.YAMLError, ValueError, KeyError) as error:
        raise ComputeError(path, str(error)) from None
    if not isinstance(compute, dict):
        raise ComputeError(path, "must be a mapping of keys to values")
    if _keeps_a_disk(compute):
        cause = "an Ebs volume needs `DeleteOnTermination: true`, or it outlives the cluster"
        raise ComputeError(path, cause)
    return compute


def _template_variables(test: Test, environ: Mapping[str, str]) -> dict[str, str]:
    env = {**environ, **test.env_file_variables()}
    env |= {"DATESTAMP": time.strftime("%Y%m%d"), "TIMESTAMP": str(int(time.time()))}
    if cluster := test.cluster:
        cloud = {
            "ANYSCALE_CLOUD_ID": cluster.cloud_id or env.get("RELEASE_DEFAULT_CLOUD_ID"),
            "ANYSCALE_CLOUD_NAME": cluster.cloud or cluster.cloud_name,
        }
        env |= {name: value for name, value in cloud.items() if value}
    return env


def _keeps_a_disk(value: Any) -> bool:
    if isinstance(value, list):
        return any(map(_keeps_a_disk, value))
    if not isinstance(value, dict):
        return False
    if isinstance(volume := value.get("Ebs"), dict):
        return volume.get("DeleteOnTermination") is not True
    # Ray checks only these places, and the nodes that hold them.
    inside = ("aws", "aws_advanced_configurations", "advanced_instance_config")
    nodes = ("head_node_type", "worker_node_types", "head_node", "worker_nodes")
    return any(_keeps_a_disk(value.get(key)) for key in (*inside, *nodes, "BlockDeviceMappings"))
