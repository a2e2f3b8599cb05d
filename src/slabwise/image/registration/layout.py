"""Puts tiles on the grid of the first one, and finds those that lie under a box."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from slabwise.array import elementwise
from slabwise.array.expression import Expression
from slabwise.array.routines import rearranging
from slabwise.array.wrapping import from_node
from slabwise.geometry.indices import IntArray
from slabwise.geometry.interpolation.sampling import EDGE_TOLERANCE
from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.metadata.acquired import slabs_of
from slabwise.geometry.regions import Region
from slabwise.graph.node import Node, Values
from slabwise.image.transform.matrices import transformed
from slabwise.image.transform.sampled import Sampled, Spline
from slabwise.image.transform.voxel_maps import snapped_matrix


class Tile(NamedTuple):
    """A tile's values on the common grid. Its frames come first, and its spatial axes last."""

    node: Node
    start: IntArray
    faces: Floats
    """A row `(*steps, offset, margin)` for each face of the part that was acquired.

    A voxel of `node` is inside that face if `steps @ position + offset >= margin`.
    """

    @property
    def stop(self) -> IntArray:
        return self.start + self.node.shape[-len(self.start) :]

    def covers(self, region: Region) -> Values:
        """Which voxels of a spatial region of `node` were acquired."""
        positions = np.ix_(*(part.to_array() for part in region))
        found = np.ones(tuple(map(len, region)), bool)
        for *steps, start, margin in self.faces:
            found &= (
                sum(step * own for step, own in zip(steps, positions) if step) + start >= margin
            )
        return found


def extent(matrix: Floats, shape: Sequence[int]) -> Floats:
    """The first position and the end of the grid's voxels whose centres lie in a tile's box.

    `matrix` leads from the grid's voxels to the tile's.
    """
    edges = np.transpose([*itertools.product(*((-0.5, n - 0.5) for n in shape))])
    corners = np.linalg.solve(matrix[:, :-1], edges - matrix[:, -1:])
    ends = np.ceil(np.array([corners.min(axis=1), corners.max(axis=1)]) - EDGE_TOLERANCE)
    return np.array([ends[0], np.maximum(ends[1], ends[0] + 1)])


def placed(
    array: Expression,
    order: Sequence[int],
    matrix: Floats,
    ends: Floats,
    dtype: np.dtype[np.generic],
) -> Tile:
    """Resamples a tile onto the common grid, from whose voxels `matrix` leads to the tile's.

    `order` lists the frames' axes and then the spatial ones. `ends` is the tile's `extent`.
    """
    rank, start, lengths = len(matrix), ends[0], tuple((ends[1] - ends[0]).astype(int).tolist())
    made, array = array.node, rearranging.transpose(array, order)
    steps, lead = matrix[:, :-1], array.ndim - rank
    matrix = snapped_matrix(np.column_stack([steps, steps @ start + matrix[:, -1]]), lengths)
    is_discrete = array.meta.kind == "labels" or dtype.kind == "b"
    spline, axes = Spline(0 if is_discrete else 1, "nearest", 0), tuple(range(lead, array.ndim))
    source, to_source, is_between = array, matrix, (matrix % 1 != 0).any(axis=1)
    is_redone = isinstance(made, Sampled) and made.name == "deskew" and is_between.any()
    if is_redone and isinstance(made, Sampled):
        # Sampling the raw stack once keeps the zeros of the wedges out of the outermost voxels.
        to_raw, own_order = made.as_matrix()
        to_source = to_raw[np.ix_(order[lead:], [*order[lead:], -1])] @ np.vstack(
            [matrix, np.eye(rank + 1)[-1]]
        )
        source = rearranging.transpose(from_node(made.inputs[0]), order)
        spline = spline._replace(order=own_order)
    node = transformed(
        "resample", elementwise.astype(source, dtype).node, axes, to_source, lengths, spline, dtype
    )
    faces = [
        (*face, -0.5)
        for row, n in zip(matrix, array.shape[lead:])
        for face in (row, (*-row[:-1], n - 1 - row[-1]))
    ]
    for slab in slabs_of(array.meta)[:, lead:]:
        length = np.linalg.norm(slab[:-1]) or EDGE_TOLERANCE
        row = np.append(slab[:-1] @ matrix[:, :-1], slab[:-1] @ matrix[:, -1] + slab[-1]) / length
        # Interpolating has mixed the zeros from outside into the outermost voxels.
        margin = np.abs(slab[:-1]) @ is_between / length
        if is_redone:
            margin = -0.5 if np.count_nonzero(np.abs(row[:-1]) > EDGE_TOLERANCE) == 1 else 0
        faces += [(*row, margin), (*-row[:-1], 1 / length - row[-1], margin)]
    table = np.array(faces)
    # A single plane has no inside, so its two faces only say whether a voxel lies in it.
    is_flat = np.repeat(np.equal(array.shape[lead:], 1), 2)
    table[: 2 * rank][is_flat, -2:] += max(array.shape)
    table[:, -1] -= EDGE_TOLERANCE
    return Tile(node, start.astype(np.int64), table)


class TileIndex:
    """Finds the tiles under a box. It sorts them along the axis on which they spread most."""

    def __init__(self, starts: IntArray, stops: IntArray) -> None:
        longest = (stops - starts).max(axis=0)
        self._axis = int(np.argmax(np.ptp(starts, axis=0) / longest))
        self._order, self._longest = np.argsort(starts[:, self._axis]), longest[self._axis]
        self._starts, self._stops = starts[self._order], stops[self._order]
        self._keys = self._starts[:, self._axis].copy()

    def under(self, start: Sequence[int] | IntArray, stop: Sequence[int] | IntArray) -> list[int]:
        """The numbers of the tiles that meet a box, in ascending order."""
        ends = start[self._axis] - self._longest + 1, stop[self._axis]
        near = slice(*np.searchsorted(self._keys, ends))
        meets = ((self._starts[near] < stop) & (self._stops[near] > start)).all(axis=1)
        return sorted(self._order[near][meets].tolist())
