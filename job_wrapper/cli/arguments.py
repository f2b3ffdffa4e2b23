"""What the commands' parsers share."""

import argparse
import functools
import inspect
import os
from collections.abc import Callable
from typing import Any, ClassVar, NoReturn, TypeVar
from urllib.parse import unquote

from job_wrapper.cli import COMMANDS
from job_wrapper.errors import USAGE, Refusal
from job_wrapper.units import as_limit, parse_duration, parse_size
from job_wrapper.wrapper.plan import Plan
from uploaders import parse_uri

Value = TypeVar("Value")

RUN_HELP = "a run's id, a unique start of one, `last`, or a run's URI in a store"


class Parser(argparse.ArgumentParser):
    """Refuses with one line, where argparse would print the whole usage first."""

    # Shell completion gets hold of a command's parser through this, and does not return.
    intercept: ClassVar[Callable[["Parser"], None] | None] = None

    def __init__(
        self, command: str, *examples: str, usage_code: int = USAGE, notes: str = ""
    ) -> None:
        """`notes` are the rules that few readers need, and that the manual leaves to --help."""
        listed = "".join(f"\n  job-wrapper {example}" for example in examples)
        super().__init__(
            prog=f"job-wrapper {command}",
            description=f"{COMMANDS[command][0].upper()}{COMMANDS[command][1:]}.",
            epilog=f"{notes}\nexamples:{listed}".lstrip(),
            formatter_class=argparse.RawDescriptionHelpFormatter,
        )
        self._usage_code = usage_code

    def parse_known_args(self, *args: Any, **options: Any) -> Any:
        if Parser.intercept:
            Parser.intercept(self)
        return super().parse_known_args(*args, **options)

    def parse_known_intermixed_args(self, *args: Any, **options: Any) -> Any:
        if Parser.intercept:
            Parser.intercept(self)
        return super().parse_known_intermixed_args(*args, **options)

    def add_json_flag(self) -> None:
        self.add_argument("--json", action="store_true", help="print one JSON object a line")

    def add_live_run_arguments(self) -> None:
        """Add the arguments that name a run which may still be under way."""
        self.add_argument(
            "run", metavar="RUN", help="a run's id, a unique start of one, `last`, or its URI"
        )
        add = self.add_argument_group("for a run's URI").add_argument
        add("--address", help="the back end's address, as `test` takes it")
        add(
            "--trust-record",
            action="store_true",
            help="send your credentials to whatever address the stored record names",
        )

    def add_store_flag(self) -> None:
        purpose = "the store that holds the shared history; it is read first"
        self.add_argument("--upload", type=prefix_uri, metavar="URI", help=purpose)

    def add_branch_flag(self) -> None:
        self.add_argument("--branch", help="that branch's history (default: the default branch's)")

    def add_max_age_flag(self) -> None:
        self.add_argument(
            "--max-age",
            type=days_or_hours,
            metavar="DURATION",
            help="let an ancestor's result this recent stand, "
            "for a test that does not run every day",
        )

    def error(self, message: str) -> NoReturn:
        raise Refusal(f"{message} (see `{self.prog} --help`)", self._usage_code)


def checked(parse: Callable[[str], Value]) -> Callable[[str], Value]:
    """Have argparse show the parser's own message instead of "invalid value"."""

    @functools.wraps(parse)
    def convert(text: str) -> Value:
        try:
            return parse(text)
        except ValueError as error:
            raise argparse.ArgumentTypeError(str(error)) from None

    return convert


@checked
def limit(text: str) -> float | None:
    return as_limit(parse_duration(text))


@checked
def duration(text: str) -> float:
    if (seconds := parse_duration(text)) != 0 and not as_limit(seconds):
        raise ValueError(f"{text!r} must be finite and not negative")
    return seconds


@checked
def positive_duration(text: str) -> float:
    if not (seconds := as_limit(parse_duration(text))):
        raise ValueError(f"{text!r} must be finite and more than zero")
    return seconds


@checked
def days_or_hours(text: str) -> float:
    """Whoever writes `7` here means days, and elsewhere a bare number is seconds."""
    if not text.strip()[-1:].isalpha():
        raise ValueError(f"{text[:64]!r} needs a unit, as in 7d or 12h")
    return positive_duration(text)


@checked
def count(text: str) -> int:
    if not (text.isascii() and text.isdigit()):
        raise ValueError(f"{text!r} is not a whole number")
    return int(text)


@checked
def not_empty(text: str) -> str:
    """An unset variable on a command line would otherwise pass for a value."""
    if not text.strip():
        raise ValueError("it is empty")
    return text


def size_of_at_least(least: str) -> Callable[[str], int]:
    def size(text: str) -> int:
        if (parsed := parse_size(text)) < parse_size(least):
            raise ValueError(f"{text!r} is less than {least}; a bare number means bytes")
        return parsed

    return checked(size)


@checked
def prefix_uri(text: str) -> str | None:
    """Empty means none, as when a pipeline passes a variable that is not set."""
    if text:
        parse_uri(text := _unescaped(text))
    return text.removesuffix("/") + "/" if text else None


@checked
def object_uri(text: str) -> str | None:
    if text and (not parse_uri(text := _unescaped(text)).key or text.endswith("/")):
        raise ValueError(f"{text!r} names a folder; add the file's name")
    return text or None


def _unescaped(uri: str) -> str:
    """Programs that make file URIs write a space as %20. A bucket's keys are always literal."""
    path = uri.removeprefix("file://")
    if path == uri or "%" not in path:
        return uri
    # A folder that really has such a name wins.
    first_escaped = path[: path.index("%")] + path[path.index("%") :].split("/")[0]
    return uri if os.path.exists(first_escaped) else unquote(uri)


def add_upload_timeout(add_argument: Callable[..., object], purpose: str) -> None:
    add_argument(
        "--upload-timeout",
        type=positive_duration,
        default=Plan.upload_timeout,
        metavar="DURATION",
        help=f"{purpose} (default: 5m)",
    )


def add_require_upload(add_argument: Callable[..., object]) -> None:
    purpose = "do not start if the store cannot be written; exit 75 if an upload fails"
    add_argument("--require-upload", action="store_true", help=purpose)


def writable_file(path: str, flag: str, exit_code: int = USAGE) -> str:
    """The absolute path of a file that we will write at the end, so that we fail at the start."""
    path = os.path.abspath(path)
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
    except OSError as error:
        message = f"{flag}: cannot create the folder of {path}: {error.strerror}"
        raise Refusal(message, exit_code) from None
    if os.path.isdir(path):
        raise Refusal(f"{flag}: {path} is a folder", exit_code)
    if not os.access(path if os.path.exists(path) else os.path.dirname(path), os.W_OK):
        raise Refusal(f"{flag}: {path} cannot be written", exit_code)
    return path


def from_flags(kind: Callable[..., Value], options: argparse.Namespace, **others: Any) -> Value:
    """Make a dataclass. Each field comes from `others`, or else from the flag of its name."""
    fields = inspect.signature(kind).parameters
    flags = {name: value for name, value in vars(options).items() if name in fields}
    return kind(**flags | others)
