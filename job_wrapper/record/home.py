"""The state folder, which holds a folder for each run."""

import contextlib
import os
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

from job_wrapper.errors import USAGE, Refusal
from job_wrapper.record.folder import RunFolder


class _Fallback(NamedTuple):
    state: Path
    warning: str


_fallback: _Fallback | None = None


def home() -> Path:
    """The state folder that this process writes to."""
    return _fallback.state if _fallback else _chosen()


def homes() -> list[Path]:
    """The state folders that this process reads: after a fallback, the chosen one as well."""
    return list(dict.fromkeys([home(), _chosen()]))


def fallback_warning() -> str | None:
    return _fallback.warning if _fallback else None


def _probe(state: Path) -> None:
    (probe := state / "runs" / f".probe-{new_run_id()}").mkdir(parents=True)
    probe.rmdir()


def find_writable_home(write: Callable[[Path], None] = _probe, exit_code: int = USAGE) -> None:
    """From now on, `home` is the first state folder for which `write` raises no OSError."""
    global _fallback
    try:
        return write(_chosen())
    except OSError as error:
        problem = f"{_chosen()} cannot be written ({error.strerror})"
    # Containers often have a read-only home, and that is no reason to refuse a job.
    for base in (os.environ.get("TMPDIR") or "/tmp", "/dev/shm"):
        state = Path(base, f"job-wrapper-{os.getuid()}").absolute()
        with contextlib.suppress(OSError):
            _make_private(state)
            write(state)
            advice = "set JOB_WRAPPER_HOME to that for the other commands"
            _fallback = _Fallback(state, f"{problem}, so the record is under {state}; {advice}.")
            return None
    raise Refusal(f"{problem}; set JOB_WRAPPER_HOME to a folder that can", exit_code)


def _chosen() -> Path:
    if chosen := os.environ.get("JOB_WRAPPER_HOME"):
        return Path(os.path.expanduser(chosen)).absolute()
    state = os.environ.get("XDG_STATE_HOME") or os.path.expanduser("~/.local/state")
    return Path(state).absolute() / "job-wrapper"


def _make_private(folder: Path) -> None:
    folder.mkdir(mode=0o700, exist_ok=True)
    if folder.lstat().st_uid != os.getuid():
        raise PermissionError


def new_run_id() -> str:
    """An id that sorts by time, and is legal in a Kubernetes or SageMaker name."""
    now = time.time()
    second = time.strftime("%Y%m%d-%H%M%S", time.gmtime(now))
    return f"{second}-{int(now % 1 * 1000):03d}-{os.urandom(3).hex()}"


def is_run_id(text: str) -> bool:
    """Whether an id from a store or a file is safe as the name of a folder."""
    return bool(re.fullmatch(r"\w[\w.-]{0,100}", text, re.ASCII))


def folder_of(run_id: str, state: Path | None = None) -> RunFolder:
    if _fallback and not state:
        state = next((each for each in homes() if os.path.isdir(each / "runs" / run_id)), None)
    return RunFolder((state or home()) / "runs" / run_id)


def run_folders() -> list[RunFolder]:
    """Every run on record, oldest first."""
    paths = {path.name: path for state in homes()[::-1] for path in _runs_in(state)}
    folders = (RunFolder(paths[run_id]) for run_id in sorted(paths))
    return [folder for folder in folders if folder.is_run]


def _runs_in(state: Path) -> list[Path]:
    # A state folder that cannot be written may not be open to reading either.
    return list((state / "runs").glob("[!.]*")) if os.path.isdir(state / "runs") else []


def path_segment(name: str) -> str:
    """A test's name as one harmless part of a path or an object's key."""
    safe = re.sub(r"^\.|[^\w.=+,@-]", "_", name)
    return safe.encode()[:200].decode(errors="ignore") or "_"
