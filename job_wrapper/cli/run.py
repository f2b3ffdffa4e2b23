"""job-wrapper run"""

import argparse
import gc
import os
import re
import stat
from typing import NoReturn

from job_wrapper.cli import arguments as types
from job_wrapper.cli.arguments import Parser
from job_wrapper.errors import Refusal
from job_wrapper.record.case import check_case_pattern
from job_wrapper.record.summary import OUTPUT_FILE
from job_wrapper.store.delivery import Destinations
from job_wrapper.wrapper.plan import DEFAULT_TIMEOUT, Plan, Step
from job_wrapper.wrapper.process.signals import Signals

MOST_PREPARE_COMMANDS = 100
_RAYS_OBJECTS = ("results", "metrics", "output")

_NOTES = """
Sizes read 512MiB (powers of 1024) or 2G (powers of 1000). A bad flag exits 2 before
anything starts. The workload gets PYTHONUNBUFFERED=1, $TEST_OUTPUT_JSON and
$METRICS_OUTPUT_JSON, unless you have set them.

The trace leaves out the insides of functions, subshells, sourced files and eval. It ends
at `set +x`, `set -x` or a DEBUG trap of yours, or after 2,000 commands in about a second,
so that a tight loop keeps its speed. It does not count as output for --idle-timeout, and
JSON logs leave it out. It is tested with bash 4.4 and 5.2, but not the 3.2 of macOS.

Standard input reaches the workload unless it is a terminal. It is not recorded, so a
rerun has none. Prepare commands and a suite's tests read from /dev/null. With a terminal,
pagers are turned off, and a prompt on /dev/tty fails instead of waiting.

SIGTERM, SIGINT, SIGQUIT and, except under nohup, SIGHUP cancel the run. With a grace of
over 5s the record is also uploaded before the wait, in case a CI agent kills us sooner.
Ctrl-Z pauses the workload and its clock. What a prepare command starts lives until the
run ends. A pass that used over 85% of its time limit gets a warning.

The memory limit is sampled up to ten times a second, so a faster spike can pass it, and
it allows no grace. On Linux it counts anonymous and shared memory, but not mapped files.
On macOS it counts all resident memory.

A slow reader of our output slows the workload, as with any pipe. If it stops for a second,
the workload goes on: up to 256 MiB waits on disk, and the rest is only in the log. Output
that alternates quickly between standard output and error may be regrouped in the log.

A case pattern sees the first and last 1,000 characters of a long line. A group named
`metrics` is read as a mapping. A pattern that takes over 0.1s on a line is dropped.
"""


def main(arguments: list[str]) -> NoReturn:
    signals = Signals()
    plan = _plan(_options(arguments))
    # This import is slow, so it waits until a cancel is handled and the arguments are good.
    from job_wrapper.wrapper import job

    gc.freeze()
    gc.enable()
    # A thread may be stuck writing to a reader that has stopped, so do not wait for any.
    os._exit(job.run(plan, signals))


def _options(arguments: list[str]) -> argparse.Namespace:
    parser = _parser()
    _, extra = parser.parse_known_args(arguments, options := argparse.Namespace())
    if extra:
        is_flag = extra[0].startswith("--")
        hint = "" if is_flag else "; put the whole command in quotes, as in 'python x.py'"
        hint += ", and likewise the glob of --results" if hint and options.results else ""
        parser.error(f"unrecognized arguments: {' '.join(extra)}{hint}")
    return options


def _parser() -> Parser:
    parser = Parser(
        "run",
        "run 'python benchmark.py' --timeout 30m --name reads --upload s3://bucket/ci",
        "run './soak.sh' --timeout 24h --test-no-raise-on-timeout --idle-timeout 10m",
        notes=_NOTES,
    )
    parser.usage = "%(prog)s 'COMMAND' [options]"
    parser.add_argument("command", metavar="COMMAND", help="shell text, for bash -e -o pipefail")
    parser.add_argument("--name", help="the test's name (default: the script's)")
    parser.add_argument(
        "--tty",
        action="store_true",
        help="give it a terminal, so that it does not buffer its output",
    )

    add = parser.add_argument_group("limits (durations: 90, 90s, 30m, 1h30m)").add_argument
    add(
        *("--timeout", "--test-workload-timeout"),
        type=types.limit,
        default=DEFAULT_TIMEOUT,
        metavar="DURATION",
        help="the workload's time limit; 0 or less for none (default: 1h)",
    )
    add("--test-no-raise-on-timeout", action="store_true", help="exit 0 if it runs until --timeout")
    add(
        "--grace",
        type=types.duration,
        default=Plan.grace,
        metavar="DURATION",
        help="time between SIGTERM and SIGKILL, in a cancel too (default: 5s)",
    )
    add(
        "--idle-timeout",
        type=types.limit,
        metavar="DURATION",
        help="stop a workload that prints nothing for this long",
    )
    add(
        "--memory-limit",
        type=types.size_of_at_least("1MB"),
        metavar="SIZE",
        help="kill the run's processes if together they use more, such as 512MiB or 2G",
    )

    add = parser.add_argument_group("before the workload").add_argument
    add("--prepare-commands", nargs="*", default=[], metavar="COMMAND", help="run in order")
    add(
        "--prepare-commands-timeouts",
        nargs="*",
        type=types.limit,
        default=[],
        metavar="DURATION",
        help="one for each prepare command (default: 1h each)",
    )

    add = parser.add_argument_group("the record").add_argument
    add(
        "--results",
        action="append",
        default=[],
        type=types.not_empty,
        metavar="GLOB",
        help="files that a benchmark tool writes, to keep and read; quote it; repeatable",
    )
    add("--artifact-path", metavar="PATH", help="a file or folder to keep with the record")
    add("--summary-file", metavar="FILE", help="append the summary to it as one JSON line")
    add("--log-format", choices=["text", "json"], default="text", help="of our own messages")
    add(
        "--log-limit",
        type=types.size_of_at_least("1kB"),
        default=Plan.log_limit,
        metavar="SIZE",
        help="past this, the saved log keeps its head and tail (default: 1GiB)",
    )
    add(
        "--secret",
        action="append",
        default=[],
        metavar="VARIABLE",
        help="mask this variable's value too; repeatable",
    )
    for flag, purpose in {
        "--case-start": "a line that starts a case, with a group (?P<name>...)",
        "--case-result": "a line that ends one; its other named groups become metrics",
    }.items():
        pattern = types.checked(check_case_pattern)
        add(flag, action="append", default=[], type=pattern, metavar="REGEX", help=purpose)

    add = parser.add_argument_group("delivery (file://, s3:// or gs://)").add_argument
    add("--upload", type=types.prefix_uri, metavar="URI", help="mirror the run to URI/NAME/ID/")
    types.add_upload_timeout(add, "the limit for all uploads together")
    types.add_require_upload(add)
    for kind in _RAYS_OBJECTS:
        purpose = f"the object to write the {kind} file to"
        add(f"--{kind}-cloud-storage-uri", type=types.object_uri, metavar="URI", help=purpose)
    add(
        "--upload-cloud-storage-uri",
        type=types.prefix_uri,
        metavar="URI",
        help="write the artifact to URI/$USER_GENERATED_ARTIFACT",
    )
    return parser


