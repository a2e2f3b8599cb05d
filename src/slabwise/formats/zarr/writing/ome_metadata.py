"""The attributes that describe an OME-Zarr image, whether it is saved or served."""

from __future__ import annotations

from collections.abc import Sequence

from slabwise.formats.metadata.record import Json
from slabwise.formats.zarr import ome_transforms
from slabwise.formats.zarr.attributes import storable
from slabwise.formats.zarr.writing import ome_fitting
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.space import Axis, Meta

_RESERVED = ("ome", "multiscales", "omero", "image-label")
_RESERVED_IN_VERSION_2 = ("plate", "well", "labels")
"""With one of these, other readers would take the group for no image. They go on the levels."""


def attributes(version: str, pyramid: Json, display: Json) -> Json:
    """`pyramid` comes from `multiscale`. `display` may hold "omero" or "image-label"."""
    pyramid = ome_transforms.stated(pyramid) if version == "0.6" else pyramid
    stated = {"version": version}
    if version == "0.4":
        return {"multiscales": [pyramid | stated], **{k: v | stated for k, v in display.items()}}
    return {"ome": stated | {"multiscales": [pyramid]} | display}


def multiscale(name: str, levels: Sequence[Meta], method: str, description: str) -> Json:
    return {
        "name": name,
        "axes": list(map(_axis, levels[0].axes)),
        "datasets": [_dataset(number, level) for number, level in enumerate(levels)],
        "type": method,
        "metadata": {"description": description},
    }


def of_labels(is_in_image: bool) -> Json:
    source = {"source": {"image": "../../"}} if is_in_image else {}
    return {"image-label": {"colors": [{"label-value": 0, "rgba": [0, 0, 0, 0]}], **source}}


def split_attributes(meta: Meta, zarr_format: int) -> tuple[Json, Json]:
    """Those for the group, and those for each level."""
    if reserved := [name for name in _RESERVED if name in meta.attrs]:
        warn(f"leaving out the attribute {reserved[0]!r}, which is OME-Zarr's own; rename it")
    attrs = storable({name: value for name, value in meta.attrs.items() if name not in _RESERVED})
    moved = [name for name in _RESERVED_IN_VERSION_2 if name in attrs and zarr_format == 2]
    level_attrs = {name: attrs.pop(name) for name in moved}
    return attrs, level_attrs


def _axis(axis: Axis) -> Json:
    fields = {"name": axis.name, "type": ome_fitting.axis_type(axis)}
    return fields | {"unit": unit} if (unit := ome_fitting.allowed_unit(axis)) else fields


def _dataset(number: int, level: Meta) -> Json:
    steps = [
        {"type": "scale", "scale": [axis.spacing for axis in level.axes]},
        {"type": "translation", "translation": [axis.origin for axis in level.axes]},
    ]
    return {"path": str(number), "coordinateTransformations": steps}
