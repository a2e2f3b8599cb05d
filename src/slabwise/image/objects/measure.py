"""A table of each label's size, place and intensity."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines import rearranging
from slabwise.array.routines.indexing import select_along
from slabwise.array.wrapping import to_expression
from slabwise.engine.run.jobs import run_passes
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.aligning import aligned
from slabwise.geometry.metadata.axis_names import SPACE
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.metadata.units import UNKNOWN_UNIT
from slabwise.image.objects import crops
from slabwise.image.objects.label_sums import sum_labels
from slabwise.image.objects.properties import (
    FROM_SUMS,
    INTENSITIES,
    OF_IMAGES,
    SHAPES,
    Properties,
    extras_for,
    voxel_edges,
)

if TYPE_CHECKING:
    import pandas as pd

_OLDER_NAMES = {
    "mean_intensity": "intensity_mean",
    "min_intensity": "intensity_min",
    "max_intensity": "intensity_max",
    "weighted_centroid": "centroid_weighted",
    "major_axis_length": "axis_major_length",
    "minor_axis_length": "axis_minor_length",
    "equivalent_diameter": "equivalent_diameter_area",
    "bbox_area": "area_bbox",
    "convex_area": "area_convex",
    "filled_area": "area_filled",
    "local_centroid": "centroid_local",
}
_OF_IMAGES = (*OF_IMAGES, *crops.OF_IMAGES)
_FRAME_COLUMNS = {"t": "frame", "c": "channel"}


def as_labels(labels: Any) -> tuple[Expression, list[int], int]:
    """The checked labels, their axes in the order frames then space, and the frames' rank."""
    array = to_expression(labels)
    if array.dtype.kind not in "iu":
        remedy = "number its objects with sw.label" if array.dtype == bool else "use .astype(...)"
        raise TypeError(f"labels must be integers, not {array.dtype}; {remedy}")
    if not (spatial := list(array.meta.spatial_axes)):
        raise ValueError(f"labels need a spatial axis, and the axes are {array.meta.names or ()}")
    frames = [axis for axis in range(array.ndim) if axis not in spatial]
    return array, frames + spatial, len(frames)


def frame_columns(meta: Meta, frame_axes: Iterable[int]) -> list[str]:
    """The names of the columns that say which frame, channel or well a row belongs to."""
    names: list[str] = []
    for axis in frame_axes:
        name = _FRAME_COLUMNS.get(meta.axes[axis].usual_name or "", meta.axes[axis].name)
        is_taken = name in (*names, "label", *SHAPES, *INTENSITIES)
        names.append(f"axis-{axis}" if name is None or is_taken else name)
    return names


@explaining_keywords
def measure(
    labels: Any,
    image: Any = None,
    *,
    properties: Sequence[str] | None = None,
    physical: bool = False,
    extra_properties: Sequence[Callable[..., Any]] = (),
) -> pd.DataFrame:
    """A row for each label, or for each frame and label, computed now.

    The columns are those of scikit-image's `regionprops_table`: area, centroid and bbox, and with
    an `image` intensity_mean, intensity_min, intensity_max, intensity_sum and centroid_weighted.
    `properties` may name any of that function's. `extra_properties` are functions of an object's
    mask, and perhaps its intensities. An image's channels get a column each. With `physical`, sizes
    and centroids follow the spacing and origin of the labels, or else of the image. An affine does
    not turn the centroids, but its shear counts in the areas. Bounding boxes stay in voxels.

    >>> import slabwise as sw
    >>> labels, image = [[1, 1, 0], [0, 0, 2]], [[4, 6, 0], [0, 0, 9]]
    >>> sw.measure(labels, image, properties=["area", "intensity_mean"])
       label  area  intensity_mean
    0      1   2.0             5.0
    1      2   1.0             9.0
    """
    import pandas as pd

    array, order, frame_rank = as_labels(labels)
    wanted = _checked(properties, image is not None)
    functions = list(extra_properties or ())
    if not all(callable(own) and hasattr(own, "__name__") for own in functions):
        raise TypeError(
            "extra_properties must be a list of functions, whose names head the columns"
        )
    if len({own.__name__ for own in functions}) < len(functions):
        raise ValueError("extra_properties need different names, since those head the columns")
    summed = [name for name in wanted.values() if name in FROM_SUMS]
    cropped = [name for name in wanted.values() if name not in FROM_SUMS]
    extras = extras_for(summed, array.ndim - frame_rank)
    needs_image = image is not None and bool(functions or {*wanted.values()} & {*_OF_IMAGES})
    channels, is_numbered = _channels(array, to_expression(image)) if needs_image else ([], False)
    if physical:
        array = _calibrated(array, image)
    names = frame_columns(array.meta, order[:frame_rank])
    array.meta.warn_of_mixing(axis for axis in order[frame_rank:] if array.shape[axis] > 1)
    array, *channels = (rearranging.transpose(x, order) for x in (array, *channels))
    nodes = [each.node for each in (array, *channels)]
    axes = array.meta.axes[frame_rank:] if physical else (Axis(),) * (array.ndim - frame_rank)
    spacing = voxel_edges(axes)
    cropper = (
        crops.Crops(cropped, functions, spacing, is_numbered) if cropped or functions else None
    )
    sums = run_passes(nodes, lambda ready, _: sum_labels(ready, frame_rank, extras), "measuring")
    columns: dict[str, Any] = dict(zip(names, sums.frames.T))
    columns["label"] = sums.labels.astype(np.uint64 if array.dtype == np.uint64 else np.int64)
    measured, rest = Properties(sums, axes), cropper.columns(nodes, sums) if cropper else {}
    for given, name in wanted.items():
        if name in FROM_SUMS:
            own = measured.columns(name, is_numbered)
        else:
            own = {key[len(name) :]: rest[key] for key in rest if key.partition("-")[0] == name}
        columns |= {given + suffix: values for suffix, values in own.items()}
    columns |= {key: rest[key] for key in rest if key.partition("-")[0] not in cropped}
    table = pd.DataFrame(columns, copy=False)
    # So that the centroids find their way back, as balls or in a viewer.
    if all(order_of_centroids := list(map(_name_in_table, array.meta.axes[frame_rank:]))):
        table.attrs["axes"] = order_of_centroids
    if any(axis.is_calibrated for axis in axes):
        table.attrs["units"] = {
            _name_in_table(axis) or usual: axis.unit or UNKNOWN_UNIT
            for axis, usual in zip(axes, SPACE[-len(axes) :])
        }
    return table


