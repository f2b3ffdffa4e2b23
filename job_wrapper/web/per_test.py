"""Keeping what is worked out for each test, since a page cannot wait for hundreds of them."""

import contextlib
import math
import threading
import time
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Generic, TypeVar

from job_wrapper.errors import Refusal

Value = TypeVar("Value")

# This is processor time, so a small history is answered at once however busy the machine is.
FOR_A_PAGE = 0.06
TO_THE_END = math.inf
_QUESTIONS_KEPT = 16
_FEW_TESTS = 10
_ONE_AT_A_TIME = threading.Lock()
_LONGEST_PAUSE = 0.1


class _Requests:
    """Python runs one thread at a time, so work in the background slows every page beside it."""

    def __init__(self) -> None:
        self._count, self._are_over = 0, threading.Event()
        self._are_over.set()

    @contextlib.contextmanager
    def under_way(self) -> Iterator[None]:
        """Only the server's event loop calls this, so the count needs no lock."""
        self._count += 1
        self._are_over.clear()
        try:
            yield
        finally:
            self._count -= 1
            if not self._count:
                self._are_over.set()

    def give_way(self) -> None:
        self._are_over.wait(_LONGEST_PAUSE)


REQUESTS = _Requests()


@dataclass
class _Kept(Generic[Value]):
    values: dict[str, tuple[Hashable, Value]] = field(default_factory=dict)
    worker: threading.Thread | None = None


class PerTest(Generic[Value]):
    """The answers to the latest few questions, each made of one value for each test."""

    def __init__(self) -> None:
        self._questions: OrderedDict[Hashable, _Kept[Value]] = OrderedDict()
        self._lock = threading.Lock()

    def get(
        self,
        question: Hashable,
        revisions: Mapping[str, Hashable],
        work: Callable[[str], Value],
        seconds: float,
        has_expired: Callable[[Value], bool] = lambda _: False,
    ) -> dict[str, Value]:
        """The values that are up to date after that long. A thread goes on with the rest."""
        with self._lock:
            kept = self._questions.setdefault(question, _Kept())
            self._questions.move_to_end(question)
            if len(self._questions) > _QUESTIONS_KEPT:
                self._questions.popitem(last=False)

        def is_current(name: str) -> bool:
            held = kept.values.get(name)
            return held is not None and held[0] == revisions[name] and not has_expired(held[1])

        def update(name: str) -> None:
            if not is_current(name):
                kept.values[name] = revisions[name], work(name)

        def finish() -> None:
            # The next page to ask meets the same refusal, and reports it.
            with contextlib.suppress(Refusal):
                for name in due:
                    with _ONE_AT_A_TIME:
                        if self._questions.get(question) is kept and not is_current(name):
                            REQUESTS.give_way()
                            update(name)

        found = {name: kept.values[name][1] for name in revisions if is_current(name)}
        due = [name for name in revisions if name not in found]
        is_in_hand = bool(kept.worker and kept.worker.is_alive())
        if is_in_hand and len(due) > _FEW_TESTS and seconds < TO_THE_END:
            return found
        end = time.thread_time() + seconds
        while due and time.thread_time() < end:
            update(name := due.pop(0))
            found[name] = kept.values[name][1]
        if due and not is_in_hand:
            kept.worker = threading.Thread(target=finish, daemon=True)
            kept.worker.start()
        return found
