"""job-wrapper report"""

import argparse
import time
from pathlib import Path

from job_wrapper.cli import arguments as types
from job_wrapper.cli.arguments import Parser
from job_wrapper.cli.selection import add_suite_flag, has_suite, suite_files
from job_wrapper.errors import Refusal
from job_wrapper.record.files import overwrite
from job_wrapper.record.home import home
from job_wrapper.record.text import printable
from job_wrapper.reporting.display import warn
from job_wrapper.store.remote import is_uri
from job_wrapper.suite import load_suite, select
from job_wrapper.units import format_size
from job_wrapper.web.report import build_report
from job_wrapper.web.source import DataSource


def main(arguments: list[str]) -> int:
    parser = Parser("report", "report", "report s3://bucket/ci --output nightly.html")
    add_source_arguments(parser)
    parser.add_argument(
        "--output", "-o", default="report.html", metavar="FILE", help="(default: report.html)"
    )
    options = parser.parse_args(arguments)

    source = source_from(options)
    path = types.writable_file(options.output, "--output")
    try:
        source.of_bucket.faults, code = source.read_bucket(), 0
        source.of_bucket.read_at = time.time()
    except Refusal as refusal:
        source.of_bucket.faults, code = [str(refusal)], refusal.exit_code
    for fault in source.of_bucket.faults:
        warn(printable(fault))
    source.read_folder()
    report = build_report(source)
    try:
        overwrite(Path(path), report)
    except OSError as error:
        raise Refusal(f"could not write {path}: {error.strerror}") from None
    warn(f"wrote {path} ({format_size(len(report))})")
    return code


def add_source_arguments(parser: Parser) -> None:
    parser.add_argument(
        "source",
        nargs="?",
        default="",
        type=types.checked(_source),
        metavar="SOURCE",
        help="a state folder, or the URI that runs are uploaded to (default: this state folder)",
    )
    add_suite_flag(parser)
    parser.add_argument(
        "--filter",
        action="append",
        default=[],
        metavar="ATTRIBUTE:REGEX",
        help="the tests that a release needs, as in 'frequency:nightly|weekly'; repeatable",
    )
    parser.add_max_age_flag()


def source_from(options: argparse.Namespace) -> DataSource:
    """Return the source, with the suite that `release` would take if there is one."""
    source: DataSource = options.source
    if has_suite(options) or options.filter or options.max_age:
        source.suite = load_suite(suite_files(options))
        select(source.suite.tests, filters=options.filter)  # It refuses a bad filter.
    source.suite_flags = [f"--suite={path}" for path in options.suite]
    source.filters, source.max_age = options.filter, options.max_age
    return source


def _source(text: str) -> DataSource:
    if not text or is_uri(text):
        return DataSource(home(), types.prefix_uri(text))
    if not (folder := Path(text).absolute()).is_dir():
        raise ValueError(f"there is no folder {text}")
    if not (folder / "runs").is_dir():
        raise ValueError(
            f"{text} is not a state folder, as it has no runs/; "
            f"if runs are uploaded there, write file://{folder}"
        )
    return DataSource(folder, None)
