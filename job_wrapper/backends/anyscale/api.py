"""Calls to the SDK, with deadlines, and with its errors told apart.

Jobs are submitted and terminated through `Anyscale().job`. That API gives no reason for a failure
and only a whole log, with JSON lines rewritten, so we follow a job through the REST clients that
the SDK is built on.
"""

import functools
import json
import os
import re
import threading
import time
import traceback
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, wait
from http.client import HTTPException
from typing import Any, NamedTuple, TypeVar

import requests
from urllib3.exceptions import HTTPError

from job_wrapper.backends.anyscale.bucket import confine_uploads
from job_wrapper.backends.contract import CredentialsRefused, Fault
from job_wrapper.backends.kit import log_protocol
from job_wrapper.backends.ray.api import without_netrc
from job_wrapper.errors import Refusal, missing_extra
from job_wrapper.record.verdict import Code

Value = TypeVar("Value")

_REQUEST_SECONDS = 30
_SUBMIT_SECONDS = 600  # it uploads the working directory
_AFTER_CANCEL_SECONDS = 4
_LOG_IN = "set ANYSCALE_CLI_TOKEN, or run `anyscale login`"
# The SDK's modules import each other, which can deadlock when two threads begin at once.
_importing = threading.Lock()
_TAIL_BYTES = 32 << 10
_LIST_JOBS = "list_decorated_jobs_api_v2_decorated_ha_jobs_get"
_LIST_CHUNKS = "get_job_logs_download_v2_api_v2_logs_job_logs_download_v2_job_id_get"


def load_sdk() -> Any:
    try:
        with _importing:
            import anyscale
            import anyscale.authenticate

            confine_uploads()
    except ImportError as error:
        message = f"{missing_extra('the anyscale back end', 'anyscale')} ({error})"
        raise Refusal(message, Code.SETUP) from None
    return anyscale


def default_host() -> str:
    return str(load_sdk().shared_anyscale_utils.conf.ANYSCALE_HOST).rstrip("/")


class Chunk(NamedTuple):
    name: str
    size: int
    download: Callable[[], bytes]


