"""Keeping the index in step with the run folders, here and in stores, which are the truth."""

import contextlib
import itertools
import json
import os
import sqlite3
import time
import zlib
from collections.abc import Callable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from job_wrapper.analysis.runs import COLUMNS, Run, fields_of, place_no_later_than, values_of
from job_wrapper.history.database import FOR_BROWSING, TABLES, Damaged, connect, held_open
from job_wrapper.history.entries import Entry, Progress, entry_of
from job_wrapper.record.files import append_line
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.home import folder_of, home
from job_wrapper.record.run import RunRecord
from job_wrapper.store.delivery import Delivery
from job_wrapper.store.recovery import recover

Item = TypeVar("Item")

RUN_COLUMNS = ", ".join(COLUMNS)
# Each transaction rewrites a page of several indexes for every test that it touches.
_RUNS_A_TRANSACTION = 2000
_MOST_PARAMETERS = 900  # an old SQLite takes no more than 999
_NEWEST_WATCHED = 500
# A second change within one tick of the file system's clock would leave the same stamp.
_COARSEST_TICK_NS = 2 * 10**9
_PRUNED = "pruned"
_INSERT_RUN = f"INSERT OR REPLACE INTO runs VALUES ({', '.join('?' * (len(COLUMNS) + 3))})"


class _Folder(NamedTuple):
    """What the tables get for one folder. One that holds no readable run has no `entry`."""

    run_id: str
    stamp: int | None
    is_settled: bool = False  # nothing more is expected of the folder
    entry: Entry | None = None


