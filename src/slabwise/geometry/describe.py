"""Checks what users and files say about an array's axes, and puts it into a `Meta`."""

from __future__ import annotations

import copy
import math
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.geometry.regions import Shape
from slabwise.geometry.space import COUNTED, KINDS, NON_SPATIAL, STATED, Meta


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


def _set_names(meta: Meta, shape: Shape, value: Any) -> Meta:
    if isinstance(value, str):
        value = [name.strip() for name in value.split(",")] if "," in value else value.lower()
    names = [None] * len(shape) if value is None else list(value)
    if len(names) != len(shape):
        raise ValueError(f"axes={value!r} names {len(names)} axes, but the shape is {shape}")
    stated = [name for name in names if name is not None]
    if not all(isinstance(name, str) and name for name in stated):
        raise TypeError(f"axis names must be non-empty strings, not {value!r}")
    if len(set(stated)) < len(stated):
        raise ValueError(f"axes={value!r} uses a name twice")
    if any(axis.world_step and name in NON_SPATIAL for axis, name in zip(meta.axes, names)):
        raise ValueError(
            f"axes={value!r} makes an axis of the affine non-spatial: the axes are {meta.names}, "
            "and naming never reorders them. "
            "If they are wrong, use .with_meta(axes=..., affine=None)"
        )
    same_channels = all((a.name == "c") == (name == "c") for a, name in zip(meta.axes, names))
    return replace(
        meta,
        axes=tuple(replace(axis, name=name) for axis, name in zip(meta.axes, names)),
        channel_names=meta.channel_names if same_channels else None,
    )


def _per_axis(meta: Meta, field: str, value: Any) -> dict[int, Any]:
    """Spreads one value, one per spatial axis, one per axis or a mapping by name over the axes."""
    names = [axis.name for axis in meta.axes]
    spatial = [i for i, name in enumerate(names) if name not in NON_SPATIAL]
    if isinstance(value, Mapping):
        missing = [name for name in value if name not in names]
        if missing:
            raise ValueError(f"{field} names the axis {missing[0]!r}; the axes are {meta.names}")
        return {names.index(name): item for name, item in value.items()}
    if np.ndim(value) == 0:
        return dict.fromkeys(spatial, value)
    if len(value) not in (len(names), len(spatial)):
        raise ValueError(
            f"{field}={value!r} has {len(value)} entries, but there are {len(names)} axes, "
            f"{len(spatial)} of them spatial"
        )
    return dict(zip(range(len(names)) if len(value) == len(names) else spatial, value))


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
        axes[i] = replace(axes[i], origin=_number("origin", item), authority=_authority(value))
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
    if value is None:
        return meta
    affine = np.array(value, dtype=float)
    if affine.shape != (4, 4) or not np.isfinite(affine).all() or list(affine[3]) != [0, 0, 0, 1]:
        raise ValueError(f"affine must be a finite 4x4 matrix ending in 0 0 0 1, not\n{affine}")
    spatial = [i for i, axis in enumerate(meta.axes) if axis.name not in NON_SPATIAL]
    if len(spatial) > 3:
        raise ValueError(
            f"an affine places three spatial axes, but this array has {len(spatial)}; "
            "name the others 't' or 'c'"
        )
    *steps, corner = map(tuple, affine[:3].T.tolist())
    axes = list(meta.axes)
    for i, step in zip(spatial, steps):
        axes[i] = replace(axes[i], world_step=step)
    spare = tuple(steps[len(spatial) :])
    return replace(meta, axes=tuple(axes), world_corner=corner, spare_steps=spare)


def _set_kind(meta: Meta, shape: Shape, value: Any) -> Meta:
    if value is not None and value not in KINDS:
        raise ValueError(f"kind must be 'image' or 'labels', not {value!r}")
    return replace(meta, kind=value or "image")


def _set_channel_names(meta: Meta, shape: Shape, value: Any) -> Meta:
    if value is None:
        return replace(meta, channel_names=None)
    names = (value,) if isinstance(value, str) else tuple(map(str, value))
    counts = [length for axis, length in zip(meta.axes, shape) if axis.name == "c"]
    if counts != [len(names)]:
        found = f"the 'c' axis has {counts[0]}" if counts else "no axis is named 'c'"
        raise ValueError(f"there are {len(names)} channel names, but {found}")
    return replace(meta, channel_names=names)


def _set_attrs(meta: Meta, shape: Shape, value: Any) -> Meta:
    return replace(meta, attrs=copy.deepcopy(dict(value or {})))


# In the order of application: the later ones look at the axis names.
_SETTERS: dict[str, Callable[[Meta, Shape, Any], Meta]] = {
    "axes": _set_names,
    "spacing": _set_spacing,
    "origin": _set_origin,
    "units": _set_units,
    "affine": _set_affine,
    "kind": _set_kind,
    "channel_names": _set_channel_names,
    "attrs": _set_attrs,
}
