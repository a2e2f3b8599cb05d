"""`scipy.ndimage.map_coordinates`, with coordinates that may be larger than memory too.

A first pass finds the range of the coordinates in each small tile of what is asked for. Points that
are scattered all over the source are sorted, so that each part of it is read once.
"""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.wrapping import from_node, to_expression
from slabwise.geometry.grids import Grid, Partition, cell_count, regular_grid, touched_cells
from slabwise.geometry.indices import Stride, listed
from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.regions import MAX_RANK, Region, Shape, box_of, crop, grown
from slabwise.graph.barriers.barrier import Barrier, upstream
from slabwise.graph.barriers.passes import Constraints, Context, Fold, Materialize, Passes
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.nodes.sources import InMemory, blank
from slabwise.image.arguments import as_dtype, mixed_axes
from slabwise.image.transform.affine import spline_of
from slabwise.image.transform.interpolating import sampled_meta
from slabwise.image.transform.matrices import sampled_by_parts
from slabwise.image.transform.places import Given
from slabwise.image.transform.sampled import Sampled, Spline

_SMALLEST_TILE_SIZE = 2**9
_MOST_TILES = 2**17
_SCATTERED_SIZE = 2**18
"""Points count as scattered if a typical tile spans more of the source than this, and far more than
it has points."""
_SORTED_CELL_EDGE = 32
_SORTING_BYTES = 48


def _ranges(grid: Grid, region: Region, values: Sequence[Values], run: Run) -> list[Any]:
    """Which cells of `grid` a region covers, and each one's range of coordinates, ignoring NaN."""
    ends = []
    for pick in (np.fmin, np.fmax):
        picked = list(values)
        for axis, (cuts, part) in enumerate(zip(grid, region)):
            firsts = cuts.seen_through(part).edges()[:-1]
            picked = [pick.reduceat(own, firsts, axis) for own in picked]
        ends.append(np.array(picked, float))
    return [([(p.start, p.stop) for p in box_of(touched_cells(grid, region))], np.array(ends))]


def _joined(grid: Grid, parts: Sequence[Any]) -> Floats:
    """Puts the results of `_ranges` together, as the lows and the highs for all cells."""
    ends = np.empty((*parts[0][1].shape[:2], *map(len, grid)))
    for bounds, own in parts:
        crop(ends, (slice(None), slice(None), *(slice(*pair) for pair in bounds)))[...] = own
    return ends


class _Located(Barrier):
    """Finds where the coordinates point, and is then replaced by a node that samples there.

    Its inputs are the source, and an array of coordinates for each of the source's `axes`.
    """

    name = "map_coordinates"

    def __init__(
        self,
        inputs: Sequence[Node],
        axes: Shape,
        shape: Shape,
        spline: Spline,
        dtype: np.dtype[Any],
    ) -> None:
        super().__init__(shape, dtype, inputs)
        self._axes, self._spline, self._lead = axes, spline, len(inputs[0].shape) - len(axes)

    def scope(self, region: Region) -> Region:
        return region

    def natural_grid(self, input_grids: Sequence[Any]) -> tuple[Partition | None, ...]:
        frames = (cuts for axis, cuts in enumerate(input_grids[0]) if axis not in self._axes)
        return *frames, *input_grids[1]

    def input_regions(self, scope: Region) -> list[Region]:
        frames, lengths = iter(scope), enumerate(self.inputs[0].shape)
        source = tuple(Stride(0, n) if i in self._axes else next(frames) for i, n in lengths)
        return [source, *[scope[self._lead :]] * len(self._axes)]

    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        source, *coordinates = self.parts(scope)
        shape, size = coordinates[0].shape, coordinates[0].size
        if upstream(coordinates)[1]:
            # Coordinates are read twice, and a user's function might give others the second time.
            coordinates = yield from _stored(coordinates)
        least = max(_SMALLEST_TILE_SIZE, size / _MOST_TILES)
        tile = grown((1,) * len(shape), shape, lambda edges: math.prod(edges) >= least)
        grid, limits = regular_grid(shape, tile), Constraints(tile, bytes_per_value=8)
        partial = functools.partial(_ranges, grid)
        parts = yield Fold(coordinates, partial, operator.iadd, constraints=limits)
        if context.is_outline:
            return blank(tuple(map(len, scope)), self.dtype)
        ends = _joined(grid, parts)
        sizes = np.reshape([source.shape[axis] for axis in self._axes], (-1, *[1] * len(shape)))
        lows, highs = np.clip(np.nan_to_num(ends), 0, sizes)
        spanned = (highs - lows + 1).prod(axis=0).mean()
        is_scattered = spanned > max(_SCATTERED_SIZE, 64 * size / cell_count(grid))
        if is_scattered and size * (_SORTING_BYTES + 16 * len(sizes)) <= context.budget_bytes / 2:
            coordinates = yield from _stored(coordinates)
            points = [node.values_in_memory() for node in coordinates]
            if all(own is not None for own in points):
                return (yield from self._in_order(source, np.array(points, float)))
        return self._sampled(source, coordinates, Given(grid, *ends))

    def _sampled(self, source: Node, coordinates: Sequence[Node], places: Given) -> Node:
        frames = tuple(n for axis, n in enumerate(source.shape) if axis not in self._axes)
        shape, inputs = frames + coordinates[0].shape, [source, *coordinates]
        axes = tuple(range(len(frames), len(shape)))
        return Sampled("sample", inputs, self._axes, places, shape, axes, self._spline, self.dtype)

    def _in_order(self, source: Node, points: Floats) -> Passes[Node]:
        """Samples scattered points sorted by place, and then puts them back in their order."""
        flat = points.reshape(len(points), -1)
        keys = _morton_keys(flat, [source.shape[axis] for axis in self._axes])
        order = np.argsort(keys)
        flat, firsts = flat[:, order], np.flatnonzero(np.diff(keys[order], prepend=-1))
        ends = (pick.reduceat(flat, firsts, 1) for pick in (np.fmin, np.fmax))
        places = Given((Partition(len(order), listed(firsts[1:])),), *ends)
        values = yield Materialize([self._sampled(source, [*map(InMemory, flat)], places)])
        back = np.empty_like(order)
        back[order] = np.arange(len(order))
        return to_expression(Array(from_node(values))[..., back.reshape(points.shape[1:])]).node


