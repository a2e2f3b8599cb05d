"""Keeps an array's metadata in the attributes of a plain Zarr array.

Axis names go where other readers look for them, and the rest into our record.
"""

from __future__ import annotations

import functools
import json
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

from slabwise.formats.metadata.record import (
    OUR_KEY,
    Json,
    as_json,
    is_record,
    to_record,
    with_record,
)
from slabwise.formats.zarr.documents import Entry
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.regions import Shape

XARRAY_NAMES = "_ARRAY_DIMENSIONS"


def read_meta(entry: Entry, shape: Shape) -> Meta:
    attrs = dict(entry.attrs)
    xarray_names = attrs.pop(XARRAY_NAMES, None)
    names = entry.document.get("dimension_names") or xarray_names
    record = attrs.pop(OUR_KEY) if is_record(attrs.get(OUR_KEY)) else {}
    meta = replace(Meta.blank(len(shape)), attrs=attrs)
    if isinstance(names, list) and len(names) == len(shape):
        # Other writers may use a name twice, as for a square matrix, which `axes=` would refuse.
        names = [name if isinstance(name, str) and name else None for name in names]
        meta = replace(meta, axes=tuple(replace(a, name=n) for a, n in zip(meta.axes, names)))
    elif names is not None:
        warn(f"{entry.path}: ignoring axis names that do not fit the shape")
    return with_record(meta, shape, record, entry.path)


def placement(entry: Entry) -> str:
    """All that says what an array's stored values mean, and so all but the user's attributes."""
    # zarr spells out empty fields when it rewrites a document to change an attribute.
    document = {field: value for field, value in entry.document.items() if value != []}
    names = entry.attrs.get(XARRAY_NAMES)
    return json.dumps([document, entry.attrs.get(OUR_KEY), names], sort_keys=True)


def to_attributes(meta: Meta, zarr_format: int) -> Json:
    attrs = dict(meta.attrs)
    names = list(meta.names or ()) if zarr_format == 2 else []
    if zarr_format == 2 and len(names) == len(meta.axes) and all(names):
        attrs[XARRAY_NAMES], names = names, []
    record = to_record(meta, axes=names)
    if OUR_KEY in attrs and (record or is_record(attrs[OUR_KEY])):
        raise ValueError(f"the attribute {OUR_KEY!r} is reserved; rename it")
    if record:
        attrs[OUR_KEY] = record
    return storable(attrs)


def storable(attrs: Mapping[str, Any]) -> Json:
    return {
        name: as_json(name, value, functools.partial(_warn_of, name))
        for name, value in attrs.items()
    }


def _warn_of(name: str, special: str) -> float:
    warn(
        f"the attribute {name!r} holds {special}, which is not JSON: zarr and xarray will read "
        "it, but strict readers such as tensorstore will refuse the array"
    )
    return float(special)
