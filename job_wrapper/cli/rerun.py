"""job-wrapper rerun"""

import argparse
from dataclasses import replace
from pathlib import Path

from job_wrapper.cli.arguments import RUN_HELP, Parser
from job_wrapper.cli.display import warn
from job_wrapper.cli.running import add_running_flags, carry_out, settings_from
from job_wrapper.errors import Refusal
from job_wrapper.record.folder import CONTEXT, STAGES
from job_wrapper.record.verdict import Code
from job_wrapper.runner.orders import Order, Settings
from job_wrapper.runner.reruns import Original, read_original, unpassed_beside
from job_wrapper.wrapper.stored import find_local, is_uri, open_run


def main(arguments: list[str]) -> int:
    parser = Parser(
        "rerun",
        "rerun last --timeout 2h",
        "rerun s3://bucket/ci/many_actors/RUN_ID --backend local",
        "rerun last --from deploy",
        "rerun --failed --jobs 4",
        usage_code=Code.COMMAND_LINE,
    )
    parser.add_argument("run", nargs="?", metavar="RUN", help=RUN_HELP)
    parser.add_argument(
        "--failed",
        action="store_true",
        help="repeat what failed or never started in RUN's command (default: the last command)",
    )
    parser.add_argument(
        "--suite-folder", type=Path, metavar="FOLDER", help="where the suite's files are here"
    )
    parser.add_argument(
        "--from", dest="start", metavar="STAGE", help="resume a staged test at this stage"
    )
    add_running_flags(parser)
    options = parser.parse_args(arguments)

    if options.failed and options.start is not None:
        parser.error("--from needs one RUN, and not --failed")
    settings = settings_from(options)
    if not (originals := _originals(options)):
        warn("no test failed in that command, so there is nothing to repeat")
        return 0
    for notice in {original.commit_notice() for original in originals}:
        if notice:
            warn(notice)
    return carry_out([_order(each, settings, options.start) for each in originals], options)


def _originals(options: argparse.Namespace) -> list[Original]:
    if options.failed:
        if options.run and is_uri(options.run):
            raise Refusal(
                "--failed needs the runs on this machine; fetch them first", Code.COMMAND_LINE
            )
        beside = find_local(options.run) if options.run else None
        return unpassed_beside(beside, options.suite_folder, warn)
    if not options.run:
        raise Refusal("name a RUN, such as `last`, or give --failed", Code.COMMAND_LINE)
    with open_run(options.run, (CONTEXT, STAGES).__contains__) as (folder, summary):
        return [read_original(folder, summary, options.suite_folder)]


def _order(original: Original, given: Settings, start: str | None) -> Order:
    same_backend = given.backend in (None, original.backend)
    settings = replace(
        given,
        backend=given.backend or original.backend,
        address=given.address or (original.address if same_backend else None),
        upload=given.upload or original.upload,
    )
    resumption = None if start is None else original.resumption(start)
    return Order(original.test, settings, original.run_id, resumption)
