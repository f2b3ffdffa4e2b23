"""rerun, cancel and attach."""

import json
import re
import shlex
import shutil
import signal
import socket
from pathlib import Path

import pytest

from support.git import commit
from support.machine import wait_for
from support.shell import python
from support.stores import faulty_proxy

UNTIL_GO = "echo first; touch up; until test -e go; do sleep 0.05; done; echo second"


def test_rerun_repeats_the_recorded_definition_and_links_to_it(shell, suite):
    run = {"script": "echo $WORD", "env": {"WORD": "old"}, "timeout": 77}
    suite(one={"run": run, "smoke_test": {"frequency": "nightly"}})
    commit(shell.dir)
    first = shell("test", "--smoke-test").summary
    assert "commit differs" not in shell("rerun", "last").stderr
    (shell.dir / "release_tests.yaml").unlink()
    commit(shell.dir)
    again = shell("rerun", first["run_id"], "--timeout", "5m")
    assert "\nold --smoke-test\n" in again.stdout
    assert "the commit differs" in again.stderr
    context = shell.record()["context"]
    assert (context["rerun_of"], context["limits"]["timeout"]) == (first["run_id"], 300)


def test_rerun_on_another_machine_from_a_uri(shell, suite, s3):
    (shell.dir / "sub").mkdir()
    suite(one={"working_dir": "sub", "run": {"script": "touch ran; false"}})
    commit(shell.dir)
    first = shell("test", "--upload", f"{s3.uri}/ci", env=s3.env).summary
    elsewhere = shell.dir.rename(shell.root / "elsewhere")
    (elsewhere / "sub/ran").unlink()
    shutil.rmtree(shell.home)
    again = shell("rerun", f"{s3.uri}/ci/one/{first['run_id']}", env=s3.env, cwd=elsewhere / "sub")
    assert again.code == 40
    assert (elsewhere / "sub/ran").exists()
    assert f"ci/one/{again.summary['run_id']}/verdict.json" in s3.names()


def test_a_reruns_secrets_come_from_the_environment(shell, suite):
    script = "HF_TOKEN=inline-secret-1 bash -c 'echo $HF_TOKEN $API_KEY $DB >seen'"
    env = {"API_KEY": "literal-secret-2", "DB": "pg://me:hunter2@db/x"}
    suite(one={"run": {"script": script, "env": env}})
    assert shell("test").code == 0
    stored = b"".join(path.read_bytes() for path in shell.home.rglob("*") if path.is_file())
    assert not re.search(b"inline-secret|literal-secret|hunter2", stored)
    refused = shell("rerun", "last")
    assert (refused.code, "API_KEY, DB, HF_TOKEN" in refused.stderr) == (12, True)
    assert shell("rerun", "last", env={"HF_TOKEN": "a", "API_KEY": "b", "DB": "c"}).code == 0
    assert (shell.dir / "seen").read_text() == "a b c\n"


def test_rerun_failed_repeats_each_failure_of_the_invocation_once(shell, suite):
    retried = {"run": {"script": "test -e mended", "retry_on_failure": True}}
    suite(good="true", bad="test -e mended", retried=retried, other="false")
    shell("test", "other")
    shell("test", "good", "bad", "retried")
    (shell.dir / "mended").touch()
    again = shell("rerun", "--failed")
    assert (again.code, [summary["name"] for summary in again.summaries]) == (0, ["bad", "retried"])
    idle = shell("rerun", "--failed")
    assert (idle.code, idle.summaries) == (0, [])
    assert "nothing to repeat" in idle.stderr


