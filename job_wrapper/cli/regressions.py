"""job-wrapper regressions"""

import argparse
from collections.abc import Sequence

from job_wrapper.analysis.levels import FEWEST_RUNS
from job_wrapper.analysis.regressions import Finding
from job_wrapper.cli.arguments import Parser
from job_wrapper.errors import Refusal
from job_wrapper.history import Filter, Index, ask_history, list_runs
from job_wrapper.history.baselines import Survey, survey
from job_wrapper.history.lookup import check_branch, known_test
from job_wrapper.record.metric_units import format_value
from job_wrapper.record.text import printable
from job_wrapper.record.verdict import Code
from job_wrapper.reporting.bisect_command import bisect_regression
from job_wrapper.reporting.display import plain, print_json, print_table, warn

_MOST_NAMES = 5


def main(arguments: list[str]) -> int:
    parser = Parser("regressions", "regressions", "regressions --label 2.9.0 --json --check")
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="only these tests")
    add("--label", help="as of the runs with this label (default: as of now)")
    add("--check", action="store_true", help="exit 41 if anything is suspect or regressed")
    parser.add_store_flag()
    parser.add_branch_flag()
    parser.add_json_flag()
    options = parser.parse_intermixed_args(arguments)

    found = ask_history(options.upload, options.names or None, warn, lambda i: _survey(i, options))
    if options.json:
        for step in found.open_steps:
            print_json(vars(step) | {"times_worse": step.times_worse})
    else:
        _print(found)
    _say_what_was_not_judged(found.newest)
    return Code.LIMIT_BROKEN if options.check and found.open_steps else 0


def _survey(index: Index, options: argparse.Namespace) -> Survey:
    if options.label is not None and not list_runs(index, Filter(label=options.label), 1).runs:
        raise Refusal(f"no run has the label {options.label!r}")
    names = {known_test(index, name, options.branch).name for name in options.names}
    check_branch(index, options.branch)
    return survey(index, sorted(names), options.branch, options.label)


def _print(found: Survey) -> None:
    if steps := found.open_steps:
        headers = ["TEST", "METRIC", "VERDICT", "BEFORE", "NOW", "WORSE", "SINCE", "COMMITS"]
        headers += ["ON"] * (len({each.environment for each in found.newest}) > 1)
        print_table((_row(step)[: len(headers)] for step in steps), *headers)
        print("\nEach stays until it is mended, or until `job-wrapper accept TEST --reason TEXT`.")
        # A test's metrics mostly change together, so one command for each range is enough.
        ranges = {(step.test, step.commits): step for step in reversed(steps) if step.commits}
        worst_first = sorted(ranges.values(), key=Finding.rank)
        if commands := [*filter(None, map(bisect_regression, worst_first))]:
            print("To find the commit:", *map(printable, commands[:_MOST_NAMES]), sep="\n  ")
    elif judged := sum(each.verdict != "too_few_runs" for each in found.newest):
        print(f"None of {judged} metric(s) is worse than its history allows.")
    else:
        print("No metric has enough history to be judged.")
    for each in found.newest:
        if each.verdict == "improved":
            print(printable(f"{each.test}: {each.sentence()}"))


def _row(each: Finding) -> Sequence[object]:
    verdict = plain(each.verdict, "red" if each.verdict == "regressed" else "yellow")
    levels = (format_value(level or 0, each.unit) for level in (each.baseline, each.value))
    worse = each.times_worse and f"{each.times_worse:.2f}x"
    where = each.since, each.commits, each.environment
    return each.test, each.metric, verdict, *levels, worse, *where


def _say_what_was_not_judged(findings: list[Finding]) -> None:
    if unjudged := [each for each in findings if each.verdict == "too_few_runs"]:
        tests = sorted({each.test for each in unjudged})
        listed = ", ".join(tests[:_MOST_NAMES]) + (", ..." if tests[_MOST_NAMES:] else "")
        warn(
            f"too few runs to judge {len(unjudged)} metric(s) of {printable(listed)}: "
            f"each needs {FEWEST_RUNS} earlier comparable runs"
        )
