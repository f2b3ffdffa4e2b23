"""Which files of a folder git would ignore."""

import contextlib
import os
import re
import subprocess
from pathlib import Path

from pathspec import GitIgnoreSpec

from job_wrapper.suite.schema.test import repository_root

# Sets of git's patterns, each with the folder that it starts from, the nearest first.
Rules = list[tuple[Path, GitIgnoreSpec]]

_GIT_SECONDS = 30


def read_rules(file: Path) -> GitIgnoreSpec:
    return GitIgnoreSpec.from_lines(_patterns_in(file))


def is_ignored_by(path: Path, is_folder: bool, rules: Rules) -> bool | None:
    """Whether the path is ignored. As in git, the nearest file that has a word on it decides."""
    for base, spec in rules:
        name = path.relative_to(base).as_posix() + "/" * is_folder
        if (is_ignored := spec.check_file(name).include) is not None:
            return is_ignored
    return None


class OuterRules:
    """Each .gitignore above a folder, the repository's info/exclude and the user's own file."""

    def __init__(self, folder: Path) -> None:
        self._folder, self._real = folder, folder.resolve()
        top = repository_root(self._real)
        above = [each for each in self._real.parents if not top or each.is_relative_to(top)]
        sources = [(each, each / ".gitignore") for each in above]
        sources += [(top, file) for file in _exclude_files(top)] if top else []
        found = [(base, _patterns_in(file)) for base, file in sources if os.path.isfile(file)]
        self._rules: Rules = [(base, self._for_inside(base, lines)) for base, lines in found]
        tracked = _git(self._real, "ls-files", "-z").split("\0") if top and found else []
        self._tracked = {*tracked}
        for name in tracked:
            while (name := os.path.dirname(name)) not in self._tracked:
                self._tracked.add(name)

    def ignore(self, path: Path, is_folder: bool) -> bool:
        """Whether a path below the folder is ignored. What git tracks never is."""
        inside = path.relative_to(self._folder)
        if str(inside) in self._tracked:
            return False
        return bool(is_ignored_by(self._real / inside, is_folder, self._rules))

    def _for_inside(self, base: Path, lines: list[str]) -> GitIgnoreSpec:
        """Drop the patterns that hide the folder itself: an ignored build/ is meant to be sent."""

        def hides_it(patterns: list[str]) -> bool:
            spec = GitIgnoreSpec.from_lines(patterns)
            return base != self._real and bool(is_ignored_by(self._real, True, [(base, spec)]))

        if hides_it(lines):
            lines = [line for line in lines if not hides_it([line])]
        return GitIgnoreSpec.from_lines(lines)


def _exclude_files(top: Path) -> list[Path]:
    own = _git(top, "rev-parse", "--git-path", "info/exclude") or ".git/info/exclude"
    config = os.environ.get("XDG_CONFIG_HOME") or os.path.expanduser("~/.config")
    users = _git(top, "config", "--path", "core.excludesFile") or f"{config}/git/ignore"
    return [top / own, top / users]


def _git(folder: Path, *arguments: str) -> str:
    """Return git's output, which is empty if git fails or is not installed."""
    with contextlib.suppress(OSError, subprocess.TimeoutExpired):
        done = subprocess.run(
            ["git", *arguments],
            cwd=folder,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_GIT_SECONDS,
        )
        return "" if done.returncode else os.fsdecode(done.stdout).removesuffix("\n")
    return ""


def _patterns_in(file: Path) -> list[str]:
    return list(filter(_is_a_pattern, file.read_text("utf-8-sig", errors="replace").splitlines()))


def _is_a_pattern(line: str) -> bool:
    """Git passes over a line that can match nothing, such as one that ends in a backslash."""
    try:
        GitIgnoreSpec.from_lines([line])
    except (ValueError, re.error):
        return False
    return True
