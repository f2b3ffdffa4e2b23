"""What the report of a failure says."""

from support.shell import python


def test_a_failure_says_what_on_call_asks_first(shell, suite):
    (shell.dir / "bench.py").write_text(
        "print('ERROR could not flush the metrics')\n"
        "print('Running case: a'); print('Result of case a: {}'); print('Running case: b')\n"
        "def load(): raise KeyError('the real cause')\n"
        "load()\n"
    )
    # Two pipes may be read in either order, and the report depends on what follows the traceback.
    suite(bench={"team": "data", "run": {"script": "python bench.py 2>&1"}})
    run = shell("test")
    report = run.stdout.partition("== bench: failed (exit 40)")[2]
    for wanted in (
        "The workload exited 1, in case b.",
        "Owner:       data",
        "Finished:    a",
        "Interrupted: b (after at least",
        "in load",
        "KeyError: 'the real cause'",
        str(shell.folder(run.summary)),
        f"job-wrapper rerun {run.summary['run_id']}",
    ):
        assert wanted in report
    assert "could not flush" not in report


def test_an_error_printed_at_exit_comes_after_the_real_cause(shell, suite):
    late = "import atexit; atexit.register(print, 'ERROR could', 'not flush'); {}['cause']"
    suite(one=f"{python(late)} 2>&1")
    report = shell("test").stdout.partition("== one: failed")[2]
    first, _, end = report.partition("End of the log")
    assert shell.record()["verdict"]["reason"].endswith("KeyError: 'cause'")
    assert "KeyError: 'cause'" in first
    assert ("could not flush" in first, "could not flush" in end) == (False, True)


def test_a_harmless_traceback_does_not_hide_what_came_after(shell, suite):
    suite(one=f"{python('1 / 0')} || true; cat no-such-file")
    report = shell("test").stdout.partition("== one: failed")[2]
    assert "No such file" in report.partition("End of the log")[2]
