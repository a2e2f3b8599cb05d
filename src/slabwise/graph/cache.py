"""The one cache of decoded chunks.

It never holds more than its capacity, because room is made before a chunk is decoded. A chunk is
decoded once however many threads ask for it. Cached arrays are read-only.
"""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, TypeVar

import numpy as np

from slabwise.runtime import budget
from slabwise.runtime.buffers import pool
from slabwise.runtime.process_local import after_fork

Cached = TypeVar("Cached")

ENTRY_OVERHEAD_BYTES = 512


class Busy(Exception):
    """Another thread is decoding the chunk, and the caller chose not to wait."""


class ChunkCache:
    generation = b""
    """Changes when the user clears it, which a cluster's workers must learn of."""

    def __init__(self) -> None:
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._capacity_bytes = 0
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
        size_bytes += ENTRY_OVERHEAD_BYTES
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
            if not keep or size_bytes > self._capacity_bytes:
                return decode()
            mine = threading.Lock()
            with mine:
                try:
                    if self._claim(key, mine, size_bytes):
                        return self._store(key, decode(), size_bytes)
                finally:
                    with self._lock:
                        if self._decoding.get(key) is mine:
                            del self._decoding[key]
                            self.held_bytes -= size_bytes

    def _claim(self, key: Hashable, mine: threading.Lock, size_bytes: int) -> bool:
        with self._lock:
            if key in self._entries or key in self._decoding:
                return False
            self._decoding[key] = mine
            self.held_bytes += size_bytes
            self._evict()
            return True

    def _store(self, key: Hashable, chunk: Cached, size_bytes: int) -> Cached:
        if isinstance(chunk, np.ndarray):
            chunk.flags.writeable = False
        with self._lock:
            kept_bytes = ENTRY_OVERHEAD_BYTES if chunk is None else size_bytes
            del self._decoding[key]
            self._entries[key] = chunk, kept_bytes
            self.held_bytes += kept_bytes - size_bytes
            self._evict()
        return chunk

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