class Index:
    """An index holds no connection, so any thread may use it, and its file may go at any time."""

    def __init__(self, state: Path | None = None) -> None:
        self.state = state or home()
        self.path = self.state / "index.sqlite"
        self.runs_path = self.state / "runs"
        self._pruned_path = self.state / "pruned.jsonl"

    def folder(self, run_id: str) -> RunFolder:
        return folder_of(run_id, self.state)

    def reading(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        return connect(self.path)

    def writing(self) -> contextlib.AbstractContextManager[sqlite3.Connection]:
        return connect(self.path, writing=True)

    def query(self, statement: str, values: Sequence[Any] = ()) -> list[Any]:
        """The rows of one statement, read in a transaction of its own."""
        with self.reading() as database:
            return database.execute(statement, values).fetchall()

    def retry_if_rebuilt(self, fill_and_ask: Callable[[], Item]) -> Item:
        """Call `fill_and_ask`, and again if the index was damaged or replaced meanwhile."""
        identity = "SELECT value FROM identity"
        for _ in range(3):
            with contextlib.suppress(Damaged):
                before = self.query(identity)
                with held_open(self.path):
                    answer = fill_and_ask()
                if self.query(identity) == before:
                    return answer
        raise Damaged(f"{self.path} is damaged again each time that it is rebuilt")

    def refresh(self, *, thorough: bool = False) -> int:
        """Take in folders that are new, changed or gone, and return how many there were.

        Changes are looked for in the newest runs and in those that are not yet over, judged and
        delivered. `thorough` looks in all of them, at the cost of one `stat` each.
        """
        listing_stamp = _trusted(_stamp_of(self.runs_path))
        with self.reading() as database:
            watched = dict(database.execute("SELECT name, stamp FROM folders WHERE NOT is_settled"))
            newest = "SELECT name, stamp FROM folders ORDER BY name DESC LIMIT ?"
            watched.update(database.execute(newest, [-1 if thorough else _NEWEST_WATCHED]))
            marks = dict(database.execute("SELECT name, value FROM marks"))
            must_list = thorough or listing_stamp is None or listing_stamp != marks.get("listing")
            stale = self._new_or_gone(database) if must_list else set()
        for name, stamp in watched.items():
            if stamp is None or stamp != _stamp_of(f"{self.runs_path}/{name}"):
                stale.add(name)
        self._take_in_pruned(marks.get(_PRUNED, 0))
        self._store(map(self._read, sorted(stale)))
        if listing_stamp != marks.get("listing"):
            with self.writing() as database:
                _mark(database, "listing", listing_stamp)
        return len(stale)

    def add(self, records: Iterable[RunRecord]) -> None:
        """Index runs that were just copied or imported, without reading them again."""
        self._store(_folder(record, _stamp_of(record.folder.path)) for record in records)

    def prepare_for_browsing(self) -> None:
        """Make lists of runs across all tests quick, at some cost to each run that is added."""
        made = {name for (name,) in self.query("SELECT name FROM sqlite_master")}
        if lacking := [each for each in FOR_BROWSING if each.partition(" ")[0] not in made]:
            with self.writing() as database:
                for each in lacking:
                    database.execute(f"CREATE INDEX IF NOT EXISTS {each}")

    def clear(self) -> None:
        """Forget everything, so that the next refresh reads every folder."""
        with self.writing() as database:
            for table in TABLES:
                database.execute(f"DELETE FROM {table}")

    @contextlib.contextmanager
    def remembering(self, record: RunRecord) -> Iterator[None]:
        """Keep the entry of a run whose folder is deleted meanwhile, for states and baselines."""
        entry = _folder(record, None, Delivery.load(record.folder, record.summary).run_uri).entry
        came = record.provenance
        if not entry or entry.run.kind != "test" or (came and not came.is_whole_record):
            yield
            return
        line = json.dumps(entry._asdict(), default=fields_of)
        try:
            append_line(self._pruned_path, line)
            line = ""
        except OSError:
            pass  # A full disk has room again once the folder is gone.
        yield
        if line:
            append_line(self._pruned_path, line)

    def _take_in_pruned(self, offset: int) -> None:
        with contextlib.suppress(FileNotFoundError), self._pruned_path.open("rb") as file:
            file.seek(offset)
            whole_lines = itertools.takewhile(lambda line: line.endswith(b"\n"), file)
            for lines in batches(whole_lines, _RUNS_A_TRANSACTION):
                with self.writing() as database:
                    put_entries(database, list(filter(None, map(_parse_pruned, lines))), _PRUNED)
                    _mark(database, _PRUNED, offset := offset + sum(map(len, lines)))

    def _store(self, changes: Iterable[_Folder]) -> None:
        for batch in batches(changes, _RUNS_A_TRANSACTION):
            with self.writing() as database:
                entries = [self._note(database, folder) for folder in batch]
                put_entries(database, list(filter(None, entries)), None)

    def _note(self, database: sqlite3.Connection, folder: _Folder) -> Entry | None:
        key, stamp = [folder.run_id], _stamp_of(f"{self.runs_path}/{folder.run_id}")
        is_gone = stamp is None or not folder.entry
        if is_gone and drop_runs(database, "run_id = ? AND source IS NULL", key):
            database.execute("UPDATE shelves SET fingerprint = NULL")  # a store may have the run
        if stamp is None:
            database.execute("DELETE FROM folders WHERE name = ?", key)
            return None
        # If the folder has changed since we read it, our row may replace a newer one.
        row = folder.run_id, folder.stamp, folder.is_settled and stamp == folder.stamp
        database.execute("INSERT OR REPLACE INTO folders VALUES (?, ?, ?)", row)
        return folder.entry

    def _new_or_gone(self, database: sqlite3.Connection) -> set[str]:
        known = {name for (name,) in database.execute("SELECT name FROM folders")}
        try:
            present = set(os.listdir(self.runs_path))
        except OSError:
            present = set()
        return {name for name in known ^ present if name.isprintable() and name[0] != "."}

    def _read(self, run_id: str) -> _Folder:
        folder = self.folder(run_id)
        stamp = _trusted(_stamp_of(folder.path))
        try:
            recover(folder)
            record = RunRecord(folder)
            # A wrapper that is killed changes nothing in its folder, so look again each time.
            uri = Delivery.load(folder, record.summary).run_uri
            return _folder(record, stamp if record.summary.outcome else None, uri)
        except (OSError, ValueError, TypeError, RecursionError):
            return _Folder(run_id, stamp)


def put_entries(database: sqlite3.Connection, entries: Sequence[Entry], source: str | None) -> None:
    """`source` is a folder of a store, or None for this machine's run folders."""
    columns = "run_id, source, progress, position, started_at, name"
    ids = [entry.run.run_id for entry in entries]
    held = {row[0]: row[1:] for row in rows_of(database, columns, "runs", ids)}
    news, names = [], set()
    for entry in entries:
        run = entry.run
        if run.run_id in held:
            old_source, progress, position, started_at, name = held[run.run_id]
            # Only one of the two sources may have shown that the run's clock was ahead.
            if started_at and started_at == run.started_at:
                run.position = min(run.position, position)
            if not _replaces(entry.progress, source, progress, old_source):
                if started_at == run.started_at and run.position < position:
                    query = "UPDATE runs SET position = ? WHERE run_id = ?"
                    database.execute(query, [run.position, run.run_id])
                    names.add(name)
                continue
            names.add(name)
        news.append(entry)
        names.add(run.name)
    rows = ((*values_of(e.run), source, e.progress, zlib.crc32(e.numbers.encode())) for e in news)
    database.executemany(_INSERT_RUN, rows)
    details = ((entry.run.run_id, entry.numbers, entry.summary) for entry in news)
    database.executemany("INSERT OR REPLACE INTO details VALUES (?, ?, ?)", details)
    for name in names:
        outdate_overview(database, name)


def complete_entries(
    database: sqlite3.Connection, run_ids: Iterable[str], place: str
) -> list[Entry]:
    """The entries of those runs that are known to be whole in that folder of a store."""
    columns = f"progress, measurements, summary, {RUN_COLUMNS}"
    rows = rows_of(database, columns, "runs JOIN details USING (run_id)", run_ids)
    entries = (Entry(run_from(row[3:]), *row[:3]) for row in rows if row[0] == Progress.COMPLETE)
    return [entry for entry in entries if entry.run.uri == f"{place}/{entry.run.run_id}"]


def drop_runs(database: sqlite3.Connection, condition: str, values: list[Any]) -> int:
    found = database.execute(f"SELECT run_id, name FROM runs WHERE {condition}", values).fetchall()
    for run_id, name in found:
        database.execute("DELETE FROM runs WHERE run_id = ?", [run_id])
        database.execute("DELETE FROM details WHERE run_id = ?", [run_id])
        outdate_overview(database, name)
    return len(found)


def outdate_overview(database: sqlite3.Connection, name: str) -> None:
    database.execute("DELETE FROM overviews WHERE name = ?", [name])
    # A counter would start again in an index that is rebuilt, and pass for an old revision.
    database.execute("INSERT OR REPLACE INTO revisions VALUES (?, random())", [name])


def rows_of(
    database: sqlite3.Connection, columns: str, table: str, run_ids: Iterable[str]
) -> Iterator[Any]:
    for some in batches(run_ids, _MOST_PARAMETERS):
        marks = ", ".join("?" * len(some))
        yield from database.execute(
            f"SELECT {columns} FROM {table} WHERE run_id IN ({marks})", some
        )


def run_from(row: Sequence[Any]) -> Run:
    """SQLite gives booleans back as numbers."""
    run = Run(*row)
    run.stable, run.smoke, run.is_dirty = bool(run.stable), bool(run.smoke), bool(run.is_dirty)
    run.only_regressed, run.has_details = bool(run.only_regressed), bool(run.has_details)
    return run


def batches(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, size)), [])


