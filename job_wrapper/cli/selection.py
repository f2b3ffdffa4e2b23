"""The flags with which `list`, `test` and `buildkite` choose tests."""

import argparse
import os
import sys
from pathlib import Path

from job_wrapper.errors import Refusal
from job_wrapper.suite import Suite, Test, load_suite, select
from job_wrapper.suite.faults import BAD_SUITE
from job_wrapper.suite.schema.test import DEFAULT_SUITE


def add_suite_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--suite",
        "--test-collection-file",
        action="append",
        default=[],
        type=Path,
        metavar="FILE",
        help=f"a suite file; repeatable (default: ./{DEFAULT_SUITE})",
    )


def add_selection_flags(parser: argparse.ArgumentParser) -> None:
    add = parser.add_argument
    add("names", nargs="*", metavar="NAME", help="a test's name, or a glob (default: every test)")
    add_suite_flag(parser)
    add("--frequency", help="only what runs this often, such as nightly; or any-smoke")
    add("--team", action="append", default=[], help="only this team's tests; repeatable")
    add("--group", action="append", default=[], help="only this group's tests; repeatable")
    add(
        "--filter",
        action="append",
        default=[],
        metavar="ATTRIBUTE:REGEX",
        help="only where the whole value matches, as in run/script:.*torch.*; repeatable",
    )
    add("--smoke-test", action="store_true", help="the tests' smoke forms")


def has_suite(options: argparse.Namespace) -> bool:
    return bool(options.suite) or os.path.lexists(DEFAULT_SUITE)


def suite_files(options: argparse.Namespace) -> list[Path]:
    if not has_suite(options):
        raise Refusal(
            f"there is no {DEFAULT_SUITE} here; name a suite with --suite FILE", BAD_SUITE
        )
    return options.suite or [DEFAULT_SUITE]


def selected_tests(
    options: argparse.Namespace, *, prefer_smoke: bool = False
) -> tuple[Suite, list[Test]]:
    suite = load_suite(suite_files(options))
    for fault in suite.tolerated:
        print(f"job-wrapper: warning: {fault}", file=sys.stderr)
    tests = select(
        suite.tests,
        options.names,
        frequency=options.frequency,
        teams=options.team,
        groups=options.group,
        filters=options.filter,
        smoke=options.smoke_test,
        prefer_smoke=prefer_smoke,
    )
    return suite, tests
