"""`release` and `waive` as a release manager uses them, with real runs, git and a store."""

import re
import shutil
import socket

import pytest

from support.git import git
from support.machine import wait_for

EXITS = "exit $(cat code)"
TIMED = 'echo "{\\"time\\": $(cat time)}" >"$TEST_OUTPUT_JSON"; exit $(cat code)'


def statuses(tests):
    return {name: test["status"] for name, test in tests.items()}


def test_each_next_command_works_and_leads_to_ready(team, suite):
    odd = "-it's $odd"
    suite(**{odd: {"team": "data", "run": {"script": "test ! -e ../down"}}, "b": "true"})
    tagged = team.commit()
    (down := team.shell.root / "down").touch()
    team("test", "[-]*")
    suite(added_later="true")
    team.commit()

    answer, tests = team.release(tagged)
    assert (answer, statuses(tests)) == ("blocked", {odd: "failed", "b": "missing"})
    assert tests[odd]["team"] == "data"
    assert team.paste(tests[odd]["commands"]["show"]).returncode == 0
    assert team.paste(tests[odd]["commands"]["waive"]).returncode == 0
    assert team.release(tagged)[0] == "incomplete"

    down.unlink()
    for test in tests.values():
        team.git("checkout", "--quiet", "main")
        done = team.paste(test["next"])
        assert done.returncode == 0, done.stderr
    answer, tests = team.release(tagged)
    assert (answer, bool(tests[odd]["flaky"]), tests["b"]["flaky"]) == ("ready", True, None)
    assert {test["name"]: test["state"] for test in team("history", "--json").objects} == {
        odd: "failing"
    }, "runs of an old commit must not change the default branch's state"


def test_smoke_runs_and_uncommitted_code_prove_nothing(team, suite):
    suite(a={"run": {"script": "sh a.sh"}, "smoke_test": {}}, b=EXITS)
    team.commit(**{"a.sh": "true", "code": 1})
    team("test", "a", "--smoke-test")
    (team.shell.dir / "code").write_text("0")
    assert team("test", "b").code == 0

    answer, tests = team.release()
    assert (answer, statuses(tests)) == ("incomplete", {"a": "missing", "b": "missing"})
    assert "smoke" in tests["a"]["cause"]
    assert "uncommitted" in tests["b"]["cause"]


def test_a_waiver_is_shared_replaced_and_ended(team, suite):
    suite(a="false")
    team.commit()
    team("test")
    assert team.shell("waive", "a", "--reason", "only mine", "--for", "1d").code == 0
    assert team.shell("release", "--upload", team.store).code == 41
    assert team("waive", "a", "--reason", "theirs", "--for", "1d", "--branch", "old").code == 0
    assert team.release()[0] == "blocked"

    team("waive", "a", "--reason", "known", "--for", "7d")
    answer, tests = team.release()
    assert (answer, tests["a"]["status"], tests["a"]["waiver"]["reason"]) == (
        "ready",
        "failed",
        "known",
    )
    assert tests["a"]["waiver"]["who"]
    team("waive", "a", "--reason", "shorter", "--for", "1ms")
    assert team.release()[0] == "blocked"
    team("waive", "a", "--reason", "again", "--for", "7d")
    assert team("waive", "a", "--end").code == 0
    assert team.release()[0] == "blocked"
    assert team("waive", "a", "--end").code == 2


def test_a_weekly_result_stands_for_descendants_unless_the_clone_is_shallow(team, suite):
    suite(a={"frequency": "weekly", "run": {"script": "true"}})
    ran_at = team.commit()
    team("test")
    team.commit()
    assert team.release()[0] == "incomplete"
    answer, tests = team.release("--max-age", "7d")
    assert (answer, tests["a"]["commit"]) == ("ready", ran_at)

    git(team.shell.root, "clone", "--quiet", "--depth=1", f"file://{team.shell.dir}", "shallow")
    answer, tests = team.release("--max-age", "7d", cwd=team.shell.root / "shallow")
    assert answer == "incomplete"
    assert "--unshallow" in tests["a"]["cause"]


def test_a_regression_blocks_from_its_commit_until_it_is_accepted(team, suite):
    suite(a={"run": {"script": TIMED}, "fail_on_regression": True})
    for _ in range(5):
        good = team.commit(time=10, code=0)
        team("test")
    team.git("tag", "v1.0")
    slow = team.commit(time=30)
    assert team("test").code == 41

    answer, tests = team.release("--since", "v1.0")
    assert (answer, team.release(good)[0]) == ("blocked", "ready")
    [change] = tests["a"]["since"]["metrics"]
    assert (change["metric"], change["factor"], change["is_worse"]) == ("time", 3, True)
    team.commit(time=10)
    team("test")
    for command in ("trend", "accept"):
        done = team.paste(tests["a"]["commands"][command])
        assert done.returncode == 0, done.stderr
    assert team.release(slow)[0] == "ready"


