"""The results file and the artifact: kept as they are, and only if this run made them."""

import json
import os

import pytest

from job_wrapper.wrapper.workload_files import LARGEST_CHECKED_RESULTS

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
    [(b'{"a": 1', "is not valid JSON"), (b"", "is empty"), (b"[1]", "is not a JSON object")],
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
