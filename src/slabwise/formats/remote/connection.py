"""Fetches bytes from a URL. Only "not found" means absent; any other failure raises."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from typing import Any
from urllib.parse import urlsplit

from slabwise.extras import require
from slabwise.formats.files import Damaged
from slabwise.formats.locations import StorageOptions
from slabwise.formats.remote import http

CONCURRENCY = 16
_S3_CONFIG = {
    "max_pool_connections": 8 * CONCURRENCY,
    "retries": {"mode": "standard", "total_max_attempts": http.ATTEMPTS},
}


def shown(url: str) -> str:
    """For messages: without a password or a signature."""
    parts = urlsplit(url)
    return f"{parts.scheme}://{parts.netloc.rpartition('@')[2]}{parts.path}"


def status_in(info: dict[str, Any]) -> tuple[int, str]:
    version = next((info[k] for k in ("ETag", "etag", "mtime", "created") if k in info), "")
    return info["size"], str(version)


class Connection:
    """Holds only the options, and makes a file system in each process that uses them."""

    def __init__(self, url: str, options: StorageOptions) -> None:
        self.protocol = url.partition("://")[0].lower()
        self.is_http = self.protocol in ("http", "https")
        self._options = dict(options or {})
        self._systems: dict[int, Any] = {}
        self.system()

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_systems": {}}

    def system(self) -> Any:
        """A parent's stays referenced after a fork, since closing it would need its threads."""
        if os.getpid() not in self._systems:
            import fsspec

            options = {"use_listings_cache": False, **self._options}
            if self.protocol in ("s3", "s3a"):
                require("s3fs", "s3", "S3")
                options["config_kwargs"] = _S3_CONFIG | options.get("config_kwargs", {})
            self._systems[os.getpid()] = fsspec.filesystem(self.protocol, **options)
        return self._systems[os.getpid()]

    def await_idle_moment(self) -> None:
        """Returns once fsspec's thread has finished what it was in the middle of."""
        import asyncio

        from fsspec.asyn import sync

        if getattr(self.system(), "async_impl", False):
            sync(self.system().loop, asyncio.sleep, 0)

    def fetch(self, url: str, start: int, length: int) -> bytes | None:
        """Up to `length` bytes. A negative `start` counts from the end."""
        if self.is_http:
            found = http.fetch(self.system(), url, start, length, shown(url))
            return found and found.data
        try:
            with self.naming_failures("read", url):
                end = start + length if start >= 0 else None
                return bytes(self.system().cat_file(url, start=start, end=end))[:length]
        except FileNotFoundError:
            return None
        except Damaged:
            return b""

    def status(self, url: str) -> tuple[int, str] | None:
        """A file's size, and what changes when it is replaced."""
        if self.is_http:
            found = http.fetch(self.system(), url, 0, 1, shown(url), needs_size=True)
            return found and (found.size, found.version)
        try:
            with self.naming_failures("read", url):
                info = self.system().info(url)
        except FileNotFoundError:
            return None
        return status_in(info) if info["type"] == "file" else None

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
                problem += '; for public data pass storage_options={"anon": True}'
            kind = PermissionError if isinstance(error, PermissionError) else OSError
            raise kind(f"cannot {action} {shown(url)}: {problem}") from None
