"""The team's history in a store: bringing it into this machine's index, and adding to it.

A writer puts a new segment and only then deletes those that it has merged into it. That needs no
lock and no conditional write: parallel writers leave a segment each, for the next one to merge.
"""

import collections
import contextlib
import threading
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import TypeVar

from job_wrapper.analysis.runs import DEFAULT_LINE
from job_wrapper.errors import Refusal, Warn
from job_wrapper.history import segments
from job_wrapper.history.entries import Entry, Progress
from job_wrapper.history.index import Index, batches, drop_runs, put_entries
from job_wrapper.history.notes import keep_notes
from job_wrapper.history.queries import Filter
from job_wrapper.history.replay import Checkpoint, put_checkpoints, replaying
from job_wrapper.history.segments import Segment
from job_wrapper.history.shelf import Shelf, ShelfReader
from job_wrapper.record.home import path_segment
from job_wrapper.store.remote import RunStore
from uploaders import Location

Given = TypeVar("Given")
Made = TypeVar("Made")

_FEW_TESTS = 8
_TESTS_AT_ONCE = 16
_BATCHES_AHEAD = 3
_MOST_SEGMENTS = 5
_CHEAP_TO_MERGE_BYTES = 4 << 20
_SHARED_CHECKPOINTS = 8


class StoreIndex:
    """The index of runs that a store keeps.

    Reading raises Refusal. Writing is only a favour to later readers, and may fail quietly.
    """

    def __init__(
        self, index: Index, store: RunStore, warn: Warn, on_delay: Warn | None = None
    ) -> None:
        self._index, self._store = index, store
        self._reader = ShelfReader(index, store, warn, on_delay or warn)
        self._may_write = True

    def read_many(self, names: Sequence[str] | None) -> None:
        """Bring the index up to date on those tests, or on all."""
        known = dict(self._index.query("SELECT uri, fingerprint FROM shelves"))
        folders = self._all(known) if names is None else sorted({*map(path_segment, names)})
        top = self._store.root.child(segments.FOLDER)
        indexes = self._store.list_folders([top]) if folders[_FEW_TESTS:] else None

        def read(some: list[str]) -> list[Shelf]:
            shelves = self._reader.list_shelves(some, indexes)
            changed = [each for each in shelves if each.fingerprint != known.get(each.uri)]
            self._reader.read(changed)
            return changed

        for shelves in _ahead(read, batches(folders, _TESTS_AT_ONCE)):
            self._take_in(shelves)
            self._merge([s for s in shelves if s.has_news or len(s.live_segments) > _MOST_SEGMENTS])

    def read_one(self, name: str, ours: Container[str]) -> Shelf:
        """Bring in one test's runs, except `ours`, which this machine is still at work on."""
        shelves = self._reader.list_shelves([path_segment(name)])
        self._reader.read(shelves, ours)
        self._take_in(shelves)
        return shelves[0]

    def add(self, entry: Entry, shelf: Shelf | None) -> None:
        """Add a run that the store has. A role that cannot read has no shelf to give."""
        folder = entry.run.run_id
        if shelf:
            shelf.put(folder, entry)
        if shelf and _is_worth_merging(shelf):
            self._merge([shelf])
            return
        place = self._store.root.child(segments.FOLDER, path_segment(entry.run.name))
        alone = Segment({folder: entry}).encode()
        with contextlib.suppress(Refusal):
            self._store.write({place.child(segments.new_name(0)): alone})

    def _all(self, known: Iterable[str]) -> list[str]:
        """The folders of all tests, and those that have gone, so that their runs are dropped."""
        root = self._store.root
        listed = (name[:-1] for name in self._store.browse([root])[root] if name.endswith("/"))
        former = (name for uri in known if uri == str(root.child(name := uri.rpartition("/")[2])))
        return sorted(name for name in {*listed, *former} if name and not name.startswith("."))

    def _take_in(self, shelves: Sequence[Shelf]) -> None:
        for shelf in shelves:
            keep_notes(self._index, shelf.held.notes)
        with self._index.writing() as database:
            for shelf in shelves:
                uri, entries = shelf.uri, list(shelf.held.entries.values())
                held = database.execute("SELECT run_id FROM runs WHERE source = ?", [uri])
                for gone in {run_id for (run_id,) in held} - {e.run.run_id for e in entries}:
                    drop_runs(database, "run_id = ?", [gone])
                put_entries(database, entries, uri)
                put_checkpoints(database, shelf.held.checkpoints)
                row = uri, None if shelf.unread or shelf.watched() else shelf.fingerprint
                database.execute("INSERT OR REPLACE INTO shelves VALUES (?, ?)", row)

    def _merge(self, shelves: Sequence[Shelf]) -> None:
        if not (shelves and self._may_write):
            return
        merged, outdated = {}, list[Location]()
        for shelf in shelves:
            held, names = shelf.held, sorted(shelf.segment_files)
            over = {k: e for k, e in held.entries.items() if e.progress != Progress.RUNNING}
            not_runs = sorted(shelf.folders.intersection(held.not_runs))
            segment = Segment(over, names, not_runs, held.notes, self._checkpoints(shelf))
            generation = 1 + max((segments.generation_of(name) or 0 for name in names), default=0)
            merged[shelf.index_place.child(segments.new_name(generation))] = segment.encode()
            # A writer that died may have left some. Where deleting is forbidden, all are left.
            left_over = sorted(shelf.segment_files.keys() - shelf.live_segments)[-2:]
            outdated += map(shelf.index_place.child, [*shelf.live_segments, *left_over])
        try:
            self._store.write(merged)
        except Refusal:
            self._may_write = False
            return
        with contextlib.suppress(Refusal):
            self._store.delete(outdated)

    def _checkpoints(self, shelf: Shelf) -> list[Checkpoint]:
        """The checkpoints of the default branch, which every other branch is judged against."""
        found = []
        with replaying(self._index) as replay:
            for name in {entry.run.name for entry in shelf.held.entries.values()}:
                newest = replay.newest_of_each_environment(Filter(name, line=DEFAULT_LINE))
                for run in newest[:_SHARED_CHECKPOINTS]:
                    replay.baseline_through(run)
                    found += [replay.latest] if replay.latest else []
        return found


def _is_worth_merging(shelf: Shelf) -> bool:
    """One segment a test is the quickest to read, but a large one is not written for each run."""
    size = sum(len(entry.numbers) + len(entry.summary) for entry in shelf.held.entries.values())
    # A store that forbids deleting keeps each merged segment for good.
    left_over = len(shelf.segment_files) - len(shelf.live_segments)
    is_cheap = size < _CHEAP_TO_MERGE_BYTES and left_over <= _MOST_SEGMENTS
    return is_cheap or shelf.has_news or len(shelf.live_segments) >= _MOST_SEGMENTS


def _ahead(work: Callable[[Given], Made], items: Iterable[Given]) -> Iterator[Made]:
    """Map with a few items under way at once. An executor's threads would delay an exit."""

    def fulfil(future: Future[Made], item: Given) -> None:
        try:
            future.set_result(work(item))
        except Exception as error:
            future.set_exception(error)

    pending: collections.deque[Future[Made]] = collections.deque()
    for item in items:
        pending.append(Future())
        threading.Thread(target=fulfil, args=(pending[-1], item), daemon=True).start()
        if len(pending) >= _BATCHES_AHEAD:
            yield pending.popleft().result()
    yield from (future.result() for future in pending)
