"""s3://, through boto3."""

import base64
import contextlib
import math
import shutil
import threading
import zlib
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from typing import Any, NamedTuple

from botocore import exceptions
from botocore.awsrequest import AWSPreparedRequest
from botocore.config import Config
from urllib3.exceptions import HTTPError

from uploaders.aws_credentials import REFUSED_KEY_CODES, renewing_session
from uploaders.location import Location
from uploaders.stores import common
from uploaders.tasks import StoreError
from uploaders.transfer import BLOCK_BYTES, SOCKET_TIMEOUT_SECONDS, Sink, Source, pause_after

_MIB = 1024 * 1024
_SMALLEST_PART_BYTES = 8 * _MIB
_GOOD_PART_BYTES = 32 * _MIB
_MAX_PARTS = 10_000
_PARALLEL_PARTS = 10
_PART_TRIES = 4
_ONE_FOLDER = {"Delimiter": "/"}
# A body this small fits a socket's buffer, so a store's early refusal cannot break the pipe.
_UNANNOUNCED_BYTES = 32 * 1024
_CONFIG = Config(
    connect_timeout=SOCKET_TIMEOUT_SECONDS,
    read_timeout=SOCKET_TIMEOUT_SECONDS,
    # A redirect to the bucket's region is still followed, and is not counted as a try.
    retries={"mode": "standard", "total_max_attempts": 1},
    max_pool_connections=64,
)

_ACL = {"ACL": "bucket-owner-full-control"}
_MAY_BE_ABOUT_THE_ACL = {
    "AccessControlListNotSupported",
    "AccessDenied",
    "InvalidArgument",
    "InvalidRequest",
    "NotImplemented",
    "UnsupportedHeader",
}

_TO_WRITE = (
    "s3:PutObject, with kms:GenerateDataKey and kms:Decrypt if the bucket has a KMS key, "
    "and s3:PutObjectAcl if its policy demands an ACL"
)
_RIGHTS = {
    "put": _TO_WRITE,
    "probe": _TO_WRITE,
    "get": "s3:GetObject and s3:ListBucket, with kms:Decrypt if the bucket has a KMS key",
    "list": "s3:ListBucket",
    "browse": "s3:ListBucket",
    "delete": "s3:DeleteObject",
}

# These come with a 4xx status, or with 200 when a multipart upload fails at its end.
_RETRYABLE = {
    "BadDigest",
    "BandwidthLimitExceeded",
    "IDPCommunicationError",
    "IncompleteBody",
    "InternalError",
    "KMS.ThrottlingException",
    "NoSuchUpload",
    "OperationAborted",
    "PriorRequestNotComplete",
    "RequestTimeout",
    "SlowDown",
    "Throttling",
    "ThrottlingException",
    "XAmzContentChecksumMismatch",
    "XAmzContentSHA256Mismatch",
}
_NETWORK_ERRORS = (
    exceptions.ConnectionError,
    exceptions.HTTPClientError,
    exceptions.IncompleteReadError,
    HTTPError,
)


def part_size(size: int) -> int:
    """Each request costs both ends time, so use few, but leave no connection idle at the end."""
    rounds = math.ceil(size / (_PARALLEL_PARTS * _GOOD_PART_BYTES))
    parts = min(rounds * _PARALLEL_PARTS, _MAX_PARTS)
    return max(_SMALLEST_PART_BYTES, math.ceil(size / parts / _MIB) * _MIB)


class _Upload(NamedTuple):
    """A multipart upload that has begun."""

    address: dict[str, str]  # the arguments that name it in each request
    checks_crc32: bool  # The store has said that it will check each part against its CRC32.


