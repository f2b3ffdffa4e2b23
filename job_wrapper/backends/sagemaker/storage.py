"""What is put in S3 for a job, and taken out again."""

import hashlib
import json
import threading
from collections.abc import Callable, Iterable, Mapping
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, TypeVar

from job_wrapper.backends.contract import bad
from job_wrapper.backends.kit.working_dir import open_source
from job_wrapper.backends.sagemaker.aws import PARALLEL_REQUESTS, Aws, unless
from job_wrapper.backends.sagemaker.places import Storage
from job_wrapper.errors import Refusal
from job_wrapper.record.verdict import Code
from job_wrapper.wrapper.stage_outputs import digest_of
from uploaders import Location

Item = TypeVar("Item")
Value = TypeVar("Value")

ABSENT = ("404", "NoSuchKey", "NoSuchBucket")
_MOST_DELETED_AT_ONCE = 1000


class Tree:
    """A folder's files, by relative path."""

    def __init__(self, files: Mapping[str, Path | bytes]) -> None:
        self.files = files
        self.digests = {name: _digest(source) for name, source in files.items()}
        self.digest = _digest(json.dumps(self.digests, sort_keys=True).encode())


class Bucket:
    """Its methods raise what boto3 does."""

    def __init__(self, aws: Aws, storage: Storage, cancelled: threading.Event) -> None:
        self.storage, self._aws, self._cancelled = storage, aws, cancelled
        self._s3, self._name = aws.client("s3"), storage.root.bucket

    def create_for(self, account: str) -> None:
        with unless(*ABSENT):
            # Anyone could have made a bucket with a name that is so easy to guess.
            self._s3.head_bucket(Bucket=self._name, ExpectedBucketOwner=account)
            return
        region = self._aws.region
        where = {"CreateBucketConfiguration": {"LocationConstraint": region}}
        with unless("BucketAlreadyOwnedByYou", "OperationAborted"):
            self._s3.create_bucket(Bucket=self._name, **({} if region == "us-east-1" else where))

    def sync(self, tree: Tree) -> int:
        """Return how many of its files had to be sent.

        Each version of a folder has a prefix of its own, since a job of another branch may still
        be reading the last. S3 fills it from its own copy of each file that it has seen before.
        """
        folder = self.storage.folder(tree.digest)

        def place(name: str) -> bool:
            original = {"Bucket": self._name, "Key": self.storage.file(tree.digests[name]).key}
            copy = original, self._name, folder.child(name).key
            with unless(*ABSENT):
                self._s3.copy(*copy, Callback=self.stop_if_cancelled)
                return False
            with open_source(tree.files[name]) as file:
                self._s3.upload_fileobj(file, *original.values(), Callback=self.stop_if_cancelled)
            if _digest(tree.files[name]) != tree.digests[name]:
                self._s3.delete_object(**original)
                raise bad(f"{name} changed while it was being sent")
            self._s3.copy(*copy, Callback=self.stop_if_cancelled)
            return True

        return sum(self._for_each(place, tree.files.keys() - self.names(folder)))

    def put(self, files: Mapping[str, bytes], under: Location) -> None:
        def put_one(name: str) -> None:
            self._s3.put_object(Bucket=self._name, Key=under.child(name).key, Body=files[name])

        self._for_each(put_one, files)

    def get(self, paths: Mapping[str, Path], under: Location) -> None:
        def get_one(name: str) -> None:
            paths[name].parent.mkdir(parents=True, exist_ok=True)
            place = self._name, f"{under.key}/{name}"
            self._s3.download_file(*place, str(paths[name]), Callback=self.stop_if_cancelled)

        self._for_each(get_one, paths)

    def read(self, place: Location) -> Any:
        return self._s3.get_object(Bucket=self._name, Key=place.key)["Body"]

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

    def stop_if_cancelled(self, _bytes_moved: int = 0) -> None:
        if self._cancelled.is_set():
            raise Refusal("the run was cancelled", Code.SUBMISSION)

    def _for_each(self, action: Callable[[Item], Value], items: Iterable[Item]) -> list[Value]:
        def act(item: Item) -> Value:
            self.stop_if_cancelled()
            return action(item)

        with ThreadPoolExecutor(PARALLEL_REQUESTS) as pool:
            return list(pool.map(act, items))


def _digest(source: Path | bytes) -> str:
    return hashlib.sha256(source).hexdigest() if isinstance(source, bytes) else digest_of(source)
