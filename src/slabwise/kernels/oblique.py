"""Samples a 3D block on a grid that is turned or sheared against it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.jit import compiled

Floats = NDArray[np.float64]

_MATRIX = ("float64", 2, "C", False)
_POSITIONS = ("float64", 1, "C", False)


def _locate(matrix: Any, limits: Any, first: Any, second: Any, third: Any, out: Any) -> None:
    """Each voxel's three coordinates, clamped, and NaN in the first where it is outside."""
    for i in range(len(first)):
        for j in range(len(second)):
            for axis in (2, 1, 0):
                row, step = out[axis, i * len(second) + j], matrix[axis, 2]
                start = matrix[axis, 3] + matrix[axis, 0] * first[i] + matrix[axis, 1] * second[j]
                low, high = limits[axis, 0], limits[axis, 1]
                for k in range(len(third)):
                    row[k] = min(max(start + step * third[k], low), high)
            row = out[0, i * len(second) + j]
            for axis in range(3):
                step = matrix[axis, 2]
                start = matrix[axis, 3] + matrix[axis, 0] * first[i] + matrix[axis, 1] * second[j]
                low, high = limits[axis, 2], limits[axis, 3]
                if low > -np.inf:
                    for k in range(len(third)):
                        at = start + step * third[k]
                        row[k] = row[k] if low <= at <= high else np.nan


def locate(matrix: Floats, limits: Floats, positions: list[Floats]) -> Floats:
    """The coordinates of a grid's voxels, in three rows.

    Per axis, `limits` has the range to clamp to, and the range beyond which a voxel is outside.
    """
    out = np.empty((3, len(positions[0]) * len(positions[1]), len(positions[2])))
    types = (_MATRIX, _MATRIX, *[_POSITIONS] * 3, ("float64", 3, "C", True))
    compiled(_locate, *types)(matrix, limits, *positions, out)
    return out.reshape(3, -1)


def _nearest(block: Any, corner: Any, at: Any, outside: Any, out: Any) -> None:
    rows, columns, flat = block.shape[1], block.shape[2], block.reshape(-1)
    base = (corner[0] * rows + corner[1]) * columns + corner[2]
    for n in range(len(out)):
        if at[0, n] != at[0, n]:
            out[n] = outside[0]
        else:
            z, y = np.floor(at[0, n] + 0.5), np.floor(at[1, n] + 0.5)
            index = (np.int64(z) * rows + np.int64(y)) * columns + np.int64(
                np.floor(at[2, n] + 0.5)
            )
            out[n] = flat[np.uint64(index - base)]


def _linear(block: Any, corner: Any, at: Any, outside: float, out: Any) -> None:
    rows, columns, flat = block.shape[1], block.shape[2], block.reshape(-1)
    base = (corner[0] * rows + corner[1]) * columns + corner[2]
    one, down, deep = np.uint64(1), np.uint64(columns), np.uint64(rows * columns)
    for n in range(len(out)):
        if at[0, n] != at[0, n]:
            out[n] = outside
            continue
        z, y, x = np.floor(at[0, n]), np.floor(at[1, n]), np.floor(at[2, n])
        u, v, w = at[0, n] - z, at[1, n] - y, at[2, n] - x
        a = np.uint64((np.int64(z) * rows + np.int64(y)) * columns + np.int64(x) - base)
        b, c, d = a + down, a + deep, a + deep + down
        near = (1 - v) * ((1 - w) * flat[a] + w * flat[a + one])
        near += v * ((1 - w) * flat[b] + w * flat[b + one])
        far = (1 - v) * ((1 - w) * flat[c] + w * flat[c + one])
        far += v * ((1 - w) * flat[d] + w * flat[d + one])
        out[n] = (1 - u) * near + u * far


def _spline(block: Any, corner: Any, at: Any, outside: float, polynomials: Any, out: Any) -> None:
    taps = len(polynomials)
    weights, firsts = np.empty((3, taps)), np.empty(3, np.int64)
    for n in range(len(out)):
        if at[0, n] != at[0, n]:
            out[n] = outside
            continue
        for axis in range(3):
            shifted = at[axis, n] + 0.5 * (taps % 2)
            below = np.floor(shifted)
            firsts[axis] = np.int64(below) - (taps - 1) // 2 - corner[axis]
            for k in range(taps):
                weight = polynomials[k, 0]
                for power in range(1, taps):
                    weight = weight * (shifted - below) + polynomials[k, power]
                weights[axis, k] = weight
        total = 0.0
        for i in range(taps):
            plane = 0.0
            for j in range(taps):
                z, y, line = np.uint64(firsts[0] + i), np.uint64(firsts[1] + j), 0.0
                for k in range(taps):
                    line += weights[2, k] * block[z, y, np.uint64(firsts[2] + k)]
                plane += weights[1, j] * line
            total += weights[0, i] * plane
        out[n] = total


def sample(
    block: NDArray[Any], corner: Any, at: Floats, outside: NDArray[Any], polynomials: Floats
) -> NDArray[Any]:
    """The values at `at` of a contiguous block whose first voxel is at `corner`.

    `polynomials` give each neighbour's weight. With one neighbour the block's dtype stays, and
    otherwise the result is float64. The block must hold every neighbour; nothing checks that.
    """
    types: list[Any] = [("int64", 1, "C", False), _MATRIX]
    if len(polynomials) == 1:
        bits = f"uint{8 * block.itemsize}"
        out = np.empty(at.shape[1], block.dtype)
        kernel = compiled(
            _nearest, (bits, 3, "C", False), *types, (bits, 1, "C", False), (bits, 1, "C", True)
        )
        kernel(block.view(bits), corner, at, outside.reshape(1).view(bits), out.view(bits))
        return out
    out, result = np.empty(at.shape[1]), ("float64", 1, "C", True)
    types = [(block.dtype.name, 3, "C", False), *types, "float64"]
    if len(polynomials) == 2:
        compiled(_linear, *types, result)(block, corner, at, float(outside), out)
    else:
        compiled(_spline, *types, _MATRIX, result)(
            block, corner, at, float(outside), polynomials, out
        )
    return out