def _plan(options: argparse.Namespace) -> Plan:
    if not options.command.strip():
        raise Refusal("the command is empty")
    try:
        here = os.getcwd()
    except FileNotFoundError:
        raise Refusal("the working directory no longer exists") from None
    destinations = _destinations(options)
    if options.require_upload and not destinations:
        raise Refusal("--require-upload needs somewhere to upload to, such as --upload URI")
    return Plan(
        name=options.name or _default_name(options.command),
        workload=Step(options.command, options.timeout),
        prepare=_prepare_steps(options.prepare_commands, options.prepare_commands_timeouts),
        timeout_is_a_pass=options.test_no_raise_on_timeout,
        grace=options.grace,
        tty=options.tty,
        passes_input=_is_given_input(),
        idle_timeout=options.idle_timeout,
        memory_limit=options.memory_limit,
        log_limit=options.log_limit,
        log_format=options.log_format,
        secret_variables=tuple(options.secret),
        case_start_patterns=tuple(options.case_start),
        case_result_patterns=tuple(options.case_result),
        artifact_path=os.path.join(here, options.artifact_path) if options.artifact_path else None,
        results=tuple(options.results),
        destinations=destinations,
        upload_timeout=options.upload_timeout,
        require_upload=options.require_upload,
        output_file=os.path.join(here, OUTPUT_FILE),
        summary_file=options.summary_file
        and types.writable_file(options.summary_file, "--summary-file"),
    )


def _is_given_input() -> bool:
    """A terminal is not passed on: a workload that prompted would wait until its timeout."""
    mode = os.fstat(0).st_mode
    # Node and ssh use a socket where a shell would use a pipe.
    return stat.S_ISREG(mode) or stat.S_ISFIFO(mode) or stat.S_ISSOCK(mode)


def _prepare_steps(commands: list[str], limits: list[float | None]) -> tuple[Step, ...]:
    if len(commands) > MOST_PREPARE_COMMANDS:
        raise Refusal(f"there are more than {MOST_PREPARE_COMMANDS} prepare commands")
    if limits and len(limits) != len(commands):
        raise Refusal(
            f"--prepare-commands has {len(commands)} values and --prepare-commands-timeouts has "
            f"{len(limits)}; give one timeout for each command, or none"
        )
    return tuple(map(Step, commands, limits or [DEFAULT_TIMEOUT] * len(commands)))


def _destinations(options: argparse.Namespace) -> Destinations:
    prefix, name = options.upload_cloud_storage_uri, os.environ.get("USER_GENERATED_ARTIFACT")
    objects = [getattr(options, f"{kind}_cloud_storage_uri") for kind in _RAYS_OBJECTS]
    if shared := next((uri for uri in objects if uri and objects.count(uri) > 1), None):
        raise Refusal(f"two files are to be written to {shared}; give each a URI of its own")
    return Destinations(
        root=options.upload,
        results=options.results_cloud_storage_uri,
        metrics=options.metrics_cloud_storage_uri,
        summary=options.output_cloud_storage_uri,
        artifact=prefix + name if prefix and name and options.artifact_path else None,
    )


def _default_name(command: str) -> str:
    """`python -u bench/reads.py --big` is called `reads`, and `make bench` is called `make`."""
    words = [word for word in command.split()[:50] if "=" not in word]
    names = [name for word in words if re.fullmatch(r"[\w.-]+", name := os.path.basename(word))]
    scripts = [name[:-3] for name in names if name.endswith((".py", ".sh"))]
    return next(filter(None, scripts + names), "job")
