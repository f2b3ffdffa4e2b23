"""Writing the record. A disk that refuses costs a warning, never the run."""

import contextlib
import functools
import math
import os
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from job_wrapper.record import folder as names
from job_wrapper.record.files import replace_file, to_json_bytes
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.summary import Summary
from job_wrapper.wrapper.delivery import Delivery, OnRetry
from job_wrapper.wrapper.masking import Masker
from job_wrapper.wrapper.signals import Deadline
from job_wrapper.wrapper.workload_files import (
    ResultsFile,
    artifact_files,
    artifact_name,
    copy_artifact,
    stamp_of,
)
from uploaders import Courier


class Recorder:
    def __init__(
        self, folder: RunFolder, summary: Summary, delivery: Delivery, masker: Masker
    ) -> None:
        self.folder, self.summary, self.delivery, self.masker = folder, summary, delivery, masker
        self.announce: Callable[[str], object] = lambda _warning: None
        self._lock = threading.RLock()

    @classmethod
    def reopen(cls, folder: RunFolder, masker: Masker) -> "Recorder":
        """Go on from what a wrapper saved. Raises OSError or ValueError."""
        summary = folder.summary()
        return cls(folder, summary, Delivery.load(folder, summary), masker)

    def warn(self, text: str) -> None:
        """Say it now, and keep it in the summary."""
        if (text := self.masker.mask_text(text)) not in self.summary.warnings:
            self.summary.warnings.append(text)
            self.announce(text)

    def save(self, name: str, content: bytes) -> None:
        with self._lock:
            try:
                replace_file(self.folder / name, content)
                self.delivery.unsaved.pop(name, None)
            except OSError:
                self.delivery.unsaved[name] = content

    def save_json(self, name: str, value: Any) -> None:
        self.save(name, to_json_bytes(value))

    def save_summary(self) -> None:
        """Save it with the account of the delivery, which it must agree with."""
        with self._lock:
            if self.summary.outcome:
                self.delivery.update(self.summary)
            try:
                self.delivery.save()
                self.folder.save_summary(self.summary)
            except OSError as error:
                self.announce(f"Could not save the record in {self.folder.path}: {error.strerror}")

    def complete(self) -> None:
        """Every file that the run will have is in the folder, or has been refused by the disk."""
        for name, content in list(self.delivery.unsaved.items()):
            self.save(name, content)
        if refused := ", ".join(self.delivery.unsaved):
            self.warn(f"The disk refused the final {refused}.")
        self.save_summary()
        if self.folder.is_finished:
            self.folder.mark_complete()

    def collect_results(self, results: ResultsFile, deadline: Deadline = lambda: math.inf) -> None:
        if results.is_stale:
            self.warn(f"{results.path} was left by an earlier run, so it is not in this record.")
        elif os.path.isdir(results.path):
            self.warn(f"{results.path} is a folder, so this record has no results.")
        if not results.was_written:
            return
        with self._reporting("keep the results file"):
            if results.is_small:
                content, remark = results.read()
                self.save(names.RESULTS, content)
                if remark:
                    self.warn(f"The results file {remark}.")
                return
            try:
                replace_file(self.folder / names.RESULTS, results.masked_chunks(deadline))
            except OSError as error:
                # It may hold secrets, so it must not stay where it would be uploaded.
                path = results.path
                if path == self.folder / names.RESULTS:
                    path = path.rename(path.with_name(f".{path.name}"))
                self.warn(f"The results file stays at {path}, out of the record: {error.strerror}.")

    def collect_artifact(self, source: Path, deadline: Deadline, base: str = "") -> None:
        with self._reporting(f"read the artifact {source}"):
            unreadable: list[OSError] = []
            refusal, count = None, 0
            for name, path in artifact_files(source, self.folder, unreadable.append, base):
                if count and time.monotonic() > deadline():  # even a list of the rest takes time
                    refusal = "there was no time left"
                    self.delivery.unlisted[base or artifact_name(source)] = str(source), time.time()
                    break
                count += 1
                try:
                    copy_artifact(path, self.folder / name, deadline)
                except OSError as error:
                    refusal = error.strerror
                    self.delivery.uncopied[name] = str(path), stamp_of(path)
            if unreadable:
                first = unreadable[0]
                self.warn(f"The artifact is incomplete: {first.filename}: {first.strerror}.")
            elif not count:
                self.warn(f"There is no artifact at {source}.")
            if refusal:
                self.warn(f"The artifact stays at {source}, with no copy in the record: {refusal}.")

    def deliver(
        self,
        courier: Courier,
        seconds: float,
        deadline: Callable[[float], float],
        on_retry: OnRetry | None = None,
        before_summary: Callable[[], None] = lambda: None,
    ) -> dict[str, str]:
        """Send the files, then a summary that says which arrived. Return the errors by URI.

        `deadline(spare)` is the moment that leaves `spare` of the `seconds` allowed.
        """
        # The summary keeps a share of the time that no other file can use up.
        for_files = functools.partial(deadline, min(seconds / 4, 10))
        errors = self.delivery.send_files(courier, for_files, on_retry)
        before_summary()
        self.save_summary()
        errors |= self.delivery.send_summary(self.summary, courier, lambda: deadline(0), on_retry)
        soon = time.monotonic() + 2
        self.delivery.remove_evidence(courier, lambda: min(soon, deadline(0)))
        with contextlib.suppress(OSError):  # at worst, `upload` sends the summary again
            self.delivery.save()
        return errors

    @contextlib.contextmanager
    def _reporting(self, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            self.warn(f"Could not {action}: {error.strerror}.")
