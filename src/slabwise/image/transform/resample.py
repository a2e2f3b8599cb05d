"""The public `resample`, which puts an array on another grid in world space."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array import elementwise
from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines import rearranging
from slabwise.array.routines.joining import constant
from slabwise.array.wrapping import from_node, to_expression
from slabwise.geometry.interpolation.sampling import EDGE_TOLERANCE
from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.space import STATED, Axis
from slabwise.graph.node import Values
from slabwise.image.arguments import can_hold, check_mode, per_axis, positive, spline_order
from slabwise.image.transform.interpolating import sampled_meta
from slabwise.image.transform.matrices import Steps, along_axes, transformed
from slabwise.image.transform.sampled import Spline
from slabwise.image.transform.voxel_maps import (
    SAME_AFFINE_MM,
    grid_axes,
    partner_axes,
    snapped,
    snapped_matrix,
    voxel_map,
)


@explaining_keywords
def resample(
    a: Any,
    *,
    spacing: Any = None,
    like: Any = None,
    order: int | None = None,
    mode: str = "nearest",
    cval: Any = 0,
    outside: Any = None,
) -> Array:
    """`a` on another grid in space, lazily: with exactly `spacing`, or on the grid of `like`.

    With `spacing` the grid has the same centre, and as nearly as can be the same extent. With
    `like`, voxels are placed by both affines, or if neither has one by spacing and origin; axes
    that are not space stay as they are in `a`. `order` is by default 1, and 0 for labels and masks.
    `mode` and `cval` say what lies outside `a`, as in `scipy.ndimage.affine_transform`. If
    `outside` is given, voxels whose centres lie beyond the outer edges of `a` get that instead.

    >>> import slabwise as sw
    >>> fine = sw.resample(sw.asarray([0.0, 4.0], spacing=2), spacing=1)
    >>> fine.compute(), fine.origin
    (array([0., 1., 3., 4.]), (-0.5,))
    """
    array = to_expression(a)
    order = spline_order(array, order, 1)
    check_mode(mode, cval)
    spline = Spline(order, mode, cval, tolerance=EDGE_TOLERANCE)
    if (spacing is None) == (like is None):
        raise ValueError("give exactly one of spacing and like")
    target = None
    if like is not None:
        array.meta.warn_of_mixing(array.meta.spatial_axes)
        array, target = _both_placed(a, like)

    def onto_grid(source: Expression, how: Spline) -> Expression:
        return _spaced(source, spacing, how) if target is None else _onto(source, target, how)

    result = onto_grid(array, spline)
    if outside is not None:
        value, axes = _held_by(array.dtype, outside), grid_axes(array.meta)
        moved = axes if target is not None else per_axis(array, "spacing", spacing)
        shape = tuple(n if axis in moved else 1 for axis, n in enumerate(array.shape))
        ones = Expression(constant(np.ones((), bool), shape), array.meta)
        covered = onto_grid(ones, Spline(0, "constant", 0, tolerance=0.5 + EDGE_TOLERANCE))
        chosen = elementwise.apply(
            "outside", _or_outside, [from_node(covered.node), from_node(result.node)], value=value
        )
        result = replace(result, node=chosen.node)
    return Array(replace(result, meta=sampled_meta(result.meta, order == 0)))


def _held_by(dtype: np.dtype[Any], outside: Any) -> Values:
    """`outside` as a value of `dtype`. It raises if that would change the number."""
    if np.ndim(outside) or np.asarray(outside).dtype.kind not in "biufc":
        raise TypeError(f"outside must be a number, not {outside!r}")
    if not can_hold(dtype, outside):
        raise ValueError(f"{dtype} cannot hold outside={outside}; convert the array with .astype()")
    return np.asarray(outside if dtype.kind == "c" else np.real(outside)).astype(dtype)


def _or_outside(is_covered: Values, values: Values, value: Values) -> Values:
    return np.where(is_covered, values, value)


def _spaced(array: Expression, spacing: Any, spline: Spline) -> Expression:
    """`array` on a grid with this spacing and the same centre."""
    meta, mappings = array.meta, {}
    for axis, value in per_axis(array, "spacing", spacing).items():
        step, size = positive("spacing", value), array.shape[axis]
        scale = step / abs(meta.axes[axis].spacing)
        length = max(round(size / scale), min(size, 1))
        start = (size - 1) / 2 - (length - 1) / 2 * scale
        near_scale, near_start = snapped(np.array([scale, start]), [length, 1])
        mappings[axis] = Steps(length, near_scale, 0, near_start)
        meta = meta.resampled(axis, scale, start, np.copysign(step, meta.axes[axis].spacing))
    return Expression(along_axes("resample", array.node, mappings, spline, array.dtype), meta)


def _both_placed(a: Any, like: Any) -> tuple[Expression, Expression]:
    """`a` and `like` as expressions, after guessing a place for one that states none.

    A mask from NumPy, for example, is stretched over the extent of a scan that has units. Otherwise
    it would lie in the scan's corner.
    """
    pair = [to_expression(a), to_expression(like)]
    grids = [[x.meta.axes[i] for i in x.meta.spatial_axes] for x in pair]
    shapes = [[x.shape[i] for i in x.meta.spatial_axes] for x in pair]
    if len(grids[0]) != len(grids[1]) or any(x.meta.affine is not None for x in pair):
        return pair[0], pair[1]
    for own, other, value, name in ((0, 1, a, "the array"), (1, 0, like, "`like`")):
        if any(axis.unit or axis.authority == STATED for axis in grids[own]):
            continue
        remedy = "give it a place with sw.asarray(x, like=...), or with spacing= and origin="
        has_unit = any(axis.unit for axis in grids[other])
        if has_unit and not any(axis.is_calibrated for axis in grids[own]):
            if shapes[0] != shapes[1]:
                warn(f"{name} has no spacing, so it is taken to cover the other's extent; {remedy}")
            pair[own] = _over(pair[own], grids[other], shapes[other])
        elif has_unit or (not isinstance(value, Array | Expression) and shapes[0] != shapes[1]):
            warn(f"{name} has no spacing, so its voxels are taken to be of size 1; {remedy}")
        else:
            continue
        break
    return pair[0], pair[1]


def _over(array: Expression, grid: list[Axis], lengths: list[int]) -> Expression:
    """The array, with its spatial axes stretched over a grid's extent."""
    meta, spatial = array.meta, array.meta.spatial_axes
    for axis, column in zip(spatial, partner_axes([meta.axes[i] for i in spatial], grid)):
        adopted = replace(grid[column], name=meta.axes[axis].name or grid[column].name)
        meta = replace(meta, axes=(*meta.axes[:axis], adopted, *meta.axes[axis + 1 :]))
        step = max(lengths[column], 1) / max(array.shape[axis], 1)
        meta = meta.resampled(axis, step, (step - 1) / 2)
    return replace(array, meta=meta)


