"""The warnings for meanings that several formats can state, and that no reader applies."""

from __future__ import annotations

import reprlib
from typing import Any

from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.attributes import (
    Attrs,
    gives_offset,
    gives_voxel_size,
    numbers_in,
    without,
)
from slabwise.geometry.metadata.space import Meta

_TO_MAKE_UPRIGHT = {
    2: "flip x",
    3: "flip y and x",
    4: "flip y",
    5: "swap y and x",
    6: "flip y, and then swap y and x",
    7: "flip y and x, and then swap them",
    8: "flip x, and then swap y and x",
}
"""By the number that TIFF and Exif give to an orientation."""


def warn_of_orientation(name: str, orientation: Any) -> None:
    if isinstance(orientation, int) and orientation in _TO_MAKE_UPRIGHT:
        warn(
            f"{name} states the orientation {orientation:d}, and is read as it is stored; to make "
            f"it upright, {_TO_MAKE_UPRIGHT[orientation]} (np.flip, np.swapaxes)"
        )


def warn_of_packing(name: str, fields: str, scale: Any, offset: Any) -> None:
    """`fields` are the file's own names for the scale and the offset."""
    if (scale, offset) != (1, 0):
        warn(
            f"{name} holds packed values, by its {fields}, and they are read as they are stored; "
            f"the real ones are a * {scale} + {offset}"
        )


def warn_of_attributes(name: str, meta: Meta) -> None:
    """Names the attributes that other programs would apply to an array that was just opened.

    Those that give a voxel size or an offset state neither the order of the axes nor a unit, and
    the programs that write them differ in both.
    """
    if not (attrs := meta.attrs):
        return
    packing = {key: attrs[key] for key in ("scale_factor", "add_offset") if key in attrs}
    if packing:
        # netCDF's attributes are lists of one number.
        packing = {
            k: v[0] if isinstance(v, list) and len(v) == 1 else v for k, v in packing.items()
        }
        scale, offset = packing.get("scale_factor", 1), packing.get("add_offset", 0)
        warn_of_packing(name, " and ".join(packing), scale, offset)
    if attrs.get("_Unsigned") == "true":
        warn(f"{name} is marked _Unsigned, and is read as it is stored; cast it with .astype()")
    if meta.affine is not None:
        return
    warn_of_voxel_size(name, meta, attrs)
    if not any(axis.origin for axis in meta.axes):
        # A matrix gives both, and is named with the voxel size. TIFF names its stage position.
        offsets = {k: v for k, v in attrs.items() if gives_offset(k, v) and k != "stage_position"}
        _warn_of_first(name, without(offsets, gives_voxel_size), "origin", {0})


def warn_of_voxel_size(name: str, meta: Meta, attrs: Attrs) -> bool:
    """Whether it warned. `attrs` are those of `name`, which is the array or a group above it."""
    if meta.affine is not None or any(axis.spacing != 1 or axis.unit for axis in meta.axes):
        return False
    sizes = {key: value for key, value in attrs.items() if gives_voxel_size(key, value)}
    return _warn_of_first(name, sizes, "spacing", {0, 1})


def _warn_of_first(name: str, attrs: Attrs, argument: str, neutral: set[float]) -> bool:
    if key := next((k for k, v in attrs.items() if set(numbers_in(v)) - neutral), None):
        warn(
            f"{name} has the attribute {key}={reprlib.repr(attrs[key])}, which is not applied; "
            f"give {argument}= in the order of the array's axes, and units=",
            unless_given=argument,
            topic=argument,
        )
    return key is not None
