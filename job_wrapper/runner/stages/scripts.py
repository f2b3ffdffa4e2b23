"""Script and stress stages: running or reusing one, and putting its outputs in place."""

import contextlib
import os
import shutil
from collections.abc import Iterable, Iterator
from dataclasses import replace
from pathlib import Path, PurePosixPath

from job_wrapper.analysis.limits import Reported
from job_wrapper.backends import find_backend
from job_wrapper.deadline import no_deadline
from job_wrapper.errors import Refusal
from job_wrapper.record.files import chunks_of, digest_of, replace_file
from job_wrapper.record.home import folder_of, is_run_id
from job_wrapper.record.parts import OutputFile
from job_wrapper.record.run import RunRecord
from job_wrapper.record.verdict import Code, Verdict
from job_wrapper.runner.attempt import make_attempt
from job_wrapper.runner.definitions import masker_for
from job_wrapper.runner.request import RunRequest
from job_wrapper.runner.session import Session
from job_wrapper.runner.stages.cache import (
    NOT_CONTENT,
    Fingerprint,
    NearbyWrites,
    NoFingerprint,
    input_files,
)
from job_wrapper.runner.stages.record_writer import StageResult
from job_wrapper.runner.stages.requests import Upstream, stage_request
from job_wrapper.store.folder_walk import files_below
from job_wrapper.store.local import load
from job_wrapper.store.recorder import Recorder
from job_wrapper.store.remote import Parts, RunStore
from job_wrapper.suite import Test
from job_wrapper.suite.schema.stage import Stage
from job_wrapper.suite.stage_tests import stage_test


def run_script(
    request: RunRequest, stage: Stage, upstream: Upstream, session: Session
) -> StageResult:
    """Run the stage as an attempt at an ordinary test, or reuse one. Raises Refusal."""
    own, as_written = stage_request(request, stage, upstream), stage_test(request.test, stage)
    input_files(as_written)
    upload, fingerprint = request.settings.upload, None
    if stage.cache:
        nearby = NearbyWrites.of(request, stage, upstream.outputs)
        try:
            fingerprint = Fingerprint(as_written, own.backend, upload, session, nearby)
        except NoFingerprint as why:
            if session.cancelled.is_set():
                raise Refusal("it was cancelled") from None
            session.reporter.note("", f"It is run, and not noted for reuse: {why}.")
    for run_id in fingerprint.known_runs() if fingerprint and not request.settings.force else ():
        try:
            return _reused(as_written, run_id, upload, exactly=True)
        except UnusableRun as why:
            session.reporter.note("", f"Run {run_id} cannot be reused: {why}.")

    attempt = make_attempt(own, 1, None, session)
    numbers = Reported.of(attempt)
    if stage.stress:  # a stress run's one case repeats its results
        numbers = Reported(numbers.measured.without_cases(), (), numbers.results)
    result = StageResult(attempt.verdict, attempt.summary, numbers)
    if not attempt.verdict.passed:
        return result
    if find_backend(own.backend).is_remote:
        try:
            restore(as_written, attempt)
        except UnusableRun as why:
            reason = f"It passed, but its outputs did not come back: {why}."
            return replace(result, verdict=Verdict.of(Code.RESULTS_UNOBTAINABLE, reason))
    if fingerprint:
        run_id = attempt.run_id
        problem = fingerprint.change() or fingerprint.remember(run_id, session.at_most(60))
        if problem:
            session.reporter.note("", f"This run is not noted for reuse: {problem}.")
    return result


def reuse_for_rerun(request: RunRequest, stage: Stage) -> StageResult:
    """Reuse a stage that comes before the one that `rerun --from` names. Raises Refusal."""
    assert request.resumption
    run_id = request.resumption.runs[stage.name]
    if stage.trigger:
        return StageResult(Verdict.of(0, f"It was done by run {run_id}."), reused_from=run_id)
    try:
        return _reused(stage_test(request.test, stage), run_id, request.resumption.upload)
    except UnusableRun as why:
        hint = f"rerun with --from {stage.name}"
        raise UnusableRun(f"run {run_id} cannot be taken up: {why}; {hint}") from None


class UnusableRun(Refusal):
    """A run's outputs cannot be had."""

    def __init__(self, message: str) -> None:
        super().__init__(message, Code.RESULTS_UNOBTAINABLE)


