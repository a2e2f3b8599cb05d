"""Weighted sums along one axis of a contiguous float64 block.

Each exists as a compiled loop and in NumPy, for jobs too small to start the compiler for. Both
add the same terms in the same order, and so give the same bits.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.jit import compiled

Floats = NDArray[np.float64]

_BLOCK = ("float64", 3, "C", False)
_ROWS = ("int64", 2, "C", False)
_WEIGHTS = ("float64", 2, "C", False)
_SHORTEST_VECTOR = 8


def _as_block(values: NDArray[Any], axis: int) -> NDArray[Any]:
    return values.reshape(math.prod(values.shape[:axis]), values.shape[axis], -1)


def limits_of(dtype: np.dtype[Any]) -> tuple[float, float, float]:
    """What is added away from zero before truncating, and the range to saturate at."""
    if dtype.kind == "f":
        return 0.0, -math.inf, math.inf
    if dtype.kind == "b":
        return 0.0, 0.0, 1.0
    limits = np.iinfo(dtype)
    # The largest 64-bit integers are no floats, and converting the next one up is undefined.
    return 0.5, float(limits.min), float(np.nextafter(float(limits.max) + 1, 0))


def store(values: Floats, out: NDArray[Any]) -> None:
    """Rounds halves away from zero and saturates, as SciPy does. NaN becomes 0 in an integer."""
    if out.dtype.kind != "f":
        half, low, high = limits_of(out.dtype)
        values = np.clip(values + np.copysign(half, values), low, high)
        values = np.trunc(np.nan_to_num(values, copy=False))
    with np.errstate(over="ignore"):
        np.copyto(out, values, casting="unsafe")


def _combine_rows(
    block: Any, rows: Any, weights: Any, out: Any, half: float, low: float, high: float
) -> None:
    size, taps = block.shape[2], rows.shape[1]
    total = np.empty(size)
    for outer in range(block.shape[0]):
        source = block[outer]
        for i in range(rows.shape[0]):
            r, w, place = rows[i], weights[i], out[outer, i]
            if taps >= 4:
                a, b, c, d = source[r[0]], source[r[1]], source[r[2]], source[r[3]]
                wa, wb, wc, wd, done = w[0], w[1], w[2], w[3], 4
                for j in range(size):
                    total[j] = wa * a[j] + wb * b[j] + wc * c[j] + wd * d[j]
            elif taps >= 2:
                a, b, wa, wb, done = source[r[0]], source[r[1]], w[0], w[1], 2
                for j in range(size):
                    total[j] = wa * a[j] + wb * b[j]
            else:
                a, wa, done = source[r[0]], w[0], 1
                for j in range(size):
                    total[j] = wa * a[j]
            while done + 4 <= taps:
                a, b = source[r[done]], source[r[done + 1]]
                c, d = source[r[done + 2]], source[r[done + 3]]
                wa, wb, wc, wd = w[done], w[done + 1], w[done + 2], w[done + 3]
                for j in range(size):
                    total[j] = total[j] + wa * a[j] + wb * b[j] + wc * c[j] + wd * d[j]
                done += 4
            for k in range(done, taps):
                a, wa = source[r[k]], w[k]
                for j in range(size):
                    total[j] += wa * a[j]
            if high == np.inf:
                for j in range(size):
                    place[j] = total[j]
            elif high < 2.0**31:
                # Processors convert to 32 bits in vectors, and most to 64 bits only one by one.
                for j in range(size):
                    value = total[j]
                    value = value + half if value > 0 else value - half if value < 0 else 0.0
                    value = value if value > low else low
                    place[j] = np.int32(value if value < high else high)
            else:
                for j in range(size):
                    value = total[j]
                    value = value + half if value > 0 else value - half if value < 0 else 0.0
                    place[j] = min(max(value, low), high)


def _combine_values(block: Any, rows: Any, weights: Any, out: Any) -> None:
    """For the last axis, where the terms of a sum lie side by side."""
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

    `out` is contiguous, and of any real dtype.
    """
    block, out = _as_block(block, axis), _as_block(out, axis)
    if not compiles:
        with np.errstate(invalid="ignore", over="ignore"):
            total = block[:, rows[:, 0]] * weights[:, :1]
            for k in range(1, rows.shape[1]):
                total += block[:, rows[:, k]] * weights[:, k, None]
        store(total, out)
    elif block.shape[2] >= _SHORTEST_VECTOR and out.dtype != np.float16:
        place = out.view(np.uint8) if out.dtype == bool else out
        types: Any = (_BLOCK, _ROWS, _WEIGHTS, (place.dtype.name, 3, "C", True), *["float64"] * 3)
        compiled(_combine_rows, *types)(block, rows, weights, place, *limits_of(out.dtype))
    else:
        total = out if out.dtype == np.float64 else np.empty(out.shape)
        types = (_BLOCK, ("uint64", 2, "C", False), _WEIGHTS, ("float64", 3, "C", True))
        # Unsigned, so that no code is made for negative indices.
        compiled(_combine_values, *types)(block, rows.view(np.uint64), weights, total)
        if total is not out:
            convert(total, out, compiles)


