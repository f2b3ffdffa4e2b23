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

from uploaders.stores.clients import StoreClients
from uploaders.tasks import DROPPED, StoreError, Task
from uploaders.transfer import SMALL_BYTES, Transfer, pause_after

# A task gives a listing, which is empty for other actions, or else its failure.
Outcome = dict[str, float] | StoreError

_SMALL_SLOTS = 16
_LARGE_SLOTS = 4
# A download takes a small slot, and gives it up on proving large. This bounds those.
_ALL_SLOTS = 48
_STALL_CHECK_SECONDS = 0.1


class Batch:
    """Calls `report(index, outcome, is_final)` for each failure to be retried and each ending.

    While a listing or a download is coming in, it also reports an empty outcome that is not final.
    """

    def __init__(
        self,
        tasks: dict[int, Task],
        stores: StoreClients,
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
        self._running: dict[int, Transfer] = {}
        # Unlike _running, this holds the tries that were given up but have not returned.
        self._alive: set[Transfer] = set()
        self._writes_to_await: list[Transfer] = []
        self._threads = 0
        # Threads are reused, which halves the CPU time of many small files. None ends a thread.
        self._launched: queue.SimpleQueue[Transfer | None] = queue.SimpleQueue()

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
            for transfer in self._alive:
                transfer.abandoned.set()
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
            later._writes_to_await += [each for each in self._alive if each.index in stale]
            for index in sorted(dropped & self._unfinished):
                self._finish(index, StoreError(DROPPED))
            self._changed.notify()

    def _advance(self) -> None:
        while self._pausing and self._pausing[0][0] <= time.monotonic():
            self._enqueue(heapq.heappop(self._pausing)[1])
        self._fill_slots()
        next_retry = self._pausing[0][0] - time.monotonic() if self._pausing else 1.0
        self._changed.wait(min(next_retry, _STALL_CHECK_SECONDS))
        self._watch_running()

    def _enqueue(self, index: int) -> None:
        (self._large if _size(self._tasks[index]) > SMALL_BYTES else self._small).append(index)

    def _fill_slots(self) -> None:
        for lane, slots in ((self._small, _SMALL_SLOTS), (self._large, _LARGE_SLOTS)):
            is_large = lane is self._large
            taken = sum(transfer.is_large == is_large for transfer in self._running.values())
            while lane and taken < slots and len(self._running) < _ALL_SLOTS:
                if (index := lane.popleft()) in self._unfinished:
                    self._launch(index, is_large)
                    taken += 1

    def _launch(self, index: int, is_large: bool) -> None:
        self._tried[index] += 1
        task, number = self._tasks[index], self._tried[index]
        transfer = Transfer(task, index, number, is_large, is_urgent=not self.background)
        self._running[index] = transfer
        self._alive.add(transfer)
        self._launched.put(transfer)
        if self._threads < len(self._alive):
            self._threads += 1
            threading.Thread(target=self._work, daemon=True).start()

    def _work(self) -> None:
        while transfer := self._launched.get():
            self._try(transfer)

    def _try(self, transfer: Transfer) -> None:
        for earlier in self._writes_to_await:
            if _writes(transfer.task) and earlier.task.uri == transfer.task.uri:
                earlier.ended.wait()
        outcome: Outcome
        try:
            outcome = self._stores.perform(transfer)
        except StoreError as error:
            outcome = error
        with self._changed:
            self._alive.remove(transfer)
            transfer.ended.set()
            if transfer.index in self._unfinished:
                if not isinstance(outcome, StoreError):
                    # A try that was given up counts too: the store was slow, but did the work.
                    self._finish(transfer.index, outcome)
                elif self._running.get(transfer.index) is transfer:
                    self._fail(transfer, outcome)
            self._changed.notify()

    def _watch_running(self) -> None:
        for transfer in list(self._running.values()):
            if transfer.has_news:
                transfer.has_news = False
                self._report(transfer.index, {}, False)
            if transfer.index in self._unfinished and transfer.is_stalled():
                transfer.abandoned.set()
                message = f"the store did not answer within {transfer.stall_seconds():g} s"
                self._fail(transfer, StoreError(message, retryable=True))

    def _fail(self, transfer: Transfer, error: StoreError) -> None:
        if error.retryable and (self._tries is None or transfer.number < self._tries):
            del self._running[transfer.index]
            due = time.monotonic() + pause_after(transfer.number)
            heapq.heappush(self._pausing, (due, transfer.index))
            self._report(transfer.index, error, False)
        else:
            self._finish(transfer.index, error)

    def _finish(self, index: int, outcome: Outcome) -> None:
        self._unfinished.remove(index)
        if transfer := self._running.pop(index, None):
            transfer.abandoned.set()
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
