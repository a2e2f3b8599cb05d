"""NumPy's indexing, and outer indexing.

Whatever selects along each axis on its own becomes one view. Only true pointwise indexing, with
several index arrays in step or a mask over several axes, needs a node of its own.
A lazy index is computed at once, unless it looks values up in a table in memory.
"""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.elementwise import apply, astype, refuse_out
from slabwise.array.expression import Expression
from slabwise.array.routines.index_items import (
    Item,
    Mask,
    as_selection,
    parse,
    parse_along,
    warn_if_mask_like,
)
from slabwise.array.routines.joining import constant
from slabwise.array.routines.lookup import is_table, looked_up
from slabwise.array.routines.names import are_names, positions_of
from slabwise.array.routines.rearranging import expand_dims, moveaxis
from slabwise.array.wrapping import is_lazy, to_expression
from slabwise.geometry.index_map import IndexMap, Selection
from slabwise.geometry.indices import IntArray, Listed, Stride
from slabwise.geometry.metadata.attributes import follows_axis_order
from slabwise.geometry.metadata.space import Axis
from slabwise.geometry.regions import Shape
from slabwise.graph.node import Node
from slabwise.graph.nodes.gather import Compressed, gather
from slabwise.graph.nodes.reshaping import Unflattened
from slabwise.graph.nodes.view import picked

_ARRAY = Mask | np.ndarray | Expression


def outer(array: Expression, items: Sequence[Item]) -> Expression:
    """Selects along each axis on its own. An integer drops its axis, and None adds one."""
    shape: list[int] = []
    view_axes: list[int | None] = []
    selections = []
    for item in items:
        if item is not None:
            selections.append(as_selection(item))
            view_axes.append(None if isinstance(item, int) else len(shape))
        if not isinstance(item, int):
            shape.append(1 if item is None else len(selections[-1]))
    return array.viewed(IndexMap(tuple(shape), tuple(view_axes), tuple(selections)))


def oindex(array: Expression, key: Any) -> Expression:
    items = [item for item in parse(key, array.shape) if item is not Ellipsis]
    if any(isinstance(item, Mask | np.ndarray) and len(item.shape) != 1 for item in items):
        raise IndexError("outer indexing takes lists and masks of one axis only")
    return outer(array, items)


def getitem(array: Expression, key: Any, *, may_look_up: bool = True) -> Expression:
    parsed = parse(key, array.shape, keeps_lazy=may_look_up)
    items = [item for item in parsed if item is not Ellipsis]
    if not any(isinstance(item, _ARRAY) for item in items):
        return outer(array, items)
    # NumPy puts the new axes where the index arrays and integers stand if those stand together,
    # and otherwise first.
    places = [i for i, item in enumerate(parsed) if isinstance(item, int | _ARRAY)]
    is_together = places[-1] - places[0] < len(places)
    position = sum(item is not Ellipsis for item in parsed[: places[0]]) if is_together else 0
    basic: list[Item] = []
    indexed_axes: list[int] = []
    lengths = iter(array.shape)
    for item in items:
        axis = sum(not isinstance(earlier, int) for earlier in basic)
        if isinstance(item, _ARRAY):
            count = len(item.shape) if isinstance(item, Mask) else 1
            # A single boolean is a mask over a new axis of length one.
            basic += [range(next(lengths)) for _ in range(count)] or [None]
            indexed_axes += range(axis, axis + max(count, 1))
        else:
            basic.append(item)
            if item is not None:
                next(lengths)
    front = moveaxis(outer(array, basic), indexed_axes, range(len(indexed_axes)))
    arrays = [item for item in items if isinstance(item, _ARRAY)]
    if not isinstance(arrays[0], Expression):
        result = _index_front(front, arrays, len(indexed_axes))
    elif is_table(front):
        result = looked_up(front, arrays[0])
    else:
        return getitem(array, key, may_look_up=False)
    added = range(result.ndim - front.ndim + len(indexed_axes))
    return moveaxis(result, added, [position + axis for axis in added])


def index_along(array: Expression, axis: int, item: Any) -> Expression:
    """`array[:, :, item]` for `axis=2`, and likewise for any other axis."""
    return getitem(array, (*[slice(None)] * axis, item))


def _index_front(array: Expression, items: list[Any], count: int) -> Expression:
    """Replaces the first `count` axes by the shape to which the index arrays broadcast."""
    shapes = [(len(item.positions),) if isinstance(item, Mask) else item.shape for item in items]
    try:
        lead = np.broadcast_shapes(*shapes)
    except ValueError:
        raise IndexError(
            "shape mismatch: indexing arrays could not be broadcast together with shapes "
            + " ".join(map(str, shapes))
            + "; to let each select along its own axis, use .oindex[...]"
        ) from None
    rest = array.shape[count:]
    # The axes of the result along which each index array varies.
    varying = [[i for i, n in enumerate(s, len(lead) - len(s)) if n != 1] for s in shapes]
    used = [axis for axes in varying for axis in axes]
    if len(items) == count and max(map(len, varying)) <= 1 and len(set(used)) == len(used):
        view_axes: list[int | None] = [axes[0] if axes else None for axes in varying]
        if len(lead) == count == 1:
            view_axes = [0]
        selections = [*map(as_selection, items), *(Selection(Stride(0, n)) for n in rest)]
        view_axes += range(len(lead), len(lead) + len(rest))
        return array.viewed(IndexMap(lead + rest, tuple(view_axes), tuple(selections)))
    node = _pointwise(array.node, items, count, lead)
    meta = array.meta.settled().without_affine().without_place_attrs()
    for axis in range(count):
        meta = meta.with_other_positions(axis)
    meta = meta.without_attrs(follows_axis_order)
    return Expression(node, replace(meta, axes=(Axis(),) * len(lead) + meta.axes[count:]))


