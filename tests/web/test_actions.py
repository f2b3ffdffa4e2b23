import json
import shutil
import signal

import pytest

from job_wrapper.web.actions import MOST_AT_ONCE
from support.machine import wait_for

BY_ADA = {"reason": "checksums are on now", "who": "Ada"}


def ended(server, name):
    def find():
        reruns = server.read("/api/reruns")
        return next((r for r in reruns if (r["test"], r["state"]) == (name, "ended")), None)

    return wait_for(find)


def test_a_rerun_needs_the_token_and_a_name_from_the_suite(shell, operator, write_run):
    write_run(shell.home, "ingested", 0, context={"command": "touch injected"})
    for header in ({}, {"Authorization": "Bearer wrong"}, {"Authorization": b"Bearer \xe9"}):
        assert (
            operator.post("/api/rerun", json={"test": "quick"}, headers=header).status_code == 401
        )
    for name in ("ingested", "*", "qui?k", "--suite=other.yaml", "quick; touch injected", ""):
        assert operator.act("rerun", test=name).status_code == 404
    assert operator.act("rerun", test="quick", command="touch injected").status_code == 422
    assert operator.act("rerun", test="slow1", smoke=True).status_code == 400
    assert operator.act("cancel", test="quick").status_code == 409
    assert operator.read("/api/reruns") == []

    odd = "--help; touch injected *"
    assert operator.act("rerun", test=odd).status_code == 202
    assert operator.act("rerun", test="quick", smoke=True).status_code == 202

    assert ended(operator, odd)["exit_code"] == ended(operator, "quick")["exit_code"] == 0
    operator.wait_for_run(odd, "passed")
    run = operator.wait_for_run("quick", "passed")
    assert run["smoke"]
    assert "\nran without a token" in operator.get(f"/runs/{run['run_id']}/log.txt").text
    assert not (shell.dir / "injected").exists()


def test_reruns_are_bounded_and_a_cancel_makes_room(operator):
    for number in range(1, MOST_AT_ONCE + 1):
        assert operator.act("rerun", test=f"slow{number}").status_code == 202

    assert operator.act("rerun", test="slow1").status_code == 409
    assert operator.act("rerun", test="quick").status_code == 429
    assert operator.act("cancel", test="slow1").status_code == 202
    assert ended(operator, "slow1")["exit_code"] == 143
    assert operator.act("rerun", test="quick").status_code == 202


def test_cancel_reaches_the_suites_runs_and_no_others(shell, operator):
    namesake = shell.start("run", "--name", "slow1", "--timeout", 100, "touch plain; sleep 100")
    test = shell.start("test", "slow1")
    shell.wait_for_file("plain")
    shell.wait_for_file("started1")

    (run_id,) = operator.act("cancel", test="slow1").json()["run_ids"]

    assert test.finish().code == 143
    assert operator.wait_for_run("slow1", "cancelled")["run_id"] == run_id
    assert namesake.poll() is None
    namesake.terminate()


@pytest.mark.parametrize("stop", [signal.SIGTERM, signal.SIGKILL])
def test_a_rerun_does_not_outlive_the_server(shell, operator, stop):
    operator.act("rerun", test="slow1")
    shell.wait_for_file("started1")

    operator.process.send_signal(stop)

    assert operator.process.finish().code == (0 if stop == signal.SIGTERM else -stop)
    wait_for(lambda: not shell.processes())
    record = shell.record()
    assert (record["outcome"], record["verdict"]["status"]) == ("cancelled", "cancelled")


def test_a_rerun_that_cannot_start_says_why(shell, operator):
    (shell.dir / "release_tests.yaml").write_text("- name: quick\n")

    operator.act("rerun", test="quick")

    assert "release_tests.yaml" in ended(operator, "quick")["error"]
    assert "could not run" in operator.get("/test?name=quick").text


@pytest.fixture
def store(shell, write_run):
    """It has a test that has regressed, and one that fails."""
    agent, store = shell.root / "agent", shell.root / "store"
    runs = [("broken", write_run(agent, "broken", 11, "failed"))]
    for day in range(12):
        latency = (100 if day < 10 else 200) + day % 2
        runs.append(("slower", write_run(agent, "slower", day, results={"latency": latency})))
    for name, run_id in runs:
        shutil.copytree(agent / "runs" / run_id, store / name / run_id)
    return store


