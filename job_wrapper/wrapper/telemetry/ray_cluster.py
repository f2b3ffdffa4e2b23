"""What the wrapper asks of the run's Ray cluster.

The RAYTEST_* checks fail a workload that exited 0 on a cluster that suffered.
"""

import json
import math
import subprocess
import time
from collections.abc import Mapping
from typing import IO, Any

from job_wrapper.deadline import Deadline
from job_wrapper.record.machine_metrics import Metrics

RAY_DEFAULT_HOST = "http://localhost:9090"

_DEAD_NODES = "RAYTEST_FAIL_ON_DEAD_NODES"
_OBJECT_STORE_LIMIT = "RAYTEST_MAX_OBJ_STORE_UTIL_PERCENT"
_OBJECT_STORE_KEY = "object_store_util_percent"
# For some months of 2026, this one switch stood for the first two checks below.
_WORKER_OOM = "RAYTEST_FAIL_ON_WORKER_OOM"
# Each check: its switches, the key that it reads, and what a series under that key shows.
_METRIC_CHECKS = (
    (
        ("RAYTEST_FAIL_ON_RAY_OOM_KILL", _WORKER_OOM),
        "worker_oom_kills",
        "Ray killed workers for lack of memory",
    ),
    (
        ("RAYTEST_FAIL_ON_UNEXPECTED_WORKER_FAILURE", _WORKER_OOM),
        "unexpected_worker_failures",
        "workers failed unexpectedly",
    ),
    (("RAYTEST_FAIL_ON_SPILLING",), "spilled_bytes", "Ray spilled objects to disk"),
)
_IDLE_EVICTION = "MemoryManager.IdleWorkerEviction.Total"

# Ray's NodeDeathInfo.Reason, less the orderly ends: a shutdown, a preemption, an idle drain.
_FAULTY_DEATHS = {0: "UNSPECIFIED", 2: "UNEXPECTED_TERMINATION"}
_MAX_EXAMPLES = 3
_UNREADABLE = "could not be read from Prometheus, so the check cannot pass"

_MARKER = "the answer of Ray: "
_SCRIPT = """
import sys
# With -c the working directory comes first, and a folder named ray in it would hide the package.
sys.path[:] = filter(None, sys.path)
import json, os, threading
# Our input ends with the wrapper, however that ends, and Ray may try to connect for minutes.
threading.Thread(target=lambda: (os.read(0, 1), os._exit(1)), daemon=True).start()
import ray
# Without an address, ray.init starts a cluster when it finds none.
ray.init(address="auto", log_to_driver=False, logging_level="ERROR")
print("\\n" + {marker!r} + json.dumps({expression}), flush=True)
"""
_LIST_DEAD_NODES = """[
    [node.get("NodeManagerAddress"), node["NodeID"], node.get("DeathReason", 0)]
    for node in ray.nodes()
    if not node["Alive"]
]"""
_POLL_SECONDS = 0.02


class RayQueryError(Exception):
    """Why Ray gave no answer, as a clause."""


def find_prometheus(env: Mapping[str, str]) -> str | None:
    """The base URL to query, or None when nothing suggests that there is a Prometheus."""
    host = env.get("RAY_PROMETHEUS_HOST", "").strip().rstrip("/")
    if host:
        return host if "://" in host else f"http://{host}"
    # Ray's job supervisor sets this for each entrypoint. RAY_ADDRESS would not do: people also
    # set it on laptops, where the default port belongs to something else.
    return RAY_DEFAULT_HOST if "RAY_JOB_CONFIG_JSON_ENV_VAR" in env else None


def failed_check(env: Mapping[str, str], metrics: Metrics, deadline: Deadline) -> str | None:
    """A sentence on the first check that is switched on and fails, or None.

    `env` is the workload's whole environment: Ray is asked in it.
    """
    if env.get(_DEAD_NODES) == "1" and (evidence := _dead_node_evidence(env, deadline)):
        return f"{_DEAD_NODES} is set and {evidence}."
    for switches, key, meaning in _METRIC_CHECKS:
        switch = next((name for name in switches if env.get(name) == "1"), None)
        if switch and (evidence := _metric_evidence(key, metrics.get(key), meaning)):
            return f"{switch} is set and {evidence}."
    return _object_store_failure(env.get(_OBJECT_STORE_LIMIT), metrics.get(_OBJECT_STORE_KEY))


