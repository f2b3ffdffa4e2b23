"""The kit on a machine of its own, which here is a Python without our packages."""

import io
import json
import os
import random
import subprocess
import sys
import zipfile
from dataclasses import replace

import pytest

from job_wrapper.backends import Job, kit
from job_wrapper.backends.kit import log_protocol, packing, working_dir
from job_wrapper.errors import Refusal
from job_wrapper.masking.masker import Masker
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.run import RunRecord
from job_wrapper.record.summary import Summary
from job_wrapper.runner.attempt import collect_from_backend, collect_from_store
from job_wrapper.runner.poll import Relay
from job_wrapper.store.delivery import Delivery, Destinations
from job_wrapper.store.recorder import Recorder
from job_wrapper.suite import Test
from job_wrapper.wrapper.plan import Plan, Step
from support.machine import require_program, wait_for

RUN_ID = "20250101-000000-000-abcdef"


class Machine:
    def __init__(self, shell):
        self.shell, self.tmp, self.kit = shell, shell.root / "tmp", shell.root / "a kit"
        for folder in (self.tmp, self.kit, shell.root / "bin"):
            folder.mkdir()
        self.folder = RunFolder(shell.home / "runs" / RUN_ID)
        self.folder.path.mkdir(parents=True)
        self.use_python(sys.executable)

    def use_python(self, python, flags="-S"):
        (path := self.shell.root / "bin/python3").write_text(
            f'#!/bin/sh\nexec "{python}" {flags} "$@"\n'
        )
        path.chmod(0o755)

    def job(self, script, variables=None, **plan):
        test = Test.from_definition({"name": "t", "run": {"script": script}}, "suite.yaml")
        plan = Plan("t", Step(script), run_id=RUN_ID, working_dir=str(self.shell.dir), **plan)
        return Job(RUN_ID, test, plan, variables or {}, 60)

    def run(self, packed, env=None):
        """Start the kit, and read its log as the runner does."""
        for name, content in packed.files.items():
            (self.kit / name).write_bytes(content)
        ours = {"PATH": f"{self.shell.root}/bin:/usr/bin:/bin", "TMPDIR": str(self.tmp)}
        self.log = subprocess.run(
            kit.entry_command(str(self.kit)),
            env=self.shell.env | ours | packed.secrets | (env or {}),
            cwd=self.shell.root,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        ).stdout
        return self.receive(self.log)

    def receive(self, log, piece=1 << 16):
        passed = []
        self.relay = Relay(RUN_ID, passed.append)
        for start in range(0, len(log), piece):
            self.relay.feed(log[start : start + piece])
        self.relay.flush()
        delivery = Delivery(self.folder, "t", Destinations())
        recorder = Recorder(self.folder, Summary(RUN_ID, "t", ""), delivery, Masker(()))
        collect_from_store(recorder, self.relay.summary, 10)
        self.output, self.summary = b"".join(passed).decode(), recorder.summary


@pytest.fixture
def machine(shell, monkeypatch):
    monkeypatch.setenv("JOB_WRAPPER_HOME", str(shell.home))
    return Machine(shell)


def with_foreign_psutil(packed):
    with zipfile.ZipFile(io.BytesIO(packed.files["wrapper.zip"])) as opened:
        members = {n: b"?" if n.endswith(".so") else opened.read(n) for n in opened.namelist()}
    return kit.Kit(packed.files | {"wrapper.zip": packing.make_zip(members)}, {})


@pytest.mark.parametrize("python", ["python3.10", "python3.13"])
def test_it_runs_on_a_bare_python_and_leaves_no_trace(machine, python):
    machine.use_python(require_program(python))
    (tool := machine.shell.dir / "tool").write_text('echo "path=${PYTHONPATH-unset}"')
    tool.chmod(0o755)

    machine.run(kit.pack(machine.job("./tool; ! python3 -c 'import structlog' 2>/dev/null")))

    assert machine.summary.outcome == "success", machine.output
    assert "path=unset" in machine.output
    assert machine.log.splitlines()[-1].decode() == machine.summary.to_line()
    assert not list(machine.tmp.iterdir())


