"""Finding known secrets in files, and making copies that are free of them."""

import codecs
import errno
import io
import os
import re
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import IO, Any

from job_wrapper.deadline import Deadline, no_deadline
from job_wrapper.masking.masker import MaskedStream, Masker
from job_wrapper.record.files import CHUNK_BYTES, chunks_of, replace_file

_LONGEST_ESCAPE = 12  # of one character, as JSON writes one outside the basic plane
_DEEPEST_ARCHIVE = 4
_MOST_EXPANSION = 200
_HEAD_BYTES = 512
_ENCRYPTED = 0x1  # among a zip member's flags
_NOT_TEXT = "it holds a secret, and only UTF-8 text can be masked"
_UNREADABLE = "it cannot be unpacked to its end, to search it for secrets"
_CONTROL_BYTE = re.compile(rb"[\x00-\x06\x0e-\x1a\x1c-\x1f]")
_SIGNATURE = re.compile(
    rb"(?P<gzip>\x1f\x8b\x08)"
    rb"|(?P<bzip2>BZh[1-9]1AY&SY)"
    rb"|(?P<xz>\xfd7zXZ\x00)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd|\x50\x2a\x4d\x18)"  # pzstd writes the second.
    rb"|(?:#![^\n]*\n)?(?P<zip>PK\x03\x04)"  # A zipapp begins as a script does.
    rb"|.{257}(?P<tar>ustar(?:  )?\x00)"
    rb"|(?P<utf16>\xff\xfe|\xfe\xff)",
    re.DOTALL,
)


class Unmaskable(Exception):
    """The file must not be sent, and the message says why."""


class _Found(Exception):
    """A search has met a secret."""


def masked_chunks(
    chunks: Iterable[bytes], masker: Masker, *, is_json: bool = False
) -> Iterator[bytes]:
    stream = MaskedStream(masker, is_json=is_json)
    yield from map(stream.feed, chunks)
    yield stream.flush()


def copy_masked(source: Path, target: Path, masker: Masker, deadline: Deadline) -> bool:
    """Return whether a secret was masked. Raises OSError or Unmaskable, and then writes nothing.

    A hard link would be faster, but the next run could write through it.
    """
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        replace_file(target, _clean_chunks(source, masker, deadline))
    except _Found:
        replace_file(target, masked_chunks(_text_only(chunks_of(source, deadline)), masker))
        return True
    return False


def holds_secret(path: Path, masker: Masker, deadline: Deadline = no_deadline) -> bool:
    """Raises OSError, or Unmaskable for an archive that must not be sent."""
    try:
        for _ in _clean_chunks(path, masker, deadline) if masker.secrets else ():
            pass
    except _Found:
        return True
    return False


def masked_path(path: str, masker: Masker) -> str:
    """The path as it is, even if it is not UTF-8, unless it holds a secret."""
    return masker.mask_text(path) if masker.knows_secret_in(os.fsencode(path)) else path


def _clean_chunks(path: Path, masker: Masker, deadline: Deadline) -> Iterator[bytes]:
    """The file's content. Raises _Found in place of a chunk that has a secret."""
    if not masker.secrets:
        yield from chunks_of(path, deadline)
        return
    yield from _checked(chunks_of(path, deadline), masker)
    with path.open("rb") as file:
        _ArchiveSearch(masker, deadline, path.stat().st_size).search(file)


def _checked(chunks: Iterable[bytes], masker: Masker) -> Iterator[bytes]:
    overlap, tail = _LONGEST_ESCAPE * max(map(len, masker.secrets)), b""
    for chunk in chunks:
        at_the_seam = tail and masker.knows_secret_in(tail + chunk[:overlap])
        if at_the_seam or masker.knows_secret_in(chunk):
            raise _Found
        tail = (tail + chunk[-overlap:])[-overlap:]
        yield chunk


def _text_only(chunks: Iterable[bytes]) -> Iterator[bytes]:
    """A mask has another length than its secret, which would break any format with offsets."""
    decoder = codecs.getincrementaldecoder("utf-8")()
    for chunk in chunks:
        try:
            decoder.decode(chunk)
            is_text = not (_CONTROL_BYTE.search(chunk) or chunk.startswith(b"%PDF-"))
        except UnicodeDecodeError:
            is_text = False
        if not is_text:
            raise Unmaskable(_NOT_TEXT)
        yield chunk


