"""job-wrapper waive"""

import argparse
from dataclasses import asdict

from job_wrapper.analysis.release import Waiver
from job_wrapper.cli.arguments import Parser, days_or_hours
from job_wrapper.cli.selection import add_suite_flag, has_suite, suite_files
from job_wrapper.errors import Refusal
from job_wrapper.history import Filter, Index, ask_history, list_runs
from job_wrapper.history.notes import LONGEST_REASON
from job_wrapper.history.waivers import MOST_DAYS, end_waivers, waive
from job_wrapper.masking.masker import Masker
from job_wrapper.record.text import printable
from job_wrapper.reporting.display import print_json, warn
from job_wrapper.suite import load_suite
from job_wrapper.suite.faults import did_you_mean


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    masker = Masker.for_arguments(arguments)
    name, reason = masker.mask_name(options.name), printable(masker.mask_text(options.reason))
    index = ask_history(options.upload, [name], warn, lambda index: index)
    if options.end:
        waivers = end_waivers(index, name, reason, options.branch, options.upload)
        if not waivers:
            raise Refusal(f"{name!r} has no waiver in force{_where(options)}")
    else:
        _check_known(index, name, options)
        waivers = [waive(index, name, reason, options.seconds, options.branch, options.upload)]
    for waiver in waivers:
        _print(waiver, options)
    return 0


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "waive",
        "waive reads --reason 'the bucket moves on Friday' --for 7d --upload s3://bucket/ci",
        "waive reads --end --upload s3://bucket/ci",
    )
    add = parser.add_argument
    add("name", metavar="NAME", help="the test")
    add("--reason", default="", metavar="TEXT", help="why its failure need not block")
    add("--branch", help="only on this branch (default: on all)")
    parser.add_store_flag()
    add_suite_flag(parser)
    parser.add_json_flag()
    add = parser.add_mutually_exclusive_group(required=True).add_argument
    add("--for", dest="seconds", type=days_or_hours, metavar="DURATION", help="how long, as in 7d")
    add("--end", action="store_true", help="end the test's waiver now")
    options = parser.parse_args(arguments)
    options.reason, options.branch = " ".join(options.reason.split()), options.branch or None
    if not (options.reason or options.end):
        parser.error("a waiver needs a --reason")
    if len(options.reason) > LONGEST_REASON:
        parser.error(f"--reason is over {LONGEST_REASON:,} characters")
    if (options.seconds or 0) > MOST_DAYS * 86400:
        parser.error(
            f"--for is over {MOST_DAYS}d; for a test that never blocks, set `stable: false`"
        )
    return options


def _check_known(index: Index, name: str, options: argparse.Namespace) -> None:
    if list_runs(index, Filter(name), 1).runs:
        return
    tests = load_suite(suite_files(options)).tests if has_suite(options) else ()
    names = [test.name for test in tests]
    if options.name not in names:
        hint = did_you_mean(options.name, names)
        raise Refusal(f"{name!r} has no run{_where(options)} and is in no suite here{hint}")


def _where(options: argparse.Namespace) -> str:
    return f" at {options.upload}" if options.upload else " on this machine"


def _print(waiver: Waiver, options: argparse.Namespace) -> None:
    if options.json:
        print_json(asdict(waiver) | {"has_ended": options.end})
    else:
        preface = "This waiver has ended. " if options.end else ""
        print(printable(f"{waiver.test}: {preface}{waiver.sentence()}"))
    if not options.upload:
        warn("that holds on this machine only; with --upload URI it holds for everyone")
