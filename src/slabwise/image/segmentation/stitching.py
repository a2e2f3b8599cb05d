"""The barrier that joins the objects which a user's function finds in overlapping tiles.

Its passes run over an array in which the tiles, each with its halo, lie side by side.

1. The function labels each tile, and the labels are kept as runs.
2. Each tile compares its objects with those of the earlier tiles that it overlaps.
3. Objects that match become one. Each tile draws its own part of the result, without its halo.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.geometry.grids import (
    Grid,
    NaturalGrid,
    Partition,
    cell_of,
    cell_region,
    cells_near,
    largest_shape,
    widened,
)
from slabwise.geometry.index_map import IndexMap, Selection
from slabwise.geometry.indices import listed, ranges
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Region, Shape, box_of, overlap, shape_of, size_of
from slabwise.graph.barriers.barrier import Barrier
from slabwise.graph.barriers.passes import Constraints, Context, Map, Passes, Ragged, Tile
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.nodes.view import view
from slabwise.image.filters.neighbourhood import noting_region
from slabwise.image.objects.label_blocks import LABEL, Block, Painted, drawn
from slabwise.image.objects.label_joining import MAX_LABELS
from slabwise.image.objects.label_sums import sums_of_block
from slabwise.image.tiled.models import model_thread
from slabwise.kernels.cpu.objects import runs
from slabwise.storage.scratch.ragged import Item, Tiles

_BYTES_PER_VALUE = 48
_LEAST_IOU = 0.5


class Tiling(NamedTuple):
    """The tiles of an array. A tile has one position on `frame_axes`, and all on `channel_axes`."""

    grid: Grid
    halos: Shape
    frame_axes: Shape
    channel_axes: Shape

    def box(self, cell: Shape) -> Region:
        """A tile with its halo. Labels have length one along the channels."""
        return self._without_channels(widened(self.grid, cell_region(self.grid, cell), self.halos))

    def core(self, cell: Shape) -> Region:
        return self._without_channels(cell_region(self.grid, cell))

    def _without_channels(self, region: Region) -> Region:
        return tuple(p.part(0, 1) if i in self.channel_axes else p for i, p in enumerate(region))

    def side_by_side(self) -> tuple[IndexMap, Grid]:
        """The view in which the tiles and their halos do not overlap, and its grid of tiles."""
        chosen, grid = {}, list(self.grid)
        for axis, (cuts, halo) in enumerate(zip(self.grid, self.halos)):
            if halo and len(cuts) > 1:
                starts = np.maximum(cuts.edges()[:-1] - halo, 0)
                lengths = np.minimum(cuts.edges()[1:] + halo, cuts.length) - starts
                chosen[axis] = Selection.of_array(ranges(starts, lengths))
                grid[axis] = Partition(int(lengths.sum()), listed(np.cumsum(lengths)[:-1]))
        return IndexMap.along(tuple(cuts.length for cuts in self.grid), chosen), tuple(grid)

    def parts(
        self, region: Region, tiles: Mapping[Shape, Ragged]
    ) -> Iterator[tuple[Shape, Region]]:
        """The cell of each of `tiles` that overlaps a region, in C order, and the overlap."""
        for cell in sorted(tiles):
            if size_of(shared := overlap(region, self.box(cell))):
                yield cell, shared

    def labels(self, cell: Shape, stored: Ragged, part: Region, run: Run) -> Values:
        """A part of a tile's labels, from its runs."""
        box = self.box(cell)
        return drawn(_block(shape_of(box), stored), _within(part, box), run)


def _block(shape: Shape, stored: Sequence[Item]) -> Block:
    starts, firsts, lasts, labels = stored
    return Block(shape, starts, firsts, lasts, labels, begun=np.empty(0, LABEL))


def _within(part: Region, outer: Region) -> Region:
    return tuple(own.shifted(-other.first) for own, other in zip(part, outer))


def _as_runs(labels: Values) -> tuple[Ragged, Values]:
    """The runs, with the labels numbered from 1, and the labels that those numbers stand for."""
    found = runs.find_runs(labels, by_value=True)
    distinct, numbers = np.unique(found.values, return_inverse=True)
    return (*found[:3], (numbers + 1).astype(LABEL)), distinct.astype(np.int64)


