"""Resampling and reorienting, in world space."""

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
from slabwise.geometry.metadata.anatomy import nearest_columns
from slabwise.geometry.metadata.placing import placed
from slabwise.geometry.metadata.space import STATED, Axis, Meta
from slabwise.geometry.metadata.units import conversion
from slabwise.geometry.regions import Shape
from slabwise.graph.node import Values
from slabwise.image.arguments import can_hold, check_mode, per_axis, positive, spline_order
from slabwise.image.transform.interpolating import sampled_meta
from slabwise.image.transform.matrices import Steps, along_axes, transformed
from slabwise.image.transform.sampled import Spline

_SNAP = 1e-5
"""A grid that strays less than this from whole voxels, over a whole axis, is put on them.

Affines are often stored in single precision, and would otherwise blur an exact copy.
"""
_SAME_AFFINE_MM = 1e-5
_DIRECTIONS = {"R": (0, 1), "L": (0, -1), "A": (1, 1), "P": (1, -1), "S": (2, 1), "I": (2, -1)}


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
        near_scale, near_start = _snapped(np.array([scale, start]), [length, 1])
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
    for axis, column in zip(spatial, _partners([meta.axes[i] for i in spatial], grid)):
        adopted = replace(grid[column], name=meta.axes[axis].name or grid[column].name)
        meta = replace(meta, axes=(*meta.axes[:axis], adopted, *meta.axes[axis + 1 :]))
        step = max(lengths[column], 1) / max(array.shape[axis], 1)
        meta = meta.resampled(axis, step, (step - 1) / 2)
    return replace(array, meta=meta)


def _snapped(values: Floats, reach: Any) -> Floats:
    """Rounds the values that are so near to whole numbers that the difference cannot matter."""
    return np.where(np.abs(values - np.rint(values)) * reach < _SNAP, np.rint(values), values) + 0.0


def grid_axes(meta: Meta) -> tuple[int, ...]:
    """The axes to resample: all those of the affine, or without one the spatial axes."""
    return meta.spatial_axes if meta.world_corner is None else meta.affine_axes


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
    if own is None or wanted is None or np.allclose(own, wanted, 0, _SAME_AFFINE_MM):
        return
    is_mask = array.dtype.kind in "biu" or array.meta.kind == "labels"
    if is_mask and np.array_equal(own, np.eye(4)):
        warn(
            "the array has the shape of `like`, and the identity as its affine, so resampling "
            "moves it; if it is on that grid already, use .with_meta(affine=like.affine) instead"
        )


def snapped_matrix(matrix: Floats, shape: Shape) -> Floats:
    """Makes nearly whole entries whole, in a matrix that maps the voxels of `shape`."""
    return _snapped(matrix, [*np.maximum(np.subtract(shape, 1), 1), 1])


def voxel_map(array: Expression, like: Expression, trusts_origins: bool = False) -> Floats:
    """The matrix from spatial voxels of `like` to those of `array`, with the shift last."""
    mine, theirs = ([x.meta.axes[i] for i in grid_axes(x.meta)] for x in (array, like))
    source, target = array.meta.affine, like.meta.affine
    if (source is None) != (target is None):
        raise ValueError(
            f"only {'`like`' if source is None else 'the array'} has an affine; give one to "
            f"{'the array' if source is None else '`like`'} too, or drop it with "
            ".with_meta(affine=None) to go by spacing and origin"
        )
    if source is not None and target is not None:
        if max(len(mine), len(theirs)) > 3:
            raise ValueError("an affine places three spatial axes; name the others 't' or 'c'")
        if not np.isfinite(np.linalg.cond(source)):
            raise ValueError(f"the array's affine cannot be inverted:\n{source}")
        is_same = np.allclose(source, target, 0, _SAME_AFFINE_MM)
        return np.eye(4)[:3] if is_same else np.asarray(np.linalg.solve(source, target)[:3], float)
    if len(mine) != len(theirs):
        raise ValueError(f"the array has {len(mine)} spatial axes, and `like` has {len(theirs)}")
    matrix = np.zeros((len(mine), len(mine) + 1))
    for row, (axis, column) in enumerate(zip(mine, _partners(mine, theirs))):
        other, factor = theirs[column], unit_factor(axis, theirs[column])
        matrix[row, column] = other.spacing * factor / axis.spacing
        matrix[row, -1] = (other.origin * factor - axis.origin) / axis.spacing
    is_one_unplaced = any(axis.origin for axis in mine) != any(axis.origin for axis in theirs)
    if is_one_unplaced and not trusts_origins:
        shapes = ([x.shape[i] for i in grid_axes(x.meta)] for x in (array, like))
        if not _origins_count(matrix, next(shapes), next(shapes), mine, theirs):
            matrix[:, -1] = 0
    return matrix


