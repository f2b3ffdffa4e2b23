"""A stage that starts another test of the suite."""

import json
import shutil
import signal

import pytest

from support.machine import wait_for

SERVICE = {"script": "python3 -m http.server $PORT --bind 127.0.0.1", "keep": "1h"}
UNTIL_TOLD = "touch up; until [ -e go ]; do sleep 0.05; done"
UNWAITED = {"name": "score", "trigger": "child", "wait": False}


def test_a_child_gets_the_outputs_and_its_failure_is_the_parents(shell, suite):
    (shell.dir / "other").mkdir()
    child = {"working_dir": "other", "stages": [{"name": "deeper", "trigger": "grandchild"}]}
    stages = [
        {"name": "make", "script": "echo one >model", "outputs": "model"},
        {"name": "deploy", "service": SERVICE},
        {"name": "score", "trigger": "child"},
    ]
    grandchild = {
        "working_dir": "other",
        "run": {"script": "cat model; echo $SERVICE_URL; ls mended"},
    }
    suite(whole={"stages": stages}, child=child, grandchild=grandchild)
    done = shell("test", "whole")
    assert done.code == 40
    assert "[score] [deeper] one\n" in done.stdout
    assert "[score] [deeper] http://127.0.0.1:" in done.stdout
    record = shell.record()
    row = record["stages"][-1]
    own = shell.record(row["run_id"])
    assert (row["state"], own["name"], own["status"]) == ("failed", "child", "failed")
    assert row["reason"].startswith("The test child: failed.")
    assert row["reason"].endswith(own["verdict"]["reason"])
    assert own["context"]["triggered_by"] == record["run_id"]

    (shell.dir / "release_tests.yaml").unlink()
    (shell.dir / "other/mended").touch()
    again = shell("rerun", "--failed", "--json")
    assert [(each["name"], each["status"]) for each in again.objects] == [("whole", "passed")]
    assert shell("teardown", "--all").code == 0
    wait_for(lambda: not shell.processes())


def test_a_childs_state_follows_from_its_history_in_the_store(shell, suite):
    suite(whole={"stages": [{"name": "score", "trigger": "child"}]}, child="test -e sound")
    store = "--upload", (shell.root / "store").as_uri()
    assert shell("test", "child", *store).code == 40
    shutil.rmtree(shell.home)
    (shell.dir / "sound").touch()
    assert "[score] child is now passing; it was failing" in shell("test", "whole", *store).stdout


def test_an_unwaited_child_leaves_no_copy_of_a_kubeconfigs_certificates(shell, suite):
    """The client keeps them in temporary files, until Python exits in the ordinary way."""
    config = {
        "current-context": "a",
        "contexts": [{"name": "a", "context": {"cluster": "a", "user": "a"}}],
        "clusters": [{"name": "a", "cluster": {"server": "https://127.0.0.1:1"}}],
        "users": [{"name": "a", "user": {"client-certificate-data": "eA==", "client-key": "no"}}],
    }
    (shell.root / "config").write_text(json.dumps(config))
    (scratch := shell.root / "scratch").mkdir()
    child = {"backend": "kubernetes", "kubernetes": {"image": "a:1"}, "run": {"script": "true"}}
    suite(whole={"stages": [UNWAITED]}, child=child)
    shell("test", "whole", env={"KUBECONFIG": shell.root / "config", "TMPDIR": scratch})
    wait_for(lambda: not shell.processes())
    assert "File does not exist" in shell.record()["stages"][0]["reason"]
    assert not list(scratch.iterdir())


def test_an_unwaited_child_outlives_a_pass_and_its_gate_deactivates_the_service(shell, suite):
    script = f"""{UNTIL_TOLD}; echo '{{"score": 0.2}}' >$TEST_OUTPUT_JSON"""
    child = {"run": {"script": script}, "expect": {"score": {"min": 0.5}}}
    suite(whole={"stages": [{"name": "deploy", "service": SERVICE}, UNWAITED]}, child=child)
    store = shell.root / "store"
    done = shell("test", "whole", "--upload", store.as_uri())
    assert done.code == 0, done.stdout
    stored = store / "whole" / done.summary["run_id"] / "stages.json"
    assert json.loads(stored.read_text())[1]["state"] == "started"

    (shell.dir / "go").touch()
    wait_for(lambda: json.loads(stored.read_text())[1]["state"] == "failed")
    record = shell.record()
    assert (record["verdict"]["status"], record["stages"][1]["state"]) == ("passed", "failed")
    (entry,) = shell("services", "--json").objects
    assert entry["state"] == "inactive"
    [broken] = shell.record(record["stages"][1]["run_id"])["verdict"]["violation_details"]
    assert (broken["metric"], broken["value"], broken["min"]) == ("score", 0.2, 0.5)
    assert broken["message"] in entry["reason"]
    assert shell("teardown", "last").code == 0
    wait_for(lambda: not shell.processes())


@pytest.mark.parametrize("ending", ["fails", "is killed"])
def test_an_unwaited_child_ends_with_a_parent_that_does_not_pass(shell, suite, ending):
    later = {"name": "later", "script": "until [ -e fail ]; do sleep 0.05; done; false"}
    suite(whole={"stages": [UNWAITED, later]}, child=UNTIL_TOLD)
    started = shell.start("test", "whole")
    shell.wait_for_file("up")
    if ending == "fails":
        (shell.dir / "fail").touch()
        assert started.finish().code == 40
    else:
        started.send_signal(signal.SIGKILL)
    wait_for(lambda: not shell.processes())
    row = shell.record()["stages"][0]
    assert (row["state"], shell.record(row["run_id"])["outcome"]) == ("cancelled", "cancelled")
