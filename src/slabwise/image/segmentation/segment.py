"""Instance labels of a whole array, from a function that labels one tile."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from slabwise.array.core import Array
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines.indexing import select_along
from slabwise.array.wrapping import from_node
from slabwise.geometry.grids import regular_grid
from slabwise.image import filter_arguments as read
from slabwise.image.arguments import channel_axes, per_axis
from slabwise.image.segmentation.stitching import Segmentation, Tiling
from slabwise.image.tiled.functions import of_one_shape, operands_of


@explaining_keywords
def segment(
    function: Callable[..., Any], *arrays: Any, size: Any, halo: Any, concurrent: bool = False
) -> Array:
    """Labels from `function(*tiles)`, such as Cellpose's, joined across tiles, lazily.

    A tile has `size` voxels, and `halo` more on each side where the array goes on. It is from one
    frame, and has all channels. The function returns labels with the tile's spatial shape. It is
    called once for each tile, and on one thread unless `concurrent`.

    Two tiles' objects are one if they overlap with an IoU above 0.5, where both tiles look. Any
    other object is kept if its centroid lies in its tile, and the earlier tile wins a contested
    voxel. Objects are numbered by their first voxel.

    >>> import slabwise as sw
    >>> from scipy import ndimage
    >>> mask = [1, 0, 0, 1, 1, 0, 1, 1]
    >>> sw.segment(lambda tile: ndimage.label(tile)[0], mask, size=4, halo=2).compute()
    array([1, 0, 0, 2, 2, 0, 3, 3], dtype=int32)
    """
    array = of_one_shape(operands := operands_of("segment", function, arrays))
    spatial, channels = array.meta.spatial_axes, tuple(sorted(channel_axes(array.meta)))
    sizes, halos = per_axis(array, "size", size), per_axis(array, "halo", halo)
    channels = tuple(axis for axis in channels if axis not in spatial)
    frames = tuple(axis for axis in range(array.ndim) if axis not in (*spatial, *channels))
    if not spatial or any(sizes.get(axis, 1) != 1 or halos.get(axis) for axis in frames):
        raise ValueError(f"a tile is from one frame, so size and halo are for the axes {spatial}")
    edges = [1 if axis in frames else max(length, 1) for axis, length in enumerate(array.shape)]
    widths = [0] * array.ndim
    for axis in spatial:
        edges[axis] = read.whole_number("size", sizes.get(axis, edges[axis]), 1)
        widths[axis] = min(read.whole_number("halo", halos.get(axis, 0)), array.shape[axis])
    tiling = Tiling(regular_grid(array.shape, tuple(edges)), tuple(widths), frames, channels)
    labels = from_node(Segmentation([own.node for own in operands], tiling, function, concurrent))
    first: Any = dict.fromkeys(channels, 0)
    node = select_along(labels, first).node
    return Array(read.in_place_of(select_along(array, first), node, "labels"))
