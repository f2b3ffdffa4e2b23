"""What every back end provides."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from enum import Enum
from typing import Any, ClassVar

from job_wrapper.errors import Refusal
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.summary import Summary
from job_wrapper.record.verdict import Code
from job_wrapper.suite import Test
from job_wrapper.wrapper.plan import Plan, Step

# Plain JSON data, with no secrets: all that another process needs to follow or cancel the job.
Handle = dict[str, Any]

_COLLECTING_SECONDS = 300


@dataclass(frozen=True)
class Job:
    """One run of the wrapper. `plan.working_dir` is the folder on this machine."""

    run_id: str
    test: Test
    plan: Plan
    variables: Mapping[str, str]
    start_timeout: float
    # The platform should keep these with the job, for `live_jobs`.
    tags: Mapping[str, str] = field(default_factory=dict)

    @property
    def time_limit(self) -> float | None:
        """The seconds that the wrapper may take in all. This is only a backstop."""
        if math.isinf(self.plan.total_timeout):
            return None
        ending = self.plan.grace + self.plan.upload_timeout + _COLLECTING_SECONDS
        return self.plan.total_timeout + ending


class Fault(Exception):
    """Trouble with the platform and not with the test, in the provider's own words."""

    def __init__(self, message: str, code: Code = Code.PLATFORM) -> None:
        super().__init__(message)
        self.code = code


class OutOfMemory(Fault):
    """The platform killed the workload, and the wrapper with it, for passing its own limit."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Code.WORKLOAD_FAILED)


class UnconfirmedSubmit(Fault):
    """The request that makes the job failed in a way that does not show whether it made one."""


class CredentialsRefused(Refusal):
    """The platform does not take our credentials. While a job runs, we wait for new ones."""

    def __init__(self, message: str, *, can_be_renewed: bool = True) -> None:
        super().__init__(message, Code.SETUP)
        self.can_be_renewed = can_be_renewed  # Those in a process's environment cannot.


class UntrustedHandle(Refusal):
    """A handle from a store leads to a place that the user has not named."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Code.SETUP)


def bad_config(message: str) -> Refusal:
    """Make the Refusal for a test that asks for something that cannot be sent."""
    return Refusal(message, Code.CONFIGURATION)


class JobState(Enum):
    STARTING = "starting"
    RUNNING = "running"
    ENDED = "ended"


@dataclass(frozen=True)
class JobStatus:
    state: JobState
    # For a person: what a starting job waits for, or the platform's word on how it ended.
    message: str = ""
    # Set if the platform ended the job or will never start it: a preemption, a bad image.
    fault: Fault | None = None


class Backend(ABC):
    """One instance serves one job. `cancel` and `hurry` may be called from another thread.

    A method raises Fault when the platform fails it, and Refusal when trying again cannot help.
    """

    # A remote job goes on without us, and its record has to be brought back.
    is_remote: ClassVar[bool] = True
    poll_seconds: ClassVar[float] = 2.0

    def __init__(self, address: str | None) -> None:
        self.address = address
        # Shows the user one line of progress. The runner sets it.
        self.note: Callable[[str], None] = lambda _text: None

    def node_wait(self, test: Test) -> Step | None:
        """The prepare command that honours `wait_for_nodes`, if this back end has nodes."""
        return None

    @abstractmethod
    def render(self, job: Job) -> dict[str, Any]:
        """Return the request that `submit` would send, checked against the service's limits.

        It sends nothing and changes nothing.
        """

    @abstractmethod
    def handle(self, job: Job) -> Handle:
        """Make the job's handle. It is saved before `submit`, so cannot depend on an answer."""

    @abstractmethod
    def submit(self, job: Job, handle: Handle) -> Handle:
        """Start the job, and return the handle with whatever is known now, such as a `url`.

        It is called again after a Fault, and must then not start a second job.
        """

    @abstractmethod
    def status(self, handle: Handle) -> JobStatus:
        """Ask how the job stands. A job that the platform does not know has ENDED."""

    @abstractmethod
    def logs(self, handle: Handle) -> bytes:
        """The output since the last call, or from the start. Empty once it has all been read."""

    @abstractmethod
    def cancel(self, handle: Handle) -> None:
        """Ask the job to stop, without waiting. May be repeated, and may come before `submit`."""

    def hurry(self, handle: Handle) -> None:
        """After a second signal: end the job without its grace period, if the platform can."""
        self.cancel(handle)

    def collect(self, handle: Handle, into: RunFolder) -> Summary | None:
        """Bring back the files that the platform kept for an ended job, if it keeps any.

        If they are the whole record, which the wrapper sent nowhere else, return its summary.
        """
        return None

    def live_jobs(self, handle: Handle, tag: str, value: str) -> dict[str, Mapping[str, str]]:
        """Find the waiting and running jobs with that tag, in the place where `handle` leads.

        Return the tags of each by its run's id. Without this, a retry cannot find a lost job.
        """
        return {}

    def credentials_expiry(self, handle: Handle) -> float | None:
        """Return the Unix time at which the credentials end, if nothing is there to renew them."""
        return None

    def checked_handle(self, stored: Handle, run_id: str) -> Handle:
        """Return the handle to use here for one that came from a store, where anyone may write.

        Raise UntrustedHandle unless it leads to that run's job, at an address that the user's own
        settings name. KeyError, TypeError or ValueError means that it is damaged.
        """
        raise UntrustedHandle("this back end cannot check where a stored handle leads")

    @abstractmethod
    def cleanup(self, handle: Handle) -> None:
        """Remove what `submit` made. The record is safe by now. May be repeated."""
