"""Cuts the planes of a snapshot from arrays, a value for each pixel."""

from __future__ import annotations

import math
import operator
from collections.abc import Mapping
from typing import Any

import numpy as np

from slabwise.array.elementwise import apply_ufunc
from slabwise.array.expression import Expression
from slabwise.array.routines.indexing import oindex
from slabwise.array.routines.reductions import REDUCTIONS
from slabwise.array.wrapping import to_expression
from slabwise.engine.computing import compute_nodes
from slabwise.geometry.indices import IntArray
from slabwise.geometry.metadata.space import Axis
from slabwise.geometry.metadata.units import conversion
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Values
from slabwise.runtime.options import setting
from slabwise.viewer.alignment import Frame
from slabwise.viewer.scene import Picture, first_point

_WHERE_AXES_START = "RAS"

Plane = tuple[str, str]
"""The axes that run down and across."""


class Canvas:
    """Where each pixel of the picture lies in the frame."""

    def __init__(
        self, frame: Frame, at: Mapping[str, int], size: int, projects: bool, is_flat: bool
    ) -> None:
        """A canvas that `is_flat` shows only the plane of the last two axes."""
        self._frame, self._projects, self._is_flat = frame, projects, is_flat
        lengths = frame.lengths
        self._point = dict(
            zip(frame.names, first_point(frame.names, tuple(map(lengths.__getitem__, frame.names))))
        )
        for name, index in at.items():
            if name not in lengths:
                raise ValueError(f"at names {name!r}, and the axes are {', '.join(frame.names)}")
            if not -lengths[name] <= operator.index(index) < lengths[name]:
                raise IndexError(f"{name}={index} is out of range for {lengths[name]:,} positions")
            self._point[name] = index % lengths[name]
        others = [name for name in frame.names[:-2] if name in frame.spatial and lengths[name] > 1]
        self._shown = [*others[-1:], *frame.names[-2:]]
        self.unit = frame.axes[self._shown[-1]].unit
        self.pixel_size = max(map(self._extent, self._shown[-2 if is_flat else 0 :])) / size

    def _extent(self, name: str) -> float:
        axis, across = self._frame.axes[name], self._frame.axes[self._shown[-1]]
        step = axis.spacing * (conversion(axis.unit, across.unit) or 1)
        # An axis whose step the file does not state is taken to be like the others.
        return (
            abs(across.spacing if across.unit and not axis.is_calibrated else step)
            * self._frame.lengths[name]
        )

    def pixels(self, name: str) -> int:
        return max(round(self._extent(name) / self.pixel_size), 1)

    def layout(self) -> list[list[Plane]]:
        if self._is_flat:
            return [[(self._shown[-2], self._shown[-1])]]
        by_world = {self._frame.anatomy(name): name for name in self._shown}
        if by_world.keys() == {0, 1, 2}:
            right, front, up = (by_world[world] for world in range(3))
            return [[(front, right), (up, right), (up, front)]]
        *depth, y, x = self._shown
        return [[(y, x), (y, depth[0])], [(depth[0], x)]] if depth else [[(y, x)]]

    def sides(self, plane: Plane) -> str:
        worlds = map(self._frame.anatomy, plane)
        return "".join(" " if world is None else _WHERE_AXES_START[world] for world in worlds)

    def caption(self) -> str:
        hidden = self._shown if self._projects or len(self._shown) == 2 else []
        parts = [f"{name}={index}" for name, index in self._point.items() if name not in hidden]
        if self._projects and len(self._shown) > 2:
            parts.append("maximum")
        return ", ".join(parts)

    def _indices(self, axis: Axis, is_shown: bool) -> IntArray:
        """The index of the voxel under each pixel along an axis, or of the one at the slice."""
        name = str(axis.name)
        base, length = self._frame.axes[name], self._frame.lengths[name]
        places = np.array([float(self._point[name])])
        if is_shown:
            places = (np.arange(self.pixels(name)) + 0.5) * length / self.pixels(name) - 0.5
            places = places if self._frame.do_indices_rise(name) else places[::-1]
        exact = (base.origin + places * base.spacing - axis.origin) / axis.spacing
        return np.asarray(np.floor(exact + 0.5 + 1e-9), np.int64)

    def _level(self, picture: Picture) -> Expression:
        """The coarsest level with a voxel for each pixel. A maximum needs the finest level."""
        if self._projects:
            return picture.array
        full, names = picture.array, picture.array.meta.names or ()
        drawn = self._shown[-2:] if self._is_flat else self._shown
        needed = [
            min(n, self.pixels(str(name))) if name in drawn else n
            for name, n in zip(names, full.shape)
        ]
        return [level for level in picture.levels if min(np.subtract(level.shape, needed)) >= 0][-1]

    def cut(self, picture: Picture, planes: list[Plane]) -> list[Values]:
        """All planes come from one job, so that projections share their reads."""
        array = self._level(picture)
        requests = [self._request(array, plane) for plane in planes]
        results = compute_nodes([lazy.node for lazy, _ in requests])
        cuts = []
        for plane, values, (_, picks) in zip(planes, results, requests):
            for axis, pick in enumerate(picks.values()):
                values = _picked(values, pick, axis, self._projects)
            cut = values.transpose([list(picks).index(name) for name in plane if name in picks])
            cut = np.expand_dims(cut, [i for i, name in enumerate(plane) if name not in picks])
            cuts.append(np.broadcast_to(cut, tuple(map(self.pixels, plane))))
        return cuts

    def _request(self, array: Expression, plane: Plane) -> tuple[Expression, dict[str, IntArray]]:
        """What to compute, and along each of its axes each pixel's place in it, or else -1."""
        key: list[Any] = []
        picks, is_outside, along = {}, False, None
        room_bytes = int(tuning.projection_share * setting("memory"))
        longest = math.isqrt(room_bytes // array.dtype.itemsize)
        for axis, length in zip(array.meta.axes, array.shape):
            name = str(axis.name)
            indices = self._indices(axis, name in plane)
            is_inside, indices = (indices >= 0) & (indices < length), indices.clip(0, length - 1)
            if name in plane:
                is_whole = self._projects and length <= longest
                needed, pick = (
                    (slice(None), indices) if is_whole else np.unique(indices, return_inverse=True)
                )
                key.append(needed)
                picks[name] = np.where(is_inside, pick, -1)
            elif self._projects and name in self._shown:
                key.append(slice(None))
                along = len(picks)
            else:
                key.append(int(indices[0]))
                is_outside |= not is_inside[0]
        part = oindex(array, tuple(key))
        if along is not None:
            part = to_expression(REDUCTIONS["max"](part, along, **_skipping_nan(part)))
        return part, {
            name: np.full_like(pick, -1) if is_outside else pick for name, pick in picks.items()
        }


def _skipping_nan(array: Expression) -> dict[str, Any]:
    if array.dtype.kind != "f":
        return {}
    return {"initial": -np.inf, "where": apply_ufunc(np.equal, [array, array])}


def _picked(values: Values, pick: IntArray, axis: int, takes_maximum: bool) -> Values:
    """A pixel of a projection stands for all the voxels that are nearest to it."""
    centres, inverse = np.unique(pick.clip(0), return_inverse=True)
    if takes_maximum and len(centres) > 1:
        before, after = 2 * centres[0] - centres[1] - 1, 2 * centres[-1] - centres[-2] + 1
        around = np.concatenate([[before], centres, [after]])
        edges = ((around[:-1] + around[1:] + 1) // 2).clip(0, values.shape[axis])
        values = values[(*[slice(None)] * axis, slice(edges[-1]))]
        values = np.fmax.reduceat(values, edges[:-1], axis).take(inverse, axis)
    else:
        values = values.take(pick, axis)
    np.moveaxis(values, axis, 0)[pick < 0] = 0
    return values