class Api:
    """The SDK's clients for one host. Every call raises Fault or Refusal, and nothing else."""

    def __init__(self, host: str) -> None:
        self._host, self._anyscale = host, load_sdk()

    @functools.cached_property
    def _sdk(self) -> Any:
        # The module's own functions would keep one failed log-in for the life of the process.
        return self._anyscale.Anyscale(_host=self._host)

    @functools.cached_property
    def _rest(self) -> Any:
        return self._anyscale.authenticate.AuthenticationBlock(
            host=self._host, validate_credentials=False, raise_structured_exception=True
        )

    def begin_submit(self, config: dict[str, Any]) -> "Future[str]":
        return _in_thread(lambda: self._sdk.job.submit(job_config(self._with_names(config))))

    def job(self, job_id: str) -> Any:
        """Return the job, or None if Anyscale itself says that there is no such job."""

        def get() -> Any:
            try:
                return self._rest.base_api_client.get_production_job(job_id).result
            except Exception as error:
                # A gateway says 404 too, but not in the API's own form.
                if _status_of(error) != 404 or not _detail_of(error):
                    raise

        return self._call(get)

    def find(self, name: str) -> str | None:
        """Return the id of the job that has this name."""
        listed = self._get(_LIST_JOBS, name=name, type_filter="BATCH_JOB", archive_status="ALL")
        return next((job.id for job in listed.results if job.name == name), None)

    def jobs_with(self, tag: str, value: str) -> Iterator[Any]:
        query = {"tag_filter": [f"{tag}:{value}"], "type_filter": "BATCH_JOB"}
        token = None
        while True:
            listed = self._get(_LIST_JOBS, **query, paging_token=token)
            yield from listed.results
            if not (token := listed.metadata.next_paging_token):
                return

    def tags_of(self, job_id: str) -> dict[str, str]:
        found = self._get("get_tags_for_resource_api_v2_tags_resource_get", "job", job_id)
        return {tag.key: tag.value for tag in found.result.tags or ()}

    def terminate(self, job_id: str) -> None:
        def send() -> None:
            try:
                self._sdk.job.terminate(id=job_id)
            except RuntimeError as error:
                # The SDK says "not found" of any failed look-up. A true one has no cause.
                if error.__cause__:
                    raise error.__cause__ from None

        self._call(send)

    def log_chunks(self, run_id: str) -> Iterator[Chunk]:
        token = None
        while True:
            listed = self._get(_LIST_CHUNKS, run_id, next_page_token=token, page_size=1000).result
            for chunk in listed.log_chunks:
                download = functools.partial(_download, chunk.chunk_url, listed.bearer_token)
                yield Chunk(chunk.chunk_name, chunk.size, functools.partial(_call, download))
            if not (listed.log_chunks and (token := listed.next_page_token)):
                return

    def _get(self, route: str, *arguments: Any, **query: Any) -> Any:
        """Call a method of the generated REST client, which has one for each route."""
        return self._call(lambda: getattr(self._rest.api_client, route)(*arguments, **query))

    def _call(self, function: Callable[[], Value]) -> Value:
        """A client keeps the token that it was made with, so a refused one is made again."""
        try:
            return _call(function)
        except CredentialsRefused:
            for client in ("_sdk", "_rest"):
                vars(self).pop(client, None)
        return _call(function)

    def _with_names(self, config: dict[str, Any]) -> dict[str, Any]:
        """Replace the ids that Ray's suites give with names, which are all that the SDK takes."""
        cloud, project = config.get("cloud"), config.get("project")
        if project and project.startswith("prj_"):
            found = self._rest.base_api_client.get_project(project).result
            project, cloud = found.name, cloud or found.parent_cloud_id
        if cloud and cloud.startswith("cld_"):
            cloud = self._rest.base_api_client.get_cloud(cloud).result.name
        return config | {"cloud": cloud, "project": project}


class JobLog:
    """A job's log, which Anyscale keeps as a list of chunks.

    We count bytes, not chunks: a chunk may grow, and an ended job's log is cut up afresh.
    """

    def __init__(self) -> None:
        self._given = 0
        self._tail = b""
        self._lengths: dict[tuple[str, int, bool], int] = {}

    def read(self, listed: Iterable[Chunk]) -> bytes:
        """Return the new bytes. Nothing counts as read until then, so a Fault leaves no gap."""
        chunks, position, new = list(listed), 0, bytearray()
        for chunk in chunks:
            is_last = chunk is chunks[-1]
            key = chunk.name, chunk.size, is_last
            if key not in self._lengths or position + self._lengths[key] > self._given:
                content = chunk.download()
                if content and not is_last and not content.endswith(b"\n"):
                    content += b"\n"  # the SDK, too, takes a chunk's end for a line's
                self._lengths[key] = len(content)
                new += content[max(0, self._given - position) :]
            position += self._lengths[key]
            if len(new) > 16 << 20:
                break
        self._given += len(new)
        self._tail = (self._tail + new)[-_TAIL_BYTES:]
        return bytes(new)

    def is_complete(self, run_id: str, has_bucket: bool) -> bool:
        """Whether the wrapper's last line has come. A record for no bucket goes before it."""
        tail = self._tail
        if marked := list(log_protocol.pattern(run_id).finditer(tail)):
            if marked[-1]["refusal"] is not None:
                return True
            tail = tail[marked[-1].end() :]
        elif not has_bucket:
            return False
        return bool(log_protocol.summary_in(tail, run_id))


def job_config(config: dict[str, Any]) -> Any:
    """Make the SDK's JobConfig. Raises TypeError or ValueError for what it does not accept."""
    return load_sdk().job.JobConfig(**config)


