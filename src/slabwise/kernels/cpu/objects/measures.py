"""Adds up the sizes, positions and intensities of labelled objects, run by run."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.jit import compiled, on_arrays
from slabwise.kernels.cpu.objects.runs import Runs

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


def _moments(
    starts: Any, firsts: Any, lasts: Any, slots: Any, rows: Any, corners: Any, image: Any, out: Any,
    along: Any,
) -> None:  # fmt: skip
    for row in range(len(rows)):
        for i in range(starts[row], starts[row + 1]):
            slot = slots[i]
            for power in range(len(along)):
                along[power] = 0
            for x in range(firsts[i], lasts[i] + 1):
                term = np.float64(image[row, x]) if len(image) else 1.0
                for power in range(len(along)):
                    along[power], term = along[power] + term, term * (x - corners[slot, 2])
            outer = 1.0
            for p in range(out.shape[1]):
                inner = outer
                for q in range(out.shape[2]):
                    for power in range(len(along)):
                        out[slot, p, q, power] += inner * along[power]
                    inner *= rows[row, 1] - corners[slot, 1]
                outer *= rows[row, 0] - corners[slot, 0]


def moments(
    runs: Runs, slots: Any, rows: Any, shift: int, corners: Any, order: int, image: Any = None
) -> NDArray[np.float64]:
    """For each object of up to three axes: its moments about its `corners`, up to an order.

    Along an axis on which all rows lie at one position the higher powers are 0, and are left out.
    """
    count, rank = corners.shape
    padding = [(0, 0), (3 - rank, 0)]
    rows, corners = np.pad(rows, padding), np.pad(corners, padding) - (0, 0, shift)
    powers = [order + 1 if first != last else 1 for first, last in zip(rows[0], rows[-1])]
    out = np.zeros((count, *powers, order + 1))
    given = rows, corners, np.empty((0, 0), "u1") if image is None else image
    on_arrays(
        _moments, [*runs[:3], slots, *map(np.ascontiguousarray, given)], [out, np.empty(order + 1)]
    )
    return out.reshape(count, *out.shape[-rank:])


def _move(own: Any, offset: float, powers: int, stride: int) -> None:
    """Applies the binomial theorem along one axis of an object's moments, which are flat."""
    for start in range(0, len(own), powers * stride):
        for lowest in range(1, powers):
            for at in range(start + powers * stride - 1, start + lowest * stride - 1, -1):
                own[np.uint64(at)] += offset * own[np.uint64(at - stride)]


def _add_moved(
    moments: Any, places: Any, offsets: Any, slots: Any, powers: int, own: Any, out: Any
) -> None:
    for row in range(len(slots)):
        for i in range(len(own)):
            own[i] = 0
        for i in range(len(places)):
            own[np.uint64(places[i])] = moments[row, i]
        stride = len(own)
        for axis in range(offsets.shape[1]):
            stride //= powers
            if offsets[row, axis] != 0:
                _move(own, offsets[row, axis], powers, stride)
        for i in range(len(own)):
            out[np.uint64(slots[row]), i] += own[i]


def add_moved(moments: Any, offsets: Any, slots: Any, out: NDArray[np.float64]) -> None:
    """Adds to the rows `slots` of `out` the moments of objects that are moved by `offsets`."""
    shape, size = out.shape[1:], math.prod(out.shape[1:])
    places = np.arange(size).reshape(shape)[tuple(map(slice, moments.shape[1:]))].reshape(-1)
    given = moments.reshape(-1, len(places)), places, offsets.astype(float), slots
    types = ("float64", 2, "C", False), _LONGS, ("float64", 2, "C", False), _LONGS, "int64"
    compiled(_add_moved, *types, ("float64", 1, "C", True), ("float64", 2, "C", True))(
        *map(np.ascontiguousarray, given), shape[0], np.empty(size), out.reshape(-1, size)
    )


def _deviations(
    starts: Any, firsts: Any, lasts: Any, slots: Any, means: Any, image: Any, out: Any
) -> None:
    for row in range(len(image)):
        for i in range(starts[row], starts[row + 1]):
            for x in range(np.uint32(firsts[i]), np.uint32(lasts[i] + 1)):
                out[slots[i]] += (image[row, x] - means[slots[i]]) ** 2


def deviations(runs: Runs, slots: Any, means: Any, image: NDArray[Any]) -> NDArray[np.float64]:
    """For each object, the sum of its values' squared distances from its mean."""
    on_arrays(_deviations, [*runs[:3], slots, means, image], [out := np.zeros(len(means))])
    return out
