"""Sending the record of a run that is not over, in case its machine is lost or it is killed."""

import contextlib
from collections.abc import Callable
from dataclasses import replace

from job_wrapper.deadline import Deadline, within
from job_wrapper.record import layout
from job_wrapper.record.log import log_tail
from job_wrapper.record.summary import Summary
from job_wrapper.store.delivery import errors_in
from job_wrapper.store.recorder import Recorder
from job_wrapper.store.workload_files import ResultsFile
from uploaders import Courier, Result, Task

_LOG_TAIL_BYTES = 1 << 20
_PROVISIONAL_SECONDS = 30


class Checkpoint:
    """A run's documents as they stand. Only a wrapper has `metrics` and `results` to give."""

    def __init__(
        self, recorder: Recorder, metrics: bytes | None = None, results: ResultsFile | None = None
    ) -> None:
        folder, self._delivery = recorder.folder, recorder.delivery
        self._documents = documents = {layout.METRICS: metrics} if metrics else {}
        for name in (layout.CASES, layout.MEASURED, layout.STAGES, layout.CONTEXT):
            with contextlib.suppress(OSError):
                documents[name] = self._delivery.unsaved.get(name) or (folder / name).read_bytes()
        documents[layout.LOG] = log_tail(folder, _LOG_TAIL_BYTES)
        with contextlib.suppress(OSError):
            if results and results.was_written and results.is_small:
                documents[layout.RESULTS] = results.read()[0]

    def start_sending(
        self, summary: Summary, courier: Courier, on_done: Callable[[list[Result]], None]
    ) -> None:
        """Send the documents in the background, as a run that is under way."""
        running = {layout.RUNNING: replace(summary, outcome=None).to_json().encode()}
        if tasks := self._delivery.checkpoint_tasks(self._documents | running):
            courier.start(tasks, on_done)

    def send_as_final(self, summary: Summary, courier: Courier, deadline: Deadline) -> None:
        """Send the documents and a cancel's outcome, since we may be killed in a long grace period.

        Nothing counts as delivered, so the final record replaces all of it.
        """
        delivery, documents = self._delivery, self._documents
        deadline, line = within(_PROVISIONAL_SECONDS, deadline), summary.to_json().encode()
        outcome = delivery.checkpoint_tasks({layout.SUMMARY: line})
        others = delivery.checkpoint_tasks(documents | {layout.RUNNING: line})
        courier.run(outcome + others, deadline)
        # A store that forbids overwriting refuses the repeat. There the final names must stay free.
        if outcome and not errors_in(courier.run(outcome, deadline)):
            if uri := delivery.run_uri:
                final = [Task("put", f"{uri}/{name}", data=documents[name]) for name in documents]
                courier.run(final, deadline)
            courier.run(delivery.summary_tasks(summary), deadline)


def record_cancel_early(recorder: Recorder, summary: Summary, deadline: Deadline) -> None:
    """Save and send the outcome of a cancelled staged test, which has no wrapper of its own."""
    recorder.delivery.update(summary)
    recorder.folder.note_cancel_request()
    with contextlib.suppress(OSError):
        recorder.folder.save_summary(summary)
    if recorder.delivery.destinations:
        with Courier() as courier:
            Checkpoint(recorder).send_as_final(summary, courier, deadline)
