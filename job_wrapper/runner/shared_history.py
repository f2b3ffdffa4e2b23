"""A test's dealings with history: its baseline, its entry in the store, and its state."""

import contextlib
import functools
import math
import time
from collections.abc import Callable, Iterable

from job_wrapper.analysis.levels import FEWEST_RUNS
from job_wrapper.analysis.regressions import Baseline
from job_wrapper.analysis.runs import DEFAULT_LINE, Run
from job_wrapper.analysis.states import state_of
from job_wrapper.errors import Refusal, Warn
from job_wrapper.history import (
    Index,
    ask_history,
    copy_records,
    find_run,
    judge_run,
    last_good_before,
    states_of,
)
from job_wrapper.history.baselines import baseline_of
from job_wrapper.history.entries import entry_of
from job_wrapper.history.queries import recent_results, select_runs
from job_wrapper.history.shelf import Shelf
from job_wrapper.history.store_index import StoreIndex
from job_wrapper.record.run import RunRecord
from job_wrapper.runner.webhook import post
from job_wrapper.store.local import shared_uri
from job_wrapper.store.remote import RunStore
from uploaders import Courier

_TROUBLE = (Refusal, OSError, ValueError)
_WEBHOOK_SECONDS = 5


class SharedHistory:
    """The history as one run sees it. The store is read after the workload, not to disturb it."""

    def __init__(
        self, upload: str | None, connect: Callable[[], Courier], at_most: Callable[[float], float]
    ) -> None:
        self._upload, self._connect, self._at_most = upload, connect, at_most
        self._index, self._end = Index(), math.inf
        self._shelf: Shelf | None = None
        self._was_tried = False

    def baseline_for(self, record: RunRecord, warn: Warn) -> Baseline:
        """Wait for a slow store, and raise Refusal if any of the history cannot be read."""

        def read_and_replay() -> Baseline:
            self._index.refresh()
            if self._upload:
                self._read(record, warn)
            baseline = baseline_of(self._index, Run.of(record))
            if self._shelf and self._shelf.damaged and len(baseline.points) < FEWEST_RUNS:
                raise Refusal(
                    f"too few earlier runs can be read; mend or delete {self._shelf.damaged[0]}"
                )
            return baseline

        return self._index.retry_if_rebuilt(read_and_replay)

    def failed_earlier(self, record: RunRecord, seconds: float) -> bool:
        """Whether an earlier job of this build failed the test, which no CI service tells a job."""
        context, run = record.context, Run.of(record)
        if context.retry_of or not context.ci or run.kind != "test" or (run.attempt or 1) == 1:
            return False
        self._end = time.monotonic() + seconds
        # If the history cannot be read now, `history` and `release` still find the failure later.
        with contextlib.suppress(*_TROUBLE):
            self._index.refresh()
            if self._upload and not self._was_tried:
                self._read(record, str)
            with self._index.reading() as database:
                condition = "name = ? AND kind = 'test' AND smoke = ? AND build = ? AND attempt < ?"
                values = [run.name, run.smoke, run.build, run.attempt]
                return any(each.failed for each in select_runs(database, condition, values, -1))
        return False

    def add(self, record: RunRecord, seconds: float, warn: Warn) -> None:
        """Put a judged run into the store's index. If that fails, a later reader does it."""
        # A cancel leaves no time for this, and a store that did not take the run is not waited for.
        if not (self._upload and shared_uri(record)) or self._is_cancelled:
            return
        self._end = time.monotonic() + seconds
        try:
            if not self._was_tried:
                self._index.retry_if_rebuilt(lambda: self._read(record, warn))
        except _TROUBLE as error:
            warn(f"The test's history could not be read: {error}.")
        with contextlib.suppress(*_TROUBLE):
            self._index.refresh()
            entry = entry_of(record)
            StoreIndex(self._index, self._store, warn).add(entry, self._shelf)
            # The report on a failure compares it with the last good run.
            if entry.run.failed and (good := last_good_before(self._index, entry.run)):
                copy_records(self._index, self._store, [good])

    @functools.cached_property
    def _store(self) -> RunStore:
        return RunStore.for_history(str(self._upload), self._connect(), self._deadline)

    @property
    def _is_cancelled(self) -> bool:
        return self._at_most(math.inf) < math.inf

    def _deadline(self) -> float:
        return 0 if self._is_cancelled else self._end

    def _read(self, record: RunRecord, warn: Warn) -> None:
        stored = StoreIndex(self._index, self._store, warn)
        self._was_tried = True
        self._shelf = stored.read_one(record.name, [record.run_id])


def index_result(run_id: str, webhook_url: str | None) -> str | None:
    """Index a test's last attempt here, post any change of state, and return it in words."""
    with contextlib.suppress(*_TROUBLE):
        (index := Index()).refresh()
        if not (run := find_run(index, run_id)) or run.kind != "test" or run.is_dirty:
            return None
        news = [_change_of_state(index, run)]
        if news[0] and webhook_url and run.line == DEFAULT_LINE:
            owner, place = run.team and f"Owner: {run.team}", f"Run: {run.uri or run_id}"
            text = "\n".join(filter(None, (news[0], owner, run.reason, place)))
            if fault := post(webhook_url, text, _WEBHOOK_SECONDS):
                news.append(f"The webhook was not told: {fault}.")
        findings = judge_run(index, run) if run.passed else []
        news += [each.sentence() for each in findings if each.verdict == "improved"][:3]
        return " ".join(filter(None, news)) or None
    return None


def jailed_tests(
    names: Iterable[str], upload_uri: str | None, warn: Warn, branch: str | None = None
) -> set[str]:
    """A test whose history cannot be read is not jailed."""
    tests = list(names)
    if not (upload_uri or Index().runs_path.exists()):
        return set()
    try:
        states = ask_history(upload_uri, tests, warn, lambda i: states_of(i, tests, branch))
    except _TROUBLE as error:
        warn(f"no test is taken to be jailed: {error}")
        return set()
    return {name for name, state in states.items() if state == "jailed"}


def _change_of_state(index: Index, run: Run) -> str | None:
    with index.reading() as database:
        before, now = (
            state_of(recent_results(database, run.name, run.line, run.smoke, without))
            for without in (run.run_id, "")
        )
    if now == before or (before, now) == ("unknown", "passing"):
        return None
    subject = run.name + " (smoke)" * run.smoke + (f" on {run.line}" if run.line else "")
    was = "" if before == "unknown" else f"; it was {before}"
    return subject + f" is now {now}{was}.".replace("_", " ")
