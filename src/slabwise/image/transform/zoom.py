"""`scipy.ndimage.zoom`, lazily and without seams."""

from __future__ import annotations

from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.wrapping import to_expression
from slabwise.geometry.interpolation.sampling import interpolation
from slabwise.geometry.interpolation.splines import gaussian_kernel
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import check_shape
from slabwise.image.arguments import as_dtype, check_mode, per_axis, positive, spline_order
from slabwise.image.transform.interpolating import interpolated, sampled_meta


@explaining_keywords
def zoom(
    a: Any,
    zoom: Any = None,
    output: Any = None,
    order: int | None = None,
    mode: str = "constant",
    cval: Any = 0,
    prefilter: bool = True,
    *,
    shape: Any = None,
    spacing: Any = None,
    grid_mode: bool = False,
    antialias: bool = False,
    dtype: DTypeLike | None = None,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.zoom` of the whole array. Only the part that is asked for is computed.

    Give one of `zoom` (a factor), `shape` and `spacing`: a value for all spatial axes or all of
    `axes`, one for each of those or of all axes, or a dict by axis. `order` is by default 3, and 0
    for labels and masks. `antialias` first blurs the axes that shrink, as scikit-image does.
    `output` is SciPy's name for `dtype`. The result's `spacing` is the one achieved, and each voxel
    keeps its place in space::

        input        0       1       2
        zoom 5/3     0   1   2   3   4          the end centres stay
        zoom 2     0   1   2   3   4   5        with grid_mode, the outer edges do

    >>> import slabwise as sw
    >>> sw.zoom([0.0, 2.0, 8.0], shape=5, order=1).compute()
    array([0., 1., 2., 5., 8.])
    """
    array = to_expression(a)
    order = spline_order(array, order, 3)
    check_mode(mode, cval)
    if output is not None and dtype is not None:
        raise TypeError("output is another name for dtype, so give only one of them")
    dtype = as_dtype(output if dtype is None else dtype, array.dtype)
    if antialias and array.meta.kind == "labels":
        raise ValueError("labels are never averaged; leave antialias out")
    if grid_mode and mode in ("constant", "wrap"):
        warn(
            f"with grid_mode, mode={mode!r} spoils the outermost voxels, as it does in SciPy; "
            f"use 'grid-{mode}' or 'nearest'"
        )
    lengths, are_all_one = _lengths(array, axes, zoom=zoom, shape=shape, spacing=spacing)
    check_shape(tuple(lengths.get(i, n) for i, n in enumerate(array.shape)))
    meta, samplings = array.meta, {}
    for axis, size in enumerate(array.shape):
        length = lengths.get(axis, size)
        is_acted = axis in lengths and axis in meta.spatial_axes
        if not size or not length:
            samplings[axis] = interpolation(max(size, 1), length, (1, 0, 0), 0, mode)
        elif length != size or (is_acted and not (prefilter and are_all_one)):
            scale = size / length if grid_mode else (size - 1) / (length - 1) if length > 1 else 1
            mapping = (scale, 0.5, -0.5) if grid_mode else (scale, 0, 0)
            sigma = (size / length - 1) / 2 if antialias else 0
            blur = gaussian_kernel(sigma) if sigma > 0 else None
            sampling = interpolation(
                size, length, mapping, order, mode, prefilter=prefilter, blur=blur, dtype=dtype
            )
            if length != size or sampling.changes_samples:
                samplings[axis] = sampling
            # A single sample has no distance to another, and so stands for the whole extent.
            step = scale if min(size, length) > 1 else size / length
            meta = meta.resampled(axis, step, (scale - 1) / 2 if grid_mode else 0)
    node = interpolated("zoom", array.node, samplings, dtype, cval)
    for axis in (axis for axis, length in lengths.items() if length != array.shape[axis]):
        meta = meta.with_other_positions(axis)
    return Array(Expression(node, sampled_meta(meta, order == 0 and dtype == array.dtype)))


def _lengths(array: Expression, axes: Any, **choices: Any) -> tuple[dict[int, int], bool]:
    """The new length of each axis that is acted on, and whether every factor is exactly 1."""
    given = [name for name, value in choices.items() if value is not None]
    if len(given) != 1:
        found = " and ".join(given) or "none of them"
        raise ValueError(f"give exactly one of zoom, shape and spacing, not {found}")
    values = per_axis(array, name := given[0], choices[name], axes)
    if name == "shape":
        if not all(isinstance(n, int | np.integer) and n > 0 for n in values.values()):
            raise ValueError(f"shape must be positive whole numbers, not {choices[name]}")
        lengths = {axis: int(length) for axis, length in values.items()}
        return lengths, all(array.shape[axis] == n for axis, n in lengths.items())
    factors = {axis: positive(name, value) for axis, value in values.items()}
    if name == "spacing":
        own = [array.meta.axes[axis] for axis in factors]
        if not any(axis.has_spacing for axis in own):
            warn(f"no spacing is known, so it is taken as 1; give one with {spelled('spacing')}")
        factors = {i: abs(array.meta.axes[i].spacing) / step for i, step in factors.items()}
    lengths = {axis: round(array.shape[axis] * factor) for axis, factor in factors.items()}
    if name == "spacing":
        lengths = {axis: max(n, min(array.shape[axis], 1)) for axis, n in lengths.items()}
    return lengths, all(factor == 1 for factor in factors.values())
