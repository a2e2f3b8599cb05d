"""Checks what users and files say about an array's axes, and puts it into a `Meta`."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.metadata import attributes
from slabwise.geometry.metadata.axis_names import NOT_SPACE, SPACE, usual_name
from slabwise.geometry.metadata.space import COUNTED, KINDS, STATED, Axis, Meta
from slabwise.geometry.metadata.units import conversion, millimetres_in, seconds_in
from slabwise.geometry.regions import Shape

FLOAT32_TOLERANCE = 1e-5


def described(meta: Meta, shape: Shape, **changes: Any) -> Meta:
    """`meta` with the given fields replaced. None resets a field."""
    unknown = [name for name in changes if name not in _SETTERS]
    if unknown:
        raise TypeError(f"unknown metadata {unknown[0]!r}; choose from {', '.join(_SETTERS)}")
    if "affine" in changes:
        meta = meta.without_affine()
    for name, setter in _SETTERS.items():
        if name in changes:
            meta = setter(meta, shape, changes[name])
    return meta


def restated(meta: Meta, shape: Shape, **changes: Any) -> Meta:
    """`described` for what a user says, which also corrects what follows from the old fields."""
    given = {name for name, value in changes.items() if value is not None}
    if "axes" in given and "units" in given:
        meta = _without_replaced_units(meta, shape, changes)
    new = described(meta, shape, **changes)
    if "spacing" in given and "origin" not in changes:
        new = replace(new, axes=tuple(map(_with_converted_origin, meta.axes, new.axes)))
    if "affine" in given and "spacing" not in given:
        new = replace(new, axes=tuple(map(_spaced_by_affine, new.axes)))
    if "affine" in given and "origin" not in given:
        new = with_origin_of_affine(new)
    if "attrs" in changes:
        return new
    pairs = list(zip(meta.axes, new.axes))
    # An attribute that was never applied may contradict even a spacing of 1 or an origin of 0.
    is_spaced = "spacing" in given and all(old.spacing == 1 for old in meta.axes)
    is_moved = "origin" in given and not any(old.origin for old in meta.axes)
    if "affine" in given or is_spaced or any(old.spacing != a.spacing for old, a in pairs):
        new = new.without_attrs(attributes.gives_voxel_size)
    if "affine" in given or is_moved or any(old.origin != a.origin for old, a in pairs):
        new = new.without_attrs(attributes.gives_offset)
    return new


def _without_replaced_units(meta: Meta, shape: Shape, changes: Mapping[str, Any]) -> Meta:
    """An axis that gets a new unit with its new name keeps its spacing."""
    naming = {name: changes[name] for name in ("axes", "spatial") if name in changes}
    given = _per_axis(described(meta.without_affine(), shape, **naming), "units", changes["units"])
    axes = (replace(axis, unit=None) if given.get(i) else axis for i, axis in enumerate(meta.axes))
    return replace(meta, axes=tuple(axes))


def _with_converted_origin(old: Axis, new: Axis) -> Axis:
    """A spacing that is given in another unit does not move the first voxel."""
    factor = conversion(old.unit, new.unit) or 1
    return replace(new, origin=new.origin * factor, cropped=new.cropped * factor)


def _spaced_by_affine(axis: Axis) -> Axis:
    """An affine is in millimetres, and a spacing in its axis's unit."""
    spacing = math.hypot(*(axis.world_step or ())) / (millimetres_in(axis.unit) or 1)
    if not spacing:
        return axis
    # Files hold affines in single precision, and a flipped axis has a negative spacing.
    is_same = math.isclose(spacing, abs(axis.spacing), rel_tol=FLOAT32_TOLERANCE)
    return replace(axis, spacing=axis.spacing if is_same else spacing, authority=STATED)


def with_origin_of_affine(meta: Meta) -> Meta:
    """The origin becomes the first voxel's coordinate along each axis's own direction."""
    if (affine := meta.affine) is None or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        return meta
    positions = iter(np.linalg.solve(affine[:3, :3], affine[:3, 3]).tolist())
    axes = (
        replace(axis, origin=next(positions) * axis.spacing + 0.0) if axis.world_step else axis
        for axis in meta.axes
    )
    return replace(meta, axes=tuple(axes))


