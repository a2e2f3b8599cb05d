"""Tells one version of a stored file from another, and notices files that are rewritten."""

from __future__ import annotations

import hashlib
import itertools
import os
import sys
import time
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, NamedTuple

from slabwise.runtime.threads import for_each

WATCHED_FILES = 256
DIGITS = 32
_FINE_TICK_NS, _COARSE_TICK_NS = 2 * 10**7, 2 * 10**9


def digest(*values: Any) -> str:
    """A name for plain values that holds in any process."""
    return hashlib.sha256(repr(values).encode(errors="backslashreplace")).hexdigest()[:DIGITS]


def tick_ns(time_ns: int) -> int:
    """How long later writes may get this same time. Some file systems keep only even seconds."""
    return _FINE_TICK_NS if time_ns % 10**9 else _COARSE_TICK_NS


class Version:
    """A local file's version. Two are equal unless it was rewritten or replaced in between.

    A copy can be given the size and the modification time of its original, but it gets another
    inode and another `st_ctime`. Neither proves a change alone, since a network file system may
    renumber inodes, and a `chmod` sets the other. Only while the clock has not yet ticked does the
    inode have to decide, and only in the process that saw it.
    """

    __slots__ = ("_changed_ns", "_is_own", "_is_recent", "inode", "modified_ns", "size")

    def __init__(
        self, size: int, modified_ns: int, inode: int, changed_ns: int, is_own: bool = True
    ) -> None:
        self.size, self.modified_ns = size, modified_ns
        self.inode, self._changed_ns, self._is_own = inode, changed_ns, is_own
        self._is_recent = abs(time.time_ns() - changed_ns) < tick_ns(changed_ns)

    @classmethod
    def of(cls, status: os.stat_result) -> Version:
        return cls(status.st_size, status.st_mtime_ns, status.st_ino, status.st_ctime_ns)

    def __reduce__(self) -> tuple[Any, ...]:
        return Version, (self.size, self.modified_ns, self.inode, self._changed_ns, False)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, Version):
            return False
        if (self.size, self.modified_ns) != (other.size, other.modified_ns):
            return False
        if self.inode == other.inode:
            return True
        # A replacement within that tick can be noticed long afterwards.
        is_doubtful = self._is_own and other._is_own and (self._is_recent or other._is_recent)
        # Windows gives the time of creation, which a new file inherits from the one it replaces.
        is_doubtful |= self._is_own and other._is_own and sys.platform == "win32"
        return self._changed_ns == other._changed_ns and not is_doubtful

    def __hash__(self) -> int:
        return hash((self.size, self.modified_ns))

    def __repr__(self) -> str:
        return f"Version({self.size}, {self.modified_ns})"


def await_tick(modified_ns: Iterable[int]) -> bool:
    """Waits until a write could no longer get one of these times, and says whether it had to.

    Whatever is to be found again by a file's time must read the file only after that.
    """
    now_ns = time.time_ns()
    coarse = (own for own in modified_ns if tick_ns(own) == _COARSE_TICK_NS)
    waits = [
        own + _COARSE_TICK_NS - now_ns for own in coarse if abs(own - now_ns) < _COARSE_TICK_NS
    ]
    if waits:
        time.sleep(max(waits) / 10**9)
    return bool(waits)


class Stamp(NamedTuple):
    """A file's size and version, as its store reports them. A server may leave out any field."""

    size: int | None = None
    tag: Hashable = None
    """Changes with the content, as an ETag does."""
    written_ns: int | None = None

    @classmethod
    def of(cls, status: os.stat_result) -> Stamp:
        return cls(status.st_size, Version.of(status), status.st_ctime_ns)


def local_stamp(path: str) -> Stamp | None:
    try:
        return Stamp.of(os.stat(path))
    except (FileNotFoundError, NotADirectoryError):
        return None


def differ(a: Stamp | None, b: Stamp | None) -> bool:
    """Whether two stamps show different versions, by the fields that both have. None is no file."""
    if a is None or b is None:
        return a is not b
    versions = (a.tag, b.tag) if a.tag and b.tag else (a.written_ns, b.written_ns)
    return any(None not in pair and pair[0] != pair[1] for pair in ((a.size, b.size), versions))


