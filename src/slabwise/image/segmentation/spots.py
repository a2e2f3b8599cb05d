"""Bright spots, such as beads or single molecules, as a table that trackers take."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

import numpy as np

from slabwise.array import elementwise
from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines import joining
from slabwise.array.routines.searching import listed_voxels
from slabwise.engine.run.jobs import run_passes
from slabwise.geometry.interpolation.splines import gaussian_kernel
from slabwise.geometry.metadata.axis_names import SPACE
from slabwise.graph.nodes.view import part_of
from slabwise.image import filter_arguments as read
from slabwise.image.arguments import per_axis, positive
from slabwise.image.filters.linear import gaussian_filter
from slabwise.image.objects.measure import frame_columns
from slabwise.image.segmentation.peaks import is_highest, spaced_peaks

if TYPE_CHECKING:
    import pandas as pd


@explaining_keywords
def find_spots(image: Any, sigma: Any, threshold: float) -> pd.DataFrame:
    """A row for each bright spot, with its place in voxels, its `frame` and its `intensity`.

    Spots are the peaks above `threshold` of the scale-normalised Laplacian of Gaussian, refined
    between voxels. `sigma` is a spot's, in voxels. The table is computed now, with each frame's
    strongest spot first. `sw.balls` and `trackpy.link` take it as it is.

    >>> import numpy as np, slabwise as sw
    >>> y, x = np.ogrid[:30, :30]
    >>> image = 100 * np.exp(-((y - 12.3) ** 2 + (x - 20) ** 2) / 8)
    >>> sw.find_spots(image, 2, 10).round(1)
          y     x  frame  intensity
    0  12.3  20.0      0       98.9
    """
    import pandas as pd

    array = read.averageable("find_spots", read.numbers("find_spots", image))
    sigmas = {i: own for i, own in sorted(per_axis(array, "sigma", sigma).items()) if own != 0}
    sigmas = {axis: positive("sigma", own) for axis, own in sigmas.items()}
    axes = array.meta.spatial_axes
    if tuple(sigmas) != axes or not 1 <= len(axes) <= len(SPACE):
        raise ValueError(
            f"sigma must be positive along one to three spatial axes and along no other; they are "
            f"the axes {axes}, and sigma is {sigma}"
        )
    if np.isnan(threshold := float(threshold)):
        raise ValueError("threshold must be a number, not NaN")
    if array.dtype.kind == "f":
        array = elementwise.apply("check", _finite, [array])
    response = _response(array, sigmas)
    flags = is_highest(response, dict.fromkeys(axes, 1)) & (response > threshold)
    nodes = [flags._expression.node, array.node, response._expression.node]
    for axis in axes if array.node.size else ():
        widths = [(1, 1) if i == axis else (0, 0) for i in range(array.ndim)]
        padded = joining.pad(response, widths, "edge").node
        for shift in (0, 2):
            box = [slice(0, length) for length in array.shape]
            box[axis] = slice(shift, shift + array.shape[axis])
            nodes.append(part_of(padded, tuple(box)))
    found = run_passes(nodes, lambda ready, _: listed_voxels(ready), "finding spots")
    # A spot that lies midway between voxels is a peak of each.
    rows = spaced_peaks(found[0], found[2], dict.fromkeys(axes, 2), array.shape)
    places, intensity, middle, *sides = (values[rows] for values in found)
    names = [array.meta.axes[axis].usual_name for axis in axes]
    names = names if set(names) <= set(SPACE) else list(SPACE[-len(axes) :])
    columns: dict[Any, Any] = dict(zip(names, places[:, axes].T.astype(float)))
    for name, axis, before, after in zip(names, axes, sides[::2], sides[1::2]):
        is_inner = (places[:, axis] > 0) & (places[:, axis] < array.shape[axis] - 1)
        columns[name] += np.where(is_inner, _vertex(before, middle, after), 0)
    frame_axes = [axis for axis in range(array.ndim) if axis not in axes]
    columns["frame"] = np.zeros(len(places), np.int64)
    columns |= zip(frame_columns(array.meta, frame_axes), places[:, frame_axes].T)
    return pd.DataFrame(columns | {"intensity": intensity})


def _finite(values: Any) -> Any:
    if not np.isfinite(values).all():
        raise ValueError(
            "the image holds NaN or infinity, which would hide the spots near it; replace those "
            "values, for instance with np.nan_to_num"
        )
    return values


def _response(array: Expression, sigmas: dict[int, float]) -> Array:
    """The negative Laplacian of Gaussian, times sigma squared along each axis.

    A sampled second derivative does not sum to zero. At a sigma of 0.5 it would respond with 14% of
    a flat background, so that share of the smoothed image is taken away.
    """
    dtype, excess, terms = np.promote_types(array.dtype, np.float32), 0.0, []
    for axis, sigma in sigmas.items():
        orders = {i: 2 if i == axis else 0 for i in sigmas}
        terms.append(gaussian_filter(array, sigmas, orders, dtype) * -(sigma * sigma))
        weights = gaussian_kernel(sigma)
        excess += 1 - float(weights @ ((np.arange(len(weights)) - len(weights) // 2) / sigma) ** 2)
    smoothed = gaussian_filter(array, sigmas, 0, dtype)
    response: Array = sum(terms, smoothed * -excess)
    return response


def _vertex(before: Any, middle: Any, after: Any) -> Any:
    """How far the top of the parabola through three values lies from the middle one."""
    rise, fall = middle.astype(float) - before, middle.astype(float) - after
    return np.divide(rise - fall, 2 * (rise + fall), np.zeros(len(rise)), where=rise + fall > 0)
