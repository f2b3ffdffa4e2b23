"""The branches, commits and labels that a reader can choose, from the history and from a clone."""

import contextlib
import functools
from dataclasses import dataclass, replace
from pathlib import Path

from job_wrapper.analysis.runs import DEFAULT_LINE
from job_wrapper.analysis.versions import Version
from job_wrapper.errors import Refusal
from job_wrapper.history import Index
from job_wrapper.history.versions import TestedVersion, tested_versions
from job_wrapper.runner.git import Repository
from job_wrapper.runner.versions import version_named
from job_wrapper.suite.schema.test import repository_root
from job_wrapper.web.records import Problem
from job_wrapper.web.wording import when

_LISTED = 100
_SHORTEST_COMMIT = 4  # as in git


@dataclass(frozen=True)
class Branch:
    name: str | None  # None if no run says what the default branch is called
    line: str

    @property
    def title(self) -> str:
        return self.name.removeprefix("refs/") if self.name else "the default branch"


def ref_of(version: Version) -> str:
    """The name by which a link or a list refers to it."""
    return version.commit or version.ref


class Versions:
    def __init__(self, index: Index, suite_file: Path | None) -> None:
        self._index, self.repository = index, None
        if suite_file and repository_root(suite_file.parent):
            with contextlib.suppress(Refusal):  # A container may have no git.
                self.repository = Repository(suite_file.parent)
        self._tested: list[TestedVersion] = []
        self._commits: set[str] = set()  # Git need not be asked twice whether it has one.
        self._is_shallow = False
        self.tags: dict[str, str] = {}
        self.branches: list[Branch] = []  # the default one, and then the most recently used
        self._with_ancestors = functools.lru_cache(32)(self._read_ancestors)

    def refresh(self) -> None:
        self._tested = tested = tested_versions(self._index)
        default = next((each.branch for each in tested if each.branch and not each.line), None)
        lines = dict.fromkeys(each.line for each in tested if each.line)
        self.branches = [Branch(default, DEFAULT_LINE), *(Branch(line, line) for line in lines)]
        if self.repository:
            with contextlib.suppress(Refusal):
                self.tags, self._is_shallow = self.repository.tags(), self.repository.is_shallow()

    def branch(self, name: str) -> Branch:
        """The default one, if no name is given."""
        if found := next((each for each in self.branches if name in ("", each.name)), None):
            return found
        raise Problem(404, f"no run on record is of a branch named {name[:200]!r}")

    def named(self, ref: str) -> Version:
        """A label, a commit or the start of one, or whatever else the clone has a name for."""
        if commit := self.resolve(ref):
            return replace(self._with_ancestors(commit, self._is_shallow), ref=ref)
        if any(each.label == ref for each in self._tested):
            return Version(ref, None, is_shallow=self._is_shallow)
        commits = {each.commit for each in self._tested if each.commit}
        if ref not in commits:
            commits = {
                each for each in commits if each.startswith(ref) and len(ref) >= _SHORTEST_COMMIT
            }
            if len(commits) != 1:
                said = "several commits begin with" if commits else "no commit or label is"
                raise Problem(404, f"of the runs on record, {said} {ref[:200]!r}")
            ref = commits.pop()
        # Without git's word, all that ran earlier is taken for an ancestor, and so still counts.
        earlier = (each.commit for each in self._older(ref) if each.commit)
        return Version(ref, ref, {each: at for at, each in enumerate(earlier)}, is_shallow=True)

    def newest(self, branch: Branch) -> Version | None:
        """The branch's tip in the clone, unless the runs show that the clone is behind."""
        tested = [each for each in self._tested if each.line == branch.line and each.ref]
        names = [branch.name, f"origin/{branch.name}"] if branch.name else []
        tips = [commit for name in names if (commit := self.resolve(name))]
        if not tips and not branch.line and (head := self.resolve("HEAD")):
            tips = [head]
        if not tips:
            return self.named(tested[0].ref) if tested else None
        tips += [each.commit for each in tested if each.commit][:1]
        newest, *others = map(self.named, dict.fromkeys(tips))
        for other in others:
            if other.commit not in newest.ancestors and (
                newest.commit in other.ancestors or not self.resolve(other.ref)
            ):
                newest = other
        return newest

    def previous(self, version: Version) -> str | None:
        """The version to compare with: the nearest tag before it, or else the one tested before."""
        older = [each.ref for each in self._older(ref_of(version))]
        if version.ancestors:
            tested = {each.commit for each in self._tested}
            older = [commit for commit in version.ancestors if commit in tested]
        return next((each for each in older if each in self.tags), next(iter(older), None))

    def choices(self, branch: Branch | None, *chosen: Version | None) -> dict[str, str]:
        """Refs with their captions, newest first: the latest commits, the labels and the tags."""
        captions: dict[str, str] = {}
        lines = (branch.line, DEFAULT_LINE) if branch else None
        for each in self._tested:
            is_named = each.label or each.commit in self.tags
            is_listed = len(captions) < (5 * _LISTED if is_named else _LISTED)
            if is_listed and each.ref and (is_named or not lines or each.line in lines):
                words = self.title(each.ref, bool(each.label)), when(each.started_at), each.line
                captions.setdefault(each.ref, " · ".join(filter(None, words)))
        others = {
            ref: self.title(ref, not version.commit)
            for version in chosen
            if version and (ref := ref_of(version)) not in captions
        }
        return others | captions

    def title(self, ref: str, is_label: bool) -> str:
        if is_label:
            return ref
        return f"{self.tags[ref]} ({ref[:10]})" if ref in self.tags else ref[:10]

    def resolve(self, ref: str | None) -> str | None:
        """The commit, if the clone has it."""
        if ref in self._commits:
            return ref
        if self.repository and ref and ref.isprintable():
            with contextlib.suppress(Refusal):
                self._commits.add(commit := self.repository.resolve(ref))
                return commit
        return None

    def _older(self, ref: str) -> list[TestedVersion]:
        """The versions that were first run before `ref`, on its own branch or the default one."""
        places = [at for at, each in enumerate(self._tested) if ref in (each.label, each.commit)]
        lines = {DEFAULT_LINE, *(self._tested[at].line for at in places)}
        start = max(places, default=len(self._tested)) + 1
        return [each for each in self._tested[start:] if each.ref and each.line in lines]

    def _read_ancestors(self, commit: str, is_shallow: bool) -> Version:
        """`is_shallow` only keeps the cache from answering for a clone that has since grown."""
        return version_named(commit, self.repository)
