"""Small files in the shape of the tools that are too heavy to run here."""

import json
import math
import os
import subprocess
import sys

import pytest

from job_wrapper.formats.findings import find_metrics

JMH = [
    {
        "jmhVersion": "1.37",
        "benchmark": "a.Maps.get",
        "mode": mode,
        "threads": 8,
        "params": {"size": size, "kind": "tree"},
        "primaryMetric": {"score": 4, "scoreUnit": unit} | data,
        "secondaryMetrics": secondary,
    }
    for mode, size, unit, data, secondary in [
        ("thrpt", "1", "ops/ms", {"rawData": [[1, 2], [9]]}, {}),
        ("sample", "1", "us/op", {"rawDataHistogram": [], "scorePercentiles": {"50.0": 3}}, {}),
        (
            "avgt",
            "2",
            "ns/op",
            {},
            {
                "·gc.alloc.rate": {"score": 5, "scoreUnit": "MB/sec"},
                "·gc.alloc.rate.norm": {"score": 16, "scoreUnit": "B/op"},
                "·gc.time": {"score": "NaN", "scoreUnit": "ms"},
            },
        ),
    ]
]
ASV = {
    "commit_hash": "abc",
    "env_name": "py3",
    "params": {"machine": "box"},
    "result_columns": ["result", "params", "version", "samples"],
    "results": {
        "b.time_sort": [[1, None, math.nan, 4], [["1", "2"], ["'a'", "'b'"]], "v", [[1, 2, 9]]],
        "b.peakmem_load": [[2048], []],
        "b.track_rows": [[7], []],
    },
    "version": 2,
}
DOTNET = {
    "Title": "Hashes",
    "HostEnvironmentInfo": {"LogicalCoreCount": 8},
    "Benchmarks": [
        {
            "FullName": "N.Hash.Md5(Size: 8)",
            "Parameters": "Size=8",
            "Statistics": {"OriginalValues": [10, 20, 90], "Median": 20},
            "Memory": {"BytesAllocatedPerOperation": 80},
        },
        {"FullName": "N.Hash.Broken", "Statistics": None},
        *(
            {
                "FullName": "N.Hash.Sha",
                "DisplayInfo": f"Hash.Sha: Job-QWERTY(Runtime=.NET {version})",
                "Statistics": {"Median": version},
            }
            for version in (8, 9)
        ),
    ],
}
_LATENCY = {"mean": 5000, "percentile": {"1.000000": 1, "99.900000": 9000}}
_IO = {"iops": 100, "bw_bytes": 4096, "total_ios": 9, "clat_ns": _LATENCY}
_JOB = {"jobname": "db", "groupid": 0, "error": 0, "read": _IO, "write": {"total_ios": 0}}
FIO = {"fio version": "fio-3.36", "jobs": [_JOB, _JOB, {"jobname": "full", "error": 28}]}
JUNIT = """<?xml version="1.0" encoding="UTF-8"?>
<testsuites><testsuite name="suite">
<testcase classname="m" name="café" time="1,200.5"><system-out>a &lt; b</system-out></testcase>
<testcase classname="m" name="bad" time="2"><failure message="1 != 2"/></testcase>
<testcase classname="m" name="later" time="0"><skipped/></testcase>
<testcase name="lone" time="3"/>
</testsuite></testsuites>"""


def read(content):
    text = content if isinstance(content, str) else json.dumps(content)
    return find_metrics([("file", text.encode())])


def figures(found):
    return {each.name: (each.value, each.unit, each.better) for each in found.metrics}


def test_jmh():
    found = read(JMH)
    assert figures(found) == {
        "a.Maps.get(kind=tree,size=1).thrpt": (2000, "1/s", "higher"),
        "a.Maps.get(kind=tree,size=1).sample": (3e-6, "s", "lower"),
        "a.Maps.get(kind=tree,size=2).avgt": (4e-9, "s", "lower"),
        "a.Maps.get(kind=tree,size=2).avgt.gc.alloc.rate": (5e6, "B/s", None),
        "a.Maps.get(kind=tree,size=2).avgt.gc.alloc.rate.norm": (16, "B", "lower"),
    }
    assert list(found.unusable) == ["a.Maps.get(kind=tree,size=2).avgt.gc.time"]
    assert found.context == {"JMH": {"jmhVersion": "1.37"}}
    assert found.metrics[0].bound(5) == 5
    assert len(read([JMH[0], JMH[0] | {"threads": 1}]).metrics) == 2


def test_asv():
    found = read(ASV)
    assert figures(found) == {
        "b.time_sort(1,'a')": (2, "s", "lower"),
        "b.time_sort(2,'b')": (4, "s", "lower"),
        "b.peakmem_load": (2048, "B", "lower"),
        "b.track_rows": (7, None, None),
    }
    assert list(found.unusable) == ["b.time_sort(1,'b')", "b.time_sort(2,'a')"]


