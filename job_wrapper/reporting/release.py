"""A release's answer for a terminal, in Markdown and as JSON, with what to do about each test."""

import shlex
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

from job_wrapper.analysis.changes import MetricChange
from job_wrapper.analysis.release import EXIT_CODES, Answer, Readiness, TestAnswer
from job_wrapper.record.metric_units import format_value
from job_wrapper.record.text import printable
from job_wrapper.reporting.annotations import Style, markdown_block, markdown_text, post_markdown
from job_wrapper.reporting.bisect_command import bisect_regression, command_line
from job_wrapper.suite.selection import as_argument

_STYLES: dict[Readiness, Style] = {"ready": "success", "incomplete": "warning", "blocked": "error"}
_MOST_METRICS = 5

# A test, what a section says of it, and the commands to show by their purposes.
_Entry = tuple[TestAnswer, str, dict[str, str]]


@dataclass(frozen=True)
class Setting:
    """What a printed command needs, to work where it is pasted."""

    suite_flags: Sequence[str] = ()
    upload: str | None = None
    line: str = ""  # the branch or tag that a new run is to count for, unless it is the default
    checkout: str | None = None  # the commit, unless the reader is known to be at it


class ReleaseReport:
    def __init__(self, answer: Answer, setting: Setting) -> None:
        self._answer, self._setting = answer, setting

    @property
    def headline(self) -> str:
        answer, version = self._answer, self._answer.question.version
        where = version.title
        if version.commit and not version.commit.startswith(version.ref):
            where = f"{version.ref} ({where})"
        if answer.question.branch not in (None, version.ref):
            where += f" on {answer.question.branch}"
        tally = ", ".join(f"{count} {word}" for word, count in answer.counts.items() if count)
        return f"{where} is {answer.readiness}{tally and ': '}{tally}. {answer.cause or ''}".strip()

    def as_text(self) -> str:
        """The answer comes last, where the end of a log shows it."""
        lines = []
        for heading, entries in self._sections():
            lines.append(heading)
            for test, text, commands in entries:
                lines.append(f"  {test.name} ({_owner(test)}): {' '.join(text.split())}")
                lines += (f"    {f'{k.title()}:':<8}{v}" for k, v in commands.items())
            lines.append("")
        return printable("\n".join([*lines, self.headline]))

    def as_markdown(self) -> list[str]:
        """The blocks are whole, the most urgent first, so that any number of them is a document."""
        blocks = [f"## {markdown_text(self.headline)}"]
        for heading, entries in self._sections():
            blocks.append(f"### {markdown_text(heading)}")
            for test, text, commands in entries:
                name, owner = markdown_text(test.name), markdown_text(_owner(test))
                block = f"**{name}** ({owner}): {markdown_text(text)}"
                if lines := [f"{v}  # {k}" for k, v in commands.items()]:
                    block += "\n\n" + markdown_block("\n".join(lines))
                blocks.append(block)
        return blocks

    def as_json(self) -> Iterator[dict[str, Any]]:
        answer, question = self._answer, self._answer.question
        yield from map(self._test_as_json, answer.tests)
        yield {
            "answer": answer.readiness,
            "exit_code": int(EXIT_CODES[answer.readiness]),
            "ref": question.version.ref,
            "commit": question.version.commit,
            "branch": question.branch,
            "since": question.since and question.since.ref,
            "cause": answer.cause,
            "counts": answer.counts,
        }

    def tell_ci(self, blocks: list[str]) -> list[str]:
        """Return a sentence for each report that could not be made."""
        context = "release", self._answer.question.version.title
        return post_markdown(blocks, context, _STYLES[self._answer.readiness])

    def _sections(self) -> Iterator[tuple[str, list[_Entry]]]:
        tests = sorted(self._answer.tests, key=lambda t: (not t.team, t.team or "", t.name))
        for heading, effect in (("Blocking", "blocked"), ("Not proven", "incomplete")):
            if chosen := [test for test in tests if test.effect == effect]:
                yield heading, [(t, _trouble(t), self._commands(t)) for t in chosen]
        lists: dict[str, list[tuple[TestAnswer, str | None]]] = {
            "Waived": [(t, _waiver(t)) for t in tests],
            "Unstable, so not counted": [(t, _trouble(t)) for t in tests if t.word == "unstable"],
            "Flaky": [(t, t.flaky) for t in tests],
            "Near the time limit": [(t, t.near_limit) for t in tests],
            "Notes": [(t, " ".join(t.notes)) for t in tests],
        }
        if since := self._answer.question.since:
            lists |= {
                f"Worse since {since.ref}": [(t, _progress(t, is_worse=True)) for t in tests],
                f"Better since {since.ref}": [(t, _progress(t, is_worse=False)) for t in tests],
                f"Not fully compared with {since.ref}": [(t, _caveat(t)) for t in tests],
            }
        for heading, pairs in lists.items():
            if said := [(test, text) for test, text in pairs if text]:
                yield heading, [(test, text, {}) for test, text in said]
        if since and not any(_progress(t, is_worse=w) for t in tests for w in (True, False)):
            yield f"Nothing that was compared is better or worse since {since.ref}", []

    def _commands(self, test: TestAnswer) -> dict[str, str]:
        """`next` finds out more, and `accept` and `waive` are for a person to decide on."""
        if test.condition == "passed":
            return {}
        setting, run, name = self._setting, test.run, _exactly(test.name)
        store = [f"--upload={setting.upload}"] if setting.upload else []
        backend = [f"--backend={test.backend}"] if test.backend else []
        runnable = as_argument(test.triggered_by or test.name)
        again = self._at_the_commit("test", runnable, *setting.suite_flags, *backend, *store)
        # No run that is made now gets a label.
        commands = {"next": again} if self._answer.question.version.commit else {}
        if not run:
            return commands
        if test.condition == "failed" and not (run.only_regressed and test.regressions):
            commands["show"] = command_line("show", run.uri or run.run_id)
            if run.backend and not test.triggered_by:  # an ingested run cannot be repeated
                commands["next"] = self._at_the_commit("rerun", run.uri or run.run_id)
        elif test.regressions:
            worst = test.regressions[0]
            metric, branch = f"--metric={worst.metric}", [f"--branch={run.line}"] * bool(run.line)
            trend = command_line("history", metric, *store, *branch, *name)
            commands["next" if worst.verdict == "regressed" else "trend"] = trend
            if bisect := bisect_regression(worst, [*setting.suite_flags, *backend]):
                commands["bisect"] = bisect
            only = [metric] if len(test.regressions) == 1 else []
            # The branch may have gone on since, and its newest level is not this commit's.
            flags = *only, f"--run={worst.run_id}", *store, *branch, "--reason=WHY"
            commands["accept"] = command_line("accept", *flags, *name)
        return commands | {
            "waive": command_line("waive", "--for=7d", *store, "--reason=WHY", *name)
        }

    def _at_the_commit(self, *words: str) -> str:
        setting, command = self._setting, command_line(*words)
        if not setting.checkout:
            return command
        # A detached checkout names no branch, so its run would join the default one's history.
        branch = f"JOB_WRAPPER_BRANCH={shlex.quote(setting.line)} " if setting.line else ""
        return f"git checkout {setting.checkout[:12]} && {branch}{command}"

    def _test_as_json(self, test: TestAnswer) -> dict[str, Any]:
        run, commands = test.run, self._commands(test)
        return {
            "name": test.name,
            "team": test.team,
            "stable": test.stable,
            "status": test.condition,
            "effect": test.effect,
            "cause": test.cause or None,
            "next": commands.get("next"),
            "commands": commands,
            "run_id": run and run.run_id,
            "uri": run and run.uri,
            "commit": run and run.git_commit,
            "regressions": [vars(e) | {"times_worse": e.times_worse} for e in test.regressions],
            "waiver": test.waiver and asdict(test.waiver),
            "flaky": test.flaky,
            "near_limit": test.near_limit,
            "notes": test.notes,
            "since": test.progress and asdict(test.progress),
        }