def _reused(test: Test, run_id: str, upload: str | None, *, exactly: bool = False) -> StageResult:
    """Restore the outputs of an earlier run of the stage, from this machine or from the store.

    With `exactly`, a folder that has gained files since then will not do.
    """
    if not is_run_id(run_id):
        raise UnusableRun("that is not a run's id")
    with contextlib.ExitStack() as stack:
        try:
            earlier = Recorder.begin(folder_of(run_id), test.name, upload, masker_for(test))
            if earlier.folder.is_finished:
                record = load(earlier.folder)
            elif uri := earlier.delivery.run_uri:
                record = _fetch(test, uri, stack)
            else:
                raise UnusableRun("it is no longer on record")
        except Refusal as refusal:
            raise UnusableRun(str(refusal)) from None
        if not (record.stored_verdict and record.verdict.passed):
            raise UnusableRun("its record does not show a pass")
        known = {*_listed(test, record), *(record.outputs.older if record.outputs else ())}
        if exactly and (extra := set(files_in(test.folder, test.outputs)) - known):
            raise UnusableRun(f"{min(extra)} is among the outputs, and that run did not make it")
        restore(test, record)
        checked = ", whose outputs are in place and checked" if test.outputs else ""
        verdict = Verdict.of(0, f"It was done by run {run_id}{checked}.")
        return StageResult(verdict, numbers=Reported.of(record), reused_from=run_id)


def restore(test: Test, record: RunRecord) -> None:
    """Put the run's outputs in place. Nothing is written unless every copy is sound."""
    listed = _listed(test, record)
    stale = _differing(test, listed)
    for path in stale:
        if _digest(record.folder.output_copy(path)) != listed[path].sha256:
            raise UnusableRun(f"the copy of {path} is missing or damaged")
    for path, file in listed.items():
        target = test.folder / path
        try:
            if path in stale:
                target.parent.mkdir(parents=True, exist_ok=True)
                replace_file(target, chunks_of(record.folder.output_copy(path), no_deadline))
            if file.is_program and not os.access(target, os.X_OK):
                mode = target.stat().st_mode
                target.chmod(mode | (mode & 0o444) >> 2)
        except OSError as error:
            raise UnusableRun(f"{target} cannot be written: {error.strerror}") from None


def copy_outputs(paths: Iterable[str], source: Path, target: Path) -> None:
    """Copy the outputs so far to the working directory of a triggered test."""
    for path in files_in(source, paths):
        try:
            (target / path).parent.mkdir(parents=True, exist_ok=True)
            with contextlib.suppress(shutil.SameFileError):
                shutil.copy(source / path, target / path)
        except OSError as error:
            raise Refusal(f"{target / path} cannot be written: {error}", Code.SETUP) from None


def files_in(folder: Path, paths: Iterable[str] | None) -> Iterator[str]:
    """Yield the paths that are files, and the files below the others, through links too."""
    for path in paths or ():
        for file in files_below(folder / path, skipped_names=NOT_CONTENT):
            yield os.path.relpath(file, folder)


def _fetch(test: Test, uri: str, stack: contextlib.ExitStack) -> RunRecord:
    """Outputs may be large, so only those that are not in place are fetched."""
    store, parts = stack.enter_context(RunStore(uri)), Parts.RECORD | Parts.OUTPUT_LIST
    record = stack.enter_context(store.download(parts))
    if stale := _differing(test, _listed(test, record)):
        return stack.enter_context(store.download(parts, outputs=stale))
    return record


def _listed(test: Test, record: RunRecord) -> dict[str, OutputFile]:
    if not test.outputs:
        return {}
    if not record.outputs:
        raise UnusableRun("its record has no list of outputs; large ones need --upload")
    listed = record.outputs.files
    for name, why in record.outputs.faults.items():
        raise UnusableRun(f"its record has no true copy of {name}: {why}")
    for path in map(PurePosixPath, listed):
        if ".." in path.parts or not any(path.is_relative_to(each) for each in test.outputs):
            raise UnusableRun(f"its record lists {path}, which is no declared output")
    return listed


def _differing(test: Test, listed: dict[str, OutputFile]) -> set[str]:
    return {path for path, file in listed.items() if _digest(test.folder / path) != file.sha256}


def _digest(path: Path) -> str | None:
    try:
        return digest_of(path) if path.is_file() else None
    except OSError:
        return None
