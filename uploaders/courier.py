"""Transfers under a hard deadline.

No SDK setting bounds a whole transfer and a thread cannot be killed, so they run in a process,
which is uploaders.worker. The messages between the two are tuples of built-in values:

To the worker:    ("run" | "start", request id, [(index, action, uri, path, data), ...])
                  ("abandon", request id, [])
From the worker:  (request id, index, is final, error, missing, listing)
"""

import contextlib
import itertools
import marshal
import os
import queue
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from typing import IO, Any

from uploaders.tasks import Result, Task

Message = tuple[Any, ...]

_DEADLINE_CHECK_SECONDS = 0.025
_MAX_RESTARTS = 3
_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from uploaders.worker import main; main()"
_REAP_SECONDS = 1.0
_CLOSED = "the courier was closed"
_request_ids = itertools.count()


class _Request:
    """The tasks of one call of `run` or `start`, and what has been heard of them."""

    def __init__(
        self, tasks: Iterable[Task], on_done: Callable[[list[Result]], None] | None = None
    ) -> None:
        self.id = next(_request_ids)
        self.tasks = list(tasks)
        self.on_done = on_done
        self.results: dict[int, Result] = {}
        self.last_errors: dict[int, str] = {}
        self.restarts = 0
        # A retry to announce, or None when every task has its result.
        self.retries: queue.SimpleQueue[tuple[Task, str] | None] = queue.SimpleQueue()

    def unfinished(self) -> list[tuple[int, Task]]:
        return [item for item in enumerate(self.tasks) if item[0] not in self.results]

    def note_retry(self, index: int, error: str) -> None:
        self.last_errors[index] = error
        self.retries.put((self.tasks[index], error))

    def fail_unfinished(self, error: str) -> None:
        for index, task in self.unfinished():
            last = self.last_errors.get(index, error)
            self.results[index] = Result(task, last)

    def ordered_results(self) -> list[Result]:
        return [self.results[index] for index in range(len(self.tasks))]


