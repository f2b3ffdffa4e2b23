"""Tests and services on this machine, each under a wrapper that is a child of this process.

The wrapper is cancelled if this process dies, unless it runs a service that is kept.
"""

import contextlib
import json
import os
import select
import socket
import subprocess
import sys
import time
from dataclasses import replace
from pathlib import Path
from typing import Any

import job_wrapper
from job_wrapper.backends.contract import (
    Backend,
    Fault,
    Handle,
    Job,
    JobState,
    JobStatus,
    bad_config,
)
from job_wrapper.backends.services import Deployment, ServiceHost, ServiceStatus, probe
from job_wrapper.errors import Refusal
from job_wrapper.record.home import folder_of, home
from job_wrapper.record.log import LogReader
from job_wrapper.record.summary import Outcome
from job_wrapper.record.verdict import Code
from job_wrapper.store.recovery import recover
from job_wrapper.wrapper.process.cancel_requests import request_cancel

_COMMAND = [sys.executable, "-m", "job_wrapper.wrapper", "-"]
# Runs that go on side by side must not share these, so each gets its own.
_NOT_INHERITED = ("TEST_OUTPUT_JSON", "METRICS_OUTPUT_JSON")
_WAIT_SECONDS = 0.1
_HOST = "127.0.0.1"
_CONNECT_SECONDS = 2
# A wrapper stops when its stdin closes. For a service that is kept, this program holds that pipe
# open until its alarm kills it, or until the wrapper's output ends.
_KEEP_ALIVE = (
    "import os, signal, sys\n"
    "signal.signal(signal.SIGALRM, signal.SIG_DFL)\n"
    "signal.pthread_sigmask(signal.SIG_SETMASK, ())\n"
    "signal.setitimer(signal.ITIMER_REAL, float(sys.argv[1]))\n"
    "while os.read(0, 1 << 16): pass"
)
_LONGEST_TIMER = 10**8


class LocalBackend(Backend):
    is_remote = False
    poll_seconds = 0  # `logs` does the waiting, and returns the moment there is output

    def __init__(self, address: str | None) -> None:
        super().__init__(address)
        self._wrapper: subprocess.Popen[bytes] | None = None
        self._pipe_has_ended = False
        self._saved_log: LogReader | None = None

    def render(self, job: Job) -> dict[str, Any]:
        if not os.path.isdir(folder := job.plan.working_dir or "."):
            raise bad_config(f"the working_dir {folder} does not exist")
        plan = json.loads(job.plan.to_json())
        return {"command": _COMMAND, "variables": dict(job.variables), "plan": plan}

    def handle(self, job: Job) -> Handle:
        return {"run_id": job.run_id}

    def submit(self, job: Job, handle: Handle) -> Handle:
        inherited = {k: v for k, v in os.environ.items() if k not in _NOT_INHERITED}
        try:
            wrapper = subprocess.Popen(
                _COMMAND,
                # Python imports from where it starts, and a test's folder may hold a queue.py.
                cwd=Path(job_wrapper.__file__).parent.parent,
                env={**inherited, **job.variables, "JOB_WRAPPER_HOME": str(home())},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.STDOUT,
                start_new_session=True,  # or Ctrl-C would reach it twice, and so kill at once
            )
        except (OSError, ValueError) as error:
            raise Refusal(f"the wrapper could not be started: {error}", Code.SETUP) from None
        assert wrapper.stdin
        with contextlib.suppress(BrokenPipeError):
            wrapper.stdin.write(job.plan.to_json().encode() + b"\n")
            wrapper.stdin.flush()
        self._wrapper = wrapper
        return handle

    def status(self, handle: Handle) -> JobStatus:
        if self._wrapper is None:  # it is another process's child
            folder = folder_of(handle["run_id"])
            with contextlib.suppress(OSError, ValueError):
                recover(folder)
            with folder.claimed_if_free() as free:
                over = free and not folder.is_under_way
            return JobStatus(JobState.ENDED if over else JobState.RUNNING)
        # The reaper of a killed wrapper holds the pipe until it has completed the record.
        if not self._pipe_has_ended:
            return JobStatus(JobState.RUNNING)
        status = self._wrapper.wait()
        message = f"the wrapper ended with status {status}"
        return JobStatus(JobState.ENDED, message, Fault(message) if status < 0 else None)

    def logs(self, handle: Handle) -> bytes:
        if self._wrapper is None:
            self._saved_log = self._saved_log or LogReader(folder_of(handle["run_id"]))
            if not (data := next(self._saved_log.read(), b"")):
                time.sleep(_WAIT_SECONDS)
            return data
        assert self._wrapper.stdout
        poller = select.poll()
        poller.register(self._wrapper.stdout, select.POLLIN)
        if not poller.poll(1000 * _WAIT_SECONDS):
            return b""
        data = os.read(self._wrapper.stdout.fileno(), 1 << 18)
        self._pipe_has_ended = not data
        return data

    def cancel(self, handle: Handle) -> None:
        if self._wrapper and self._wrapper.stdin:
            with contextlib.suppress(OSError):
                self._wrapper.stdin.close()
        else:
            request_cancel(folder_of(handle["run_id"]))

    def hurry(self, handle: Handle) -> None:
        if self._wrapper:
            self._wrapper.terminate()

    def cleanup(self, handle: Handle) -> None:
        if self._wrapper:
            with contextlib.suppress(BrokenPipeError), self._wrapper:
                pass  # closes its pipes, and waits for it


