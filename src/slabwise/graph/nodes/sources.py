"""The leaves of an expression: stored arrays, and arrays in memory."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from slabwise.geometry.grids import (
    NaturalGrid,
    Overlap,
    Partition,
    cell_of,
    overlaps,
    touched_cells,
)
from slabwise.geometry.indices import Stride
from slabwise.geometry.regions import Region, Shape, box_of, crop, select, shape_of, size_of
from slabwise.graph.bulk import fill_in_bulk, suits_bulk
from slabwise.graph.cache import Busy, chunk_cache
from slabwise.graph.node import Node, Run, Values, deliver, walk
from slabwise.graph.nodes.view import View
from slabwise.graph.reader import Reader, native
from slabwise.runtime.buffers import allocate, copy_rows, item_bytes
from slabwise.runtime.threads import for_each

_FEW_BYTES = 2**18


class Source(Node):
    """Reads only the chunks that hold a requested value.

    Decoding costs the same however small the region, so the planner counts it apart.
    """

    reader: Reader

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
        decoding_bytes = (self._threads(region) - 1) * self.reader.decoding_bytes
        if not listed:
            return decoding_bytes
        picked = math.prod(
            min(len(indices), edge) if isinstance(indices, Stride) else edge
            for indices, edge in zip(region, self.reader.chunks)
        )
        picking_bytes = min(len(listed), 2) * picked * item_bytes(self.dtype)
        return decoding_bytes + 16 * sum(listed) + self._threads(region) * picking_bytes

    def _threads(self, region: Region) -> int:
        if self.reader.concurrency == 1:
            return 1
        return min(self.reader.concurrency, size_of(touched_cells(self.reader.grid, region)))

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        if self.reader.picks_values:
            self.reader.fill(region, out)
            return out
        if suits_bulk(self.reader, min(run.size, self.size)):
            fill_in_bulk(self.reader, region, out, run)
            return out
        wanted: Iterable[Overlap] = overlaps(self.reader.grid, region)
        if (threads := self._threads(region)) > 1:
            for_each(functools.partial(self._copy, out=out, run=run, wait=True), wanted, threads)
            return out
        if order := self.reader.stream_order:
            wanted = sorted(wanted, key=lambda overlap: [overlap.cell[axis] for axis in order])
        # Threads that need the same chunks share out the decoding, rather than queue for each.
        postponed = []
        for overlap in wanted:
            try:
                self._copy(overlap, out, run, wait=bool(order))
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
            if reader.stream_order and run.keeps_chunks:
                self._catch_up(cell, run)
            values = reader.cached(cell, run.keeps_chunks, wait)
        if values is None:
            crop(out, in_region)[...] = reader.fill_value
        else:
            copy_rows(select(values, [i.as_index() for i in in_cell]), crop(out, in_region))

    def _catch_up(self, cell: Shape, run: Run) -> None:
        """Caches the chunks that a stream must pass over, since other regions will want them."""
        passed = None
        # The same chunk again was cached already, and so did not move the stream.
        while (earlier := self.reader.chunk_before(cell)) is not None and earlier != passed:
            if chunk_cache.has((self.reader.cache_name, cell)):
                return
            run.check()
            self.reader.cached(passed := earlier, run.keeps_chunks)


class InMemory(Node):
    """A NumPy array, which is referred to and not copied."""

    def __init__(self, values: Values) -> None:
        super().__init__(values.shape, native(values.dtype))
        self.values = values

    def describe(self) -> str:
        return "constant" if math.prod(self.shape) == 1 else "array in memory"

    def values_in_memory(self) -> Values:
        return self.values

    def working_bytes(self, region: Region, run: Run) -> int:
        return 0 if all(isinstance(i, Stride) for i in region) else self.result_bytes(region)

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        values = select(self.values, [indices.as_index() for indices in region])
        if out is None and not (values.dtype.isnative and values.flags.aligned):
            out = allocate(values.shape, self.dtype)
        return deliver(values, out)


def blank(shape: Shape, dtype: np.dtype[Any]) -> Node:
    """Zeros that take no memory."""
    return InMemory(np.broadcast_to(np.zeros((), dtype), shape))


def is_blank(node: Node) -> bool:
    """Whether the node is like those of `blank`, which can be told without looking at each."""
    if not isinstance(node, InMemory) or any(node.values.strides) or node.dtype.hasobject:
        return False
    return not any(node.values.flat[:1].tobytes())


def from_cached_chunk(node: Node) -> Values | None:
    """The node's values, if they are a few of one cached chunk. A job takes ten times as long."""
    if not (isinstance(node, View) and 0 < node.nbytes <= _FEW_BYTES):
        return None
    if (reader := node.inputs[0].reader) is None or reader.reads_parts:
        return None
    cell = cell_of(reader.grid, region := node.index_map.source_region())
    bounds = [*map(Partition.bounds, reader.grid, cell)]
    is_within = all(indices.last < stop for indices, (_, stop) in zip(region, bounds))
    if not (is_within and chunk_cache.has((reader.cache_name, cell))):
        return None
    # If the store has been replaced, this disowns its chunks.
    reader.replacements()
    if (chunk := chunk_cache.peek((reader.cache_name, cell))) is None:
        return None
    values = select(chunk, [i.shifted(-start).as_index() for i, (start, _) in zip(region, bounds)])
    return np.array(node.index_map.source_to_view(values), node.dtype, order="C")


def readers_of(roots: Sequence[Node]) -> list[Reader]:
    return list(dict.fromkeys(node.reader for node in walk(roots) if node.reader))
