"""Reading a zstd file, for which Python has no module before 3.14.

A package would not reach the machines that get only the wrapper's own source. Nearly every Linux
has libzstd, since its package manager uses it.
"""

import ctypes
import io
import sys
from typing import IO, Any

from job_wrapper.record.files import CHUNK_BYTES

# By default the library refuses what `zstd --long=31` wrote. It takes only the memory that it uses.
_WINDOW_LOG_MAX, _LARGEST_WINDOW_LOG = 100, 31
_RESET_SESSION = 1

try:
    _library = ctypes.CDLL("libzstd.dylib" if sys.platform == "darwin" else "libzstd.so.1")
    _library.ZSTD_createDCtx.restype = ctypes.c_void_p
    _library.ZSTD_decompressStream.restype = ctypes.c_ssize_t  # An error's code is negative.
    _set_parameter = _library.ZSTD_DCtx_setParameter
except (OSError, AttributeError) as error:
    raise ImportError("libzstd 1.4 or later is not installed") from error


class _Buffer(ctypes.Structure):
    _fields_ = (("data", ctypes.c_char_p), ("size", ctypes.c_size_t), ("used", ctypes.c_size_t))


class ZstdFile(io.RawIOBase):
    """The unpacked content. A seek backwards unpacks again from the start, as gzip's does."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file, self._input, self._position = file, _Buffer(), 0
        self._context = ctypes.c_void_p(_library.ZSTD_createDCtx())
        _set_parameter(self._context, _WINDOW_LOG_MAX, _LARGEST_WINDOW_LOG)

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def readinto(self, target: Any) -> int:
        memory = (ctypes.c_char * len(target)).from_buffer(target)
        output = _Buffer(ctypes.addressof(memory), len(target))
        while True:
            if self._input.used == self._input.size:
                self._input = _Buffer(chunk := self._file.read(CHUNK_BYTES), len(chunk))
            buffers = ctypes.byref(output), ctypes.byref(self._input)
            if _library.ZSTD_decompressStream(self._context, *buffers) < 0:
                raise ValueError("the zstd data is damaged")
            if output.used or not self._input.size:
                self._position += output.used
                return int(output.used)

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        while whence == io.SEEK_END and self.read(CHUNK_BYTES):
            pass
        goal = offset if whence == io.SEEK_SET else self._position + offset
        if goal < self._position:
            _library.ZSTD_DCtx_reset(self._context, _RESET_SESSION)
            self._file.seek(0)
            self._input, self._position = _Buffer(), 0
        while self._position < goal and self.read(min(CHUNK_BYTES, goal - self._position)):
            pass
        return self._position

    def close(self) -> None:
        if not self.closed:
            _library.ZSTD_freeDCtx(self._context)
        super().close()
