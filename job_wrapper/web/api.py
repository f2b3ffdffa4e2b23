"""The JSON API. A route's docstring is its description in /openapi.json."""

import contextlib
import json
import re
from dataclasses import dataclass
from datetime import date
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Depends, Query, Response
from fastapi.responses import StreamingResponse
from fastapi.security import HTTPAuthorizationCredentials, HTTPBearer

from job_wrapper import history
from job_wrapper.analysis.comparison import Comparison
from job_wrapper.analysis.regressions import Finding, Series
from job_wrapper.analysis.release import Waiver
from job_wrapper.analysis.runs import STATUSES, Run, fields_of
from job_wrapper.analysis.states import State
from job_wrapper.history import Filter, Page
from job_wrapper.history.release import Group, Standing, standing_of
from job_wrapper.record.case import Case
from job_wrapper.record.metric import Metric
from job_wrapper.record.parts import Process, Samples, StageRecord
from job_wrapper.record.summary import Summary
from job_wrapper.reporting.diagnosis import diagnose
from job_wrapper.reporting.release import ReleaseReport, Setting
from job_wrapper.web.actions import (
    AcceptRequest,
    Actions,
    CancelRequest,
    EndWaiverRequest,
    Rerun,
    RerunRequest,
    WaiveRequest,
)
from job_wrapper.web.exports import csv_lines, json_lines
from job_wrapper.web.logs import LogPage, read_log
from job_wrapper.web.per_test import FOR_A_PAGE, TO_THE_END
from job_wrapper.web.records import (
    FileList,
    Problem,
    comparison_of,
    known_run,
    list_files,
    record_of,
    unknown_test,
    wait_for,
    whole_run,
)
from job_wrapper.web.releases import Releases
from job_wrapper.web.sign_in import is_token
from job_wrapper.web.source import DataSource

Limit = Annotated[int, Query(ge=1, le=1000)]
Cursor = Annotated[str | None, Query(description="The previous page's `next_cursor`")]
Line = Annotated[int | None, Query(ge=1, description="The number of the first line wanted")]
Search = Annotated[str, Query(max_length=200, description="Plain text, in any case")]
_TIME = r"([01]\d|2[0-3])(:[0-5]\d(:[0-5]\d(\.\d+)?)?)?|24(:00){0,2}"
_MOMENT = rf"^(\d\d\d\d-\d\d-\d\d)(T({_TIME})Z?)?$"
_Moment = Annotated[
    str | None,
    # Only described here: `_moment` checks it, and gives a better cause than the pattern would.
    Query(description="A date, or a time in UTC", json_schema_extra={"pattern": _MOMENT}),
]


@dataclass(frozen=True)
class TestPage:
    tests: list[Standing]
    next_cursor: str | None


@dataclass(frozen=True)
class Record:
    run: Run
    summary: Summary
    context: dict[str, Any]
    violations: list[str]
    cases: list[Case]
    stages: list[StageRecord]
    processes: list[Process]  # just before we stopped the run
    measurements: list[Metric]
    findings: list[Finding]
    rerun_command: str | None


@dataclass(frozen=True)
class Cancelled:
    run_ids: list[str]


@dataclass(frozen=True)
class Refused:
    detail: str


def as_json(value: Any, status: int = 200) -> Response:
    """The answer is ASCII, because a record's text need not be valid Unicode."""
    return Response(json.dumps(value, default=fields_of), status, media_type="application/json")


def _filter(
    name: str | None = None,
    status: Annotated[str | None, Query(pattern=f"^({'|'.join(STATUSES)})$")] = None,
    team: str | None = None,
    label: str | None = None,
    backend: str | None = None,
    since: _Moment = None,
    until: _Moment = None,
    kind: Literal["test", "stage", "bisect", "ab"] = "test",
) -> Filter:
    since, until = _moment("since", since), _moment("until", until)
    return Filter(name, status, team, label, backend, since=since, until=until, kind=kind)


def _moment(parameter: str, text: str | None) -> str | None:
    if text is None:
        return None
    try:
        if not (found := re.fullmatch(_MOMENT, text, re.ASCII)):
            raise ValueError("write 2024-05-31, or in UTC 2024-05-31T09:30:00Z")
        date.fromisoformat(found[1])
    except ValueError as error:
        raise Problem(422, f"{parameter}: {text[:40]!r} is no date or time: {error}") from None
    # Times are compared as text, where 10:00:00Z would come after 10:00:00.5Z.
    return text.removesuffix("Z")


