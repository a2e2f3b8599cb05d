"""Local maxima, as scikit-image finds them, in each frame of an array."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from slabwise.array.applying import compute
from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines.searching import listed_voxels
from slabwise.engine.run.jobs import run_passes
from slabwise.geometry.indices import IntArray
from slabwise.geometry.regions import Shape
from slabwise.graph.node import Values
from slabwise.image import filter_arguments as read
from slabwise.image.arguments import mixed_axes, per_axis
from slabwise.image.filters.grey import maximum_filter
from slabwise.image.objects.label_sums import ranks_in_frames
from slabwise.kernels.cpu.objects.spacing import spaced


def is_highest(image: Array, radii: Mapping[int, int]) -> Array:
    """Where no voxel within `radii` along some axes is higher."""
    sizes = {axis: 2 * min(radius, image.shape[axis]) + 1 for axis, radius in radii.items()}
    found: Array = image == maximum_filter(image, sizes, mode="nearest")
    return found


def spaced_peaks(
    places: IntArray, heights: Values, gaps: Mapping[int, int], shape: Shape
) -> IntArray:
    """The rows of the peaks that stay: frame by frame, and the highest first.

    None lies within `gaps` of an earlier one. Frames lie along the axes that `gaps` lacks.
    """
    lowness = -heights if heights.dtype.kind == "f" else ~heights
    frames = [places[:, axis] for axis in reversed(range(len(shape))) if axis not in gaps]
    rows = np.lexsort((*places.T[::-1], lowness, *frames))
    edges = tuple(min(gaps.get(axis, 1), length + 1) for axis, length in enumerate(shape))
    return rows[spaced(places[rows], edges, shape)]


@explaining_keywords
def peak_local_max(
    image: Any,
    min_distance: int = 1,
    threshold_abs: float | None = None,
    threshold_rel: float | None = None,
    exclude_border: Any = True,
    num_peaks: float | None = None,
) -> IntArray:
    """`skimage.feature.peak_local_max`: a row for each peak, and a column for each axis.

    It is computed now. Each frame has its own peaks, highest first, and its own `num_peaks` and
    relative threshold.

    >>> import slabwise as sw
    >>> sw.peak_local_max([0, 3, 0, 1, 8, 1, 9])
    array([[4],
           [1]])
    """
    array = read.numbers("peak_local_max", image)
    axes, distance = mixed_axes(array), read.whole_number("min_distance", min_distance, 1)
    borders = _borders(array, axes, distance, exclude_border)
    most = None if num_peaks in (None, np.inf) else read.whole_number("num_peaks", num_peaks)
    if 0 in array.shape:
        return np.empty((0, array.ndim), np.int64)
    values, radii = Array(array), dict.fromkeys(axes, distance)
    lowest, highest = compute(values.min(axes, keepdims=True), values.max(axes, keepdims=True))
    if np.isnan(highest).any():
        raise ValueError("the image has a NaN, beside which no peak is defined; use np.nan_to_num")
    flags = is_highest(values, radii) & (
        values > (lowest if threshold_abs is None else threshold_abs)
    )
    if threshold_rel is not None:
        flags = flags & (values > threshold_rel * highest)
    if any(array.shape[axis] > 1 for axis in axes):
        # A frame that has one value throughout has no peak.
        flags = flags & (lowest != highest)
    nodes = [flags._expression.node, array.node]
    places, heights = run_passes(nodes, lambda ready, _: listed_voxels(ready), "finding peaks")
    is_inside = ((places >= borders) & (places < np.subtract(array.shape, borders))).all(axis=1)
    places, heights = places[is_inside], heights[is_inside]
    places = places[spaced_peaks(places, heights, radii, array.shape)]
    if most is not None:
        places = places[ranks_in_frames(np.delete(places, axes, axis=1)) < most]
    return np.asarray(places)


def _borders(array: Expression, axes: Shape, distance: int, excluded: Any) -> list[int]:
    if isinstance(excluded, bool | np.bool_):
        excluded = distance if excluded else 0
    widths = per_axis(array, "exclude_border", excluded)
    return [read.whole_number("exclude_border", widths.get(axis, 0)) for axis in range(array.ndim)]