@pytest.fixture
def server(serve, store):
    server = serve(f"file://{store}", env={"JOB_WRAPPER_SERVE_TOKEN": "a-token-made-up-for-tests"})
    wait_for(lambda: server.gauge("read_timestamp_seconds", source="bucket") > 0)
    return server


def blockers(server):
    return [test["name"] for test in server.read("/api/tests", group="blocking")["tests"]]


def notes(store):
    return [json.loads(path.read_text()) for path in sorted(store.glob("*/*.json"))]


def test_a_decision_is_in_the_store_and_shows_at_once(shell, server, store):
    laptop = {"JOB_WRAPPER_HOME": shell.root / "laptop"}
    assert blockers(server) == ["broken", "slower"]

    assert server.act("accept", test="slower", metric="latency", **BY_ADA).status_code == 201
    assert blockers(server) == ["broken"]
    assert server.act("accept", test="slower", **BY_ADA).status_code == 409
    assert server.act("waive", test="broken", days=7, **BY_ADA).status_code == 201
    assert blockers(server) == []
    assert {(note["reason"], note["who"]) for note in notes(store)} == {
        ("checksums are on now", "Ada (on the dashboard)")
    }
    assert shell("regressions", "--check", "--upload", f"file://{store}", env=laptop).code == 0

    assert server.act("end-waiver", test="broken", **BY_ADA).status_code == 201
    assert blockers(server) == ["broken"]
    assert server.act("end-waiver", test="broken", **BY_ADA).status_code == 409


def test_a_bad_decision_is_refused_and_leaves_no_note(server, store):
    other_run = server.wait_for_run("broken", "failed")["run_id"]
    for action, request, status in (
        ("accept", {"test": "absent"}, 404),
        ("accept", {"test": "slower", "metric": "absent"}, 400),
        ("accept", {"test": "slower", "branch": "absent"}, 400),
        ("accept", {"test": "slower", "run_id": other_run}, 400),
        ("accept", {"test": "slower", "reason": " \n"}, 422),
        ("accept", {"test": "slower", "who": ""}, 422),
        ("waive", {"test": "absent", "days": 1}, 404),
        ("waive", {"test": "broken", "days": 0}, 422),
        ("waive", {"test": "broken", "days": 367}, 422),
        ("waive", {"test": "broken", "days": 1, "reason": "x" * 2001}, 422),
    ):
        assert server.act(action, **BY_ADA | request).status_code == status, request
    assert server.post("/api/accept", json={"test": "slower", **BY_ADA}).status_code == 401

    assert (notes(store), blockers(server)) == ([], ["broken", "slower"])


def test_a_waiver_that_the_bucket_does_not_take_is_not_kept(shell, serve, write_run, s3):
    write_run(shell.home, "broken", 0, "failed")
    env = s3.env | {"JOB_WRAPPER_SERVE_TOKEN": "a-token-made-up-for-tests"}
    server = serve("s3://no-such-bucket/ci", env=env)

    assert server.act("waive", test="broken", days=1, **BY_ADA).status_code == 502
    assert blockers(server) == ["broken"]


@pytest.mark.xdist_group("dashboard")
def test_a_release_manager_accepts_and_waives_from_the_pages(browser, server, store):
    browser.open(f"{server.url}/test?name=slower")
    browser.run("window.isSamePage = true")
    browser.click("[data-action=accept]")
    browser.type("#ask [name=reason]", "a larger data set")
    browser.type("#ask [name=who]", "Ada")
    browser.enter("#ask [name=token]", "not-the-token")
    browser.wait_for("#refusal", "token is missing or wrong")
    assert ["401" in complaint for complaint in browser.complaints()] == [True]
    browser.enter("#ask [name=token]", server.token)

    browser.wait_until_gone("[data-action=accept]")
    assert browser.run("return window.isSamePage")

    browser.open(f"{server.url}/test?name=broken")
    browser.click("[data-action=waive]")
    browser.type("#ask [name=reason]", "the bucket moves on Friday")
    browser.click("#ask .primary")

    browser.wait_for(".badge", "waived")
    assert [(note["reason"], note["who"]) for note in notes(store)] == [
        ("the bucket moves on Friday", "Ada (on the dashboard)"),
        ("a larger data set", "Ada (on the dashboard)"),
    ]
