"""What history adds to `test` and `buildkite`."""

import json
import re
import shlex
import shutil

import pytest
import yaml

from support.git import commit, git

SCRIPT = """echo "Result of case read: {'time': $(cat time)}"; test ! -e broken"""


def measure(shell, seconds, *flags):
    (shell.dir / "time").write_text(str(seconds))
    return shell("test", *flags)


def state(shell):
    [test] = shell("history", "--json").objects
    return test["state"]


def times_worse(shell, command):
    compared = shell(*shlex.split(command), "--json").objects[0]["metrics"]
    return {each["name"]: each["times_worse"] for each in compared if each["is_worse"]}["read.time"]


def test_a_fresh_agent_compares_a_failure_with_the_last_good_run_in_the_store(shell, suite):
    suite(one=SCRIPT)
    store = ("--upload", f"file://{shell.root}/store")
    good = measure(shell, 2, *store).summary["run_id"]
    shutil.rmtree(shell.home)
    (shell.dir / "broken").touch()
    report = measure(shell, 9, *store).stdout.partition("Against the last good run")[2]
    assert good in report
    assert "4.5" in report


def test_a_regression_is_said_beside_the_verdict_and_can_fail_the_test(shell, suite):
    suite(one=SCRIPT)
    for seconds in (2.0, 2.02, 1.99, 2.01, 2.0, 1.98):
        assert "worse than" not in measure(shell, seconds).stdout
    slow = measure(shell, 4)
    assert (slow.code, "worse than its history" in slow.stdout) == (0, True)
    suite(one={"fail_on_regression": True, "run": {"script": SCRIPT}})
    assert [measure(shell, seconds).code for seconds in (4, 2)] == [41, 0]


def test_a_gate_fails_closed_when_its_store_cannot_be_read(shell, suite):
    suite(one={"fail_on_regression": True, "run": {"script": SCRIPT}})
    (shell.root / "file").touch()
    done = measure(shell, 2, "--upload", f"file://{shell.root}/file/store")
    assert (done.code, "could not be checked for regressions" in done.stdout) == (18, True)


def test_a_reused_stage_is_as_regressed_as_when_it_ran(shell, suite):
    script = """echo "{\\"time\\": $(cat time)}" >"$TEST_OUTPUT_JSON"; touch model"""
    stages = [{"name": "make", "script": script, "inputs": ["time"], "outputs": ["model"]}]
    stages[0]["cache"] = True
    suite(one={"fail_on_regression": True, "stages": stages})
    assert [measure(shell, 2, "--force").code for _ in range(3)] == [0] * 3
    assert [measure(shell, 9).code for _ in range(2)] == [41, 41]
    assert shell.record()["stages"][0]["state"] == "reused"
    assert shell("accept", "one", "--reason", "meant").code == 0
    assert measure(shell, 9).code == 0


def test_a_jailed_test_keeps_its_step_unless_asked(shell, suite):
    suite(rotten="false", sound="true")
    runs = [shell("test", "rotten") for _ in range(3)]
    assert [run.code for run in runs] == [40] * 3
    assert "rotten is now jailed" in runs[-1].stdout
    assert state(shell) == "jailed"
    assert "rotten" in shell("buildkite").stdout
    assert "rotten" not in shell("buildkite", "--no-include-jailed").stdout


def test_reproducing_a_failure_does_not_jail_the_test(shell, suite):
    suite(one=SCRIPT)
    (shell.dir / "broken").touch()
    measure(shell, 1)
    assert [shell("rerun", "last").code for _ in range(2)] == [40, 40]
    assert state(shell) == "failing"
    (shell.dir / "broken").unlink()
    mended = shell("rerun", "last")
    assert (mended.code, state(shell)) == (0, "passing")
    assert "one is now passing" in mended.stdout


def test_a_rerun_on_an_older_commit_clears_nothing(shell, suite):
    suite(one="test ! -e broken")
    commit(shell.dir)
    (shell.dir / "broken").touch()
    commit(shell.dir, "broken")
    shell("test")
    git(shell.dir, "checkout", "HEAD~")
    again = shell("rerun", "last")
    assert (again.code, "counts towards no state" in again.stderr) == (0, True)
    assert state(shell) == "failing"
    assert shell("rerun", "--failed", "--dry-run", "--json").objects[0]["name"] == "one"


def test_the_reports_commands_work_on_another_machine(shell, suite):
    suite(one={"fail_on_regression": True, "run": {"script": SCRIPT}})
    store = ("--upload", f"file://{shell.root}/store")
    commits = []
    for seconds in (2, 2.01, 4, 4.01):
        (shell.dir / "time").write_text(str(seconds))
        commits.append(commit(shell.dir, "time"))
        if seconds == 2:
            assert [shell("test", *store).code for _ in range(5)] == [0] * 5
    (shell.dir / "release_tests.yaml").rename(shell.dir / "nightly.yaml")
    report = shell("test", "--suite", "nightly.yaml", *store).stdout
    git(shell.dir, "checkout", "HEAD~")
    assert shell("rerun", "last").code == 41, "an older commit is judged too"
    shutil.rmtree(shell.home)
    compare, bisect = re.findall(r"(?:In full|Bisect): +job-wrapper (.*)", report)
    assert times_worse(shell, compare) == pytest.approx(4.01 / 2)
    assert "--max" not in bisect
    assert shell(*shlex.split(bisect), "--json").objects[-1]["first_bad_commit"] == commits[2]


def test_every_report_of_a_regression_gives_the_range_of_its_step_to_bisect(shell, suite):
    suite(one=SCRIPT)
    commits = []
    for seconds, runs in ((2, 6), (4, 1), (4.01, 1)):
        (shell.dir / "time").write_text(str(seconds))
        commits.append(commit(shell.dir, "time", "release_tests.yaml"))
        report = [shell("test") for _ in range(runs)][-1]
    command = f"job-wrapper bisect one {commits[0][:12]} {commits[1][:12]} --metric=read.time\n"
    for done in (report, shell("regressions"), shell("release")):
        assert command in done.stdout


def test_a_run_that_the_store_lacks_is_compared_by_its_id(shell, suite):
    suite(one=SCRIPT)
    (shell.root / "file").touch()
    store = ("--upload", f"file://{shell.root}/file/store")
    measure(shell, 2, *store)
    (shell.dir / "broken").touch()
    [command] = re.findall(r"In full: job-wrapper (.*)", measure(shell, 4, *store).stdout)
    assert times_worse(shell, command) == pytest.approx(2)


def test_the_log_of_several_tests_is_ingested_with_each_ones_cases(shell, suite):
    suite(one="echo 'Result of case a: {}'", two="echo 'Result of case b: {}'; false")
    tests = yaml.safe_load((shell.dir / "release_tests.yaml").read_text())
    tests.append({"name": "staged", "stages": [{"name": "only", "script": "true"}]})
    (shell.dir / "release_tests.yaml").write_text(json.dumps(tests))
    with (shell.dir / "build.log").open("ab") as log:
        shell("test", stdout=log, stderr=log)
    shutil.rmtree(shell.home)
    faults = shell("ingest", "build.log", "--json").objects[0]["faults"]
    assert len(faults) == 1, "the stage's run has no name"
    assert "1 fault(s)" in shell("ingest", "build.log").stdout
    records = [shell.record(run["run_id"]) for run in shell("runs", "--json").objects[:2]]
    found = [(each["name"], each["outcome"], each["cases"][0]["name"]) for each in records]
    assert found == [("one", "success", "a"), ("two", "failed", "b")]
