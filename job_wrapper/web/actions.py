"""What the holder of the token can do: rerun or cancel a test, accept its level, or waive it.

A request never brings a command. A rerun only picks one of the suite's tests, by its name.
"""

import contextlib
import os
import subprocess
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Literal

from pydantic import BaseModel, ConfigDict, Field, field_validator

from job_wrapper.analysis.release import Waiver
from job_wrapper.backends import find_backend
from job_wrapper.errors import USAGE, Refusal
from job_wrapper.history import Filter, Index, baselines, list_runs, waivers
from job_wrapper.history.lookup import known_series, known_test, runs_to_accept
from job_wrapper.history.notes import LONGEST_REASON, Note
from job_wrapper.masking.masker import Masker
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.run import RUNNING
from job_wrapper.record.summary import timestamp
from job_wrapper.record.text import printable
from job_wrapper.runner.attach import cancel
from job_wrapper.runner.session import start_runner
from job_wrapper.store.local import load
from job_wrapper.suite import Test
from job_wrapper.suite.schema.test import first_by_name
from job_wrapper.web.records import Problem, known_run, unknown_test, waiting_for_the_bucket
from job_wrapper.web.source import DataSource
from job_wrapper.wrapper.process.cancel_budget import Allow

MOST_AT_ONCE = 4
_KEPT_BYTES = 2000
_MODULE = "job_wrapper.wrapper.process.cancel_requests"


class _TestRequest(BaseModel):
    model_config = ConfigDict(extra="forbid", strict=True)
    test: str


class RerunRequest(_TestRequest):
    smoke: bool = False


class CancelRequest(_TestRequest):
    run_id: str | None = None


class _Decision(_TestRequest):
    reason: str = Field(max_length=LONGEST_REASON, description="Why; it is kept for good")
    who: str = Field(max_length=100, description="The person's name, which the token cannot tell")
    branch: str | None = Field(None, min_length=1, max_length=250)

    @field_validator("reason", "who")
    @classmethod
    def _one_line(cls, text: str) -> str:
        if not text.strip():
            raise ValueError("it is empty")
        return printable(" ".join(text.split()))

    @property
    def signature(self) -> str:
        """The token is shared, so the name is only the person's own word."""
        return f"{self.who} (on the dashboard)"


class AcceptRequest(_Decision):
    metric: str | None = Field(None, description="By default, all that are worse or missing")
    run_id: str | None = Field(None, description="The run whose level is accepted")


class WaiveRequest(_Decision):
    days: float = Field(gt=0, le=waivers.MOST_DAYS)


class EndWaiverRequest(_Decision):
    pass


@dataclass
class Rerun:
    test: str
    smoke: bool
    started_at: str
    state: Literal["running", "cancelling", "ended"] = "running"
    exit_code: int | None = None
    error: str | None = None  # why it was refused before it had a record


