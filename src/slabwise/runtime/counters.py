"""Counts of this process's I/O."""

from __future__ import annotations

import contextlib
import threading
from collections.abc import Iterator
from dataclasses import dataclass

from slabwise.runtime.process_local import ProcessLocal


@dataclass(eq=False)
class Counters:
    """What was read and written. Bytes of files are counted as stored, that is, compressed."""

    chunks_read: int = 0
    bytes_read: int = 0
    chunks_written: int = 0
    bytes_written: int = 0
    bytes_spilled: int = 0
    bytes_to_device: int = 0
    bytes_from_device: int = 0


_active: list[Counters] = []
_lock = ProcessLocal(threading.Lock)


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
    with _lock.get():
        _active.append(counted)
    try:
        yield counted
    finally:
        with _lock.get():
            _active.remove(counted)


def count(**amounts: int) -> None:
    if _active:
        with _lock.get():
            for counted in _active:
                for name, amount in amounts.items():
                    setattr(counted, name, getattr(counted, name) + amount)
