import json
import math
import subprocess
import sys

import pytest

from job_wrapper.formats import findings, recognition
from job_wrapper.formats.findings import find_metrics
from job_wrapper.record.case import Case
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.metric import MOST_SAMPLES, Metric, median
from job_wrapper.record.run import RunRecord
from job_wrapper.record.summary import Summary


def find(results, **options):
    return find_metrics([("results.json", json.dumps(results).encode())], **options)


def figures(found):
    return {each.name: (each.value, each.unit, each.better) for each in found.metrics}


def only(results, **options):
    (metric,) = find(results, **options).metrics
    return metric


def case(name, state="finished", **metrics):
    return Case(name, state, metrics)


def test_rays_format():
    declared = {"perf_metric_name": "tasks", "perf_metric_value": 900}
    results = {
        "read v1.2": {"time": 12.5},
        "trial_states": {"TERMINATED": "16"},
        "tasks": [900.0, 12.0],
        "get_ms": [4, 1],
        "perf_metrics": [declared | {"perf_metric_type": "THROUGHPUT"}],
    }
    cases = [case("write", time=30), case("read v1.2", time=99), case("x", "interrupted", time=1)]
    found = find(results, cases=cases)
    assert found.metrics == [
        Metric("tasks", 900, None, "higher", deviation=12),
        Metric("read v1.2.time", 12.5, None, "lower"),
        Metric("trial_states.TERMINATED", 16),
        Metric("get_ms", 0.004, "s", "lower", deviation=0.001, scale=0.001),
        Metric("write.time", 30, None, "lower"),
    ]
    assert (found.unusable, found.messages) == ({}, [])
    assert found.unjudged == ["trial_states.TERMINATED"]


@pytest.mark.parametrize(
    ("results", "wanted"),
    [
        ({"a": {"value": 990, "unit": "us"}}, {"a.value": (0.00099, "s", "lower")}),
        ({"a": "2 ms", "model": "7B"}, {"a": (0.002, "s", "lower")}),
        ({"a": 2, "a_unit": "KiB"}, {"a": (2048, "B", None)}),
        (
            {"time": 3, "batch": 32, "unit": "ms"},
            {"time": (0.003, "s", "lower"), "batch": (32, None, None)},
        ),
        (
            {"read": 3, "threads": 8, "unit": "ms"},
            {"read": (0.003, "s", "lower"), "threads": (8, None, None)},
        ),
        (
            {"latency_ms": {"p99": 9, "stddev": 1, "count": 5}},
            {
                "latency_ms.p99": (0.009, "s", "lower"),
                "latency_ms.stddev": (0.001, "s", None),
                "latency_ms.count": (5, None, None),
            },
        ),
        ({"throughput": {"p99": 9}}, {"throughput.p99": (9, None, "higher")}),
        ({"read_errors": {"rows": 9}}, {"read_errors.rows": (9, None, None)}),
        ([{"name": "sort", "value": 2, "unit": "ops/ms"}], {"sort": (2000, "1/s", "higher")}),
        ({"results": [{"name": "a", "time": 1}]}, {"results.a.time": (1, None, "lower")}),
        ({"runs": [{"time": 1}]}, {"runs.0.time": (1, None, "lower")}),
        ({"latency_samples": [3, 1, 2]}, {"latency_samples": (2, None, "lower")}),
        ({"a": {"samples": [3, 1], "unit": "s"}}, {"a.samples": (2, "s", "lower")}),
        ({"rows": "18,149", "x": "1,5", "y": "0,125"}, {"rows": (18149, None, None)}),
    ],
)
def test_shapes_that_people_write(results, wanted):
    assert figures(find(results)) == wanted


def test_what_is_no_finite_number_keeps_its_name():
    found = find({"loss": math.nan, "a": None, "b": True, "c": "oom", "d": [], "e": [1, None, 3]})
    wanted = {"loss": "NaN", "a": "null", "b": "true", "c": '"oom"', "d": "[]", "e": "null"}
    assert found.unusable == wanted
    assert found.metrics == [Metric("e", 2, samples=(1, 3))]
    assert "loss" in found.messages[0]
    assert "big_gb" in find({"big_gb": 1e308}).unusable


def test_a_case_that_runs_again_gives_samples_and_each_must_pass():
    runs = [case("a", time=990, unit="us"), case("a", time=2, unit="ms"), case("a", time="9 ms")]
    found = find_metrics(cases=runs)
    (metric,) = found.metrics
    assert (metric.value, metric.samples) == (0.002, (0.00099, 0.002, 0.009))
    assert metric.limited_values == (0.00099, 0.009)
    assert not found.messages
    assert only({"time": [1, 2, 9]}).limited_values == (2,)


def test_a_case_may_print_one_bare_figure():
    cases = [Case("a", "finished", unparsed="1.5 s"), Case("b", "finished", unparsed="ok")]
    found = find_metrics(cases=cases)
    assert (figures(found), found.unusable) == ({"a": (1.5, "s", "lower")}, {})


def test_samples_in_units_that_cannot_be_compared_are_not_mixed():
    found = find_metrics(cases=[case("a", x="1 s"), case("a", x="5 MB")])
    assert (figures(found), list(found.unusable)) == ({"a.x": (1, "s", "lower")}, ["a.x"])


def test_a_bare_bound_is_as_written_and_one_with_a_unit_is_respected():
    metric = only({"time_ms": 5})
    assert metric.bound(5) == metric.bound(5000 * 1e-6, "s") == metric.value == 0.005
    assert metric.bound(1, "s") == 1
    assert metric.bound(1, "B") is None
    assert only({"time": 5}).bound(300, "s") == 300


