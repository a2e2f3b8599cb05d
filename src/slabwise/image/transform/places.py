"""Where the voxels of a result lie in its source, and so which parts of that a region needs.

A region is cut into a few hundred small tiles, each with the range of its coordinates. Everything
else follows from those ranges, and no coordinate of a single voxel is needed to plan.
"""

from __future__ import annotations

import functools
import itertools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.geometry.grids import Grid, NaturalGrid, Partition
from slabwise.geometry.indices import IntArray, Stride
from slabwise.geometry.interpolation.folding import GRID_WRAP, Folding
from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.regions import Box, Region, Shape, box_shape, crop, grown, shape_of, size_of
from slabwise.graph.node import Values
from slabwise.kernels.cpu.interpolation.sampling import Rows
from slabwise.kernels.cpu.lanes import LANES

_MOST_TILES = 2**10
_SHORTEST_EDGE = 4
_WORTH_CUTTING = 0.75
_MOST_CHUNKS = 2**12
_WORTH_LISTING = 0.9
_PIECE_OVERHEAD = 2**14
"""One more piece costs about as much as reading this many values of the source."""


class Ranges(NamedTuple):
    """For each of the source's axes, and each tile: its lowest and its highest coordinate."""

    lows: Floats
    highs: Floats
    edges: Sequence[IntArray]
    """Along each axis, where in the region the tiles begin, and where the last one ends."""


class Places(ABC):
    """Gives the coordinates of a result's voxels, along the axes that are interpolated."""

    @abstractmethod
    def ranges(self, region: Region) -> Ranges:
        """Cuts the region into small tiles, and gives the range of the coordinates in each."""

    @abstractmethod
    def rows(self, region: Region, box: Box, given: Sequence[Values]) -> Rows:
        """The coordinates of `box`, a part of the region, in the form that the kernel takes.

        If the coordinates are arrays, `given` has their values for the whole region.
        """


class Affine(Places):
    """Voxel `v` lies at `matrix @ (*v, 1)`."""

    def __init__(self, matrix: Floats) -> None:
        self.matrix = np.array(matrix, float)

    def _sums(self, terms: Sequence[Floats]) -> Floats:
        """Adds up as SciPy does, so that a voxel on the border falls on the same side of it."""
        total = self.matrix[:, -1]
        for term in terms:
            total = total[..., None] + term.reshape(len(term), *[1] * (total.ndim - 1), -1)
        return total

    def ranges(self, region: Region) -> Ranges:
        shape, lows, highs, edges = shape_of(region), [], [], []
        size = max(size_of(region) / _MOST_TILES, math.prod(min(n, _SHORTEST_EDGE) for n in shape))
        tile = grown((1,) * len(shape), shape, lambda own: math.prod(own) >= size)
        for part, edge, column in zip(region, tile, self.matrix.T):
            edges.append(np.append(np.arange(0, len(part), edge), len(part)))
            ends = [[part.at(int(i)) for i in own] for own in (edges[-1][:-1], edges[-1][1:] - 1)]
            moves = column[:, None, None] * np.array(ends, float)
            lows.append(moves.min(axis=1))
            highs.append(moves.max(axis=1))
        return Ranges(self._sums(lows), self._sums(highs), edges)

    def rows(self, region: Region, box: Box, given: Sequence[Values]) -> Rows:
        *outer, last = (
            p.part(b.start, b.stop).to_array().astype(float) for p, b in zip(region, box)
        )
        starts = self._sums([column[:, None] * own for column, own in zip(self.matrix.T, outer)])
        return Rows(np.ascontiguousarray(starts), self.matrix[:, -2].copy(), last)


class Given(Places):
    """The coordinates are arrays, whose ranges in each cell of `grid` have been found before."""

    def __init__(self, grid: Grid, lows: Floats, highs: Floats) -> None:
        self._grid, self._lows, self._highs = grid, lows, highs

    def ranges(self, region: Region) -> Ranges:
        lows, highs, edges = self._lows, self._highs, []
        groups = [cuts.groups(part) for cuts, part in zip(self._grid, region)]
        index: Any = (slice(None), *np.ix_(*(cells.to_array() for cells, _ in groups)))
        lows, highs = lows[index], highs[index]
        counts = lows.shape[1:]
        joined = grown((1,) * len(counts), counts, lambda own: _count(counts, own) <= _MOST_TILES)
        for axis, (cuts, part, step) in enumerate(zip(self._grid, region, joined), 1):
            firsts = np.arange(0, lows.shape[axis], step)
            lows, highs = (
                np.fmin.reduceat(lows, firsts, axis),
                np.fmax.reduceat(highs, firsts, axis),
            )
            edges.append(np.append(cuts.seen_through(part).edges()[firsts], len(part)))
        return Ranges(lows, highs, edges)

    def rows(self, region: Region, box: Box, given: Sequence[Values]) -> Rows:
        shape = len(given), *box_shape(box)
        starts = np.zeros(math.prod(shape) + LANES)[:-LANES].reshape(shape)
        for own, values in zip(starts, given):
            own[...] = crop(values, box)
        return Rows(starts, None)