class _Server(LocalBackend):
    """The wrapper that runs a service's script."""

    def has_ended(self, handle: Handle) -> bool:
        if not (self._wrapper or folder_of(handle["run_id"]).path.exists()):
            return True
        return self.status(handle).state is JobState.ENDED

    def hand_over(self, seconds: float) -> None:
        """Give the wrapper's pipes to a process that outlives us, and ends after `seconds`."""
        assert self._wrapper
        stdin, output = self._wrapper.stdin, self._wrapper.stdout
        assert stdin
        assert output
        subprocess.Popen(
            [sys.executable, "-I", "-S", "-c", _KEEP_ALIVE, str(min(seconds, _LONGEST_TIMER))],
            cwd="/",
            stdin=output,
            stdout=stdin,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
        stdin.close()
        output.close()


class LocalService(ServiceHost):
    is_remote = False
    poll_seconds = 0.05

    def __init__(self, address: str | None) -> None:
        super().__init__(address)
        self._server = _Server(None)
        self._was_ready = False

    def render(self, deployment: Deployment) -> dict[str, Any]:
        return self._server.render(deployment.job)

    def handle(self, deployment: Deployment) -> Handle:
        with socket.create_server((_HOST, 0)) as listener:
            port = listener.getsockname()[1]
        return {"run_id": deployment.job.run_id, "port": port, "ready": deployment.service.ready}

    def deploy(self, deployment: Deployment, handle: Handle) -> Handle:
        variables = {**deployment.job.variables, "PORT": str(handle["port"])}
        return self._server.submit(replace(deployment.job, variables=variables), handle)

    def status(self, handle: Handle) -> ServiceStatus:
        if self._server.has_ended(handle) or folder_of(handle["run_id"]).is_finished:
            return ServiceStatus(has_died=True, message=_why_it_ended(handle))
        url, problem = f"http://{_HOST}:{handle['port']}", ""
        # Once it has been ready, probes would only add to the load that it is measured under.
        if not self._was_ready:
            path = handle["ready"]
            problem = _probe_port(handle["port"]) if path is None else probe(url + path)
        self._was_ready = not problem
        return ServiceStatus(is_ready=not problem, message=problem, url=url)

    def logs(self, handle: Handle) -> bytes:
        return self._server.logs(handle)

    def keep(self, handle: Handle, seconds: float) -> None:
        try:
            self._server.hand_over(seconds)
        except OSError as error:
            # Nobody reads its pipe now, so its end has to be seen from its record.
            self._server = _Server(None)
            raise Fault(f"its timer could not be started: {error}") from None

    def teardown(self, handle: Handle) -> None:
        self._server.cancel(handle)

    def hurry(self, handle: Handle) -> None:
        self._server.hurry(handle)

    def is_gone(self, handle: Handle) -> bool:
        if not self._server.has_ended(handle):
            return False
        # Only a wrapper that lived to the end has seen the last of the server's processes go.
        with contextlib.suppress(OSError, ValueError):
            if folder_of(handle["run_id"]).summary().outcome is Outcome.LOST:
                return bool(_probe_port(handle["port"]))
        return True


def _probe_port(port: int) -> str:
    """Connect once, and return what is wrong, if anything."""
    try:
        socket.create_connection((_HOST, port), _CONNECT_SECONDS).close()
    except OSError as error:
        return f"http://{_HOST}:{port}: {error.strerror or error}"
    return ""


def _why_it_ended(handle: Handle) -> str:
    try:
        summary = folder_of(handle["run_id"]).summary()
    except (OSError, ValueError):
        return "its wrapper left no record"
    if summary.outcome is Outcome.SUCCESS:
        return "its script exited 0, where it should stay in the foreground"
    return summary.reason.replace("The workload", "its script", 1)
