"""Running today's definition of a test on another commit's code, for `ab` and `bisect`."""

import contextlib
import os
import shutil
import signal
import subprocess
from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from job_wrapper.backends import find_backend
from job_wrapper.errors import Refusal
from job_wrapper.record.context import Purpose
from job_wrapper.record.folder import with_stage_runs
from job_wrapper.record.run import RunRecord
from job_wrapper.record.verdict import Code, Status
from job_wrapper.runner import placement
from job_wrapper.runner.git import Repository, check_out
from job_wrapper.runner.request import RunRequest, TestResult
from job_wrapper.runner.retry import run_test
from job_wrapper.runner.session import Reporter, Session
from job_wrapper.runner.stages.requests import backend_of
from job_wrapper.suite import Test
from job_wrapper.suite.schema.variables import pairs

# It prints the folders from which a Python imports, those of editable installs among them.
_WHERE_PYTHON_LOOKS = """
import importlib.metadata, json, sys, urllib.parse
print(*sys.path, sep="\\n")
for package in importlib.metadata.distributions():
    source = json.loads(package.read_text("direct_url.json") or "{}")
    if source.get("dir_info", {}).get("editable"):
        print(urllib.parse.unquote(urllib.parse.urlparse(source["url"]).path))
"""
_ASKING_SECONDS = 30
_SIGNAL_SECONDS = 0.2


class Cancelled(Exception):
    """A signal or `job-wrapper cancel` has stopped the work. The session knows which signal."""


class Checkouts(contextlib.ExitStack):
    """The worktrees of one command. Use it in a `with` block, whose end removes them."""

    def __init__(self, request: RunRequest) -> None:
        """Raises Refusal."""
        super().__init__()
        find_backend(request.backend)
        placement.ready(request)
        # A retry would hide a flaky failure, and a reused stage would be another commit's work.
        self.request = replace(request, settings=replace(request.settings, retries=0, force=True))
        self.test, self.session = request.test, Session(Reporter())
        self.repository = Repository(self.test.source.file.parent)
        if not self.test.folder.resolve().is_relative_to(root := self.repository.root):
            raise Refusal(f"{self.test.folder} is outside {root}", Code.CONFIGURATION)

    def add(self, role: str = "commit") -> "Checkout":
        with self.noticing_a_cancel():
            return Checkout(self, self.enter_context(self.repository.worktree()), role)

    @property
    def remote_backend(self) -> str | None:
        """The name of a back end other than this machine that the test uses, if there is one."""
        of_stages = [backend_of(self.request, stage) for stage in self.test.stages or ()]
        return next((name for name in of_stages or [self.request.backend] if name != "local"), None)

    @property
    def warning(self) -> str | None:
        """A mistake in the test that only the user can mend."""
        test, root = self.test, self.repository.root
        scripts = [test.run.script, test.run.prepare, *(each.script for each in test.stages or ())]
        if not any(f"{root}/" in (script or "") for script in scripts):
            return None
        return f"the script names {root}, so every commit uses your own copy of what it names there"

    @cached_property
    def variables(self) -> dict[str, str]:
        return {**os.environ, **self.test.variables(os.environ)}

    @cached_property
    def python_path(self) -> list[str]:
        """Where the workload's Python imports from. There is none if there is no Python."""
        search = self.variables.get("PATH")
        if python := shutil.which("python", path=search) or shutil.which("python3", path=search):
            with contextlib.suppress(OSError, subprocess.SubprocessError):
                said = subprocess.run(
                    [python, "-c", _WHERE_PYTHON_LOOKS],
                    cwd="/",
                    env=self.variables,
                    stdin=subprocess.DEVNULL,
                    capture_output=True,
                    timeout=_ASKING_SECONDS,
                )
                return os.fsdecode(said.stdout).splitlines()
        return []

    @contextlib.contextmanager
    def noticing_a_cancel(self) -> Iterator[None]:
        """Raise Cancelled after a cancel. Ctrl-C reaches git too, whose failure is then no news."""
        try:
            yield
        except Refusal:
            if not self.session.cancelled.wait(_SIGNAL_SECONDS):
                raise
        if self.session.cancelled.is_set():
            raise Cancelled


