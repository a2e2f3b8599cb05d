"""Counts of this process's I/O."""

from __future__ import annotations

import contextlib
import os
import threading
from collections.abc import Iterator
from dataclasses import dataclass


@dataclass(eq=False)
class Counters:
    """What was read and written. Bytes are counted as stored, that is, compressed."""

    chunks_read: int = 0
    bytes_read: int = 0
    chunks_written: int = 0
    bytes_written: int = 0
    bytes_spilled: int = 0


_active: list[Counters] = []
_lock = threading.Lock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)


@contextlib.contextmanager
def counters() -> Iterator[Counters]:
    """Counts the chunks and bytes that all threads of this process read and write in the block.

    A chunk that comes from the cache, or that the store does not hold, is not counted.

    >>> import numpy as np, slabwise as sw
    >>> stored = sw.asarray(np.ones((4, 4))).save("counted.zarr", chunks=(2, 2))
    >>> with sw.counters() as counted:
    ...     row = stored[0].compute()
    >>> counted.chunks_read
    2
    """
    counted = Counters()
    with _lock:
        _active.append(counted)
    try:
        yield counted
    finally:
        with _lock:
            _active.remove(counted)


def count(**amounts: int) -> None:
    if _active:
        with _lock:
            for counted in _active:
                for name, amount in amounts.items():
                    setattr(counted, name, getattr(counted, name) + amount)