Wanted = Annotated[Filter, Depends(_filter)]


def _router() -> APIRouter:
    return APIRouter(prefix="/api", responses={"4XX": {"model": Refused}})


def reading_routes(source: DataSource, releases: Releases) -> APIRouter:
    api, index = _router(), source.index

    @api.get("/release", response_model=dict[str, Any])
    def release(branch: str = "", ref: Annotated[str, Query(max_length=200)] = "") -> Response:
        """The overview's answer: by default, for the default branch's newest commit. It has the
        keys of the last line of `job-wrapper release --json`, and its other lines as `tests`."""
        found = releases.release(branch, ref.strip(), TO_THE_END)
        assert found.answer
        commit, line = found.answer.question.version.commit, found.branch.line
        if commit and not found.is_newest:  # A new run of an old commit must not change a branch.
            line = f"refs/commits/{commit[:10]}"
        setting = Setting(source.suite_flags, source.bucket, line, commit)
        *tests, answer = ReleaseReport(found.answer, setting).as_json()
        return as_json(answer | {"tests": tests})

    @api.get("/tests", response_model=TestPage)
    def tests(
        team: str | None = None,
        state: State | None = None,
        group: Group | None = None,
        limit: Limit = 100,
        cursor: Cursor = None,
    ) -> Response:
        """Where each test stands on the default branch, by name. `group=blocking` gives those that
        block the release, or will unless they pass at its commit. That none does is no proof that
        it can ship: /api/release says that."""
        standings = releases.release("", "", FOR_A_PAGE).regroup(source.tests)
        found = [
            test
            for test in sorted(standings, key=lambda test: test.name)
            if team in (None, test.team) and state in (None, test.state)
            if group in (None, test.group) and (cursor is None or test.name > cursor)
        ]
        return as_json(TestPage(found[:limit], found[limit - 1].name if found[limit:] else None))

    @api.get("/test", response_model=Standing)
    def test(name: str) -> Response:
        """Where one test stands."""
        standing = standing_of(index, known_test(name))
        return as_json(releases.release("", "", FOR_A_PAGE, only=name).regroup([standing])[0])

    @api.get("/series", response_model=list[Series])
    def series(
        name: str, metric: str | None = None, environment: str | None = None, last: Limit = 30
    ) -> Response:
        """A test's metrics in its last runs, each point with its baseline and verdict."""
        known_test(name)
        return as_json(
            history.metric_series(index, name, metric, environment=environment, last=last)
        )

    @api.get("/runs", response_model=Page)
    def runs(wanted: Wanted, limit: Limit = 100, cursor: Cursor = None) -> Response:
        """Runs, newest first."""
        return as_json(history.list_runs(index, wanted, limit, cursor))

    @api.get("/runs/{run_id}", response_model=Record)
    def run(run_id: str) -> Response:
        """One run's summary, context, cases, stages and metrics, with the findings on them."""
        with contextlib.suppress(Problem):  # The record is worth having without the snapshot.
            whole_run(source, run_id)
        record = record_of(source, run := known_run(index, run_id), waits=True)
        return as_json(
            Record(
                run=run,
                summary=record.summary,
                context=record.context.as_json(),
                violations=[each.message for each in record.verdict.violations],
                cases=record.cases,
                stages=record.stages,
                processes=list(record.snapshot.processes) if record.snapshot else [],
                measurements=record.metrics,
                findings=history.judge_run(index, run),
                rerun_command=dict(diagnose(record, reads_log=False).commands).get("Rerun"),
            )
        )

    @api.get("/runs/{run_id}/comparison", response_model=Comparison)
    def comparison(run_id: str, against: str | None = None) -> Response:
        """The run beside another: by default, the last pass before it."""
        record = record_of(source, known_run(index, run_id), waits=True)
        if not (found := comparison_of(source, record, against, waits=True)):
            raise Problem(404, "no earlier run of this test passed; name one with `against`")
        return as_json(found)

    @api.get("/runs/{run_id}/samples", response_model=list[Samples])
    def samples(run_id: str) -> Response:
        """CPU, memory and the rest over time."""
        return as_json(record_of(source, whole_run(source, run_id), waits=True).samples)

    @api.get("/runs/{run_id}/log", response_model=LogPage)
    def log(run_id: str, search: Search = "", line: Line = None, limit: Limit = 100) -> Response:
        """Lines of the log. With neither `search` nor `line`, its end."""
        folder = source.folder_of(whole_run(source, run_id))
        return as_json(read_log(folder, search, line, limit))

    @api.get("/runs/{run_id}/files", response_model=FileList)
    def files(run_id: str, search: Search = "", limit: Limit = 1000) -> Response:
        """The run's files and artifacts. Each is at /runs/{run_id}/files/{name}."""
        run = known_run(index, run_id)
        if fetch := source.fetch(run):
            wait_for(fetch)
            if fetch.fault:
                raise Problem(502, fetch.fault)
        return as_json(list_files(source, run, fetch, search, limit))

    @api.get("/export.jsonl", response_class=StreamingResponse)
    def export_json_lines(wanted: Wanted) -> Response:
        """Every matching run's summary and metrics, one object a line, newest first."""
        lines = json_lines(history.export_runs(index, wanted))
        return StreamingResponse(lines, media_type="application/x-ndjson")

    @api.get("/export.csv", response_class=StreamingResponse)
    def export_csv(wanted: Wanted, metric: Annotated[list[str] | None, Query()] = None) -> Response:
        """Every matching run as a row, newest first. Each `metric` adds a column."""
        lines = csv_lines(history.export_runs(index, wanted), metric or [])
        headers = {"Content-Disposition": 'attachment; filename="runs.csv"'}
        return StreamingResponse(lines, headers=headers, media_type="text/csv")

    def known_test(name: str) -> history.Overview:
        if not (found := history.find_test(index, name)):
            raise unknown_test(name)
        return found

    return api


