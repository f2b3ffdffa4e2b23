"""How far a workload has come, and the lines of its log in which its wrapper tells the runner.

The times are by the wrapper's clock, so they hold however late the log arrives. Like the lines of
backends/kit/log_protocol.py, these name the run and are not JSON.
"""

import base64
import contextlib
import json
import re
from dataclasses import dataclass, field
from typing import Any

_START = "### JOB-WRAPPER {} progress "
_IN_A_LINE = "+"

CaseTimes = list[tuple[str, float]]  # names and seconds


@dataclass
class Progress:
    seconds: float  # since the workload began
    finished: CaseTimes = field(default_factory=list)  # in a log, those since the last report
    running: CaseTimes = field(default_factory=list)
    hardware: dict[str, Any] | None = None  # that part of the context; in the first report only

    def to_line(self, run_id: str, at_line_start: bool) -> bytes:
        """A report may stand in the middle of one of the workload's lines, and then says so."""
        content = base64.b64encode(json.dumps(vars(self)).encode()).decode()
        place = "" if at_line_start else _IN_A_LINE
        return f"{_START.format(run_id)}{place}|{content}| ###\n".encode()

    @classmethod
    def from_json(cls, text: bytes) -> "Progress":
        """Raises ValueError, TypeError or KeyError."""
        values = json.loads(text)
        finished, running = (
            [(str(name), float(seconds)) for name, seconds in values[key]]
            for key in ("finished", "running")
        )
        return cls(float(values["seconds"]), finished, running, values["hardware"])


def take_progress(log: bytes, run_id: str) -> tuple[bytes, list[Progress]]:
    """Part a piece of a log into what the workload printed and the wrapper's reports."""
    start = re.escape(_START.format(run_id))
    line = rf"{start}({re.escape(_IN_A_LINE)}?)\|([A-Za-z0-9+/=]*)\| ###\r?\n?"
    *parts, rest = re.split(line.encode(), log)
    printed, reports = [], []
    for before, is_in_a_line, content in zip(parts[::3], parts[1::3], parts[2::3], strict=True):
        # Whatever stands in front of a line of our own is a platform's prefix.
        printed.append(before if is_in_a_line else before[: before.rfind(b"\n") + 1])
        with contextlib.suppress(ValueError, TypeError, KeyError):
            reports.append(Progress.from_json(base64.b64decode(content)))
    return b"".join([*printed, rest]), reports
