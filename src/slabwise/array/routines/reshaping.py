"""`reshape`, and the functions of NumPy's that are made of it and of other views."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array import elementwise
from slabwise.array.expression import Expression
from slabwise.array.routines import indexing, joining
from slabwise.array.routines.rearranging import expand_dims, squeeze, transpose, with_rank
from slabwise.array.wrapping import from_node, to_expression, to_operand
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.regions import Shape, as_shape, check_shape, resized
from slabwise.graph.nodes.reshaping import Flattened, Unflattened
from slabwise.graph.nodes.sources import blank


def _new_shape(size: int, shape: Any) -> Shape:
    lengths = as_shape(shape)
    known = math.prod(n for n in lengths if n >= 0)
    if sum(n < 0 for n in lengths) > 1:
        raise ValueError("can only specify one unknown dimension")
    found = tuple(size // known if n < 0 and known else n for n in lengths)
    if min(found, default=0) < 0 or math.prod(found) != size:
        raise ValueError(f"cannot reshape array of size {size} into shape {lengths}")
    check_shape(found)
    return found


def _groups(old: Shape, new: Shape) -> Iterator[tuple[list[int], list[int]]]:
    """The shortest runs of old and of new axes that hold as many values. None has length one."""
    sides = [[axis for axis, n in enumerate(shape) if n > 1] for shape in (old, new)]
    while sides[0]:
        mine, theirs = [sides[0].pop(0)], [sides[1].pop(0)]
        while gap := math.prod(old[i] for i in mine) - math.prod(new[i] for i in theirs):
            (mine if gap < 0 else theirs).append(sides[0 if gap < 0 else 1].pop(0))
        yield mine, theirs


def reshape(a: Any, shape: Any, order: str = "C", *, copy: Any = None) -> Expression:
    """An axis that stays whole keeps its name and its spacing."""
    array = to_expression(a)
    new = _new_shape(array.node.size, shape)
    if order not in ("C", "F", "A"):
        raise ValueError(f"order must be 'C' or 'F', not {order!r}")
    if order == "F":
        return transpose(reshape(transpose(array), new[::-1]))
    found = _reshaped(array, new)
    axes = list(found.meta.axes)
    # Outer axes also keep their names where they have one position, or none.
    for ends in range(min(array.ndim, len(new))), range(-1, -min(array.ndim, len(new)) - 1, -1):
        for i in itertools.takewhile(lambda i: array.shape[i] == new[i], ends):
            own = array.meta.axes[i]
            if own.name and not axes[i].name and own.name not in (axis.name for axis in axes):
                axes[i] = own.without_place()
    return replace(found, meta=replace(found.meta, axes=tuple(axes)))


def _reshaped(array: Expression, new: Shape) -> Expression:
    if new == array.shape:
        return array
    if not array.node.size:
        return from_node(blank(new, array.dtype))
    groups, ones = list(_groups(array.shape, new)), [i for i, n in enumerate(new) if n == 1]
    if all(len(mine) == len(theirs) == 1 for mine, theirs in groups):
        return expand_dims(squeeze(array), ones) if ones else squeeze(array)
    node, axes = squeeze(array).node, list[Axis]()
    for mine, theirs in groups:
        if len(mine) > 1:
            node = Flattened(node, len(axes), len(mine))
        if len(theirs) > 1:
            node = Unflattened(node, tuple(new[axis] for axis in theirs), len(axes))
        is_kept = len(mine) == len(theirs) == 1
        axes += [array.meta.axes[mine[0]]] if is_kept else [Axis()] * len(theirs)
    meta = replace(array.meta.without_place_attrs(), axes=tuple(axes)).without_affine()
    meta = meta if meta.find("c") is not None else replace(meta, channel_names=None)
    return expand_dims(Expression(node, meta), ones) if ones else Expression(node, meta)


def ravel(a: Any, order: str = "C") -> Expression:
    return reshape(a, -1, "C" if order == "K" else order)


def flat_if_none(a: Any, axis: Any) -> tuple[Expression, int]:
    """For NumPy's functions that work on the flattened array when they get no axis."""
    array = to_expression(a)
    if axis is None or not array.ndim:
        array = ravel(array)
    return array, 0 if axis is None else array.axis_number(axis)


