import http.server
import json
import threading

import pytest

from job_wrapper import history
from job_wrapper.record.run import RunRecord
from job_wrapper.reporting.diagnosis import diagnose
from job_wrapper.runner import shared_history
from support.machine import free_port


def against_last_good(index, folder):
    index.refresh()
    excerpts = diagnose(RunRecord(folder), index=index, reads_log=False).excerpts
    return [line for _, text in excerpts for line in text.splitlines()]


def steady(record, count=5):
    return [record(results={"time": 10 + n % 2 / 10, "rows": n}) for n in range(count)]


def verdicts(index):
    index.refresh()
    return [point.verdict for point in history.metric_series(index, "reads", "time")[0].points]


def test_a_step_is_suspect_and_then_stays_regressed(index, record):
    steady(record)
    first, *_ = [record(results={"time": 15}) for _ in range(4)]
    assert verdicts(index) == [*["too_few_runs"] * 5, "suspect", *["regressed"] * 3]
    [point] = history.metric_series(index, "reads", "time", last=1)[0].points
    assert point.since == first.run_id
    assert history.judge_run(index, history.find_run(index, point.run_id)) == [point]


def test_the_command(shell, record):
    steady(record, 4)
    record(results={"time": 10})
    quiet = shell("regressions", "--json", "--check")
    assert (quiet.code, quiet.stdout) == (0, "")
    assert "too few runs" in quiet.stderr
    record(results={"time": 20, "rows": 999, "tput": float("nan")})
    loud = shell("regressions", "--json", "--check")
    [flag] = loud.objects
    keys = "test", "metric", "verdict", "value", "baseline"
    assert (loud.code, *map(flag.get, keys)) == (41, "reads", "time", "suspect", 20, 10)
    assert flag["times_worse"] == 2
    told = shell("regressions")
    assert told.code == 0
    assert "2.00x" in told.stdout
    assert "did you mean 'reads'" in shell("history", "raeds").stderr


def test_memory_is_described_by_the_range_that_is_comparable(index, record):
    for gibibytes in (22, 23.5, 45):
        record(memory={"total_bytes": gibibytes * 2**30})
    index.refresh()
    described = history.find_test(index, "reads").environments
    assert described == ["local, 11.3 GiB to 22.6 GiB", "local, 22.6 GiB to 45.3 GiB"]


@pytest.mark.parametrize(
    ("codes", "state"),
    [
        ([19], "unknown"),
        ([0, 19, 33, 15, 143], "passing"),
        ([0, 40], "failing"),
        ([40, 19, 42], "consistently_failing"),
        ([40, 41, 42, 19], "jailed"),
        ([40, 40, 40, 0], "passing"),
        ([0, 40, 0, 40, 0], "flaky"),
        ([40, 0, 40, *[0] * 10], "passing"),
        ([(40, 1), (40, 2), (40, 3)], "failing"),
        ([(40, 1), (0, 2)], "flaky"),
        ([(19, 1), (0, 2)], "passing"),
    ],
    ids=str,
)
def test_states(index, record, codes, state):
    for code, attempt in (each if isinstance(each, tuple) else (each, 1) for each in codes):
        record(code, attempt=attempt)
    assert shared_history.jailed_tests(["reads", "new"], None, print) == (
        {"reads"} if state == "jailed" else set()
    )
    assert history.find_test(index, "reads").state == state


OTHER_CPU = {"cpu": {"model": "other", "count": 64, "usable": 64}}
OUR_CPU = {"cpu": {"model": "ours", "count": 2, "usable": 2}}


def build(number, **more):
    return {"ci": {"build": str(number)}} | more


@pytest.mark.parametrize(
    ("runs", "state"),
    [
        ([(0, {}), *[(40, {"branch": "feature", "pull_request": "7"})] * 3], "passing"),
        ([(40, {"branch": "main"}), (0, {"branch": "old"})], "failing"),
        ([(40, {}), (0, {"branch": "main", "default_branch": "main"})], "passing"),
        ([(0, {}), (40, {"is_dirty": True})], "passing"),
        ([(40, {}), (0, {"test": {"is_smoke": True}})], "failing"),
        ([(0, {"test": {"is_smoke": True}})], "unknown"),
        ([(40, OUR_CPU), (0, OTHER_CPU)], "failing"),
        ([(40, OUR_CPU), (40, OTHER_CPU), (0, OUR_CPU), (0, OTHER_CPU)], "passing"),
        ([(40, {}), (0, OTHER_CPU)], "passing"),
        ([(40, build(1))] * 5, "failing"),
        ([(40, build(1)), (0, build(1))], "failing"),
        ([(40, build(1)), (0, build(1)), (0, build(1, attempt=2))], "flaky"),
        ([(40, build(1)), (19, build(1)), (0, build(1, attempt=2))], "failing"),
        ([(40, build(1)), (19, build(1, attempt=2))], "failing"),
        ([(0, {}), (None, {})], "unknown"),
    ],
    ids=str,
)
def test_a_state_is_of_one_branch_and_form_and_counts_builds(index, record, runs, state):
    for code, context in runs:
        record(code, **context)
    index.refresh()
    assert history.states_of(index, ["reads"]) == {"reads": state}


def test_a_change_of_state_is_posted_once(record):
    posts = []

    class Slack(http.server.BaseHTTPRequestHandler):
        def do_POST(self):
            posts.append(json.loads(self.rfile.read(int(self.headers["Content-Length"]))))
            self.send_response(200)
            self.end_headers()

    with http.server.HTTPServer(("127.0.0.1", 0), Slack) as server:
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        url = f"http://127.0.0.1:{server.server_port}/hook"
        said = [
            shared_history.index_result(record(code, name="<!a_b>").run_id, url)
            for code in (0, 0, 40, 19)
        ]
        on_a_branch = shared_history.index_result(record(40, branch="fix").run_id, url)
        server.shutdown()
    assert on_a_branch == "reads on fix is now failing."
    assert said == [None, None, "<!a_b> is now failing; it was passing.", None]
    assert [post["text"].splitlines()[:2] for post in posts] == [
        ["&lt;!a_b&gt; is now failing; it was passing.", "Owner: data"]
    ]
    told = shared_history.index_result(record(40).run_id, f"http://127.0.0.1:{free_port()}/secret")
    assert "The webhook was not told" in told
    assert "secret" not in told


def test_a_comparison(shell, index, record):
    def case(name, state="finished", **metrics):
        return {"name": name, "state": state, "metrics": metrics, "elapsed_seconds": 90}

    def test(image):
        return {"definition": {"kubernetes": {"image": image}}}

    assert against_last_good(index, record(40)) == []
    cases = [case("a", time=1, tput=90, errors=0), case("b", time=2), case("c", time=3)]
    good = record(cases=cases, git_commit="aaa", test=test("v1"))
    cases = [case("a", time=2, tput=30, errors=4), case("b", "interrupted")]
    bad = record(42, cases=cases, git_commit="bbb", test=test("v2"))
    assert against_last_good(index, bad)[:-1] == [
        "a.errors: worse, 0 -> 4",
        "a.tput: 3.00x worse, 90 -> 30",
        "a.time: 2.00x worse, 1 -> 2",
        "b: interrupted after at least 1m30s; it took 2s before",
        "c: not reached; it took 3s before",
        "commit: aaa -> bbb",
        "image: kubernetes.image: v1 -> v2",
    ]
    [compared] = shell("compare", good.run_id, "last", "--json").objects
    assert [each["ratio"] for each in compared["metrics"]] == [None, 1 / 3, 2, None, None]
