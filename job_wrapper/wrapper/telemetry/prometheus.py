"""Ray's cluster metrics over the time of one run, read through Prometheus's HTTP API."""

import base64
import http.client
import json
import math
import re
import threading
import time
from collections.abc import Mapping
from contextlib import closing, suppress
from functools import partial
from typing import Any
from urllib.parse import quote, unquote, urlencode, urlsplit

from job_wrapper.deadline import Deadline
from job_wrapper.record.machine_metrics import KEYS, QUERIES, Metrics
from job_wrapper.wrapper.telemetry.ray_cluster import RAY_DEFAULT_HOST, RayQueryError, session_name

_STEP_SECONDS = 15
_MAX_STEPS = 11_000  # Prometheus refuses a query with more.
_MAX_REPLY_MIB = 32
_MAX_ERROR_BYTES = 4096
_SILENCE_SECONDS = 30
_RETRY_PAUSES_SECONDS = (0.2, 0.6)
_POLL_SECONDS = 0.02

_SESSIONS = 'count(ray_node_cpu_count{SessionName!=""}) by (SessionName)'
# A metric's name, and the brace that opens its matchers if it has any.
_SELECTOR = r"\b(ray_\w+)(\{)?"


def query_metrics(
    host: str, start: float, end: float, deadline: Deadline, env: Mapping[str, str]
) -> tuple[Metrics, list[str]]:
    """Return the series of each of KEYS (None where unknown), and a sentence for each problem.

    `start` and `end` are Unix times. `env` supplies RAY_PROMETHEUS_HEADERS,
    and Ray is asked in it.
    """
    metrics: Metrics = dict.fromkeys(KEYS)
    try:
        server = _Server(host, env, _time_grid(start, end))
    except QueryError as error:
        return metrics, [f"Prometheus was not queried: {error}."]

    subject, queries, problems = f"Prometheus at {server.address}", QUERIES, []
    with closing(server):
        [sessions] = server.ask({"sessions": _SESSIONS}, deadline).values()
        if isinstance(sessions, QueryError):
            return metrics, [f"{subject} gave no metrics: {sessions}."]
        # Connecting to Ray takes seconds, and the only session of a node's own server is ours.
        if len(sessions) > (1 if host == RAY_DEFAULT_HOST else 0):
            for_queries = (deadline() - time.monotonic()) / 3
            try:
                queries = _queries_of(session_name(env, lambda: deadline() - for_queries))
            except RayQueryError as error:
                # A lone session is most likely of a cluster that ended with the workload.
                if len(sessions) > 1:
                    problems.append(
                        f"{subject} holds {len(sessions)} Ray sessions, and the metrics are of "
                        f"all, because Ray could not be asked which is ours: {error}."
                    )
        answers = server.ask(queries, deadline)

    keys_by_cause: dict[str, list[str]] = {}
    for key, answer in answers.items():
        if isinstance(answer, QueryError):
            keys_by_cause.setdefault(str(answer), []).append(key)
        else:
            metrics[key] = answer
    for cause, keys in keys_by_cause.items():
        missing = "no metrics" if len(keys) == len(KEYS) else f"nothing for {', '.join(keys)}"
        problems.append(f"{subject} gave {missing}: {cause}.")
    return metrics, problems


def _queries_of(session: str) -> dict[str, str]:
    # PromQL's escapes include those of JSON, less the surrogate pairs.
    matcher = f"SessionName={json.dumps(session, ensure_ascii=False)}"

    def narrow(selector: re.Match[str]) -> str:
        return f"{selector[1]}{{{matcher}{',' if selector[2] else '}'}"

    return {key: re.sub(_SELECTOR, narrow, query) for key, query in QUERIES.items()}


class QueryError(Exception):
    """Why there is no result, as a clause that holds no credentials."""


class _TransientError(QueryError):
    """A fault that another attempt may get past."""


_Answer = list[Any] | QueryError  # A query's series, or the reason why there are none.


