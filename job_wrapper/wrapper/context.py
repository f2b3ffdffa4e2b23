"""Where and on what a run happened. Runs are comparable only where their hardware is alike."""

import contextlib
import os
import sys
from collections.abc import Mapping
from pathlib import Path

import psutil

from job_wrapper import __version__
from job_wrapper.record.context import Collecting, Context, Cpu, Memory, RunLimits
from job_wrapper.wrapper.checkout import with_checkout
from job_wrapper.wrapper.plan import Plan
from job_wrapper.wrapper.process.cgroup import MemoryCgroup, cpu_quota
from job_wrapper.wrapper.telemetry.gpus import find_gpu

# An ARM processor gives only these two numbers. A model's text is part of what makes runs
# comparable, so adding a name here would start a new baseline on such machines.
_ARM_NAMES = {
    ("0x41", "0xd03"): "Cortex-A53",
    ("0x41", "0xd08"): "Cortex-A72",
    ("0x41", "0xd0b"): "Cortex-A76",
    ("0x41", "0xd0c"): "Neoverse-N1",
    ("0x41", "0xd40"): "Neoverse-V1",
    ("0x41", "0xd49"): "Neoverse-N2",
    ("0x41", "0xd4f"): "Neoverse-V2",
}


def describe_context(plan: Plan, env: Mapping[str, str], folder: str = ".") -> Context:
    system = os.uname()
    return Context(
        **vars(with_checkout(plan.origin, folder, env)),
        command=plan.workload.command,
        prepare_commands=tuple(step.command for step in plan.prepare),
        working_dir=os.path.abspath(folder),
        limits=RunLimits(
            timeout=plan.workload.timeout,
            timeout_is_a_pass=plan.timeout_is_a_pass,
            idle_timeout=plan.idle_timeout,
            grace=plan.grace,
            memory_bytes=plan.memory_limit,
        ),
        collecting=Collecting(
            secrets=plan.secret_variables,
            case_start=plan.case_start_patterns,
            case_result=plan.case_result_patterns,
            artifact_path=plan.artifact_path,
            results=plan.results,
            tty=plan.tty,
        ),
        host=system.nodename,
        platform=f"{system.sysname} {system.release} {system.machine}",
        cpu=find_cpu(),
        gpu=find_gpu(env),
        memory=Memory(_total_memory(), MemoryCgroup().limit()),
        python=sys.version.split()[0],
        job_wrapper=__version__,
    )


def find_cpu(root: Path = Path("/")) -> Cpu:
    count = os.cpu_count()
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else count
    usable = min(filter(None, (allowed, cpu_quota(root))), default=None)
    return Cpu(_cpu_model(root), count, usable)


def _cpu_model(root: Path) -> str | None:
    numbers = []
    with contextlib.suppress(OSError), open(root / "proc/cpuinfo", errors="replace") as lines:
        for line in lines:
            key, _, value = map(str.strip, line.partition(":"))
            if key == "model name":
                return value
            if key in ("CPU implementer", "CPU part"):
                numbers.append(value)
    kinds = sorted(set(zip(numbers[::2], numbers[1::2], strict=False)))
    names = (_ARM_NAMES.get(kind) or "implementer {} part {}".format(*kind) for kind in kinds)
    return f"ARM {' + '.join(names)}" if kinds else None


def _total_memory() -> int | None:
    with contextlib.suppress(OSError):  # sandboxes leave out parts of /proc
        return psutil.virtual_memory().total
    return None
