"""The wrapper's run on another machine, and the return of a record that no bucket took."""

import contextlib
import os
import select
import shutil
import socket
import sys
import tempfile
from dataclasses import replace
from pathlib import Path
from typing import Any
from urllib.parse import unquote_to_bytes

from job_wrapper.backends.kit import log_protocol
from job_wrapper.errors import Refusal
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.home import folder_of
from job_wrapper.record.summary import Summary
from job_wrapper.store.archive import pack
from job_wrapper.store.delivery import Delivery
from job_wrapper.units import format_size
from job_wrapper.wrapper import job
from job_wrapper.wrapper.__main__ import enter
from job_wrapper.wrapper.plan import Plan
from job_wrapper.wrapper.process.signals import Signals

_STUCK_SECONDS = 5


def run(settings: dict[str, Any], scratch: Path) -> int:
    """Run the kit's plan, and return the record through the log if no bucket took it."""
    signals, run_id = Signals(), settings["plan"]["run_id"]
    try:
        plan = _restore(settings)
        os.environ["JOB_WRAPPER_HOME"] = str(scratch / "home")
        folder = folder_of(run_id)
        enter(plan.working_dir or ".")
        code = job.run(plan, signals)
    except Refusal as refusal:
        print(f"\n{log_protocol.refusal_start(run_id)}{refusal}", file=sys.stderr, flush=True)
        return refusal.exit_code
    with contextlib.suppress(OSError, ValueError):  # the summary line has been printed
        summary = folder.summary()
        if settings["log_record_limit"] and not _is_in_a_bucket(plan, folder, summary):
            _return_record(folder, summary, settings["log_record_limit"])
    return code


def _restore(settings: dict[str, Any]) -> Plan:
    """The plan and the variables as they were before the secrets were taken out."""
    if absent := [name for name in settings["secrets"] if name not in os.environ]:
        raise Refusal(f"the platform did not pass on the secret {', '.join(absent)}")

    def take(carrier: str) -> str:
        return os.fsdecode(unquote_to_bytes(os.environ.pop(carrier)))

    os.environ.update(settings["variables"])
    os.environ.update({name: take(by) for name, by in settings["carried_variables"].items()})
    plan = Plan.from_values(settings["plan"])
    steps = list(plan.steps)
    for index, carrier in settings["carried_commands"]:
        steps[index] = replace(steps[index], command=take(carrier))
    return replace(plan, prepare=tuple(steps[:-1]), workload=steps[-1])


def _is_in_a_bucket(plan: Plan, folder: RunFolder, summary: Summary) -> bool:
    delivery = Delivery.load(folder, summary)
    # A file:// store may be a folder that only this machine sees.
    is_bucket = any(scheme != "file" for scheme, _bucket in delivery.stores())
    return bool(plan.destinations.root) and is_bucket and not delivery.pending()


def _return_record(folder: RunFolder, summary: Summary, limit: int) -> None:
    archive, left_out = pack(folder, limit, log_protocol.MOST_EXPANSION * limit)
    if left_out:
        # This is the only copy of those files, so it must outlast the scratch folder.
        kept = shutil.move(folder.path, tempfile.mkdtemp(prefix="job-wrapper-kept-"))
        summary.undelivered = sorted({*summary.undelivered, *left_out})
        summary.warnings.append(
            f"The log can carry {format_size(limit)} of the record, so {', '.join(left_out)} "
            f"stayed in {kept} on {socket.gethostname()}; --upload has no such limit."
        )
    # The summary comes once more, so that it is still the log's last line.
    for line in (*log_protocol.record_lines(summary.run_id, archive), summary.to_line()):
        if not select.select([], [2], [], _STUCK_SECONDS)[1]:
            return
        os.write(2, f"{line}\n".encode())
