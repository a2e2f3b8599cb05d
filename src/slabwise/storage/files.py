"""Reads ranges of bytes from files, and notices when a file has been replaced."""

from __future__ import annotations

import contextlib
import io
import os
from collections.abc import Callable, Hashable, Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.runtime.buffers import allocate
from slabwise.runtime.process_local import after_fork
from slabwise.storage.stamps import Version

Bytes = NDArray[np.uint8]

MAX_HEADER_BYTES = 2**26


class Damaged(Exception):
    """Stored bytes are corrupt or truncated. `naming_damage` adds the name of their file."""


@contextlib.contextmanager
def naming_damage(name: str) -> Iterator[None]:
    try:
        yield
    except Damaged as error:
        raise OSError(f"{name} is damaged: {error}") from None


def removed(name: str) -> FileNotFoundError:
    return FileNotFoundError(f"{name} was removed after it was opened, or is out of reach")


def changed(name: str) -> OSError:
    return OSError(f"{name} was changed after it was opened; open it again")


class File:
    """A local file, whose reads raise if it has changed since this object was made.

    It holds a path and no open handle, so it can be pickled and survives a fork.
    """

    concurrency = 1
    """How many reads are worth having under way at once."""

    def __init__(self, path: str) -> None:
        self.path = self.name = path
        if not os.path.exists(path):
            link = " (it is a link to nothing)" if os.path.lexists(path) else ""
            raise FileNotFoundError(f"{path} does not exist{link}")
        self.size = os.path.getsize(path)
        self.stamp = self.current_stamp()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, File) and (self.path, self.stamp) == (other.path, other.stamp)

    def __hash__(self) -> int:
        return hash((self.path, self.stamp))

    @property
    def guarded_path(self) -> str:
        return os.path.realpath(self.path)

    def current_stamp(self) -> Hashable:
        return stamp_of(self.path)

    def check(self) -> None:
        """Raises if the file is no longer the one that was opened."""
        self._compare(self.current_stamp())

    def _compare(self, stamp: Hashable) -> None:
        if stamp is None:
            raise removed(self.name)
        if stamp != self.stamp:
            raise changed(self.name)

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        """Reads the whole file at once, and serves all reads within the block from that copy."""
        if self in _held or not self.size:
            yield
            return
        with naming_damage(self.name):
            _held[self] = self.read(0, self.size)
        try:
            yield
        finally:
            _held.pop(self, None)

    def open(self) -> io.RawIOBase:
        """Opens the file without a buffer, so that a read fetches no more than it asks for."""
        if (data := _held.get(self)) is None:
            return self._open()
        return Handle(self.name, self.size, lambda start, length: data[start : start + length])

    def _open(self) -> io.RawIOBase:
        file = open(self.path, "rb", buffering=0)  # noqa: SIM115
        try:
            self._compare(Version.of(os.fstat(file.fileno())))
        except OSError:
            file.close()
            raise
        return file

    def buffered(self) -> io.BufferedReader:
        """Opens the file with a small buffer, for parsers that read a few bytes at a time."""
        return io.BufferedReader(self.open(), 2**10)

    def read(self, start: int, length: int) -> Bytes:
        self.require(start + length)
        with self.open() as file:
            return read_exactly(file, start, length)

    def head(self, length: int) -> bytes:
        return self.read(0, min(length, self.size)).tobytes()

    def require(self, size: int) -> None:
        if size > self.size:
            raise Damaged(f"it is truncated at {self.size:,} bytes, and needs {size:,}")

    def holding_a_lock(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds calls of a library that reads this file while it holds a global lock."""
        return contextlib.nullcontext()

    def sibling(self, name: str) -> File:
        """A file that this one's header names, relative to its folder."""
        return File(os.path.normpath(os.path.join(os.path.dirname(self.path), name)))


_held: dict[File, Bytes] = {}
after_fork(_held.clear)


class Handle(io.RawIOBase):
    """An open file whose bytes come from `fetch(start, length)`."""

    def __init__(self, name: str, size: int, fetch: Callable[[int, int], Bytes]) -> None:
        self.name, self._size, self._fetch, self._position = name, size, fetch, 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET, /) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, place: Any, /) -> int:
        place = memoryview(place).cast("B")
        length = min(len(place), self._size - self._position)
        if length <= 0:
            return 0
        place[:length] = self._fetch(self._position, length).data
        self._position += length
        return length


def require_local(file: File, format: str) -> None:
    """For a library that opens the file by its path."""
    if type(file) is not File:
        raise ValueError(f"a {format} file cannot be read from a URL; download {file.name} first")


def stamp_of(path: str) -> Hashable:
    """A value that changes when the file is rewritten or replaced, or None if there is no file."""
    try:
        return Version.of(os.stat(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def read_exactly(file: io.RawIOBase, start: int, length: int) -> Bytes:
    read_into(file, start, (data := allocate((length,))).data)
    return data


def read_into(file: io.RawIOBase, start: int, place: memoryview) -> None:
    file.seek(start)
    while len(place):
        got = file.readinto(place)
        if not got:
            raise Damaged(f"it is truncated at {file.seek(0, os.SEEK_END):,} bytes")
        place = place[got:]
