"""Knowing a stage by its content, and which run has already done it."""

import contextlib
import glob
import hashlib
import json
import os
import re
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from job_wrapper.backends import Fault
from job_wrapper.backends.images import ImageBuilder, image_name
from job_wrapper.errors import Refusal
from job_wrapper.record.files import replace_file, to_json_bytes
from job_wrapper.record.home import home
from job_wrapper.record.verdict import Code
from job_wrapper.runner.definitions import masker_for
from job_wrapper.runner.session import Session
from job_wrapper.runner.stages.outputs import files_in
from job_wrapper.suite import Test
from job_wrapper.suite.compute import compute_file
from job_wrapper.suite.kubernetes import Kubernetes
from job_wrapper.wrapper.stage_outputs import digest_of
from job_wrapper.wrapper.workload_files import stamp_of
from uploaders import Courier, Task, parse_uri

_STORE_SECONDS = 15
# These say who runs a test and when, and change nothing that it makes.
_BESIDE_THE_POINT = ("team", "group", "frequency", "stable", "repeated_run", "backend")
_PROGRAM = re.compile(r"(?<![\w./-])[\w./-]+\.(?:py|sh)\b")


def input_files(test: Test) -> set[str]:
    """Raises Refusal if an input is not there."""
    found: set[str] = set()
    for pattern in test.inputs or ():
        is_literal = os.path.exists(test.folder / pattern)
        paths = (
            [pattern] if is_literal else glob.glob(pattern, root_dir=test.folder, recursive=True)
        )
        if not paths:
            raise Refusal(f"its input {pattern} is not in {test.folder}", Code.CONFIGURATION)
        found.update(files_in(test.folder, paths))
    return found


class Fingerprint:
    """Of a stage as it stands now. `test` is without the URLs that earlier stages pass on."""

    def __init__(self, test: Test, backend: str, upload: str | None, session: Session) -> None:
        self._test, self._upload, self._backend, self._session = test, upload, backend, session
        self._stamps = self._stamp()
        definition = {k: v for k, v in test.definition().items() if k not in _BESIDE_THE_POINT}
        self._image = self._identify_image()
        try:
            contents = {path: digest_of(test.folder / path) for path in self._stamps}
        except OSError as error:
            message = f"its input {error.filename} cannot be read: {error.strerror}"
            raise Refusal(message, Code.CONFIGURATION) from None
        facts = [definition, test.variables(os.environ), self._image]
        # Masked, so that a new token does not make it a new stage.
        text = json.dumps([masker_for(test).mask_values(facts), backend, contents], sort_keys=True)
        self._name = f"{hashlib.sha256(text.encode()).hexdigest()}.json"

    @property
    def still_holds(self) -> bool:
        """An input or a tag that changed while the stage ran may have been read either way."""
        try:
            has_moved = isinstance(self._image, list) and self._identify_image() != self._image
            return not has_moved and self._stamp() == self._stamps
        except Refusal:
            return False

    def known_runs(self) -> Iterator[str]:
        """This machine's, and then the store's, for an agent that starts with nothing."""
        if here := _run_id_in(self._path):
            yield here
        if self._upload:
            with tempfile.TemporaryDirectory() as scratch:
                copy = Path(scratch, self._name)
                _carry_out(Task("get", self._uri, path=copy), _STORE_SECONDS)
                if (stored := _run_id_in(copy)) and stored != here:
                    yield stored

    def remember(self, run_id: str, seconds: float) -> str | None:
        """Return what went wrong, if anything."""
        entry = to_json_bytes({"run_id": run_id})
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(self._path, entry)
        except OSError as error:
            return f"{self._path}: {error.strerror}"
        if not self._upload:
            return None
        return _carry_out(Task("put", self._uri, data=entry), min(seconds, _STORE_SECONDS))

    @property
    def _path(self) -> Path:
        return home() / "reuse" / self._name

    @property
    def _uri(self) -> str:
        """No test's folder in a store begins with a dot."""
        return str(parse_uri(self._upload or "").child(".reuse", self._name))

    def _identify_image(self) -> str | list[str] | None:
        """A tag's digests, where its registry gives them, or else the image's name."""
        section = getattr(self._test, self._backend, None)
        image = getattr(section, "image", None)
        if isinstance(section, Kubernetes):
            image = section.workload_image
        if not isinstance(image, str) or "@" in image or self._session.cancelled.is_set():
            return image_name(image, self._test.folder) if image else None
        builder = ImageBuilder()
        try:
            with self._session.stopping_with(lambda _hurry: builder.cancel()):
                return builder.digests_of(image)
        except (Fault, Refusal) as error:
            doubt = "If the tag has moved, reuse will not notice; a digest needs no look-up"
            self._session.observer.note("", f"{image} could not be looked up: {error}. {doubt}.")
            return image

    def _stamp(self) -> dict[str, list[int] | None]:
        test, compute = self._test, compute_file(self._test)
        # Forgetting to list convert.py among the inputs must not hide a change to it.
        programs = _PROGRAM.findall(f"{test.run.prepare or ''} {test.run.script}")
        programs += [os.path.relpath(compute, test.folder)] if compute else []
        files = input_files(test) | {
            path for path in programs if os.path.isfile(test.folder / path)
        }
        files -= set(files_in(test.folder, test.outputs)) - set(test.inputs or ())
        return {path: stamp_of(test.folder / path) for path in files}


def _run_id_in(path: Path) -> str | None:
    with contextlib.suppress(OSError, ValueError, TypeError, KeyError, RecursionError):
        return str(json.loads(path.read_bytes())["run_id"])
    return None


def _carry_out(task: Task, seconds: float) -> str | None:
    deadline = time.monotonic() + seconds
    with Courier() as courier:
        return courier.run([task], lambda: deadline)[0].error
