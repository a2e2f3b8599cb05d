"""The cache's folder: its locks, its drafts, and keeping it within its size.

    slabwise-cache-1/
        entries/NAME/ITEM     complete items, which appear by one rename and never change
        work/                 drafts, and the locks of those who make them
        refreshed/NAME        empty; its modification time goes into the entry's version
        usage                 the bytes of items and drafts, so that adding an item needs no scan

Locks are the system's, so they end with their process, and a draft whose lock is free was left by
a killed one. An item's modification time is that of its last use. Evicting only unlinks, which
leaves a mapped file readable.
"""

from __future__ import annotations

import contextlib
import errno
import os
import pathlib
import shutil
import stat
import time
from collections.abc import Callable, Iterator
from typing import Any, BinaryIO, NamedTuple

from slabwise.geometry.messages.text import format_bytes
from slabwise.geometry.messages.warning import warn
from slabwise.graph.reader import GENERATION
from slabwise.runtime.options import setting
from slabwise.storage.searching import below
from slabwise.storage.staging import rename
from slabwise.storage.stamps import await_tick, digest

FORMAT_VERSION = 1
MARK = f"-{GENERATION}"
"""In the name of each record and block: the generation of readers that made it."""
RECORD = f"source{MARK}.json"
ANY_RECORD = "source"
"""How the records of all generations begin."""
_DRAFT_SUFFIX = ".partial"
_POLL_S = 0.01
_DISK_SHARE = 0.8
_RECORDS_PART = 16
"""Records outlast their values, until they take up one part in this many of the cache."""
_EVICTED_AHEAD_PART = 256
"""Evicting one in this many items more than is needed keeps scans of a large cache rare."""

before_removal: list[Callable[[str], object]] = []
"""Each is told the path of an item that is about to be removed."""


class Unstorable(Exception):
    """The cache cannot take an item. The source is not at fault."""


class Item(NamedTuple):
    """A file in the cache, with its size and the time of its last use, which decides eviction."""

    used_ns: int
    size: int
    path: str

    @property
    def is_record(self) -> bool:
        return os.path.basename(self.path).startswith(ANY_RECORD)


@contextlib.contextmanager
def storing() -> Iterator[None]:
    """Surrounds writes to the cache, and turns their failures into `Unstorable`."""
    try:
        yield
    except OSError as error:
        raise Unstorable(error.strerror or str(error)) from None


@contextlib.contextmanager
def new_file(path: str) -> Iterator[BinaryIO]:
    """Opens a file in a draft, and flushes it to the disk if the block succeeds.

    The block must do its own writes within `storing`, so that a source's errors stay what they are.
    """
    with storing():
        file = open(path, "wb")  # noqa: SIM115
    try:
        yield file
        with storing():
            file.flush()
            # Otherwise a power cut could leave a file of the right size, with zeros in it.
            os.fsync(file.fileno())
    finally:
        with contextlib.suppress(OSError):
            file.close()


def default_folder() -> str:
    """The default lies in the scratch folder, since a cluster's home folders are on the network."""
    if chosen := os.environ.get("SLABWISE_CACHE"):
        return chosen
    user = os.getuid() if hasattr(os, "getuid") else None
    path = os.path.join(setting("scratch"), f"slabwise-user-{user or 0}")
    with _unless_full():
        os.makedirs(path, 0o700, exist_ok=True)
        status = os.lstat(path)
        if user is not None and (status.st_uid != user or not stat.S_ISDIR(status.st_mode)):
            raise PermissionError(
                f"{path} is a link, or belongs to another user; choose a folder with "
                "sw.Cache(folder) or SLABWISE_CACHE"
            )
        os.chmod(path, 0o700)
    return path


@contextlib.contextmanager
def _unless_full() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise


def mark_used(path: str, is_needed: bool = True) -> None:
    """Records an item's last use. One that is not needed becomes the first to be evicted."""
    now = time.time_ns() if is_needed else 0
    with contextlib.suppress(OSError):
        os.utime(path, ns=(now, now))


