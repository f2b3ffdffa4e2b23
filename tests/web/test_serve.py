import json
import socket

import pytest

from support.machine import wait_for


def test_it_follows_the_state_folder_from_empty_on(shell, serve):
    server = serve()
    assert server.url.startswith("http://127.0.0.1:")
    assert "No runs yet" in server.get("/").text
    assert server.read("/healthz") == {"status": "ok", "faults": []}

    run_id = shell.run("--name", "reads", "echo hello").summary["run_id"]

    assert server.wait_for_run("reads", "passed")["run_id"] == run_id
    server.wait_for_page("/", 'data-key="reads"')
    assert server.get(f"/api/runs/{run_id}/comparison").status_code == 404
    assert "nothing to compare" in server.get(f"/runs/{run_id}").text


def test_it_follows_a_bucket_and_uploads_reruns_there(shell, serve, s3):
    bucket, agent = f"{s3.uri}/ci", s3.env | {"JOB_WRAPPER_HOME": shell.root / "agent"}
    (shell.dir / "release_tests.yaml").write_text("- {name: again, run: {script: 'true'}}")
    (shell.dir / "token").write_text("a-token-made-up-for-tests\n")
    server = serve(bucket, "--interval", "0.5", "--token-file", "token", env=s3.env)

    server.act("rerun", test="again")
    shell.run("--name", "reads", "--upload", bucket, "echo from the agent", env=agent)

    run_id = server.wait_for_run("reads", "passed")["run_id"]
    page = server.wait_for_page(f"/runs/{run_id}", "<span>from the agent</span>")
    assert f"job-wrapper rerun {bucket}/reads/{run_id}" in page
    rerun = server.wait_for_run("again", "passed")
    wait_for(lambda: f"ci/again/{rerun['run_id']}/verdict.json" in s3.names())


def test_a_bucket_that_cannot_be_read_is_said_so(serve, s3):
    server = serve("s3://no-such-bucket/ci", env=s3.env)

    wait_for(lambda: server.read("/healthz")["status"] == "degraded")
    assert "Runs may be missing" in server.get("/").text
    assert server.gauge("read_faults", source="bucket") == 1


def test_a_record_of_any_shape_still_has_its_pages(shell, serve, write_run):
    odd = [None, 7, "text", [1], {"a": [{}]}, -1e308, 10**400]
    keys = "name state metrics elapsed_seconds unparsed run_id seconds reused_from values metric"
    keys += " command ci test retry_of violations memory_bytes cores_in_use python_stack"
    run_ids = []
    for day, value in enumerate(odd):
        filled = dict.fromkeys(keys.split(), value)
        extremes = {"values": [[0, "1e308"], [1e308, "-1e308"], [2, "NaN"], [value, value]]}
        inside = {
            "cases": [filled, {}],
            "stages": [filled, {}],
            "context": filled,
            "verdict": filled,
            "snapshot": {"processes": [filled, {}]},
            "metrics": {"memory_usage": [filled, extremes], "cpu_utilization": [extremes]},
            "results": {"latency": value, "time": 1e308 / (day + 1), "tiny_time": 5e-324},
        }
        run_ids.append(write_run(shell.home, "inside", day, **inside))
        run_ids.append(write_run(shell.home, "whole", day, **dict.fromkeys(inside, value)))
    server = serve(shell.home, env={"JOB_WRAPPER_HOME": shell.root / "elsewhere"})

    paths = ["/", "/test?name=inside", "/test?name=whole", "/metrics", "/api/export.csv"]
    for path in [*paths, *(f"/runs/{run_id}" for run_id in run_ids)]:
        assert server.get(path).status_code == 200, server.process.so_far().stderr
    for run_id in run_ids:
        json.loads(server.get(f"/api/runs/{run_id}").text, parse_constant=pytest.fail)


@pytest.mark.parametrize(
    ("arguments", "token", "cause"),
    [
        (["absent"], "", "there is no folder absent"),
        (["."], "", "write file://"),
        (["--port", "70000"], "", "not a port"),
        (["--allow-host", "https://tests.example"], "", "leave out any scheme"),
        (["--backend", "local"], "", "need a token"),
        (["--token-file", "absent"], "", "cannot read the --token-file"),
        ([], "too-short", "must be 16 to"),
        (["--backend", "local"], "a-token-made-up-for-tests", "there is no release_tests.yaml"),
    ],
)
def test_bad_input_is_refused_before_it_listens(shell, arguments, token, cause):
    refused = shell("serve", "--port", 0, *arguments, env={"JOB_WRAPPER_SERVE_TOKEN": token})

    assert refused.code != 0
    assert cause in refused.stderr
    assert not (token and token in refused.stderr)


def test_a_port_in_use_is_refused(shell):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        refused = shell("serve", "--port", taken.getsockname()[1])

    assert (refused.code, "already in use" in refused.stderr) == (2, True)


def test_without_the_extra_only_the_report_works(shell):
    hidden = ["fastapi", "starlette", "uvicorn", "prometheus_client"]
    (shell.dir / "sitecustomize.py").write_text(
        f"import sys; sys.modules.update(dict.fromkeys({hidden}))"
    )
    without = {"PYTHONPATH": shell.dir}

    assert "pip install '.[serve]'" in shell("serve", "--port", 0, env=without).stderr
    assert shell("report", env=without).code == 0
    assert "No runs yet" in (shell.dir / "report.html").read_text()
