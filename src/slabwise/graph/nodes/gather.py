"""Pointwise indexing: the selections that are not an outer product of axes.

Each node here replaces its input's first axes by others and leaves the remaining axes as they are.
Each asks only for the chunks that hold a selected value.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np

from slabwise.geometry.chunked_mask import ChunkedMask, reduced_per_cell
from slabwise.geometry.grids import (
    Grid,
    NaturalGrid,
    Partition,
    bounded_grid,
    cell_count,
    cell_region,
    touched_cells,
)
from slabwise.geometry.indices import Indices, IntArray, Stride, distinct, listed
from slabwise.geometry.masks import Masked, pieces
from slabwise.geometry.regions import (
    Region,
    Shape,
    box_of,
    enclosing_slab,
    overlap,
    places_in,
    region_of,
    shape_of,
    size_of,
    slab_shape,
    tiles,
)
from slabwise.geometry.shuffles import shuffled_axes, sorting
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Node, Run, Values, deliver, natural_grid
from slabwise.graph.nodes.elementwise import Elementwise
from slabwise.graph.nodes.view import View, picked
from slabwise.runtime.buffers import allocate, item_bytes

_Along = tuple[Node, int]
"""A node and one of its axes."""


def _leading_grid(source: Node, count: int) -> Grid:
    return bounded_grid(
        natural_grid([source])[:count], source.shape[:count], tuning.gather_cell_size
    )


class Points(Node):
    """The values at `coordinates`, one row per axis, which come grouped by chunk."""

    def __init__(self, source: Node, coordinates: IntArray, groups: Partition) -> None:
        shape = (coordinates.shape[1], *source.shape[len(coordinates) :])
        super().__init__(shape, source.dtype, [source])
        self._coordinates, self._groups = coordinates, groups

    def describe(self) -> str:
        return f"gather {self.shape[0]:,} points"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return self._groups, *input_grids[0][len(self._coordinates) :]

    def _grouped(self, region: Region) -> tuple[IntArray, IntArray, IntArray]:
        """The region's points, where each chunk's points start and end, and their least corners."""
        points = self._coordinates[:, region[0].as_index()]
        edges = self._groups.seen_through(region[0]).edges()
        return points, edges, np.minimum.reduceat(points, edges[:-1], axis=1)

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        points, edges, lows = self._grouped(region)
        stops = np.maximum.reduceat(points, edges[:-1], axis=1) + 1
        return [
            (self.inputs[0], (*map(Stride, low, stop), *region[1:]))
            for low, stop in zip(lows.T.tolist(), stops.T.tolist())
        ]

    def working_bytes(self, region: Region, run: Run) -> int:
        return self.result_bytes(region) + 16 * len(self._coordinates) * len(region[0])

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        points, edges, lows = self._grouped(region)
        for values, start, stop, low in zip(inputs, edges, edges[1:], lows.T):
            out[start:stop] = values[tuple(points[:, start:stop] - low[:, None])]
        return out


def gather(source: Node, flat: IntArray, count: int) -> Node:
    """The values at non-empty flat positions in the first `count` axes, in the order given."""
    grid = _leading_grid(source, count)
    ascending, order = np.unique(flat, return_inverse=True)
    coordinates = np.array(np.unravel_index(ascending, source.shape[:count]), np.int64)
    cells = [partition.cuts.rank(row + 1) for partition, row in zip(grid, coordinates)]
    numbers = np.ravel_multi_index(cells, tuple(map(len, grid)))
    by_cell = np.argsort(numbers, kind="stable")
    groups = Partition(len(by_cell), listed(np.flatnonzero(np.diff(numbers[by_cell])) + 1))
    points = Points(source, coordinates[:, by_cell], groups)
    places = np.empty(len(by_cell), np.int64)
    places[by_cell] = np.arange(len(by_cell))
    return picked(points, 0, places[order])


class Compressed(Node):
    """The values where a dense mask over the first `count` axes is true, in C order."""

    def __init__(self, source: Node, mask: Indices, count: int) -> None:
        super().__init__((len(mask), *source.shape[count:]), source.dtype, [source])
        self._mask, self._lead = mask, source.shape[:count]
        self._grid = _leading_grid(source, count)

    def describe(self) -> str:
        return f"keep {self.shape[0]:,} values by a mask"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        """Cuts between slabs of chunks: along the first axis on which a chunk is not flat."""
        starts, step = np.zeros(1, np.int64), math.prod(self._lead)
        for partition in self._grid:
            step //= partition.length
            starts = (starts[:, None] + partition.edges()[:-1] * step).reshape(-1)
            if len(partition) < partition.length:
                break
        slabs = Partition(math.prod(self._lead), listed(starts[1:]))
        return slabs.seen_through(self._mask), *input_grids[0][len(self._lead) :]

    def _flags(self, flat: Indices, box: Region) -> Values:
        start = int(np.ravel_multi_index([indices.first for indices in box], self._lead))
        stop = start + size_of(box)
        if isinstance(flat, Masked):
            return flat.flags(start, stop).reshape(shape_of(box))
        flags = np.zeros(stop - start, bool)
        inside = flat.part(flat.count_below(start), flat.count_below(stop))
        flags[inside.shifted(-start).as_index()] = True
        return flags.reshape(shape_of(box))

    def _pieces(self) -> Iterator[tuple[Region, Values]]:
        """The whole mask, as boxes with their flags."""
        for box in tiles(self._lead, slab_shape(self._lead, tuning.gather_cell_size // 4)):
            yield region_of(box), self._flags(self._mask, region_of(box))

    @functools.cached_property
    def _is_touched(self) -> Values:
        """For each chunk, whether the mask selects from it."""
        touched = np.zeros(tuple(map(len, self._grid)), bool)
        for region, flags in self._pieces():
            cells = box_of(touched_cells(self._grid, region))
            touched[cells] |= reduced_per_cell(np.logical_or, flags, self._grid, region)
        return touched

    @functools.cached_property
    def _chunked_mask(self) -> ChunkedMask:
        return ChunkedMask(self._grid, self._pieces())

    def _has_mask_of(self, other: Compressed) -> bool:
        mine, theirs = self._mask, other._mask
        return (self._lead, len(mine)) == (other._lead, len(theirs)) and (
            mine == theirs or all(map(np.array_equal, pieces(mine), pieces(theirs)))
        )

    def _parts(self, flat: Indices) -> tuple[Region, list[Region]]:
        """The enclosing box, and the parts of it to ask for."""
        box = enclosing_slab(flat.first, flat.last, self._lead)
        if len(flat) <= tuning.gather_cell_size // 128:
            rows = np.unravel_index(flat.to_array(), self._lead)
            cells = [p.cuts.rank(row + 1) for p, row in zip(self._grid, rows)]
            counts = tuple(map(len, self._grid))
            numbers = distinct(np.sort(np.ravel_multi_index(cells, counts)))
            needed = np.transpose(np.unravel_index(numbers, counts))
        else:
            span = touched_cells(self._grid, box)
            needed = np.argwhere(self._is_touched[box_of(span)])
            needed += [cells.first for cells in span]
        if len(needed) == size_of(touched_cells(self._grid, box)):
            return box, [box]
        return box, [overlap(cell_region(self._grid, cell), box) for cell in needed.tolist()]

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        _, parts = self._parts(self._mask.pick(region[0]))
        return [(self.inputs[0], (*part, *region[1:])) for part in parts]

    def working_bytes(self, region: Region, run: Run) -> int:
        # The box's values and its flags twice, and NumPy's list of the flags' positions.
        row_bytes = size_of(region[1:]) * item_bytes(self.dtype)
        flat = self._mask.pick(region[0])
        box = enclosing_slab(flat.first, flat.last, self._lead)
        return size_of(box) * (row_bytes + 2) + len(region[0]) * (8 + row_bytes)

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        flat = self._mask.pick(region[0])
        box, parts = self._parts(flat)
        values = inputs[0]
        if parts != [box]:
            values = allocate(shape_of(box + region[1:]), self.dtype)
            for part, piece in zip(parts, inputs):
                values[box_of(tuple(i.shifted(-b.first) for i, b in zip(part, box)))] = piece
        rows = values.reshape(-1, *values.shape[len(box) :])
        return deliver(rows.compress(self._flags(flat, box).reshape(-1), axis=0), out)


class CompressedByChunk(Node):
    """The values where a mask is true, chunk by chunk, so that no region needs a slab of chunks."""

    def __init__(self, source: Node, mask: ChunkedMask) -> None:
        shape = (mask.groups.length, *source.shape[len(mask.grid) :])
        super().__init__(shape, source.dtype, [source])
        self._mask = mask

    def describe(self) -> str:
        return f"keep {self.shape[0]:,} values by a mask, chunk by chunk"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return self._mask.groups, *input_grids[0][len(self._mask.grid) :]

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return [(self.inputs[0], box + region[1:]) for box, _ in self._mask.cover(region[0]).boxes]

    def working_bytes(self, region: Region, run: Run) -> int:
        # What the boxes select; and for one tile, a copy, its flags twice and their positions.
        (boxes, held), row_size = self._mask.cover(region[0]), size_of(region[1:])
        row_bytes = row_size * item_bytes(self.dtype)
        tile_rows = min(max(run.tile_size // row_size, 1), max(size_of(box) for box, _ in boxes))
        return len(held) * row_bytes + tile_rows * (2 * row_bytes + 10)

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        (boxes, held), row_shape = self._mask.cover(region[0]), shape_of(region[1:])
        kept, count = allocate((len(held), *row_shape), self.dtype), 0
        tile_rows = run.tile_size // math.prod(row_shape)
        for (box, chunks), values in zip(boxes, inputs):
            for tile in self._mask.tiles(box, chunks, tile_rows):
                run.check()
                rows = values[tuple(places_in(box, tile))].reshape(-1, *row_shape)
                chosen = rows.compress(self._mask.flags(box_of(tile)).reshape(-1), axis=0)
                kept[count : count + len(chosen)] = chosen
                count += len(chosen)
        return deliver(kept[region[0].shifted(-held.first).as_index()], out)


def in_any_order(nodes: Sequence[Node], axes: Shape) -> list[Node]:
    """Nodes of one shape, with the values along `axes` in the order that is cheapest to read.

    This is for a consumer, such as a sum, to which the order along those axes does not matter.
    In `a[mask]` the values are in C order, which returns to each chunk once for each of its rows.
    Here they come chunk by chunk. All the nodes are reordered alike, or else none is.
    """
    for axis in axes:
        nodes = _regrouped(nodes, axis)
    return list(nodes)


def _regrouped(roots: Sequence[Node], axis: int) -> Sequence[Node]:
    steps, origins = _traced(roots, axis)
    masked = [node for node, along in origins if isinstance(node, Compressed) and along == 0]
    if origins and len(masked) == len(origins):
        # Where the sources are chunked differently, it costs most to ignore the largest chunks.
        first = min(masked, key=lambda node: cell_count(node._grid))
        if _is_in_c_order(first._grid) or not all(map(first._has_mask_of, masked)):
            return roots
        made: dict[_Along, Node] = {
            (node, 0): CompressedByChunk(node.inputs[0], first._chunked_mask) for node in masked
        }
        for step in sorted(steps, key=lambda step: step[0].depth):
            if steps[step]:
                made[step] = step[0].with_inputs([made.get(each, each[0]) for each in steps[step]])
        return [made.get((root, axis), root) for root in roots]
    orders = [
        shuffled_axes(node.index_map).get(along)
        if isinstance(node, View) and isinstance(node.inputs[0], Points)
        else None
        for node, along in origins
    ]
    if not orders or orders[0] is None or any(order is None for order in orders):
        return roots
    # The points are grouped by chunk already, so it is enough to undo the view's shuffle.
    places = sorting(orders[0])
    return [picked(root, axis, places) for root in roots]


def _traced(roots: Sequence[Node], axis: int) -> tuple[dict[_Along, list[_Along]], list[_Along]]:
    """Follows an axis towards the sources, through the steps that keep its order.

    Returns those steps, each with its inputs, and the nodes at which they end. A step that
    broadcasts along the axis is the same in any order, and is listed without inputs.
    """
    steps: dict[_Along, list[_Along]] = {}
    origins: dict[_Along, None] = {}
    pending = [(root, axis) for root in roots]
    while pending:
        node, along = step = pending.pop()
        if step in steps:
            continue
        if isinstance(node, Elementwise):
            steps[step] = [(child, along) for child in node.inputs]
        elif isinstance(node, View) and along not in node.index_map.view_axes:
            steps[step] = []
        elif isinstance(node, View):
            source, own = node.inputs[0], node.index_map.view_axes.index(along)
            if node.index_map.selections[own].as_range() == range(source.shape[own]):
                steps[step] = [(source, own)]
        if step in steps:
            pending += steps[step]
        else:
            origins[step] = None
    return steps, list(origins)


def _is_in_c_order(grid: Grid) -> bool:
    """Whether C order finishes each cell before it begins the next."""
    thick = next((i for i, p in enumerate(grid) if len(p) < p.length), len(grid))
    return all(len(partition) == 1 for partition in grid[thick + 1 :])
