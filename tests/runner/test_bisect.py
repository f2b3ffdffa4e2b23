import json
import signal
import subprocess

import pytest

from job_wrapper import history
from job_wrapper.analysis.bisection import Inconclusive, Trial, check_ends, search
from support.machine import require_program, wait_for


def searched(findings):
    names = {"g": "good", "b": "bad", "s": "skip"}
    commits = [str(number) for number in range(len(findings))]

    def try_commit(commit):
        return Trial(commit, "", names[findings[int(commit)]], "why")

    check_ends(commits, try_commit)
    return search(commits, try_commit)


def test_the_search():
    for goods in range(1, 9):
        assert searched("g" * goods + "b" * (9 - goods)) == [str(goods)]
    assert searched("gsssgbsb") == ["5"]
    assert searched("ggssbb") == ["2", "3", "4"]
    for ends, complaint in (("bb", "good end"), ("gg", "bad end"), ("gs", "could not be tested")):
        with pytest.raises(Inconclusive, match=complaint):
            searched(ends)


@pytest.fixture
def git(shell):
    def run(*arguments):
        command = [require_program("git"), "-c", "user.name=t", "-c", "user.email=t@example.com"]
        return subprocess.check_output(
            [*command, *arguments], cwd=shell.dir, env=shell.env, text=True
        ).strip()

    run("init", "-q")
    return run


@pytest.fixture
def commits(shell, git):
    def make(*scripts, timeout=100):
        made = []
        for script in scripts:
            (shell.dir / "job.sh").write_text(script)
            git("add", "job.sh")
            git("commit", "-q", "--allow-empty", "-m", "A change")
            made.append(git("rev-parse", "HEAD"))
        suite = [{"name": "reads", "run": {"script": "bash job.sh", "timeout": timeout}}]
        (shell.dir / "release_tests.yaml").write_text(json.dumps(suite))
        (shell.dir / "job.sh").write_text("uncommitted")
        return made

    yield make
    assert len(git("worktree", "list").splitlines()) == 1
    assert not list(shell.home.glob("worktrees/*"))
    assert (shell.dir / "job.sh").read_text() == "uncommitted"


def test_a_flaky_failure_is_found_by_repeating(shell, commits):
    mark = shell.root / "mark"
    every_other_time = f"if rm {mark}; then exit 1; else touch {mark}; fi"
    made = commits("[ ! -e built ] && touch built", every_other_time, every_other_time)
    done = shell("bisect", "reads", made[0], "HEAD", "--repeat", "2", "--json", within=100)
    assert (done.code, done.objects[-1]["first_bad_commit"]) == (0, made[1]), done.stderr
    (index := history.Index(shell.home)).refresh()
    assert history.list_tests(index) == []


def test_a_metric_past_a_limit(shell, commits):
    made = commits(*(f"echo '{{\"time\": {n}}}' > $TEST_OUTPUT_JSON" for n in (1, 2, 9)))
    done = shell("bisect", "reads", made[0], made[2], "--metric", "time", "--max", "5", within=100)
    assert done.code == 0, done.stderr
    assert done.stdout.endswith(f"The first bad commit is:\n{made[2]} A change\n")
    assert "not an ancestor" in shell("bisect", "reads", made[2], made[0]).stderr


@pytest.mark.parametrize("how", ["signal", "command"])
def test_a_cancel_removes_the_worktree(shell, commits, how):
    made = commits(f"touch {shell.root}/began; sleep 90", "false")
    running = shell.start("bisect", "reads", *made)
    wait_for((shell.root / "began").exists, 60)
    if how == "signal":
        running.send_signal(signal.SIGTERM)
    else:
        shell("cancel", "last")
    assert running.finish().code == 143


@pytest.mark.timeout(400)
def test_a_level_is_found_on_a_drifting_machine_past_a_commit_that_hangs(shell, commits):
    runs = shell.root / "runs"
    report = f"""echo >> {runs}; n=$(wc -l < {runs})
        echo "{{\\"ops_per_s\\": $(( LEVEL * (100 + n) ))}}" > $TEST_OUTPUT_JSON"""
    fast, slow = (report.replace("LEVEL", level) for level in ("20", "10"))
    made = commits(fast, fast, "sleep 100", fast, slow, timeout=5)
    done = shell("bisect", "reads", made[0], made[-1], "--metric=ops_per_s", "--json", within=390)
    assert (done.code, done.objects[-1]["first_bad_commit"]) == (0, made[4]), done.stderr
    assert done.objects[-1]["ratios"][0]["ratio"] == pytest.approx(0.5, abs=0.01)


def test_ends_with_one_level_blame_no_commit(shell, commits):
    made = commits(*["echo '{\"time\": 1}' > $TEST_OUTPUT_JSON"] * 3)
    done = shell("bisect", "reads", made[0], made[-1], "--metric=time", "--json", within=110)
    assert (done.code, done.objects) == (1, [{"first_bad_commit": None, "suspects": []}])
