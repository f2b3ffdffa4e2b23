"""Bringing the runs in the team's store into this machine's history."""

from collections.abc import Callable, Iterable, Sequence
from typing import TypeVar

from job_wrapper.analysis.runs import Run
from job_wrapper.errors import Warn
from job_wrapper.history.index import Index
from job_wrapper.history.store_index import StoreIndex
from job_wrapper.record.run import RunRecord
from job_wrapper.record.text import printable
from job_wrapper.store.remote import RunStore
from uploaders import parse_uri

Answer = TypeVar("Answer")


def ask_history(
    upload: str | None, tests: Sequence[str] | None, warn: Warn, ask: Callable[[Index], Answer]
) -> Answer:
    """Ask this machine's index, once it is up to date with the store, or raise Refusal.

    An index that turns out to be damaged is rebuilt, and asked again.
    """
    index = Index()

    def fill_and_ask() -> Answer:
        index.refresh()
        if upload:
            read_store(index, upload, tests, warn, on_delay=warn)
        return ask(index)

    return index.retry_if_rebuilt(fill_and_ask)


def read_store(
    index: Index, uri: str, tests: Sequence[str] | None, warn: Warn, on_delay: Warn = str
) -> None:
    """Index the store's runs of those tests, or of all. Their folders stay there.

    `warn` is told of each record that cannot be read, and `on_delay` why it takes long.
    """
    with RunStore.for_history(uri) as store:
        StoreIndex(index, store, lambda text: warn(printable(text)), on_delay).read_many(tests)


def copy_records(index: Index, store: RunStore, runs: Iterable[Run]) -> None:
    """Bring the small files of those of the runs that are in that store and not here."""
    prefix = f"{str(store.root).removesuffix('/')}/"
    absent = (run.uri for run in runs if not index.folder(run.run_id).is_finished)
    if places := {parse_uri(uri) for uri in absent if uri and uri.startswith(prefix)}:
        index.add(map(RunRecord, store.copy_runs(store.browse(places), index.state)))
