"""Balls round points. The points are binned, so a region costs only the balls near it."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from slabwise.geometry.grids import NaturalGrid, Partition
from slabwise.geometry.indices import IntArray, ranges
from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.regions import Region, Shape, shape_of, size_of
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Node, Run, Values
from slabwise.kernels.cpu import jit
from slabwise.kernels.cpu.objects import balls
from slabwise.kernels.devices import balls as device_balls
from slabwise.kernels.devices.device import Device
from slabwise.kernels.devices.session import DeviceArray, Session
from slabwise.runtime.buffers import allocate

_MOST_BINS_PER_AXIS = 2**15
_BALLS_PER_EDGE = 6
_WORK_PER_BALL = 2**17
"""What NumPy takes to start on one, in the unit of `jit.is_worth_starting`."""
_NO_DISTANCES = np.empty((0, 0, 0))


class Balls(Node):
    """On a grid of frames, z, y and x.

    Along a spatial axis, voxel `i` is `(i * scale + origin - centre) * step` from a centre.
    """

    def __init__(
        self,
        shape: Shape,
        frames: IntArray,
        centres: Floats,
        radii: Floats,
        ids: IntArray | None,
        grid: tuple[Floats, Floats, Floats],
    ) -> None:
        """`grid` is the scale, the origin and the step of each spatial axis."""
        wide = np.dtype(bool) if ids is None else ids.dtype
        fits = ids is not None and ids.max(initial=0) < 2**31
        super().__init__(shape, np.dtype(np.int32) if fits else wide)
        self._scales, self._origins, self._steps = scales, origins, steps = grid
        middles, reach = (centres - origins) / scales, radii / np.abs(scales * steps)
        # Wide enough for any rounding. The kernel decides each voxel.
        reach = reach + 1e-9 * (1 + reach + np.abs(middles) + np.abs(origins / scales))
        lows = np.c_[frames, np.clip(np.ceil(middles - reach), 0, shape[1:])].astype(np.int64)
        stops = np.c_[frames + 1, np.clip(np.floor(middles + reach) + 1, 0, shape[1:])].astype(
            np.int64
        )
        seen = np.flatnonzero((lows < stops).all(axis=1) & (frames >= 0) & (frames < shape[0]))
        is_near = (middles + reach >= -0.5) & (middles - reach <= np.subtract(shape[1:], 0.5))
        self.count = int((is_near.all(axis=1) & (frames >= 0) & (frames < shape[0])).sum())
        """Of the balls that reach the image, even if they hold no voxel's centre."""
        self._lows, self._stops, self._centres = lows[seen], stops[seen], centres[seen]
        self._radii = radii if len(radii) == 1 else radii[seen]
        self._ids = None if ids is None else ids[seen]
        self._widest = (self._stops - self._lows).max(axis=0, initial=1)
        least = np.maximum(
            [1, *[tuning.smallest_ball_bin_edge] * 3], np.divide(shape, _MOST_BINS_PER_AXIS)
        )
        self._bin = np.ceil(np.maximum(self._widest, least)).astype(np.int64)
        self._bins = tuple((np.array(shape) // self._bin + 1).tolist())
        keys = np.ravel_multi_index(tuple((self._lows // self._bin).T), self._bins)
        self._by_bin = np.argsort(keys)
        self._keys = keys[self._by_bin]

    def describe(self) -> str:
        return f"draw {len(self._lows):,} balls"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        """A ball that a cut goes through is set up twice."""
        edges = np.maximum(
            _BALLS_PER_EDGE * self._widest[1:3], tuning.smallest_ball_bin_edge
        ).tolist()
        return None, *map(Partition.regular, self.shape[1:3], edges), None

    def working_bytes(self, region: Region, run: Run) -> int:
        distances = 0 if self._ids is None else 8 * size_of(region[1:])
        near = min(len(self._lows), 8 * len(self._lows) * size_of(region) // self.size + 1)
        return distances + 24 * near + 256 * min(near, tuning.balls_at_once)

    def runs_on(self, device: Device) -> bool:
        return True

    def device_bytes(self, region: Region) -> int:
        return device_balls.bytes_needed(shape_of(region), self.dtype)

    def _near(self, region: Region) -> IntArray:
        """The balls whose box starts near enough to reach the region; with ids, in their order."""
        lows = np.maximum([part.first for part in region] - self._widest + 1, 0) // self._bin
        stops = np.array([part.last for part in region]) // self._bin + 1
        if math.prod((stops - lows)[:-1].tolist()) > len(self._keys):
            return np.arange(len(self._keys))
        rows = np.ix_(*map(np.arange, lows[:-1], stops[:-1]), [lows[-1]])
        keys = np.ravel_multi_index(rows, self._bins).reshape(-1)
        begins, ends = np.searchsorted(self._keys, [keys, keys + stops[-1] - lows[-1]])
        near = self._by_bin[ranges(begins, ends - begins)]
        # Any order gives the same mask, and in that of the bins it stays in the processor's cache.
        return near if self._ids is None else np.sort(near)

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        if not run.is_zeroed(out, len(self._lows) * math.prod(self._widest[:-1].tolist())):
            out[...] = 0
        if not len(near := self._near(region)):
            return out
        work = len(self._lows) * (_WORK_PER_BALL + 16 * math.prod(self._widest.tolist()))
        compiles = jit.is_worth_starting(min(work, work * 8 * run.size // self.size))
        nearest, positions = _NO_DISTANCES, self._positions(region)
        if self._ids is not None:
            nearest = allocate(out.shape[1:], np.dtype(float))
        for frame, rows in zip(out, self._by_frame(near, region)):
            for shapes in self._batches(rows, region):
                run.check()
                balls.draw(positions, self._steps, shapes, nearest, frame, compiles)
        return out

    def fill_on(
        self, session: Session, region: Region, inputs: Sequence[DeviceArray], run: Run
    ) -> DeviceArray | None:
        if not len(near := self._near(region)):
            return None
        frames = [self._batches(rows, region) for rows in self._by_frame(near, region)]
        positions = self._positions(region)
        return device_balls.draw(session, positions, self._steps, frames, self.dtype, run.check)

    def _positions(self, region: Region) -> list[Floats]:
        axes = zip(region[1:], self._scales, self._origins)
        return [part.to_array() * scale + origin for part, scale, origin in axes]

    def _by_frame(self, near: IntArray, region: Region) -> list[IntArray]:
        if len(region[0]) == 1:
            return [near]
        near = near[np.argsort(self._lows[near, 0], kind="stable")]
        frames, wanted = self._lows[near, 0], region[0].to_array()
        ends = zip(np.searchsorted(frames, wanted), np.searchsorted(frames, wanted, "right"))
        return [near[begin:end] for begin, end in ends]

    def _batches(self, rows: IntArray, region: Region) -> Iterator[balls.Shapes]:
        for start in range(0, len(rows), tuning.balls_at_once):
            yield self._shapes(rows[start : start + tuning.balls_at_once], region)

    def _shapes(self, rows: IntArray, region: Region) -> balls.Shapes:
        # NumPy is slow at rows of three, so this works on columns, and picks rows with `take`.
        lows, stops = self._lows.take(rows, 0), self._stops.take(rows, 0)
        ends = [(part.rank(lows[:, i]), part.rank(stops[:, i])) for i, part in enumerate(region)]
        touching = np.flatnonzero(np.logical_and.reduce([low < stop for low, stop in ends]))
        rows, boxes = rows[touching], np.empty((len(touching), 3, 2), np.int64)
        for axis, (low, stop) in enumerate(ends[1:]):
            boxes[:, axis, 0], boxes[:, axis, 1] = low[touching], stop[touching]
        radii = self._radii.take(rows if len(self._radii) > 1 else np.zeros_like(rows), 0)
        is_round = (radii[:, 0] == radii[:, 1]) & (radii[:, 0] == radii[:, 2])
        limits = np.where(is_round, radii[:, 0] * radii[:, 0], 1.0)
        ids = np.ones(len(rows), np.int64) if self._ids is None else self._ids[rows]
        return balls.Shapes(
            boxes, self._centres.take(rows, 0), np.where(is_round[:, None], 1.0, radii), limits, ids
        )
