"""What is put in S3 for a job, and taken out again."""

import hashlib
import json
import os
import tarfile
import threading
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path, PurePosixPath
from typing import TypeVar

from job_wrapper.backends.contract import Fault, bad_config
from job_wrapper.backends.kit.working_dir import open_source
from job_wrapper.backends.sagemaker.aws import PARALLEL_REQUESTS, Aws, ignoring
from job_wrapper.backends.sagemaker.resources import Storage
from job_wrapper.errors import Refusal
from job_wrapper.record.context import Origin
from job_wrapper.record.files import CHUNK_BYTES, digest_of, replace_file
from job_wrapper.record.verdict import Code
from job_wrapper.wrapper.checkout import ci_build
from uploaders import Location

Item = TypeVar("Item")
Value = TypeVar("Value")

ABSENT = ("404", "NoSuchKey", "NoSuchBucket")
_MOST_DELETED_AT_ONCE = 1000


class Folder:
    """A folder's files, by relative path."""

    def __init__(self, files: Mapping[str, Path | bytes]) -> None:
        self.files = files
        self.digests = {name: _digest(source) for name, source in files.items()}
        self.digest = _digest(json.dumps(self.digests, sort_keys=True).encode())


class Bucket:
    """The job's storage in S3. Its methods raise what boto3 does."""

    def __init__(self, aws: Aws, storage: Storage, cancelled: threading.Event) -> None:
        self.storage, self._aws, self._cancelled = storage, aws, cancelled
        self._s3, self._name = aws.client("s3"), storage.root.bucket

    def create_for(self, account: str) -> None:
        with ignoring(*ABSENT):
            # Anyone could have made a bucket with a name that is so easy to guess.
            self._s3.head_bucket(Bucket=self._name, ExpectedBucketOwner=account)
            return
        region = self._aws.region
        where = {"CreateBucketConfiguration": {"LocationConstraint": region}}
        with ignoring("BucketAlreadyOwnedByYou", "OperationAborted"):
            self._s3.create_bucket(Bucket=self._name, **({} if region == "us-east-1" else where))

    def sync(self, tree: Folder) -> int:
        """Put a folder in S3, and return how many of its files had to be sent.

        Each version of a folder has a prefix of its own, since a job of another branch may still
        be reading the last. S3 fills it from its own copy of each file that it has seen before.
        """
        folder = self.storage.folder(tree.digest)

        def send(name: str) -> bool:
            original = {"Bucket": self._name, "Key": self.storage.file(tree.digests[name]).key}
            copy = original, self._name, folder.child(name).key
            with ignoring(*ABSENT):
                self._s3.copy(*copy, Callback=self._stop_if_cancelled)
                return False
            with open_source(tree.files[name]) as file:
                self._s3.upload_fileobj(file, *original.values(), Callback=self._stop_if_cancelled)
            if _digest(tree.files[name]) != tree.digests[name]:
                self._s3.delete_object(**original)
                raise bad_config(f"{name} changed while it was being sent")
            self._s3.copy(*copy, Callback=self._stop_if_cancelled)
            return True

        return sum(self._for_each(send, tree.files.keys() - self.names(folder)))

    def put(self, files: Mapping[str, bytes], under: Location) -> None:
        def put_one(name: str) -> None:
            self._s3.put_object(Bucket=self._name, Key=under.child(name).key, Body=files[name])

        self._for_each(put_one, files)

    def freshen_state(self, name: str, origin: Origin) -> None:
        """Empty the state, unless this is a retry of the unfinished work that saved it.

        The attempt's number alone cannot tell. A person may repeat a step that has passed, and a
        first attempt may have failed before it came to empty last night's state.
        """
        ci, marks = ci_build(os.environ), self.storage.unfinished(name)
        work = [ci.service, ci.pipeline, ci.build] if ci and ci.build else origin.invocation
        mark = _digest(json.dumps(work).encode())
        if (origin.attempt or 1) == 1 or mark not in self.names(marks):
            self.remove(marks)
            self.remove(self.storage.state(name))
            self.put({mark: b""}, marks)

    def fetch_folder(self, location: Location, into: Path) -> list[str]:
        """Download a prefix, and return the names that have no safe place in `into`."""
        stored = [name for name in self.names(location) if not name.endswith("/")]

        def fetch(name: str) -> None:
            (path := into / name).parent.mkdir(parents=True, exist_ok=True)
            key = f"{location.key}/{name}"
            self._s3.download_file(self._name, key, str(path), Callback=self._stop_if_cancelled)

        self._for_each(fetch, filter(is_safe, stored))
        return [name for name in stored if not is_safe(name)]

    def fetch_archive(self, location: Location, into: Path) -> list[str]:
        """Unpack an archive's plain files as they arrive, and return the names of the rest."""
        left_out = []
        try:
            with (
                ignoring(*ABSENT),
                closing(self._s3.get_object(Bucket=self._name, Key=location.key)["Body"]) as body,
                tarfile.open(fileobj=body, mode="r|gz") as archive,
            ):
                for member in archive:
                    if member.isfile() and is_safe(member.name):
                        (path := into / member.name).parent.mkdir(parents=True, exist_ok=True)
                        # The file is put in place at its end, as half a model would pass for whole.
                        replace_file(path, self._chunks_of(archive, member))
                    elif not member.isdir():
                        left_out.append(member.name)
        except (tarfile.TarError, zlib.error, EOFError) as error:
            raise Fault(f"{location} is damaged: {error}") from None
        return left_out

    def _chunks_of(self, archive: tarfile.TarFile, member: tarfile.TarInfo) -> Iterator[bytes]:
        source = archive.extractfile(member)
        assert source
        while chunk := source.read(CHUNK_BYTES):
            self._stop_if_cancelled()
            yield chunk

    def names(self, under: Location) -> list[str]:
        prefix = f"{under.key}/"
        pages = self._s3.get_paginator("list_objects_v2").paginate(Bucket=self._name, Prefix=prefix)
        return [item["Key"][len(prefix) :] for page in pages for item in page.get("Contents", [])]

    def remove(self, under: Location) -> None:
        keys = [{"Key": f"{under.key}/{name}"} for name in self.names(under)]
        for start in range(0, len(keys), _MOST_DELETED_AT_ONCE):
            batch = {"Objects": keys[start : start + _MOST_DELETED_AT_ONCE], "Quiet": True}
            if errors := self._s3.delete_objects(Bucket=self._name, Delete=batch).get("Errors"):
                raise Refusal(f"cannot empty {under}: {errors[0].get('Message')}", Code.SETUP)

    def _stop_if_cancelled(self, _bytes_moved: int = 0) -> None:
        if self._cancelled.is_set():
            raise Refusal("the run was cancelled", Code.SUBMISSION)

    def _for_each(self, action: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
        def act(item: Item) -> Value:
            self._stop_if_cancelled()
            return action(item)

        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            return list(pool.map(act, items))


def _digest(source: Path | bytes) -> str:
    return hashlib.sha256(source).hexdigest() if isinstance(source, bytes) else digest_of(source)


def is_safe(name: str) -> bool:
    """Whether a name from S3 or from an archive stays inside the folder that it is written to."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts
