"""Prepares arrays for a `Frame`: names all their axes, and turns scans to match the first."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.wrapping import to_expression
from slabwise.geometry.metadata.placing import image_roles, placed
from slabwise.geometry.metadata.space import Meta
from slabwise.viewer.alignment import AXIS_ORDER

_PARALLEL = 1e-5


def with_names(arrays: Sequence[Expression]) -> list[Expression]:
    """Names every axis, and gives all scans the coordinates of the first."""
    model = next((a for a in arrays if all(a.meta.names or [None])), None)
    named = [_named(_measured(array), model) for array in arrays]
    located = [array for array in named if any(axis.world_step for axis in array.meta.axes)]
    return [_turned_like(a, located[0]) if any(a is b for b in located[1:]) else a for a in named]


def _measured(array: Expression) -> Expression:
    """Takes the spacing from the affine, if the array states only that."""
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
        if usual in AXIS_ORDER and usual not in names:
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
