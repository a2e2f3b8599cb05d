"""Otsu's threshold."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.statistics.accumulators import EXTREMES, count_values, counter_bytes
from slabwise.array.statistics.counting import fits_counters, histogram_of
from slabwise.array.statistics.frames import Procedure, run_per_frame
from slabwise.array.statistics.percentiles import frame_axes
from slabwise.array.wrapping import to_expression
from slabwise.graph.node import Values

_GUESSED_STATE_BYTES = 2**14


@explaining_keywords
def threshold_otsu(a: Any, nbins: int = 256, *, per: Any = None) -> Any:
    """The threshold that best splits the values in two, as scikit-image finds it, computed now.

    Values above it are foreground. Integers get a bin each, and floats `nbins` bins. With
    `per="t"` each frame gets its own, in an array that broadcasts against `a`.

    >>> import slabwise as sw
    >>> int(sw.threshold_otsu([1, 2, 2, 3, 10, 11, 12]))
    3
    """
    array = to_expression(a)
    dtype, axes = array.dtype, frame_axes(array, per)
    if dtype.kind not in "iuf":
        raise TypeError(f"a threshold needs real numbers, not {dtype}")
    if not math.prod(array.shape[axis] for axis in axes):
        raise ValueError(f"an empty array has no threshold; the shape is {array.shape}")
    if dtype.kind == "f" and nbins < 2:
        raise ValueError(f"a threshold needs at least 2 bins, not {nbins}")
    uses_counters = fits_counters(dtype)

    def start() -> Procedure:
        if dtype.kind != "f":
            values, counts = yield from count_values(dtype, array.node.size, uses_counters)
            if len(values) == 1:
                return values[0]
            return _best_split(counts, values if dtype == np.uint64 else values.astype(int))
        low, high = yield EXTREMES
        if not (np.isfinite(low) and np.isfinite(high)):
            raise ValueError("a threshold needs finite values; replace others with np.nan_to_num")
        if low == high:
            return low
        counts, edges = yield from histogram_of(dtype, array.node.size, nbins, (low, high))
        return _best_split(counts, (edges[:-1] + edges[1:]) / 2)

    state_bytes = counter_bytes(dtype) if uses_counters else _GUESSED_STATE_BYTES
    found = run_per_frame([array.node], axes, start, state_bytes, "threshold")
    return found.item() if per is None else np.reshape(list(found.flat), found.shape)


def _best_split(counts: Values, levels: Values) -> Any:
    """The last level below the split that maximises the variance between the two classes."""
    # scikit-image counts in float32, and near a tie only the same rounding gives the same split.
    weights = counts.astype(np.float32)
    masses = weights * levels

    def from_below(values: Values) -> Values:
        return np.cumsum(values)[:-1]

    def from_above(values: Values) -> Values:
        return from_below(values[::-1])[::-1]

    gaps = from_below(masses) / from_below(weights) - from_above(masses) / from_above(weights)
    return levels[np.argmax(from_below(weights) * from_above(weights) * gaps**2)]