def _origins_count(
    matrix: Floats, shape: list[int], like_shape: list[int], mine: list[Axis], theirs: list[Axis]
) -> bool:
    """Whether to trust the origins if one of them is 0, which may mean that it is unknown."""
    steps, shift = matrix[:, :-1], matrix[:, -1]
    extents = steps @ like_shape
    has_same_extent = bool((abs(extents - shape) <= np.maximum(abs(steps).sum(1), 1)).all())
    is_on_stage = any(axis.is_on_stage for axis in (*mine, *theirs))
    first, last = np.sort([shift, shift + extents], axis=0)
    is_apart = bool(((first > shape) | (last < 0)).any())
    is_one_field = has_same_extent and is_on_stage and is_apart
    if [has_same_extent, is_on_stage, is_apart].count(True) > 1:
        guess = "taken to show the same field" if is_one_field else "placed by their origins"
        warn(
            f"the array and `like` are {guess}, though one has the origin 0, which may mean that "
            "it states none; if they do coincide, give both the same with .with_meta(origin=...)"
        )
    return not is_one_field


def _partners(mine: list[Axis], theirs: list[Axis]) -> list[int]:
    """For each of `mine`, its position in `theirs`: by name if the names agree, else by order."""
    names = [axis.usual_name for axis in theirs]
    if all(names) and len(set(names)) == len(names) and set(names) == {a.usual_name for a in mine}:
        return [names.index(axis.usual_name) for axis in mine]
    return list(range(len(mine)))


def unit_factor(axis: Axis, other: Axis) -> float:
    """What turns a length in the unit of `other` into one in that of `axis`."""
    if axis.unit == other.unit or not (axis.unit and other.unit):
        return 1.0
    if (factor := conversion(other.unit, axis.unit)) is None:
        raise ValueError(f"cannot convert from {other.unit!r} to {axis.unit!r}")
    return factor


@explaining_keywords
def reorient(a: Any, to: str = "RAS") -> Array:
    """Flips and transposes the spatial axes, so that they point as nearly as can be towards `to`.

    Its letters are the directions of the first, second and third axis: right or left, anterior or
    posterior, superior or inferior. No value is interpolated, and each keeps its place in space.

    >>> import numpy as np, slabwise as sw
    >>> lps = sw.asarray(np.arange(8).reshape(2, 2, 2)).with_meta(affine=np.diag([-1, -1, 1, 1]))
    >>> sw.reorient(lps)[..., 0].compute()
    array([[6, 4],
           [2, 0]])
    """
    array = to_expression(a)
    wanted = [_DIRECTIONS.get(letter, (-1, 0)) for letter in str(to).upper()]
    if sorted(world for world, _ in wanted) != [0, 1, 2]:
        raise ValueError(f"to must have one each of R or L, A or P, and S or I, not {to!r}")
    spatial, affine = list(array.meta.affine_axes), array.meta.affine
    if affine is None or len(spatial) != 3:
        raise ValueError(
            "reorienting needs three spatial axes and an affine; use .with_meta(affine=...)"
        )
    nearest, order, flipped = nearest_columns(affine), list(range(array.ndim)), []
    for place, (world, sign) in zip(spatial, wanted):
        order[place] = spatial[nearest[world]]
        if sign * affine[world, nearest[world]] < 0:
            flipped.append(place)
    result = rearranging.flip(rearranging.transpose(array, order), tuple(flipped))
    meta = result.meta
    for axis in (axis for axis in flipped if result.shape[axis] == 1):
        # Flipping a single slice changes no value, and so would not turn its direction either.
        meta = meta.resampled(axis, -1, 0)
    return Array(replace(result, meta=_renamed(meta, [world for world, _ in wanted])))


def _renamed(meta: Meta, worlds: list[int]) -> Meta:
    """Names the spatial axes for their new order, since writers transpose arrays by name."""
    spatial, axes, affine = list(meta.affine_axes), list(meta.axes), meta.affine
    assert affine is not None
    has_names = {axes[i].usual_name for i in spatial} == set("xyz")
    for i, name in zip(spatial, "zyx" if worlds == [2, 1, 0] else "xyz"):
        name_now = name if has_names else axes[i].name
        axes[i] = replace(axes[i], name=name_now, spacing=abs(axes[i].spacing), authority=STATED)
    return placed(replace(meta, axes=tuple(axes)), affine)
