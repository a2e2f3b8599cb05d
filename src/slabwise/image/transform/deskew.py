"""Puts a stage-scanned light-sheet stack on an upright grid."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.wrapping import to_expression
from slabwise.geometry.interpolation.sampling import EDGE_TOLERANCE
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.space import STATED
from slabwise.image.arguments import finite, mixed_axes, spline_order
from slabwise.image.transform.interpolating import sampled_meta
from slabwise.image.transform.matrices import transformed
from slabwise.image.transform.sampled import Spline
from slabwise.image.transform.voxel_maps import unit_factor


@explaining_keywords
def deskew(a: Any, angle: float, *, along: str = "y", order: int | None = None) -> Array:
    """A stack whose planes slant by `angle` degrees against the scan, on an upright grid, lazily.

    The spacing along z is the stage's step, and the stage moves `along` "y" or "x". The result is
    the bounding box of all voxels, and is 0 outside them. `order` is by default 1, and 0 for labels
    and masks. For the opposite direction of the scan, give 180 - `angle`. From the origin::

        y = k dz + j dy cos(angle)          z  0 1 2 3          k counts the planes,
        z =      - j dy sin(angle)          |   \\ \\ \\ \\         and j the rows in each
        x = i dx                            +------ y

    >>> import numpy as np, slabwise as sw
    >>> upright = sw.deskew(sw.asarray(np.ones((50, 21, 8)), spacing=(0.4, 0.2, 0.2)), 30)
    >>> upright.shape, upright.spacing
    ((11, 117, 8), (0.2, 0.2, 0.2))
    """
    from scipy.special import cosdg, sindg

    array = to_expression(a)
    spline = Spline(spline_order(array, order, 1), "constant", 0, tolerance=EDGE_TOLERANCE)
    axes = _scan_and_sheet(array, along)
    if (degrees := finite("angle", angle)).ndim or not 0 < degrees < 180:
        raise ValueError(f"angle must be between 0 and 180 degrees, not {angle!r}")
    if degrees < np.pi:
        warn(f"angle is in degrees, and {angle!r} is very flat; convert radians with np.degrees")
    scan, sheet = (array.meta.axes[axis] for axis in axes)
    if not (scan.has_spacing and sheet.has_spacing):
        raise ValueError(
            "deskewing needs the stage's step and the pixel's size, as the spacing along z and "
            f"{along}; give them with {spelled('spacing flag')}"
        )
    if 1 in (sizes := [array.shape[axis] for axis in axes]):
        raise ValueError(f"deskewing needs at least two planes of two rows, and not {sizes}")
    factor, step = unit_factor(sheet, scan), abs(sheet.spacing)
    # From a distance along the scan and one within the sheet, to z and y.
    turn = np.array([[0, -sindg(degrees)], [1, cosdg(degrees)]])
    to_upright = turn * [scan.spacing * factor, sheet.spacing]
    lasts = np.maximum([array.shape[axis] - 1 for axis in axes], 0)
    corner, extent = np.minimum(to_upright * lasts, 0).sum(axis=1), np.abs(to_upright) @ lasts
    lengths = np.ceil(finite("the deskewed shape", extent / step) - EDGE_TOLERANCE).astype(int) + 1
    matrix = np.linalg.solve(to_upright, np.column_stack([step * np.eye(2), corner]))
    # A crop's origin has moved along the slanting axes, and a stated origin is upright.
    cropped = np.array([scan.cropped * factor, sheet.cropped])
    origin = np.array([scan.origin * factor, sheet.origin]) - cropped + turn @ cropped + corner
    shares = matrix / np.maximum(lasts, EDGE_TOLERANCE)[:, None]
    meta = array.meta.without_affine().without_place_attrs()
    new = list(meta.axes)
    for i, axis in enumerate(axes):
        acquired = tuple((float(row[2]) if i == 0 else 0.0, float(row[i])) for row in shares)
        placed: dict[str, Any] = {
            "spacing": step,
            "origin": float(origin[i]),
            "unit": sheet.unit or scan.unit,
        }
        new[axis] = replace(new[axis], **placed, authority=STATED, cropped=0, acquired=acquired)
    if axes[0] > axes[1]:
        axes, matrix, lengths = axes[::-1], matrix[::-1, [1, 0, 2]], lengths[::-1]
    node = transformed(
        "deskew", array.node, axes, matrix, (*lengths.tolist(),), spline, array.dtype
    )
    return Array(Expression(node, sampled_meta(replace(meta, axes=tuple(new)), spline.order == 0)))


def _scan_and_sheet(array: Expression, along: str) -> tuple[int, int]:
    """The axis of the planes, and the one within them that slants."""
    if along not in ("y", "x"):
        raise ValueError(f'along must be "y" or "x", not {along!r}')
    if len(spatial := mixed_axes(array)) != 3:
        raise ValueError(
            f"deskewing needs three spatial axes, and the shape {array.shape} has {len(spatial)}; "
            f"name the axes with {spelled('axes')}"
        )
    names = [array.meta.usual_names[axis] for axis in spatial]
    unused = (name for name in "zyx" if name not in names)
    by_name = {
        name if name in ("z", "y", "x") else next(unused): i for name, i in zip(names, spatial)
    }
    return by_name["z"], by_name[along]
