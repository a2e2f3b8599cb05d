"""Memory as compiled loops want it: rows of a strided array, and aligned room.

Loops use vectors only in an array that is known to be contiguous, so they get the array's whole
stretch of memory as one, and the place where each row starts.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

_CACHE_LINE = 64


def flat_rows(out: NDArray[Any], split: int) -> tuple[NDArray[Any], NDArray[np.int64]] | None:
    """The memory, and each row's start in it. None unless the axes from `split` on are one run."""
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
    """Room that starts on a cache line: a vector that straddles two costs twice as much."""
    size = math.prod(shape) * np.dtype(dtype).itemsize
    room = np.empty(size + _CACHE_LINE, np.uint8)
    return np.ndarray(shape, dtype, room, -room.ctypes.data % _CACHE_LINE)
