"""Blends the tiles under a box, one row at a time."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.regions import Box
from slabwise.kernels.cpu.jit import on_arrays
from slabwise.kernels.cpu.lanes import use_wide_vectors
from slabwise.kernels.cpu.moving import mover
from slabwise.kernels.cpu.pointers import address_of, call
from slabwise.kernels.cpu.strides import aligned_empty

BLENDS = ("linear", "mean", "max", "first", "heaviest")
_LINEAR, _MEAN, _MAX, _FIRST, _HEAVIEST = range(5)
_START, _STOP, _STRIDE = range(3)


def _weigh(faces: Any, index: Any, positions: Any, left: int, weights: Any) -> None:
    """A voxel's distance to the nearest face plus one, and 0 if it is beyond a face's margin."""
    use_wide_vectors()
    last, count, along = len(index) - 1, np.uint64(len(weights)), positions[-1, left:]
    for n in range(count):
        weights[n] = np.inf
    for face in faces:
        start, step, margin = face[last + 1], face[last], face[last + 2]
        for axis in range(last):
            start += face[axis] * positions[axis, index[axis]]
        for n in range(count):
            distance = start + step * along[n]
            weights[n] = min(weights[n], distance + 1) if distance >= margin else 0.0


def _add(blend: int, values: Any, weights: Any, result: Any, totals: Any) -> None:
    """A running mean, unlike a sum that is divided, stays exact where the tiles are equal."""
    use_wide_vectors()
    count = np.uint64(len(weights))
    if blend <= _MEAN:
        for n in range(count):
            weight = weights[n] if blend == _LINEAR or weights[n] == 0 else 1.0
            old, new, total = result[n], values[n], totals[n] + weight
            mean = old * (totals[n] / total) + new * (weight / total)
            is_kept = (weight == 0) | (old == new)
            result[n], totals[n] = old if is_kept else new if totals[n] == 0 else mean, total
        return
    for n in range(count):
        old, new, is_first = result[n], values[n], totals[n] == 0
        is_higher = (blend == _MAX) & ((new > old) | (new != new))
        is_heavier = (blend == _HEAVIEST) & (weights[n] > totals[n])
        wins = (weights[n] > 0) & (is_first | is_higher | is_heavier)
        result[n], totals[n] = new if wins else old, weights[n] if wins else totals[n]


def _blend(
    job: Any, addresses: Any, boxes: Any, faces: Any, positions: Any, index: Any, rows: Any,
    sums: Any,
) -> None:  # fmt: skip
    """The last of the `addresses` and of the `boxes` is the result's."""
    blend, load, store, count, last = job[0], job[1], job[2], len(boxes) - 1, len(index) - 1
    length, result, totals = boxes[count, _STOP, last], rows[1], sums[1]
    while index[0] < (boxes[count, _STOP, 0] if last else 1):
        for n in range(np.uint64(length)):
            result[n], totals[n] = 0, 0
        for tile in range(count + 1):
            address, box, is_met = addresses[tile], boxes[tile], True
            for axis in range(last):
                is_met &= box[_START, axis] <= index[axis] < box[_STOP, axis]
                address += (index[axis] - box[_START, axis]) * box[_STRIDE, axis]
            left, size = box[_START, last], box[_STOP, last] - box[_START, last]
            if tile == count:
                call(store, np.int64(result.ctypes.data), 0, address, 0, 1, length)
            elif is_met:
                call(load, address, 0, np.int64(rows.ctypes.data), 0, 1, size)
                _weigh(faces[tile], index, positions, left, sums[0, :size])
                _add(blend, rows[0], sums[0, :size], result[left:], totals[left:])
        axis = max(last - 1, 0)
        index[axis] += 1
        while axis and index[axis] == boxes[count, _STOP, axis]:
            index[axis], axis = 0, axis - 1
            index[axis] += 1


def working_dtype(dtype: np.dtype[Any], blend: str) -> np.dtype[Any]:
    """The dtype to blend in: float64, or 64-bit integers for wide ones that are not averaged."""
    is_wide = dtype.kind in "iu" and dtype.itemsize > 2 and blend not in ("linear", "mean")
    return np.dtype(f"{dtype.kind}8" if is_wide else float)


def blend_into(
    out: NDArray[Any],
    blend: str,
    kind: np.dtype[Any],
    parts: Sequence[tuple[NDArray[Any], Box]],
    faces: Floats,
    positions: Sequence[NDArray[Any]],
) -> None:
    """Blends `parts` into `out`, computing in the dtype `kind`.

    Each part has its values and its box in `out`. The last axis of all arrays must be contiguous.
    `faces` has a row `(*slopes, offset, margin)` for each face of each part. A voxel's distance to
    the face is `slopes @ positions + offset`, and it is inside if that is at least `margin`.
    """
    everything = [*parts, (out, tuple(slice(0, n) for n in out.shape))]
    boxes = [[[s.start for s in box], [s.stop for s in box], a.strides] for a, box in everything]
    table = np.zeros((out.ndim, max(out.shape)))
    for row, own in zip(table, positions):
        row[: len(own)] = own
    job = [BLENDS.index(blend), mover(parts[0][0].dtype, kind), mover(kind, out.dtype, True)]
    given = [job, [address_of(values) for values, _ in everything], boxes]
    shape = 2, out.shape[-1]
    work = np.zeros(out.ndim, np.int64), aligned_empty(shape, kind), aligned_empty(shape)
    on_arrays(_blend, [*(np.array(own, np.int64) for own in given), faces, table], work)