def without_positions(meta: Meta, axis: int) -> Meta:
    """For an axis along which values have moved, so that a position no longer says where one is."""
    meta = meta.without_affine() if meta.axes[axis].world_step else meta
    axes = (*meta.axes[:axis], meta.axes[axis].without_place(), *meta.axes[axis + 1 :])
    return replace(meta, axes=axes).with_other_positions(axis)


def _copied(array: Expression, axis: int, count: int, are_adjacent: bool) -> Expression:
    """With `count` copies along an axis: of each value, or of the whole axis."""
    if count == 1:
        return array
    if count < 0:
        raise ValueError("negative dimensions are not allowed")
    added = axis + 1 if are_adjacent else axis
    wide = expand_dims(from_node(array.node), added)
    wide = wide.broadcast_to(resized(wide.shape, added, count))
    node = reshape(wide, resized(array.shape, axis, count * array.shape[axis])).node
    return Expression(node, without_positions(array.meta, axis))


def repeat(a: Any, repeats: Any, axis: Any = None) -> Expression:
    (array, number), counts = flat_if_none(a, axis), np.asarray(repeats)
    if counts.size == 1 and counts.ndim <= 1:
        return _copied(
            array, number, int(counts.astype(np.int64, casting="same_kind").item()), True
        )
    return indexing.take(array, np.repeat(np.arange(array.shape[number]), counts), number)


def tile(A: Any, reps: Any) -> Expression:
    counts = as_shape(reps)
    array = with_rank(to_expression(A), len(counts))
    for axis, count in enumerate(counts, array.ndim - len(counts)):
        array = _copied(array, axis, count, False)
    return array


def block(arrays: Any) -> Expression:
    def leaves(item: Any, depth: int) -> Iterator[tuple[int, int]]:
        if isinstance(item, tuple):
            raise TypeError("np.block takes nested lists, and no tuples")
        if not isinstance(item, list):
            yield depth, np.ndim(item)
        elif not item:
            raise ValueError("a list in np.block cannot be empty")
        else:
            for inner in item:
                yield from leaves(inner, depth + 1)

    depths, ranks = zip(*leaves(arrays, 0))
    if len({*depths}) > 1:
        raise ValueError(f"the lists in np.block are nested {min(depths)} and {max(depths)} deep")

    def joined(item: Any, axis: int) -> Expression:
        if isinstance(item, list):
            return joining.concatenate([joined(inner, axis + 1) for inner in item], axis)
        return with_rank(to_operand(item), max(*ranks, depths[0]))

    return joined(arrays, -depths[0])


def diff(a: Any, n: int = 1, axis: Any = -1, prepend: Any = None, append: Any = None) -> Expression:
    array = to_expression(a)
    if not n:
        return array
    if n < 0 or not array.ndim:
        raise ValueError(f"diff needs an array with axes and an order from 0 up, not {n}")
    number = array.axis_number(axis)
    edge = resized(array.shape, number, 1)
    given: list[Any] = [prepend, array, append]
    pieces = [
        own if (operand := to_operand(own)).ndim else operand.broadcast_to(edge)
        for own in given
        if own is not None
    ]
    array = joining.concatenate(pieces, number) if len(pieces) > 1 else array
    for _ in range(n):
        later = indexing.index_along(array, number, slice(1, None))
        earlier = indexing.index_along(array, number, slice(-1))
        less = np.not_equal if array.dtype == bool else np.subtract
        node = elementwise.call(less, from_node(later.node), from_node(earlier.node)).node
        # A difference lies between its two values.
        offset = 0.5 if earlier.meta.axes[number].has_spacing else 0
        meta = earlier.meta.moved([offset if i == number else 0 for i in range(array.ndim)])
        array = Expression(
            node, replace(meta, kind="image").with_other_positions(number).with_new_values()
        )
    return array