def convert(values: Floats, out: NDArray[Any], compiles: bool) -> None:
    """`store`, for contiguous arrays."""
    if compiles and out.dtype.kind != "f" and out.size >= _SHORTEST_VECTOR:
        one = np.zeros((1, 1), np.int64), np.ones((1, 1))
        combine(values.reshape(1, -1), 0, *one, out.reshape(1, -1), compiles)
    else:
        store(values, out)


def _slide(block: Any, step: int, half_kernel: Any, out: Any) -> None:
    radius = len(half_kernel) - 1
    for outer in range(block.shape[0]):
        line = block[outer]
        # In pieces that stay in the first-level cache while all terms are added to them.
        for start in range(0, out.shape[1], 1024):
            place = out[outer, start : start + 1024]
            middle, size = start + radius * step, len(place)
            centre, weight, k = line[middle:], half_kernel[0], 1
            for j in range(size):
                place[j] = weight * centre[j]
            while k + 2 <= radius:
                a, b = line[middle - k * step :], line[middle + k * step :]
                c, d = line[middle - (k + 1) * step :], line[middle + (k + 1) * step :]
                e, f = line[middle - (k + 2) * step :], line[middle + (k + 2) * step :]
                u, v, w = half_kernel[k], half_kernel[k + 1], half_kernel[k + 2]
                for j in range(size):
                    place[j] = place[j] + u * (a[j] + b[j]) + v * (c[j] + d[j]) + w * (e[j] + f[j])
                k += 3
            while k <= radius:
                a, b, u = line[middle - k * step :], line[middle + k * step :], half_kernel[k]
                for j in range(size):
                    place[j] += u * (a[j] + b[j])
                k += 1


def slide(block: Floats, axis: int, kernel: Floats, out: Floats, compiles: bool) -> None:
    """Correlates with a symmetric kernel along `axis`, wherever it fits. `out` is contiguous."""
    radius, step = len(kernel) // 2, math.prod(block.shape[axis + 1 :])
    outer = math.prod(block.shape[:axis])
    block, out = block.reshape(outer, -1), out.reshape(outer, -1)
    if compiles:
        types: Any = (_WEIGHTS, "int64", ("float64", 1, "C", False), ("float64", 2, "C", True))
        compiled(_slide, *types)(block, step, kernel[radius:], out)
        return

    def shifted(k: int) -> Floats:
        return block[:, (radius + k) * step :][:, : out.shape[1]]

    with np.errstate(invalid="ignore", over="ignore"):
        np.multiply(shifted(0), kernel[radius], out=out)
        for k in range(1, radius + 1):
            out += kernel[radius + k] * (shifted(-k) + shifted(k))
