"""The run that a request names: its record and its files, whether here or in the bucket."""

import contextlib
import itertools
import threading
from collections.abc import Iterator
from dataclasses import dataclass
from typing import IO

from job_wrapper.analysis.comparison import Comparison, compare
from job_wrapper.analysis.runs import Run
from job_wrapper.errors import Refusal
from job_wrapper.history import Index, find_run, last_good_before
from job_wrapper.record.run import RunRecord
from job_wrapper.record.summary import Outcome
from job_wrapper.store.remote import Parts
from job_wrapper.store.run_files import RunFile, local_files, open_local
from job_wrapper.web.fetching import Fetch
from job_wrapper.web.source import DataSource

# Requests share 40 threads, and a hung bucket must leave some of them to the pages.
_WAITERS = threading.BoundedSemaphore(20)


class Problem(Exception):
    """We will not or cannot answer. The message names the cause."""

    def __init__(self, status: int, message: str) -> None:
        super().__init__(message)
        self.status = status


class Fetching(Problem):
    """The answer is on its way from the bucket."""

    def __init__(self, run: Run) -> None:
        super().__init__(202, f"the run {run.run_id} is being fetched from the bucket")


@dataclass(frozen=True)
class FileList:
    files: list[RunFile]
    has_more: bool  # `search` narrows the list


def unknown_test(name: str) -> Problem:
    return Problem(404, f"no test named {name[:200]!r} has a run on record")


def known_run(index: Index, run_id: str) -> Run:
    """An id from a request becomes a path only once the index has it."""
    if not (run := find_run(index, run_id)):
        raise Problem(404, f"there is no run {run_id[:200]!r} on record")
    return run


def record_of(
    source: DataSource, run: Run, fetch: Fetch | None = None, *, waits: bool = False
) -> RunRecord:
    """A record that is not here is asked for, unless the caller has its `fetch` already.

    Raises Fetching while it is on its way, unless the caller `waits` for the bucket.
    """
    if not (fetch or source.index.folder(run.run_id).is_run):
        fetch = source.fetch(run, Parts.RECORD)
    if fetch and waits:
        wait_for(fetch)
    is_coming = fetch and fetch.is_under_way
    try:
        return RunRecord(source.folder_of(run))
    except (OSError, ValueError):
        if fetch and fetch.fault:
            raise Problem(502, fetch.fault) from None
        if is_coming:
            raise Fetching(run) from None
        if run.uri and run.outcome in (None, Outcome.LOST):
            how = f"`job-wrapper show {run.uri}` gives what it has sent"
            raise Problem(404, f"the run {run.run_id} has no whole record; {how}") from None
        raise Problem(404, f"the run {run.run_id} is no longer on record") from None


def whole_run(source: DataSource, run_id: str) -> Run:
    """Find the run and fetch its log and samples. This waits, so no page calls it."""
    run = known_run(source.index, run_id)
    if (fetch := source.fetch(run)) and not source.index.folder(run_id).log_path.exists():
        wait_for(fetch)
        if fetch.fault:
            raise Problem(502, fetch.fault)
    return run


def wait_for(fetch: Fetch) -> None:
    if fetch.is_under_way:
        with waiting_for_the_bucket():
            fetch.done.wait()


@contextlib.contextmanager
def waiting_for_the_bucket() -> Iterator[None]:
    if not _WAITERS.acquire(blocking=False):
        raise Problem(503, "too many requests are waiting for the bucket; try again")
    try:
        yield
    finally:
        _WAITERS.release()


def comparison_of(
    source: DataSource, record: RunRecord, against: str | None, *, waits: bool = False
) -> Comparison | None:
    """By default the run is compared with the last pass before it."""
    if against:
        return compare(record_of(source, known_run(source.index, against), waits=waits), record)
    try:
        good = last_good_before(source.index, Run.of(record))
        return compare(record_of(source, good, waits=waits), record) if good else None
    except Problem as problem:
        if problem.status != 404:
            raise
        return None  # It has been pruned.


def list_files(
    source: DataSource, run: Run, fetch: Fetch | None, search: str, limit: int
) -> FileList:
    """List the files whose name holds `search`. Until the bucket answers, only those here count."""
    known = fetch.files if fetch and fetch.files else local_files(source.index.folder(run.run_id))
    wanted = (each for each in known if search.lower() in each.name.lower())
    found = list(itertools.islice(wanted, limit + 1))
    return FileList(found[:limit], len(found) > limit)


def open_file(source: DataSource, run: Run, name: str) -> IO[bytes]:
    """A file that is in the bucket only is downloaded first, and not kept."""
    file = open_local(source.index.folder(run.run_id), name)
    if not file and source.fetcher and source.fetcher.can_fetch(run):
        try:
            with waiting_for_the_bucket():
                file = source.fetcher.open_file(run, name)
        except (Refusal, OSError) as error:
            raise Problem(502, str(error)) from None
    if not file:
        raise Problem(404, f"the run {run.run_id} has no file {name[:200]!r} to give")
    return file
