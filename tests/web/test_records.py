"""What can be downloaded of a run, and what cannot."""

import http.client
import json
import os

import pytest

from support.machine import wait_for

SECRET = "hunter2-made-up-secret"


def names(server, run_id, **query):
    return [each["name"] for each in server.read(f"/api/runs/{run_id}/files", **query)["files"]]


def status_of(server, path):
    """httpx would tidy the path before sending it."""
    connection = http.client.HTTPConnection(server.base_url.host, server.base_url.port, timeout=30)
    connection.request("GET", path)
    status = connection.getresponse().status
    connection.close()
    return status


@pytest.mark.parametrize("is_in_a_store", [False, True])
def test_only_the_runs_own_shared_files_are_served(shell, serve, is_in_a_store):
    store, agent = shell.root / "store", {"JOB_WRAPPER_HOME": shell.root / "agent"}
    script = r"""mkdir out; echo '<svg/>' >'out/é "a"#?.svg'; echo $MY_TOKEN >out/token.txt"""
    flags = "--name", "reads", "--artifact-path", "out", "--upload", f"file://{store}"
    run_id = shell.run(*flags, script, env=agent | {"MY_TOKEN": SECRET}).summary["run_id"]
    folder = (store / "reads" if is_in_a_store else shell.root / "agent" / "runs") / run_id
    (outside := shell.root / "outside").mkdir()
    (outside / "private").write_text("not the run's")
    (folder / "artifacts" / "link").symlink_to(outside / "private")
    (folder / "artifacts" / "linked").symlink_to(outside)
    os.mkfifo(folder / "artifacts" / "pipe")
    (folder / "artifacts" / os.fsdecode(b"caf\xe9")).write_text("latin")
    (folder / ".held-back").mkdir(exist_ok=True)
    for name in (".held-back/original", ".job.json", "delivery.json", "prepare-results.json"):
        (folder / name).touch()
    server = serve(f"file://{store}" if is_in_a_store else shell.root / "agent")
    server.wait_for_run("reads", "passed")
    files = f"/runs/{run_id}/files"

    assert names(server, run_id, search="ARTIFACTS") == [
        "artifacts/caf\udce9",
        "artifacts/out/token.txt",
        'artifacts/out/é "a"#?.svg',
    ]
    assert {"output.json", "log.txt", "context.json"} < set(names(server, run_id))
    assert server.read(f"/api/runs/{run_id}/files", limit=2)["has_more"]
    link = f"{files}/artifacts/out/%C3%A9%20%22a%22%23%3F.svg"
    assert f'href="{link}"' in server.get(f"/runs/{run_id}").text
    picture = server.get(link)
    assert (picture.text, picture.headers["content-type"]) == (
        "<svg/>\n",
        "application/octet-stream",
    )
    assert picture.headers["content-disposition"] == (
        "attachment; filename*=UTF-8''%C3%A9%20%22a%22%23%3F.svg"
    )
    assert "sandbox" in picture.headers["content-security-policy"]
    assert server.get(f"{files}/artifacts/caf%E9").text == "latin"
    assert SECRET not in server.get(f"{files}/artifacts/out/token.txt").raise_for_status().text
    refused = """artifacts/link artifacts/linked/private artifacts/pipe artifacts/out artifacts
        artifacts/../delivery.json artifacts/%2e%2e/delivery.json artifacts/%00 ../../index.sqlite
        .held-back/original .job.json delivery.json prepare-results.json .provenance.json"""
    for name in (*refused.split(), str(outside / "private")):
        assert status_of(server, f"{files}/{name}") == 404, name


def test_what_may_still_hold_a_secret_is_not_served(shell, serve, write_run):
    script = """echo "{\\"a\\": \\"$MY_TOKEN\\"}" >$TEST_OUTPUT_JSON; touch written; sleep 100"""
    run = shell.start("run", "--name", "slow", script, env={"MY_TOKEN": SECRET})
    lost = write_run(shell.home, "lost", 0, "lost", results={"a": SECRET})
    account = {key: {} for key in ("destinations", "delivered", "evidence", "uncopied", "unlisted")}
    account["unscreened"] = ["results.json"]
    (shell.home / "runs" / lost / "delivery.json").write_text(json.dumps(account))
    server = serve()
    shell.wait_for_file("written")
    running = server.wait_for_run("slow", "running")["run_id"]

    assert SECRET in (shell.home / "runs" / running / "results.json").read_text()
    for run_id in (running, lost):
        assert "results.json" not in names(server, run_id)
        assert server.get(f"/runs/{run_id}/files/results.json").status_code == 404
    assert "output.json" in names(server, lost)

    run.terminate()
    wait_for(lambda: "results.json" in names(server, running))
    assert SECRET not in server.get(f"/runs/{running}/files/results.json").raise_for_status().text