class Checkout:
    """One worktree, with the test as it runs there."""

    def __init__(self, owner: Checkouts, tree: Path, role: str) -> None:
        self._owner, self.tree, self._role = owner, tree, role
        self.commit: str | None = None
        self.is_prepared = False

    @property
    def title(self) -> str:
        return f"{self._role} {self.commit[:10] if self.commit else '(the working tree)'}"

    def switch_to(self, commit: str | None) -> None:
        """Check out the commit, or for None the user's working tree. Raises Refusal."""
        repository, self.commit, self.is_prepared = self._owner.repository, commit, False
        with self._owner.noticing_a_cancel():
            check_out(
                self.tree, commit or repository.resolve("HEAD"), self._owner.session.cancelled
            )
            try:
                if not commit:
                    repository.copy_changes(self.tree)
            except OSError as error:
                raise Refusal(f"the working tree cannot be copied: {error}", Code.SETUP) from None
        self.test = self._moved_test()
        if not self.test.folder.is_dir():
            where = commit[:10] if commit else "the files that git does not ignore"
            raise Refusal(f"the test's working directory is not in {where}", Code.CONFIGURATION)
        self.test = placement.ready(RunRequest(self.test, self._owner.request.settings)).test

    def run(self, change: Callable[[Test], Test] = lambda test: test) -> RunRecord:
        """Run the test, as `change` makes it. On this machine only the first run has `prepare`."""
        owner, test, settings = self._owner, self.test, self._owner.request.settings
        if settings.purpose is Purpose.AB:  # An upload would disturb the next run.
            settings = replace(settings, upload=None)
        if self.is_prepared and not owner.remote_backend:
            test = test.model_copy(update={"run": test.run.model_copy(update={"prepare": None})})
        result = TestResult(test := change(test), test.name)
        with owner.noticing_a_cancel():
            run_test(RunRequest(test, settings), result, owner.session)
        if (record := result.attempts[-1]).verdict.status is Status.CANCELLED:
            owner.session.cancel_signal = owner.session.cancel_signal or signal.SIGTERM
            raise Cancelled
        self.is_prepared = self.is_prepared or record.verdict.ran_through
        return record

    def _moved_test(self) -> Test:
        test = self._owner.test
        suite_folder, folder = map(self._in_tree, (test.source.file.parent, test.folder))
        # An absolute working directory would lead back to the user's checkout.
        definition = test.definition()
        definition["working_dir"] = os.path.relpath(folder, suite_folder)
        if not self._owner.remote_backend and (search_paths := self._search_paths()):
            definition["run"]["env"] = pairs(test.run.env or {}) | search_paths
        suite_folder.mkdir(parents=True, exist_ok=True)
        return Test.from_definition(definition, suite_folder / test.source.file.name, test.is_smoke)

    def _search_paths(self) -> dict[str, str]:
        """After `pip install -e .` every commit would import the user's code, and seem the same."""
        variables, root = self._owner.variables, self._owner.repository.root
        paths = {}
        for name, folders in (
            ("PYTHONPATH", self._owner.python_path),
            ("PATH", variables.get("PATH", "").split(os.pathsep)),
        ):
            own = [each for each in map(Path, folders) if each.is_absolute()]
            # What is not there yet, such as a build's programs, `prepare` may make.
            moved = [self._in_tree(each) for each in own if each.resolve().is_relative_to(root)]
            if moved:
                first = dict.fromkeys(map(str, moved))
                paths[name] = os.pathsep.join(filter(None, [*first, variables.get(name)]))
        return paths

    def _in_tree(self, path: Path) -> Path:
        return self.tree / path.resolve().relative_to(self._owner.repository.root)


def discard(record: RunRecord) -> None:
    """Delete a trial whose numbers have been read. Hundreds of them would bury the other runs."""
    for folder in with_stage_runs(record.folder):
        with contextlib.suppress(OSError):
            folder.delete()
