"""Finding out how long a running test's earlier runs took, in a process of its own.

That process has the lowest priority, so a workload on this machine comes first, and it can be
killed, so a slow store holds up neither the run's end nor a cancel.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path
from typing import Any

from pydantic import TypeAdapter

from job_wrapper.analysis.pace import Usual
from job_wrapper.analysis.runs import Run, without_details
from job_wrapper.errors import Refusal
from job_wrapper.history import Filter, Index
from job_wrapper.history.queries import RAN_THROUGH, select_runs
from job_wrapper.history.store_index import StoreIndex
from job_wrapper.record.context import Context
from job_wrapper.record.home import home
from job_wrapper.record.progress import Progress
from job_wrapper.record.run import RunRecord
from job_wrapper.runner.session import start_runner
from job_wrapper.store.remote import RunStore
from job_wrapper.wrapper.process.cancel_requests import cancel_on_news
from uploaders import parse_uri

_MOST_RUNS = 10
_LOWEST_PRIORITY = 19
_REAP_SECONDS = 0.2


class UsualTimesLookup:
    """It starts at once. `usual` stays None until it is done, and if there is no history."""

    def __init__(self, run_id: str, upload: str | None, hardware: dict[str, Any]) -> None:
        """Raises OSError."""
        self.usual: Usual | None = None
        self._scratch = tempfile.TemporaryDirectory(ignore_cleanup_errors=True)
        arguments = [run_id, upload or "", json.dumps(hardware), self._scratch.name]
        self._process = start_runner(
            __name__, arguments, home(), stdout=subprocess.PIPE, stderr=subprocess.DEVNULL
        )
        with contextlib.suppress(OSError):
            os.setpriority(os.PRIO_PROCESS, self._process.pid, _LOWEST_PRIORITY)
        self._reader = threading.Thread(target=self._read, name="usual-times", daemon=True)
        self._reader.start()

    def stop(self) -> None:
        if self._process.returncode is None:
            with contextlib.suppress(OSError):
                os.killpg(self._process.pid, signal.SIGKILL)
        self._reader.join(_REAP_SECONDS)

    def _read(self) -> None:
        assert self._process.stdout
        with self._scratch, self._process:
            lines = self._process.stdout.readlines()
            self._process.wait()  # To close its input first would cancel it.
        if lines and not self._process.returncode:
            self.usual = Usual.of([Progress.from_json(line) for line in lines])


def main(run_id: str, upload: str, hardware: str, scratch: str) -> None:
    """Print each earlier run's times as a line of JSON."""
    cancel_on_news(0, unless=lambda _data: False)
    tempfile.tempdir = scratch
    record = RunRecord((index := Index()).folder(run_id))
    # The record of a remote job says nothing of its machine before the job has ended.
    theirs = TypeAdapter(Context).validate_json(hardware)
    record.context = replace(record.context, cpu=theirs.cpu, gpu=theirs.gpu, memory=theirs.memory)
    index.refresh()
    with RunStore.for_history(upload) if upload else contextlib.nullcontext() as store:
        with contextlib.suppress(Refusal):  # The run's end will report it.
            if store:
                StoreIndex(index, store, warn=str).read_one(record.name, [run_id])
        for past in _records_of(_comparable_runs(index, Run.of(record)), index, store):
            if seconds := past.summary.workload_time_taken:
                cases = (each for each in past.cases if each.is_finished and each.started_at)
                times = [(each.name, each.elapsed_seconds or 0.0) for each in cases]
                print(json.dumps(vars(Progress(seconds, times))))


def _comparable_runs(index: Index, run: Run) -> list[Run]:
    """The newest that got to their end, in its form, on like hardware, on its branch or base."""
    condition, values = Filter(run.name, kind=run.kind).condition()
    condition += f" AND {RAN_THROUGH} AND line IN (?, ?) AND is_dirty <= ? AND run_id != ?"
    condition += " AND (environment = ? OR environment = ? AND NOT has_details)"
    values += run.line, run.base, run.is_dirty, run.run_id
    values += run.environment, without_details(run.environment)
    with index.reading() as database:
        return select_runs(database, condition, values, _MOST_RUNS)


def _records_of(runs: list[Run], index: Index, store: RunStore | None) -> Iterator[RunRecord]:
    """The index does not have the times of cases. Copies from the store are not kept."""
    elsewhere = []
    for run in runs:
        try:
            yield RunRecord(index.folder(run.run_id))
        except (OSError, ValueError):
            if store and run.uri and run.uri.startswith(f"{str(store.root).removesuffix('/')}/"):
                elsewhere.append(parse_uri(run.uri))
    with contextlib.suppress(Refusal):
        if store and elsewhere:
            scratch = Path(tempfile.gettempdir())
            for copy, _ in store.download_records(store.browse(elsewhere), scratch):
                with contextlib.suppress(OSError, ValueError):
                    yield RunRecord(copy)


if __name__ == "__main__":
    main(*sys.argv[1:])
