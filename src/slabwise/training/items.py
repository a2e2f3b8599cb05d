"""The items of a dataset, and the random draws that they are cut from."""

from __future__ import annotations

import contextvars
from typing import Any, NamedTuple

import numpy as np

from slabwise.geometry.regions import Shape
from slabwise.training.images import Subject

Item = dict[str, Any]


class Draw(NamedTuple):
    """Where one patch lies, and the random generator that chose it, for the transform to use."""

    subject: Subject
    size: Shape
    corner: Shape
    rng: np.random.Generator


current_draw = contextvars.ContextVar[Draw | None]("current_draw", default=None)
"""While a transform runs: the patch that it was given, margin included."""


def bare_item(subject: Subject, corner: Shape) -> Item:
    """An item whose images are yet to be cut. A transform may change its arrays in place."""
    item = {k: v.copy() if isinstance(v, np.ndarray) else v for k, v in subject.items()}
    return {**item, "subject": subject._number, "corner": np.array(corner, np.int64)}


def per_spatial_axis(value: int | Shape, subject: Subject) -> Shape:
    """A patch's size or margin, with one number for each of the subject's spatial axes."""
    return value if isinstance(value, tuple) else (value,) * len(subject.shape)
