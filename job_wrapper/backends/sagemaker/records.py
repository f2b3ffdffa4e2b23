"""One record from those of a job's instances."""

import shutil
import time
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

from job_wrapper.backends.contract import Fault
from job_wrapper.backends.sagemaker.storage import Bucket, is_safe
from job_wrapper.errors import Refusal
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.summary import Outcome, Summary, timestamp
from job_wrapper.store.remote import Parts, RunStore, adopt, is_summary, merge

_RECORDS_AT_ONCE = 4  # each takes a process

# By host. A summary without an outcome, or None, is that of an instance that was lost.
Summaries = dict[str, Summary | None]


def fetch_records(bucket: Bucket, run_id: str, into: Path) -> dict[str, Summary]:
    """Download each instance's record, whole or in progress, into a folder named for its host."""
    root = bucket.storage.records(run_id)
    paths = [name.split("/") for name in bucket.names(root) if is_safe(name)]
    uris = {
        path[0]: root.child(*path[:3])
        for path in paths  # HOST/NAME/RUN_ID/FILE
        if len(path) == 4 and path[2] == run_id and is_summary(path[3])
    }

    def fetch(host: str) -> Summary:
        try:
            into.mkdir(parents=True, exist_ok=True)
            with RunStore(str(uris[host])) as store, store.download(Parts.ALL, near=into) as copy:
                merge(copy.folder, folder := RunFolder(into / host))
                folder.save_summary(copy.summary)
                return copy.summary
        except Refusal as refusal:
            raise Fault(str(refusal)) from None

    with ThreadPoolExecutor(_RECORDS_AT_ONCE) as pool:
        return dict(zip(uris, pool.map(fetch, uris), strict=True))


def deciding_host(summaries: Summaries, *, timeout_is_a_pass: bool, platform_failed: bool) -> str:
    """The instance that best explains the run: one that passed only if they all did."""

    def weight(host: str) -> tuple[int, str]:
        summary = summaries[host]
        if not (summary and summary.outcome):
            # The loss of one makes the others fail, and the failure of one has the others killed.
            return 0 if platform_failed else 2, ""
        if summary.outcome is Outcome.SUCCESS:
            return 5, ""
        if timeout_is_a_pass and summary.hit_our_deadline:
            return 4, ""
        return 3 if summary.outcome is Outcome.CANCELLED else 1, summary.finished_at or ""

    return min(summaries, key=weight)


def run_summary(summaries: Summaries, host: str) -> Summary | None:
    """Make the run's summary from `host`'s. It is None if no instance got as far as an outcome."""
    ended = {name: summary for name, summary in summaries.items() if summary and summary.outcome}
    if not ended:
        return None
    if not (summary := ended.get(host)):
        other = next(iter(ended.values()))
        summary = Summary(other.run_id, other.name, other.started_at, outcome=Outcome.LOST)
        summary.reason = "The instance ended without a record."
        summary.finished_at = timestamp(time.time())
    if len(summaries) > 1:
        where = f"all {len(summaries)} instances" if summary.outcome is Outcome.SUCCESS else host
        summary = replace(summary, reason=f"On {where}: {summary.reason}")
    # What a wrapper says of its uploads is about our storage, and not about the user's store.
    return replace(
        summary,
        uploaded_results=False,
        uploaded_metrics=False,
        uploaded_artifact=False,
        undelivered=[],
    )


def file_records(fetched: Path, host: str, into: RunFolder, *, are_several: bool) -> None:
    """The deciding instance's files become the run's. Of several, each is kept as well."""
    if are_several:
        shutil.copytree(fetched, into.artifacts / "instances", dirs_exist_ok=True)
    record = RunFolder(fetched / host)
    # The relayed log has all instances, and more than a lost one's last MiB.
    adopt(record, into, with_log=record.is_finished and not are_several)
