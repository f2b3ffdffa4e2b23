"""A run's page, for the server and for the report."""

import contextlib
import os
import shlex
from collections import defaultdict
from typing import Annotated
from urllib.parse import quote

from pydantic import AfterValidator, BaseModel

from job_wrapper.analysis.comparison import Comparison
from job_wrapper.analysis.runs import Run
from job_wrapper.history import find_run, judge_run
from job_wrapper.record.home import home
from job_wrapper.record.parts import Samples
from job_wrapper.record.run import RunRecord
from job_wrapper.reporting.diagnosis import diagnose
from job_wrapper.web.charts import USE_KEYS, RatioAxis, use_charts
from job_wrapper.web.logs import read_around, read_log
from job_wrapper.web.pages import Ordinal, Pages, Search, View
from job_wrapper.web.records import Problem, comparison_of, known_run, list_files, record_of
from job_wrapper.web.source import DataSource

_MOST_FILES = 200


class RunQuery(BaseModel):
    against: Annotated[str, AfterValidator(str.strip)] = ""  # the run to compare with
    search: Search = ""  # in the log
    line: Ordinal | None = None  # the first line of the log to show
    at: Ordinal | None = None  # the line to show among its neighbours
    file: Search = ""  # a part of the names of the files to list


def run_page(pages: Pages, run_id: str, asked: RunQuery) -> View:
    source, index = pages.source, pages.source.index
    run = known_run(index, run_id)
    title, fetch = f"{run.name}: {run.title}", pages.fetch(run)
    fetch_fault = fetch and fetch.fault
    # The report cannot look again, so it shows no fetch as under way or to be tried again.
    fetch = fetch if pages.is_live else None
    # This is noted first, so that a fetch which ends while we read gets another look.
    is_fetching = bool(fetch and fetch.is_under_way)
    try:
        record = record_of(source, run, fetch)
    except Problem as problem:
        if not fetch or problem.status == 404:
            raise
        return pages.view(title, "run_to_come.html", run=run, fault=fetch.fault)

    comparison, comparison_problem = _comparison(pages, run, record, asked.against)
    if asked.at:
        log = read_around(record.folder, asked.at, asked.search, pages.most_log_lines)
    else:
        log = read_log(record.folder, asked.search, asked.line, pages.most_log_lines)
    starter = record.context.parent or record.context.triggered_by
    return pages.view(
        title,
        "run.html",
        record=record,
        run=run,
        asked=asked,
        fetch=fetch,
        fetch_fault=fetch_fault,
        is_fetching=is_fetching,
        starter=starter and find_run(index, starter),
        diagnosis=diagnose(record, reads_log=not run.passed),
        # A command finds a run's id only in the state folder that it is told of.
        environment=""
        if index.state == home() or record.provenance
        else f"JOB_WRAPPER_HOME={shlex.quote(str(index.state))} ",
        findings=judge_run(index, run),
        charts=use_charts(_samples_to_chart(source, record)),
        comparison=comparison,
        comparison_problem=comparison_problem,
        scale=record.paired and RatioAxis.of(record.paired),
        log=log,
        files=list_files(source, run, fetch, asked.file, _MOST_FILES),
        to_file=lambda name: f"{pages.to_run(run_id)}/files/{quote(os.fsencode(name))}",
    )


def _comparison(
    pages: Pages, run: Run, record: RunRecord, against: str
) -> tuple[Comparison | None, Problem | None]:
    """The rest of the page does not wait for the other run's record."""
    if not (run.outcome and run.kind == "test"):
        return None, None
    try:
        return comparison_of(pages.source, record, against), None
    except Problem as problem:
        if problem.status == 404:
            raise
        return None, problem


def _samples_to_chart(source: DataSource, record: RunRecord) -> list[Samples]:
    """A staged test samples nothing itself, so its stages' samples are put end to end."""
    if own := record.samples_of(USE_KEYS):
        return own
    joined: dict[tuple[str, str | None], list[tuple[float, float]]] = defaultdict(list)
    for stage in record.stages:
        run = find_run(source.index, stage.run_id or "")
        if run and run.parent == record.run_id and source.index.folder(run.run_id).is_run:
            with contextlib.suppress(Problem):  # the stage's run was pruned a moment ago
                for each in record_of(source, run).samples_of(USE_KEYS):
                    joined[each.metric, each.instance] += each.points
    return [Samples(*key, sorted(points)) for key, points in joined.items()]
