"""Sliding windows over a flat array, in which neighbours along an axis lie `step` apart.

A result is valid wherever its window fits. It is the same sum, in the same order, wherever the
array begins, so every region gives the same bits.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Flat = NDArray[Any]


def correlate(line: Flat, step: int, weights: Flat, sign: float, out: Flat) -> None:
    """With a kernel that is even, or for `sign` -1 odd, in SciPy's order of terms.

    `weights` go from the centre backwards. All is float64.
    """
    radius, pair = len(weights) - 1, np.empty_like(out)
    np.multiply(line[radius * step :][: len(out)], weights[0], out=out)
    for k in range(radius, 0, -1):
        before, after = (line[place * step :][: len(out)] for place in (radius - k, radius + k))
        (np.add if sign > 0 else np.subtract)(before, after, out=pair)
        pair *= weights[k]
        out += pair


def widen_extremes(line: Flat, step: int, size: int, wanted: int, pick: np.ufunc) -> Flat:
    """From the extremes of windows of `size` to those of `wanted`, by doubling."""
    while size < wanted:
        shift = min(size, wanted - size)
        line, size = pick(line[: -shift * step], line[shift * step :]), size + shift
    return line


def sums(line: Flat, step: int, size: int) -> Flat:
    """Of windows of `size`, put together from those of powers of two."""
    length, total, done = len(line) - (size - 1) * step, None, 0
    for bit in range(size.bit_length()):
        if bit:
            line = line[: -(step << bit - 1)] + line[step << bit - 1 :]
        if size >> bit & 1:
            part, done = line[done * step :][:length], done + (1 << bit)
            total = part if total is None else total + part
    assert total is not None
    return total


def laid_out(flat: Flat, shape: tuple[int, ...], tile: Flat) -> Flat:
    """The first `shape` values of a flat result whose positions are those of a contiguous tile."""
    strides = [math.prod(tile.shape[i + 1 :]) * flat.itemsize for i in range(tile.ndim)]
    return np.ndarray(shape, flat.dtype, flat, strides=strides)
