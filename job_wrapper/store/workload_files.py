"""The files that a workload leaves for us: its results and its artifact."""

import codecs
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from job_wrapper.deadline import Deadline
from job_wrapper.masking.files import masked_chunks
from job_wrapper.masking.masker import Masker
from job_wrapper.record.files import chunks_of
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.layout import ARTIFACTS
from job_wrapper.store import old_outputs
from job_wrapper.store.folder_walk import Omission, files_below

LARGEST_CHECKED_RESULTS = 16 << 20

Stamp = list[int]
Stamps = dict[Path, Stamp | None]


def stamp_of(path: Path) -> Stamp | None:
    """A value that differs after any write to the file, or its replacement. None if absent."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class ResultsFile:
    """A file for results, watched from before any command runs to tell who wrote it."""

    def __init__(self, path: Path, masker: Masker, *, is_new: bool = False) -> None:
        self.path = path
        self._masker = masker
        self._earlier = None if is_new else stamp_of(path)
        self._prepared: Stamp | None = None
        self.workload_has_started = True

    def start_workload(self, prepared: Stamp | None) -> None:
        """`prepared` is the stamp that the prepare commands left on the file."""
        self._prepared, self.workload_has_started = prepared, True

    def is_same_as(self, other: "ResultsFile") -> bool:
        return os.path.realpath(self.path) == os.path.realpath(other.path)

    @property
    def is_stale(self) -> bool:
        return self._earlier is not None and stamp_of(self.path) == self._earlier

    @property
    def is_from_prepare(self) -> bool:
        if not os.path.isfile(self.path) or self.is_stale:
            return False
        return not self.workload_has_started or stamp_of(self.path) == self._prepared

    @property
    def was_written(self) -> bool:
        """Whether the workload wrote it."""
        return os.path.isfile(self.path) and not (self.is_stale or self.is_from_prepare)

    @property
    def is_small(self) -> bool:
        return self.path.stat().st_size <= LARGEST_CHECKED_RESULTS

    @property
    def is_json(self) -> bool:
        return _is_json(self.path.read_bytes())

    def read(self) -> tuple[bytes, bool]:
        """A small file with its secrets masked, and whether it had any."""
        original = self.path.read_bytes()
        is_json = _is_json(original)
        # PowerShell writes UTF-16, in which a secret would not be found.
        text = original.decode(json.detect_encoding(original), "replace").encode()
        masked = self._masker.mask_json(text) if is_json else self._masker.mask(text)
        if masked == text:  # The file then keeps the encoding that it came in.
            masked = original if is_json else self._masker.mask(original)
        return masked, masked != original

    def masked_chunks(self, deadline: Deadline) -> Iterator[bytes]:
        """A large file with its secrets masked."""
        chunks = chunks_of(self.path, deadline)
        with self.path.open("rb") as file:
            encoding = json.detect_encoding(file.read(4))
        if self._masker.secrets and not encoding.startswith("utf-8"):
            chunks = map(str.encode, codecs.iterdecode(chunks, encoding, "replace"))
        return masked_chunks(chunks, self._masker, is_json=True)


def _is_json(content: bytes) -> bool:
    try:
        # Only its form matters, and its values could take many times its size.
        json.loads(content, object_hook=type, parse_float=len, parse_int=len)
    except MemoryError:
        return True
    except (ValueError, RecursionError):
        return False
    return True


def artifact_files(
    source: Path, folder: RunFolder, on_omission: Callable[[Omission], object] = lambda _: None
) -> Iterator[Path]:
    """The file, or the files of the folder, less those that we keep there ourselves."""
    ours = folder.path.parent, folder.path, folder / ARTIFACTS, old_outputs.shelf_of(folder)
    return files_below(
        source, on_omission, skipped_names=[old_outputs.NEARBY], skipped_folders=ours
    )


def stamps_below(source: Path, folder: RunFolder) -> Stamps:
    return {file: stamp_of(file) for file in artifact_files(source, folder)}
