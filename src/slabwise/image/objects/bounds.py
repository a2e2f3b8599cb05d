"""The box around a mask."""

from __future__ import annotations

from typing import Any

import numpy as np

from slabwise.array.applying import compute
from slabwise.array.core import Array
from slabwise.array.migration_hints import explaining_keywords
from slabwise.geometry.regions import Box
from slabwise.image import filter_arguments as read
from slabwise.image.arguments import per_axis


@explaining_keywords
def bounding_box(mask: Any, margin: Any = 0) -> Box:
    """A slice for each axis, which together hold all that is not zero in `mask`. It is read now.

    `margin` adds voxels on each side, as far as the array goes. Frames and channels stay whole, and
    share the box. If all is zero, the slices of the spatial axes are empty.

    >>> import slabwise as sw
    >>> sw.bounding_box([[0, 0, 0, 0], [0, 0, 1, 0]], margin=1)
    (slice(0, 2, None), slice(1, 4, None))
    """
    array = read.numbers("bounding_box", mask)
    margins = {
        i: read.whole_number("margin", n) for i, n in per_axis(array, "margin", margin).items()
    }
    axes, box = array.meta.spatial_axes, [slice(0, length) for length in array.shape]
    inside = Array(array) != 0
    lines = compute(*(inside.any(tuple(i for i in range(array.ndim) if i != own)) for own in axes))
    for axis, line in zip(axes, lines):
        found, more = np.flatnonzero(line).tolist(), margins.get(axis, 0)
        box[axis] = (
            slice(max(found[0] - more, 0), min(found[-1] + 1 + more, len(line)))
            if found
            else slice(0, 0)
        )
    return tuple(box)
