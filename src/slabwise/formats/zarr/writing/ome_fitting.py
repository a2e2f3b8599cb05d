"""Fits an array to what OME-Zarr allows, and says what other programs will miss or refuse."""

from __future__ import annotations

import re
from dataclasses import replace

import numpy as np

from slabwise.formats.writer import SaveRequest
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.placing import image_roles, in_roles
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.metadata.units import unit_name
from slabwise.geometry.regions import Shape

_ORDER = "tczyx"
_PREFIX = (
    "(yocto|zepto|atto|femto|pico|nano|micro|milli|centi|deci|hecto|kilo|mega|giga|tera|peta|exa"
    "|zetta|yotta)?"
)
_UNITS = {
    "space": re.compile(f"{_PREFIX}meter|angstrom|inch|foot|yard|mile|parsec"),
    "time": re.compile(f"{_PREFIX}second|minute|hour|day"),
}
_BETTER_DTYPES = {"bool": "uint8", "float16": "float32"}
_STRAIGHT = 1e-6


def axis_type(axis: Axis) -> str:
    return {"t": "time", "c": "channel"}.get(axis.name or "", "space")


def allowed_unit(axis: Axis) -> str | None:
    """Neuroglancer refuses an image with a unit that the specification does not list."""
    units = _UNITS.get(axis_type(axis))
    return axis.unit if units and units.fullmatch(axis.unit or "") else None


def stored_dtype(request: SaveRequest, is_labels: bool) -> np.dtype[np.generic]:
    if is_labels and request.dtype.kind not in "biu":
        raise TypeError(
            f"labels must be integers, not {request.dtype}; convert them with .astype(...)"
        )
    if request.dtype.kind not in "biuf":
        raise request.unstorable("OME-Zarr")
    return np.dtype(np.uint8) if is_labels and request.dtype == bool else request.dtype


def fits(meta: Meta, shape: Shape) -> bool:
    return sum(role in "zyx" for role in image_roles(meta)) >= 2 and 0 not in shape


def for_saving(meta: Meta, request: SaveRequest) -> tuple[list[int], Meta]:
    """As `arranged`, but refuses what does not fit, and warns of the axes that it renames."""
    if 0 in request.shape:
        raise ValueError(
            f"OME-Zarr cannot store an empty image, of {request.shape}; begin a movie with "
            f"{spelled('append')} and its first frame, or end the name in plain .zarr"
        )
    if not fits(meta, request.shape):
        raise ValueError(
            "OME-Zarr stores two or three of z, y and x, along at most t and c, and not the shape "
            f"{request.shape} with the axes {meta.names}; end the name in plain .zarr"
        )
    _warn_of_roles(request.meta, image_roles(meta))
    return arranged(meta, request.colour_axis)


def arranged(meta: Meta, colour: int | None) -> tuple[list[int], Meta]:
    """The order in which the axes are stored, and `meta` with OME-Zarr's order, names and units.

    `colour` is the axis of red, green and blue.
    """
    meta = in_roles(meta, roles := image_roles(meta))
    axes = []
    for number, axis in enumerate(meta.axes):
        if axis.name == "c" and axis.spacing < 0 and not axis.unit:
            # Channels that were only put in reverse order.
            axis = axis.without_place()
        is_colour = number == colour and (axis.is_colour or axis.name == "c")
        axes.append(replace(axis, unit=unit_name(axis.unit), is_colour=is_colour))
    order = sorted(range(len(roles)), key=lambda i: _ORDER.index(roles[i]))
    return order, replace(meta, axes=tuple(axes)).transposed(order)


def _warn_of_roles(meta: Meta, roles: list[str]) -> None:
    renamed = [i for i, role in enumerate(roles) if meta.usual_names[i] != role]
    if named := [i for i in renamed if meta.axes[i].name]:
        names = " or ".join(repr(meta.axes[i].name) for i in named)
        remedy = "end the name in plain .zarr to keep the names"
        if set(named) & set(meta.doubtful_axes):
            remedy += f", or use {spelled('spatial')} if the pyramid must not bin along it"
        warn(
            f"taking the axes to be {''.join(roles)}, since OME-Zarr has no axis {names}; {remedy}"
        )
    elif renamed:
        warn(f"taking the axes to be {''.join(roles)}; or name them with {spelled('axes')}")


def warn_of_other_readers(meta: Meta, dtype: np.dtype[np.generic]) -> None:
    """`meta` is arranged. Our own record keeps all of this, but other programs do not read it."""
    if better := _BETTER_DTYPES.get(dtype.name):
        warn(
            f"viewers such as Neuroglancer refuse an OME-Zarr image of {dtype}; convert it with "
            f'.astype("{better}")'
        )
    if unfit := [a for a in meta.axes if a.name != "c" and a.unit != allowed_unit(a)]:
        units = " or ".join(f"{axis.unit!r} along {axis.name}" for axis in unfit)
        warn(
            f"OME-Zarr allows only times along t and lengths along z, y and x, so other programs "
            f"will not see the unit {units}; change it with {spelled('units')}"
        )
    if flipped := [axis.name or "" for axis in meta.axes if axis.spacing < 0]:
        warn(
            f"the spacing along {' and '.join(flipped)} is negative, and viewers such as "
            "Neuroglancer refuse that in OME-Zarr; flip the axis back, or give it a positive "
            f"spacing with {spelled('spacing')}"
        )
    elif any(_is_turned(axis) for axis in meta.axes):
        warn(
            "OME-Zarr has no field for an affine, so other programs will show this image without "
            "its rotation or mirroring; save it as .nii.gz if they need that"
        )


def _is_turned(axis: Axis) -> bool:
    """Whether it runs otherwise than forwards along one of the world's axes."""
    step = axis.world_step
    return step is not None and max(step) < (1 - _STRAIGHT) * sum(map(abs, step))
