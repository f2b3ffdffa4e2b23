"""What a job's driver is given, on Ray and Anyscale: its runtime_env, and a wait for nodes."""

import shlex
from dataclasses import replace
from pathlib import Path

from job_wrapper.backends import kit
from job_wrapper.backends.contract import Job
from job_wrapper.backends.kit.packing import FOLDER
from job_wrapper.backends.kit.working_dir import SecretFilter
from job_wrapper.suite import Test
from job_wrapper.suite.schema.variables import pairs
from job_wrapper.wrapper.plan import Step

ENTRYPOINT = f"exec {shlex.join(kit.entry_command(FOLDER))}"
# Ray also lists the nodes that have died. With -c the working directory comes first in the path,
# where a folder named ray would hide the package.
_WAIT_FOR_NODES = """\
import sys, time
sys.path[:] = filter(None, sys.path)
import ray
ray.init(address="auto", log_to_driver=False, logging_level="ERROR")
wanted, said = int(sys.argv[1]), None
while (alive := sum(node["Alive"] for node in ray.nodes())) < wanted:
    if alive != said:
        print(f"Waiting for nodes: {(said := alive)} of {wanted} are alive.")
    time.sleep(0.5)
print(f"{alive} node(s) are alive.")
"""


class RuntimeEnv:
    def __init__(self, job: Job, ignore_files: tuple[str, ...], log_record_limit: int) -> None:
        byod = job.test.cluster.byod if job.test.cluster else None
        self.pip = list(byod.pip or ()) if byod else []
        plain, _secret = kit.split_variables(job)
        # The kit sets variables to the letter, but Ray's own suites count on Ray to expand these,
        # as in LD_LIBRARY_PATH=$LD_LIBRARY_PATH:/more.
        expanded = plain.items() & pairs(byod.runtime_env or {} if byod else {}).items()
        literal = replace(
            job, variables=dict(p for p in job.variables.items() if p not in expanded)
        )
        secret_filter = SecretFilter(job)
        self.own_files = secret_filter.working_dir(ignore_files)
        self.kit = kit.pack(
            literal, working_dir=".", log_record_limit=log_record_limit, secret_filter=secret_filter
        )
        self._plain = {
            "RAY_JOB_STOP_WAIT_TIME_S": str(kit.stop_seconds(job)),
            # The workload's own runtime_env is then merged over this one, and not refused.
            "RAY_OVERRIDE_JOB_RUNTIME_ENV": "1",
            **plain,
        }

    def variables(self, *, masked: bool = False) -> dict[str, str]:
        return self._plain | (self.kit.masked_secrets if masked else self.kit.secrets)

    @property
    def files(self) -> dict[str, Path | bytes]:
        """The working directory, with the kit in it."""
        ours = {f"{FOLDER}/{name}": content for name, content in self.kit.files.items()}
        return {**self.own_files, **ours}


def wait_for_nodes(test: Test) -> Step | None:
    if not (wanted := test.run.wait_for_nodes):
        return None
    command = shlex.join(["python3", "-c", _WAIT_FOR_NODES, str(wanted.num_nodes)])
    return Step(f"set +x; {command}", wanted.timeout or None)