class Folder:
    """Adds, finds and evicts the items of one cache. It holds no open file, so it pickles."""

    def __init__(self, parent: str, max_bytes: int | None, compresses: bool) -> None:
        self.parent, self.compresses = parent, compresses
        self._root = os.path.join(parent, f"slabwise-cache-{FORMAT_VERSION}")
        self._entries, self._work = (os.path.join(self._root, n) for n in ("entries", "work"))
        self._warned: dict[str, object] = {}
        free_bytes = 0
        with _unless_full():
            os.makedirs(self._work, exist_ok=True)
            free_bytes = shutil.disk_usage(self._root).free
        self.max_bytes = max_bytes or int(_DISK_SHARE * (free_bytes + self.used_bytes()))

    def used_bytes(self) -> int:
        return self._usage() or sum(item.size for item in self.items())

    def path(self, name: str, item: str) -> str:
        return f"{self._entries}{os.sep}{name}{os.sep}{item}"

    def holds_values(self, name: str) -> bool:
        """Whether an entry has any block, be it stale or of another generation."""
        return not all(item.startswith(ANY_RECORD) for item in _names(self.path(name, "")))

    def refresh(self, name: str) -> None:
        """Drops an entry, and makes all that was computed from it stale."""
        self.discard(name)
        with _unless_full():
            os.makedirs(folder := os.path.join(self._root, "refreshed"), exist_ok=True)
            pathlib.Path(folder, name).touch()
            mark_used(os.path.join(folder, name))
            await_tick([os.stat(os.path.join(folder, name)).st_mtime_ns])

    def renewed(self, name: str, version: str) -> str:
        """The version, combined with the time at which the entry was last refreshed, if ever."""
        try:
            return digest(version, os.stat(os.path.join(self._root, "refreshed", name)).st_mtime_ns)
        except OSError:
            return version

    def warn_once(self, what: str, problem: Unstorable) -> None:
        if self._warned.setdefault("once", mine := object()) is mine:
            warn(
                f"the cache in {self.parent} cannot take {what}: {problem}. What it cannot take "
                "is read from its source each time"
            )

    def _tag(self, path: str) -> str:
        return digest(os.path.relpath(path, self._root))

    def _lock(self, tag: str, wait_s: float = -1) -> Any:
        import filelock

        return filelock.FileLock(os.path.join(self._work, f"{tag}.lock"), wait_s)

    @contextlib.contextmanager
    def making(self, path: str) -> Iterator[None]:
        """Waits until no other thread or process is making the item."""
        lock = self._lock(self._tag(path))
        # Without a lock the work may be done twice, which does no harm.
        with contextlib.suppress(OSError):
            os.makedirs(self._work, exist_ok=True)
            lock.acquire(poll_interval=_POLL_S)
        try:
            yield
        finally:
            if os.path.exists(path):
                # Whoever is still waiting finds the item.
                _remove(lock.lock_file)
            lock.release()

    @contextlib.contextmanager
    def _accounting(self) -> Iterator[None]:
        with storing(), contextlib.ExitStack() as held:
            os.makedirs(self._work, exist_ok=True)
            try:
                held.enter_context(self._lock("usage").acquire(poll_interval=_POLL_S / 10))
            except OSError as error:
                # Without locks the count may drift, until the next eviction counts again.
                if error.errno not in (errno.ENOLCK, errno.EOPNOTSUPP):
                    raise
            yield

    @contextlib.contextmanager
    def adding(self, path: str, size: int) -> Iterator[str]:
        """A place for a file or folder of up to `size` bytes. Call it while `making` the item."""
        if size > self.max_bytes:
            limit = format_bytes(self.max_bytes)
            raise Unstorable(f"it has {format_bytes(size)}, and max_size is {limit}")
        name = f"{self._tag(path)}.{os.urandom(4).hex()}.{size}{_DRAFT_SUFFIX}"
        draft = os.path.join(self._work, name)
        try:
            with self._accounting():
                self._make_room(size, self._sweep(self._tag(path)))
                os.mkdir(draft)
            yield (content := os.path.join(draft, "item"))
            with self._accounting():
                self._commit(content, path, size)
        finally:
            if os.path.exists(draft):
                shutil.rmtree(draft, ignore_errors=True)
                _remove(self._usage_path)

    def add_bytes(self, path: str, data: bytes) -> None:
        """Stores a small item, such as a record. Call it while `making` the item."""
        with self.adding(path, len(data)) as draft, storing():
            pathlib.Path(draft).write_bytes(data)

    def _commit(self, content: str, path: str, reserved: int) -> None:
        change = _size_of(content) - reserved - self._discard(path)
        os.makedirs(os.path.dirname(path), exist_ok=True)
        mark_used(content)
        rename(content, path)
        os.rmdir(os.path.dirname(content))
        # Drafts cannot be evicted, so too many at once may have overfilled the cache.
        self._make_room(change, None)

    def discard(self, name: str, but: tuple[str, ...] = ()) -> None:
        """Removes an entry's items, except those whose names begin with one of `but`."""
        items = _names(self.path(name, ""))
        if doomed := [self.path(name, item) for item in items if not item.startswith(but)]:
            self.discard_items(*doomed)

    def discard_items(self, *paths: str) -> None:
        with contextlib.suppress(Unstorable), self._accounting():
            self._make_room(-sum(map(self._discard, paths)), None)

    def _discard(self, path: str) -> int:
        """The bytes that were freed. Windows refuses while any process has the file mapped."""
        for unmap in before_removal:
            unmap(path)
        try:
            size = _size_of(path)
            if os.path.isdir(path):
                # So that a kill leaves no part of it in its place.
                aside = os.path.join(self._work, f"old.{os.urandom(4).hex()}.0{_DRAFT_SUFFIX}")
                os.rename(path, aside)
                shutil.rmtree(aside, ignore_errors=True)
            else:
                os.remove(path)
        except OSError:
            return 0
        with contextlib.suppress(OSError):
            os.rmdir(os.path.dirname(path))
        return size

    def _sweep(self, own_tag: str = "") -> int:
        """Removes the drafts of killed processes, and returns the bytes promised to the others."""
        promised = 0
        for name in _names(self._work):
            if name.endswith(_DRAFT_SUFFIX):
                tag, _, size, _ = name.split(".")
                lock = contextlib.nullcontext() if tag == own_tag else self._lock(tag, 0)
                try:
                    with lock:
                        shutil.rmtree(os.path.join(self._work, name), ignore_errors=True)
                        _remove(self._usage_path)
                except (OSError, RuntimeError):
                    promised += int(size)
        return promised

    def _make_room(self, size: int, promised: int | None) -> None:
        usage = self._usage()
        if usage is None or usage + size > self.max_bytes:
            # Once an item is in its place, a scan counts it.
            usage = self._evict(self._sweep() if promised is None else promised + size)
        else:
            usage += size
        with open(self._usage_path, "w") as file:
            file.write(f"{usage}\n")

    def _evict(self, wanted: int) -> int:
        items = self.items()
        usage = wanted + sum(item.size for item in items)
        records = {item for item in items if item.is_record}
        if sum(item.size for item in records) * _RECORDS_PART > self.max_bytes:
            records = set()
        ahead = len(items) // _EVICTED_AHEAD_PART if usage > self.max_bytes else 0
        for item in sorted(items, key=lambda item: (item in records, item.used_ns)):
            if usage <= self.max_bytes and (ahead := ahead - 1) < 0:
                break
            usage -= self._discard(item.path)
        return usage

    @property
    def _usage_path(self) -> str:
        return os.path.join(self._root, "usage")

    def _usage(self) -> int | None:
        try:
            with open(self._usage_path) as file:
                text = file.read()
            return int(text) if text.endswith("\n") else None
        except (OSError, ValueError):
            return None

    def items(self) -> list[Item]:
        found = []
        for name in _names(self._entries):
            for item in _names(os.path.join(self._entries, name)):
                with contextlib.suppress(FileNotFoundError):
                    path = self.path(name, item)
                    found.append(Item(os.stat(path).st_mtime_ns, _size_of(path), path))
        return found

    def clear(self) -> None:
        # Without the lock, which a full disk may not have room for.
        for item in self.items():
            self._discard(item.path)
        with contextlib.suppress(Unstorable), self._accounting():
            self._sweep()
        _remove(self._usage_path)


def _names(folder: str) -> list[str]:
    try:
        return os.listdir(folder)
    except (FileNotFoundError, NotADirectoryError):
        return []


def _size_of(path: str) -> int:
    status = os.stat(path)
    return sum(s.size for s in below(path)) if stat.S_ISDIR(status.st_mode) else status.st_size


def _remove(path: str) -> None:
    with contextlib.suppress(OSError):
        os.remove(path)
