"""Reads the multiscale metadata of OME-Zarr, up to version 0.6."""

from __future__ import annotations

import math
import re
from dataclasses import replace
from typing import Any

from slabwise.formats.metadata.record import Json, broken
from slabwise.formats.zarr import ome_transforms
from slabwise.formats.zarr.documents import Entry
from slabwise.geometry.metadata.attributes import gives_offset, gives_voxel_size, without
from slabwise.geometry.metadata.axis_names import SPACE
from slabwise.geometry.metadata.describe import described
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.regions import Shape
from slabwise.graph.reader import ChannelDisplay
from slabwise.storage.stores import clean_key, join

_NAME_OF_TYPE = {"time": "t", "channel": "c"}
_STRUCTURE = ("ome", "multiscales", "omero", "image-label", "bioformats2raw.layout")
_LEVEL_LAYOUT = ("axes", "scale", "path", "coordinateTransformations")
"""Copies of the image's metadata on a level, which any operation could make wrong."""
_MALFORMED = (KeyError, TypeError, ValueError, AttributeError, IndexError)


def _section(attrs: Json) -> Json:
    nested = attrs.get("ome")
    return nested if isinstance(nested, dict) else attrs


def _ome(group: Entry) -> Json:
    return _section(group.attrs)


def is_image(entry: Entry) -> bool:
    return not entry.is_array and describes_image(entry.attrs)


def describes_image(attrs: Json) -> bool:
    return "multiscales" in _section(attrs)


def version_beside(image: Entry | None) -> str:
    """The version to write in Zarr 3. Labels have that of their image."""
    return "0.6" if image and str(_ome(image).get("version")).startswith("0.6") else "0.5"


def is_plate(entry: Entry) -> bool:
    return not entry.is_array and "plate" in _ome(entry)


def is_bioformats2raw(group: Entry) -> bool:
    return "bioformats2raw.layout" in _ome(group)


def listed_series(group: Entry) -> list[str]:
    """The images that bioformats2raw names in its group "OME"."""
    try:
        return list(dict.fromkeys(filter(None, map(clean_key, _ome(group)["series"]))))
    except _MALFORMED:
        return []


def member_names(group: Entry) -> list[str]:
    """What a group's metadata says lies directly below it, for servers that cannot list."""
    section = _ome(group)
    try:
        if is_image(group):
            paths = [key.removeprefix(join(group.key, "")) for key in level_keys(group)]
            paths.append("labels")
        elif "plate" in section or "well" in section:
            owner = section.get("plate") or section["well"]
            paths = [item["path"] for item in owner.get("wells") or owner["images"]]
        else:
            paths = list(section.get("labels", ()))
        return list(dict.fromkeys(map(clean_key, paths)))
    except _MALFORMED:
        return []


def has_level(group: Entry, key: str) -> bool:
    return any(key == level[0] for multiscale in _datasets(group) for level in multiscale)


def _datasets(group: Entry) -> list[list[tuple[str, Json, Json]]]:
    """For each multiscale, each level's key, its own metadata and the multiscale's."""
    try:
        found = [
            [(join(group.key, clean_key(d["path"])), d, multiscale) for d in multiscale["datasets"]]
            for multiscale in _ome(group)["multiscales"]
        ]
    except _MALFORMED as error:
        raise broken(
            group.path, f"its multiscales do not list their datasets ({error!r})"
        ) from None
    if not found or not found[0]:
        raise broken(group.path, "its multiscales list no dataset")
    return found


def level_keys(group: Entry) -> list[str]:
    """The arrays of the first multiscale, finest first."""
    return [key for key, _, _ in _datasets(group)[0]]


def level_meta(group: Entry, key: str, shape: Shape, meta: Meta) -> Meta:
    """`meta` with what the image says about the array `key`, if that is one of its levels."""
    for level_key, dataset, multiscale in (level for m in _datasets(group) for level in m):
        if level_key == key:
            try:
                return _described_level(group, dataset, multiscale, shape, meta)
            except _MALFORMED as error:
                problem = f"it lacks the field {error}" if isinstance(error, KeyError) else error
                raise broken(group.path, problem) from None
    return meta


