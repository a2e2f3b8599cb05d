"""A mask or a label image with a ball round each point."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines import joining, rearranging
from slabwise.array.routines.indexing import getitem
from slabwise.array.wrapping import from_node, to_expression
from slabwise.formats.wrapped import library_of
from slabwise.geometry.indices import IntArray
from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.describe import described
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.metadata.units import conversion
from slabwise.image.objects.ball_node import Balls
from slabwise.image.objects.point_places import (
    ANATOMICAL_COORDS,
    as_table,
    grid_for,
    numbers_in,
    places_in_array,
    places_in_table,
    warn_of_unused_columns,
)
from slabwise.tables.columns import unit_of
from slabwise.tables.ids import column_of, label_ids
from slabwise.tables.stated import CENTROID_UNIT, COORDINATE_SYSTEM

_MISSED_SHARE = 0.25
"""More balls than this outside the image point to a mistake."""
_RIGHT_ANGLE_TOLERANCE = 1e-4
_DECIMALS = 6


@explaining_keywords
def balls(
    points: Any,
    shape: Any = None,
    radius: Any = 5,
    *,
    like: Any = None,
    frame: int | None = None,
    ids: Any = None,
    id_offset: int = 0,
    spacing: Any = None,
    coords: str = "voxel",
    columns: Mapping[str, str | None] | None = None,
) -> Array:
    """A lazy mask that is true where a voxel's centre is within `radius` of a point, or just on it.

    `points` is an (n, ndim) array in axis order, a DataFrame or a table's path; `columns` is as in
    `read_points`. They are in voxels; with `coords="world"` in physical units along the axes; or
    with `coords="ras"` or `"lps"` in the millimetres of `like`'s affine. The grid is `shape`, or
    that of `like` without its channels. A table with several frames needs `frame`, or a time axis.
    No ball spans an axis that is not space: a table needs a column for each, such as `well`.
    `radius` is a number, one per spatial axis, a column or a column's name. It is in voxels, unless
    there is a `spacing` or the points are not.

    With `ids`, True for the row's number from 1 or a column's name, the result is a label image in
    which the nearest centre wins, and then the earlier row. `id_offset` is added to each.

    >>> import slabwise as sw
    >>> sw.balls([[1, 1], [1, 3]], (3, 5), radius=1, ids=True).compute()
    array([[0, 1, 0, 2, 0],
           [1, 1, 1, 2, 2],
           [0, 1, 0, 2, 0]], dtype=int32)
    """
    if coords not in ("voxel", "world", *ANATOMICAL_COORDS):
        raise ValueError(f"coords must be 'voxel', 'world', 'ras' or 'lps', not {coords!r}")
    if len(getattr(shape, "shape", ())) > 1:
        raise TypeError("shape must be lengths; to draw on an image's grid, pass it as like=")
    if isinstance(like, tuple):
        raise TypeError(f"like must be an image; pass {like} as shape=")
    table = as_table(points, columns, like)
    if isinstance(points, str | os.PathLike):
        coords = coords_of_file(table, coords)
    shape, meta = grid_for(shape, like, table, frame)
    if spacing is not None:
        meta = described(meta, shape, spacing=spacing)
    spatial = list(meta.spatial_axes)
    if not 1 <= len(spatial) <= 3:
        raise ValueError(
            f"balls have 1 to 3 spatial axes, and the shape {shape} has {len(spatial)}"
        )
    meta.warn_of_mixing(spatial)
    others = [axis for axis in range(len(shape)) if axis not in spatial]
    lengths = [shape[axis] for axis in others]
    if table is None:
        places, is_wanted = places_in_array(points, shape, others, frame), None
    else:
        places, is_wanted = places_in_table(table, shape, meta, frame, coords)
        warn_of_unused_columns(table, meta, columns or {})
        _warn_of_other_system(table, coords)
    centres, frames = places[:, spatial], _frames(places[:, others], lengths, is_wanted)
    if others and np.shape(radius) == (len(shape),) and len(shape) != len(centres):
        radius = _along_space(radius, spatial, others)
    radii = _radii(radius, table, len(spatial), len(centres))
    is_mask = ids is None or ids is False
    numbers = None if is_mask else label_ids(ids, id_offset, table, len(centres))
    axes, ones = [meta.axes[i] for i in spatial], np.ones(len(spatial))
    steps = np.array([axis.spacing for axis in axes])
    # Distances are in the last axis's unit.
    factors = np.array([conversion(axis.unit, axes[-1].unit) or 1.0 for axis in axes])
    if unit := isinstance(radius, str) and unit_of(radius):
        if spacing is None and coords == "voxel":
            raise ValueError(f"the radius {radius!r} is not in voxels; give a spacing")
        into = "mm" if coords in ANATOMICAL_COORDS else axes[-1].unit
        radii = radii * (conversion(unit, into) or 1.0)
    grid = ones, 0 * ones, np.abs(steps) * factors if spacing is not None else ones
    if coords == "world":
        if spacing is None and not any(axis.has_spacing for axis in axes):
            raise ValueError(
                f"{spelled('coords', 'world')} needs a spacing, or {spelled('like')} that has one"
            )
        grid = steps, np.array([axis.origin for axis in axes]), factors
        _warn_if_turned(meta, points, table)
    if coords in ANATOMICAL_COORDS:
        order = range(3) if table is None else np.argsort([str(a.usual_name) for a in axes])
        centres, steps = _from_anatomical(centres, order, meta, coords)
        grid = ones, 0 * ones, steps
    # The node always has frames and three spatial axes.
    absent = 3 - len(spatial)
    node = Balls(
        (math.prod(lengths), *[1] * absent, *(shape[i] for i in spatial)),
        frames,
        np.pad(centres, [(0, 0), (absent, 0)]),
        np.pad(radii, [(0, 0), (absent, 0)], "edge") if len(radii) else np.ones((1, 3)),
        numbers,
        tuple(np.r_[[usual] * absent, values] for usual, values in zip((1.0, 0.0, 1.0), grid)),
    )
    wanted = len(centres) if is_wanted is None else int(is_wanted.sum())
    # A part of an image keeps its place in space, and so rightly misses most points.
    if (missed := wanted - node.count) > wanted * _MISSED_SHARE and (
        coords == "voxel" or not node.count
    ):
        names = f" with the axes {meta.names}" if meta.names else ""
        is_moved = coords == "world" and any(axis.origin for axis in axes)
        remedy = ". If the points count from the first voxel, use like.with_meta(origin=0)"
        warn(
            f"{missed:,} of {wanted:,} balls lie outside the shape {shape}{names}; check the "
            f"order of the axes and the units{remedy if is_moved else ''}"
        )
    drawn = _split_frames(getitem(from_node(node), (slice(None), *[0] * absent)), lengths)
    drawn = rearranging.moveaxis(drawn, list(range(len(others))), others)
    return Array(Expression(drawn.node, replace(meta, kind="image" if is_mask else "labels")))


def coords_of_file(table: Any, coords: str) -> str:
    """Between RAS and LPS the file decides. In a DataFrame the user may have changed the signs."""
    system = table.attrs.get(COORDINATE_SYSTEM)
    return str(system).lower() if system and coords in ANATOMICAL_COORDS else coords


def _warn_of_other_system(table: Any, coords: str) -> None:
    if (system := table.attrs.get(COORDINATE_SYSTEM)) and str(system).lower() != coords:
        warn(
            f"the table states {system} coordinates, but they are drawn with "
            f"{spelled('coords', coords)}; pass {spelled('coords', str(system).lower())} and "
            f"{spelled('like')} that has an affine"
        )


def _frames(positions: Floats, lengths: Sequence[int], is_wanted: Any) -> IntArray:
    """Counts all axes that are not space as one. A point that is in no frame gets -1."""
    is_inside = ((positions >= 0) & (positions < np.array(lengths))).all(axis=1)
    if is_wanted is not None:
        is_inside &= is_wanted
    strides = np.array([math.prod(lengths[i + 1 :]) for i in range(len(lengths))], np.int64)
    frames = np.full(len(positions), -1, np.int64)
    frames[is_inside] = positions[is_inside].astype(np.int64) @ strides
    return frames


def _split_frames(drawn: Expression, lengths: Sequence[int]) -> Expression:
    """Turns the first axis into axes of these lengths, which undoes the counting of `_frames`."""
    if len(lengths) < 2:
        return drawn if lengths else getitem(drawn, 0)
    if 0 in lengths:
        return to_expression(np.zeros((*lengths, *drawn.shape[1:]), drawn.dtype))
    step = math.prod(lengths[1:])
    parts = (getitem(drawn, slice(i * step, (i + 1) * step)) for i in range(lengths[0]))
    return joining.stack([_split_frames(part, lengths[1:]) for part in parts])


def _warn_if_turned(meta: Meta, points: Any, table: Any) -> None:
    """`measure` marks its tables, whose centroids do go along the axes.

    A table that states RAS or LPS has had its own warning.
    """
    if (affine := meta.affine) is None or "axes" in getattr(points, "attrs", ()):
        return
    if table is not None and (CENTROID_UNIT in table or COORDINATE_SYSTEM in table.attrs):
        return
    steps = np.diag([*(meta.axes[axis].spacing for axis in meta.spatial_axes), 1, 1][:3])
    if not np.allclose(np.sign(affine[:3, :3].round(_DECIMALS)), np.sign(steps)):
        warn(
            f"{spelled('coords', 'world')} goes along the array's axes, and this image's affine "
            f"turns or flips those; for a scanner's coordinates, pass {spelled('coords', 'ras')}"
        )


def _from_anatomical(centres: Floats, order: Any, meta: Meta, coords: str) -> tuple[Floats, Floats]:
    """The centres in voxels, and the voxel's size. Columns `order` are the scanner's x, y, z."""
    if (affine := meta.affine) is None or centres.shape[1] != 3:
        raise ValueError(
            f"{spelled('coords', coords)} needs {spelled('like')} with three spatial axes and an "
            "affine"
        )
    steps = np.linalg.norm(affine[:3, :3], axis=0)
    directions = affine[:3, :3] / steps
    if not np.allclose(directions.T @ directions, np.eye(3), 0, _RIGHT_ANGLE_TOLERANCE):
        raise ValueError(
            "the axes of `like` are not at right angles, so no ball would be round; use "
            "sw.resample to put it on a grid whose axes are"
        )
    ras = centres[:, order] * ((-1, -1, 1) if coords == "lps" else 1)
    voxels = np.linalg.solve(affine[:3, :3], (ras - affine[:3, 3]).T).T
    return np.asarray(voxels, np.float64), steps


def _along_space(radius: Any, spatial: list[int], others: list[int]) -> Floats:
    """Of a radius for every axis, which must not reach the next frame or well."""
    radii = np.array(radius, float)
    if (radii[others] >= 1).any():
        raise ValueError(
            f"the radius {radius!r} reaches along axes that are not space; give only "
            f"{len(spatial)} numbers, or name the axes of `like` with .with_meta(spatial=...)"
        )
    return radii[spatial]


def _radii(radius: Any, table: Any, rank: int, count: int) -> Floats:
    """A row for all balls, or one for each."""
    if isinstance(radius, str):
        radii = numbers_in(column_of(table, radius, "radius"))[:, None]
    elif np.shape(radius) == (count,) and (count != rank or library_of(radius) == "pandas"):
        radii = np.array(radius, float)[:, None]
    elif np.shape(radius) not in ((), (rank,)):
        raise ValueError(
            f"radius must be a number, {rank} of them, one for each point or a column's name, "
            f"not {radius!r}"
        )
    else:
        radii = np.array(radius, float).reshape(1, -1)
    # A radius of 0 on only some axes would divide 0 by 0.
    if (
        bad := ~np.isfinite(radii) | (radii < 0) | ((radii == 0) & radii.any(axis=1, keepdims=True))
    ).any():
        raise ValueError(f"a radius must be positive and finite, not {radii[bad][0]:g}")
    return np.broadcast_to(radii, (len(radii), rank))
