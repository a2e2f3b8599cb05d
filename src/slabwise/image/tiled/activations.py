"""Turns a network's logits into probabilities."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from slabwise.array import elementwise
from slabwise.array.wrapping import from_node, to_expression
from slabwise.geometry.grids import NaturalGrid, Partition
from slabwise.geometry.indices import Stride
from slabwise.geometry.regions import Region, places_in, select
from slabwise.graph.node import Node, Run, Values, deliver

ACTIVATIONS = (None, "softmax", "sigmoid")


class _Softmax(Node):
    effort = 4

    def __init__(self, source: Node, axis: int) -> None:
        super().__init__(source.shape, source.dtype, [source])
        self._axis = axis

    def describe(self) -> str:
        return f"softmax along axis {self._axis}"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        grid, axis = input_grids[0], self._axis
        return *grid[:axis], Partition(self.shape[axis]), *grid[axis + 1 :]

    def worked_region(self, region: Region) -> Region:
        return *region[: self._axis], Stride(0, self.shape[self._axis]), *region[self._axis + 1 :]

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return [(self.inputs[0], self.worked_region(region))]

    def working_bytes(self, region: Region, run: Run) -> int:
        return 2 * self.result_bytes(self.worked_region(region))

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        values = inputs[0] - inputs[0].max(self._axis, keepdims=True)
        np.exp(values, out=values)
        # One channel after another, since NumPy's own order depends on the region's shape.
        values /= np.expand_dims(sum(np.moveaxis(values, self._axis, 0)), self._axis)
        return deliver(select(values, places_in(self.worked_region(region), region)), out)


def activated(logits: Node, axis: int, activation: str | None) -> Node:
    """`axis` is that of the channels."""
    if activation == "sigmoid":
        from scipy.special import expit

        return to_expression(elementwise.apply_ufunc(expit, [from_node(logits)])).node
    return _Softmax(logits, axis) if activation else logits
