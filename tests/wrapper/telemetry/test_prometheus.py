"""Queries go to a real Prometheus; faults come from a scripted HTTP server."""

import base64
import json
import os
import subprocess
import sys
import threading
import time
from collections import Counter
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest

from job_wrapper.record.machine_metrics import KEYS
from job_wrapper.wrapper.telemetry.prometheus import query_metrics
from job_wrapper.wrapper.telemetry.ray_cluster import failed_check, find_prometheus
from support.machine import free_port
from support.prometheus import prometheus_with

START = 1_700_000_000
END = START + 100
DAYS_BEFORE = END - 4 * 86_400
MIB = 2**20
NOTHING = dict.fromkeys(KEYS)
EMPTY = {key: [] for key in KEYS}
EMPTY_REPLY = b'{"status": "success", "data": {"resultType": "matrix", "result": []}}'
STEADY = {
    'ray_node_cpu_utilization{ip="a"}': 50,
    'ray_node_cpu_count{ip="a"}': 8,
    'ray_node_gpus_utilization{ip="a"}': 25,
    'ray_node_gpus_available{ip="a"}': 1,
    'ray_node_disk_usage{ip="a"}': 30,
    'ray_node_disk_free{ip="a"}': 70,
    'ray_node_mem_used{ip="a"}': 1,
    'ray_node_mem_used_host{ip="a"}': 11,
    'ray_node_mem_used{ip="older"}': 12,
    'ray_node_mem_total{ip="a"}': 2,
    'ray_node_mem_total_host{ip="a"}': 21,
    'ray_node_mem_total{ip="older"}': 22,
    'ray_node_gram_used{ip="a"}': 2,
    'ray_node_gram_available{ip="a"}': 6,
    'ray_node_network_receive_speed{ip="a"}': 41,
    'ray_node_network_send_speed{ip="a"}': 42,
    "ray_cluster_active_nodes": 3,
    "ray_cluster_failed_nodes": 4,
    "ray_cluster_pending_nodes": 5,
    'ray_node_manager_unexpected_worker_failure_total{Type="t",Name="n",ip="a"}': 6,
    'ray_spill_manager_objects_bytes{State="Spilled"}': 900,
    'ray_spill_manager_objects_bytes{State="Restored"}': 7,
    'ray_object_store_memory{Location="MMAP_SHM"}': 90,
    'ray_object_store_memory{Location="SPILLED"}': 60,
    'ray_resources{Name="object_store_memory",State="USED"}': 80,
    'ray_resources{Name="object_store_memory",State="AVAILABLE"}': 20,
    'ray_resources{Name="CPU",State="USED"}': 8,
}
SESSION = 'session_"ours"'
SHARED_AT = END + 1000
ONLY_OTHER_AT = END + 2000


def in_session(name, session):
    metric, _, labels = name.removesuffix("}").partition("{")
    return f"{metric}{{SessionName={json.dumps(session)}{labels and ','}{labels}}}"


HISTORY = {
    **{name: [(START - 10, number)] for name, number in STEADY.items()},
    'ray_node_cpu_count{ip="early"}': [(DAYS_BEFORE, 2)],
    'ray_memory_manager_worker_eviction_total{Type="Task",Name="train"}': [(END + 0.2, 1)],
    'ray_node_cpu_count{SessionName="other"}': [(ONLY_OTHER_AT, 1)],
    **{in_session(name, SESSION): [(SHARED_AT, number)] for name, number in STEADY.items()},
    **{in_session(name, "other"): [(SHARED_AT, number + 1)] for name, number in STEADY.items()},
}


def within(seconds):
    moment = time.monotonic() + seconds
    return lambda: moment


def query(url, start=START, end=END, env=None):
    return query_metrics(url, start, end, within(60), env or {})


def times(series):
    return [moment for moment, _ in series["values"]]


def last_numbers(metrics):
    return {key: sorted(float(s["values"][-1][1]) for s in metrics[key]) for key in metrics}


@pytest.fixture(scope="module")
def real(tmp_path_factory):
    with prometheus_with(HISTORY, tmp_path_factory.mktemp("real")) as url:
        yield url