def _replaces(progress: int, source: str | None, old_progress: int, old_source: str | None) -> bool:
    """Where two sources know a run, the one that knows more counts, and else this machine's."""
    if source == old_source:
        return source is None or old_progress != Progress.COMPLETE
    return progress >= old_progress if source in (None, _PRUNED) else progress > old_progress


def _folder(record: RunRecord, stamp: int | None, uri: str | None = None) -> _Folder:
    entry = entry_of(record, uri)
    if written := stamp or _stamp_of(record.folder.path):
        place_no_later_than([entry.run], written / 1e9)
    is_over = entry.progress == Progress.COMPLETE or record.provenance
    return _Folder(record.run_id, stamp, stamp is not None and bool(is_over), entry)


def _parse_pruned(line: bytes) -> Entry | None:
    with contextlib.suppress(ValueError, TypeError, KeyError):
        stored = json.loads(line)
        return Entry(**stored | {"run": Run(**stored["run"])})
    return None


def _mark(database: sqlite3.Connection, name: str, value: int | None) -> None:
    database.execute("INSERT OR REPLACE INTO marks VALUES (?, ?)", [name, value])


def _stamp_of(folder: Path | str) -> int | None:
    """Every file of a record is put in place by a rename, which changes its folder's time."""
    try:
        return os.stat(folder).st_mtime_ns
    except OSError:
        return None


def _trusted(stamp: int | None) -> int | None:
    return stamp if stamp and abs(time.time_ns() - stamp) > _COARSEST_TICK_NS else None