class Watch:
    """Notices when files change during a job, so that old and new chunks are never mixed.

    Checking every file again would take as many calls as reading did. But files that were all
    written before the watch began cannot be a mixture. So only the first file is checked again,
    unless a newer one has been read.

    Of very many files, an even sample is remembered. If a server gives no times, one file is
    checked again for every two that were read.
    """

    def __init__(
        self,
        stamp_of: Callable[[str, float], Stamp | None],
        threads: int = 1,
        is_harmless: Callable[[str], bool] | None = None,
    ) -> None:
        """`stamp_of` takes the arguments of `Store.stamp`. `is_harmless` gets a changed file."""
        self._stamp_of, self._threads, self._is_harmless = stamp_of, threads, is_harmless
        self.name, self._is_local = os.urandom(8), threads == 1
        self.reset()

    def __reduce__(self) -> tuple[Any, ...]:
        return Watch, (self._stamp_of, self._threads, self._is_harmless)

    def reset(self) -> None:
        self._stamps: dict[str, Stamp | None] = {}
        self._first: tuple[str, Stamp | None] | None = None
        self._reads, self._verified_reads, self._step = 0, 0, 1
        self._verified_ns = self._newest_ns = time.time_ns()
        self.first_read_at = self._last_read_at = 0.0
        self.saw_change = False

    def note(self, key: str, stamp: Stamp | None) -> None:
        """Records that the file `key` has just been read, or was found to be absent."""
        self._last_read_at = time.monotonic()
        if self._first is None or (stamp and self._first[1] is None):
            self._first, self.first_read_at = (key, stamp), self._last_read_at
        if stamp:
            self.note_time(stamp.written_ns)
        if key in (stamps := self._stamps):
            if stamps[key] != stamp and differ(stamps[key], stamp):
                self.note_change(key)
            return
        if self._reads % self._step == 0:
            self._stamps[key] = stamp
            if len(self._stamps) > WATCHED_FILES:
                self._stamps = dict(list(self._stamps.copy().items())[::2])
                self._step *= 2
        self._reads += 1

    def note_change(self, key: str) -> bool:
        """Records that a file has changed, and says whether that matters."""
        if matters := not (self._is_harmless and self._is_harmless(key)):
            self.saw_change = True
        return matters

    def note_many(
        self, keys: Sequence[str], stamp_at: Callable[[int], Stamp], newest_ns: int
    ) -> None:
        """As `note` for each of many files, of which only the remembered ones cost any time."""
        self.note_time(newest_ns)
        first = -self._reads % self._step
        noted = {0, *range(first, len(keys), self._step)}
        noted.update(itertools.compress(itertools.count(), map(self._stamps.__contains__, keys)))
        done = 0
        for i in sorted(noted):
            self._reads += i - done
            self.note(keys[i], stamp_at(i))
            done = i + 1
        self._reads += len(keys) - done

    def look_at(self, key: str) -> None:
        """Asks for the stamp of a file that has just been opened, and records it."""
        self.note(key, self._stamp_of(key, 0))

    def note_time(self, written_ns: int | None) -> None:
        """Records when a file that was read, or the folder that lacked one, was last written."""
        if written_ns and self._is_local and tick_ns(written_ns) == _COARSE_TICK_NS:
            # It may have been written at any moment of that tick.
            written_ns += _COARSE_TICK_NS
        if written_ns and written_ns > self._newest_ns:
            self._newest_ns = written_ns

    def has_changed(self) -> bool:
        """Whether a file that was read is no longer as it was."""
        suspects = dict([self._first] if self._first else [])
        if (newest_ns := self._newest_ns) > self._verified_ns:
            suspects |= self._stamps
        elif count := (self._reads - self._verified_reads) // 2:
            seen = self._stamps.copy().items()
            timeless = [(key, stamp) for key, stamp in seen if stamp and not stamp.written_ns]
            suspects |= timeless[:: -max(len(timeless) // count, 1)]
        self._verified_reads = self._reads
        # Until a coarse tick has ended, further writes get that same time.
        verified_ns = min(newest_ns, time.time_ns()) if self._is_local else newest_ns

        def verify(key: str) -> None:
            since = self._last_read_at
            if not self.saw_change and differ(suspects[key], self._stamp_of(key, since)):
                self.note_change(key)

        for_each(verify, suspects, min(self._threads, len(suspects)))
        self._verified_ns = verified_ns
        return self.saw_change
