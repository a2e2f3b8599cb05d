"""`table[a]` for a table in memory and a lazy integer array, which stays lazy."""

from __future__ import annotations

from dataclasses import replace

import numpy as np

from slabwise.array.elementwise import apply
from slabwise.array.expression import Expression
from slabwise.array.wrapping import MAX_COPIED_BYTES
from slabwise.engine.computing import compute_nodes
from slabwise.geometry.metadata.attributes import follows_axis_order
from slabwise.geometry.metadata.space import STATED, Axis, Meta
from slabwise.graph.node import walk
from slabwise.graph.nodes.elementwise import Elementwise
from slabwise.graph.nodes.lookup import LookedUpRows, look_up
from slabwise.graph.nodes.sources import InMemory
from slabwise.graph.nodes.view import View

MAX_COLUMNS = 64


def is_table(array: Expression) -> bool:
    """Whether an array is in memory, and holds one value or one short row for each position.

    A small array also counts if it is made from such arrays by slicing and arithmetic.
    """
    node, meta = array.node, array.meta
    if meta.channel_names and meta.find("c") == 0:
        # Which channels are picked has to be known now, for their names.
        return False
    if array.ndim > 1:
        is_picture = meta.affine is not None or any(a.authority == STATED for a in meta.axes)
        if is_picture or array.ndim > 2 or array.shape[1] > MAX_COLUMNS:
            return False
    return isinstance(node, InMemory) or (
        node.nbytes <= MAX_COPIED_BYTES
        and all(isinstance(step, InMemory | View | Elementwise) for step in walk([node]))
    )


def looked_up(table: Expression, positions: Expression) -> Expression:
    """The entries of `table` at `positions`, with the axes and the place of `positions`."""
    values = table.node.values if isinstance(table.node, InMemory) else None
    if values is None:
        (values,) = compute_nodes([table.node])
    if table.ndim == 1:
        node = apply("look up", look_up, [positions], inner_bytes=8, table=values).node
    else:
        node = LookedUpRows(positions.node, values, table.dtype)
    return Expression(node, _result_meta(table, positions.meta.with_new_values()))


def _result_meta(table: Expression, meta: Meta) -> Meta:
    """`meta` is that of the positions. Whole numbers that are looked up by labels are labels."""
    is_relabelling = meta.kind == "labels" and table.ndim == 1 and table.dtype.kind in "iu"
    kind = "labels" if is_relabelling else table.meta.kind
    own = table.meta.without_place_attrs().without_attrs(follows_axis_order)
    meta = replace(meta, kind=kind, attrs={**meta.attrs, **own.attrs})
    if len(meta.axes) == 1 and meta.names is None:
        # As with a list of positions, the table's axis keeps its name.
        meta = replace(meta, axes=(replace(meta.axes[0], name=own.axes[0].name),))
    if table.ndim == 1:
        return meta
    if own.find("c") == 1 and meta.find("c") is None:
        meta = replace(meta, channel_names=own.channel_names)
    meta = meta.without_attrs(follows_axis_order)
    return replace(meta, axes=(*meta.axes, _column_axis(table, meta)))


def _column_axis(table: Expression, meta: Meta) -> Axis:
    """The axis along a table's rows. It is not space if `meta` says anything about its axes."""
    axis = table.meta.axes[1]
    if axis.name and meta.find(axis.name) is None:
        return axis
    if meta.names is None and meta.affine is None and len(meta.spatial_axes) == len(meta.axes):
        return Axis()
    if table.shape[1] in (3, 4) and table.dtype == np.uint8 and meta.find("c") is None:
        return Axis("c", is_colour=True)
    return Axis(is_space=False)
