"""Voxels that were painted over an array. The array itself stays as it is."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from slabwise.geometry.grids import overlaps, regular_grid
from slabwise.geometry.regions import Region, Shape, box_of, select, shape_of
from slabwise.graph.node import Node, Run, Values
from slabwise.runtime.buffers import allocate

_BLOCK_EDGE = 64


class _Block(NamedTuple):
    is_painted: Values
    values: Values


class Edits:
    """The painted voxels, in small squares of each plane. A change makes new `Edits`."""

    def __init__(self, shape: Shape, blocks: Mapping[Shape, _Block] | None = None) -> None:
        self._shape, self._blocks = shape, dict(blocks or {})
        self._edges = (*(1,) * (len(shape) - 2), _BLOCK_EDGE, _BLOCK_EDGE)
        self._cells = np.array(list(self._blocks), np.int64).reshape(-1, len(shape))

    def __bool__(self) -> bool:
        return bool(self._blocks)

    def changed(self, region: Region, values: Values, original: Values) -> Edits:
        """With `values` in a box. Those that equal the array's `original` values are not edits."""
        blocks, differs = dict(self._blocks), values != original
        for cell, in_region, in_cell in overlaps(regular_grid(self._shape, self._edges), region):
            if cell in blocks:
                block = _Block(*map(np.copy, blocks.pop(cell)))
            elif differs[in_region].any():
                block = _Block(np.zeros(self._edges, bool), np.zeros(self._edges, values.dtype))
            else:
                continue
            block.is_painted[box_of(in_cell)] = differs[in_region]
            block.values[box_of(in_cell)] = values[in_region]
            if block.is_painted.any():
                blocks[cell] = block
        return Edits(self._shape, blocks)

    def lay_over(self, region: Region, values: Values) -> None:
        """Paints on `values`, which hold the array's own values in a region."""
        corners = self._cells * self._edges
        starts, stops = (
            np.column_stack([indices.rank(own) for indices, own in zip(region, ends.T)])
            for ends in (corners, corners + self._edges)
        )
        for number in np.flatnonzero((starts < stops).all(axis=1)):
            box = tuple(map(slice, starts[number].tolist(), stops[number].tolist()))
            index = [
                indices.part(part.start, part.stop).shifted(-corner).as_index()
                for indices, part, corner in zip(region, box, corners[number].tolist())
            ]
            block = self._blocks[tuple(self._cells[number].tolist())]
            np.copyto(
                values[box], select(block.values, index), where=select(block.is_painted, index)
            )


class Edited(Node):
    """An array with edits over it."""

    def __init__(self, source: Node, edits: Edits) -> None:
        super().__init__(source.shape, source.dtype, [source])
        self._edits = edits

    def describe(self) -> str:
        return "lay painted voxels over it"

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        out[...] = inputs[0]
        self._edits.lay_over(region, out)
        return out
