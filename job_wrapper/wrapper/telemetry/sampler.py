"""Sampling a run and watching its memory limit. The samples are thinned as the run gets long."""

import itertools
import os
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import NamedTuple

from job_wrapper.record.machine_metrics import KEYS, Metrics
from job_wrapper.wrapper.process.reaper import Totals
from job_wrapper.wrapper.process.tree import Tree
from job_wrapper.wrapper.telemetry.gpus import Nvml
from job_wrapper.wrapper.telemetry.usage import TreeUsage, read_machine, read_tree

_SHORTEST_INTERVAL, _LONGEST_INTERVAL = 0.1, 5.0
# The shares of a core that we may use. A large tree is looked at less often.
_SAMPLING_SHARE, _LIMIT_SHARE = 0.005, 0.02

MOST_SAMPLES = 1000
_SHORTEST_RATE_SECONDS = 0.05  # the kernel counts CPU time in steps of 10 ms

# Running totals, and the keys of their rates. Thinning them keeps every average exact.
_RATES = {
    "workload_cpu_seconds": "workload_cpu_utilization",
    "bytes_received": "network_receive_speed",
    "bytes_sent": "network_send_speed",
}
_TOTALS = {*_RATES, "cpu_ticks", "cpu_idle_ticks"}


class Sample(NamedTuple):
    unix_time: float
    values: dict[str, float]  # a GPU's key ends in ":" and its index


