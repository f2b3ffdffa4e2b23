"""Finding a Ray dashboard, the requests that we make of it, and reading a job's log from it."""

import json
import os
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import requests

from job_wrapper.backends.contract import CredentialsRefused, Fault, bad_config
from job_wrapper.backends.tokens import expiry_of
from job_wrapper.errors import Refusal
from job_wrapper.record.verdict import Code

_CONNECT_SECONDS = 5
_ANSWER_SECONDS = 30
# Ray looks for an agent, or stores up to 100 MiB, before it answers these.
_SUBMIT_SECONDS = 120
_EXAMPLE = "such as http://HEAD:8265"
_CHUNK_BYTES = 1 << 18
_PIECE_BYTES = 16 << 20
# A long log is read less often, so that following it never costs more than this.
_BYTES_A_SECOND = 2 << 20


def find_address(given: str | None) -> str:
    sources = {
        "--address": given and (given if "://" in given else f"http://{given}"),
        "RAY_API_SERVER_ADDRESS": os.environ.get("RAY_API_SERVER_ADDRESS"),
        "RAY_ADDRESS": os.environ.get("RAY_ADDRESS"),
    }
    for source, address in sources.items():
        if address:
            if problem := _problem_with(address):
                raise Refusal(f"{source} {problem}", Code.COMMAND_LINE)
            return address.rstrip("/")
    raise Refusal(
        f"give the Ray dashboard's URL, {_EXAMPLE}, with --address or RAY_API_SERVER_ADDRESS",
        Code.COMMAND_LINE,
    )


def _problem_with(address: str) -> str | None:
    try:
        parts = urlsplit(address)
        is_url = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
    except ValueError:
        is_url = False
    if not is_url or parts.query or parts.fragment:
        return f"must be the URL of Ray's dashboard, {_EXAMPLE}"
    if parts.username or parts.password:
        return "would put a password in the record; use RAY_AUTH_TOKEN or RAY_JOB_HEADERS"
    return None


class Dashboard:
    def __init__(self, address: str) -> None:
        self._address = address

    def upload(self, name: str, package: bytes) -> None:
        # Asking also has Ray keep the package until a job refers to it.
        path = f"/api/packages/gcs/{name}"
        if self._request("GET", path).status_code == 404:
            self._checked(self._request("PUT", path, data=package, seconds=_SUBMIT_SECONDS))

    def submit(self, request: dict[str, Any]) -> None:
        answer = self._request("POST", "/api/jobs/", json=request, seconds=_SUBMIT_SECONDS)
        if not answer.ok and "already exists" in answer.text:  # an earlier try went through
            return
        if answer.status_code == 400:
            raise bad_config(f"Ray refused the job: {_last_line(answer.text)}")
        self._checked(answer)

    def job(self, job_id: str) -> dict[str, Any] | None:
        """Return the job's details, or None if Ray does not know the job."""
        answer = self._request("GET", f"/api/jobs/{job_id}")
        if _is_unknown(answer, job_id):
            return None
        try:
            details = self._checked(answer).json()
        except ValueError:
            details = None
        if not (isinstance(details, dict) and "status" in details):
            raise Fault(f"{self._address} does not answer as a Ray dashboard does")
        return details

    def jobs(self) -> list[dict[str, Any]]:
        try:
            return [dict(job) for job in self._checked(self._request("GET", "/api/jobs/")).json()]
        except (ValueError, TypeError):
            raise Fault(f"{self._address} does not answer as a Ray dashboard does") from None

    def stop(self, job_id: str) -> None:
        if not _is_unknown(answer := self._request("POST", f"/api/jobs/{job_id}/stop"), job_id):
            self._checked(answer)

    def open_log(self, job_id: str, node_id: str) -> requests.Response:
        # Given a submission_id instead, Ray 2.61 reads every job that it has ever run to find it.
        name = f"job-driver-{job_id}.log"
        query = {"filename": name, "node_id": node_id, "lines": "-1", "timeout": "600"}
        return self._checked(self._request("GET", "/api/v0/logs/file", params=query, stream=True))

    def _request(
        self, method: str, path: str, seconds: float = _ANSWER_SECONDS, **options: Any
    ) -> requests.Response:
        headers = _headers()
        has_token = "authorization" in map(str.lower, headers)
        try:
            answer = requests.request(
                method,
                self._address + path,
                headers=headers,
                auth=without_netrc if has_token else None,
                timeout=(_CONNECT_SECONDS, seconds),
                allow_redirects=False,  # a login page is no answer, and must not get the headers
                **options,
            )
        except OSError as error:
            raise Fault(f"no answer from Ray at {self._address}: {_root_cause(error)}") from None
        if answer.status_code in (401, 403):
            message = (
                f"Ray at {self._address} did not let us in ({answer.status_code}); set "
                "RAY_AUTH_TOKEN, or RAY_AUTH_TOKEN_PATH, to the cluster's token"
            )
            # A token's file is read for each request, so a new token there is worth waiting for.
            raise Refusal(message, Code.SETUP) if _fixed_token() else CredentialsRefused(message)
        return answer

    def _checked(self, answer: requests.Response) -> requests.Response:
        if answer.status_code >= 300:
            words = _last_line(answer.text) or answer.reason
            raise Fault(f"Ray at {self._address} answered {answer.status_code}: {words}")
        return answer


