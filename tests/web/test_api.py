import csv
import io
import json
import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families
from pydantic import TypeAdapter

from job_wrapper.analysis.comparison import Comparison
from job_wrapper.analysis.regressions import Series
from job_wrapper.history import Page
from job_wrapper.record.parts import Samples
from job_wrapper.web import api
from job_wrapper.web.api import Record
from job_wrapper.web.logs import LogPage
from support.machine import require_program

pytestmark = pytest.mark.xdist_group("dashboard")


def every_page(site, path, key, **query):
    page = site.read(path, **query)
    rest = page["next_cursor"] and every_page(
        site, path, key, **query | {"cursor": page["next_cursor"]}
    )
    return page[key] + (rest or [])


def test_each_test_has_its_standing(site, history):
    tests = every_page(site, "/api/tests", "tests", limit=2)

    assert [(test["name"], test["group"]) for test in tests] == [
        (history.hostile_name, "blocking"),
        ("broken", "blocking"),
        ("shaky", "doubtful"),
        ("slower", "blocking"),
        ("steady", "passing"),
        ("unlucky", "doubtful"),
    ]
    (blocker,) = site.read("/api/tests", group="blocking", team="core")["tests"]
    assert blocker == site.read("/api/test", name="broken")


def test_pages_of_runs_neither_skip_nor_repeat(site):
    runs = every_page(site, "/api/runs", "runs", limit=7)

    assert len(runs) == 31
    assert runs == site.read("/api/runs")["runs"]


@pytest.mark.parametrize(
    ("query", "count"),
    [
        ({"team": "data"}, 12),
        ({"status": "timeout"}, 1),
        ({"name": "steady", "since": "2023-11-24T22:13:20Z"}, 2),
        ({"name": "steady", "until": "2023-11-16"}, 2),
        ({"name": "' OR 1=1 --"}, 0),
    ],
)
def test_runs_are_filtered(site, query, count):
    assert len(site.read("/api/runs", **query)["runs"]) == count


def test_a_series_marks_where_the_regression_began(site):
    (series,) = site.read("/api/series", name="slower", metric="latency", last=3)

    assert [point["verdict"] for point in series["points"]] == ["ok", "suspect", "regressed"]


def test_a_run_has_its_record_comparison_samples_and_log(site, history):
    run = f"/api/runs/{history.broken}"

    assert site.read(run)["rerun_command"] == f"job-wrapper rerun {history.broken}"
    assert site.read(f"{run}/comparison")["metrics"][0]["times_worse"] == 4.55
    assert site.read(f"{run}/samples")[0]["points"][1] == [1001, 1 << 20]
    assert site.read(f"{run}/log", search="NEEDLE")["lines"] == [
        {"number": 1, "text": "the Needle"}
    ]
    assert site.get(f"/runs/{history.broken}/log.txt").text.startswith("the Needle\nstep 0\n")


def test_answers_have_the_shapes_that_openapi_gives(site, history):
    shapes = {
        "/api/tests": api.TestPage,
        "/api/series": list[Series],
        "/api/runs": Page,
        "/api/runs/{run_id}": Record,
        "/api/runs/{run_id}/comparison": Comparison,
        "/api/runs/{run_id}/samples": list[Samples],
        "/api/runs/{run_id}/log": LogPage,
    }
    described = site.read("/openapi.json")["paths"]

    assert {*shapes, "/api/rerun", "/api/cancel", "/healthz"} <= described.keys()
    for path, shape in shapes.items():
        answer = site.get(path.format(run_id=history.broken), params={"name": "slower"})
        adapter = TypeAdapter(shape)
        assert json.loads(adapter.dump_json(adapter.validate_json(answer.text))) == answer.json()
    assert site.get("/docs").status_code == site.get("/redoc").status_code == 404


@pytest.mark.parametrize(
    ("address", "status", "cause"),
    [
        ("/api/runs?limit=0", 422, "limit"),
        ("/api/runs?limit=1001", 422, "less than or equal to 1000"),
        pytest.param(f"/api/runs/any/log?search={'x' * 201}", 422, "200 characters", id="search"),
        ("/api/runs?since=yesterday", 422, "since"),
        ("/api/runs?since=2023-02-30", 422, "since: '2023-02-30' is no date"),
        ("/api/export.csv?until=2023-11-24T9:00", 422, "until: '2023-11-24T9:00' is no date"),
        ("/api/rerun", 405, "Not Allowed"),
        ("/api/runs?status=green", 422, "passed"),
        ("/api/runs/absent", 404, "no run 'absent'"),
        ("/api/runs/%00%ff/log", 404, "no run"),
        ("/api/series?name=absent", 404, "no test named 'absent'"),
        ("/?page=x", 422, "Page: "),
        pytest.param(f"/compare?before={'x' * 201}", 422, "Before: ", id="before"),
        ("/runs/any?at=0", 422, "At: "),
        ("/test", 422, "Name: "),
        ("/test?name=slower&last=1001", 422, "Last: "),
        ("/test?name=absent", 404, "No test named"),
    ],
)
def test_a_bad_request_is_told_its_cause(site, address, status, cause):
    response = site.get(address)

    assert (response.status_code, cause in response.text) == (status, True)
    assert ("allow" in response.headers) == (status == 405)


def test_the_export_has_every_run_with_its_metrics(site):
    runs = [json.loads(line) for line in site.get("/api/export.jsonl").text.splitlines()]

    assert len({run["run_id"] for run in runs}) == 31
    assert next(run for run in runs if run["name"] == "slower")["measurements"]["latency"] == 201


def test_no_cell_of_the_csv_is_a_formula(site, history):
    text = site.get("/api/export.csv", params={"metric": ["latency", " @x"]}).text
    rows = list(csv.DictReader(io.StringIO(text)))

    assert len(rows) == 31
    assert f"'{history.hostile_name}" in {row["name"] for row in rows}
    cells = [cell for row in rows for cell in (*row, *row.values())]
    assert not [cell for cell in cells if cell.lstrip().startswith(tuple("=+-@"))]
    assert next(row for row in rows if row["name"] == "slower")["latency"] == "201.0"


def test_prometheus_can_read_the_metrics(site, history):
    text = site.get("/metrics").text
    families = {family.name: family.samples for family in text_string_to_metric_families(text)}

    blocking = families["job_wrapper_test_blocking"]
    assert {each.labels["test"] for each in blocking if each.value} == {
        "broken",
        "slower",
        history.hostile_name,
    }
    assert sum(each.value for each in families["job_wrapper_recorded_runs"]) == 31
    subprocess.run(
        [require_program("promtool"), "check", "metrics"], input=text.encode(), check=True
    )
