"""Chooses the tiles that a mask covers, and keeps the others from being read."""

from __future__ import annotations

import functools
import math
import operator
from bisect import bisect_left
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.engine.computing import check_fit
from slabwise.geometry.grids import NaturalGrid
from slabwise.geometry.indices import Indices, IntArray
from slabwise.geometry.regions import Box, Region, box_of, size_of
from slabwise.graph.barriers.barrier import Barrier
from slabwise.graph.barriers.passes import Constraints, Context, Fold, Passes
from slabwise.graph.node import Node, Run, Values, deliver
from slabwise.image.masks import Overlay
from slabwise.runtime.buffers import allocate

_COUNTING_BYTES = 32


class Spans(NamedTuple):
    """Where the tiles begin along one axis, in rising order, and how long they are."""

    starts: IntArray
    size: int

    def meeting(self, first: int, stop: int) -> slice:
        """The tiles that hold a position from `first` up to `stop`."""
        return slice(
            bisect_left(self.starts, first - self.size + 1), bisect_left(self.starts, stop)
        )


class Choice(NamedTuple):
    """Which tiles of a grid are wanted."""

    spans: list[Spans]
    is_chosen: Values

    def meeting(self, region: Region) -> Box:
        """The tiles, chosen or not, that lie between the ends of a region of voxels."""
        return tuple(own.meeting(p.first, p.last + 1) for own, p in zip(self.spans, region))

    def has(self, corners: Sequence[Any]) -> Values:
        """Whether each tile is chosen. `corners` lists the tiles' first positions by axis."""
        found = (
            np.searchsorted(own.starts, at, "right") - 1 for own, at in zip(self.spans, corners)
        )
        return self.is_chosen[np.ix_(*(np.maximum(numbers, 0) for numbers in found))]


def spans_of(mask: Overlay, slid: dict[int, Spans]) -> list[Spans]:
    """The tiles along every axis, given those along the axes that windows slide on.

    Along any other axis, such as time, each position is a tile. If the mask does not change along
    it, the whole axis is one tile.
    """
    return [
        slid.get(axis) or (Spans(np.arange(n), 1) if len(edges) > 2 else Spans(np.zeros(1, int), n))
        for axis, (edges, n) in enumerate(zip(mask.edges, mask.shape))
    ]


def choose_tiles(
    mask: Node, edges: list[IntArray], spans: list[Spans], share: float | None
) -> Passes[Choice]:
    """Chooses the tiles of which a mask covers at least `share`, or any voxel if that is None."""
    shape = tuple(len(own.starts) for own in spans)
    check_fit(8 * math.prod(shape), "grid of tiles")
    count, limits = functools.partial(_counted, edges, spans), Constraints(None, _COUNTING_BYTES)
    totals = np.zeros(shape, np.int64)
    for bounds, part in (yield Fold([mask], count, operator.iadd, constraints=limits)) or ():
        totals[tuple(slice(*pair) for pair in bounds)] += part
    size = math.prod(own.size for own in spans)
    return Choice(spans, totals > 0 if share is None else totals / max(size, 1) >= share)


def _counted(
    edges: list[IntArray], spans: list[Spans], region: Region, values: Sequence[Values], run: Run
) -> list[Any]:
    """The tiles that a part of the mask meets, and how many of their voxels it covers."""
    counts, bounds = values[0], []
    for axis, part in enumerate(box_of(region)):
        borders, own = edges[axis][part.start : part.stop + 1], spans[axis]
        tiles = own.meeting(int(borders[0]), int(borders[-1]))
        counts, tail = np.moveaxis(counts, axis, 0), (..., *[None] * (counts.ndim - 1))
        sums = np.cumsum(counts * np.diff(borders)[tail], axis=0)
        ends = np.clip(own.starts[tiles] + [[0], [own.size]], borders[0], borders[-1])
        last = np.maximum(np.searchsorted(borders, ends) - 1, 0)
        before = sums[last] - counts[last] * (borders[last + 1] - ends)[tail]
        counts = np.moveaxis(before[1] - before[0], 0, axis)
        bounds.append((tiles.start, tiles.stop))
    return [(bounds, counts)]


