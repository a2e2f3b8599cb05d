"""Binning by whole factors."""

from __future__ import annotations

import math
from typing import Any

import numpy as np

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.wrapping import to_expression
from slabwise.graph.nodes.binning import METHODS, Binned
from slabwise.image.arguments import per_axis
from slabwise.image.transform.interpolating import sampled_meta

MAX_BLOCK_SIZE = 2**24


@explaining_keywords
def downscale(a: Any, factors: Any, *, method: str | None = None) -> Array:
    """Makes one voxel of each block of `factors`, lazily. It lies at the block's centre.

    `method` is "mean", "mode", "max", "min" or "sum". By default it is the mean, and for labels
    and masks the commonest value, exactly as in a saved pyramid. The shape rounds up. For a mean
    or a mode, a block that the far edge cuts short is filled up with its last values.

    >>> import slabwise as sw
    >>> sw.downscale([1.0, 3, 5, 7, 9], 2).compute()
    array([2., 6., 9.])
    """
    array = to_expression(a)
    is_labels = array.meta.kind == "labels"
    method = ("mode" if is_labels or array.dtype == bool else "mean") if method is None else method
    if method not in METHODS:
        raise ValueError(f"method must be one of {', '.join(METHODS)}, not {method!r}")
    if method in ("mean", "sum") and is_labels:
        raise ValueError(
            f'labels have no {method}; to take it anyway, use .with_meta(kind="image")'
        )
    if array.dtype.kind not in {"mean": "iufc", "sum": "biufc"}.get(method, "biuf"):
        raise TypeError(f"the {method} of blocks is not defined for {array.dtype}; use .astype()")
    given = per_axis(array, "factors", factors)
    if not all(isinstance(n, int | np.integer) and n >= 1 for n in given.values()):
        raise ValueError(f"factors must be whole numbers from 1 up, not {factors}; or use sw.zoom")
    block = tuple(int(given.get(axis, 1)) for axis in range(array.ndim))
    if (size := math.prod(block)) > MAX_BLOCK_SIZE:
        raise ValueError(f"a block has {size:,} voxels, and the limit is {MAX_BLOCK_SIZE:,}")
    meta, shape = array.meta, tuple(-(-n // factor) for n, factor in zip(array.shape, block))
    for axis, factor in enumerate(block):
        if factor > 1:
            meta = meta.resampled(axis, factor, (factor - 1) / 2).with_other_positions(axis)
    node = Binned(array.node, block, shape, method)
    return Array(Expression(node, sampled_meta(meta, method not in ("mean", "sum"))))
