"""The key of a stage with `cache: true`: what the stage reads, and which run has that key.

The key covers the stage's definition, back end, image, compute file and variables, and the content
and executable bit of its files. Secrets count too, since we cannot tell which of them change the
outputs. So the stored key is an scrypt hash, which makes guessing one slow.

A stage runs again, and its log says why, if a file cannot be read, the registry does not give its
image's digest in 30 s, or its kept outputs were pruned, damaged or masked.
"""

import contextlib
import glob
import hashlib
import json
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path

from job_wrapper.backends import Fault, find_backend
from job_wrapper.backends.images import ImageBuilder, image_name
from job_wrapper.backends.kit.working_dir import is_executable, unignored_files
from job_wrapper.errors import Refusal
from job_wrapper.record.files import digest_of, replace_file, to_json_bytes
from job_wrapper.record.home import home, homes
from job_wrapper.record.summary import OUTPUT_FILE
from job_wrapper.record.verdict import Code
from job_wrapper.runner.git import tracked_files
from job_wrapper.runner.request import RunRequest
from job_wrapper.runner.session import Session
from job_wrapper.runner.turns import before_any_glob, own_path, real_path, written_by_stage
from job_wrapper.store.folder_walk import Omission, files_below
from job_wrapper.store.old_outputs import NEARBY
from job_wrapper.store.remote import RunStore
from job_wrapper.store.workload_files import stamp_of
from job_wrapper.suite import Test
from job_wrapper.suite.compute import compute_file
from job_wrapper.suite.schema.backends import ImageBuild
from job_wrapper.suite.schema.stage import Stage
from job_wrapper.wrapper.user_files import is_someone_elses
from uploaders import Location, parse_uri

NOT_CONTENT = {".git", "__pycache__", NEARBY}
# A virtual environment has a file for nearly any word, such as `python` or `test`.
_NOT_SEARCHED = NOT_CONTENT | {".venv", "venv"}
_VARIABLE = re.compile(r"\$\{?([A-Za-z_]\w*)")
_SET_FOR_THE_SCRIPT = {"PWD", "OLDPWD", "SHLVL", "_", "TEST_OUTPUT_JSON", "METRICS_OUTPUT_JSON"}
_WORKING_DIR = re.compile(r"\$PWD\b|\$\{PWD\}|\$\(pwd\)|`pwd`")
_STORE_SECONDS = 15
# These keys say who runs a test and when, and change nothing that it makes.
_KEYS_THAT_DO_NOT_COUNT = ("team", "group", "frequency", "stable", "repeated_run", "backend")


@dataclass(frozen=True)
class NearbyWrites:
    """The paths that other stages, and we ourselves, write in a stage's working directory."""

    earlier: tuple[str, ...] = ()  # the outputs so far, from the working directory
    later: tuple[Path, ...] = ()  # what later stages write
    ours: tuple[Path, ...] = ()  # the stage's own results files, and the command's reports

    @classmethod
    def of(cls, request: RunRequest, stage: Stage, earlier: Iterable[str]) -> "NearbyWrites":
        stages, settings = request.test.stages or (), request.settings
        position, earlier = stages.index(stage), [*earlier]
        for trigger in (each for each in stages[:position] if each.trigger):
            made = written_by_stage(request, trigger)
            earlier += (os.path.relpath(path, request.test.folder) for path in made)
        later = [
            path for each in stages[position + 1 :] for path in written_by_stage(request, each)
        ]
        reports = [Path(path) for path in (settings.summary_file, settings.junit) if path]
        return cls((*earlier,), (*later,), (*written_by_stage(request, stage), *reports))


_NO_WRITES = NearbyWrites()


def variables_of(test: Test, backend: str) -> dict[str, str]:
    """Return the variables that the suite sets, and those of ours that the script expands."""
    names = set(_VARIABLE.findall(_commands(test))) - _SET_FOR_THE_SCRIPT
    inherited = {} if find_backend(backend).is_remote else os.environ
    return {name: inherited[name] for name in names & {*inherited}} | test.variables(os.environ)


