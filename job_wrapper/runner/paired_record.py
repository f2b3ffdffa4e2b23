"""The record of a paired comparison: a run of its own, whose artifacts are the two profiles."""

import os
import tempfile
import time
from dataclasses import replace
from pathlib import Path

from job_wrapper.deadline import no_deadline
from job_wrapper.record.context import Purpose
from job_wrapper.record.paired import PairedResult
from job_wrapper.record.run import RunRecord
from job_wrapper.record.summary import Outcome, timestamp
from job_wrapper.record.verdict import Status, Verdict
from job_wrapper.runner.checkouts import Checkouts
from job_wrapper.runner.profiling import Profiled
from job_wrapper.runner.publish import Publisher
from job_wrapper.wrapper.context import describe_context
from job_wrapper.wrapper.plan import Plan, Step


def save_paired(
    checkouts: Checkouts,
    result: PairedResult,
    verdict: Verdict,
    profiled: Profiled,
    began: float,
) -> RunRecord:
    """Call this at the end, so that `last` names this run and no trial. `began` is Unix time."""
    test, request = checkouts.test, checkouts.request
    with request.new_run() as recorder, tempfile.TemporaryDirectory() as scratch:
        recorder.has_run_secrets = True
        summary = recorder.summary
        summary.started_at, summary.finished_at = timestamp(began), timestamp(time.time())
        summary.total_time_taken = time.time() - began
        outcome = Outcome.SUCCESS if verdict.ran_through else Outcome.FAILED
        summary.outcome = Outcome.CANCELLED if verdict.status is Status.CANCELLED else outcome
        summary.reason = recorder.masker.mask_text(verdict.reason)
        origin = replace(request.origin(), purpose=Purpose.AB)
        plan = Plan(test.name, Step(test.script, None), origin=origin)
        context = describe_context(plan, os.environ, str(test.folder))
        if result.head:
            context.git_commit, context.is_dirty = result.head, False
        recorder.save_context(context)
        result = replace(result, functions=profiled.functions, profile_note=profiled.note)
        recorder.save_paired(result)
        recorder.note_measurements({})
        for name, text in profiled.files.items():
            (file := Path(scratch, name)).write_text(text, errors="replace")
            recorder.collect_artifact(file, no_deadline, {})
        seconds = request.settings.upload_timeout
        with Publisher(recorder, seconds, checkouts.session.at_most) as publisher:
            return publisher.publish(verdict)
