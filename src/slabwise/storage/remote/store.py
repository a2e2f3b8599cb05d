"""A URL as a store of keyed bytes, or as one file."""

from __future__ import annotations

import contextlib
import gc
import io
import posixpath
import re
import threading
import time
from collections.abc import Hashable, Iterator
from typing import Any
from urllib.parse import quote, unquote

import numpy as np

from slabwise.geometry.tuning import tuning
from slabwise.runtime.process_local import ProcessLocal, after_fork
from slabwise.storage.files import Bytes, Damaged, File, Handle, removed
from slabwise.storage.locations import StorageOptions
from slabwise.storage.remote.connection import CONCURRENCY, Connection, shown, status_in
from slabwise.storage.stamps import Stamp, differ
from slabwise.storage.stores import Store, join

_ABSENT_KEY = "no-such-key"
_STORE_ROOT = re.compile(r"(.*?://[^/]*/.*?\.(?:zarr|zr|vcz|n5))(?:/(.*))?", re.IGNORECASE)

_collector_lock = ProcessLocal(threading.RLock)
_collector_is_paused = False
_stamps: ProcessLocal[dict[str, _LatestStamp]] = ProcessLocal(dict)
"""By URL."""


class _LatestStamp:
    def __init__(self) -> None:
        self.lock, self.asked_at = threading.Lock(), -np.inf
        self.stamp: Stamp | None = None


def _resume_collector() -> None:
    global _collector_is_paused
    if _collector_is_paused:
        gc.enable()
        _collector_is_paused = False


# The thread that paused it does not exist in the child.
after_fork(_resume_collector)


def _split_query(url: str, connection: Connection) -> tuple[str, str]:
    base, mark, query = url.partition("?") if connection.is_http else (url, "", "")
    return base.rstrip("/"), mark + query


def is_store_name(url: str) -> bool:
    return bool(_STORE_ROOT.fullmatch(url))


def remote_store(url: str, options: StorageOptions) -> tuple[RemoteStore, str]:
    """Splits a URL after its first name with a suffix such as .zarr, into a store and a key."""
    connection = Connection(url, options)
    base, query = _split_query(url, connection)
    base = re.sub(r"/(zarr\.json|\.zarray|\.zgroup)$", "", base)
    root, key = match.groups("") if (match := _STORE_ROOT.fullmatch(base)) else (base, "")
    return RemoteStore(root + query, connection), unquote(key) if connection.is_http else key


