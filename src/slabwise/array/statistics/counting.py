"""Histograms and counts of values. They are computed at once, and equal NumPy's."""

from __future__ import annotations

import operator
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from slabwise.array.elementwise import astype
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.statistics.accumulators import EXTREMES, count_values, counter_bytes, is_narrow
from slabwise.array.statistics.frames import Accumulator, Procedure, run_per_frame, state_room_bytes
from slabwise.array.wrapping import to_expression
from slabwise.engine.computing import check_fit
from slabwise.graph.node import Values

MAX_BINS = 2**26


def fits_counters(dtype: np.dtype[Any]) -> bool:
    return is_narrow(dtype) and counter_bytes(dtype) <= state_room_bytes()


def _over_all(
    arrays: Sequence[Expression], start: Callable[[], Procedure], state_bytes: int, label: str
) -> Any:
    axes = tuple(range(arrays[0].ndim))
    return run_per_frame([a.node for a in arrays], axes, start, state_bytes, label).item()


def _with_weights(array: Expression, weights: Any) -> list[Expression]:
    if weights is None:
        return [array]
    weighting = to_expression(weights)
    if weighting.shape != array.shape:
        raise ValueError(f"the weights have shape {weighting.shape}, and the values {array.shape}")
    return [array, weighting]


def _empty(arrays: Sequence[Expression]) -> list[Any]:
    return [*(np.empty(0, array.dtype) for array in arrays), None][:2]


def histogram_of(
    dtype: np.dtype[Any], size: int, bins: Any, limits: Any, is_weighted: bool = False
) -> Procedure:
    """Returns counts and edges. NumPy itself bins every value, so each lands where it would."""
    if fits_counters(dtype) and not is_weighted:
        values, counts = yield from count_values(dtype, size)
        return np.histogram(values, bins, limits, weights=counts)
    if limits is None and np.ndim(bins) == 0:
        extremes = yield Accumulator(
            lambda values, *_: EXTREMES.part(values), EXTREMES.merge, False
        )
        if dtype.kind == "f" and not np.isfinite(extremes).all():
            raise ValueError(
                f"autodetected range of {extremes.tolist()} is not finite; give a range"
            )
        limits = tuple(extremes)
    edges = np.histogram_bin_edges(np.empty(0, dtype), bins, limits)

    def part(values: Values, weights: Values | None = None) -> Values:
        return np.histogram(values, bins, limits, weights=weights)[0]

    return (yield Accumulator(part, operator.iadd)), edges


@explaining_keywords
def histogram(
    a: Any, bins: Any = 10, range: Any = None, density: bool | None = None, weights: Any = None
) -> tuple[Values, Values]:
    """`np.histogram` of the whole array, computed now in bounded memory: counts and edges.

    `bins` is a number or the edges. It takes one pass, or two if the range of floats or wide
    integers has to be found first.

    >>> import slabwise as sw
    >>> sw.histogram([1, 2, 2, 5], 2)
    (array([3, 1]), array([1., 3., 5.]))
    """
    array = to_expression(a)
    if isinstance(bins, str):
        raise TypeError(f"bins={bins!r} is not supported; give a number of bins, or their edges")
    count = operator.index(bins) if np.ndim(bins) == 0 else len(bins)
    if count > MAX_BINS:
        raise ValueError(f"{count:,} bins are more than the limit of {MAX_BINS:,}")
    if array.dtype == bool:
        array = astype(array, np.uint8)
    arrays = _with_weights(array, weights)
    no_values, no_weights = _empty(arrays)
    # This also checks the arguments before anything is read.
    counts, edges = np.histogram(no_values, bins, range, weights=no_weights)
    if array.node.size:
        counts, edges = _over_all(
            arrays,
            lambda: histogram_of(array.dtype, array.node.size, bins, range, weights is not None),
            max(16 * count, counter_bytes(array.dtype) if fits_counters(array.dtype) else 0),
            "histogram",
        )
    return (counts / np.diff(edges).astype(float) / counts.sum() if density else counts), edges


def unique(
    ar: Any,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
) -> Any:
    array = to_expression(ar)
    if return_index or return_inverse or axis is not None:
        raise TypeError("np.unique on a slabwise array gives only the values and their counts")
    values, counts = np.unique(np.empty(0, array.dtype), return_counts=True)
    if array.node.size:
        uses_counters = fits_counters(array.dtype)
        values, counts = _over_all(
            [array],
            lambda: count_values(array.dtype, array.node.size, uses_counters),
            counter_bytes(array.dtype) if uses_counters else 0,
            "counting values",
        )
    return (values, counts) if return_counts else values


def bincount(x: Any, weights: Any = None, minlength: int = 0) -> Values:
    """Unlike NumPy's it takes any number of axes."""
    arrays = _with_weights(to_expression(x), weights)
    no_values, no_weights = _empty(arrays)
    result = np.bincount(no_values, no_weights, minlength)
    if not arrays[0].node.size:
        return result
    if arrays[0].dtype.kind not in "biu":
        raise TypeError(f"np.bincount counts whole numbers, not {arrays[0].dtype}")

    def part(values: Values, weights: Values | None = None) -> Values:
        check_fit(8 * int(values.max()))
        return np.bincount(values.astype(np.intp, copy=False), weights, minlength)

    def start() -> Procedure:
        return (yield Accumulator(part, _add_padded))

    if weights is not None:
        return np.asarray(_over_all(arrays, start, 8 * minlength, "counting values"))
    values, counts = unique(arrays[0], return_counts=True)
    result = part(values)
    result[values.astype(np.intp)] = counts
    return result


def _add_padded(a: Values, b: Values) -> Values:
    longer, shorter = (a, b) if len(a) >= len(b) else (b, a)
    longer[: len(shorter)] += shorter
    return longer
