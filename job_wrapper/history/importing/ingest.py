"""Putting on record the runs that stores, folders and files hold."""

from collections.abc import Sequence
from dataclasses import replace

from job_wrapper.history.importing.importer import Importer
from job_wrapper.history.importing.sources import HOLDS_NOTHING, Reader, read_run_folder
from job_wrapper.history.index import Index
from job_wrapper.history.notes import keep_notes, name_of_note, parse_note
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.run import RunRecord
from job_wrapper.store.remote import PATIENCE_SECONDS, RunStore, Transfers, is_uri


def ingest(sources: Sequence[str], name: str | None, label: str | None) -> Transfers:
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
