"""A dataset's metadata, in the attributes that HDF5, Fiji, ilastik, MINC and netCDF use."""

from __future__ import annotations

import contextlib
import json
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.formats.metadata.record import (
    OUR_KEY,
    Json,
    as_json,
    parse_record,
    to_record,
    with_record,
)
from slabwise.formats.metadata.unapplied import warn_of_voxel_size
from slabwise.formats.updating import UpdateLog
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.attributes import gives_voxel_size
from slabwise.geometry.metadata.placing import placed, stated_axis
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.metadata.units import millimetres_in
from slabwise.geometry.regions import Shape

_LABELS, _VOXEL_SIZE = "DIMENSION_LABELS", "element_size_um"
UPDATE_LOG = "slabwise_updates"
_STRUCTURE = {
    *(_LABELS, _VOXEL_SIZE, "axistags", "dimorder", "DIMENSION_LIST", "REFERENCE_LIST"),
    *("_Netcdf4Coordinates", "_Netcdf4Dimid", UPDATE_LOG),
}
_MINC_AXES = {"xspace": "x", "yspace": "y", "zspace": "z", "time": "t", "vector_dimension": "c"}
_MAX_NAME_BYTES = 2**10
_MAX_ATTRIBUTE_BYTES = 2**15
"""HDF5's limit is 64 KiB for a fixed size. Text of variable length has none."""


def plain_attributes(item: Any) -> Json:
    """The attributes of a dataset or a group as JSON. Others, such as references, are left out."""
    attrs = {}
    for name in item.attrs:
        with contextlib.suppress(OSError, TypeError, ValueError):
            attrs[name] = as_json(name, item.attrs[name])
    return attrs


def read_log(dataset: Any) -> UpdateLog | None:
    return UpdateLog.decode(dataset.attrs.get(UPDATE_LOG))


def mark_as_saved_whole(dataset: Any) -> None:
    """The mark is HDF5's comment, so that it does not show among the attributes.

    A dataset without any stored value gets none, since it waits to be filled.
    """
    if dataset.id.get_storage_size():
        dataset.file.id.set_comment(dataset.name.encode(), _saved_comment(dataset))


def is_saved_whole(dataset: Any) -> bool:
    """Whether it is the result of a save of ours, and has kept its shape since."""
    return bool(dataset.file.id.get_comment(dataset.name.encode()) == _saved_comment(dataset))


def _saved_comment(dataset: Any) -> bytes:
    return f"slabwise saved {dataset.shape}".encode()


def write_log(dataset: Any, log: UpdateLog) -> None:
    """The text is padded, so that HDF5 can mostly rewrite the attribute in place."""
    text = log.encode()
    if len(text) > _MAX_ATTRIBUTE_BYTES:
        text = log._replace(boxes=log.boxes[:1]).encode()
    value = np.bytes_(text.ljust(1 << max(len(text) - 1, 255).bit_length()))
    fits = len(dataset.attrs.get(UPDATE_LOG, b"")) == len(value)
    (dataset.attrs.modify if fits else dataset.attrs.create)(UPDATE_LOG, value)


def read_meta(dataset: Any, shape: Shape, path: str) -> Meta:
    attrs = plain_attributes(dataset)
    if record := parse_record(attrs.get(OUR_KEY)):
        del attrs[OUR_KEY]
    if "dimorder" in attrs and "minc-2.0/dimensions" in dataset.file:
        meta = _minc_meta(dataset.file["minc-2.0/dimensions"], str(attrs["dimorder"]), len(shape))
        _warn_of_minc_scaling(dataset, attrs, path)
    else:
        names, steps = _names(dataset, attrs, shape), _tagged_steps(attrs)
        meta = Meta(tuple(stated_axis(name, steps.get(name)) for name in names))
    own = {name: value for name, value in attrs.items() if name not in _STRUCTURE}
    meta = with_record(replace(meta, attrs=own), shape, record, path)
    return _with_voxel_size(meta, shape, attrs[_VOXEL_SIZE]) if _VOXEL_SIZE in attrs else meta


def warn_of_groups_above(root: Any, key: str, meta: Meta, path: str) -> None:
    """Names the nearest voxel size, unless the dataset has one of its own or is only a list."""
    if len(meta.axes) < 2 or any(gives_voxel_size(*item) for item in meta.attrs.items()):
        return
    while key:
        key = key.rpartition("/")[0]
        name = f"{path}/{key}".rstrip("/")
        if warn_of_voxel_size(name, meta, plain_attributes(root[key or "/"])):
            return


def _names(dataset: Any, attrs: Json, shape: Shape) -> list[str | None]:
    names = attrs.get(_LABELS)
    with contextlib.suppress(KeyError, TypeError, ValueError, RuntimeError, IndexError):
        if not names and "DIMENSION_LIST" in dataset.attrs:
            names = [d[0].name.rpartition("/")[2] if len(d) else None for d in dataset.dims]
        elif not names and attrs.get("CLASS") == "DIMENSION_SCALE":
            names = [dataset.name.rpartition("/")[2]]
        elif not names:
            names = [axis["key"] for axis in json.loads(attrs["axistags"])["axes"]]
    if not isinstance(names, list) or len(names) != len(shape):
        return [None] * len(shape)
    return [name if name and isinstance(name, str) else None for name in names]