def test_damaged_records_pass_neither_the_release_nor_the_gate(team, suite):
    def damage(files):
        shutil.rmtree(team.shell.root / "store/.index", ignore_errors=True)
        for path in team.shell.root.glob(f"store/a/*/{files}"):
            path.write_text("{")

    script = 'echo \'{"time": 10}\' >"$TEST_OUTPUT_JSON"; test ! -e ../down'
    suite(a={"run": {"script": script}, "fail_on_regression": True})
    team.commit()
    assert team("test").code == 0
    (down := team.shell.root / "down").touch()
    assert team("test").code == 40
    damage("output.json")
    assert team.release()[0] == "blocked"
    down.unlink()
    damage("*.json")
    assert team("test").code == 18


def test_a_build_without_git_answers_for_the_commit_that_ci_names(shell, suite):
    suite(a="true")
    first, second = ({"BUILDKITE": "true", "BUILDKITE_COMMIT": each * 40} for each in "ab")
    shell("test", env=first)
    assert [shell("release", env=env).code for env in (first, second, {})] == [0, 18, 10]


def test_ingested_labels_are_versions(shell, suite):
    suite(reads="true")
    for label, seconds in (("1.0", 20), ("2.0", 10)):
        (shell.dir / "reads.json").write_text(f'{{"time": {seconds}}}')
        shell("ingest", "--label", label, "reads.json")
    done = shell("release", "2.0", "--since", "1.0", "--json")
    assert done.code == 0, done.stderr
    test, answer = done.objects
    [change] = test["since"]["metrics"]
    assert (test["name"], answer["since"]) == ("reads", "1.0")
    assert (change["before"], change["after"], change["is_worse"]) == (20, 10, False)
    report = shell("release", "2.0", "--since", "1.0").stdout
    assert re.search(r"Better since 1.0\n  reads .* 20 to 10", report)


def test_a_triggered_test_that_nobody_waits_for_counts(team, suite):
    stages = [{"name": "start", "trigger": "child", "wait": False}]
    suite(parent={"stages": stages}, child={"frequency": "disabled", "run": {"script": "false"}})
    team.commit()
    assert statuses(team.release()[1]) == {"parent": "missing"}
    assert team("test").code == 0
    wait_for(lambda: not team.shell.processes())
    answer, tests = team.release()
    assert (answer, statuses(tests)) == ("blocked", {"parent": "passed", "child": "failed"})
    assert "test parent" in tests["child"]["next"]


def test_a_store_that_cannot_be_read_is_never_ready(team, suite):
    suite(a="true")
    team.commit()
    assert team.shell("test").code == team.shell("release").code == 0
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        env = {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{unused.getsockname()[1]}"}
        env |= {"AWS_ACCESS_KEY_ID": "made-up", "AWS_SECRET_ACCESS_KEY": "made-up-too"}
        done = team.shell("release", "--upload", "s3://bucket/ci", "--json", env=env)
    assert (done.code, done.objects[-1]["answer"]) == (18, "incomplete")
    assert "s3://bucket/ci" in done.objects[-1]["cause"]


def test_ci_is_told_in_markdown_where_text_stays_text(team, suite):
    hostile = "<img src=x> [a](b) ``` | @all"
    suite(**{hostile: {"team": hostile, "run": {"script": "false"}}})
    team.commit()
    team("test")
    (agent := team.shell.root / "buildkite-agent").write_text(
        '#!/bin/sh\n{ echo "$@"; cat; } >"$0.got"'
    )
    agent.chmod(0o755)
    summary = team.shell.root / "summary.md"
    env = {"BUILDKITE": "true", "PATH": f"{agent.parent}:{team.shell.env['PATH']}"}
    done = team("release", "--markdown", env=env | {"GITHUB_STEP_SUMMARY": summary})

    flags, _, annotation = agent.with_suffix(".got").read_text().partition("\n")
    assert (done.code, flags.split()[-1]) == (41, "error")
    assert done.stdout.strip() == annotation.strip() == summary.read_text().strip()
    prose, commands, _ = done.stdout.split("````")
    assert not set("<[`|@") & set(prose)
    assert commands.startswith(f"\ngit checkout {team.git('rev-parse', 'HEAD')[:12]} && ")


@pytest.mark.parametrize(
    ("arguments", "code", "message"),
    [
        ("release v9", 10, "neither a commit nor"),
        ("release reads", 10, "`release HEAD reads`"),
        ("release --since v9", 10, "neither a commit nor"),
        ("release --team nobody", 10, "no enabled test"),
        ("release --smoke-test", 10, "smoke"),
        ("release --max-age 7", 10, "needs a unit"),
        ("waive reads --for 7d", 2, "--reason"),
        ("waive reads --reason x", 2, "--for"),
        ("waive reads --reason x --for inf", 2, "finite"),
        ("waive reads --reason x --for 9999d", 2, "stable: false"),
        ("waive raeds --reason x --for 7d", 2, "did you mean 'reads'"),
    ],
)
def test_bad_requests_are_refused(team, suite, arguments, code, message):
    suite(reads="true")
    team.commit()
    done = team(*arguments.split())
    assert (done.code, done.stdout) == (code, "")
    assert message in done.stderr
