"""Limits on masked names and on what could not be read, from the suite to the exit code."""

import json

import pytest

from job_wrapper.store.workload_files import LARGEST_CHECKED_RESULTS

GOOD = "echo \"Result of case a: {'time': 1}\""
WRITE = "cp given $TEST_OUTPUT_JSON"
SECRETS = {"env": {"A": "customer_id", "B": "order_date"}, "secrets": ["A", "B"]}


def give_times(shell, padding=0):
    results = {"customer_id": {"time": 999}, "order_date": {"time": 1}, "pad": "x" * padding}
    (shell.dir / "given").write_text(json.dumps(results))


@pytest.mark.parametrize(
    ("metric", "padding", "code"),
    [("ord*.time", 0, 0), ("*.time", 0, 41), ("*.time", LARGEST_CHECKED_RESULTS, 41)],
)
def test_a_named_secret_changes_no_verdict(shell, suite, metric, padding, code):
    give_times(shell, padding)
    suite(t={"run": {"script": WRITE, **SECRETS}, "expect": {metric: {"max": 10}}})
    run = shell("test")
    assert (run.code, "customer_id" in run.stdout + run.stderr) == (code, False)


def test_a_reused_stage_is_judged_by_its_real_names(shell, suite):
    give_times(shell)
    stage = {"name": "s", "script": WRITE, "cache": True, "inputs": ["given"]}
    suite(t={"run": SECRETS, "stages": [stage], "expect": {"s.ord*": {"max": 10}}})
    assert shell("test").code == 0
    again = shell("test")
    assert (again.code, shell.record()["stages"][0]["state"]) == (0, "reused")
    assert "reused" in again.stdout + again.stderr


@pytest.mark.parametrize(("then", "code"), [("sleep 60", 0), ("true", 41)])
def test_a_soaks_last_case_may_be_cut_by_our_deadline_only(shell, suite, then, code):
    run = {"script": f"{GOOD}; echo 'Running case: b'; {then}", "long_running": True, "timeout": 2}
    suite(t={"run": run, "expect": {"*.time": {"max": 5}}})
    assert shell("test").code == code


def test_results_that_are_not_json_break_a_glob(shell, suite):
    (shell.dir / "given").write_text('{"b": {"time": 9')
    suite(t={"run": {"script": f"{GOOD}; {WRITE}"}, "expect": {"*.time": {"max": 5}}})
    assert shell("test").code == 41


@pytest.mark.parametrize(
    ("given", "metric", "code"),
    [
        ('{"time": 9, "time": 1}', "time", 41),
        ('{"time": 9, "time": 1, "b": ', "time", 41),
        ('{"a": {"time": 9}, "a": {"time": 1}, "b": {"time": 1}}', "*.time", 41),
        ('{"time": 1, "time": 1}', "time", 0),
        ('{"time": 1, "rows": 2, "rows": 3}', "time", 0),
    ],
)
def test_the_last_value_of_a_repeated_key_cannot_hide_another(shell, suite, given, metric, code):
    (shell.dir / "given").write_text(given)
    suite(t={"run": {"script": WRITE}, "expect": {metric: {"max": 5}}})
    assert shell("test").code == code


CUT_ALIKE = """printf '{"a": {"time": 1}, "b": ' | tee a.json >b.json"""
SHARDS = {
    "both whole": ("""echo '{"time": 2}' >b.json""", 0),
    "one cut off": ("""printf '{"time": 9' >b.json""", 41),
    "one not JSON": ("echo out of memory >b.json", 41),
    "one empty": ("touch b.json", 41),
    "one blank": ("echo >b.json", 41),
    "one missing": ("true", 41),
}


@pytest.mark.parametrize("is_staged", [False, True])
@pytest.mark.parametrize("kind", SHARDS)
def test_one_results_file_does_not_answer_for_another(shell, suite, kind, is_staged):
    second, code = SHARDS[kind]
    run = {"script": f"""echo '{{"time": 1}}' >a.json; {second}""", "results": ["a.json", "b.json"]}
    if is_staged:
        suite(t={"stages": [{"name": "s", **run}], "expect": {"s.time": {"max": 5}}})
    else:
        suite(t={"run": run, "expect": {"time": {"max": 5}}})
    ran = shell("test")
    assert (ran.code, "b.json" in shell.record()["verdict"]["reason"]) == (code, bool(code))


@pytest.mark.parametrize("write", ["true", "echo out of memory >a.json", CUT_ALIKE])
def test_nothing_else_answers_for_results_files_that_are_all_unread(shell, suite, write):
    run = {"script": f"{GOOD}; {write}", "results": ["?.json"]}
    suite(t={"run": run, "expect": {"a.time": {"max": 5}}})
    assert shell("test").code == 41


def test_the_whole_entries_of_the_only_results_file_answer_an_exact_limit(shell, suite):
    (shell.dir / "given").write_text('{"a": {"time": 1}, "b": {"time": 9')
    suite(t={"run": {"script": WRITE}, "expect": {"a.time": {"max": 5}}})
    assert shell("test").code == 0
