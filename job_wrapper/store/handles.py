"""A remote job's handle in the store, from which another machine can follow or cancel the run."""

import contextlib
import json
from dataclasses import replace

from pydantic import TypeAdapter

from job_wrapper.deadline import Deadline
from job_wrapper.errors import Refusal
from job_wrapper.masking.masker import Masker
from job_wrapper.record import layout
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.parts import JobRef
from job_wrapper.record.run import RunRecord
from job_wrapper.store.delivery import Delivery, Destinations, describe_failures, errors_in
from job_wrapper.store.recorder import Recorder
from job_wrapper.store.remote import RunStore
from uploaders import Courier, parse_uri

_HANDLE = layout.checkpoint_name(layout.STORED_JOB)


def send_handle(recorder: Recorder, job: JobRef, deadline: Deadline) -> list[str]:
    """Put the handle in the store, with the run's context. Return a sentence for each failure."""
    documents = {
        layout.RUNNING: recorder.summary.to_json().encode(),
        layout.CONTEXT: json.dumps(recorder.folder.read_json(layout.CONTEXT)).encode(),
        layout.STORED_JOB: json.dumps(recorder.masker.mask_values(vars(job))).encode(),
    }
    tasks = recorder.delivery.checkpoint_tasks(documents)
    with Courier() as courier:
        return describe_failures(errors_in(courier.run(tasks, deadline)))


def note_stored_handle(delivery: Delivery) -> None:
    """Have what `send_handle` stored removed once the record is complete."""
    for name in (layout.RUNNING, layout.CONTEXT, layout.STORED_JOB):
        delivery.note_checkpoint(name)


def stored_handle(store: RunStore) -> JobRef | None:
    """Return the job of the run at the store's URI. Anyone who may write there may have made it."""
    if _HANDLE not in _names_in(store):
        return None
    for content in store.read([store.root.child(_HANDLE)]).values():
        try:
            return TypeAdapter(JobRef).validate_json(content)
        except ValueError:
            raise Refusal(f"the job's handle at {store.root} is damaged") from None
    return None


def open_here(copy: RunRecord, store: RunStore, job: JobRef, folder: RunFolder) -> None:
    """Put a stored run on record as one that is under way, and whose runner is gone."""
    root = str(store.root).rsplit("/", 2)[0]
    delivery = Delivery(folder, copy.name, Destinations(root))
    if parse_uri(delivery.run_uri or root) != store.root:
        raise Refusal(f"the record at {store.root} is that of another run, {copy.run_id}")
    note_stored_handle(delivery)
    folder.create()
    summary = replace(copy.summary, outcome=None)
    recorder = Recorder(folder, summary, delivery, Masker.for_environment())
    recorder.save_context(replace(copy.context, upload=root))
    recorder.save_job(job)
    recorder.save_summary()


def request_cancel_in(store: RunStore) -> None:
    """Tell the run's runner, if it is still there, that the job's end is no fault."""
    store.write({store.root.child(layout.STORED_CANCEL): b""})


def was_cancelled_at(uri: str, deadline: Deadline) -> bool:
    return layout.STORED_CANCEL in _names_at(uri, deadline)


def was_judged_at(uri: str, deadline: Deadline) -> bool:
    return layout.VERDICT in _names_at(uri, deadline)


def _names_at(uri: str, deadline: Deadline) -> set[str]:
    """A store that cannot be read is taken to have nothing."""
    with contextlib.suppress(Refusal), RunStore.for_history(uri, deadline=deadline) as store:
        return _names_in(store)
    return set()


def _names_in(store: RunStore) -> set[str]:
    return set(store.browse([store.root]).get(store.root, ()))