def test_rerun_of_a_plain_run(shell):
    shell.run("cat made >>out", "--prepare-commands", "echo a >made", "echo b >>made # note")
    assert shell("rerun", "last").code == 0
    assert (shell.dir / "out").read_text() == "a\nb\na\nb\n"


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT])
def test_cancelling_eight_jobs_leaves_no_process_and_a_record_of_each(shell, suite, number):
    suite(**{f"t{n}": f"(setsid sleep 60 &); touch up{n}; sleep 60" for n in range(9)})
    process = shell.start("test", "--jobs", "8", "--junit", "junit.xml")
    wait_for(lambda: len(list(shell.dir.glob("up*"))) == 8, 90)
    process.send_signal(number)
    run = process.finish()
    assert (run.code, shell.processes()) == (128 + number, [])
    assert [summary["outcome"] for summary in run.summaries] == ["cancelled"] * 8
    assert len(shell("runs", "--json").objects) == 8
    assert 'skipped="1"' in (shell.dir / "junit.xml").read_text()


def test_cancel_from_another_shell_is_not_retried(shell, suite):
    suite(one={"run": {"script": UNTIL_GO, "retry_on_failure": True}})
    process = shell.start("test")
    shell.wait_for_file("up")
    assert shell("cancel", "last", "--json").objects[0]["outcome"] == "cancelled"
    run = process.finish()
    assert (run.code, len(run.summaries)) == (143, 1)
    assert "was already over" in shell("cancel", "last").stdout


def test_cancel_and_attach_work_on_a_plain_run(shell):
    process = shell.start("run", UNTIL_GO)
    shell.wait_for_file("up")
    watcher = shell.start("attach", "last")
    wait_for(lambda: "\nfirst\n" in watcher.so_far().stdout)
    assert shell("cancel", "last").code == 0
    assert process.finish().summary == watcher.finish().summary
    assert process.returncode == watcher.returncode == 143


def test_attach_follows_a_test_and_leaving_does_not_stop_it(shell, suite):
    suite(one=f"{UNTIL_GO}; false")
    process = shell.start("test")
    shell.wait_for_file("up")
    stays, leaves = shell.start("attach", "last"), shell.start("attach", "last")
    wait_for(lambda: all("\nfirst\n" in watcher.so_far().stdout for watcher in (stays, leaves)))
    leaves.send_signal(signal.SIGINT)
    assert leaves.finish().code == 130
    (shell.dir / "go").touch()
    watched = stays.finish()
    assert (watched.code, watched.summary) == (40, process.finish().summary)
    assert re.findall(r"^(first|second)$", watched.stdout, re.MULTILINE) == ["first", "second"]


def test_a_killed_orchestrator_takes_its_job_along_and_attach_gives_the_verdict(shell, suite):
    suite(one=UNTIL_GO)
    process = shell.start("test")
    shell.wait_for_file("up")
    process.kill()
    wait_for(lambda: not shell.processes())
    run = shell("attach", "last")
    assert (run.code, run.summary["outcome"]) == (143, "cancelled")
    assert (
        json.loads((shell.folder(run.summary) / "verdict.json").read_text())["status"]
        == "cancelled"
    )


def test_every_command_of_the_runbook_works(shell, suite):
    runbook = (Path(__file__).parents[2] / "docs/runbook.md").read_text()
    commands = re.findall(r"^    job-wrapper (.*?)(?: +#.*)?$", runbook, re.MULTILINE)
    assert len(commands) > 8
    store = f"file://{shell.root}/store"
    suite(reads="echo 'Result of case a: {\"time\": 1}'; test -e mended")
    commit(shell.dir, "release_tests.yaml")
    (shell.dir / "mended").touch()
    shell("test", "--upload", store)
    (shell.dir / "mended").unlink()
    red = shell("test", "--upload", store).summary["run_id"]
    (shell.dir / "mended").touch()
    names = {"RUN": red, "URI": f"{store}/reads/{red}", "NAME": "reads", "STORE": store}
    for command in commands:
        done = shell(*(names.get(word, word) for word in shlex.split(command)))
        assert done.code == (40 if command.startswith("attach") else 0), (command, done.stderr)


