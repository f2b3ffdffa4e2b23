"""`runs`, `show`, `logs`, `fetch` and `prune`."""

import json
import shutil

import pytest

from job_wrapper.record.folder import RunFolder
from support.machine import wait_for

BENCHMARK = """echo "Result of case [bold]a: {'time': 1.5}"; echo weights >model"""
WAIT = "until [ -e go ]; do sleep 0.05; done"


def ids(summaries):
    return [summary["run_id"] for summary in summaries]


def files_in(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def test_a_name_that_the_locale_cannot_print(shell):
    shell.run("true", "--name", "größe")
    listed = shell("runs", env={"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"})
    assert (listed.code, r"gr\xf6\xdfe" in listed.stdout) == (0, True)


def test_an_empty_record_is_no_error(shell):
    assert shell("runs").stdout.startswith("No runs")
    for command in ("runs", "prune", "upload"):
        done = shell(command, "--json")
        assert (done.code, done.stdout, done.stderr) == (0, "", "")


def test_prune_and_upload_say_what_they_did(shell):
    shell.run("true")
    assert shell("upload").stdout == "Nothing is waiting to be sent.\n"
    assert shell("prune", "--keep", "0").stdout == "Deleted 1 of 1 run(s).\n"


def test_runs_are_listed_and_found_by_id_prefix_or_last(shell):
    first, second = (shell.run(f"exit {n}", "--name", f"t{n}").summary for n in (0, 1))
    assert shell("runs", "--json").objects == [first, second]
    assert shell("runs", "--json", "--name", "t0").objects == [first]
    assert shell("runs", "--json", "--last", "1").objects == [second]
    assert shell("runs").stdout.splitlines()[2].split()[:3] == [second["run_id"], "t1", "failed"]

    found = map(shell.record, (first["run_id"], first["run_id"][:-3], "last"))
    assert ids(found) == ids([first, first, second])
    ambiguous = shell("show", "2")
    assert ambiguous.code == 2
    assert "matches 2 runs" in ambiguous.stderr


def test_show_prints_a_records_text_as_text(shell):
    summary = shell.run(BENCHMARK, "--name", "\x1b[2Jname").summary
    assert summary.items() <= shell.record().items()
    shown = shell("show", "last").stdout
    assert "\x1b" not in shown
    assert shown.splitlines()[-1].split() == ["[bold]a", "finished", "time=1.5"]


def test_logs_prints_the_saved_bytes_and_follows_a_run_to_its_end(shell):
    process = shell.start("run", rf"printf 'one\377\r'; touch up; {WAIT}; echo two")
    shell.wait_for_file("up")
    follower = shell.start("logs", "last", "--follow")
    wait_for(lambda: b"one\xff\r" in follower.so_far().raw_stdout)
    (shell.dir / "go").touch()
    saved = (shell.folder(process.finish().summary) / "log.txt").read_bytes()
    assert b"\ntwo\n" in saved
    assert follower.finish().raw_stdout == shell("logs", "last").raw_stdout == saved


@pytest.mark.parametrize("kind", ["s3", "gcs"])
def test_another_machine_reads_a_run_from_the_store(shell, request, kind):
    store = request.getfixturevalue(kind)
    flags = ("--name", "t", "--upload", store.uri, "--artifact-path", "model")
    summary = shell.run(BENCHMARK, *flags, env=store.env).summary
    uri = f"{store.uri}/t/{summary['run_id']}"
    env = store.env | {"JOB_WRAPPER_HOME": shell.root / "other"}
    assert shell.record(f"{uri}/output.json", env=env)["cases"] == shell.record()["cases"]
    assert shell("fetch", f"{uri}/", "--to", "fetched", env=env).code == 0
    assert shell("runs", "--json", env=env).objects == [summary]
    assert shell("fetch", "last", "--to", "copied").code == 0
    assert files_in(shell.dir / "fetched") == files_in(shell.dir / "copied")
    assert (shell.dir / "fetched/artifacts/model").read_text() == "weights\n"


def test_a_pruned_run_can_be_read_and_fetched_again(shell):
    root = f"file://{shell.root}/store"
    summary = shell.run(BENCHMARK, "--name", "t", "--upload", root).summary
    uri, log = f"{root}/t/{summary['run_id']}", shell("logs", "last").stdout
    pruned = {"run_id": summary["run_id"], "deleted": True, "kept": None}
    assert shell("prune", "--keep", "0", "--json").objects == [pruned]
    assert shell("logs", uri).stdout == log
    fetched = {"run_id": summary["run_id"], "folder": str(shell.folder(summary))}
    assert shell("fetch", uri, "--json").objects == [fetched]
    assert shell("fetch", uri, "--json").objects == [fetched]
    assert shell("logs", "last").stdout == log


def test_a_fetch_keeps_the_label_and_address_of_an_ingested_run(shell):
    root, other = f"file://{shell.root}/store", {"JOB_WRAPPER_HOME": shell.root / "other"}
    uri = f"{root}/t/{shell.run(BENCHMARK, '--name', 't', '--upload', root).summary['run_id']}"
    shell("ingest", root, "--label", "2.9.0", env=other)
    shell("fetch", f"{uri}/output.json", env=other)
    [run] = shell("history", "t", "--json", env=other).objects
    assert (run["label"], run["uri"]) == ("2.9.0", uri)
    assert "Result of case" in shell("logs", "last", env=other).stdout


def test_prune_keeps_a_run_that_is_being_judged_or_has_a_job_left(shell):
    judged, with_a_job = (RunFolder(shell.folder(shell.run("true").summary)) for _ in range(2))
    (with_a_job / ".job.json").write_text("{}")
    with judged.owned_if_free():
        first, second = shell("prune", "--keep", "0", "--json").objects
    assert "still running" in first["kept"]
    assert "handle of its job" in second["kept"]


def test_a_store_that_cannot_be_read_is_not_a_usage_error(shell, s3):
    shown = shell("show", "s3://absent/t/1", env=s3.env)
    assert shown.code == 75
    assert "no such bucket" in shown.stderr


def test_prune_goes_by_age_and_count(shell):
    old, middle, new = (shell.run("true").summary for _ in range(3))
    aged = old | {"started_at": "2001-01-01T00:00:00.000Z"}
    (shell.folder(old) / "output.json").write_text(json.dumps(aged))
    assert ids(shell("prune", "--older-than", "0", "--dry-run", "--json").objects) == ids(
        [old, middle, new]
    )
    assert ids(shell("prune", "--json").objects) == ids([old])
    assert shell("prune", "--keep", "1", "--older-than", "1h", "--json").objects == []
    shutil.copytree(shell.folder(new), shell.home / "runs" / ".deleting-interrupted")
    assert ids(shell("prune", "--keep", "1", "--json").objects) == ids([middle])
    assert list((shell.home / "runs").iterdir()) == [shell.folder(new)]


def test_prune_keeps_what_is_undelivered_or_under_way(shell):
    shell.run("true", "--upload", "file:///dev/null/store")
    process = shell.start("run", f"touch up; {WAIT}")
    shell.wait_for_file("up")
    undelivered, under_way = shell("prune", "--keep", "0", "--json").objects
    assert "the store lacks" in undelivered["kept"]
    assert "still running" in under_way["kept"]
    _, first, second = shell("runs").stdout.splitlines()
    assert ("output.json" in first, "running" in second) == (True, True)
    assert shell.record()["outcome"] is None
    (shell.dir / "go").touch()
    assert process.finish().summary["outcome"] == "success"


@pytest.mark.parametrize("damage", ['{"run_id": "2', '{"name": "of another tool"}'])
def test_a_damaged_summary_hides_neither_other_runs_nor_its_log(shell, damage):
    good, bad = shell.run("true").summary, shell.run("echo evidence").summary
    (shell.folder(bad) / "output.json").write_text(damage)
    (shell.home / "runs" / "notes.txt").touch()
    listed = shell("runs", "--json")
    assert (listed.code, listed.objects) == (0, [good])
    assert bad["run_id"] in listed.stderr
    assert shell("show", "last").code == 2
    assert "evidence" in shell("logs", "last").stdout
    assert ids(shell("prune", "--keep", "0", "--json").objects) == ids([good])


def test_show_names_a_damaged_part_and_prints_the_rest(shell):
    summary = shell.run(BENCHMARK).summary
    (shell.folder(summary) / "cases.json").write_text('[{"name": ')
    shown = shell("show", "last")
    assert (shown.code, "success" in shown.stdout) == (0, True)
    assert "cases.json cannot be read" in shown.stderr
    (shell.folder(summary) / "cases.json").write_text("[7]")
    shown = shell("show", "last")
    assert (shown.code, "cases.json has an unexpected shape" in shown.stderr) == (0, True)
