"""Lets a request through only if it reads, names this server, and has the link's token."""

from __future__ import annotations

import ipaddress
import secrets
import socket

from starlette.datastructures import Headers, MutableHeaders
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from slabwise.server.work import Refusal

_HEADERS = {
    # The token is in the URL, and so must reach no other site.
    "Referrer-Policy": "no-referrer",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "private, no-cache",
}


def _address(host: str) -> ipaddress.IPv4Address | ipaddress.IPv6Address | None:
    try:
        return ipaddress.ip_address(host)
    except ValueError:
        return None


def is_loopback(host: str) -> bool:
    address = _address(host)
    return address.is_loopback if address else host.lower() == "localhost"


def refusal_response(refusal: Refusal) -> PlainTextResponse:
    headers = {401: {"WWW-Authenticate": "Link"}, 405: {"Allow": "GET, HEAD, OPTIONS"}}
    return PlainTextResponse(refusal.reason, refusal.status, headers.get(refusal.status))


class Guard:
    """ASGI middleware. `host` is the one that the server listens on."""

    def __init__(self, app: ASGIApp, token: str, host: str) -> None:
        self._app, self._token, self._is_open = app, token.encode(), not is_loopback(host)
        self._names = {host.lower()}
        if self._is_open:
            self._names |= {socket.gethostname().lower(), socket.getfqdn().lower()}

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        async def send_with_headers(message: Message) -> None:
            if message["type"] == "http.response.start":
                MutableHeaders(scope=message).update(_HEADERS)
            await send(message)

        refusal = self._refusal(scope)
        app = refusal_response(refusal) if refusal else self._app
        await app(scope, receive, send_with_headers)

    def _refusal(self, scope: Scope) -> Refusal | None:
        # A tunnel may have any port. A stranger's name could be made to lead here, unlike a number.
        host = Headers(scope=scope).get("host", "").lower()
        host = host[1:].partition("]")[0] if host.startswith("[") else host.partition(":")[0]
        if not (is_loopback(host) or host in self._names or (self._is_open and _address(host))):
            return Refusal(400, "the Host header does not name this server; use the printed link")
        token = scope["path"].removeprefix("/").partition("/")[0].encode(errors="replace")
        if not secrets.compare_digest(token, self._token):
            # Zarr's clients would take a 403 or a 404 for an empty chunk.
            return Refusal(401, "the link's token is wrong or missing; each server has a new one")
        if scope["method"] not in ("GET", "HEAD"):
            return Refusal(405, "this server is read-only")
        return None
