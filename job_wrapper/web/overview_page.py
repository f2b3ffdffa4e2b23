"""The front page: whether a version can ship, and which tests and metrics stand in its way."""

import collections
import itertools

from pydantic import BaseModel

from job_wrapper.analysis.regressions import Finding
from job_wrapper.web.pages import Ordinal, Pages, Ref, Search, Sheet, View
from job_wrapper.web.releases import Release, Row

GROUPS = ("blocking", "unproven", "excused", "passed", "uncounted")


class OverviewQuery(BaseModel):
    """A team, a search or `show` narrows the lists, and never the answer."""

    branch: str = ""
    ref: Ref = ""
    team: str = ""
    search: Search = ""
    show: str = ""
    page: Ordinal = 1


def overview_page(pages: Pages, asked: OverviewQuery) -> View:
    release = pages.releases.release(asked.branch, asked.ref, pages.patience)
    everything = rows_of(pages, release)
    rows = [
        row
        for row in everything
        if asked.team in ("", row.team) and asked.show in ("", *_words_for(row))
        if any(asked.search.lower() in (text or "").lower() for text in (row.name, row.team))
    ]
    sheet = Sheet.of(rows, asked.page, pages.most_tests)
    blocking = collections.Counter(row.team for row in everything if group_of(row) == "blocking")
    versions = pages.releases.versions
    return pages.view(
        "Release tests",
        "overview.html",
        release=release,
        place={"branch": asked.branch, "ref": asked.ref},
        narrowed={"team": asked.team, "search": asked.search, "show": asked.show},
        versions=versions,
        previous=release.version and versions.previous(release.version),
        counts=collections.Counter(word for row in release.rows for word in _words_for(row)),
        teams={name: blocking[name] for name in sorted({r.team for r in everything if r.team})},
        regressions=sorted(
            ((each, row) for row in rows for each in _open_regressions(row, release)),
            key=lambda pair: pair[0].rank(),
        ),
        sheet=sheet,
        sizes=collections.Counter(map(group_of, rows)),
        groups=[(group, list(some)) for group, some in itertools.groupby(sheet.rows, group_of)],
        ab_results=pages.source.ab_results(),
    )


def rows_of(pages: Pages, release: Release) -> list[Row]:
    """The most urgent first. Tests on record that do not count come last."""
    others = [
        Row(test.name, test.team, None, test)
        for test in (() if release.branch.line else pages.source.tests)
        if test.name not in release.expected
    ]
    counted = sorted(
        release.rows,
        key=lambda row: (GROUPS.index(group_of(row)), not row.team, row.team or "", row.name),
    )
    return counted + others


def group_of(row: Row) -> str:
    if not row.answer:
        return "uncounted"
    if row.answer.effect == "ready":
        return "passed" if row.answer.condition == "passed" else "excused"
    return "blocking" if row.answer.effect == "blocked" else "unproven"


def _words_for(row: Row) -> list[str]:
    return [row.answer.word, *["stale"] * row.is_stale] if row.answer else []


def _open_regressions(row: Row, release: Release) -> list[Finding]:
    """A test that has not run at the newest commit has not mended what was open before it."""
    if row.answer and row.answer.run:
        return row.answer.regressions
    return row.recent.regressions if row.recent and release.is_newest else []