def test_a_bare_python_reads_the_tools_and_knows_the_senders_branch(machine, monkeypatch):
    machine.use_python(require_program("python3.10"))
    monkeypatch.setenv("JOB_WRAPPER_BRANCH", "fix")
    script = """printf 'BenchmarkA-8 \\t 9\\t 2 ns/op\\n'; echo '{"b_ms": 3}' > out.json"""

    machine.run(kit.pack(machine.job(script, results=("*.json",))))

    record = RunRecord(machine.folder, machine.summary)
    found = {each.name: each.value for each in record.measured.metrics}
    assert found == {"BenchmarkA": 2e-9, "b_ms": 0.003}, machine.output
    assert (record.summary.branch, record.summary.warnings) == ("fix", [])
    assert (machine.folder / "artifacts/results-files/out.json").exists()


def test_a_killed_wrapper_leaves_no_files_either(machine):
    machine.run(kit.pack(machine.job("kill -9 $(cut -d' ' -f4 /proc/$PPID/stat); sleep 60")))
    assert machine.summary.signal == "SIGKILL"
    wait_for(lambda: not list(machine.tmp.iterdir()) and not machine.shell.processes())


def test_a_wrapper_that_outlasts_all_its_limits_is_ended_by_the_machine(machine):
    job = machine.job("sleep 50; echo $((6 * 7)) is reached")
    packed = kit.pack(job)
    settings = json.loads(packed.files["plan.json"])
    assert settings["backstop"] == job.time_limit + kit.stop_seconds(job)
    packed.files["plan.json"] = json.dumps(settings | {"backstop": 2}).encode()

    machine.run(packed)

    assert "42 is reached" not in machine.output
    wait_for(lambda: not list(machine.tmp.iterdir()) and not machine.shell.processes())


def test_the_core_is_small_and_always_the_same(machine):
    job = machine.job("true")
    first = kit.pack(job, working_dir=".")
    packing.wrapper_zip.cache_clear()
    assert kit.pack(job, working_dir=".") == first
    assert sum(map(len, first.files.values())) < 500 << 10


def test_secrets_arrive_without_being_in_a_file(machine):
    script = (
        "PASSWORD=made-up-inline; echo $PASSWORD $A_TOKEN $DB $NAMED $PLAIN > seen; env >> seen"
    )
    variables = {"A_TOKEN": "made-up-$x", "DB": "db://me:made-up-url@db", "NAMED": "made-up-3"}
    job = machine.job(script, variables | {"PLAIN": "plain"}, secret_variables=("NAMED",))
    packed = kit.pack(job, working_dir=".")
    assert b"made-up" not in packed.files["plan.json"]

    machine.run(packed, {"A_TOKEN": "as the platform expanded it"})

    seen = (machine.shell.root / "seen").read_text()
    assert seen.startswith(f"made-up-inline {' '.join(variables.values())} plain\n")
    assert "JOB_WRAPPER_SECRET" not in seen
    assert b"made-up" not in machine.log


@pytest.mark.parametrize(
    ("lack", "words"),
    [
        ("psutil", "add psutil to the image"),
        ("sdk", "--upload needs boto3"),
        ("folder", "cannot enter the working directory /no/such"),
        ("secret", "did not pass on the secret A_TOKEN"),
    ],
)
def test_what_is_missing_is_named_before_the_workload_starts(machine, lack, words):
    root = "s3://bucket" if lack == "sdk" else None
    job = machine.job("touch began", {"A_TOKEN": "x"}, destinations=Destinations(root))
    packed = kit.pack(job, working_dir="/no/such" if lack == "folder" else ".")
    packed.files.pop("sdk.zip", None)
    packed = with_foreign_psutil(packed) if lack == "psutil" else packed

    machine.run(kit.Kit(packed.files, {}) if lack == "secret" else packed)

    assert words in machine.relay.refusal
    assert not (machine.shell.root / "began").exists()
    assert not list(machine.tmp.iterdir())


