"""Alerts: named sets of limits. Ray's three are built in, and a suite may replace each."""

import fnmatch
import functools
import re
from collections.abc import Iterable, Iterator
from typing import Any

from job_wrapper.suite.schema.metrics import Limit
from job_wrapper.suite.schema.test import Rule


class Alert:
    """A named set of limits. Rules are indexed by test name, since each test may have one."""

    def __init__(self, rules: Iterable[Rule]) -> None:
        self._rules = list(rules)
        self._by_name: dict[str, list[int]] = {}
        self._by_glob: list[tuple[re.Pattern[str], int]] = []
        for index, rule in enumerate(self._rules):
            for name in rule.tests:
                self._by_name.setdefault(name, []).append(index)
                if re.search(r"[*?[]", name):
                    self._by_glob.append((re.compile(fnmatch.translate(name)), index))

    def limits(self, name: str, is_smoke: bool) -> dict[str, Limit]:
        """Where several rules limit one metric, the last wins."""
        matching = [index for glob, index in self._by_glob if glob.match(name)]
        rules = (self._rules[index] for index in sorted(matching + self._by_name.get(name, [])))
        expected = (rule.expect for rule in rules if rule.smoke in (None, is_smoke))
        return {metric: limit for limits in expected for metric, limit in limits.items()}


@functools.cache
def built_in_alerts() -> dict[str, Alert]:
    return {
        "long_running_tests": Alert(_long_running_rules()),
        "tune_tests": Alert(_tune_rules()),
        "xgboost_tests": Alert(_xgboost_rules()),
    }


def _long_running_rules() -> Iterator[Rule]:
    core = ("actor_deaths", "many_actor_tasks", "many_drivers", "many_tasks", "node_failures")
    for name in (*core, "many_tasks_serialized_ids"):
        yield _rule(f"long_running_{name}", _updated_within(300))
    for name in ("apex", "impala", "many_ppo", "pbt", "serve"):
        yield _rule(f"long_running_{name}", _updated_within(480))
    # Ray has no limit for these. Their workloads report as the others do, and get its loosest.
    for name in (
        "long_running_serve_failure",
        "long_running_distributed_pytorch_pbt_failure",
        "tune_cloud_long_running_cloud_storage",
    ):
        yield _rule(name, _updated_within(480))
    # This one ends by itself and reports only then, so a hung run has no `time_taken`.
    yield _rule("long_running_many_jobs", {"time_taken": {"min": 0}})


def _tune_rules() -> Iterator[Rule]:
    for name, limits in {
        "bookkeeping_overhead": _finishes(10_000, 800),
        "durable_trainable": _finishes(16, 650),
        # Ray has no limit for this one. These are the numbers in its workload.
        "durable_multifile_checkpoints": _finishes(16, 650),
        "long_running_large_checkpoints": _updated_within(360),
        "network_overhead": _finishes(100, 900),
        "network_overhead.smoke-test": _finishes(20, 400),
        "result_throughput_cluster": _finishes(1000, 130),
        "result_throughput_single_node": _finishes(96, 120),
        "xgboost_sweep": _finishes(31, 3600),
    }.items():
        yield _rule(f"tune_scalability_{name}", limits)
    yield _rule("tune_scalability_network_overhead", _finishes(20, 400), smoke=True)


def _xgboost_rules() -> Iterator[Rule]:
    for name, limits in {
        "tune_small": _finishes(4, 90),
        "tune_4x32": _finishes(4, 120),
        "tune_32x4": _finishes(32, 600),
        "train_small": {"time_taken": {"max": 45}},
        "train_moderate": {"time_taken": {"max": 60}},
        "train_gpu": {"time_taken": {"max": 40}},
    }.items():
        yield _rule(f"xgboost_{name}", limits)


def _rule(test: str, expect: dict[str, Any], smoke: bool | None = None) -> Rule:
    """Ray looks a limit up by the whole name, and so misses every variation, such as `.aws`."""
    return Rule.model_validate({"tests": [test, f"{test}.*"], "smoke": smoke, "expect": expect})


def _updated_within(seconds: int) -> dict[str, Any]:
    return {"last_update_diff": {"max": seconds}}


def _finishes(trials: int, seconds: int) -> dict[str, Any]:
    return {"trial_states.TERMINATED": {"min": trials}, "time_taken": {"max": seconds}}
