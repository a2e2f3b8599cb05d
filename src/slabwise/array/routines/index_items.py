"""Checks the items of an index as NumPy does, and puts each in one of a few forms."""

from __future__ import annotations

import itertools
import operator
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.wrapping import is_lazy, to_expression
from slabwise.engine.computing import compute_nodes
from slabwise.engine.masking import compute_mask
from slabwise.geometry.index_map import Selection
from slabwise.geometry.indices import Indices, IntArray
from slabwise.geometry.masks import from_mask
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Shape

_FEW = 4
_VALID = "only integers, slices, ..., None and arrays of integers or booleans are valid indices"


@dataclass(frozen=True, eq=False)
class Mask:
    """The flat positions at which a mask over `len(shape)` axes is true."""

    positions: Indices
    shape: Shape


Item = int | range | IntArray | Mask | None
"""Positions are non-negative and in range. None is a new axis."""


def _raw(item: Any) -> Any:
    """An item as a slice, an integer, an array or an expression, before its axis is known."""
    if item is None or item is Ellipsis or type(item) is int or isinstance(item, slice | Mask):
        return item
    if is_lazy(item):
        array: Any = to_expression(item)
    elif (
        isinstance(item, bool | np.bool_ | np.ndarray)
        or not hasattr(item, "__index__")
        or np.ndim(item)
    ):
        array = np.asarray(item)
        if not array.size and not isinstance(item, np.ndarray):
            array = array.astype(np.int64)
    else:
        return operator.index(item)
    return array


def _axes_used(item: Any) -> int:
    if item is None or item is Ellipsis:
        return 0
    if isinstance(item, int | slice):
        return 1
    is_mask = isinstance(item, Mask) or getattr(item, "dtype", None) == np.dtype(bool)
    return len(item.shape) if is_mask else 1


def parse(key: Any, shape: Shape, *, keeps_lazy: bool = False) -> list[Any]:
    """One `Item` per axis or mask. An `Ellipsis` stays only if it stands for no axis.

    With `keeps_lazy`, a lazy array of integers that is the only array in `key` is not computed.
    """
    items = [_raw(item) for item in (key if isinstance(key, tuple) else [key])]
    ellipses = [i for i, item in enumerate(items) if item is Ellipsis]
    if len(ellipses) > 1:
        raise IndexError("an index can only have a single ellipsis ('...')")
    used = sum(map(_axes_used, items))
    if used > len(shape):
        raise IndexError(
            f"too many indices for array: it has {len(shape)} axes, but {used} were indexed"
        )
    if used < len(shape):
        at = ellipses[0] if ellipses else len(items)
        items[at : at + 1] = [slice(None)] * (len(shape) - used)
    axes = itertools.accumulate(map(_axes_used, items), initial=0)
    arrays = [item for item in items if hasattr(item, "shape")]
    keeps_lazy = keeps_lazy and len(arrays) == 1
    return [
        item if keeps_lazy and _is_lazy_positions(item) else _checked(item, axis, shape)
        for item, axis in zip(items, axes)
    ]


def _is_lazy_positions(item: Any) -> bool:
    return isinstance(item, Expression) and item.dtype.kind in "iu"


def parse_along(item: Any, axis: int, shape: Shape, label: str | None = None) -> Item:
    """One item for one axis, as outer indexing takes it."""
    item = _raw(item)
    if (
        item is None
        or item is Ellipsis
        or len(getattr(item, "shape", (0,))) > 1
        or _axes_used(item) != 1
    ):
        found = (
            f", and the one for axis {label or axis} has the shape {item.shape}"
            if getattr(item, "shape", None)
            else ""
        )
        raise IndexError(
            f"outer indexing takes an integer, a slice, a list or a mask for each axis{found}"
        )
    checked: Item = _checked(item, axis, shape, label)
    return checked


def warn_if_mask_like(item: Any, length: int, label: str) -> None:
    """Warns of an index of only zeros and ones, which are positions but seldom meant as such."""
    if isinstance(item, np.ndarray) and len(item) == length > _FEW and item.max() <= 1:
        warn(
            f"the selection for {label} has {length:,} zeros and ones, which repeat the first two "
            "positions; a mask must have the dtype bool"
        )


def _checked(item: Any, axis: int, shape: Shape, label: str | None = None) -> Any:
    if item is None or item is Ellipsis:
        return item
    if isinstance(item, slice):
        return range(shape[axis])[item]
    if not isinstance(item, Mask | int) and item.dtype.kind not in "biu":
        raise IndexError(
            f"{_VALID}, and the index for axis {label or axis} with size {shape[axis]} "
            f"is {item.dtype}"
        )
    if isinstance(item, Mask) or (not isinstance(item, int) and item.dtype == bool):
        for i, length in enumerate(item.shape, axis):
            if length != shape[i]:
                raise IndexError(
                    f"boolean index did not match indexed array along axis {label or i}; size of "
                    f"axis is {shape[i]} but size of corresponding boolean axis is {length}"
                )
        if isinstance(item, Expression):
            return Mask(compute_mask(item.node), item.shape)
        return item if isinstance(item, Mask) else Mask(from_mask(item), item.shape)
    if isinstance(item, Expression):
        item = compute_nodes([item.node])[0]
    if not isinstance(item, int) and not item.ndim:
        item = int(item)
    length = shape[axis]
    extremes = [item] if isinstance(item, int) else [item.min(), item.max()] if item.size else []
    for position in map(int, extremes):
        if not -length <= position < length:
            raise IndexError(
                f"index {position} is out of bounds for axis {label or axis} with size {length}"
            )
    if isinstance(item, int):
        return item % length
    positions = item.astype(np.int64)
    if positions.size and extremes[0] < 0:
        positions[positions < 0] += length
    return positions


def as_selection(item: int | range | IntArray | Mask) -> Selection:
    """The positions that an item selects along one axis."""
    if isinstance(item, int):
        item = range(item, item + 1)
    if isinstance(item, range):
        return Selection.of_range(item)
    if isinstance(item, Mask):
        return Selection(item.positions)
    return Selection.of_array(np.reshape(item, -1))
