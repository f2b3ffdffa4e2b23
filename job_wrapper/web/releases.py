"""`release`'s answer for the pages, and where it is withheld for want of a suite or a clone."""

import time
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cache, partial

from job_wrapper.analysis.release import Answer, Question, TestAnswer, decide
from job_wrapper.analysis.versions import Version
from job_wrapper.errors import Refusal
from job_wrapper.history import Overview, find_test
from job_wrapper.history.queries import revisions_of_tests
from job_wrapper.history.release import Group, Required, Standing, answer_test, required_tests
from job_wrapper.history.trends import make_milestones
from job_wrapper.history.versions import names_on
from job_wrapper.record.summary import timestamp
from job_wrapper.runner.versions import suite_at
from job_wrapper.suite import Test, load_suite, select
from job_wrapper.suite.schema.test import DEFAULT_SUITE, first_by_name
from job_wrapper.web.per_test import TO_THE_END, PerTest
from job_wrapper.web.source import DataSource
from job_wrapper.web.versions import Branch, Versions, ref_of

# A test is stale once it has missed about two of its scheduled builds, or a month of them.
_FRESH_DAYS = {"multi": 2, "nightly": 2, "nightly-3x": 5, "weekly": 15, "monthly": 35}
_FRESH_DAYS_OTHERWISE = 30
_SUITES_KEPT = 8


@dataclass(frozen=True)
class Row:
    """One test: its part of the answer, if it has one, and its newest runs on the branch."""

    name: str
    team: str | None
    answer: TestAnswer | None
    recent: Overview | None
    frequency: str | None = None

    @property
    def badges(self) -> list[str]:
        """What it is at this version comes first, and then what its recent runs add to that."""
        answer, recent = self.answer, self.recent
        state = recent.state if recent else "unknown"
        if answer:
            words = [answer.condition, *["waived"] * bool(answer.waiver)]
            words += ["flaky"] * bool(answer.flaky) + ["unstable"] * (not answer.stable)
            has_kept_failing = state in ("consistently_failing", "jailed")
            if has_kept_failing and answer.condition in ("failed", "missing"):
                words.append(state)
        else:
            verdicts = sorted({str(each.verdict) for each in recent.regressions}) if recent else []
            words = [state] * (state != "passing" or not verdicts) + verdicts[:1]
        return words + ["stale"] * self.is_stale

    @property
    def is_stale(self) -> bool:
        days = _FRESH_DAYS.get(self.frequency or "", _FRESH_DAYS_OTHERWISE)
        last = self.recent and self.recent.last_result_at
        return bool(last and last < timestamp(time.time() - days * 86400))


@dataclass(frozen=True)
class Release:
    branch: Branch
    version: Version | None  # None if no run names a commit or a label, and there is no clone
    is_newest: bool  # The reader did not choose the version.
    is_in_clone: bool = False
    answer: Answer | None = None  # None until every test's part is worked out
    rows: list[Row] = field(default_factory=list)
    expected: frozenset[str] = frozenset()  # the names of the tests that count

    @property
    def ref(self) -> str:
        return ref_of(self.version) if self.version else ""

    def regroup(self, tests: Sequence[Standing]) -> list[Standing]:
        """Make `blocking` agree with the answer. A test that has yet to run at this version keeps
        the group of its newest result, so that a new commit does not silence an alert."""
        effects = {row.name: row.answer.effect for row in self.rows if row.answer}

        def group_of(test: Standing) -> Group:
            effect = effects.get(test.name)
            is_uncounted = self.expected and test.name not in self.expected
            if test.group == "blocking" and (effect == "ready" or is_uncounted):
                return "doubtful"
            return "blocking" if effect == "blocked" else test.group

        return [replace(test, group=group_of(test)) for test in tests]