def _checked(name: str, returned: Any, shape: Shape) -> Values:
    if returned is None or isinstance(returned, tuple):
        raise TypeError(f"{name} must return one array of labels, not {type(returned).__name__}")
    labels = np.asarray(returned)
    if labels.shape != shape:
        raise ValueError(f"{name} must return labels of the shape {shape}, not {labels.shape}")
    if labels.dtype.kind not in "iu":
        is_mask = labels.dtype == bool
        remedy = "number its objects with scipy.ndimage.label" if is_mask else "cast them"
        raise TypeError(f"{name} must return integers, not {labels.dtype}; {remedy}")
    if (least := labels.min()) < 0:
        raise ValueError(f"{name} returned the label {least}, and labels cannot be negative")
    return labels.astype(labels.dtype.newbyteorder("="))


def _label_tile(
    tiling: Tiling, function: Callable[..., Any], concurrent: bool, tile: Tile, run: Run
) -> tuple[Ragged | None, Any]:
    """Calls the function on a tile, and returns the runs of its labels and a summary.

    The summary says which objects have their centroid in the tile, which are cut off by the halo's
    edge, and the width of the widest object of which both are true.
    """
    cell = cell_of(tile.grid, tile.region)
    box, core, made = tiling.box(cell), tiling.core(cell), list[Values]()
    others = (*tiling.frame_axes, *tiling.channel_axes)
    shape = tuple(len(part) for axis, part in enumerate(box) if axis not in others)

    def call() -> None:
        run.check()
        returned = function(
            *(np.array(own.squeeze(tiling.frame_axes), order="C") for own in tile.values)
        )
        # It is copied at once, since the function may write its next result into the same array.
        made.append(_checked(getattr(function, "__name__", "the function"), returned, shape))

    with noting_region("segment", box_of(box)):
        if concurrent:
            call()
        else:
            model_thread(run).call(call)
    labels, rank = made[0].reshape(shape_of(box)), len(box)
    if (sums := sums_of_block(np.empty(0), tuple(part.first for part in box), [labels])) is None:
        return None, None
    areas, totals, lows, highs = np.split(sums.extents, [1, 1 + rank, 1 + 2 * rank], axis=1)
    firsts, lasts = np.transpose([(part.first, part.last) for part in core])
    nearest = (2 * totals + areas) // (2 * areas)
    is_own = ((nearest >= firsts) & (nearest <= lasts)).all(axis=1)
    is_cut = np.zeros(len(areas), bool)
    for axis, (part, cuts) in enumerate(zip(box, tiling.grid)):
        if axis not in others:
            is_cut |= (lows[:, axis] == part.first) & (part.first > 0)
            is_cut |= (highs[:, axis] == part.last + 1) & (part.last + 1 < cuts.length)
    widest = int((highs - lows)[is_own & is_cut].max(initial=0))
    return _as_runs(labels)[0], (is_own, is_cut, widest)


def _match_tile(tiling: Tiling, tile: Tile, run: Run) -> tuple[None, Any]:
    """Pairs this tile's objects with those of each earlier tile, by their IoU in the overlap."""
    cell, matches = cell_of(tile.grid, tile.region), []
    for other, part in tiling.parts(tiling.box(cell), tile.earlier):
        if other < cell:
            theirs, ours = (
                tiling.labels(c, tile.earlier[c], part, run).ravel() for c in (other, cell)
            )
            both, base = (theirs > 0) & (ours > 0), int(ours.max()) + 1
            keys, shared = np.unique(theirs[both] * np.int64(base) + ours[both], return_counts=True)
            pairs = np.array(np.divmod(keys, base))
            unions = np.bincount(theirs)[pairs[0]] + np.bincount(ours)[pairs[1]] - shared
            matches.append((other, pairs[:, shared > _LEAST_IOU * unions]))
    return None, matches


def _draw_tile(
    tiling: Tiling, starts: Mapping[Shape, int], groups: Values, tile: Tile, run: Run
) -> tuple[Ragged | None, Any]:
    """The runs of the tile without its halo, the groups in it, and the first voxel of each."""
    core = tiling.core(cell_of(tile.grid, tile.region))
    result = np.zeros(shape_of(core), LABEL)
    for other, part in tiling.parts(core, tile.earlier):
        labels = tiling.labels(other, tile.earlier[other], part, run)
        place = box_of(_within(part, core))
        is_free = (result[place] == 0) & (labels > 0)
        result[place][is_free] = groups[starts[other] - 1 + labels[is_free].astype(np.int64)]
    stored, present = _as_runs(result)
    first_runs = np.unique(stored[3], return_index=True)[1]
    rows = np.searchsorted(stored[0], first_runs, "right") - 1
    places = np.unravel_index(rows * result.shape[-1] + stored[1][first_runs], result.shape)
    lengths = [cuts.length for cuts in tiling.grid]
    firsts = np.ravel_multi_index([own + part.first for own, part in zip(places, core)], lengths)
    return stored, (present, firsts)


