"""The files that a workload leaves for us: its results and its artifact."""

import errno
import json
import os
import time
from collections.abc import Callable, Iterator
from pathlib import Path

from job_wrapper.record.files import replace_file
from job_wrapper.record.folder import ARTIFACTS, RunFolder
from job_wrapper.wrapper.masking import MaskedStream, Masker
from job_wrapper.wrapper.signals import Deadline

LARGEST_CHECKED_RESULTS = 16 << 20
_CHUNK = 1 << 20  # larger ones leave the CPU's cache, and copy more slowly

Stamp = list[int]


def stamp_of(path: Path) -> Stamp | None:
    """Differs after any write to the file, or its replacement. None if there is no such file."""
    try:
        status = path.stat()
    except OSError:
        return None
    return [status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns]


class ResultsFile:
    """Make it before any command runs, to tell an earlier run's file without deleting that."""

    def __init__(self, path: Path, masker: Masker, *, is_new: bool = False) -> None:
        self.path = path
        self._masker = masker
        self._earlier = None if is_new else stamp_of(path)

    @property
    def is_stale(self) -> bool:
        return self._earlier is not None and stamp_of(self.path) == self._earlier

    @property
    def was_written(self) -> bool:
        return os.path.isfile(self.path) and not self.is_stale

    @property
    def is_small(self) -> bool:
        return self.path.stat().st_size <= LARGEST_CHECKED_RESULTS

    def read(self) -> tuple[bytes, str | None]:
        """A small file with its secrets masked, and what there is to say about it."""
        original = self.path.read_bytes()
        fault, text = _fault_in(original), _as_utf8(original)
        masked = self._masker.mask(text) if fault else self._masker.mask_json(text)
        if masked == text and text is not original:  # keep the encoding that it came in
            masked = self._masker.mask(original) if fault else original
        if fault:
            return masked, f"{fault}; it is kept as it is"
        return masked, None if masked == original else "held a secret's value, which is masked"

    def masked_chunks(self, deadline: Deadline) -> Iterator[bytes]:
        stream = MaskedStream(self._masker)
        for chunk in _chunks(self.path, deadline):
            yield stream.feed(chunk)
        yield stream.flush()


def _as_utf8(content: bytes) -> bytes:
    """PowerShell writes UTF-16, in which a secret would not be found."""
    encoding = json.detect_encoding(content)
    return content if "8" in encoding else content.decode(encoding, "replace").encode()


def _fault_in(content: bytes) -> str | None:
    try:
        # Only its form matters, and its values could take many times its size.
        results = json.loads(content, object_hook=type, parse_float=len, parse_int=len)
    except MemoryError:
        return None
    except (ValueError, RecursionError) as error:
        return f"is not valid JSON ({error})" if content.strip() else "is empty"
    return None if results is dict else "is not a JSON object"


def artifact_name(source: Path) -> str:
    return f"{ARTIFACTS}/{Path(os.path.abspath(source)).name or 'root'}"


def artifact_files(
    source: Path, folder: RunFolder, on_unreadable: Callable[[OSError], object], base: str = ""
) -> Iterator[tuple[str, Path]]:
    """The file, or the files of the folder, with the names that they get in the record."""
    base = base or artifact_name(source)
    if source.is_file():
        yield base, source
    elif source.is_dir():
        runs = folder.path.parent.resolve()
        for parent, subfolders, names in os.walk(source, onerror=on_unreadable):
            subfolders[:] = [name for name in subfolders if Path(parent, name).resolve() != runs]
            for path in (Path(parent, name) for name in names):
                if path.is_file():
                    yield f"{base}/{path.relative_to(source)}", path


def copy_artifact(source: Path, target: Path, deadline: Deadline) -> None:
    """Raises OSError. A hard link would be faster, but the next run could write through it."""
    target.parent.mkdir(parents=True, exist_ok=True)
    replace_file(target, _chunks(source, deadline))


def _chunks(path: Path, deadline: Deadline) -> Iterator[bytes]:
    with path.open("rb") as file:
        while chunk := file.read(_CHUNK):
            yield chunk
            if time.monotonic() > deadline() and file.peek(1):
                raise TimeoutError(errno.ETIME, "there was no time left")
