"""job-wrapper show"""

import json
import sys
from typing import Any

from job_wrapper.cli.arguments import RUN_HELP, Parser
from job_wrapper.record.case import Case
from job_wrapper.record.parts import Snapshot, StageRecord, StageState
from job_wrapper.record.run import RunRecord
from job_wrapper.record.summary import Outcome
from job_wrapper.reporting.display import (
    duration,
    outcome_of,
    plain,
    print_json,
    print_section,
    print_table,
    warn,
)
from job_wrapper.reporting.metrics import HEADERS, cells_of, unjudged_hint
from job_wrapper.reporting.paired import as_text
from job_wrapper.store.local import open_run, undelivered, uri_of
from job_wrapper.store.remote import Parts, is_uri
from job_wrapper.units import format_size

_MOST_METRICS = 40


def main(arguments: list[str]) -> int:
    parser = Parser("show", "show last", "show s3://bucket/ci/reads/RUN_ID --json")
    parser.add_argument("run", metavar="RUN", help=RUN_HELP)
    parser.add_json_flag()
    options = parser.parse_args(arguments)

    with open_run(options.run, Parts.RECORD | Parts.TELEMETRY) as record:
        folder = None if is_uri(options.run) else str(record.folder.path)
        uri = uri_of(record) if folder else options.run
        if options.json:
            print_json(record.as_json() | {"folder": folder, "uri": uri})
        else:
            _print_overview(record, folder, uri)
            print_section(
                map(_stage, record.stages), "STAGE", "KIND", "STATE", "TOOK", "RUN", "WHY"
            )
            print_section(map(_case, record.cases), "CASE", "STATE", "ELAPSED", "METRICS")
            _print_metrics(record)
            if record.paired:
                print(f"\n{as_text(record.paired, sys.stdout.isatty())}")
            if record.snapshot:
                _print_processes(record.snapshot)
    for fault in record.faults:
        warn(fault)
    return 0


def _print_overview(record: RunRecord, folder: str | None, uri: str | None) -> None:
    summary, context, verdict = record.summary, record.context, record.stored_verdict
    came, peak = record.provenance, summary.resources.get("peak_memory_bytes")
    reason = verdict.reason if verdict and summary.outcome is Outcome.FAILED else summary.reason
    if summary.outcome is None and not folder:
        sent = duration(summary.total_time_taken)
        reason = f"The store has no outcome; it last heard {sent} into the run. It may be lost."
    gpu, changed = context.gpu, ", with uncommitted changes" if context.is_dirty else ""
    rows = [
        ("Run", summary.run_id),
        ("Name", summary.name),
        ("Verdict", verdict and f"{verdict.status.value} (exit {verdict.exit_code})"),
        *(("Limit", violation.message) for violation in record.verdict.violations),
        ("Outcome", outcome_of(summary)),
        ("Reason", reason),
        ("Label", came and came.label),
        ("Ingested from", came and came.source != uri and came.source),
        ("Stage of", context.parent),
        ("Triggered by", context.triggered_by),
        ("Retry of", context.retry_of),
        ("Rerun of", context.rerun_of),
        *(("Warning", warning) for warning in summary.warnings),
        ("Command", (context.command or "").strip()),
        ("Started", summary.started_at),
        ("Took", duration(summary.workload_time_taken)),
        ("CPU time", duration(summary.resources.get("cpu_seconds"))),
        ("Peak memory", peak and format_size(peak)),
        ("Host", context.host),
        ("GPU", gpu and f"{gpu.count} x {gpu.model}, driver {gpu.driver}"),
        ("Commit", context.git_commit and context.git_commit + changed),
        ("Branch", context.branch),
        ("Pull request", context.pull_request),
        ("Build", context.ci and context.ci.url),
        ("Folder", folder),
        ("Store", uri),
        ("Undelivered", ", ".join(sorted({*summary.undelivered, *undelivered(record)}))),
    ]
    print_table((plain(label, "bold"), value) for label, value in rows if value)


def _print_metrics(record: RunRecord) -> None:
    """A case's metrics are left out, since the table of cases has them."""
    in_cases = {f"{case.name}.{key}" for case in record.cases for key in case.metrics}
    metrics = [each for each in record.measured.metrics if each.name not in in_cases]
    print_section(map(cells_of, metrics[:_MOST_METRICS]), *HEADERS)
    if more := len(metrics[_MOST_METRICS:]):
        print(f"And {more:,} more; `job-wrapper metrics` lists them.")
    if hint := unjudged_hint(record):
        print(f"\n{plain(hint)}")


def _stage(stage: StageRecord) -> tuple[object, ...]:
    run = f"from {stage.reused_from}" if stage.reused_from else stage.run_id
    why = "" if stage.state in (StageState.PASSED, StageState.REUSED) else stage.reason
    return stage.name, stage.kind, stage.state.value, duration(stage.seconds), run, why


def _case(case: Case) -> tuple[object, ...]:
    if (elapsed := duration(case.elapsed_seconds)) and case.is_cut_short:
        elapsed = f"at least {elapsed}"
    metrics = " ".join(f"{key}={_brief(value)}" for key, value in case.metrics.items())
    state = case.state + (" (late)" if case.late else "")
    return (
        case.name,
        state,
        elapsed,
        metrics or " ".join((case.unparsed or case.message or "").split())[:100],
    )


def _brief(value: Any) -> str:
    return f"{value:.6g}" if isinstance(value, float) else json.dumps(value)[:60]


def _print_processes(snapshot: Snapshot) -> None:
    processes = snapshot.processes[:10]
    print(f"\nJust before the stop, {snapshot.process_count} process(es):")
    rows = (
        (
            p.pid,
            p.state,
            p.cores_in_use,
            format_size(p.memory_bytes),
            " ".join((p.command or "").split())[:100],
        )
        for p in processes
    )
    print_table(rows, "PID", "STATE", "CORES", "RESIDENT", "COMMAND")
    if stack := next((each.python_stack for each in processes if each.python_stack), None):
        print(f"\n{plain(stack.strip())}")
