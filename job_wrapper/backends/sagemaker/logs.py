"""A job's CloudWatch streams, one an instance, as one log."""

from dataclasses import dataclass
from typing import Any

from job_wrapper.backends.kit import marks
from job_wrapper.backends.sagemaker.aws import unless
from job_wrapper.record.summary import Summary

LOG_GROUP = "/aws/sagemaker/TrainingJobs"


@dataclass
class _Position:
    token: str = ""
    at_token: int = 0  # how many events lie before the token
    taken: int = 0


class Streams:
    def __init__(self, job_name: str, run_id: str, instances: int) -> None:
        self._prefix, self._run_id, self._instances = f"{job_name}/", run_id, instances
        self._positions: dict[str, _Position] = {}
        self._unread: list[tuple[int, str]] = []
        # By host. None is the run's own, so they are kept out of the log.
        self.summaries: dict[str, Summary] = {}

    @property
    def has_ended(self) -> bool:
        return len(self.summaries) == self._instances

    def read(self, logs: Any) -> bytes:
        """Empty only when there is no more for now. What a failed call had read is not lost."""
        with unless("ResourceNotFoundException"):  # an account's first job makes the group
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
        """Return whether there may be another."""
        position, host, page = self._positions[stream], self._host_of(stream), None
        token, ask = position.token, {"logGroupName": LOG_GROUP, "logStreamName": stream}
        if token:
            with unless("InvalidParameterException"):
                page = logs.get_log_events(**ask, startFromHead=True, nextToken=token)
        if page is None:  # a token expires after 24 hours, and a silent job gets no new one
            page = logs.get_log_events(**ask, startFromHead=True)
            token, position.at_token = "", 0
        label = f"[{host}] " if self._instances > 1 else ""
        for event in page["events"][position.taken - position.at_token :]:
            for line in self._without_summary(event["message"], host):
                self._unread.append((event["timestamp"], f"{label}{line}\n"))
        position.token = str(page["nextForwardToken"])
        position.at_token += len(page["events"])
        position.taken = max(position.taken, position.at_token)
        return position.token != token

    def _without_summary(self, message: str, host: str) -> list[str]:
        lines = []
        for line in message.removesuffix("\n").split("\n"):
            if summary := marks.summary_in(line.encode(errors="replace"), self._run_id):
                self.summaries[host] = summary
            else:
                lines.append(line)
        return lines

    def _host_of(self, stream: str) -> str:
        """A stream is called JOB/algo-1-TIME."""
        return stream.removeprefix(self._prefix).rpartition("-")[0]
