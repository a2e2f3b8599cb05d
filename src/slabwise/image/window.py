"""Maps a range of intensities onto a dtype's range."""

from __future__ import annotations

import math
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from slabwise.array.core import Array
from slabwise.array.elementwise import apply
from slabwise.array.opening import asarray
from slabwise.graph.node import Values
from slabwise.graph.reader import native


def window(a: Any, low: float, high: float, *, dtype: DTypeLike = "uint8") -> Array:
    """Clips `a` to `[low, high]` and scales that onto the range of `dtype`, lazily.

    The range is 0 to 1 for floats. Integers are rounded, ties to even. The arithmetic is float64::

        (clip(a, low, high) - low) / (high - low) * (top - bottom) + bottom

    NaN gives 0, and so does every value if `low == high`.

    >>> import slabwise as sw
    >>> sw.window([0, 100, 150, 200, 900], 100, 200).compute()
    array([  0,   0, 128, 255, 255], dtype=uint8)
    """
    array, dtype = asarray(a), native(np.dtype(dtype))
    if array.dtype.kind not in "biuf" or dtype.kind not in "iuf":
        raise TypeError(f"window maps real numbers to real numbers, not {array.dtype} to {dtype}")
    low, high = _bound("low", low), _bound("high", high)
    if low > high:
        raise ValueError(f"low is {low:g} and high is {high:g}; low must not be above high")
    windowed = apply("window", _window, [array, low, high], takes_out=True, dtype=dtype)
    return Array(windowed).with_meta(kind="image")


def _bound(name: str, value: Any) -> float:
    if isinstance(value, str | bytes) or value is None:
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not math.isfinite(bound := float(value)):
        raise ValueError(f"{name} must be finite, not {bound}")
    return bound


def _window(
    values: Values, low: Any, high: Any, dtype: np.dtype[Any], out: Values | None = None
) -> Values:
    if out is None:
        out = np.empty(values.shape, dtype)
    with np.errstate(all="ignore"):
        scaled = values.astype(np.float64)
        np.clip(scaled, low, high, out=scaled)
        if not np.isfinite(high - low).all():
            # Halving is exact, and brings the widest windows into range.
            scaled, low, high = scaled / 2, low / 2, high / 2
        scaled -= low
        scaled /= high - low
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