def _onto(array: Expression, like: Expression, spline: Spline) -> Expression:
    """`array` on the grid of `like`."""
    mine, theirs = grid_axes(array.meta), grid_axes(like.meta)
    shape = tuple(like.shape[axis] for axis in theirs)
    matrix = voxel_map(array, like)
    if tuple(array.shape[axis] for axis in mine) == shape:
        _warn_of_placeholder(array, like.meta.affine)
    rank = len(matrix)
    # The spatial axes go last, and a plane becomes a volume of one slice.
    others = [axis for axis in range(array.ndim) if axis not in mine]
    source = rearranging.transpose(from_node(array.node), [*others, *mine])
    source = rearranging.expand_dims(source, tuple(range(array.ndim, len(others) + rank)))
    full = shape + (1,) * (rank - len(shape))
    last = tuple(range(len(others), source.ndim))
    matrix = snapped_matrix(matrix, full)
    moved = from_node(transformed("resample", source.node, last, matrix, full, spline, array.dtype))
    moved = rearranging.squeeze(moved, tuple(range(len(others) + len(shape), moved.ndim)))
    meta = array.meta.settled().without_place_attrs()
    axes = (*(meta.axes[i] for i in others), *(like.meta.axes[i] for i in theirs))
    if any(axis.is_chosen for axis in axes):
        # Otherwise `spatial=`, given for one of the arrays, would leave out the other's axes.
        grid = (replace(like.meta.axes[i], is_space=i in like.meta.spatial_axes) for i in theirs)
        axes = (*axes[: len(others)], *grid)
    meta = replace(meta, axes=axes, world_corner=like.meta.world_corner)
    meta = replace(meta, spare_steps=like.meta.spare_steps).without_acquired()
    result = Expression(moved.node, meta)
    places = (
        others
        if len(mine) == len(theirs)
        else [i if i < mine[0] else i + len(theirs) - len(mine) for i in others]
    )
    return rearranging.moveaxis(result, list(range(len(others))), places)


def _warn_of_placeholder(array: Expression, wanted: Floats | None) -> None:
    """Masks are often saved with `np.eye(4)` in place of their scan's affine."""
    own = array.meta.affine
    if own is None or wanted is None or np.allclose(own, wanted, 0, SAME_AFFINE_MM):
        return
    is_mask = array.dtype.kind in "biu" or array.meta.kind == "labels"
    if is_mask and np.array_equal(own, np.eye(4)):
        warn(
            "the array has the shape of `like`, and the identity as its affine, so resampling "
            "moves it; if it is on that grid already, use .with_meta(affine=like.affine) instead"
        )
