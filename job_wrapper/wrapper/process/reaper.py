"""The reaper: a small process between the wrapper and its commands.

It starts each command and adopts every orphan, so the run's processes are exactly its descendants,
their use of the machine is exactly its children's, and "no children" from the kernel proves that
they are gone. It has a session of its own, so it outlives a SIGKILL of the wrapper's process group
and then kills the tree. If the reaper is the one killed, the wrapper adopts the tree instead.
"""

import contextlib
import fcntl
import json
import os
import resource
import select
import signal
import socket
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from job_wrapper.wrapper.plan import Plan
from job_wrapper.wrapper.process.shell import invocation
from job_wrapper.wrapper.process.signals import CANCEL_SIGNALS, Alarm
from job_wrapper.wrapper.process.streams import Streams
from job_wrapper.wrapper.process.tree import Tree, adopt_orphans

KILL_SECONDS = 5.0
# Clear of the numbers that scripts pick by hand (3 to 9, 100, 200) and that bash picks for itself.
_TRACE_DESCRIPTOR = 231


class Totals(NamedTuple):
    """The kernel's account of every process that has ended."""

    cpu_seconds: float
    largest_process_bytes: int
    # A new process is charged with the size of the one that started it.
    reaper_bytes: int
    disk_read_bytes: int
    disk_write_bytes: int


# Called in the reaper once it has killed the tree of a wrapper that vanished. It gets the totals
# and, if the last of the commands had been started, for how many seconds that one ran.
OnAbandoned = Callable[[Totals, float | None], None]


class Reaper:
    """The wrapper's side. Create it before any thread exists: it forks."""

    def __init__(
        self,
        bash: str,
        plan: Plan,
        env: Mapping[str, str],
        reading: Streams,
        writing: Streams,
        on_abandoned: OnAbandoned,
    ) -> None:
        self._adopts = adopt_orphans()
        inherited = set(Tree(os.getpid()))
        self._channel, theirs = socket.socketpair()
        self.pid = os.fork()
        if self.pid == 0:
            try:
                self._channel.close()
                _ReaperProcess(theirs, writing, bash, plan, env).serve(on_abandoned)
            finally:
                os._exit(0)
        theirs.close()
        for descriptor in set(writing):
            os.close(descriptor)
        self.streams = reading
        self.tree = Tree(self.pid)
        self.tree.spared = inherited
        self.is_alive = True
        self.exit_status: int | None = None  # of the latest command; negative for a signal
        self.totals: Totals | None = None
        self._started = self._has_children = False
        self._unread = b""

    def fileno(self) -> int:
        return self._channel.fileno()

    def start(self, index: int) -> None:
        """Start one of the commands, and return once it is part of the tree."""
        self.exit_status, self._started = None, False
        with contextlib.suppress(OSError):
            self._channel.sendall(b"%d\n" % index)
        while self.is_alive and not self._started:
            self.receive()

    def receive(self) -> None:
        """Take in the reaper's news. Blocks unless `fileno` is readable."""
        try:
            data = self._channel.recv(4096)
        except OSError:
            data = b""
        if not data:
            self._take_over()
        *lines, self._unread = (self._unread + data).split(b"\n")
        for kind, value in map(json.loads, lines):
            if kind == "started":
                self._started = self._has_children = True
                if value and not self._adopts:
                    self.tree.sessions.add(value)
            elif kind == "exited":
                self.exit_status = value
            else:
                self._has_children, self.totals = False, Totals(*value)

    def tree_is_gone(self) -> bool:
        if self.is_alive:
            return not self._has_children and (self._adopts or not self.tree.count_living())
        members = list(self.tree)
        for pid in members:
            with contextlib.suppress(ChildProcessError):
                os.waitpid(pid, os.WNOHANG)
        return not members

    def dismiss(self) -> None:
        """The record is complete, so the reaper has nothing left to guard."""
        if self.is_alive:
            self.is_alive = False
            os.kill(self.pid, signal.SIGKILL)
            os.waitpid(self.pid, 0)

    def hand_over(self) -> None:
        """Have the reaper end the run and complete its record, and wait until it has."""
        self._channel.close()
        if self.is_alive:
            os.waitpid(self.pid, 0)

    def _take_over(self) -> None:
        self.dismiss()
        self.tree.root = os.getpid()


