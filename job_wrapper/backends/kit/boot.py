"""The `__main__` of wrapper.zip: unpack the kit, see that the machine will do, and run the wrapper.

It stays one process throughout, so the platform's signals reach the wrapper.
"""

import importlib
import json
import os
import platform
import shutil
import signal
import subprocess
import sys
import tempfile
import zipfile
from pathlib import Path
from typing import Any

_REMOTE_SETUP = 17
SDK_PACKAGES = {"s3": "boto3", "gcs": "google-cloud-storage"}
# It waits on a pipe that the wrapper and its reaper hold, so it also cleans up after a SIGKILL.
_CLEANER = 'trap "" TERM INT HUP; read -r _; rm -rf -- "$0"'


class MissingRequirement(Exception):
    pass


def main(kit: Path, refusal_start: str) -> int:
    # A cancel waits here until the wrapper can make a record of it.
    signal.pthread_sigmask(signal.SIG_BLOCK, (signal.SIGTERM, signal.SIGINT, signal.SIGHUP))
    scratch = cleaner = None
    try:
        settings = json.loads((kit / "plan.json").read_bytes())
        # Ray has no time limit. Should we hang, the kernel ends us, and the reaper the workload.
        # The alarm cannot end a wrapper that is held by SIGSTOP.
        signal.signal(signal.SIGALRM, signal.SIG_DFL)
        signal.alarm(settings["backstop"])
        scratch = _make_scratch()
        cleaner = _start_cleaner(scratch)
        _prepare(settings, kit, scratch)
        from job_wrapper.backends.kit import remote

        return remote.run(settings, scratch)
    except (MissingRequirement, OSError, ImportError, zipfile.BadZipFile) as error:
        print(f"\n{refusal_start}{' '.join(str(error).split())}", file=sys.stderr, flush=True)
        return _REMOTE_SETUP
    finally:
        if scratch:
            shutil.rmtree(scratch, ignore_errors=True)
        if cleaner:
            cleaner.kill()
            cleaner.wait()


def _make_scratch() -> Path:
    try:
        return Path(tempfile.mkdtemp(prefix="job-wrapper-")).absolute()
    except OSError as error:
        raise MissingRequirement(
            f"the machine has no folder to write in; set TMPDIR there: {error}"
        ) from None


def _start_cleaner(scratch: Path) -> "subprocess.Popen[bytes]":
    return subprocess.Popen(
        ["sh", "-c", _CLEANER, scratch],
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


def _prepare(settings: dict[str, Any], kit: Path, scratch: Path) -> None:
    _unpack(kit / "wrapper.zip", scratch / "code")
    sys.path[0] = str(scratch / "code")
    _load_psutil(scratch / "code")
    if settings["sdk"]:
        _find_sdk(settings["sdk"], kit / "sdk.zip", scratch / "sdk")
    if settings["plan"]["working_dir"] is None:
        _unpack(kit / "work.zip", scratch / "work")
        settings["plan"]["working_dir"] = str(scratch / "work")


def _unpack(archive: Path, into: Path) -> None:
    into.mkdir()
    with zipfile.ZipFile(archive) as opened:
        for member in opened.infolist():
            path = opened.extract(member, into)
            if member.external_attr >> 16 & 0o100:
                os.chmod(path, 0o755)


def _load_psutil(code: Path) -> None:
    """Import the kit's psutil or, if that was built for another platform, this machine's own."""
    if _imports("psutil"):
        return
    shutil.rmtree(code / "psutil")
    # Ray brings a copy of its own.
    sys.path += [os.path.join(entry, "ray", "thirdparty_files") for entry in sys.path]
    if not _imports("psutil"):
        here = f"{platform.system()} {platform.machine()}"
        raise MissingRequirement(
            f"the psutil that was sent does not load on this {here} machine, and "
            f"{sys.executable} has none; add psutil to the image"
        )


def _imports(name: str) -> bool:
    importlib.invalidate_caches()
    try:
        importlib.import_module(name)
    except Exception:  # a binary for another platform fails in several ways
        for loaded in [module for module in sys.modules if module.split(".")[0] == name]:
            del sys.modules[loaded]
        return False
    return True


def _find_sdk(store: str, archive: Path, folder: Path) -> None:
    if archive.exists():
        _unpack(archive, folder)
        sys.path.insert(1, str(folder))
        if store == "s3" or not _sdk_fault(store):  # boto3 is pure Python, and runs anywhere
            return
        sys.path.remove(str(folder))
    if fault := _sdk_fault(store):
        raise MissingRequirement(
            f"--upload needs {SDK_PACKAGES[store]} for {sys.executable}; "
            f"add it to the image ({fault})"
        )


def _sdk_fault(store: str) -> str:
    # The import is tried in another process: an SDK starts threads, and we have yet to fork.
    probe = f"import sys; sys.path[:] = sys.argv[1:]; import uploaders.stores.{store}"
    tried = subprocess.run(
        [sys.executable, "-E", "-c", probe, *sys.path], capture_output=True, errors="replace"
    )
    return (tried.stderr.strip().rpartition("\n")[2] or "it crashed") if tried.returncode else ""


if __name__ == "__main__":
    os._exit(main(Path(sys.argv[1]).absolute(), sys.argv[2]))
