"""The one loop that follows a job on any back end, and relays its log."""

import base64
import contextlib
import math
import re
import time
from collections.abc import Callable

from job_wrapper.backends import Backend, CredentialsRefused, Fault, Handle, JobState, JobStatus
from job_wrapper.backends.kit import log_protocol
from job_wrapper.errors import Refusal
from job_wrapper.record.home import folder_of
from job_wrapper.record.summary import LINE, LINE_START, MAX_BYTES, Summary
from job_wrapper.record.verdict import Code
from job_wrapper.runner.session import Session
from job_wrapper.units import format_duration
from job_wrapper.wrapper.process.cancel_budget import Allow

# A job runs on while its platform's API is down, so a failed poll says nothing about it.
OUTAGE_SECONDS = 900.0
# Each try may run a log-in program, so a long wait for new credentials tries less often.
_LONGEST_PAUSE_FOR_RENEWAL = 30.0
_LONGEST_LINE = 64 << 10
# A zipped record that comes through the log waits in the run's folder under this name.
RETURNED_RECORD = ".returned.zip"
_MARK = log_protocol.START.encode()
_STARTS = (LINE_START.encode(), _MARK)
_CUT_STARTS = tuple({start[:size] for start in _STARTS for size in range(1, len(start))})
_LINE = re.compile(rf"{LINE}\r?\n?".encode())


class Relay:
    """Passes on a job's log, less the lines that are meant for us.

    The summary line is kept, in case no other copy comes back, and is printed once, at the end.
    """

    def __init__(self, run_id: str, write: Callable[[bytes], None]) -> None:
        self.summary: Summary | None = None
        # This says what the job's machine lacks, if the wrapper could not start there.
        self.refusal: str | None = None
        self.has_output = False
        self.folder = folder_of(run_id)
        self._marked_line = log_protocol.pattern(run_id)
        self._run_id, self._write = run_id, write
        self._held = b""

    def feed(self, data: bytes) -> None:
        data = self._held + data
        line_start = data.rfind(b"\n") + 1
        last_line = data[line_start:]
        may_be_ours = last_line.endswith(_CUT_STARTS) or any(s in last_line for s in _STARTS)
        cut = line_start if may_be_ours and len(last_line) < 2 * MAX_BYTES else len(data)
        self._held = data[cut:]
        self._pass_on(data[:cut])

    def flush(self) -> None:
        held, self._held = self._held, b""
        self._pass_on(held)

    def _pass_on(self, data: bytes) -> None:
        if _MARK in data:
            data = self._marked_line.sub(self._take_marked, data)
        if data := _LINE.sub(self._take_if_ours, data):
            self.has_output = True
            self._write(data)

    def _take_marked(self, match: re.Match[bytes]) -> bytes:
        if match["refusal"] is not None:
            self.refusal = match["refusal"].decode(errors="replace")
        elif (offset := int(match["offset"])) < log_protocol.MOST_RECORD_BYTES:
            # A part that is lost here fails the archive's checksum, and is reported then.
            with contextlib.suppress(OSError, ValueError):
                (path := self.folder / RETURNED_RECORD).touch()
                with path.open("r+b") as file:
                    file.seek(offset)
                    file.write(base64.b64decode(match["part"]))
        return b""

    def _take_if_ours(self, match: re.Match[bytes]) -> bytes:
        # A workload may print a look-alike: a wrapper of its own, or an old log.
        if summary := log_protocol.summary_in(match[0], self._run_id):
            self.summary = summary
            return b""
        return match[0]


class PrefixedLines:
    """Puts a name before each line of a log, and writes whole lines only, so that logs can mix."""

    def __init__(self, name: str, write: Callable[[bytes], None]) -> None:
        self.prefix, self._write = f"[{name}] ", write
        self._unfinished = b""

    def feed(self, data: bytes) -> None:
        *lines, self._unfinished = map(_last_state, (self._unfinished + data).split(b"\n"))
        if lines:
            prefix = self.prefix.encode()
            self._write(b"".join(prefix + line.rstrip(b"\r") + b"\n" for line in lines))
        if len(self._unfinished) > _LONGEST_LINE:
            self.flush()

    def flush(self) -> None:
        if self._unfinished:
            self.feed(b"\n")


def _last_state(line: bytes) -> bytes:
    """A progress bar redraws one line. Only its last state is kept; the run's own log has all."""
    return line[line.rstrip(b"\r").rfind(b"\r") + 1 :]


