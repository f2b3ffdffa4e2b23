"""job-wrapper release"""

import argparse
import os
import time

from job_wrapper.analysis.release import EXIT_CODES, Answer, Question
from job_wrapper.analysis.versions import Version
from job_wrapper.cli.arguments import Parser
from job_wrapper.cli.selection import add_selection_flags, selected_tests, suite_files
from job_wrapper.errors import Refusal
from job_wrapper.history import Filter, Index, ask_history, line_named, list_runs
from job_wrapper.history.release import answer_release, names_to_read, required_tests
from job_wrapper.masking.masker import Masker
from job_wrapper.record.context import Origin
from job_wrapper.record.verdict import Code
from job_wrapper.reporting.display import print_json, warn
from job_wrapper.reporting.release import ReleaseReport, Setting
from job_wrapper.runner.git import Repository
from job_wrapper.runner.versions import branch_named, own_line, suite_at, version_named
from job_wrapper.suite import Test
from job_wrapper.suite.schema.test import first_by_name, repository_root
from job_wrapper.wrapper.checkout import with_checkout

_NOTES = """
The copies of a test in one build are one result. It fails if any copy does, and passes
only if each repeated_run copy has a result. Outside Buildkite, where no pipeline gives a
test its copies, those that left a record are enough.

A pass on hardware where the test has not run before does not count, unless it is the
test's first. Once CI has run a test, only CI's hardware counts, and new hardware does from
its second build. A failure stands until the test passes on that hardware, or 30 results
have followed. A failure outside CI, on other hardware, counts unless CI has a pass.

The runs of the default branch, of tags and of --branch count. If there are none, those of
another branch do, unless a level was accepted on it. A regression that is open on the
default branch outweighs a better run of a tag or branch, unless it is only suspect and
that run had its hardware. A failure of fail_on_regression is a pass once its level is
accepted; after a lost metric, the test must run again too.

With --since, a test that has no result at that ref takes its nearest ancestor's. A change
must be over three standard errors of its samples, and four times the median difference
between the test's last ten runs.
"""


def main(arguments: list[str]) -> int:
    options = _parse(arguments)
    folder = suite_files(options)[0].absolute().parent
    repository = Repository(folder) if repository_root(folder) else None
    here = with_checkout(Origin(), str(folder), os.environ)
    head = version_named("HEAD", repository)
    if here.ci and not head.commit:  # a container may have the build's files and not its .git
        head = Version("HEAD", here.ci.commit)
    version = head if options.ref == "HEAD" else version_named(options.ref, repository)
    since = None if options.since is None else version_named(options.since, repository)
    is_checked_out = version.commit == head.commit
    if is_checked_out and here.is_dirty:
        warn(f"the answer is for {version.title}, without the uncommitted changes to its code")
    tests = _tests(options, None if is_checked_out else repository, version.commit)
    required = required_tests(tests)
    named = repository.full_name(options.ref) if repository else ""
    branch = options.branch or (here.branch if version is head else branch_named(named))
    question = Question(version, time.time(), branch, options.max_age, since)

    def ask(index: Index) -> tuple[Answer, str]:
        for each in filter(None, (version, since)):
            _check_known(each, index, repository, tests)
        answer = answer_release(index, required, question, only_shared=bool(options.upload))
        return answer, own_line(named, version, head) or line_named(index, branch)

    try:
        answer, line = ask_history(options.upload, names_to_read(required), warn, ask)
    except Refusal as refusal:
        if refusal.exit_code == Code.COMMAND_LINE:
            raise
        cause = f"The history cannot be read: {str(refusal).rstrip('.')}."
        answer, line = Answer(question, "incomplete", [], cause), ""
    if answer.cause and not options.upload:
        warn("only this machine's runs were read; --upload URI reads the team's")

    # Whoever reads a build's log is at another checkout than the build's.
    checkout = version.commit if here.ci or not is_checked_out else None
    setting = Setting([f"--suite={path}" for path in options.suite], options.upload, line, checkout)
    _print(ReleaseReport(answer, setting), options, Masker.for_arguments(arguments))
    return EXIT_CODES[answer.readiness]


def _parse(arguments: list[str]) -> argparse.Namespace:
    parser = Parser(
        "release",
        "release --upload s3://bucket/ci",
        "release v2.0rc1 --since v1.0 --max-age 8d --upload s3://bucket/ci --markdown",
        "release HEAD 'reads*' --team data --json",
        usage_code=Code.COMMAND_LINE,
        notes=_NOTES,
    )
    add = parser.add_argument
    add("ref", nargs="?", default="HEAD", metavar="REF", help="a commit or label (default: HEAD)")
    add_selection_flags(parser)
    add("--since", metavar="REF", help="also what got better and worse since this commit or label")
    parser.add_max_age_flag()
    parser.add_store_flag()
    add("--branch", help="the branch whose runs count too (default: the one that REF is of)")
    add("--markdown", action="store_true", help="print Markdown")
    parser.add_json_flag()
    options = parser.parse_intermixed_args(arguments)
    if options.smoke_test:
        parser.error("--smoke-test: a smoke run says nothing about whether a commit can ship")
    if options.markdown and options.json:
        parser.error("give --markdown or --json, not both")
    return options


def _check_known(
    version: Version, index: Index, repository: Repository | None, tests: list[Test]
) -> None:
    """Refuse a version that is neither a commit nor the label of a run."""
    if version.commit or list_runs(index, Filter(label=version.ref), 1).runs:
        return
    if any(test.name == version.ref for test in tests):
        hint = f"a test's name comes after the commit, as in `release HEAD {version.ref}`"
    elif not repository:
        hint = "the suite is in no git repository"
    elif version.is_shallow:
        hint = "this is a shallow clone, so run `git fetch --unshallow --tags`"
    else:
        hint = "`git fetch --tags` may bring it"
    message = f"{version.ref!r} is neither a commit nor the label of a run; {hint}"
    raise Refusal(message, Code.COMMAND_LINE)


def _tests(
    options: argparse.Namespace, repository: Repository | None, commit: str | None
) -> list[Test]:
    """Return the selected tests' full forms: from the commit's own suite, given a repository."""
    with suite_at(suite_files(options), repository, commit) as files:
        suite, selected = selected_tests(argparse.Namespace(**vars(options) | {"suite": files}))
    full_forms = first_by_name(suite.tests)
    return [full_forms[test.name] for test in selected]


def _print(report: ReleaseReport, options: argparse.Namespace, masker: Masker) -> None:
    blocks = [masker.mask_text(block) for block in report.as_markdown()]
    for problem in report.tell_ci(blocks):
        warn(problem)
    if options.json:
        print_json(*map(masker.mask_values, report.as_json()))
    else:
        print("\n\n".join(blocks) if options.markdown else masker.mask_text(report.as_text()))