def _pointwise(source: Node, items: list[Any], count: int, lead: Shape) -> Node:
    if not math.prod(lead):
        return constant(np.zeros((), source.dtype), lead + source.shape[count:])
    if len(items) == 1 and isinstance(items[0], Mask):
        positions = items[0].positions
        if not isinstance(positions, Listed) or len(positions) * 64 > math.prod(items[0].shape):
            return Compressed(source, positions, count)
    coordinates: list[IntArray] = []
    for item in items:
        if isinstance(item, Mask):
            coordinates += np.unravel_index(item.positions.to_array(), item.shape or (1,))
        else:
            coordinates.append(item)
    flat = np.ravel_multi_index(coordinates, source.shape[:count]).reshape(-1)
    node = picked(source, 0, flat) if count == 1 else gather(source, flat, count)
    return node if len(lead) == 1 else Unflattened(node, lead)


def _flat_index(array: Expression, positions: Any) -> Expression:
    if array.ndim <= 1:
        return getitem(array if array.ndim else expand_dims(array, 0), positions)
    (checked,) = parse(positions, (array.node.size,))
    flat = np.asarray(checked)
    return getitem(array, tuple(np.unravel_index(flat, array.shape)))


def _in_range(positions: Any, length: int, mode: str) -> Any:
    positions = positions.astype(np.int64)
    return positions % length if mode == "wrap" else positions.clip(0, length - 1)


def take(
    a: Any, indices: Any, axis: Any = None, out: Any = None, mode: str = "raise"
) -> Expression:
    refuse_out(out)
    array = to_expression(a)
    positions: Any = to_expression(indices) if is_lazy(indices) else np.asarray(indices)
    if positions.dtype == bool or 0 in positions.shape:
        positions = astype(positions, np.int64) if is_lazy(indices) else positions.astype(np.int64)
    if mode not in ("raise", "wrap", "clip"):
        raise ValueError(f"mode must be 'raise', 'wrap' or 'clip', not {mode!r}")
    length = array.node.size if axis is None else array.shape[array.axis_number(axis)]
    if mode != "raise" and length and positions.dtype.kind in "iu":
        if is_lazy(indices):
            positions = apply(mode, _in_range, [positions], length=length, mode=mode)
        else:
            positions = _in_range(positions, length, mode)
    if axis is None:
        return _flat_index(array, positions)
    return index_along(array, array.axis_number(axis), positions)


def compress(condition: Any, array: Expression, number: int, out: Any) -> Expression:
    refuse_out(out)
    mask = condition if is_lazy(condition) else np.asarray(condition, bool)
    if is_lazy(mask) and mask.dtype != bool:
        mask = mask != 0
    if not is_lazy(mask) and not mask[array.shape[number] :].any():
        mask = mask[: array.shape[number]]
    # NumPy takes a short condition to be false from there on.
    head = index_along(array, number, slice(len(mask)))
    return select_along(head, {number: parse_along(mask, number, head.shape)})


def select_along(array: Expression, items: dict[int, Item]) -> Expression:
    """Outer indexing on some axes, with items that are already checked."""
    return outer(array, [items.get(axis, range(n)) for axis, n in enumerate(array.shape)])


def isel(array: Expression, selections: Mapping[str, Any]) -> Expression:
    items = {}
    for (name, item), axis in zip(selections.items(), array.axis_numbers(list(selections))):
        if are_names(item):
            raise TypeError(f"isel takes positions, not {item!r}; for channel names, use sel")
        items[axis] = parse_along(item, 0, (array.shape[axis],), repr(name))
        warn_if_mask_like(items[axis], array.shape[axis], repr(name))
    return select_along(array, items)


def sel(array: Expression, selections: Mapping[str, Any]) -> Expression:
    positions, names = {}, array.meta.channel_names
    for name, wanted in selections.items():
        if array.axis_number(name) != array.meta.find("c") or not are_names(wanted):
            raise TypeError(
                f"sel picks channels by name, as in sel(c='GFP'), and cannot take "
                f"{name}={wanted!r}; for positions, use isel"
            )
        if names is None:
            raise KeyError(
                "the channels have no names; give them with .with_meta(channel_names=...), or "
                f"choose by position with isel({name}=0)"
            )
        try:
            positions[name] = positions_of(wanted, "channels", to_expression(np.array(names)))
        except KeyError as error:
            raise KeyError(f"{error.args[0]}; they are {', '.join(map(repr, names))}") from None
    return isel(array, positions)