class Poller:
    """Follows one job until it ends."""

    def __init__(
        self, backend: Backend, relay: Relay, session: Session, note: Callable[[str], None]
    ) -> None:
        self._backend, self._relay, self._session, self._note = backend, relay, session, note
        self._last_note, self._cancelled_at = "", math.inf
        self.has_started = self.may_run_on = False
        self.refused_log: CredentialsRefused | None = None

    def follow(self, handle: Handle, start_timeout: float, time_limit: float | None) -> JobStatus:
        """Relay the job's log until it has ended, or until we have given up on it."""
        heard_at = time.monotonic()
        deadline, run_seconds = heard_at + start_timeout, time_limit or math.inf
        while True:
            try:
                status = self._backend.status(handle)
                heard_at = time.monotonic()
                if status.state is JobState.ENDED:
                    return self._conclude(handle, status)
                if status.state is JobState.RUNNING and not self.has_started:
                    self.has_started, deadline = True, heard_at + run_seconds
                if status.fault or heard_at > deadline:
                    return self._give_up(handle, status.fault or self._late(status, start_timeout))
                if not self.has_started and self._has_waited_out_a_cancel():
                    return self._give_up(handle, Fault("it was cancelled while it waited"))
                self.say(status.message)
                if self.has_started:
                    self._relay.feed(self._backend.logs(handle))
            except CredentialsRefused as refused:
                over_by = deadline if self.has_started else deadline + run_seconds
                if not self._wait_for_renewal(refused, heard_at, over_by):
                    return self._give_up(handle, Fault(str(refused), Code.SETUP))
            except (Fault, Refusal) as error:
                if time.monotonic() - heard_at > OUTAGE_SECONDS:
                    silence = format_duration(OUTAGE_SECONDS)
                    return self._give_up(handle, Fault(f"no answer for {silence}: {error}"))
                self.say(f"Could not ask about the job, which goes on: {error}")
            self._pause()

    def _read_last_logs(self, handle: Handle) -> None:
        try:
            while data := self._session.with_retries(lambda: self._backend.logs(handle), self.say):
                self._relay.feed(data)
        except (Fault, Refusal) as error:
            self.say(f"Could not read the end of the log: {error}")
            self.refused_log = error if isinstance(error, CredentialsRefused) else None
        self._relay.flush()

    def _conclude(self, handle: Handle, status: JobStatus) -> JobStatus:
        """The log says whether the machine lacked something, which the platform cannot know."""
        self._read_last_logs(handle)
        if not (refusal := self._relay.refusal):
            return status
        self.has_started = self._relay.has_output = False
        return JobStatus(JobState.ENDED, refusal, Fault(refusal, Code.REMOTE_SETUP))

    def _wait_for_renewal(
        self, refused: CredentialsRefused, heard_at: float, over_by: float
    ) -> bool:
        """Return False if no new credentials can come, or if the job has long been over."""
        now = time.monotonic()
        is_too_late = now > max(over_by, heard_at + OUTAGE_SECONDS)
        if is_too_late or not refused.can_be_renewed or self._has_waited_out_a_cancel():
            return False
        self.say(f"The job goes on, and we wait for new credentials: {refused}")
        self._session.cancelled.wait(min((now - heard_at) / 10, _LONGEST_PAUSE_FOR_RENEWAL))
        return True

    def _has_waited_out_a_cancel(self) -> bool:
        """A platform may keep a stopped job in its queue, and end it only when its turn comes."""
        if self._session.cancelled.is_set() or self._relay.folder.cancel_was_requested:
            self._cancelled_at = min(self._cancelled_at, time.monotonic())
        return time.monotonic() - self._cancelled_at > Allow.A_QUEUED_JOB

    def _late(self, status: JobStatus, start_timeout: float) -> Fault:
        if self.has_started:
            return Fault("the job ran on long after the wrapper's own limit")
        why = f": {status.message}" if status.message else ""
        limit = format_duration(start_timeout)
        return Fault(f"it was still waiting after {limit}{why}", Code.START_TIMEOUT)

    def _give_up(self, handle: Handle, fault: Fault) -> JobStatus:
        try:
            self._session.with_retries(lambda: self._backend.cancel(handle), self.say)
        except (Fault, Refusal):
            self.may_run_on = True
        else:
            self._read_last_logs(handle)
        return JobStatus(JobState.ENDED, str(fault), fault)

    def _pause(self) -> None:
        if self._session.cancelled.is_set():
            time.sleep(min(self._backend.poll_seconds, 0.25))
        else:
            self._session.cancelled.wait(self._backend.poll_seconds)

    def say(self, text: str) -> None:
        """Pass on a note, unless it is the same as the last one."""
        if text and text != self._last_note:
            self._last_note = text
            self._note(text)
