"""Puts arrays into one frame, whose axes they share by name.

The frame's axes are in the order t, z, y, x, after any others, and those that are space come last.
The first array that states an axis's unit decides it. An array with no geometry of its own takes
that of the frame.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.routines import rearranging
from slabwise.array.wrapping import to_expression
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.metadata.placing import image_roles, placed
from slabwise.geometry.metadata.space import STATED, Axis, Meta
from slabwise.geometry.metadata.units import conversion

_ORDER = ("c", "t", "z", "y", "x")
_PARALLEL = 1e-5


class Frame:
    """The axes that all the arrays in one view have between them, matched by name."""

    def __init__(self, arrays: Sequence[Expression]) -> None:
        """`arrays` come from `with_names`."""
        self.axes: dict[str, Axis] = {}
        self.lengths: dict[str, int] = {}
        self.spatial = {str(a.meta.axes[i].name) for a in arrays for i in a.meta.spatial_axes}
        for array in arrays:
            for axis, length in zip(array.meta.axes, array.shape):
                known = self.axes.get(name := str(axis.name))
                if name != "c" and (
                    known is None or _takes_after(known, self.lengths[name], axis, length)
                ):
                    self.axes[name], self.lengths[name] = axis, length
        self.names = sorted(
            self.axes, key=lambda n: (n in self.spatial, _ORDER.index(n) if n in _ORDER else -1)
        )

    def axis_for(self, axis: Axis, length: int = 0) -> Axis:
        """An array's own axis, in the frame's unit."""
        base = self.axes[str(axis.name)]
        spacing, origin = axis.spacing, axis.origin
        if axis.unit:
            factor = _size_of(axis.unit, base.unit)
            spacing, origin = spacing * factor, origin * factor
        elif _takes_after(axis, length, base, base_length := self.lengths[str(axis.name)]):
            if length == base_length:
                return Axis(axis.name, base.spacing, base.origin, base.unit)
            spacing, origin = spacing * base.spacing, base.origin + origin * base.spacing
        return Axis(axis.name, spacing, origin, base.unit)

    def spanning(self, name: str) -> Axis:
        """An axis of one voxel that reaches as far as the frame does."""
        base, length = self.axes[name], self.lengths[name]
        middle = base.origin + base.spacing * (length - 1) / 2
        return Axis(name, abs(base.spacing) * length, middle, base.unit)

    def anatomy(self, name: str) -> int | None:
        """The world axis nearest to an axis: 0 is to the right, 1 to the front, and 2 upwards."""
        step = self.axes[name].world_step
        return None if step is None else int(np.argmax(np.abs(step)))

    def shown_order(self) -> list[str]:
        """The names, ending with the axis that runs down a picture and the one that runs across."""
        *others, down, across = self.names
        is_swapped = (self.anatomy(down) or 0) < (self.anatomy(across) or 0)
        return [*others, across, down] if is_swapped else self.names

    def is_forwards(self, name: str) -> bool:
        """Whether coordinates are to rise down or across a picture.

        A picture follows the first array's indices. A patient is shown as radiologists expect:
        head and face up, and their left on the right.
        """
        axis, world = self.axes[name], self.anatomy(name)
        is_reversed = axis.world_step is not None and axis.world_step[world or 0] > 0
        return (axis.spacing > 0) != is_reversed

    def do_indices_rise(self, name: str) -> bool:
        """Whether the frame's indices, rather than its coordinates, rise down or across."""
        return self.is_forwards(name) == (self.axes[name].spacing > 0)

    def names_from(self, own: Sequence[str | None]) -> list[str]:
        """napari repeats a layer along the leading axes that it lacks, but along no others."""
        return self.names[min(self.names.index(name) for name in own if name in self.names) :]

    def aligned(self, array: Expression) -> Expression:
        """An array without channels, with the frame's axes in the frame's order."""
        own = list(array.meta.names or ())
        names = self.names_from(own)
        result = rearranging.transpose(array, [own.index(name) for name in names if name in own])
        result = rearranging.expand_dims(result, [i for i, n in enumerate(names) if n not in own])
        axes = [
            self.axis_for(axis, length) if name in own else self.spanning(name)
            for name, axis, length in zip(names, result.meta.axes, result.shape)
        ]
        axes = [replace(axis, is_space=axis.name in self.spatial) for axis in axes]
        return replace(result, meta=Meta(tuple(axes), array.meta.kind))


def unaligned(names: Sequence[str | None], meta: Meta, array: Expression) -> Expression:
    """Undoes `Frame.aligned` for an array that had these axis names, and gives it `meta`."""
    shown = list(array.meta.names or ())
    array = rearranging.squeeze(array, tuple(i for i, n in enumerate(shown) if n not in names))
    kept = [name for name in shown if name in names]
    return replace(rearranging.transpose(array, list(map(kept.index, names))), meta=meta)


