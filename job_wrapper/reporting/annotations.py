"""Telling the CI service about verdicts, in Markdown: Buildkite's annotations, GitHub's summary."""

import hashlib
import os
import re
import shutil
import subprocess
from collections.abc import Iterable, Iterator, Sequence
from subprocess import PIPE, STDOUT
from typing import Literal

from job_wrapper.record.text import printable, without_colours
from job_wrapper.record.verdict import Status
from job_wrapper.reporting.diagnosis import Diagnosis, TestReport
from job_wrapper.runner.request import TestResult
from job_wrapper.runner.session import Reporter, Session
from job_wrapper.runner.undelivered import undelivered_of
from job_wrapper.units import format_duration

Style = Literal["success", "info", "warning", "error"]

_MOST_BYTES = 1_000_000  # both services take 1 MiB
_ANNOTATE_SECONDS = 20


def post_markdown(
    blocks: list[str], context: object, style: Style, session: Session | None = None
) -> list[str]:
    """Show Markdown as a Buildkite annotation or in GitHub's step summary, wherever we run.

    Blocks that do not fit are left off the end. An annotation replaces the step's earlier one with
    an equal `context`. A cancel of the `session` ends the wait for Buildkite's agent. Return a
    sentence for each thing that could not be posted.
    """
    session = session or Session(Reporter())
    return [*_write_step_summary(blocks), *_annotate(blocks, context, style, session)]


def report_to_ci(reports: list[TestReport], session: Session) -> Iterator[str]:
    """Yield a sentence for each report that could not be made. None of them changes a verdict."""
    results, sections = [report.result for report in reports], list(_sections(reports))
    yield from _write_step_summary([_table(results), *sections])
    yield from _annotate(sections, [result.name for result in results], _style(results), session)


def _style(results: list[TestResult]) -> Style:
    troubled = [each for each in results if each.verdict.status is not Status.PASSED]
    lacking = list(filter(undelivered_of, results))
    failed = [each for each in troubled if not (each.passed or each.retry_is_due)]
    failed += (each for each in lacking if each.requires_upload and each.passed)
    if any(each.test.stable for each in failed):
        return "error"
    return "warning" if troubled or lacking else "success"


def _write_step_summary(sections: list[str]) -> Iterator[str]:
    """Add to the step's summary, if this is GitHub Actions. Yield why that failed, if it did."""
    if path := os.environ.get("GITHUB_STEP_SUMMARY"):
        try:
            with open(path, "ab") as summary:
                summary.write(_within_limit(sections))
        except OSError as error:
            yield f"Could not write the step summary: {error.strerror}."


def _annotate(
    sections: list[str], subject: object, style: Style, session: Session
) -> Iterator[str]:
    """Annotate the build, if this is Buildkite. Yield why that failed, if it did."""
    if sections and os.environ.get("BUILDKITE") and shutil.which("buildkite-agent"):
        command = ["buildkite-agent", "annotate", "--context", _context(subject), "--style", style]
        if cause := _tell_agent(command, _within_limit(sections), session):
            yield f"Could not annotate the build: {cause}"


def _tell_agent(command: list[str], body: bytes, session: Session) -> str | None:
    """Return what went wrong, if anything."""
    if (seconds := session.at_most(_ANNOTATE_SECONDS)) <= 0:
        return "the cancel left no time"
    try:
        with (
            subprocess.Popen(command, stdin=PIPE, stdout=PIPE, stderr=STDOUT) as agent,
            session.stopping_with(lambda _hurry: agent.kill()),
        ):
            try:
                said, _ = agent.communicate(body, seconds)
            finally:
                agent.kill()
    except subprocess.TimeoutExpired:
        return f"the agent did not answer within {format_duration(seconds)}"
    except OSError as error:
        return str(error)
    last_line = without_colours(said.decode(errors="replace")).strip().rpartition("\n")[2]
    return f"the agent exited with {agent.returncode}. {last_line}" if agent.returncode else None


def _context(subject: object) -> str:
    """Name the annotation, so that a retry replaces it. Parallel jobs share a step's id."""
    job = [os.environ.get(name) for name in ("BUILDKITE_STEP_ID", "BUILDKITE_PARALLEL_JOB")]
    identity = repr((job, subject))
    return f"job-wrapper-{hashlib.sha256(identity.encode()).hexdigest()[:16]}"


def _sections(reports: list[TestReport]) -> Iterator[str]:
    for report in reports:
        result = report.result
        name, verdict = markdown_text(result.name), result.verdict
        if report.diagnosis:
            yield _markdown(report.diagnosis)
        # A retry that passes must replace what the job before it said of a failure.
        elif result.passed and (result.attempts[-1].context.attempt or 1) > 1:
            yield f"### {name}: {verdict.status.value}\n\n{markdown_text(verdict.reason)}"
        if lacking := [markdown_text(str(each)) for each in undelivered_of(result)]:
            yield "\n\n".join([f"### {name}: undelivered", *lacking])


def _table(results: list[TestResult]) -> str:
    rows = (
        (
            result.name,
            result.verdict.status.value + (", undelivered" if undelivered_of(result) else ""),
            format_duration(result.seconds),
            result.verdict.reason,
        )
        for result in results
    )
    return markdown_table(("Test", "Verdict", "Took", "Why"), rows)


def _markdown(diagnosis: Diagnosis) -> str:
    facts = "\n".join(f"- **{label}:** {markdown_text(text)}" for label, text in diagnosis.facts)
    blocks = diagnosis.excerpts + diagnosis.commands
    shown = (f"{heading}:\n\n{markdown_block(text)}" for heading, text in blocks)
    return "\n\n".join([f"### {markdown_text(diagnosis.title)}", facts, *shown])


def markdown_table(headers: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    """Every cell is plain text, and is escaped here."""
    head, *body = (f"| {' | '.join(map(markdown_text, row))} |" for row in (headers, *rows))
    return "\n".join([head, "|---" * len(headers) + "|", *body])


def markdown_text(text: str) -> str:
    """Entities, unlike backslashes, are plain text to every dialect of Markdown and to HTML."""
    one_line = " ".join(printable(text).split())
    return re.sub(
        r"[\\`*\[\]<>&|~#!$@:]|(?<![^\W_])_|_(?![^\W_])", lambda m: f"&#{ord(m[0])};", one_line
    )


def markdown_block(text: str) -> str:
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return f"{fence}\n{printable(text)}\n{fence}"


def _within_limit(sections: list[str]) -> bytes:
    body = b""
    for shown, section in enumerate(sections):
        if len(body) + len(encoded := section.encode() + b"\n\n") > _MOST_BYTES:
            return body + f"{len(sections) - shown} more are in the job's log.\n".encode()
        body += encoded
    return body
