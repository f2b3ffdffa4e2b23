import json
import os
import pty
import shlex
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from job_wrapper import history
from support.git import commit, git
from support.machine import wait_for
from support.shell import python

EXAMPLE = Path(__file__).parents[2] / "examples/slow_commit.py"
REPORT = """echo "{\\"time\\": $(cat level), \\"memory_bytes\\": 5}" > $TEST_OUTPUT_JSON"""


@pytest.fixture
def levels(shell):
    def make(*values):
        made = []
        for value in values:
            (shell.dir / "level").write_text(str(value))
            made.append(commit(shell.dir, "level"))
        return made

    yield make
    assert len(git(shell.dir, "worktree", "list").splitlines()) == 1
    assert not list(shell.home.glob("worktrees/*"))


def by_metric(done):
    return {row["metric"]: row for row in done.objects if "metric" in row}


def test_a_slowdown_is_proved_reported_and_kept_out_of_history(shell, suite, levels):
    commits, calls, store = levels(10, 20), shell.root / "calls", shell.root / "store"
    script = f"test -e built; echo -n $(cut -c1 level) >> {calls}; {REPORT}"
    suite(reads={"run": {"script": script, "prepare": f"touch built; echo -n p >> {calls}"}})
    comment, summary = shell.root / "comment.md", shell.root / "summary.md"
    flags = "--json", "--markdown", comment, "--upload", f"file://{store}", "--metric", "[tm]*"
    done = shell("ab", "reads", *commits, *flags, env={"GITHUB_STEP_SUMMARY": summary}, within=110)

    time, memory = done.objects
    assert (done.code, time["verdict"], memory["verdict"]) == (41, "worse", "same"), done.stderr
    assert time["low"] < time["ratio"] == pytest.approx(2)
    warm_up, runs = calls.read_text()[:4], calls.read_text()[4:]
    assert (warm_up, {runs[at : at + 2] for at in range(0, len(runs), 2)} <= {"12", "21"}) == (
        "p1p2",
        True,
    )
    assert len(runs) == 2 * time["pairs"] < 24
    assert "| time | worse | 10 | 20 | 2.000x |" in comment.read_text()
    assert comment.read_text().strip() == summary.read_text().strip()

    record = shell.record()
    assert (record["paired"]["base"], record["paired"]["head"]) == tuple(commits)
    assert [path.name for path in (shell.home / "runs").iterdir()] == [record["run_id"]]
    assert (store / "reads" / record["run_id"] / "paired.json").exists()
    assert "2.000x" in shell("show", "last").stdout
    (index := history.Index(shell.home)).refresh()
    assert history.list_tests(index) == []


def test_without_head_it_takes_the_working_tree_and_leaves_it_as_it_is(shell, levels):
    (shell.dir / "gone").touch()
    (shell.dir / ".gitignore").write_text("ignored\n")
    commit(shell.dir, "gone", ".gitignore")
    levels(1)
    (shell.dir / "gone").unlink()
    for name, text in (("level", "2"), ("new file", ""), ("ignored", "")):
        (shell.dir / name).write_text(text)
    before, seen = git(shell.dir, "status", "--porcelain"), shell.root / "seen"
    command = f"echo $(ls) $(cat level) >> {seen}; touch litter"
    done = shell("ab", "--command", command, "HEAD", "--budget", "0.001s")
    assert seen.read_text().splitlines() == ["gone level 1", "level new file 2"]
    assert git(shell.dir, "status", "--porcelain") == before
    assert done.code == 18, "too few pairs to know anything is no pass"


def test_each_side_imports_its_own_code_though_the_users_is_installed(shell, levels):
    (source := shell.dir / "src").mkdir()
    for version in ("old", "new"):
        (source / "library.py").write_text(f"print({version!r})")
        commit(shell.dir, "src")
    (source / "library.py").write_text("print('uncommitted')")
    command = f"{python('import library')} >> {shell.root}/seen"
    flags = "--budget", "0.001s", "--command", command
    shell("ab", "HEAD~", "HEAD", *flags, env={"PYTHONPATH": source})
    assert (shell.root / "seen").read_text().split() == ["old", "new"]


def test_a_side_that_fails_is_reported_and_not_averaged(shell, suite, levels):
    count = shell.root / "count"
    suite(reads=f"echo >> {count}; [ $(cat level) = 1 -o $(wc -l < {count}) -lt 5 ]; {REPORT}")
    done = shell("ab", "reads", *(commits := levels(1, 2)), "--json")
    assert (done.code, by_metric(done)["time"]["pairs"]) == (40, 1)
    assert shell.record()["paired"]["failure"].startswith(f"HEAD {commits[1][:10]} failed")
    assert len(list((shell.home / "runs").iterdir())) == 2, "the run that failed is kept"


def test_a_limit_that_only_head_breaks_fails_it(shell, suite, levels):
    suite(reads={"run": {"script": REPORT}, "expect": {"time": {"min": 5}}})
    done = shell("ab", "reads", *levels(10, 1), "--budget", "0.001s")
    assert (done.code, shell.record()["paired"]["failure"][:18]) == (41, "HEAD broke a limit")


def test_a_metric_that_head_no_longer_reports_is_no_pass(shell, suite, levels):
    suite(reads=REPORT)
    comment = shell.root / "comment.md"
    done = shell("ab", "reads", *levels(1, "NaN"), "--metric=time", "--markdown", comment)
    assert done.code == 18, done.stderr
    assert "Not proved. HEAD does not report time" in comment.read_text()


