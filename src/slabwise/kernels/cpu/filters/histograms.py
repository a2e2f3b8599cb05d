"""Finds a rank, such as the median, in large windows, with a histogram that slides along each row.

A step takes out the voxels that leave the window and adds those that enter it (Huang's method), so
its cost grows with the window's face and not with its volume. The search for the rank begins at
the last answer, and passes over groups of bins by their totals.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.indices import IntArray
from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.pointers import pointer

_GROUP_BITS = 5
_GROUP = 2**_GROUP_BITS
_UPDATES_PER_CALL = 2**26


def _slide_histogram(
    codes: Any, rows: Any, firsts: Any, stops: Any, rank: int, bins: Any, groups: Any, out: Any
) -> None:
    """`below` counts the window's codes that are less than `found`."""
    counts, totals = pointer(bins.ctypes.data, np.int32), pointer(groups.ctypes.data, np.int32)
    length, found = out.shape[1], 0
    for row in range(len(rows)):
        line, below = pointer(np.int64(codes.ctypes.data) + 4 * rows[row], np.int32), 0
        for run in range(len(firsts)):
            for at in range(firsts[run], stops[run]):
                counts[line[at]] += 1
                totals[line[at] >> _GROUP_BITS] += 1
                below += 1 if line[at] < found else 0
        for x in range(length):
            while below > rank:
                group = (found >> _GROUP_BITS) - 1
                if found % _GROUP == 0 and below - totals[group] > rank:
                    below, found = below - totals[group], found - _GROUP
                else:
                    below, found = below - counts[found - 1], found - 1
            while below + counts[found] <= rank:
                group = found >> _GROUP_BITS
                if found % _GROUP == 0 and below + totals[group] <= rank:
                    below, found = below + totals[group], found + _GROUP
                else:
                    below, found = below + counts[found], found + 1
            out[row, x] = found
            for run in range(len(firsts) if x + 1 < length else 0):
                old, new = line[x + firsts[run]], line[x + stops[run]]
                counts[old] -= 1
                counts[new] += 1
                totals[old >> _GROUP_BITS] -= 1
                totals[new >> _GROUP_BITS] += 1
                below += (1 if new < found else 0) - (1 if old < found else 0)
        for run in range(len(firsts)):
            for at in range(length - 1 + firsts[run], length - 1 + stops[run]):
                counts[line[at]] = totals[line[at] >> _GROUP_BITS] = 0


def _ordered(bits: NDArray[Any]) -> NDArray[Any]:
    """Turns floats' bits into integers of the same order, and back. The two zeros stay apart."""
    return np.where(bits < 0, bits ^ np.iinfo(bits.dtype).max, bits)


def select(
    values: NDArray[Any],
    rows: IntArray,
    length: int,
    runs: tuple[IntArray, IntArray],
    rank: int,
    check: Callable[[], None],
) -> NDArray[Any]:
    """The value of that rank in each window of a flat array, which may hold no NaN.

    Each of `rows` is the offset of the first of `length` adjacent windows. `runs` has the starts
    and the stops of a window's runs of voxels, counted from the window's offset.
    """
    if values.dtype.kind in "iu" and values.itemsize <= 2:
        low, high = int(values.min()), int(values.max())
        levels = np.arange(low, high + 1).astype(values.dtype)
        codes = np.subtract(values, low, dtype=np.int32)
    else:
        is_float = values.dtype.kind == "f"
        keys = _ordered(values.view(f"i{values.itemsize}")) if is_float else values
        levels, places = np.unique(keys, return_inverse=True)
        levels = _ordered(levels).view(values.dtype) if is_float else levels
        codes = places.astype(np.int32)
    bins, groups = np.zeros(len(levels), np.int32), np.zeros(len(levels) // _GROUP + 1, np.int32)
    out = np.empty((len(rows), length), np.int32)
    numbers, counts = ("int64", 1, "C", False), ("int32", 1, "C", True)
    types: Any = counts, numbers, numbers, numbers, "int64", counts, counts, ("int32", 2, "C", True)
    kernel = compiled(_slide_histogram, *types)
    step = max(_UPDATES_PER_CALL // (length * len(runs[0]) + int((runs[1] - runs[0]).sum())), 1)
    for start in range(0, len(rows), step):
        check()
        part = slice(start, start + step)
        kernel(codes, rows[part], *runs, rank, bins, groups, out[part])
    return levels[out]