def test_rerun_of_a_plain_run_masks_and_collects_what_the_first_did(shell):
    flags = ["--secret", "LICENCE", "--case-start", r"START (?P<name>\w+)"]
    env = {"LICENCE": "abcdefgh12345"}
    shell.run('echo "*** START a" $LICENCE', *flags, env=env)
    assert "*** START a ***" in shell("rerun", "last", env=env).stdout
    assert [case["name"] for case in shell.record()["cases"]] == ["a"]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_rerun_failed_also_runs_what_never_had_its_turn(shell, suite, number):
    late = {"run": {"script": "echo $API_KEY >seen", "env": {"API_KEY": "literal-secret-1"}}}
    suite(good="true", stopped=UNTIL_GO, late=late)
    process = shell.start("test")
    shell.wait_for_file("up")
    assert "still running" in shell("rerun", "--failed").stderr
    process.send_signal(number)
    process.finish()
    wait_for(lambda: not shell.processes())
    assert not any(b"literal-secret" in path.read_bytes() for path in shell.home.rglob("*.json"))
    (shell.dir / "release_tests.yaml").unlink()
    (shell.dir / "go").touch()
    again = shell("rerun", "--failed", env={"API_KEY": "new"})
    assert (again.code, [summary["name"] for summary in again.summaries]) == (
        0,
        ["stopped", "late"],
    )
    assert (shell.dir / "seen").read_text() == "new\n"
    assert len(list((shell.home / "agendas").iterdir())) == 1  # the finished command left none


def test_a_cancel_while_the_verdict_is_sent_still_reports_it(shell, suite, s3):
    suite(one="true")
    sending = []

    def fault(_method, path):
        if path.endswith("verdict.json"):
            sending.append(path)
            return "hang"
        return None

    with faulty_proxy(s3.url, fault) as url:
        process = shell.start("test", "--upload", s3.uri, "--json", env={"AWS_ENDPOINT_URL": url})
        wait_for(lambda: sending)
        process.terminate()
        run = process.finish()
    assert (run.objects[0]["status"], run.summary["outcome"]) == ("passed", "success")


def test_rerun_failed_leaves_alone_what_a_live_command_has_yet_to_run(shell, suite):
    suite(one="false", two="true")
    with socket.create_server(("127.0.0.1", 0)) as webhook:
        webhook.settimeout(60)
        url = f"http://127.0.0.1:{webhook.getsockname()[1]}/"
        process = shell.start("test", env={"JOB_WRAPPER_WEBHOOK_URL": url})
        with webhook.accept()[0]:  # it is between its tests
            process.send_signal(signal.SIGSTOP)
            planned = shell("rerun", "--failed", "--dry-run", "--json")
            process.send_signal(signal.SIGCONT)
    process.finish()
    assert [each["name"] for each in planned.objects] == ["one"]


def test_rerun_failed_from_a_store_and_off_it(shell, suite):
    suite(one="false", two="true", three="false")
    store = shell.root / "store"
    first = shell("test", "--upload", f"file://{store}").summaries[1]
    shutil.rmtree(shell.home)
    uri = f"file://{store}/two/{first['run_id']}"
    again = shell("rerun", uri, "--failed", "--no-upload", "--json")
    assert [each["name"] for each in again.objects] == ["one", "three"]
    assert len(list(store.glob("*/*/output.json"))) == 3


def test_the_exception_is_in_the_verdict_and_a_flaky_failure_is_reported(shell, suite):
    script = "test -e once && exit; touch once; " + python("{}['row']")
    suite(one={"run": {"script": script, "retry_on_failure": True}})
    done = shell("test")
    assert (done.code, "failed (exit 40), and then passed" in done.stdout) == (0, True)
    reason = shell.record(done.summaries[0]["run_id"])["verdict"]["reason"]
    assert re.fullmatch(
        r"The workload exited 1\. .*`\. Its last traceback: KeyError: 'row'", reason
    )
    assert re.search(r"failed +failed.*\n.*success +flaky", shell("runs").stdout)
