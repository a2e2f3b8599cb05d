"""Sliding windows in NumPy, over a flat array whose neighbours along an axis lie `step` apart.

A result is valid wherever its window fits. Its terms are added in the same order wherever the array
begins, so it does not depend on how the image is cut into regions.
"""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import NDArray

Flat = NDArray[Any]
_SHORT_RESULT = 256
_TERMS_AT_ONCE = 2**13


def correlate(line: Flat, step: int, weights: Flat, sign: float, out: Flat) -> None:
    """Correlates float64 values with symmetric weights, or antisymmetric ones if `sign` is -1.

    `weights` start at the centre and go backwards. The terms are added in SciPy's order.
    """
    radius, pair = len(weights) - 1, np.empty_like(out)
    np.multiply(line[radius * step :][: len(out)], weights[0], out=out)
    if 0 < len(out) <= _SHORT_RESULT < radius:
        _add_terms_in_bulk(line, step, weights, sign, out)
        return
    for k in range(radius, 0, -1):
        before, after = (line[place * step :][: len(out)] for place in (radius - k, radius + k))
        (np.add if sign > 0 else np.subtract)(before, after, out=pair)
        pair *= weights[k]
        out += pair


def _add_terms_in_bulk(line: Flat, step: int, weights: Flat, sign: float, out: Flat) -> None:
    """For a kernel that is far longer than the result, where a call per term would take minutes."""
    radius, count = len(weights) - 1, _TERMS_AT_ONCE // len(out)
    shifted = np.lib.stride_tricks.sliding_window_view(line, len(out))[::step]
    befores, afters, factors = shifted[:radius], shifted[2 * radius : radius : -1], weights[:0:-1]
    for start in range(0, radius, count):
        part = slice(start, start + count)
        terms = (np.add if sign > 0 else np.subtract)(befores[part], afters[part])
        terms *= factors[part, None]
        terms[0] += out
        # Unlike a sum, this adds strictly in order.
        out[...] = np.add.accumulate(terms, out=terms)[-1]


def correlate_unpaired(line: Flat, step: int, weights: Flat, out: Flat) -> None:
    """Correlates float64 values with any weights. As in SciPy, the last term is added first."""
    last, term = len(weights) - 1, np.empty_like(out)
    np.multiply(line[last * step :][: len(out)], weights[last], out=out)
    for k in range(last):
        out += np.multiply(line[k * step :][: len(out)], weights[k], out=term)


def widen_extremes(line: Flat, step: int, size: int, wanted: int, pick: np.ufunc) -> Flat:
    """Turns the minima or maxima of windows of `size` into those of `wanted`, by doubling."""
    while size < wanted:
        shift = min(size, wanted - size)
        line, size = pick(line[: -shift * step], line[shift * step :]), size + shift
    return line


def sums(line: Flat, step: int, size: int) -> Flat:
    """The sum of each window of `size`, put together from windows whose sizes are powers of two."""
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
    """Views a flat result in `shape`, with the strides of the tile that it was computed from."""
    strides = [math.prod(tile.shape[i + 1 :]) * flat.itemsize for i in range(tile.ndim)]
    return np.ndarray(shape, flat.dtype, flat, strides=strides)
