"""SciPy's `affine_transform`, `rotate` and `shift`, and its spline prefilter.

They move the content, and leave the grid where it is.
"""

from __future__ import annotations

import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array import elementwise
from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.wrapping import from_node, to_expression
from slabwise.geometry.interpolation.splines import MAX_ORDER, Floats
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.regions import Shape
from slabwise.graph.node import Node
from slabwise.image import filter_arguments as read
from slabwise.image.arguments import (
    as_dtype,
    check_mode,
    finite,
    mixed_axes,
    per_axis,
    spline_order,
)
from slabwise.image.transform.drift import frame_axis, shifted_frames
from slabwise.image.transform.interpolating import interpolated, sampled_meta
from slabwise.image.transform.matrices import Steps, along_axes, transformed
from slabwise.image.transform.sampled import Spline

_PREFILTERED_AS = {"nearest": "reflect", "grid-constant": "mirror"}


def spline_of(array: Expression, order: Any, mode: Any, cval: Any, prefilter: Any) -> Spline:
    """Checks SciPy's arguments for interpolating. The default order is 3, or 0 for labels."""
    check_mode(mode, cval)
    return Spline(spline_order(array, order, 3), mode, cval, bool(prefilter))


def _moved(array: Expression, node: Node, spline: Spline, meta: Meta | None = None) -> Array:
    """The values of `node`, on the grid of `array` or on that of `meta`."""
    meta = (meta or array.meta).without_acquired()
    if (channel := meta.find("c")) is not None and node.shape[channel] != array.shape[channel]:
        meta = meta.with_other_positions(channel)
    only_copies = spline.order == 0 and node.dtype == array.dtype
    return Array(Expression(node, sampled_meta(meta, only_copies)))


