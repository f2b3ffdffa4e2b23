"""Making the tests of one command take turns if they would write over each other's files."""

import contextlib
import fcntl
import glob
import itertools
import json
import os
import threading
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path, PurePath

from job_wrapper.backends import find_backend
from job_wrapper.errors import Refusal
from job_wrapper.record.files import to_json_bytes
from job_wrapper.record.home import home, new_run_id
from job_wrapper.runner.definitions import masker_for
from job_wrapper.runner.request import RunRequest
from job_wrapper.runner.session import Session
from job_wrapper.runner.stages.requests import Upstream, backend_of, triggered_request
from job_wrapper.suite import Test
from job_wrapper.suite.schema.stage import Stage
from job_wrapper.suite.stage_tests import stage_test

# A test inherits these from our environment only if its `env` asks for them.
_RESULT_VARIABLES = ("TEST_OUTPUT_JSON", "METRICS_OUTPUT_JSON")
_POLL_SECONDS = 0.1


@dataclass(frozen=True)
class Footprint:
    """The absolute paths that a test uses, each with all below it. `reads` may hold globs."""

    writes: list[str]
    reads: list[str]

    @classmethod
    def of(cls, request: RunRequest) -> "Footprint":
        """A footprint covers the tests that this one triggers, and the links as they are now."""
        patterns = [(real_path(folder), pattern) for folder, pattern in _inputs(request)]
        matches = [
            folder / match
            for folder, pattern in patterns
            for match in (pattern, *glob.glob(pattern, root_dir=folder, recursive=True))
        ]
        return cls(_through_links(written_by(request)), _through_links(matches))

    def collision(self, other: "Footprint") -> str | None:
        """Return a path that one of the two writes, and that the other writes or reads."""
        for one, another in ((self, other), (other, self)):
            for path in one.writes:
                if any(_overlap(path, used) for used in (*another.writes, *another.reads)):
                    return path
        return None


def written_by(request: RunRequest) -> Iterator[Path]:
    """The files and folders that the test is known to write. Links are not resolved."""
    test = request.test
    if not test.stages:
        yield from _written_by_script(test, request.backend)
    upstream_outputs = [*(test.inputs or ())]
    for stage in test.stages or ():
        yield from written_by_stage(request, stage, upstream_outputs)
        upstream_outputs += stage.outputs or ()


def written_by_stage(
    request: RunRequest, stage: Stage, upstream_outputs: Iterable[str] = ()
) -> Iterator[Path]:
    """`upstream_outputs` are the outputs so far, which a trigger copies to its test's folder."""
    if stage.trigger:
        child = triggered_request(request, stage, Upstream("", [*upstream_outputs]))
        if child.test.folder != request.test.folder:
            yield from (child.test.folder / path for path in upstream_outputs)
        yield from written_by(child)
    else:
        yield from _written_by_script(stage_test(request.test, stage), backend_of(request, stage))


def _written_by_script(test: Test, backend: str) -> Iterator[Path]:
    # The outputs of a remote stage count too, since they are restored here.
    paths: list[Path | str | None] = [*(test.outputs or ())]
    if not _is_remote(backend):
        paths += [test.run.artifact_path, *map(test.variables(os.environ).get, _RESULT_VARIABLES)]
        paths += map(before_any_glob, test.run.results or ())
    return (test.folder / path for path in paths if path)


def before_any_glob(pattern: str) -> Path:
    """The folder in which a pattern's files may appear, or the one file that it names."""
    return Path(*itertools.takewhile(lambda part: not glob.has_magic(part), Path(pattern).parts))


def _is_remote(backend: str) -> bool:
    try:
        return find_backend(backend).is_remote
    except Refusal:  # the attempt will say so, and run nothing
        return True


def _inputs(request: RunRequest) -> Iterator[tuple[Path, str]]:
    for stage in request.test.stages or ():
        yield from ((request.test.folder, pattern) for pattern in stage.inputs or ())
        if stage.trigger:
            yield from _inputs(triggered_request(request, stage, Upstream("")))


def _through_links(paths: Iterable[Path]) -> list[str]:
    """Return each path, where it leads, and where the links below it lead."""
    found: set[Path] = set()
    walked: set[Path] = set()
    due = [path for path in paths if "\0" not in str(path)]
    while due:
        real = real_path(path := due.pop())
        if os.path.exists(real) and not (os.path.isfile(real) or os.path.isdir(real)):
            continue  # any number of tests can share /dev/null
        found |= {real, own_path(path)}
        if walked.isdisjoint([real, *real.parents]):
            walked.add(real)
            for parent, subfolders, files in os.walk(real):
                due += filter(os.path.islink, (Path(parent, name) for name in subfolders + files))
    return sorted(str(path) for path in found if found.isdisjoint(path.parents))


def real_path(path: Path) -> Path:
    """Unlike `Path.resolve`, this does not raise for a loop of links."""
    return Path(os.path.realpath(path))


