"""Serving a bucket that refuses, hangs, or gets a run's files late."""

import contextlib
import re
from concurrent.futures import ThreadPoolExecutor, as_completed

import pytest

from job_wrapper.web.source import Freshness
from support.machine import wait_for
from support.stores import faulty_proxy

pytestmark = pytest.mark.xdist_group("dashboard")

BUSY = "python -c 'import time; time.sleep(1.3)'"


class Bucket:
    """A real store, which the server reaches through a proxy and an agent reaches directly."""

    def __init__(self, shell, s3):
        self.s3, self.uri, self.fault = s3, f"{s3.uri}/ci", None
        self.has_met_the_fault = False
        self.agent = s3.env | {"JOB_WRAPPER_HOME": shell.root / "agent"}

    def answer(self, *_):
        fault = self.fault
        self.has_met_the_fault |= bool(fault)
        return fault

    def put(self, key, content):
        self.s3.client.put_object(Bucket=self.s3.bucket, Key=f"ci/{key}", Body=content)

    def put_run(self, folder, name, without=()):
        for path in folder.iterdir():
            if path.name not in without:
                self.put(f"{name}/{folder.name}/{path.name}", path.read_bytes())


@pytest.fixture
def bucket(shell, s3):
    bucket = Bucket(shell, s3)
    with faulty_proxy(s3.url, bucket.answer) as url:
        bucket.env = {"AWS_ENDPOINT_URL": url}
        yield bucket


@pytest.fixture
def stored_run(shell, bucket, write_run):
    def store(name, without=(), **documents):
        run_id = write_run(shell.root / "agent", name, 0, **documents)
        bucket.put_run(shell.root / "agent" / "runs" / run_id, name, without)
        return run_id

    return store


def test_what_was_read_is_out_of_date_by_the_clock(monkeypatch):
    read = Freshness(read_at=1000, patience=120)

    monkeypatch.setattr("time.time", lambda: 1119)
    assert not read.troubles
    monkeypatch.setattr("time.time", lambda: 1121)
    assert read.is_overdue
    assert read.troubles


@pytest.mark.parametrize("fault", ["drop", "hang"])
def test_a_bucket_that_goes_down_is_said_so_and_holds_up_no_page(
    browser, serve, bucket, stored_run, fault
):
    run_id = stored_run("reads", log="from the agent\n")
    server = serve(bucket.uri, "--interval", "1", env=bucket.env)
    server.wait_for_run("reads", "passed")
    wait_for(lambda: server.read("/healthz")["status"] == "ok")

    bucket.fault = fault

    # On a busy machine an earlier read may be late too, and then end well.
    wait_for(lambda: bucket.has_met_the_fault)
    server.wait_for_page("/healthz", "no read has got to its end")
    assert server.read("/healthz")["status"] == "degraded"
    for path in ("/", "/test?name=reads", f"/runs/{run_id}"):
        browser.open(server.url + path)
        assert "the bucket was last read" in browser.texts(".stale")[0]
    assert "Fetching" in browser.texts("#fetch")[0]
    assert browser.texts(".banner .badge") == ["passed"]

    if fault == "drop":
        bucket.fault = None
        browser.wait_for(".log", "from the agent")
        wait_for(lambda: server.read("/healthz")["status"] == "ok")
        wait_for(lambda: "Runs may be missing" not in server.get("/").text)


def test_one_refused_read_withholds_ready(shell, serve, bucket, stored_run):
    (shell.dir / "release_tests.yaml").write_text("- {name: reads, run: {script: 'true'}}")
    stored_run("reads")
    server = serve(bucket.uri, "--interval", "2", env=bucket.env)
    wait_for(lambda: server.get("/api/release?ref=c0").json().get("answer") == "ready")

    bucket.fault = 403

    wait_for(lambda: any("no read" not in each for each in server.read("/healthz")["faults"]))
    answer = server.read("/api/release", ref="c0")
    assert (answer["answer"], "bucket" in answer["cause"]) == ("incomplete", True)