class S3Store:
    def __init__(self) -> None:
        self._session = renewing_session()
        if self._session.get_credentials() is None:
            raise StoreError(
                "no credentials for S3: set AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY, "
                "or AWS_PROFILE, or give the machine a role"
            )
        self._client: Any = self._session.client("s3", config=_CONFIG)
        self._client.meta.events.register("before-send.s3.PutObject", _send_small_body_at_once)
        settings: Any = self._client.meta.config
        # boto3 adds a CRC32 to each part unasked, but S3 wants that declared at the start.
        checksummed = settings.request_checksum_calculation == "when_supported"
        self._checksum = {"ChecksumAlgorithm": "CRC32"} if checksummed else {}
        self._must_sign_parts = bool((settings.s3 or {}).get("payload_signing_enabled"))
        self._part_client: Any = None
        self._part_client_lock = threading.Lock()
        self._buckets_without_acl: set[str] = set()

    def put(self, location: Location, source: Source) -> None:
        if source.size <= _SMALLEST_PART_BYTES:

            def put_whole(**new_object: str) -> None:
                source.seek(0)
                self._client.put_object(**new_object, Body=source)

            self._create(location, put_whole)
            return
        upload = self._begin_upload(location)
        size = part_size(source.size)
        pool = ThreadPoolExecutor(_PARALLEL_PARTS)
        try:
            parts = [
                pool.submit(self._put_part, location, upload, n, source.part(start, size))
                for n, start in enumerate(range(0, source.size, size), 1)
            ]
            for part in as_completed(parts):
                part.result()
            source.transfer.progress()
            self._client.complete_multipart_upload(
                **upload.address, MultipartUpload={"Parts": [part.result() for part in parts]}
            )
        except BaseException:
            # Abort before waiting for the other parts: this process may be about to be killed.
            pool.shutdown(wait=False, cancel_futures=True)
            self._abort_upload(upload)
            raise
        finally:
            pool.shutdown()

    def get(self, location: Location, sink: Sink) -> None:
        response = self._client.get_object(Bucket=location.bucket, Key=location.key)
        with contextlib.closing(response["Body"]) as body:
            shutil.copyfileobj(body, sink, BLOCK_BYTES)

    def delete(self, location: Location) -> None:
        self._client.delete_object(Bucket=location.bucket, Key=location.key)

    def objects(self, location: Location, deep: bool) -> Iterator[tuple[str, float]]:
        prefix = f"{location.key}/" if location.key else ""
        pages, depth = self._client.get_paginator("list_objects_v2"), {} if deep else _ONE_FOLDER
        for page in pages.paginate(Bucket=location.bucket, Prefix=prefix, **depth):
            for item in page.get("Contents", []):
                yield item["Key"].removeprefix(prefix), item["LastModified"].timestamp()
            for folder in page.get("CommonPrefixes", []):
                yield folder["Prefix"].removeprefix(prefix), 0

    def probe(self, location: Location) -> None:
        self._abort_upload(self._begin_upload(location))

    def explain(self, error: Exception, location: Location, action: str) -> StoreError:
        if isinstance(error, exceptions.ClientError):
            return _explain_answer(error, location, action)
        if isinstance(error, _NETWORK_ERRORS):
            return common.explain_network(error, self._client.meta.endpoint_url, "AWS_CA_BUNDLE")
        if isinstance(error, exceptions.FlexibleChecksumError):
            return StoreError(f"wrong checksum: {error}", retryable=True)
        if isinstance(error, exceptions.CredentialRetrievalError):
            return StoreError(f"could not renew the credentials: {error}", retryable=True)
        return common.explain_general(error)

    def _create(self, location: Location, request: Callable[..., Any], **more: str) -> Any:
        """Make the request that creates an object, with the ACL if that is allowed.

        Without it, the owner of a bucket in another account may be unable to read the object, and
        some such buckets demand it. But most roles may not set one, and some stores know none.
        """
        bucket, without_acl = location.bucket, self._buckets_without_acl
        plain = {"Bucket": bucket, "Key": location.key, **more}
        plain["ContentType"] = common.content_type(location.key)
        tries_acl = bucket not in without_acl
        try:
            return request(**plain, **(_ACL if tries_acl else {}))
        except exceptions.ClientError as error:
            if _code_of(error) not in _MAY_BE_ABOUT_THE_ACL:
                raise
        response = request(**plain, **({} if tries_acl else _ACL))
        (without_acl.add if tries_acl else without_acl.discard)(bucket)
        return response

    def _begin_upload(self, location: Location) -> _Upload:
        response = self._create(location, self._client.create_multipart_upload, **self._checksum)
        address = {"Bucket": location.bucket, "Key": location.key, "UploadId": response["UploadId"]}
        return _Upload(address, response.get("ChecksumAlgorithm") == "CRC32")

    def _abort_upload(self, upload: _Upload) -> None:
        # A writer need not be allowed to abort, and an unfinished upload is not an object.
        with contextlib.suppress(exceptions.ClientError, exceptions.BotoCoreError):
            self._client.abort_multipart_upload(**upload.address)

    def _send_part(self, upload: _Upload, number: int, part: Source) -> Any:
        request = {**upload.address, **self._checksum, "PartNumber": number, "Body": part}
        if self._must_sign_parts or not upload.checks_crc32:
            return self._client.upload_part(**request)
        # One checksum is enough. Left alone, boto3 would add a SHA-256 over HTTP, which costs each
        # end more than sending does, and over HTTPS copy every byte several times for a trailer.
        with self._part_client_lock:
            if not self._part_client:
                unsigned = _CONFIG.merge(Config(s3={"payload_signing_enabled": False}))
                self._part_client = self._session.client("s3", config=unsigned)
        return self._part_client.upload_part(**request, ChecksumCRC32=_crc32_of(part))

    def _put_part(
        self, location: Location, upload: _Upload, number: int, part: Source
    ) -> dict[str, Any]:
        """Upload a part, with tries of its own so that one fault does not cost the whole file."""
        failures = 0
        while True:
            try:
                part.seek(0)
                response = self._send_part(upload, number, part)
            except Exception as error:
                failures += 1
                retryable = self.explain(error, location, "put").retryable
                if not retryable or failures == _PART_TRIES:
                    raise
                part.transfer.abandoned.wait(pause_after(failures))
            else:
                receipt = {
                    key: response[key] for key in ("ETag", "ChecksumCRC32") if key in response
                }
                return {"PartNumber": number, **receipt}


