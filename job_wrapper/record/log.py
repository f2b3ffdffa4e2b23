"""The saved log. Past its cap it keeps the head and the tail.

The head grows in log.txt. The tail goes to parts named after their offset in the whole output, of
which the newest two are kept, so the files alone say what is missing and anyone can join them.
"""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

from job_wrapper.record.files import CHUNK_BYTES, chunks_of
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.layout import LOG

_LARGEST_PART = 32 << 20  # joining copies the tail, and that must fit into a cancel
_EARLIER = ".earlier-log"
_COMPARED_BYTES = 4096
_SEAM = b"\n[job-wrapper: the log was followed to here; below is what the platform still had]\n"


def omission(size: int, why: str) -> bytes:
    return f"\n[job-wrapper: {size} bytes left out here: {why}]\n".encode()


class LogWriter:
    """Saves a log within its cap. It never raises, and counts what the disk has `refused`."""

    def __init__(self, folder: RunFolder, cap: int) -> None:
        self._folder = folder
        self._part_size = min(cap // 4, _LARGEST_PART)
        self._room = cap - 2 * self._part_size
        self._paths = [folder / LOG]
        self._file: int | None = None
        self._lock = threading.Lock()
        self._closed = False
        self._unmarked = 0
        self._cap = cap
        self._size = 0
        self.refused = 0

    @property
    def was_capped(self) -> bool:
        return self._size > self._cap

    def write(self, data: bytes) -> None:
        with self._lock:
            if self._closed:
                return
            if self._unmarked and not self._store(omission(self._unmarked, "the disk was full")):
                self._unmarked = 0
            refused = len(data) if self._unmarked else self._store(data)
            self._unmarked += refused
            self.refused += refused

    def close(self) -> None:
        with self._lock:
            self._closed = True
            self._close_file()
        join_log(self._folder)

    def _store(self, data: bytes) -> int:
        """Return how many bytes the disk refused."""
        rest = memoryview(data)
        with contextlib.suppress(OSError):
            while rest:
                if not self._room:
                    self._start_part()
                if self._file is None:
                    self._file = os.open(self._paths[-1], os.O_WRONLY | os.O_CREAT, 0o666)
                written = os.write(self._file, rest[: self._room])
                self._size += written
                self._room -= written
                rest = rest[written:]
        return len(rest)

    def _start_part(self) -> None:
        self._close_file()
        self._paths.append(self._folder / f"{LOG}.{self._size:020d}")
        self._room = self._part_size
        if len(self._paths) > 3:
            self._paths.pop(1).unlink()

    def _close_file(self) -> None:
        if self._file is not None:
            descriptor, self._file = self._file, None
            with contextlib.suppress(OSError):
                os.close(descriptor)


def _pieces(folder: RunFolder) -> list[tuple[int, Path]]:
    parts = sorted(folder.path.glob(f"{LOG}.[0-9]*"))
    return [(0, folder / LOG), *((int(part.suffix[1:]), part) for part in parts)]


class LogReader:
    """Reads a log, finished or not. Each call to `read` goes on where the last one stopped."""

    def __init__(self, folder: RunFolder, position: int = 0) -> None:
        self._folder = folder
        self._position = position

    def read(self) -> Iterator[bytes]:
        for offset, path in _pieces(self._folder):
            with contextlib.suppress(FileNotFoundError), path.open("rb") as file:
                if offset > self._position:
                    yield omission(offset - self._position, "the log passed its cap")
                    self._position = offset
                file.seek(self._position - offset)
                while chunk := file.read(CHUNK_BYTES):
                    self._position += len(chunk)
                    yield chunk


def log_tail(folder: RunFolder, size: int) -> bytes:
    """About the last `size` bytes, saying so if there was more."""
    offset, path = _pieces(folder)[-1]
    try:
        start = max(0, offset + path.stat().st_size - size)
    except OSError:
        return b""
    tail = bytearray(omission(start, "this is the end of the log") if start else b"")
    for chunk in LogReader(folder, start).read():
        tail += chunk
        if len(tail) >= 2 * size:  # the workload may be writing faster than we read
            break
    return bytes(tail)


def join_log(folder: RunFolder) -> None:
    """Make one file of head and tail. If the disk has no room, the parts stay and still read."""
    (_, head), *parts = _pieces(folder)
    if not parts:
        return
    with contextlib.suppress(OSError):
        head_size = head.stat().st_size
        try:
            with head.open("ab") as file:
                file.writelines(LogReader(folder, head_size).read())
        except OSError:
            os.truncate(head, head_size)
            raise
        for _, part in parts:
            part.unlink()


def set_aside(folder: RunFolder) -> None:
    """Keep the log that a killed runner had relayed.

    Whoever takes over relays it again from its start, but the platform may have lost it by then.
    """
    join_log(folder)
    put_back_if_needed(folder)  # whoever took over before us may have been killed too
    with contextlib.suppress(FileNotFoundError):
        (folder / LOG).rename(folder / _EARLIER)
    for piece in folder.path.glob(f"{LOG}.*"):  # the disk had no room to join them
        piece.unlink()


def put_back_if_needed(folder: RunFolder) -> None:
    """Undo `set_aside`, unless the log that was relayed since holds all of the earlier one."""
    earlier, log = folder / _EARLIER, folder / LOG
    with contextlib.suppress(OSError):
        start = _start_of(earlier)
        log.touch()
        if start and not _start_of(log).startswith(start[: log.stat().st_size]):
            with earlier.open("ab") as whole:
                whole.write(_SEAM)
                whole.writelines(chunks_of(log))
        if earlier.stat().st_size > log.stat().st_size:
            earlier.replace(log)
        earlier.unlink(missing_ok=True)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_COMPARED_BYTES)
