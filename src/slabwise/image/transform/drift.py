"""Moves each frame of a movie by a vector of its own."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.geometry.grids import NaturalGrid
from slabwise.geometry.indices import Indices, Stride, union
from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.regions import Region, Shape, places_in, select, shape_of
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.nodes.sources import blank
from slabwise.image.arguments import mixed_axes
from slabwise.image.transform.matrices import Steps, sampled_by_parts
from slabwise.image.transform.sampled import Spline
from slabwise.image.transform.separable import Separable
from slabwise.runtime.buffers import allocate

_FEW_FRAMES = 8


def frame_axis(array: Expression) -> tuple[int, Shape]:
    """The axis of a movie's frames, and its spatial axes. Without names, frames come first."""
    meta = array.meta
    frames = meta.find("t")
    if frames is None:
        others = (i for i, axis in enumerate(meta.axes) if i not in meta.spatial_axes)
        frames = next(
            (i for i in others if meta.usual_names[i] != "c" and not meta.axes[i].is_colour), 0
        )
    if not (spatial := tuple(axis for axis in mixed_axes(array) if axis != frames)):
        raise ValueError(
            f"a movie needs frames and a spatial axis, but has the shape {array.shape}"
        )
    return frames, spatial


class _ShiftedFrames(Node):
    """Shifts each frame by its row of `rows`.

    It is one node for all frames, since a node for each would make a long movie slow to plan.
    """

    has_own_halo = True
    effort = 4

    def __init__(
        self,
        source: Node,
        frames: int,
        axes: Shape,
        rows: Floats,
        spline: Spline,
        dtype: np.dtype[Any],
    ) -> None:
        super().__init__(source.shape, dtype, [source])
        self._frames, self._axes, self._rows, self._spline = frames, axes, rows, spline

    def describe(self) -> str:
        return f"shift each frame along axes {self._axes}"

    def _cost(self, input_costs: Sequence[int]) -> int:
        return 4 * input_costs[0]

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return tuple(None if i in self._axes else p for i, p in enumerate(input_grids[0]))

    def _shifting_by(self, row: Floats) -> Separable:
        """A node that shifts one frame by `row`. It is not part of the graph."""
        found = {
            axis: Steps(n := self.shape[axis], 1, 0, -own).sampling(n, self._spline, self.dtype)
            for axis, own in zip(self._axes, row.tolist())
        }
        samplings = {axis: own for axis, own in found.items() if own}
        source = blank(self.shape, self.inputs[0].dtype)
        return Separable("shift", source, samplings, self.dtype, self._spline.cval)

    def _needed(self, region: Region) -> Region:
        rows, needed = self._rows[region[self._frames].as_index()], list(region)
        if len(rows) <= _FEW_FRAMES:
            asked = [self._shifting_by(row).requests(region)[0][1] for row in rows]
            return tuple(union(list(parts)) for parts in zip(*asked))
        for axis, column in zip(self._axes, rows.T):
            needed[axis] = self._bounds(axis, region[axis], column.min(), column.max())
        return tuple(needed)

    def _bounds(self, axis: int, part: Indices, least: float, most: float) -> Stride:
        """The input's positions that `part` may need, under any shift from `least` to `most`."""
        size, spread = self.shape[axis], int(most - least) + 1
        sampling = self._spline.sampling(size, size, (1, 0, -most), self.dtype)
        return sampling.bounds(Stride(part.first, part.last + spread + 1))

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return [(self.inputs[0], self._needed(region))]

    def _frame_of(self, region: Region, number: int) -> Region:
        frames = self._frames
        return *region[:frames], region[frames].part(number, number + 1), *region[frames + 1 :]

    def working_bytes(self, region: Region, run: Run) -> int:
        frame, between = self._frame_of(region, 0), np.full(len(self._axes), 0.5)
        copied = self.inputs[0].result_bytes(self._frame_of(self._needed(region), 0))
        return self._shifting_by(between).working_bytes(frame, run) + copied

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        needed = self._needed(region)
        for number, row in enumerate(self._rows[region[self._frames].as_index()]):
            run.check()
            frame, node = self._frame_of(region, number), self._shifting_by(row)
            values = select(inputs[0], places_in(needed, node.requests(frame)[0][1]))
            node.fill(frame, [values], select(out, places_in(region, frame)), run)
        return out


def shifted_frames(
    source: Node, frames: int, axes: Shape, rows: Floats, spline: Spline, dtype: np.dtype[Any]
) -> Node:
    """Shifts each position along the axis `frames` by its row of `rows`, along `axes`."""

    def make(part: Node, own: Spline, real: np.dtype[Any]) -> Node:
        return _ShiftedFrames(part, frames, axes, rows, own, real)

    return sampled_by_parts("shift", source, source.shape, spline, dtype, make)