def _tagged_steps(attrs: Json) -> dict[str | None, Any]:
    """By the axis's name, from the tags of ilastik and VIGRA, which say 0 where it is not known."""
    with contextlib.suppress(KeyError, TypeError, ValueError, AttributeError):
        return {tag["key"]: tag.get("resolution") for tag in json.loads(attrs["axistags"])["axes"]}
    return {}


def _sized_axes(meta: Meta) -> list[int]:
    """The spatial axes in the order of Fiji's attribute, which is z, y, x."""
    lengths = [i for i, axis in enumerate(meta.axes) if millimetres_in(axis.unit)]
    spatial = lengths if len(lengths) == 3 else list(meta.spatial_axes)
    if {meta.usual_names[i] for i in spatial} <= set("zyx"):
        return sorted(spatial, key=lambda i: meta.usual_names[i] or "", reverse=True)
    return spatial


def _voxel_size(meta: Meta) -> list[float] | None:
    spatial = [meta.axes[i] for i in _sized_axes(meta)]
    sizes = [abs(axis.spacing) * (millimetres_in(axis.unit) or 0) * 1000 for axis in spatial]
    if [axis.usual_name for axis in spatial] == ["y", "x"]:
        # Fiji wants three numbers for a plane too.
        sizes.insert(0, 1.0)
    return sizes if len(sizes) == 3 and all(sizes) else None


def _with_voxel_size(meta: Meta, shape: Shape, sizes: Any) -> Meta:
    """Fiji's attribute overrides our record, as Fiji may have calibrated the image later."""
    spatial, axes = _sized_axes(meta), list(meta.axes)
    if sizes == _voxel_size(meta):
        return meta
    # A short last axis could be channels, and then we cannot tell which axes are meant.
    if not isinstance(sizes, list) or (len(spatial) > len(sizes) and shape[-1] <= 4):
        return replace(meta, attrs={**meta.attrs, _VOXEL_SIZE: sizes})
    for i, size in zip(spatial[::-1], sizes[::-1]):
        sized = stated_axis(axes[i].name, size, "micrometer")
        axes[i] = replace(sized, is_space=axes[i].is_space)
    return replace(meta, axes=tuple(axes)).without_affine()


def _warn_of_minc_scaling(dataset: Any, attrs: Json, path: str) -> None:
    """MINC maps the valid range of integers onto a real one, often another for each slice."""
    group = dataset.parent
    if dataset.dtype.kind not in "iu" or not {"image-min", "image-max"} <= group.keys():
        return
    limits = np.iinfo(dataset.dtype)
    valid = np.ravel(attrs.get("valid_range", [limits.min, limits.max]))
    real = group["image-min"], group["image-max"]
    if not all(each.shape == () and each[()] == end for each, end in zip(real, valid)):
        warn(
            f"{path} holds packed values, by its image-min and image-max, and they are read as "
            "they are stored; nibabel.load(path).dataobj has the real ones"
        )


def _minc_meta(dimensions: Any, order: str, rank: int) -> Meta:
    axes, affine = [], np.eye(4)
    affine[:3, 3], column = 0, 0
    for stored_name in order.split(","):
        fields = plain_attributes(dimensions[stored_name]) if stored_name in dimensions else {}
        name = _MINC_AXES.get(stored_name, stored_name)
        axis = stated_axis(name, fields.get("step", 1), fields.get("units"), fields.get("start"))
        axes.append(axis)
        if name in tuple("xyz") and column < 3:
            direction = np.array(fields.get("direction_cosines", np.eye(3)["xyz".index(name)]))
            affine[:3, column] = direction * axis.spacing * (millimetres_in(axis.unit) or 1)
            affine[:3, 3] += direction * axis.origin * (millimetres_in(axis.unit) or 1)
            column += 1
    if len(axes) != rank:
        return Meta.blank(rank)
    meta = Meta(tuple(axes))
    return placed(meta, affine) if column == len(meta.spatial_axes) == 3 else meta


def to_attributes(meta: Meta) -> Json:
    """Numbers, text and lists of them are HDF5 attributes. The rest goes into our record."""
    attrs, others = {}, {}
    for name, value in meta.attrs.items():
        value = as_json(name, value)
        is_native = isinstance(name, str) and name and name not in _STRUCTURE and _fits([name])
        if is_native and len(name.encode()) <= _MAX_NAME_BYTES and _fits(value):
            attrs[name] = value
        else:
            others[name] = value
    names = meta.names or ()
    record = to_record(meta, attrs=others, axes=not _fits([n or "" for n in names]) and names)
    if OUR_KEY in attrs and (record or parse_record(attrs[OUR_KEY])):
        raise ValueError(f"the attribute {OUR_KEY!r} is reserved; rename it")
    if record:
        attrs[OUR_KEY] = json.dumps(record)
    if names and "axes" not in record:
        attrs[_LABELS] = [name or "" for name in names]
    if sizes := _voxel_size(meta):
        attrs[_VOXEL_SIZE] = sizes
    return attrs


def _fits(value: Any) -> bool:
    """Whether h5py stores a JSON value so that it reads back the same."""
    items = value if isinstance(value, list) else [value]
    if len({type(item) for item in items}) != 1 or 16 * len(items) > _MAX_ATTRIBUTE_BYTES:
        return False
    if isinstance(items[0], str):
        return all(
            "\0" not in item and item.encode(errors="ignore").decode() == item for item in items
        )
    if isinstance(items[0], int):
        return all(-(2**63) <= item < 2**63 for item in items)
    return isinstance(items[0], float)
