"""`upload` sends later what a run could not."""

import fcntl
import json
import sys

import pytest

from support.machine import wait_for
from support.stores import faulty_proxy

WRITE = """echo '{"time": 1.5}' >"$TEST_OUTPUT_JSON" """


@pytest.fixture
def store(tmp_path):
    return tmp_path / "store"


def stranded_run(shell, store):
    """Return the summary of a run whose store was out of order and is now mended."""
    store.touch()
    summary = shell.run(WRITE, "--name", "t", "--upload", f"file://{store}").summary
    store.unlink()
    assert "results.json" in summary["undelivered"]
    return summary


def stored_summary(store, summary):
    return json.loads((store / "t" / summary["run_id"] / "output.json").read_text())


def test_it_sends_every_waiting_run_and_may_be_repeated(shell, store):
    summaries = [stranded_run(shell, store), stranded_run(shell, store)]
    sent = shell("upload", "--json")
    assert sent.code == 0
    assert sent.objects == [{"run_id": s["run_id"], "undelivered": []} for s in summaries]
    arrived = {"undelivered": [], "uploaded_results": True, "uploaded_metrics": True}
    stored = [stored_summary(store, summary) for summary in summaries]
    assert stored == [summary | arrived for summary in summaries] == shell("runs", "--json").objects
    assert json.loads((shell.dir / "output.json").read_text()) == summaries[-1]

    again = shell("upload", "--json")
    assert (again.code, again.objects) == (0, [])


def test_it_sends_only_the_rest_and_brings_the_stored_summary_up_to_date(shell, s3):
    refused, written = ["results.json"], []

    def fault(_method, path):
        written.append(path.rpartition("/")[2])
        return 403 if written[-1] in refused else None

    with faulty_proxy(s3.url, fault) as url:
        env = {"AWS_ENDPOINT_URL": url}
        summary = shell.run(WRITE, "--name", "t", "--upload", s3.uri, env=env).summary
        key = f"t/{summary['run_id']}/output.json"
        assert json.loads(s3.read(key))["undelivered"] == ["results.json"]
        failed = shell("upload", env=env)
        assert failed.code == 75
        assert "access denied" in failed.stderr

        refused.clear()
        written.clear()
        assert shell("upload", "last", env=env).code == 0
    assert written == ["results.json", "output.json"]
    assert json.loads(s3.read(key)) == summary | {"undelivered": [], "uploaded_results": True}


def test_a_summary_that_alone_did_not_arrive_is_waiting_too(shell, store):
    store.touch()
    summary = shell.run("true", "--output-cloud-storage-uri", f"file://{store}/out.json").summary
    store.unlink()
    assert "Undelivered  output.json" in shell("show", "last").stdout
    assert shell("upload").code == 0
    assert json.loads((store / "out.json").read_text()) == summary


def test_to_replaces_a_wrong_store(shell, store):
    summary, right = stranded_run(shell, store), shell.root / "right"
    assert shell("upload", "last", "--to", f"file://{right}").code == 0
    assert stored_summary(right, summary)["undelivered"] == []
    assert shell("upload", "--json").objects == []
    assert not store.exists()


def test_a_dead_store_leaves_time_for_the_others(shell, store):
    for _ in range(3):
        shell.run("true", "--upload", "s3://unreachable", "--upload-timeout", "0.01")
    summary = stranded_run(shell, store)
    sent = shell("upload", "--upload-timeout", "4", "--json")
    assert sent.code == 75
    assert [bool(run["undelivered"]) for run in sent.objects] == [True, True, True, False]
    assert stored_summary(store, summary)["uploaded_results"]


@pytest.mark.parametrize("damage", ["", '{"destinations": {"root": "s3:/edited"}}'])
def test_a_damaged_account_does_not_pass_for_a_delivery(shell, store, damage):
    summary = stranded_run(shell, store)
    (shell.folder(summary) / "delivery.json").write_text(damage)
    sent = shell("upload")
    assert sent.code == 75
    assert "--to URI" in sent.stderr
    assert shell("prune", "--keep", "0", "--json").objects[0]["kept"]
    assert shell("upload", "last", "--to", f"file://{store}").code == 0
    assert stored_summary(store, summary)["undelivered"] == []


