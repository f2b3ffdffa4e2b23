"""What we ask of git. Other commits run in throwaway worktrees, and not in the user's checkout."""

import contextlib
import os
import shutil
import subprocess
import tempfile
import threading
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil

from job_wrapper.errors import Refusal
from job_wrapper.record.folder import RunFolder
from job_wrapper.record.home import home
from job_wrapper.record.verdict import Code
from job_wrapper.suite.schema.test import repository_root

# Git hooks and aliases export these, and they would aim our checkouts at the user's own files.
_LOCATION_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE")
# A shallow clone most often has one branch too, so the command fetches the others.
_SHALLOW = (
    ", because this is a shallow clone; mend it with: "
    "git fetch --unshallow --tags origin '+refs/heads/*:refs/remotes/origin/*'"
)
_CANCEL_POLL_SECONDS = 0.1


class Repository:
    def __init__(self, inside: Path) -> None:
        self.root = Path(_git(inside, "rev-parse", "--show-toplevel"))

    def commits_between(self, good: str, bad: str) -> list[str]:
        """Include both ends. Only first parents are followed, so a merge is blamed as a whole."""
        first, last = self.resolve(good), self.resolve(bad)
        if first == last:
            raise Refusal(f"{good!r} and {bad!r} are the same commit", Code.COMMAND_LINE)
        # Where a shallow clone's history is cut off, a commit seems to have no parent.
        if self.is_shallow() and _git(self.root, "rev-list", "--max-parents=0", last, f"^{first}"):
            message = f"the commits from {good!r} to {bad!r} are not all here{_SHALLOW}"
            raise Refusal(message, Code.COMMAND_LINE)
        if _git(self.root, "rev-list", "--max-count=1", first, f"^{last}"):
            raise Refusal(f"{good!r} is not an ancestor of {bad!r}", Code.COMMAND_LINE)
        line = _git(self.root, "rev-list", "--first-parent", "--reverse", f"{first}..{last}")
        # If the good end is on a merged branch, the commits before its merge do not contain it.
        after = set(_git(self.root, "rev-list", "--ancestry-path", f"{first}..{last}").split())
        return [first, *(commit for commit in line.split() if commit in after)]

    def ancestors(self, commit: str) -> list[str]:
        """List the commit's ancestors, children first. A shallow clone lacks the older ones."""
        return _git(self.root, "rev-list", "--date-order", commit, "--").split()[1:]

    def full_name(self, revision: str) -> str:
        """Return a name such as refs/tags/v1.0, or empty text for what is no branch or tag."""
        named = ("--symbolic-full-name", "--verify", "--end-of-options", revision)
        with contextlib.suppress(Refusal):
            return name if (name := _git(self.root, "rev-parse", *named)) != "HEAD" else ""
        return ""

    def tags(self) -> dict[str, str]:
        """The name of a tag, by the commit that it is on."""
        shape = "--format=%(objectname) %(*objectname) %(refname:short)"
        lines = _git(self.root, "for-each-ref", shape, "refs/tags").splitlines()
        return {words[-2]: words[-1] for words in map(str.split, lines)}

    def is_shallow(self) -> bool:
        return _git(self.root, "rev-parse", "--is-shallow-repository") == "true"

    def copy_of(self, file: Path, commit: str, folder: Path) -> Path | None:
        """Write the file as it was at the commit below the folder. None if it was not there."""
        with contextlib.suppress(Refusal, ValueError):
            path = file.resolve().relative_to(self.root)
            content = _git(self.root, "cat-file", "blob", f"{commit}:{path}")
            (folder / path).parent.mkdir(parents=True, exist_ok=True)
            (folder / path).write_bytes(os.fsencode(f"{content}\n"))
            return folder / path
        return None

    def subject(self, commit: str) -> str:
        return _git(self.root, "log", "-1", "--no-show-signature", "--format=%s", commit)

    @contextlib.contextmanager
    def worktree(self) -> Iterator[Path]:
        """Yield a new worktree, which is empty until `check_out` is called."""
        parent = home() / "worktrees"
        try:
            parent.mkdir(parents=True, exist_ok=True)
            self._sweep(parent)
            holder = RunFolder(Path(tempfile.mkdtemp(dir=parent)))
        except OSError as error:
            raise Refusal(f"cannot write to {parent}: {error.strerror}", Code.SETUP) from None
        with holder.owned_if_free():
            try:
                tree = holder / "tree"
                _git(self.root, "worktree", "add", "--detach", "--no-checkout", str(tree), "HEAD")
                yield tree
            finally:
                self._remove(holder)

    def copy_changes(self, tree: Path) -> None:
        """Make a checkout of HEAD equal to the user's working tree, less what git ignores.

        Raises OSError.
        """
        listing = "--name-only", "--no-renames", "--ignore-submodules=none", "-z"
        changed = _git(self.root, "diff", *listing, "HEAD", "--")
        # `git diff` does not look at a file that is marked to be assumed unchanged or skipped.
        marked = _git(self.root, "ls-files", "-v", "-z").split("\0")
        unseen = [line[2:] for line in marked if line[:1] in ("h", "s", "S")]
        untracked = _git(self.root, "ls-files", "--others", "--exclude-standard", "-z")
        names = {*f"{changed}\0{untracked}".split("\0")} - {""}
        names |= {name for name in unseen if (self.root / name).exists()}
        names_to_copy = [n for n in names if not (self.root / n).is_relative_to(home().resolve())]
        # A file may have become a folder, or the other way round, so all go before any comes.
        # Parents go first, so that nothing is deleted through a link that has become a folder.
        for copy in sorted(tree / name for name in names_to_copy):
            if copy.is_symlink() or copy.is_file():
                copy.unlink()
            else:
                shutil.rmtree(copy, ignore_errors=True)
        for name in names_to_copy:
            source, copy = self.root / name, tree / name
            if os.path.realpath(source.parent) != str(source.parent):
                continue  # Its folder has become a link, which may lead to the user's own files.
            if source.is_symlink() or source.is_file():
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copy2(source, copy, follow_symlinks=False)
            elif (source / ".git").exists():  # a submodule
                shutil.copytree(source, copy, symlinks=True, ignore=shutil.ignore_patterns(".git"))

    def _sweep(self, parent: Path) -> None:
        """Remove what a command that was killed outright has left."""
        for tree in parent.glob("*/tree"):
            with (holder := RunFolder(tree.parent)).owned_if_free() as abandoned:
                if abandoned:
                    self._remove(holder)
        for line in _git(self.root, "worktree", "list", "--porcelain").splitlines():
            tree = Path(line.removeprefix("worktree "))
            if tree.is_relative_to(parent.resolve()) and not tree.parent.exists():
                self._unregister(tree)

    def _remove(self, holder: RunFolder) -> None:
        tree = holder / "tree"
        with contextlib.suppress(OSError, Refusal):
            # A workload may have left folders that cannot be written to, as Go's cache does.
            subprocess.run(["chmod", "-R", "u+rwX", str(tree)], capture_output=True)
            # It may be another repository's, which only git can find from inside it.
            _git(tree, "worktree", "remove", "--force", "--force", str(tree))
        shutil.rmtree(holder.path, ignore_errors=True)
        self._unregister(tree)

    def _unregister(self, tree: Path) -> None:
        """Git refuses to remove a damaged worktree, but forgets one that is gone."""
        with contextlib.suppress(Refusal):
            _git(self.root, "worktree", "remove", "--force", "--force", str(tree))

    def resolve(self, revision: str) -> str:
        try:
            spec = f"{revision}^{{commit}}"
            return _git(self.root, "rev-parse", "--verify", "--end-of-options", spec)
        except Refusal:
            message = f"there is no commit {revision!r} in {self.root}"
            message += _SHALLOW if self.is_shallow() else ""
            raise Refusal(message, Code.COMMAND_LINE) from None