@explaining_keywords
def affine_transform(
    input: Any,
    matrix: Any,
    offset: Any = 0.0,
    output_shape: Any = None,
    output: Any = None,
    order: int | None = None,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Array:
    """`scipy.ndimage.affine_transform`, lazily: voxel `v` gets the input at `matrix @ v + offset`.

    `matrix` is for the spatial axes or for all. It may be a diagonal, or have the offset as its
    last column. `order` is by default 3, and 0 for labels and masks.

    >>> import slabwise as sw
    >>> sw.affine_transform([[1, 2, 3], [4, 5, 6]], [[1, 0], [1, 1]], order=0).compute()
    array([[1, 2, 3],
           [5, 6, 0]])
    """
    array = to_expression(input)
    spline, dtype = spline_of(array, order, mode, cval, prefilter), as_dtype(output, array.dtype)
    matrix, offset = finite("matrix", matrix), finite("offset", offset)
    axes = _axes_of(array, matrix, offset)
    rank, lengths = len(axes), _lengths(array, axes, output_shape)
    if matrix.ndim == 2 and matrix.shape[1] > rank:
        matrix, offset = matrix[:rank, :rank], matrix[:rank, rank]
    if offset.shape not in ((), (rank,)):
        raise ValueError(f"offset must be one number or {rank}, not of the shape {offset.shape}")
    offset = np.broadcast_to(offset, rank)
    reach = np.abs(matrix if matrix.ndim == 2 else np.diag(matrix)) @ lengths + np.abs(offset)
    finite("the coordinates that matrix and offset give", reach)
    if matrix.ndim == 1 and matrix.all():
        # SciPy divides here, and rounding decides whether a voxel on the border is inside.
        steps = dict(zip(axes, map(Steps, lengths, matrix, offset / matrix, [0] * rank)))
        return _moved(array, along_axes("transform", array.node, steps, spline, dtype), spline)
    full = np.column_stack([np.diag(matrix) if matrix.ndim == 1 else matrix, offset])
    node = transformed("transform", array.node, axes, full, lengths, spline, dtype)
    return _moved(array, node, spline)


def _axes_of(array: Expression, matrix: Floats, offset: Floats) -> Shape:
    """The axes for which a matrix is meant."""
    spatial, everything = array.meta.spatial_axes, tuple(range(array.ndim))
    fitting = [
        axes
        for axes in dict.fromkeys([spatial, everything])
        if (n := len(axes))
        and (
            matrix.shape in ((n,), (n, n), (n, n + 1))
            or (matrix.shape == (n + 1, n + 1) and (matrix[n] == np.eye(n + 1)[n]).all())
        )
    ]
    if not fitting:
        n = len(spatial) or array.ndim
        raise ValueError(
            f"matrix has the shape {matrix.shape}, and is to act on {n} axes; it must be ({n},), "
            f"({n}, {n}), ({n}, {n + 1}), or ({n + 1}, {n + 1}) with a last row of zeros and a 1"
        )
    if len(fitting) == 2 and offset.any():
        return everything
    if len(fitting) == 2 and (changes := matrix != np.eye(array.ndim)).any():
        (frames,) = set(everything) - set(spatial)
        if not (changes[frames].any() or changes[:, frames].any()):
            warn(
                f"the matrix is taken to be homogeneous, for the {len(spatial)} spatial axes. To "
                "say so, leave out its last row; for all axes, add the offsets as a column"
            )
    return mixed_axes(array) if fitting[0] == spatial else everything


def _lengths(array: Expression, axes: Shape, output_shape: Any) -> Shape:
    if output_shape is None:
        return tuple(array.shape[axis] for axis in axes)
    wanted = np.atleast_1d(output_shape)
    if wanted.dtype.kind not in "iu" or wanted.ndim > 1 or (wanted < 0).any():
        raise ValueError(f"output_shape must be whole numbers from 0 up, not {output_shape}")
    if len(wanted) == len(axes):
        return tuple(wanted.tolist())
    others = [axis for axis in range(array.ndim) if axis not in axes]
    if len(wanted) != array.ndim or any(wanted[axis] != array.shape[axis] for axis in others):
        raise ValueError(
            f"output_shape is {output_shape}, but the matrix acts on axes {axes} of {array.shape}"
        )
    return tuple(wanted[list(axes)].tolist())


@explaining_keywords
def rotate(
    input: Any,
    angle: float,
    axes: Any = None,
    reshape: bool = True,
    output: Any = None,
    order: int | None = None,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Array:
    """`scipy.ndimage.rotate`, lazily: by `angle` degrees about the centre, in voxels.

    `axes` are by default the first two spatial ones, as in SciPy; give `"yx"` to turn each slice
    of a volume. `reshape` widens the grid about its centre, until it holds the corners.

    >>> import slabwise as sw
    >>> sw.rotate([[1, 2, 3], [4, 5, 6]], 90).compute()
    array([[3, 6],
           [2, 5],
           [1, 4]])
    """
    from scipy.special import cosdg, sindg

    array = to_expression(input)
    spline, dtype = spline_of(array, order, mode, cval, prefilter), as_dtype(output, array.dtype)
    plane = tuple(sorted(mixed_axes(array)[:2] if axes is None else array.axis_numbers(axes)))
    if len(plane) != 2:
        raise ValueError(f"rotating needs two axes, not {len(plane)}; name them with axes=")
    if (degrees := finite("angle", angle)).ndim:
        raise TypeError(f"angle must be one number, not {angle!r}")
    # These are exact at multiples of 90 degrees, so that no corner falls outside.
    cos, sin = cosdg(degrees), sindg(degrees)
    turn, sizes = np.array([[cos, sin], [-sin, cos]]), np.array([array.shape[i] for i in plane])
    corners = turn @ np.transpose([*itertools.product(*((0, n) for n in sizes))])
    lengths = (np.ptp(corners, axis=1) + 0.5).astype(int) if reshape else sizes
    matrix = np.column_stack([turn, (sizes - 1) / 2 - turn @ ((lengths - 1) / 2)])
    node = transformed("rotate", array.node, plane, matrix, (*lengths.tolist(),), spline, dtype)
    corner = [(old - new) / 2 for old, new in zip(array.shape, node.shape)]
    return _moved(array, node, spline, array.meta.moved(corner))


@explaining_keywords
def shift(
    input: Any,
    shift: Any,
    output: Any = None,
    order: int | None = None,
    mode: str = "constant",
    cval: Any = 0.0,
    prefilter: bool = True,
) -> Array:
    """`scipy.ndimage.shift`, lazily: moves the content by `shift` voxels.

    `shift` is one number, one for each spatial axis or each axis, or a dict by axis. It may also
    have a row for each frame and a column for each spatial axis, as `find_shifts` gives them.

    >>> import slabwise as sw
    >>> sw.shift([1, 2, 3, 4], 1).compute()
    array([0, 1, 2, 3])
    """
    array = to_expression(input)
    spline, dtype = spline_of(array, order, mode, cval, prefilter), as_dtype(output, array.dtype)
    if np.ndim(shift) == 2:
        rows, (frames, axes) = finite("shift", shift), frame_axis(array)
        if rows.shape != (wanted := (array.shape[frames], len(axes))):
            raise ValueError(
                f"a shift for each frame and spatial axis has the shape {wanted}, not {rows.shape}"
            )
        return _moved(array, shifted_frames(array.node, frames, axes, rows, spline, dtype), spline)
    steps = {
        axis: Steps(array.shape[axis], 1, 0, -float(finite("shift", own)))
        for axis, own in per_axis(array, "shift", shift).items()
        if own or axis in array.meta.spatial_axes
    }
    return _moved(array, along_axes("shift", array.node, steps, spline, dtype), spline)


@explaining_keywords
def spline_filter1d(
    input: Any,
    order: int = 3,
    axis: Any = read.LAST_AXIS,
    output: Any = np.float64,
    mode: str = "mirror",
) -> Array:
    """`scipy.ndimage.spline_filter1d`, lazily: the spline's coefficients along one axis."""
    array = to_expression(input)
    return _prefiltered(
        array, order, (read.one_axis(array, axis),) if array.ndim else (), output, mode
    )


@explaining_keywords
def spline_filter(
    input: Any, order: int = 3, output: Any = np.float64, mode: str = "mirror"
) -> Array:
    """`scipy.ndimage.spline_filter`, lazily: coefficients for sampling with `prefilter=False`."""
    array = to_expression(input)
    return _prefiltered(array, order, mixed_axes(array), output, mode)


def _prefiltered(array: Expression, order: Any, axes: Shape, output: Any, mode: str) -> Array:
    if order is None:
        raise ValueError(f"order must be a whole number from 0 to {MAX_ORDER}, not None")
    spline = spline_of(array, order, _PREFILTERED_AS.get(mode, mode), 0, True)
    dtype = as_dtype(output, array.dtype)
    if array.dtype.kind == "c" and dtype.kind != "c":
        dtype = np.promote_types(dtype, np.complex64)
    exact = dtype if dtype.kind in "fc" else np.dtype(float)
    samplings = {
        axis: replace(spline.sampling(n, n, (1, 0, 0), exact), order=0, mode="")
        for axis in axes
        if spline.order > 1 and (n := array.shape[axis])
    }
    node = array.node
    if samplings:
        node = interpolated("spline_filter", node, samplings, exact, 0)
    node = elementwise.astype(from_node(node), dtype).node
    return Array(Expression(node, array.meta.with_new_values()))
