"""Results over time: an index of the run folders, and its queries. docs/history.md has the rules.

Any thread or process may use an `Index`. A query never refreshes it. What a query returns is made
of plain dataclasses, whose text comes from records and is not escaped.
"""

from job_wrapper.history.baselines import judge_run
from job_wrapper.history.index import Index
from job_wrapper.history.notes import notes_of
from job_wrapper.history.overview import Overview, find_test, list_tests
from job_wrapper.history.queries import (
    Filter,
    Page,
    count_runs,
    export_runs,
    find_run,
    last_good_before,
    line_named,
    list_runs,
    states_of,
)
from job_wrapper.history.sync import ask_history, copy_records, read_store
from job_wrapper.history.trends import metric_series

__all__ = [
    "Filter",
    "Index",
    "Overview",
    "Page",
    "ask_history",
    "copy_records",
    "count_runs",
    "export_runs",
    "find_run",
    "find_test",
    "judge_run",
    "last_good_before",
    "line_named",
    "list_runs",
    "list_tests",
    "metric_series",
    "notes_of",
    "read_store",
    "states_of",
]