class Releases:
    def __init__(self, source: DataSource) -> None:
        self._source, self._index = source, source.index
        self.versions = Versions(source.index, source.suite.files[0] if source.suite else None)
        self.versions.refresh()
        self._rows: PerTest[Row] = PerTest()
        self._milestones: PerTest[None] = PerTest()
        self._suites: dict[tuple[bytes, ...], dict[str, Required]] = {}

    def prepare(self) -> None:
        """After a change, get the front page and each test's charts ready in the background."""
        self.versions.refresh()
        self.release("", "", 0)
        known = revisions_of_tests(self._index)
        revisions = {test.name: known.get(test.name) for test in self._source.tests}
        self._milestones.get(None, revisions, partial(make_milestones, self._index), 0)

    def release(
        self, branch_name: str, ref: str, seconds: float, only: str | None = None
    ) -> Release:
        """With `only`, the release has just that test's row. An unknown name raises Problem."""
        branch = self.versions.branch(branch_name)
        version = self.versions.named(ref) if ref else self.versions.newest(branch)
        question = Question(version or Version("", None), time.time(), branch.name)
        if not version:
            cause = "No run on record names a commit or a version, so no release can be judged."
            return Release(branch, None, True, answer=Answer(question, "incomplete", [], cause))
        release = Release(branch, version, not ref, bool(self.versions.resolve(version.commit)))
        if release.is_in_clone:  # Only git can say whose result may stand in for a missing one.
            question = replace(question, max_age=self._source.max_age)
        try:
            suite, required = self._required(release)
        except (Refusal, OSError) as error:
            cause = f"The suite cannot be read at this commit: {error}"
            return replace(release, answer=Answer(question, "incomplete", [], cause))
        known = revisions_of_tests(self._index)
        revisions = {
            name: (known.get(name), *map(known.get, each.stage_names(name) if each else ()))
            for name, each in required.items()
            if only in (None, name)
        }
        # The name matters as well as the commit, since runs may have a tag's name as their label.
        asked = branch, version.ref, version.commit, len(version.ancestors)
        found = self._rows.get(
            (*asked, release.is_in_clone, suite),
            revisions,
            lambda name: self._row(name, required[name], question, branch),
            TO_THE_END if only else seconds,
            partial(self._has_expired, version),
        )
        rows = [found[name] for name in revisions if name in found]
        release = replace(release, rows=rows, expected=frozenset(required))
        if only or len(rows) < len(revisions):
            return release
        answer = decide(question, [row.answer for row in rows if row.answer])
        if answer.readiness == "ready" and (doubt := self._doubt(release)):
            answer = replace(answer, readiness="incomplete", cause=doubt)
        counted = {test.name for test in answer.tests}
        return replace(release, answer=answer, rows=[row for row in rows if row.name in counted])

    def _doubt(self, release: Release) -> str | None:
        """What `release` would know or refuse to guess, and a server may have no way to tell."""
        source = self._source
        if source.bucket and (source.of_bucket.is_behind or not source.of_bucket.read_at):
            return "The bucket has not been read to its end, so a failure may be missing."
        if source.of_folder.is_behind:
            return "The state folder has not been read to its end, so a failure may be missing."
        if not source.suite:
            return (
                "No test on record holds it up, but only the suite can tell whether one has never "
                "run. Give --suite."
            )
        if release.is_newest and not release.is_in_clone and any(r.is_stale for r in release.rows):
            return (
                "These are the newest results on record, but they are stale, and no clone here "
                "tells whether the branch has moved on."
            )
        return None

    def _required(self, release: Release) -> tuple[object, Mapping[str, Required | None]]:
        """What the tests follow from, and the tests. Without a suite, all on record count."""
        source, versions = self._source, self.versions
        if not source.suite:
            line = release.branch.line
            names = [test.name for test in source.tests]
            return None, dict.fromkeys(names + (names_on(self._index, line) if line else []))
        is_other = release.is_in_clone and release.ref != versions.resolve("HEAD")
        with suite_at(source.suite.files, versions.repository, release.ref * is_other) as files:
            texts = tuple(file.read_bytes() for file in files)
            if (required := self._suites.get(texts)) is None:
                tests = load_suite(files).tests
                full_forms, selected = first_by_name(tests), select(tests, filters=source.filters)
                required = required_tests([full_forms[test.name] for test in selected])
                self._suites = dict([*self._suites.items(), (texts, required)][-_SUITES_KEPT:])
        return texts, required

    def _row(self, name: str, required: Required | None, question: Question, branch: Branch) -> Row:
        index, is_shared = self._index, bool(self._source.bucket)
        recent = find_test(index, name, branch.line)
        required = required or _as_recorded(name, recent or find_test(index, name))
        question = replace(question, now=time.time())
        answer = answer_test(index, name, required, question, branch.line, only_shared=is_shared)
        return Row(name, answer.team, answer, recent, required.test.frequency)

    def _has_expired(self, version: Version, row: Row) -> bool:
        """A waiver runs out, and an ancestor's result grows too old, with no change on record."""
        answer, now = row.answer, time.time()
        if answer and answer.waiver and answer.waiver.until <= timestamp(now):
            return True
        if not (answer and answer.run and self._source.max_age) or version.holds(answer.run):
            return False
        return (answer.run.started_at or "") < timestamp(max(0, now - self._source.max_age))


def _as_recorded(name: str, recent: Overview | None) -> Required:
    """A test that only its runs describe. Their names and teams need not be valid in a suite."""
    known = {"team": recent.team, "stable": recent.stable} if recent else {}
    return Required(_blank_test().model_copy(update={"name": name, **known}))


@cache
def _blank_test() -> Test:
    definition = {"name": "blank", "run": {"script": "true", "timeout": 0}}
    return Test.from_definition(definition, DEFAULT_SUITE)