def test_calls_that_wait_for_a_hung_bucket_leave_room_for_pages(serve, bucket, stored_run):
    run_id = stored_run("reads")
    server = serve(bucket.uri, env=bucket.env)
    server.wait_for_run("reads", "passed")
    bucket.fault = "hang"

    def call():
        with contextlib.suppress(Exception):  # The server is stopped under those that wait.
            return server.get(f"/api/runs/{run_id}/log").status_code

    with ThreadPoolExecutor(50) as pool:
        answers = as_completed([pool.submit(call) for _ in range(50)])
        assert {next(answers).result() for _ in range(30)} == {503}
        assert server.get(f"/runs/{run_id}").status_code == 200
        server.process.kill()


def test_a_late_log_appears_and_artifacts_come_from_the_bucket(browser, serve, bucket, stored_run):
    run_id = stored_run("reads", without=["log.txt"])
    bucket.put(f"reads/{run_id}/artifacts/out/a b.html", b"<script>1</script>")
    bucket.put(f"reads/{run_id}/delivery.json", b"{}")
    server = serve(bucket.uri, "--interval", "0.5", env=bucket.env)
    server.wait_for_run("reads", "passed")
    browser.open(f"{server.url}/runs/{run_id}")
    browser.wait_for("#log", "no log of this run")
    wait_for(lambda: browser.texts(".files a") == ["artifacts/out/a b.html"])

    bucket.put(f"reads/{run_id}/log.txt", b"at last\n")

    server.wait_for_page(f"/runs/{run_id}", "<span>at last</span>")
    file = server.get(browser.run("return document.querySelector('.files a').href"))
    assert file.content == b"<script>1</script>"
    assert file.headers["content-disposition"].startswith("attachment")
    for name in ("delivery.json", "artifacts/absent"):
        assert server.get(f"/runs/{run_id}/files/{name}").status_code == 404


def test_a_staged_run_has_its_charts_its_cause_and_commands_that_work(
    browser, shell, suite, serve, bucket
):
    stages = [
        {"name": "make", "script": BUSY},
        {"name": "use", "script": "python -c '{}[\"row\"]'"},
        {"name": "tidy", "script": "true", "always": True},
    ]
    suite(whole={"stages": stages})
    run_id = shell("test", "--upload", bucket.uri, env=bucket.agent).summary["run_id"]
    server = serve(bucket.uri, env=bucket.env)
    server.wait_for_run("whole", "failed")

    browser.open(f"{server.url}/runs/{run_id}")
    browser.wait_for("figcaption", "CPU")
    browser.wait_for(".banner pre", "KeyError: 'row'")
    browser.click("td a", "tidy")
    browser.wait_for(".origin", "A stage of whole")

    # The stage after a failure cannot be resumed from, and this machine never had the run's id.
    (command,) = browser.texts(".command")
    assert command == f"job-wrapper rerun {bucket.uri}/whole/{run_id} --from use"
    elsewhere = bucket.s3.env | {"JOB_WRAPPER_HOME": shell.root / "laptop"}
    assert shell(*command.split()[1:], "--no-upload", env=elsewhere).code == 40


def test_a_run_under_way_on_an_agent_shows_what_it_has_sent(shell, serve, bucket):
    script = "echo so far; until test -e go; do sleep 0.05; done; echo the end"
    run = shell.start("run", "--name", "slow", "--upload", bucket.uri, script, env=bucket.agent)
    server = serve(bucket.uri, "--interval", "0.5", env=bucket.env)
    run_id = server.wait_for_run("slow", "running")["run_id"]

    page = server.wait_for_page(f"/runs/{run_id}", "The files are listed when the run has ended")
    assert re.search(r"banner busy\"\s+data-under-way", page)
    (shell.dir / "go").touch()

    assert run.finish().code == 0
    server.wait_for_page(f"/runs/{run_id}", "<span>the end</span>")
    server.wait_for_run("slow", "passed")
