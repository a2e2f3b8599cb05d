"""Finds where the voxels of one array lie on the grid of another, from the metadata of both."""

from __future__ import annotations

from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.metadata.units import conversion
from slabwise.geometry.regions import Shape

_SNAP = 1e-5
"""A grid that strays less than this from whole voxels, over a whole axis, is put on them.

Affines are often stored in single precision, and would otherwise blur an exact copy.
"""
SAME_AFFINE_MM = 1e-5


def snapped(values: Floats, reach: Any) -> Floats:
    """Rounds the values that are so near to whole numbers that the difference cannot matter."""
    return np.where(np.abs(values - np.rint(values)) * reach < _SNAP, np.rint(values), values) + 0.0


def grid_axes(meta: Meta) -> tuple[int, ...]:
    """The axes to resample: all those of the affine, or without one the spatial axes."""
    return meta.spatial_axes if meta.world_corner is None else meta.affine_axes


def snapped_matrix(matrix: Floats, shape: Shape) -> Floats:
    """Makes nearly whole entries whole, in a matrix that maps the voxels of `shape`."""
    return snapped(matrix, [*np.maximum(np.subtract(shape, 1), 1), 1])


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
        is_same = np.allclose(source, target, 0, SAME_AFFINE_MM)
        return np.eye(4)[:3] if is_same else np.asarray(np.linalg.solve(source, target)[:3], float)
    if len(mine) != len(theirs):
        raise ValueError(f"the array has {len(mine)} spatial axes, and `like` has {len(theirs)}")
    matrix = np.zeros((len(mine), len(mine) + 1))
    for row, (axis, column) in enumerate(zip(mine, partner_axes(mine, theirs))):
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


def partner_axes(mine: list[Axis], theirs: list[Axis]) -> list[int]:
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
