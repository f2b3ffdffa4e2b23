"""A run's folder on this machine: its state, its locks, and writing its parts."""

import contextlib
import fcntl
import json
import os
import shutil
import time
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from job_wrapper.record import layout
from job_wrapper.record.case import Case
from job_wrapper.record.context import Context
from job_wrapper.record.files import chunks_of, replace_file, to_json_bytes
from job_wrapper.record.summary import Summary
from job_wrapper.units import finite

if TYPE_CHECKING:  # Loading these would slow the start of every run.
    from job_wrapper.record.metric import Measured
    from job_wrapper.record.parts import JobRef, Provenance, SourceKind
    from job_wrapper.record.verdict import Verdict

LARGEST_SUMMARY = 1 << 20

_DELETING = ".deleting-"
_LINKS_TO_PARENT = ("parent", "triggered_by")
_LOCK = ".lock"
_OWNER = ".owner"
_RESERVE = ".reserve"
_RESERVE_BYTES = 1 << 20


class Journal(NamedTuple):
    """What the wrapper has learnt so far, for whoever completes the record if it is killed."""

    outputs_dir: str | None = None  # Old outputs of a stage are to be put back here.
    is_preparing: bool = False
    # These are the stamps that the prepare commands left on the results file and ./output.json.
    prepared: Sequence[list[int] | None] = ()
    is_collected: bool = False
    prepared_results: dict[str, list[int] | None] | None = None  # Likewise, of --results files.


