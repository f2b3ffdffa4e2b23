"""A shelf: what a store holds of one test, and reading many of them at once.

The listing of the test's folder says which runs there are. The index only saves reading them: a run
that it lacks is read from its folder, and one whose folder is gone is dropped. So a segment that is
lost, damaged or late costs time, and never changes an answer.
"""

import functools
import hashlib
import time
from collections.abc import Container, Iterable, Sequence
from dataclasses import dataclass, field

from job_wrapper.analysis.runs import DATED, place_no_later_than
from job_wrapper.errors import Warn
from job_wrapper.history import segments
from job_wrapper.history.entries import Entry, Progress, entry_in_store
from job_wrapper.history.index import Index, complete_entries
from job_wrapper.history.notes import RESETS, name_of_note, parse_note
from job_wrapper.history.segments import Segment
from job_wrapper.record.home import is_run_id
from job_wrapper.record.summary import timestamp
from job_wrapper.store.remote import Files, Listing, RunStore
from uploaders import Location

# Up to this many are fetched at once. Of more, the newest merged one may replace the rest.
_FEW_SEGMENTS = 4
# For this long, and while it is among its test's newest, an incomplete run may yet be completed.
_WATCHED_SECONDS = 7 * 86400
_WATCHED_NEWEST = 3
_WORTH_A_WORD = 500


@dataclass
class Shelf:
    place: Location
    index_place: Location
    folders: set[str]
    note_files: dict[str, Location]  # by the name that this machine gives each
    segment_files: Files
    held: Segment = field(default_factory=Segment)  # all that is known, as one segment
    has_news: bool = False  # the index lacks something, or is damaged
    damaged: list[str] = field(default_factory=list)  # the URIs of runs that cannot be read

    @functools.cached_property
    def uri(self) -> str:
        return str(self.place)

    @property
    def fingerprint(self) -> str:
        """While the fingerprint stays the same, only an incomplete run can have changed."""
        names = sorted([*self.folders, *self.note_files, *self.segment_files])
        return hashlib.sha256(ascii(names).encode()).hexdigest()

    @property
    def live_segments(self) -> set[str]:
        """The segments that no other replaces."""
        return self.segment_files.keys() - self.held.replaces

    @property
    def unread(self) -> set[str]:
        return self.folders - self.held.entries.keys() - {*self.held.not_runs}

    def watched(self) -> list[str]:
        """The folders of the incomplete runs that may yet change."""
        entries, recently = self.held.entries, DATED + timestamp(time.time() - _WATCHED_SECONDS)
        incomplete = [k for k, entry in entries.items() if entry.progress != Progress.COMPLETE]
        newest = sorted(entries)[-_WATCHED_NEWEST:] if incomplete else []
        newest += (each for each in incomplete if entries[each].progress == Progress.RUNNING)
        return [k for k in incomplete if k in newest or entries[k].run.position > recently]

    def put(self, folder: str, entry: Entry) -> None:
        """An entry's own word on where its run is does not count: the store may have moved."""
        entry.run.ingested_from, entry.run.uri = self.uri, f"{self.uri}/{folder}"
        entry.run.label = None
        if (held := self.held.entries.get(folder)) and held.run.started_at == entry.run.started_at:
            entry.run.position = held.run.position = min(held.run.position, entry.run.position)
        if not held or entry.progress >= held.progress:
            self.held.entries[folder] = entry