def is_ancestor(folder: Path, earlier: str, later: str) -> bool:
    """The answer is also False if this clone lacks one of the commits."""
    try:
        _git(folder, "merge-base", "--is-ancestor", "--end-of-options", earlier, later)
    except Refusal:
        return False
    return True


def tracked_files(folder: Path) -> list[Path]:
    """The files below the folder that git tracks, in submodules too. Raises Refusal."""
    if not repository_root(folder):
        return []
    names = _git(folder, "ls-files", "-z", "--recurse-submodules").split("\0")
    return [folder / name for name in names if name]


def check_out(tree: Path, commit: str, cancelled: threading.Event) -> None:
    """Check the commit out, and remove whatever an earlier run built or changed."""
    # Without this file, git would overwrite and clean whichever repository lies around the tree.
    if not (tree / ".git").is_file():
        raise Refusal(f"a run has removed or replaced {tree / '.git'}", Code.SETUP)
    git = partial(_git, tree, cancelled=cancelled)
    git("checkout", "--force", "--detach", "--no-recurse-submodules", commit)
    git("clean", "-ffdx")
    if (tree / ".gitmodules").exists():
        git("submodule", "update", "--init", "--recursive", "--force")
        git("submodule", "foreach", "--recursive", "git clean -ffdx")


def _git(folder: Path, *arguments: str, cancelled: threading.Event | None = None) -> str:
    try:
        git = subprocess.Popen(
            ["git", "-C", str(folder), "-c", f"core.hooksPath={os.devnull}", *arguments],
            env={key: text for key, text in os.environ.items() if key not in _LOCATION_VARIABLES},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
        )
    except OSError as error:
        raise Refusal(f"git cannot be run: {error.strerror}", Code.SETUP) from None
    with git:
        printed, complaint = _communicate(git, cancelled)
    if git.returncode:
        said = " ".join(complaint.decode(errors="replace").split())
        raise Refusal(f"git {arguments[0]} failed in {folder}: {said}", Code.SETUP)
    return os.fsdecode(printed).removesuffix("\n")


def _communicate(
    git: "subprocess.Popen[bytes]", cancelled: threading.Event | None
) -> tuple[bytes, bytes]:
    """A checkout can download for minutes, and would go on writing after a cancel."""
    while True:
        try:
            return git.communicate(timeout=_CANCEL_POLL_SECONDS if cancelled else None)
        except subprocess.TimeoutExpired:
            if cancelled and cancelled.is_set():
                _terminate_with_children(git.pid)


def _terminate_with_children(pid: int) -> None:
    """Git shares our process group, so that it can ask for a password at the terminal."""
    with contextlib.suppress(psutil.Error):
        for each in (git := psutil.Process(pid), *git.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                each.terminate()