def names_of(axes: Any) -> list[Any]:
    """The names in "tyx", in "well, y, x" or in a list."""
    if isinstance(axes, str):
        return [name.strip() for name in axes.split(",")] if "," in axes else list(axes.lower())
    return list(axes)


def _set_names(meta: Meta, shape: Shape, value: Any) -> Meta:
    names = [None] * len(shape) if value is None else names_of(value)
    if len(names) != len(shape):
        own = f", whose axes are {meta.names}" if meta.names else ""
        raise ValueError(f"axes={value!r} names {len(names)} axes, but the shape is {shape}{own}")
    stated = [name for name in names if name is not None]
    if not all(isinstance(name, str) and name for name in stated):
        raise TypeError(f"axis names must be non-empty strings, not {value!r}")
    if len(set(stated)) < len(stated):
        raise ValueError(f"axes={value!r} uses a name twice")
    if any(axis.world_step and name in ("t", "c") for axis, name in zip(meta.axes, names)):
        raise ValueError(
            f"axes={value!r} makes an axis of the affine non-spatial: the axes are {meta.names}, "
            f"and naming never reorders them{spelled('or drop affine')}"
        )
    renamed = replace(meta, axes=tuple(map(_renamed, meta.axes, names)))
    same_channels = renamed.find("c") == meta.find("c")
    return renamed if same_channels else replace(renamed, channel_names=None)


def _renamed(axis: Axis, name: str | None) -> Axis:
    """The axis under another name, without whatever that name contradicts."""
    usual = usual_name(name)
    if usual == axis.usual_name or usual not in (*SPACE, *NOT_SPACE):
        return replace(axis, name=name)
    if usual != "c":
        axis = replace(axis, is_colour=False)
    if axis.name or not axis.is_chosen:
        axis = replace(axis, is_space=None, is_chosen=False)
    is_length, is_time = millimetres_in(axis.unit), seconds_in(axis.unit)
    if (is_length and usual not in SPACE) or (is_time and usual != "t"):
        # A step of 2 micrometres says nothing about the time between frames.
        axis = replace(axis.without_place(), world_step=axis.world_step)
    return replace(axis, name=name)


def _set_spatial(meta: Meta, shape: Shape, value: Any) -> Meta:
    if value is None:
        axes = (replace(axis, is_space=None, is_chosen=False) for axis in meta.axes)
        return replace(meta, axes=tuple(axes))
    if any(isinstance(item, bool | np.bool_) for item in np.asarray(value, object).flat):
        raise TypeError(f"spatial must list axes by name or number, as in 'yx', not {value!r}")
    chosen = meta.axis_numbers(value)
    axes = (replace(a, is_space=i in chosen, is_chosen=True) for i, a in enumerate(meta.axes))
    return replace(meta, axes=tuple(axes))


def _per_axis(meta: Meta, field: str, value: Any) -> dict[int, Any]:
    """Spreads one value, one per spatial axis, one per axis or a mapping by name over the axes."""
    if isinstance(value, Mapping):
        by_axis = {}
        for name, item in value.items():
            if (axis := meta.find(str(name))) is None:
                raise ValueError(f"{field} names the axis {name!r}; the axes are {meta.names}")
            by_axis[axis] = item
        return by_axis
    if np.ndim(value) == 0:
        return dict.fromkeys(meta.spatial_axes, value)
    if (axes := meta.axes_for(len(value))) is None:
        raise ValueError(
            f"{field}={value!r} has {len(value)} entries, but there are {len(meta.axes)} axes, "
            f"{len(meta.spatial_axes)} of them spatial"
        )
    return dict(zip(axes, value))


def _number(field: str, value: Any) -> float:
    try:
        number = float(value)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"{field} must be numbers, not {value!r}") from None
    if not math.isfinite(number) or (field == "spacing" and number == 0):
        raise ValueError(f"{field} cannot be {value!r}")
    return number


def _authority(value: Any) -> int:
    return COUNTED if value is None else STATED


