"""Smoothing, derivatives and convolution, with the names and arguments of `scipy.ndimage`."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.array import elementwise
from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords, refused_keyword
from slabwise.array.wrapping import from_node, to_expression
from slabwise.graph.node import Node, Values
from slabwise.image import filter_arguments as read
from slabwise.image.arguments import per_axis
from slabwise.image.filters.dense import Weighted
from slabwise.image.filters.footprints import BySciPy
from slabwise.image.filters.neighbourhood import Neighbourhood
from slabwise.image.filters.passes import Correlation, Mean, Pass, Passes
from slabwise.image.transform.interpolating import by_parts

_SMALLEST_SIGMA = 1e-15


def separable(
    name: str, array: Expression, passes: Sequence[Pass], output: Any, cval: Any
) -> Array:
    """A filter that applies `passes` to `array`, one axis after another."""
    dtype = read.output_dtype(output, array.dtype)

    def make(source: Node, real: np.dtype[Any], constant: Any) -> Node:
        if not passes:
            return elementwise.astype(from_node(source), real).node
        stencil = Passes(name, array.ndim, passes, read.constant_of(constant), real)
        return Neighbourhood(stencil, [source], real)

    return Array(read.in_place_of(array, by_parts(array.node, dtype, cval, make)))


@explaining_keywords
def gaussian_filter(
    input: Any,
    sigma: Any,
    order: Any = 0,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    truncate: float = 4.0,
    *,
    radius: Any = None,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.gaussian_filter`, lazily. `sigma` is in voxels.

    As in SciPy the result has the input's dtype, so give integers `output="float32"`.

    >>> import slabwise as sw
    >>> sw.gaussian_filter([0, 0, 100, 0, 0], 1).compute()
    array([ 5, 24, 39, 24,  5])
    """
    array = read.averageable("gaussian_filter", input)
    sigmas = per_axis(array, "sigma", sigma, axes)
    orders = read.spread(array, "order", order, list(sigmas))
    modes = read.spread(array, "mode", mode, list(sigmas))
    radii = read.spread(array, "radius", radius, list(sigmas))
    passes = [
        gaussian_pass(axis, own, orders[axis], modes[axis], truncate, radii[axis])
        for axis, own in sigmas.items()
        if _not_negative("sigma", own) > _SMALLEST_SIGMA
    ]
    return separable("gaussian_filter", array, passes, output, cval)


def _not_negative(name: str, value: Any) -> float:
    if np.asarray(value).dtype.kind not in "iuf":
        raise TypeError(f"{name} must be numbers, not {value!r}")
    if not 0 <= value < math.inf:
        raise ValueError(f"{name} must be finite and not negative, not {value}")
    return float(value)


def gaussian_pass(axis: int, sigma: Any, order: Any, mode: Any, truncate: Any, radius: Any) -> Pass:
    """The pass that applies a Gaussian, or its derivative of this `order`, along one axis."""
    if radius is None:
        radius = int(_not_negative("truncate", truncate) * float(sigma) + 0.5)
    radius, order = read.whole_number("the radius", radius), read.whole_number("order", order)
    at = np.arange(-radius, radius + 1)
    # Each step is rounded as SciPy's is, since an integer result can turn on the last bit.
    weights = np.exp(-0.5 / (sigma * sigma) * at**2)
    weights = weights / weights.sum()
    if order:
        weights = _derivative(sigma, order, radius)
    sign = 1.0 if np.array_equal(weights, weights[::-1]) else -1.0
    mode = read.border_mode(mode)
    return Correlation(axis, len(at), radius, mode, weights[radius:].astype(float), sign)


def _derivative(sigma: float, order: int, radius: int) -> Values:
    """The weights of a Gaussian's derivative, found by letting SciPy filter a single 1."""
    from scipy.ndimage import gaussian_filter1d

    impulse = np.eye(1, 2 * radius + 1, radius)[0]
    return np.asarray(
        gaussian_filter1d(impulse, sigma, order=order, mode="constant", radius=radius)
    )


def _derivatives(
    name: str, order: int, input: Any, sigma: Any, mode: Any, axes: Any, more: dict[str, Any]
) -> list[Any]:
    """The Gaussian derivative of this `order` along each filtered axis, as lazy arrays."""
    known = ["output", "mode", "cval", "truncate", "radius", "axes"]
    if unknown := [keyword for keyword in more if keyword not in known]:
        raise refused_keyword(name, unknown[0], known)
    array = read.averageable(name, input)
    sigmas = per_axis(array, "sigma", sigma, axes)
    # Sigma 0 along time or channels asks for no derivative there.
    spatial = array.meta.spatial_axes if axes is None else array.axis_numbers(axes)
    acted = [axis for axis, own in sigmas.items() if own or axis in spatial]
    modes = read.spread(array, "mode", mode, list(sigmas))
    return [
        gaussian_filter(
            array, sigmas, dict.fromkeys(sigmas, 0) | {axis: order}, mode=modes[axis], **more
        )
        for axis in acted
    ]


