"""One look at what the run's processes and the machine are using."""

import contextlib
import re
import time
from typing import NamedTuple

import psutil

from job_wrapper.wrapper.process.tree import Tree

_SIZE = re.compile(r"^(\w+):\s+(\d+) kB$", re.MULTILINE)


class ProcessUsage(NamedTuple):
    process: psutil.Process
    state: str
    cpu_seconds: float  # with the children that it has waited for
    resident_bytes: int


class TreeUsage(NamedTuple):
    at: float
    cpu_seconds: float
    processes: list[ProcessUsage]

    @property
    def resident_bytes(self) -> int:
        """This is cheap to read, and an upper bound: a shared page counts once for each process."""
        return sum(process.resident_bytes for process in self.processes)

    def proportional_bytes(self) -> int:
        """Counts each shared page once. The kernel has to walk every page, so use it sparingly."""
        if len(self.processes) == 1:
            return self.resident_bytes
        return sum(map(_proportional_bytes, self.processes))

    def allocated_bytes(self) -> int:
        """The resident bytes less mapped files, whose pages the kernel can drop."""
        return sum(map(_allocated_bytes, self.processes))

    def proportional_allocated_bytes(self) -> int:
        """The same with each shared page counted once, at the cost of `proportional_bytes`."""
        if len(self.processes) == 1:
            return self.allocated_bytes()
        return sum(map(_proportional_allocated_bytes, self.processes))


def _allocated_bytes(usage: ProcessUsage) -> int:
    sizes = _read_sizes(usage.process.pid, "status")
    if "RssAnon" in sizes:
        return sizes["RssAnon"] + sizes.get("RssShmem", 0)
    # Either the process has just ended, or this system does not tell the kinds of page apart.
    return usage.resident_bytes if "VmRSS" in sizes or not psutil.LINUX else 0


def _proportional_allocated_bytes(usage: ProcessUsage) -> int:
    sizes = _read_sizes(usage.process.pid, "smaps_rollup")
    if "Pss_Anon" in sizes:  # Linux has this since 5.3.
        return sizes["Pss_Anon"] + sizes["Pss_Shmem"]
    return min(_proportional_bytes(usage), _allocated_bytes(usage))


def _proportional_bytes(usage: ProcessUsage) -> int:
    try:
        return getattr(usage.process.memory_full_info(), "pss", usage.resident_bytes)
    except psutil.AccessDenied:
        return usage.resident_bytes
    except psutil.Error:
        return 0


def _read_sizes(pid: int, name: str) -> dict[str, int]:
    with contextlib.suppress(OSError), open(f"/proc/{pid}/{name}", errors="replace") as file:
        return {key: int(size) << 10 for key, size in _SIZE.findall(file.read())}
    return {}


def read_tree(tree: Tree) -> TreeUsage:
    # Parents are read first, so a child that ends meanwhile is missed, not counted twice.
    cpu_seconds, processes = 0.0, []
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(tree.root).cpu_times()
        cpu_seconds = root.children_user + root.children_system
    for pid in tree:
        with contextlib.suppress(psutil.Error):
            usage = _read_process(psutil.Process(pid))
            cpu_seconds += usage.cpu_seconds
            if usage.state != psutil.STATUS_ZOMBIE:
                processes.append(usage)
    return TreeUsage(time.monotonic(), cpu_seconds, processes)


def _read_process(process: psutil.Process) -> ProcessUsage:
    with process.oneshot():
        cpu_seconds = sum(process.cpu_times()[:4])
        return ProcessUsage(process, process.status(), cpu_seconds, process.memory_info().rss)


def read_machine() -> dict[str, float]:
    """Levels under the keys of Ray's metrics file, and running totals for its rates."""
    values: dict[str, float] = {}
    # Sandboxes leave out parts of /proc, and a workload may remove the working directory.
    with contextlib.suppress(OSError):
        ticks = psutil.cpu_times()._asdict()
        # Linux counts a guest's time under "user" as well.
        values["cpu_ticks"] = sum(n for kind, n in ticks.items() if not kind.startswith("guest"))
        values["cpu_idle_ticks"] = ticks["idle"] + ticks.get("iowait", 0)
    with contextlib.suppress(OSError):
        memory = psutil.virtual_memory()
        values |= {"memory_usage": memory.total - memory.available, "total_memory": memory.total}
    with contextlib.suppress(OSError):
        disk = psutil.disk_usage(".")
        values |= {"disk_usage": disk.used, "disk_space": disk.used + disk.free}
    with contextlib.suppress(OSError):
        interfaces = psutil.net_io_counters(pernic=True, nowrap=False)
        outward = [counters for name, counters in interfaces.items() if name not in ("lo", "lo0")]
        values["bytes_received"] = sum(counters.bytes_recv for counters in outward)
        values["bytes_sent"] = sum(counters.bytes_sent for counters in outward)
    return values
