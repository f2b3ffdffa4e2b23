import gzip
import itertools
import json
import os
import shutil

import pytest

from job_wrapper import history
from job_wrapper.history.importing.importer import Importer
from job_wrapper.history.importing.sources import Reader
from job_wrapper.store.remote import Transfers
from job_wrapper.wrapper.output.cases import TOO_MANY_CASES
from support.machine import wait_for


def rays(code=0, seconds=12.5, **more):
    keys = {"return_code": code, "prepare_return_codes": [], "workload_time_taken": seconds}
    return json.dumps(keys | {"total_time_taken": 20.0} | more)


LOG = f"""\
[INFO 2023-04-13 16:00:00,072] wrapper.py: 256 ### Starting ###
[INFO 2023-04-13 16:00:00,073] wrapper.py: 162 Running command python read.py
Running case: small
50%|#####\rResult of case small: {{'time': 1.5}}
[INFO 2023-04-13 16:00:20,000] wrapper.py: 349 ### JSON |{rays()}| ###
[INFO 2023-04-14 16:00:00,000] wrapper.py: 256 ### Starting ###
Running case: small
[ERROR 2023-04-14 16:30:00,000] wrapper.py: 291 Timed out. Time taken: 1800.5
[INFO 2023-04-14 16:30:01,000] wrapper.py: 349 ### JSON |{rays(124, 1800.5)}| ###
Result of case small: {{'time': 9.0}}
Running case: large
"""


@pytest.fixture
def ingest(shell, index):
    def take(content, file="build.log", name="reads", label=None):
        path, tally = shell.dir / file, Transfers()
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        Importer(index, tally, label).add(Reader(name, label, tally.faults.append).read(str(path)))
        index.refresh()
        return tally

    return take


def runs(index):
    return list(history.export_runs(index, history.Filter()))[::-1]


def prefixed(prefix):
    return "".join(f"{prefix}{line}\n" for line in LOG.split("\n"))


@pytest.mark.parametrize(
    "content",
    [
        LOG,
        LOG.replace("\n", "\r\n"),
        LOG.encode("utf-16"),
        gzip.compress(LOG.encode()),
        prefixed("2024-01-01T00:00:00.1234567Z "),
        prefixed("\x1b_bk;t=1700000000000\x07\x1b[32m"),
        LOG + LOG.splitlines()[8],
        f"$ cat output.json\n{rays(1)}\n{LOG}",
    ],
    ids=["plain", "crlf", "utf-16", "gzip", "stamps", "colours", "tail repeated", "cat"],
)
def test_a_log_becomes_its_runs(index, ingest, content):
    assert ingest(content) == Transfers(added=2)
    assert ingest(LOG) == Transfers(known=2)
    first, second = runs(index)
    assert (first["outcome"], first["started_at"]) == ("success", "2023-04-13T16:00:00.072Z")
    assert first["measurements"] == {"small.time": 1.5, "workload_time_taken": 12.5}
    assert (second["outcome"], second["deadline_hit"]) == ("timeout", None)
    folder = index.folder(second["run_id"])
    cases = [
        (c["name"], c["state"], c["late"], c["started_at"]) for c in folder.read_json("cases.json")
    ]
    assert cases == [("small", "finished", True, None), ("large", "interrupted", True, None)]
    assert "Timed out" in (folder / "log.txt").read_text()


def test_a_log_from_buildkites_api_is_no_results_file(index, ingest):
    content = prefixed("\x1b_bk;t=1700000000000\x07").replace("\n", "\r\n")
    answer = {"url": "", "content": content, "size": len(content), "header_times": []}
    assert ingest(json.dumps(answer), "log.json", label="1.0") == Transfers(added=2)
    assert runs(index)[0]["measurements"]["small.time"] == 1.5


FIRST_RUN = LOG[: LOG.index("[INFO 2023-04-14")]
FORMS = {"whole.log": FIRST_RUN, "tail.log": FIRST_RUN.splitlines()[-1], "bare.jsonl": rays()}


@pytest.mark.parametrize("files", [*itertools.permutations(FORMS)], ids=" ".join)
def test_a_run_of_rays_is_one_run_from_any_source(index, ingest, files):
    tallies = [ingest(FORMS[files[0]], files[0], label="2.9.0")]
    index.path.unlink()
    tallies += [ingest(FORMS[file], file) for file in files[1:] + files]
    assert [tally.added for tally in tallies] == [1, 0, 0, 0, 0, 0]
    [run] = runs(index)
    assert (run["started_at"], run["label"]) == ("2023-04-13T16:00:00.072Z", "2.9.0")
    assert (os.listdir(index.runs_path), run["measurements"]["small.time"]) == (
        [run["run_id"]],
        1.5,
    )


def test_a_log_does_not_delete_a_copy_of_the_runs_folder(shell, index, ingest):
    (folder := shell.dir / "run").mkdir()
    (folder / "output.json").write_text(rays())
    (folder / "results.json").write_text('{"rows": 7}')
    Importer(index, Transfers()).add(Reader("reads", None, pytest.fail).read(str(folder)))
    ingest(FIRST_RUN)
    assert any(run["measurements"].get("rows") == 7 for run in runs(index))