def _object_store_failure(setting: str | None, result: list[Any] | None) -> str | None:
    if not setting:
        return None
    try:
        limit = float(setting)
    except ValueError:
        limit = math.nan
    if math.isnan(limit):
        return f"{_OBJECT_STORE_LIMIT} must be a number, not {setting[:40]!r}."
    if limit < 0:
        return None
    if result is None:
        return f"{_OBJECT_STORE_LIMIT} is set and {_OBJECT_STORE_KEY} {_UNREADABLE}."
    if (peak := _peak(result)) > limit:
        return f"{_OBJECT_STORE_LIMIT} is {limit:g} and Ray's object store reached {peak:g}%."
    return None


def _metric_evidence(key: str, result: list[Any] | None, meaning: str) -> str | None:
    if result is None:
        return f"{key} {_UNREADABLE}"
    if key == "worker_oom_kills":
        result = [series for series in result if series["metric"].get("Type") != _IDLE_EVICTION]
    if not result:
        return None
    return f"{meaning} ({key}: {_examples([_describe_series(series) for series in result])})"


def _peak(result: list[Any]) -> float:
    """NaN, which is above no limit, when there is no other number."""
    numbers = (float(number) for series in result for _, number in series["values"])
    return max((number for number in numbers if not math.isnan(number)), default=math.nan)


def _describe_series(series: Mapping[str, Any]) -> str:
    peak = _peak([series])
    labels = " ".join(f"{name}={value[:80]!r}" for name, value in series["metric"].items())
    return f"{peak:.0f} with {labels}" if labels else f"{peak:.0f}"


def _examples(descriptions: list[str]) -> str:
    shown = "; ".join(descriptions[:_MAX_EXAMPLES])
    hidden = len(descriptions) - _MAX_EXAMPLES
    return f"{shown}; and {hidden} more" if hidden > 0 else shown


def _dead_node_evidence(env: Mapping[str, str], deadline: Deadline) -> str | None:
    try:
        nodes = _evaluate(_LIST_DEAD_NODES, env, deadline)
    except RayQueryError as error:
        return f"Ray could not be asked for its nodes: {error}"
    faulty = [
        f"{node_id[:8]} at {address}, {_FAULTY_DEATHS[reason]}"
        for address, node_id, reason in nodes
        if reason in _FAULTY_DEATHS
    ]
    return f"Ray lists dead nodes ({_examples(faulty)})" if faulty else None


def session_name(env: Mapping[str, str], deadline: Deadline) -> str:
    """The value of the label SessionName on the cluster's metrics."""
    return str(_evaluate("ray.get_runtime_context().get_session_name()", env, deadline))


def _evaluate(expression: str, env: Mapping[str, str], deadline: Deadline) -> Any:
    """Ask through the workload's Python, since only the cluster's version of Ray can connect."""
    # RAY_ADDRESS overrides "auto", and this value of it tells Ray to start a cluster.
    if env.get("RAY_ADDRESS") == "local":
        raise RayQueryError("RAY_ADDRESS is 'local', so no cluster outlives the workload")
    # With this set, Ray would take the question for the driver of the job that runs us.
    env = {name: value for name, value in env.items() if name != "RAY_JOB_CONFIG_JSON_ENV_VAR"}
    script = _SCRIPT.format(marker=_MARKER, expression=expression)
    status, output, errors = _run_until(deadline, ["python", "-c", script], env)
    for line in output:
        if line.startswith(_MARKER):
            try:
                return json.loads(line.removeprefix(_MARKER))
            except ValueError:
                raise RayQueryError("its answer was garbled") from None
    if status is None:
        raise RayQueryError("it did not answer in time")
    last_words = f" ({errors[-1][:200]})" if errors else ""
    raise RayQueryError(f"python ended with status {status}{last_words}")


def _run_until(
    deadline: Deadline, command: list[str], env: Mapping[str, str]
) -> tuple[int | None, list[str], list[str]]:
    """The command's status (None if we killed it) and the lines of its stdout and stderr."""
    import tempfile  # Few runs ask Ray anything, and this import would slow the start of all.

    try:
        # Files, because a pipe stays open for as long as anything that inherited it lives.
        with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
            with subprocess.Popen(
                command, env=env, stdin=subprocess.PIPE, stdout=output, stderr=errors
            ) as child:
                try:
                    while (status := child.poll()) is None and time.monotonic() < deadline():
                        time.sleep(_POLL_SECONDS)
                finally:
                    child.kill()
            return status, _lines_of(output), _lines_of(errors)
    except OSError as error:
        raise RayQueryError(f"{command[0]} could not be run ({error.strerror})") from None


def _lines_of(file: IO[bytes]) -> list[str]:
    file.seek(0)
    return file.read().decode(errors="replace").strip().splitlines()
