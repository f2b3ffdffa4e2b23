"""The runs on this machine: finding one by what a person calls it, fetching, and pruning."""

import contextlib
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from job_wrapper.errors import Refusal, Warn
from job_wrapper.record import layout
from job_wrapper.record.folder import RunFolder, finish_deletions
from job_wrapper.record.home import home, run_folders
from job_wrapper.record.run import RunRecord
from job_wrapper.record.summary import Summary, timestamp
from job_wrapper.store.delivery import Delivery
from job_wrapper.store.recovery import recover
from job_wrapper.store.remote import Parts, RunStore, Transfers, is_uri, keep

Around = Callable[[RunRecord], contextlib.AbstractContextManager[None]]


def find_local(reference: str) -> RunFolder:
    """Find a run by its id, by a unique start of that, or as `last`."""
    folders = run_folders()
    if reference == "last":
        # A stage, or a triggered test, is newer than the run that it is part of.
        own = next((each for each in reversed(folders) if not _is_part_of_another(each)), None)
        matches = [own] if own else folders[-1:]
    else:
        matches = [each for each in folders if reference and each.run_id.startswith(reference)]
    if not matches:
        advice = "see `job-wrapper runs`, or give the URI of a run from another machine"
        raise Refusal(f"no run matches {reference!r} in {home()}; {advice}")
    if len(matches) > 1:
        newest = ", ".join(folder.run_id for folder in matches[-3:])
        raise Refusal(f"{reference!r} matches {len(matches)} runs, such as {newest}")
    return matches[0]


def load(folder: RunFolder) -> RunRecord:
    """The run as it stands now. If nothing is left to finish it, it is first recorded as lost."""
    try:
        recover(folder)
        return RunRecord(folder)
    except (OSError, ValueError) as error:
        raise Refusal(f"the summary in {folder.path} cannot be read: {error}") from None


def load_each(folders: Iterable[RunFolder], on_fault: Warn) -> Iterator[RunRecord]:
    """Load each run that can be read, so that a damaged one does not hide the others."""
    for folder in folders:
        try:
            yield load(folder)
        except Refusal as fault:
            on_fault(str(fault))


@contextlib.contextmanager
def open_run(reference: str, parts: Parts = Parts.RECORD) -> Iterator[RunRecord]:
    """A run on this machine, or a temporary copy of those parts of a run in a store."""
    if is_uri(reference):
        with RunStore(reference) as store, store.download(parts) as copy:
            yield copy
    else:
        yield load(find_local(reference))


def open_runs(references: Iterable[str], transfers: Transfers) -> Iterator[RunRecord]:
    """Yield those runs, or all of a store's, one at a time: a store may hold more than we can."""
    for reference in references:
        faults, is_empty = len(transfers.faults), True
        if is_uri(reference):
            with RunStore(reference, transfers=transfers) as store:
                for record in store.finished_records():
                    is_empty = False
                    yield record
        if is_empty and len(transfers.faults) == faults:  # It is here, or it has not finished.
            with open_run(reference) as record:
                yield record


def uri_of(record: RunRecord) -> str | None:
    """The run's place in the store that it is due in, or that it came from."""
    came = record.provenance
    synced_from = came.source if came and came.kind == "bucket" else None
    return Delivery.load(record.folder, record.summary).run_uri or synced_from


def line_of(record: RunRecord) -> Summary:
    return record.line(record.summary.uri or uri_of(record))


def shared_uri(record: RunRecord) -> str | None:
    """The URI, once the store has enough of the run for another machine to repeat it."""
    return None if {layout.SUMMARY, layout.CONTEXT} & {*undelivered(record)} else uri_of(record)


def undelivered(record: RunRecord) -> list[str]:
    """What the store still lacks. Unlike the summary's own list, this can name the summary."""
    is_over = record.summary.outcome is not None
    return Delivery.load(record.folder, record.summary).pending() if is_over else []


def fetch(reference: str, to: Path | None, warn: Warn) -> tuple[str, Path]:
    """Put a stored run on record, and copy its files `to` a folder. Return its id and place."""
    with contextlib.ExitStack() as stack:
        if is_uri(reference):
            home().mkdir(parents=True, exist_ok=True)
            store = stack.enter_context(RunStore(reference))
            record = stack.enter_context(store.download(Parts.ALL, near=home()))
            if record.summary.outcome:
                folder = keep(record, str(store.root), home())
            else:
                warn("the run has not finished there, so it is not put on record here")
                folder, to = record.folder, to or Path(record.run_id)
        else:
            folder = (record := load(find_local(reference))).folder
        if to:
            folder.export(to)
    return record.run_id, to.absolute() if to else folder.path


def prunable(*, ingested: bool, on_fault: Warn) -> list[RunRecord]:
    """The runs that may go, oldest first. No store could give back what was ingested from files."""
    records = load_each(run_folders(), on_fault)
    return [r for r in records if ingested or not r.provenance or r.provenance.is_whole_record]


def prune(
    records: list[RunRecord], age: float, newest_kept: int, around: Around, *, dry_run: bool
) -> Iterator[tuple[RunRecord, str | None]]:
    """Delete the runs that are old enough. Yield each with the reason if it had to be kept.

    Each deletion takes place within `around(record)`.
    """
    if not dry_run:
        finish_deletions(home() / "runs")
    cutoff = timestamp(max(0, time.time() - age))
    for record in records[: max(0, len(records) - newest_kept)]:
        if (record.summary.started_at or "") <= cutoff:
            yield record, _delete_unless_needed(record, around, dry_run)


def _delete_unless_needed(record: RunRecord, around: Around, dry_run: bool) -> str | None:
    folder = record.folder
    with folder.claimed_if_free() as is_free, folder.owned_if_free() as is_unowned:
        if not (is_free and is_unowned and record.summary.outcome):
            return "it is still running or uploading"
        if folder.has_a_job:
            return "it holds the only handle of its job; `attach` or `cancel` it"
        if pending := undelivered(record):
            return f"the store lacks {', '.join(pending)}"
        try:
            if not dry_run:
                with around(record):
                    folder.delete()
        except OSError as error:
            return f"it could not be deleted ({error.strerror})"
    return None


def _is_part_of_another(folder: RunFolder) -> bool:
    with contextlib.suppress(OSError, ValueError):
        return RunRecord(folder).context.is_part_of_another
    return False
