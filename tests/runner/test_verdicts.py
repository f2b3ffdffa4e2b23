"""`job-wrapper test` on this machine: exit codes and retries."""

import json
from xml.etree import ElementTree

import pytest

QUICKLY = ("--retry-delay", "0")
COUNT = "echo x >>tries"
SECOND_TIME_LUCKY = f"{COUNT}; test $(wc -l <tries) -gt 1"
# As when the machine's OOM killer picks the wrapper. $PPID is its reaper.
KILL_THE_WRAPPER = "kill -9 $(cut -d' ' -f4 /proc/$PPID/stat); sleep 60"
RESULTS = """echo '{"read": {"time": 3}, "last_update": '$(date +%s)'}' >$TEST_OUTPUT_JSON"""


def tries(shell):
    return len((shell.dir / "tries").read_text().split())


@pytest.mark.parametrize(
    ("keys", "code", "status"),
    [
        ({"run": {"script": "true"}}, 0, "passed"),
        ({"run": {"script": "exit 79"}}, 40, "failed"),
        ({"run": {"script": "kill -SEGV $$"}}, 40, "failed"),
        ({"run": {"script": "sleep 60", "timeout": 0.2}}, 42, "timeout"),
        ({"run": {"script": "sleep 60", "timeout": 0.2, "long_running": True}}, 0, "passed"),
        ({"run": {"script": "sleep 60", "idle_timeout": 0.2, "long_running": True}}, 42, "timeout"),
        ({"run": {"script": "true", "prepare": "false"}}, 43, "failed"),
        (
            {"run": {"script": "true", "prepare": "sleep 60", "prepare_timeout": 0.2}},
            33,
            "infra_timeout",
        ),
        ({"run": {"script": "true"}, "working_dir": "nowhere"}, 11, "infra_error"),
        ({"run": {"script": RESULTS}, "expect": {"read.time": {"max": 5}}}, 0, "passed"),
        ({"run": {"script": RESULTS}, "expect": {"read.time": {"max": 2}}}, 41, "failed"),
        ({"run": {"script": RESULTS}, "expect": {"last_update_diff": {"max": "1m"}}}, 0, "passed"),
        ({"run": {"script": "true"}, "expect": {"read.time": {"max": 5}}}, 41, "failed"),
    ],
)
def test_exit_code_and_verdict(shell, suite, keys, code, status):
    suite(one=keys)
    run = shell("test", "--json", "--retries", "0")
    (printed,) = run.objects
    assert (run.code, printed["exit_code"], printed["status"]) == (code, code, status)
    assert printed["attempts"] == run.summaries
    assert json.loads((shell.folder(run.summary) / "verdict.json").read_text())["status"] == status


def test_a_script_runs_in_its_folder_with_its_quotes_and_variables(shell, suite):
    (shell.dir / "a b").mkdir()
    (shell.dir / "a b/queue.py").write_text("raise SystemExit('not the standard library')")
    script = """printf '%s|' "it's" '$HOME' "$GREETING" "$IS_SMOKE_TEST" >said\n"""
    run = {"script": script, "env": {"GREETING": "a 'b' $c"}}
    suite(one={"working_dir": "a b", "run": run, "smoke_test": {"frequency": "nightly"}})
    assert shell("test", "--smoke-test", "one").code == 0
    assert (shell.dir / "a b/said").read_text() == "it's|$HOME|a 'b' $c|1|--smoke-test|"
    assert not list(shell.dir.rglob("output.json"))


def test_a_tests_own_failure_is_retried_only_if_the_suite_asks(shell, suite):
    suite(one=SECOND_TIME_LUCKY)
    assert (shell("test").code, tries(shell)) == (40, 1)
    (shell.dir / "tries").unlink()
    suite(one={"run": {"script": SECOND_TIME_LUCKY, "retry_on_failure": True}})
    run = shell("test", "--json", "--junit", "junit.xml")
    assert (run.code, run.objects[0]["status"]) == (0, "flaky")
    first, second = run.summaries
    assert (first["outcome"], shell.record()["context"]["retry_of"]) == ("failed", first["run_id"])
    assert second["outcome"] == "success"
    (case,) = ElementTree.parse(shell.dir / "junit.xml").iter("testcase")
    assert "job-wrapper rerun" in case.findtext("flakyFailure/stackTrace")
    assert len(case) == 1


