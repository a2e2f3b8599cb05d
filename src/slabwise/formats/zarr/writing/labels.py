"""Fits a label image to the OME-Zarr image that it belongs to, and lists it there."""

from __future__ import annotations

import itertools
from dataclasses import replace

from slabwise.formats.zarr import ome
from slabwise.formats.zarr.consolidated import renew_summaries
from slabwise.formats.zarr.documents import Entry, keys_above, read_entry, write_group
from slabwise.formats.zarr.reading.opening import level_entry, open_array
from slabwise.geometry.metadata.pyramids import Level
from slabwise.geometry.metadata.space import STATED, Meta
from slabwise.geometry.regions import Shape
from slabwise.storage.stores import Store, join

FOLDER = "labels"


def image_of(store: Store, key: str) -> Entry | None:
    """The image that `key` would be a label image of."""
    parts = key.split("/")
    if len(parts) < 2 or parts[-2] != FOLDER:
        return None
    image = read_entry(store, "/".join(parts[:-2]))
    return image if image and ome.is_image(image) else None


def levels_of(image: Entry) -> list[Level]:
    opened = [open_array(level_entry(image, n)) for n in range(len(ome.level_keys(image)))]
    levels = []
    for (reader, meta), (_, below) in zip(opened, [opened[0], *opened]):
        ratios = (abs(a.spacing / b.spacing) for a, b in zip(meta.axes, below.axes))
        levels.append(Level(reader.shape, meta, tuple(max(round(ratio), 1) for ratio in ratios)))
    return levels


def named_like(meta: Meta, image: Meta) -> Meta:
    """Unnamed axes are the image's, without its channels if there are fewer."""
    names = [a.name for a in image.axes if len(meta.axes) == len(image.axes) or a.name != "c"]
    if meta.names or len(names) < len(meta.axes):
        return meta
    pairs = zip(meta.axes, names[len(names) - len(meta.axes) :])
    return replace(meta, axes=tuple(replace(axis, name=name) for axis, name in pairs))


def fitted(shape: Shape, meta: Meta, image: list[Level], path: str) -> list[Level]:
    """The labels' levels, which shrink as the image's do. Labels without a scale get its scale."""
    places = {axis.name: i for i, axis in enumerate(image[0].meta.axes) if axis.name != "c"}
    axes = []
    for number, (axis, length) in enumerate(zip(meta.axes, shape)):
        place = places.get(axis.name)
        if place is not None and not axis.unit and axis.authority != STATED:
            theirs = image[0].meta.axes[place]
            if length == image[0].shape[place]:
                axis = replace(theirs, world_step=axis.world_step)
            elif axis.is_calibrated:
                # It was sliced or zoomed, and so counts the image's voxels.
                origin = theirs.origin + axis.origin * theirs.spacing
                axis = replace(
                    axis, spacing=axis.spacing * theirs.spacing, origin=origin, unit=theirs.unit
                )
            elif number in meta.spatial_axes:
                raise ValueError(
                    f"the labels have {length} voxels along {axis.name}, and {path} has "
                    f"{image[0].shape[place]}; name their axes, or give them a spacing"
                )
        axes.append(replace(axis, is_space=False) if meta.axes[number].is_space is False else axis)
    levels = [Level(shape, replace(meta, axes=tuple(axes)), (1,) * len(shape))]
    # Labels are never binned along an axis that was said not to be space, even if the image is.
    shared = [None if axis.is_space is False else places.get(axis.name) for axis in axes]
    for below, above in itertools.pairwise(image):
        level = levels[-1].shrunk([1 if i is None else above.factors[i] for i in shared])
        lengths, axes = list(level.shape), list(level.meta.axes)
        for own, i in ((own, i) for own, i in enumerate(shared) if i is not None):
            mine, same = levels[-1].meta.axes[own], below.meta.axes[i]
            if (levels[-1].shape[own], mine.spacing, mine.origin) == (
                below.shape[i],
                same.spacing,
                same.origin,
            ):
                # Other writers drop a last voxel that is cut short, or state no translation. An
                # overlay lines up only if the labels do likewise.
                lengths[own] = min(lengths[own], above.shape[i])
                axes[own] = replace(above.meta.axes[i], world_step=axes[own].world_step)
        levels.append(Level(tuple(lengths), replace(level.meta, axes=tuple(axes)), level.factors))
    return levels


def register(image: Entry, name: str) -> None:
    """Adds a label image to the list in the image's group "labels"."""
    store, key = image.store, join(image.key, FOLDER)
    attrs = dict(group.attrs) if (group := read_entry(store, key)) else {}
    new = {"version": ome.version_beside(image)}
    section = dict(attrs.get("ome") or new) if image.zarr_format == 3 else attrs
    section[FOLDER] = list(dict.fromkeys([*section.get(FOLDER, ()), name]))
    write_group(
        store, key, image.zarr_format, attrs | {"ome": section} if image.zarr_format == 3 else attrs
    )
    renew_summaries(store, keys_above(key))
