"""Where keyed bytes come from: a folder, or a zip file."""

from __future__ import annotations

import functools
import os
import zipfile
import zlib
from abc import ABC, abstractmethod
from collections.abc import Hashable

import numpy as np
from numpy.typing import NDArray

from slabwise.graph.buffers import allocate

Bytes = NDArray[np.uint8]


class Damaged(Exception):
    """Stored bytes are not what they must be. Whoever catches this knows what they belong to."""


class Store(ABC):
    """Keys are relative and separated by slashes. A store holds its path, and no open handle."""

    def __init__(self, path: str) -> None:
        self.path = path

    def locate(self, key: str) -> str:
        """The key as a path, for messages."""
        return os.path.join(self.path, *key.split("/")) if key else self.path

    @abstractmethod
    def read(self, key: str, limit: int, start: int | None = None) -> Bytes | None:
        """A whole value of at most `limit` bytes, or exactly `limit` bytes from `start`.

        A negative `start` counts from the end. None means that the key is absent, and only that.
        """

    @abstractmethod
    def folders(self, key: str) -> list[str]:
        """The names directly under `key` that have keys below them."""

    @abstractmethod
    def stamp(self, key: str) -> Hashable:
        """Changes when the value is replaced."""

    @abstractmethod
    def usage(self, key: str) -> tuple[int, int]:
        """The number of values below `key`, and their stored bytes."""

    @abstractmethod
    def guarded_path(self, key: str) -> str:
        """What on disk must stay as it is while `key` is being read."""


def _span(size: int, limit: int, start: int | None) -> tuple[int, int]:
    if start is None:
        if size > limit:
            raise Damaged(f"it holds {size:,} bytes, and the limit is {limit:,}")
        return 0, size
    start = start + size if start < 0 else start
    if start < 0 or start + limit > size:
        raise Damaged(f"it is cut short at {size:,} bytes")
    return start, limit


def _stamp(path: str) -> Hashable:
    try:
        status = os.stat(path)
    except FileNotFoundError:
        return None
    return status.st_ino, status.st_mtime_ns, status.st_size


class FolderStore(Store):
    def read(self, key: str, limit: int, start: int | None = None) -> Bytes | None:
        path = f"{self.path}/{key}"
        try:
            file = open(path, "rb", buffering=0)  # noqa: SIM115
        except FileNotFoundError:
            if os.path.islink(path):
                raise Damaged("it is a link to a file that does not exist") from None
            return None
        with file:
            start, length = _span(os.fstat(file.fileno()).st_size, limit, start)
            if start:
                file.seek(start)
            data, filled = allocate((length,)), 0
            while filled < length:
                got = file.readinto(data[filled:].data)
                if not got:
                    raise Damaged("it shrank while it was being read")
                filled += got
        return data

    def folders(self, key: str) -> list[str]:
        with os.scandir(self.locate(key)) as entries:
            return sorted(entry.name for entry in entries if entry.is_dir())

    def stamp(self, key: str) -> Hashable:
        return _stamp(f"{self.path}/{key}")

    def usage(self, key: str) -> tuple[int, int]:
        sizes = [
            os.path.getsize(os.path.join(folder, name))
            for folder, _, names in os.walk(self.locate(key))
            for name in names
        ]
        return len(sizes), sum(sizes)

    def guarded_path(self, key: str) -> str:
        return os.path.realpath(self.locate(key))


class _Archive:
    def __init__(self, path: str) -> None:
        self.file = zipfile.ZipFile(path)
        entries = {
            info.filename: info
            for info in self.file.infolist()
            if not info.is_dir() and not info.filename.startswith("__MACOSX/")
        }
        # Zipping a folder puts its name before every key.
        tops = {name.partition("/")[:2] for name in entries}
        skipped = len("".join(tops.pop())) if len(tops) == 1 and min(tops)[1] else 0
        self.entries = {name[skipped:]: info for name, info in entries.items()}
        self.folders: dict[str, set[str]] = {}
        for folder in {name.rpartition("/")[0] for name in self.entries}:
            while folder:
                folder, _, name = folder.rpartition("/")
                self.folders.setdefault(folder, set()).add(name)


@functools.lru_cache(maxsize=8)
def _archive(path: str, stamp: Hashable, process_id: int) -> _Archive:
    """One handle per process, because a forked child would share its parent's file position."""
    try:
        return _Archive(path)
    except zipfile.BadZipFile as error:
        raise ValueError(f"{path} is not a whole zip file: {error}") from None


class ZipStore(Store):
    def _archive(self) -> _Archive:
        return _archive(self.path, _stamp(self.path), os.getpid())

    def read(self, key: str, limit: int, start: int | None = None) -> Bytes | None:
        archive = self._archive()
        info = archive.entries.get(key)
        if info is None:
            return None
        start, length = _span(info.file_size, limit, start)
        try:
            with archive.file.open(info) as member:
                member.seek(start)
                data = member.read(length)
        except (zipfile.BadZipFile, zlib.error, EOFError) as error:
            raise Damaged(str(error) or "it is cut short") from None
        if len(data) != length:
            raise Damaged("it is cut short")
        return np.frombuffer(data, np.uint8)

    def folders(self, key: str) -> list[str]:
        return sorted(self._archive().folders.get(key, ()))

    def stamp(self, key: str) -> Hashable:
        return _stamp(self.path)

    def usage(self, key: str) -> tuple[int, int]:
        entries = self._archive().entries.items()
        sizes = [info.compress_size for name, info in entries if name.startswith(join(key, ""))]
        return len(sizes), sum(sizes)

    def guarded_path(self, key: str) -> str:
        return os.path.realpath(self.path)


def join(parent: str, name: str) -> str:
    return f"{parent}/{name}" if parent else name


def clean_key(key: object) -> str:
    """A key as stores want it. It cannot lead out of its store."""
    if not isinstance(key, str | int) or isinstance(key, bool):
        raise TypeError(f"a key must be a string, not {type(key).__name__}")
    parts = [part for part in str(key).replace("\\", "/").split("/") if part not in ("", ".")]
    if ".." in parts:
        raise ValueError(f"the key {key!r} leads out of its store; keys cannot hold '..'")
    return "/".join(parts)
