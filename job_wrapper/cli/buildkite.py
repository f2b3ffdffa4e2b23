"""job-wrapper buildkite"""

import argparse
import shlex
import sys
from pathlib import Path

from job_wrapper.ci import agent
from job_wrapper.ci.steps import StepOptions, build_uploads
from job_wrapper.ci.template import read_template
from job_wrapper.ci.uploads import (
    JOBS_PER_BUILD,
    JOBS_PER_UPLOAD,
    count_jobs,
    serialize,
    write_files,
)
from job_wrapper.cli.arguments import Parser, checked, count, days_or_hours, from_flags, prefix_uri
from job_wrapper.cli.selection import add_selection_flags, selected_tests
from job_wrapper.errors import Refusal
from job_wrapper.masking.masker import Masker
from job_wrapper.runner.retry import most_retries
from job_wrapper.runner.shared_history import jailed_tests
from job_wrapper.suite.faults import BAD_SELECTION
from job_wrapper.suite.selection import as_argument
from job_wrapper.units import format_duration

_MOST_RETRIES = 10  # Buildkite's limit
_MOST_RUNS = 1000


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    masker = Masker.for_arguments(arguments)

    def warn(message: str) -> None:
        print(f"job-wrapper: warning: {masker.mask_text(message)}", file=sys.stderr)

    for name in ("address", "upload", "image"):
        if (value := vars(options)[name]) and masker.mask_text(value) != value:
            message = f"--{name} holds a secret, which every step would show"
            raise Refusal(f"{message}; give it to the agents in a variable", BAD_SELECTION)
    for name in agent.ignored_settings():
        warn(f"{name} has no effect; the steps test the build's own checkout")
    options.frequency = options.frequency or agent.frequency()
    if not (options.names or options.filter):
        options.filter = agent.filters()
    suite, tests = selected_tests(options, prefer_smoke=agent.prefer_smoke())
    if not options.include_jailed:
        jailed = jailed_tests((test.name for test in tests), options.upload, warn)
        for name in sorted(jailed):
            warn(f"{name} is jailed, and gets no step with --no-include-jailed")
        tests = [test for test in tests if test.name not in jailed]
    if options.release and (smoke := [test.name for test in tests if test.is_smoke]):
        warn(
            f"{len(smoke)} test(s), such as {smoke[0]}, run only in their smoke form, and the "
            "release needs a full result of each; --max-age lets an earlier one stand"
        )

    uploads = build_uploads(suite, tests, _step_options(options), warn)
    if (jobs := count_jobs(uploads)) > JOBS_PER_BUILD:
        warn(f"{jobs:,} jobs are more than the {JOBS_PER_BUILD:,} that a build takes by default")
    documents = (serialize(upload, as_json=options.json) for upload in uploads)
    if options.submit:
        for number, document in enumerate(documents, 1):
            agent.upload(document)
            print(f"Uploaded part {number} of {len(uploads)}.", file=sys.stderr)
    elif options.output_dir:
        write_files(list(documents), options.output_dir, "json" if options.json else "yml")
    elif len(uploads) == 1:
        sys.stdout.buffer.write(next(documents))
    else:
        raise Refusal(
            f"{jobs:,} jobs are more than the {JOBS_PER_UPLOAD} that one upload takes. This sends "
            f"them in {len(uploads)} uploads, with no pipe (--output-dir DIR writes them instead):"
            f"\n  job-wrapper buildkite {shlex.join(['--submit', *arguments])}",
            BAD_SELECTION,
        )
    return 0


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "buildkite",
        "buildkite --frequency nightly | buildkite-agent pipeline upload",
        "buildkite --template .buildkite/step.yml --upload s3://bucket/ci --release --submit",
        usage_code=BAD_SELECTION,
    )
    add_selection_flags(parser)
    add = parser.add_argument
    add("--template", type=Path, metavar="FILE", help="keys for every step, such as plugins")
    add("--backend", help="passed on to each step's `job-wrapper test`")
    add("--address", help="passed on likewise")
    add("--upload", type=prefix_uri, metavar="URI", help="passed on likewise")
    add("--require-upload", action="store_true", help="passed on likewise")
    add("--image", metavar="TEMPLATE", help="passed on likewise")
    add("--retries", type=count, metavar="N", help="in place of each test's run.num_retries")
    add("--run-per-test", type=count, default=1, metavar="N", help="at least N steps a test")
    add("--queue", help="the agents' queue")
    add(
        "--priority",
        type=checked(agent.parse_priority),
        help=f"a number, or one of {', '.join(agent.PRIORITIES)}",
    )
    add(
        "--include-jailed",
        action=argparse.BooleanOptionalAction,
        default=True,
        help="whether a jailed test keeps its step, as it does unless told otherwise",
    )
    add("--release", action="store_true", help="end with `job-wrapper release`; needs --upload")
    add("--max-age", type=days_or_hours, metavar="DURATION", help="passed on to that `release`")
    add("--since", metavar="REF", help="passed on likewise")
    add("--no-concurrency-limit", action="store_true", help="leave out the concurrency groups")
    add("--json", action="store_true", help="JSON on one line, in place of YAML")
    add = parser.add_mutually_exclusive_group().add_argument
    add("--submit", action="store_true", help="upload with buildkite-agent, in parts if need be")
    add("--output-dir", type=Path, metavar="DIR", help="write a file for each upload")
    options = parser.parse_intermixed_args(arguments)
    if (options.retries or 0) > _MOST_RETRIES:
        parser.error(f"--retries: Buildkite allows at most {_MOST_RETRIES}")
    if not 1 <= options.run_per_test <= _MOST_RUNS:
        parser.error(f"--run-per-test must be from 1 to {_MOST_RUNS}")
    if options.release and not options.upload:
        parser.error("--release needs --upload, since steps share their results through a store")
    if options.require_upload and not options.upload:
        parser.error("--require-upload needs --upload")
    if options.release and options.smoke_test:
        parser.error("--release needs full results, which --smoke-test does not give")
    if (options.max_age or options.since) and not options.release:
        parser.error("--max-age and --since go with --release")
    if options.submit and not agent.is_available():
        parser.error("--submit works only in a Buildkite job, with buildkite-agent on PATH")
    return options


def _step_options(options: argparse.Namespace) -> StepOptions:
    return from_flags(
        StepOptions,
        options,
        template=read_template(options.template) if options.template else {},
        most_retries=most_retries(),
        priority=agent.priority() if options.priority is None else options.priority,
        queue=options.queue or agent.queue(),
        limit_concurrency=not (options.no_concurrency_limit or agent.no_concurrency_limit()),
        release=_release_arguments(options) if options.release else None,
    )


def _release_arguments(options: argparse.Namespace) -> list[str]:
    """`release` gets the selection and not its tests, so a test without a step is missing."""
    given = {
        "frequency": [options.frequency],
        "team": options.team,
        "group": options.group,
        "filter": options.filter,
        "max-age": [options.max_age and format_duration(options.max_age)],
        "since": [options.since],
    }
    flags = [f"--{name}={value}" for name, values in given.items() for value in values if value]
    return ["HEAD", *map(as_argument, options.names), *flags]
