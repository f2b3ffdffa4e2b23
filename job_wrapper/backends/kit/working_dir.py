"""Which files of a test's folder are sent, and keeping known secrets out of them."""

import contextlib
import functools
import io
import os
import shutil
import tempfile
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import BinaryIO

from job_wrapper.backends.contract import Job, bad_config
from job_wrapper.backends.kit.ignore_rules import OuterRules, Rules, is_ignored_by, read_rules
from job_wrapper.deadline import no_deadline
from job_wrapper.masking.files import Unmaskable, copy_masked, holds_secret, masked_path
from job_wrapper.masking.masker import Masker
from job_wrapper.masking.secrets import find_secrets, looks_secret
from job_wrapper.record.home import home
from job_wrapper.store.old_outputs import NEARBY
from job_wrapper.store.workload_files import stamp_of
from job_wrapper.suite.faults import SuiteError
from job_wrapper.suite.schema.variables import find_env_file, read_env_file
from job_wrapper.units import format_size

MOST_WORKING_BYTES = 500 << 20

_NEVER_SENT = {".git", ".venv", "venv", "__pycache__", NEARBY}
_MOST_NOTICES = 5


def list_working_dir(
    folder: Path | str,
    ignore_files: tuple[str, ...] = (".gitignore",),
    *,
    inputs: Iterable[str] | None = None,
) -> dict[str, Path]:
    """The files to send, by relative path. Links are followed, as the targets are not there.

    `inputs`, a test's own, are files, folders and globs that go even if they are ignored.
    """
    root, total = Path(folder), 0
    if not root.is_dir():
        raise bad_config(f"the working_dir {root} does not exist")
    sizes: dict[Path, int] = {}
    with reading_working_dir():
        for path in unignored_files(root, ignore_files, inputs or ()):
            if path not in sizes:
                with path.open("rb") as file:  # so that one we may not read is refused now
                    total += sizes.setdefault(path, file.seek(0, os.SEEK_END))
            if total > MOST_WORKING_BYTES:
                raise bad_config(
                    f"the working_dir {root} holds more than the "
                    f"{format_size(MOST_WORKING_BYTES)} that can be sent; list large files, such "
                    f"as {max(sizes, key=sizes.__getitem__)}, in its .gitignore"
                )
        return {_name_of(path, root): path for path in sizes}


@contextlib.contextmanager
def reading_working_dir() -> Iterator[None]:
    try:
        yield
    except (OSError, ValueError) as error:
        raise bad_config(f"the working_dir cannot be sent: {error}") from None


def open_source(source: Path | bytes) -> BinaryIO:
    return io.BytesIO(source) if isinstance(source, bytes) else source.open("rb")


def is_executable(source: Path | bytes) -> bool:
    return isinstance(source, Path) and bool(source.stat().st_mode & 0o100)


def input_files(root: Path, inputs: Iterable[str]) -> Iterator[Path]:
    """The files that these files, folders and globs stand for, ignored or not."""
    for pattern in map(os.path.normpath, inputs):
        for path in [root / pattern] if (root / pattern).exists() else root.glob(pattern):
            if path.is_dir():
                yield from _walk(path, (), [], None, _off_limits(root))
            elif path.is_file():
                yield path


def unignored_files(
    root: Path, ignore_files: tuple[str, ...], inputs: Iterable[str]
) -> Iterator[Path]:
    outer = OuterRules(root) if ".gitignore" in ignore_files else None
    yield from _walk(root, ignore_files, [], outer, _off_limits(root))
    yield from input_files(root, inputs)


def _off_limits(root: Path) -> set[Path]:
    """The folders that no link may lead to: a parent would bring along all that lies beside us."""
    return {root.resolve(), *root.resolve().parents, home().resolve()}


def _name_of(path: Path, root: Path) -> str:
    name = path.relative_to(root).as_posix()
    if os.fsencode(name).decode(errors="replace") != name:
        raise ValueError(f"the name {name!r} is not UTF-8")
    return name


def _walk(
    folder: Path,
    ignore_files: tuple[str, ...],
    rules: Rules,
    outer: OuterRules | None,
    off_limits: set[Path],
) -> Iterator[Path]:
    for name in ignore_files:
        if (folder / name).is_file():
            rules = [(folder, read_rules(folder / name)), *rules]
    for path in sorted(folder.iterdir()):
        if path.name in _NEVER_SENT or _is_ignored(path, rules, outer):
            continue
        if path.is_file():
            yield path
        elif path.is_dir() and (real := path.resolve()) not in off_limits:
            yield from _walk(path, ignore_files, rules, outer, off_limits | {real})