def _stored(nodes: Sequence[Node]) -> Passes[list[Node]]:
    stored = []
    for node in nodes:
        stored.append((yield Materialize([node])))
    return stored


def _morton_keys(points: Floats, sizes: Sequence[int]) -> Values:
    """Numbers the cells that hold the points, so that any run of numbers is a compact box."""
    bits = min((max(sizes) // _SORTED_CELL_EDGE).bit_length(), 62 // len(sizes))
    edge, keys = max(_SORTED_CELL_EDGE, (max(sizes) >> bits) + 1), np.zeros(points.shape[1], int)
    for axis, (own, size) in enumerate(zip(points, sizes)):
        cells = np.clip(np.nan_to_num(own), 0, size - 1).astype(np.int64) // edge
        for bit in range(bits):
            keys |= (cells >> bit & 1) << (bit * len(sizes) + len(sizes) - 1 - axis)
    return keys


@explaining_keywords
def map_coordinates(
    input: Any,
    coordinates: Any,
    output: Any = None,
    order: int | None = None,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Array:
    """`scipy.ndimage.map_coordinates`, lazily: the input's values at `coordinates`, in voxels.

    `coordinates` holds an array for each axis, or for each spatial axis, and those may be lazy.
    In the second case every frame and channel is sampled alike, and their axes come first.

    >>> import slabwise as sw
    >>> sw.map_coordinates([[0.0, 1], [2, 3]], [[0.5, 1], [0.5, 0]], order=1).compute()
    array([1.5, 2. ])
    """
    array = to_expression(input)
    spline, dtype = spline_of(array, order, mode, cval, prefilter), as_dtype(output, array.dtype)
    given = _arrays_in(coordinates)
    axes = tuple(range(array.ndim)) if len(given) == array.ndim else mixed_axes(array)
    if len(given) != len(axes) or not axes:
        raise ValueError(
            f"coordinates has {len(given)} arrays, but the input has {array.ndim} axes, of which "
            f"{len(axes)} are space"
        )
    frames = [axis for axis in range(array.ndim) if axis not in axes]
    shape = (*(array.shape[axis] for axis in frames), *given[0].shape)

    def make(part: Node, own: Spline, real: np.dtype[Any]) -> Node:
        return _Located([part, *(each.node for each in given)], axes, shape, own, real)

    node = sampled_by_parts("map_coordinates", array.node, shape, spline, dtype, make)
    meta = _meta_of(array, frames, axes, given[0])
    return Array(Expression(node, sampled_meta(meta, spline.order == 0 and dtype == array.dtype)))


def _arrays_in(coordinates: Any) -> list[Expression]:
    if not isinstance(coordinates, list | tuple):
        stacked = Array(to_expression(coordinates))
        coordinates = list(stacked) if stacked.ndim > 1 and len(stacked) <= MAX_RANK else [0]
    given = [to_expression(own) for own in coordinates]
    if len(shapes := {own.shape for own in given}) != 1 or () in shapes:
        raise ValueError(
            "coordinates must hold an array for each axis, all of one shape, such as (3, n) for n "
            "points in a volume"
        )
    if odd := [own.dtype for own in given if own.dtype.kind not in "iuf"]:
        raise TypeError(f"coordinates must be real numbers, not {odd[0]}")
    return given


def _meta_of(array: Expression, frames: list[int], axes: Shape, first: Expression) -> Meta:
    """The result has the input's grid if the coordinates have its shape, and otherwise theirs."""
    meta = array.meta.settled().without_acquired()
    if first.shape == tuple(array.shape[axis] for axis in axes):
        return meta.transposed([*frames, *axes])
    kept = (meta.axes[axis] for axis in frames)
    names = meta.channel_names if meta.find("c") in frames else None
    attrs, grid = meta.without_place_attrs().attrs, first.meta.without_acquired()
    return replace(grid, axes=(*kept, *grid.axes), kind=meta.kind, channel_names=names, attrs=attrs)
