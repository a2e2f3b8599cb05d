"""Adds up the sizes, positions and intensities of labelled objects, run by run."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.runs import Runs

_INTS, _LONGS, _TABLE = ("int32", 1, "C", False), ("int64", 1, "C", False), ("int64", 2, "C", False)


def _extents(
    starts: Any, firsts: Any, lasts: Any, slots: Any, rows: Any, shift: int, out: Any
) -> None:
    rank = rows.shape[1] + 1
    for row in range(len(rows)):
        for i in range(starts[row], starts[row + 1]):
            sums, first, last = out[slots[i]], firsts[i] + shift, lasts[i] + shift
            size = last - first + 1
            sums[0] += size
            for axis in range(rank):
                low, high = (rows[row, axis], rows[row, axis]) if axis < rank - 1 else (first, last)
                sums[1 + axis] += (low + high) * size // 2
                sums[1 + rank + axis] = min(sums[1 + rank + axis], low)
                sums[1 + 2 * rank + axis] = max(sums[1 + 2 * rank + axis], high + 1)


def extents(
    runs: Runs, slots: Any, count: int, rows: NDArray[np.int64], shift: int
) -> NDArray[np.int64]:
    """A row for each object: its area, and per axis its summed positions, its start and its stop.

    `slots` says which of the `count` objects each run belongs to. `rows` has the coordinates of
    each row of the block, and `shift` is the coordinate of its first column.
    """
    rank = rows.shape[1] + 1
    out = np.zeros((count, 1 + 3 * rank), np.int64)
    out[:, 1 + rank : 1 + 2 * rank] = np.iinfo(np.int64).max
    kernel = compiled(
        _extents, _INTS, _INTS, _INTS, _LONGS, _TABLE, "int64", ("int64", 2, "C", True)
    )
    kernel(*runs[:3], slots, rows, shift, out)
    return out


def _intensities(
    starts: Any, firsts: Any, lasts: Any, slots: Any, rows: Any, shift: int, image: Any, out: Any
) -> None:
    rank = rows.shape[1] + 1
    for row in range(len(rows)):
        line = image[row]
        for i in range(starts[row], starts[row + 1]):
            sums = out[slots[i]]
            total, moment, low, high, has_nan = 0.0, 0.0, sums[0], sums[1], False
            for x in range(np.uint32(firsts[i]), np.uint32(lasts[i] + 1)):
                value = np.float64(line[x])
                total += value
                moment += value * (x + shift)
                low, high = value if value < low else low, value if value > high else high
                has_nan |= value != value
            sums[0], sums[1] = (np.nan, np.nan) if has_nan else (low, high)
            sums[2] += total
            for axis in range(rank - 1):
                sums[3 + axis] += total * rows[row, axis]
            sums[2 + rank] += moment


def intensities(
    runs: Runs, slots: Any, count: int, rows: NDArray[np.int64], shift: int, image: NDArray[Any]
) -> NDArray[np.float64]:
    """A row for each object: its minimum, maximum and sum, and per axis its first moment."""
    out = np.zeros((count, 4 + rows.shape[1]))
    out[:, :2] = np.inf, -np.inf
    types = (_INTS, _INTS, _INTS, _LONGS, _TABLE, "int64", (image.dtype.name, 2, "C", False))
    compiled(_intensities, *types, ("float64", 2, "C", True))(
        *runs[:3], slots, rows, shift, image, out
    )
    return out