def test_benchmarkdotnet():
    found = read(DOTNET)
    assert figures(found) == {
        "N.Hash.Md5(Size: 8)": (2e-8, "s", "lower"),
        "N.Hash.Md5(Size: 8).allocated": (80, "B", "lower"),
        "N.Hash.Sha.Job(Runtime=.NET 8)": (8e-9, "s", "lower"),
        "N.Hash.Sha.Job(Runtime=.NET 9)": (9e-9, "s", "lower"),
    }
    assert list(found.unusable) == ["N.Hash.Broken"]


@pytest.mark.parametrize("notes", ["", "note: queue depth is capped\n\nfio: terminating\n"])
def test_fio_adds_up_the_copies_of_a_job(notes):
    found = read(notes + json.dumps(FIO))
    assert figures(found) == {
        "db.read.iops": (200, "1/s", "higher"),
        "db.read.bandwidth": (8192, "B/s", "higher"),
        "db.read.clat.mean": (5e-6, "s", "lower"),
        "db.read.clat.p99.9": (9e-6, "s", "lower"),
    }
    assert "28" in found.unusable["full"]


def test_junit_gives_cases():
    found = read(JUNIT)
    states = {case.name: (case.state, case.message) for case in found.cases}
    assert states == {
        "m.café": ("finished", None),
        "m.bad": ("failed", "1 != 2"),
        "m.later": ("skipped", ""),
        "suite.lone": ("finished", None),
    }
    times = {"m.café.time": (1200.5, "s", "lower"), "suite.lone.time": (3, "s", "lower")}
    assert (figures(found), list(found.unusable)) == (times, ["m.bad.time"])
    again = find_metrics([("file", JUNIT.encode())], cases=found.cases)
    assert again.metrics == found.metrics


def test_a_test_that_is_cut_off_before_its_failure_is_no_pass():
    found = read(JUNIT[: JUNIT.index("<failure")])
    assert [case.name for case in found.cases] == ["m.café"]
    assert "cut off" in found.messages[0]


def test_xml_entities_are_refused():
    found = read('<!DOCTYPE t [<!ENTITY a "x">]><testsuite><testcase name="&a;"/></testsuite>')
    assert (found.cases, len(found.messages)) == ([], 1)
    assert "entities" in found.messages[0]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
@pytest.mark.parametrize("content", [JMH, FIO, JUNIT, "BenchmarkA-4 \t10\t5 ns/op\n"], ids=type)
def test_a_file_saved_on_windows_reads_like_a_clean_one(content, encoding):
    text = content if isinstance(content, str) else json.dumps(content, indent=1)
    assert read(text).metrics
    assert find_metrics([("file", text.replace("\n", "\r\n").encode(encoding))]) == read(text)


@pytest.mark.parametrize("content", [JMH, ASV, DOTNET], ids=["jmh", "asv", "dotnet"])
def test_a_file_cut_off_anywhere_keeps_whole_entries_only(content):
    text, whole = json.dumps(content), read(content).metrics
    for end in range(len(text) // 2, len(text)):
        kept = read(text[:end]).metrics
        assert [each.value for each in kept] == [each.value for each in whole[: len(kept)]]
    assert kept == whole


def test_one_odd_entry_does_not_cost_the_others():
    found = read([JMH[0], {"benchmark": "odd"}, 5, JMH[1]])
    assert len(found.metrics) == 2
    assert "entry 2 lacks 'mode'" in found.messages[0]


def test_a_scripts_own_numbers_beside_a_tools_are_kept():
    found = read({"results": [{"command": "ls", "mean": 1, "times": [1]}], "rows": 5})
    assert list(figures(found)) == ["ls", "rows"]


def test_a_plug_in_reads_its_files_and_a_broken_one_costs_a_message(tmp_path):
    (tmp_path / "extra-1.dist-info").mkdir()
    (tmp_path / "extra-1.dist-info" / "METADATA").write_text("Name: extra\nVersion: 1\n")
    points = "[job_wrapper.formats]\nabsent = no_such_module\nfaulty = extra:Faulty\nlaps = extra\n"
    (tmp_path / "extra-1.dist-info" / "entry_points.txt").write_text(points)
    (tmp_path / "extra.py").write_text("""
from job_wrapper.formats import Reading, Report
def recognises(document):
    return document.text.startswith("laps")
def read(document):
    return Report("laps").add([document.text], lambda t: [Reading("lap", t.split()[1:], "ms")])
class Faulty:
    recognises = recognises
    def read(document):
        return Report("faulty").add([1], lambda _: [Reading(["no text"], 1)])
""")
    script = """
import json
from job_wrapper.formats.findings import find_metrics
found = find_metrics([("a", b"laps 1 2 9")])
print(json.dumps([[(each.name, each.value) for each in found.metrics], found.messages]))"""
    env = os.environ | {"PYTHONPATH": f"{tmp_path}:{os.environ.get('PYTHONPATH', '')}"}
    printed = subprocess.check_output([sys.executable, "-c", script], env=env)
    metrics, (faulty, absent) = json.loads(printed)
    assert metrics == [["lap", 0.002]]
    assert "no_such_module" in absent
    assert "faulty" in faulty
