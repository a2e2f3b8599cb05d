"""Lays out memory so that compiled loops can use vector instructions.

numba vectorises only loops over arrays that it knows to be contiguous. So a kernel gets a strided
array as one flat stretch of memory, with the position at which each row starts.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.pointers import address_of
from slabwise.runtime.buffers import allocate

_CACHE_LINE = 64


def flat_rows(out: NDArray[Any], split: int) -> tuple[NDArray[Any], NDArray[np.int64]] | None:
    """The memory of `out` as a flat array, and where each row starts in it.

    A row is made of the axes from `split` on. If those are not contiguous, this returns None.
    """
    size = 1
    for length, stride in zip(out.shape[split:][::-1], out.strides[::-1]):
        if length > 1 and stride != size * out.itemsize:
            return None
        size *= length
    if min(out.strides, default=0) < 0 or not out.flags.aligned:
        return None
    starts = np.zeros((), np.int64)
    for length, stride in zip(out.shape[:split], out.strides):
        starts = np.add.outer(starts, np.arange(length) * (stride // out.itemsize))
    span = int(starts.flat[-1]) + size
    return np.lib.stride_tricks.as_strided(out, [span], [out.itemsize]), starts.reshape(-1)


def aligned_empty(shape: tuple[int, ...], dtype: Any = np.float64) -> NDArray[Any]:
    """An empty array that starts on a cache line. A vector across two lines costs twice as much."""
    room = allocate((math.prod(shape) * np.dtype(dtype).itemsize + _CACHE_LINE,))
    return np.ndarray(shape, dtype, room, -address_of(room) % _CACHE_LINE)
