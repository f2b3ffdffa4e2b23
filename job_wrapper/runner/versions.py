"""What a clone knows of a version: its commit, its ancestors, its branch and its suite."""

import contextlib
import re
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

from job_wrapper.analysis.versions import Version
from job_wrapper.errors import Refusal
from job_wrapper.runner.git import Repository


def version_named(ref: str, repository: Repository | None) -> Version:
    """A version without a commit can still be a label, which only the history knows."""
    is_shallow = bool(repository and repository.is_shallow())
    if repository:
        with contextlib.suppress(Refusal):
            commit = repository.resolve(ref)
            ancestors = {each: at for at, each in enumerate(repository.ancestors(commit))}
            return Version(ref, commit, ancestors, is_shallow)
    is_whole_hash = re.fullmatch(r"[0-9a-f]{40}|[0-9a-f]{64}", ref)
    return Version(ref, ref if is_whole_hash else None, is_shallow=is_shallow)


@contextlib.contextmanager
def suite_at(
    files: Sequence[Path], repository: Repository | None, commit: str | None
) -> Iterator[list[Path]]:
    """The suite's files as the commit has them. One that it lacks is taken as it is now."""
    with tempfile.TemporaryDirectory(prefix="suite-at-commit-") as scratch:
        if repository and commit:
            files = [repository.copy_of(file, commit, Path(scratch)) or file for file in files]
        yield list(files)


def branch_named(full_name: str) -> str | None:
    """The branch in a ref such as refs/heads/main, or None for a tag or a commit."""
    found = re.fullmatch("refs/(?:heads|remotes/[^/]+)/(.+)", full_name)
    return found[1] if found else None


def own_line(full_name: str, version: Version, head: Version) -> str | None:
    """Where a new run of a tag or of an old commit goes, so that it changes no branch's state."""
    if full_name.startswith("refs/tags/"):
        return full_name
    is_old = not full_name and version.commit in head.ancestors
    return f"refs/commits/{version.title}" if is_old else None