def test_the_machines_own_psutil_stands_in_for_one_of_another_platform(machine):
    machine.use_python(sys.executable, flags="")
    machine.run(with_foreign_psutil(kit.pack(machine.job("true"))))
    assert machine.summary.outcome == "success", machine.output


@pytest.mark.parametrize("store", ["s3", "gcs"])
def test_a_machine_without_the_sdk_uploads(machine, store, request):
    bucket = request.getfixturevalue(store)
    job = machine.job("true", destinations=Destinations(bucket.uri), upload_timeout=40)
    machine.run(kit.pack(job), bucket.env)
    assert f"t/{RUN_ID}/output.json" in bucket.names(), machine.log


def test_an_artifact_too_large_for_the_log_is_kept_and_named(machine):
    script = "echo '{\"n\": 1}' > $TEST_OUTPUT_JSON; head -c 300000 /dev/urandom > big"
    machine.run(kit.pack(machine.job(script, artifact_path="big"), log_record_limit=100_000))

    assert machine.folder.read_json("results.json") == {"n": 1}
    assert not (machine.folder / "artifacts").exists()
    assert machine.summary.undelivered == ["artifacts/"]
    (kept,) = machine.tmp.glob("*/*/artifacts/big")
    assert f"artifacts/ stayed in {kept.parent.parent} " in machine.summary.warnings[0]


def log_with(members, run_id=RUN_ID, prefix=""):
    return [
        f"{prefix}{line}\n" for line in log_protocol.record_lines(run_id, packing.make_zip(members))
    ]


@pytest.mark.parametrize(("piece", "prefix"), [(1, ""), (7, ""), (1 << 16, "[node-1] ")])
def test_the_record_leaves_the_log_however_that_is_cut(machine, piece, prefix):
    content = random.Random(1).randbytes(7000)
    lines = log_with({"artifacts/a": content}, prefix=prefix)
    foreign = "".join(log_with({"results.json": b"{}"}, run_id="other"))

    machine.receive("".join(["one\n", *lines, lines[0], foreign, "bar ###"]).encode(), piece)

    assert machine.output == f"one\n{foreign}bar ###"
    assert (machine.folder / "artifacts/a").read_bytes() == content
    assert os.listdir(machine.folder.path) == ["artifacts"]


def test_only_a_records_own_files_are_unpacked(machine):
    names = ["../x", "artifacts/../../x", "/x", ".job.json", "verdict.json", "cases.json"]
    machine.receive("".join(log_with(dict.fromkeys(names, b"[]"))).encode())
    files = [path for path in machine.shell.home.rglob("*") if path.is_file()]
    assert files == [machine.folder / "cases.json"]


def test_a_record_with_a_gap_is_reported_and_not_used(machine):
    lines = log_with({"artifacts/a": random.Random(1).randbytes(10_000)})
    machine.receive("".join(lines[:1] + lines[2:]).encode())
    assert "could not be read" in machine.summary.warnings[0]
    assert not os.listdir(machine.folder.path)


def test_the_working_directory_goes_as_git_would_see_it(tmp_path):
    files = {".gitignore": "\ufeff*.log\r\n/top\r\nbuild/\r\n", "sub/.gitignore": "!keep.log"}
    files["sub/.gitignore"] += "\nbin\\\n!\n[z-a]"  # none of which is a pattern
    sent = [*files, "a é.py", "sub/top", "sub/keep.log", "sub/build"]
    for name in [*sent, "x.log", "top", "build/x", "sub/y.log", ".git/HEAD", "__pycache__/x"]:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text(files.get(name, name))
    for name, target in {"link": "sub/top", "sub/loop": "..", "dangling": "nowhere"}.items():
        (tmp_path / name).symlink_to(target)

    members = kit.list_working_dir(tmp_path)

    assert sorted(members) == sorted([*sent, "link"])
    assert members["link"].read_bytes() == b"sub/top"
    with_inputs = kit.list_working_dir(tmp_path, inputs=["build/", "*.log"])
    assert with_inputs.keys() - members.keys() == {"build/x", "x.log"}


