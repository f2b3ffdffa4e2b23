"""job-wrapper attach"""

from job_wrapper.cli.arguments import Parser
from job_wrapper.record.verdict import Code
from job_wrapper.reporting.diagnosis import TestReport
from job_wrapper.reporting.display import LogGroups, Screen, warn
from job_wrapper.reporting.reporters import OneAtATime, print_report
from job_wrapper.runner.attach import attach, find_run, recorded_test
from job_wrapper.runner.request import TestResult
from job_wrapper.store.local import line_of
from job_wrapper.wrapper.process.endings import exit_code


def main(arguments: list[str]) -> int:
    parser = Parser(
        "attach", "attach last", "attach s3://bucket/ci/NAME/RUN_ID", usage_code=Code.COMMAND_LINE
    )
    parser.add_live_run_arguments()
    parser.add_json_flag()
    options = parser.parse_args(arguments)

    folder = find_run(options.run, options.address, trusts_record=options.trust_record)
    screen = Screen(LogGroups(), as_json=options.json)
    try:
        record = attach(folder, OneAtATime(screen))
    except KeyboardInterrupt:
        warn(f"the run goes on; to stop it: job-wrapper cancel {folder.run_id}")
        raise
    if record.stored_verdict and (test := recorded_test(record)):
        print_report(screen, [TestReport.of(TestResult(test, record.name, [record]))])
        code = record.verdict.exit_code
    else:
        if options.json:
            screen.stdout.say(line_of(record).to_json().encode())
        code = exit_code(record.summary, record.context.limits.timeout_is_a_pass)
    screen.finish([line_of(record).to_line()])
    return code
