"""Each way of ending has its own name, code and reason."""

import sys

import pytest

from job_wrapper.record.summary import Outcome
from job_wrapper.wrapper.process import endings
from job_wrapper.wrapper.process.cgroup import MemoryCgroup
from support.machine import require_program
from support.shell import python

FORGIVE = "--test-no-raise-on-timeout"
SEGFAULT = "ulimit -c 0; kill -SEGV $$"


@pytest.mark.parametrize(
    ("arguments", "exit_code", "return_code", "outcome", "signal", "deadline_hit"),
    [
        (["true"], 0, 0, "success", None, False),
        (["exit 3", FORGIVE], 3, 3, "failed", None, False),
        (["no-such-program"], 127, 127, "failed", None, False),
        (["if"], 2, 2, "failed", None, False),
        (["sleep 60", "--timeout", "200ms"], 124, 124, "timeout", None, True),
        (["sleep 60", "--timeout", "0.2", FORGIVE], 0, 124, "timeout", None, True),
        (["exit 124"], 124, 124, "timeout", None, False),
        (["sleep 0.2", "--timeout", "0"], 0, 0, "success", None, False),
        (["sleep 60", "--idle-timeout", "0.2", FORGIVE], 124, 124, "stalled", None, False),
        (
            ["while sleep 0.05; do :; done", "--idle-timeout", "0.5"],
            124,
            124,
            "stalled",
            None,
            False,
        ),
        ([SEGFAULT], 139, 139, "crashed", "SIGSEGV", False),
        ([f"bash -c '{SEGFAULT}'; exit $?"], 139, 139, "crashed", "SIGSEGV", False),
        (["kill -KILL $$"], 137, 137, "crashed", "SIGKILL", False),
        (["kill -TERM 0"], 143, 143, "crashed", "SIGTERM", False),
        (["true", "--prepare-commands", "exit 7"], 1, None, "prepare_failed", None, False),
        (
            [
                "true",
                "--prepare-commands",
                "sleep 60",
                "--prepare-commands-timeouts",
                "0.2",
                FORGIVE,
            ],
            *(1, None, "prepare_timeout", None, True),
        ),
    ],
)
def test_ending(shell, arguments, exit_code, return_code, outcome, signal, deadline_hit):
    run = shell.run(*arguments)
    got = [run.summary[key] for key in ("return_code", "outcome", "signal", "deadline_hit")]
    assert [run.code, *got] == [exit_code, return_code, outcome, signal, deadline_hit]


def test_the_first_failed_prepare_command_ends_the_run(shell):
    run = shell.run("touch ran", "--prepare-commands", "true", "exit 7", "touch ran")
    assert run.summary["prepare_return_codes"] == [0, 7]
    assert run.summary["workload_time_taken"] is None
    assert run.summary["reason"] == "Prepare command 2 exited 7."
    assert not (shell.dir / "ran").exists()


def test_output_keeps_the_idle_timeout_away(shell):
    chatty = "for i in $(seq 30); do echo $i >&2; sleep 0.1; done"
    assert shell.run(chatty, "--idle-timeout", "2").summary["outcome"] == "success"


def test_the_memory_limit_is_on_the_whole_tree(shell):
    hog = python("import time; b = b'x' * (70 << 20); time.sleep(60)")
    run = shell.run(f"{hog} & {hog} & {hog}; wait", "--memory-limit", "150MiB")
    assert (run.code, run.summary["outcome"]) == (137, "out_of_memory")
    assert run.summary["resources"]["peak_memory_bytes"] > 150 << 20
    assert "over its memory limit of 150 MiB" in run.summary["reason"]


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux says which pages are shared")
def test_shared_pages_do_not_trip_the_memory_limit(shell):
    forks = "import os, time; b = b'x' * (100 << 20); os.fork(); os.fork(); time.sleep(1.5)"
    assert shell.run(python(forks), "--memory-limit", "250MiB").summary["outcome"] == "success"


def test_a_close_call_is_warned_of(shell):
    run = shell.run("sleep 8.6", "--timeout", "10")
    assert run.code == 0
    assert "% of its time limit of 10s" in run.summary["warnings"][0]
    assert shell.run("true", "--timeout", "60").summary["warnings"] == []


