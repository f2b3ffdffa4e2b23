"""Completing the record of a run whose wrapper was killed."""

from job_wrapper.deadline import no_deadline
from job_wrapper.masking.masker import Masker
from job_wrapper.record import layout
from job_wrapper.record.folder import Journal, RunFolder
from job_wrapper.record.log import join_log
from job_wrapper.record.machine_metrics import KEYS
from job_wrapper.record.summary import Outcome, Summary, timestamp
from job_wrapper.store.measuring import measure_leftovers
from job_wrapper.store.recorder import Recorder
from job_wrapper.store.workload_files import ResultsFile


def recover(folder: RunFolder) -> Summary:
    """The run's summary. If nothing is left to finish the run, it is first recorded as lost."""
    # A job on another machine goes on without us, and only its back end can say that it is lost.
    if folder.is_under_way and not folder.has_a_job:
        with folder.claimed_if_free() as abandoned:
            if abandoned and folder.is_under_way:
                return _record_as_lost(folder)
    return folder.summary()


def _record_as_lost(folder: RunFolder) -> Summary:
    recorder = Recorder.reopen(folder, Masker.for_environment())
    summary = recorder.summary
    if summary.outcome is None:
        last_sign = max(path.lstat().st_mtime for path in folder.path.iterdir())
        summary.outcome, summary.total_time_taken = Outcome.LOST, None
        summary.reason = (
            "The wrapper vanished without a word, as when its machine or container is killed; "
            f"its last sign of life was at {timestamp(last_sign)}."
        )
    close_open_parts(recorder)
    journal = folder.journal() or Journal()
    recorder.put_back_outputs(journal, no_deadline)
    results = ResultsFile(folder.results_path, recorder.masker, is_new=True)
    results.workload_has_started = not journal.is_preparing
    if journal.prepared:
        results.start_workload(journal.prepared[0])
    recorder.collect_results(results)
    if (folder / layout.SECRETS_CHECK).exists():
        # The workload wrote these itself, and this shell may not have its secrets.
        written = [layout.RESULTS] * folder.results_path.exists()
        written += [layout.METRICS] * _has_foreign_metrics(folder)
        recorder.delivery.unscreened.update(written)
    measure_leftovers(recorder)
    recorder.complete()
    return summary


def _has_foreign_metrics(folder: RunFolder) -> bool:
    """The workload may write to $METRICS_OUTPUT_JSON, until we write our samples over it."""
    metrics = folder.read_json(layout.METRICS)
    is_ours = isinstance(metrics, dict) and metrics.keys() >= set(KEYS)
    return folder.metrics_path.exists() and not is_ours


def close_open_parts(recorder: Recorder) -> None:
    """Close what a killed wrapper left open: its log, cases, metrics and stages."""
    join_log(recorder.folder)
    recorder.folder.release_space()
    recorder.interrupt_cases()
    if _has_foreign_metrics(recorder.folder):
        recorder.mask_document(layout.METRICS)
    recorder.interrupt_stages()