def test_zipping_stops_at_its_limit(tmp_path):
    members = {"a": random.Random(1).randbytes(1 << 20), "never reached": tmp_path / "absent"}
    with pytest.raises(OverflowError):
        packing.make_zip(members, 1000)
    with pytest.raises(Refusal, match="absent"):
        packing.make_zip(members)


def test_a_working_directory_that_is_absent_or_too_large_is_refused(tmp_path):
    with pytest.raises(Refusal, match="does not exist"):
        kit.list_working_dir(tmp_path / "absent")
    with (tmp_path / "weights.bin").open("wb") as sparse:
        sparse.truncate(working_dir.MOST_WORKING_BYTES + 1)
    with pytest.raises(Refusal, match=r"weights\.bin"):
        kit.list_working_dir(tmp_path)


def test_every_ignore_source_of_the_repository_counts(tmp_path, monkeypatch):
    (repository := tmp_path / "repository").mkdir()
    (work := repository / "build/work").mkdir(parents=True)
    (tmp_path / "config").write_text(f"[core]\nexcludesFile = {tmp_path}/mine")
    monkeypatch.setenv("GIT_CONFIG_GLOBAL", str(tmp_path / "config"))
    subprocess.run(["git", "init", "-q"], cwd=repository, check=True)
    rules = {
        tmp_path / ".gitignore": "beyond",
        tmp_path / "mine": "global",
        repository / ".git/info/exclude": "excluded",
        repository / ".gitignore": ".env\nbuild/\n*.csv\n/build/work/anchored\n/top",
        work / ".gitignore": "!wanted.csv",
    }
    for path, text in rules.items():
        path.write_text(text)
    sent = ["beyond", "top", "wanted.csv", "tracked.csv"]
    for name in [*sent, ".env", "global", "excluded", "anchored", "other.csv"]:
        (work / name).touch()
    (work / "parent").symlink_to("../..")
    subprocess.run(["git", "add", "-f", "tracked.csv"], cwd=work, check=True)

    assert sorted(kit.list_working_dir(work)) == sorted([*sent, ".gitignore"])


def test_no_secret_is_packed_and_none_returns_through_the_log(machine, monkeypatch):
    token, work = "made-up-Zx81QmPl0a", machine.shell.dir
    files = {"tool": f"echo {token}", "blob": f"\0{token}", "input": token, token: ""}
    files |= {"other.env": "B_TOKEN=made-up-of-another", "plain.env": "A=1"}
    files |= {"code.py": "url = f'db://{user}:{password}@host'"}
    for name, text in files.items():
        (work / name).write_text(text)
    (work / "tool").chmod(0o755)
    monkeypatch.chdir(work)
    job = machine.job("./tool; echo $A_TOKEN >out", {"A_TOKEN": token}, artifact_path="out")
    packed = kit.pack(replace(job, test=job.test.model_copy(update={"inputs": ("input",)})))

    with zipfile.ZipFile(io.BytesIO(packed.files["work.zip"])) as opened:
        sent = {name: opened.read(name).decode() for name in opened.namelist()}
    assert sent == {"tool": "echo ***", "plain.env": "A=1", "code.py": files["code.py"]}
    machine.run(packed)
    assert machine.summary.outcome == "success", machine.output
    named = {warning.split()[0] for warning in machine.summary.warnings}
    assert named >= {"tool", "blob", "input", "***", "other.env"}
    assert (machine.folder / "artifacts/out").read_text() == "***\n"


def test_files_that_a_platform_gathered_are_searched_before_they_are_sent_on(machine):
    token, folder = "made-up-Zx81QmPl0a", machine.folder
    (folder / "artifacts").mkdir()
    for name, text in {"text": token, "model": f"\0{token}", "clean": "1"}.items():
        (folder / "artifacts" / name).write_text(text)
    summary = Summary(RUN_ID, "t", "")

    collect_from_backend(
        Recorder(folder, summary, Delivery(folder, "t", Destinations()), Masker([token])), summary
    )

    kept = {path.name: path.read_text() for path in (folder / "artifacts").iterdir()}
    assert kept == {"text": "***", "clean": "1"}
    assert list(folder.read_json("left-out.json")) == [str(folder / ".held-back/artifacts/model")]
