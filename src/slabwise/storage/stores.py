"""The interface of a store, which maps keys to bytes, and the store that is a local folder."""

from __future__ import annotations

import contextlib
import os
import sys
from abc import ABC, abstractmethod
from collections.abc import Iterator

from slabwise.storage.files import Bytes, Damaged, read_exactly
from slabwise.storage.locations import existing_part, extended, is_from_macos
from slabwise.storage.staging import rename
from slabwise.storage.stamps import Stamp, local_stamp


class Store(ABC):
    """Maps keys such as "c/0/1" to bytes. It holds a path and no open handle, so it pickles."""

    concurrency = 1
    """How many reads are worth having under way at once."""
    has_cheap_stamps = True
    """Whether `stamp` costs so little that it can be asked for each chunk."""
    can_list = True
    """Whether `folders` can be relied on."""

    def __init__(self, path: str) -> None:
        self.path = path

    def locate(self, key: str) -> str:
        """The key as a path, or as a URL without secrets."""
        return os.path.join(self.path, *key.split("/")) if key else self.path

    def read(self, key: str, limit: int, start: int | None = None) -> Bytes | None:
        """A whole value of at most `limit` bytes, or exactly `limit` bytes from `start`.

        A negative `start` counts from the end. None means that the key is absent, and only that.
        """
        found = self.read_stamped(key, limit, start)
        return found[0] if found else None

    @abstractmethod
    def read_stamped(self, key: str, limit: int, start: int | None) -> tuple[Bytes, Stamp] | None:
        """What `read` gives, and the version that it came from, at no further cost."""

    @abstractmethod
    def folders(self, key: str) -> list[str]:
        """The names directly under `key` that have keys below them."""

    @abstractmethod
    def stamp(self, key: str, since: float = 0) -> Stamp | None:
        """The value's version, or None if it is absent.

        A server's recent answer is used again, unless it is older than the monotonic time `since`.
        """

    def last_removal_ns(self, key: str) -> int | None:
        """The latest time at which the absent `key` can have been removed, if that is known."""
        return None

    def refuses_absent_keys(self) -> bool:
        """Whether a refusal may only mean "absent", as from a bucket that must not be listed."""
        return False

    @abstractmethod
    def usage(self, key: str) -> tuple[int, int] | None:
        """The number of values below `key`, and their stored bytes."""

    def put(self, key: str, data: bytes) -> None:
        """Writes a value atomically, since others may be reading it at the same moment."""
        raise PermissionError(f"{self.path} cannot be written to")

    def sizes(self, key: str) -> dict[str, int]:
        """The size of each value below `key`, by its key relative to `key`."""
        raise PermissionError(f"{self.path} cannot be listed")

    def remove(self, key: str) -> None:
        raise PermissionError(f"{self.path} cannot be written to")

    @abstractmethod
    def guarded_path(self, key: str) -> str:
        """The real path that holds `key`, which no save may replace while it is being read."""


def span(size: int, limit: int, start: int | None) -> tuple[int, int]:
    """The start and the length that `Store.read` is to read, from a value of `size` bytes."""
    if start is None:
        if size > limit:
            raise Damaged(f"it holds {size:,} bytes, and the limit is {limit:,}")
        return 0, size
    start = start + size if start < 0 else start
    if start < 0 or start + limit > size:
        raise Damaged(f"it is truncated at {size:,} bytes")
    return start, limit


class FolderStore(Store):
    """A store in a local folder, with one file for each key."""

    def _file(self, key: str) -> str:
        """As `locate`, which takes several times as long."""
        return extended(self.locate(key)) if sys.platform == "win32" else f"{self.path}/{key}"

    def read_stamped(self, key: str, limit: int, start: int | None) -> tuple[Bytes, Stamp] | None:
        path = self._file(key)
        try:
            file = open(path, "rb", buffering=0)  # noqa: SIM115
        except FileNotFoundError:
            _refuse_broken_link(path)
            return None
        with file:
            status = os.fstat(file.fileno())
            return read_exactly(file, *span(status.st_size, limit, start)), Stamp.of(status)

    def folders(self, key: str) -> list[str]:
        with os.scandir(self.locate(key)) as entries:
            return sorted(entry.name for entry in entries if entry.is_dir())

    def stamp(self, key: str, since: float = 0) -> Stamp | None:
        return local_stamp(self._file(key))

    def last_removal_ns(self, key: str) -> int | None:
        folder = local_stamp(existing_part(os.path.dirname(self._file(key))))
        return folder.written_ns if folder else None

    def _files(self, key: str) -> Iterator[tuple[str, int]]:
        top = self.locate(key)
        for folder, _, names in os.walk(top):
            start = os.path.join(folder, "")[len(os.path.join(top, "")) :].replace(os.sep, "/")
            for name in names:
                yield start + name, os.path.getsize(os.path.join(folder, name))

    def sizes(self, key: str) -> dict[str, int]:
        return dict(self._files(key))

    def remove(self, key: str) -> None:
        os.remove(self.locate(key))

    def usage(self, key: str) -> tuple[int, int]:
        count = total = 0
        for name, size in self._files(key):
            if not any(map(is_from_macos, name.split("/"))):
                count, total = count + 1, total + size
        return count, total

    def put(self, key: str, data: bytes) -> None:
        os.makedirs(os.path.dirname(path := self.locate(key)), exist_ok=True)
        draft = f"{path}.{os.urandom(4).hex()}"
        try:
            with open(draft, "wb") as file:
                file.write(data)
            rename(draft, path)
        except OSError:
            with contextlib.suppress(OSError):
                os.remove(draft)
            raise

    def guarded_path(self, key: str) -> str:
        return os.path.realpath(self.locate(key))


def _refuse_broken_link(path: str) -> None:
    """A missing file is no empty chunk if it, or a folder above it, is a link to nothing."""
    path = existing_part(path)
    if os.path.islink(path) and not os.path.exists(path):
        raise Damaged(f"{path} is a link to something that does not exist")


def join(parent: str, name: str) -> str:
    return f"{parent}/{name}" if parent else name


def clean_key(key: object) -> str:
    """A key with single forward slashes. It raises for one that leads out of the store."""
    if not isinstance(key, str | int) or isinstance(key, bool):
        raise TypeError(f"a key must be a string, not {type(key).__name__}")
    parts = [part for part in str(key).replace("\\", "/").split("/") if part not in ("", ".")]
    if ".." in parts:
        raise ValueError(f"the key {key!r} leads out of its store; keys cannot hold '..'")
    return "/".join(parts)
