"""The API server, in plain JSON.

The official client's models are left out: they differ between its versions, and know nothing of a
custom resource.
"""

import contextlib
import json
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlencode

import urllib3

from job_wrapper.backends.contract import CredentialsRefused, Fault
from job_wrapper.backends.kubernetes.login import Login
from job_wrapper.errors import Refusal
from job_wrapper.record.verdict import Code

Object = dict[str, Any]

_CONNECT_SECONDS = 5
_ANSWER_SECONDS = 20
_BEFORE_SENDING = (
    urllib3.exceptions.ConnectTimeoutError,
    urllib3.exceptions.NewConnectionError,
    urllib3.exceptions.ProxyError,
    urllib3.exceptions.SSLError,
)


class Rejected(Refusal):
    """The API server understood the request, and will not do it."""

    def __init__(self, status: int, message: str, code: Code) -> None:
        super().__init__(message, code)
        self.status = status


class ReadTimeout(Fault):
    """The connection was made, and then nothing came."""


class NotConnected(Fault):
    """No connection was made, so the server has not seen the request."""


class Api:
    def __init__(self, context: str | None) -> None:
        self.login = Login(context)
        self.server = self.login.server

    def get(self, path: str) -> Object | None:
        with ignoring(404):
            return self.call("GET", path)
        return None

    def find(self, path: str, **query: str) -> list[Object]:
        return self.call("GET", path, None, **query)["items"] or []

    def create(self, path: str, body: Object) -> Object:
        # Unless it is told to be strict, the server drops a misspelt field.
        return self.call("POST", path, body, fieldValidation="Strict")

    def patch(self, path: str, changes: Object) -> None:
        self.call("PATCH", path, changes)

    def delete(self, path: str, **options: object) -> None:
        """Delete an object and what it owns, which for a Job is not the default."""
        with ignoring(404):
            self.call("DELETE", path, {"propagationPolicy": "Background", **options})

    def call(self, method: str, path: str, body: Object | None = None, **query: str) -> Object:
        with self._network_errors_as_faults():
            data = self._request(method, path, body, query).data
        try:
            return dict(json.loads(data))
        except (ValueError, TypeError):
            raise Fault(f"{self.server} did not answer in JSON") from None

    def stream(self, path: str, **query: str) -> Iterator[bytes]:
        """Yield the answer to a GET as it arrives."""
        with self._network_errors_as_faults(), self._request("GET", path, None, query) as response:
            yield from response.stream(1 << 16)

    def _request(self, method: str, path: str, body: Object | None, query: dict[str, str]) -> Any:
        try:
            return self._send(method, path, body, query)
        except CredentialsRefused:
            # The client reads a token's file and a certificate only once, and runs a plug-in again
            # only if it has stated an expiry. So the whole log-in is repeated.
            with contextlib.suppress(Refusal):  # The kubeconfig may be half written.
                if (login := Login(self.login.context)).server == self.server:
                    self.login = login
        return self._send(method, path, body, query)

    def _send(self, method: str, path: str, body: Object | None, query: dict[str, str]) -> Any:
        login = self.login  # Another thread may replace it, and a pool goes with its own headers.
        kind = "application/merge-patch+json" if method == "PATCH" else "application/json"
        response = login.pool.request(
            method,
            f"{self.server}{path}?{urlencode(query)}",
            body=None if body is None else json.dumps(body).encode(),
            headers={"Content-Type": kind, "User-Agent": "job-wrapper", **login.headers()},
            timeout=urllib3.Timeout(connect=_CONNECT_SECONDS, read=_ANSWER_SECONDS),
            retries=False,
            preload_content=False,
        )
        if response.status >= 300:
            raise _error_for(method, response.status, response.data)
        return response

    @contextlib.contextmanager
    def _network_errors_as_faults(self) -> Iterator[None]:
        try:
            yield
        except urllib3.exceptions.ReadTimeoutError:
            raise ReadTimeout(f"{self.server} did not answer in time") from None
        except (urllib3.exceptions.HTTPError, OSError) as error:
            kind = NotConnected if isinstance(error, _BEFORE_SENDING) else Fault
            raise kind(f"cannot reach {self.server}: {error.__cause__ or error}") from None


@contextlib.contextmanager
def ignoring(*statuses: int) -> Iterator[None]:
    try:
        yield
    except Rejected as rejected:
        if rejected.status not in statuses:
            raise


def _error_for(method: str, status: int, data: bytes) -> Fault | Refusal:
    try:
        answer = json.loads(data)
        message, reason = str(answer["message"]), answer.get("reason")
    except (ValueError, KeyError, TypeError):
        message, reason = data[:300].decode(errors="replace").strip(), None
    # Unlike AlreadyExists, Conflict means that a create lost a race for a quota: it made nothing.
    lost_a_race = method == "POST" and reason == "Conflict"
    if status >= 500 or status in (408, 429) or lost_a_race:
        return Fault(f"Kubernetes answered {status}: {message}")
    if status == 403 and "exceeded quota" in message:
        return Fault(f"Kubernetes has no room: {message}", Code.RESOURCES)
    # If a log-in plug-in fails, the client goes on without a token.
    if status == 401 or '"system:anonymous"' in message:
        advice = "log in again, or renew the kubeconfig's credentials"
        return CredentialsRefused(f"Kubernetes refused: {message}; {advice}")
    code = Code.CONFIGURATION if status in (400, 413, 422) else Code.SETUP
    return Rejected(status, f"Kubernetes refused: {message}", code)


def group_path(version: str) -> str:
    return f"/apis/{version}" if "/" in version else f"/api/{version}"