def _set_spacing(meta: Meta, shape: Shape, value: Any) -> Meta:
    axes = list(meta.axes)
    for i, item in _per_axis(meta, "spacing", [1] * len(shape) if value is None else value).items():
        spacing, step = _number("spacing", item), axes[i].world_step
        step = step and tuple(s * spacing / axes[i].spacing for s in step)
        axes[i] = replace(axes[i], spacing=spacing, world_step=step, authority=_authority(value))
    return replace(meta, axes=tuple(axes))


def _set_origin(meta: Meta, shape: Shape, value: Any) -> Meta:
    axes = list(meta.axes)
    for i, item in _per_axis(meta, "origin", [0] * len(shape) if value is None else value).items():
        origin = _number("origin", item)
        axes[i] = replace(
            axes[i], origin=origin, authority=_authority(value), is_on_stage=False, cropped=0
        )
    return replace(meta, axes=tuple(axes))


def _set_units(meta: Meta, shape: Shape, value: Any) -> Meta:
    axes = list(meta.axes)
    for i, unit in _per_axis(
        meta, "units", [None] * len(shape) if value is None else value
    ).items():
        if unit is not None and not isinstance(unit, str):
            raise TypeError(f"units must be strings or None, not {unit!r}")
        axes[i] = replace(axes[i], unit=unit)
    return replace(meta, axes=tuple(axes))


def _set_affine(meta: Meta, shape: Shape, value: Any) -> Meta:
    return meta if value is None else with_affine(meta, value, meta.affine_axes)


def with_affine(meta: Meta, value: Any, placed: Sequence[int]) -> Meta:
    """`meta` with an affine whose first columns belong to the axes `placed`."""
    affine = np.array(value, dtype=float)
    if affine.shape != (4, 4) or not np.isfinite(affine).all() or list(affine[3]) != [0, 0, 0, 1]:
        raise ValueError(f"affine must be a finite 4x4 matrix ending in 0 0 0 1, not\n{affine}")
    if len(placed) > 3:
        raise ValueError(
            f"an affine places three spatial axes, but this array has {len(placed)}; "
            "name the others 't' or 'c', or list the three with spatial="
        )
    *steps, corner = map(tuple, affine[:3].T.tolist())
    axes = list(meta.without_affine().axes)
    for i, step in zip(placed, steps):
        axes[i] = replace(axes[i], world_step=step)
    spare = tuple(steps[len(placed) :])
    return replace(meta, axes=tuple(axes), world_corner=corner, spare_steps=spare)


def _set_kind(meta: Meta, shape: Shape, value: Any) -> Meta:
    if value is not None and value not in KINDS:
        raise ValueError(f"kind must be 'image' or 'labels', not {value!r}")
    return replace(meta, kind=value or "image")


def _set_channel_names(meta: Meta, shape: Shape, value: Any) -> Meta:
    if value is None:
        return replace(meta, channel_names=None)
    names = (value,) if isinstance(value, str) else tuple(map(str, value))
    counts = [] if (channel := meta.find("c")) is None else [shape[channel]]
    if counts != [len(names)]:
        found = f"the 'c' axis has {counts[0]}" if counts else "no axis is named 'c'"
        raise ValueError(f"there are {len(names)} channel names, but {found}")
    return replace(meta, channel_names=names)


def _set_attrs(meta: Meta, shape: Shape, value: Any) -> Meta:
    try:
        return replace(meta, attrs=copy.deepcopy(dict(value or {})))
    except RecursionError:
        raise ValueError("the attributes nest too deep; Zarr holds 100 levels at most") from None


# In the order of application: the later ones look at the axis names.
_SETTERS: dict[str, Callable[[Meta, Shape, Any], Meta]] = {
    "axes": _set_names,
    "spatial": _set_spatial,
    "spacing": _set_spacing,
    "origin": _set_origin,
    "units": _set_units,
    "affine": _set_affine,
    "kind": _set_kind,
    "channel_names": _set_channel_names,
    "attrs": _set_attrs,
}
FIELDS = tuple(_SETTERS)
