"""Weighted sums along one axis of a contiguous float64 block.

Each exists as a compiled loop and in NumPy, for jobs too small to start the compiler for. Both
add the same terms in the same order, and so give the same bits.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.moving import limits_of, rounded
from slabwise.kernels.cpu.strides import flat_rows

Floats = NDArray[np.float64]

_BLOCK = ("float64", 3, "C", False)
_ROWS = ("int64", 2, "C", False)
_WEIGHTS = ("float64", 2, "C", False)
_STARTS = ("int64", 3, "C", False)
_SHORTEST_VECTOR = 8
_LONG_ROW = 128


def _as_block(values: NDArray[Any], axis: int) -> NDArray[Any]:
    return values.reshape(math.prod(values.shape[:axis]), values.shape[axis], -1)


def store(values: Floats, out: NDArray[Any]) -> None:
    """Rounds halves away from zero and saturates, as SciPy does. NaN becomes 0 in an integer."""
    if out.dtype.kind != "f":
        half, low, high = limits_of(out.dtype)
        values = np.clip(values + np.copysign(half, values), low, high)
        values = np.trunc(np.nan_to_num(values, copy=False))
    with np.errstate(over="ignore"):
        np.copyto(out, values, casting="unsafe")


@functools.cache
def _row_kernel(half: float, low: float, high: float) -> Callable[..., None]:
    """Makes a kernel with these limits as constants, so that its loops have no branches."""

    def combine_rows(
        block: Any, rows: Any, weights: Any, out: Any, starts: Any, total: Any
    ) -> None:
        def stored(value: float) -> Any:
            return value if high == np.inf else rounded(value, half, low, high)

        size, taps = block.shape[3], rows.shape[1]
        for outer in range(block.shape[0]):
            source = block[outer]
            for line in range(block.shape[2]):
                for i in range(rows.shape[0]):
                    r, w, place = rows[i], weights[i], out[starts[outer, i, line] :]
                    a, wa = source[r[0], line], w[0]
                    if taps == 2:
                        b, wb = source[r[1], line], w[1]
                        for j in range(size):
                            place[j] = stored(wa * a[j] + wb * b[j])
                        continue
                    if taps == 4:
                        b, c, d = source[r[1], line], source[r[2], line], source[r[3], line]
                        wb, wc, wd = w[1], w[2], w[3]
                        for j in range(size):
                            place[j] = stored(wa * a[j] + wb * b[j] + wc * c[j] + wd * d[j])
                        continue
                    for j in range(size):
                        total[j] = wa * a[j]
                    for k in range(1, taps - 3, 4):
                        a, b = source[r[k], line], source[r[k + 1], line]
                        c, d = source[r[k + 2], line], source[r[k + 3], line]
                        wa, wb, wc, wd = w[k], w[k + 1], w[k + 2], w[k + 3]
                        for j in range(size):
                            total[j] = total[j] + wa * a[j] + wb * b[j] + wc * c[j] + wd * d[j]
                    for k in range(taps - (taps - 1) % 4, taps):
                        a, wa = source[r[k], line], w[k]
                        for j in range(size):
                            total[j] += wa * a[j]
                    for j in range(size):
                        place[j] = stored(total[j])

    return combine_rows


def _combine_values(block: Any, rows: Any, weights: Any, out: Any) -> None:
    """The kernel for the last axis, where the terms of a sum lie side by side in memory."""
    taps = rows.shape[1]
    for outer in range(block.shape[0]):
        for inner in range(block.shape[2]):
            line, place = block[outer, :, inner], out[outer, :, inner]
            if taps == 2:
                for i in range(rows.shape[0]):
                    place[i] = weights[i, 0] * line[rows[i, 0]] + weights[i, 1] * line[rows[i, 1]]
            elif taps == 4:
                for i in range(rows.shape[0]):
                    place[i] = (
                        weights[i, 0] * line[rows[i, 0]]
                        + weights[i, 1] * line[rows[i, 1]]
                        + weights[i, 2] * line[rows[i, 2]]
                        + weights[i, 3] * line[rows[i, 3]]
                    )
            else:
                for i in range(rows.shape[0]):
                    total = weights[i, 0] * line[rows[i, 0]]
                    for k in range(1, taps):
                        total += weights[i, k] * line[rows[i, k]]
                    place[i] = total


def combine(
    block: Floats, axis: int, rows: Any, weights: Floats, out: NDArray[Any], compiles: bool
) -> None:
    """`out[i] = sum(weights[i] * block[rows[i]])` along `axis`, stored as by `store`.

    `out` may have any real dtype and any strides.
    """
    if compiles and _combined_as_rows(block, axis, rows, weights, out):
        return
    lines, shape = _as_block(block, axis), out.shape
    if not compiles:
        with np.errstate(invalid="ignore", over="ignore"):
            total = lines[:, rows[:, 0]] * weights[:, :1]
            for k in range(1, rows.shape[1]):
                total += lines[:, rows[:, k]] * weights[:, k, None]
        store(total.reshape(shape), out)
        return
    total = out if out.dtype == np.float64 and out.flags.c_contiguous else np.empty(shape)
    if not _combined_as_rows(block, axis, rows, weights, total):
        types = (_BLOCK, ("uint64", 2, "C", False), _WEIGHTS, ("float64", 3, "C", True))
        # Unsigned, so that no code is made for negative indices.
        compiled(_combine_values, *types)(
            lines, rows.view(np.uint64), weights, _as_block(total, axis)
        )
    if total is not out:
        convert(total, out, compiles)


def _combined_as_rows(
    block: Floats, axis: int, rows: Any, weights: Floats, out: NDArray[Any]
) -> bool:
    """Tries the kernel that writes straight into `out`, and returns whether it could be used.

    That needs long contiguous rows along the axes after `axis`.
    """
    split, size = out.ndim, 1
    while split > axis + 1 and size < _LONG_ROW:
        if out.shape[split - 1] > 1 and out.strides[split - 1] != size * out.itemsize:
            break
        split -= 1
        size *= out.shape[split]
    is_usable = size >= _SHORTEST_VECTOR and out.dtype != np.float16
    if not (
        found := is_usable and flat_rows(out.view(np.uint8) if out.dtype == bool else out, split)
    ):
        return False
    flat, starts = found
    outer = math.prod(out.shape[:axis])
    types: Any = (
        ("float64", 4, "C", False),
        _ROWS,
        _WEIGHTS,
        (flat.dtype.name, 1, "C", True),
        _STARTS,
        ("float64", 1, "C", True),
    )
    kernel = compiled(_row_kernel(*limits_of(out.dtype)), *types)
    kernel(
        block.reshape(outer, block.shape[axis], -1, size),
        rows,
        weights,
        flat,
        starts.reshape(outer, len(rows), -1),
        np.empty(size),
    )
    return True


def convert(values: Floats, out: NDArray[Any], compiles: bool) -> None:
    """Does what `store` does for contiguous `values`, with a kernel where that is faster."""
    one = np.zeros((1, 1), np.int64), np.ones((1, 1))
    if not compiles or out.dtype.kind == "f":
        store(values, out)
    elif not _combined_as_rows(values[None], 0, *one, out[None]):
        rounded = np.empty(out.shape, out.dtype)
        if not _combined_as_rows(values[None], 0, *one, rounded[None]):
            store(values, rounded)
        out[...] = rounded
