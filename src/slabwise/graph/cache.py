"""The one cache of decoded chunks.

It never holds more than its capacity, because room is made before a chunk is decoded. A chunk is
decoded once however many threads ask for it. Cached arrays are read-only.
"""

from __future__ import annotations

import contextlib
import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, TypeVar

import numpy as np

from slabwise.runtime import budget
from slabwise.runtime.buffers import pool, trim_heap
from slabwise.runtime.process_local import after_fork

Cached = TypeVar("Cached")

ENTRY_OVERHEAD_BYTES = 512
_TRIMS_PER_CAPACITY = 16
_LEAST_BYTES_PER_TRIM = 2**24


class Busy(Exception):
    """Another thread is decoding the chunk, and the caller chose not to wait."""


class Claim:
    """Some keys, sorted into those that one thread is to decode and those that it need not."""

    def __init__(self, keys: list[Any]) -> None:
        self.free = keys
        self.count = 0
        """How many of the first free ones have room in the cache."""
        self.taken: list[Any] = []
        """These are held already, or another thread is decoding them."""
        self.chunks: dict[Any, Any] = {}
        """The thread puts here what is to be kept."""


class ChunkCache:
    """Holds chunks by key, and drops the least recently used when the budget needs room."""

    generation = b""
    """Changes when the user clears it, which a cluster's workers must learn of."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._capacity_bytes = self._untrimmed_bytes = 0
        self.reset()

    def reset(self) -> None:
        """Starts afresh in a forked child, where other threads' work in progress never ends."""
        self._lock = threading.Lock()
        self._decoding: dict[Hashable, threading.Lock] = {}
        self._entries.clear()
        self.held_bytes = 0

    def resize(self, capacity_bytes: int) -> None:
        with self._lock:
            self._capacity_bytes = max(capacity_bytes, 0)
            self._evict()

    def clear(self) -> None:
        with self._lock:
            self.held_bytes -= sum(size for _, size in self._entries.values())
            self._entries.clear()

    def has(self, key: Hashable) -> bool:
        """Whether a chunk is held, or is being decoded."""
        with self._lock:
            return key in self._entries or key in self._decoding

    def peek(self, key: Hashable) -> Any:
        """The chunk under `key`, or None if it is not held."""
        with self._lock:
            if key not in self._entries:
                return None
            self._entries.move_to_end(key)
            return self._entries[key][0]

    def put(self, key: Hashable, value: object, size_bytes: int) -> None:
        """Keeps something that is already made, if there is room."""
        self.get(key, lambda: value, size_bytes)

    def get(
        self,
        key: Hashable,
        decode: Callable[[], Cached],
        size_bytes: int,
        *,
        keep: bool = True,
        wait: bool = True,
    ) -> Cached:
        """The chunk under `key`, from `decode()` if need be, and stored only if `keep`."""
        while True:
            with self._lock:
                if key in self._entries:
                    self._entries.move_to_end(key)
                    found: Cached = self._entries[key][0]
                    return found
                theirs = self._decoding.get(key)
            if theirs is not None:
                if not wait:
                    raise Busy
                with theirs:
                    continue
            if not keep or size_bytes + ENTRY_OVERHEAD_BYTES > self._capacity_bytes:
                return decode()
            with self.claiming([key], size_bytes) as claim:
                if claim.free:
                    claim.chunks[key] = made = decode()
                    return made

    def peek_many(self, keys: Iterable[Hashable]) -> dict[Any, Any]:
        """The chunks that are held, by their keys."""
        with self._lock:
            held = [*filter(self._entries.__contains__, keys)] if self._entries else []
            for key in held:
                self._entries.move_to_end(key)
            return {key: self._entries[key][0] for key in held}

    @contextlib.contextmanager
    def claiming(self, keys: list[Any], size_bytes: int, keep: bool = True) -> Iterator[Claim]:
        """Makes room for chunks of one size. Whoever wants one of them waits until the block ends.

        A thread must not wait for another's chunk within the block.
        """
        size_bytes += ENTRY_OVERHEAD_BYTES
        claim, mine = Claim(keys), threading.Lock()
        with mine:
            try:
                self._claim(claim, mine, size_bytes, keep)
                yield claim
            finally:
                self._store(claim, mine, size_bytes)

    def _claim(self, claim: Claim, mine: threading.Lock, size_bytes: int, keep: bool) -> None:
        with self._lock:
            if self._entries or self._decoding:
                keys, entries, decoding = claim.free, self._entries, self._decoding
                if taken := [key for key in keys if key in entries or key in decoding]:
                    claim.taken = taken
                    claim.free = [key for key in keys if not (key in entries or key in decoding)]
            if keep:
                claim.count = min(len(claim.free), self._capacity_bytes // size_bytes)
                for key in claim.free[: claim.count]:
                    self._decoding[key] = mine
                    self.held_bytes += size_bytes
                self._evict()

    def _store(self, claim: Claim, mine: threading.Lock, size_bytes: int) -> None:
        with self._lock:
            for key in claim.free[: claim.count]:
                if self._decoding.get(key) is not mine:
                    continue
                del self._decoding[key]
                self.held_bytes -= size_bytes
                if key in claim.chunks:
                    if isinstance(chunk := claim.chunks[key], np.ndarray):
                        chunk.flags.writeable = False
                    kept_bytes = ENTRY_OVERHEAD_BYTES if chunk is None else size_bytes
                    self._entries[key] = chunk, kept_bytes
                    self.held_bytes += kept_bytes
                    self._untrimmed_bytes += kept_bytes
            self._evict()
            due_bytes = max(self._capacity_bytes // _TRIMS_PER_CAPACITY, _LEAST_BYTES_PER_TRIM)
            if self._untrimmed_bytes < due_bytes:
                return
            self._untrimmed_bytes = 0
        trim_heap()

    def _evict(self) -> None:
        while self.held_bytes > self._capacity_bytes and self._entries:
            self.held_bytes -= self._entries.popitem(last=False)[1][1]


chunk_cache = ChunkCache()
budget.caches.append(chunk_cache)
after_fork(chunk_cache.reset)


def clear_cache() -> None:
    """Drops the decoded chunks that are held in memory, and returns their memory to the system."""
    chunk_cache.clear()
    chunk_cache.generation = os.urandom(8)
    pool.trim(0)
    trim_heap()