class Masked(Barrier):
    """Runs `predict` or `map_tiles` on only the tiles that a mask covers.

    It first reads the mask and chooses the tiles. Then `make(source, choice)` replaces it.
    """

    name = "choosing tiles"
    calls_user = True

    def __init__(
        self,
        source: Node,
        make: Callable[[Node, Choice | None], Node],
        mask: Overlay,
        slid: dict[int, Spans],
        share: float | None,
    ) -> None:
        plain = make(source, None)
        super().__init__(plain.shape, plain.dtype, [source, mask.as_mask().values.node])
        self._make, self._share = make, share
        self._edges, self._spans = mask.edges, spans_of(mask, slid)

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return self._make(self.inputs[0], None).natural_grid(input_grids[:1])

    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        source, mask = self.inputs
        choice = yield from choose_tiles(mask, self._edges, self._spans, self._share)
        if context.is_outline:
            return self._make(source, None)
        return self._make(_Covered(source, choice), choice)


class _Covered(Node):
    """Its input within the chosen tiles. Elsewhere nothing is read, and any values may stand."""

    def __init__(self, source: Node, choice: Choice) -> None:
        super().__init__(source.shape, source.dtype, [source])
        self._choice = choice

    def describe(self) -> str:
        return "only within the chosen tiles"

    def _boxes(self, region: Region) -> list[Box]:
        """The covered parts of a region. They never overlap, or the engine would join them."""
        meeting = self._choice.meeting(region)
        covered, cuts = self._choice.is_chosen[meeting], []
        if not covered.any():
            return []
        if covered.all():
            return [tuple(slice(0, len(part)) for part in region)]
        for axis, (own, part, tiles) in enumerate(zip(self._choice.spans, region, meeting)):
            covered, found = _in_stretches(covered, axis, own.starts[tiles], own.size, part)
            cuts.append(found)
        boxes = []
        for row in np.ndindex(covered.shape[:-1]):
            ends = np.flatnonzero(np.diff(covered[row], prepend=False, append=False)).tolist()
            outer = [slice(own[i], own[i + 1]) for own, i in zip(cuts, row)]
            boxes += [
                (*outer, slice(cuts[-1][a], cuts[-1][b])) for a, b in zip(ends[::2], ends[1::2])
            ]
        return boxes

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return [
            (self.inputs[0], tuple(own.part(b.start, b.stop) for own, b in zip(region, box)))
            for box in self._boxes(region)
        ]

    def bounds(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return [(self.inputs[0], region)]

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if len(inputs) == 1 and inputs[0].size == size_of(region):
            return deliver(inputs[0], out)
        if out is None:
            # In the order of the parts, they are copied in long runs.
            steps = inputs[0].strides if inputs else [0] * len(region)
            order = sorted(range(len(region)), key=lambda axis: -abs(steps[axis]))
            shape = tuple(len(region[axis]) for axis in order)
            out = allocate(shape, self.dtype).transpose(np.argsort(order))
        for box, values in zip(self._boxes(region), inputs):
            out[box] = values
        return out


def _in_stretches(
    chosen: Values, axis: int, starts: IntArray, size: int, part: Indices
) -> tuple[Values, list[int]]:
    """Cuts `part` where the cover changes. Gives each stretch's cover, and the cuts."""
    lows, highs = part.rank(starts), part.rank(starts + size)
    cuts = np.unique([0, *lows, *highs, len(part)])
    first, last = (np.searchsorted(ends, cuts[:-1], "right") for ends in (highs, lows))
    chosen = np.moveaxis(chosen, axis, 0)
    sums = np.cumsum(np.concatenate([np.zeros_like(chosen[:1]), chosen]), axis=0)
    covered = sums[last] > sums[first]
    is_new = np.append(True, (covered[1:] != covered[:-1]).any(tuple(range(1, covered.ndim))))
    return np.moveaxis(covered[is_new], 0, axis), [*cuts[:-1][is_new].tolist(), len(part)]