def _described_level(
    group: Entry, dataset: Json, multiscale: Json, shape: Shape, meta: Meta
) -> Meta:
    if "image-label" in _ome(group) or group.key.split("/")[-2:-1] == ["labels"]:
        meta = replace(meta, kind="labels")
    found = None
    if "coordinateSystems" not in multiscale:
        axes, spacing, origin = _before_version_6(dataset, multiscale, shape)
    elif found := ome_transforms.placement(group.path, dataset, multiscale, len(shape)):
        axes = [axis | {"name": name} for axis, name in zip(found.axes, found.names)]
        spacing, origin = ome_transforms.steps_and_origin(found.matrix)
    else:
        return meta
    meta = described(
        meta,
        shape,
        axes=[_axis_name(axis) for axis in axes],
        spacing=spacing,
        origin=origin,
        # Our record keeps a unit that OME-Zarr does not allow.
        units=[axis.get("unit") or own.unit for axis, own in zip(axes, meta.axes)],
    )
    meta = replace(meta, axes=tuple(map(_typed, meta.axes, axes)))
    if found and ome_transforms.is_turned(found.matrix):
        meta = ome_transforms.with_affine(meta, found)
    attrs = {name: value for name, value in group.attrs.items() if name not in _STRUCTURE}
    if dataset is not multiscale["datasets"][0]:
        attrs = dict(without(attrs, gives_voxel_size, gives_offset))
    names = _channel_names(_ome(group).get("omero"))
    if [len(names)] == [length for axis, length in zip(meta.axes, shape) if axis.name == "c"]:
        meta = described(meta, shape, channel_names=names)
    own = {name: value for name, value in meta.attrs.items() if name not in _LEVEL_LAYOUT}
    return replace(meta, attrs={**attrs, **own})


def _before_version_6(
    dataset: Json, multiscale: Json, shape: Shape
) -> tuple[list[Json], list[float], list[float]]:
    """The axes, the spacing and the origin."""
    # Before 0.3 every image had these five axes, and in 0.3 an axis was just a name.
    stated = multiscale.get("axes") or (list("tczyx") if len(shape) == 5 else [{}] * len(shape))
    axes = [{"name": axis} if isinstance(axis, str) else axis for axis in stated]
    spacing, origin = [1.0] * len(shape), [0.0] * len(shape)
    for owner in (dataset, multiscale):
        for step in owner.get("coordinateTransformations") or ():
            if step["type"] == "identity":
                continue
            if step["type"] not in ("scale", "translation"):
                raise ValueError(f"a transformation of type {step['type']!r} is not allowed")
            values = step[step["type"]]
            if len(values) != len(shape):
                raise ValueError(f"the {step['type']} {values} does not fit the shape {shape}")
            if step["type"] == "scale":
                # Some writers say 0 for an axis whose step they do not know.
                spacing = [s * (v or 1) for s, v in zip(spacing, values)]
                origin = [o * (v or 1) for o, v in zip(origin, values)]
            else:
                origin = [o + v for o, v in zip(origin, values)]
    return axes, spacing, origin


def _axis_name(axis: Json) -> Any:
    """Operations know time and channels by the names "t" and "c", whatever the file calls them."""
    name = _NAME_OF_TYPE.get(axis.get("type", ""), axis.get("name"))
    return name.lower() if name in tuple("TCZYX") else name


def _typed(axis: Axis, stated: Json) -> Axis:
    """A type of the writer's own, such as "lifetime", is not space. Our record comes first."""
    kind = stated.get("type")
    if axis.is_space is not None or not kind or kind in _NAME_OF_TYPE or axis.usual_name in SPACE:
        return axis
    return replace(axis, is_space=kind == "space")


def _channel_names(omero: Any) -> list[str]:
    try:
        return [str(channel["label"]) for channel in omero["channels"]]
    except _MALFORMED:
        return []


def channel_displays(group: Entry) -> tuple[ChannelDisplay, ...]:
    """Hints for display are not worth an error, so malformed ones are passed over."""
    try:
        return tuple(map(_display, _ome(group)["omero"]["channels"]))
    except _MALFORMED:
        return ()


def _display(channel: Json) -> ChannelDisplay:
    colour, window = str(channel.get("color")).removeprefix("#"), channel.get("window") or {}
    low, high = float(window.get("start", 0)), float(window.get("end", 0))
    return ChannelDisplay(
        colour if re.fullmatch("[0-9A-Fa-f]{6}", colour) and int(colour, 16) else None,
        (low, high) if -math.inf < low < high < math.inf else None,
        bool(channel["active"]) if "active" in channel else None,
    )
