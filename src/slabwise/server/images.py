"""Makes an expression an OME-Zarr image, with a pyramid and chunks that suit viewing."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.routines import rearranging
from slabwise.array.routines.indexing import getitem
from slabwise.array.saving.colours import with_colour_axis
from slabwise.array.saving.storing import request_for
from slabwise.formats.metadata.record import Json
from slabwise.formats.zarr.writing import ome_fitting, ome_metadata
from slabwise.geometry.layouts import FILE_CHUNK_BYTES, choose_chunks
from slabwise.geometry.messages.warning import ignoring_warnings
from slabwise.geometry.metadata.pyramids import COARSEST_EDGE, pyramid
from slabwise.geometry.regions import Shape
from slabwise.graph.node import natural_grid
from slabwise.runtime.buffers import item_bytes
from slabwise.server.stores import ServedArray, ServedStore, strict_json
from slabwise.viewer.levels import stored_levels
from slabwise.viewer.scene import MAX_CHANNELS, compose

PLANE_EDGE = 1024
BLOCK_EDGE = 64
_MOST_STRIDES = 4
"""A chunk of a strided level spans at most this many full chunks of its source along an axis."""
_LEAST_EDGE = 8
_VERSIONS = {3: "0.5", 2: "0.4"}
_DESCRIPTION = "each level is a stored one, or takes every n-th voxel of the last stored one"


def as_image(array: Expression) -> Expression | None:
    """The array with the axes that OME-Zarr requires, or None if it cannot have those."""
    array = with_colour_axis(array)
    if array.dtype.kind not in "biuf" or not ome_fitting.fits(array.meta, array.shape):
        return None
    order, meta = ome_fitting.arranged(array.meta, request_for(array).colour_axis)
    return Expression(rearranging.transpose(array, order).node, meta)


def image_store(name: str, image: Expression, zarr_format: int) -> ServedStore:
    """`image` comes from `as_image`. A chunk is a plane, or a part of one."""
    with ignoring_warnings():
        attrs, level_attrs = ome_metadata.split_attributes(
            replace(image.meta, attrs=strict_json(image.meta.attrs)), zarr_format
        )
    image = replace(image, meta=replace(image.meta, attrs=level_attrs))
    levels = levels_of(image, image.meta.spatial_axes, COARSEST_EDGE)
    edges = (*[1] * (image.ndim - 2), PLANE_EDGE, PLANE_EDGE)
    return pyramid_store(name, levels, edges, zarr_format, attrs, lambda: _display(image))


def plain_store(array: Expression, zarr_format: int) -> ServedStore:
    """The store of an array that is no image: a group whose only array is "0"."""
    served = ServedArray(array, usual_chunks(array), zarr_format)
    return ServedStore({"0": served}, lambda: {"": {}}, zarr_format)


def usual_chunks(array: Expression) -> Shape:
    itemsize, grid = item_bytes(array.dtype), natural_grid([array.node])
    return choose_chunks(array.shape, itemsize, array.meta, "auto", FILE_CHUNK_BYTES, grid)


def levels_of(array: Expression, axes: Sequence[int], edge: int) -> list[tuple[Expression, Shape]]:
    """The stored levels, then strided ones until `axes` are down to `edge`; and their strides."""
    strides = (1,) * array.ndim
    levels = [(level, strides) for level in stored_levels(array)]
    last = levels[-1][0]
    chosen = (replace(axis, is_space=i in axes) for i, axis in enumerate(last.meta.axes))
    for level in pyramid(last.shape, replace(last.meta, axes=tuple(chosen)), None)[1:]:
        if max(levels[-1][0].shape[axis] for axis in axes) <= edge:
            break
        strides = tuple(stride * factor for stride, factor in zip(strides, level.factors))
        levels.append((getitem(last, tuple(slice(None, None, n) for n in strides)), strides))
    return levels


def pyramid_store(
    name: str,
    levels: Sequence[tuple[Expression, Shape]],
    edges: Shape,
    zarr_format: int,
    attrs: Json,
    display: Callable[[], Json],
) -> ServedStore:
    """`edges` are those of a chunk, at most. `display` is called when a client first needs it."""
    arrays = {
        str(number): ServedArray(level, _chunks(level, edges, strides), zarr_format)
        for number, (level, strides) in enumerate(levels)
    }
    metas = [level.meta for level, _ in levels]

    def groups() -> dict[str, Json]:
        multiscale = ome_metadata.multiscale(name, metas, "stride", _DESCRIPTION)
        return {"": attrs | ome_metadata.attributes(_VERSIONS[zarr_format], multiscale, display())}

    return ServedStore(arrays, groups, zarr_format)


def _chunks(level: Expression, edges: Shape, strides: Shape) -> Shape:
    chunks = [
        min(length, edge, max(_MOST_STRIDES * edge // stride, _LEAST_EDGE))
        for length, edge, stride in zip(level.shape, edges, strides)
    ]
    while math.prod(chunks) * level.dtype.itemsize > FILE_CHUNK_BYTES:
        longest = chunks.index(max(chunks))
        chunks[longest] = -(-chunks[longest] // 2)
    return tuple(chunks)


def _display(image: Expression) -> Json:
    """The channels' names, colours and limits, if those are known without reading a voxel."""
    if image.meta.kind == "labels" and image.dtype.kind in "iu":
        return ome_metadata.of_labels(is_in_image=False)
    axis, is_bytes = image.meta.find("c"), image.dtype == np.uint8
    if axis is None or image.shape[axis] > MAX_CHANNELS:
        return {}
    if image.meta.axes[axis].is_colour and not is_bytes:
        return {}
    channels, names = [], image.meta.channel_names
    for number, picture in enumerate(compose([("", image)])[1]):
        if not (picture.display.limits or is_bytes):
            return {}
        low, high = picture.display.limits or (0.0, 255.0)
        window = {"min": min(low, 0), "max": high, "start": low, "end": high}
        shown = {"active": picture.display.is_visible, "color": picture.display.colour}
        channels.append(shown | {"window": window} | ({"label": names[number]} if names else {}))
    return {"omero": {"channels": channels}}
