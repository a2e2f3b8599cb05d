"""Nodes that must read much of their input before they can give any value.

A reduction, a percentile and a labelling are such barriers. The engine finds the part that a job
needs, runs the barrier's passes for it, and puts what they return in the barrier's place.
"""

from __future__ import annotations

import math
from abc import abstractmethod
from collections.abc import MutableMapping, Sequence
from typing import Any, cast

import numpy as np

from slabwise.geometry.grids import NaturalGrid
from slabwise.geometry.indices import Stride
from slabwise.geometry.regions import Region, Shape, whole
from slabwise.geometry.tuning import tuning
from slabwise.graph.barriers.passes import Context, Materialize, Passes
from slabwise.graph.barriers.results import LARGE_RESULTS_KEPT, Results
from slabwise.graph.node import Node, Run, Values, walk
from slabwise.graph.nodes.view import region_view
from slabwise.graph.reader import Reader


class Barrier(Node):
    """A node whose passes the engine runs first, and which it then replaces by their result.

    A subclass gives `passes`. If a part can run alone, it also gives `scope` and `input_regions`.
    """

    is_barrier = True
    name: str
    holds_values = False
    """True if the replacement has all of its values, and is kept even over a user's function."""
    is_data_dependent = False
    """True if the values decide how many passes follow those that `explain` shows."""

    def __init__(self, shape: Shape, dtype: np.dtype[Any], inputs: Sequence[Node]) -> None:
        super().__init__(shape, dtype, inputs)
        readers, calls_user = upstream(inputs)
        self.results = Results(readers, self.holds_values or not calls_user)

    def describe(self) -> str:
        return self.name

    def scope(self, region: Region) -> Region:
        """The part of this node that is computed when `region` is needed."""
        return whole(self.shape)

    def input_regions(self, scope: Region) -> list[Region]:
        """What the passes for `scope` may read of each input."""
        return [whole(node.shape) for node in self.inputs]

    def parts(self, scope: Region) -> list[Node]:
        """The `input_regions` of `scope`, as nodes."""
        return list(map(region_view, self.inputs, self.input_regions(scope)))

    @abstractmethod
    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        """Returns the replacement: a node with the shape of `scope`, or of the whole barrier.

        Given the same results, it must ask for the same passes, since resuming replays them.
        """

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return []

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        raise AssertionError("the engine replaces a barrier before it fills any region")


class PerFrame(Barrier):
    """A barrier that needs all of its inputs along `axes`. Each frame across them runs alone.

    Its inputs have one shape. It keeps their other axes, and may add axes at the end.
    """

    def __init__(
        self, shape: Shape, dtype: np.dtype[Any], inputs: Sequence[Node], axes: Shape
    ) -> None:
        super().__init__(shape, dtype, inputs)
        self.axes = axes

    def _is_whole(self, axis: int) -> bool:
        return axis in self.axes or axis >= len(self.inputs[0].shape)

    def scope(self, region: Region) -> Region:
        pairs = enumerate(zip(self.shape, region))
        return tuple(Stride(0, n) if self._is_whole(axis) else part for axis, (n, part) in pairs)

    def input_regions(self, scope: Region) -> list[Region]:
        return [along_whole(self.inputs[0].shape, self.axes, scope)] * len(self.inputs)

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        grid, given = super().natural_grid(input_grids), self.inputs[0].shape
        return tuple(
            grid[axis] if given[axis : axis + 1] == (n,) else None
            for axis, n in enumerate(self.shape)
        )


def along_whole(shape: Shape, axes: Shape, region: Region) -> Region:
    """A region of `shape`: all of it along `axes`, and `region` along the others."""
    return tuple(Stride(0, n) if axis in axes else region[axis] for axis, n in enumerate(shape))


class Stored(PerFrame):
    """Its input, computed once before its consumers, which would otherwise each compute it."""

    def __init__(self, name: str, source: Node, axes: Shape = ()) -> None:
        super().__init__(source.shape, source.dtype, [source], axes)
        self.name = name

    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        stored: Node = yield Materialize(self.parts(scope))
        return stored


class _Frames(Stored):
    """Whole frames of a user's function, which are kept for the next request."""

    holds_values = True

    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        most_bytes = context.budget_bytes * tuning.shown_frame_share
        (part,) = self.parts(scope)
        frames = math.prod(n for axis, n in enumerate(part.shape) if axis not in self.axes)
        if frames > LARGE_RESULTS_KEPT:
            return self.inputs[0]
        stored: Node = yield Materialize([part], most_held_bytes=most_bytes)
        return stored


def lasting(root: Node, shared: MutableMapping[int, Results]) -> Node:
    """The same expression, which keeps from job to job what comes of the user's functions.

    `shared` holds those results by the `id` of the node that they are of.
    """
    made: dict[Node, Node] = {}
    for node in walk([root]):
        inputs = [made[child] for child in node.inputs]
        made[node] = node if tuple(inputs) == node.inputs else node.with_inputs(inputs)
        if node.frame_axes is not None:
            barrier: Barrier = _Frames("frames", made[node], node.frame_axes)
        elif isinstance(node, Barrier) and not node.results.are_lasting:
            barrier = cast(Barrier, node.with_inputs(inputs))
        else:
            continue
        barrier.results = shared.setdefault(id(node), Results(barrier.results.readers, True))
        made[node] = barrier
    return made[root]


def upstream(nodes: Sequence[Node]) -> tuple[tuple[Reader, ...], bool]:
    """What the nodes read, and whether a user's function could change them from job to job."""
    readers: dict[Reader, None] = {}
    calls_user = False
    for node in walk(nodes, lambda node: node.is_barrier):
        if isinstance(node, Barrier):
            readers |= dict.fromkeys(node.results.readers)
            calls_user |= not node.results.are_lasting
        elif node.reader:
            readers[node.reader] = None
        calls_user |= node.calls_user
    return tuple(readers), calls_user