def finish_submit(submit: "Future[str]", cancelled: threading.Event) -> str:
    """Wait for the job's id. After a cancel, wait a little: a job that comes must be stopped."""
    deadline = time.monotonic() + _SUBMIT_SECONDS
    while not (wait([submit], 0.1).done or cancelled.is_set() or time.monotonic() > deadline):
        pass
    return _result(submit, _AFTER_CANCEL_SECONDS)


def may_have_made_a_job(submit: "Future[str]") -> bool:
    """Whether the submit got as far as the last of its dozen requests, which makes the job."""
    if not submit.done() or not (error := submit.exception()):
        return True
    frames = [frame for frame, _line in traceback.walk_tb(error.__traceback__)]
    # Once it has the job, the SDK announces it, which fails if our stderr has been closed.
    if any(frame.f_code.co_name == "submit" and "job" in frame.f_locals for frame in frames):
        return True
    is_last = any(frame.f_code.co_name == "submit_job" for frame in frames)
    return is_last and not 400 <= (_status_of(error) or 0) < 500


def _call(function: Callable[[], Value]) -> Value:
    return _result(_in_thread(function), _REQUEST_SECONDS)


def _result(call: "Future[Value]", seconds: float) -> Value:
    """Wait for a call, for `seconds` at most. The SDK has no time limit, so the call may go on."""
    if not wait([call], seconds).done:
        raise Fault("Anyscale did not answer in time")
    if error := call.exception():
        raise _explain(error)
    return call.result()


def _in_thread(function: Callable[[], Value]) -> "Future[Value]":
    """Start a call in a thread that, unlike an executor's, does not hold up our exit."""
    call: Future[Value] = Future()

    def work() -> None:
        try:
            call.set_result(function())
        except Exception as error:
            call.set_exception(error)

    threading.Thread(target=work, daemon=True).start()
    return call


def _download(url: str, token: str | None) -> bytes:
    headers = {"Authorization": f"Bearer {token}"} if token else {}
    response = requests.get(url, headers=headers, auth=without_netrc, timeout=_REQUEST_SECONDS)
    response.raise_for_status()
    return response.content


def _explain(error: BaseException) -> Fault | Refusal:
    if isinstance(error, Refusal):
        return error
    status, words = _status_of(error), _message_of(error)
    if isinstance(error, OSError | HTTPError | HTTPException):
        return Fault(f"Anyscale could not be reached: {words}")
    if status and (status >= 500 or status in (408, 429)):
        return Fault(f"Anyscale answered {status}: {words}")
    if status == 401 or (not status and "credential" in words.lower()):
        message = f"Anyscale needs a valid token; {_LOG_IN} ({words})"
        # The variable comes before the file that `anyscale login` writes, and nothing renews it.
        is_fixed = bool(os.environ.get("ANYSCALE_CLI_TOKEN"))
        return Refusal(message, Code.SETUP) if is_fixed else CredentialsRefused(message)
    return Refusal(f"Anyscale refused: {words}", Code.SETUP if status == 403 else Code.SUBMISSION)


def _http_error_in(error: BaseException | None) -> Any:
    """Find the HTTP error, which the SDK wraps in exceptions of several kinds."""
    while error and not isinstance(getattr(error, "status", None), int):
        error = error.__cause__ or error.__context__
    return error


def _status_of(error: BaseException) -> int | None:
    return getattr(_http_error_in(error), "status", None)


def _detail_of(error: BaseException) -> str | None:
    try:
        found = json.loads(_http_error_in(error).body)["error"]
        return str(found.get("detail") or found["message"])
    except (ValueError, TypeError, LookupError, AttributeError):
        return None


def _message_of(error: BaseException) -> str:
    # An HTTP error's own text would list the response's headers.
    words = _detail_of(error) or str(getattr(_http_error_in(error), "reason", None) or error)
    # The query of a presigned URL is a credential.
    return " ".join(re.sub(r"\?\S*=\S*", "", words).split())[:500] or type(error).__name__
