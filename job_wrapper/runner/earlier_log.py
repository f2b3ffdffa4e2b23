"""The log that a killed orchestrator had relayed.

Whoever takes over relays the log again from its start, but the platform may have lost it by then.
"""

import contextlib
import shutil
from pathlib import Path

from job_wrapper.record.folder import LOG, RunFolder
from job_wrapper.record.log import join_log

_EARLIER = ".earlier-log"
_COMPARED_BYTES = 4096
_SEAM = b"\n[job-wrapper: the log was followed to here; below is what the platform still had]\n"


def set_aside(folder: RunFolder) -> None:
    join_log(folder)
    put_back_if_needed(folder)  # whoever took over before us may have been killed too
    with contextlib.suppress(FileNotFoundError):
        (folder / LOG).rename(folder / _EARLIER)
    for piece in folder.path.glob(f"{LOG}.*"):  # the disk had no room to join them
        piece.unlink()


def put_back_if_needed(folder: RunFolder) -> None:
    earlier, log = folder / _EARLIER, folder / LOG
    with contextlib.suppress(OSError):
        start = _start_of(earlier)
        log.touch()
        if start and not _start_of(log).startswith(start[: log.stat().st_size]):
            with earlier.open("ab") as whole, log.open("rb") as rest:
                whole.write(_SEAM)
                shutil.copyfileobj(rest, whole)
        if earlier.stat().st_size > log.stat().st_size:
            earlier.replace(log)
        earlier.unlink(missing_ok=True)


def _start_of(path: Path) -> bytes:
    with path.open("rb") as file:
        return file.read(_COMPARED_BYTES)
