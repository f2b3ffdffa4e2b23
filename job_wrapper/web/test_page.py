"""A test's page: what it means for the release, its metrics over time, and its runs."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, NamedTuple

from pydantic import BaseModel, Field

from job_wrapper.analysis.regressions import Finding, PastStep, times_worse
from job_wrapper.history import Filter, find_test, list_runs, metric_series, notes_of
from job_wrapper.history.notes import ACCEPTANCE, Note
from job_wrapper.history.trends import Trend, trend_of
from job_wrapper.record.metric_units import Direction
from job_wrapper.record.run import RUNNING
from job_wrapper.web.charts import TrendChart, trend_chart
from job_wrapper.web.pages import Ordinal, Pages, Ref, Search, Sheet, View
from job_wrapper.web.records import unknown_test
from job_wrapper.web.releases import Release, Row

RANGES = (20, 50, 100, 200, 1000)
# Each point is judged anew, so a range longer than the default one gets fewer charts a page.
_POINTS_A_PAGE = 600


class Detail(NamedTuple):
    """How much a page holds."""

    builds: int = 50
    charts: int = 12
    metrics: int = 100
    runs: int = 20
    past_steps: int = 50


class TestQuery(BaseModel):
    name: str
    branch: str = ""
    ref: Ref = ""
    last: Annotated[Ordinal, Field(le=max(RANGES))] = Detail().builds
    environment: str | None = None
    search: Search = ""
    page: Ordinal = 1
    cursor: str | None = None


@dataclass(frozen=True)
class MetricRow:
    """What a metric is now, and how that differs from before."""

    metric: str
    unit: str | None
    better: Direction | None
    values: list[float | None]  # in each build of the range; None where it was not recorded
    baseline: float | None
    verdict: str | None
    step: Finding | None  # the oldest that is open

    @property
    def value(self) -> float | None:
        return self.values[-1]

    @property
    def before(self) -> float | None:
        """Its baseline, or else its value in the last build before that recorded it."""
        earlier = (self.baseline, *reversed(self.values[:-1]))
        return next((each for each in earlier if each is not None), None)

    @property
    def is_constant(self) -> bool:
        return len(self.values) > 1 and len(set(self.values)) == 1 and not self.step

    def rank(self) -> tuple[int, float, str]:
        """Open steps come first, then what is no longer recorded, and last what is not judged."""
        if self.step:
            return 0, -(self.step.times_worse or math.inf), self.metric
        if self.value is None:
            return 1 if self.better else 3, 0, self.metric
        worse = times_worse(self.before, self.value, self.better) or 1
        return 2 if self.better else 3, -worse, self.metric


def page_of_test(pages: Pages, asked: TestQuery, release: Release, detail: Detail) -> View:
    name, search, environment = asked.name, asked.search, asked.environment
    index, line = pages.source.index, release.branch.line
    row = next((each for each in release.rows if each.name == name), None)
    recent = row.recent if row else find_test(index, name, line)
    # A test may have run only on another branch, or only for `ab`.
    ab_results = pages.source.ab_results(name)
    elsewhere = [] if recent else list_runs(index, Filter(name), 1).runs
    suite = pages.source.suite
    is_in_suite = suite and any(test.name == name for test in suite.tests)
    if not (row or recent or elsewhere or ab_results or is_in_suite):
        raise unknown_test(name)

    trend = trend_of(index, name, environment=environment, branch=line, last=detail.builds)
    rows = [r for r in (_metric_rows(trend) if trend else ()) if search.lower() in r.metric.lower()]
    varying = [each for each in rows if not each.is_constant]
    most = min(detail.charts, max(_POINTS_A_PAGE // len(trend.points), 1)) if trend else 0
    sheet = Sheet.of(rows if search else varying, asked.page, max(most, 1))
    charted = sheet.rows[:most]
    notes = notes_of(index, name, ACCEPTANCE)
    place = {"branch": line, "ref": "" if release.is_newest else release.ref}
    return pages.view(
        name,
        "test.html",
        name=name,
        release=release,
        row=row or Row(name, recent.team if recent else None, None, recent),
        elsewhere=elsewhere,
        versions=pages.releases.versions,
        place=place,
        asked=place | {"environment": environment, "search": search, "last": detail.builds},
        detail=detail,
        ranges=RANGES,
        trend=trend,
        varying=varying,
        constants=sorted((each for each in rows if each.is_constant), key=lambda row: row.metric),
        sheet=sheet,
        charts=_charts(pages, name, line, trend, charted) if trend and charted else [],
        past_steps=[
            (step, _acceptance_of(step, notes))
            for step in (trend.past_steps if trend else ())
            if search.lower() in step.metric.lower()
        ],
        ab_results=ab_results,
        runs=list_runs(index, Filter(name, line=line), detail.runs, asked.cursor),
        cursor=asked.cursor,
        is_running=bool(list_runs(index, Filter(name, RUNNING), 1).runs),
    )


def _metric_rows(trend: Trend) -> list[MetricRow]:
    """A metric has a row if a build of the range has it or a step is open. The worst are first."""
    steps = {step.metric: step for step in reversed(trend.open_steps)}
    known = {key: (step.unit, step.better) for key, step in steps.items()}
    known |= {key: (n.unit, n.better) for numbers in trend.numbers for key, n in numbers.items()}
    rows = []
    for metric, (unit, better) in known.items():
        values = [each[metric].value if metric in each else None for each in trend.numbers]
        found = steps.get(metric) or trend.findings.get(metric)
        baseline, verdict = (found.baseline, found.verdict) if found else (None, None)
        rows.append(MetricRow(metric, unit, better, values, baseline, verdict, steps.get(metric)))
    return sorted(rows, key=MetricRow.rank)


def _charts(
    pages: Pages, name: str, line: str, trend: Trend, rows: Sequence[MetricRow]
) -> list[tuple[MetricRow, TrendChart]]:
    found = metric_series(
        pages.source.index,
        name,
        environment=trend.environment,
        branch=line,
        last=len(trend.points),
        among={row.metric for row in rows},
    )
    series, tags = {each.metric: each for each in found}, pages.releases.versions.tags
    return [
        (row, chart)
        for row in rows
        if row.metric in series and (chart := trend_chart(series[row.metric], trend, tags))
    ]


def _acceptance_of(step: PastStep, notes: Sequence[Note]) -> Note | None:
    def names_it(note: Note) -> bool:
        accepted = note["steps"] if isinstance(note.get("steps"), list) else []
        firsts = [each.get("first_bad_run") for each in accepted if isinstance(each, dict)]
        is_its_run = note.get("run_id") == step.last.run_id or step.first.run_id in firsts
        return is_its_run and note.get("metric") in (None, step.metric)

    return next(filter(names_it, notes), None) if step.ending == "accepted" else None