class Request(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.requests.append(self)
        with suppress(ConnectionError):
            self.server.answer(self)

    def reply(self, body=EMPTY_REPLY, status=200, length=None):
        self.send_response(status)
        self.send_header("Content-Length", str(length or len(body)))
        self.end_headers()
        self.wfile.write(body)

    def log_message(self, *_):
        pass


class ScriptedServer(ThreadingHTTPServer):
    request_queue_size = 64

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Request)
        self.address = f"127.0.0.1:{self.server_port}"
        self.url = f"http://{self.address}"
        self.answer = Request.reply
        self.requests = []
        self.closing = threading.Event()

    def attempts_per_query(self):
        return set(Counter(request.path for request in self.requests).values())


@pytest.fixture
def server():
    with ScriptedServer() as scripted:
        threading.Thread(target=scripted.serve_forever, args=(0.01,), daemon=True).start()
        yield scripted
        scripted.closing.set()
        scripted.shutdown()


def hang(request):
    request.server.closing.wait()


def drip(request):
    request.reply(b" ", length=MIB)
    while not request.server.closing.wait(0.02):
        request.wfile.write(b" ")


@pytest.mark.parametrize(
    ("env", "expected"),
    [
        ({}, None),
        ({"RAY_PROMETHEUS_HOST": " "}, None),
        ({"RAY_ADDRESS": "auto"}, None),
        ({"RAY_JOB_CONFIG_JSON_ENV_VAR": "{}"}, "http://localhost:9090"),
        ({"RAY_JOB_CONFIG_JSON_ENV_VAR": "{}", "RAY_PROMETHEUS_HOST": "p:1/"}, "http://p:1"),
        ({"RAY_PROMETHEUS_HOST": "https://p/prefix/"}, "https://p/prefix"),
    ],
)
def test_the_address_comes_from_the_environment(env, expected):
    assert find_prometheus(env) == expected


def test_every_known_key_is_computed_as_ray_computes_it(real):
    metrics, problems = query(real, end=END + 1)

    assert problems == []
    assert tuple(metrics) == KEYS
    assert last_numbers(metrics) == {
        "cpu_utilization": [4],
        "cpu_count": [8],
        "gpu_utilization": [0.25],
        "gpu_count": [1],
        "disk_usage": [30],
        "disk_space": [100],
        "memory_usage": [11, 12],
        "total_memory": [21, 22],
        "gpu_memory_usage": [2 * MIB],
        "gpu_total_memory": [8 * MIB],
        "network_receive_speed": [41],
        "network_send_speed": [42],
        "cluster_active_nodes": [3],
        "cluster_failed_nodes": [4],
        "cluster_pending_nodes": [5],
        "worker_oom_kills": [1],
        "unexpected_worker_failures": [6],
        "spilled_bytes": [900],
        "object_store_util_percent": [150],
    }


def test_a_shared_server_gives_only_the_session_that_ray_names(real, tmp_path):
    (tmp_path / "ray.py").write_text(f"""
from types import SimpleNamespace
def init(**options): pass
def get_runtime_context(): return SimpleNamespace(get_session_name=lambda: {SESSION!r})
""")
    env = {"PATH": os.path.dirname(sys.executable), "PYTHONPATH": str(tmp_path)}

    metrics, problems = query(real, start=SHARED_AT, end=SHARED_AT, env=env)

    assert problems == []
    assert last_numbers(metrics) == last_numbers(query(real)[0])
    assert query(real, start=ONLY_OTHER_AT, end=ONLY_OTHER_AT, env=env) == (EMPTY, [])


def test_a_shared_server_gives_all_sessions_and_a_warning_if_ray_names_none(real, tmp_path):
    metrics, [problem] = query(real, start=SHARED_AT, end=SHARED_AT, env={"PATH": str(tmp_path)})

    assert last_numbers(metrics)["cpu_count"] == [8, 9]
    assert "holds 2 Ray sessions" in problem
    assert "python could not be run" in problem


def test_prometheus_own_explanation_is_passed_on(real, monkeypatch):
    monkeypatch.setattr("job_wrapper.wrapper.telemetry.prometheus._MAX_STEPS", 11_001)

    _, [problem] = query(real, start=END - 11_001 * 15)

    assert "HTTP 400 ('exceeded maximum resolution of 11,000 points" in problem


def test_series_are_unchanged_and_their_points_count_back_from_the_end(real):
    metrics, _ = query(real)

    assert metrics["cpu_count"] == [
        {
            "metric": {"__name__": "ray_node_cpu_count", "ip": "a"},
            "values": [[START + offset, "8"] for offset in (10, 25, 40, 55, 70, 85, 100)],
        }
    ]


