"""The record in which every format keeps the metadata that it has no field for.

It is JSON, and holds only what differs from the default. The manual describes it; changing
it needs a new version.
"""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.geometry.metadata.describe import described, with_affine
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.regions import Shape

Json = dict[str, Any]

OUR_KEY = "slabwise"
RECORD_VERSION = 2
_SINCE_VERSION_2 = {"spatial", "colour_axis"}
"""A record without these is written as version 1, so that earlier releases can still read it."""
_FIELDS = ("axes", "spacing", "origin", "units", "kind", "channel_names")


def broken(path: str, problem: object) -> ValueError:
    return ValueError(f"the metadata in {path} is broken: {problem}")


def is_record(value: Any) -> bool:
    return isinstance(value, dict) and type(value.get("version")) is int


def parse_record(text: Any) -> Json:
    """A record that was stored as text, or nothing if the text is someone else's."""
    try:
        record = json.loads(text)
    except (TypeError, ValueError, RecursionError):
        return {}
    return record if is_record(record) else {}


def to_record(meta: Meta, **more: Any) -> Json:
    """Empty if there is nothing to say."""
    record: Json = {name: value for name, value in more.items() if value}
    if any(axis.is_calibrated for axis in meta.axes):
        record["spacing"] = [axis.spacing for axis in meta.axes]
        record["origin"] = [axis.origin for axis in meta.axes]
        record["units"] = [axis.unit for axis in meta.axes]
    if (affine := meta.affine) is not None:
        record["affine"] = affine.tolist()
        record["affine_axes"] = list(meta.affine_axes)
    if not _names_tell_the_space(meta):
        record["spatial"] = list(meta.spatial_axes)
    for number, axis in enumerate(meta.axes):
        if axis.is_colour:
            record["colour_axis"] = number
    if meta.kind != "image":
        record["kind"] = meta.kind
    if meta.channel_names:
        record["channel_names"] = list(meta.channel_names)
    version = RECORD_VERSION if _SINCE_VERSION_2 & record.keys() else 1
    return {"version": version, **record} if record else {}


def _names_tell_the_space(meta: Meta) -> bool:
    plain = (replace(a, is_space=None, is_chosen=False, is_colour=False) for a in meta.axes)
    by_names = replace(meta, axes=tuple(plain))
    return (by_names.spatial_axes, by_names.doubtful_axes) == (
        meta.spatial_axes,
        meta.doubtful_axes,
    )


def with_record(meta: Meta, shape: Shape, record: Json, path: str) -> Meta:
    if record.get("version", 0) > RECORD_VERSION:
        raise ValueError(
            f"{path} has metadata of version {record['version']}, and this slabwise reads "
            f"up to {RECORD_VERSION}; upgrade slabwise"
        )
    try:
        meta = described(meta, shape, **{name: record[name] for name in _FIELDS if name in record})
        meta = replace(meta, attrs={**meta.attrs, **record.get("attrs", {})})
        meta = replace(meta, axes=_with_kinds(meta, record))
        if "affine" in record:
            return with_affine(meta, record["affine"], record["affine_axes"])
        return meta
    except (TypeError, ValueError, KeyError, IndexError) as error:
        raise broken(path, error) from None


def _with_kinds(meta: Meta, record: Json) -> tuple[Axis, ...]:
    axes = list(meta.axes)
    if "spatial" in record:
        spatial = meta.axis_numbers(record["spatial"])
        axes = [replace(axis, is_space=i in spatial) for i, axis in enumerate(axes)]
    if "colour_axis" in record:
        axes[record["colour_axis"]] = replace(axes[record["colour_axis"]], is_colour=True)
    return tuple(axes)


def as_json(name: Any, value: Any, on_special: Callable[[str], float] = float) -> Any:
    """An attribute in JSON's own types. `on_special` gets each NaN and infinity, as text."""

    def plain(item: Any) -> Any:
        if isinstance(item, bytes):
            return item.decode()
        if isinstance(item, np.ndarray | np.generic) and item.dtype.kind in "biufSUO":
            return item.tolist()
        raise TypeError(f"JSON has no {type(item).__name__}")

    try:
        text = json.dumps({name: value}, default=plain)
        return json.loads(text, parse_constant=on_special).popitem()[1]
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(
            f"cannot store the attribute {name!r} ({error}); change it with .with_meta(attrs=...)"
        ) from None