def test_a_cancel_during_a_checkout_ends_git(shell, levels):
    (shell.dir / ".gitattributes").write_text("level filter=slow\n")
    commit(shell.dir, ".gitattributes")
    commits, began = levels(1), shell.root / "began"
    git(shell.dir, "config", "filter.slow.smudge", f"touch {began}; exec sleep 100")
    running = shell.start("ab", "--command", "true", *commits)
    wait_for(began.exists, 60)
    running.send_signal(signal.SIGTERM)
    assert (running.finish().code, shell.processes()) == (143, [])


def test_together_shares_a_core_and_compares_cpu_time(shell, levels):
    # Each waits for the other, so this ends only if both run at once.
    meeting, cores = shell.root / "meeting", shell.root / "cores"
    work = "import os; print(*os.sched_getaffinity(0)); sum(range(int(open('level').read())))"
    command = (
        f"echo >> {meeting}; n=$(wc -l < {meeting}); "
        f"while (( n > 2 && $(wc -l < {meeting}) < n + n % 2 )); do sleep 0.05; done; "
        f"{python(work)} >> {cores}; {REPORT}"
    )
    commits = levels(0, 15_000_000)
    done = shell("ab", "--command", command, *commits, "--together", "--json", within=110)
    rows = by_metric(done)
    assert (done.code, rows["cpu_seconds"]["verdict"]) == (41, "worse"), done.stderr
    assert rows["time"]["verdict"] == "worse", "a clock understates a change, but invents none"
    (shared,) = set(cores.read_text().splitlines()[2:])
    assert shared.isdigit()


def test_a_cancel_prints_what_is_known_after_a_live_display(shell, suite, levels):
    count = shell.root / "count"
    suite(reads=f"echo >> {count}; [ $(wc -l < {count}) -lt 7 ] || sleep 100; {REPORT}")
    ours, theirs = pty.openpty()
    running = shell.start(
        "ab", "reads", *levels(1, 2), "--json", stderr=theirs, env={"TERM": "vt100"}
    )
    os.close(theirs)
    os.set_blocking(ours, False)
    wait_for(lambda: count.exists() and len(count.read_text()) == 7, 100)
    assert b"=|=" in os.read(ours, 1 << 16), "an interval is drawn across 1"
    running.send_signal(signal.SIGINT)
    time = by_metric(done := running.finish())["time"]
    os.close(ours)
    assert (done.code, time["verdict"], time["pairs"], time["ratio"]) == (130, "unsure", 2, 2)
    assert time["seconds_to_know"] > 0
    assert shell.record()["status"] == "cancelled"


def test_a_shallow_clone_is_named_with_a_command_that_mends_it(shell, suite, levels):
    suite(reads="true")
    commit(shell.dir, "release_tests.yaml")
    first, _, last = levels(1, 2, 3)
    git(shell.dir, "tag", "old", first)
    git(shell.root, "clone", "-q", "--depth=1", f"file://{shell.dir}", clone := shell.root / "c")
    missing = shell("ab", "reads", "old", cwd=clone)
    git(clone, "fetch", "-q", "--depth=1", "origin", "tag", "old")
    cut_off = shell("bisect", "reads", "old", "HEAD", cwd=clone)
    for done in (missing, cut_off):
        assert (done.code, "shallow clone" in done.stderr) == (10, True)
    git(clone, *shlex.split(cut_off.stderr.partition("with: git")[2]), "-q")
    bisected = shell("bisect", "reads", "old", "HEAD", "--json", cwd=clone)
    *trials, _answer = bisected.objects
    assert "the bad end" in bisected.stderr
    ends = [(each["commit"], each["finding"]) for each in trials]
    assert ends == [(first, "good"), (last, "good")]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("remote HEAD", "runs on ray"),
        ("reads", "then BASE"),
        ("reads nowhere", "no commit 'nowhere'"),
        ("reads HEAD --threshold 5", "write 5%"),
        ("reads HEAD --markdown .", "is a folder"),
    ],
)
def test_bad_input_starts_nothing(shell, suite, levels, arguments, cause):
    levels(1)
    suite(reads="true", remote={"backend": "ray", "run": {"script": "true"}})
    done = shell("ab", *arguments.split())
    assert (done.code, cause in done.stderr) == (10, True), done.stderr
    assert not list(shell.home.glob("runs/*"))


def test_what_is_not_python_is_said_to_have_no_profile(shell, levels):
    done = shell("ab", "--command", "true", *levels(1), "--budget=0.001s", "--profile", within=110)
    assert "no Python" in shell.record()["paired"]["profile_note"], done.stderr


@pytest.mark.timeout(400)
def test_one_command_names_the_examples_commit_and_function(shell):
    folder = shell.root / "example"
    printed = subprocess.check_output([sys.executable, EXAMPLE, folder], text=True)
    command = shlex.split(printed.splitlines()[-1])[1:]
    done = shell(*command, "--json", cwd=folder, within=390)
    answer = done.objects[-1]
    assert answer["first_bad_commit"] == git(folder, "rev-parse", "HEAD~5"), done.stderr
    assert answer["ratios"][0]["low"] > 1
    grown = answer["functions"][0]
    assert (grown["function"], grown["file"]) == ("drop_punctuation", "word_counts.py")
    assert "isalnum" in (folder / grown["file"]).read_text().splitlines()[grown["line"] - 1]
    profiles = shell.folder(answer) / "artifacts"
    assert "drop_punctuation" in (profiles / "head.folded").read_text()
    assert "drop_punctuation" not in (profiles / "base.folded").read_text()
    assert json.loads((shell.folder(answer) / "paired.json").read_text())["functions"][0] == grown
