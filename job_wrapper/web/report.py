"""The dashboard as one file, with nothing to load."""

import base64
import hashlib
import re
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import partial

from markupsafe import Markup

from job_wrapper.analysis.runs import Run
from job_wrapper.history import find_run, last_good_before
from job_wrapper.record.summary import timestamp
from job_wrapper.web.compare_page import CompareQuery, compare_page
from job_wrapper.web.fetching import Fetch
from job_wrapper.web.overview_page import OverviewQuery, group_of, overview_page, rows_of
from job_wrapper.web.pages import STATIC, TEMPLATES, Pages, View
from job_wrapper.web.per_test import TO_THE_END
from job_wrapper.web.records import Problem
from job_wrapper.web.releases import Release, Row
from job_wrapper.web.run_page import RunQuery, run_page
from job_wrapper.web.source import DataSource
from job_wrapper.web.test_page import Detail, TestQuery, page_of_test

LARGEST = 8_000_000
_FRAME_BYTES = 50_000
_RUNS_A_TEST = 3
_FETCHING_SECONDS = 120
_LINK = re.compile(r' href="(#page-\w+)"')
_SHARE_OF_TESTS = 0.75  # of the room; the rest is for runs
_URGENT_WEIGHT = 4  # A test that needs a decision gets this many times the room of another.
_DETAILS = (
    Detail(),
    Detail(builds=30, charts=6, metrics=40, runs=10, past_steps=10),
    Detail(builds=20, charts=3, metrics=20, runs=5, past_steps=5),
    Detail(builds=20, charts=1, metrics=10, runs=3, past_steps=3),
    Detail(builds=20, charts=0, metrics=3, runs=1, past_steps=0),
)


class _ReportPages(Pages):
    is_live = False
    patience = TO_THE_END
    most_tests = 500
    most_log_lines = 100

    def __init__(self, source: DataSource) -> None:
        super().__init__(source)
        self._fetch_until = time.monotonic() + _FETCHING_SECONDS

    def fetch(self, run: Run) -> Fetch | None:
        """Fetch only runs that did not pass: each takes a round trip, and a log can be large."""
        is_wanted = not run.passed and time.monotonic() < self._fetch_until
        return super().fetch(run) if is_wanted else None

    def to_overview(self, **query: object) -> str:
        return _anchor("none") if any(query.values()) else "#overview"

    def to_compare(self, **query: object) -> str:
        return _anchor("none" if query.get("test") else "compare")

    def to_test(self, name: str, **query: object) -> str:
        return _anchor(f"test {name}")

    def to_run(self, run_id: str, **query: object) -> str:
        return _anchor(f"run {run_id}")


def build_report(source: DataSource, largest: int = LARGEST) -> bytes:
    """Every test gets a page. Then runs go in, the most urgent first, while there is room."""
    pages = _ReportPages(source)
    asked = OverviewQuery()
    while _size(overview := overview_page(pages, asked)) > largest / 4 and pages.most_tests > 1:
        pages.most_tests //= 2
    views = {pages.to_overview(): overview}
    release = pages.releases.release("", "", pages.patience)
    rows = rows_of(pages, release)[: pages.most_tests]
    _fetch_records(source, rows)
    room = largest - _FRAME_BYTES - _size(overview)
    for name, view in _pages_of_tests(pages, release, rows, room * _SHARE_OF_TESTS):
        views[pages.to_test(name)] = view
        room -= _size(view)
    wanted, left_out = list(dict(_by_urgency(pages, rows)).items()), 0
    for position, (link, render) in enumerate(wanted):
        try:
            view = render()
        except Problem:  # it was pruned a moment ago
            continue
        if (room := room - _size(view)) < 0:
            left_out = len(wanted) - position
            break
        views[link] = view
    style = "".join((STATIC / name).read_text() for name in ("dashboard.css", "run.css"))
    script = (STATIC / "charts.js").read_text()
    text = TEMPLATES.get_template("report.html").render(
        style=Markup(style),
        script=Markup(script),
        hashes={"style": _hash(style), "script": _hash(script)},
        views=views,
        left_out=left_out + sum(pages.to_test(row.name) not in views for row in rows),
        made_at=timestamp(time.time()),
        pages=pages,
    )
    # A record's own quotes are escaped, so only our links can match.
    return _LINK.sub(lambda link: link[0] if link[1] in views else "", text).encode()


def _pages_of_tests(
    pages: Pages, release: Release, rows: Sequence[Row], room: float
) -> Iterator[tuple[str, View]]:
    """Each page has as much detail as fits in its share of the room that is left."""
    weights = [1 if group_of(row) in ("passed", "uncounted") else _URGENT_WEIGHT for row in rows]
    level = 0
    for at, row in enumerate(rows):
        share = room * weights[at] / sum(weights[at:])
        # Neighbours are much alike, so the search starts near where the last one ended.
        level = max(0, level - 1)
        render = partial(page_of_test, pages, TestQuery(name=row.name), release)
        view = render(_DETAILS[level])
        while _size(view) > share and level + 1 < len(_DETAILS):
            view = render(_DETAILS[level := level + 1])
        if _size(view) <= room:
            room -= _size(view)
            yield row.name, view


def _fetch_records(source: DataSource, rows: Sequence[Row]) -> None:
    """The records come all at once, since a page that fetches its own run takes a second."""
    if source.fetcher:
        shown = [run_id for row in rows for run_id in _newest_runs(row)]
        runs = [run for run_id in shown if (run := find_run(source.index, run_id))]
        runs += filter(None, [last_good_before(source.index, run) for run in runs])
        source.fetcher.copy_records(runs, _FETCHING_SECONDS)


def _by_urgency(pages: Pages, rows: Sequence[Row]) -> Iterator[tuple[str, Callable[[], View]]]:
    def runs(ids: Iterable[str]) -> Iterator[tuple[str, Callable[[], View]]]:
        return ((pages.to_run(each), partial(run_page, pages, each, RunQuery())) for each in ids)

    troubled = [row for row in rows if group_of(row) != "passed"]
    yield from runs(row.answer.run.run_id for row in troubled if row.answer and row.answer.run)
    for test in filter(None, (row.recent for row in troubled)):
        notable = (test.last_failure, *test.regressions[:1], test.latest, test.failing_since)
        yield from runs(each.run_id for each in notable if each)
    yield pages.to_compare(), partial(compare_page, pages, CompareQuery())
    yield from runs(run.run_id for run in pages.source.ab_results())
    for place in range(_RUNS_A_TEST):
        yield from runs(run_id for row in rows for run_id in _newest_runs(row)[place : place + 1])


def _newest_runs(row: Row) -> list[str]:
    return [tick.run_id for tick in row.recent.strip[::-1][:_RUNS_A_TEST]] if row.recent else []


def _size(view: View) -> int:
    """The size includes the element that holds the view."""
    return len(view.html.encode()) + 100


def _hash(text: str) -> str:
    return base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()


def _anchor(key: str) -> str:
    return f"#page-{hashlib.sha256(key.encode(errors='replace')).hexdigest()[:12]}"
