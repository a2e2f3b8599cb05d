"""The levels of a pyramid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.metadata.units import millimetres_in
from slabwise.geometry.regions import Shape

MAX_LEVELS = 64
COARSEST_EDGE = 256


class Level(NamedTuple):
    """The shape and the metadata of one level of a pyramid."""

    shape: Shape
    meta: Meta
    factors: Shape
    """How many voxels of the level below make one of this."""

    def shrunk(self, factors: Sequence[int]) -> Level:
        meta = self.meta
        for axis, factor in enumerate(factors):
            meta = meta.resampled(axis, factor, (factor - 1) / 2)
        return Level(tuple(-(-n // f) for n, f in zip(self.shape, factors)), meta, tuple(factors))


def pyramid(shape: Shape, meta: Meta, count: int | None) -> list[Level]:
    """`count` levels, or as many as bring every spatial axis down to `COARSEST_EDGE`.

    Each level halves the axes whose voxels are finest, and so gets nearer to cubes.
    """
    levels, spatial = [Level(shape, meta, (1,) * len(shape))], list(meta.spatial_axes)
    while len(levels) < (count or MAX_LEVELS):
        shape, meta, _ = levels[-1]
        if count is None and max((shape[axis] for axis in spatial), default=0) <= COARSEST_EDGE:
            break
        steps = {i: abs(meta.axes[i].spacing) for i in spatial if shape[i] > 1}
        if all(sizes := [millimetres_in(meta.axes[i].unit) or 0 for i in steps]):
            steps = {i: step * size for (i, step), size in zip(steps.items(), sizes)}
        elif any(sizes):
            # An axis without a unit cannot be compared with the others, and is left as it is.
            steps = {i: step * size for (i, step), size in zip(steps.items(), sizes) if size}
            if count is None and max(shape[axis] for axis in steps) <= COARSEST_EDGE:
                break
        limit = math.sqrt(2) * min(steps.values(), default=0)
        factors = [2 if steps.get(i, math.inf) < limit else 1 for i in range(len(shape))]
        levels.append(levels[-1].shrunk(factors))
    return levels