def _send_small_body_at_once(request: AWSPreparedRequest, **_: object) -> None:
    """Skip botocore's wait for "100 Continue", which costs a round trip and a fifth of its CPU."""
    headers: Any = request.headers
    size = headers.get("X-Amz-Decoded-Content-Length") or headers.get("Content-Length")
    if size and int(size) <= _UNANNOUNCED_BYTES:
        headers.pop("Expect", None)  # It is not among the signed headers.


def _crc32_of(part: Source) -> str:
    crc = 0
    while block := part.read(BLOCK_BYTES):
        crc = zlib.crc32(block, crc)
    part.seek(0)
    return base64.b64encode(crc.to_bytes(4, "big")).decode()


def _code_of(error: exceptions.ClientError) -> str:
    return error.response.get("Error", {}).get("Code", "")


def _explain_answer(error: exceptions.ClientError, location: Location, action: str) -> StoreError:
    code, message = _code_of(error), error.response.get("Error", {}).get("Message", "")
    status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
    if error.operation_name.startswith("AssumeRole"):
        return common.AccessDeniedError(
            f"could not get credentials for the role: {code}: {message}",
            retryable=status >= 500 or code in _RETRYABLE,
        )
    if code == "NoSuchBucket":
        return common.no_such_bucket(location)
    if code == "NoSuchKey":
        return common.no_such_object(location)
    if code in REFUSED_KEY_CODES:
        return common.RefusedKeyError(
            f"access denied: wrong or expired key ({code}); check the credentials in "
            "AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_SESSION_TOKEN, or the profile"
        )
    detail = message if code.isdigit() else f"{code}: {message}"
    failure = common.explain_status(status, detail, location)
    if code == "AccessDenied":
        # To another account, S3 says no more than "Access Denied", whichever right is missing.
        return common.AccessDeniedError(f"{failure}; this needs {_RIGHTS[action]}")
    failure.retryable |= code in _RETRYABLE
    return failure
