"""Derivatives by differences, and their sums, with the names and arguments of `scipy.ndimage`."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from slabwise.array import elementwise
from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.wrapping import is_lazy
from slabwise.image import filter_arguments as read
from slabwise.image.arguments import mixed_axes
from slabwise.image.filter_arguments import LAST_AXIS
from slabwise.image.filters.linear import magnitude_of, separable, sum_of, unfiltered
from slabwise.image.filters.passes import Correlation

_FIRST_DIFFERENCE, _SECOND_DIFFERENCE = (-1.0, 0.0, 1.0), (1.0, -2.0, 1.0)


def _pass(axis: int, weights: Sequence[float], mode: Any) -> Correlation:
    return Correlation.of(axis, np.array(weights), 0, read.border_mode(mode))


def _edges(
    name: str, smoothing: Sequence[float], input: Any, axis: Any, output: Any, mode: Any, cval: Any
) -> Array:
    """A difference along `axis`, and then `smoothing` along each other spatial axis."""
    array = read.averageable(name, input)
    axis = read.one_axis(array, axis)
    others = [other for other in array.meta.spatial_axes if other != axis]
    array.meta.warn_of_mixing(other for other in others if array.shape[other] > 1)
    modes = read.spread(array, "mode", mode, sorted([axis, *others]))
    passes = [_pass(axis, _FIRST_DIFFERENCE, modes[axis])]
    passes += (_pass(other, smoothing, modes[other]) for other in others)
    return separable(name, array, passes, output, cval)


@explaining_keywords
def sobel(
    input: Any,
    axis: int | str = LAST_AXIS,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
) -> Array:
    """`scipy.ndimage.sobel`, lazily. Give integers `output="float32"`.

    It is the derivative along `axis`, by default the last spatial one, smoothed along the other
    spatial axes.

    >>> import slabwise as sw
    >>> sw.sobel([[0, 0, 1, 1], [0, 0, 1, 1]]).compute()
    array([[0, 4, 4, 0],
           [0, 4, 4, 0]])
    """
    return _edges("sobel", (1.0, 2.0, 1.0), input, axis, output, mode, cval)


@explaining_keywords
def prewitt(
    input: Any,
    axis: int | str = LAST_AXIS,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
) -> Array:
    """`scipy.ndimage.prewitt`, lazily: as `sobel`, but it smooths with equal weights."""
    return _edges("prewitt", (1.0, 1.0, 1.0), input, axis, output, mode, cval)


def _modes(array: Expression, mode: Any, axes: Any) -> list[tuple[int, Any]]:
    """Each axis that gets a derivative, with its mode."""
    acted = mixed_axes(array, axes)
    modes = read.spread(array, "mode", mode, acted)
    return [(axis, modes[axis]) for axis in acted]


@explaining_keywords
def laplace(
    input: Any, output: Any = None, mode: Any = "reflect", cval: Any = 0.0, *, axes: Any = None
) -> Array:
    """`scipy.ndimage.laplace`, lazily. Give unsigned integers `output="float32"`.

    >>> import slabwise as sw
    >>> sw.laplace([0, 0, 1, 0, 0]).compute()
    array([ 0,  1, -2,  1,  0])
    """
    array = read.averageable("laplace", input)
    terms = [
        separable("laplace", array, [_pass(axis, _SECOND_DIFFERENCE, own)], output, cval)
        for axis, own in _modes(array, mode, axes)
    ]
    return sum_of(terms) if terms else unfiltered(array, output)


def _combined(
    name: str,
    combine: Callable[[Sequence[Array]], Array],
    input: Any,
    derivative: Callable[..., Any],
    output: Any,
    mode: Any,
    more: Sequence[Any],
    keywords: Mapping[str, Any] | None,
    axes: Any,
) -> Array:
    """Combines what the user's `derivative` makes of the lazy array along each axis."""
    array = read.filterable(name, input, "biufc")
    dtype, terms = read.output_dtype(output, array.dtype), []
    remedy = "build it from slabwise's filters, such as sw.sobel or sw.correlate1d"
    if not callable(derivative):
        raise TypeError(f"{name} needs a function, not {derivative!r}; {remedy}")
    if str(getattr(derivative, "__module__", "")).startswith("scipy.ndimage._"):
        raise TypeError(f"SciPy's own function would load the whole array; {remedy}")
    for axis, own in _modes(array, mode, axes):
        term = derivative(Array(array), axis, dtype, own, *more, **keywords or {})
        if not is_lazy(term):
            raise TypeError(
                f"the derivative must return a lazy array, not {type(term).__name__}; {remedy}"
            )
        if term.shape != array.shape:
            raise ValueError(f"the derivative has the shape {term.shape}, not {array.shape}")
        terms.append(Array(read.in_place_of(array, elementwise.astype(term, dtype).node, "image")))
    return combine(terms) if terms else unfiltered(array, output)


@explaining_keywords
def generic_laplace(
    input: Any,
    derivative2: Callable[..., Any],
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    extra_arguments: Sequence[Any] = (),
    extra_keywords: Mapping[str, Any] | None = None,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.generic_laplace`, lazily: the sum of your second derivatives.

    `derivative2(input, axis, output, mode, cval, *extra_arguments, **extra_keywords)` is called
    now, once for each spatial axis. It gets the lazy array and a dtype, and returns a lazy array.
    """
    more = cval, *extra_arguments
    return _combined(
        "generic_laplace", sum_of, input, derivative2, output, mode, more, extra_keywords, axes
    )


@explaining_keywords
def generic_gradient_magnitude(
    input: Any,
    derivative: Callable[..., Any],
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    extra_arguments: Sequence[Any] = (),
    extra_keywords: Mapping[str, Any] | None = None,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.generic_gradient_magnitude`, lazily. Give integers `output="float32"`.

    `derivative` is called as `generic_laplace` calls its own, so `sw.sobel` can be one.

    >>> import slabwise as sw
    >>> sw.generic_gradient_magnitude([3.0, 3, 1, 1], sw.sobel).compute()
    array([0., 2., 2., 0.])
    """
    name, more = "generic_gradient_magnitude", (cval, *extra_arguments)
    return _combined(
        name, magnitude_of, input, derivative, output, mode, more, extra_keywords, axes
    )
