"""A run's metrics, through the real command, however the run ends."""

import json
import shlex

import psutil
import pytest

from support.machine import wait_for

GO = r"printf 'pkg: app\nBenchmarkGet-8 \t 1000\t 50.5 ns/op\t 16 B/op\n'"
PRINTED = {"app.BenchmarkGet": 5.05e-8, "app.BenchmarkGet.B/op": 16}
JUNIT = """<testsuite><testcase classname="a" name="quick" time="0.25"/>
<testcase classname="a" name="wrong" time="1"><failure message="1 is not 2"/></testcase>
<testcase classname="a" name="later"><skipped/></testcase></testsuite>"""
SECRET = "made-up-token-1234"


def writes(path, content):
    text = content if isinstance(content, str) else json.dumps(content)
    return f"echo {shlex.quote(text)} > {path}"


def values(shell, *runs):
    rows = shell("metrics", *(runs or ["last"]), "--json").objects
    return {row["metric"]: row["value"] for row in rows if row["metric"] != "workload_time_taken"}


@pytest.mark.parametrize("ending", ["timeout", "cancel", "kill", "loss"])
def test_what_had_finished_survives(shell, ending):
    cut_off = writes("$TEST_OUTPUT_JSON", '{"a_ms": 2, "b_ms": 3')
    script = f"{GO}; {cut_off}; {writes('out.json', {'c': 4})}; echo up$((1 + 1)); sleep 60"
    limit = "2" if ending == "timeout" else "60"
    warm_up = ["--prepare-commands", GO.replace("50.5", "900")]
    process = shell.start("run", script, "--results", "out.json", "--timeout", limit, *warm_up)
    wait_for(lambda: "up2" in process.so_far().stdout)
    if ending == "loss":
        ours = psutil.Process(process.pid)
        tree = [ours, *ours.children(recursive=True)]
        for action in (psutil.Process.suspend, psutil.Process.kill):
            for each in tree:
                action(each)
    elif ending != "timeout":
        process.terminate() if ending == "cancel" else process.kill()
    process.finish()
    wait_for(lambda: not shell.processes())
    wanted = PRINTED | {"a_ms": 0.002} | ({} if ending == "loss" else {"c": 4})
    assert values(shell) == wanted
    assert shell("runs", "--json").objects[0]["measurements"].items() >= wanted.items()


def test_only_the_files_that_the_workload_wrote_are_results(shell):
    (shell.dir / "old.json").write_text('{"old": 1}')
    (shell.dir / "deep").mkdir()
    flags = ["--results", "**/*.json", "--results", "old.*", "--upload", f"file://{shell.root}/s"]
    flags += ["--prepare-commands", writes("prepared.json", {"prepared": 1})]
    summary = shell.run(writes("deep/new.json", {"new_us": 990}), *flags).summary
    assert values(shell, summary["uri"]) == {"new_us": 0.00099}
    assert summary["warnings"] == [
        "The workload wrote no results file old.*: the 1 that it matches are older."
    ]
    kept = shell.root.glob("s/*/*/artifacts/**/*.json")
    assert [path.parts[-3:] for path in kept] == [("results-files", "deep", "new.json")]
    assert summary["uploaded_artifact"] is False


def test_a_secret_in_a_name_is_masked_and_its_limit_still_holds(shell, suite):
    results = """[{"name": "'$API_TOKEN'", "value": 9}, {"name": "plain", "value": 1}]"""
    run = {"script": f"echo '{results}' > out.json", "results": "out.json", "env": ["API_TOKEN"]}
    suite(t={"run": run, "expect": {"made-up*": {"max": 5}}})
    done = shell("test", env={"API_TOKEN": SECRET})
    assert (done.code, sorted(done.summary["measurements"].values())[-1]) == (41, 9)
    [violation] = shell.record()["verdict"]["violation_details"]
    assert (violation["kind"], violation["value"], violation["max"]) == ("limit", 9, 5)
    files = [path for path in shell.folder(done.summary).rglob("*") if path.is_file()]
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]


@pytest.mark.parametrize(("text", "why"), [("a,b", "in no format that we know"), ("", "empty")])
def test_a_file_that_cannot_be_read_is_kept_and_breaks_a_glob(shell, suite, text, why):
    run = {"script": f"{GO}; printf {text!r} > out.csv", "results": "out.csv"}
    suite(t={"run": run, "expect": {"*Get": {"max": "60ns"}}})
    done = shell("test")
    assert done.code == 41
    assert f"out.csv is {why}" in done.summary["warnings"][0]
    assert (shell.folder(done.summary) / "artifacts/results-files/out.csv").exists()


def test_junit_tests_are_cases_and_a_failed_one_is_named(shell, suite):
    suite(t={"run": {"script": f"{writes('junit.xml', JUNIT)}; exit 1", "results": "*.xml"}})
    done = shell("test")
    assert "a.wrong (1 is not 2)" in done.stdout + done.stderr
    assert "Interrupted" not in done.stdout + done.stderr
    assert [case["state"] for case in shell.record()["cases"]] == ["finished", "failed", "skipped"]
    assert values(shell) == {"a.quick.time": 0.25}


def test_a_staged_test_has_its_stages_metrics_as_declared(shell, suite):
    script = f"{GO}; {writes('out.json', {'p99': 20, 'score': 3, 'size': 1})}"
    stage = {"name": "s", "script": script, "results": "out.json"}
    stage["metrics"] = {"score": {"better": "higher"}, "p99": {"threshold": "10%"}}
    declared = {"*.p99": {"unit": "ms"}, "s.seconds": {"better": "none"}}
    suite(t={"stages": [stage], "metrics": declared, "expect": {"s.p99": {"max": 20}}})
    done = shell("test")
    assert done.code == 0, done.stderr
    assert "Not judged for regressions: s.size." in done.stdout + done.stderr
    rows = {row["metric"]: row for row in shell("metrics", "last", "--json").objects}
    assert (rows["s.p99"]["value"], rows["s.p99"]["unit"]) == (0.02, "s")
    assert (rows["s.score"]["better"], rows["s.seconds"]["better"]) == ("higher", None)
    assert done.summary["measurements"] == {name: row["value"] for name, row in rows.items()}
    assert "s.app.BenchmarkGet" in rows


def test_compare_sees_through_a_change_of_unit(shell):
    runs = [
        shell.run(writes("$TEST_OUTPUT_JSON", {"t": text})).summary["run_id"]
        for text in ("990 us", "2 ms")
    ]
    (row,) = [line for line in shell("compare", *runs).stdout.splitlines() if line[:2] == "t "]
    assert row.split() == ["t", "990", "us", "2", "ms", "2.02x", "worse"]


@pytest.mark.parametrize(
    ("name", "content", "wanted", "status"),
    [
        ("go.txt", "BenchmarkA-8 \t 10\t 2 ns/op\n", {"BenchmarkA": 2e-9}, "passed"),
        ("junit.xml", JUNIT, {"a.quick.time": 0.25}, "failed"),
        ("list.json", '[{"name": "a_ms", "value": 2}]', {"a_ms": 0.002}, "passed"),
    ],
)
def test_ingest_reads_the_same_files(shell, name, content, wanted, status):
    (shell.dir / name).write_text(content)
    for added in (1, 0):
        assert shell("ingest", "--label", "1.0", name, "--json").objects[0]["added"] == added
    assert values(shell) == wanted
    assert shell("runs", "--json").objects[0]["status"] == status