def test_a_kill_in_the_last_moment_fails_the_check(real):
    env = {"RAYTEST_FAIL_ON_RAY_OOM_KILL": "1"}
    ended_before, _ = query(real, end=END)
    ended_after, _ = query(real, end=END + 0.4)

    assert failed_check(env, ended_before, within(60)) is None
    assert "Name='train'" in failed_check(env, ended_after, within(60))


@pytest.mark.parametrize("seconds", [0.1, 3, -5], ids=["instant", "short", "clock set back"])
def test_a_run_shorter_than_a_step_has_one_point(real, seconds):
    metrics, _ = query(real, start=END - seconds, end=END)

    assert times(metrics["cpu_count"][0]) == [END]


def test_a_run_of_days_stays_within_the_point_limit(real):
    metrics, problems = query(real, start=DAYS_BEFORE)

    assert problems == []
    late, early = metrics["cpu_count"]
    assert times(early)[:2] == [DAYS_BEFORE, DAYS_BEFORE + 32]
    assert times(late)[-1] == END


@pytest.mark.parametrize(("seconds", "step"), [(165_000, 15), (165_001, 16)])
def test_the_step_grows_only_when_it_must(real, seconds, step):
    metrics, problems = query(real, start=END - seconds)

    assert problems == []
    assert times(metrics["cpu_count"][0])[-2:] == [END - step, END]


def test_a_server_that_knows_nothing_gives_empty_lists(tmp_path):
    with prometheus_with({}, tmp_path) as url:
        assert query(url) == (EMPTY, [])


def test_a_refusal_is_one_problem_without_the_password_and_does_not_wait():
    address = f"127.0.0.1:{free_port()}"
    began = time.monotonic()

    metrics, problems = query(f"http://user:hunter2@{address}")

    assert time.monotonic() - began < 10
    assert metrics == NOTHING
    assert problems == [
        f"Prometheus at http://{address} gave no metrics: the connection was refused."
    ]


@pytest.mark.parametrize("answer", [hang, drip])
def test_the_deadline_holds_and_may_move(server, answer):
    server.answer = lambda request: (Request.reply if len(server.requests) == 1 else answer)(
        request
    )
    far = time.monotonic() + 100

    metrics, [problem] = query_metrics(
        server.url, START, END, lambda: 0 if len(server.requests) > len(KEYS) else far, {}
    )

    assert time.monotonic() < far - 80
    assert metrics == NOTHING
    assert problem.endswith("gave no metrics: the time for collecting them ran out.")


def test_a_silent_server_does_not_keep_the_process_alive(server):
    server.answer = hang
    script = f"""
import time
from job_wrapper.wrapper.telemetry.prometheus import query_metrics
deadline = time.monotonic() + 0.3
print(query_metrics({server.url!r}, 0, 1, lambda: deadline, {{}})[1])
"""
    assert b"ran out" in subprocess.check_output([sys.executable, "-c", script], timeout=20)


def test_nothing_is_sent_after_the_deadline(server):
    metrics, problems = query_metrics(server.url, START, END, lambda: 0, {})

    assert (metrics, len(problems), server.requests) == (NOTHING, 1, [])


@pytest.mark.parametrize(
    "fault",
    [
        pytest.param(lambda request: request.reply(status=503), id="unavailable"),
        pytest.param(lambda request: request.reply(status=429), id="throttled"),
        pytest.param(lambda request: None, id="dropped"),
        pytest.param(lambda request: request.reply(b'{"da', length=100), id="cut short"),
    ],
)
def test_a_transient_fault_is_retried(server, fault):
    def fail_once(request):
        attempt = [earlier.path for earlier in server.requests].count(request.path)
        return fault(request) if attempt == 1 else request.reply()

    server.answer = fail_once

    assert query(server.url) == (EMPTY, [])


@pytest.mark.parametrize(("status", "attempts"), [(302, 1), (401, 1), (500, 3)])
def test_a_lasting_fault_is_named(server, status, attempts):
    server.answer = lambda request: request.reply(status=status)

    assert query(server.url) == (
        NOTHING,
        [f"Prometheus at {server.url} gave no metrics: it answered HTTP {status}."],
    )
    assert server.attempts_per_query() == {attempts}