def _name_in_table(axis: Axis) -> str | None:
    return axis.usual_name if axis.usual_name in SPACE else axis.name


def _calibrated(labels: Expression, image: Any) -> Expression:
    """Labels that state no spacing take the image's."""

    def is_known(array: Expression) -> bool:
        axes = (array.meta.axes[axis] for axis in array.meta.spatial_axes)
        return any(axis.has_spacing for axis in axes)

    if is_known(labels):
        return labels
    channels = [] if image is None else _channels(labels, to_expression(image))[0]
    if channels and is_known(channels[0]):
        axes = list(labels.meta.axes)
        for axis in labels.meta.spatial_axes:
            theirs = channels[0].meta.axes[axis]
            axes[axis] = replace(theirs, name=axes[axis].name or theirs.name, is_space=True)
        return replace(labels, meta=replace(labels.meta, axes=tuple(axes), world_corner=None))
    warn(f"no spacing is known, so sizes are in voxels; give one with {spelled('spacing')}")
    return labels


def _checked(properties: Sequence[str] | None, has_image: bool) -> dict[str, str]:
    """Today's name of each property, by the name that was given."""
    if properties is None:
        properties = [*SHAPES, *INTENSITIES] if has_image else SHAPES
    names = [properties] if isinstance(properties, str) else properties
    wanted = {
        name: _OLDER_NAMES.get(name, name) for name in names if name not in ("label", "frame")
    }
    for given, name in wanted.items():
        if name in _OF_IMAGES and not has_image:
            raise ValueError(f"{given} needs an image")
        if name not in (known := (*FROM_SUMS, *crops.FROM_CROPS)):
            raise ValueError(f"there is no property {given!r}; choose from {', '.join(known)}")
    return wanted


def _channels(labels: Expression, image: Expression) -> tuple[list[Expression], bool]:
    """Each channel on the labels' grid, and whether the image has an axis of them."""
    if image.dtype.kind not in "biuf" or image.dtype.itemsize > 8:
        raise TypeError(f"the image must hold real numbers, not {image.dtype}")
    axes = _channel_axes(labels, image)
    places = np.ndindex(*(image.shape[axis] for axis in axes))
    channels = [select_along(image, dict(zip(axes, place))) for place in places]
    for channel in channels[:1]:
        sizes = [labels.shape[i] for i in labels.meta.spatial_axes]
        is_one_frame = (
            list(channel.shape) == sizes == list(labels.shape[labels.ndim - len(sizes) :])
        )
        if channel.shape != labels.shape and not is_one_frame:
            problem = f"the labels have shape {labels.shape}, and the image {image.shape}"
            own, theirs = labels.meta.names, image.meta.names
            if own and theirs and own != theirs:
                problem += f", with the axes {own} and {theirs}; transpose one to the other's order"
            raise ValueError(problem)
        aligned([labels.meta, channel.broadcast_to(labels.shape).meta], labels.shape)
    return [channel.broadcast_to(labels.shape) for channel in channels], bool(axes)


def _channel_axes(labels: Expression, image: Expression) -> list[int]:
    """The image's axes of channels and of colour samples that the labels lack."""
    if not image.meta.names:
        return [image.ndim - 1] if image.ndim and image.shape[:-1] == labels.shape else []
    return [
        number
        for number, axis in enumerate(image.meta.axes)
        if (axis.is_colour or axis.usual_name == "c") and labels.meta.find(axis.name or "") is None
    ]
