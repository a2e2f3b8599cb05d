"""NumPy's functions that move, add and drop axes. All are views; axes may be given by name."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.wrapping import to_expression
from slabwise.geometry.index_map import IndexMap, Selection
from slabwise.geometry.regions import as_shape


def transpose(a: Any, axes: Any = None) -> Expression:
    array = to_expression(a)
    order = array.axis_numbers(axes)[:: -1 if axes is None else 1]
    if len(order) != array.ndim:
        raise ValueError(f"axes {axes} don't match an array of {array.ndim} axes")
    return array.viewed(IndexMap.transposing(array.shape, order))


def swapaxes(a: Any, axis1: Any, axis2: Any) -> Expression:
    array = to_expression(a)
    first, second = array.axis_number(axis1), array.axis_number(axis2)
    swapped = {first: second, second: first}
    return transpose(array, [swapped.get(axis, axis) for axis in range(array.ndim)])


def moveaxis(a: Any, source: Any, destination: Any) -> Expression:
    array = to_expression(a)
    sources, destinations = array.axis_numbers(source), array.axis_numbers(destination)
    if len(sources) != len(destinations):
        raise ValueError("`source` and `destination` must have the same number of elements")
    placed = dict(zip(destinations, sources))
    others = (axis for axis in range(array.ndim) if axis not in sources)
    return transpose(array, [placed[i] if i in placed else next(others) for i in range(array.ndim)])


def flip(m: Any, axis: Any = None) -> Expression:
    array = to_expression(m)
    backwards = {
        i: Selection.of_range(range(array.shape[i])[::-1]) for i in array.axis_numbers(axis)
    }
    return array.viewed(IndexMap.along(array.shape, backwards))


def rot90(m: Any, k: int = 1, axes: Any = (0, 1)) -> Expression:
    array = to_expression(m)
    plane = array.axis_numbers(axes)
    if len(plane) != 2:
        raise ValueError("len(axes) must be 2")
    for _ in range(operator.index(k) % 4):
        array = swapaxes(flip(array, plane[1]), *plane)
    return array


def squeeze(a: Any, axis: Any = None) -> Expression:
    array = to_expression(a)
    dropped = [i for i in array.axis_numbers(axis) if axis is not None or array.shape[i] == 1]
    for i in dropped:
        if array.shape[i] != 1:
            raise ValueError(
                f"cannot squeeze out axis {i}, which has size {array.shape[i]}, not one"
            )
    kept = [i for i in range(array.ndim) if i not in dropped]
    view_axes = [kept.index(i) if i in kept else None for i in range(array.ndim)]
    return array.viewed(
        IndexMap.moving(array.shape, view_axes, tuple(array.shape[i] for i in kept))
    )


def expand_dims(a: Any, axis: Any) -> Expression:
    array = to_expression(a)
    axes = tuple(axis) if np.ndim(axis) else (axis,)
    new_axes = np.lib.array_utils.normalize_axis_tuple(axes, array.ndim + len(axes))
    return array.viewed(IndexMap.inserting(array.shape, new_axes))


def with_rank(array: Expression, rank: int) -> Expression:
    """With axes of length one put in front, until there are at least `rank` axes."""
    return expand_dims(array, tuple(range(rank - array.ndim)))


def broadcast_to(array: Any, shape: Any, subok: bool = False) -> Expression:
    lengths = as_shape(shape)
    if min(lengths, default=0) < 0:
        raise ValueError(f"all elements of the broadcast shape {lengths} must be non-negative")
    return to_expression(array).broadcast_to(lengths)
