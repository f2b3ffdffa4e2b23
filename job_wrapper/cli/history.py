"""job-wrapper history"""

import argparse
import itertools
from dataclasses import asdict

from job_wrapper.analysis.regressions import Finding
from job_wrapper.analysis.runs import Run
from job_wrapper.cli import arguments as types
from job_wrapper.cli.arguments import Parser
from job_wrapper.history import (
    Filter,
    Index,
    Overview,
    ask_history,
    export_runs,
    list_runs,
    list_tests,
    notes_of,
)
from job_wrapper.history.baselines import accept
from job_wrapper.history.lookup import (
    check_branch,
    known_series,
    known_test,
    other_branches,
    start_of_baseline,
)
from job_wrapper.history.notes import ACCEPTANCE
from job_wrapper.record.metric_units import format_value
from job_wrapper.record.text import printable
from job_wrapper.reporting.display import duration, plain, print_json, print_table, warn

_MOST_NAMED = 5
_MOST_RUNS = 1_000_000
_COLOURS = {"passing": "green", "passed": "green", "flaky": "yellow", "unknown": ""}


def main(arguments: list[str]) -> int:
    parser = Parser(
        "history",
        "history",
        "history reads --metric parquet.time",
        "history reads --branch releases/2.9 --upload s3://bucket/ci",
    )
    add = parser.add_argument
    add("name", nargs="?", metavar="NAME", help="a test (default: the state of every test)")
    add("--metric", help="only this metric, with its baseline")
    add("--last", type=types.count, default=20, metavar="N", help="how many runs (default: 20)")
    add(
        "--reset-baseline",
        nargs="?",
        const="",
        metavar="RUN",
        help="make this run's level the baseline (default: the newest that got to its end)",
    )
    parser.add_store_flag()
    parser.add_branch_flag()
    parser.add_json_flag()
    options = parser.parse_args(arguments)
    if options.name is None and (options.metric or options.reset_baseline is not None):
        parser.error("--metric and --reset-baseline need a test's NAME before them")
    if not 0 < options.last <= _MOST_RUNS:
        parser.error(f"--last must be from 1 to {_MOST_RUNS}")

    names = None if options.name is None else [options.name]
    ask_history(options.upload, names, warn, lambda index: _answer(index, options))
    return 0


def _answer(index: Index, options: argparse.Namespace) -> None:
    if options.name is None:
        _print_tests(index, options)
        return
    test = known_test(index, options.name, options.branch)
    if options.reset_baseline is not None:
        _reset(index, test, options)
    elif options.metric:
        _print_metric(index, test, options)
    else:
        _print_runs(index, test, options)


def _print_tests(index: Index, options: argparse.Namespace) -> None:
    check_branch(index, options.branch)
    tests = list_tests(index, options.branch)
    if options.json:
        print_json(*map(asdict, tests))
    elif tests:
        print_table(
            map(_test_row, tests), "TEST", "TEAM", "STATE", "SMOKE", "RUNS", "WORSE METRICS"
        )
    elif others := other_branches(index):
        print(f"No runs on the default branch{others}.")
    else:
        print(f"No runs in {index.state}.")


def _test_row(test: Overview) -> tuple[object, ...]:
    smoke = "" if test.smoke_state == "unknown" else _coloured(test.smoke_state)
    worse = len({each.metric for each in test.regressions}) or ""
    return test.name, test.team, _coloured(test.state), smoke, test.run_count, worse


def _print_runs(index: Index, test: Overview, options: argparse.Namespace) -> None:
    wanted = Filter(test.name, line=test.latest.line)
    if options.json:
        for record in reversed(list(itertools.islice(export_runs(index, wanted), options.last))):
            print_json(record | {"state": test.state})
        return
    since = f" since {test.failing_since.title}" if test.failing_since else ""
    print(f"{test.name} is {test.state.replace('_', ' ')}{since}; {test.run_count} run(s).")
    for finding in test.regressions:
        print(printable(f"{finding.verdict}: {finding.sentence()}"))
    notes = [n for n in notes_of(index, test.name, ACCEPTANCE) if n.get("line", "") == wanted.line]
    for note in notes[-_MOST_NAMED:]:
        what = f"{note.get('metric') or 'every metric'} as of {note.get('run_id')}"
        by = f"by {note.get('who', 'someone')} on {note['made_at'][:10]}"
        print(printable(f"accepted: {what}, {by}: {note.get('reason') or 'a baseline reset'}"))
    runs = list_runs(index, wanted, options.last).runs
    print()
    print_table(map(_row, runs[::-1]), "RUN", "LABEL", "STATUS", "TOOK", "COMMIT", "ON")


def _row(run: Run) -> tuple[object, ...]:
    status = _coloured("lost" if run.outcome == "lost" else run.status)
    commit = (run.git_commit or "")[:10] + " (dirty)" * run.is_dirty
    return run.run_id, run.label, status, duration(run.seconds), commit, run.environment


def _coloured(word: str) -> object:
    return plain(word, _COLOURS.get(word, "red"))


def _print_metric(index: Index, test: Overview, options: argparse.Namespace) -> None:
    points = known_series(index, test, options.metric, options.branch, options.last).points
    if options.json:
        print_json(*map(vars, points))
    else:
        print_table(map(_point_row, points), "RUN", "LABEL", "VALUE", "BASELINE", "VERDICT")


def _point_row(point: Finding) -> tuple[object, ...]:
    baseline = "" if point.baseline is None else format_value(point.baseline, point.unit)
    verdict = "accepted" if point.is_reset else (point.verdict or "").replace("_", " ")
    return point.run_id, point.label, format_value(point.value, point.unit), baseline, verdict


def _reset(index: Index, test: Overview, options: argparse.Namespace) -> None:
    run = start_of_baseline(index, test, options.reset_baseline)
    if options.metric:
        known_series(index, test, options.metric, options.branch, options.last)
    note = accept(index, run, options.metric, None, options.upload)
    if options.json:
        print_json(note)
    else:
        where = "" if options.upload else " on this machine; --upload URI shares it"
        print(f"The baseline of {options.metric or test.name} starts at {run.title}{where}.")
