"""How axes are cut into cells: the chunks of a store, or the regions of a plan."""

from __future__ import annotations

import itertools
import math
import random
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from slabwise.geometry.indices import (
    EMPTY,
    Indices,
    IntArray,
    Stride,
    distinct,
    is_contiguous,
    listed,
    union,
)
from slabwise.geometry.regions import Box, Region, Shape, slab_shape


class Partition:
    """An axis of `length` positions, cut just before each of `cuts`.

    Regular partitions cost the same for ten cells as for ten million.
    """

    __slots__ = ("cuts", "length")

    def __init__(self, length: int, cuts: Indices = EMPTY) -> None:
        self.length = length
        self.cuts = cuts

    @classmethod
    def regular(cls, length: int, edge: int) -> Partition:
        return cls(length, Stride(edge, length, edge))

    @classmethod
    def of_lengths(cls, lengths: Sequence[int]) -> Partition:
        """Cells of these lengths, end to end. Empty ones are left out."""
        ends = np.cumsum([length for length in lengths if length], dtype=np.int64)
        return cls(sum(lengths), listed(ends[:-1]))

    @classmethod
    def joined(cls, parts: Sequence[Partition]) -> Partition:
        """The parts end to end, with a cut between each two. None may be empty."""
        starts, offset = [], 0
        for part in parts:
            starts += [np.array([offset]), part.cuts.to_array() + offset]
            offset += part.length
        return cls(offset, listed(np.concatenate(starts)[1:]))

    def __len__(self) -> int:
        return len(self.cuts) + 1

    def bounds(self, cell: int) -> tuple[int, int]:
        cuts = self.cuts
        return cuts.at(cell - 1) if cell else 0, cuts.at(cell) if cell < len(cuts) else self.length

    def edges(self) -> IntArray:
        return np.concatenate([[0], self.cuts.to_array(), [self.length]]).astype(np.int64)

    def longest_cell(self) -> int:
        if isinstance(self.cuts, Stride):
            return max((0, min(1, len(self.cuts)), len(self.cuts)), key=self.cell_length)
        return int(np.diff(self.edges()).argmax())

    def cell_length(self, cell: int) -> int:
        start, stop = self.bounds(cell)
        return stop - start

    @property
    def longest(self) -> int:
        return self.cell_length(self.longest_cell())

    def groups(self, indices: Indices) -> tuple[Indices, Indices]:
        """The cells that non-empty `indices` touch, and their positions that enter a new cell."""
        first = self.cuts.count_below(indices.first + 1)
        last = self.cuts.count_below(indices.last + 1)
        cuts = self.cuts.part(first, last)
        if first == last or is_contiguous(indices):
            return Stride(first, last + 1), cuts.shifted(-indices.first)
        if len(indices) <= len(cuts):
            cells = self.cuts.rank(indices.to_array() + 1)
            return listed(distinct(cells)), listed(np.flatnonzero(np.diff(cells)) + 1)
        starts = np.concatenate([[0], indices.rank(cuts.to_array()), [len(indices)]])
        occupied = np.flatnonzero(np.diff(starts))
        return listed(occupied + first), listed(starts[occupied[1:]])

    def seen_through(self, indices: Indices) -> Partition:
        """Where the selected positions pass from one of our cells into another."""
        return Partition(len(indices), self.groups(indices)[1] if len(indices) else EMPTY)

    def split(self, indices: Indices) -> list[tuple[int, slice, Indices]]:
        """Per touched cell: its number, its stretch of `indices`, and that stretch within it."""
        cells, entries = self.groups(indices)
        parts, start = [], 0
        for i in range(len(cells)):
            cell, stop = cells.at(i), entries.at(i) if i < len(entries) else len(indices)
            offset = self.cuts.at(cell - 1) if cell else 0
            parts.append((cell, slice(start, stop), indices.part(start, stop).shifted(-offset)))
            start = stop
        return parts

    def mirrored(self) -> Partition:
        cuts = self.cuts
        if isinstance(cuts, Stride) and len(cuts):
            start, stop = self.length - cuts.last, self.length - cuts.first + 1
            return Partition(self.length, Stride(start, stop, cuts.step))
        return Partition(self.length, listed(self.length - cuts.to_array()[::-1]))

    def on_multiples(self, unit: int) -> Partition:
        """Only the cuts at multiples of `unit`."""
        cuts = self.cuts
        if unit == 1:
            return self
        if isinstance(cuts, Stride) and len(cuts) and cuts.first == cuts.step:
            step = math.lcm(cuts.step, unit)
            return Partition(self.length, Stride(step, cuts.last + 1, step))
        values = cuts.to_array()
        return Partition(self.length, listed(values[values % unit == 0]))

    def doubled(self) -> Partition:
        """Neighbouring cells joined in pairs."""
        return Partition(self.length, self.cuts.pick(Stride(1, len(self.cuts), 2)))

    def halved(self, allowed: Partition | None = None) -> Partition | None:
        """The long cells cut near their middles, where `allowed` is cut, or None if none can be."""
        edges, cuts = self.edges(), allowed.cuts if allowed else Stride(1, self.length)
        lows, highs = cuts.rank(edges[:-1] + 1), cuts.rank(edges[1:])
        inside = highs - lows
        if inside.max() <= 0:
            return None
        middles = ((lows + highs) // 2)[inside > inside.max() // 2]
        return self.refined(Partition(self.length, cuts.pick(listed(middles))))

    def common(self, other: Partition | None) -> Partition:
        """Cut only where both are. None stands for an axis that may be cut anywhere."""
        if other is None or self.cuts == other.cuts:
            return self
        for one, two in ((self, other), (other, self)):
            if len(two.cuts) and two.cuts == Stride(two.cuts.first, self.length, two.cuts.first):
                return one.on_multiples(two.cuts.first)
        few, many = sorted((self.cuts, other.cuts), key=len)
        values = few.to_array()
        return Partition(self.length, listed(values[many.rank(values + 1) > many.rank(values)]))

    def refined(self, other: Partition) -> Partition:
        """Cut wherever either is cut."""
        return Partition(self.length, union([self.cuts, other.cuts]))


Grid = tuple[Partition, ...]
NaturalGrid = tuple[Partition | None, ...]
"""Where a node is cheapest to cut. None marks an axis that can be cut anywhere."""


class Overlap(NamedTuple):
    """What a region takes from one cell."""

    cell: Shape
    in_region: Box
    in_cell: Region


def regular_grid(shape: Shape, edges: Shape) -> Grid:
    return tuple(map(Partition.regular, shape, edges))


def cell_count(grid: Grid) -> int:
    return math.prod(map(len, grid))


def cell_region(grid: Grid, cell: Sequence[int]) -> Region:
    return tuple(Stride(*partition.bounds(i)) for partition, i in zip(grid, cell))


def middle_region(grid: Grid) -> Region:
    return cell_region(grid, [(len(partition) - 1) // 2 for partition in grid])


def cell_box(grid: Grid, cell: Sequence[int], part: Box | None = None) -> Box:
    """Where a cell, or a part of it, lies in the array."""
    bounds = [partition.bounds(i) for partition, i in zip(grid, cell)]
    if part is None:
        return tuple(slice(*pair) for pair in bounds)
    return tuple(slice(start + p.start, start + p.stop) for (start, _), p in zip(bounds, part))


def largest_shape(grid: Grid) -> Shape:
    return tuple(partition.longest for partition in grid)


def subdivided(grid: Grid, size: int) -> Grid:
    """Cut further, outermost axis first, until no cell holds more than `size` values."""
    finer = list(grid)
    for axis in range(len(finer)):
        while math.prod(largest_shape(tuple(finer))) > size and (halved := finer[axis].halved()):
            finer[axis] = halved
    return tuple(finer)


def coarsened(grid: Grid, size: int) -> Grid:
    """With cells joined in pairs, innermost axis first, while they hold at most `size` values.

    >>> largest_shape(coarsened(regular_grid((8, 8), (1, 2)), 20))
    (2, 8)
    """
    joined = list(grid)
    for axis in reversed(range(len(joined))):
        while len(joined[axis]) > 1 and 2 * math.prod(cuts.longest for cuts in joined) <= size:
            joined[axis] = joined[axis].doubled()
    return tuple(joined)


def bounded_grid(natural: NaturalGrid, shape: Shape, size: int) -> Grid:
    """`natural`, with its free axes cut so that they add at most `size` values to a cell."""
    free = tuple(n if partition is None else 1 for partition, n in zip(natural, shape))
    edges = slab_shape(free, size)
    return tuple(
        Partition.regular(n, edge) if partition is None else partition
        for partition, n, edge in zip(natural, shape, edges)
    )


def regions_of(
    grid: Grid, axis_order: Sequence[int], within: Region | None = None
) -> Iterator[Region]:
    """Every cell, or those `within` a box, with the last axis of `axis_order` varying fastest."""
    spans = [Stride(0, len(p)) for p in grid] if within is None else touched_cells(grid, within)
    cell = [0] * len(grid)
    for number in range(math.prod(map(len, spans))):
        for axis in reversed(axis_order):
            number, place = divmod(number, len(spans[axis]))
            cell[axis] = spans[axis].first + place
        yield cell_region(grid, cell)


def widened(grid: Grid, region: Region, reach: Shape) -> Region:
    """A box that is wider by `reach` on both sides of each axis, as far as the grid goes."""
    return tuple(
        Stride(max(part.first - more, 0), min(part.last + 1 + more, partition.length))
        for partition, part, more in zip(grid, region, reach)
    )


def cells_near(grid: Grid, region: Region, reach: Shape) -> Iterator[Shape]:
    """The cells that a box touches, once it is `widened`."""
    return cells_in(grid, widened(grid, region, reach))


def cells_in(grid: Grid, region: Region) -> Iterator[Shape]:
    """The cells that a non-empty region touches, in C order."""
    return itertools.product(*(own.as_list() for own in touched_cells(grid, region)))


def cell_array(cells: Sequence[Shape]) -> IntArray:
    """Some cells, as the rows of an array."""
    return np.fromiter(itertools.chain.from_iterable(cells), np.int64).reshape(len(cells), -1)


def cell_of(grid: Grid, region: Region) -> Shape:
    """The cell in which a non-empty region begins."""
    return tuple(p.cuts.count_below(part.first + 1) for p, part in zip(grid, region))


def sample_cells(grid: Grid, count: int) -> list[Shape]:
    """All cells if there are at most `count`, else that many, the same ones every time."""
    if cell_count(grid) <= count:
        return list(itertools.product(*(range(len(partition)) for partition in grid)))
    chance = random.Random(0)
    # Each axis is covered evenly, and the axes are shuffled against each other.
    columns = [
        [(2 * i + 1) * len(partition) // (2 * count) for i in chance.sample(range(count), count)]
        for partition in grid
    ]
    return list(zip(*columns))


def overlaps(grid: Grid, region: Region) -> Iterator[Overlap]:
    """The cells that a non-empty region touches, in C order."""
    if not grid:
        yield Overlap((), (), ())
        return
    for parts in itertools.product(*map(Partition.split, grid, region)):
        yield Overlap(*zip(*parts))


def touched_cells(grid: Grid, region: Region) -> Region:
    """Along each axis, the numbers of the cells that a non-empty region touches."""
    return tuple(partition.groups(indices)[0] for partition, indices in zip(grid, region))


def coarsest(grids: Sequence[NaturalGrid]) -> NaturalGrid:
    """Per axis, the partition with the fewest cells: the one that it costs most to ignore."""
    return tuple(
        min((p for p in partitions if p is not None), key=len, default=None)
        for partitions in zip(*grids)
    )