class Actions:
    """Only whoever started the server chooses how tests run, and which store gets the notes."""

    def __init__(self, source: DataSource, backend: str | None, address: str | None) -> None:
        if backend:
            find_backend(backend)
        self._source, self._index, self._bucket = source, source.index, source.bucket
        tests, files = (source.suite.tests, source.suite.files) if source.suite else ((), ())
        self.tests = first_by_name(tests)
        # A test that cannot run alone fails without its parent's services and outputs. Each maps
        # to a test that leads to it: if there are several, the enabled one that leads to the most.
        by_rank = sorted(tests, key=lambda t: (t.frequency != "disabled", len(t.triggered or ())))
        self.started_by = {
            child: test.name
            for test in by_rank
            for child in test.triggered or ()
            if child in self.tests and self.tests[child].frequency == "disabled"
        }
        given = {"backend": backend, "address": address, "upload": source.bucket}
        self._flags = [f"--suite={file}" for file in files]
        self._flags += [f"--{flag}={value}" for flag, value in given.items() if value]
        self._lock = threading.Lock()
        self._latest: dict[str, _RerunProcess] = {}
        # Two people who press the same button then get one note and one refusal.
        self._one_decision_at_a_time = threading.Lock()

    def reruns(self) -> dict[str, Rerun]:
        """Return the latest rerun of each test."""
        with self._lock:
            return {name: child.rerun for name, child in self._latest.items()}

    def rerun(self, name: str, smoke: bool) -> Rerun:
        test = self._named(name)
        if parent := self.started_by.get(name):
            raise Problem(409, f"{name!r} runs only when a test triggers it; rerun {parent!r}")
        if smoke and test.smoke_test is None:
            raise Problem(400, f"{name!r} has no smoke test")
        arguments = ["test", *self._flags, *(["--smoke-test"] if smoke else []), "--", test.name]
        with self._lock:
            busy = [key for key, child in self._latest.items() if child.rerun.state != "ended"]
            if name in busy:
                raise Problem(409, f"a rerun of {name!r} is under way already")
            if len(busy) >= MOST_AT_ONCE:
                raise Problem(429, f"{MOST_AT_ONCE} reruns are under way; wait, or cancel one")
            rerun = Rerun(name, smoke, timestamp(time.time()))
            self._latest[name] = _RerunProcess(rerun, arguments, self._index)
        return rerun

    def cancel(self, name: str, run_id: str | None) -> list[str]:
        """Stop the test's runs on this machine, or one of them. Returns their ids."""
        test = self._named(name)
        self._index.refresh()
        runs = list_runs(self._index, Filter(name, RUNNING), limit=1000).runs
        folders = (self._index.folder(run.run_id) for run in runs if run_id in (None, run.run_id))
        cancelled = [each.run_id for each in folders if _is_run_of(test, each) and cancel(each)]
        # Our own rerun may have no run just now: it is starting, or waiting to retry.
        child = self._latest.get(name)
        if not run_id and child and child.rerun.state != "ended":
            child.cancel()
        elif not cancelled:
            raise Problem(409, f"no such run of {name!r} is under way on this machine")
        return cancelled

    def accept(self, request: AcceptRequest) -> list[Note]:
        index, branch, metric = self._index, request.branch, request.metric
        reason, by = request.reason, request.signature
        with self._deciding(request.test):
            known = known_test(index, request.test, branch)
            reference = request.run_id and known_run(index, request.run_id).run_id
            if metric:
                known_series(index, known, metric, branch)
            # The command would accept the newest level even so, but here the page was out of date.
            if not runs_to_accept(index, known, branch, metric, None):
                raise Problem(409, f"nothing is flagged in {metric or request.test!r} any more")
            return [
                baselines.accept(index, run, metric, reason, self._bucket, by)
                for run in runs_to_accept(index, known, branch, metric, reference)
            ]

    def waive(self, request: WaiveRequest) -> Waiver:
        test, branch, by = request.test, request.branch, request.signature
        reason, seconds = Masker.for_environment().mask_text(request.reason), request.days * 86400
        with self._deciding(test):
            return waivers.waive(self._index, test, reason, seconds, branch, self._bucket, by)

    def end_waivers(self, request: EndWaiverRequest) -> list[Waiver]:
        test, branch, by = request.test, request.branch, request.signature
        with self._deciding(test):
            ended = waivers.end_waivers(self._index, test, request.reason, branch, self._bucket, by)
        if not ended:
            raise Problem(409, f"{test!r} has no waiver in force that this server can end")
        return ended

    def close(self) -> None:
        """Cancel what was started here, and wait for its records."""
        with self._lock:
            children = list(self._latest.values())
        for child in children:
            child.cancel()
        deadline = time.monotonic() + Allow.A_COMMAND
        for child in children:
            child.watcher.join(max(0, deadline - time.monotonic()))

    def _named(self, name: str) -> Test:
        if name not in self.tests:
            raise Problem(404, f"this server's suite has no test named {name!r}")
        return self.tests[name]

    @contextlib.contextmanager
    def _deciding(self, test: str) -> Iterator[None]:
        """Decide on what the store has now, as the commands do, and show the effect at once."""
        if not (test in self.tests or list_runs(self._index, Filter(test), 1).runs):
            raise unknown_test(test)
        with waiting_for_the_bucket(), self._one_decision_at_a_time:
            try:
                self._index.refresh()
                self._source.read_bucket([test])
                yield
            except Refusal as refusal:
                raise Problem(400 if refusal.exit_code == USAGE else 502, str(refusal)) from None
            finally:
                self._source.refresh_standings()


class _RerunProcess:
    def __init__(self, rerun: Rerun, arguments: list[str], index: Index) -> None:
        self.rerun, self._index = rerun, index
        self._lock = threading.Lock()
        try:
            self._process = start_runner(
                _MODULE, arguments, index.state, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE
            )
        except OSError as error:
            raise Problem(503, f"the test could not be started: {error.strerror}") from None
        self.watcher = threading.Thread(target=self._watch, daemon=True)
        self.watcher.start()

    def cancel(self) -> None:
        assert self._process.stdin
        with self._lock:
            if self.rerun.state == "running":
                self.rerun.state = "cancelling"
                self._process.stdin.close()

    def _watch(self) -> None:
        assert self._process.stderr
        last_words = b""
        while data := os.read(self._process.stderr.fileno(), 1 << 16):
            last_words = (last_words + data)[-_KEPT_BYTES:]
        code = self._process.wait()
        with contextlib.suppress(Refusal):
            self._index.refresh()  # so that whoever sees that it has ended also finds its run
        with self._lock, self._process:
            self.rerun.exit_code = code if code >= 0 else 128 - code
            if 0 < code < 30:  # the codes of a refusal, and of a platform's fault
                self.rerun.error = printable(last_words.decode(errors="replace")).strip() or None
            self.rerun.state = "ended"


def _is_run_of(test: Test, folder: RunFolder) -> bool:
    """A plain `run`, or another suite's test, may have the same name."""
    with contextlib.suppress(Refusal):
        recorded = load(folder).context.test
        return recorded is not None and recorded.suite_file == str(test.source.file)
    return False
