"""What an array's axes mean, and how that follows its values.

Along every axis, position `i` lies at `origin + i * spacing`; a flipped axis therefore has a
negative spacing. The affine is kept as one world step per axis, so that it follows any view.
"""

from __future__ import annotations

import enum
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.index_map import IndexMap

NON_SPATIAL = ("t", "c")
KINDS = ("image", "labels")
AFFINE_TOLERANCE_MM = 1e-3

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


def aligned(metas: Sequence[Meta]) -> Meta:
    """The metadata of operands that lie on one grid. The first to state a thing decides it."""
    placed = [meta for meta in metas if meta.world_corner is not None]
    # An operand with all three steps places the result; a broadcast plane only has to fit it.
    base = min(placed, key=lambda meta: len(meta.spare_steps), default=metas[0])
    axes = []
    for number, column in enumerate(zip(*(meta.axes for meta in metas))):
        names = list(dict.fromkeys(axis.name for axis in column if axis.name))
        if len(names) > 1:
            raise _name_conflict(metas, f"axis {number} is both {names[0]!r} and {names[1]!r}")
        ranked = sorted(column, key=lambda axis: (not axis.unit, -axis.authority))
        step = base.axes[number].world_step
        axes.append(replace(ranked[0], name=names[0] if names else None, world_step=step))
    names = [axis.name for axis in axes if axis.name]
    if len(set(names)) < len(names) and all(meta.names != tuple(names) for meta in metas):
        raise _name_conflict(metas, "one name would stand on two axes")
    for meta in placed:
        if meta is not base and not _same_place(base, meta):
            raise ValueError(
                f"the operands lie at different places, with affines\n{base.affine}\nand\n"
                f"{meta.affine}\nTo combine them by position anyway, give one of them "
                ".with_meta(affine=None)"
            )
    return replace(
        base,
        axes=tuple(axes),
        attrs=next((meta.attrs for meta in metas if meta.attrs), {}),
        channel_names=next((meta.channel_names for meta in metas if meta.channel_names), None),
    )


def _name_conflict(metas: Sequence[Meta], problem: str) -> ValueError:
    listing = " and ".join(dict.fromkeys(str(meta.names) for meta in metas if meta.names))
    return ValueError(
        f"operands align by position, and {problem} in axes {listing}; transpose one of them, "
        "add the missing axis with None, or rename with .with_meta(axes=...)"
    )


def _same_place(base: Meta, other: Meta) -> bool:
    for mine, theirs in zip(base.axes, other.axes):
        if theirs.world_step is None:
            continue
        if mine.world_step is None or not np.allclose(mine.world_step, theirs.world_step, 0, 1e-5):
            return False
    shift = np.subtract(other.world_corner or (), base.world_corner or ())
    if len(other.spare_steps) > len(base.spare_steps):
        # `other` is broadcast along the steps that it lacks, so it may lie anywhere on them.
        pairs = zip(base.axes, other.axes)
        free = np.transpose([a.world_step for a, b in pairs if a.world_step and not b.world_step])
        shift = shift - free @ np.linalg.lstsq(free, shift)[0]
    return bool(math.hypot(*shift) <= AFFINE_TOLERANCE_MM)


def joined(metas: Sequence[Meta], axis: int) -> Meta:
    """The metadata of arrays put end to end along `axis`. The first one places the result."""
    first = metas[0]
    step = first.axes[axis].world_step
    # Pieces may lie anywhere along the joined axis, and planes to be stacked on their normal.
    slack = [step] if step else list(first.spare_steps)
    level = [first]
    for meta in metas[1:]:
        if slack and first.world_corner is not None and meta.world_corner is not None:
            free = np.transpose(slack)
            shift = (
                free @ np.linalg.lstsq(free, np.subtract(meta.world_corner, first.world_corner))[0]
            )
            meta = replace(meta, world_corner=tuple(meta.world_corner - shift))
        level.append(meta)
    result = aligned(level)
    if first.world_corner is None or (not step and len(metas) > 1 and _is_spatial(result, axis)):
        result = result.without_affine()
    along = replace(first.axes[axis], name=result.axes[axis].name)
    channel_names = result.channel_names
    if along.name == "c":
        named = all(meta.channel_names for meta in metas)
        channel_names = sum((meta.channel_names or () for meta in metas), ()) if named else None
    return replace(
        result,
        axes=(*result.axes[:axis], along, *result.axes[axis + 1 :]),
        channel_names=channel_names,
        kind="labels" if all(meta.kind == "labels" for meta in metas) else "image",
        fill_value=first.fill_value,
    )


def _is_spatial(meta: Meta, axis: int) -> bool:
    """Whether a new axis would take one of the affine's spare columns, whose length is a guess."""
    spatial = sum(a.name not in NON_SPATIAL for a in meta.axes)
    return meta.axes[axis].name not in NON_SPATIAL and spatial <= 3
