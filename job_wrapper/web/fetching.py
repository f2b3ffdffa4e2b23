"""Bringing single runs from the bucket in the background, so that no page waits for it."""

import atexit
import contextlib
import queue
import shutil
import tempfile
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import IO

from job_wrapper.analysis.runs import Run
from job_wrapper.errors import Refusal
from job_wrapper.history import Index, copy_records, find_run
from job_wrapper.record import home
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.run import RunRecord
from job_wrapper.store import run_files
from job_wrapper.store.remote import Files, Parts, RunStore, keep, merge
from job_wrapper.store.run_files import RunFile
from uploaders import Courier

PAGE_PARTS = Parts.RECORD | Parts.TELEMETRY | Parts.LOG
SILENCE_SECONDS = 30  # A transfer goes on for as long as the bucket answers.
_AT_ONCE = 4
_REMEMBERED = 500
_MOST_STAGES = 100


@dataclass
class Fetch:
    """What has come of asking for one run. A later attempt updates it."""

    done: threading.Event = field(default_factory=threading.Event)
    asked_at: float = 0
    ended_at: float | None = None  # of the last attempt
    fault: str | None = None  # of the last attempt
    stored: Files = field(default_factory=dict)  # what the bucket had then
    files: list[RunFile] = field(default_factory=list)

    @property
    def is_under_way(self) -> bool:
        return not self.done.is_set()


class Fetcher:
    def __init__(self, index: Index, bucket: str) -> None:
        self._index, self._bucket = index, bucket
        self.fresh_seconds = float("inf")  # After this, a run that is asked for is listed again.
        # One courier serves every look at the bucket, since starting an SDK takes a second.
        self._courier: Courier | None = None
        self._lock = threading.Lock()
        self._fetches: dict[tuple[str, Parts], Fetch] = {}
        self._waiting: queue.SimpleQueue[tuple[Run, Parts, Fetch]] = queue.SimpleQueue()
        self._unfinished: Path | None = None

    def can_fetch(self, run: Run) -> bool:
        """Whether the run's files are to come from our bucket.

        A record could name any place, and only the one that we were told to follow is read.
        """
        uri, prefix = run.uri or "", f"{self._bucket.removesuffix('/')}/"
        is_made_here = self._index.folder(run.run_id).is_run and not run.ingested_from
        return uri.startswith(prefix) and ".." not in uri.split("/") and not is_made_here

    def copy_so_far(self, run: Run) -> RunFolder | None:
        """What an unfinished run has sent. Among our own runs, it would be taken for lost."""
        return home.folder_of(run.run_id, self._unfinished) if self._unfinished else None

    def ask(self, run: Run, parts: Parts) -> Fetch:
        """Start a fetch unless one is under way or has just ended, and return at once."""
        key, now = (run.run_id, parts), time.monotonic()
        with self._lock:
            fetch = self._fetches[key] = self._fetches.pop(key, Fetch())
            if len(self._fetches) > _REMEMBERED:
                del self._fetches[next(iter(self._fetches))]
            is_due = fetch.ended_at is not None and now > fetch.ended_at + self.fresh_seconds
            if not fetch.asked_at or (is_due and not fetch.is_under_way):
                fetch.asked_at = now
                fetch.done.clear()
                self._waiting.put((run, parts, fetch))
        self.courier()
        return fetch

    def open_file(self, run: Run, name: str) -> IO[bytes] | None:
        """This waits for the bucket. Raises Refusal."""
        with self._store_of(run, time.monotonic()) as store:
            return run_files.open_stored(store, name, self._index.state)

    def copy_records(self, runs: Sequence[Run], seconds: float) -> None:
        """Give a folder here to the runs that are in the bucket only, all at once."""
        end = time.monotonic() + seconds
        with (
            contextlib.suppress(Refusal, OSError),  # Each run's own page will say why.
            RunStore.for_history(self._bucket, self.courier(), lambda: end) as store,
        ):
            copy_records(self._index, store, runs)

    def courier(self) -> Courier:
        """The first call starts it, and the threads that fetch."""
        with self._lock:
            if not self._courier:
                self._courier = Courier()
                atexit.register(self._courier.close)
                # An executor's threads would hold up our exit while the bucket hangs.
                for _ in range(_AT_ONCE):
                    threading.Thread(target=self._work, daemon=True).start()
            return self._courier

    def _work(self) -> None:
        while True:
            run, parts, fetch = self._waiting.get()
            try:
                self._bring_with_relatives(run, parts, fetch)
                fetch.fault = None
            except Exception as error:  # Otherwise the page would say "fetching" for ever.
                fetch.fault = str(error) or repr(error)
            fetch.ended_at = time.monotonic()
            fetch.done.set()

    def _bring_with_relatives(self, run: Run, parts: Parts, fetch: Fetch) -> None:
        self._bring(run, parts, fetch)
        if parts == PAGE_PARTS:
            for other, wanted in self._relatives(run):
                folder = self._index.folder(other.run_id)
                lacks_log = Parts.LOG in wanted and not folder.log_path.exists()
                lacks_samples = Parts.TELEMETRY in wanted and not folder.metrics_path.exists()
                if self.can_fetch(other) and (lacks_log or lacks_samples or not folder.is_run):
                    self._bring(other, wanted, Fetch(asked_at=fetch.asked_at))

    def _relatives(self, run: Run) -> Iterator[tuple[Run, Parts]]:
        """A staged test has no samples of its own, and its cause is in the failed stage's log.
        The command that repeats a part of a test comes from the whole test's record."""
        folder = self._index.folder(run.run_id)
        record = RunRecord(folder if folder.is_run else self.copy_so_far(run) or folder)
        wanted = {
            stage.run_id: PAGE_PARTS if stage is record.failed_stage else PAGE_PARTS & ~Parts.LOG
            for stage in record.stages[:_MOST_STAGES]
        }
        wanted[record.context.parent or record.context.triggered_by] = Parts.RECORD
        for run_id, parts in wanted.items():
            if run_id and (other := find_run(self._index, run_id)):
                yield other, parts

    def _bring(self, run: Run, parts: Parts, fetch: Fetch) -> None:
        folder, state = self._index.folder(run.run_id), self._index.state
        with self._store_of(run, fetch.asked_at) as store:
            stored = run_files.list_stored(store)
            is_finished = run_files.is_finished(stored)
            if stored and stored == fetch.stored and (folder.is_run or not is_finished):
                return
            if folder.log_path.exists() and not fetch.stored:
                parts &= ~Parts.LOG  # An earlier server fetched it, and it can be large.
            with store.download(parts, near=state) as copy:
                if is_finished:
                    self._index.add([RunRecord(keep(copy, str(run.uri), state))])
                else:
                    self._keep_unfinished(run, copy)
            fetch.stored, fetch.files = stored, run_files.stored_files(store, stored)

    def _keep_unfinished(self, run: Run, copy: RunRecord) -> None:
        with self._lock:
            if not self._unfinished:
                self._unfinished = Path(tempfile.mkdtemp(prefix=".fetch-", dir=self._index.state))
                atexit.register(shutil.rmtree, self._unfinished, ignore_errors=True)
        folder = home.folder_of(run.run_id, self._unfinished)
        merge(copy.folder, folder)
        folder.save_provenance("bucket", str(run.uri), None, None)
        folder.save_summary(copy.summary)

    def _store_of(self, run: Run, since: float) -> RunStore:
        courier = self.courier()
        return RunStore.for_history(
            str(run.uri), courier, lambda: max(since, courier.answered_at) + SILENCE_SECONDS
        )