def without_netrc(request: requests.PreparedRequest) -> requests.PreparedRequest:
    """Give this as `auth`, or requests puts a login from ~/.netrc in the place of our token."""
    return request


def _root_cause(error: BaseException) -> str:
    while inner := error.__cause__ or error.__context__:
        error = inner
    return getattr(error, "strerror", None) or str(error)


def _is_unknown(answer: requests.Response, job_id: str) -> bool:
    # A proxy says 404 too, while the dashboard behind it restarts.
    return answer.status_code == 404 and f"{job_id} does not exist" in answer.text


def _last_line(text: str) -> str:
    return text.strip().rpartition("\n")[2][:500]


def token_expiry() -> float | None:
    return expiry_of(_fixed_token().removeprefix("Bearer "))


def _fixed_token() -> str:
    """Return the token that is sent if it comes from the environment, where nothing renews it."""
    given = {name.lower(): value for name, value in _extra_headers().items()}
    return str(given.get("authorization") or os.environ.get("RAY_AUTH_TOKEN", "")).strip()


def _extra_headers() -> dict[str, str]:
    try:
        return {**json.loads(os.environ.get("RAY_JOB_HEADERS") or "{}")}
    except (ValueError, TypeError):
        raise Refusal("RAY_JOB_HEADERS must be a JSON object", Code.SETUP) from None


def _headers() -> dict[str, str]:
    token = _token()
    headers = ({"Authorization": f"Bearer {token}"} if token else {}) | _extra_headers()
    # requests checks this too, but its error would quote the secret.
    if not all(_fits_a_header(text) for pair in headers.items() for text in pair):
        raise Refusal("Ray's token and RAY_JOB_HEADERS must be printable ASCII text", Code.SETUP)
    return headers


def _fits_a_header(text: object) -> bool:
    return isinstance(text, str) and text.isascii() and text.isprintable() and text == text.strip()


def _token() -> str:
    if token := os.environ.get("RAY_AUTH_TOKEN"):
        return token.strip()
    named = os.environ.get("RAY_AUTH_TOKEN_PATH")
    try:
        path = Path(os.path.expanduser(named or "~/.ray/auth_token"))
        return path.read_text("utf-8-sig", errors="replace").strip()
    except OSError as error:
        if named:
            message = f"cannot read RAY_AUTH_TOKEN_PATH {named}: {error.strerror}"
            raise Refusal(message, Code.SETUP) from None
        return ""


class JobLog:
    """A job's log, each byte once, however often the connection breaks.

    Ray's two ways to follow a log will not do. The Jobs API's fails on the first byte that is not
    UTF-8, and the State API's stays open on the server for ever, until a hundred of them make Ray
    refuse that whole API. So the file is read again, which Ray allows only from its start.
    """

    def __init__(self, dashboard: Dashboard, job_id: str, node_id: str) -> None:
        self._dashboard, self._job_id, self._node_id = dashboard, job_id, node_id
        self._position, self._read_at = 0, 0.0
        self._reading: Iterator[bytes] = iter(())
        self._has_read_all = False

    def read(self, pause: float, *, job_has_ended: bool) -> bytes:
        """Return the new bytes. While the job runs, Ray is asked at most every `pause` seconds."""
        if (piece := next(self._reading, b"")) or self._has_read_all:
            return piece
        pause = max(pause, self._position / _BYTES_A_SECOND)
        if job_has_ended or time.monotonic() - self._read_at >= pause:
            self._reading = self._unseen_pieces(is_final=job_has_ended)
        return next(self._reading, b"")

    def _unseen_pieces(self, *, is_final: bool) -> Iterator[bytes]:
        received, piece = 0, bytearray()
        try:
            with self._dashboard.open_log(self._job_id, self._node_id) as answer:
                for data in answer.iter_content(_CHUNK_BYTES):
                    piece += data[max(0, self._position - received) :]
                    received += len(data)
                    if len(piece) >= _PIECE_BYTES:
                        self._position = received
                        yield bytes(piece)
                        piece.clear()
        except OSError as error:
            raise Fault(f"the log's connection broke: {_root_cause(error)}") from None
        finally:
            self._read_at = time.monotonic()
        self._position, self._has_read_all = self._position + len(piece), is_final
        yield bytes(piece)
