"""What `test` and `rerun` share: their flags, and running their requests."""

import argparse
import json
from collections.abc import Callable

from job_wrapper.backends import Fault
from job_wrapper.cli import arguments as types
from job_wrapper.cli.arguments import Parser
from job_wrapper.errors import Refusal
from job_wrapper.record.verdict import Code
from job_wrapper.reporting.display import Screen, log_groups, warn
from job_wrapper.reporting.reporters import choose_reporter
from job_wrapper.runner import placement
from job_wrapper.runner.definitions import masker_for
from job_wrapper.runner.request import RunRequest, Settings
from job_wrapper.runner.run_suite import as_one_invocation, run_suite
from job_wrapper.runner.stages.requests import render_request
from job_wrapper.units import parse_duration


def add_placement_flags(add: Callable[..., object]) -> None:
    add("--address", help="the back end's address, where it has one")
    add(
        "--image",
        type=types.not_empty,
        metavar="TEMPLATE",
        help="each test's image, such as 'example.com/ray:{{commit[:6]}}-{{type}}'; "
        "`none` runs a `byod` test on whatever the back end has",
    )
    add(
        "--image-repository",
        metavar="TEMPLATE",
        help="where to push what `byod` builds on an image (default: that image's repository)",
    )


def add_running_flags(parser: Parser) -> None:
    add = parser.add_argument_group("where and how").add_argument
    add("--backend", help="where to run (default: the test's `backend`, or local)")
    add_placement_flags(add)
    add("--jobs", "-j", type=types.count, default=1, metavar="N", help="how many tests at once")
    add(
        "--timeout",
        type=types.checked(parse_duration),
        metavar="DURATION",
        help="in place of the test's",
    )
    add(
        "--start-timeout",
        type=types.positive_duration,
        default=Settings.start_timeout,
        metavar="DURATION",
        help="how long a remote job may take to start (default: 30m)",
    )
    add("--retries", type=types.count, metavar="N", help="in place of the test's `num_retries`")
    add(
        "--retry-delay",
        type=types.duration,
        default=Settings.retry_delay,
        metavar="DURATION",
        help="the longest first wait after a platform's fault; it doubles (default: 5s)",
    )
    add("--force", action="store_true", help="run even a stage that could be reused")
    add("--dry-run", action="store_true", help="print each request, and send none")

    add = parser.add_argument_group("the record").add_argument
    add("--upload", type=types.prefix_uri, metavar="URI", help="mirror each run to URI/NAME/ID/")
    types.add_upload_timeout(add, "the limit for each run's uploads")
    types.add_require_upload(add)
    add("--junit", metavar="FILE", help="write the verdicts as JUnit XML")
    add("--summary-file", metavar="FILE", help="append each summary to it as one JSON line")
    parser.add_json_flag()


def settings_from(options: argparse.Namespace) -> Settings:
    if options.jobs < 1:
        raise Refusal("--jobs must be at least 1", Code.COMMAND_LINE)
    if options.junit:
        options.junit = types.writable_file(options.junit, "--junit", Code.COMMAND_LINE)
    if path := options.summary_file:
        options.summary_file = types.writable_file(path, "--summary-file", Code.COMMAND_LINE)
    return types.from_flags(Settings, options)


def run_requests(requests: list[RunRequest], options: argparse.Namespace) -> int:
    requests = as_one_invocation(requests, options.timeout)
    if options.dry_run:
        pairs = zip(requests, placement.commits_of(requests), strict=True)
        return max(_print_request(*pair, as_json=options.json) for pair in pairs)
    requests = placement.all_ready(requests)
    screen = Screen(log_groups(), as_json=options.json)
    reporter = choose_reporter(screen, options.junit, len(requests), options.jobs)
    return run_suite(requests, reporter, options.jobs)


def _print_request(request: RunRequest, commit: str | None, *, as_json: bool) -> int:
    """A test that would be refused is printed only if it has an --image to show."""
    masker, rendered, code = masker_for(request.test), None, 0
    try:
        request = placement.with_image(request, commit)
        rendered = render_request(request)
        placement.check(request)
    except (Refusal, Fault) as trouble:
        warn(masker.mask_text(f"{request.test.name}: {trouble}"))
        code = Code.CONFIGURATION
    if (image := request.test.image) or not code:
        shown = {"name": request.test.name, "backend": request.backend}
        shown |= {"image": image} if image else {}
        masked = masker.mask_values({**shown, "request": rendered})
        print(json.dumps(masked, indent=None if as_json else 2))
    return code
