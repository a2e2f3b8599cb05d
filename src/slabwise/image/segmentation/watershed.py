"""The watershed, and the splitting of touching objects that is built on it."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from slabwise.array import elementwise
from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines.searching import listed_voxels
from slabwise.array.wrapping import from_node, to_expression
from slabwise.engine.computing import compute_nodes
from slabwise.geometry.indices import IntArray
from slabwise.geometry.regions import Region, Shape, shape_of
from slabwise.graph.barriers.barrier import Barrier, Stored
from slabwise.graph.barriers.passes import Context, Fold, Passes
from slabwise.graph.node import Node, Run, Values
from slabwise.image import filter_arguments as read
from slabwise.image.arguments import mixed_axes, positive
from slabwise.image.filters.binary import with_mask
from slabwise.image.objects.label import MAX_JOINED_AXES
from slabwise.image.objects.label_blocks import LABEL
from slabwise.image.objects.label_joining import MAX_LABELS, label_runs
from slabwise.image.segmentation.basins import Watershed
from slabwise.image.segmentation.distances import voxel_steps
from slabwise.image.segmentation.nearest import Search, nearest
from slabwise.image.segmentation.peaks import is_highest, spaced_peaks
from slabwise.runtime.buffers import allocate


class _Markers(Node):
    """Labels the voxel at each row of `places` with the row's number from 1. A later row wins."""

    def __init__(self, shape: Shape, places: IntArray) -> None:
        super().__init__(shape, LABEL)
        if len(places) > MAX_LABELS:
            raise OverflowError(
                f"there are {len(places):,} markers, and the limit is {MAX_LABELS:,}"
            )
        self._rows = np.argsort(places[:, 0], kind="stable")
        self._places = np.ascontiguousarray(places[self._rows].T)

    def describe(self) -> str:
        return f"draw {len(self._rows):,} markers"

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        out = allocate(shape_of(region), LABEL) if out is None else out
        out[...] = 0
        near = slice(*self._places[0].searchsorted([region[0].first, region[0].last + 1]))
        index = [part.rank(own[near]) for part, own in zip(region, self._places)]
        after = [part.rank(own[near] + 1) for part, own in zip(region, self._places)]
        is_inside = np.greater(after, index).all(axis=0)
        np.maximum.at(out, tuple(own[is_inside] for own in index), self._rows[near][is_inside] + 1)
        return out


def _ways(array: Expression, axes: Sequence[int], connectivity: int) -> IntArray:
    """The step to each neighbour of a voxel."""
    joined = [axis for axis in axes if array.shape[axis] > 1]
    if len(joined) > MAX_JOINED_AXES:
        raise ValueError(
            f"a watershed joins {len(joined)} axes, and the limit is {MAX_JOINED_AXES}"
        )
    steps = np.argwhere(read.neighbours(len(joined), connectivity)) - 1
    ways = np.zeros((len(steps), array.ndim), np.int64)
    ways[:, joined] = steps
    return ways[ways.any(axis=1)]


def _as_markers(array: Expression, markers: Any) -> Node:
    given = to_expression(markers)
    if given.shape == array.shape:
        if given.dtype.kind not in "iu":
            remedy = "number them with sw.label" if given.dtype == bool else "use .astype(...)"
            raise TypeError(f"markers must be integers, not {given.dtype}; {remedy}")
        return given.node
    if given.shape[1:] != (array.ndim,):
        raise ValueError(
            f"markers must be labels of the shape {array.shape}, or rows of {array.ndim} "
            f"coordinates, and they have the shape {given.shape}"
        )
    (places,) = compute_nodes([given.node])
    if places.dtype.kind not in "iu" and len(places):
        raise TypeError(f"the markers' coordinates must be integers, not {places.dtype}")
    if (is_outside := ((places < 0) | (places >= array.shape)).any(axis=1)).any():
        row = int(is_outside.argmax())
        raise IndexError(f"marker {row} lies at {places[row].tolist()}, outside {array.shape}")
    return _Markers(array.shape, places.astype(np.int64))