class ShelfReader:
    """Any thread may use a reader. What the store does wrong raises Refusal."""

    def __init__(self, index: Index, store: RunStore, warn: Warn, on_delay: Warn) -> None:
        self._index, self._store, self._warn = index, store, warn
        self._on_delay = on_delay

    def list_shelves(self, folders: Sequence[str], indexes: Listing | None = None) -> list[Shelf]:
        """The shelves in those folders of the store, still unread. No run's folder is listed."""
        root = self._store.root
        places = {root.child(each): root.child(segments.FOLDER, each) for each in folders}
        listing = self._store.browse([*places, *(places.values() if indexes is None else ())])
        old = [place.child(RESETS) for place in places if f"{RESETS}/" in listing[place]]
        listing |= self._store.browse(old)
        shelves = []
        for place, index_place in places.items():
            files = [place.child(name) for name in listing[place] if not name.endswith("/")]
            files += (place.child(RESETS, name) for name in listing.get(place.child(RESETS), ()))
            found = _segments_among((listing if indexes is None else indexes).get(index_place, {}))
            below = {name[:-1] for name in listing[place] if name.endswith("/")} - {RESETS}
            notes = {name: file for file in files if (name := name_of_note(file))}
            shelves.append(Shelf(place, index_place, set(filter(is_run_id, below)), notes, found))
        return shelves

    def read(self, shelves: Sequence[Shelf], ours: Container[str] = ()) -> None:
        """`ours` are runs that this machine is still at work on."""
        if overtaken := self._read_segments(shelves):
            # Another agent has merged their segments since the listing.
            listing = self._store.browse(shelf.index_place for shelf in overtaken)
            for shelf in overtaken:
                shelf.segment_files = _segments_among(listing[shelf.index_place])
            self._read_segments(overtaken)
        for shelf in shelves:
            for gone in shelf.held.entries.keys() - shelf.folders:
                del shelf.held.entries[gone]
        self._read_notes(shelves)
        self._read_runs(shelves, ours)

    def _read_segments(self, shelves: Sequence[Shelf]) -> list[Shelf]:
        """Return the shelves of which a segment has vanished."""

        def first(shelf: Shelf) -> Iterable[str]:
            names = sorted(shelf.segment_files)
            return names if len(names) <= _FEW_SEGMENTS else names[-1:]

        def rest(shelf: Shelf) -> Iterable[str]:
            return shelf.live_segments.difference(first(shelf))

        overtaken = {}
        for names_of in (first, rest):
            wanted = {s.index_place.child(k): (s, k) for s in shelves for k in names_of(s)}
            contents = self._store.read(wanted)
            for place, (shelf, name) in wanted.items():
                if place in contents:
                    _add_segment(shelf, name, Segment.decode(contents.pop(place)))
                else:
                    overtaken[shelf.place] = shelf
        return [*overtaken.values()]

    def _read_notes(self, shelves: Sequence[Shelf]) -> None:
        wanted: dict[Location, tuple[Shelf, str]] = {}
        for shelf in shelves:
            copies = shelf.held.notes
            shelf.held.notes = {k: copies[k] for k in shelf.note_files if k in copies}
            wanted |= {file: (shelf, k) for k, file in shelf.note_files.items() if k not in copies}
        for place, content in self._store.read(wanted).items():
            shelf, name = wanted[place]
            try:
                shelf.held.notes[name] = parse_note(content)
            except (ValueError, RecursionError) as error:
                self._warn(f"{place}: {error}")

    def _read_runs(self, shelves: Sequence[Shelf], ours: Container[str]) -> None:
        wanted: dict[Location, tuple[Shelf, str]] = {}
        for shelf in shelves:
            self._add_those_known_here(shelf, ours)
            due = (each for each in (*shelf.unread, *shelf.watched()) if each not in ours)
            wanted |= {shelf.place.child(folder): (shelf, folder) for folder in due}
        if len(wanted) > _WORTH_A_WORD:
            self._on_delay(f"reading {len(wanted):,} runs that the store's index lacks")
        changed = {}
        for place, files in self._store.browse(wanted).items():
            shelf, folder = wanted[place]
            if not (held := shelf.held.entries.get(folder)) or held.files != _signature(files):
                changed[place] = files
        for copy, place in self._store.download_records(changed, self._index.state):
            (shelf, folder), files = wanted[place], changed[place]
            try:
                entry = entry_in_store(copy, folder, [at for at in files.values() if at])
            except (OSError, ValueError, RecursionError) as error:
                if copy.is_finished:
                    self._warn(f"{place}: it is not a run that can be read: {error}")
                    shelf.damaged.append(str(place))
                if 0 < max(files.values(), default=0) < time.time() - _WATCHED_SECONDS:
                    shelf.held.not_runs.append(folder)
                    shelf.has_news = True
            else:
                shelf.put(folder, entry._replace(files=_signature(files)))
                shelf.has_news |= entry.progress != Progress.RUNNING

    def _add_those_known_here(self, shelf: Shelf, ours: Container[str]) -> None:
        """A machine that cannot write the store's index still reads each run only once."""
        if folders := [each for each in shelf.unread if each not in ours]:
            with self._index.reading() as database:
                for entry in complete_entries(database, folders, shelf.uri):
                    shelf.put(entry.run.run_id, entry)
                    shelf.has_news = True


def _segments_among(files: Files) -> Files:
    return {name: at for name, at in files.items() if segments.generation_of(name) is not None}


def _add_segment(shelf: Shelf, name: str, segment: Segment | None) -> None:
    if not segment:
        shelf.has_news = True
        return
    place_no_later_than((each.run for each in segment.entries.values()), shelf.segment_files[name])
    for folder, entry in segment.entries.items():
        shelf.put(folder, entry)
    shelf.held.replaces += segment.replaces
    shelf.held.not_runs += segment.not_runs
    shelf.held.notes |= segment.notes
    shelf.held.checkpoints += segment.checkpoints


def _signature(files: Files) -> str:
    return f"{len(files)} {max(files.values(), default=0)}"
