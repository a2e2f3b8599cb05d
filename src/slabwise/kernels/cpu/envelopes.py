"""One pass of the exact Euclidean distance transform, along the middle axis of a block.

Each voxel of a line has a squared distance across the earlier axes, which makes it the vertex of a
parabola. The lower envelope of those parabolas gives the squared distances across this axis too.
This is the method of Maurer, Qi and Raghavan (2003). The sums and the ties are SciPy's: of two
voxels that are equally near, the earlier one wins.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.jit import compiled, on_arrays
from slabwise.kernels.cpu.lanes import use_wide_vectors
from slabwise.kernels.cpu.moving import mover
from slabwise.kernels.cpu.pointers import address_of, call
from slabwise.kernels.cpu.strides import aligned_empty

MASK, COUNTS, SQUARES, DISTANCES = range(4)
"""What an array holds. Counts are of voxels along the first axis, plus 1, and 0 for no distance."""

_FLOAT = np.dtype(np.float64)
_COLUMNS = 16
BYTES_PER_LINE_VOXEL = 8 * (2 * _COLUMNS + 2)


def _count(mask: Any, out: Any) -> None:
    """Sweeps down and up. In unsigned numbers, the count 0 less 1 is the largest of all."""
    use_wide_vectors()
    length, one = mask.shape[1], out.dtype.type(1)
    for n in range(len(mask)):
        for i in range(length):
            flags, row, before = mask[n, i], out[n, i], out[n, max(i - 1, 0)]
            for j in range(len(row)):
                row[j] = (before[j] + one if i and before[j] else 0) if flags[j] else 1
        for i in range(length - 2, -1, -1):
            row, after = out[n, i], out[n, i + 1]
            for j in range(len(row)):
                is_nearer = (after[j] != 0) & (after[j] < out.dtype.type(row[j] - one))
                row[j] = after[j] + one if is_nearer else row[j]


def _hide(at: Any, heights: Any, count: int, position: int, height: float, step: float) -> int:
    """How many of the envelope's parabolas are left beside a new one."""
    while count >= 2:
        a, b = (at[count - 1] - at[count - 2]) * step, (position - at[count - 1]) * step
        c = a + b
        if c * heights[count - 1] - b * heights[count - 2] - a * height - a * b * c <= 0:
            break
        count -= 1
    return count


def _one_line(
    line: Any, sites: Any, at: Any, heights: Any, given: int, first_step: float, step: float,
) -> None:  # fmt: skip
    count = 0
    for i in range(np.uint64(len(line))):
        height = line[i]
        if given == MASK:
            height = np.inf if height else 0.0
        elif given == COUNTS:
            height = (height - 1) * first_step * ((height - 1) * first_step) if height else np.inf
        if height < np.inf:
            count = _hide(at, heights, count, i, height, step)
            at[count], heights[count], count = i, height, count + 1
    k = 0
    for i in range(np.uint64(len(line))):
        best, site = np.inf, -1.0
        if count:
            best = heights[k] + (at[k] - i) * step * ((at[k] - i) * step)
            while k + 1 < count:
                other = heights[k + 1] + (at[k + 1] - i) * step * ((at[k + 1] - i) * step)
                if best <= other:
                    break
                best, k = other, k + 1
            site = at[k]
        line[i] = best
        if len(sites):
            sites[i] = site


def _envelopes(
    load: int, store: int, store_sites: int, source: int, target: int, site_target: int,
    outer: int, inner: int, source_bytes: int, target_bytes: int, given: int, wanted: int,
    first_step: float, step: float, tile: Any, sites: Any, at: Any, heights: Any,
) -> None:  # fmt: skip
    length, pitch = len(tile), 8 * tile.shape[1]
    for start in range(0, outer * length * inner, length * inner):
        for left in range(0, inner, tile.shape[1]):
            first, count = start + left, min(tile.shape[1], inner - left)
            values = np.int64(tile.ctypes.data)
            call(
                load,
                source + first * source_bytes,
                inner * source_bytes,
                values,
                pitch,
                length,
                count,
            )
            for j in range(count):
                _one_line(tile[:, j], sites[:, j], at, heights, given, first_step, step)
            if wanted == DISTANCES:
                for i in range(np.uint64(tile.size)):
                    tile.flat[i] = np.sqrt(tile.flat[i])
            call(
                store,
                values,
                pitch,
                target + first * target_bytes,
                inner * target_bytes,
                length,
                count,
            )
            if site_target:
                found = np.int64(sites.ctypes.data)
                call(store_sites, found, pitch, site_target + 4 * first, 4 * inner, length, count)


def transform(
    block: NDArray[Any],
    kinds: tuple[int, int],
    steps: tuple[float, float],
    out: NDArray[Any],
    sites: NDArray[np.int32] | None = None,
) -> None:
    """Takes contiguous arrays of three axes, of which `out` may be `block`.

    `kinds` say what `block` and `out` hold. `steps` are the voxel's size along the first axis of
    the whole transform, and along this one. `sites` get the position of the voxel on each line
    through which the distance goes, or -1.
    """
    if kinds == (MASK, COUNTS):
        on_arrays(_count, [block.view(np.uint8)], [out])
        return
    outer, length, inner = block.shape
    given = np.dtype(np.uint8) if block.dtype == bool else block.dtype
    tile, found = aligned_empty((2, length, min(inner, _COLUMNS)))
    table, row = ("float64", 2, "C", True), ("float64", 1, "C", True)
    types: Any = *["int64"] * 12, "float64", "float64", table, table, row, row
    compiled(_envelopes, *types)(
        *(mover(given, _FLOAT), mover(_FLOAT, out.dtype)),
        0 if sites is None else mover(_FLOAT, sites.dtype),
        *(address_of(block), address_of(out), 0 if sites is None else address_of(sites)),
        *(outer, inner, given.itemsize, out.itemsize, *kinds, *steps),
        *(tile, found[:0] if sites is None else found, *aligned_empty((2, length))),
    )
