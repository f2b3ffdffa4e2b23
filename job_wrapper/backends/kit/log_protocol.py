"""The lines in which a remote wrapper speaks to the runner through its log.

They name the run, so that a workload's look-alike does not count, and they are not JSON, which
some platforms rewrite.
"""

import base64
import contextlib
import re
from collections.abc import Iterator

from job_wrapper.record.summary import LINE, Summary

START = "### JOB-WRAPPER "
# With its frame, a line stays below the 4,096 bytes that a pipe takes in one piece.
_PART_BYTES = 2880
# The most that a log may carry, zipped, and how much larger each part of it may be unzipped.
MOST_RECORD_BYTES = 32 << 20
MOST_EXPANSION = 8
_SUMMARY = re.compile(LINE.encode())


def refusal_start(run_id: str) -> str:
    """The start of the line that says why the wrapper cannot start. The reason ends the line."""
    return f"{START}{run_id} cannot start: "


def record_lines(run_id: str, archive: bytes) -> Iterator[str]:
    for offset in range(0, len(archive), _PART_BYTES):
        part = base64.b64encode(archive[offset : offset + _PART_BYTES]).decode()
        yield f"{START}{run_id} record {offset} |{part}| ###"


def summary_in(log: bytes, run_id: str) -> Summary | None:
    """The run's own final summary, if this piece of its log has it."""
    for text in _SUMMARY.findall(log):
        with contextlib.suppress(ValueError, TypeError):
            if (summary := Summary.from_json(text)).run_id == run_id and summary.outcome:
                return summary
    return None


def pattern(run_id: str) -> re.Pattern[bytes]:
    """Match a whole refusal or record line, with whatever a platform has put in front of it."""
    refusal = r"cannot start: (?P<refusal>[^\r\n]*)"
    record = r"record (?P<offset>\d{1,10}) \|(?P<part>[A-Za-z0-9+/=]*)\| ###"
    return re.compile(rf"(?m)^.*?{START}{re.escape(run_id)} (?:{refusal}|{record})\r?\n?".encode())