def _count(shape: Shape, edges: Shape) -> int:
    return math.prod(-(-n // edge) for n, edge in zip(shape, edges))


class Piece(NamedTuple):
    """A part of a region, which is sampled from one box of the source."""

    box: Box
    needed: Region | None
    """That box, which may reach beyond the source's borders. None if the piece is all outside."""
    firsts: Floats
    lasts: Floats
    """The first and last positions that are needed, by axis and by tile that is not all outside."""


@functools.lru_cache(maxsize=64)
def pieces_of(
    places: Places,
    foldings: tuple[Folding, ...],
    order: int,
    halo: int,
    region: Region,
    most_cuts: int,
) -> list[Piece]:
    """Cuts a region into pieces, so that less of the source is read, as for a slanting plane.

    A piece is halved if the halves need much smaller boxes of the source, at most `most_cuts`
    times. Each box is counted with a `halo` on all sides.
    """
    lows, highs, edges = places.ranges(region)
    is_inside = functools.reduce(
        np.logical_and,
        ((high >= own.least) & (low <= own.most) for own, low, high in zip(foldings, lows, highs)),
    )
    lows, highs = np.where(is_inside, lows, 0), np.where(is_inside, highs, 0)
    firsts, lasts = np.swapaxes(
        [f.windows(low, high, order) for f, low, high in zip(foldings, lows, highs)], 0, 1
    )
    firsts, lasts = np.where(is_inside, firsts, np.inf), np.where(is_inside, lasts, -np.inf)
    longest = [own.size + order if own.kind == GRID_WRAP else np.inf for own in foldings]
    axes = tuple(range(1, firsts.ndim))

    def bounds(cells: Box) -> tuple[Floats, Floats]:
        first = firsts[(slice(None), *cells)].min(axes)
        return first, np.minimum(lasts[(slice(None), *cells)].max(axes) + 1 - first, longest)

    def cost(cells: Box) -> float:
        lengths = bounds(cells)[1]
        return math.prod(lengths + 2 * halo) + _PIECE_OVERHEAD if lengths[0] > 0 else 0

    def cut(cells: Box, own_cost: float, depth: int) -> tuple[float, list[Box]]:
        """Looks two cuts ahead, since the first one across a plane may gain little."""
        if own_cost <= 4 * _PIECE_OVERHEAD or depth == most_cuts:
            return own_cost, [cells]
        choices = [(list(map(cost, pair)), pair) for pair in _halvings(cells)]
        costs, pair = min(choices, key=lambda choice: sum(choice[0]), default=([np.inf], []))
        if sum(costs) < own_cost:
            parts = [cut(half, its_cost, depth + 1) for half, its_cost in zip(pair, costs)]
            if (total := parts[0][0] + parts[1][0]) < _WORTH_CUTTING * own_cost:
                return total, parts[0][1] + parts[1][1]
        return own_cost, [cells]

    everything, pieces = tuple(slice(0, n) for n in is_inside.shape), []
    for cells in cut(everything, cost(everything), 0)[1]:
        box = tuple(slice(int(e[c.start]), int(e[c.stop])) for e, c in zip(edges, cells))
        used, (first, lengths) = is_inside[cells], bounds(cells)
        needed = None
        if used.any():
            needed = tuple(Stride(int(at), int(at + n)) for at, n in zip(first, lengths))
        own = (ends[(slice(None), *cells)][:, used] for ends in (firsts, lasts))
        pieces.append(Piece(box, needed, *own))
    return pieces


def _halvings(cells: Box) -> Iterator[list[Box]]:
    for axis, part in enumerate(cells):
        if (middle := (part.start + part.stop) // 2) > part.start:
            halves = slice(part.start, middle), slice(middle, part.stop)
            yield [(*cells[:axis], half, *cells[axis + 1 :]) for half in halves]


def touched_boxes(
    grid: NaturalGrid, region: Region, axes: Shape, firsts: Floats, lasts: Floats
) -> list[Region]:
    """The parts of `region` whose chunks overlap any of the boxes from `firsts` to `lasts`.

    Each part is a run of chunks along the last of `axes`. It returns the whole region if that is
    little more, or if it has too many chunks to list, as when a whole array is planned.
    """
    cuts = [
        (grid[axis] or Partition(region[axis].last + 1)).seen_through(region[axis]) for axis in axes
    ]
    if not 1 < math.prod(counts := [len(own) for own in cuts]) <= _MOST_CHUNKS:
        return [region]
    edges = [own.edges() + region[axis].first for own, axis in zip(cuts, axes)]
    starts, stops = (
        [np.searchsorted(own[1:-1], row, "right") + more for own, row in zip(edges, ends)]
        for ends, more in ((firsts, 0), (lasts, 1))
    )
    # Each range adds 1 to its box of chunks, by way of the box's corners and running sums.
    marks = np.zeros(np.add(counts, 1), np.int64)
    for corner in itertools.product((0, 1), repeat=len(axes)):
        places = tuple((starts, stops)[side][i] for i, side in enumerate(corner))
        np.add.at(marks, places, (-1) ** sum(corner))
    for axis in range(len(axes)):
        marks = marks.cumsum(axis)
    if np.count_nonzero(marks) > _WORTH_LISTING * math.prod(counts):
        return [region]
    changes, boxes = np.argwhere(np.diff(marks > 0, prepend=False)).tolist(), []
    for first, after in zip(changes[::2], changes[1::2]):
        box = list(region)
        for axis, own, start, stop in zip(axes, edges, first, after):
            box[axis] = Stride(int(own[start]), int(own[max(stop, start + 1)]))
        boxes.append(tuple(box))
    return boxes
