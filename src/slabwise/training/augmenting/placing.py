"""Draws where each voxel of a patch lies in its subject."""

from __future__ import annotations

import itertools
import math
from typing import Any, NamedTuple

import numpy as np

from slabwise.geometry.interpolation.splines import Floats, spline_weights
from slabwise.geometry.metadata.anatomy import DIRECTIONS, nearest_columns
from slabwise.geometry.metadata.axis_names import usual_name
from slabwise.geometry.regions import Shape
from slabwise.graph.node import Values
from slabwise.training.augmenting.recipe import Augment, Range
from slabwise.training.images import Image

_ELASTIC_CELLS = 4
_THIN = 3
_OBLONG = 1.5
_INWARDS = 1e-9
"""Keeps rounding from putting a drawn voxel on the subject's border outside."""


class Placement(NamedTuple):
    """Voxel `v` of a patch lies at `matrix @ (*v, 1)`, plus its displacement if there are any."""

    matrix: Floats
    displacements: Values | None
    """For each axis, and each voxel of the patch with its margin."""
    still: Shape
    """The axes along which the patch is not changed: thin ones, and those that are `apart`."""
    apart: Shape
    """The axes that are not space, such as one that counts wells."""

    @property
    def only_mirrors(self) -> bool:
        steps, offsets = self.matrix[:-1, :-1], self.matrix[:-1, -1]
        is_upright = (np.abs(steps) == np.eye(len(steps))).all() and not (offsets % 1).any()
        return bool(is_upright) and self.displacements is None


def _axis_named(image: Image, name: Any, role: str) -> int | None:
    """Axes without names are z, y and x. "LR", "AP" and "SI" are directions in the patient.

    The direction across a single slice has no axis.
    """
    usual = [None] * len(image.shape) + ["z", "y", "x"]
    names = image.names if any(image.names) else usual[-len(image.shape) :]
    if isinstance(name, int | np.integer) and -len(names) <= name < len(names):
        return int(name) % len(names)
    if usual_name(str(name)) in names:
        return names.index(usual_name(str(name)))
    is_direction = str(name).lower() in DIRECTIONS
    if is_direction and (affine := image.affine()) is not None:
        axis = nearest_columns(affine)[DIRECTIONS[name.lower()]]
        return axis if axis < len(names) else None
    raise ValueError(
        f"subject {image.number}: {role} names the axis {name!r}, and {image} has {names}"
        + ('; "LR", "AP" and "SI" need an affine' if is_direction else "")
    )


def _mirrored_axes(mirror: Any, image: Image, apart: Shape) -> list[int]:
    if isinstance(mirror, str):
        is_one = mirror.lower() in DIRECTIONS or usual_name(mirror) in image.names
        parts = mirror.replace(" ", "").split(",")
        mirror = parts if is_one or len(parts) > 1 else [*mirror]
    if isinstance(mirror, list | tuple):
        named = {_axis_named(image, name, "mirror") for name in mirror}
        return sorted(axis for axis in named if axis is not None)
    return [axis for axis in range(len(image.shape)) if mirror and axis not in apart]


def _turns(
    recipe: Augment, image: Image, size: Shape, still: Shape, apart: Shape
) -> dict[Shape, Range]:
    """The range of angles for each plane, which is a pair of axes."""
    moving = [axis for axis in range(len(size)) if axis not in still]
    planes, lengths = list(itertools.combinations(moving, 2)), [size[axis] for axis in moving]
    if recipe._suits_patch and len(moving) == 2:
        is_oblong = math.prod(size) == math.prod(lengths) and max(lengths) > _OBLONG * min(lengths)
        return {planes[0]: (-15, 15) if is_oblong else (-180, 180)}
    if None in recipe._angles:
        return dict.fromkeys(planes, recipe._angles[None])
    found: dict[Shape, Range] = {}
    for name, angles in recipe._angles.items():
        is_normal = (
            len(size) - len(apart) == 2 and usual_name(str(name)) == "z" and "z" not in image.names
        )
        about = None if is_normal else _axis_named(image, name, "rotate")
        plane = tuple(axis for axis in range(len(size)) if axis not in (about, *apart))
        if len(plane) != 2:
            raise ValueError(f"a patch of {size} has no single plane to turn about {name!r}")
        if plane in planes:
            found[plane] = angles
    return found


