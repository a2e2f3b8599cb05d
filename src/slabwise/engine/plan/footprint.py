"""Measures what one region reads and computes, without reading it. All planning rests on this."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

from slabwise.geometry.grids import touched_cells
from slabwise.geometry.regions import Region, enclosing, size_of
from slabwise.graph.cache import ENTRY_OVERHEAD_BYTES
from slabwise.graph.node import Node
from slabwise.graph.reader import Reader
from slabwise.graph.schedule import Schedule
from slabwise.runtime.buffers import item_bytes

_ROW_OVERHEAD = 16
_CALL_BYTES = 2**13
"""What finding and opening a chunk costs, in bytes that could be decoded meanwhile."""


@dataclass(frozen=True)
class Reads:
    """A number of chunks, and their decoded bytes."""

    chunks: float = 0
    bytes: float = 0
    counted: float = 0
    """How many of the chunks `counters` would count."""

    def __add__(self, other: Reads) -> Reads:
        return Reads(
            self.chunks + other.chunks, self.bytes + other.bytes, self.counted + other.counted
        )

    def __mul__(self, factor: float) -> Reads:
        return Reads(self.chunks * factor, self.bytes * factor, self.counted * factor)

    @property
    def cached_bytes(self) -> float:
        return self.bytes + self.chunks * ENTRY_OVERHEAD_BYTES

    @property
    def cost(self) -> float:
        return self.bytes + self.chunks * _CALL_BYTES


@dataclass
class Footprint:
    """What one region reads and computes."""

    summed: Reads = field(default_factory=Reads)
    """A chunk counts once for each request that touches it."""
    distinct: Reads = field(default_factory=Reads)
    used_bytes: int = 0
    cells: dict[Reader, Region] = field(default_factory=dict)
    """For each source, the numbers of the chunks that are touched along each axis."""
    largest_size: int = 0
    """How many values the largest step makes."""
    work: int = 0
    """The effort of all steps, with a little more for each row that they begin."""
    called_size: int = 0
    """How many values are passed to the user's functions."""
    cached_size: int = 0
    """How many values are asked of the nodes that cache their results."""
    gap_bytes: int = 0
    """What short runs of a file cost beyond their own bytes. No cache saves that."""
    stream_start: int = 0
    stream_bytes: int = 0
    """Where the wanted chunks begin in sources that are streams, and how far they are spread."""

    @property
    def readers(self) -> tuple[Reader, ...]:
        return tuple(self.cells)

    @property
    def is_partial_read(self) -> bool:
        """Whether only a small part of each chunk is used, as of a volume by a plane."""
        return 0 < self.used_bytes * 8 <= self.distinct.bytes

    def cost(self, reading_weight: float) -> float:
        """About the time that it takes, where decoding a byte or adding two numbers takes 1."""
        return self.work + reading_weight * self.summed.cost + self.gap_bytes


def footprint(roots: Sequence[Node], region: Region) -> Footprint:
    found, requests = Footprint(), dict[Reader, list[Region]]()
    for step in Schedule(roots, region, is_rough=True).steps if size_of(region) else []:
        node, made = step.node, step.node.worked_region(step.region)
        size = size_of(made)
        if node.reader:
            requests.setdefault(node.reader, []).append(made)
        found.largest_size = max(found.largest_size, size)
        found.work += size * node.effort + _ROW_OVERHEAD * size_of(made[:-1])
        if node.calls_user:
            found.called_size += sum(size_of(request.region) for request in step.inputs)
        if node.caches_results:
            found.cached_size += size
    for reader, regions in requests.items():
        _add_reads(found, reader, regions)
    return found


def _add_reads(found: Footprint, reader: Reader, regions: Sequence[Region]) -> None:
    cells = [touched_cells(reader.grid, region) for region in regions]
    found.gap_bytes += sum(_gap_bytes(reader, region) for region in regions if reader.part_order)
    if reader.stream_order:
        first = min(_stream_position(reader, [i.first for i in own]) for own in cells)
        last = max(_stream_position(reader, [i.last for i in own]) for own in cells)
        found.stream_start += first * reader.chunk_bytes
        found.stream_bytes += (last + 1 - first) * reader.chunk_bytes
    chunks = sum(map(size_of, cells))
    used_bytes = sum(map(size_of, regions)) * item_bytes(reader.dtype)
    size_bytes = used_bytes if reader.reads_parts else chunks * reader.chunk_bytes
    reads = Reads(chunks, size_bytes, chunks if reader.is_counted else 0)
    found.cells[reader] = all_cells = enclosing(cells)
    found.summed += reads
    share = min(math.prod(map(len, all_cells)) / chunks, 1)
    found.distinct += reads if reader.reads_parts else reads * share
    found.used_bytes += used_bytes


def _gap_bytes(reader: Reader, region: Region) -> int:
    """Each gap between runs is either read, or skipped at the price of another call."""
    run_bytes = stride = item_bytes(reader.dtype)
    runs, total = size_of(region), 0
    for axis in reversed(reader.part_order or ()):
        indices = region[axis]
        step = stride * (indices.last - indices.first) // max(len(indices) - 1, 1)
        total += (runs - runs // len(indices)) * min(max(step - run_bytes, 0), _CALL_BYTES)
        run_bytes += stride * (indices.last - indices.first)
        runs, stride = runs // len(indices), stride * reader.shape[axis]
    return total


def _stream_position(reader: Reader, cell: Sequence[int]) -> int:
    position = 0
    for axis in reader.stream_order or ():
        position = position * len(reader.grid[axis]) + cell[axis]
    return position
