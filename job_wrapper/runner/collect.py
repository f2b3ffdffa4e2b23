"""Bringing a remote job's record into the run's folder, from the store or from the job's log."""

from job_wrapper.backends.kit import log_protocol
from job_wrapper.errors import UNDELIVERED, Refusal
from job_wrapper.record.summary import Summary
from job_wrapper.runner.poll import RETURNED_RECORD
from job_wrapper.store.archive import unpack
from job_wrapper.store.delivery import Destinations
from job_wrapper.store.recorder import Recorder
from job_wrapper.store.remote import Parts, RunStore, merge


def collect_from_store(recorder: Recorder, from_log: Summary | None, seconds: float) -> None:
    """Download the record. If the store lacks it, use what the job's log has carried."""
    try:
        stored = _download(recorder, seconds)
    except Refusal as refusal:
        stored = None
        if refusal.exit_code == UNDELIVERED:
            recorder.announce(f"The record could not be fetched: {refusal}")
            if not from_log:  # the true record may be there, and ours must not replace it
                recorder.delivery.destinations = Destinations()
    if summary := stored or from_log:
        recorder.summary = summary
        recorder.delivery.take_over(summary, is_stored=bool(stored))
    # This comes after the account of what the store has, so that what it lacks is sent from here.
    _collect_from_log(recorder)


def collect_from_backend(recorder: Recorder, summary: Summary) -> None:
    """Take over the record that the back end has put into the folder. The store lacks it."""
    recorder.summary = summary
    _collect_from_log(recorder)
    recorder.screen_artifacts()


def _collect_from_log(recorder: Recorder) -> None:
    archive = recorder.folder / RETURNED_RECORD
    try:
        unpack(
            archive, recorder.folder, log_protocol.MOST_EXPANSION * log_protocol.MOST_RECORD_BYTES
        )
    except FileNotFoundError:
        return
    except ValueError as error:
        recorder.warn(f"The record in the job's log could not be read: {error}.")
    archive.unlink()


def _download(recorder: Recorder, seconds: float) -> Summary | None:
    if not (uri := recorder.delivery.run_uri):
        return None
    folder = recorder.folder
    with RunStore(uri, seconds) as store, store.download(Parts.ALL, near=folder.path) as copy:
        # The log that we relayed is longer than the last MiB that a lost job has sent.
        merge(copy.folder, folder, Parts.ALL if copy.summary.outcome else Parts.ALL & ~Parts.LOG)
    return copy.summary if copy.summary.outcome else None
