"""The data of a labels layer, which napari's brush, bucket and undo can write to."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.geometry.indices import IntArray, Stride, listed
from slabwise.graph.node import Values
from slabwise.viewer.layers.edits import Edited, Edits
from slabwise.viewer.layers.planes import Level, Planes, Ranges


class Painting:
    """The edits of one layer, which all of its levels show."""

    def __init__(self, array: Expression, as_given: Callable[[Expression], Expression]) -> None:
        """`as_given` gives an array like the layer's the axes and the geometry of the user's."""
        self.original, self._as_given = array, as_given
        self.edits = Edits(array.shape)

    def shown(self) -> Expression:
        """The layer's array as it is now. Later strokes do not change it."""
        array = self.original
        return replace(array, node=Edited(array.node, self.edits)) if self.edits else array

    def result(self) -> Expression:
        array = self._as_given(self.shown())
        return replace(array, meta=replace(array.meta, kind="labels").with_new_values())


class PaintedLevel(Level):
    """A level with the edits over it. A coarse one shows those at the centres of its voxels."""

    def __init__(self, array: Expression, owner: object, painting: Painting) -> None:
        super().__init__(array, owner)
        self.painting, self._is_finest = painting, array is painting.original

    def expression(self) -> Expression:
        return self.painting.shown() if self._is_finest else self.array

    def fetch(self, ranges: Ranges) -> Values:
        """A copy, since napari paints on what it has fetched."""
        values = super().fetch(ranges).copy()
        if (edits := self.painting.edits) and values.size:
            backwards = tuple(axis for axis, steps in enumerate(ranges) if steps.step < 0)
            region = tuple(listed(self._finest(*pair)) for pair in enumerate(ranges))
            edits.lay_over(region, np.flip(values, backwards))
        return values

    def _finest(self, axis: int, steps: range) -> IntArray:
        """Where some of this level's voxels lie in the finest level, in ascending order."""
        own, finest = (array.meta.axes[axis] for array in (self.array, self.painting.original))
        first = (own.origin - finest.origin) / finest.spacing
        centres = first + np.arange(steps.start, steps.stop, steps.step) * (
            own.spacing / finest.spacing
        )
        # The centre of an even block lies between two voxels, and rounding must not choose.
        return np.sort(np.floor(centres + 0.501).astype(np.int64))

    def write(self, ranges: Ranges, values: Values) -> None:
        if not self._is_finest or any(steps.step != 1 for steps in ranges):
            raise IndexError("only a box of the finest level can be painted, with no step")
        if values.size:
            region = tuple(Stride(steps.start, steps.stop) for steps in ranges)
            original = super().fetch(ranges)
            self.painting.edits = self.painting.edits.changed(region, values, original)


class PaintedPlanes(Planes):
    """Planes that can be assigned to: in a box, or at voxels listed with one array per axis."""

    _level: PaintedLevel

    @classmethod
    def over(
        cls, levels: list[Expression], as_given: Callable[[Expression], Expression]
    ) -> list[Planes]:
        painting = Painting(levels[0], as_given)
        return [cls(PaintedLevel(array, painting, painting)) for array in levels]

    @property
    def painting(self) -> Painting:
        return self._level.painting

    def __getitem__(self, key: Any) -> Any:
        if (voxels := self._voxels(key)) is None:
            return super().__getitem__(key)
        values = np.empty(voxels.shape[1:], self.dtype)
        for box, rows, index in _by_plane(voxels):
            values.flat[rows] = np.asarray(self[box])[index]
        return values

    def __setitem__(self, key: Any, values: Any) -> None:
        if (voxels := self._voxels(key)) is not None:
            values = self._filled(voxels.shape[1:], values)
            for box, rows, index in _by_plane(voxels):
                plane = np.asarray(self[box])
                plane[index] = values.flat[rows]
                self[box] = plane
        elif isinstance(part := self[key], PaintedPlanes):
            shape = tuple(map(len, part._ranges))
            self._level.write(part._ranges, self._filled(part.shape, values).reshape(shape))
        else:
            raise IndexError("paint with slices and integers, or with an integer array per axis")

    def _filled(self, shape: tuple[int, ...], values: Any) -> Values:
        filled = np.empty(shape, self.dtype)
        filled[...] = values
        return filled

    def _voxels(self, key: Any) -> IntArray | None:
        """The positions along each axis, stacked, if the key has an integer array for each."""
        if not (isinstance(key, tuple) and len(key) == self.ndim > 1):
            return None
        if not all(isinstance(part, np.ndarray) and part.dtype.kind in "iu" for part in key):
            return None
        voxels = np.array(np.broadcast_arrays(*key), np.int64)
        lengths = np.array(self.shape).reshape(-1, *(1,) * (voxels.ndim - 1))
        if ((voxels < -lengths) | (voxels >= lengths)).any():
            raise IndexError(f"some of these voxels lie outside the shape {self.shape}")
        return np.asarray(voxels % lengths)


def _by_plane(voxels: IntArray) -> list[tuple[tuple[slice, ...], IntArray, tuple[IntArray, ...]]]:
    """For each plane: the box round its voxels, their numbers, and their places in the box."""
    flat, found = voxels.reshape(len(voxels), -1), []
    if flat.size:
        planes = np.ravel_multi_index((flat[0] * 0, *flat[:-2]), (1, *(flat[:-2].max(axis=1) + 1)))
        order = np.argsort(planes, kind="stable")
        for rows in np.split(order, np.flatnonzero(np.diff(planes[order])) + 1):
            lows, highs = flat[:, rows].min(axis=1), flat[:, rows].max(axis=1)
            box = tuple(map(slice, lows.tolist(), (highs + 1).tolist()))
            found.append((box, rows, tuple(flat[:, rows] - lows[:, None])))
    return found
