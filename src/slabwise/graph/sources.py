"""The leaves of an expression: stored arrays, and arrays in memory."""

from __future__ import annotations

import math
from collections.abc import Sequence

from slabwise.geometry.grids import NaturalGrid, Overlap, overlaps
from slabwise.geometry.indices import Stride
from slabwise.geometry.regions import Region, box_of, crop, select, shape_of
from slabwise.graph.buffers import allocate, item_bytes
from slabwise.graph.cache import Busy, chunk_cache
from slabwise.graph.node import Node, Run, Values, deliver, walk
from slabwise.graph.reader import Reader, native


class Source(Node):
    """Reads only the chunks that hold a requested value.

    Decoding costs the same however small the region, so the planner counts it apart.
    """

    def __init__(self, reader: Reader) -> None:
        super().__init__(reader.shape, reader.dtype)
        self.reader = reader

    def describe(self) -> str:
        return f"read {self.reader.name}"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return self.reader.grid

    def working_bytes(self, region: Region, run: Run) -> int:
        # Per listed axis: its positions, and a copy of what they pick from one chunk.
        listed = [len(indices) for indices in region if not isinstance(indices, Stride)]
        if not listed:
            return 0
        picked = math.prod(
            min(len(indices), edge) if isinstance(indices, Stride) else edge
            for indices, edge in zip(region, self.reader.chunks)
        )
        return 16 * sum(listed) + min(len(listed), 2) * picked * item_bytes(self.dtype)

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        # Threads that need the same chunks share out the decoding, rather than queue for each.
        postponed = []
        for overlap in overlaps(self.reader.grid, region):
            try:
                self._copy(overlap, out, run, wait=False)
            except Busy:
                postponed.append(overlap)
        for overlap in postponed:
            self._copy(overlap, out, run, wait=True)
        return out

    def _copy(self, overlap: Overlap, out: Values, run: Run, wait: bool) -> None:
        run.check()
        reader, (cell, in_region, in_cell) = self.reader, overlap
        if reader.reads_parts:
            values = reader.read(cell, box_of(in_cell))
            in_cell = tuple(indices.shifted(-indices.first) for indices in in_cell)
        else:
            values = chunk_cache.get(
                (reader.identity, cell),
                lambda: reader.read(cell),
                reader.chunk_bytes,
                keep=run.keeps_chunks,
                wait=wait,
            )
        if values is None:
            crop(out, in_region)[...] = reader.fill_value
        else:
            crop(out, in_region)[...] = select(values, [i.as_index() for i in in_cell])


class InMemory(Node):
    """A NumPy array, which is referred to and not copied."""

    def __init__(self, values: Values) -> None:
        super().__init__(values.shape, native(values.dtype))
        self.values = values

    def describe(self) -> str:
        return "constant" if math.prod(self.shape) == 1 else "array in memory"

    def working_bytes(self, region: Region, run: Run) -> int:
        return 0 if all(isinstance(i, Stride) for i in region) else self.result_bytes(region)

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        values = select(self.values, [indices.as_index() for indices in region])
        if out is None and not (values.dtype.isnative and values.flags.aligned):
            out = allocate(values.shape, self.dtype)
        return deliver(values, out)


def readers_of(roots: Sequence[Node]) -> list[Reader]:
    return list(dict.fromkeys(node.reader for node in walk(roots) if isinstance(node, Source)))
