"""Removes the objects that touch a frame's border."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.array import elementwise
from slabwise.array.core import Array
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.wrapping import from_node
from slabwise.geometry.indices import Stride
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Region, Shape, whole
from slabwise.graph.barriers.barrier import PerFrame
from slabwise.graph.barriers.passes import Constraints, Context, Fold, Passes
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.nodes.view import region_view
from slabwise.image import filter_arguments as read
from slabwise.image.arguments import mixed_axes
from slabwise.image.objects.label import label


def _distinct(region: Region, values: Sequence[Values], run: Run) -> Values:
    return np.unique(values[0][values[0] != 0])


def _cleared(values: Values, components: Values, is_kept: Values) -> Values:
    return np.asarray(values * is_kept.take(components, mode="clip"))


class _Cleared(PerFrame):
    """Its inputs are the labels, and their connected components, which no two frames share."""

    name = "objects at the border"

    def __init__(self, labels: Node, components: Node, axes: Shape, bordered: Shape) -> None:
        """The objects reach along `axes`, of which only the `bordered` ones have a border."""
        super().__init__(labels.shape, labels.dtype, [labels, components], axes)
        self._bordered = bordered

    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        values, components = self.parts(scope)
        touching, everything = np.empty(0, components.dtype), whole(components.shape)
        for axis in self._bordered:
            last = components.shape[axis] - 1
            face = (*everything[:axis], Stride(0, last + 1, max(last, 1)), *everything[axis + 1 :])
            wanted = Constraints(bytes_per_value=12)
            found = yield Fold(
                [region_view(components, face)], _distinct, np.union1d, constraints=wanted
            )
            touching = touching if found is None else np.union1d(touching, found)
        is_kept = np.ones(int(touching.max(initial=0)) + 2, bool)
        is_kept[touching] = False
        operands = [from_node(values), from_node(components)]
        return elementwise.apply("clear", _cleared, operands, inner_bytes=9, is_kept=is_kept).node


@explaining_keywords
def clear_border(labels: Any, *, axes: Any = None) -> Array:
    """`skimage.segmentation.clear_border`: without the objects that touch the border, lazily.

    An object is a connected group of equal values, corners included, in labels or in a mask. Only
    the spatial axes have borders, so the first and last frames keep their inner objects.
    `axes` names others, as "yx" does for a stack whose objects all reach its top or bottom.

    >>> import slabwise as sw
    >>> sw.clear_border([2, 2, 0, 7, 7, 0, 5]).compute()
    array([0, 0, 0, 7, 7, 0, 0])
    """
    array = read.numbers("clear_border", labels)
    if array.dtype.kind == "f":
        raise TypeError(f"labels must be integers or a mask, not {array.dtype}; use .astype(...)")
    bordered = mixed_axes(array, axes)
    if thin := [i for i in bordered if 0 < array.shape[i] <= 2 < max(array.shape)]:
        warn(
            f"{array.meta.axes[thin[0]].name or f'axis {thin[0]}'} is so short that every object "
            'touches the border, and is removed; name the other axes, as in axes="yx"'
        )
    joined = sorted({*bordered, *array.meta.spatial_axes})
    components = label(array, None, axes=joined, by_value=True)._expression.node
    node = _Cleared(array.node, components, tuple(joined), bordered)
    return Array(read.in_place_of(array, node, None if array.dtype == bool else "labels"))
