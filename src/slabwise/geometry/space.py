"""What an array's axes mean, and how that follows its values.

Along every axis, position `i` lies at `origin + i * spacing`; a flipped axis therefore has a
negative spacing. The affine is kept as one world step per axis, so that it follows any view.
"""

from __future__ import annotations

import enum
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.index_map import IndexMap

NON_SPATIAL = ("t", "c")
KINDS = ("image", "labels")

UNPLACED, COUNTED, STATED = range(3)
"""An axis is broadcast or a NumPy operand's; counts an array's positions; or was described."""

Vector = tuple[float, ...]


class Fill(enum.Enum):
    NULL = None
    """Zarr version 2's "no fill value", without which xarray would mask the zeros."""


@dataclass(frozen=True, slots=True)
class Axis:
    name: str | None = None
    spacing: float = 1.0
    origin: float = 0.0
    unit: str | None = None
    world_step: Vector | None = None
    """The affine's column for this axis."""
    authority: int = field(default=COUNTED, compare=False)
    """Among operands, the first with the highest decides the spacing and the origin."""

    @property
    def is_calibrated(self) -> bool:
        return (self.spacing, self.origin, self.unit) != (1.0, 0.0, None)

    @property
    def has_spacing(self) -> bool:
        """A spacing of 1 counts if it was given."""
        return self.is_calibrated or self.authority == STATED


@dataclass(frozen=True, eq=False, slots=True)
class Meta:
    axes: tuple[Axis, ...]
    kind: str = "image"
    channel_names: tuple[str, ...] | None = None
    attrs: Mapping[str, Any] = field(default_factory=dict)
    fill_value: Any = None
    """What the source stores for an unwritten chunk, while the values are still the source's."""
    world_corner: Vector | None = None
    """The affine's translation, or None if there is no affine."""
    spare_steps: tuple[Vector, ...] = ()
    """The affine's columns for spatial axes that the array lacks."""

    @classmethod
    def blank(cls, rank: int) -> Meta:
        return cls((Axis(),) * rank)

    @property
    def names(self) -> tuple[str | None, ...] | None:
        names = tuple(axis.name for axis in self.axes)
        return names if any(names) else None

    @property
    def affine(self) -> NDArray[np.float64] | None:
        if self.world_corner is None:
            return None
        spatial = [axis.world_step for axis in self.axes if axis.name not in NON_SPATIAL]
        if len(spatial) > 3:
            spatial = [step for step in spatial if step is not None]
        spare = list(self.spare_steps)
        steps = [step or spare.pop(0) for step in spatial]
        affine = np.eye(4)
        affine[:3] = np.transpose([*steps, *spare, self.world_corner])
        return affine

    def without_affine(self) -> Meta:
        axes = tuple(replace(axis, world_step=None) for axis in self.axes)
        return replace(self, axes=axes, world_corner=None, spare_steps=())

    def moved(self, offsets: Sequence[float]) -> Meta:
        """With the first voxel at position `offsets` of this array."""
        corner = self.world_corner
        for axis, offset in zip(self.axes, offsets):
            if corner is not None and axis.world_step is not None:
                corner = tuple(c + offset * s for c, s in zip(corner, axis.world_step))
        axes = (replace(a, origin=a.origin + n * a.spacing) for a, n in zip(self.axes, offsets))
        return replace(self, axes=tuple(axes), world_corner=corner)

    def resampled(self, axis: int, step: float, start: float, spacing: float = 0) -> Meta:
        """With voxel `i` of an axis at this array's `start + i * step`.

        `spacing` is the new one, where the caller knows it more exactly than by multiplying.
        """
        meta = self.moved([start * (i == axis) for i in range(len(self.axes))])
        changed = _stretched(meta.axes[axis], step)
        changed = replace(changed, spacing=float(spacing or changed.spacing))
        return replace(meta, axes=(*meta.axes[:axis], changed, *meta.axes[axis + 1 :]))

    def viewed(self, index_map: IndexMap) -> Meta:
        ranges = [selection.as_range() for selection in index_map.selections]
        meta = self.moved([steps[0] if steps else 0 for steps in ranges])
        if any(steps is None and axis.world_step for steps, axis in zip(ranges, meta.axes)):
            meta = meta.without_affine()
        axes, spare, channel_names = (
            [Axis(authority=UNPLACED)] * len(index_map.shape),
            meta.spare_steps,
            None,
        )
        for axis, view_axis, selection, steps in zip(
            meta.axes, index_map.view_axes, index_map.selections, ranges
        ):
            if view_axis is None:
                spare += (axis.world_step,) if axis.world_step else ()
                continue
            # Unevenly spaced positions have no spacing.
            axes[view_axis] = Axis(axis.name) if steps is None else _stretched(axis, steps.step)
            if axis.name == "c" and self.channel_names:
                channel_names = tuple(self.channel_names[i] for i in selection.to_array())
        return replace(meta, axes=tuple(axes), spare_steps=spare, channel_names=channel_names)


def _stretched(axis: Axis, factor: float) -> Axis:
    if factor == 1:
        return axis
    step = axis.world_step and tuple(factor * s for s in axis.world_step)
    return replace(axis, spacing=axis.spacing * factor, world_step=step)
