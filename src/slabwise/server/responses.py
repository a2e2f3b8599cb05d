"""Answers with bytes that are in memory, minding ETags, `HEAD` and byte ranges."""

from __future__ import annotations

import hashlib
import re
from collections.abc import AsyncIterator

from starlette.requests import Request
from starlette.responses import Response, StreamingResponse

BINARY = "application/octet-stream"
_RANGE = re.compile(r"bytes=\s*([0-9]{0,30})-([0-9]{0,30})\s*", re.IGNORECASE)
_PIECE_BYTES = 2**21


def etag_of(version: object) -> str:
    data = version if isinstance(version, bytes) else repr(version).encode()
    return f'"{hashlib.blake2b(data, digest_size=12).hexdigest()}"'


def not_modified(request: Request, etag: str) -> Response | None:
    """The answer for a client that has this version already."""
    held = [tag.strip() for tag in request.headers.get("if-none-match", "").split(",")]
    is_held = any(tag.removeprefix("W/") in (etag, "*") for tag in held)
    return Response(status_code=304, headers={"ETag": etag}) if is_held else None


def with_bytes(request: Request, data: bytes, media_type: str, etag: str | None = None) -> Response:
    """Several ranges, or a malformed one, get the whole, as HTTP allows."""
    etag = etag or etag_of(data)
    if unchanged := not_modified(request, etag):
        return unchanged
    status, body, headers = 200, memoryview(data), {"ETag": etag, "Accept-Ranges": "bytes"}
    match = _RANGE.fullmatch(request.headers.get("range", ""))
    is_current = request.headers.get("if-range", etag) == etag
    if match and is_current and (span := _span(match[1], match[2], len(data))) is not None:
        if not span:
            headers["Content-Range"] = f"bytes */{len(data)}"
            reason = f"the range lies beyond the {len(data):,} bytes that there are"
            return Response(reason, 416, headers, "text/plain")
        status, body = 206, body[span.start : span.stop]
        headers["Content-Range"] = f"bytes {span.start}-{span.stop - 1}/{len(data)}"
    if len(body) <= _PIECE_BYTES:
        return Response(body, status, headers, media_type)
    headers["Content-Length"] = str(len(body))
    return StreamingResponse(_pieces(body), status, headers, media_type)


def _span(first: str, last: str, size: int) -> range | None:
    if not first:
        return range(max(size - int(last), 0), size) if last else None
    if last and int(last) < int(first):
        return None
    return range(min(int(first), size), min(int(last) + 1, size) if last else size)


async def _pieces(body: memoryview) -> AsyncIterator[memoryview]:
    """The server copies what a slow client has not yet taken, so it gets little at a time."""
    for start in range(0, len(body), _PIECE_BYTES):
        yield body[start : start + _PIECE_BYTES]
