"""job-wrapper ab"""

import argparse
import sys
from dataclasses import replace
from pathlib import Path

from job_wrapper.cli import arguments as types
from job_wrapper.cli.arguments import Parser
from job_wrapper.cli.bisect import add_test_flags, chosen_test, get_ready
from job_wrapper.errors import Refusal
from job_wrapper.record.context import Purpose
from job_wrapper.record.files import overwrite
from job_wrapper.record.metric import parse_threshold
from job_wrapper.record.paired import PairedResult
from job_wrapper.record.run import RunRecord
from job_wrapper.record.text import printable
from job_wrapper.record.verdict import Code, Verdict
from job_wrapper.reporting.annotations import Style, post_markdown
from job_wrapper.reporting.diagnosis import diagnose
from job_wrapper.reporting.display import print_json, warn
from job_wrapper.reporting.paired import answer, as_markdown, as_text, choose_progress
from job_wrapper.runner.ab import AB, Question
from job_wrapper.runner.checkouts import Checkouts
from job_wrapper.runner.request import RunRequest, Settings
from job_wrapper.runner.session import Session
from job_wrapper.store.local import undelivered
from job_wrapper.suite import Test
from job_wrapper.suite.schema.test import DEFAULT_SUITE


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    test = _command_as_test(options) if options.command else chosen_test(options)
    test = test if options.timeout is None else test.with_timeout(options.timeout)
    settings = types.from_flags(Settings, options, purpose=Purpose.AB)
    question = types.from_flags(Question, options, metrics=options.metric)
    progress = choose_progress(options.budget)

    def report(record: RunRecord) -> None:
        progress.close()
        if ab.failed_run:
            print(printable(diagnose(ab.failed_run).as_text()), end="\n\n", file=sys.stderr)
        _report(record, options, checkouts.session)

    with Checkouts(RunRequest(test, settings)) as checkouts:
        ab = AB(checkouts, question, progress)
        get_ready(checkouts)
        try:
            return ab.run(report)
        finally:
            progress.close()


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "ab",
        "ab reads main",
        "ab reads v2.8.0 v2.9.0 --budget 30m --profile --markdown comment.md",
        "ab --command 'python parse.py big.json' main --together",
        usage_code=Code.COMMAND_LINE,
    )
    parser.usage = "%(prog)s {TEST | --command CMD} BASE [HEAD] [options]"
    add = parser.add_argument
    add(
        "words",
        nargs="*",
        metavar="TEST BASE [HEAD]",
        help="a test and two commits; without HEAD, the working tree as it is",
    )
    add(
        "--budget",
        type=types.positive_duration,
        default=Question.budget,
        metavar="DURATION",
        help="the most time for pairs, after `prepare` and one run of each side (default: 10m)",
    )
    add(
        "--threshold",
        type=types.checked(_threshold),
        metavar="SHARE",
        help="a smaller change is `same` (default: the metric's own, or 2%%)",
    )
    add("--metric", action="append", default=[], help="only this name or glob; repeatable")
    add("--together", action="store_true", help="run both sides at once, and compare CPU time")
    add("--markdown", metavar="FILE", help="write the result for a pull request's comment")
    add("--timeout", type=types.duration, metavar="DURATION", help="for one run")
    add_test_flags(parser)
    add = parser.add_argument_group("without a suite").add_argument
    add("--command", metavar="CMD", help="shell text to run in this folder of each checkout")
    add("--prepare", metavar="CMD", help="shell text to run there once before, such as a build")
    add("--results", action="append", metavar="GLOB", help="the files that its tool writes")
    options = parser.parse_intermixed_args(arguments)

    words = options.words if options.command is None else [None, *options.words]
    if len(words) not in (2, 3) or options.command == "":
        parser.error("give a TEST or a --command, then BASE, and perhaps HEAD")
    options.name, options.base, options.head = [*words, None][:3]
    if options.command and (options.suite or options.smoke_test):
        parser.error("--command takes the place of a suite's test")
    if not options.command and (options.prepare or options.results):
        parser.error("--prepare and --results go with --command; a test has keys for them")
    try:
        options.markdown = options.markdown and types.writable_file(options.markdown, "--markdown")
    except Refusal as refusal:
        parser.error(str(refusal))
    return options


def _threshold(text: str) -> float:
    """Whoever writes `5` means 5%, which as a share would let a sixfold slowdown pass."""
    if (share := parse_threshold(text)) >= 1 and "%" not in text:
        raise ValueError(f"write {text}% or a share below 1")
    return share


def _command_as_test(options: argparse.Namespace) -> Test:
    run = {"script": options.command, "prepare": options.prepare, "results": options.results}
    return Test.from_definition({"name": "command", "run": run}, DEFAULT_SUITE)


def _report(record: RunRecord, options: argparse.Namespace, session: Session) -> None:
    if not (result := record.paired):
        raise Refusal(f"the result could not be saved in {record.folder.path}", Code.SETUP)
    sentences = " ".join([*answer(record, result), f"The record is run {record.run_id}."])
    if options.json:
        print_json(*map(vars, result.ratios))
        if profile := as_text(replace(result, ratios=[]), colour=False):
            print(profile, file=sys.stderr)
        warn(printable(sentences))
    else:
        print(f"{as_text(result, sys.stdout.isatty())}\n\n{printable(sentences)}".lstrip())
    sys.stdout.flush()
    if undelivered(record):
        warn(f"the record is not in the store; send it with: job-wrapper upload {record.run_id}")
    blocks = as_markdown(record, result)
    subject = "ab", record.name, options.command
    for problem in post_markdown(blocks, subject, _style(record.verdict, result), session):
        warn(problem)
    if options.markdown:
        overwrite(Path(options.markdown), ("\n\n".join(blocks) + "\n").encode(errors="replace"))


def _style(verdict: Verdict, result: PairedResult) -> Style:
    if not verdict.passed:
        return "warning" if verdict.exit_code == Code.RESULTS_UNOBTAINABLE else "error"
    is_sure = not result.failure and all(each.verdict != "unsure" for each in result.ratios)
    return "success" if is_sure else "warning"
