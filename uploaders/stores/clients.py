"""Doing one task on whichever store its URI names. Each store's SDK is loaded on first use."""

import math
import threading
import time
from collections.abc import Iterator
from typing import Protocol

from uploaders.location import Location, parse_uri
from uploaders.stores.common import AccessDeniedError, RefusedKeyError, explain_general
from uploaders.tasks import StoreError
from uploaders.transfer import Sink, Source, Transfer, open_sink, open_source

# Looking for credentials takes seconds when there are none, so it is not done for every file.
_REOPEN_SECONDS = 5.0


class Store(Protocol):
    """One scheme's client. A method makes one try, from any thread, and may raise SDK errors."""

    def put(self, location: Location, source: Source) -> None: ...

    def get(self, location: Location, sink: Sink) -> None: ...

    def delete(self, location: Location) -> None: ...

    def objects(self, location: Location, deep: bool) -> Iterator[tuple[str, float]]: ...

    def probe(self, location: Location) -> None: ...

    def explain(self, error: Exception, location: Location, action: str) -> StoreError: ...


class StoreClients:
    """Keeps each store open, and turns whatever goes wrong into a StoreError."""

    def __init__(self) -> None:
        self._locks = {scheme: threading.Lock() for scheme in ("file", "s3", "gs")}
        # For each scheme: when it was opened, and what came of that.
        self._opened: dict[str, tuple[float, Store | StoreError]] = {}

    def perform(self, transfer: Transfer) -> dict[str, float]:
        try:
            location = parse_uri(str(transfer.task.uri))
        except ValueError as error:
            raise StoreError(str(error)) from None
        store = self._open(location.scheme)
        try:
            return _perform_explained(store, location, transfer)
        except AccessDeniedError as error:
            refusal = error
        # An SDK reads its settings once. Since then, hours ago perhaps, a prepare command may have
        # written a credentials file, or an agent may have renewed it.
        reopened = self._open(location.scheme, refused=store)
        if reopened is store and not isinstance(refusal, RefusedKeyError):
            raise refusal
        # Inside the handler, the refusal would be taken for the cause of any new error.
        return _perform_explained(reopened, location, transfer)

    def _open(self, scheme: str, refused: Store | None = None) -> Store:
        with self._locks[scheme]:
            opened_at, store = self._opened.get(scheme, (-math.inf, StoreError("not yet open")))
            is_of_use = store is not refused and not isinstance(store, StoreError)
            if not is_of_use and time.monotonic() - opened_at >= _REOPEN_SECONDS:
                try:
                    store = _connect(scheme)
                except Exception as error:
                    store = refused or explain_general(error)
                self._opened[scheme] = time.monotonic(), store
            if isinstance(store, StoreError):
                raise store.with_traceback(None)
            return store


def _connect(scheme: str) -> Store:
    if scheme == "s3":
        from uploaders.stores.s3 import S3Store

        return S3Store()
    if scheme == "gs":
        from uploaders.stores.gcs import GcsStore

        return GcsStore()
    from uploaders.stores.local import LocalStore

    return LocalStore()


def _perform_explained(store: Store, location: Location, transfer: Transfer) -> dict[str, float]:
    try:
        return _perform(store, location, transfer)
    except StoreError:
        raise
    except Exception as error:
        failure = store.explain(error, location, transfer.task.action)
        if transfer.task.action == "delete" and failure.missing:
            return {}
        raise failure from error


def _perform(store: Store, location: Location, transfer: Transfer) -> dict[str, float]:
    transfer.progress()
    task, listing = transfer.task, {}
    if task.action in ("list", "browse"):
        is_deep = task.action == "list"
        for name, modified in store.objects(location, is_deep):
            transfer.progress()
            transfer.has_news = True
            # Consoles mark a folder with an empty object whose key ends in a slash.
            if name and not (is_deep and name.endswith("/")):
                listing[name] = modified
    elif task.action == "probe":
        store.probe(location if location.key else location.child("probe"))
    elif not location.key:
        raise StoreError(f"{location} names a bucket, not an object")
    elif task.action == "put":
        with open_source(transfer) as source:
            store.put(location, source)
    elif task.action == "get":
        assert task.path is not None
        with open_sink(task.path, transfer) as sink:
            store.get(location, sink)
    else:
        store.delete(location)
    return listing
