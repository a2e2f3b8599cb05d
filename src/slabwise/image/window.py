"""Maps a range of intensities onto a dtype's range."""

from __future__ import annotations

import functools
import math
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from slabwise.array.core import Array
from slabwise.array.elementwise import apply, apply_ufunc, astype
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines.indexing import getitem
from slabwise.array.routines.reductions import REDUCTIONS
from slabwise.array.statistics.counting import fits_counters
from slabwise.array.statistics.percentiles import check_percentiles, frame_axes, percentiles_along
from slabwise.array.wrapping import to_expression
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.regions import Region, Shape, crop, shape_of
from slabwise.graph.barriers.barrier import PerFrame
from slabwise.graph.barriers.passes import Context, Passes
from slabwise.graph.barriers.reduction import reduced_shape
from slabwise.graph.node import Node, Values
from slabwise.graph.nodes.gather import in_any_order
from slabwise.graph.nodes.sources import InMemory, blank
from slabwise.graph.reader import native


@explaining_keywords
def window(
    a: Any,
    low: float | None = None,
    high: float | None = None,
    *,
    percentiles: tuple[float, float] | None = None,
    per: Any = None,
    dtype: DTypeLike = "uint8",
) -> Array:
    """Clips `a` to `[low, high]` and scales that onto the range of `dtype`, lazily.

    A bound that is not given is the least or greatest finite value, or with `percentiles`, such as
    (1, 99.8), that percentile of the finite values. With `per="t"` each frame gets its own. They
    are found when first needed, and only for the frames that are needed.

    The range is 0 to 1 for floats. Integers are rounded, ties to even. The arithmetic is float64::

        (clip(a, low, high) - low) / (high - low) * (top - bottom) + bottom

    NaN gives 0, and so does every value if `low == high`. If a bound that was found lies beyond the
    one that was given, the given one divides black from white.

    >>> import slabwise as sw
    >>> sw.window([0, 100, 150, 200, 900], 100, 200).compute()
    array([  0,   0, 128, 255, 255], dtype=uint8)
    >>> sw.window(sw.asarray([[0, 1, 2], [10, 20, 50]], axes="tx"), per="t").compute()
    array([[  0, 128, 255],
           [  0,  64, 255]], dtype=uint8)
    """
    array, dtype = to_expression(a), native(np.dtype(dtype))
    if array.dtype.kind not in "biuf" or dtype.kind not in "iuf":
        raise TypeError(f"window maps real numbers to real numbers, not {array.dtype} to {dtype}")
    bounds: list[Any] = [_bound("low", low), _bound("high", high)]
    axes = frame_axes(array, per)
    only = {(True, False): "low", (False, True): "high"}.get((low is not None, high is not None))
    if None not in bounds:
        if percentiles is not None:
            raise ValueError("give low and high, or percentiles, but not both")
        if bounds[0] > bounds[1]:
            raise ValueError(f"low is {low:g} and high is {high:g}; low must not be above high")
    else:
        found = _found_bounds(array, axes, None if percentiles is None else _pair(percentiles))
        bounds = [astype(f, float) if given is None else given for given, f in zip(bounds, found)]
    windowed = apply(
        "window", _window, [array, *bounds], takes_out=True, inner_bytes=8, dtype=dtype, only=only
    )
    return Array(windowed).with_meta(kind="image")


def _bound(name: str, value: Any) -> float | None:
    if isinstance(value, str | bytes | tuple | list):
        raise TypeError(f"{name} must be a number, as in window(a, 100, 1000), not {value!r}")
    if value is None:
        return None
    if not math.isfinite(bound := float(value)):
        raise ValueError(f"{name} must be finite, not {bound}")
    return bound


def _pair(percentiles: Any) -> tuple[float, float]:
    if np.shape(percentiles) != (2,) or not 0 <= percentiles[0] <= percentiles[1] <= 100:
        raise ValueError(
            f"percentiles must be two rising numbers from 0 to 100, such as (1, 99.8), "
            f"not {percentiles!r}"
        )
    return float(percentiles[0]), float(percentiles[1])


class _FoundBounds(PerFrame):
    """Two percentiles of each frame's finite values, along a new last axis."""

    def __init__(self, source: Node, axes: Shape, q: tuple[float, float]) -> None:
        dtype = np.percentile(np.zeros(1, source.dtype), q).dtype
        super().__init__(
            (*reduced_shape(source.shape, axes), 2), dtype, in_any_order([source], axes), axes
        )
        self.name = "percentiles"
        self.function = functools.partial(percentiles_along, q=q, skip="nonfinite")

    @property
    def is_data_dependent(self) -> bool:  # type: ignore[override]
        return not fits_counters(self.inputs[0].dtype)

    def describe(self) -> str:
        return f"{self.name} along axes {self.axes}"

    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        parts = self.parts(scope)
        passes = self.function(parts, context, self.axes)
        if context.is_outline:
            # Only the first round is known, and it stands for that of every batch of frames.
            yield replace(next(passes), inputs=parts)
            return blank(shape_of(scope), self.dtype)
        return InMemory((yield from passes))


def _found_bounds(array: Expression, axes: Shape, q: tuple[float, float] | None) -> list[Any]:
    """Both bounds, lazily, with length one along `axes`. NaN or crossed if no value is finite."""
    if not array.node.size:
        return [0.0, 0.0]
    if array.dtype == bool:
        array = astype(array, np.uint8)
    if q is not None:
        check_percentiles(array, q)
        pair = Expression(_FoundBounds(array.node, axes, q), Meta.blank(array.ndim + 1))
        return [getitem(pair, (..., 0)), getitem(pair, (..., 1))]
    if array.dtype.kind != "f":
        return [REDUCTIONS[name](array, axes, keepdims=True) for name in ("min", "max")]
    is_finite = apply_ufunc(np.isfinite, [array])
    return [
        REDUCTIONS[name](array, axes, keepdims=True, initial=start, where=is_finite)
        for name, start in (("min", np.inf), ("max", -np.inf))
    ]


def _unbroadcast(bound: Any) -> Values:
    bound = np.asarray(bound)
    return crop(bound, tuple(slice(None if step else 1) for step in bound.strides))


def _window(
    values: Values,
    low: Any,
    high: Any,
    dtype: np.dtype[Any],
    only: str | None,
    out: Values | None = None,
) -> Values:
    """`only` names the bound that was given, if the other was found."""
    if out is None:
        out = np.empty(values.shape, dtype)
    with np.errstate(all="ignore"):
        low, high = _unbroadcast(low), _unbroadcast(high)
        scaled, white = values.astype(np.float64), None
        if only and (low > high).any():
            white = (low > high) & (scaled > low if only == "low" else scaled >= high)
        high = np.maximum(low, high)
        np.clip(scaled, low, high, out=scaled)
        if not np.isfinite(high - low).all():
            # Halving is exact, and brings the widest windows into range.
            scaled, low, high = scaled / 2, low / 2, high / 2
        scaled -= low
        scaled /= high - low
        if white is not None:
            np.copyto(scaled, 1, where=white)
        if dtype.kind != "f":
            limits = np.iinfo(dtype)
            scaled *= float(limits.max - limits.min)
            if limits.min:
                scaled += limits.min
            np.rint(scaled, out=scaled)
        # An empty window made NaN too, from 0 / 0.
        np.copyto(scaled, 0, where=np.isnan(scaled))
        np.copyto(out, scaled, casting="unsafe")
        if dtype.kind != "f" and dtype.itemsize == 8:
            # float64 rounds the largest 64-bit integer up, out of the dtype's range.
            out[scaled >= float(limits.max)] = limits.max
    return out
