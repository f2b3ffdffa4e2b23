"""Local services: readiness, gates, teardown and `keep`."""

import json
import shutil
import signal
import subprocess
import urllib.request
from pathlib import Path
from urllib.parse import urlsplit

import yaml

from support.machine import is_listening, wait_for

SERVER = "python3 -m http.server $PORT --bind 127.0.0.1"
ROOT = Path(__file__).parents[3]


def service(name="deploy", script=SERVER, **keys):
    return {"name": name, "service": {"script": script, "ready": "/", **keys}}


def services(shell):
    return shell("services", "--json").objects


def violation(record, *keys):
    [only] = record["verdict"]["violation_details"]
    return tuple(only[key] for key in keys)


def port_of(entry):
    return urlsplit(entry["url"]).port


def test_later_stages_get_the_urls_and_teardown_is_last_first(shell, suite):
    def noting(name):
        return service(name, f"trap 'echo {name} >>ended' TERM; {SERVER} & wait")

    ask = "import sys, urllib.request as u; [u.urlopen(url) for url in sys.argv[1:]]"
    use = f"python3 -c '{ask}' $SERVICE_URL_MY_DB $SERVICE_URL; job-wrapper services --json >seen"
    suite(whole={"stages": [noting("my-db"), noting("web"), {"name": "use", "script": use}]})
    done = shell("test")
    assert done.code == 0, done.stdout
    assert len(done.summaries) == 1
    assert "### JSON" not in done.stdout
    assert "[web] 127.0.0.1 - - " in done.stdout
    assert (shell.dir / "ended").read_text().split() == ["web", "my-db"]
    seen = [json.loads(line) for line in (shell.dir / "seen").read_text().splitlines()]
    assert [(entry["state"], entry["is_left_behind"]) for entry in seen] == [
        ("deployed", False)
    ] * 2
    assert [entry["state"] for entry in services(shell)] == ["torn_down"] * 2


def test_waiting_has_a_deadline_and_reports_the_last_probe(shell, suite):
    suite(whole={"stages": [service(script="sleep 60", ready="/up", ready_timeout=1)]})
    done = shell("test")
    assert (done.code, done.summary["outcome"]) == (42, "timeout")
    assert done.summary["reason"].endswith("/up: Connection refused.")


def test_a_service_is_not_ready_while_it_answers_with_an_error(shell, suite):
    suite(whole={"stages": [service(ready="/flag")]})
    started = shell.start("test")
    wait_for(lambda: "404" in started.so_far().stdout)
    assert [entry["state"] for entry in services(shell)] == ["starting"]
    assert "is under way" in shell("teardown", "last").stderr
    (shell.dir / "flag").touch()
    assert started.finish().code == 0


def test_waiting_ends_when_the_service_dies(shell, suite):
    suite(whole={"stages": [service(script="echo no model; exit 7", ready_timeout="1h")]})
    done = shell("test")
    assert done.code == 40
    assert "It died before it was ready: its script" in done.summary["reason"]
    assert "7" in done.summary["reason"]
    assert "[deploy] no model" in done.stdout


def test_a_service_that_dies_later_fails_the_test(shell, suite):
    dying = f"{SERVER} & echo $TEST_OUTPUT_JSON >at; until [ -e die ]; do sleep 0.05; done; exit 9"
    wait = 'touch die; until [ -e "$(dirname "$(cat at)")/output.json" ]; do sleep 0.05; done'
    suite(whole={"stages": [service(script=dying), {"name": "use", "script": wait}]})
    done = shell("test")
    assert done.code == 40
    assert done.summary["reason"].startswith("The service deploy died by the end of use")


def test_a_failed_gate_makes_the_service_inactive_and_is_not_kept(shell, suite):
    load = {"name": "load", "stress": {"service": "deploy", "path": "/missing", "requests": 5}}
    look = {"name": "look", "script": "job-wrapper services --json >seen", "always": True}
    suite(whole={"stages": [service(keep="1h"), load, look]})
    assert shell("test").code == 41
    seen, (entry,) = json.loads((shell.dir / "seen").read_text()), services(shell)
    assert (seen["state"], entry["state"]) == ("inactive", "torn_down")
    record = shell.record()
    assert [stage["state"] for stage in record["stages"]] == ["passed", "failed", "passed"]
    assert violation(record, "kind", "metric", "value", "max") == ("limit", "failed", 5, 0)
    assert record["verdict"]["reason"] in entry["reason"]
    assert record["results"]["load"]["failed"] == 5


