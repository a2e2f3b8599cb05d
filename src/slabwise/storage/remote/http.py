"""Ranged HTTP requests on fsspec's session.

We do not use fsspec's own calls. If a server ignores a range, they take its whole answer for that
range, and `info` reports every failure as "not found".
"""

from __future__ import annotations

import contextlib
import re
import time
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from slabwise.geometry.tuning import tuning
from slabwise.storage.stamps import Stamp

ATTEMPTS = 4
MAX_WAIT_S = 60
"""How long in all one request waits for a server that answers with Retry-After."""
_CONNECT_TIMEOUT_S = 10
_SILENCE_TIMEOUT_S = 30
_ABSENT = 404
_BEYOND_THE_END = 416
_WORTH_RETRYING = (408, 429, 500, 502, 503, 504)
_PIECE_BYTES = 2**20


class Answer(NamedTuple):
    """The bytes that a server sent, and what it said about the file's version."""

    data: bytes
    stamp: Stamp
    """The size and version of the whole file, even if `data` is only a part."""
    version: str = ""
    """The ETag or the time of modification, in the server's own words."""


class _Refusal(Exception):
    def __init__(self, status: int, reason: str, wait_s: float = 0) -> None:
        super().__init__(f"the server answered {status} {reason}")
        self.status, self.wait_s = status, wait_s


def fetch(
    system: Any, url: str, start: int, length: int, name: str, needs_size: bool = False
) -> Answer | None:
    """Fetches a range, and tries again after a temporary failure. None means "not found"."""
    import aiohttp
    from fsspec.asyn import sync

    failures, waited_s = 0, 0.0
    while True:
        try:
            answer: Answer | None = sync(system.loop, _get, system, url, start, length, needs_size)
            return answer
        except _Refusal as refusal:
            if refusal.status not in _WORTH_RETRYING:
                kind = PermissionError if refusal.status in (401, 403) else OSError
                raise kind(f"cannot read {name}: {refusal}") from None
            problem = str(refusal)
            if refusal.wait_s > 0:
                if (waited_s := waited_s + refusal.wait_s) > MAX_WAIT_S:
                    raise OSError(
                        f"cannot read {name}: {problem}, and asks us to wait {waited_s:,.0f} s "
                        f"in all, where the limit is {MAX_WAIT_S} s; try again later"
                    ) from None
                time.sleep(refusal.wait_s)
                continue
        except TimeoutError:
            problem = "the request timed out"
        except (aiohttp.ClientError, OSError) as error:
            problem = (str(error) or type(error).__name__).replace(url, name)
        if (failures := failures + 1) == ATTEMPTS:
            raise OSError(f"cannot read {name}: {problem}, in each of {ATTEMPTS} attempts")
        time.sleep(tuning.first_retry_pause_s * 4 ** (failures - 1))


def byte_range(start: int, length: int) -> str:
    return f"bytes={start}" if start < 0 else f"bytes={start}-{start + max(length, 1) - 1}"


def _seconds(date: str | None) -> int | None:
    """An HTTP date, as seconds since 1970."""
    from email.utils import mktime_tz, parsedate_tz

    with contextlib.suppress(ValueError, OverflowError):
        if parts := parsedate_tz(date):
            return mktime_tz(parts)
    return None


def _refusal(response: Any) -> _Refusal:
    """Retry-After holds either seconds, or a date by the server's own clock."""
    text, wait_s = response.headers.get("Retry-After", "").strip(), 0.0
    if re.fullmatch(r"[0-9]+(\.[0-9]+)?", text):
        wait_s = float(text)
    elif date := _seconds(text):
        wait_s = date - (_seconds(response.headers.get("Date")) or time.time())
    return _Refusal(response.status, response.reason or "", wait_s)


def _answer(response: Any, data: bytes, size: int | None) -> Answer:
    tag, date = response.headers.get("ETag", ""), response.headers.get("Last-Modified", "")
    seconds = _seconds(date)
    # A proxy marks a tag as weak on some answers only.
    stamp = Stamp(size, tag.removeprefix("W/") or None, seconds and seconds * 10**9)
    return Answer(data, stamp, tag or date)


def _is_plain(headers: Any) -> bool:
    return bool(headers.get("Content-Encoding", "identity") == "identity")


def _range_of(headers: Any, start: int) -> tuple[int, int, int]:
    """The start and the stop of a partial answer, and the size of the whole file."""
    if match := re.fullmatch(r"bytes (\d+)-(\d+)/(\d+)", headers.get("Content-Range", "")):
        first, last, size = map(int, match.groups())
        if first <= (start if start >= 0 else max(size + start, 0)):
            return first, last + 1, size
    raise _Refusal(206, "with another range than was asked for")


async def _get(system: Any, url: str, start: int, length: int, needs_size: bool) -> Answer | None:
    import aiohttp

    settings = dict(system.kwargs)
    settings["headers"] = {
        **settings.get("headers", {}),
        "Range": byte_range(start, length),
        "Accept-Encoding": "identity",
    }
    if "timeout" not in settings and "timeout" not in system.client_kwargs:
        settings["timeout"] = aiohttp.ClientTimeout(
            sock_connect=_CONNECT_TIMEOUT_S, sock_read=_SILENCE_TIMEOUT_S
        )
    settings |= {"raise_for_status": False}
    # Some servers call a .gz file's own compression its Content-Encoding.
    if is_gzip_file := urlsplit(url).path.lower().endswith(".gz"):
        settings |= {"auto_decompress": False}
    session = await system.set_session()
    if needs_size and "?" not in url:
        # A server that ignores ranges would send the whole file. Signed URLs allow only GET.
        whole = {name: value for name, value in settings["headers"].items() if name != "Range"}
        asked = settings | {"headers": whole, "allow_redirects": False}
        async with session.head(system.encode_url(url), **asked) as response:
            if response.status in _WORTH_RETRYING and "Retry-After" in response.headers:
                raise _refusal(response)
            is_plain = is_gzip_file or _is_plain(response.headers)
            answer = _answer(response, b"", response.content_length)
            if response.status == 200 and is_plain and answer.stamp.size and answer.version:
                return answer
    async with session.get(system.encode_url(url), **settings) as response:
        headers = response.headers
        if response.status == _ABSENT:
            return None
        if response.status == _BEYOND_THE_END:
            return _answer(response, b"", None if start else 0)
        if response.status not in (200, 206):
            raise _refusal(response)
        is_plain = is_gzip_file or _is_plain(headers)
        offset, size = 0, response.content_length if is_plain else None
        if response.status == 206:
            offset, stop, size = _range_of(headers, start)
            if not (is_plain or needs_size or (offset, stop) == (0, size)):
                raise _Refusal(
                    206,
                    f"with a part of the file in Content-Encoding {headers['Content-Encoding']}, "
                    "which cannot be decoded alone; download the file",
                )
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
                return _answer(response, bytes(data[:length]), size)
        return _answer(response, bytes(data[:length]), offset if size is None else size)
