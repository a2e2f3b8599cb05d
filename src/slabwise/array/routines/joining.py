"""NumPy's functions that join arrays, pad them, and make constant ones."""

from __future__ import annotations

import operator
from collections.abc import Iterable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.elementwise import astype, refuse_out
from slabwise.array.expression import Expression
from slabwise.array.routines.rearranging import expand_dims, with_rank
from slabwise.array.wrapping import from_node, to_expression, to_operand
from slabwise.geometry.index_map import IndexMap, Selection
from slabwise.geometry.interpolation.splines import Border
from slabwise.geometry.metadata.aligning import joined
from slabwise.geometry.regions import Shape, resized
from slabwise.graph.node import Node, Values
from slabwise.graph.nodes import concatenate as nodes
from slabwise.graph.nodes.sources import InMemory
from slabwise.graph.nodes.view import view

PAD_MODES = ("constant", "edge", "reflect", "symmetric", "wrap", "empty")
MAX_BORDER = 2**24
"""For the modes that repeat values, whose positions are listed."""


def concatenate(
    arrays: Iterable[Any],
    axis: Any = 0,
    out: Any = None,
    *,
    dtype: Any = None,
    casting: str = "same_kind",
) -> Expression:
    refuse_out(out)
    pieces = [to_operand(array) for array in arrays]
    if not pieces[0].ndim:
        raise ValueError("arrays without axes cannot be concatenated")
    named = next((piece for piece in pieces if piece.meta.names), pieces[0])
    axis, first = (named if isinstance(axis, str) else pieces[0]).axis_number(axis), pieces[0].shape
    for number, piece in enumerate(pieces):
        if piece.ndim != len(first) or resized(piece.shape, axis, first[axis]) != first:
            raise ValueError(
                f"arrays must match except along axis {axis}, but the one at index 0 has shape "
                f"{first} and the one at index {number} has shape {piece.shape}"
            )
    if dtype is None:
        dtype = np.result_type(*dict.fromkeys(piece.dtype for piece in pieces))
    pieces = [astype(piece, dtype, casting=casting) for piece in pieces]
    if len({piece.dtype for piece in pieces}) > 1:
        return concatenate(pieces, axis)
    node = nodes.concatenate([piece.node for piece in pieces], axis)
    pieces = [piece for piece in pieces if piece.shape[axis]] or pieces[:1]
    shapes = [piece.shape for piece in pieces]
    return Expression(node, joined([piece.meta for piece in pieces], shapes, axis))


def stack(arrays: Iterable[Any], axis: int = 0, out: Any = None, **keywords: Any) -> Expression:
    pieces = [to_operand(array) for array in arrays]
    for number, piece in enumerate(pieces):
        if piece.shape != pieces[0].shape:
            raise ValueError(
                f"all arrays must have the same shape, but the one at index 0 has "
                f"{pieces[0].shape} and the one at index {number} has {piece.shape}"
            )
    return concatenate([expand_dims(piece, axis) for piece in pieces], axis, out, **keywords)


def vstack(tup: Iterable[Any], **keywords: Any) -> Expression:
    return concatenate([with_rank(to_operand(array), 2) for array in tup], 0, **keywords)


def hstack(tup: Iterable[Any], **keywords: Any) -> Expression:
    pieces = [with_rank(to_operand(array), 1) for array in tup]
    return concatenate(pieces, min(pieces[0].ndim - 1, 1), **keywords)


def constant(value: Values, shape: Shape) -> Node:
    return view(InMemory(value), IndexMap.broadcasting(value.shape, shape))


def full_like(
    a: Any,
    fill_value: Any,
    dtype: Any = None,
    order: Any = None,
    subok: Any = True,
    shape: Any = None,
) -> Expression:
    array = to_expression(a)
    value = np.full(np.shape(fill_value), fill_value, array.dtype if dtype is None else dtype)
    if shape is not None:
        return from_node(constant(value, np.broadcast_shapes(shape)))
    return Expression(constant(value, array.shape), array.meta.with_new_values())