def acting_routes(actions: Actions | None, token: str | None) -> APIRouter:
    api = _router()

    def permitted(
        given: Annotated[
            HTTPAuthorizationCredentials | None, Depends(HTTPBearer(auto_error=False))
        ],
    ) -> Actions:
        if not (actions and token):
            raise Problem(403, "this server is read-only, because it was started without a token")
        if not (given and is_token(given.credentials, token)):
            raise Problem(401, "the token is missing or wrong")
        return actions

    @api.get("/reruns", response_model=list[Rerun])
    def reruns() -> Response:
        """The latest rerun that this server started of each test."""
        return as_json(list(actions.reruns().values()) if actions else [])

    @api.post("/rerun", response_model=Rerun, status_code=202)
    def rerun(request: RerunRequest, allowed: Annotated[Actions, Depends(permitted)]) -> Response:
        """Run a test of the server's suite."""
        return as_json(allowed.rerun(request.test, request.smoke), 202)

    @api.post("/cancel", response_model=Cancelled, status_code=202)
    def cancel(request: CancelRequest, allowed: Annotated[Actions, Depends(permitted)]) -> Response:
        """Stop the runs on this machine of a test of the server's suite, or one of them."""
        return as_json(Cancelled(allowed.cancel(request.test, request.run_id)), 202)

    @api.post("/accept", response_model=list[dict[str, Any]], status_code=201)
    def accept(request: AcceptRequest, allowed: Annotated[Actions, Depends(permitted)]) -> Response:
        """Make a test's new level its baseline, as `job-wrapper accept` does."""
        return as_json(allowed.accept(request), 201)

    @api.post("/waive", response_model=Waiver, status_code=201)
    def waive(request: WaiveRequest, allowed: Annotated[Actions, Depends(permitted)]) -> Response:
        """Keep a test's known failure from blocking, as `job-wrapper waive` does."""
        return as_json(allowed.waive(request), 201)

    @api.post("/end-waiver", response_model=list[Waiver], status_code=201)
    def end_waiver(
        request: EndWaiverRequest, allowed: Annotated[Actions, Depends(permitted)]
    ) -> Response:
        """End a test's waivers now, or those for one branch."""
        return as_json(allowed.end_waivers(request), 201)

    return api