def test_declarations_combine_and_the_most_specific_wins():
    declarations = {
        "read.p99": {"threshold": 0.5},
        "*.p99": {"unit": "ms", "threshold": "10%"},
        "*": {"threshold": "1%"},
        "w[0]": {"better": "higher"},
        "time_ms": {"unit": "us", "better": "none"},
    }
    results = {"read": {"p99": 2}, "put": {"p99": "3 us"}, "w[0]": 1, "time_ms": 4, "other": 1}
    found = find(results, declarations=declarations)
    assert found.metrics == [
        Metric("read.p99", 0.002, "s", "lower", threshold=0.5, scale=1e-3),
        Metric("put.p99", 3e-6, "s", "lower", threshold=0.1, scale=1e-6),
        Metric("w[0]", 1, None, "higher", threshold=0.01),
        Metric("time_ms", 4e-6, "s", None, threshold=0.01, scale=1e-6),
        Metric("other", 1, threshold=0.01),
    ]
    assert found.unjudged == ["other"]


@pytest.mark.parametrize("entry", [{"better": "up"}, {"threshold": "x"}, {"unit": 1}, {"u": "s"}])
def test_a_bad_declaration_is_refused_by_name(entry):
    with pytest.raises(ValueError, match="score"):
        find_metrics(declarations={"score": entry})


def test_a_metric_survives_being_stored(tmp_path):
    found = find({"a_ms": [0, 0], "b": 0}, cases=[case("c", time=1), case("c", time=2)])
    (tmp_path / "measurements.json").write_text(json.dumps(found.as_json(), allow_nan=False))
    assert RunRecord(RunFolder(tmp_path), Summary("id", "t", None)).metrics == found.metrics


def test_many_samples_are_thinned_but_keep_their_quantiles():
    samples = [number * 7919 % 50_001 for number in range(50_001)]
    metric = only({"time": samples})
    assert len(metric.samples) == MOST_SAMPLES
    assert (min(metric.samples), max(metric.samples)) == (0, 50_000)
    assert metric.value == median(metric.samples) == 25_000


def test_a_file_cut_off_anywhere_gives_only_true_values():
    results = {
        "a": 12.5e-7,
        "é": {"value": 990, "unit": "us"},
        "flag": True,
        "times": [1, 2, 300],
        "all": {"list": [{"name": "x", "value": 5, "unit": "ms"}, {"name": "y", "value": -61}]},
    }
    whole, counts = find(results).metrics, set()
    for content in (json.dumps(results), json.dumps(results, indent=1, ensure_ascii=False)):
        for end in range(1, len(content.encode())):
            found = find_metrics([("r", content.encode()[:end])])
            assert found.metrics == whole[: len(found.metrics)]
            assert "cut off" in found.messages[0]
            counts.add(len(found.metrics))
    assert counts == {0, 1, 2, 3, 4, 5}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b" \n", "empty"),
        (b'{"a": 1,, "b": 2}', "line 1 column 9"),
        (b"5", "neither"),
        (b"[1, 2]", "without a name"),
        (b"\x1f\x8b\x08\xff", "not valid JSON"),
        (b"[" * 100_000, "recursion"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_an_unreadable_file_costs_a_message_that_names_the_cause(content, cause):
    found = find_metrics([("bad.json", content), ("good.json", b'{"a": 1}')])
    (message,) = found.messages
    assert message.startswith("bad.json")
    assert cause in message
    assert found.metrics == [Metric("a", 1)]


def test_a_huge_key_is_not_copied_into_every_name_below_it():
    leaves = dict.fromkeys(map(str, range(1000)), 1)
    assert list(figures(find({"k" * 100_000: leaves, "read": {"time": 2}}))) == ["read.time"]


def test_limits_are_said_aloud(monkeypatch):
    monkeypatch.setattr(findings, "MOST_METRICS", 1)
    found = find({"a": 1, "b": 2})
    assert (list(figures(found)), list(found.unusable), len(found.messages)) == (["a"], ["b"], 1)
    monkeypatch.setattr(recognition, "LARGEST_FILE", 3)
    assert "is not read" in find({"a": 1}).messages[0]


def test_one_file_given_twice_counts_once_and_two_files_are_samples():
    found = find_metrics([("a", b'{"x": 1}'), ("./a", b'{"x": 1}'), ("b", b'{"x": 3}')])
    assert found.metrics == [Metric("x", 2, samples=(1, 3), extremes=(1, 3))]
    assert len(found.messages) == 1


def test_a_run_without_results_loads_no_reader():
    script = """
import sys
from job_wrapper.formats import LogScanner
from job_wrapper.formats.findings import find_metrics
scanner = LogScanner()
scanner.feed(b"Benchmarking is fun\\nRunning BenchmarkSuite\\n")
find_metrics(printed=scanner.finish())
print(*sys.modules)"""
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    unwanted = ("job_wrapper.formats.files", "job_wrapper.formats.lines", "importlib.metadata")
    assert not set(unwanted) & set(loaded)


def test_a_unit_above_a_list_of_results_is_theirs_unless_they_name_their_own():
    results = [{"name": "a", "time": 9}, {"name": "b", "time": 9, "unit": "s"}]
    assert figures(find({"unit": "minutes", "results": results})) == {
        "results.a.time": (540, "s", "lower"),
        "results.b.time": (9, "s", "lower"),
    }