class _ReaperProcess:
    def __init__(
        self,
        channel: socket.socket,
        streams: Streams,
        bash: str,
        plan: Plan,
        env: Mapping[str, str],
    ) -> None:
        os.setsid()
        self._channel, self._streams = channel, streams
        self._bash, self._plan, self._env = bash, plan, env
        self._tree = Tree(os.getpid())
        self._adopts = adopt_orphans()
        self._alarm = Alarm()
        self._last_began: float | None = None
        # Kept so that they are never collected: Popen would then wait for them itself.
        self._shells: list[subprocess.Popen[bytes]] = []
        # An ignored signal stays ignored in the commands; a handled one goes back to its default.
        for number in signal.valid_signals():
            inherited_ignore = signal.getsignal(number) == signal.SIG_IGN
            if inherited_ignore or number in (*CANCEL_SIGNALS, signal.SIGCHLD):
                signal.signal(number, lambda *_: None)

    def serve(self, on_abandoned: OnAbandoned) -> None:
        channel, alarm = self._channel.fileno(), self._alarm.fileno()
        with contextlib.suppress(ConnectionError):
            while True:
                ready, _, _ = select.select([channel, alarm], [], [])
                if alarm in ready:
                    self._alarm.clear()
                    self._report_exits()
                if channel in ready:
                    if not (request := self._channel.recv(64)):
                        break
                    self._start(int(request))
        seconds = self._last_began and time.monotonic() - self._last_began
        self._kill_tree()
        # Whatever hangs from here on, such as a reader of our output, we must not stay behind.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(4)
        on_abandoned(_totals(), seconds)

    def _start(self, index: int) -> None:
        is_workload = index == len(self._plan.prepare)
        if is_workload:
            self._last_began = time.monotonic()
        trace = self._streams.trace
        with contextlib.suppress(OSError):
            trace = fcntl.fcntl(trace, fcntl.F_DUPFD_CLOEXEC, _TRACE_DESCRIPTOR)
        arguments, env = invocation(self._plan.steps[index].command, trace, self._env)
        try:
            shell = subprocess.Popen(
                arguments,
                executable=self._bash,
                env=env,
                stdin=None if is_workload and self._plan.passes_input else subprocess.DEVNULL,
                stdout=self._streams.stdout,
                stderr=self._streams.stderr,
                pass_fds=[trace],
                start_new_session=True,
            )
        except OSError as error:
            os.write(self._streams.stderr, f"job-wrapper: cannot start bash: {error}\n".encode())
            self._tell(("started", None), ("exited", 126))
            self._report_exits()
        else:
            self._shells.append(shell)
            if not self._adopts:
                self._tree.sessions.add(shell.pid)
            self._tell(("started", shell.pid))
        finally:
            if trace != self._streams.trace:
                os.close(trace)

    def _report_exits(self) -> None:
        statuses, has_children = _reap()
        news: list[tuple[str, Any]] = []
        if (
            self._shells
            and self._shells[-1].pid in statuses
            and self._shells[-1].returncode is None
        ):
            self._shells[-1].returncode = statuses[self._shells[-1].pid]
            news.append(("exited", self._shells[-1].returncode))
        if not has_children:
            news.append(("empty", _totals()))
        self._tell(*news)

    def _tell(self, *news: tuple[str, Any]) -> None:
        if news:
            self._channel.sendall("".join(json.dumps(item) + "\n" for item in news).encode())

    def _kill_tree(self) -> None:
        deadline = time.monotonic() + KILL_SECONDS
        while time.monotonic() < deadline:
            self._tree.kill()
            _, has_children = _reap()
            if not has_children and not self._tree.count_living():
                return
            time.sleep(0.001)


def _reap() -> tuple[dict[int, int], bool]:
    """The statuses of the children that have ended, and whether any are left."""
    statuses = {}
    try:
        # Bounded, so that a stream of short-lived orphans cannot keep us from the wrapper.
        for _ in range(10_000):
            pid, status = os.waitpid(-1, os.WNOHANG)
            if not pid:
                break
            statuses[pid] = os.waitstatus_to_exitcode(status)
        else:
            signal.raise_signal(signal.SIGCHLD)
    except ChildProcessError:
        return statuses, False
    return statuses, True


def _totals() -> Totals:
    children = resource.getrusage(resource.RUSAGE_CHILDREN)
    own = resource.getrusage(resource.RUSAGE_SELF)
    size_unit, block = (1 if sys.platform == "darwin" else 1024), 512
    return Totals(
        cpu_seconds=children.ru_utime + children.ru_stime,
        largest_process_bytes=children.ru_maxrss * size_unit,
        reaper_bytes=own.ru_maxrss * size_unit,
        disk_read_bytes=children.ru_inblock * block,
        disk_write_bytes=children.ru_oublock * block,
    )
