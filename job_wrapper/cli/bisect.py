"""job-wrapper bisect"""

import argparse
import functools
import sys
from dataclasses import asdict

from job_wrapper.analysis.bisection import Trial
from job_wrapper.cli import arguments as types
from job_wrapper.cli.arguments import Parser
from job_wrapper.cli.running import add_placement_flags
from job_wrapper.cli.selection import add_suite_flag, suite_files
from job_wrapper.errors import Refusal
from job_wrapper.record.context import Purpose
from job_wrapper.record.home import fallback_warning, find_writable_home
from job_wrapper.record.run import RunRecord
from job_wrapper.record.text import printable
from job_wrapper.record.verdict import Code
from job_wrapper.reporting.display import print_json, warn
from job_wrapper.reporting.paired import as_text
from job_wrapper.runner.bisect import (
    RUNS_IF_FLAKY,
    Bisect,
    ByLevel,
    ByVerdict,
    Ends,
    default_repeat,
)
from job_wrapper.runner.checkouts import Checkouts
from job_wrapper.runner.profiling import Profiler
from job_wrapper.runner.request import RunRequest, Settings
from job_wrapper.suite import Limit, Test, load_suite, select
from job_wrapper.suite.schema.values import parse_bound

_INCONCLUSIVE = 1


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    test = chosen_test(options)
    settings = types.from_flags(Settings, options, purpose=Purpose.BISECT)
    with Checkouts(RunRequest(test, settings)) as checkouts:
        ends, each = Ends(checkouts, options.good, options.bad), "each in pairs with the good end"
        if options.metric and not options.limits:
            bisect: Bisect = ByLevel(ends, options.metric)
        else:
            repeat = options.repeat or default_repeat(test)
            bisect, each = ByVerdict(ends, options.limits, repeat), f"{repeat} run(s) each"
        profiler = Profiler(checkouts) if options.profile else None
        get_ready(checkouts)
        if test.fail_on_regression and not options.metric:
            warn("a bisect has no history to see a regression by: give --metric")
        warn(f"{len(bisect.commits) - 1} commit(s): about {bisect.expected_trials} to try, {each}")
        suspects = bisect.run(functools.partial(_print_trial, as_json=options.json), warn, profiler)
    subjects = {commit: checkouts.repository.subject(commit) for commit in suspects}
    if suspects or not checkouts.session.cancel_signal:
        _print_answer(subjects, bisect.record, options.json)
    if checkouts.session.cancel_signal:
        return 128 + checkouts.session.cancel_signal
    return 0 if len(suspects) == 1 else _INCONCLUSIVE


def add_test_flags(parser: Parser) -> None:
    """`ab` has these too."""
    add = parser.add_argument
    add("--profile", action="store_true", help="also list the Python functions whose time grew")
    add_suite_flag(parser)
    add("--smoke-test", action="store_true", help="run the test's smoke form")
    add("--backend", help="where to run (default: the test's `backend`, or local)")
    add("--upload", type=types.prefix_uri, metavar="URI", help="mirror records to URI/NAME/ID/")
    parser.add_json_flag()


def get_ready(checkouts: Checkouts) -> None:
    find_writable_home(exit_code=Code.SETUP)
    for warning in filter(None, (fallback_warning(), checkouts.warning)):
        warn(warning)


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "bisect",
        "bisect reads v2.8.0 HEAD --smoke-test",
        "bisect reads v2.8.0 v2.9.0 --metric parquet.time --profile",
        "bisect reads v2.8.0 v2.9.0 --metric parquet.time --max 300 --repeat 3",
        usage_code=Code.COMMAND_LINE,
    )
    add = parser.add_argument
    add("name", metavar="NAME", help="the test")
    add("good", metavar="GOOD", help="a commit on which it passes")
    add("bad", metavar="BAD", help="a later one on which it does not")
    add("--metric", help="find where this metric got worse, in place of where the test failed")
    limit = types.checked(parse_bound)
    add("--min", type=limit, metavar="VALUE", help="a commit is bad below this, such as 5k/s")
    add("--max", type=limit, metavar="VALUE", help="a commit is bad above this, such as 60us")
    add(
        "--repeat",
        type=types.count,
        metavar="N",
        help=f"a good commit must pass N times (default: 1, or {RUNS_IF_FLAKY} for a flaky test)",
    )
    add_test_flags(parser)
    add_placement_flags(add)
    options = parser.parse_args(arguments)
    bounds = [bound for bound in (options.min, options.max) if bound is not None]
    if bounds and not options.metric:
        parser.error("--min and --max go with --metric")
    if options.repeat and options.metric and not bounds:
        parser.error("without --min or --max, --metric repeats each commit until it is sure")
    try:
        options.limits = {options.metric: Limit(min=options.min, max=options.max)} if bounds else {}
    except ValueError:
        parser.error("--min is more than --max, or in another unit")
    if options.repeat == 0:
        parser.error("--repeat must be at least 1")
    return options


def chosen_test(options: argparse.Namespace) -> Test:
    suite = load_suite(suite_files(options))
    tests = select(suite.tests, [options.name], smoke=options.smoke_test)
    if len(tests) != 1:
        message = f"{options.name!r} matches {len(tests)} tests; name one"
        raise Refusal(message, Code.COMMAND_LINE)
    return tests[0]


def _print_trial(trial: Trial, *, as_json: bool) -> None:
    if as_json:
        print_json(vars(trial))
    else:
        run = f" (run {trial.run_ids[-1]})" if trial.run_ids else ""
        print(printable(f"{trial.finding:<5}{trial.commit[:10]}  {trial.reason}{run}"))
    sys.stdout.flush()


def _print_answer(suspects: dict[str, str], record: RunRecord | None, as_json: bool) -> None:
    culprit = next(iter(suspects)) if len(suspects) == 1 else None
    result = record.paired if record else None
    if as_json:
        answer: dict[str, object] = {"first_bad_commit": culprit, "suspects": list(suspects)}
        if record and result:
            answer |= {key: asdict(result)[key] for key in ("ratios", "functions", "profile_note")}
            answer["run_id"] = record.run_id
        print_json(answer)
    elif suspects:
        unsure = "Some commits could not be tested. The first bad commit is one of:"
        print("The first bad commit is:" if culprit else unsure)
        for commit, subject in suspects.items():
            print(printable(f"{commit} {subject}"))
        if record and result:
            print(f"\nAgainst its parent (run {record.run_id}):")
            print(as_text(result, sys.stdout.isatty()))
