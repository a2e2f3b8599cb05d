"""Carries the last plane along an axis, from one slab of the array to the next."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from slabwise.geometry.grids import NaturalGrid, Partition
from slabwise.geometry.indices import Indices, Stride
from slabwise.geometry.regions import Region, select, whole
from slabwise.graph.barriers.passes import Context, Materialize, Passes
from slabwise.graph.barriers.reduction import column_size, inline_bytes
from slabwise.graph.node import Node, Run, Values, deliver, natural_grid
from slabwise.graph.nodes.concatenate import concatenate
from slabwise.graph.nodes.view import region_view
from slabwise.runtime.buffers import item_bytes

Step = Callable[[Values, Values | None], Values]
"""Gives the results for a block, from its values and from the last plane of results before it."""


def scan(
    source: Node, axis: int, step: Step, dtype: np.dtype[Any], context: Context
) -> Passes[Node]:
    """Stores the results slab by slab. Each slab is one pass, parallel across the other axes.

    A slab is as thick as one region can be. So a short axis is one slab, and needs no pass at all.
    An outline has one pass for all the slabs, which read as much together.
    """
    length, longest = source.shape[axis], max(inline_bytes(context) // (2 * item_bytes(dtype)), 1)
    if _thickness(source, axis, longest) >= length:
        return _Scanned([source], axis, step, dtype)
    if context.is_outline or source.has_halo:
        # Each slab would compute its neighbours' edges again.
        source = yield Materialize([source])
    if context.is_outline:
        return source
    cuts, thickness = natural_grid([source])[axis], max(_thickness(source, axis, longest), 1)
    slabs: list[Node] = []
    start = 0
    while start < length:
        stop = min(start + thickness, length)
        if cuts is not None and stop < length:
            # A slab ends where a chunk does, unless not even one line of a chunk would fit.
            low, high = cuts.bounds(cuts.cuts.count_below(stop + 1))
            stop = low if low > start else min(high, start + longest)
        inputs = [_planes(source, axis, Stride(start, stop))]
        if slabs:
            last = slabs[-1].shape[axis]
            inputs.append(_planes(slabs[-1], axis, Stride(last - 1, last)))
        slabs.append((yield Materialize([_Scanned(inputs, axis, step, dtype)])))
        start = stop
    return concatenate(slabs, axis)


def _thickness(source: Node, axis: int, size: int) -> int:
    """How many planes of one column of chunks hold `size` values."""
    return size // (column_size(source, (axis,)) // source.shape[axis])


def _along(region: Region, axis: int, part: Indices) -> Region:
    return (*region[:axis], part, *region[axis + 1 :])


def _planes(node: Node, axis: int, part: Indices) -> Node:
    return region_view(node, _along(whole(node.shape), axis, part))


class _Scanned(Node):
    """One slab's results. Its inputs are the slab's values, and then the plane before it if any."""

    def __init__(self, inputs: Sequence[Node], axis: int, step: Step, dtype: np.dtype[Any]) -> None:
        super().__init__(inputs[0].shape, dtype, inputs)
        self._axis, self._step = axis, step

    def describe(self) -> str:
        return f"scan along axis {self._axis}"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        grid = list(input_grids[0])
        grid[self._axis] = Partition(self.shape[self._axis])
        return tuple(grid)

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        parts = Stride(0, region[self._axis].last + 1), Stride(0, 1)
        return [(node, _along(region, self._axis, part)) for node, part in zip(self.inputs, parts)]

    def working_bytes(self, region: Region, run: Run) -> int:
        return self.result_bytes(self.requests(region)[0][1])

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        results = self._step(inputs[0], inputs[1] if len(inputs) > 1 else None)
        wanted = [*[slice(None)] * self._axis, region[self._axis].as_index()]
        return deliver(select(results, wanted), out)
