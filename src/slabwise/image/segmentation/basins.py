"""The barrier of a watershed, whose basins may wind through any number of tiles.

The first round floods each tile from its own markers. Each later round lets the water in from the
neighbours' *shells*, their outermost voxels, in those tiles for which a neighbour has news.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.geometry.grids import NaturalGrid, cell_of, cell_region, largest_shape, overlaps
from slabwise.geometry.indices import IntArray
from slabwise.geometry.regions import Region, Shape, grown, select, shape_of
from slabwise.geometry.tuning import tuning
from slabwise.graph.barriers.barrier import PerFrame
from slabwise.graph.barriers.passes import Constraints, Context, Map, Passes, Ragged, Tile
from slabwise.graph.node import Node, Run, Values
from slabwise.kernels.cpu.objects import flooding
from slabwise.kernels.cpu.objects.flooding import UNREACHED, Water
from slabwise.runtime.buffers import allocate
from slabwise.storage.scratch.bit_tiles import pack, unpack
from slabwise.storage.scratch.ragged import Tiles

_BYTES_PER_VALUE = 96
_SHARED = 5
"""A tile's result begins with this many arrays for its neighbours: its shell's places and water."""
_BITS, _HEIGHTS, _SHELL, _LABELS = range(_SHARED, _SHARED + 4)


def _as_levels(heights: Values) -> Values:
    """The heights as float32 if that holds them, and otherwise as float64, for the kernel."""
    return heights.astype("f4" if np.can_cast(heights.dtype, "f4") else "f8", copy=False)


class _Flood(NamedTuple):
    """Floods one tile: `first` from its markers, and `later` from its neighbours' shells."""

    ways: IntArray
    """The step to each neighbour of a voxel."""
    dtype: np.dtype[Any]

    @property
    def reach(self) -> Shape:
        return tuple(np.abs(self.ways).max(axis=0, initial=0).tolist())

    @property
    def _label_dtype(self) -> np.dtype[Any]:
        return np.dtype(np.int32 if self.dtype.itemsize <= 4 else np.int64)

    def _padded(self, mask: Values) -> tuple[Values, Values, IntArray]:
        """The mask with a border of zeros, its `flooding.slots_of`, and its strides."""
        padded = np.pad(mask, [(more, more) for more in self.reach])
        return padded, flooding.slots_of(padded), np.array(padded.strides, np.int64)

    def _result(
        self, places: Values, bits: Values, heights: Values, shell: Values, water: Water
    ) -> Ragged:
        own = Water(*(values[: len(heights)] for values in water))
        own = own._replace(labels=own.labels.astype(self.dtype, copy=False))
        return (places, *(values[shell] for values in own), bits, heights, shell, *own)

    def first(self, tile: Tile, run: Run) -> tuple[Ragged | None, list[Shape] | None]:
        """The tile's result, or None if it is masked out, and the cells for which it has news."""
        image, markers, *given = tile.values
        mask = given[0] if given else np.ones(image.shape, bool)
        if not len(heights := image[mask]):
            return None, None
        if heights.dtype.kind == "f" and np.isnan(heights.min()):
            raise ValueError("a height is NaN; replace those with np.nan_to_num, or mask them out")
        padded, slots, strides = self._padded(mask)
        water = Water(
            markers[mask].astype(self._label_dtype, copy=False),
            _as_levels(heights).copy(),
            np.zeros(len(heights), np.uint32),
            np.empty(len(heights), np.int16),
        )
        seeds = flooding.descend(slots, self.ways @ strides, water)
        flooding.flood(slots, self.ways @ strides, seeds, _as_levels(heights), water)
        inner = tuple(slice(2 * more, n - 2 * more) for more, n in zip(self.reach, padded.shape))
        padded[inner] = False
        places = np.transpose(np.unravel_index(flat := np.flatnonzero(padded), padded.shape))
        shell = slots[flat]
        cell, is_wet = cell_of(tile.grid, tile.region), (water.parents[shell] != UNREACHED).any()
        news = [other for _, other in self._neighbours(cell)] if is_wet else None
        columns = np.ascontiguousarray((places - self.reach).T, np.int32).reshape(-1)
        return self._result(columns, pack(mask), heights, shell, water), news

    def _neighbours(self, cell: Shape) -> Iterator[tuple[Shape, Shape]]:
        """Each way that leads out of a tile, and the cell to which it leads."""
        for way in self.ways.tolist():
            yield way, tuple(map(int.__add__, cell, way))

    def later(self, tile: Tile, run: Run) -> tuple[Ragged | None, list[Shape] | None]:
        """The tile's new result if it has changed, and the cells for which it has news."""
        cell, shape = cell_of(tile.grid, tile.region), shape_of(tile.region)
        own = tile.earlier[cell]
        _, slots, strides = self._padded(unpack(own[_BITS], shape))
        parts, places, others = [own[_LABELS:]], list[Values](), []
        for way, other in self._neighbours(cell):
            if other in tile.earlier:
                theirs, *shell = tile.earlier[other]
                their_shape = shape_of(cell_region(tile.grid, other))
                shifts = [(-n, 0, mine)[side + 1] for side, n, mine in zip(way, their_shape, shape)]
                theirs = theirs.reshape(len(shape), -1)
                is_beside = functools.reduce(
                    np.logical_and,
                    (
                        theirs[axis] == (their_shape[axis] - 1 if side < 0 else 0)
                        for axis, side in enumerate(way)
                        if side
                    ),
                )
                beside = np.flatnonzero(is_beside)
                places.append((theirs[:, beside].T + shifts + self.reach) @ strides)
                parts.append(tuple(values[beside] for values in shell))
                others.append(other)
        labels, *rest = zip(*parts)
        water = Water(
            np.concatenate(labels, dtype=self._label_dtype, casting="unsafe"),
            *map(np.concatenate, rest),
        )
        heights, around = own[_HEIGHTS], np.concatenate(places)
        slots[around] = np.arange(len(heights), len(water.labels))
        seeds = around[water.parents[len(heights) :] != UNREACHED]
        arguments = slots, self.ways @ strides, seeds, _as_levels(heights), water
        has_changed, are_told = flooding.flood(*arguments)
        if not has_changed:
            return None, None
        told = np.split(are_told, np.cumsum([len(each) for each in places[:-1]], dtype=int))
        news = [other for other, flags in zip(others, told) if flags.any()]
        return self._result(own[0], own[_BITS], heights, own[_SHELL], water), news


