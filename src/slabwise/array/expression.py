"""A node together with its metadata: what an `Array` holds, and what operations work on."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.geometry.index_map import IndexMap
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.regions import Shape
from slabwise.graph.barriers.barrier import Stored
from slabwise.graph.node import Node, walk
from slabwise.graph.nodes.view import view

_COSTLY = 4
"""A node of at least this cost is stored before it is broadcast, and not computed repeatedly."""


@dataclass(frozen=True, eq=False, slots=True)
class Expression:
    """A lazy array inside the library: the node that computes its values, and their metadata."""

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
        if node.cost >= _COSTLY and (
            index_map.broadcasts_widely or (index_map.broadcasts and node.has_halo)
        ):
            # Otherwise each frame of `movie - background` would make the background again.
            node = Stored("broadcast operand", node)
        return Expression(view(node, index_map), self.meta.viewed(index_map))

    def broadcast_to(self, shape: Shape) -> Expression:
        return (
            self if shape == self.shape else self.viewed(IndexMap.broadcasting(self.shape, shape))
        )

    def axis_number(self, axis: Any) -> int:
        return self.meta.axis_number(axis)

    def axis_numbers(self, axes: Any) -> tuple[int, ...]:
        return self.meta.axis_numbers(axes)

    def __reduce__(self) -> tuple[Any, ...]:
        # With inputs pickled before their consumers, no expression is too deep for pickle.
        return _from_nodes, (walk([self.node]), self.meta)


def _from_nodes(nodes: list[Node], meta: Meta) -> Expression:
    return Expression(nodes[-1], meta)
