"""The results file and the artifact: kept as they are, and only if this run made them."""

import json
import lzma
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest

from job_wrapper.deadline import no_deadline
from job_wrapper.masking.files import Unmaskable, copy_masked
from job_wrapper.masking.masker import Masker
from job_wrapper.store.folder_walk import files_below
from job_wrapper.store.workload_files import LARGEST_CHECKED_RESULTS
from support.machine import require_program, wait_for

RESULTS = '{"größe":  {"time": 1.50}}\r\n'
COPY = 'cp given "$TEST_OUTPUT_JSON"'


def run_with_results(shell, content, command=COPY, *flags, **options):
    """Return the summary, and the results as the store has them."""
    (shell.dir / "given").write_bytes(content)
    stored = shell.root / "stored.json"
    uri = f"file://{stored}"
    summary = shell.run(command, "--results-cloud-storage-uri", uri, *flags, **options).summary
    return summary, stored.read_bytes() if stored.exists() else None


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_results_are_delivered_byte_for_byte(shell, encoding):
    summary, stored = run_with_results(shell, RESULTS.encode(encoding))
    assert stored == RESULTS.encode(encoding)
    assert (summary["uploaded_results"], summary["warnings"]) == (True, [])
    assert shell.record()["results"] == json.loads(RESULTS)


@pytest.mark.parametrize(("then", "outcome"), [("exit 3", "failed"), ("sleep 60", "timeout")])
def test_results_are_delivered_after_a_failure(shell, then, outcome):
    summary, stored = run_with_results(shell, b"{}", f"{COPY}; {then}", "--timeout", "1.5")
    assert (summary["outcome"], summary["uploaded_results"], stored) == (outcome, True, b"{}")


