"""Each tool runs a tiny workload, and what it writes is read unchanged."""

import json
import os
import statistics
import subprocess
import sys

import pytest

from job_wrapper.formats import LogScanner
from job_wrapper.formats.findings import find_metrics
from support.machine import require_program, unavailable


def run(folder, *argv, code=0, **env):
    # pytest-benchmark measures nothing if it takes itself for one of xdist's workers.
    ours = {name: value for name, value in os.environ.items() if "XDIST" not in name}
    done = subprocess.run(argv, cwd=folder, env=ours | env, capture_output=True)
    assert done.returncode == code, done.stdout + done.stderr
    return done.stdout


def find(*paths, log=b""):
    scanner = LogScanner()
    scanner.feed(log)
    found = find_metrics([(path.name, path.read_bytes()) for path in paths], scanner.finish())
    return found, {metric.name: metric for metric in found.metrics}


def test_pytest_benchmark_and_pytests_junit(tmp_path):
    (tmp_path / "pytest.ini").touch()
    (tmp_path / "test_nap.py").write_text("""
import pytest, time
@pytest.mark.parametrize("ms", [2])
def test_nap(benchmark, ms):
    benchmark.extra_info |= {"peak_kb": 3, "label": "x"}
    benchmark.pedantic(time.sleep, [ms / 1000], rounds=5)
def test_bad(): assert False
def test_later(): pytest.skip("not today")
""")
    options = ["-p", "pytest_benchmark.plugin", "--benchmark-json=r.json", "--junit-xml=r.xml"]
    alone = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    run(tmp_path, sys.executable, "-m", "pytest", *options, code=1, **alone)
    found, metrics = find(tmp_path / "r.json", tmp_path / "r.xml")
    name = "test_nap.py::test_nap[2]"
    assert list(metrics) == [name, f"{name}.peak_kb", "test_nap.test_nap[2].time"]
    stats = json.loads((tmp_path / "r.json").read_text())["benchmarks"][0]["stats"]
    nap = metrics[name]
    assert (nap.value, nap.unit, nap.better, len(nap.samples)) == (stats["median"], "s", "lower", 5)
    assert [case.state for case in found.cases] == ["finished", "failed", "skipped"]
    assert list(found.unusable) == ["test_nap.test_bad.time"]
    assert "python_version" in found.context["pytest-benchmark"]


def test_hyperfine(tmp_path):
    options = ["-N", "-i", "--runs", "3", "--export-json", "r.json", "-L", "n", "a,b"]
    run(tmp_path, require_program("hyperfine"), *options, "sleep 0.01", "test {n} = c")
    found, metrics = find(tmp_path / "r.json")
    assert {"sleep 0.01(n=a)", "sleep 0.01(n=b)", "test a = c", "test a = c.user"} < set(metrics)
    nap = metrics["sleep 0.01(n=a)"]
    median = json.loads((tmp_path / "r.json").read_text())["results"][0]["median"]
    assert (nap.value, nap.unit, nap.better, len(nap.samples)) == (median, "s", "lower", 3)
    assert "failed" in found.messages[0]


@pytest.mark.parametrize("command", ["kill -9 $$", "./absent", "rmdir a || ! mkdir a"])
def test_hyperfines_times_of_a_command_that_crashed_are_no_metrics(tmp_path, command):
    options = ["-i", "--runs", "3", "--export-json", "r.json", "-n", "bad", "-n", "good"]
    run(tmp_path, require_program("hyperfine"), *options, command, "true")
    found, metrics = find(tmp_path / "r.json")
    assert {name.partition(".")[0] for name in metrics} == {"good"}
    assert {"bad", "bad.user", "bad.system"} <= found.unusable.keys()


@pytest.mark.parametrize(("options", "unit"), [([], "s"), (["--tracemalloc"], "B")])
def test_pyperf(tmp_path, options, unit):
    brief = ["--processes=1", "--values=3", "--loops=2", "--name=zeros", "--output=r.json"]
    env = "--inherit-environ=PYTHONPATH"
    run(tmp_path, sys.executable, "-m", "pyperf", "timeit", *brief, env, *options, "[0] * 9999")
    found, metrics = find(tmp_path / "r.json")
    (only,) = json.loads((tmp_path / "r.json").read_text())["benchmarks"][0]["runs"]
    assert [(name, each.unit, each.better) for name, each in metrics.items()] == [
        ("zeros", unit, "lower")
    ]
    assert metrics["zeros"].value == statistics.median(only["values"])
    assert not found.messages