class _ArchiveSearch:
    """Searches what a file's own bytes hide: compressed content, and UTF-16 text."""

    def __init__(self, masker: Masker, deadline: Deadline, size: int) -> None:
        self._masker, self._deadline = masker, deadline
        self._bytes_left = max(1 << 30, _MOST_EXPANSION * size)

    def search(self, file: IO[bytes]) -> None:
        try:
            self._look_inside(file, 0)
        except _Found:
            raise Unmaskable(_NOT_TEXT) from None
        except ImportError as error:
            raise Unmaskable(f"it cannot be searched for secrets here: {error}") from None
        except (Unmaskable, TimeoutError):
            raise
        except Exception:
            # Each library has its own errors for an archive that it cannot read. Another tool may
            # still unpack the rest, so that must not go out unsearched.
            raise Unmaskable(_UNREADABLE) from None

    def _look_inside(self, file: IO[bytes], depth: int) -> None:
        for content, is_packed in _contents_of(file):
            if depth > _DEEPEST_ARCHIVE:
                raise Unmaskable("its archives are nested too deeply to search for secrets")
            if is_packed:
                self._unpack(content, depth + 1)
            else:
                self._look_inside(content, depth + 1)

    def _unpack(self, content: IO[bytes], depth: int) -> None:
        head = b""
        try:
            for chunk in _checked(self._chunks(content), self._masker):
                head += chunk[: _HEAD_BYTES - len(head)]
        except EOFError:
            # A killed workload leaves its compressed log cut short. All that is there has been
            # searched, unless it is an archive in turn.
            if _SIGNATURE.match(head):
                raise Unmaskable(_UNREADABLE) from None
            return
        content.seek(0)
        self._look_inside(content, depth)

    def _chunks(self, content: IO[bytes]) -> Iterator[bytes]:
        # `read` would drop what it has unpacked if the archive is cut short.
        read = content.read1 if isinstance(content, io.BufferedIOBase) else content.read
        while chunk := read(CHUNK_BYTES):
            self._bytes_left -= len(chunk)
            if self._bytes_left < 0:
                raise Unmaskable("it unpacks to too much to search for secrets")
            if time.monotonic() > self._deadline():
                raise TimeoutError(errno.ETIME, "there was no time left")
            yield chunk


def _contents_of(file: IO[bytes]) -> Iterator[tuple[Any, bool]]:
    """Each file inside this one, and whether its bytes differ from those that hold it.

    The imports wait until they are needed, as most runs meet no archive.
    """
    content: Any
    if not (signature := _SIGNATURE.match(file.read(_HEAD_BYTES))):
        return
    file.seek(0)
    if signature["gzip"]:
        import gzip

        with gzip.open(file) as content:
            yield content, True
    elif signature["bzip2"]:
        import bz2

        with bz2.open(file) as content:
            yield content, True
    elif signature["xz"]:
        import lzma

        with lzma.open(file) as content:
            yield content, True
    elif signature["zstd"]:
        from job_wrapper.masking.zstd import ZstdFile

        with io.BufferedReader(ZstdFile(file)) as content:
            yield content, True
    elif signature["zip"]:
        yield from _zip_members(file, signature.start("zip"))
    elif signature["tar"]:
        import tarfile

        # Without `ignore_zeros`, a damaged header would end the list in silence.
        with tarfile.open(fileobj=file, mode="r:", ignore_zeros=True) as tar:
            yield from ((tar.extractfile(entry), False) for entry in tar if entry.isfile())
    elif signature["utf16"]:
        yield codecs.EncodedFile(file, "utf-8", "utf-16", "replace"), True


def _zip_members(file: IO[bytes], start: int) -> Iterator[tuple[IO[bytes], bool]]:
    import zipfile

    with zipfile.ZipFile(file) as archive:
        members = archive.infolist()
        # A zip that was appended to another lists only its own members.
        if all(member.header_offset != start for member in members):
            raise Unmaskable(_UNREADABLE)
        for member in members:
            if not member.flag_bits & _ENCRYPTED:
                with archive.open(member) as content:
                    yield content, member.compress_type != zipfile.ZIP_STORED
