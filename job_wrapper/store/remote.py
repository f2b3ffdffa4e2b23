"""The runs in a store, which is a folder or a bucket: listing them and bringing them here.

A run is at URI/NAME/RUN_ID. `delivery.py` puts it there.
"""

import contextlib
import math
import os
import shutil
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from enum import Flag, auto
from pathlib import Path

from job_wrapper.deadline import Deadline, no_deadline
from job_wrapper.errors import UNDELIVERED, Refusal
from job_wrapper.record import layout
from job_wrapper.record.files import replace_file, to_json_bytes
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.home import folder_of, is_run_id, path_segment
from job_wrapper.record.run import RunRecord
from uploaders import Courier, Location, Result, Task, parse_uri

_LISTING_SECONDS = 15  # for one run; a store that cannot do that is out of reach
_RUNS_AT_ONCE = 200

# A store that has failed, and has then not answered for this long, is out of reach.
PATIENCE_SECONDS = 9

Files = dict[str, float]  # when the store got each; a folder's name ends in a slash
Listing = dict[Location, Files]  # by folder


class Parts(Flag):
    """What to download of a run, besides its summary."""

    RECORD = auto()  # context, verdict, results, cases and stages
    TELEMETRY = auto()  # samples and the snapshot
    LOG = auto()
    ARTIFACTS = auto()
    OUTPUT_LIST = auto()  # the one artifact that lists a stage's outputs
    ALL = RECORD | TELEMETRY | LOG | ARTIFACTS

    def files(self) -> set[str]:
        groups = {
            Parts.RECORD: layout.RECORD,
            Parts.TELEMETRY: layout.TELEMETRY,
            Parts.LOG: [layout.LOG],
            Parts.ARTIFACTS: [layout.LEFT_OUT],
            Parts.OUTPUT_LIST: [layout.OUTPUT_LIST],
        }
        return {name for part, names in groups.items() if part in self for name in names}


@dataclass
class Transfers:
    """What came of bringing runs to this machine."""

    added: int = 0
    updated: int = 0
    known: int = 0
    faults: list[str] = field(default_factory=list)
    is_partial: bool = False  # a store failed us, so runs may be missing


def is_uri(reference: str) -> bool:
    return "://" in reference


def is_summary(name: str) -> bool:
    """Whether a stored run's file of this name is its summary, final or so far."""
    return name in (layout.SUMMARY, layout.RUNNING)