class RunFolder:
    def __init__(self, path: Path) -> None:
        self.path = path

    def __truediv__(self, name: str) -> Path:
        return self.path / name

    @property
    def run_id(self) -> str:
        return self.path.name

    @property
    def artifacts(self) -> Path:
        return self / layout.ARTIFACTS

    @property
    def log_path(self) -> Path:
        return self / layout.LOG

    @property
    def results_path(self) -> Path:
        return self / layout.RESULTS

    @property
    def metrics_path(self) -> Path:
        return self / layout.METRICS

    @property
    def cancel_pipe(self) -> Path:
        return self / layout.CANCEL_PIPE

    def output_copy(self, path: str) -> Path:
        """Where the record keeps one of a stage's outputs."""
        return self / f"{layout.STAGE_OUTPUTS}/{path}"

    @property
    def is_run(self) -> bool:
        """Whether it has a summary. A folder without one is half made or half deleted."""
        return os.path.isdir(self.path) and (self.is_under_way or self.is_finished)

    @property
    def holds_a_record(self) -> bool:
        """Whether it has more than a summary, which a working directory may have too."""
        return self.is_run and any((self / name).exists() for name in layout.DOCUMENTS)

    @property
    def is_finished(self) -> bool:
        """Whether the outcome is on disk. The other files may still be coming."""
        return (self / layout.SUMMARY).exists()

    @property
    def is_under_way(self) -> bool:
        """Whether the record is incomplete. Its wrapper may have been killed."""
        return (self / layout.RUNNING).exists()

    @property
    def has_context(self) -> bool:
        return (self / layout.CONTEXT).exists()

    @property
    def cancel_was_requested(self) -> bool:
        return (self / layout.CANCEL_MARK).exists()

    def note_cancel_request(self) -> None:
        """Mark the run as cancelled, so that its runner does not retry it."""
        with contextlib.suppress(OSError):
            (self / layout.CANCEL_MARK).touch()

    @property
    def has_a_job(self) -> bool:
        return (self / layout.REMOTE_JOB).exists()

    def job(self) -> "JobRef | None":
        """The job on another machine, until it has been cleaned up."""
        from job_wrapper.record.parts import JobRef

        saved = self.read_json(layout.REMOTE_JOB)
        return JobRef(**saved) if saved else None

    def forget_job(self) -> None:
        (self / layout.REMOTE_JOB).unlink(missing_ok=True)

    def journal(self) -> Journal | None:
        saved = self.read_json(layout.JOURNAL)
        return Journal(**saved) if saved else None

    def save_journal(self, journal: Journal) -> None:
        with contextlib.suppress(OSError):  # A full disk must not stop the run.
            replace_file(self / layout.JOURNAL, to_json_bytes(journal._asdict()))

    def stage_runs(self) -> "dict[str, RunFolder]":
        """The runs of this test's stages that are over and on this machine, by their stage."""
        found = {}
        for row in self.read_rows(layout.STAGES):
            # A triggered test that was left to run by itself may be uploading at this moment.
            if not row.get("run_id") or row["state"] == "started":
                continue
            run = RunFolder(self.path.parent / str(row["run_id"]))
            context = run.read_json(layout.CONTEXT)
            links = map(context.get, _LINKS_TO_PARENT) if isinstance(context, dict) else ()
            if self.run_id in links and run.is_finished and not run.is_under_way:
                found[str(row.get("name"))] = run
        return found

    def create(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)

    def delete(self) -> None:
        """The folder is hidden first, so that an interruption leaves no half of a run on record."""
        shutil.rmtree(self.path.rename(self.path.with_name(_DELETING + self.run_id)))

    def export(self, target: Path) -> None:
        """Copy the record, less the bookkeeping that means something only on this machine."""

        def bookkeeping(parent: str, names: list[str]) -> list[str]:
            at_top = parent == str(self.path)
            return [
                name for name in names if at_top and (name[0] == "." or name == layout.DELIVERY)
            ]

        shutil.copytree(self.path, target, ignore=bookkeeping, dirs_exist_ok=True)

    def summary(self) -> Summary:
        """The final summary, or the one so far. Raises OSError or ValueError."""
        # The final one may replace the other between two looks, hence the third.
        for read in (self.raw_summary, (self / layout.RUNNING).read_bytes):
            with contextlib.suppress(FileNotFoundError):
                return Summary.from_json(read())
        return Summary.from_json(self.raw_summary())

    def raw_summary(self) -> bytes:
        """The final summary as it is written, which another tool may have done."""
        with (self / layout.SUMMARY).open("rb") as file:
            if len(content := file.read(LARGEST_SUMMARY + 1)) > LARGEST_SUMMARY:
                raise ValueError(f"its {layout.SUMMARY} is larger than {LARGEST_SUMMARY >> 20} MiB")
        return content

    def save_summary(self, summary: Summary) -> None:
        replace_file(
            self / (layout.SUMMARY if summary.outcome else layout.RUNNING),
            summary.to_json().encode(),
        )

    def save_imported(
        self,
        original: "RunFolder | None" = None,
        log: Path | None = None,
        context: Context | None = None,
        results: Any = None,
        cases: Iterable[Case] | None = None,
        measured: "Measured | None" = None,
        verdict: "Verdict | None" = None,
    ) -> None:
        """Write the parts that a source has. The files of `original` are copied as they are."""
        self.create()
        if original or results is not None or cases is not None:
            (self / layout.MEASURED).unlink(missing_ok=True)  # A poorer source gave these.
        for name in layout.DOCUMENTS:
            if original and (original / name).is_file():
                replace_file(self / name, chunks_of(original / name))
        if log:
            replace_file(self.log_path, chunks_of(log))
        parts = {
            layout.CONTEXT: context and context.as_json(),
            layout.RESULTS: results,
            layout.CASES: None if cases is None else [case.as_json() for case in cases],
            layout.MEASURED: measured and measured.as_json(),
            layout.VERDICT: verdict and verdict.as_json(),
        }
        for name, value in parts.items():
            if value is not None:
                replace_file(
                    self / name, value if isinstance(value, bytes) else to_json_bytes(value)
                )

    def save_provenance(
        self, kind: "SourceKind", source: str, label: str | None, earlier: "Provenance | None"
    ) -> None:
        """A run keeps its label and its place in the order when a better source updates it."""
        from job_wrapper.record.parts import Provenance

        order = (earlier and earlier.order) or f"{time.time_ns():020d}"
        note = Provenance(kind, source, (earlier and earlier.label) or label, order)
        replace_file(self / layout.PROVENANCE, to_json_bytes(vars(note)))

    def mark_complete(self) -> None:
        """The outcome is saved at once and the other files later; RUNNING stays until they are."""
        for name in (layout.RUNNING, layout.CANCEL_PIPE, layout.JOURNAL):
            (self / name).unlink(missing_ok=True)

    def read_json(self, name: str) -> Any:
        """A missing or broken file reads as None, as does NaN. Only `record` and `store` ask."""
        try:
            return json.loads((self / name).read_bytes(), parse_constant=finite, parse_float=finite)
        except (OSError, ValueError, RecursionError):
            return None

    def read_rows(self, name: str) -> list[dict[str, Any]]:
        """The cases or stages in a file, less any that has no state."""
        saved = self.read_json(name)
        rows = [row for row in saved if isinstance(row, dict)] if isinstance(saved, list) else []
        return [row for row in rows if isinstance(row.get("state"), str)]

    def cases_at_the_end(self) -> list[dict[str, Any]]:
        """The saved cases of a run whose wrapper could not close the ones that were open."""
        saved = self.read_rows(layout.CASES)
        return [c | {"state": "interrupted"} if c["state"] == "running" else c for c in saved]

    def claim(self) -> None:
        """Mark the run as alive until this process and its forks are gone, however they go."""
        descriptor = os.open(self / _LOCK, os.O_RDWR | os.O_CREAT, 0o666)
        with contextlib.suppress(OSError):  # some network file systems have no locks
            fcntl.flock(descriptor, fcntl.LOCK_EX)

    def claimed_if_free(self) -> contextlib.AbstractContextManager[bool]:
        """Yield whether we have the folder to ourselves: no wrapper or upload is at work in it."""
        return self._locked_if_free(_LOCK)

    def owned_if_free(self) -> contextlib.AbstractContextManager[bool]:
        """Yield whether we are the one runner that sees this run through to its verdict."""
        return self._locked_if_free(_OWNER)

    @property
    def has_an_owner(self) -> bool:
        with self.owned_if_free() as is_free:
            return not is_free

    @contextlib.contextmanager
    def _locked_if_free(self, name: str) -> Iterator[bool]:
        with contextlib.ExitStack() as stack:
            try:
                lock = stack.enter_context((self / name).open("ab"))
                fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                free = True
            except BlockingIOError:
                free = False
            except OSError:  # without a lock to ask, only a final summary shows that it is over
                free = self.is_finished
            yield free

    def reserve_space(self) -> None:
        """Hold back room for the record, in case the workload fills the disk."""
        with contextlib.suppress(OSError), (self / _RESERVE).open("wb") as file:
            if hasattr(os, "posix_fallocate"):
                os.posix_fallocate(file.fileno(), 0, _RESERVE_BYTES)
            else:
                file.write(bytes(_RESERVE_BYTES))

    def release_space(self) -> None:
        with contextlib.suppress(OSError):
            (self / _RESERVE).unlink()


def with_stage_runs(folder: RunFolder) -> list[RunFolder]:
    """The run after its stages' runs, since its summary says whether they have arrived."""
    stages = folder.stage_runs().values()
    return [*(each for run in stages for each in with_stage_runs(run)), folder]


def finish_deletions(runs: Path) -> None:
    """Remove what an interrupted `RunFolder.delete` has left."""
    for half_deleted in runs.glob(f"{_DELETING}*"):
        shutil.rmtree(half_deleted, ignore_errors=True)
