"""What every page has in common, in the server and in the report: templates, links and sizes."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any, Generic, TypeVar
from urllib.parse import quote, urlencode

import jinja2
from markupsafe import Markup
from pydantic import AfterValidator, Field

from job_wrapper.analysis.runs import Run
from job_wrapper.history.versions import TestComparison
from job_wrapper.record.text import printable
from job_wrapper.reporting.bisect_command import bisect_regression
from job_wrapper.web import charts, wording
from job_wrapper.web.actions import Actions
from job_wrapper.web.fetching import Fetch
from job_wrapper.web.logs import split_at_matches
from job_wrapper.web.per_test import FOR_A_PAGE, PerTest
from job_wrapper.web.releases import Releases
from job_wrapper.web.source import DataSource

Item = TypeVar("Item")
# These are the kinds of value in a page's address.
Search = Annotated[str, Field(max_length=200)]
Ref = Annotated[Search, AfterValidator(str.strip)]
Ordinal = Annotated[int, Field(ge=1)]

STATIC = Path(__file__).with_name("static")


def _safe_to_show(value: Any) -> Any:
    return printable(value) if type(value) is str else "" if value is None else value


TEMPLATES = jinja2.Environment(
    loader=jinja2.PackageLoader("job_wrapper.web"),
    autoescape=True,
    auto_reload=False,
    finalize=_safe_to_show,
    trim_blocks=True,
    lstrip_blocks=True,
)
TEMPLATES.filters |= {
    each.__name__: each for each in (*wording.FILTERS, split_at_matches, bisect_regression)
}
TEMPLATES.globals |= {"frame": charts, "meanings": wording.MEANINGS}


@dataclass(frozen=True)
class View:
    title: str
    html: Markup


@dataclass(frozen=True)
class Sheet(Generic[Item]):
    """One page of a long list."""

    rows: Sequence[Item]
    number: int
    count: int
    total: int

    @classmethod
    def of(cls, rows: Sequence[Item], number: int, size: int) -> "Sheet[Item]":
        count = max(1, math.ceil(len(rows) / size))
        number = min(number, count)
        return cls(rows[(number - 1) * size : number * size], number, count, len(rows))


class Pages:
    """The links and sizes of the server's pages. The report has its own."""

    is_live = True
    patience = FOR_A_PAGE
    most_tests = 100
    most_log_lines = 300

    def __init__(self, source: DataSource, actions: Actions | None = None) -> None:
        self.source, self.actions = source, actions
        self.releases = Releases(source)
        self.comparisons: PerTest[TestComparison] = PerTest()

    def to_overview(self, **query: object) -> str:
        return _address("/", query)

    def to_test(self, name: str, **query: object) -> str:
        return _address("/test", {"name": name, **query})

    def to_compare(self, **query: object) -> str:
        return _address("/compare", query)

    def to_run(self, run_id: str, **query: object) -> str:
        return _address(f"/runs/{quote(printable(run_id), safe='')}", query)

    def fetch(self, run: Run) -> Fetch | None:
        return self.source.fetch(run)

    def view(self, title: str, template: str, **values: Any) -> View:
        return View(title, Markup(TEMPLATES.get_template(template).render(pages=self, **values)))


def _address(path: str, query: dict[str, object]) -> str:
    # An empty `environment` is one: that of results files.
    given = {key: value for key, value in query.items() if value is not None}
    given = {key: value for key, value in given.items() if value != "" or key == "environment"}
    return f"{path}?{urlencode(given, errors='replace')}" if given else path