def _time_grid(start: float, end: float) -> dict[str, int]:
    # Prometheus evaluates at start, start + step and so on, and stops short of an end that is off
    # that grid. Counting back from the end keeps a failure in the last seconds in view.
    last = math.ceil(end)
    seconds = max(0, last - math.ceil(start))
    step = max(_STEP_SECONDS, math.ceil(seconds / _MAX_STEPS))
    return {"start": last - seconds // step * step, "end": last, "step": step}


class _Server:
    """A Prometheus, reached through http.client, which uses no proxy and follows no redirect.

    A cluster's Prometheus is not behind the proxy, and a redirect would carry credentials away.
    """

    def __init__(self, host: str, env: Mapping[str, str], grid: Mapping[str, int]) -> None:
        self._grid, self._headers = grid, _extra_headers(env)
        unusable = QueryError("its address is not like http[s]://[user:password@]host[:port]")
        try:
            url = urlsplit(host)
            port = url.port
        except ValueError:
            raise unusable from None
        # An @ after the host means that a password has an unescaped /, ? or #. Part of it would
        # then be taken for the address, and printed.
        misplaced_password = "@" in url.path + url.query + url.fragment
        if url.scheme not in ("http", "https") or not url.hostname or misplaced_password:
            raise unusable

        self.address = f"{url.scheme}://{url.netloc.rpartition('@')[2]}"
        self._abandoned = threading.Event()
        kind = http.client.HTTPSConnection if url.scheme == "https" else http.client.HTTPConnection
        self._connect = partial(kind, url.hostname, port or kind.default_port)
        self._path = quote(url.path.rstrip("/"), safe="/%:") + "/api/v1/query_range"
        if url.username is not None and all(n.lower() != "authorization" for n, _ in self._headers):
            login = unquote(f"{url.username}:{url.password or ''}").encode(errors="replace")
            self._headers.append(("Authorization", f"Basic {base64.b64encode(login).decode()}"))

    def close(self) -> None:
        """Have the queries that were given up stop at their next step."""
        self._abandoned.set()

    def ask(self, queries: Mapping[str, str], deadline: Deadline) -> dict[str, _Answer]:
        """Ask in parallel."""
        late = QueryError("the time for collecting them ran out")
        answers: dict[str, _Answer] = dict.fromkeys(queries, late)

        def ask_one(key: str) -> None:
            try:
                answers[key] = self._query_range(queries[key])
            except QueryError as error:
                answers[key] = error

        # Not an executor: the interpreter joins its threads at exit, so silence would hold us.
        threads = [threading.Thread(target=ask_one, args=(key,), daemon=True) for key in queries]
        if time.monotonic() < deadline():
            for thread in threads:
                thread.start()
        for thread in threads:
            while thread.is_alive() and time.monotonic() < deadline():
                thread.join(_POLL_SECONDS)
        return answers.copy()

    def _query_range(self, query: str) -> list[Any]:
        target = f"{self._path}?{urlencode({'query': query, **self._grid})}"
        for pause in _RETRY_PAUSES_SECONDS:
            try:
                return _series_in(self._get(target))
            except _TransientError:
                if self._abandoned.wait(pause):
                    raise
        return _series_in(self._get(target))

    def _get(self, target: str) -> bytearray:
        try:
            with closing(self._connect(timeout=_SILENCE_SECONDS)) as connection:
                connection.putrequest("GET", target)
                for name, value in self._headers:
                    connection.putheader(name, value)
                connection.endheaders()
                with connection.getresponse() as response:
                    return self._body_of(response)
        except ConnectionRefusedError:
            raise QueryError("the connection was refused") from None
        except TimeoutError:
            raise _TransientError(f"it was silent for {_SILENCE_SECONDS} s") from None
        except (ConnectionError, http.client.IncompleteRead):
            raise _TransientError("the connection broke") from None
        except OSError as error:
            raise QueryError(f"it cannot be reached ({error.strerror or error})") from None
        except (http.client.HTTPException, ValueError) as error:
            # The text of these may quote a header, and so a token.
            raise QueryError(f"the exchange was not valid HTTP ({type(error).__name__})") from None

    def _body_of(self, response: http.client.HTTPResponse) -> bytearray:
        if (status := response.status) != 200:
            error_type = _TransientError if status == 429 or status >= 500 else QueryError
            raise error_type(f"it answered HTTP {status}{_explanation(response)}")
        body = bytearray()
        while chunk := response.read1(1 << 16):
            body += chunk
            if len(body) > _MAX_REPLY_MIB << 20:
                raise QueryError(f"the reply is larger than {_MAX_REPLY_MIB} MiB")
            if self._abandoned.is_set():
                raise QueryError("nobody waits for the reply any more")
        if response.length:  # read1 takes a connection that closed early for the end of the body.
            raise _TransientError("the connection broke")
        return body


def _explanation(response: http.client.HTTPResponse) -> str:
    """Only Prometheus's own form of error is quoted: a proxy's page may repeat our headers."""
    with suppress(ValueError, RecursionError, OSError, http.client.HTTPException):
        match json.loads(response.read(_MAX_ERROR_BYTES)):
            case {"status": "error", "errorType": str(), "error": str(message)}:
                return f" ({message[:200]!r})"
    return ""


def _series_in(body: bytearray) -> list[Any]:
    try:
        # The parser keeps the GIL until it calls Python code. The hook lets the thread that
        # watches the deadline run between one series and the next.
        reply = json.loads(body, object_hook=lambda parsed: parsed)
    except (ValueError, RecursionError):
        raise QueryError("the reply is not JSON") from None
    match reply:
        case {"data": {"result": list(result)}} if all(map(_is_series, result)):
            return result
    raise QueryError("the reply is not the result of a range query")


def _is_series(series: object) -> bool:
    match series:
        case {"metric": dict(labels), "values": list(samples)}:
            return all(isinstance(label, str) for label in labels.values()) and all(
                map(_is_sample, samples)
            )
    return False


def _is_sample(sample: object) -> bool:
    match sample:
        case [int() | float() as moment, str(number)]:
            try:
                float(number)
                return math.isfinite(moment)
            except (ValueError, OverflowError):
                return False
    return False


def _extra_headers(env: Mapping[str, str]) -> list[tuple[str, str]]:
    try:
        parsed = json.loads(env.get("RAY_PROMETHEUS_HEADERS") or "{}")
    except ValueError:
        parsed = None
    pairs = [list(pair) for pair in parsed.items()] if isinstance(parsed, dict) else parsed
    if not isinstance(pairs, list) or not all(map(_is_header, pairs)):
        raise QueryError(
            'RAY_PROMETHEUS_HEADERS must be JSON like {"Name": "value"} or [["Name", "value"]]'
        )
    return [(name, value) for name, value in pairs]


def _is_header(pair: object) -> bool:
    match pair:
        case [str(name), str(value)]:
            return bool(name) and (name + value).isascii() and (name + value).isprintable()
    return False
