"""Large arrays in memory that we map, reuse and return ourselves.

glibc keeps freed buffers in per-thread arenas, so that a process grows to several times what it
holds. Here a large array lives in its own anonymous mapping, which goes to a pool when the last
view of it dies. The pool never makes the process larger than its peak of live arrays plus
`pool.slack_bytes`.
"""

from __future__ import annotations

import contextlib
import functools
import math
import mmap
import sys
import threading
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.tuning import tuning
from slabwise.runtime.process_local import after_fork

_HUGE_PAGE = 2**21
MADV_POPULATE_WRITE = 23
"""A quarter cheaper than a fault for every page. Unlike MAP_POPULATE, it runs without the GIL."""
_GUESSED_OBJECT_BYTES = 64
_SHORT_ROW_BYTES = 2**10


class _Block(NamedTuple):
    memory: NDArray[np.uint8]
    interface: dict[str, Any]
    """The memory's `__array_interface__`, which takes NumPy longer than all else in `allocate`."""


class _Pool:
    def __init__(self) -> None:
        self.slack_bytes = 2**24
        self.reset()

    def reset(self) -> None:
        # Re-entrant, since the garbage collector may return a block while we hold the lock.
        self._lock = threading.RLock()
        self._idle: dict[int, list[_Block]] = {}
        self._idle_bytes = 0

    def take(self, size: int, populates: bool = True) -> _Block:
        # Eight size classes per doubling let buffers of similar sizes stand in for each other.
        step = 1 << (size.bit_length() - 4)
        size = -(-size // step) * step
        with self._lock:
            if blocks := self._idle.get(size):
                self._idle_bytes -= size
                return blocks.pop()
            self.trim(max(self.slack_bytes, self._idle_bytes - size))
        return _Block(memory := _map(size, populates), memory.__array_interface__)

    def give_back(self, block: _Block) -> None:
        with self._lock:
            self._idle.setdefault(block.memory.size, []).append(block)
            self._idle_bytes += block.memory.size

    def trim(self, keep_bytes: int) -> None:
        with self._lock:
            if self._idle_bytes <= keep_bytes:
                return
            for size in sorted(self._idle, reverse=True):
                while self._idle[size] and self._idle_bytes > keep_bytes:
                    self._idle[size].pop()
                    self._idle_bytes -= size


def _map(size: int, populates: bool) -> NDArray[np.uint8]:
    try:
        if sys.platform == "win32":
            memory = mmap.mmap(-1, size)
        else:
            # The default, MAP_SHARED, would let a forked child write into our buffers.
            memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    except OSError as error:
        raise MemoryError(
            f"the system refused {size:,} more bytes; lower {spelled('memory')}"
        ) from error
    values = np.frombuffer(memory, np.uint8)
    if sys.platform == "linux" and (populates or size >= _HUGE_PAGE):
        advice = mmap.MADV_HUGEPAGE if size >= _HUGE_PAGE else MADV_POPULATE_WRITE
        _advise()(values.ctypes.data, size, advice)
    return values


class _Lease:
    """The base of every view of one pooled block."""

    __slots__ = ("__array_interface__", "_block", "_pool")

    def __init__(self, block: _Block) -> None:
        self._block, self._pool = block, pool
        self.__array_interface__ = block.interface

    def __del__(self) -> None:
        self._pool.give_back(self._block)


pool = _Pool()
after_fork(pool.reset)

BYTE = np.dtype(np.uint8)


def allocate(
    shape: tuple[int, ...], dtype: np.dtype[Any] = BYTE, populates: bool = True
) -> NDArray[Any]:
    """An uninitialised C-order array. Without `populates`, its user asks for the pages."""
    size = int(math.prod(shape)) * dtype.itemsize
    if size < tuning.smallest_mapped_bytes or dtype.hasobject:
        return np.empty(shape, dtype)
    return np.ndarray(shape, dtype, np.asarray(_Lease(pool.take(size, populates))))


def contiguous(values: NDArray[Any], dtype: np.dtype[Any] | None = None) -> NDArray[Any]:
    """`values` in C order and in `dtype`, copied only if need be."""
    if values.flags.c_contiguous and (dtype is None or dtype == values.dtype):
        return values
    out = allocate(values.shape, values.dtype if dtype is None else dtype)
    out[...] = values
    return out


def copy_rows(values: NDArray[Any], out: NDArray[Any]) -> None:
    """`out[...] = values`. Short rows are copied a quarter faster if each is taken as one item."""
    if (
        out.ndim > 1
        and out.nbytes >= tuning.smallest_mapped_bytes
        and out.dtype.kind in "biufc"
        and (values.shape, values.dtype) == (out.shape, out.dtype)
        and values.strides[-1] == out.strides[-1] == out.itemsize
        and (row_bytes := out.shape[-1] * out.itemsize) <= _SHORT_ROW_BYTES
        # NumPy itself joins rows that touch, such as the colours of neighbouring pixels.
        and not values.strides[-2] == out.strides[-2] == row_bytes
    ):
        values, out = values.view(f"V{row_bytes}"), out.view(f"V{row_bytes}")
    out[...] = values


@contextlib.contextmanager
def staged(out: NDArray[Any]) -> Iterator[NDArray[Any]]:
    """A contiguous array to fill, whose values end up in `out`."""
    if out.flags.c_contiguous:
        yield out
    else:
        yield (stage := allocate(out.shape, out.dtype))
        out[...] = stage


def is_all(values: NDArray[Any], fill_value: NDArray[Any]) -> bool:
    """Compares a contiguous row by bits: NaNs differ, and so do zeros."""
    if values[:1].tobytes() != fill_value.tobytes():
        return False
    words = values.view(f"u{math.gcd(values.itemsize, 8)}").reshape(len(values), -1)
    return bool((words == words[0]).all())


def expect_few_writes(zeros: NDArray[Any], writes: int) -> None:
    """Keeps scattered writes from each making the system clear a huge page, as NumPy asks it to."""
    if sys.platform == "linux" and zeros.nbytes > max(4 * writes * mmap.PAGESIZE, 2 * _HUGE_PAGE):
        start = -(-zeros.ctypes.data // mmap.PAGESIZE) * mmap.PAGESIZE
        _advise()(start, zeros.nbytes - mmap.PAGESIZE, mmap.MADV_NOHUGEPAGE)


@functools.cache
def _advise() -> Any:
    import ctypes

    call = ctypes.CDLL(None).madvise
    call.argtypes = ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int
    return call


def item_bytes(dtype: np.dtype[Any]) -> int:
    """What one value is counted as; values of variable length get a guess."""
    return _GUESSED_OBJECT_BYTES if dtype.hasobject else max(dtype.itemsize, 1)


@functools.cache
def _malloc_trim() -> Any:
    import ctypes

    return getattr(ctypes.CDLL(None), "malloc_trim", None) if sys.platform == "linux" else None


def trim_heap() -> None:
    """Returns the pages of the holes in glibc's heap to the system.

    Blosc takes an aligned buffer for each chunk. glibc cannot use that hole for the next one while
    a small object lies beside it, as a cached chunk's shape does. So each cached chunk leaves one.
    """
    if trim := _malloc_trim():
        trim(0)
