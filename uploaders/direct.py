"""put, get and list in this process, with a few tries each and no overall deadline."""

import os
from collections.abc import Callable, Iterator

from uploaders.location import Location, parse_uri
from uploaders.tasks import StoreError, Task

_TRIES = 5


def put(path: str | os.PathLike[str], uri: str | Location) -> None:
    """Upload a file as `uri`, or a folder's contents under `uri`.

    A file sent to a bucket, or to a URI that ends in a slash, keeps its name.
    """
    location = parse_uri(str(uri))
    if os.path.isdir(path):
        tasks = [
            Task("put", location.child(os.path.relpath(file, path)), file)
            for file in _files_under(path)
        ]
    elif str(uri).endswith("/") or not location.key:
        tasks = [Task("put", location.child(os.path.basename(path)), path)]
    else:
        tasks = [Task("put", location, path)]
    _performer()(tasks)


def get(uri: str | Location, path: str | os.PathLike[str]) -> None:
    """Download an object as `path`, or everything under a prefix into the folder `path`."""
    location = parse_uri(str(uri))
    perform = _performer()
    if location.key and not str(uri).endswith("/"):
        file = os.path.join(path, os.path.basename(location.key)) if os.path.isdir(path) else path
        try:
            perform([Task("get", location, file)])
            return
        except StoreError as error:
            if not error.missing:
                raise
    names = perform([Task("list", location)])
    if not names:
        raise StoreError(f"no such object or folder: {location}", missing=True)
    perform([Task("get", location.child(name), _inside(path, name)) for name in names])


def list_objects(uri: str | Location) -> list[str]:
    """Name every object under the folder `uri`: sorted, and relative to it."""
    return _performer()([Task("list", parse_uri(str(uri)))])


def _performer() -> Callable[[list[Task]], list[str]]:
    """Return a function that does tasks with one set of clients, and raises the first failure."""
    # A program that only uses a courier never needs these.
    from uploaders.batch import Batch, Outcome
    from uploaders.stores.clients import StoreClients

    stores = StoreClients()

    def perform(tasks: list[Task]) -> list[str]:
        listed: list[str] = []
        failures: list[StoreError] = []

        def report(_index: int, outcome: Outcome, is_final: bool) -> None:
            if not isinstance(outcome, StoreError):
                listed.extend(outcome)
            elif is_final:
                failures.append(outcome)
                batch.abandon()

        batch = Batch(dict(enumerate(tasks)), stores, report, tries=_TRIES)
        batch.run()
        if failures:
            raise failures[0]
        return sorted(listed)

    return perform


def _files_under(folder: str | os.PathLike[str]) -> Iterator[str]:
    def refuse(error: OSError) -> None:
        raise StoreError(f"cannot read {error.filename}: {error.strerror}") from error

    for parent, _, names in os.walk(folder, onerror=refuse):
        yield from filter(os.path.isfile, (os.path.join(parent, name) for name in sorted(names)))


def _inside(folder: str | os.PathLike[str], name: str) -> str:
    """Return the object's path in `folder`. Refuse a key that climbs out by `..` or a link."""
    root = os.path.realpath(folder)
    if "\0" not in name and not {"", ".", ".."} & set(name.split("/")):
        path = os.path.realpath(os.path.join(root, name))
        if os.path.commonpath([root, path]) == root:
            return path
    raise StoreError(f"the object {name!r} has no safe place inside {root}; nothing was fetched")