def _displacements(
    largest: float, wide: Shape, weights: Floats, anchor: Shape | None, rng: np.random.Generator
) -> Values:
    """A cubic spline through random vectors. `weights` scale its axes, and `anchor` stays put."""
    field = rng.normal(size=(len(wide), *[_ELASTIC_CELLS + 3] * len(wide))).astype(np.float32)
    for length in wide:
        at = (np.arange(length) + 0.5) * _ELASTIC_CELLS / length
        basis = np.zeros((length, _ELASTIC_CELLS + 3), np.float32)
        np.put_along_axis(
            basis, at.astype(int)[:, None] + np.arange(4), spline_weights(at % 1, 3), 1
        )
        field = np.moveaxis(field, 1, -1) @ basis.T
    if anchor is not None:
        field -= field[(slice(None), *(slice(at, at + 1) for at in anchor))].copy()
    field[weights == 0] = 0
    found = math.sqrt(np.einsum("i...,i...->...", field, field).max())
    factors = weights * largest / (found or 1)
    field *= factors.reshape(-1, *[1] * len(wide)).astype(np.float32)
    return field


def drawn_placement(
    recipe: Augment,
    image: Image,
    corner: Shape,
    size: Shape,
    margin: Shape,
    rng: np.random.Generator,
) -> Placement:
    """The patch turns about the voxel that its sampler drew, and so keeps it.

    Without one, it turns about the centre of its part inside the subject.
    """
    rank, spacing = len(size), np.abs(np.nan_to_num(image.spacing(), nan=1))
    apart = tuple(i for i in range(rank) if image.spatial[i] not in image.array.meta.spatial_axes)
    still = tuple(i for i in range(rank) if 1 in (size[i], image.shape[i]) or i in apart)
    if recipe._suits_patch and rank == 3 and not still and max(size) > _THIN * min(size):
        still = (int(np.argmin(size)),)
    moves = np.array([axis not in still for axis in range(rank)])
    steps, turns = np.eye(rank), _turns(recipe, image, size, still, apart)
    for (a, b), angles in turns.items() if recipe._happens("rotate", rng) else ():
        turn, angle = np.eye(rank), math.radians(rng.uniform(*angles))
        cos, sin = math.cos(angle), math.sin(angle)
        turn[np.ix_([a, b], [a, b])] = [[cos, -sin], [sin, cos]]
        steps = turn @ steps
    steps = steps * (spacing / spacing[:, None])
    steps[:, moves] *= recipe._drawn("scale", rng) or 1
    voxel = getattr(corner, "voxel", None)
    ends = np.clip([corner, np.add(corner, size) - 1], 0, np.subtract(image.shape, 1))
    pivot = ends.mean(axis=0) if voxel is None else np.array(voxel, float)
    in_patch = pivot - corner
    if voxel is not None and (steps != np.eye(rank)).any():
        pivot = np.clip(pivot, _INWARDS, np.maximum(np.subtract(image.shape, 1 + _INWARDS), 0))
    for axis in _mirrored_axes(recipe._mirror, image, apart):
        if recipe._happens("mirror", rng):
            steps[:, axis], in_patch[axis] = -steps[:, axis], size[axis] - 1 - in_patch[axis]
    matrix, displacements = np.eye(rank + 1), None
    matrix[:-1, :-1], matrix[:-1, -1] = steps + 0.0, pivot - steps @ in_patch
    if largest := recipe._drawn("elastic", rng):
        wide = tuple(n + 2 * more for n, more in zip(size, margin))
        anchor = None if voxel is None else tuple((in_patch + margin).astype(int).tolist())
        weights = moves * spacing[moves].min(initial=spacing.max()) / spacing
        displacements = _displacements(largest, wide, weights, anchor, rng)
    return Placement(matrix, displacements, still, apart)
