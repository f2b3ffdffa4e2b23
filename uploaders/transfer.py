"""One try at one task: its progress, and the local file that it reads or writes."""

import contextlib
import io
import math
import os
import random
import stat
import threading
import time
from collections.abc import Iterator

from uploaders.tasks import StoreError, Task

SMALL_BYTES = 1024 * 1024
# How long a connection may be silent. The SDKs enforce it; they do not notice a slow drip.
SOCKET_TIMEOUT_SECONDS = 10.0

_FIRST_STALL_SECONDS = 2.0
# A large transfer shows progress only now and then: once for each part, at worst.
_LARGE_STALL_SECONDS = 120.0
_FIRST_PAUSE_SECONDS = 0.1
_LONGEST_PAUSE_SECONDS = 3.0
BLOCK_BYTES = 256 * 1024
PARTIAL_PREFIX = ".uploaders-partial-"


class Transfer:
    """A try's state, shared by the thread that makes it and the batch that watches for a stall."""

    def __init__(
        self, task: Task, index: int, number: int, is_large: bool, is_urgent: bool
    ) -> None:
        self.task = task
        self.index = index  # of the task in its batch
        self.number = number  # of the try, from 1
        self.is_large = is_large
        self.is_urgent = is_urgent
        self.abandoned = threading.Event()
        self.ended = threading.Event()
        self.has_news = False  # the store has sent something since the batch last looked
        # The clock starts once credentials are found. That can be slow, and the SDK limits it.
        self._last_progress = math.inf

    def progress(self) -> None:
        """Note that the transfer is alive. If it has been abandoned, raise StoreError."""
        if self.abandoned.is_set():
            raise StoreError("the transfer was abandoned")
        self._last_progress = time.monotonic()

    def stall_seconds(self) -> float:
        if self.is_large:
            return _LARGE_STALL_SECONDS
        if self.number == 1 and self.is_urgent:
            return _FIRST_STALL_SECONDS
        return SOCKET_TIMEOUT_SECONDS

    def is_stalled(self) -> bool:
        return time.monotonic() - self._last_progress > self.stall_seconds()


def pause_after(failures: int) -> float:
    ceiling = _FIRST_PAUSE_SECONDS * 2.0 ** min(failures - 1, 10)
    return min(ceiling, _LONGEST_PAUSE_SECONDS) * random.uniform(0.5, 1.0)


class Source(io.RawIOBase):
    """A fixed stretch of a file or of bytes. A log that grows is sent as it was when opened."""

    def __init__(
        self, content: io.FileIO | bytes, start: int, size: int, transfer: Transfer
    ) -> None:
        self.size = size
        self.transfer = transfer
        self._content = content
        self._start = start
        self._position = 0

    def part(self, start: int, size: int) -> "Source":
        """Return an independent reader of a part of this one, which another thread may use."""
        size = min(size, self.size - start)
        return Source(self._content, self._start + start, size, self.transfer)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        origins = {os.SEEK_SET: 0, os.SEEK_CUR: self._position, os.SEEK_END: self.size}
        self._position = origins[whence] + offset
        return self._position

    def read(self, size: int | None = -1) -> bytes:
        left = self.size - self._position
        if left <= 0:
            # It is too late to stop: the store has every byte, and only its answer tells when
            # the write has landed, which a later write to the same object must wait for.
            return b""
        self.transfer.progress()
        size = left if size is None or size < 0 else min(size, left)
        offset = self._start + self._position
        if isinstance(self._content, bytes):
            block = self._content[offset : offset + size]
        else:
            block = os.pread(self._content.fileno(), size, offset)
            if len(block) < size:
                raise StoreError(f"{self._content.name} shrank as it was read", retryable=True)
        self._position += size
        return block


class Sink:
    def __init__(self, file: io.BufferedWriter, transfer: Transfer) -> None:
        self._file = file
        self._transfer = transfer
        self._written = 0

    def write(self, block: bytes) -> int:
        self._transfer.progress()
        self._transfer.has_news = True
        self._written += len(block)
        if self._written > SMALL_BYTES:
            self._transfer.is_large = True
        return self._file.write(block)


@contextlib.contextmanager
def open_source(transfer: Transfer) -> Iterator[Source]:
    task = transfer.task
    if task.data is not None:
        yield Source(task.data, 0, len(task.data), transfer)
        return
    assert task.path is not None
    # Without O_NONBLOCK, opening a named pipe waits for a writer.
    with io.FileIO(task.path, opener=lambda path, how: os.open(path, how | os.O_NONBLOCK)) as file:
        status = os.fstat(file.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise StoreError(f"{task.path} is not a regular file")
        yield Source(file, 0, status.st_size, transfer)


@contextlib.contextmanager
def open_sink(path: str | os.PathLike[str], transfer: Transfer) -> Iterator[Sink]:
    """Write `path` whole or not at all. A failure leaves not even its folders behind."""
    partial = partial_path(path)
    try:
        with open(partial, "xb") as file:
            yield Sink(file, transfer)
        transfer.progress()
        os.makedirs(os.path.dirname(os.path.abspath(path)), exist_ok=True)
        os.replace(partial, path)
    except BaseException as error:
        with contextlib.suppress(OSError):
            os.unlink(partial)
        if isinstance(error, OSError) and error.filename == partial:
            error.filename = os.fspath(path)
        raise


def partial_path(path: str | os.PathLike[str]) -> str:
    """A new name in the nearest folder above `path` that exists, and so on its file system."""
    folder = os.path.dirname(os.path.abspath(path))
    while not os.path.lexists(folder):
        folder = os.path.dirname(folder)
    return os.path.join(folder, PARTIAL_PREFIX + os.urandom(8).hex())