class RunStore:
    """A store, to use in a `with` block. All that it does shares `seconds`.

    What it does for one run raises Refusal. What it does for many goes on past a failure, and
    notes that in `transfers`, unless it was opened `for_history`.
    """

    def __init__(
        self,
        uri: str,
        seconds: float = 3600,
        transfers: Transfers | None = None,
        *,
        patience: float = math.inf,
        courier: Courier | None = None,
    ) -> None:
        try:
            self.root = parse_uri(uri.removesuffix(f"/{layout.SUMMARY}").removesuffix("/"))
        except ValueError as error:
            raise Refusal(str(error)) from None
        self.transfers = transfers or Transfers()
        self._end, self._patience = time.monotonic() + seconds, patience
        self._courier, self._owns_courier = courier or Courier(), not courier
        self._other_deadline: Deadline = no_deadline
        self._is_strict = False
        self._failed_at = -math.inf

    @classmethod
    def for_history(
        cls, uri: str, courier: Courier | None = None, deadline: Deadline = no_deadline
    ) -> "RunStore":
        """Open a store that is waited for as long as it answers. Any failure raises Refusal.

        An object that has vanished since it was listed is no failure, and is left out.
        """
        store = cls(uri, math.inf, patience=PATIENCE_SECONDS, courier=courier)
        store._is_strict, store._other_deadline = True, deadline
        return store

    def __enter__(self) -> "RunStore":
        return self

    def __exit__(self, *_: object) -> None:
        if self._owns_courier:
            self._courier.close()

    def place_of(self, test: str, *below: str) -> Location:
        return self.root.child(path_segment(test), *below)

    @contextlib.contextmanager
    def download(
        self, parts: Parts, *, outputs: Iterable[str] = (), near: Path | None = None
    ) -> Iterator[RunRecord]:
        """A temporary copy of the run at this URI: of an unfinished one, the latest that it sent.

        `outputs` are the paths of single outputs of a stage. The copy is made in the folder
        `near`, so that `merge` can move its files and need not copy them.
        """
        wanted = {layout.SUMMARY, layout.RUNNING, *parts.files()}
        wanted |= {f"{layout.STAGE_OUTPUTS}/{path}" for path in outputs}
        is_deep = Parts.ARTIFACTS in parts or any("/" in name for name in wanted)
        soon = min(self._end, time.monotonic() + _LISTING_SECONDS)
        task = Task("list" if is_deep else "browse", self.root)
        (listing,) = _or_refuse(self._courier.run([task], lambda: soon))
        if not any(map(is_summary, listing.modified)):
            raise Refusal(f"there is no run at {self.root}; a run's URI is UPLOAD_URI/NAME/RUN_ID")
        with tempfile.TemporaryDirectory(prefix=".fetch-", dir=near) as scratch:
            tasks = [
                Task("get", self.root.child(stored), Path(scratch, name))
                for name, stored in _files_of_run(listing.modified).items()
                if name in wanted or (Parts.ARTIFACTS in parts and layout.is_artifact(name))
            ]
            _or_refuse(self._courier.run(tasks, self._deadline))
            try:
                copy = _checked(RunFolder(Path(scratch)))
            except ValueError as error:
                raise Refusal(f"the summary at {self.root} cannot be read: {error}") from None
            yield copy

    def list_folders(self, places: Iterable[Location]) -> Listing:
        """Every object under those places."""
        listing: Listing = defaultdict(dict)
        for result in self._carry_out(Task("list", place) for place in places):
            place = parse_uri(str(result.task.uri))
            for key, arrival in result.modified.items():
                folder, _, file_name = key.rpartition("/")
                listing[place.child(folder)][file_name] = arrival
        return listing

    def browse(self, places: Iterable[Location]) -> Listing:
        """What is right in those folders, and nothing below."""
        tasks = {Task("browse", place): place for place in places}
        return {tasks[result.task]: result.modified for result in self._carry_out(tasks)}

    def copy_runs(
        self,
        listing: Listing,
        state: Path,
        label: str | None = None,
        on_foreign: Callable[[RunFolder, str], object] | None = None,
    ) -> Iterator[RunFolder]:
        """Copy into the state folder the small files of the finished runs that it lacks.

        `on_foreign` gets the copy and the URI of a run whose summary is not ours, and raises
        ValueError if it cannot use it either.
        """
        runs = _finished_runs(listing)
        lacking = {run: files for run, files in runs.items() if _lacks(state, run, files)}
        self.transfers.known += len(runs) - len(lacking)
        for folder, run in self.download_records(lacking, state):
            try:
                try:
                    copy = _checked(folder)
                except ValueError:
                    if not on_foreign:
                        raise
                    on_foreign(folder, str(run))
                    continue
                was_known = folder_of(copy.run_id, state).is_finished
                yield keep(copy, str(run), state, label)
                self.transfers.updated += was_known
                self.transfers.added += not was_known
            except (OSError, ValueError) as error:
                self.transfers.faults.append(f"{run}: {error}")

    def finished_records(self) -> Iterator[RunRecord]:
        """A temporary copy of each finished run under this URI, newest first. None is kept."""
        runs = _finished_runs(self.list_folders([self.root]))
        for folder, run in self.download_records(runs, Path(tempfile.gettempdir())):
            try:
                yield _checked(folder)
            except ValueError as error:
                self.transfers.faults.append(f"{run}: {error}")

    def read(self, places: Iterable[Location]) -> dict[Location, bytes]:
        """Small objects that belong to no run, such as acceptances."""
        with tempfile.TemporaryDirectory() as scratch:
            tasks = [Task("get", uri, Path(scratch, str(n))) for n, uri in enumerate(places)]
            done = (result.task for result in self._carry_out(tasks))
            return {parse_uri(str(task.uri)): Path(str(task.path)).read_bytes() for task in done}

    def get(self, name: str, to: Path) -> bool:
        """Download one object below the store's URI. False if it did not arrive."""
        return bool(self._carry_out([Task("get", self.root.child(name), to)]))

    def write(self, objects: dict[Location, bytes]) -> None:
        self._carry_out(Task("put", uri, data=data) for uri, data in objects.items())

    def delete(self, places: Iterable[Location]) -> None:
        self._carry_out(Task("delete", place) for place in places)

    def download_records(
        self, listing: Listing, near: Path
    ) -> Iterator[tuple[RunFolder, Location]]:
        """A temporary copy of the summary and the record in each folder, if all of that arrived."""
        runs, wanted = list(listing), {layout.SUMMARY, layout.RUNNING, *layout.RECORD}
        for start in range(0, len(runs), _RUNS_AT_ONCE):
            if time.monotonic() >= self._deadline():
                self._fail(f"could not read {runs[start]}: time ran out before it and older runs")
                return
            near.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=".fetch-", dir=near) as scratch:
                batch = runs[start : start + _RUNS_AT_ONCE]
                copies = {run: RunFolder(Path(scratch, str(n))) for n, run in enumerate(batch)}
                tasks = {
                    Task("get", run.child(stored), copy / name): run
                    for run, copy in copies.items()
                    for name, stored in _files_of_run(listing[run]).items()
                    if name in wanted
                }
                done = {result.task for result in self._carry_out(tasks)}
                broken = {run for task, run in tasks.items() if task not in done}
                yield from ((copy, run) for run, copy in copies.items() if run not in broken)

    def _carry_out(self, tasks: Iterable[Task]) -> list[Result]:
        """The results of the tasks that succeeded."""
        wanted = list(tasks)
        results = self._courier.run(wanted, self._deadline, self._note_failure) if wanted else []
        for result in results:
            action = result.task.action
            if result.error and not (self._is_strict and result.missing and action == "get"):
                verb = "write" if action in ("put", "delete") else "read"
                is_given_up = time.monotonic() >= self._given_up_at()
                after = f" (tried again for {self._patience:g} s)" if is_given_up else ""
                self._fail(f"could not {verb} {result.task.uri}: {result.error}{after}")
        return [result for result in results if not result.error]

    def _fail(self, fault: str) -> None:
        if self._is_strict:
            raise Refusal(fault, UNDELIVERED)
        self.transfers.faults.append(fault)
        self.transfers.is_partial = True

    def _note_failure(self, _task: Task, _error: str) -> None:
        if self._failed_at < self._courier.answered_at:
            self._failed_at = time.monotonic()

    def _given_up_at(self) -> float:
        is_failing = self._failed_at >= self._courier.answered_at
        return self._failed_at + self._patience if is_failing else math.inf

    def _deadline(self) -> float:
        return min(self._end, self._other_deadline(), self._given_up_at())


