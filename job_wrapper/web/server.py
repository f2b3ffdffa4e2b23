"""Listening, the checks that a request must pass before it is routed, and stopping cleanly."""

import gc
import ipaddress
import re
import signal
import socket
from collections.abc import Callable, Iterable

import uvicorn
from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from job_wrapper.errors import Refusal
from job_wrapper.web.actions import Actions
from job_wrapper.web.app import build_app
from job_wrapper.web.per_test import REQUESTS
from job_wrapper.web.sign_in import SignIn
from job_wrapper.web.source import DataSource

_POLICY = (
    "default-src 'none'; style-src 'self'; script-src 'self'; img-src 'self'; connect-src 'self'; "
    "form-action 'self'; base-uri 'none'; frame-ancestors 'none'"
)
_HEADERS = {
    "Content-Security-Policy": _POLICY,
    "X-Content-Type-Options": "nosniff",
    "Referrer-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Cache-Control": "private, no-cache",
}
# This finds the host in `host`, `host:port` or `[address]:port`.
_AUTHORITY = re.compile(r"(?:\[([0-9a-f:.]+)\]|([\w.-]+))(?::[0-9]{1,5})?", re.ASCII)
_LARGEST_BODY = 16_384


class Listener:
    def __init__(self, host: str, port: int) -> None:
        try:
            family, _, _, _, address = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)[0]
            self._socket = socket.create_server(address, family=family)
        except (OSError, UnicodeError) as error:
            raise Refusal(f"cannot listen on {host} at port {port}: {error}") from None
        # asyncio does this only for its own sockets, and without it an answer can wait 40 ms.
        self._socket.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        bound, port = self._socket.getsockname()[:2]
        self._port = port
        self.is_beyond_loopback = not ipaddress.ip_address(bound).is_loopback
        self.url = f"http://[{bound}]:{port}" if ":" in bound else f"http://{bound}:{port}"

    def serve(
        self,
        source: DataSource,
        actions: Actions | None,
        token: str | None,
        is_open: bool,
        host_names: Iterable[str],
        announce: Callable[[], None],
    ) -> None:
        """Answer requests until SIGTERM or SIGINT comes. Unless `is_open`, readers sign in."""
        app: ASGIApp = build_app(source, actions, token)
        if not is_open:
            assert token
            app = SignIn(app, token, self._port)
        config = uvicorn.Config(
            Guards(app, host_names, self.is_beyond_loopback),
            log_level="warning",
            lifespan="off",
            ws="none",
            server_header=False,
            timeout_graceful_shutdown=1,
        )
        server = uvicorn.Server(config)
        # uvicorn raises its signal again once it has stopped, and we have reruns to wait for.
        for number in (signal.SIGTERM, signal.SIGINT):
            signal.signal(number, lambda *_: setattr(server, "should_exit", True))
        # A full collection holds up a request to walk all that is kept, and we make few cycles.
        gc.freeze()
        gc.set_threshold(20_000, 10, 100)
        announce()
        try:
            server.run([self._socket])
        finally:
            if actions:
                actions.close()


class Guards:
    """Refuses requests that another site may have forged, and adds our security headers."""

    def __init__(self, app: ASGIApp, host_names: Iterable[str], is_beyond_loopback: bool) -> None:
        self._app, self._is_beyond_loopback = app, is_beyond_loopback
        self._host_names = {"localhost", *host_names}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                for name, value in _HEADERS.items():
                    MutableHeaders(scope=message).setdefault(name, value)
            await send(message)

        app = self._app
        if objection := self._objection(scope["method"], Headers(scope=scope)):
            status, detail = objection
            app = JSONResponse({"detail": detail}, status)
        with REQUESTS.under_way():
            await app(scope, receive, send_with_headers)

    def _objection(self, method: str, headers: Headers) -> tuple[int, str] | None:
        if not self._is_ours(headers.get("host", "")):
            return 421, "this server does not answer to that name; start it with --allow-host NAME"
        only_reads = method in ("GET", "HEAD")
        follows_a_link = only_reads and headers.get("sec-fetch-dest") == "document"
        if _is_from_another_site(headers) and not follows_a_link:
            return 403, "requests from another site's pages are refused"
        # A body is read before its token is checked, so anyone could send one without end.
        if "transfer-encoding" in headers or int(headers.get("content-length", 0)) > _LARGEST_BODY:
            return 413, f"a body needs a Content-Length of at most {_LARGEST_BODY}"
        return None

    def _is_ours(self, authority: str) -> bool:
        """A stranger's page can reach us under its own name, by pointing that name at our address.
        It cannot do that with a bare address."""
        match = _AUTHORITY.fullmatch(authority.lower())
        name = (match[1] or match[2]) if match else ""
        try:
            return ipaddress.ip_address(name).is_loopback or self._is_beyond_loopback
        except ValueError:
            return name in self._host_names


def _is_from_another_site(headers: Headers) -> bool:
    if site := headers.get("sec-fetch-site"):
        return site not in ("same-origin", "none")
    # Browsers leave that header out over plain HTTP beyond loopback.
    origin = headers.get("origin")
    return origin is not None and origin.partition("://")[2].lower() != headers["host"].lower()