class Dependencies:
    """The files that a cached stage is taken to read.

    Without `inputs`, those are the working directory and the outputs of earlier stages, less what
    this stage and later ones write and what git ignores. With `inputs`, they are those and the
    earlier outputs that the script names. Either way, a file counts if the script, `prepare` or a
    variable names it; outside the working directory, only a .py or .sh file does.
    """

    def __init__(
        self, test: Test, variables: Iterable[str], upload: str | None, nearby: NearbyWrites
    ) -> None:
        """`variables` are values, since `bash $BUILD` names a file as well."""
        self._test, self._earlier = test, nearby.earlier
        self._root = root = real_path(test.folder)
        self._mentions = _Mentions("\n".join([_commands(test), *variables]))
        store = parse_uri(upload) if upload else None
        folders = [*homes(), *([Path(store.key)] if store and store.scheme == "file" else [])]
        # A store or an artifact folder that holds the working directory does not hide all of it.
        above = {root, *root.parents}
        self._records = {*map(own_path, folders), *map(real_path, folders)} - above
        outputs = [root / path for path in test.outputs or ()]
        self._own = {*map(own_path, [*nearby.ours, *outputs])} - above
        self._later = {*map(own_path, nearby.later)} - above

    def files(self, inputs: Iterable[str]) -> set[str]:
        """`inputs` are what the stage's `inputs` match. Raises OSError or NoFingerprint."""
        root, test = self._root, self._test
        earlier = [path for path in self._earlier if not test.inputs or self._mentions.has(path)]
        listed = {
            own_path(root / before_any_glob(path)) for path in (*(test.inputs or ()), *earlier)
        }
        found = {file for path in (*inputs, *earlier) for file in self._below(root / path)}
        found |= {file for file in self._named() if self._is_really_named(file)}
        if not test.inputs:
            found |= {file for file in self._working_dir() if not _is_in(self._later, file)}
        if compute := compute_file(test):
            found.add(root / os.path.relpath(own_path(compute), root))
        # Another machine has the working directory at another path, and /data at the same one.
        return {
            str(file.relative_to(root) if root in file.parents else file)
            for file in found
            if not self._is_own(own_path(file) if ".." in file.parts else file, listed)
        }

    def _working_dir(self) -> set[Path]:
        """The files that git does not ignore. A .gitignore does not apply to what git tracks."""
        root = self._root
        files = set(unignored_files(root, (".gitignore",), ()))
        try:
            tracked = tracked_files(root)
        except Refusal as refusal:
            raise NoFingerprint(f"the files that git tracks cannot be listed: {refusal}") from None
        for path in {*tracked} - files - {folder for file in files for folder in file.parents}:
            is_searched = _NOT_SEARCHED.isdisjoint(path.relative_to(root).parts)
            if is_searched and path.exists() and not root.is_relative_to(real_path(path)):
                files.update(self._below(path))  # it may be a link to a folder
        return files

    def _named(self) -> Iterator[Path]:
        """Yield each file that the script names, even if it is ignored or not among `inputs`.

        Forgetting to list build.sh must not hide a change to it.
        """
        root = self._root
        yield from (file for file in self._search() if self._mentions.has(file.name))
        paths = [root / word for word in self._mentions.paths]
        yield from (
            path for path in filter(os.path.isfile, paths) if root in own_path(path).parents
        )
        # Outside the working directory, only programs count. Any folder may follow a `cd`.
        programs = [word for word in self._mentions.paths if word.endswith((".py", ".sh"))]
        for folder in {root, *filter(os.path.isdir, paths)}:
            yield from filter(os.path.isfile, (folder / program for program in programs))

    def _is_really_named(self, file: Path) -> bool:
        """Naming model.bin is not naming the dist/model.bin that a later stage copies it to."""
        if self._root in file.parents and _is_in(self._later, file):
            return all(map(self._mentions.has, file.relative_to(self._root).parts))
        return True

    def _is_own(self, file: Path, listed: set[Path]) -> bool:
        """Whether the stage or this command writes it, and no nearer path is an input."""
        for path in (file, *file.parents):
            if path in listed:
                break
            if path in self._own or path in self._records:
                return True
        is_alias = (real := real_path(file)) != file and _is_in(self._own - listed, real)
        return is_alias or _is_our_output(file)

    def _below(self, path: Path) -> Iterator[Path]:
        return files_below(path, _refuse, skipped_names=NOT_CONTENT, skipped_folders=self._records)

    def _search(self) -> Iterator[Path]:
        def on_omission(omission: Omission) -> None:
            # Only from a folder that can be entered, yet not listed, might the script read unseen.
            if os.access(omission.path, os.X_OK) and not os.access(omission.path, os.R_OK):
                _refuse(omission)

        return files_below(
            self._root, on_omission, skipped_names=_NOT_SEARCHED, skipped_folders=self._records
        )