def test_the_platforms_fault_is_retried_within_the_budget(shell, suite):
    suite(one={"run": {"script": f"{COUNT}; {KILL_THE_WRAPPER}", "num_retries": 2}})
    run = shell("test", *QUICKLY)
    assert (run.code, tries(shell), len(run.summaries)) == (19, 3, 3)


@pytest.mark.parametrize(
    ("script", "retries_made", "code"),
    [(KILL_THE_WRAPPER, 0, 79), (KILL_THE_WRAPPER, 1, 19), ("false", 0, 40)],
)
def test_in_buildkite_79_means_only_that_a_retry_is_due(shell, suite, script, retries_made, code):
    suite(one=f"{COUNT}; {script}")
    run = shell("test", env={"BUILDKITE": "true", "BUILDKITE_RETRY_COUNT": retries_made})
    assert (run.code, tries(shell)) == (code, 1)


def test_in_buildkite_a_triggered_test_makes_its_own_retries(shell, suite):
    child = {"run": {"script": SECOND_TIME_LUCKY, "retry_on_failure": True}}
    suite(whole={"stages": [{"name": "next", "trigger": "child"}]}, child=child)
    assert (shell("test", "whole", env={"BUILDKITE": "true"}).code, tries(shell)) == (0, 2)


def test_a_failed_upload_never_reruns_a_workload(shell, suite):
    suite(one={"run": {"script": COUNT, "retry_on_failure": True}})
    run = shell("test", "--upload", "s3://unreachable/ci", "--upload-timeout", "1", *QUICKLY)
    assert (run.code, tries(shell)) == (0, 1)
    assert "verdict.json" in run.summary["undelivered"]


def test_the_store_gets_the_verdict_and_the_same_summary(shell, suite, s3):
    suite(one="false")
    run = shell("test", "--upload", f"{s3.uri}/ci", env=s3.env)
    prefix = f"ci/one/{run.summary['run_id']}"
    assert json.loads(s3.read(f"{prefix}/verdict.json"))["exit_code"] == 40
    assert json.loads(s3.read(f"{prefix}/output.json")) == run.summary
    assert f"job-wrapper rerun {s3.uri}/{prefix}" in run.stdout


def test_a_summary_that_the_workload_prints_is_not_believed(shell, suite):
    fake = {
        "run_id": "x",
        "name": "one",
        "started_at": "",
        "schema_version": 1,
        "outcome": "success",
    }
    suite(one=f"echo '### JSON |{json.dumps(fake)}| ###'; false")
    run = shell("test")
    assert (run.code, run.summary["outcome"]) == (40, "failed")


def test_dry_run_starts_nothing_and_shows_no_secret(shell, suite):
    suite(one={"run": {"script": "touch ran", "env": {"API_TOKEN": "literal-secret-1"}}})
    run = shell("test", "--dry-run", "--json")
    assert run.objects[0]["request"]["plan"]["workload"]["command"] == "touch ran"
    assert "literal-secret-1" not in run.stdout
    assert not (shell.dir / "ran").exists()
    assert not shell.home.exists()


@pytest.mark.parametrize(
    "arguments",
    [["nope"], ["--backend", "nope"], ["--jobs", "0"], ["--timeout", "soon"], ["--junit", "."]],
)
def test_bad_usage_exits_10_before_anything_starts(shell, suite, arguments):
    suite(one="touch ran")
    run = shell("test", *arguments)
    assert (run.code, len(run.stderr.splitlines())) == (10, 1)
    assert not (shell.dir / "ran").exists()
