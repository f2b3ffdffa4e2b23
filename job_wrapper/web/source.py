"""What the dashboard shows: a state folder, and perhaps a bucket whose runs are indexed there."""

import threading
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from pathlib import Path

from job_wrapper.analysis.runs import Run
from job_wrapper.history import Filter, Index, count_runs, list_runs
from job_wrapper.history.release import Standing, list_standings
from job_wrapper.history.store_index import StoreIndex
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.text import printable
from job_wrapper.store.remote import Parts, RunStore
from job_wrapper.suite import Suite
from job_wrapper.units import format_duration
from job_wrapper.web.fetching import PAGE_PARTS, Fetch, Fetcher

_FOLDER_SECONDS = 1
_FOLDER_PATIENCE_SECONDS = 120
_STANDINGS_SECONDS = 10
_RELISTING_SECONDS = 5


@dataclass
class Freshness:
    """How recently the state folder or the bucket was read."""

    read_at: float | None = None  # when the last read began that got to its end
    faults: list[str] = field(default_factory=list)  # of the last read that ended
    has_failed: bool = False  # The last read that ended did not get to its end.
    patience: float = float("inf")  # the age in seconds at which what was read is out of date
    followed_since: float = field(default_factory=time.time)

    @property
    def age(self) -> float:
        return max(0, time.time() - (self.read_at or self.followed_since))

    @property
    def is_overdue(self) -> bool:
        """This goes by the clock, since a read that hangs never reports a fault."""
        return self.age > self.patience

    @property
    def is_behind(self) -> bool:
        return self.has_failed or self.is_overdue

    @property
    def troubles(self) -> list[str]:
        overdue = f"no read has got to its end for {format_duration(round(self.age))}"
        return [overdue] * self.is_overdue + self.faults


class DataSource:
    """The index and the bucket that the pages read."""

    def __init__(self, state: Path, bucket: str | None) -> None:
        self.index, self.bucket = Index(state), bucket
        self.suite: Suite | None = None
        self.suite_flags: Sequence[str] = ()  # They name it in the commands that a page prints.
        self.filters: Sequence[str] = ()
        self.max_age: float | None = None
        self.tests: list[Standing] = []
        self.run_counts: dict[str, int] = {}
        self.on_change: list[Callable[[], object]] = []  # Each is called once `tests` is new.
        self.of_folder, self.of_bucket = Freshness(), Freshness()
        self.fetcher = Fetcher(self.index, bucket) if bucket else None
        self._is_served = False
        self._stale_at = 0.0
        self._refreshing_standings = threading.Lock()

    def read_folder(self) -> list[str]:
        has_changed = self.index.refresh()
        self.index.prepare_for_browsing()
        # Other processes write to the index too, and not all that they do shows in the counts.
        is_stale = time.monotonic() > self._stale_at
        if has_changed or is_stale or count_runs(self.index) != self.run_counts:
            self.refresh_standings()
        return []

    def refresh_standings(self) -> None:
        """Work out again where each test stands."""
        with self._refreshing_standings:  # Otherwise an older answer could replace a newer one.
            self.run_counts = count_runs(self.index)
            self.tests = list_standings(self.index)
            for listener in self.on_change:
                listener()
            self._stale_at = time.monotonic() + _STANDINGS_SECONDS

    def read_bucket(self, tests: Sequence[str] | None = None) -> list[str]:
        """Return what is wrong with single records. Raises Refusal if the bucket fails."""
        faults: list[str] = []
        if self.bucket and self.fetcher:
            with RunStore.for_history(self.bucket, self.fetcher.courier()) as store:
                StoreIndex(self.index, store, faults.append, str).read_many(tests)
        return [*map(printable, faults)]

    def follow(self, bucket_seconds: float) -> None:
        """Read the folder and the bucket in two threads, so that a slow bucket hides no run."""
        self._is_served = True
        self.of_folder = Freshness(time.time(), patience=_FOLDER_PATIENCE_SECONDS)
        _repeat(self.read_folder, self.of_folder, _pause_after_folder)
        if self.fetcher:
            self.fetcher.fresh_seconds = min(bucket_seconds, _RELISTING_SECONDS)
            self.of_bucket = Freshness(patience=2 * bucket_seconds)
            _repeat(
                self._follow_bucket,
                self.of_bucket,
                lambda took: max(bucket_seconds - took, took / 4),
            )

    def ab_results(self, test: str | None = None, most: int = 5) -> list[Run]:
        return list_runs(self.index, Filter(test, kind="ab"), most).runs

    def folder_of(self, run: Run) -> RunFolder:
        folder = self.index.folder(run.run_id)
        return (not folder.is_run and self.fetcher and self.fetcher.copy_so_far(run)) or folder

    def fetch(self, run: Run, parts: Parts = PAGE_PARTS) -> Fetch | None:
        """Ask for the run if it is from the bucket. A server does not wait; the report does."""
        if not (self.fetcher and self.fetcher.can_fetch(run)):
            return None
        fetch = self.fetcher.ask(run, parts)
        if not self._is_served:
            fetch.done.wait()
        return fetch

    def _follow_bucket(self) -> list[str]:
        faults = self.read_bucket()
        # A page must not call itself fresh while it shows the state from before this read.
        self.refresh_standings()
        return faults


def _pause_after_folder(took: float) -> float:
    """However large the history, requests keep most of the processor."""
    return max(_FOLDER_SECONDS, min(4 * took, 10 * _FOLDER_SECONDS))


def _repeat(
    read: Callable[[], list[str]], freshness: Freshness, pause: Callable[[float], float]
) -> None:
    """`pause` gives the seconds until the next read from those that the last one took."""

    def loop() -> None:
        while True:
            began, start = time.time(), time.monotonic()
            try:
                freshness.faults, freshness.read_at = read(), began
                freshness.has_failed = False
            except Exception as error:  # Otherwise the pages would go stale without a word.
                freshness.faults, freshness.has_failed = [str(error) or repr(error)], True
            time.sleep(pause(time.monotonic() - start))

    threading.Thread(target=loop, daemon=True).start()