def test_a_file_that_is_gone_stays_undelivered_in_the_summary(shell, store):
    summary = stranded_run(shell, store)
    (shell.folder(summary) / "results.json").unlink()
    shell("upload")
    assert stored_summary(store, summary)["undelivered"] == ["results.json"]


def test_a_run_that_another_process_is_sending_does_not_stop_the_rest(shell, store):
    busy, free = stranded_run(shell, store), stranded_run(shell, store)
    with (shell.folder(busy) / ".lock").open() as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        assert shell("upload").code == 75
    assert [path.name for path in (store / "t").iterdir()] == [free["run_id"]]


def test_a_run_under_way_is_left_alone_and_a_killed_one_is_sent(shell, store):
    command = f"{WRITE}; touch up; sleep 60"
    process = shell.start("run", command, "--name", "t", "--upload", f"file://{store}")
    shell.wait_for_file("up")
    assert (shell("upload").code, shell("upload", "last").code) == (0, 2)
    process.kill()
    wait_for(lambda: not shell.processes())
    assert shell("upload").code == 0
    stored = stored_summary(store, process.finish().summary)
    assert (stored["outcome"], stored["uploaded_results"]) == ("cancelled", True)


TOKEN = "made-up-Zx81QmPl0a"


def holding_token(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    return [path for path in files if TOKEN in str(path) or TOKEN.encode() in path.read_bytes()]


def test_a_lost_runs_results_wait_for_a_shell_with_its_secrets(shell, store):
    command = """echo '{"a": "'$NAMED'"}' | tee $METRICS_OUTPUT_JSON >$TEST_OUTPUT_JSON; touch up"""
    flags = ("--name", "t", "--secret", "NAMED", "--upload", f"file://{store}")
    shell.start("run", f"{command}; sleep 60", *flags, env={"NAMED": TOKEN})
    shell.wait_for_file("up")
    wait_for(lambda: [p for p in shell.home.glob("runs/*/.secrets-check") if p.stat().st_size])
    for process in shell.processes():
        process.suspend()
    shell.close()

    for env in ({}, {"NAMED": "a newer one"}):
        sent = shell("upload", env=env)
        assert (sent.code, holding_token(store)) == (75, [])
        assert "this shell cannot mask" in sent.stderr
    stored = stored_summary(store, shell.record())
    assert (stored["uploaded_results"], "results.json" in stored["undelivered"]) == (False, True)

    assert shell("upload", env={"NAMED": TOKEN, "OTHER_TOKEN": "made-up-other"}).code == 0
    assert json.loads(next(store.glob("t/*/results.json")).read_text()) == {"a": "***"}
    assert holding_token(store) == holding_token(shell.home) == []


def with_fault(source):
    start = "import sys; from job_wrapper.cli import main; sys.argv = sys.argv[3:]; main()"
    return [
        sys.executable,
        "-c",
        f"from job_wrapper.store import artifacts as a\n{source}\n{start}",
    ]


FULL_DISK = "def refuse(*_): raise OSError(28, 'No space left on device')\na.copy_masked = refuse"
NO_TIME = "a.ArtifactCopier._is_late = True"


@pytest.mark.parametrize("fault", [FULL_DISK, NO_TIME], ids=["uncopied", "unlisted"])
def test_what_is_sent_from_where_it_is_is_searched_first(shell, store, fault):
    (shell.dir / "out").mkdir()
    (shell.dir / "out/old").touch()
    command = "cd out; touch a clean; echo $A_TOKEN >text; printf '\\0%s' $A_TOKEN >binary"
    flags = ("--name", "t", "--artifact-path", "out", "--upload", f"file://{store}")
    env = {"A_TOKEN": TOKEN}
    summary = shell.run(command, *flags, env=env, under=with_fault(fault)).summary
    assert (summary["uploaded_artifact"], summary["undelivered"]) == (False, ["artifacts/"])
    assert (shell("upload").code, holding_token(store)) == (75, [])

    assert shell("upload", env=env).code == 0
    stored = {path.name: path.read_text() for path in store.glob("t/*/artifacts/out/*")}
    assert stored == {"a": "", "clean": "", "text": "***\n"}
    assert not stored_summary(store, summary)["uploaded_artifact"]
    assert holding_token(shell.home) == []