GOOGLE_SOURCE = """
#include <benchmark/benchmark.h>
template <class A, class B> void BM_Copy(benchmark::State& state) {
  for (auto _ : state) state.SetIterationTime(0.002);
  state.SetBytesProcessed(state.iterations() * 4096);
  state.SetItemsProcessed(state.iterations() * 10);
  state.counters["hits"] = 1500;
}
void BM_Broken(benchmark::State& state) { state.SkipWithError("no disk"); }
BENCHMARK_TEMPLATE(BM_Copy, int, char)->UseManualTime()->Iterations(3);
BENCHMARK(BM_Broken)->Repetitions(1);
BENCHMARK_MAIN();
"""


def test_google_benchmarks_file_and_console_agree_and_count_once(tmp_path):
    if not os.path.exists("/usr/include/benchmark/benchmark.h"):
        unavailable("Google Benchmark is not installed")
    (tmp_path / "b.cc").write_text(GOOGLE_SOURCE)
    run(tmp_path, require_program("g++"), "b.cc", "-lbenchmark", "-lpthread", "-o", "b")
    name = "BM_Copy<int, char>/iterations:3/manual_time"
    wanted = {
        name: (0.002, "s", "lower"),
        f"{name}.bytes_per_second": (2_048_000, "B/s", "higher"),
        f"{name}.items_per_second": (5000, "1/s", "higher"),
        f"{name}.hits": (1500, None, None),
    }
    for option, count in {"color": 3, "counters_tabular": 3, "report_aggregates_only": 0}.items():
        options = ["--benchmark_out=r", "--benchmark_repetitions=3", f"--benchmark_{option}=true"]
        log = run(tmp_path, "./b", *options)
        for found, metrics in (find(tmp_path / "r"), find(log=log), find(tmp_path / "r", log=log)):
            assert metrics.pop(f"{name}.cpu_time").unit == "s"
            assert {key: (each.value, each.unit, each.better) for key, each in metrics.items()} == {
                key: (pytest.approx(value, rel=1e-4), *rest)
                for key, (value, *rest) in wanted.items()
            }
            assert len(metrics[name].samples) == count
            assert found.unusable == {"BM_Broken/repeats:1": "no result (no disk)"}


GO_SOURCE = """package %s
import ("fmt"; "testing")
func BenchmarkBroken(b *testing.B) { b.Fatal("no disk") }
func BenchmarkLoud(b *testing.B) { fmt.Println("hello"); b.ReportMetric(%d, "ns/op") }
func BenchmarkCopy(b *testing.B) {
    b.Run("Size-16", func(b *testing.B) { b.ReportAllocs(); b.ReportMetric(7, "ns/op") })
}
"""


def test_go(tmp_path):
    (tmp_path / "go.mod").write_text("module example.com/m\ngo 1.18\n")
    for package, nanoseconds in (("a", 10), ("b", 20)):
        (tmp_path / package).mkdir()
        (tmp_path / package / "x_test.go").write_text(GO_SOURCE % (package, nanoseconds))
    offline = {"GOPROXY": "off", "GOTOOLCHAIN": "local", "GOFLAGS": "", "CGO_ENABLED": "0"}
    offline |= {"GOCACHE": str(tmp_path / ".cache"), "XDG_CONFIG_HOME": str(tmp_path / ".config")}
    go = [require_program("go"), "test", "-vet=off", "-bench=.", "-benchtime=2x", "-count=2"]

    def bench(*options, cores):
        return find(log=run(tmp_path, *go, *options, code=1, GOMAXPROCS=cores, **offline))

    for found, metrics in (bench("./...", cores="1"), bench("-v", "./...", cores="3")):
        times = {name: each.samples for name, each in metrics.items() if each.unit == "s"}
        assert times == {
            "example.com/m/a.BenchmarkLoud": (1e-8, 1e-8),
            "example.com/m/b.BenchmarkLoud": (2e-8, 2e-8),
            "example.com/m/a.BenchmarkCopy/Size-16": (7e-9, 7e-9),
            "example.com/m/b.BenchmarkCopy/Size-16": (7e-9, 7e-9),
        }
        assert metrics["example.com/m/a.BenchmarkCopy/Size-16.B/op"].better == "lower"
        assert list(found.unusable) == [f"example.com/m/{each}.BenchmarkBroken" for each in "ab"]
    _, metrics = bench("-cpu=1,2", "./a", cores="3")
    loud = [name.removeprefix("example.com/m/a.") for name in metrics if "Loud" in name]
    assert loud == ["BenchmarkLoud", "BenchmarkLoud-2"]


def test_hyperfines_parameters_tell_apart_a_command_that_has_their_digits_by_chance(tmp_path):
    options = ["-N", "--runs", "2", "--export-json", "r.json", "-L", "n", "1,2"]
    run(tmp_path, require_program("hyperfine"), *options, "--prepare", "true {n}", "true 12")
    assert {"true 12(n=1)", "true 12(n=2)"} < set(find(tmp_path / "r.json")[1])
