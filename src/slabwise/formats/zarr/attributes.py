"""Keeps an array's metadata in the attributes of a plain Zarr array.

Axis names go where other readers look for them. The rest goes under one key, and only where it
differs from the default. docs/formats.md describes that record; changing it needs a new version.
"""

from __future__ import annotations

import json
import warnings
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.formats.zarr.documents import Entry, Json, broken
from slabwise.geometry.describe import described
from slabwise.geometry.regions import Shape
from slabwise.geometry.space import NON_SPATIAL, Meta

OUR_KEY = "slabwise"
RECORD_VERSION = 1
XARRAY_NAMES = "_ARRAY_DIMENSIONS"
_FIELDS = ("axes", "spacing", "origin", "units", "kind", "channel_names")


def read_meta(entry: Entry, shape: Shape) -> Meta:
    attrs = dict(entry.attrs)
    xarray_names = attrs.pop(XARRAY_NAMES, None)
    names = entry.document.get("dimension_names") or xarray_names
    record = attrs.pop(OUR_KEY) if _is_record(attrs.get(OUR_KEY)) else {}
    if record.get("version", 0) > RECORD_VERSION:
        raise ValueError(
            f"{entry.path} has metadata of version {record['version']}, and this slabwise reads "
            f"up to {RECORD_VERSION}; upgrade slabwise"
        )
    meta = replace(Meta.blank(len(shape)), attrs=attrs)
    if isinstance(names, list) and len(names) == len(shape):
        # Other writers may use a name twice, as for a square matrix, which `axes=` would refuse.
        names = [name if isinstance(name, str) and name else None for name in names]
        meta = replace(meta, axes=tuple(replace(a, name=n) for a, n in zip(meta.axes, names)))
    elif names is not None:
        warnings.warn(f"{entry.path}: ignoring axis names that do not fit the shape", stacklevel=2)
    try:
        meta = described(meta, shape, **{name: record[name] for name in _FIELDS if name in record})
        return _with_affine(meta, record) if "affine" in record else meta
    except (TypeError, ValueError, KeyError, IndexError) as error:
        raise broken(entry.path, error) from None


def placement(entry: Entry) -> str:
    """All that says what an array's stored values mean, and so all but the user's attributes."""
    # zarr spells out empty fields when it rewrites a document to change an attribute.
    document = {field: value for field, value in entry.document.items() if value != []}
    names = entry.attrs.get(XARRAY_NAMES)
    return json.dumps([document, entry.attrs.get(OUR_KEY), names], sort_keys=True)


def _is_record(value: Any) -> bool:
    return isinstance(value, dict) and type(value.get("version")) is int


def _with_affine(meta: Meta, record: Json) -> Meta:
    """Only `affine_axes` have a column, so the others pass for non-spatial while it is set."""
    placed = [meta.axes[i] for i in record["affine_axes"]]
    shape = (1,) * len(placed)
    subset = described(replace(meta, axes=tuple(placed)), shape, affine=record["affine"])
    axes = dict(enumerate(meta.axes)) | dict(zip(record["affine_axes"], subset.axes))
    return replace(subset, axes=tuple(axes.values()))


def to_attributes(meta: Meta, zarr_format: int) -> Json:
    attrs = dict(meta.attrs)
    record: Json = {}
    if meta.names and zarr_format == 2:
        if all(meta.names):
            attrs[XARRAY_NAMES] = list(meta.names)
        else:
            record["axes"] = list(meta.names)
    if any(axis.is_calibrated for axis in meta.axes):
        record["spacing"] = [axis.spacing for axis in meta.axes]
        record["origin"] = [axis.origin for axis in meta.axes]
        record["units"] = [axis.unit for axis in meta.axes]
    if (affine := meta.affine) is not None:
        spatial = [i for i, axis in enumerate(meta.axes) if axis.name not in NON_SPATIAL]
        record["affine"] = affine.tolist()
        record["affine_axes"] = [i for i in spatial if len(spatial) <= 3 or meta.axes[i].world_step]
    if meta.kind != "image":
        record["kind"] = meta.kind
    if meta.channel_names:
        record["channel_names"] = list(meta.channel_names)
    if record and OUR_KEY in attrs:
        raise ValueError(f"the attribute {OUR_KEY!r} is reserved; rename it")
    if record:
        attrs[OUR_KEY] = {"version": RECORD_VERSION, **record}
    return storable(attrs)


def storable(attrs: Mapping[str, Any]) -> Json:
    return {name: _as_json(name, value) for name, value in attrs.items()}


def _as_json(name: Any, value: Any) -> Any:
    def plain(item: Any) -> Any:
        if isinstance(item, bytes):
            return item.decode()
        if isinstance(item, np.ndarray | np.generic) and item.dtype.kind in "biufSUO":
            return item.tolist()
        raise TypeError(f"JSON has no {type(item).__name__}")

    def special(text: str) -> float:
        warnings.warn(
            f"the attribute {name!r} holds {text}, which is not JSON: zarr and xarray will read "
            "it, but strict readers such as tensorstore will refuse the array",
            stacklevel=1,
        )
        return float(text)

    try:
        text = json.dumps({name: value}, default=plain)
        return json.loads(text, parse_constant=special).popitem()[1]
    except (TypeError, ValueError, RecursionError) as error:
        raise TypeError(
            f"cannot store the attribute {name!r} ({error}); change it with .with_meta(attrs=...)"
        ) from None
