"""Tasks done in parallel, with retries.

There is a thread for each try under way, so a hung one can be left behind without costing a slot.
An executor would not do: the interpreter joins its threads at exit.
"""

import heapq
import os
import queue
import threading
import time
from collections import Counter, deque
from collections.abc import Callable

from uploaders.attempt import SMALL_BYTES, Attempt, pause_after
from uploaders.errors import StoreError
from uploaders.stores import Stores
from uploaders.tasks import DROPPED, Task

# A listing, empty for other actions, or the failure.
Outcome = list[str] | StoreError

_SMALL_SLOTS = 16
_LARGE_SLOTS = 4
# A download takes a small slot, and gives it up on proving large. This bounds those.
_ALL_SLOTS = 48
_STALL_CHECK_SECONDS = 0.1


class Batch:
    """Calls `report(index, outcome, is_final)` for each failure to be retried and each ending."""

    def __init__(
        self,
        tasks: dict[int, Task],
        stores: Stores,
        report: Callable[[int, Outcome, bool], None],
        *,
        tries: int | None,
        background: bool = False,
    ) -> None:
        self.background = background
        self._tasks = tasks
        self._stores = stores
        self._report = report
        self._tries = tries
        self._changed = threading.Condition()
        self._unfinished = set(tasks)
        self._tried: Counter[int] = Counter()
        self._small: deque[int] = deque()
        self._large: deque[int] = deque()
        self._pausing: list[tuple[float, int]] = []
        self._running: dict[int, Attempt] = {}
        # Unlike _running, this holds the tries that were given up but have not returned.
        self._alive: set[Attempt] = set()
        self._writes_to_await: dict[str, list[Attempt]] = {}
        self._threads = 0
        # None tells a thread to end.
        self._launched: queue.SimpleQueue[Attempt | None] = queue.SimpleQueue()

    def run(self) -> None:
        """Block until every task has ended or the batch is abandoned."""
        for index in self._tasks:
            self._enqueue(index)
        try:
            with self._changed:
                while self._unfinished:
                    self._advance()
        finally:
            self.abandon()
            for _ in range(self._threads):
                self._launched.put(None)

    def is_busy(self) -> bool:
        with self._changed:
            return bool(self._unfinished or self._alive)

    def abandon(self) -> None:
        """Stop what can be stopped, and report nothing more."""
        with self._changed:
            self._unfinished.clear()
            for attempt in self._alive:
                attempt.abandoned.set()
            self._changed.notify()

    def give_way_to(self, later: "Batch") -> None:
        """Keep our writes from landing on top of those of a batch that has yet to run."""
        rewritten = {str(task.uri) for task in later._tasks.values() if _writes(task)}
        stale = {i for i, task in self._tasks.items() if _writes(task) and task.uri in rewritten}
        with self._changed:
            dropped = set(stale)
            if not later.background:
                self._tries = 1
                dropped |= self._unfinished - self._running.keys()
            for attempt in self._alive:
                if attempt.index in stale:
                    uri = str(self._tasks[attempt.index].uri)
                    later._writes_to_await.setdefault(uri, []).append(attempt)
            for index in sorted(dropped & self._unfinished):
                self._finish(index, StoreError(DROPPED))
            self._changed.notify()

    def _advance(self) -> None:
        while self._pausing and self._pausing[0][0] <= time.monotonic():
            self._enqueue(heapq.heappop(self._pausing)[1])
        self._fill_slots()
        next_retry = self._pausing[0][0] - time.monotonic() if self._pausing else 1.0
        self._changed.wait(min(next_retry, _STALL_CHECK_SECONDS))
        self._give_up_stalled()

    def _enqueue(self, index: int) -> None:
        (self._large if _size(self._tasks[index]) > SMALL_BYTES else self._small).append(index)

    def _fill_slots(self) -> None:
        for lane, slots in ((self._small, _SMALL_SLOTS), (self._large, _LARGE_SLOTS)):
            is_large = lane is self._large
            taken = sum(attempt.is_large == is_large for attempt in self._running.values())
            while lane and taken < slots and len(self._running) < _ALL_SLOTS:
                if (index := lane.popleft()) in self._unfinished:
                    self._launch(index, is_large)
                    taken += 1

    def _launch(self, index: int, is_large: bool) -> None:
        self._tried[index] += 1
        attempt = Attempt(index, self._tried[index], is_large, is_urgent=not self.background)
        self._running[index] = attempt
        self._alive.add(attempt)
        self._launched.put(attempt)
        if self._threads < len(self._alive):
            self._threads += 1
            threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while attempt := self._launched.get():
            self._try(attempt)

    def _try(self, attempt: Attempt) -> None:
        task = self._tasks[attempt.index]
        if _writes(task):
            for earlier in self._writes_to_await.get(str(task.uri), []):
                earlier.ended.wait()
        outcome: Outcome
        try:
            outcome = self._stores.perform(task, attempt)
        except StoreError as error:
            outcome = error
        with self._changed:
            self._alive.remove(attempt)
            attempt.ended.set()
            if attempt.index in self._unfinished:
                if not isinstance(outcome, StoreError):
                    # Even from a try that was given up: the store is slow, and it did the work.
                    self._finish(attempt.index, outcome)
                elif self._running.get(attempt.index) is attempt:
                    self._fail(attempt, outcome)
            self._changed.notify()

    def _give_up_stalled(self) -> None:
        for attempt in list(self._running.values()):
            if attempt.index in self._unfinished and attempt.is_stalled():
                attempt.abandoned.set()
                message = f"the store did not answer within {attempt.patience():g} s"
                self._fail(attempt, StoreError(message, retryable=True))

    def _fail(self, attempt: Attempt, error: StoreError) -> None:
        if error.retryable and (self._tries is None or attempt.number < self._tries):
            del self._running[attempt.index]
            due = time.monotonic() + pause_after(attempt.number)
            heapq.heappush(self._pausing, (due, attempt.index))
            self._report(attempt.index, error, False)
        else:
            self._finish(attempt.index, error)

    def _finish(self, index: int, outcome: Outcome) -> None:
        self._unfinished.remove(index)
        if attempt := self._running.pop(index, None):
            attempt.abandoned.set()
        self._report(index, outcome, True)


def _writes(task: Task) -> bool:
    return task.action in ("put", "delete")


def _size(task: Task) -> int:
    if task.action != "put" or task.path is None:
        return len(task.data or b"")
    try:
        return os.path.getsize(task.path)
    except (OSError, ValueError):
        return 0  # The try itself will say what is wrong.
