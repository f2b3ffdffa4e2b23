"""The main loop: wait for a command to end or for a reason to end it, then stop the tree."""

import math
import os
import select
import signal
import time
from collections.abc import Callable
from typing import Any

from job_wrapper.deadline import Deadline
from job_wrapper.masking.masker import Masker
from job_wrapper.wrapper.output.capture import Output
from job_wrapper.wrapper.plan import Plan
from job_wrapper.wrapper.process import endings
from job_wrapper.wrapper.process.cancel_budget import Leave, extension_for
from job_wrapper.wrapper.process.cgroup import MemoryCgroup
from job_wrapper.wrapper.process.endings import Ending
from job_wrapper.wrapper.process.reaper import KILL_SECONDS, Reaper
from job_wrapper.wrapper.process.signals import CANCEL_SIGNALS, Signals
from job_wrapper.wrapper.process.streams import copy_window_size
from job_wrapper.wrapper.telemetry.sampler import Sampler
from job_wrapper.wrapper.telemetry.snapshot import Snapshot

_SNAPSHOT_SECONDS = 2.0


class Supervisor:
    def __init__(
        self, plan: Plan, reaper: Reaper, signals: Signals, output: Output, masker: Masker
    ) -> None:
        self._plan, self._reaper, self._signals = plan, reaper, signals
        self._output, self._masker = output, masker
        self.sampler = Sampler(reaper.tree, plan.memory_limit, signals.alarm.ring)
        self.snapshot: dict[str, Any] | None = None
        self.oom_kills = 0
        self._cgroup = MemoryCgroup()
        self._began = self._awake_since = 0.0
        self._stop_began: float | None = None

    def run(self, index: int) -> tuple[Ending, float]:
        """Start a command. Return how it ended, or why it must be stopped, and after how long."""
        limit = self._plan.steps[index].timeout
        idle_limit = self._plan.idle_timeout if index == len(self._plan.prepare) else None
        kills_before = self._cgroup.oom_kills()
        self._began = self._awake_since = time.monotonic()
        self._reaper.start(index)
        self.sampler.start()
        ending = self._watch(limit or math.inf, idle_limit or math.inf)
        seconds = time.monotonic() - self._began
        if kills_before is not None:
            self.oom_kills = (self._cgroup.oom_kills() or 0) - kills_before
        if isinstance(ending, int):
            ending = self._classify(ending)
        return ending, seconds

    def ask_tree_to_stop(self) -> None:
        """Start the grace period, unless it has begun."""
        if self._stop_began is None:
            self._stop_began = time.monotonic()
            # A stopped process does not act on SIGTERM until it is continued.
            self._reaper.tree.send(signal.SIGTERM, signal.SIGCONT)

    def stop_tree(self, *, with_grace: bool, before_long_grace: Callable[[Deadline], None]) -> int:
        """Return once every process is gone, or with the number that would not die.

        `before_long_grace` is called when a cancel meets a grace period beyond the default.
        """
        self.ask_tree_to_stop()
        assert self._stop_began is not None
        grace_left = self._stop_began + self._plan.grace - time.monotonic()
        grace_ends = self._signals.deadline(
            grace_left if with_grace else 0, leaving=Leave.AFTER_GRACE
        )
        must_call = extension_for(self._plan.cancel_grace) > 0
        with self._signals.clock.honouring(self._plan.cancel_grace):
            while not self._reaper.tree_is_gone() and time.monotonic() < grace_ends():
                # Most trees go at once, and their final record is then the only one.
                self._wait(min(grace_ends(), time.monotonic() + 0.05))
                if must_call and self._signals.cancelled_by and not self._reaper.tree_is_gone():
                    must_call = False
                    before_long_grace(grace_ends)
        give_up = self._signals.deadline(KILL_SECONDS, leaving=Leave.AFTER_KILL)
        while not self._reaper.tree_is_gone():
            self._reaper.tree.kill()
            self._wait(time.monotonic() + 0.001)
            if time.monotonic() > give_up():
                return self._reaper.tree.count_living()
        return 0

    def _watch(self, limit: float, idle_limit: float) -> Ending | int:
        """The command's exit status, or our reason to stop it."""
        early_snapshot = None
        try:
            while True:
                if self._signals.suspend_requested:
                    self._suspend()
                if self._signals.was_resized:
                    self._resize()
                now, deadline = time.monotonic(), self._began + limit
                snapshot_due = deadline - min(_SNAPSHOT_SECONDS, limit / 2)
                idle_deadline = max(self._output.silent_since, self._awake_since) + idle_limit
                if self._signals.cancelled_by:
                    return endings.cancelled(self._signals.cancelled_by)
                if self._reaper.exit_status is not None:
                    return self._reaper.exit_status
                if not self._reaper.is_alive:
                    return endings.reaper_killed()
                if self._plan.memory_limit and (used := self.sampler.bytes_over_limit):
                    self._keep(self._start_snapshot(now))
                    return endings.over_memory_limit(used, self._plan.memory_limit)
                if now >= snapshot_due and not early_snapshot:
                    early_snapshot = self._start_snapshot(deadline)
                if now >= deadline and early_snapshot:
                    return endings.timed_out(limit, self._keep(early_snapshot))
                if now >= idle_deadline:
                    activity = self._keep(self._start_snapshot(min(now + 0.5, deadline)))
                    self._wait(now)
                    if self._reaper.exit_status is None:
                        return endings.stalled(idle_limit, activity)
                    self.snapshot = None  # it ended by itself while we looked
                    continue
                self._wait(min(idle_deadline, deadline if early_snapshot else snapshot_due))
        finally:
            if early_snapshot:
                early_snapshot.discard()

    def _classify(self, status: int) -> Ending:
        ending = endings.exited(status, self.oom_kills)
        if ending.signal in [number.name for number in CANCEL_SIGNALS]:
            # Ray and systemd signal every process, and may reach the workload before they reach us.
            until = time.monotonic() + 0.2
            while not self._signals.cancelled_by and time.monotonic() < until:
                self._wait(until)
        by = self._signals.cancelled_by
        return endings.cancelled(by) if by else ending

    def _start_snapshot(self, ready_by: float) -> Snapshot:
        return Snapshot(self._reaper.tree, self._masker, ready_by)

    def _keep(self, snapshot: Snapshot) -> str | None:
        """Keep the snapshot for the record, and return the activity that it shows."""
        self.snapshot = snapshot.result(patience=0.03)
        return self.snapshot["activity"] if self.snapshot else None

    def _resize(self) -> None:
        self._signals.was_resized = False
        if any(map(os.isatty, self._reaper.streams)):
            copy_window_size(self._reaper.streams)
            # The kernel sends this only for a controlling terminal, and the tree has none.
            self._reaper.tree.send(signal.SIGWINCH)

    def _suspend(self) -> None:
        """Ctrl-Z pauses the tree and the clocks. In its own session the tree ignores SIGTSTP."""
        self._signals.suspend_requested = False
        paused_at = time.monotonic()
        self._reaper.tree.send(signal.SIGSTOP)
        os.kill(os.getpid(), signal.SIGSTOP)
        self._reaper.tree.send(signal.SIGCONT)
        self._awake_since = time.monotonic()
        self._began += self._awake_since - paused_at

    def _wait(self, until: float) -> None:
        """Sleep until then, a signal, or news from the reaper."""
        poller = select.poll()
        poller.register(self._signals.alarm, select.POLLIN)
        if self._reaper.is_alive:
            poller.register(self._reaper, select.POLLIN)
        # The kernel may wake us a thousandth late, so the last stretch gets a wait of its own.
        seconds = min(max(0, until - time.monotonic()), 3600)
        ready = dict(poller.poll(1000 * (seconds * 0.99 if seconds > 1 else seconds)))
        if self._signals.alarm.fileno() in ready:
            self._signals.alarm.clear()
        if self._reaper.fileno() in ready:
            self._reaper.receive()
