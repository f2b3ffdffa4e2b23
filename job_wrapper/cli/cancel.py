"""job-wrapper cancel"""

from job_wrapper.cli.arguments import Parser
from job_wrapper.record.verdict import Code
from job_wrapper.runner.attach import attach, cancel, find_run
from job_wrapper.runner.session import Reporter
from job_wrapper.store.local import line_of, load
from job_wrapper.store.remote import is_uri


def main(arguments: list[str]) -> int:
    parser = Parser(
        "cancel", "cancel last", "cancel s3://bucket/ci/NAME/RUN_ID", usage_code=Code.COMMAND_LINE
    )
    parser.add_live_run_arguments()
    parser.add_argument("--no-wait", action="store_true", help="return once the stop is requested")
    parser.add_json_flag()
    options = parser.parse_args(arguments)

    folder = find_run(options.run, options.address, trusts_record=options.trust_record)
    was_under_way = cancel(folder, options.run if is_uri(options.run) else None)
    if was_under_way and not options.no_wait:
        attach(folder, Reporter())
    summary = line_of(load(folder))
    if options.json:
        print(summary.to_json())
    elif summary.outcome is None:
        print(f"{summary.run_id} has been asked to stop.")
    else:
        tense = "is" if was_under_way else "was already"
        print(f"{summary.run_id} {tense} over: {summary.outcome.value}.")
    return 0