def own_path(path: Path) -> Path:
    """Follow every link but the last, since an output may itself be a link to a source."""
    return Path(os.path.normpath(real_path(path.parent) / path.name))


def _overlap(path: str, pattern: str) -> bool:
    """Whether the path is, holds or is below something that the pattern can match."""
    for part, wanted in zip(PurePath(path).parts, PurePath(pattern).parts, strict=False):
        if wanted == "**":
            return True
        if part != wanted and not fnmatchcase(part, wanted):
            return False
    return True


class _Claim:
    """A test's wish to have its paths to itself. It is granted when the test's turn comes."""

    def __init__(self, request: RunRequest) -> None:
        self.request, self.is_granted = request, False
        self._collisions: dict[_Claim, str | None] = {}

    def collision(self, rival: "_Claim") -> str | None:
        if rival not in self._collisions:
            self._collisions[rival] = self.footprint.collision(rival.footprint)
        return self._collisions[rival]

    @cached_property
    def name(self) -> str:
        return masker_for(self.request.test).mask_name(self.request.test.name)

    @cached_property
    def footprint(self) -> Footprint:
        """A footprint takes a walk through folders, so it is made only once there is a rival."""
        return Footprint.of(self.request)


class RequestQueue:
    """Hands out a command's tests in order, but passes over those that would have to wait.

    If all of them would, the first is handed out. It then waits in `turn`, and says for what.
    """

    def __init__(self, requests: Iterable[RunRequest]) -> None:
        self._waiting, self._running = [*map(_Claim, requests)], list[_Claim]()
        self._lock = threading.Lock()

    def __iter__(self) -> Iterator[RunRequest]:
        """Each thread has an iterator of its own. A test runs until the next is asked for."""
        while claim := self._take():
            yield claim.request
            with self._lock:
                self._running.remove(claim)

    def _take(self) -> _Claim | None:
        with self._lock:
            if not self._waiting:
                return None
            free = (
                claim
                for at, claim in enumerate(self._waiting)
                if not any(map(claim.collision, self._running + self._waiting[:at]))
            )
            self._waiting.remove(claim := next(free, self._waiting[0]))
            self._running.append(claim)
            return claim


_claims: list[_Claim] = []
_lock = threading.Lock()


@contextlib.contextmanager
def turn(request: RunRequest, session: Session) -> Iterator[bool]:
    """Wait until no other test is in the way. Yield False if a cancel ends the wait.

    A test claims all of its paths at once, those of the tests that it triggers included. These
    never wait, so there can be no deadlock.
    """
    claim = _Claim(request)
    if request.settings.invocation_size == 1:
        yield True
    elif request.triggered_by:
        with _claim_on_disk(claim):
            yield True
    else:
        _claims.append(claim)
        try:
            yield _wait(claim, session)
        finally:
            with _lock:
                _claims.remove(claim)


def _wait(claim: _Claim, session: Session) -> bool:
    said = None
    while True:
        with _lock:
            if not (obstacle := next(_obstacles(claim), None)):
                claim.is_granted = True
                return True
        if obstacle != said:
            said, mask = obstacle, masker_for(claim.request.test).mask_text
            name, path = obstacle
            session.reporter.note("", f"{claim.name} waits for {name}, as both use {mask(path)}.")
        if session.cancelled.wait(_POLL_SECONDS):
            return False


def _obstacles(claim: _Claim) -> Iterator[tuple[str, str]]:
    """Yield the name of each test that is in the way, and the path that it collides at."""
    settings = claim.request.settings
    for rival in list(_claims):
        is_ahead = rival.is_granted or rival.request.settings.position < settings.position
        if is_ahead and (path := claim.collision(rival)):
            yield rival.name, path
    for name, footprint in _triggered_tests(settings.invocation):
        if path := claim.footprint.collision(footprint):
            yield name, path


@contextlib.contextmanager
def _claim_on_disk(claim: _Claim) -> Iterator[None]:
    """A triggered test may outlast its parent's claim, in another process, so it keeps a file."""
    path = _folder() / f"{claim.request.settings.invocation}.{new_run_id()}"
    with contextlib.ExitStack() as stack:
        with contextlib.suppress(OSError):  # its attempt will say what is wrong with the disk
            _folder().mkdir(parents=True, exist_ok=True)
            file = stack.enter_context(path.open("wb", buffering=0))
            stack.callback(path.unlink, missing_ok=True)
            fcntl.flock(file, fcntl.LOCK_EX)
            file.write(to_json_bytes([claim.name, vars(claim.footprint)]))
        yield


def _triggered_tests(invocation: str) -> Iterator[tuple[str, Footprint]]:
    """Yield the triggered tests that run. Until its file is whole, its parent's claim holds."""
    for path in _folder().glob(f"{invocation}.*"):
        with contextlib.suppress(OSError, ValueError), path.open("rb") as file:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                name, footprint = json.load(file)
                yield name, Footprint(**footprint)


def _folder() -> Path:
    return home() / "turns"
