"""Knowing one of Ray's runs again, whichever source it came from.

Its summary has no id, so ours follows from the start line of its log, or else from the summary
itself. The whole log, its tail and the bare summary thus give one run three ids.
"""

import contextlib
import json
from typing import Any

from job_wrapper.history.index import Index
from job_wrapper.history.queries import storable

_NO_DATE, _ANY_DATE = "no date", "any date"


class Twins:
    """Ray gives times to the nanosecond, so runs of one test that agree in them are one run."""

    def __init__(self, index: Index) -> None:
        self._index = index
        self._names: set[str] = set()
        self._ids: dict[tuple[object, ...], str] = {}

    def find(self, summary: dict[str, Any]) -> str | None:
        """Another id of this run. Two with dates must also have ended at the same moment."""
        if summary["total_time_taken"] is None:
            return None
        self._load(summary["name"])
        dates = (_NO_DATE, summary["finished_at"]) if summary["started_at"] else (_ANY_DATE,)
        found = (self._ids.get(_key(summary, date)) for date in dates if date)
        return next((run_id for run_id in found if run_id not in (None, summary["run_id"])), None)

    def add(self, summary: dict[str, Any]) -> None:
        dates = (_ANY_DATE, summary["finished_at"]) if summary["started_at"] else (_NO_DATE,)
        for date in dates:
            self._ids[_key(summary, date)] = summary["run_id"]

    def _load(self, name: str) -> None:
        if name in self._names:
            return
        if not self._names:
            self._index.refresh()
        self._names.add(name)
        query = """
            SELECT summary FROM runs JOIN details USING (run_id)
            WHERE kind = 'test' AND name = ? AND ingested_from IS NOT NULL
        """
        with self._index.reading() as database:
            for (text,) in database.execute(query, [storable(name)]):
                if (summary := json.loads(text))["deadline_hit"] is None:  # ours say yes or no
                    with contextlib.suppress(TypeError):  # a damaged record may hold a list
                        self.add(summary)


def _key(summary: dict[str, Any], date: str | None) -> tuple[object, ...]:
    keys = "name", "return_code", "workload_time_taken", "total_time_taken"
    return date, *(summary[key] for key in keys)
