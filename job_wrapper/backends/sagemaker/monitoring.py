"""Following a training job: its log in CloudWatch, and what DescribeTrainingJob's answer means."""

import re
import time
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

from job_wrapper.backends.contract import Fault, JobState, JobStatus, OutOfMemory
from job_wrapper.backends.kit import log_protocol
from job_wrapper.backends.sagemaker.aws import ignoring
from job_wrapper.record.summary import Summary
from job_wrapper.record.verdict import Code

LOG_GROUP = "/aws/sagemaker/TrainingJobs"
# A job may wait for 28 days, and then run for as long.
_OLDEST_LIVE_SECONDS = 56 * 24 * 3600
_STOPPED_BY_PLATFORM = {
    "Interrupted": Code.PLATFORM,
    "MaxRuntimeExceeded": Code.PLATFORM,
    "MaxWaitTimeExceeded": Code.RESOURCES,
}
_CAUSES = (
    (r"CapacityError|insufficient capacity", Code.RESOURCES),
    (r"Cannot(Pull|Start|Create)Container|training image|manifest", Code.IMAGE_BUILD),
)


@dataclass
class _Position:
    token: str = ""
    at_token: int = 0  # how many events lie before the token
    taken: int = 0


class JobLog:
    """A job's CloudWatch streams, one for each instance, as one log."""

    def __init__(self, job_name: str, run_id: str, instances: int) -> None:
        self._prefix, self._run_id, self._instances = f"{job_name}/", run_id, instances
        self._positions: dict[str, _Position] = {}
        self._unread: list[tuple[int, str]] = []
        # Each host's summary is kept out of the log, where it would pass for the run's own.
        self.summaries: dict[str, Summary] = {}

    @property
    def has_ended(self) -> bool:
        return len(self.summaries) == self._instances

    def read(self, logs: Any) -> bytes:
        """Return the new lines, if there are any. What a failed call had read is not lost."""
        with ignoring("ResourceNotFoundException"):  # an account's first job makes the group
            for stream in self._streams(logs):
                while self._read_page(logs, stream) and not self._unread:
                    pass  # a page may be empty, though more follow
        lines, self._unread = sorted(self._unread, key=lambda line: line[0]), []
        return "".join(text for _, text in lines).encode(errors="replace")

    def _streams(self, logs: Any) -> list[str]:
        # An account may list streams only 25 times a second.
        if len(set(map(self._host_of, self._positions))) < self._instances:
            pages = logs.get_paginator("describe_log_streams").paginate(
                logGroupName=LOG_GROUP, logStreamNamePrefix=self._prefix
            )
            for stream in (stream for page in pages for stream in page["logStreams"]):
                self._positions.setdefault(stream["logStreamName"], _Position())
        return sorted(self._positions)

    def _read_page(self, logs: Any, stream: str) -> bool:
        """Read a page of a stream, and return whether there may be another."""
        position, host, page = self._positions[stream], self._host_of(stream), None
        token, ask = position.token, {"logGroupName": LOG_GROUP, "logStreamName": stream}
        if token:
            with ignoring("InvalidParameterException"):
                page = logs.get_log_events(**ask, startFromHead=True, nextToken=token)
        if page is None:  # a token expires after 24 hours, and a silent job gets no new one
            page = logs.get_log_events(**ask, startFromHead=True)
            token, position.at_token = "", 0
        label = f"[{host}] " if self._instances > 1 else ""
        for event in page["events"][position.taken - position.at_token :]:
            for line in event["message"].removesuffix("\n").split("\n"):
                if summary := log_protocol.summary_in(line.encode(errors="replace"), self._run_id):
                    self.summaries[host] = summary
                else:
                    self._unread.append((event["timestamp"], f"{label}{line}\n"))
        position.token = str(page["nextForwardToken"])
        position.at_token += len(page["events"])
        position.taken = max(position.taken, position.at_token)
        return position.token != token

    def _host_of(self, stream: str) -> str:
        """A stream is called JOB/algo-1-TIME."""
        return stream.removeprefix(self._prefix).rpartition("-")[0]


def tags_of_live_jobs(sagemaker: Any, stem: str) -> Iterator[dict[str, str]]:
    """SageMaker lists jobs by name and not by tag, so each job's tags take another request."""
    query = {"StatusEquals": "InProgress", "CreationTimeAfter": time.time() - _OLDEST_LIVE_SECONDS}
    pages = sagemaker.get_paginator("list_training_jobs").paginate(
        **query, **({"NameContains": stem} if stem else {}), PaginationConfig={"PageSize": 100}
    )
    for arn in pages.search("TrainingJobSummaries[].TrainingJobArn"):
        listed = sagemaker.get_paginator("list_tags").paginate(ResourceArn=arn)
        yield {tag["Key"]: tag["Value"] for tag in listed.search("Tags[]") if tag}


def read_status(job: dict[str, Any]) -> JobStatus:
    history = job.get("SecondaryStatusTransitions") or [{"Status": job["SecondaryStatus"]}]
    # An interrupted job starts over by itself, and may have done so since the last look.
    stops = (step for step in history if step["Status"] in _STOPPED_BY_PLATFORM)
    fault = next(
        (Fault(_describe_step(step), _STOPPED_BY_PLATFORM[step["Status"]]) for step in stops), None
    )
    if job["TrainingJobStatus"] in ("InProgress", "Stopping"):
        if any(map(_is_running, history)):
            return JobStatus(JobState.RUNNING, "", fault)
        return JobStatus(JobState.STARTING, _describe_step(history[-1]), fault)
    reason = job.get("FailureReason", "")
    message = f"SageMaker: {reason}" if reason else _describe_step(history[-1])
    if "instance type with more memory" in reason:
        return JobStatus(JobState.ENDED, message, OutOfMemory(message))
    # That is its word for an exit status other than 0, of which the record knows more.
    if reason and not fault and not reason.startswith("AlgorithmError"):
        causes = (code for pattern, code in _CAUSES if re.search(pattern, reason, re.IGNORECASE))
        fault = Fault(message, next(causes, Code.PLATFORM))
    return JobStatus(JobState.ENDED, message, fault)


def _is_running(step: dict[str, Any]) -> bool:
    # `Training` has been seen to begin with the image's download.
    is_pulling = step.get("StatusMessage", "").startswith("Downloading")
    return step["Status"] in ("Training", "Uploading") and not is_pulling


def _describe_step(step: dict[str, Any]) -> str:
    return ": ".join(filter(None, ["SageMaker", step["Status"], step.get("StatusMessage")]))
