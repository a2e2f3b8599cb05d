"""Ranged HTTP requests on fsspec's session.

fsspec's own calls will not do: they take a server's whole answer for the range that it ignored,
and its `info` reports every failure as "not found".
"""

from __future__ import annotations

import re
import time
from typing import Any, NamedTuple

ATTEMPTS = 4
_FIRST_PAUSE_S = 0.1
_CONNECT_TIMEOUT_S = 10
_SILENCE_TIMEOUT_S = 30
_ABSENT = 404
_BEYOND_THE_END = 416
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
_PIECE_BYTES = 2**20


class Answer(NamedTuple):
    data: bytes
    size: int
    """Of the whole file."""
    version: str


class _Refusal(Exception):
    def __init__(self, status: int, reason: str) -> None:
        super().__init__(f"the server answered {status} {reason}")
        self.status = status


def fetch(
    system: Any, url: str, start: int, length: int, name: str, needs_size: bool = False
) -> Answer | None:
    import aiohttp
    from fsspec.asyn import sync

    for attempt in range(ATTEMPTS):
        if attempt:
            time.sleep(_FIRST_PAUSE_S * 4 ** (attempt - 1))
        try:
            answer: Answer | None = sync(system.loop, _get, system, url, start, length, needs_size)
            return answer
        except _Refusal as refusal:
            if refusal.status not in _WORTH_RETRYING:
                kind = PermissionError if refusal.status in (401, 403) else OSError
                raise kind(f"cannot read {name}: {refusal}") from None
            problem = str(refusal)
        except TimeoutError:
            problem = "the request timed out"
        except (aiohttp.ClientError, OSError) as error:
            problem = (str(error) or type(error).__name__).replace(url, name)
    raise OSError(f"cannot read {name}: {problem}, in each of {ATTEMPTS} attempts")


def _version(response: Any) -> str:
    return str(response.headers.get("ETag") or response.headers.get("Last-Modified") or "")


async def _get(system: Any, url: str, start: int, length: int, needs_size: bool) -> Answer | None:
    import aiohttp

    settings = dict(system.kwargs)
    wanted = f"bytes={start}" if start < 0 else f"bytes={start}-{start + max(length, 1) - 1}"
    settings["headers"] = {
        **settings.get("headers", {}),
        "Range": wanted,
        "Accept-Encoding": "identity",
    }
    if "timeout" not in settings and "timeout" not in system.client_kwargs:
        settings["timeout"] = aiohttp.ClientTimeout(
            sock_connect=_CONNECT_TIMEOUT_S, sock_read=_SILENCE_TIMEOUT_S
        )
    settings |= {"raise_for_status": False}
    session = await system.set_session()
    if needs_size and "?" not in url:
        # A server that ignores ranges would send the whole file. Signed URLs allow only GET.
        whole = {name: value for name, value in settings["headers"].items() if name != "Range"}
        asked = settings | {"headers": whole, "allow_redirects": False}
        async with session.head(system.encode_url(url), **asked) as response:
            is_plain = response.status == 200 and "Content-Encoding" not in response.headers
            if is_plain and response.content_length and (version := _version(response)):
                return Answer(b"", response.content_length, version)
    async with session.get(system.encode_url(url), **settings) as response:
        headers, version = response.headers, _version(response)
        if response.status == _ABSENT:
            return None
        if response.status == _BEYOND_THE_END:
            return Answer(b"", 0, version)
        if response.status not in (200, 206):
            raise _Refusal(response.status, response.reason or "")
        offset, size = 0, None if "Content-Encoding" in headers else response.content_length
        if response.status == 206:
            match = re.fullmatch(r"bytes (\d+)-\d+/(\d+)", headers.get("Content-Range", ""))
            if not match or int(match[1]) > (
                start if start >= 0 else max(int(match[2]) + start, 0)
            ):
                raise _Refusal(206, "with another range than was asked for")
            offset, size = map(int, match.groups())
        if size is not None and start < 0:
            start = max(size + start, 0)
        # A server that ignores ranges sends all of the file, of which we keep our part.
        data = bytearray()
        async for piece in response.content.iter_chunked(_PIECE_BYTES):
            if start < 0:
                data = (data + piece)[start:]
            else:
                data += piece[max(start - offset, 0) : max(start + length - offset, 0)]
            offset += len(piece)
            is_done = start >= 0 and offset >= start + length
            if is_done and response.status == 200 and not (needs_size and size is None):
                break
        return Answer(bytes(data[:length]), offset if size is None else size, version)
