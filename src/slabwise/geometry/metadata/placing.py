"""Builds metadata from what image files say, and arranges it for the formats that fix an order."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.metadata.axis_names import SPACE
from slabwise.geometry.metadata.describe import FLOAT32_TOLERANCE, described, with_origin_of_affine
from slabwise.geometry.metadata.space import COUNTED, STATED, Axis, Meta
from slabwise.geometry.metadata.units import millimetres_in, unit_name

LPS_TO_RAS = np.diag([-1.0, -1.0, 1.0, 1.0])


def stated_axis(
    name: str | None, spacing: Any = None, unit: Any = None, origin: Any = None
) -> Axis:
    """An axis from a file's fields. Files say 0, NaN or nothing for a step that is not known."""
    step, start = _finite(spacing), _finite(origin)
    if not step:
        return Axis(name, origin=start, authority=STATED if start else COUNTED)
    return Axis(name, step, start, unit_name(unit), authority=STATED)


def _finite(value: Any) -> float:
    try:
        return float(value) if math.isfinite(float(value)) else 0.0
    except (TypeError, ValueError):
        return 0.0


def placed(meta: Meta, affine: NDArray[np.float64]) -> Meta:
    """`meta` with an affine, and with the spacing and the origin that follow from it.

    An affine that is not finite or not invertible places nothing.
    """
    if not np.isfinite(affine).all() or np.linalg.matrix_rank(affine[:3, :3]) < 3:
        return meta
    meta = described(meta, (1,) * len(meta.axes), affine=affine)
    axes = []
    for axis in meta.axes:
        if axis.world_step:
            spacing = math.hypot(*axis.world_step) / (millimetres_in(axis.unit) or 1)
            if math.isclose(spacing, axis.spacing, rel_tol=FLOAT32_TOLERANCE):
                spacing = axis.spacing
            axis = replace(axis, spacing=spacing, authority=STATED)
        axes.append(axis)
    return with_origin_of_affine(replace(meta, axes=tuple(axes)))


def affine_of(steps: Sequence[Any], corner: Any) -> NDArray[np.float64]:
    """The 4x4 matrix of two or three steps. A plane gets a third of length 1, along its normal."""
    columns = [np.pad(np.asarray(v, float), (0, 3 - len(v))) for v in (*steps, corner)]
    if len(steps) == 2:
        # Steps come slowest first, so this makes x, y and the normal right-handed.
        normal = np.cross(columns[1], columns[0])
        columns.insert(2, normal / (np.linalg.norm(normal) or 1))
    return np.vstack([np.transpose(columns), [0, 0, 0, 1]])


def roles_of(meta: Meta, usual: str) -> list[str]:
    """A letter of "tczyx" for each axis, or ValueError if there are not enough of them.

    Axes with other names or none take the letters of `usual` that are left, in its order. One that
    is not space takes "t" or "c" if it can. Where it cannot, the writer must say so in the record.
    """
    named = {meta.find(letter): letter for letter in "tczyx"}
    roles = [named.get(i, "") for i in range(len(meta.axes))]
    for i in (i for i, role in enumerate(roles) if not role and i not in meta.spatial_axes):
        suited = "ct" if meta.axes[i].is_colour else "tc"
        roles[i] = next((letter for letter in suited if letter not in roles), "")
    free = [letter for letter in usual if letter not in roles]
    if roles.count("") > len(free):
        raise ValueError(f"it has only the axes t, c, z, y and x, and not {len(roles)}")
    return [role or free.pop(0) for role in roles]


def image_roles(meta: Meta) -> list[str]:
    """`roles_of`, taking unnamed axes as yx, zyx, tzyx or tczyx. Empty if there are too many."""
    if len(meta.axes) > 5:
        return []
    guessed = roles_of(meta, "yxztc")
    return roles_of(meta, "".join(role for role in "tczyx" if role in guessed))


def in_roles(meta: Meta, roles: Sequence[str]) -> Meta:
    """With each axis named by its role in a file. One that was not space does not become so."""
    spatial, axes = meta.spatial_axes, []
    for i, (axis, role) in enumerate(zip(meta.axes, roles)):
        is_left_out = role in SPACE and i not in spatial
        axes.append(replace(axis, name=role, is_space=False if is_left_out else axis.is_space))
    return replace(meta, axes=tuple(axes))
