"""job-wrapper accept"""

import argparse

from job_wrapper.analysis.runs import Run
from job_wrapper.cli import arguments as types
from job_wrapper.cli.arguments import Parser
from job_wrapper.history import Index, ask_history
from job_wrapper.history.baselines import accept
from job_wrapper.history.lookup import known_test, runs_to_accept, start_of_baseline
from job_wrapper.history.notes import LONGEST_REASON
from job_wrapper.record.metric_units import format_value
from job_wrapper.record.text import printable
from job_wrapper.reporting.display import print_json, warn


def main(arguments: list[str]) -> int:
    parser = Parser(
        "accept",
        "accept reads --reason 'checksums are on now' --upload s3://bucket/ci",
        "accept reads --metric parquet.time --reason 'a larger data set'",
    )
    add = parser.add_argument
    add("name", metavar="TEST", help="the test whose new level is to be its baseline")
    add("--metric", help="only this metric (default: all that are worse or missing)")
    add("--run", help="the run whose level that is (default: the newest, on each hardware)")
    add("--reason", required=True, type=_reason, metavar="TEXT", help="why; it is kept for good")
    parser.add_store_flag()
    parser.add_branch_flag()
    parser.add_json_flag()
    options = parser.parse_args(arguments)

    index, runs = ask_history(options.upload, [options.name], warn, lambda i: (i, _due(i, options)))
    for run in runs:
        note = accept(index, run, options.metric, options.reason, options.upload)
        if options.json:
            print_json(note)
            continue
        where = f" ({run.environment})" if runs[1:] else ""
        print(printable(f"Accepted {options.metric or run.name} as of {run.title}{where}."))
        for step in note["steps"]:
            before, now = (format_value(step[key], step["unit"]) for key in ("baseline", "value"))
            print(printable(f"  {step['metric']}: {before} -> {now}"))
    if not options.upload:
        warn("that holds on this machine only; --upload URI records it for everyone")
    return 0


def _due(index: Index, options: argparse.Namespace) -> list[Run]:
    test = known_test(index, options.name, options.branch)
    if runs := runs_to_accept(index, test, options.branch, options.metric, options.run):
        return runs
    run = start_of_baseline(index, test)
    warn(f"nothing is flagged in {printable(test.name)}, so its newest level is accepted as it is")
    return [run]


@types.checked
def _reason(text: str) -> str:
    if not 0 < len(text.strip()) <= LONGEST_REASON:
        raise ValueError(f"say why, in at most {LONGEST_REASON:,} characters")
    return printable(text.strip())