class Watershed(PerFrame):
    """Floods heights from markers. Its inputs are the heights, the markers, and perhaps a mask."""

    name = "watershed"
    holds_values = is_data_dependent = True

    def __init__(self, inputs: Sequence[Node], ways: IntArray) -> None:
        self._flood = _Flood(ways, inputs[1].dtype)
        axes = tuple(axis for axis, more in enumerate(self._flood.reach) if more)
        super().__init__(inputs[0].shape, inputs[1].dtype, inputs, axes)

    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        # Tiles that are thick along every axis have small shells, and need few rounds.
        most = min(context.budget_bytes // (32 * _BYTES_PER_VALUE), tuning.smallest_flooded_size)
        frame = tuple(n if axis in self.axes else 1 for axis, n in enumerate(self.shape))
        unit = grown((1,) * len(frame), frame, lambda edges: math.prod(edges) >= most)
        flood, limits = self._flood, Constraints(unit, bytes_per_value=_BYTES_PER_VALUE)
        tiles = yield Map(self.parts(scope), flood.first, constraints=limits)
        while cells := _cells_with_news(tiles):
            tiles = yield Map(
                [], flood.later, tiles, cells, flood.reach, _SHARED, constraints=limits
            )
        for cell, items in tiles.items.items():
            tiles.items[cell] = items[_BITS], items[_LABELS]
        return _Basins(tiles, self.dtype)


def _cells_with_news(tiles: Tiles) -> list[Shape]:
    """The tiles to flood again: those that hold any of the mask, and have news from a neighbour."""
    told = {tuple(cell) for news in tiles.summaries.values() for cell in news}
    return sorted(told.intersection(tiles.items))


class _Basins(Node):
    """Draws labels from each tile's mask, as bits, and the labels of its voxels."""

    def __init__(self, tiles: Tiles, dtype: np.dtype[Any]) -> None:
        super().__init__(tuple(cuts.length for cuts in tiles.grid), dtype)
        self._tiles = tiles

    def describe(self) -> str:
        return "draw the basins"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return self._tiles.grid

    def working_bytes(self, region: Region, run: Run) -> int:
        return math.prod(largest_shape(self._tiles.grid)) * (1 + 3 * self.dtype.itemsize)

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        for cell, box, part in overlaps(self._tiles.grid, region):
            run.check()
            if cell not in self._tiles.items:
                out[box] = 0
                continue
            bits, labels = self._tiles.load(cell)
            shape = shape_of(cell_region(self._tiles.grid, cell))
            values = out[box] if shape_of(part) == shape else allocate(shape, self.dtype)
            values[...] = 0
            values[unpack(bits, shape)] = labels
            if shape_of(part) != shape:
                out[box] = select(values, [indices.as_index() for indices in part])
        return out
