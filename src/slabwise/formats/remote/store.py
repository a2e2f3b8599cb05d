"""A URL as a store of keyed bytes, or as one file."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import posixpath
import re
import threading
import time
from collections.abc import Hashable, Iterator
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from slabwise.formats.files import Bytes, Damaged, File, Handle
from slabwise.formats.locations import StorageOptions
from slabwise.formats.remote.connection import CONCURRENCY, Connection, shown, status_in
from slabwise.formats.stores import Store, join

_STAMP_LIFE_S = 2.0
"""So that a burst of small reads, as from a viewer, does not ask about the metadata each time."""
_STORE_ROOT = re.compile(r"(.*?://[^/]*/.*?\.(?:zarr|zr|vcz|n5))(?:/(.*))?", re.IGNORECASE)

_collector_locks: dict[int, threading.RLock] = {}
_stamps: dict[str, tuple[float, Hashable]] = {}


def _split_query(url: str, connection: Connection) -> tuple[str, str]:
    base, mark, query = url.partition("?") if connection.is_http else (url, "", "")
    return base.rstrip("/"), mark + query


def is_store_name(url: str) -> bool:
    return bool(_STORE_ROOT.fullmatch(url))


def remote_store(url: str, options: StorageOptions) -> tuple[RemoteStore, str]:
    """The outermost store that a URL's names give away, and the key within it."""
    connection = Connection(url, options)
    base, query = _split_query(url, connection)
    base = re.sub(r"/(zarr\.json|\.zarray|\.zgroup)$", "", base)
    root, key = match.groups("") if (match := _STORE_ROOT.fullmatch(base)) else (base, "")
    return RemoteStore(root + query, connection), unquote(key) if connection.is_http else key


class RemoteStore(Store):
    concurrency = CONCURRENCY

    def __init__(self, url: str, connection: Connection) -> None:
        self._base, self._query = _split_query(url, connection)
        super().__init__(shown(self._base))
        self.connection = connection
        self.can_list = not connection.is_http

    def url(self, key: str) -> str:
        key = quote(key) if self.connection.is_http else key
        return f"{self._base}/{key}".rstrip("/") + self._query

    def locate(self, key: str) -> str:
        return f"{self.path}/{key}".rstrip("/")

    def guarded_path(self, key: str) -> str:
        return re.sub("^s3a:", "s3:", self.locate(key))

    def read(self, key: str, limit: int, start: int | None = None) -> Bytes | None:
        data = self.connection.fetch(self.url(key), start or 0, limit + (start is None))
        if data is None:
            return None
        if len(data) > limit:
            raise Damaged(f"it holds more than the limit of {limit:,} bytes")
        if start is not None and len(data) < limit:
            raise Damaged("it is truncated")
        return np.frombuffer(data, np.uint8)

    def stamp(self, key: str) -> Hashable:
        url = self.url(key)
        asked, stamp = _stamps.get(url, (-np.inf, None))
        if time.monotonic() - asked > _STAMP_LIFE_S:
            if len(_stamps) > 2**10:
                _stamps.clear()
            _stamps[url] = time.monotonic(), (stamp := self.connection.status(url))
        return stamp

    def forget_stamps(self) -> None:
        _stamps.clear()

    def _entries(self, key: str) -> list[dict[str, Any]]:
        # Over HTTP this reads the links of an index page, if the server makes one.
        url = self.url(key) + "/" * (self.connection.is_http and not self._query)
        try:
            with self.connection.naming_failures("list", url):
                return list(self.connection.system().ls(url, detail=True))
        except FileNotFoundError:
            return []

    def _names(self, key: str, kind: str) -> list[str]:
        paths = (entry["name"] for entry in self._entries(key) if entry["type"] == kind)
        names = {posixpath.basename(path.rstrip("/")) for path in paths}
        return sorted(map(unquote, names) if self.connection.is_http else names)

    def folders(self, key: str) -> list[str]:
        return self._names(key, "directory")

    def file_names(self, key: str) -> list[str]:
        return self._names(key, "file")

    def sizes(self, key: str) -> dict[str, int]:
        return {name: size for name, (size, _) in self.statuses(key).items()}

    def statuses(self, key: str) -> dict[str, tuple[int, str]]:
        """Every key below `key`, relative to it, with its status. The key itself is empty."""
        system, url = self.connection.system(), self.url(key)
        with self.connection.naming_failures("list", url):
            found = system.find(url, detail=True)
        prefix = system._strip_protocol(url)
        return {
            name.removeprefix(prefix).lstrip("/"): status_in(info)
            for name, info in found.items()
            if not name.endswith("/") and (name + "/").startswith(prefix + "/")
        }

    def usage(self, key: str) -> tuple[int, int] | None:
        sizes = self.sizes(key) if self.can_list else None
        return None if sizes is None else (len(sizes), sum(sizes.values()))

    def put(self, key: str, data: bytes) -> None:
        self._change("pipe_file", key, self.url(key), data)

    def upload(self, path: str, key: str) -> None:
        self._change("put_file", key, path, self.url(key))

    def copy(self, url: str, key: str) -> None:
        self._change("cp_file", key, url, self.url(key))

    def remove(self, key: str) -> None:
        self._change("rm_file", key, self.url(key))

    def _change(self, method: str, key: str, *arguments: Any) -> None:
        with self.connection.naming_failures("write", self.url(key)):
            getattr(self.connection.system(), method)(*arguments)
        self.forget_stamps()

    def as_file(self) -> RemoteFile:
        return RemoteFile(self, "")


class RemoteFile(File):
    concurrency = CONCURRENCY

    def __init__(self, store: RemoteStore, key: str) -> None:
        self._store, self._key = store, key
        self.path, self.name = store.url(key), store.locate(key)
        store.forget_stamps()
        self.stamp = self.current_stamp()
        if not isinstance(self.stamp, tuple):
            raise FileNotFoundError(f"{self.name} does not exist")
        self.size = self.stamp[0]

    @property
    def guarded_path(self) -> str:
        return self.name

    def current_stamp(self) -> Hashable:
        return self._store.stamp(self._key)

    def _open(self) -> io.RawIOBase:
        return Handle(self.name, self.size, self.fetch)

    def buffered(self) -> io.BufferedReader:
        return io.BufferedReader(self.open(), 2**16)

    @contextlib.contextmanager
    def holding_a_lock(self) -> Iterator[None]:
        """A garbage collection on fsspec's thread could need that lock while we wait for it."""
        with _collector_locks.setdefault(os.getpid(), threading.RLock()):
            was_enabled = gc.isenabled()
            gc.disable()
            try:
                self._store.connection.await_idle_moment()
                yield
            finally:
                if was_enabled:
                    gc.enable()

    def sibling(self, name: str) -> File:
        """On the same server, whatever the name is."""
        connection = self._store.connection
        base, query = _split_query(self.path, connection)
        protocol, _, rest = base.partition("://")
        host, _, path = rest.partition("/")
        path = unquote(path) if connection.is_http else path
        key = posixpath.normpath("/" + join(posixpath.dirname(path), name)).lstrip("/")
        return RemoteFile(RemoteStore(f"{protocol}://{host}{query}", connection), key)

    def fetch(self, start: int, length: int) -> Bytes:
        data = self._store.read(self._key, length, start)
        if data is None:
            raise FileNotFoundError(f"{self.name} was removed after it was opened")
        return data