def test_a_service_ends_with_a_cancelled_or_a_killed_run(shell, suite):
    suite(whole={"stages": [service(keep="1h"), {"name": "use", "script": "touch up; sleep 60"}]})
    for sent in (signal.SIGINT, signal.SIGKILL):
        started = shell.start("test")
        shell.wait_for_file("up")
        started.send_signal(sent)
        wait_for(lambda: not shell.processes())
        (shell.dir / "up").unlink()
    assert [entry["state"] for entry in services(shell)] == ["torn_down"] * 2


def test_a_kept_service_stays_until_it_is_torn_down(shell, suite):
    suite(whole={"stages": [service(keep="1h")]})
    # Through pipes, whose end must not wait for the service's.
    started = shell.start("test", stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    assert b"To end it sooner" in started.communicate(timeout=60)[0]
    assert "1 service(s) are being kept" in shell("teardown").stderr
    (entry,) = services(shell)
    assert entry["state"] == "deployed"
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(entry["url"]) as answer:
        assert answer.status == 200
    assert [each["state"] for each in shell("teardown", "last", "--json").objects] == ["torn_down"]
    assert not is_listening(port_of(entry))
    wait_for(lambda: not shell.processes())
    again = shell("teardown", "last", "--json")
    assert (again.code, again.objects) == (0, [])
    assert "nothing to tear down" in shell("teardown", "last").stdout


def test_a_kept_service_ends_by_itself(shell, suite):
    suite(whole={"stages": [service(keep=1)]})
    assert shell("test").code == 0
    wait_for(lambda: not shell.processes())
    (shell.home / "services/damaged.json").write_text("[]")
    listed = shell("services", "--json")
    assert [(e["state"], e["reason"]) for e in listed.objects] == [
        ("torn_down", "Its time was up.")
    ]
    assert "damaged.json cannot be read" in listed.stderr


def test_nothing_is_deployed_that_cannot_be_noted(shell, suite):
    suite(whole={"stages": [service(script="touch ran")]})
    shell.home.mkdir()
    (shell.home / "services").touch()
    done = shell("test")
    assert done.code == 12
    assert "could not be noted for teardown" in done.summary["reason"]
    assert not (shell.dir / "ran").exists()


def test_the_example_trains_once_and_serves_twice(shell):
    entries = yaml.safe_load((ROOT / "release_tests.yaml").read_text())
    ours = [entry for entry in entries if entry["name"] in ("serve_model", "score_model")]
    (shell.dir / "release_tests.yaml").write_text(yaml.safe_dump(ours))
    shutil.copytree(ROOT / "examples/serve_model", shell.dir / "examples/serve_model")
    for train in ("passed", "reused"):
        done = shell("test", "serve_model")
        assert done.code == 0, done.stdout
        stages = {stage["name"]: stage for stage in shell.record()["stages"]}
        assert stages["train"]["state"] == train
    assert shell.record(stages["score"]["run_id"])["results"]["accuracy"] > 0.9
    assert not (shell.dir / "examples/serve_model/build").exists()


def test_a_regression_is_a_gate_and_the_run_is_not_over_before_its_teardown(shell, suite):
    measure = {"name": "measure", "script": """echo '{"time": '$TIME} >$TEST_OUTPUT_JSON"""}
    suite(whole={"stages": [measure]})
    for seconds in ("2", "2.02", "1.99", "2.01", "2", "1.98"):
        assert shell("test", env={"TIME": seconds}).code == 0
    looking = service(script=f"trap 'ls {shell.home}/runs/*/*.json >seen' TERM; {SERVER} & wait")
    suite(whole={"stages": [looking, measure], "fail_on_regression": True})
    done = shell("test", env={"TIME": "4"})
    assert (done.code, "measure.time is 4" in done.stdout) == (41, True)
    assert violation(shell.record(), "kind", "metric", "value") == ("regression", "measure.time", 4)
    assert services(shell)[0]["reason"].startswith("Inactive: ")
    folder, seen = shell.folder(done.summary), (shell.dir / "seen").read_text()
    assert (f"{folder}/running.json" in seen, f"{folder}/output.json" in seen) == (True, False)
    assert ((folder / "running.json").exists(), (folder / "output.json").exists()) == (False, True)
