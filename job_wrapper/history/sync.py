"""Bringing other machines' runs into this one's history: from the team's store, or from files."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TypeVar

from job_wrapper.analysis.runs import Run
from job_wrapper.errors import Warn
from job_wrapper.history.importing.importer import Importer
from job_wrapper.history.importing.sources import HOLDS_NOTHING, Reader, read_run_folder
from job_wrapper.history.index import Index
from job_wrapper.history.notes import keep_notes, name_of_note, parse_note
from job_wrapper.history.store_index import StoreIndex
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.run import RunRecord
from job_wrapper.record.text import printable
from job_wrapper.store.remote import PATIENCE_SECONDS, RunStore, Transfers, is_uri
from uploaders import parse_uri

Answer = TypeVar("Answer")


def open_history(upload: str | None, tests: Sequence[str] | None, warn: Warn) -> Index:
    """This machine's index, up to date with the store. Raises Refusal if that cannot be read."""
    return ask_history(upload, tests, warn, lambda index: index)


def ask_history(
    upload: str | None, tests: Sequence[str] | None, warn: Warn, ask: Callable[[Index], Answer]
) -> Answer:
    """Like `open_history`, but damage that only the question comes upon is mended too."""
    index = Index()

    def fill_and_ask() -> Answer:
        index.refresh()
        if upload:
            read_store(index, upload, tests, warn, on_delay=warn)
        return ask(index)

    return index.whole(fill_and_ask)


def read_store(
    index: Index, uri: str, tests: Sequence[str] | None, warn: Warn, on_delay: Warn = str
) -> None:
    """Index the store's runs of those tests, or of all. Their folders stay there.

    `warn` is told of each record that cannot be read, and `on_delay` why it takes long.
    """
    with RunStore.for_history(uri) as store:
        StoreIndex(index, store, lambda text: warn(printable(text)), on_delay).read_many(tests)


def copy_records(index: Index, store: RunStore, runs: Iterable[Run]) -> None:
    """Bring the small files of those of the runs that are in that store and not here."""
    prefix = f"{str(store.root).removesuffix('/')}/"
    absent = (run.uri for run in runs if not index.folder(run.run_id).is_finished)
    if places := {parse_uri(uri) for uri in absent if uri and uri.startswith(prefix)}:
        index.add(map(RunRecord, store.copy_runs(store.browse(places), index.state)))


def ingest(sources: Sequence[str], name: str | None, label: str | None) -> Transfers:
    """Put on record the runs in stores, folders and files."""
    index, done = Index(), Transfers()
    for uri in filter(is_uri, sources):
        before = replace(done, faults=[*done.faults])
        _ingest_store(index, uri, name, label, done)
        if done == before:
            done.faults.append(f"{uri}: {HOLDS_NOTHING}")
    reader = Reader(name, label, done.faults.append)
    files = (source for source in sources if not is_uri(source))
    Importer(index, done, label).add(run for source in files for run in reader.read(source))
    index.refresh(thorough=True)  # an earlier ingest may have been killed before it indexed
    return done


def _ingest_store(
    index: Index, uri: str, name: str | None, label: str | None, done: Transfers
) -> None:
    """Copy the finished runs and the notes under `uri`, however they are laid out there."""
    with RunStore(uri, transfers=done, patience=PATIENCE_SECONDS) as store:
        importer = Importer(index, done, label)

        def import_rays(copy: RunFolder, source: str) -> None:
            importer.add([read_run_folder(copy, "bucket", source, name)])

        listing = store.list_folders([store.root])
        files = (folder.child(each) for folder, names in listing.items() for each in names)
        notes = {file: note for file in files if (note := name_of_note(file))}
        for file, content in store.read(notes).items():
            try:
                keep_notes(index, {notes[file]: parse_note(content)})
            except (ValueError, RecursionError) as error:
                done.faults.append(f"{file}: {error}")
        index.add(map(RunRecord, store.copy_runs(listing, index.state, label, import_rays)))
