"""Reading a summary from elsewhere, ours or Ray's, and the parts of a record that it gives.

What the source does not say is null.
"""

import hashlib
import json
import re
from dataclasses import fields
from datetime import datetime, timezone
from typing import Any

from job_wrapper.record.context import Build, Context, RecordedTest
from job_wrapper.record.home import is_run_id
from job_wrapper.record.metric import Measured, Metric
from job_wrapper.record.metric_units import direction_of, is_statistic, unit_in_name
from job_wrapper.record.run import DURATION, checked_summary
from job_wrapper.record.summary import TIMEOUT_CODE, Outcome, Summary, fit_name, timestamp
from job_wrapper.record.verdict import Status, Verdict
from job_wrapper.units import finite

_RAYS_KEYS = {"return_code", "prepare_return_codes", "workload_time_taken"}
# In a summary that is not ours, these could mean anything.
_ONLY_OURS = {
    *("outcome", "schema_version", "status", "exit_code", "commit", "branch", "pull_request"),
    *("build_url", "team", "uri", "measurements", "measurements_omitted"),
}
_KEYS = {field.name for field in fields(Summary)} - _ONLY_OURS
_FLAGS = ("collected_metrics", "uploaded_results", "uploaded_metrics", "uploaded_artifact")
_UNKNOWN: dict[str, Any] = dict.fromkeys(
    ("started_at", "deadline_hit", "leaked_processes", *_FLAGS)
)
# A benchmark's own name says nothing of its number: `test_throughput` is a time.
_BENCHMARK_NAME = re.compile(r"(?i:bench|test_|^bm_)|^[A-Z][a-z]|[ (\[]")


def parse_json(text: str | bytes) -> Any:
    """NaN and infinities read as None. Raises ValueError."""
    try:
        return json.loads(text, parse_constant=finite, parse_float=finite)
    except RecursionError:
        raise ValueError("its JSON is nested too deeply") from None
    except json.JSONDecodeError as error:
        line = f"line {error.lineno}, " if "\n" in error.doc.rstrip() else ""
        column = error.colno if line else error.pos + 1
        raise ValueError(f"it is not valid JSON: {error.msg} ({line}column {column})") from None


def is_summary(value: Any) -> bool:
    return isinstance(value, dict) and (is_ours(value) or value.keys() >= _RAYS_KEYS)


def is_ours(value: dict[str, Any]) -> bool:
    return "run_id" in value and "schema_version" in value


def read_summary(value: Any, name: str | None, started: float | None = None) -> Summary:
    """Ray's summary has neither a name nor a date of its own. Raises ValueError."""
    if not is_summary(value):
        raise ValueError("it is not a run's summary")
    if is_ours(value):
        if "git_commit" in value and "measurements_omitted" not in value:
            value = value | {"measurements": None}  # The export of 0.2 has no base units.
        return _checked(Summary.from_values({"name": None, "reason": ""} | _UNKNOWN | value))
    known = {key: value[key] for key in value.keys() & _KEYS}
    return new_summary(name, started, value, **known)


def new_summary(test: str | None, started: float | None, content: Any, /, **known: Any) -> Summary:
    """The id follows from the start, or else from `content`, so that it is the same each time."""
    if not (test := test or known.get("name")):
        raise ValueError("it does not name its test; give --name")
    identity = json.dumps([test, started or content], sort_keys=True)
    digest = hashlib.sha256(identity.encode()).hexdigest()
    if started is None:
        known["run_id"] = f"0-{digest[:16]}"  # sorts before every dated id, so it is never `last`
    else:
        known["started_at"] = precise_timestamp(started)
        digits = re.sub(r"\D", "", known["started_at"])
        known["run_id"] = f"{digits[:8]}-{digits[8:14]}-{digits[14:]}-{digest[:6]}"
    known["name"] = test
    summary = checked_summary(Summary(**_UNKNOWN | known))
    summary.name = fit_name(test)
    if not summary.outcome:
        summary.outcome, summary.reason = _ending(summary.return_code, summary.prepare_return_codes)
    return _checked(summary)


