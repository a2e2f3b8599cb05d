"""The filters of `scipy.ndimage` that act along one axis, whose names end in `1d`.

`axis` is a number or a name. If it is left out, it is the last spatial axis.
"""

from __future__ import annotations

from typing import Any

import numpy as np

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.image import filter_arguments as read
from slabwise.image.arguments import positive
from slabwise.image.filter_arguments import LAST_AXIS
from slabwise.image.filters.footprints import BySciPy
from slabwise.image.filters.linear import gaussian_pass, separable, weighted_dtype_and_constant
from slabwise.image.filters.neighbourhood import Neighbourhood
from slabwise.image.filters.passes import FLOAT, Correlation, Extreme, Mean


@explaining_keywords
def correlate1d(
    input: Any,
    weights: Any,
    axis: int | str = LAST_AXIS,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Array:
    """`scipy.ndimage.correlate1d`, lazily. By default `axis` is the last spatial one.

    >>> import slabwise as sw
    >>> movie = sw.asarray([[1, 2], [4, 2], [9, 2]], axes="tx")
    >>> sw.correlate1d(movie, [-1, 1], axis="t").compute()
    array([[0, 0],
           [3, 0],
           [5, 0]])
    """
    return _weighted("correlate1d", input, weights, axis, output, mode, cval, origin)


@explaining_keywords
def convolve1d(
    input: Any,
    weights: Any,
    axis: int | str = LAST_AXIS,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Array:
    """`scipy.ndimage.convolve1d`, lazily. By default `axis` is the last spatial one."""
    return _weighted("convolve1d", input, weights, axis, output, mode, cval, origin)


def _weighted(
    name: str, input: Any, weights: Any, axis: Any, output: Any, mode: str, cval: Any, origin: Any
) -> Array:
    array = read.averageable(name, input)
    axis, mode = read.one_axis(array, axis), read.border_mode(mode)
    if np.ndim(weights) != 1 or not np.size(weights):
        raise ValueError(
            f"weights must be a row of one number or more, not of the shape {np.shape(weights)}; "
            f"for several axes, use sw.{name.removesuffix('1d')}"
        )
    kernel, origins = read.expanded(array, "weights", weights, origin, [axis])
    dtype, cval = weighted_dtype_and_constant(array, kernel, output, cval)
    line, flips = kernel.reshape(-1), name == "convolve1d"
    reach = read.mirrored(origins, kernel.shape) if flips else origins
    if line.dtype.kind == "c":
        arguments = {"weights": line, "axis": axis, "origin": origins[axis]}
        stencil = BySciPy(name, kernel.shape, reach, mode, cval, arguments)
        return Array(read.in_place_of(array, Neighbourhood(stencil, [array.node], dtype)))
    own = Correlation.of(axis, (line[::-1] if flips else line).astype(FLOAT), reach[axis], mode)
    return separable(name, array, [own], dtype, cval)


@explaining_keywords
def gaussian_filter1d(
    input: Any,
    sigma: float,
    axis: int | str = LAST_AXIS,
    order: int = 0,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: int | None = None,
) -> Array:
    """`scipy.ndimage.gaussian_filter1d`, lazily. By default `axis` is the last spatial one.

    As in SciPy the result has the input's dtype, so give integers `output="float32"`.
    """
    array = read.averageable("gaussian_filter1d", input)
    if np.ndim(sigma):
        raise TypeError(f"sigma must be one number, not {sigma!r}; or use sw.gaussian_filter")
    positive("sigma", sigma)
    own = gaussian_pass(read.one_axis(array, axis), sigma, order, mode, truncate, radius)
    return separable("gaussian_filter1d", array, [own], output, cval)


def _window(
    array: Expression, size: Any, axis: Any, mode: Any, origin: Any
) -> tuple[int, int, int, str]:
    """The axis, size, `before` and mode of a `Pass`."""
    length = read.whole_number("size", size, 1)
    before = length // 2 + read.origin_in(origin, length)
    return read.one_axis(array, axis), length, before, read.border_mode(mode)


@explaining_keywords
def uniform_filter1d(
    input: Any,
    size: int,
    axis: int | str = LAST_AXIS,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Array:
    """`scipy.ndimage.uniform_filter1d`, lazily. By default `axis` is the last spatial one."""
    array = read.averageable("uniform_filter1d", input)
    own = Mean(*_window(array, size, axis, mode, origin))
    return separable("uniform_filter1d", array, [own], output, cval)


@explaining_keywords
def minimum_filter1d(
    input: Any,
    size: int,
    axis: int | str = LAST_AXIS,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Array:
    """`scipy.ndimage.minimum_filter1d`, lazily. By default `axis` is the last spatial one."""
    array = read.filterable("minimum_filter1d", input)
    own = Extreme(*_window(array, size, axis, mode, origin), np.minimum)
    return separable("minimum_filter1d", array, [own], output, cval)


@explaining_keywords
def maximum_filter1d(
    input: Any,
    size: int,
    axis: int | str = LAST_AXIS,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: int = 0,
) -> Array:
    """`scipy.ndimage.maximum_filter1d`, lazily. By default `axis` is the last spatial one."""
    array = read.filterable("maximum_filter1d", input)
    own = Extreme(*_window(array, size, axis, mode, origin), np.maximum)
    return separable("maximum_filter1d", array, [own], output, cval)