def test_equal_times_on_another_day_or_test_are_another_run(ingest):
    assert ingest(FIRST_RUN + FIRST_RUN.replace("04-13", "04-15")) == Transfers(added=2)
    assert ingest(rays(), "bare.jsonl", "writes") == Transfers(added=1)


def test_a_run_that_was_counted_twice_is_merged_by_its_log(index, ingest):
    ingest(rays(), "bare.jsonl")
    aside = shutil.move(index.runs_path, index.state / "aside")
    ingest(FIRST_RUN)
    shutil.copytree(aside, index.runs_path, dirs_exist_ok=True)
    assert ingest(FIRST_RUN) == Transfers(known=1)
    assert [run["started_at"] for run in runs(index)] == ["2023-04-13T16:00:00.072Z"]


@pytest.mark.parametrize(
    ("content", "file"),
    [
        (f"[\n{rays(0)},\n{rays(1)}\n]", "a.json"),
        (f"[{rays(0)}, {rays(1)}]", "a.jsonl"),
        (f"\ufeff{rays(0)}\r\n\ufeff{rays(1)}\r\n", "a.jsonl"),
    ],
    ids=["an array by lines", "a misnamed array", "joined files"],
)
def test_summaries_as_people_save_them(ingest, content, file):
    assert ingest(content, file) == Transfers(added=2)


def test_a_run_folders_summary_may_be_utf16_but_not_huge(shell, index, record):
    folder = shutil.move(record().path, shell.dir / "run")
    summary = (folder / "output.json").read_text()
    (folder / "output.json").write_text(summary, "utf-16")
    assert shell("ingest", folder).code == 0
    os.truncate(folder / "output.json", 1 << 30)
    assert "output.json is larger than 1 MiB" in shell("ingest", folder).stderr


def test_what_is_past_a_limit_is_refused_in_little_memory(shell):
    megabyte = gzip.compress(b"1,\n" * 350_000)
    (shell.dir / "large.json.gz").write_bytes(megabyte * 1000)
    (shell.dir / "long.jsonl").write_text(f"{'x' * (3 << 20)}\n{rays()}\n?")
    (shell.dir / "deep.json").write_text('{"a":' * 1200 + "1" + "}" * 1200)
    capped = ["bash", "-c", 'ulimit -d 300000; exec "$@"', "bash"]
    [done] = shell("ingest", ".", "--name", "a", "--label", "1", "--json", under=capped).objects
    assert [fault.rpartition("/")[2][:40] for fault in done["faults"]] == [
        "deep.json: its JSON is nested too deeply",
        "large.json.gz: it is larger than 64 MiB",
        "long.jsonl:1: it is longer than 1 MiB",
        "long.jsonl:3: it is not valid JSON: Expe",
    ]
    assert done["added"] == 1


def test_cases_past_the_limit_are_said_to_be_missing(index, ingest):
    long = f"Result of case long: {{'time': 2}}{' ' * 70_000}.\n"
    ingest(long + "Running case: b\n" * 10_000 + FORMS["tail.log"])
    [run] = runs(index)
    cases = index.folder(run["run_id"]).read_json("cases.json")
    assert (len(cases), cases[0]["name"], cases[0]["state"]) == (10_000, "long", "finished")
    assert run["warnings"] == [TOO_MANY_CASES]


def test_a_cut_off_log_is_kept_and_completed_later(index, ingest):
    assert ingest(LOG[: LOG.index("00.5\n")]) == Transfers(added=2)
    assert (runs(index)[1]["outcome"], runs(index)[1]["seconds"]) == ("lost", None)
    assert ingest(LOG[: LOG.index('"return_code": 124')]) == Transfers(updated=1, known=1)
    assert (runs(index)[1]["outcome"], runs(index)[1]["total_time_taken"]) == ("timeout", None)
    tally = ingest(gzip.compress(LOG.encode())[:-6])
    assert (tally.updated, len(tally.faults), len(runs(index))) == (1, 1, 2)


def test_without_start_lines_cases_go_to_the_next_summary(index, ingest):
    lines = (f"Result of case a: {{'time': {n}}}\n### JSON |{rays(0, n)}| ###\n" for n in (1, 2))
    assert ingest("".join(lines)) == Transfers(added=2)
    assert [run["measurements"]["a.time"] for run in runs(index)] == [1, 2]


def test_a_late_result_stays_with_its_run_when_there_are_no_start_lines(index, ingest):
    first = f"Running case: a\n### JSON |{rays(124, 1)}| ###\nResult of case a: {{'time': 5}}\n"
    second = f"Running case: a\nResult of case a: {{'time': 2}}\n### JSON |{rays(0, 3)}| ###\n"
    assert ingest(first + second) == Transfers(added=2)
    assert [run["measurements"]["a.time"] for run in runs(index)] == [5, 2]