def _takes_after(axis: Axis, length: int, other: Axis, other_length: int) -> bool:
    """Whether an axis states nothing, so that it lies on the other, or counts its voxels."""
    if axis.unit or (axis.authority == STATED and axis.is_calibrated):
        return False
    is_outranked = other.authority == STATED or not axis.is_calibrated
    return bool(other.unit) or (length == other_length and other.is_calibrated and is_outranked)


def _size_of(unit: str, other: str | None) -> float:
    if (factor := conversion(unit, other)) is None and unit != other:
        raise ValueError(f"one axis is in both {unit} and {other}; use {spelled('units')}")
    return factor or 1.0


def with_names(arrays: Sequence[Expression]) -> list[Expression]:
    """Names every axis, and gives all scans the coordinates of the first."""
    model = next((a for a in arrays if all(a.meta.names or [None])), None)
    named = [_named(_measured(array), model) for array in arrays]
    located = [array for array in named if any(axis.world_step for axis in array.meta.axes)]
    return [_turned_like(a, located[0]) if any(a is b for b in located[1:]) else a for a in named]


def _measured(array: Expression) -> Expression:
    """An affine that was stated alone gives the spacing too."""
    meta = array.meta
    if (affine := meta.affine) is None or any(a.unit for a in meta.axes if a.world_step):
        return array
    axes = (replace(axis, unit="millimeter") if axis.world_step else axis for axis in meta.axes)
    return replace(array, meta=placed(replace(meta, axes=tuple(axes)), affine))


def _named(array: Expression, model: Expression | None) -> Expression:
    names = _usual_names(array.meta)
    if model and not any(names):
        theirs, spatial = _usual_names(model.meta), model.meta.spatial_axes
        kept = [i for i, name in enumerate(theirs) if array.ndim == model.ndim or name != "c"]
        kept = list(spatial) if array.ndim <= len(spatial) < model.ndim else kept
        if len(kept) >= array.ndim:
            pairs = zip(array.meta.axes, kept[-array.ndim :])
            axes = (replace(own, name=theirs[i], is_space=i in spatial) for own, i in pairs)
            return replace(array, meta=replace(array.meta, axes=tuple(axes)))
    if not any(names) and array.ndim > 2 and array.shape[-1] in (3, 4) and array.dtype == np.uint8:
        names[-1] = "c" if array.meta.kind == "image" else None
    meta = _renamed(array.meta.settled(), names)
    for number, role in enumerate(image_roles(meta) or [""] * array.ndim):
        names[number] = names[number] or role or str(number - array.ndim)
    return replace(array, meta=_renamed(meta, names))


def _usual_names(meta: Meta) -> list[str | None]:
    """Names such as "variants" stay, but "Z" and "time" become "z" and "t", and colours "c"."""
    names = [axis.name for axis in meta.axes]
    for number, axis in enumerate(meta.axes):
        usual = "c" if axis.is_colour and meta.find("c") is None else axis.usual_name
        if usual in _ORDER and usual not in names:
            names[number] = usual
    return names


def _renamed(meta: Meta, names: Sequence[str | None]) -> Meta:
    return replace(meta, axes=tuple(replace(a, name=name) for a, name in zip(meta.axes, names)))


def _turned_like(array: Expression, first: Expression) -> Expression:
    """The array in the coordinates of `first`."""
    theirs = [axis for axis in first.meta.axes if axis.world_step]
    # Where one unit along each of its axes leads in the world, and where they are all zero.
    units = np.array([np.divide(axis.world_step or (), axis.spacing) for axis in theirs])
    zero = np.subtract(first.meta.world_corner or (), np.dot([a.origin for a in theirs], units))
    inverse = np.linalg.pinv(units.T)
    origins, axes = inverse @ np.subtract(array.meta.world_corner or (), zero), []
    for axis in array.meta.axes:
        if axis.world_step:
            steps = inverse @ axis.world_step
            nearest = int(np.argmax(np.abs(steps) * np.linalg.norm(units, axis=1)))
            slack = _PARALLEL * math.hypot(*axis.world_step)
            if math.dist(steps[nearest] * units[nearest], axis.world_step) <= slack:
                place = float(steps[nearest]), float(origins[nearest])
                if not (
                    axis.unit == theirs[nearest].unit
                    and np.allclose(place, (axis.spacing, axis.origin), 1e-9, 1e-9)
                ):
                    axis = replace(
                        axis, spacing=place[0], origin=place[1], unit=theirs[nearest].unit
                    )
                axis = replace(axis, name=theirs[nearest].name)
            elif np.linalg.norm(steps @ units) > slack or axis.name in (a.name for a in theirs):
                return _resampled(array, first)
        axes.append(axis)
    return replace(array, meta=replace(array.meta, axes=tuple(axes)))


def _resampled(array: Expression, first: Expression) -> Expression:
    from slabwise.image.transform.resample import resample

    if {len(a.meta.affine_axes) for a in (array, first)} != {3}:
        raise ValueError(
            "these slices lie at an angle to each other; show the volumes, or drop one's place "
            "with .with_meta(affine=None)"
        )
    return to_expression(resample(array, like=first, order=0, mode="constant"))