def zeros_like(a: Any, dtype: Any = None, *rest: Any, **more: Any) -> Expression:
    return full_like(a, np.zeros((), a.dtype if dtype is None else dtype), dtype, *rest, **more)


def ones_like(a: Any, dtype: Any = None, *rest: Any, **more: Any) -> Expression:
    return full_like(a, 1, dtype, *rest, **more)


def pad(array: Any, pad_width: Any, mode: Any = "constant", **keywords: Any) -> Expression:
    padded = to_expression(array)
    if mode not in PAD_MODES or keywords.pop("reflect_type", "even") != "even":
        raise ValueError(f"slabwise pads in the modes {', '.join(PAD_MODES)}, and reflects evenly")
    values = _pairs(
        "constant_values",
        keywords.pop("constant_values", 0) if mode == "constant" else 0,
        padded.ndim,
    )
    if keywords:
        raise ValueError(f"unsupported keyword arguments for mode {mode!r}: {set(keywords)}")
    if isinstance(pad_width, Mapping):
        by_axis = {padded.axis_number(axis): width for axis, width in pad_width.items()}
        pad_width = [np.broadcast_to(by_axis.get(axis, 0), 2) for axis in range(padded.ndim)]
    widths = _pairs("pad_width", pad_width, padded.ndim)
    if widths.dtype.kind not in "iu":
        raise TypeError(f"pad_width must be whole numbers, not {pad_width!r}")
    if (widths < 0).any():
        raise ValueError(f"pad_width cannot be negative, as {pad_width!r} is")
    node, meta = padded.node, padded.meta.moved([-before for before, _ in widths.tolist()])
    for axis, (before, after) in enumerate(widths.tolist()):
        if not before and not after:
            continue
        if mode in ("constant", "empty"):
            ends = np.pad(np.zeros(1, node.dtype), 1, constant_values=tuple(values[axis]))
            first = constant(ends[0, ...], resized(node.shape, axis, before))
            last = constant(ends[2, ...], resized(node.shape, axis, after))
        else:
            length = node.shape[axis]
            first = _border(node, axis, range(-before, 0), mode)
            last = _border(node, axis, range(length, length + after), mode)
        node = nodes.concatenate([first, node, last], axis)
        meta = meta.with_other_positions(axis)
    return Expression(node, meta)


def _pairs(name: str, value: Any, rank: int) -> Values:
    try:
        return np.broadcast_to(value, (rank, 2)) if rank else np.zeros((0, 2), int)
    except ValueError:
        raise ValueError(f"{name} must give one pair, or one for each of {rank} axes") from None


def _border(node: Node, axis: int, outside: range, mode: str) -> Node:
    """The values that `mode` puts at positions beyond the ends of an axis."""
    length = node.shape[axis]
    if not length:
        raise ValueError(f"can't extend the empty axis {axis} in mode {mode!r}")
    if len(outside) > MAX_BORDER:
        raise ValueError(
            f"a border of {len(outside):,} in mode {mode!r} is over the limit of {MAX_BORDER:,}"
        )
    border = Border(
        length, {"edge": "nearest", "reflect": "mirror", "symmetric": "reflect"}.get(mode, mode)
    )
    positions = border.fold(np.arange(outside.start, outside.stop))
    return view(node, IndexMap.along(node.shape, {axis: Selection.of_array(positions)}))


def roll(array: Expression, shift: Any, axis: Any) -> Expression:
    node, meta, names = array.node, array.meta, array.meta.channel_names
    for steps, along in np.broadcast(shift, axis):
        number = array.axis_number(along)
        positions = range(node.shape[number])
        cut = -operator.index(steps) % max(len(positions), 1)
        parts = [{number: Selection.of_range(part)} for part in (positions[cut:], positions[:cut])]
        node = nodes.concatenate([view(node, IndexMap.along(node.shape, p)) for p in parts], number)
        meta = meta.with_other_positions(number) if cut else meta
        if names and number == meta.find("c"):
            names = names[cut:] + names[:cut]
    return Expression(node, replace(meta, channel_names=names))
