"""Moving a stage's old outputs out of its way, and putting back those that it did not make again.

They are only ever renamed while the stage runs, so a kill at any moment loses nothing.
"""

import contextlib
import os
import re
import shutil
from collections.abc import Collection, Iterator
from pathlib import Path

from job_wrapper.deadline import Deadline, no_deadline
from job_wrapper.record.files import chunks_of, replace_file
from job_wrapper.record.folder import RunFolder

# This shelf is in the working directory, for when the state folder is on another file system.
NEARBY = ".job-wrapper-old-outputs"
_REPLACED = ".replaced"


def shelf_of(folder: RunFolder) -> Path:
    """The shelf is beside the runs and not in one, since CI agents upload a run's folder whole."""
    return folder.path.parent.parent / "old-outputs"


def set_aside(output: str, staying: Collection[Path], folder: RunFolder) -> None:
    """Shelve an output's files. If one cannot be moved, its stamp tells whether it is rewritten."""
    for file in _entries(Path(output)):
        if file in staying:
            continue
        for shelf in (shelf_of(folder), Path(NEARBY)):
            with contextlib.suppress(OSError):
                (target := shelf / folder.run_id / file).parent.mkdir(parents=True, exist_ok=True)
                file.rename(target)
                break
    # A script may count on its output folder being there, but `make` takes one for done.
    if os.path.isdir(output) and not os.path.islink(output) and _is_a_make_target(output):
        _remove_empty_folders(Path(output))


def waiting(folder: RunFolder) -> Iterator[Path]:
    """What the run has set aside, by its place in the working directory."""
    for shelf in (shelf_of(folder) / folder.run_id, Path(NEARBY, folder.run_id)):
        yield from (file.relative_to(shelf) for file in _entries(shelf))


def put_back(working_dir: Path, folder: RunFolder, deadline: Deadline) -> Path | None:
    """Restore the old outputs. If some were replaced, return the folder that keeps them."""
    kept, nearby = shelf_of(folder) / folder.run_id, working_dir / NEARBY / folder.run_id
    for shelf in (kept, nearby):
        for file in _entries(shelf):
            if not os.path.lexists(place := working_dir / file.relative_to(shelf)):
                with contextlib.suppress(OSError):
                    place.parent.mkdir(parents=True, exist_ok=True)
                    file.rename(place)
    for file in _entries(nearby):
        with contextlib.suppress(OSError):
            _move_across(file, kept / file.relative_to(nearby), deadline)
    replaced = None
    for shelf in (kept, nearby):
        _remove_empty_folders(shelf)
        with contextlib.suppress(OSError):  # under its new name, nothing is put back from it again
            replaced = shelf.rename(f"{shelf}{_REPLACED}")
    with contextlib.suppress(OSError):
        nearby.parent.rmdir()
    return replaced


def tidy_up(folder: RunFolder) -> None:
    """Drop what pruned runs replaced, and put back what lost runs set aside.

    If those were put back later, while this run's stage is at work, they would pass for new.
    """
    with contextlib.suppress(OSError):
        for kept in shelf_of(folder).iterdir():
            run = RunFolder(folder.path.parent / kept.name.removesuffix(_REPLACED))
            if kept.suffix == _REPLACED:
                if not run.path.exists():
                    shutil.rmtree(kept, ignore_errors=True)
            elif (journal := run.journal()) and journal.outputs_dir:
                with run.claimed_if_free() as is_lost:
                    if is_lost:
                        put_back(Path(journal.outputs_dir), run, no_deadline)


def _entries(path: Path) -> Iterator[Path]:
    """Files, and links to files. What a link inside a folder leads to may be anyone's data."""
    if os.path.isfile(path):
        yield path
    for parent, _, names in os.walk(path):
        files = (Path(parent, name) for name in names)
        yield from (file for file in files if os.path.islink(file) or os.path.isfile(file))


def _move_across(file: Path, target: Path, deadline: Deadline) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    if file.is_symlink():
        target.symlink_to(os.readlink(file))
    else:
        replace_file(target, chunks_of(file, deadline))
        shutil.copystat(file, target)
    file.unlink()


def _is_a_make_target(output: str) -> bool:
    rule = re.compile(rb"^(?:[^\s:=#]+ +)*%s/? *:(?!=)" % re.escape(os.fsencode(output)), re.M)
    for name in ("GNUmakefile", "makefile", "Makefile"):
        with contextlib.suppress(OSError):
            return bool(rule.search(Path(name).read_bytes()))
    return False


def _remove_empty_folders(top: Path) -> None:
    for parent, _, _ in os.walk(top, topdown=False):
        with contextlib.suppress(OSError):
            os.rmdir(parent)