def test_an_endless_reply_costs_only_its_own_key(server):
    def answer(request):
        if "spill" not in request.path:
            request.reply()
            return
        request.reply(b" ", length=1024 * MIB)
        for _ in range(1024):
            request.wfile.write(b" " * MIB)

    server.answer = answer

    metrics, [problem] = query(server.url)

    assert metrics == {**EMPTY, "spilled_bytes": None}
    assert problem.endswith("gave nothing for spilled_bytes: the reply is larger than 32 MiB.")


@pytest.mark.parametrize(
    "body",
    [
        b"<html>Sign in</html>",
        b"\xff\xfe\xfd",
        pytest.param(b"[" * 100_000, id="deeply nested"),
        b"[]",
        b'{"status": "error"}',
        b'{"data": {"result": {}}}',
        b'{"data": {"result": [1, "2"]}}',
        b'{"data": {"result": [{"metric": {}, "value": [1, "2"]}]}}',
        b'{"data": {"result": [{"metric": {"a": 1}, "values": []}]}}',
        b'{"data": {"result": [{"metric": {}, "values": [[1, "many"]]}]}}',
        b'{"data": {"result": [{"metric": {}, "values": [[NaN, "2"]]}]}}',
    ],
)
def test_a_reply_of_the_wrong_shape_is_a_problem(server, body):
    server.answer = lambda request: request.reply(body)

    metrics, [problem] = query(server.url)

    assert metrics == NOTHING
    assert "the reply is not" in problem


def test_samples_that_are_not_finite_are_kept(server):
    result = [{"metric": {}, "values": [[1.5, "NaN"], [2, "+Inf"]]}]
    server.answer = lambda request: request.reply(json.dumps({"data": {"result": result}}).encode())

    assert query(server.url)[0]["cpu_count"] == result


def test_another_protocol_is_a_problem(server):
    server.answer = lambda request: request.wfile.write(b"-ERR unknown command\r\n")

    metrics, [problem] = query(server.url)

    assert metrics == NOTHING
    assert "not valid HTTP" in problem


def test_a_login_and_a_path_in_the_url_are_used_and_a_proxy_is_not(server, monkeypatch):
    monkeypatch.setenv("http_proxy", f"http://127.0.0.1:{free_port()}")
    for name in ("no_proxy", "NO_PROXY"):
        monkeypatch.delenv(name, raising=False)

    assert query(f"http://me:p%2Fw@{server.address}/prefix") == (EMPTY, [])

    request = server.requests[0]
    assert request.path.startswith("/prefix/api/v1/query_range?")
    assert request.headers["Authorization"] == f"Basic {base64.b64encode(b'me:p/w').decode()}"


@pytest.mark.parametrize(
    ("headers", "expected"),
    [
        ({"Authorization": "Bearer t"}, ["Bearer t"]),
        ([["authorization", "a"], ["authorization", "b"]], ["a", "b"]),
    ],
)
def test_both_forms_of_rays_headers_are_sent_and_win_over_a_login(server, headers, expected):
    query(f"http://me:pw@{server.address}", env={"RAY_PROMETHEUS_HEADERS": json.dumps(headers)})

    assert server.requests[0].headers.get_all("Authorization") == expected


@pytest.mark.parametrize(
    "headers", ["hunter2", '["hunter2"]', '{"A": 1}', '{"A": "hunter2\\n"}', '{"": "hunter2"}']
)
def test_bad_headers_are_refused_without_being_quoted(server, headers):
    metrics, [problem] = query(server.url, env={"RAY_PROMETHEUS_HEADERS": headers})

    assert (metrics, server.requests) == (NOTHING, [])
    assert "RAY_PROMETHEUS_HEADERS must be JSON" in problem
    assert "hunter2" not in problem


@pytest.mark.parametrize(
    "template",
    [
        "ftp://me:hunter2@{}",
        "http://me:hunter2@{}x",
        "http://me:hunter2@[{}",
        "http://me:hunter2@",
        "http://{0}/hunter2@{0}",
    ],
)
def test_a_bad_address_is_refused_without_being_quoted(server, template):
    metrics, [problem] = query(template.format(server.address))

    assert (metrics, server.requests) == (NOTHING, [])
    assert "its address is not like" in problem
    assert "hunter2" not in problem


def test_a_plain_run_loads_no_http_client():
    script = "import sys, job_wrapper.wrapper.job; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()

    assert not {"http.client", "ssl"} & set(loaded)
