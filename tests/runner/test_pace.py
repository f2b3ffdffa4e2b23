"""Saying while a test runs that it is slow."""

import json
import re

import pytest

from job_wrapper.record.progress import Progress
from job_wrapper.runner import pace
from support.buildkite import bash
from support.machine import wait_for
from support.stores import faulty_proxy

# While the file `slow` is there, the case is silent.
SCRIPT = """set +x; printf 'Running case: %s\\nunfinished ' read
while [ -e slow ]; do sleep 0.1; done; echo line; echo "Result of case read: {}"
"""
SLOW_CASE = "Warning: case read is still running after"


def wait_for_text(started, *texts):
    def has_all():
        return all(text in started.so_far().stdout for text in texts)

    wait_for(lambda: started.poll() is not None or has_all(), 100)
    assert has_all(), started.so_far().stdout


def test_on_a_fresh_agent_silent_cases_are_named_while_they_run(shell, suite):
    suite(
        plain=SCRIPT,
        staged={"stages": [{"name": "load", "script": SCRIPT}]},
        patterned={
            "run": {
                "script": SCRIPT.replace("Running case:", "begin").replace("Result of", "end"),
                "case_start": [r"begin (?P<name>\w+)"],
                "case_result": [r"end case (?P<name>\w+)"],
            }
        },
    )
    flags = "test", "--jobs=4", f"--upload=file://{shell.root}/store"
    assert shell(*flags).code == 0
    (slow := shell.dir / "slow").touch()
    started = shell.start(*flags, env={"JOB_WRAPPER_HOME": (home := shell.root / "fresh")})
    prefixes = "[plain]", "[staged] [load]", "[patterned]"
    wait_for_text(started, *(f"{prefix} {SLOW_CASE}" for prefix in prefixes))
    slow.unlink()
    run = started.finish()
    assert (run.code, run.stdout.count("Warning")) == (0, 3)
    assert "[plain] unfinished line\n" in run.stdout
    logs = [path.read_text() for path in home.glob("runs/*/log.txt")]
    assert len(logs) == 4  # No earlier run has been copied here.
    assert not any("### JOB-WRAPPER" in text for text in (run.stdout, *logs))


def test_a_store_that_hangs_does_not_hold_up_a_cancel(shell, suite, s3):
    def is_looking():
        return any("usual_times" in " ".join(each.cmdline()) for each in shell.processes())

    suite(one="sleep 100")
    with faulty_proxy(s3.url, lambda request: "hang" if request.command == "GET" else None) as url:
        started = shell.start("test", f"--upload={s3.uri}", env={"AWS_ENDPOINT_URL": url})
        wait_for(is_looking, 60)
        started.terminate()
        assert started.finish().summary["status"] == "cancelled"


@pytest.fixture
def past(shell, suite):
    """One run on the default branch: its folder and its context."""
    suite(one={"run": {"script": SCRIPT}, "smoke_test": {}})
    first = shell.folder(shell("test", env={"JOB_WRAPPER_BRANCH": "main"}).summary)
    return first, json.loads((first / "context.json").read_text())


def test_only_comparable_runs_count(shell, past, monkeypatch, capsys):
    from job_wrapper.runner import usual_times

    monkeypatch.setenv("JOB_WRAPPER_HOME", str(shell.home))
    monkeypatch.setattr(usual_times, "cancel_on_news", lambda *_, **__: None)
    monkeypatch.setattr("tempfile.tempdir", None)
    first, context = past
    hardware = {key: context[key] for key in ("cpu", "gpu", "memory")}

    def found(run_id, **changes):
        usual_times.main(run_id, "", json.dumps(hardware | changes), str(shell.root))
        return len(capsys.readouterr().out.splitlines())

    assert found(first.name) == 0
    smoke = shell("test", "--smoke-test").summary["run_id"]
    branch = shell("test", env={"JOB_WRAPPER_BRANCH": "feature"}).summary["run_id"]
    assert (found(smoke), found(branch), found(first.name)) == (0, 1, 0)
    assert found(branch, cpu=context["cpu"] | {"model": "another"}) == 0


class Watched:
    """A watch whose history is at hand."""

    def __init__(self, monkeypatch, limit, *runs):
        self.usual, self.notes = pace.Usual.of(runs), []
        monkeypatch.setattr(pace, "UsualTimesLookup", lambda *_: self)
        self._watch = pace.PaceWatch("r", limit, None, self.notes.append, self.notes.append)
        self.hear(Progress(2, hardware={}))

    def hear(self, *reports):
        self._watch.feed(b"".join(each.to_line("r", True) for each in reports))


def test_each_warning_comes_once_and_by_the_wrappers_clock(monkeypatch):
    watched = Watched(monkeypatch, 1000, Progress(600, [("a", 100), ("b", 100), ("c", 400)]))
    # What a late log held back is no news once the rest has come with it.
    watched.hear(Progress(90, [], [("a", 90)]), Progress(101, [("a", 100)], [("b", 1)]))
    assert watched.notes == []
    for seconds in range(100, 800, 10):
        watched.hear(Progress(100 + seconds, [], [("b", seconds)]))
    watched.hear(Progress(900, [("b", 800)]))
    times = [re.findall(r"\d+m\w*", note) for note in watched.notes]
    assert times == [["17m", "16m40s", "10m"], ["5m10s", "1m40s"]]


def test_a_test_without_cases_is_compared_as_a_whole(monkeypatch):
    watched = Watched(monkeypatch, None, Progress(60))
    watched.hear(Progress(170))
    assert watched.notes == []
    watched.hear(Progress(190))
    watched.hear(Progress(200))
    assert len(watched.notes) == 1


def test_a_soak_sends_no_reports(shell, suite):
    suite(one={"run": {"script": "sleep 100", "timeout": 3.5, "long_running": True}})
    [request] = shell("test", "--dry-run", "--json").objects
    plan = request["request"]["plan"]
    for is_soak in (True, False):
        (path := shell.root / "plan.json").write_text(
            json.dumps(plan | {"timeout_is_a_pass": is_soak, "run_id": None})
        )
        log = bash(shell, f"python -m job_wrapper.wrapper {path}").stderr
        assert (" progress |" in log) is not is_soak
