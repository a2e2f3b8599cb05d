"""A weighted sum of shifted copies of a flat array, with the terms added in SciPy's order."""

from __future__ import annotations

from typing import Any

import numpy as np

from slabwise.kernels.cpu.filters.windows import Flat
from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.lanes import LANES, load_lanes, store_lanes, zero_lanes


def _weigh(line: Any, offsets: Any, weights: Any, out: Any) -> None:
    source, target, count = np.int64(line.ctypes.data), np.int64(out.ctypes.data), len(out)
    for block in range(0, count, LANES):
        # The last lanes overlap those before them, so that none reaches beyond the end.
        start = min(block, count - LANES)
        sums = zero_lanes()
        for k in range(len(offsets)):
            sums = sums + load_lanes(source + 8 * (start + offsets[k])) * weights[k]
        store_lanes(target + 8 * start, sums)


def weigh(line: Flat, offsets: Flat, weights: Flat, out: Flat, compiles: bool) -> None:
    """`out[i]` becomes the sum of `weights * line[i + offsets]`, in float64."""
    if compiles and len(out) >= LANES:
        floats = ("float64", 1, "C", False)
        kernel = compiled(_weigh, floats, ("int64", 1, "C", False), floats, (*floats[:3], True))
        kernel(line, offsets, weights, out)
        return
    out[...], term = 0, np.empty_like(out)
    for offset, weight in zip(offsets, weights):
        out += np.multiply(line[offset : offset + len(out)], weight, out=term)
