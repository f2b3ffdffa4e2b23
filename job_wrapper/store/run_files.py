"""The files of one run that may be handed to anyone who can read its record.

They are the ones that a store gets. A workload can write into its run's folder, so no link there
is followed.
"""

import contextlib
import os
import stat
import tempfile
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import IO

from job_wrapper.record import layout
from job_wrapper.record.folder import RunFolder
from job_wrapper.store.delivery import Delivery
from job_wrapper.store.remote import Files, RunStore


@dataclass(frozen=True)
class RunFile:
    name: str  # its path from the run's folder
    size: int | None = None  # A store's listing does not give it.

    @property
    def is_artifact(self) -> bool:
        return layout.is_artifact(self.name)


def local_files(folder: RunFolder) -> Iterator[RunFile]:
    """A run's files, with its artifacts last. The folder is read only as far as the caller goes."""
    unmasked = _unmasked(folder)
    for parent, folders, files in os.walk(folder.path):
        prefix = f"{parent}/".removeprefix(f"{folder.path}/")
        folders[:] = sorted(each for each in folders if prefix or each == layout.ARTIFACTS)
        for name in sorted(prefix + file for file in files):
            if _is_shared(name) and not name.startswith(unmasked):
                with contextlib.suppress(OSError):
                    if stat.S_ISREG((status := os.lstat(folder / name)).st_mode):
                        yield RunFile(name, status.st_size)


def open_local(folder: RunFolder, name: str) -> IO[bytes] | None:
    """Open one of a run's files, or return None unless `local_files` would list it."""
    if not _is_shared(name) or name.startswith(_unmasked(folder)):
        return None
    with contextlib.suppress(OSError, ValueError), contextlib.ExitStack() as opened:
        opened.callback(os.close, descriptor := os.open(folder.path, os.O_RDONLY))
        # Each step is opened from the one before it, so a link cannot be slipped in between a
        # check and its use. Without O_NONBLOCK, opening a pipe would wait for a writer.
        flags = os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK
        for step in name.split("/"):
            opened.callback(os.close, descriptor := os.open(step, flags, dir_fd=descriptor))
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            return open(os.dup(descriptor), "rb")
    return None


def list_stored(store: RunStore) -> Files:
    """Every object of the run at the store's URI, by its path from there."""
    root = store.root
    return {
        place.child(name).key.removeprefix(f"{root.key}/"): arrival
        for place, files in store.list_folders([root]).items()
        for name, arrival in files.items()
    }


def is_finished(stored: Files) -> bool:
    return layout.SUMMARY in stored


def stored_files(store: RunStore, stored: Files) -> list[RunFile]:
    """The files among those of `list_stored` that may be handed out."""
    if store.root.scheme == "file":
        return list(local_files(RunFolder(Path(store.root.key))))
    return sorted(map(RunFile, filter(_is_shared, stored)), key=lambda f: (f.is_artifact, f.name))


def open_stored(store: RunStore, name: str, near: Path) -> IO[bytes] | None:
    """Open a copy, made in `near`, of a file that `stored_files` would list. Raises Refusal."""
    if store.root.scheme == "file":
        return open_local(RunFolder(Path(store.root.key)), name)
    with tempfile.TemporaryDirectory(prefix=".fetch-", dir=near) as scratch:
        copy = Path(scratch, "copy")
        # The file stays readable once its folder is removed, and is gone when it is closed.
        return copy.open("rb") if _is_shared(name) and store.get(name, copy) else None


def _is_shared(name: str) -> bool:
    return name == layout.SUMMARY or layout.belongs_in_record(name)


def _unmasked(folder: RunFolder) -> tuple[str, ...]:
    """How the names start of the files that may still hold a secret.

    What a workload writes is masked when its run ends, so until then that is every name.
    """
    with contextlib.suppress(OSError, ValueError):
        if not folder.is_under_way:
            return tuple(Delivery.load(folder, folder.summary()).unscreened)
    return ("",)