class RemoteStore(Store):
    """A store on a web server or in a bucket."""

    has_cheap_stamps = False
    concurrency = CONCURRENCY

    def __init__(self, url: str, connection: Connection) -> None:
        self._base, self._query = _split_query(url, connection)
        super().__init__(shown(self._base))
        self.connection = connection
        self.can_list = not connection.is_http
        self._has_served = False
        self._refuses_absent_keys: bool | None = None

    def url(self, key: str) -> str:
        key = quote(key) if self.connection.is_http else key
        return f"{self._base}/{key}".rstrip("/") + self._query

    def locate(self, key: str) -> str:
        return f"{self.path}/{key}".rstrip("/")

    def guarded_path(self, key: str) -> str:
        return re.sub("^s3a:", "s3:", self.locate(key))

    def read_stamped(self, key: str, limit: int, start: int | None) -> tuple[Bytes, Stamp] | None:
        # One byte more shows whether a whole value is over the limit.
        length = limit + 1 if start is None else limit
        found = self.connection.fetch(self.url(key), start or 0, length)
        if found is None:
            return None
        self._has_served = True
        if len(found.data) > limit:
            raise Damaged(f"it holds more than the limit of {limit:,} bytes")
        if start is not None and len(found.data) < limit:
            raise Damaged("it is truncated")
        return np.frombuffer(found.data, np.uint8), found.stamp

    def stamp(self, key: str, since: float = 0) -> Stamp | None:
        stamps, url = _stamps.get(), self.url(key)
        if len(stamps) > 2**10:
            stamps.clear()
        latest = stamps.setdefault(url, _LatestStamp())
        # The threads that wait here share the next answer.
        with latest.lock:
            now = time.monotonic()
            if latest.stamp is None or latest.asked_at <= max(
                since, now - tuning.remote_stamp_life_s
            ):
                found = self.connection.describe(url)
                latest.asked_at, latest.stamp = now, found and found.stamp
            return latest.stamp

    def refuses_absent_keys(self) -> bool:
        """Asks for a key that cannot exist, but only once the server has served another key."""
        if self._has_served and self._refuses_absent_keys is None:
            try:
                self.connection.fetch(self.url(_ABSENT_KEY), 0, 1)
                self._refuses_absent_keys = False
            except PermissionError:
                self._refuses_absent_keys = True
        return bool(self._refuses_absent_keys)

    def forget_stamps(self) -> None:
        _stamps.get().clear()

    def _entries(self, key: str) -> list[dict[str, Any]]:
        # Over HTTP this reads the links of an index page, if the server makes one.
        url = self.url(key) + ("/" if self.connection.is_http and not self._query else "")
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
        from fsspec.core import strip_protocol

        system, url = self.connection.system(), self.url(key)
        with self.connection.naming_failures("list", url):
            found = system.find(url, detail=True)
        prefix = strip_protocol(url)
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
    """A file on a web server or in a bucket, which is read with ranged requests."""

    concurrency = CONCURRENCY

    def __init__(self, store: RemoteStore, key: str) -> None:
        self._store, self._key = store, key
        self.path, self.name = store.url(key), store.locate(key)
        if (stamp := store.stamp(key, time.monotonic())) is None:
            raise FileNotFoundError(f"{self.name} does not exist")
        self.stamp = self._opened = stamp
        self.size = stamp.size or 0
        self._is_verified = True
        """False after a read whose answer did not say which version it came from."""

    @property
    def guarded_path(self) -> str:
        return self.name

    def current_stamp(self) -> Hashable:
        since = 0 if self._is_verified else time.monotonic()
        self._is_verified = True
        stamp = self._store.stamp(self._key, since)
        return stamp if differ(stamp, self._opened) else self.stamp

    def _open(self) -> io.RawIOBase:
        return Handle(self.name, self.size, self.fetch)

    def buffered(self) -> io.BufferedReader:
        return io.BufferedReader(self.open(), 2**16)

    @contextlib.contextmanager
    def holding_a_lock(self) -> Iterator[None]:
        """Pauses garbage collection while a library that holds a global lock reads this file.

        A collection on fsspec's thread could need that lock, while we hold it and wait for that
        thread.
        """
        global _collector_is_paused
        with _collector_lock.get():
            was_enabled = gc.isenabled()
            try:
                _collector_is_paused |= was_enabled
                gc.disable()
                self._store.connection.await_idle_moment()
                yield
            finally:
                if was_enabled:
                    _resume_collector()

    def sibling(self, name: str) -> File:
        """A file that this one's header names. It is on the same server, whatever the name says."""
        connection = self._store.connection
        base, query = _split_query(self.path, connection)
        protocol, _, rest = base.partition("://")
        host, _, path = rest.partition("/")
        path = unquote(path) if connection.is_http else path
        key = posixpath.normpath("/" + join(posixpath.dirname(path), name)).lstrip("/")
        return RemoteFile(RemoteStore(f"{protocol}://{host}{query}", connection), key)

    def fetch(self, start: int, length: int) -> Bytes:
        found = self._store.connection.fetch(self.path, start, length)
        if found is None:
            raise removed(self.name)
        is_short = len(found.data) < length
        if differ(found.stamp, self._opened) or is_short:
            # From now on `current_stamp` must know of it too.
            stamp = self._store.stamp(self._key, time.monotonic())
            if is_short and not differ(stamp, self._opened):
                raise Damaged("it is truncated")
            raise OSError(
                f"cannot read {self.name}: it was changed after it was opened; open it again"
            )
        if found.stamp == Stamp():
            self._is_verified = False
        return np.frombuffer(found.data, np.uint8)
