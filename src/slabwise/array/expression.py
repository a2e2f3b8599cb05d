"""A node together with its metadata: what an `Array` holds, and what operations work on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.geometry.index_map import IndexMap
from slabwise.geometry.regions import Shape
from slabwise.geometry.space import Meta
from slabwise.graph.node import Node, walk
from slabwise.graph.reducers import Unchanged
from slabwise.graph.summaries import Reduction
from slabwise.graph.view import view

_COSTLY = 4


@dataclass(frozen=True, eq=False, slots=True)
class Expression:
    node: Node
    meta: Meta

    @property
    def shape(self) -> Shape:
        return self.node.shape

    @property
    def ndim(self) -> int:
        return len(self.node.shape)

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.node.dtype

    def viewed(self, index_map: IndexMap) -> Expression:
        node = self.node
        if node.cost >= _COSTLY and index_map.broadcasts:
            # Otherwise each frame of `movie - background` would make the background again.
            node = Reduction(Unchanged(node.dtype), [node], ())
        return Expression(view(node, index_map), self.meta.viewed(index_map))

    def broadcast_to(self, shape: Shape) -> Expression:
        return (
            self if shape == self.shape else self.viewed(IndexMap.broadcasting(self.shape, shape))
        )

    def axis_number(self, axis: Any) -> int:
        """An axis given by its number, which may be negative, or by its name."""
        if not isinstance(axis, str):
            return int(np.lib.array_utils.normalize_axis_index(axis, self.ndim))
        names = self.meta.names
        if not names or axis not in names:
            remedy = f"the axes are {names}" if names else "name them with .with_meta(axes=...)"
            raise ValueError(f"no axis is named {axis!r}; {remedy}")
        return names.index(axis)

    def axis_numbers(self, axes: Any) -> tuple[int, ...]:
        """One axis or several, as distinct numbers. None means all."""
        if axes is None:
            return tuple(range(self.ndim))
        if isinstance(axes, str) and axes not in (self.meta.names or ()):
            # "zy" is short for two axes, and "sample" is a slip.
            axes = tuple(axes) if set(axes) <= set(self.meta.names or ()) else [axes]
        numbers = tuple(map(self.axis_number, axes if np.ndim(axes) else [axes]))
        if len(set(numbers)) < len(numbers):
            raise ValueError(f"repeated axis in {axes}")
        return numbers

    def __reduce__(self) -> tuple[Any, ...]:
        # With inputs pickled before their consumers, no expression is too deep for pickle.
        return _from_nodes, (walk([self.node]), self.meta)


def _from_nodes(nodes: list[Node], meta: Meta) -> Expression:
    return Expression(nodes[-1], meta)