class _WorkerProcess:
    """The worker as its parent sees it: started, spoken to and killed without blocking.

    Both callbacks are called from the reader thread.
    """

    def __init__(
        self, on_message: Callable[[Message], None], on_exit: Callable[[int], None]
    ) -> None:
        self._on_message = on_message
        self._on_exit = on_exit
        self._outbox: queue.SimpleQueue[Message | None] = queue.SimpleQueue()
        self._reader = threading.Thread(target=self._read, name="courier-reader", daemon=True)
        # The mask is inherited. It shields the child until that can ignore signals for itself,
        # and keeps our threads from taking signals that should wake the main thread.
        mask = signal.pthread_sigmask(signal.SIG_BLOCK, signal.valid_signals())
        try:
            self._process = subprocess.Popen(
                [sys.executable, "-c", _BOOT, *_import_path()],
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,
                env={name: value for name, value in os.environ.items() if name != "PYTHONPATH"},
            )
            self._reader.start()
            threading.Thread(target=self._write, name="courier-writer", daemon=True).start()
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, mask)

    def send(self, message: Message) -> None:
        self._outbox.put(message)

    def resume(self) -> None:
        self._process.send_signal(signal.SIGCONT)

    def kill(self) -> None:
        self._process.kill()
        if threading.current_thread() is not self._reader:
            # The reader reaps. A process stuck in the kernel, on a dead mount, must not hold us.
            self._reader.join(_REAP_SECONDS)

    def _write(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(BrokenPipeError), self._process.stdin as pipe:
            while message := self._outbox.get():
                write_message(pipe, message)

    def _read(self) -> None:
        assert self._process.stdout
        with self._process.stdout as pipe:
            for message in read_messages(pipe):
                self._on_message(message)
        self._outbox.put(None)
        self._on_exit(self._process.wait())


class Courier:
    """Does tasks in a worker process, which it starts at once.

    Any thread may call any method. The worker ignores SIGTERM, SIGINT, SIGHUP and SIGQUIT, and
    exits when this process does.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._requests: dict[int, _Request] = {}
        self._closed = False
        self.answered_at = 0.0  # the monotonic time at which a store last showed that it is alive
        self._worker: _WorkerProcess | None = None
        # If it cannot start, each request tries again, and has the cause as its result.
        with self._lock, contextlib.suppress(OSError):
            self._worker = _WorkerProcess(self._on_message, self._on_exit)

    def __enter__(self) -> "Courier":
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def run(
        self,
        tasks: Iterable[Task],
        deadline: Callable[[], float],
        on_retry: Callable[[Task, str], None] | None = None,
    ) -> list[Result]:
        """Do the tasks in parallel, retrying until `time.monotonic() >= deadline()`.

        Returns a result for each task, in order. `deadline` may move; it and `on_retry` are
        called from this thread. Background tasks that have not begun are dropped.
        """
        request = _Request(tasks)
        if time.monotonic() >= deadline():
            request.fail_unfinished("not tried: the deadline had passed")
            return request.ordered_results()
        self._submit(request)
        try:
            while (left := deadline() - time.monotonic()) > 0:
                try:
                    retry = request.retries.get(timeout=min(left, _DEADLINE_CHECK_SECONDS))
                except queue.Empty:
                    continue
                if retry is None:
                    break
                if on_retry:
                    on_retry(*retry)
        finally:
            self._abandon(request)
        return request.ordered_results()

    def start(self, tasks: Iterable[Task], on_done: Callable[[list[Result]], None]) -> None:
        """Do the tasks in the background, at low priority and with a few tries each.

        `on_done` is called once, unless `close` comes first. It is called from the thread that
        reads results, so it must not block; with no tasks or no worker, from this thread.
        """
        self._submit(_Request(tasks, on_done))

    def close(self) -> None:
        """Kill and reap the worker. May be repeated."""
        with self._lock:
            self._closed = True
            worker, self._worker = self._worker, None
            for request in self._requests.values():
                request.fail_unfinished(_CLOSED)
        self._announce_finished()
        if worker:
            worker.kill()

    def _submit(self, request: _Request) -> None:
        with self._lock:
            self._requests[request.id] = request
            self._dispatch(request)
        self._announce_finished()

    def _dispatch(self, request: _Request) -> None:
        if self._closed:
            request.fail_unfinished(_CLOSED)
            return
        try:
            self._worker = self._worker or _WorkerProcess(self._on_message, self._on_exit)
        except OSError as error:
            request.fail_unfinished(f"the upload process could not start: {error}")
            return
        rows = [
            (index, task.action, str(task.uri), task.path and os.path.abspath(task.path), task.data)
            for index, task in request.unfinished()
        ]
        self._worker.send(("start" if request.on_done else "run", request.id, rows))

    def _abandon(self, request: _Request) -> None:
        with self._lock:
            if self._requests.pop(request.id, None):
                request.fail_unfinished(
                    "the store did not answer, or not fast enough, by the deadline"
                )
                if self._worker:
                    self._worker.send(("abandon", request.id, []))
                    # The worker may have been silent because a SIGSTOP had stopped it.
                    self._worker.resume()

    def _on_message(self, message: Message) -> None:
        request_id, index, is_final, error, missing, listing = message
        if is_final or error is None:
            self.answered_at = time.monotonic()
        with self._lock:
            if not (request := self._requests.get(request_id)):
                return
            if is_final:
                task = request.tasks[index]
                request.results[index] = Result(task, error, missing, sorted(listing), listing)
            elif error is not None:
                request.note_retry(index, error)
        self._announce_finished()

    def _on_exit(self, status: int) -> None:
        error = f"the upload process died with status {status}"
        with self._lock:
            self._worker = None
            for request in self._requests.values():
                request.restarts += 1
                if request.restarts > _MAX_RESTARTS:
                    request.fail_unfinished(error)
                    continue
                for index, _ in request.unfinished():
                    request.note_retry(index, error)
                self._dispatch(request)
        self._announce_finished()

    def _announce_finished(self) -> None:
        with self._lock:
            finished = [r for r in self._requests.values() if len(r.results) == len(r.tasks)]
            for request in finished:
                del self._requests[request.id]
        for request in finished:
            request.retries.put(None)
            if request.on_done and not self._closed:
                try:
                    request.on_done(request.ordered_results())
                except Exception:
                    # Raising would end the reader thread, and with it every later result.
                    sys.excepthook(*sys.exc_info())


def _import_path() -> list[str]:
    """sys.path without the current directory, where a workload may keep its own queue.py."""
    try:
        here = os.getcwd()
    except FileNotFoundError:
        here = None
    # These two are needed even when one of them is the current directory. They keep their
    # places, or the worker could load another copy of this package than we did.
    needed = [os.path.dirname(os.__file__), os.path.dirname(os.path.dirname(__file__))]
    path = [
        entry
        for entry in sys.path
        if entry in needed or (os.path.isabs(entry) and os.path.realpath(entry) != here)
    ]
    return path + [entry for entry in needed if entry not in path]


def write_message(pipe: IO[bytes], message: Message) -> None:
    # marshal will do because both ends are the same interpreter, and it costs nothing to import.
    marshal.dump(message, pipe)
    pipe.flush()


def read_messages(pipe: IO[bytes]) -> Iterator[Message]:
    """Yield messages until the other end is gone, even if it went in the middle of one."""
    with contextlib.suppress(EOFError):
        while True:
            yield marshal.load(pipe)