def _files_of_run(stored: Files) -> dict[str, str]:
    """The name in the store of each file that belongs in the run's folder."""
    files = {layout.SUMMARY: layout.SUMMARY}
    if layout.SUMMARY not in stored:
        # A run that is cancelled with a long grace period sends its outcome this way too.
        names = (layout.SUMMARY, layout.RUNNING, *layout.DOCUMENTS)
        early = {name: layout.checkpoint_name(name) for name in names}
        files = {name: key for name, key in early.items() if key in stored}
    return files | {name: name for name in stored if layout.belongs_in_record(name)}


def merge(copy: RunFolder, into: RunFolder, parts: Parts = Parts.ALL) -> None:
    """Move those parts of a downloaded run into a folder. The summary is left to the caller."""
    into.path.mkdir(parents=True, exist_ok=True)
    for name in parts.files():
        with contextlib.suppress(FileNotFoundError):
            os.replace(copy / name, into / name)
    if Parts.ARTIFACTS in parts and copy.artifacts.is_dir():
        shutil.copytree(
            copy.artifacts, into.artifacts, copy_function=os.replace, dirs_exist_ok=True
        )


def adopt(record: RunFolder, into: RunFolder, *, with_log: bool) -> None:
    """Make the files of one of a job's machines the run's own, apart from its summary."""
    if cases := record.cases_at_the_end():  # a lost machine was in the middle of one
        replace_file(record / layout.CASES, to_json_bytes(cases))
    merge(record, into, Parts.ALL if with_log else Parts.ALL & ~Parts.LOG)


def keep(copy: RunRecord, uri: str, state: Path, label: str | None = None) -> RunFolder:
    """Put a finished run that was downloaded on record, with each of its files unchanged."""
    folder = folder_of(copy.run_id, state)
    if not _was_made_here(folder):
        earlier = None
        with contextlib.suppress(OSError, ValueError):
            earlier = RunRecord(folder).provenance
        merge(copy.folder, folder)
        folder.save_provenance("bucket", uri, label, earlier)
        # Without its summary a folder is no run, so a kill cannot leave half of one.
        os.replace(copy.folder / layout.SUMMARY, folder / layout.SUMMARY)
    return folder


def _checked(folder: RunFolder) -> RunRecord:
    record = RunRecord(folder)
    if not is_run_id(record.run_id):
        raise ValueError("its run_id is impossible")
    return record


def _or_refuse(results: list[Result]) -> list[Result]:
    for result in results:
        if result.error:
            raise Refusal(f"could not read {result.task.uri}: {result.error}", UNDELIVERED)
    return results


def _was_made_here(folder: RunFolder) -> bool:
    return (folder / layout.DELIVERY).exists() or folder.is_under_way


def _lacks(state: Path, run: Location, stored: Files) -> bool:
    """Whether the store has more of the run than we do, as when its verdict came late."""
    folder = folder_of(_run_id(run), state)
    missing = stored.keys() & {layout.SUMMARY, *layout.RECORD}
    with contextlib.suppress(OSError):
        missing.difference_update(os.listdir(folder.path))
    return bool(missing) and not _was_made_here(folder)


def _finished_runs(listing: Listing) -> Listing:
    """The finished runs, newest first, so that a copy that is cut short has what matters most."""
    runs = [folder for folder, files in listing.items() if layout.SUMMARY in files]
    keys = {run.key for run in runs}

    def is_an_artifact(folder: Location) -> bool:
        owner, below, _ = f"{folder.key}/".partition(f"/{layout.ARTIFACTS}/")
        return bool(below) and owner in keys

    runs.sort(key=_run_id, reverse=True)
    return {run: listing[run] for run in runs if not is_an_artifact(run)}


def _run_id(run: Location) -> str:
    return run.key.rpartition("/")[2]
