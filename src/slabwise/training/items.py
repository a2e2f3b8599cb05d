"""The items of a dataset, and the random draws that they are cut from."""

from __future__ import annotations

import contextvars
from typing import Any, NamedTuple

import numpy as np

from slabwise.geometry.regions import Shape
from slabwise.training.images import Subject

Item = dict[str, Any]


class Corner(tuple[int, ...]):
    """A patch's corner, from a sampler that drew a `voxel` for the patch to hold."""

    voxel: Shape | None = None


class Levels(list[Any]):
    """A label map at several resolutions. In a batch it is a list of one tensor for each."""


class Draw(NamedTuple):
    """Where one patch lies, and the random generator that chose it, for the transform to use."""

    subject: Subject
    size: Shape
    corner: Shape
    rng: np.random.Generator
    matrix: Any = None
    """If the patch was augmented: the homogeneous matrix from its voxels to the subject's."""


current_draw = contextvars.ContextVar[Draw | None]("current_draw", default=None)
"""While a transform runs: the patch that it was given, margin included."""


def bare_item(subject: Subject, corner: Shape) -> Item:
    """An item whose images are yet to be cut. A transform may change its arrays in place."""
    item = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in subject.items()}
    return {**item, "subject": subject._number, "corner": np.array(corner, np.int64)}


def per_spatial_axis(value: int | Shape | None, subject: Subject) -> Shape:
    """A size or a margin, with a number for each spatial axis. None means the whole subject."""
    if value is None:
        return subject.shape
    return value if isinstance(value, tuple) else (value,) * len(subject.shape)
