"""Exact Euclidean distances, and labels that grow by them."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array import elementwise
from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines import joining
from slabwise.array.wrapping import from_node, to_expression
from slabwise.geometry.metadata.space import Axis
from slabwise.image import filter_arguments as read
from slabwise.image.arguments import mixed_axes, per_axis, positive
from slabwise.image.objects.measure import as_labels
from slabwise.image.objects.properties import voxel_edges
from slabwise.image.segmentation.nearest import Search, nearest


def voxel_steps(array: Expression, name: str, value: Any) -> dict[int, float]:
    """The voxel's size along each axis that distances cross. "spacing" takes the array's own."""
    if isinstance(value, str):
        if value != "spacing":
            raise ValueError(f'{name} must be numbers or "spacing", not {value!r}')
        axes = mixed_axes(array)
        found = dict(zip(axes, voxel_edges([array.meta.axes[i] for i in axes]).tolist()))
    else:
        found = per_axis(array, name, 1 if value is None else value)
    if not found:
        raise ValueError(
            f"distances need a spatial axis, and the axes are {array.meta.names or ()}"
        )
    return {axis: positive(name, found[axis]) for axis in sorted(found)}


@explaining_keywords
def distance_transform_edt(
    input: Any,
    sampling: Any = None,
    return_distances: bool = True,
    return_indices: bool = False,
    *,
    dtype: Any = "float64",
) -> Any:
    """`scipy.ndimage.distance_transform_edt`: how far each voxel is from the nearest zero, lazily.

    It is exact at any distance. Only the spatial axes count, so each frame has its own distances.
    `sampling` is the voxel's size, and `"spacing"` takes the array's own. In a frame without any
    zero, the distances are infinite and the indices are -1.

    >>> import slabwise as sw
    >>> sw.distance_transform_edt([1, 1, 0, 1], sampling=0.5).compute()
    array([1. , 0.5, 0. , 0.5])
    """
    array = read.numbers("distance_transform_edt", input)
    if not (return_distances or return_indices):
        raise RuntimeError("at least one of return_distances and return_indices must be True")
    if (dtype := np.dtype(dtype)) not in (np.float32, np.float64):
        raise TypeError(f"distances are float32 or float64, not {dtype}; use .astype(...) for that")
    steps, mask = voxel_steps(array, "sampling", sampling), elementwise.astype(array, bool).node
    results = []
    if return_distances:
        node = nearest(mask, Search("distance", steps, dtype))
        results.append(Array(read.in_place_of(array, node, "image")))
    if return_indices:
        positions = from_node(nearest(mask, Search("position", steps, np.dtype(np.int64))))
        results.append(Array(_indices(array, positions, [*steps])))
    return results[0] if len(results) == 1 else tuple(results)


def _index(positions: Any, stride: int, length: int) -> Any:
    return np.where(positions < 0, -1, positions // stride % length).astype(np.int32)


def _indices(array: Expression, positions: Expression, axes: list[int]) -> Expression:
    """With a new first axis, as in SciPy. Along the other axes, a voxel's index is its own."""
    parts = []
    for axis, length in enumerate(array.shape):
        if axis in axes:
            stride = math.prod(array.shape[later] for later in axes if later > axis)
            settings: Any = {"stride": stride or 1, "length": length or 1, "inner_bytes": 24}
            parts.append(elementwise.apply("index", _index, [positions], **settings))
        else:
            own = np.arange(length, dtype=np.int32).reshape(-1, *[1] * (array.ndim - axis - 1))
            parts.append(to_expression(own).broadcast_to(array.shape))
    node = joining.stack(parts).node
    meta = read.in_place_of(array, positions.node, "image").meta
    return Expression(node, replace(meta, axes=(Axis(is_space=False), *meta.axes), attrs={}))


@explaining_keywords
def expand_labels(labels: Any, distance: float = 1, spacing: Any = 1) -> Array:
    """`skimage.segmentation.expand_labels`: grows each label by up to `distance`, lazily.

    A voxel of the background takes the nearest label, so labels meet and never overlap. `spacing`
    is the voxel's size, and `"spacing"` takes the array's own.

    >>> import slabwise as sw
    >>> sw.expand_labels([0, 0, 4, 0, 0, 0, 0, 7], 2).compute()
    array([4, 4, 4, 4, 4, 7, 7, 7])
    """
    array = as_labels(labels)[0]
    if isinstance(distance, str | bytes) or np.ndim(distance) or not np.isrealobj(distance):
        raise TypeError(f"distance must be a number, not {distance!r}")
    if not distance >= 0:
        raise ValueError(f"distance must be 0 or more, not {distance}")
    search = Search("label", voxel_steps(array, "spacing", spacing), array.dtype, float(distance))
    return Array(read.in_place_of(array, nearest(array.node, search), "labels"))
