"""Sliding windows over a flat array, in which neighbours along an axis lie `step` apart.

A result is valid wherever its window fits. It is the same sum, in the same order, wherever the
array begins, so every region gives the same bits.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.jit import compiled

Flat = NDArray[Any]


def _correlate(line: Any, step: int, weights: Any, sign: float, out: Any) -> None:
    radius = len(weights) - 1
    # In pieces that stay in the first-level cache while all terms are added to them.
    for start in range(0, len(out), 512):
        place = out[start : start + 512]
        middle, size, k = start + radius * step, len(place), radius
        centre, weight = line[middle:], weights[0]
        for j in range(size):
            place[j] = centre[j] * weight
        while sign > 0 and k >= 4:
            a, b = line[middle - k * step :], line[middle + k * step :]
            c, d = line[middle - (k - 1) * step :], line[middle + (k - 1) * step :]
            e, f = line[middle - (k - 2) * step :], line[middle + (k - 2) * step :]
            g, h = line[middle - (k - 3) * step :], line[middle + (k - 3) * step :]
            t, u, v, w = weights[k], weights[k - 1], weights[k - 2], weights[k - 3]
            for j in range(size):
                total = place[j] + (a[j] + b[j]) * t + (c[j] + d[j]) * u
                place[j] = total + (e[j] + f[j]) * v + (g[j] + h[j]) * w
            k -= 4
        while k >= 1:
            a, b, t = line[middle - k * step :], line[middle + k * step :], weights[k]
            for j in range(size):
                place[j] += (a[j] + sign * b[j]) * t
            k -= 1


def correlate(line: Flat, step: int, weights: Flat, sign: float, out: Flat, compiles: bool) -> None:
    """With a kernel that is even, or for `sign` -1 odd, in SciPy's order of terms.

    `weights` go from the centre backwards. All is float64.
    """
    if compiles:
        flat = ("float64", 1, "C", False)
        kernel = compiled(_correlate, flat, "int64", flat, "float64", ("float64", 1, "C", True))
        kernel(line, step, weights, sign, out)
        return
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
