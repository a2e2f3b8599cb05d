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
from slabwise.kernels.cpu.pointers import address_of, call, pointer
from slabwise.kernels.cpu.strides import aligned_empty

MASK, COUNTS, SQUARES, DISTANCES = range(4)
"""What an array holds. Counts are of voxels along the first axis, plus 1, and 0 for no distance."""

_FLOAT = np.dtype(np.float64)
_COLUMNS = 8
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


def _one_line(
    values: int, found: int, length: int, pitch: int, work: int, given: int, first_step: float,
    step: float,
) -> None:  # fmt: skip
    """The envelope's last parabola has its vertex at `v`, and the one before it at `u`."""
    line, sites = pointer(values, np.float64), pointer(found, np.float64)
    at, heights = pointer(work, np.float64), pointer(work + 8 * (length + 1), np.float64)
    count, u, v, w, u_height, v_height = 0, 0.0, 0.0, -1.0, 0.0, 0.0
    for i in range(length):
        height, w = line[i * pitch], w + 1
        if given == MASK:
            height = np.inf if height else 0.0
        elif given == COUNTS:
            height = (height - 1) * first_step * ((height - 1) * first_step) if height else np.inf
        if height == np.inf:
            continue
        while count >= 2:
            a, b = (v - u) * step, (w - v) * step
            if (a + b) * v_height - b * u_height - a * height - a * b * (a + b) <= 0:
                break
            count, v, v_height = count - 1, u, u_height
            u, u_height = at[max(count - 2, 0)], heights[max(count - 2, 0)]
        at[count], heights[count], count = w, height, count + 1
        u, u_height, v, v_height = v, v_height, w, height
    # A last parabola that is never the lowest ends each search.
    at[count], heights[count], k, w = -1.0, np.inf, 0, 0.0
    u, u_height, v, v_height = at[0], heights[0], at[min(count, 1)], heights[min(count, 1)]
    for i in range(length):
        best = u_height + (u - w) * step * ((u - w) * step)
        other = v_height + (v - w) * step * ((v - w) * step)
        while other < best:
            k, best, u, u_height = k + 1, other, v, v_height
            v, v_height = at[k + 1], heights[k + 1]
            other = v_height + (v - w) * step * ((v - w) * step)
        line[i * pitch], w = best, w + 1
        if found:
            sites[i * pitch] = u


def _envelopes(
    load: int, store: int, store_sites: int, source: int, target: int, site_target: int,
    outer: int, length: int, inner: int, source_bytes: int, target_bytes: int, given: int,
    wanted: int, first_step: float, step: float, tile: int, columns: int,
) -> None:  # fmt: skip
    """After the `tile` of some columns come one for their sites, and room for an envelope."""
    pitch, found = 8 * columns, tile + 8 * columns * length
    for start in range(0, outer * length * inner, length * inner):
        for left in range(0, inner, columns):
            first, count = start + left, min(columns, inner - left)
            call(
                load,
                source + first * source_bytes,
                inner * source_bytes,
                tile,
                pitch,
                length,
                count,
            )
            for j in range(count):
                sites, work = found + 8 * j if site_target else 0, found + pitch * length
                _one_line(tile + 8 * j, sites, length, columns, work, given, first_step, step)
            values = pointer(tile, np.float64)
            for i in range(length * columns if wanted == DISTANCES else 0):
                values[i] = np.sqrt(values[i])
            call(
                store,
                tile,
                pitch,
                target + first * target_bytes,
                inner * target_bytes,
                length,
                count,
            )
            if site_target:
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
    columns = min(inner, _COLUMNS)
    work = aligned_empty((2 * (columns + 1) * length + 2,))
    compiled(_envelopes, *["int64"] * 13, "float64", "float64", "int64", "int64")(
        *(mover(given, _FLOAT), mover(_FLOAT, out.dtype)),
        0 if sites is None else mover(_FLOAT, sites.dtype),
        *(address_of(block), address_of(out), 0 if sites is None else address_of(sites)),
        *(outer, length, inner, given.itemsize, out.itemsize, *kinds, *steps),
        *(address_of(work), columns),
    )
