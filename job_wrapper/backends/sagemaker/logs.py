"""A job's CloudWatch streams, one an instance, as one log."""

from typing import Any

from job_wrapper.backends.kit import marks
from job_wrapper.backends.sagemaker.aws import unless
from job_wrapper.record.summary import Summary

LOG_GROUP = "/aws/sagemaker/TrainingJobs"


class Streams:
    def __init__(self, job_name: str, run_id: str, instances: int) -> None:
        self._prefix, self._run_id, self._instances = f"{job_name}/", run_id, instances
        self._tokens: dict[str, str] = {}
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
        # An account may list streams only a few times a second.
        if len(set(map(self._host_of, self._tokens))) < self._instances:
            pages = logs.get_paginator("describe_log_streams").paginate(
                logGroupName=LOG_GROUP, logStreamNamePrefix=self._prefix
            )
            for stream in (stream for page in pages for stream in page["logStreams"]):
                self._tokens.setdefault(stream["logStreamName"], "")
        return sorted(self._tokens)

    def _read_page(self, logs: Any, stream: str) -> bool:
        """Return whether there may be another."""
        token, host = self._tokens[stream], self._host_of(stream)
        page = logs.get_log_events(
            logGroupName=LOG_GROUP,
            logStreamName=stream,
            startFromHead=True,
            **({"nextToken": token} if token else {}),
        )
        label = f"[{host}] " if self._instances > 1 else ""
        for event in page["events"]:
            for line in self._without_summary(event["message"], host):
                self._unread.append((event["timestamp"], f"{label}{line}\n"))
        self._tokens[stream] = page["nextForwardToken"]
        return self._tokens[stream] != token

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
