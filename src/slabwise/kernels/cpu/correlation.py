"""A weighted sum of shifted copies of a flat array, with the terms added in SciPy's order."""

from __future__ import annotations

from typing import Any

import numpy as np

from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.windows import Flat

_BLOCK = 1024
"""This many sums stay in the processor's first cache while all the terms are added to them."""


def _weigh(line: Any, offsets: Any, weights: Any, out: Any) -> None:
    in_fours = len(offsets) // 4 * 4
    for start in range(0, len(out), _BLOCK):
        sums, rest = out[start : start + _BLOCK], line[start:]
        for i in range(len(sums)):
            sums[i] = 0
        for k in range(0, in_fours, 4):
            a, b = rest[offsets[k] :], rest[offsets[k + 1] :]
            c, d = rest[offsets[k + 2] :], rest[offsets[k + 3] :]
            s, t, u, v = weights[k], weights[k + 1], weights[k + 2], weights[k + 3]
            for i in range(len(sums)):
                sums[i] = sums[i] + s * a[i] + t * b[i] + u * c[i] + v * d[i]
        for k in range(in_fours, len(offsets)):
            a, s = rest[offsets[k] :], weights[k]
            for i in range(len(sums)):
                sums[i] += s * a[i]


def weigh(line: Flat, offsets: Flat, weights: Flat, out: Flat, compiles: bool) -> None:
    """`out[i]` becomes the sum of `weights * line[i + offsets]`, in float64."""
    if compiles:
        floats = ("float64", 1, "C", False)
        kernel = compiled(_weigh, floats, ("int64", 1, "C", False), floats, (*floats[:3], True))
        kernel(line, offsets, weights, out)
        return
    out[...], term = 0, np.empty_like(out)
    for offset, weight in zip(offsets, weights):
        out += np.multiply(line[offset : offset + len(out)], weight, out=term)