@explaining_keywords
def watershed(image: Any, markers: Any, connectivity: int = 1, *, mask: Any = None) -> Array:
    """`skimage.segmentation.watershed`: floods the heights of `image` from `markers`, lazily.

    `markers` is a label image, or a row of coordinates for each marker, which gets its row's number
    from 1. Only `mask` is flooded. Where heights tie, the nearer marker wins, whatever the chunks.
    A frame is read once, when any of its labels is first needed.

    >>> import slabwise as sw
    >>> sw.watershed([0, 5, 5, 5, 5, 5, 5, 1], [[0], [7]]).compute()
    array([1, 1, 1, 1, 2, 2, 2, 2], dtype=int32)
    """
    array, inputs = read.numbers("watershed", image), []
    if mask is not None:
        array, allowed = with_mask(array, mask)
        inputs = [elementwise.astype(allowed, bool).node]
    axes = mixed_axes(array)
    if not 1 <= read.whole_number("connectivity", connectivity) <= (most := max(len(axes), 1)):
        raise ValueError(
            f"connectivity must be from 1 (faces) to {most} (corners), not {connectivity}"
        )
    node = Watershed(
        [array.node, _as_markers(array, markers), *inputs], _ways(array, axes, connectivity)
    )
    return Array(read.in_place_of(array, node, "labels"))


class _Peaks(Barrier):
    """Markers at the peaks, numbered frame by frame, and the highest first.

    Its inputs are a mask of the peaks, and the heights.
    """

    name = "peaks"

    def __init__(self, inputs: Sequence[Node], gaps: Mapping[int, int]) -> None:
        super().__init__(inputs[0].shape, LABEL, inputs)
        self._gaps = gaps

    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        places, heights = yield from listed_voxels(self.inputs)
        return _Markers(self.shape, places[spaced_peaks(places, heights, self._gaps, self.shape)])


class _Completed(Barrier):
    """Its inputs are basins and their mask. Each object without a basin gets a further label."""

    name = "objects without a peak"
    holds_values = True

    def __init__(self, inputs: Sequence[Node], axes: Shape) -> None:
        super().__init__(inputs[0].shape, LABEL, inputs)
        self._axes = axes

    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        basins, mask = (Array(from_node(node)) for node in self.inputs)
        count = yield Fold([self.inputs[0]], _highest, max)
        left = (mask & (basins == 0))._expression.node
        rest = yield from label_runs(left, self._axes, 1, False, count or 0, context)
        return (basins + Array(from_node(rest)))._expression.node


def _highest(region: Region, values: Sequence[Values], run: Run) -> int:
    return int(values[0].max())


@explaining_keywords
def split_touching(mask: Any, min_distance: float) -> Array:
    """Labels the objects of a mask, and splits those that touch where they are narrow, lazily.

    It floods the distances to the background from their peaks. Those are at least `min_distance`
    voxels of the finest axis apart, so about a nucleus's radius is right. Distances follow the
    array's spacing. Every object gets at least one label, and no two frames share a label.

    >>> import slabwise as sw
    >>> pair = sw.balls([[10, 10], [10, 22]], (21, 33), radius=7)
    >>> int(sw.label(pair).max()), int(sw.split_touching(pair, 5).max())
    (1, 2)
    """
    array = read.numbers("split_touching", mask)
    distance = positive("min_distance", min_distance)
    steps = voxel_steps(array, "spacing", "spacing")
    gaps = {
        axis: max(round(distance * min(steps.values()) / step), 1) for axis, step in steps.items()
    }
    axes, inside = tuple(steps), Array(elementwise.astype(array, bool))
    search = Search("distance", steps, np.dtype(np.float32))
    depths = Array(from_node(Stored("distances", nearest(inside._expression.node, search))))
    is_peak = is_highest(depths, gaps) & (depths > 0) & (depths < np.inf)
    markers = _Peaks([is_peak._expression.node, depths._expression.node], gaps)
    heights, flooded = ((-depths)._expression.node, (depths > 0)._expression.node)
    basins = Watershed([heights, markers, flooded], _ways(array, axes, 1))
    joined = tuple(axis for axis in axes if array.shape[axis] > 1)
    return Array(read.in_place_of(array, _Completed([basins, flooded], joined), "labels"))