def unfiltered(input: Any, output: Any) -> Array:
    """What SciPy's filters give where they have no axis to act on: the input, in that dtype."""
    return separable("filter", to_expression(input), [], output, 0)


def sum_of(terms: Sequence[Any]) -> Array:
    total: Array = functools.reduce(np.add, terms)
    return total


def magnitude_of(terms: Sequence[Any]) -> Array:
    """The root of the sum of squares. As in SciPy, each step is in the dtype of the terms."""
    squares: Any = sum_of([term * term for term in terms])
    magnitude: Array = np.sqrt(squares).astype(squares.dtype)
    return magnitude


@explaining_keywords
def gaussian_laplace(
    input: Any,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Array:
    """`scipy.ndimage.gaussian_laplace`, lazily. Give unsigned integers `output="float32"`."""
    more = {"output": output, "cval": cval, **kwargs}
    terms = _derivatives("gaussian_laplace", 2, input, sigma, mode, axes, more)
    return sum_of(terms) if terms else unfiltered(input, output)


@explaining_keywords
def gaussian_gradient_magnitude(
    input: Any,
    sigma: Any,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    *,
    axes: Any = None,
    **kwargs: Any,
) -> Array:
    """`scipy.ndimage.gaussian_gradient_magnitude`, lazily. Give integers `output="float32"`."""
    more = {"output": output, "cval": cval, **kwargs}
    terms = _derivatives("gaussian_gradient_magnitude", 1, input, sigma, mode, axes, more)
    return magnitude_of(terms) if terms else unfiltered(input, output)


def windows_of(
    array: Expression, size: Any, origin: Any, mode: Any, axes: Any
) -> list[tuple[int, int, int, str]]:
    """The axis, size, `before` and mode of a `Pass`, for each axis whose size is above 1."""
    sizes = per_axis(array, "size", size, axes)
    origins = read.spread(array, "origin", origin, list(sizes))
    modes = read.spread(array, "mode", mode, list(sizes))
    lengths = {axis: read.whole_number("size", own) for axis, own in sizes.items()}
    return [
        (axis, n, n // 2 + read.origin_in(origins[axis], n), read.border_mode(modes[axis]))
        for axis, n in lengths.items()
        if n > 1
    ]


@explaining_keywords
def uniform_filter(
    input: Any,
    size: Any = 3,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.uniform_filter`, lazily: the mean of a box around each voxel.

    >>> import slabwise as sw
    >>> sw.uniform_filter([0.0, 0, 9, 0, 0]).compute()
    array([0., 3., 3., 3., 0.])
    """
    array = read.averageable("uniform_filter", input)
    passes = [Mean(*window) for window in windows_of(array, size, origin, mode, axes)]
    return separable("uniform_filter", array, passes, output, cval)


@explaining_keywords
def correlate(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.correlate`, lazily. `weights` has the spatial axes, `axes`, or all axes.

    >>> import slabwise as sw
    >>> sw.correlate([0, 0, 1, 0], [1, 2, 3]).compute()
    array([0, 3, 2, 1])
    """
    return _weighted("correlate", input, weights, output, mode, cval, origin, axes)


@explaining_keywords
def convolve(
    input: Any,
    weights: Any,
    output: Any = None,
    mode: str = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.convolve`, lazily. `weights` has the spatial axes, `axes`, or all axes.

    >>> import slabwise as sw
    >>> sw.convolve([0, 0, 1, 0], [1, 2, 3]).compute()
    array([0, 1, 2, 3])
    """
    return _weighted("convolve", input, weights, output, mode, cval, origin, axes)


def weighted_dtype_and_constant(
    array: Expression, weights: Values, output: Any, cval: Any
) -> tuple[np.dtype[Any], Any]:
    """The result's dtype, which complex weights make complex, and the checked `cval`."""
    if weights.dtype.kind not in "biufc":
        raise TypeError(f"weights must be numbers, not {weights.dtype}")
    is_complex = weights.dtype.kind == "c"
    usual = np.promote_types(array.dtype, np.complex64) if is_complex else array.dtype
    constant = complex(cval) if array.dtype.kind == "c" else read.constant_of(cval)
    return read.output_dtype(output, usual), constant


def _weighted(
    name: str, input: Any, weights: Any, output: Any, mode: str, cval: Any, origin: Any, axes: Any
) -> Array:
    array = read.averageable(name, input)
    kernel, origins = read.expanded(array, "weights", weights, origin, axes)
    dtype, cval = weighted_dtype_and_constant(array, kernel, output, cval)
    reach = read.mirrored(origins, kernel.shape) if name == "convolve" else origins
    arguments = {"weights": kernel, "origin": origins}
    is_real = kernel.ndim and "c" not in (array.dtype.kind, kernel.dtype.kind, dtype.kind)
    kind = Weighted if is_real else BySciPy
    stencil = kind(name, kernel.shape, reach, read.border_mode(mode), cval, arguments)
    return Array(read.in_place_of(array, Neighbourhood(stencil, [array.node], dtype)))