def verdict_in(line: Summary) -> Verdict | None:
    if line.exit_code is None or line.status not in [each.value for each in Status]:
        return None
    status, reason = Status(line.status), line.reason
    if line.outcome is Outcome.SUCCESS and status is not Status.PASSED:
        reason = f"Its summary gives the verdict {status.value} (exit {line.exit_code})."
    return Verdict(status, line.exit_code, reason)


def context_in(line: Summary, command: str | None) -> Context | None:
    # Only a suite's test has a team, or numbers without a status. Unjudged, it is no pass.
    is_test = line.team or (line.measurements is not None and not line.status)
    context = Context(
        test=RecordedTest({"team": line.team}) if is_test else None,
        git_commit=line.commit,
        ci=Build(url=line.build_url) if line.build_url else None,
        branch=line.branch,
        pull_request=line.pull_request,
        command=command,
    )
    return None if context == Context() else context


def measured_in(line: Summary, in_log: Measured) -> Measured:
    """The line's values are in base units already. Its log may have their units and samples."""
    if line.measurements is None:
        return in_log
    logged = {each.name: each for each in in_log.metrics}
    metrics = [
        logged[name] if name in logged and logged[name].value == value else _metric(name, value)
        for name, value in line.measurements.items()
        if (name, value) != (DURATION, line.workload_time_taken)
    ]
    if line.measurements_omitted:
        metrics += [each for name, each in logged.items() if name not in line.measurements]
    return Measured(metrics, unjudged=[each.name for each in metrics if not each.better])


def precise_timestamp(unix_time: float) -> str:
    return timestamp(unix_time + 0.0005)  # it truncates, and 0.072 may be held as 0.07199


def unix_time(text: str) -> float:
    """A time without a zone is read as UTC. Raises ValueError."""
    # Python 3.10 reads only three or six decimals, and no Z.
    text = re.sub(r"[.,](\d+)", lambda digits: f".{digits[1][:6]:0<6}", text)
    moment = datetime.fromisoformat(text.replace("Z", "+00:00"))
    return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()


def _ending(code: int | None, prepare_codes: list[int]) -> tuple[Outcome, str]:
    prepare_code = prepare_codes[-1] if prepare_codes else 0
    if code is None and prepare_code == TIMEOUT_CODE:
        return Outcome.PREPARE_TIMEOUT, "A prepare command timed out."
    if code is None and prepare_code:
        return Outcome.PREPARE_FAILED, f"A prepare command exited {prepare_code}."
    if code is None:
        return Outcome.LOST, "The source does not say how the run ended."
    if code == TIMEOUT_CODE:
        return Outcome.TIMEOUT, "The workload timed out."
    return Outcome.FAILED if code else Outcome.SUCCESS, f"The workload exited {code}."


def _checked(summary: Summary) -> Summary:
    checked_summary(summary)
    if not is_run_id(summary.run_id):
        raise ValueError("its run_id is impossible")
    if summary.outcome is None:
        raise ValueError("its run has not finished")
    if not summary.name:
        raise ValueError("its name is empty")
    summary.started_at = _in_our_form("started_at", summary.started_at)
    summary.finished_at = _in_our_form("finished_at", summary.finished_at)
    return summary


def _in_our_form(key: str, moment: str | None) -> str | None:
    try:
        return None if moment is None else precise_timestamp(unix_time(moment))
    except ValueError:
        raise ValueError(f"its {key}, {str(moment)[:40]!r}, is no RFC 3339 time") from None


def _metric(name: str, value: float) -> Metric:
    *above, key = name.split(".")
    if above and is_statistic(key):
        key = f"{above[-1]}_{key}"
    if _BENCHMARK_NAME.search(key):
        return Metric(name, value)
    unit = unit_in_name(key)
    return Metric(name, value, unit.base if unit else None, direction_of(key))
