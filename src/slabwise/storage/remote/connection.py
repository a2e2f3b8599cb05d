"""Fetches bytes from a URL. Only "not found" means absent; any other failure raises."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from slabwise.geometry.messages.remedies import spelled
from slabwise.runtime.extras import require
from slabwise.runtime.process_local import ProcessLocal
from slabwise.storage.files import Damaged
from slabwise.storage.locations import StorageOptions
from slabwise.storage.remote import http
from slabwise.storage.stamps import Stamp

CONCURRENCY = 16
_S3_PROTOCOLS = ("s3", "s3a")
_S3_CONFIG = {
    "max_pool_connections": 8 * CONCURRENCY,
    "retries": {"mode": "standard", "total_max_attempts": http.ATTEMPTS},
}


def shown(url: str) -> str:
    """A URL for use in messages, without its password or signature."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def status_in(info: dict[str, Any]) -> tuple[int, str]:
    version = next((info[k] for k in ("ETag", "etag", "mtime", "created") if k in info), "")
    return info["size"], str(version)


async def _get_object(system: Any, url: str, start: int, length: int) -> http.Answer:
    """Does what s3fs's `cat_file` does, but keeps the ETag that came with the bytes."""
    from s3fs.core import _error_wrapper, version_id_kw

    bucket, key, version = system.split_path(url)
    wanted = {"Bucket": bucket, "Key": key, "Range": http.byte_range(start, length)}

    async def get() -> http.Answer:
        response = await system._call_s3(
            "get_object", system.req_kw, **wanted, **version_id_kw(version)
        )
        with contextlib.closing(response["Body"]) as body:
            data = await body.read()
        date = response.get("LastModified")
        written_ns = date and int(date.timestamp()) * 10**9
        return http.Answer(data[:length], Stamp(None, response.get("ETag"), written_ns))

    answer: http.Answer = await _error_wrapper(get, retries=system.retries)
    return answer


def _file_system(protocol: str, options: dict[str, Any]) -> Any:
    import fsspec

    options = {"use_listings_cache": False, **options}
    if protocol in _S3_PROTOCOLS:
        require("s3fs", "s3", "S3")
        options["config_kwargs"] = _S3_CONFIG | options.get("config_kwargs", {})
    return fsspec.filesystem(protocol, **options)


class Connection:
    """Access to a server through fsspec. Each process that uses it makes its own file system."""

    def __init__(self, url: str, options: StorageOptions) -> None:
        self.protocol = url.partition("://")[0].lower()
        self.is_http = self.protocol in ("http", "https")
        self._is_s3 = self.protocol in _S3_PROTOCOLS
        self._system = ProcessLocal(
            functools.partial(_file_system, self.protocol, dict(options or {}))
        )
        self.system()

    def system(self) -> Any:
        return self._system.get()

    def await_idle_moment(self) -> None:
        """Returns once fsspec's thread has finished what it was in the middle of."""
        import asyncio

        from fsspec.asyn import sync

        if getattr(self.system(), "async_impl", False):
            sync(self.system().loop, asyncio.sleep, 0)

    def fetch(self, url: str, start: int, length: int) -> http.Answer | None:
        """Up to `length` bytes. A negative `start` counts from the end."""
        from fsspec.asyn import sync

        system = self.system()
        if self.is_http:
            return http.fetch(system, url, start, length, shown(url))
        try:
            with self.naming_failures("read", url):
                if self._is_s3:
                    answer: http.Answer = sync(system.loop, _get_object, system, url, start, length)
                    return answer
                end = start + length if start >= 0 else None
                return http.Answer(
                    bytes(system.cat_file(url, start=start, end=end))[:length], Stamp()
                )
        except FileNotFoundError:
            return None
        except Damaged:
            return http.Answer(b"", Stamp())

    def describe(self, url: str) -> http.Answer | None:
        """A file's size and version, without its content."""
        if self.is_http:
            return http.fetch(self.system(), url, 0, 1, shown(url), needs_size=True)
        try:
            with self.naming_failures("read", url):
                info = self.system().info(url)
        except FileNotFoundError:
            return None
        if info["type"] != "file":
            return None
        size, version = status_in(info)
        return http.Answer(b"", Stamp(size, version or None), version)

    def status(self, url: str) -> tuple[int, str] | None:
        """A file's size, and what changes when it is replaced."""
        found = self.describe(url)
        return found and (found.stamp.size or 0, found.version)

    @contextlib.contextmanager
    def naming_failures(self, action: str, url: str) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except Exception as error:
            response = getattr(error.__cause__, "response", None)
            code = response.get("Error", {}).get("Code") if isinstance(response, dict) else None
            if code == "InvalidRange":
                raise Damaged("it is truncated") from None
            if isinstance(error, FileNotFoundError) and code != "NoSuchBucket":
                raise
            problem = str(error) or type(error).__name__
            if type(error).__name__ == "NoCredentialsError":
                problem += f"; for public data pass {spelled('anonymous')}"
            kind = PermissionError if isinstance(error, PermissionError) else OSError
            raise kind(f"cannot {action} {shown(url)}: {problem}") from None
