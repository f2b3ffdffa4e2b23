"""Giving each imported run a folder, once, however many sources tell of it.

A run's id follows from its content and its summary is written last, so an import that is killed
leaves whole runs only, and the next import adds the rest.
"""

import contextlib
import json
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from job_wrapper.errors import Refusal
from job_wrapper.history.importing.summaries import context_in, measured_in, verdict_in
from job_wrapper.history.index import Index
from job_wrapper.history.queries import storable
from job_wrapper.record.case import Case
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.metric import Measured
from job_wrapper.record.parts import SourceKind
from job_wrapper.record.run import RunRecord
from job_wrapper.record.summary import Outcome, Summary
from job_wrapper.store.remote import Transfers

# The kinds go from the source that says least about a run to the one that says most.
_KINDS: tuple[SourceKind, ...] = ("summary", "results", "log", "bucket", "folder")
_NO_DATE, _ANY_DATE = "no date", "any date"


@dataclass
class ImportedRun:
    kind: SourceKind
    source: str
    summary: Summary
    is_rays: bool = False  # a summary or log of Ray's, whose id we made up
    command: str | None = None
    results: Any = None
    cases: list[Case] = field(default_factory=list)
    measured: Measured = field(default_factory=Measured)  # what its results or its log gave
    log: Path | None = None
    original: RunFolder | None = None  # a run's folder, whose files are copied as they are


class Importer:
    def __init__(self, index: Index, transfers: Transfers, label: str | None = None) -> None:
        self._index, self._transfers, self._label = index, transfers, label
        self._duplicates = _RayDuplicates(index)

    def add(self, runs: Iterable[ImportedRun]) -> None:
        """If this is interrupted, the next refresh indexes what was written."""
        try:
            self._index.add(filter(None, map(self._admit, runs)))
        except OSError as error:
            raise Refusal(f"cannot put a run on record: {error}") from None

    def _admit(self, run: ImportedRun) -> RunRecord | None:
        """If the run is on record already, under any id, the source that says more stays."""
        folder = self._index.folder(run.summary.run_id)
        other_id = self._duplicates.other_id(run.summary) if run.is_rays else None
        duplicate = _on_record(self._index.folder(other_id)) if other_id else None
        if duplicate and duplicate.provenance and duplicate.provenance.is_whole_record:
            duplicate = None  # a copy of a run's folder has files that no log could give back
        if duplicate and not self._says_more(run, duplicate):
            self._transfers.known += 1
            return None
        held, record = _on_record(folder), None
        if held and not self._says_more(run, held):
            self._transfers.known += 1
        else:
            record = self._save(run, folder, held or duplicate)
        if run.is_rays:
            self._duplicates.add(run.summary)
        if duplicate:
            duplicate.folder.delete()
        return record

    def _says_more(self, run: ImportedRun, held: RunRecord) -> bool:
        if not (came := held.provenance):
            return False  # it was made on this machine
        offered = RunRecord(run.original, run.summary) if run.original else None
        is_judged = bool(run.summary.status or (offered and offered.stored_verdict))
        new = _completeness(run.kind, offered or run, is_judged), bool(self._label)
        return new > (
            _completeness(came.kind, held, bool(held.summary.status or held.stored_verdict)),
            bool(came.label),
        )

    def _save(self, run: ImportedRun, folder: RunFolder, former: RunRecord | None) -> RunRecord:
        earlier = former.provenance if former else None
        line = run.summary
        if run.original:
            folder.save_imported(run.original)
        elif run.kind == "summary" and earlier and earlier.kind != "summary":
            folder.save_imported(verdict=verdict_in(line))  # The rest is on record more fully.
        else:
            measured = measured_in(line, run.measured)
            folder.save_imported(
                log=run.log,
                context=context_in(line, run.command),
                results=run.results,
                cases=run.cases if run.kind == "log" or run.cases else None,
                measured=measured if measured.metrics or measured.unusable else None,
                verdict=verdict_in(line),
            )
        folder.save_provenance(run.kind, run.source, self._label, earlier)
        folder.save_summary(run.summary)
        self._transfers.updated += bool(earlier)
        self._transfers.added += not earlier
        return RunRecord(folder, run.summary)


def _on_record(folder: RunFolder) -> RunRecord | None:
    with contextlib.suppress(OSError, ValueError):
        return RunRecord(folder) if folder.is_run else None
    return None


def _completeness(
    kind: SourceKind, run: ImportedRun | RunRecord, is_judged: bool
) -> tuple[int, ...]:
    return (
        run.summary.outcome is not Outcome.LOST,
        run.summary.total_time_taken is not None,
        run.summary.started_at is not None,
        is_judged,
        _KINDS.index(kind),
        (run.results is not None) + (isinstance(run, RunRecord) and bool(run.stages)),
        len(run.cases) + sum(case.is_finished for case in run.cases),
    )


class _RayDuplicates:
    """Knows one of Ray's runs again, whichever source it came from.

    Its summary has no id, so ours follows from the start line of its log, or else from the summary
    itself: the whole log, its tail and the bare summary give one run three ids. But Ray gives times
    to the nanosecond, so runs of one test that agree in them are one run.
    """

    def __init__(self, index: Index) -> None:
        self._index = index
        self._names: set[str] = set()
        self._ids: dict[tuple[object, ...], str] = {}

    def other_id(self, summary: Summary) -> str | None:
        """Two runs with dates must also have ended at the same moment."""
        if summary.total_time_taken is None:
            return None
        self._load(summary.name)
        dates = (_NO_DATE, summary.finished_at) if summary.started_at else (_ANY_DATE,)
        found = (self._ids.get(_key(summary, date)) for date in dates if date)
        return next((run_id for run_id in found if run_id not in (None, summary.run_id)), None)

    def add(self, summary: Summary) -> None:
        for date in (_ANY_DATE, summary.finished_at) if summary.started_at else (_NO_DATE,):
            self._ids[_key(summary, date)] = summary.run_id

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
                # Only Ray's summaries leave this null.
                if (summary := Summary(**json.loads(text))).deadline_hit is None:
                    self.add(summary)


def _key(summary: Summary, date: str | None) -> tuple[object, ...]:
    times = summary.workload_time_taken, summary.total_time_taken
    return date, summary.name, summary.return_code, *times
