"""Sending what earlier runs left undelivered."""

import time
from collections import defaultdict
from collections.abc import Iterator

from job_wrapper.errors import Refusal, Warn
from job_wrapper.masking.masker import Masker
from job_wrapper.record.folder import RunFolder, with_stage_runs
from job_wrapper.store.delivery import Delivery, Destinations, describe_failures
from job_wrapper.store.local import load
from job_wrapper.store.recorder import Recorder
from uploaders import Courier


def resend(
    runs: list[RunFolder], to: str | None, seconds: float, warn: Warn, *, strict: bool
) -> Iterator[tuple[str, list[str]]]:
    """Yield the id of each run that had something to send, and what is still undelivered.

    A run that cannot be sent yet is refused if `strict`, and else skipped.
    """
    folders = {run.run_id: run for each in runs for run in with_stage_runs(each)}
    if not (due := _due_by_store(list(folders.values()), to, warn, strict)):
        return
    deadline = time.monotonic() + seconds
    with Courier() as courier:
        for stores_left, of_store in zip(range(len(due), 0, -1), due, strict=True):
            # Each store gets a share, so that a dead one does not use up the others' time.
            end = time.monotonic() + (deadline - time.monotonic()) / stores_left
            for folder in of_store:
                yield folder.run_id, _send(folder, to, courier, end, warn)


def _due_by_store(
    folders: list[RunFolder], to: str | None, warn: Warn, strict: bool
) -> list[list[RunFolder]]:
    due = defaultdict(list)
    for folder in folders:
        try:
            summary = load(folder).summary  # a lost run gets its record here
            if folder.is_under_way:
                raise Refusal(f"{folder.run_id} is still running")
        except Refusal as refusal:
            if strict:
                raise
            warn(f"skipped: {refusal}")
            continue
        delivery = Delivery.load(folder, summary)
        if to or delivery.pending():
            due[delivery.stores()].append(folder)
    return list(due.values())


def _send(folder: RunFolder, to: str | None, courier: Courier, end: float, warn: Warn) -> list[str]:
    with folder.claimed_if_free() as free:
        recorder = Recorder.reopen(folder, Masker.for_environment())
        recorder.announce = warn
        if to:
            recorder.delivery.destinations = Destinations(root=to)
        if not free:
            warn(f"another process is sending {folder.run_id}")
        elif not recorder.delivery.destinations:
            warn(f"the record does not say where it was due; use `upload {folder.run_id} --to URI`")
        else:
            errors = recorder.deliver(courier, end - time.monotonic(), lambda spare: end - spare)
            for failure in describe_failures(errors):
                warn(recorder.masker.mask_text(failure))
    return recorder.delivery.pending()