class _Mentions:
    """Finds the names of files in a script. In doubt, a name counts as mentioned."""

    def __init__(self, text: str) -> None:
        text = _WORKING_DIR.sub(".", text)
        text += "\n" + re.sub(r"""["'\\]""", "", text)
        for module in re.findall(r"-m\s*([\w.]+)", text):  # as in `python -m models.train`
            text += f"\n{module.replace('.', '/')}.py {module.replace('.', '/')}/__main__.py"
        self._text = text
        self.paths = set(re.findall(r"[\w./-]+", text))
        words = set(re.findall(r"[\w.*?-]+", text))
        self._globs = [word for word in words if {*word} & {*"*?"} and re.search(r"\w", word)]

    def has(self, name: str) -> bool:
        if name in self._text and re.search(rf"(?<![\w.]){re.escape(name)}(?![\w.-])", self._text):
            return True
        return any(fnmatchcase(name, pattern) for pattern in self._globs)


def _commands(test: Test) -> str:
    return f"{test.run.prepare or ''}\n{test.run.script}"


def _refuse(omission: Omission) -> None:
    if omission.is_a_loss:
        raise OSError(None, omission.why, omission.path)


def _is_in(places: set[Path], file: Path) -> bool:
    return not places.isdisjoint([file, *file.parents])


def _is_our_output(file: Path) -> bool:
    """Whether the file is the summary of a `run`, or the one that our own output goes to."""
    for descriptor in (1, 2):
        with contextlib.suppress(OSError):
            if os.path.samestat(file.stat(), os.fstat(descriptor)):
                return True
    return file.name == OUTPUT_FILE and not is_someone_elses(file)


class NoFingerprint(Exception):
    """Something that the stage depends on cannot be read, so a change would go unnoticed."""


def input_files(test: Test) -> set[str]:
    """Return the files and folders that the inputs match. Raises Refusal if one is not there."""
    found: set[str] = set()
    for pattern in test.inputs or ():
        is_literal = os.path.exists(test.folder / pattern)
        paths = (
            [pattern] if is_literal else glob.glob(pattern, root_dir=test.folder, recursive=True)
        )
        if not paths:
            raise Refusal(f"its input {pattern} is not in {test.folder}", Code.CONFIGURATION)
        found.update(paths)
    return found


