"""Samples a 3D block on a grid that is turned or sheared against it."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.lines import store
from slabwise.kernels.cpu.moving import limits_of

Floats = NDArray[np.float64]

_MATRIX = ("float64", 2, "C", False)
_CORNER = ("int64", 1, "C", False)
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
    rows, columns, flat = block.shape[1], block.shape[2], block.flat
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


def _linear(
    block: Any,
    corner: Any,
    matrix: Any,
    limits: Any,
    first: Any,
    second: Any,
    third: Any,
    ends: Any,
    out: Any,
    work: Any,
    near: Any,
    is_inside: Any,
) -> None:
    """Locates, interpolates and stores a row at a time, since order 1 does little else."""
    rows, columns, flat, size = block.shape[1], block.shape[2], block.flat, len(third)
    one, down, deep = np.uint64(1), np.uint64(columns), np.uint64(rows * columns)
    outside, half, lowest, highest = ends[0], ends[1], ends[2], ends[3]
    firsts, values, parts = work[0], work[1], work[2:]
    for i in range(len(first)):
        for j in range(len(second)):
            for n in range(size):
                firsts[n], is_inside[n] = 0, True
            for axis in range(3):
                start = matrix[axis, 3] + matrix[axis, 0] * first[i] + matrix[axis, 1] * second[j]
                step, part, length = matrix[axis, 2], parts[axis], block.shape[axis]
                low, high, least, most = (
                    limits[axis, 0],
                    limits[axis, 1],
                    limits[axis, 2],
                    limits[axis, 3],
                )
                offset = corner[axis]
                for n in range(size):
                    at = start + step * third[n]
                    is_inside[n] &= (least <= at) & (at <= most)
                    at = at if at > low else low
                    at = at if at < high else high
                    part[n] = at - np.floor(at)
                    firsts[n] = firsts[n] * length + (np.floor(at) - offset)
            # Only this loop, which fetches the neighbours, cannot use vectors.
            for n in range(size):
                a = np.uint64(np.int64(firsts[n]))
                b, c, d = a + down, a + deep, a + deep + down
                near[0, n], near[1, n], near[2, n] = flat[a], flat[a + one], flat[b]
                near[3, n], near[4, n], near[5, n] = flat[b + one], flat[c], flat[c + one]
                near[6, n], near[7, n] = flat[d], flat[d + one]
            for n in range(size):
                u, v, w = parts[0, n], parts[1, n], parts[2, n]
                front = (1 - v) * ((1 - w) * near[0, n] + w * near[1, n])
                front += v * ((1 - w) * near[2, n] + w * near[3, n])
                back = (1 - v) * ((1 - w) * near[4, n] + w * near[5, n])
                back += v * ((1 - w) * near[6, n] + w * near[7, n])
                values[n] = (1 - u) * front + u * back if is_inside[n] else outside
            if highest < np.inf:
                for n in range(size):
                    value = values[n]
                    value = value + np.copysign(half, value) if value == value else 0.0
                    value = value if value > lowest else lowest
                    values[n] = value if value < highest else highest
            place = out[i, j]
            for n in range(size):
                place[n] = values[n]


def sample_linearly(
    block: NDArray[Any],
    corner: Any,
    matrix: Floats,
    limits: Floats,
    positions: list[Floats],
    outside: float,
    out: NDArray[Any],
) -> None:
    """Does the work of `locate`, `sample` and `lines.store` in one kernel, for order 1."""
    place: Any = (
        out.view(np.uint8)
        if out.dtype == bool
        else np.empty(out.shape)
        if out.dtype == np.float16
        else out
    )
    types: Any = (
        *((block.dtype.name, 3, "C", False), _CORNER, _MATRIX, _MATRIX),
        *(*[_POSITIONS] * 4, (place.dtype.name, 3, "A", True)),
        *(("float64", 2, "C", True), (block.dtype.name, 2, "C", True), ("bool", 1, "C", True)),
    )
    ends = np.array([outside, *limits_of(out.dtype)])
    size = len(positions[2])
    work = np.empty((5, size)), np.empty((8, size), block.dtype), np.empty(size, bool)
    compiled(_linear, *types)(block, corner, matrix, limits, *positions, ends, place, *work)
    if out.dtype == np.float16:
        store(place, out)


def _spline(
    block: Any,
    corner: Any,
    at: Any,
    outside: float,
    polynomials: Any,
    out: Any,
    weights: Any,
    firsts: Any,
) -> None:
    taps = len(polynomials)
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
    otherwise both are float64. The block must hold every neighbour; nothing checks that.
    """
    types: list[Any] = [_CORNER, _MATRIX]
    if len(polynomials) == 1:
        bits = f"uint{8 * block.itemsize}"
        out = np.empty(at.shape[1], block.dtype)
        kernel = compiled(
            _nearest, (bits, 3, "C", False), *types, (bits, 1, "C", False), (bits, 1, "C", True)
        )
        kernel(block.view(bits), corner, at, outside.reshape(1).view(bits), out.view(bits))
        return out
    out = np.empty(at.shape[1])
    types = [("float64", 3, "C", False), *types, "float64", _MATRIX, ("float64", 1, "C", True)]
    types += [("float64", 2, "C", True), ("int64", 1, "C", True)]
    work = np.empty((3, len(polynomials))), np.empty(3, np.int64)
    compiled(_spline, *types)(block, corner, at, float(outside), polynomials, out, *work)
    return out
