"""Looks up the values of a lazy integer array in a table that is held in memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from slabwise.geometry.grids import NaturalGrid, Partition
from slabwise.geometry.regions import Region, size_of
from slabwise.graph.node import Node, Run, Values, deliver
from slabwise.runtime.buffers import item_bytes


def look_up(positions: Values, table: Values) -> Values:
    """`table[positions]`, without copying the table."""
    if positions.size and positions.dtype == np.uint64 and positions.max() >= len(table):
        # NumPy would take those from 2**63 on for negative positions.
        raise IndexError(
            f"index {positions.max()} is out of bounds for axis 0 with size {len(table)}"
        )
    positions = positions.astype(np.intp, copy=False)
    # `take` is several times faster for rows, but it first copies a table that is strided.
    is_direct = table.flags.c_contiguous and table.flags.aligned and len(table)
    return np.asarray(table.take(positions, axis=0) if is_direct else table[positions])


class LookedUpRows(Node):
    """For each position in the input, that row of a table, along a new last axis.

    A table of single values needs no node, since `look_up` is then an element-wise step.
    """

    def __init__(self, positions: Node, table: Values, dtype: np.dtype[np.generic]) -> None:
        super().__init__((*positions.shape, table.shape[1]), dtype, [positions])
        self._table = table

    def describe(self) -> str:
        return f"look up rows of {self.shape[-1]} values in a table"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return *input_grids[0], Partition(self.shape[-1])

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return [(self.inputs[0], region[:-1])]

    def working_bytes(self, region: Region, run: Run) -> int:
        # The positions as 64-bit integers, and the whole rows.
        return size_of(region[:-1]) * (8 + self.shape[-1] * item_bytes(self.dtype))

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        rows = look_up(inputs[0], self._table)[..., region[-1].as_index()]
        return deliver(rows.astype(self.dtype, copy=False), out)
