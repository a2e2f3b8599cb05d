"""NumPy's basic indexing, as an index map."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.geometry.index_map import IndexMap, Selection


def getitem(array: Expression, key: Any) -> Expression:
    items = list(key) if isinstance(key, tuple) else [key]
    ellipses = [i for i, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    used = sum(item is not None and item is not Ellipsis for item in items)
    if used > array.ndim:
        raise IndexError(
            f"too many indices for array: it has {array.ndim} axes, but {used} were indexed"
        )
    at = ellipses[0] if ellipses else len(items)
    items[at : at + 1] = [slice(None)] * (array.ndim - used)
    shape: list[int] = []
    view_axes: list[int | None] = []
    selections: list[Selection] = []
    for item in items:
        if item is None:
            shape.append(1)
            continue
        axis = len(selections)
        positions = range(array.shape[axis])
        if isinstance(item, slice):
            selections.append(Selection.of_range(positions[item]))
            view_axes.append(len(shape))
            shape.append(len(selections[-1]))
        else:
            position = _position(item, axis, len(positions))
            selections.append(Selection.of_range(range(position, position + 1)))
            view_axes.append(None)
    return array.viewed(IndexMap(tuple(shape), tuple(view_axes), tuple(selections)))


def _position(item: Any, axis: int, length: int) -> int:
    if isinstance(item, bool | np.bool_) or np.ndim(item) or not hasattr(item, "__index__"):
        raise IndexError(
            f"only integers, slices, ... and None are valid indices, not {type(item).__name__}"
        )
    position = operator.index(item)
    if not -length <= position < length:
        raise IndexError(f"index {position} is out of bounds for axis {axis} with size {length}")
    return position % length
