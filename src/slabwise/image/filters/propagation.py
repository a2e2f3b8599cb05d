"""Dilates a mask until nothing changes, however far that has to travel.

The first round reads each tile once, lets its seeds spread within it, and keeps the result and the
mask as bits. Each later round lets them spread again in the tiles beside those that changed.
"""

from __future__ import annotations

import functools
from typing import NamedTuple

import numpy as np

from slabwise.geometry.grids import cell_of, cell_region, cells_near, overlaps, widened
from slabwise.geometry.regions import Bounds, Region, Shape, box_of, crop, region_in, shape_of
from slabwise.graph.barriers.barrier import PerFrame
from slabwise.graph.barriers.passes import Constraints, Context, Map, Passes, Ragged, Tile
from slabwise.graph.node import Node, Run, Values
from slabwise.storage.scratch.bit_tiles import BitTiles, pack, unpack

_BYTES_PER_VALUE = 16
"""The block, its mask and its result, and SciPy's list of the voxels that changed."""


class _Spreading(NamedTuple):
    """Spreads the seeds within one tile.

    `structure` is padded so that its origin is its centre, which lies `reach` from its edges.
    """

    structure: Values
    reach: Shape
    border_value: bool

    def in_tile(self, tile: Tile, run: Run) -> tuple[Ragged | None, Bounds | None]:
        """The tile's packed result and mask, and the box in which it changed.

        The first is None if the earlier round's still holds, and the second if nothing changed.
        """
        from scipy import ndimage

        cell, shape = cell_of(tile.grid, tile.region), shape_of(tile.region)
        inner = tuple(slice(more, more + n) for more, n in zip(self.reach, shape))
        seeds = self._surroundings(tile)
        mask = np.zeros(seeds.shape, bool)
        before = seeds[inner].copy()
        if tile.earlier:
            mask[inner] = unpack(tile.earlier[cell][1], shape)
        else:
            seeds[inner], mask[inner] = tile.values
        after = ndimage.binary_propagation(seeds, self.structure, mask)[inner]
        changed = _bounds_of_true(after != before, tile.region)
        if tile.earlier and not changed:
            return None, None
        return (pack(after), pack(mask[inner])), changed

    def _surroundings(self, tile: Tile) -> Values:
        """The tile with its halo, as the last round left them."""
        inside = widened(tile.grid, tile.region, self.reach)
        place = (
            wide.shifted(more - part.first)
            for wide, part, more in zip(inside, tile.region, self.reach)
        )
        shape = [len(part) + 2 * more for part, more in zip(tile.region, self.reach)]
        block = np.full(shape, self.border_value)
        known = crop(block, box_of(tuple(place)))
        known[...] = False
        if not tile.earlier:
            return block
        for cell, box, own in overlaps(tile.grid, inside):
            known[box] = unpack(tile.earlier[cell][0], shape_of(cell_region(tile.grid, cell)), own)
        return block


def _bounds_of_true(flags: Values, region: Region) -> Bounds | None:
    if not flags.any():
        return None
    axes = range(flags.ndim)
    lines = (flags.any(tuple(other for other in axes if other != axis)) for axis in axes)
    ends = (np.flatnonzero(line)[[0, -1]] + part.first for line, part in zip(lines, region))
    return tuple((int(first), int(last) + 1) for first, last in ends)


class _Propagation(PerFrame):
    """Runs the rounds. Its inputs are the seeds and the mask."""

    name = "binary_propagation"
    holds_values = is_data_dependent = True

    def __init__(self, inputs: list[Node], spreading: _Spreading) -> None:
        axes = tuple(axis for axis, more in enumerate(spreading.reach) if more)
        super().__init__(inputs[0].shape, np.dtype(bool), inputs, axes)
        self._spreading = spreading

    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        reach, limits = self._spreading.reach, Constraints(bytes_per_value=_BYTES_PER_VALUE)
        in_tiles = functools.partial(Map, function=self._spreading.in_tile, constraints=limits)
        tiles = yield in_tiles(self.parts(scope))
        while cells := {
            near
            for cell, changed in tiles.summaries.items()
            for near in cells_near(tiles.grid, region_in(changed), reach)
            if near != cell
        }:
            tiles = yield in_tiles([], earlier=tiles, cells=sorted(cells), reach=reach)
        return BitTiles(tiles)


def centre_of(kernel: Values, origins: Shape) -> Shape:
    """Where in a structure the voxel lies that is being computed."""
    return tuple(length // 2 + shift for length, shift in zip(kernel.shape, origins))


def propagated(seeds: Node, mask: Node, kernel: Values, origins: Shape, border_value: bool) -> Node:
    """Dilates `seeds` within `mask` until nothing changes. A voxel that is set stays so."""
    if not seeds.shape:
        return seeds
    centre = centre_of(kernel, origins)
    reach = tuple(max(at, length - 1 - at) for at, length in zip(centre, kernel.shape))
    widths = [(r - at, r - (n - 1 - at)) for r, at, n in zip(reach, centre, kernel.shape)]
    structure = np.pad(kernel, widths)
    structure[reach] = True
    return _Propagation([seeds, mask], _Spreading(structure, reach, border_value))