def test_a_fault_says_where_and_why(shell, ingest):
    assert ingest('{\n"time": 1,\n"rows": ?}', "a.json").faults[0].endswith("(line 3, column 9)")
    assert ingest('{"time": \n', "a.jsonl").faults[0].endswith("(column 11)")
    ours = {"schema_version": 1, "run_id": "a", "name": "", "outcome": "success"}
    assert ingest(json.dumps(ours), "b.jsonl").faults[0].endswith("b.jsonl:1: its name is empty")
    impossible = ours | {"name": "a", "started_at": "2023-02-30T10:00:00.000Z"}
    assert "its started_at, '2023-02-30" in ingest(json.dumps(impossible), "c.jsonl").faults[0]
    bars = "1%\r2%\r\n### JSON |{| ###\n"
    assert "build.log:2: it is not valid JSON" in ingest(bars).faults[0]
    assert shell("runs", "--name", "raeds").stdout.startswith("No runs of 'raeds' in ")


def test_bad_records_are_reported_and_the_rest_goes_in(shell):
    ours = {"schema_version": 1, "run_id": "../up", "name": "x", "outcome": "success"}
    bad = ["{", "[]", rays("0"), json.dumps(ours), json.dumps(ours | {"schema_version": 2})]
    (shell.dir / "s.jsonl").write_text("\n".join([*bad, rays(3), "", rays(None, None)]))
    done = shell("ingest", "s.jsonl", "--name", "reads", "--json")
    assert (done.code, done.objects[0]["added"]) == (1, 2)
    assert [fault.split(":")[1] for fault in done.objects[0]["faults"]] == list("12345")
    listed = {run["outcome"]: run["started_at"] for run in shell("runs", "--json").objects}
    assert listed == {"failed": None, "lost": None}
    assert shell("ingest", "s.jsonl", "absent").code == 2


def test_rays_summary_needs_a_name_and_results_a_label(ingest):
    assert "--name" in ingest(LOG, name=None).faults[0]
    assert "--label" in ingest('{"time": 1}', "reads.json").faults[0]


def test_a_repeated_key_in_a_results_file_gives_no_metric(index, ingest):
    ingest('{"time": 9, "rows": 2, "time": 1}'.encode("utf-16"), "reads.json", label="1.0")
    [run] = runs(index)
    assert (run["outcome"], run["measurements"]) == ("lost", {"rows": 2})


def test_results_are_ordered_by_version_and_outlive_the_index_and_a_prune(shell, index, ingest):
    for label in ("2.10.0", "2.9.0", "2.10.0rc1", "2.9.0"):
        metric = {"perf_metric_name": "puts", "perf_metric_type": "THROUGHPUT"}
        results = {"perf_metrics": [metric | {"perf_metric_value": 5}], "puts": [5, 1]}
        ingest(json.dumps(results, indent=2), "micro.json", None, label)
    index.path.unlink()
    assert shell("prune", "--keep", "0").code == 0
    points = shell("history", "micro", "--metric", "puts", "--json").objects
    assert [point["label"] for point in points] == ["2.9.0", "2.10.0rc1", "2.10.0"]
    assert points[0]["better"] == "higher"
    assert shell.record()["results"] == results


def test_our_own_run_is_one_run_from_any_source(shell, index):
    elsewhere = shell.root / "elsewhere"
    env = {"JOB_WRAPPER_HOME": elsewhere, "API_TOKEN": "hunter2hunter2"}
    done = shell.run("echo 'Result of case a: {\"time\": 2}' >&2", env=env)
    (shell.dir / "ci.log").write_text(f"{done.stderr}token hunter2hunter2\n")
    env["JOB_WRAPPER_HOME"] = shell.home
    [tally] = shell("ingest", "output.json", "ci.log", "--json", env=env).objects
    assert (tally["added"], tally["updated"]) == (1, 1)
    assert (shell.folder(done.summary) / "log.txt").read_text().endswith("token ***\n")
    [tally] = shell("ingest", elsewhere, "ci.log", "--json").objects
    assert (tally["updated"], tally["known"]) == (1, 1)
    [run] = runs(index)
    assert (run["run_id"], run["measurements"]["a.time"]) == (done.summary["run_id"], 2)


def test_killing_an_ingest_loses_and_doubles_nothing(shell, index):
    lines = "".join(f"{rays(0, n)}\n" for n in range(1200))
    reader, writer = os.pipe()
    arguments = "ingest", "--name", "reads"
    killed = shell.start(*arguments, "-", stdin=reader)
    os.close(reader)
    with open(writer, "w") as pipe:  # it cannot finish while this is open
        pipe.write(lines)
        pipe.flush()
        wait_for(lambda: index.runs_path.exists() and len(os.listdir(index.runs_path)) > 1050, 60)
        killed.kill()
        killed.wait()
    (shell.dir / "all.jsonl").write_text(lines)
    both = [shell.start(*arguments, "all.jsonl") for _ in range(2)]
    assert [each.finish().code for each in both] == [0, 0]
    assert sorted(run["seconds"] for run in runs(index)) == list(range(1200))
    assert len(os.listdir(index.runs_path)) == 1200
