"""Which axis of a scan runs along which direction of the patient."""

from __future__ import annotations

import itertools

import numpy as np

from slabwise.geometry.interpolation.splines import Floats

DIRECTIONS = {"lr": 0, "rl": 0, "ap": 1, "pa": 1, "si": 2, "is": 2}
"""The row of an affine for each pair of opposite sides."""


def nearest_columns(affine: Floats) -> tuple[int, ...]:
    """For each of its three rows, the column that points most nearly that way. No two share one."""
    turn = np.abs(affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0))
    return max(itertools.permutations(range(3)), key=lambda own: turn[range(3), own].sum())
