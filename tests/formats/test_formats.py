"""What each release stored opens whole. The files under 1/, 2/ and 3/ must never change."""

import contextlib
import json
import os
import shutil
import sqlite3
from pathlib import Path

import pytest

from job_wrapper.history import Index
from job_wrapper.history.waivers import waivers_of
from job_wrapper.record.summary import Summary

FIRST = Path(__file__).parent / "1"
SECOND = Path(__file__).parent / "2"
THIRD = Path(__file__).parent / "3"
TIMED_OUT = "20261225-125909-235-fc2384"
STAGED = "20261225-125913-021-741085"
UNSENT = "20261225-125914-203-620f26"


def restore_times(home):
    """A checkout changes the folders' times, and the index would then read them all again."""
    with contextlib.closing(sqlite3.connect(home / "index.sqlite")) as index:
        for name, stamp in index.execute("SELECT name, stamp FROM folders WHERE stamp NOTNULL"):
            os.utime(home / "runs" / name, ns=(stamp, stamp))


@pytest.fixture
def state(shell):
    shutil.copytree(FIRST / "state", shell.home)


@pytest.mark.usefixtures("state")
def test_every_summary_keeps_its_keys_and_values(shell):
    stored = [
        json.loads(path.read_text()) for path in sorted(shell.home.glob("runs/*/output.json"))
    ]
    shown = [shell.record(summary["run_id"]) for summary in stored]
    assert len(stored) == 6
    assert all(old.items() <= new.items() for old, new in zip(stored, shown, strict=True))
    assert [stage["state"] for stage in shell.record(STAGED)["stages"]] == ["passed", "passed"]


@pytest.mark.usefixtures("state")
@pytest.mark.parametrize("run", [TIMED_OUT, f"file://{FIRST}/store/reads/{TIMED_OUT}"])
def test_a_run_opens_from_its_folder_and_from_a_store(shell, run):
    record = shell.record(run)
    assert [case["state"] for case in record["cases"]] == ["finished", "interrupted"]
    assert (record["results"], record["verdict"]["exit_code"]) == ({"rows": 1000}, 42)
    assert "Running case: large" in shell("logs", run).stdout
    assert shell("fetch", run, "--to", "copy").code == 0
    assert (shell.dir / "copy/artifacts/profile.txt").read_text() == "flames\n"
    store = f"file://{shell.root}/store"
    assert (
        shell("rerun", run, "--suite-folder", ".", "--upload", store, "--timeout", "1m").code == 0
    )


@pytest.mark.usefixtures("state")
def test_what_was_undelivered_can_still_be_sent(shell):
    pruned = shell("prune", "--older-than", "0", "--dry-run", "--json").objects
    assert [each["run_id"] for each in pruned if each["kept"]] == [UNSENT]
    assert UNSENT in shell("prune", "--older-than", "0", "--dry-run").stdout.partition("Kept")[2]
    assert shell("upload", UNSENT, "--to", f"file://{shell.root}/store").code == 0
    assert "late" in (shell.root / f"store/unsent/{UNSENT}/log.txt").read_text()


@pytest.mark.usefixtures("state")
def test_the_index_says_what_a_rebuilt_one_says(shell):
    restore_times(shell.home)
    from_the_old_index = shell("history", "reads", "--json").objects
    (shell.home / "index.sqlite").unlink()
    assert TIMED_OUT in [each["run_id"] for each in from_the_old_index]
    assert from_the_old_index == shell("history", "reads", "--json").objects


def test_the_second_index_and_a_cancelled_commands_agenda_open(shell):
    shutil.copytree(SECOND / "state", shell.home)
    restore_times(shell.home)
    tests = shell("history", "--json").objects
    # It failed twice, once as a rerun.
    assert [test["state"] for test in tests if test["name"] == "broken"] == ["failing"]
    (shell.home / "index.sqlite").unlink()
    assert shell("history", "--json").objects == tests
    first = shell("runs", "--json").objects[0]["run_id"]
    planned = shell("rerun", first, "--failed", "--suite-folder", ".", "--dry-run", "--json")
    assert [each["name"] for each in planned.objects] == ["broken", "stopped", "waiting"]


@pytest.fixture(params=["state", "state with no index", "store", "store with no index"])
def third(request, shell):
    """The flags with which the history commands read that part of what 0.3 stored."""
    part = request.param.split()[0]
    shutil.copytree(THIRD / part, copy := shell.home if part == "state" else shell.root / part)
    if "no index" in request.param:
        (copy / "index.sqlite").unlink(missing_ok=True)
        shutil.rmtree(copy / ".index", ignore_errors=True)
    elif part == "state":
        restore_times(copy)
    return ["--upload", f"file://{copy}"] * (part == "store")


def test_branches_acceptances_waivers_and_pruned_runs_of_the_third_format_hold(shell, third):
    tests = {each["name"]: each for each in shell("history", "--json", *third).objects}
    states = {name: (each["state"], each["run_count"]) for name, each in tests.items()}
    assert states == {"reads": ("passing", 8), "broken": ("failing", 1), "staged": ("passing", 1)}
    assert not shell("regressions", "--json", *third).objects
    # The branch is judged against the level that was accepted on main.
    [step] = shell("regressions", "--branch", "feature", "--json", *third).objects
    assert (step["metric"], step["baseline"], step["value"]) == ("time_ms", 0.3, 0.9)
    [waiver] = waivers_of(Index(shell.home), "broken")
    assert waiver.reason == "the disk is being replaced"


def test_metrics_stages_and_a_paired_result_of_the_third_format_open(shell):
    [staged], [paired] = map(THIRD.glob, ("store/staged/*", "store/reads/*/paired.json"))
    metrics = shell("metrics", f"file://{staged}", "--json").objects
    [load] = [each for each in metrics if "Load" in each["metric"]]
    assert (load["value"], load["unit"], load["better"]) == (pytest.approx(49.5e-6), "s", "lower")
    [ratio] = shell.record(f"file://{paired.parent}")["paired"]["ratios"]
    assert (ratio["verdict"], ratio["ratio"]) == ("worse", pytest.approx(3))
    for stored in THIRD.glob("state/runs/*/output.json"):
        summary = json.loads(stored.read_text())
        assert (
            summary.items() <= json.loads(Summary.from_json(stored.read_bytes()).to_json()).items()
        )
