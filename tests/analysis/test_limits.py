import math

import pytest

from job_wrapper.analysis.limits import Reported, check_limits
from job_wrapper.record.case import Case
from job_wrapper.suite import Limit
from support.reported import reported

RESULTS = {
    "read v1.2": {"time": 12.5},
    "trial_states": {"TERMINATED": "16"},
    "tasks": [900.0, 12.0],
    "perf_metrics": [
        {"perf_metric_name": "tasks", "perf_metric_value": 900.0, "perf_metric_type": "THROUGHPUT"}
    ],
    "loss": math.nan,
    "skipped": None,
    "success": True,
    "last_update": 1000,
}
CASES = [
    Case("write[0]", "finished", {"time": 30}),
    Case("read v1.2", "finished", {"time": 99}),
    Case("sort", "interrupted", {"time": 1}),
]


def violations(metric, results=RESULTS, cases=CASES, **limit):
    return check_limits({metric: Limit(**limit)}, reported(results, cases), 1600)


def messages(*arguments, **limit):
    return [each.message for each in violations(*arguments, **limit)]


def breaches(*arguments, **limit):
    return [(v.metric, v.value, v.min, v.max) for v in violations(*arguments, **limit)]


@pytest.mark.parametrize(
    ("metric", "value"),
    [
        ("read v1.2.time", 12.5),
        ("trial_states.TERMINATED", 16),
        ("tasks", 900),
        ("perf_metrics.tasks", 900),
        ("write[0].time", 30),
        ("last_update_diff", 600),
    ],
)
def test_a_value_on_its_limit_passes_and_one_beyond_does_not(metric, value):
    name, below, above = metric.removeprefix("perf_metrics."), value - 0.001, value + 0.001
    assert breaches(metric, min=value, max=value) == []
    assert breaches(metric, max=below) == [(name, value, None, below)]
    assert breaches(metric, min=above) == [(name, value, above, None)]


def test_messages_give_the_value_and_the_limit():
    assert messages("*.time", max=10) == [
        "read v1.2.time is 12.5, above the maximum of 10",
        "write[0].time is 30, above the maximum of 10",
        "*.time must be at most 10, but the case sort started and never reported",
    ]
    assert messages("last_update_diff", max="5m") == [
        "last_update_diff is 10m, above the maximum of 5m"
    ]
    assert messages("n", {"n": 0.9999999}, min=1) == ["n is 0.9999999, below the minimum of 1"]


@pytest.mark.parametrize("metric", ["loss", "skipped", "success"])
def test_what_is_not_a_number_never_passes(metric):
    (message,) = messages(metric, max=5)
    assert message.endswith("not a number; it must be at most 5")


def test_a_limit_that_matches_nothing_never_passes():
    assert "nearest name is 'tasks'" in messages("task", min=1)[0]
    assert breaches("join.time", max=5) == [("join.time", None, None, 5)]
    assert "matches no metric" in messages("join.time", max=5)[0]
    assert "no metrics at all" in messages("*", None, [], max=5)[0]
    assert "no `last_update`" in messages("last_update_diff", {}, max=5)[0]


def test_a_bare_limit_is_in_the_unit_that_the_workload_wrote():
    assert messages("time_ms", {"time_ms": 5}, max=5) == []
    assert messages("time_ms", {"time_ms": 7}, max=5) == [
        "time_ms is 7 ms, above the maximum of 5 ms"
    ]


def test_a_case_that_ran_twice_must_pass_both_times():
    cases = [Case("a", "finished", {"time": time}) for time in (1, 9, 1)]
    assert breaches("a.time", None, cases, max=5) == [("a.time", 9, None, 5)]


@pytest.mark.parametrize(
    ("results", "passes", "fails"),
    [
        ({"a_ns": 3_000_000}, "3ms", "2999us"),
        ({"a": "990 us"}, "1s", "989000ns"),
        ({"a": 3}, "3s", "2s"),
        ({"a_mb": 5}, "5MB", "4MiB"),
        ({"a": "2 ops/ms"}, "2k/s", "1999/s"),
        ({"a_ms": 5}, "1m", "1GiB"),
    ],
)
def test_a_limit_with_a_unit_holds_whatever_unit_the_metric_came_in(results, passes, fails):
    (name,) = results
    assert messages(name, results, [], max=passes) == []
    assert [each.metric for each in violations(name, results, [], max=fails)] == [name]


def test_a_glob_passes_over_other_units_but_not_over_everything():
    results = {"get_ns": 50, "get_bytes": 900}
    assert messages("get*", results, [], max="60ns") == []
    assert messages("*bytes", results, [], max="60ns") == [
        "get_bytes is 900 B, which cannot be held to at most 60ns"
    ]


@pytest.mark.parametrize(("most", "broken"), [("100ms", [0.3]), ("1s", [])])
def test_a_limit_can_name_the_workloads_duration(most, broken):
    found = check_limits({"workload_time_taken": Limit(max=most)}, Reported(seconds=0.3), 0)
    assert [each.value for each in found] == broken