class Samples:
    def __init__(self) -> None:
        self._samples: list[Sample] = []
        self._spacing = 0.0

    def add(self, sample: Sample) -> None:
        samples = self._samples
        if len(samples) > 1 and samples[-1].unix_time - samples[-2].unix_time < self._spacing:
            samples[-1] = _merge(samples[-1], sample)
        elif len(samples) < MOST_SAMPLES:
            samples.append(sample)
        else:
            first, *rest = *samples, sample
            self._samples = [first, *map(_merge, rest[::2], rest[1::2])]
            self._spacing = (sample.unix_time - first.unix_time) / (MOST_SAMPLES // 2)

    def as_metrics(self, from_prometheus: Metrics) -> Metrics:
        """Every key of Ray's: what Prometheus has, or else our samples, or else null."""
        points = defaultdict(list)
        for unix_time, key, value in self._points():
            points[key].append([round(unix_time, 3), f"{value:.4f}".rstrip("0").rstrip(".")])
        ours = defaultdict(list)
        for key, values in points.items():
            name, _, gpu = key.partition(":")
            labels = {"source": "job-wrapper", "instance": os.uname().nodename}
            ours[name].append(
                {"metric": labels | ({"GpuIndex": gpu} if gpu else {}), "values": values}
            )
        return {
            key: from_prometheus.get(key) or ours.get(key) or from_prometheus.get(key)
            for key in (*KEYS, *ours)
        }

    def _points(self) -> Iterator[tuple[float, str, float]]:
        samples, cores = list(self._samples), os.cpu_count() or 1
        for sample in samples:
            yield sample.unix_time, "cpu_count", cores
            for key, value in sample.values.items():
                if key not in _TOTALS:
                    yield sample.unix_time, key, value
        for before, after in itertools.pairwise(samples):
            if (seconds := after.unix_time - before.unix_time) < _SHORTEST_RATE_SECONDS:
                continue
            shared = _TOTALS & before.values.keys() & after.values.keys()
            gains = {key: max(0, after.values[key] - before.values[key]) for key in shared}
            for total, rate in _RATES.items():
                if total in gains:
                    yield after.unix_time, rate, gains[total] / seconds
            if gains.get("cpu_ticks"):
                busy = max(0, 1 - gains["cpu_idle_ticks"] / gains["cpu_ticks"])
                yield after.unix_time, "cpu_utilization", busy * cores


def _merge(earlier: Sample, later: Sample) -> Sample:
    """Keeps the higher of each level, so that no peak is thinned away."""
    values = earlier.values | later.values
    for key in earlier.values.keys() - _TOTALS:
        values[key] = max(values[key], earlier.values[key])
    return Sample(later.unix_time, values)


class _Gauge:
    """Takes a costly measurement when its upper bound has grown, or within a share of a core."""

    def __init__(self, share: float) -> None:
        self._share, self._due, self._bound = share, 0.0, 0

    def read(self, bound: int, measure: Callable[[], int]) -> int:
        """0 if it is not measured this time."""
        # Workers that write to the pages they share grow without a change in the upper bound,
        # so a tree that has not grown is still measured, as often as we can afford it.
        if time.monotonic() < self._due and bound <= 1.1 * self._bound:
            return 0
        began, cost_before = time.monotonic(), time.thread_time()
        value = measure()
        self._due, self._bound = began + (time.thread_time() - cost_before) / self._share, bound
        return value


class Sampler:
    def __init__(self, tree: Tree, memory_limit: int | None, on_over_limit: Callable[[], None]):
        self.samples = Samples()
        self.bytes_over_limit: int | None = None
        self._tree, self._limit, self._on_over_limit = tree, memory_limit, on_over_limit
        self._cpu_seconds = 0.0
        self._peak_bytes = self._peak_processes = 0
        self._peak_gauge, self._limit_gauge = _Gauge(_SAMPLING_SHARE / 3), _Gauge(_LIMIT_SHARE)
        self._stopping = threading.Event()
        self._thread = threading.Thread(target=self._sample_until_stopped, daemon=True)

    def start(self) -> None:
        """Call it once the first command is running. Later calls do nothing."""
        if self._thread.ident is None:
            self._thread.start()

    def stop(self) -> None:
        self._stopping.set()
        if self._thread.ident is not None:
            self._thread.join(0.5)  # a dead network mount or GPU can hang a reading

    def resources(self, totals: Totals | None = None) -> dict[str, float | None]:
        """What the samples show, improved by the kernel's totals once every process has ended."""
        sampled = {
            "cpu_seconds": round(self._cpu_seconds, 3) if self._peak_processes else None,
            "peak_memory_bytes": self._peak_bytes or None,
            "peak_processes": self._peak_processes or None,
        }
        return with_totals(sampled, totals) if totals else sampled

    def _sample_until_stopped(self) -> None:
        began = sample_due = time.monotonic()
        nvml = None
        while True:
            cost_before, now = time.thread_time(), time.monotonic()
            usage = read_tree(self._tree)
            tree_cost = time.thread_time() - cost_before
            self._note(usage)
            if now >= sample_due or self._stopping.is_set():
                nvml = nvml or Nvml()  # It starts slowly, so the tree is looked at first.
                self._record(usage, nvml)
                interval = min(max((now - began) / 4, _SHORTEST_INTERVAL), _LONGEST_INTERVAL)
                # A young run may spend more, or its start-up would go unseen.
                share = max(_SAMPLING_SHARE, 0.1 / (1 + now - began) ** 2)
                sample_due = now + max(interval, tree_cost / share)
            if self._stopping.is_set():
                return
            pause = sample_due - time.monotonic()
            if self._limit:
                pause = min(pause, max(_SHORTEST_INTERVAL, tree_cost / _LIMIT_SHARE))
            self._stopping.wait(pause)

    def _note(self, usage: TreeUsage) -> None:
        self._cpu_seconds = max(self._cpu_seconds, usage.cpu_seconds)
        self._peak_processes = max(self._peak_processes, len(usage.processes))
        self._peak_bytes = max([self._peak_bytes, *(p.resident_bytes for p in usage.processes)])
        # The cheap upper bounds say when an exact figure could be a peak or over the limit.
        if usage.resident_bytes > self._peak_bytes:
            used = self._peak_gauge.read(usage.resident_bytes, usage.proportional_bytes)
            self._peak_bytes = max(self._peak_bytes, used)
        if self._limit and usage.resident_bytes > self._limit and not self.bytes_over_limit:
            self._check_limit(usage, self._limit)

    def _check_limit(self, usage: TreeUsage, limit: int) -> None:
        if (at_most := usage.allocated_bytes()) <= limit:
            return
        if (used := self._limit_gauge.read(at_most, usage.proportional_allocated_bytes)) > limit:
            self.bytes_over_limit, self._peak_bytes = used, max(self._peak_bytes, used)
            self._on_over_limit()

    def _record(self, usage: TreeUsage, nvml: Nvml) -> None:
        values = read_machine() | nvml.read() | {"workload_cpu_seconds": self._cpu_seconds}
        if usage.processes:
            values["workload_resident_memory"] = usage.resident_bytes
            values["workload_processes"] = len(usage.processes)
        self.samples.add(Sample(time.time(), values))


def with_totals(sampled: dict[str, float | None], totals: Totals) -> dict[str, float | None]:
    peak = sampled.get("peak_memory_bytes")
    # The kernel's figure catches a peak between two samples, but is never below the reaper's size.
    if not peak or totals.largest_process_bytes > 1.1 * totals.reaper_bytes:
        peak = max(peak or 0, totals.largest_process_bytes)
    return sampled | {
        # Only a sample can have seen the children of a parent that ignores SIGCHLD.
        "cpu_seconds": round(max(sampled.get("cpu_seconds") or 0, totals.cpu_seconds), 3),
        "peak_memory_bytes": peak or None,
        "disk_read_bytes": totals.disk_read_bytes,
        "disk_write_bytes": totals.disk_write_bytes,
    }