def _exactly(name: str) -> list[str]:
    """Return the arguments for a command that takes a test's exact name, and no glob."""
    return ["--", name] if name.startswith("-") else [name]


def _owner(test: TestAnswer) -> str:
    return test.team or "no team"


def _trouble(test: TestAnswer) -> str:
    return f"{test.condition}. {test.cause}"


def _waiver(test: TestAnswer) -> str | None:
    if not test.waiver:
        return None
    state = {
        "passed": "It passed, so its waiver can end.",
        "missing": "A waiver does not stand in for its missing result.",
    }
    return f"{state.get(test.condition) or _trouble(test)} {test.waiver.sentence()}"


def _progress(test: TestAnswer, *, is_worse: bool) -> str:
    if not test.progress or test.condition == "missing":
        return ""
    has_failed = test.condition == "failed"
    said = []
    if is_worse and has_failed and test.progress.before == "passed":
        said.append("it passed, and now fails")
    if not is_worse and not has_failed and test.progress.before == "failed":
        said.append("it failed, and now passes")
    changes = [each for each in test.progress.metrics if each.is_worse == is_worse]
    said += map(_change, changes[:_MOST_METRICS])
    said += [f"and {len(changes) - _MOST_METRICS} more"] if changes[_MOST_METRICS:] else []
    return "; ".join(said)


def _change(each: MetricChange) -> str:
    if each.after is None:
        return f"{each.metric} is no longer measured"
    factor = f" ({each.factor:.2f}x)" if each.factor else ""
    before, after = (format_value(value, each.unit) for value in (each.before, each.after))
    return f"{each.metric} went from {before} to {after}{factor}"


def _caveat(test: TestAnswer) -> str | None:
    if not test.progress:
        return None
    if test.progress.before is None:
        return "It has no result there."
    return "It has no result now." if test.condition == "missing" else test.progress.caveat