def _groups(
    found: Mapping[Shape, Any], matches: Mapping[Shape, Any]
) -> tuple[dict[Shape, int], Values]:
    """Joins matching objects into groups, given the summaries of the first two passes.

    Returns where each tile's objects begin in a list of all objects, and each object's group. The
    group is 0 for an object that is dropped.
    """
    cells = sorted(found)
    ends = np.cumsum([0, *(len(found[cell][0]) for cell in cells)])
    if ends[-1] > MAX_LABELS:
        raise OverflowError(f"there are more objects than the limit of {MAX_LABELS:,}")
    starts = dict(zip(cells, ends.tolist()))
    is_own, is_cut = (np.concatenate([found[cell][i] for cell in cells]) for i in (0, 1))
    parents, is_matched = np.zeros(len(is_own), np.uint32), np.zeros(len(is_own), bool)
    for cell, own in matches.items():
        for other, pairs in own:
            numbers = np.ascontiguousarray(
                pairs + np.array([[starts[tuple(other)]], [starts[cell]]]) - 1
            )
            runs.unite(parents, numbers)
            is_matched[numbers] = True
    runs.number(parents, 0, len(parents), 0)
    # Two tiles may see the same end of a third one's object in their halos, which is no object.
    kept = parents[is_own | (is_matched & ~is_cut)]
    return starts, np.where(np.isin(parents, kept), parents.view(LABEL), 0)


class Segmentation(Barrier):
    """The barrier behind `segment`. Its result has length one along the channels."""

    name = "segment"
    holds_values = is_data_dependent = True

    def __init__(
        self, inputs: Sequence[Node], tiling: Tiling, function: Callable[..., Any], concurrent: bool
    ) -> None:
        shape = (1 if i in tiling.channel_axes else n for i, n in enumerate(inputs[0].shape))
        super().__init__(tuple(shape), LABEL, inputs)
        self._tiling, self._function, self._concurrent = tiling, function, concurrent

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return self._grid

    @property
    def _grid(self) -> Grid:
        tiling = self._tiling
        return tuple(
            Partition(1) if i in tiling.channel_axes else p for i, p in enumerate(tiling.grid)
        )

    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        tiling = self._tiling
        index_map, grid = tiling.side_by_side()
        limits = Constraints(bytes_per_value=_BYTES_PER_VALUE, grid=grid, tasks=grid)
        label = functools.partial(_label_tile, tiling, self._function, self._concurrent)
        tiles = yield Map(
            [view(node, index_map) for node in self.inputs], label, constraints=limits
        )
        if not (found := tiles.summaries):
            return Painted(tiles.store, self._grid, {}, 0, False)
        if widest := max(cut for *_, cut in found.values()):
            warn(
                f"an object of at least {widest:,} voxels across reaches beyond its tile's halo, "
                "and may be cut or split; give a halo that is as wide as the largest object"
            )
        sizes = largest_shape(tiling.grid)
        steps = [-(-2 * halo // size) for halo, size in zip(tiling.halos, sizes)]
        reach = tuple(n * edge for n, edge in zip(steps, largest_shape(grid)))
        again = functools.partial(Map, [], reach=reach, constraints=limits)
        tiles = yield again(functools.partial(_match_tile, tiling), tiles, sorted(found))
        starts, groups = _groups(found, tiles.summaries)
        draw = functools.partial(_draw_tile, tiling, starts, groups)
        near = {
            c for cell in found for c in cells_near(tiling.grid, tiling.core(cell), tiling.halos)
        }
        tiles = yield again(draw, tiles, sorted(near))
        return self._numbered(tiles, len(groups))

    def _numbered(self, tiles: Tiles, count: int) -> Node:
        """Numbers the groups by their first voxels, in C order."""
        firsts = np.full(count + 1, self.inputs[0].size)
        for present, own in tiles.summaries.values():
            np.minimum.at(firsts, present, own)
        numbers, blocks = (np.argsort(np.argsort(firsts, kind="stable")) + 1).astype(LABEL), {}
        for cell, items in tiles.items.items():
            present = tiles.summaries[cell][0]
            tiles.store.replace(items[3], numbers[present][tiles.store.get(items[3]) - 1])
            blocks[cell] = _block(shape_of(self._tiling.core(cell)), items)
        count = int((firsts < self.inputs[0].size).sum())
        return Painted(tiles.store, self._grid, blocks, count, True)
