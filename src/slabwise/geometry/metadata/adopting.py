"""Gives an array the axes and the place of another, as `asarray(x, like=a)` does."""

from __future__ import annotations

from dataclasses import replace

from slabwise.geometry.index_map import IndexMap, Selection
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.regions import Shape


def adopted(meta: Meta, shape: Shape, like: Meta, like_shape: Shape) -> Meta:
    """`meta` with the axes of `like`. Where a spatial length differs, the extent is the same."""
    places = _places(meta, shape, like, like_shape)
    if not meta.names and shape != like_shape and sorted(shape) == sorted(like_shape):
        warn(
            f"the array's shape {shape} is that of `like`, {like_shape}, in another order, and it "
            "is taken to be resized; if it is transposed, say which axis is which with axes="
        )
    lengths = [like_shape[places.index(i)] if i in places else 1 for i in range(len(shape))]
    kept = [1 if place is None else length for place, length in zip(places, like_shape)]
    selections = tuple(Selection.of_range(range(length)) for length in kept)
    result = like.viewed(IndexMap(tuple(lengths), tuple(places), selections))
    axes = (
        replace(new, name=own.name or new.name) if i in places else replace(own, world_step=None)
        for i, (own, new) in enumerate(zip(meta.axes, result.axes))
    )
    result = replace(result, axes=tuple(axes))
    placed = result.affine_axes
    for axis in (axis for axis in places if axis is not None and lengths[axis] != shape[axis]):
        result = result.with_other_positions(axis)
        if axis in placed and lengths[axis] and shape[axis]:
            step = lengths[axis] / shape[axis]
            result = result.resampled(axis, step, (step - 1) / 2)
    return replace(
        result,
        kind=meta.kind,
        attrs=meta.without_place_attrs().attrs,
        fill_value=meta.fill_value,
        channel_names=meta.channel_names or result.channel_names,
    )


def _places(meta: Meta, shape: Shape, like: Meta, like_shape: Shape) -> list[int | None]:
    """For each axis of `like`, the array's axis that stands for it, if any does."""
    if meta.names and all(like.names or [None]):
        places = [meta.find(str(axis.name)) for axis in like.axes]
        if any(places[axis] is not None for axis in like.spatial_axes):
            return places
        raise ValueError(
            f"the axes {meta.names} have none of the spatial axes of `like`, {like.names}; "
            "rename them with axes="
        )
    every = range(len(like_shape))
    if meta.names and len(shape) != len(every) and len(meta.spatial_axes) == len(like.spatial_axes):
        pairs = dict(zip(like.spatial_axes, meta.spatial_axes))
        return [pairs.get(axis) for axis in every]
    channels = [i for i in every if like.axes[i].is_colour or i == like.find("c")]
    choices = [list(every), [i for i in every if i not in channels], list(like.spatial_axes)]
    for axes in choices:
        if len(axes) == len(shape):
            return [axes.index(axis) if axis in axes else None for axis in every]
    raise ValueError(
        f"the array has the shape {shape}, and `like` has {like_shape} with the axes "
        f"{like.names}; name the array's axes with axes=, to say which is which"
    )
