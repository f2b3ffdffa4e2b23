"""An entry: all that history keeps of one run. It follows from the run's folder alone."""

import json
import time
from enum import IntEnum
from typing import Any, NamedTuple

from job_wrapper.analysis.runs import (
    UNJUDGED,
    Number,
    Numbers,
    Run,
    numbers_of,
    place_no_later_than,
)
from job_wrapper.analysis.verdict import evaluate
from job_wrapper.errors import Refusal
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.home import is_run_id
from job_wrapper.record.run import RunRecord
from job_wrapper.record.summary import Outcome, Summary, timestamp
from job_wrapper.record.verdict import Code, Verdict
from job_wrapper.suite import Test

# A wrapper sends its record so far each minute.
_SILENT_SECONDS = 300
# The keys of a summary that an entry's run has too, and under which names.
_IN_THE_RUN = {key: key for key in ("reason", "status", "exit_code", "branch", "pull_request")}
_IN_THE_RUN |= {"team": "team", "uri": "uri", "commit": "git_commit"}
_MEASUREMENTS = ("measurements", "measurements_omitted")
_USUAL = vars(Summary("", "", ""))


class Progress(IntEnum):
    """How much of a run was known. Of two entries for one run, the further one counts."""

    RUNNING = 0
    PRESUMED_LOST = 1
    INCOMPLETE = 2  # its verdict or some of its files may still arrive
    COMPLETE = 3


class Entry(NamedTuple):
    """The numbers and the summary stay as JSON, since few of them are ever read."""

    run: Run
    progress: int
    numbers: str
    summary: str
    files: str = ""  # tells whether an incomplete run's folder in a store has changed


def entry_of(record: RunRecord, uri: str | None = None) -> Entry:
    summary, progress = record.summary, Progress.COMPLETE
    # A store may lack the context. A plain run's summary gets its status with its measurements.
    is_of_a_suite = record.context.test or (summary.measurements is not None and not summary.status)
    if summary.outcome and is_of_a_suite and not record.stored_verdict:
        run, progress = Run.of(record, uri, late := _late_verdict(record)), Progress.INCOMPLETE
        if not late:
            run.status, run.reason = UNJUDGED, "It got to its end, but its verdict never arrived."
    else:
        run = Run.of(record, uri)
    if summary.undelivered or not summary.outcome:
        progress = Progress.INCOMPLETE if summary.outcome else Progress.RUNNING
    return Entry(
        run,
        int(progress),
        numbers_as_json(numbers_of(record)),
        _in_brief(record.line(run.uri), run),
    )


def entry_in_store(copy: RunFolder, folder: str, arrivals: list[float]) -> Entry:
    """`arrivals` say when the store got the folder's files. Raises OSError or ValueError."""
    try:
        record = RunRecord(copy)
    except (OSError, ValueError) as error:
        record = _without_summary(copy, folder, min(arrivals), error)
    if not is_run_id(record.run_id):
        raise ValueError("its run_id is impossible")
    summary, last_sign = record.summary, max(arrivals)
    if not summary.outcome and _has_outlived_its_limit(record, last_sign):
        summary.outcome, summary.total_time_taken = Outcome.LOST, None
        summary.reason = (
            "Its record was never completed, as when its agent dies; "
            f"its last sign of life was at {timestamp(last_sign)}."
        )
        entry = entry_of(record)._replace(progress=int(Progress.PRESUMED_LOST))
    else:
        entry = entry_of(record)
    place_no_later_than([entry.run], last_sign)
    return entry


def numbers_as_json(numbers: Numbers) -> str:
    brief = {
        metric: each[:3] if each[3:] == (None,) * 3 else each for metric, each in numbers.items()
    }
    return json.dumps(brief, separators=(",", ":"))


def parse_numbers(text: str) -> Numbers:
    return {metric: Number(*each) for metric, each in json.loads(text).items()}


def line_of(run: Run, summary: str, numbers: str) -> dict[str, Any]:
    """The summary line of an entry's run, with every one of its measurements."""
    line = _USUAL | {key: getattr(run, name) for key, name in _IN_THE_RUN.items()}
    values = {metric: each[0] for metric, each in json.loads(numbers).items()}
    return {**line, **json.loads(summary), "measurements": values, "measurements_omitted": 0}


def _in_brief(line: Summary, run: Run) -> str:
    """The summary as JSON, without what is usual or is elsewhere in the entry."""
    kept: dict[str, Any] = {"run_id": line.run_id, "name": line.name}
    for key, value in vars(line).items():
        is_in_run = key in _IN_THE_RUN and value == getattr(run, _IN_THE_RUN[key])
        if not (is_in_run or value == _USUAL[key] or key in (*_MEASUREMENTS, "uri")):
            kept[key] = value
    return json.dumps(kept, separators=(",", ":"))


def _without_summary(copy: RunFolder, folder: str, arrival: float, fault: Exception) -> RunRecord:
    """The record of a run whose summary never came or is damaged. Its verdict still counts."""
    record = RunRecord(copy, Summary(folder, "", timestamp(arrival)))
    if not (record.context.test and record.context.test.name):
        raise fault
    record.summary.name = record.context.test.name
    return record


def _has_outlived_its_limit(record: RunRecord, last_sign: float) -> bool:
    """A run that is taken for lost too soon is put right as soon as the store has more of it."""
    silence, context = time.time() - last_sign, record.context
    is_silent = silence > _SILENT_SECONDS
    if not (limit := context.limits.timeout):
        return is_silent
    # This needs no trust in the agent's clock. The limit starts only after any prepare commands.
    age = silence + (record.summary.total_time_taken or 0)
    return age > limit and (is_silent or not context.prepare_commands)


def _late_verdict(record: RunRecord) -> Verdict | None:
    """The verdict that the record alone gives, or None if it takes history, secrets or stages."""
    if not record.verdict.passed:
        return record.verdict
    if not ((recorded := record.context.test) and recorded.is_whole) or record.stages:
        return None
    try:
        test = Test.from_definition(recorded.definition, recorded.suite_file, recorded.is_smoke)
    except (Refusal, ValueError):
        return None
    if any("${secret:" in name for name in test.limits):
        return None
    verdict = evaluate(record, test)
    return None if verdict.exit_code == Code.RESULTS_UNOBTAINABLE else verdict
