"""The metadata of arrays that are combined or joined, and the conflicts that forbid it."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.geometry.metadata.attributes import describes_values, gives_offset
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.regions import Shape

TOLERANCE_VOXELS = 0.01
_ROUNDED_STEP_MM, _ROUNDED_STEP_VOXELS = 1e-5, 1e-4
"""A difference in a step that is below both comes from how a header was rounded."""


def aligned(metas: Sequence[Meta], shape: Shape) -> Meta:
    """The metadata of operands that lie on one grid. The first to state a thing decides it."""
    placed = [meta for meta in metas if meta.world_corner is not None]
    # An operand with all three steps places the result; a broadcast plane only has to fit it.
    base = min(placed, key=lambda meta: len(meta.spare_steps), default=metas[0])
    axes = []
    for number, column in enumerate(zip(*(meta.axes for meta in metas))):
        names = list({axis.usual_name: axis.name for axis in column if axis.name}.values())
        if len(names) > 1:
            raise _name_conflict(metas, f"axis {number} is both {names[0]!r} and {names[1]!r}")
        axes.append(replace(_agreed(column), world_step=base.axes[number].world_step))
    names = [axis.name for axis in axes if axis.name]
    if len(set(names)) < len(names) and all(meta.names != tuple(names) for meta in metas):
        raise _name_conflict(metas, "one name would stand on two axes")
    for meta in placed:
        if meta is not base and misplacement_mm(base, meta, shape):
            raise ValueError(
                f"the operands lie at different places, with affines\n{base.affine}\nand\n"
                f"{meta.affine}\nTo combine them by position anyway, give one of them "
                ".with_meta(affine=None)"
            )
    return replace(
        base,
        axes=tuple(axes),
        attrs=_attrs_on(axes, metas),
        channel_names=next((meta.channel_names for meta in metas if meta.channel_names), None),
    )


def _attrs_on(axes: Sequence[Axis], metas: Sequence[Meta]) -> Mapping[str, Any]:
    """The first attributes that an operand has, less any voxel size or offset that is now wrong."""
    owner = next((meta for meta in metas if meta.attrs), metas[0])
    is_moved = any((a.spacing, a.origin) != (b.spacing, b.origin) for a, b in zip(axes, owner.axes))
    return (owner.without_place_attrs() if is_moved else owner).attrs


def _agreed(column: Sequence[Axis]) -> Axis:
    """One axis of several operands. Its name, its place and its kind may each come from another."""
    located = min(column, key=lambda axis: (not axis.unit, -axis.authority))
    said = min(column, key=lambda axis: (not axis.is_chosen, axis.is_space is None))
    return replace(
        located,
        name=next((axis.name for axis in column if axis.name), None),
        is_space=said.is_space,
        is_chosen=said.is_chosen,
        is_colour=any(axis.is_colour for axis in column),
    )


def _name_conflict(metas: Sequence[Meta], problem: str) -> ValueError:
    listing = " and ".join(dict.fromkeys(str(meta.names) for meta in metas if meta.names))
    return ValueError(
        f"operands align by position, and {problem} in axes {listing}; transpose one of them, "
        "add the missing axis with None, or rename with .with_meta(axes=...)"
    )


def misplacement_mm(base: Meta, other: Meta, shape: Shape) -> float:
    """How far apart two affines put a voxel of an array of this shape, at most.

    It is 0 if they agree to a hundredth of a voxel. Arithmetic, stacks and patches all ask here.
    """
    steps = [axis.world_step for axis in base.axes if axis.world_step] or base.spare_steps
    voxel_mm = min(math.hypot(*step) for step in steps)
    rounding_mm = min(_ROUNDED_STEP_MM, _ROUNDED_STEP_VOXELS * voxel_mm)
    corner = np.array(base.world_corner)
    shift = np.array(other.world_corner) - corner
    if len(other.spare_steps) > len(base.spare_steps):
        # `other` is broadcast along the steps that it lacks, so it may lie anywhere on them.
        pairs = zip(base.axes, other.axes)
        free = np.transpose([a.world_step for a, b in pairs if a.world_step and not b.world_step])
        shift = shift - free @ np.linalg.lstsq(free, shift)[0]
    # NIfTI holds the corner in single precision.
    apart = np.maximum(np.abs(shift) - np.finfo(np.float32).eps * np.abs(corner), 0)
    for mine, theirs, length in zip(base.axes, other.axes, shape):
        if theirs.world_step is None:
            continue
        if mine.world_step is None:
            return math.inf
        drift = np.abs(np.subtract(mine.world_step, theirs.world_step))
        apart += np.where(drift > rounding_mm, drift, 0) * max(length - 1, 1)
    distance = math.hypot(*apart)
    return distance if distance > TOLERANCE_VOXELS * voxel_mm else 0.0


def joined(metas: Sequence[Meta], shapes: Sequence[Shape], axis: int) -> Meta:
    """The metadata of arrays of these shapes, put end to end along `axis`.

    The first one that is not plain keeps its place, and so places the result.
    """
    anchor = next((i for i, meta in enumerate(metas) if not meta.is_plain), 0)
    first = metas[anchor]
    before = sum(shape[axis] for shape in shapes[:anchor])
    if first.axes[axis].is_calibrated or first.axes[axis].world_step:
        first = first.moved([-before if i == axis else 0 for i in range(len(first.axes))])
    elif before:
        first = first.without_attrs(gives_offset)
    metas = [first, *metas[:anchor], *metas[anchor + 1 :]]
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
    result = aligned(level, max(shapes))
    # A new axis of space would take one of the affine's spare columns, whose length is a guess.
    takes_spare = not step and len(metas) > 1 and axis in result.affine_axes
    if first.world_corner is None or takes_spare:
        result = result.without_affine()
    own, agreed = first.axes[axis], result.axes[axis]
    along = replace(own, name=agreed.name, is_space=agreed.is_space, is_chosen=agreed.is_chosen)
    channel_names = result.channel_names
    if axis == result.find("c"):
        named = all(meta.channel_names for meta in metas)
        channel_names = sum((meta.channel_names or () for meta in metas), ()) if named else None
    if len(metas) > 1:
        along = along.without_colour()
    stated = [meta for meta in metas if not meta.is_plain] or [first]
    return replace(
        result,
        axes=(*result.axes[:axis], along, *result.axes[axis + 1 :]),
        attrs={k: v for k, v in result.attrs.items() if _holds_for_all(k, v, stated)},
        channel_names=channel_names,
        kind="labels" if all(meta.kind == "labels" for meta in stated) else "image",
        fill_value=first.fill_value,
    )


def _holds_for_all(name: str, value: Any, metas: Sequence[Meta]) -> bool:
    """One piece's scale of values says nothing about a piece that has another."""
    if not describes_values(name, value):
        return True
    return all(name in meta.attrs and repr(meta.attrs[name]) == repr(value) for meta in metas)