def test_a_timeout_says_what_the_workload_was_doing_and_where(shell):
    spin = python("print('Running case: spin')\ndef hot_loop():\n    while True: pass\nhot_loop()")
    require_program("py-spy")
    summary = shell.run(f"sleep 60 & {spin}", "--timeout", "5").summary
    assert summary["reason"] == "The workload hit its limit of 5s while busy, in case spin."
    busiest, *others = shell.record()["snapshot"]["processes"]
    assert "hot_loop (" in busiest["python_stack"]
    assert busiest["cpu_seconds"] > 0
    assert busiest["memory_bytes"] > 1 << 20
    assert ("sleep 60", "sleeping") in [(p["command"], p["state"]) for p in others]


def test_an_idle_timeout(shell):
    summary = shell.run("sleep 60", "--timeout", "2").summary
    assert summary["outcome"] == "timeout"
    assert shell.record()["snapshot"]["activity"] == "idle"
    assert "while idle" in summary["reason"]


def test_a_workload_in_uninterruptible_sleep_is_waiting_on_io(shell):
    # A parent waits for its vfork child in the same state as for a dead disk.
    source = "#include <unistd.h>\nint main() { if (!vfork()) { sleep(60); _exit(0); } }\n"
    (shell.dir / "stuck.c").write_text(source)
    build = f"{require_program('cc')} stuck.c -o stuck"
    run = shell.run("./stuck", "--prepare-commands", build, "--timeout", "2")
    assert run.summary["outcome"] == "timeout"
    assert shell.record()["snapshot"]["activity"] == "waiting on I/O"
    assert "while waiting on I/O" in run.summary["reason"]


def test_the_snapshot_is_bounded_and_a_hung_py_spy_does_not_hold_the_timeout(shell):
    (shell.dir / "py-spy").write_text("#!/bin/sh\nexec sleep 600\n")
    (shell.dir / "py-spy").chmod(0o755)
    many = f"for i in $(seq 80); do sleep 60 & done; {python('import time; time.sleep(60)')}"
    env = {"PATH": f"{shell.dir}:{shell.env['PATH']}"}
    assert shell.run(many, "--timeout", "4", env=env, within=30).code == 124
    snapshot = shell.record()["snapshot"]
    assert snapshot["process_count"] > 80
    assert len(snapshot["processes"]) == 50


@pytest.mark.parametrize(
    ("membership", "file", "text"),
    [
        ("0::/pod/a\n", "pod/a/memory.events", "oom 9\noom_kill 2\noom_group_kill 0\n"),
        ("0::/on/the/host\n", "memory.events", "oom_kill 2\n"),
        (
            "4:memory:/a\n1:cpu:/b\n0::/\n",
            "memory/a/memory.oom_control",
            "oom_kill_disable 0\nunder_oom 0\noom_kill 2\n",
        ),
    ],
    ids=["v2", "v2 in a container", "v1"],
)
def test_the_cgroups_kill_counter(tmp_path, membership, file, text):
    for name, content in {"proc/self/cgroup": membership, f"sys/fs/cgroup/{file}": text}.items():
        (tmp_path / name).parent.mkdir(parents=True)
        (tmp_path / name).write_text(content)
    assert MemoryCgroup(tmp_path).oom_kills() == 2


def test_no_cgroup_is_no_evidence(tmp_path):
    assert MemoryCgroup(tmp_path).oom_kills() is None


@pytest.mark.parametrize(
    ("status", "kills", "outcome"),
    [
        (137, 1, Outcome.OUT_OF_MEMORY),
        (-9, 1, Outcome.OUT_OF_MEMORY),
        (137, 0, Outcome.CRASHED),
        (1, 1, Outcome.FAILED),
        (0, 1, Outcome.SUCCESS),
    ],
)
def test_out_of_memory_needs_a_kill_and_the_counter(status, kills, outcome):
    assert endings.exited(status, kills).outcome is outcome


def test_a_rise_of_the_counter_during_the_run_is_evidence(shell, own_mounts):
    fake = (
        "mount -t tmpfs none /sys/fs/cgroup; mkdir /sys/fs/cgroup/memory; "
        "echo oom_kill 4 | tee /sys/fs/cgroup/{,memory/}memory.events >/dev/null"
    )
    rise = "echo oom_kill 5 | tee /sys/fs/cgroup/{,memory/}memory.events"
    assert shell.run("kill -9 $$", under=own_mounts(fake)).summary["outcome"] == "crashed"
    run = shell.run(f"{rise}; kill -9 $$", under=own_mounts(fake))
    assert (run.code, run.summary["outcome"]) == (137, "out_of_memory")