class Fingerprint:
    """A stage's cache key. `test` must be without the URLs that earlier stages pass on."""

    def __init__(
        self,
        test: Test,
        backend: str,
        upload: str | None,
        session: Session,
        nearby: NearbyWrites = _NO_WRITES,
    ) -> None:
        """Raises NoFingerprint or Refusal."""
        self._test, self._upload, self._backend, self._session = test, upload, backend, session
        variables = variables_of(test, backend)
        self._dependencies = Dependencies(test, variables.values(), upload, nearby)
        self._image = self._identify_image()
        self._stamps = self._stamp()
        definition = {
            k: v for k, v in test.definition().items() if k not in _KEYS_THAT_DO_NOT_COUNT
        }
        contents = {path: self._content(path) for path in self._stamps}
        self._name = f"{_key([definition, variables, self._image, backend, contents])}.json"

    def change(self) -> str | None:
        """Say what has changed since the key was made. The stage may have read either version."""
        try:
            if isinstance(self._image, list) and self._identify_image() != self._image:
                return "its image changed while it ran"
            now, before = self._stamp(), self._stamps
        except (NoFingerprint, Refusal) as why:
            return str(why)
        if changed := [path for path in now | before if now.get(path) != before.get(path)]:
            return f"{min(changed)} changed while it ran, and is not among its outputs"
        return None

    def known_runs(self) -> Iterator[str]:
        """Yield the run with this key on this machine, then the store's, for a fresh agent."""
        here = None
        with contextlib.suppress(OSError):
            here = _run_id_in(self._path.read_bytes())
        if here:
            yield here
        if self._upload:
            with RunStore(self._upload, _STORE_SECONDS) as store:
                notes = store.read([self._location(store)]).values()
            yield from (stored for stored in map(_run_id_in, notes) if stored and stored != here)

    def remember(self, run_id: str, seconds: float) -> str | None:
        """Note that the run has this key. Return what went wrong, if anything."""
        entry = to_json_bytes({"run_id": run_id})
        try:
            self._path.parent.mkdir(parents=True, exist_ok=True)
            replace_file(self._path, entry)
        except OSError as error:
            return f"{self._path}: {error.strerror}"
        if not self._upload:
            return None
        with RunStore(self._upload, min(seconds, _STORE_SECONDS)) as store:
            store.write({self._location(store): entry})
        return next(iter(store.transfers.faults), None)

    @property
    def _path(self) -> Path:
        return home() / "reuse" / self._name

    def _location(self, store: RunStore) -> Location:
        """No test's folder in a store begins with a dot."""
        return store.root.child(".reuse", self._name)

    def _identify_image(self) -> str | list[str] | None:
        """Return the digests of the image's tag, or a name that has a digest in it."""
        image = self._test.image_on(self._backend)
        if isinstance(image, ImageBuild) and not image.file:
            image = image.base  # The layer on top of it is part of the test's definition.
        if not isinstance(image, str) or "@" in image:
            return image_name(image, self._test.folder) if image else None
        self._stop_if_cancelled()
        builder = ImageBuilder()
        try:
            with self._session.stopping_with(lambda _hurry: builder.cancel()):
                return builder.digests_of(image)
        except (Fault, Refusal) as error:
            advice = "an image that is given by digest needs no look-up"
            raise NoFingerprint(f"{image} could not be looked up: {error}; {advice}") from None

    def _stamp(self) -> dict[str, list[int] | None]:
        with _reading():
            files = self._dependencies.files(input_files(self._test))
        return {path: stamp_of(self._test.folder / path) for path in files}

    def _content(self, path: str) -> tuple[str, bool]:
        self._stop_if_cancelled()
        with _reading():
            return digest_of(file := self._test.folder / path), is_executable(file)

    def _stop_if_cancelled(self) -> None:
        if self._session.cancelled.is_set():
            raise Refusal("it was cancelled")


@contextlib.contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise NoFingerprint(
            f"{error.filename or 'a file'} cannot be read: {error.strerror}"
        ) from None


def _key(facts: object) -> str:
    """Any variable or file may hold a secret, and no rule can tell which ones change the outputs.

    So all of them count. The key is stored, so it is made as a password's hash is, to make each
    guess at a secret slow. A random salt would keep two machines from finding the same key.
    """
    text = json.dumps(facts, sort_keys=True).encode()
    salt = b"job-wrapper stage"
    return hashlib.scrypt(text, salt=salt, n=1 << 15, r=8, p=3, maxmem=64 << 20, dklen=32).hex()


def _run_id_in(note: bytes) -> str | None:
    with contextlib.suppress(ValueError, TypeError, KeyError, RecursionError):
        return str(json.loads(note)["run_id"])
    return None
