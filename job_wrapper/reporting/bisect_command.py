"""The `bisect` command that would find the commit behind a failure or a regression."""

import re
import shlex
from collections.abc import Iterable, Iterator

from job_wrapper.analysis.regressions import Finding
from job_wrapper.record.context import RecordedTest
from job_wrapper.record.run import RunRecord
from job_wrapper.suite.schema.test import DEFAULT_SUITE
from job_wrapper.suite.selection import as_argument


def command_line(*words: str) -> str:
    """A command of ours, quoted so that it can be pasted into a shell."""
    return shlex.join(["job-wrapper", *words])


def bisect_command(
    name: str, good: str | None, bad: str | None, flags: Iterable[str] = ()
) -> str | None:
    """Return None if there is no range of commits to search."""
    if not (good and bad) or good == bad:
        return None
    return command_line("bisect", as_argument(name), good[:12], bad[:12], *flags)


def bisect_regression(step: Finding, flags: Iterable[str] = ()) -> str | None:
    flags = [f"--metric={step.metric}", *flags]
    return bisect_command(step.test, step.last_good_commit, step.first_bad_commit, flags)


def flags_to_run_like(record: RunRecord) -> Iterator[str]:
    context, backend = record.context, record.context.backend
    suite = context.test.suite_file_in_repository if context.test else None
    if suite not in (None, str(DEFAULT_SUITE)):
        yield f"--suite={suite}"
    if record.is_smoke:
        yield "--smoke-test"
    test = context.test or RecordedTest()
    # A test that describes a cluster runs on this machine only if that is asked for.
    is_default = backend and backend.name == "local" and not test.has_cluster
    if backend and backend.name and context.backend_is_for_all and not is_default:
        yield f"--backend={backend.name}"
    if backend and backend.address:
        yield f"--address={backend.address}"
    if test.image is not None:
        yield f"--image={_as_template(test.image, context.commit or '')}"


def _as_template(image: str, commit: str) -> str:
    """A record has the image of its own commit, and a bisect needs that of each."""

    def in_place_of(found: re.Match[str]) -> str:
        return f"{{{{commit[:{len(found[0])}]}}}}" if commit.startswith(found[0]) else found[0]

    return re.sub("[0-9a-f]{6,}", in_place_of, image)