def _is_ignored(path: Path, rules: Rules, outer: OuterRules | None) -> bool:
    is_folder = path.is_dir()
    if (verdict := is_ignored_by(path, is_folder, rules)) is not None:
        return verdict
    return bool(outer and outer.ignore(path, is_folder))


def masker_for(job: Job) -> Masker:
    commands = [step.command for step in job.plan.steps]
    env = {**os.environ, **job.variables}
    return Masker(find_secrets(env, commands, job.plan.secret_variables))


class SecretFilter:
    """Keeps a job's known secrets out of the files that go to a cluster or into an image."""

    def __init__(self, job: Job) -> None:
        self._job, self._masker = job, masker_for(job)
        self._notices: list[str] = []

    @property
    def notices(self) -> list[str]:
        """What was masked or held back, for the user."""
        shown, more = self._notices[:_MOST_NOTICES], len(self._notices) - _MOST_NOTICES
        return shown + [f"{more} more file(s) were masked or not sent."] * (more > 0)

    def finds_secret_in(self, text: str) -> bool:
        return self._masker.knows_secret_in(os.fsencode(text))

    def working_dir(self, ignore_files: tuple[str, ...] = (".gitignore",)) -> dict[str, Path]:
        """The files of the job's folder that are sent, by relative path. Raises Refusal."""
        folder, inputs = Path(self._job.plan.working_dir or "."), self._job.test.inputs or ()
        files = list_working_dir(folder, ignore_files, inputs=inputs)
        with reading_working_dir():
            return self.apply(files, exact=frozenset(input_files(folder, inputs)))

    def apply(
        self, files: Mapping[str, Path], exact: frozenset[Path] = frozenset()
    ) -> dict[str, Path]:
        """The files, with a masked copy, or nothing, for each that has a secret. Raises OSError.

        Those in `exact` are never masked: a stage would take the copy for the real input.
        """
        sent = {}
        for name, path in files.items():
            shown = masked_path(name, self._masker)
            try:
                if shown != name:
                    raise Unmaskable("its name holds a secret")
                if self._is_env_file_with_secrets(path):
                    raise Unmaskable("it is an environment of the suite, and holds a secret")
                copy = _masked_copy(path, str(stamp_of(path)), self._masker.secrets)
                if copy and path in exact:
                    raise Unmaskable("it holds a secret, and an input is not masked")
            except Unmaskable as why:
                self._notices.append(f"{shown} was not sent: {why}.")
                continue
            if copy:
                self._notices.append(f"{shown} holds a secret, so a masked copy was sent.")
            sent[name] = copy or path
        return sent

    def _is_env_file_with_secrets(self, path: Path) -> bool:
        """Whether it is a suite's `<env>.env` with a secret, even one that this job does not use.

        The job gets its own environment as variables, and could not mask another's secrets.
        """
        if path.suffix != ".env":
            return False
        found = find_env_file(self._job.test.source.file.parent, path.stem)
        if not (found and found.samefile(path)):
            return False
        try:
            variables = read_env_file(path)
        except SuiteError:  # no test can use it, so it is an ordinary file
            return False
        named = self._job.plan.secret_variables
        return bool(find_secrets(variables, (), named)) or any(
            value and (name in named or looks_secret(name, value))
            for name, value in variables.items()
        )


# A job is packed once to check it and again to send it. The stamp keeps the answer fresh.
@functools.lru_cache(maxsize=1 << 16)
def _masked_copy(path: Path, _stamp: str, secrets: frozenset[str]) -> Path | None:
    """Return a masked copy, or None if the file has no secret. Raises OSError or Unmaskable."""
    masker = _masker_of(secrets)
    if not holds_secret(path, masker):
        return None
    copy = Path(tempfile.mkdtemp(dir=_scratch().name), path.name)
    copy_masked(path, copy, masker, no_deadline)
    shutil.copymode(path, copy)
    return copy


@functools.cache
def _masker_of(secrets: frozenset[str]) -> Masker:
    return Masker(secrets)


@functools.cache
def _scratch() -> "tempfile.TemporaryDirectory[str]":
    """The folder for masked copies, which is removed when this process exits."""
    return tempfile.TemporaryDirectory(prefix="job-wrapper-masked-")