@pytest.mark.parametrize("item", [b"[],", b"1.5,", b'{"a":1},'])
def test_the_largest_checked_results_are_kept_with_little_memory(shell, item):
    def results(secret):
        items = item * ((LARGEST_CHECKED_RESULTS - 100) // len(item))
        return b'{"items":[%s0],"secret":"%s"}' % (items, secret)

    options = {"env": {"API_TOKEN": "long-enough"}, "under": ["prlimit", f"--data={300 << 20}"]}
    summary, stored = run_with_results(shell, results(b"long-enough"), **options)
    assert summary["outcome"] == "success"
    assert stored == results(b"***")


def test_an_earlier_runs_file_is_neither_delivered_nor_deleted(shell):
    summary, stored = run_with_results(shell, b"{}", "true", env={"TEST_OUTPUT_JSON": "given"})
    assert (summary["uploaded_results"], stored) == (False, None)
    assert "left by an earlier run" in summary["warnings"][0]
    assert (shell.dir / "given").read_bytes() == b"{}"


def test_the_same_results_written_again_are_this_runs(shell):
    (shell.dir / "out.json").write_bytes(b"{}")
    env = {"TEST_OUTPUT_JSON": "out.json"}
    summary, stored = run_with_results(shell, b"{}", "cp -p given out.json", env=env)
    assert (summary["warnings"], stored) == ([], b"{}")


@pytest.mark.parametrize(
    ("content", "fault"),
    [
        (b'{"a": 1', "was cut off"),
        (b"{a}", "not valid JSON"),
        (b"", "is empty"),
        (b"[1]", "without a name"),
    ],
)
def test_a_broken_file_is_kept_and_reported(shell, content, fault):
    summary, stored = run_with_results(shell, content)
    assert (summary["outcome"], stored) == ("success", content)
    assert fault in summary["warnings"][0]


def test_a_folder_in_place_of_the_file_is_reported(shell):
    command, env = "mkdir out.json", {"TEST_OUTPUT_JSON": "out.json"}
    summary, stored = run_with_results(shell, b"", command, env=env)
    assert (summary["undelivered"], stored) == ([], None)
    assert "is a folder" in summary["warnings"][0]


@pytest.mark.parametrize("padding", [0, LARGEST_CHECKED_RESULTS])
def test_only_secrets_are_changed_in_a_file_of_any_size(shell, padding):
    content = json.dumps({"rows": "x" * padding, "used": "made-up-token"}).encode()
    _, stored = run_with_results(shell, content, env={"API_TOKEN": "made-up-token"})
    assert stored == content.replace(b"made-up-token", b"***")


def test_a_missing_artifact_is_a_warning(shell):
    run = shell.run("true", "--artifact-path", "absent", "--upload", f"file://{shell.root}/store")
    assert (run.code, run.summary["uploaded_artifact"]) == (0, False)
    assert run.summary["warnings"] == [f"There is no artifact at {shell.dir}/absent."]


def test_an_artifact_is_a_copy_and_its_age_is_reported(shell):
    first = shell.run("echo 1 >model", "--artifact-path", "model").summary
    second = shell.run("true", "--artifact-path", "model").summary
    (shell.dir / "model").write_text("2\n")
    assert (shell.folder(first) / "artifacts/model").read_text() == "1\n"
    assert first["warnings"] == []
    assert "older than this run" in second["warnings"][0]


def test_an_artifact_folder_leaves_out_pipes_dead_links_and_the_records(shell):
    command, home = "echo 1 >kept; mkfifo pipe; ln -s absent link", shell.dir / "state"
    run = shell.run(command, "--artifact-path", ".", env={"JOB_WRAPPER_HOME": home})
    artifacts = home / "runs" / run.summary["run_id"] / "artifacts"
    assert sorted(path.name for path in artifacts.rglob("*")) == ["kept", "work"]


def test_a_part_of_the_artifact_that_cannot_be_read_is_reported(shell):
    # Unlike a lack of permission, a path that is too long stops root as well.
    depth = os.pathconf(shell.dir, "PC_PATH_MAX") // 200 + 1
    command = f"for _ in $(seq {depth}); do mkdir {'d' * 200}; cd {'d' * 200}; done"
    summary = shell.run(command, "--artifact-path", ".").summary
    assert summary["warnings"][0].startswith("The artifact is incomplete")


def store_flags(shell, artifact="out"):
    return "--artifact-path", artifact, "--upload", f"file://{shell.root}/store"


def stored_artifacts(shell):
    (folder,) = shell.root.glob("store/*/*")
    files = filter(Path.is_file, (folder / "artifacts").rglob("*"))
    return {str(path.relative_to(folder / "artifacts")): path.read_bytes() for path in files}


def ended_by(how, shell, *arguments, **options):
    """Start a run whose command makes the file `up`, end it, and return its record."""
    process = shell.start("run", *arguments, **options)
    shell.wait_for_file("up")
    if how == "loss":
        for each in shell.processes():
            each.suspend()
        shell.close()
    else:
        process.send_signal(signal.SIGTERM if how == "cancel" else signal.SIGKILL)
        wait_for(lambda: not shell.processes())
    return shell.record()


@pytest.mark.parametrize("artifact", ["out", "out/old"])
def test_an_artifact_that_the_run_never_touched_is_not_collected(shell, artifact):
    (shell.dir / "out").mkdir()
    (shell.dir / "out/old").write_text("last night")
    summary = shell.run("true", *store_flags(shell, artifact)).summary
    assert (summary["uploaded_artifact"], stored_artifacts(shell)) == (False, {})
    assert "older than this run" in summary["warnings"][0]


@pytest.mark.parametrize("how", ["cancel", "kill"])
def test_of_a_folder_only_what_the_run_wrote_is_collected(shell, how):
    (shell.dir / "out").mkdir()
    for name in ("old", "rewritten"):
        (shell.dir / "out" / name).write_text("last night")
    command = "echo 1 | tee out/new >out/rewritten; touch up; sleep 60"
    record = ended_by(how, shell, command, "--artifact-path", "out")
    assert sorted(os.listdir(shell.folder(record) / "artifacts/out")) == ["new", "rewritten"]
    assert "1 file(s)" in record["warnings"][0]


PREPARE = ("--prepare-commands", """echo '{"by": 1}' >"$TEST_OUTPUT_JSON" """)


@pytest.mark.parametrize("env", [{}, {"TEST_OUTPUT_JSON": "given"}])
@pytest.mark.parametrize(
    ("command", "results"), [("true", None), (PREPARE[1].replace("1", "2"), {"by": 2})]
)
def test_results_are_what_the_workload_wrote_and_not_prepare(shell, env, command, results):
    shell.run(command, *PREPARE, env=env)
    assert shell.record()["results"] == results


@pytest.mark.parametrize("how", ["kill", "loss"])
@pytest.mark.parametrize(
    ("command", "results"), [("true", None), (PREPARE[1].replace("1", "2"), {"by": 2})]
)
def test_prepares_results_are_told_apart_without_the_wrapper(shell, how, command, results):
    assert ended_by(how, shell, f"{command}; touch up; sleep 60", *PREPARE)["results"] == results


def test_a_linked_folder_is_kept_and_a_loop_is_no_loss(shell):
    command = "mkdir out real; echo w >real/w; ln -s ../real out/a; ln -s a out/b; ln -s . out/loop"
    summary = shell.run(command, *store_flags(shell)).summary
    assert stored_artifacts(shell) == {"out/a/w": b"w\n", "out/b/w": b"w\n"}
    assert summary["uploaded_artifact"]
    assert "out/loop" in summary["warnings"][0]


@pytest.mark.parametrize("target", ["..", "../.."])
def test_a_link_to_a_parent_leaves_the_artifact_incomplete(shell, target):
    summary = shell.run(
        f"mkdir out; touch out/a; ln -s {target} out/up", *store_flags(shell)
    ).summary
    assert stored_artifacts(shell) == {"out/a": b""}
    assert (summary["uploaded_artifact"], summary["undelivered"]) == (False, ["artifacts/"])
    assert "out/up" in summary["warnings"][0]
    assert shell("upload", "last", "--to", f"file://{shell.root}/other").code == 0
    assert not shell.record()["uploaded_artifact"]


def test_an_incomplete_artifact_fails_a_run_whose_upload_is_required(shell):
    script = "mkdir out; touch out/a; ln -s .. out/up"
    assert shell.run(script, *store_flags(shell), "--require-upload").code == 75


def test_folders_that_all_link_to_each_other_are_walked_in_bounded_time(tmp_path):
    for one in range(12):
        (tmp_path / str(one)).mkdir()
        (tmp_path / f"{one}/file").touch()
        for other in range(12):
            (tmp_path / f"{one}/to-{other}").symlink_to(f"../{other}")
    (tmp_path / "root").symlink_to("/")
    omissions = []
    files = set(files_below(tmp_path, omissions.append))
    assert {tmp_path / f"{one}/file" for one in range(12)} <= files
    assert len(files) < 2000
    assert str(tmp_path / "root") in [each.path for each in omissions if each.is_a_loss]


WRITE_OWN = """echo '{"own": 1}' >output.json"""


@pytest.mark.parametrize("how", ["cancel", "kill"])
def test_the_workloads_output_json_is_the_results_if_there_are_no_others(shell, how):
    record = ended_by(how, shell, f"{WRITE_OWN}; touch up; sleep 60")
    assert record["results"] == {"own": 1}
    assert json.loads((shell.dir / "output.json").read_text())["run_id"] == record["run_id"]
    assert sorted(os.listdir(shell.dir)) == ["output.json", "up"]


def test_beside_other_results_it_is_an_artifact_that_takes_no_others_place(shell):
    flags = ("--artifact-path", "model", "--upload-cloud-storage-uri", f"file://{shell.root}/ray")
    command = f"{WRITE_OWN}; echo {{}} >$TEST_OUTPUT_JSON; echo weights >model"
    summary = shell.run(command, *flags, env={"USER_GENERATED_ARTIFACT": "it"}).summary
    kept = shell.folder(summary) / "artifacts/working-dir/output.json"
    assert (json.loads(kept.read_text()), shell.record()["results"]) == ({"own": 1}, {})
    assert (shell.root / "ray/it").read_text() == "weights\n"


@pytest.mark.parametrize("how", ["cancel", "kill"])
def test_an_output_json_from_before_the_run_is_kept_and_is_not_the_results(shell, how):
    content = '{"note": "it has \\"prepare_return_codes\\"", "prepare_return_codes": 1}'
    (shell.dir / "output.json").write_text(content)
    record = ended_by(how, shell, "cp output.json read; touch up; sleep 60")
    kept = shell.dir / f"output.{record['run_id']}.json"
    assert kept.read_text() == (shell.dir / "read").read_text() == content
    assert (record["results"], str(kept) in record["warnings"][0]) == (None, True)


TOKEN = "made-up-Zx81QmPl0a"
WITH_TOKEN = {"env": {"API_TOKEN": TOKEN}}


def test_an_output_json_whose_copy_is_masked_stays_beside_the_summary(shell):
    summary = shell.run("""echo '{"a": "'$API_TOKEN'"}' >output.json""", **WITH_TOKEN).summary
    assert shell.record()["results"] == {"a": "***"}
    assert TOKEN in (shell.dir / f"output.{summary['run_id']}.json").read_text()


def test_text_and_names_are_masked_in_the_copy_only(shell):
    command = "mkdir out; echo a=$API_TOKEN >out/a; echo 1 >out/$API_TOKEN; echo 2 >'out/***'"
    summary = shell.run(command, *store_flags(shell), **WITH_TOKEN).summary
    assert stored_artifacts(shell) == {"out/a": b"a=***\n", "out/***": b"2\n", "out/***.2": b"1\n"}
    assert summary["uploaded_artifact"]
    assert (shell.dir / "out/a").read_text() == f"a={TOKEN}\n"
    assert not [path for path in shell.folder(summary).iterdir() if "secrets" in path.name]


def require_archivers(script):
    for program in ("zip", "zstd"):
        if re.search(rf"\bp?{program} ", script):
            require_program(program)


@pytest.mark.parametrize(
    "making",
    [
        "printf '\\0%s' $API_TOKEN >out/bad",
        "gzip <plain >out/bad",
        "gzip <plain | head -c -8 >out/bad",
        "gzip plain; tar czf out/bad plain.gz",
        "python -m zipfile -c out/bad plain",
        "python -m tarfile -c a.tar.xz plain; mv a.tar.xz out/bad",
        "python -m tarfile -c a.tar.bz2 plain; mv a.tar.bz2 out/bad",
        "zstd <plain >out/bad",
        "zstd --long=31 <plain | head -c -4 >out/bad",
        "(seq 999999 | zstd; zstd <plain) >out/bad",
        "pzstd <plain >out/bad",
        "seq 999999 >first; gzip plain; tar --zstd -cf out/bad first plain.gz",
        "python -m zipfile -c a.zip plain; zstd <a.zip >out/bad",
        "iconv -t utf-16 plain >out/bad",
        "seq 9 >first; zip -P password a.zip first; zip a.zip plain; mv a.zip out/bad",
        "seq 99 >first; zip a.zip first plain; printf X | dd of=a.zip bs=1 seek=30 conv=notrunc;"
        " mv a.zip out/bad",
        "zip - plain | head -c -30 >out/bad",
        "seq 9 >first; zip a.zip plain; zip b.zip first; cat a.zip b.zip >out/bad",
        "mkdir app; mv plain app/__main__.py; python -m zipapp -c -p python -o out/bad app",
        "mkdir in; gzip <plain >in/a.gz; tar cz in | head -c -8 >out/bad",
        "seq 9 >first; gzip plain; (tar c first; tar c plain.gz) >out/bad",
        "(seq 9 | gzip; echo interrupted; gzip <plain) >out/bad",
    ],
)
def test_a_file_that_cannot_be_masked_is_held_back(shell, making):
    require_archivers(making)
    # Text around the secret that is as regular as this makes every format encode it.
    text = "(seq 999; echo $API_TOKEN; seq 999 | tr 0-9 a-j) >plain"
    script = f"mkdir out; seq 999 | gzip >out/good; {text}; {making}"
    summary = shell.run(script, *store_flags(shell), **WITH_TOKEN).summary
    assert list(stored_artifacts(shell)) == ["out/good"]
    assert not summary["uploaded_artifact"]
    assert "out/bad" in summary["warnings"][0]


@pytest.mark.parametrize(
    "making",
    [
        "tar -c a | zstd >it",
        "gzip <a | head -c 9999 >it",
        "gzip <a | head -c 9999 >cut.gz; tar czf it cut.gz",
        "zip -q -P password a.zip a; mv a.zip it",
        "zip -q - a | cat >it",
        "mkdir app; mv a app/__main__.py; python -m zipapp -c -p python -o it app",
        "iconv -t utf-16 a >it",
        "iconv -t utf-16 a | head -c 9999 | gzip >it",
        "echo BZh is how bzip2 begins >it",
        "printf '%263s\\n' mustard >it",
    ],
)
def test_a_searched_file_without_a_secret_is_copied_whole(tmp_path, making):
    require_archivers(making)
    subprocess.run(["sh", "-ec", f"seq 999999 >a; {making}"], cwd=tmp_path, check=True)
    assert not copy_masked(tmp_path / "it", tmp_path / "b", Masker([TOKEN]), no_deadline)
    assert (tmp_path / "b").read_bytes() == (tmp_path / "it").read_bytes()


def test_an_archive_is_held_back_where_python_cannot_unpack_it(tmp_path, monkeypatch):
    (tmp_path / "a").write_bytes(lzma.compress(f"{TOKEN}\n".encode() * 99))
    monkeypatch.setitem(sys.modules, "lzma", None)  # Python may be built without it.
    with pytest.raises(Unmaskable, match="lzma"):
        copy_masked(tmp_path / "a", tmp_path / "b", Masker([TOKEN]), no_deadline)
    assert not (tmp_path / "b").exists()


@pytest.mark.parametrize("before_the_seam", [1, len(TOKEN) - 1])
def test_a_secret_across_two_chunks_is_masked(tmp_path, before_the_seam):
    filler = b"x" * ((1 << 20) - before_the_seam)
    (tmp_path / "a").write_bytes(filler + TOKEN.encode())
    assert copy_masked(tmp_path / "a", tmp_path / "b", Masker([TOKEN]), no_deadline)
    assert (tmp_path / "b").read_bytes() == filler + b"***"


def test_bytes_that_only_look_like_a_password_are_no_secret(tmp_path):
    (tmp_path / "a").write_bytes(content := b"\0\xff://\x81:\x93\x94@\0")
    assert not copy_masked(tmp_path / "a", tmp_path / "b", Masker([TOKEN]), no_deadline)
    assert (tmp_path / "b").read_bytes() == content
