"""file://: a folder on a local or mounted file system."""

import contextlib
import os
import shutil
import stat
from collections.abc import Iterator

from uploaders.location import Location
from uploaders.stores.common import explain_general, no_such_object
from uploaders.tasks import StoreError
from uploaders.transfer import BLOCK_BYTES, PARTIAL_PREFIX, Sink, Source, open_sink, partial_path

_ABSENT = (FileNotFoundError, NotADirectoryError)


class LocalStore:
    def put(self, location: Location, source: Source) -> None:
        with open_sink(location.key, source.transfer) as sink:
            shutil.copyfileobj(source, sink, BLOCK_BYTES)

    def get(self, location: Location, sink: Sink) -> None:
        try:
            with open(location.key, "rb") as file:
                shutil.copyfileobj(file, sink, BLOCK_BYTES)
        except (*_ABSENT, IsADirectoryError):
            raise no_such_object(location) from None

    def delete(self, location: Location) -> None:
        with contextlib.suppress(*_ABSENT):
            os.unlink(location.key)

    def objects(self, location: Location, deep: bool) -> Iterator[tuple[str, float]]:
        def raise_unless_absent(error: OSError) -> None:
            # To browse below a file is an error, or a mistyped store would seem to be empty.
            if not isinstance(error, _ABSENT if deep else FileNotFoundError):
                raise error

        for folder, below, names in os.walk(location.key, onerror=raise_unless_absent):
            for path in (
                os.path.join(folder, n) for n in names if not n.startswith(PARTIAL_PREFIX)
            ):
                with contextlib.suppress(OSError):  # it is gone, or is a broken link
                    if stat.S_ISREG((status := os.stat(path)).st_mode):
                        yield os.path.relpath(path, location.key), status.st_mtime
            if not deep:
                yield from ((f"{name}/", 0) for name in below)
                return

    def probe(self, location: Location) -> None:
        partial = partial_path(location.key)
        try:
            with open(partial, "xb", buffering=0) as file:
                os.unlink(partial)
                file.write(b"\0")  # A full disk still has room for an empty file.
        except OSError as error:
            error.filename = os.path.dirname(partial)
            raise

    def explain(self, error: Exception, location: Location, action: str) -> StoreError:
        return explain_general(error)
