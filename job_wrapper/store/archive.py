"""A record as one zip file, which is how it returns through a job's log when no store takes it."""

import io
import os
import zipfile
import zlib
from pathlib import Path

from job_wrapper.record import layout
from job_wrapper.record.folder import RunFolder

_CHUNK_BYTES = 1 << 18


def unpack(archive: Path, into: RunFolder, most_bytes_a_file: int) -> None:
    """Take each file that the folder lacks. Raises ValueError, or FileNotFoundError."""
    try:
        with zipfile.ZipFile(archive) as opened:
            members = [each for each in opened.infolist() if _belongs(each.filename)]
            if sum(each.file_size for each in members) > len(layout.DOCUMENTS) * most_bytes_a_file:
                raise ValueError("it is too large")
            if damaged := opened.testzip():
                raise ValueError(f"{damaged} is damaged")
            for member in members:
                # The context that the runner saved only stood in for the wrapper's.
                if member.filename == layout.CONTEXT or not (into / member.filename).exists():
                    opened.extract(member, into.path)
    except FileNotFoundError:
        raise
    except (OSError, RuntimeError, EOFError, zipfile.BadZipFile, zlib.error) as error:
        raise ValueError(str(error)) from None


def _belongs(name: str) -> bool:
    """Whether a job may return that file. Only the runner gives a verdict."""
    return layout.belongs_in_record(name) and name != layout.VERDICT


def pack(folder: RunFolder, limit: int, most_unzipped: int) -> tuple[bytes, list[str]]:
    """Zip what fits in `limit`, most valuable first, and name the rest.

    The artifacts are whole or absent. They, and each other file, may be `most_unzipped` bytes.
    """
    groups = {name: [folder / name] for name in layout.DOCUMENTS if name != layout.LOG}
    groups[f"{layout.ARTIFACTS}/"] = sorted((folder / layout.ARTIFACTS).rglob("*"))
    archive, left_out = b"", []
    for name, paths in groups.items():
        if files := [path for path in paths if path.is_file()]:
            if larger := _with_files(archive, files, folder.path, limit, most_unzipped):
                archive = larger
            else:
                left_out.append(name)
    return archive, left_out


def _with_files(
    archive: bytes, files: list[Path], root: Path, limit: int, most_unzipped: int
) -> bytes | None:
    buffer = io.BytesIO(archive)
    with zipfile.ZipFile(buffer, "a", zipfile.ZIP_DEFLATED, compresslevel=1) as opened:
        if sum(path.stat().st_size for path in files) > most_unzipped:
            return None
        for path in files:
            name = os.fsencode(path.relative_to(root)).decode(errors="replace")
            with path.open("rb") as source, opened.open(name, "w") as target:
                while chunk := source.read(_CHUNK_BYTES):
                    target.write(chunk)
                    if buffer.tell() > limit:
                        return None
    return larger if len(larger := buffer.getvalue()) <= limit else None
