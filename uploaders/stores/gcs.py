"""gs://, through google-cloud-storage."""

import contextlib
from collections.abc import Iterator
from typing import Any

import google.cloud.storage as storage
import requests
from google.api_core.exceptions import GoogleAPICallError
from google.auth.exceptions import DefaultCredentialsError, OAuthError, RefreshError, TransportError
from google.cloud.storage.exceptions import DataCorruption, InvalidResponse
from urllib3.exceptions import HTTPError

from uploaders.location import Location
from uploaders.stores import common
from uploaders.tasks import StoreError
from uploaders.transfer import SOCKET_TIMEOUT_SECONDS, Sink, Source

# The SDK holds a whole chunk in memory, and its default is 100 MiB.
_CHUNK_BYTES = 16 * 1024 * 1024
_ONE_TRY = {"retry": None, "timeout": SOCKET_TIMEOUT_SECONDS}
# The SDK raises the built-in ConnectionError for a download that ends early.
_NETWORK_ERRORS = (requests.RequestException, TransportError, HTTPError, ConnectionError)


class GcsStore:
    def __init__(self) -> None:
        try:
            # Objects need no project. An explicit None keeps the SDK from insisting on one.
            self._client = storage.Client(project=None)
        except DefaultCredentialsError as error:
            raise StoreError(
                "no credentials for Google Cloud Storage: set GOOGLE_APPLICATION_CREDENTIALS "
                f"or run `gcloud auth application-default login` ({error.args[0]})"
            ) from error

    def put(self, location: Location, source: Source) -> None:
        blob = self._blob(location)
        blob.chunk_size = _CHUNK_BYTES
        blob.content_type = common.content_type(location.key)
        # The SDK hands a whole chunk to the socket, and the first limit covers sending all of it.
        to_send = max(source.transfer.stall_seconds(), SOCKET_TIMEOUT_SECONDS)
        timeout = to_send, SOCKET_TIMEOUT_SECONDS
        blob.upload_from_file(source, size=source.size, retry=None, timeout=timeout)

    def get(self, location: Location, sink: Sink) -> None:
        self._blob(location).download_to_file(sink, **_ONE_TRY)

    def delete(self, location: Location) -> None:
        self._blob(location).delete(**_ONE_TRY)

    def objects(self, location: Location, deep: bool) -> Iterator[tuple[str, float]]:
        prefix, delimiter = f"{location.key}/" if location.key else "", None if deep else "/"
        fields = "items(name,updated),prefixes,nextPageToken"
        for page in self._client.list_blobs(
            location.bucket, prefix=prefix, delimiter=delimiter, fields=fields, **_ONE_TRY
        ).pages:
            for blob in page:
                yield blob.name.removeprefix(prefix), blob.updated.timestamp()
            yield from ((folder.removeprefix(prefix), 0) for folder in page.prefixes)

    def probe(self, location: Location) -> None:
        session = self._blob(location).create_resumable_upload_session(**_ONE_TRY)
        # The URL is its own credential. A session that is not cancelled expires, leaving nothing.
        with contextlib.suppress(requests.RequestException):
            requests.delete(session, timeout=SOCKET_TIMEOUT_SECONDS)

    def explain(self, error: Exception, location: Location, action: str) -> StoreError:
        if isinstance(error, GoogleAPICallError | InvalidResponse):
            return _explain_answer(error.response, location, action)
        if isinstance(error, DataCorruption):
            return StoreError(f"wrong checksum: {location} was damaged on the way", retryable=True)
        if isinstance(error, RefreshError | OAuthError):
            return common.AccessDeniedError(
                f"access denied: Google refused the credentials ({error.args[0]})",
                retryable=error.retryable,
            )
        if isinstance(error, _NETWORK_ERRORS):
            return common.explain_network(error, self._client.api_endpoint, "REQUESTS_CA_BUNDLE")
        return common.explain_general(error)

    def _blob(self, location: Location) -> Any:
        return self._client.bucket(location.bucket).blob(location.key)


def _explain_answer(response: requests.Response, location: Location, action: str) -> StoreError:
    try:
        detail = str(response.json()["error"]["message"])
    except (ValueError, LookupError, TypeError):
        detail = response.text or response.reason
    if response.status_code in (404, 410) and "upload_id=" in response.url:
        return StoreError("the store lost the upload session", retryable=True)
    if response.status_code == 404:
        if action in ("get", "delete") and "bucket does not exist" not in detail:
            return common.no_such_object(location)
        return common.no_such_bucket(location)
    failure = common.explain_status(response.status_code, detail, location)
    failure.retryable |= response.status_code == 400 and "match calculated" in detail
    return failure
