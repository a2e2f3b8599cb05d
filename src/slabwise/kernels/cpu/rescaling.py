"""Scales, shifts and clips values in place, and sums them up in the same pass."""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.jit import on_arrays
from slabwise.kernels.cpu.lanes import use_wide_vectors

_COLUMNS = 256


class Summary(NamedTuple):
    """The statistics of the values after `rescale`, which spare the next step a pass."""

    mean: float
    std: float
    low: float
    high: float


def _rescale(settings: Any, values: Any, sums: Any, ends: Any) -> None:
    """Each of some columns has its own totals, so that the loops can use vectors."""
    use_wide_vectors()
    before, factor, after, low, high = (
        settings[0],
        settings[1],
        settings[2],
        settings[3],
        settings[4],
    )
    first = min(max((values[0] + before) * factor + after, low), high)
    totals, squares, lows, highs = sums[0], sums[1], ends[0], ends[1]
    for start in range(0, len(values), _COLUMNS):
        row = values[start : start + _COLUMNS]
        count = np.uint64(len(row))
        for j in range(count):
            value = (row[j] + before) * factor + after
            value = value if value > low else low
            row[j] = value if value < high else high
        for j in range(count):
            value, least, most = row[j], lows[j], highs[j]
            lows[j], highs[j] = min(least, value), max(most, value)
        for j in range(count):
            distance = np.float64(row[j] - first)
            totals[j], squares[j] = totals[j] + distance, squares[j] + distance * distance


def rescale(
    values: NDArray[Any],
    before: float = 0,
    factor: float = 1,
    after: float = 0,
    limits: tuple[float, float] = (-math.inf, math.inf),
) -> Summary:
    """Replaces contiguous floats by `(values + before) * factor + after`, clipped to `limits`."""
    flat, sums = values.reshape(-1), np.zeros((2, _COLUMNS))
    ends = np.repeat(np.array([[np.inf], [-np.inf]], flat.dtype), _COLUMNS, axis=1)
    on_arrays(
        _rescale, [np.array([before, factor, after, *limits], flat.dtype)], [flat, sums, ends]
    )
    distance, square = (sums.sum(axis=1) / flat.size).tolist()
    std = math.sqrt(max(square - distance * distance, 0))
    return Summary(float(flat[0]) + distance, std, float(ends[0].min()), float(ends[1].max()))
