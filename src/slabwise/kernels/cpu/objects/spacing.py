"""Thins out points, so that no two are too close. Of two that are, the earlier one stays."""

from __future__ import annotations

import itertools
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.indices import IntArray
from slabwise.geometry.regions import Shape
from slabwise.kernels.cpu.jit import on_arrays


def _thin(
    points: Any, gaps: Any, keys: Any, cells: Any, moves: Any, holders: Any, kept: Any
) -> None:
    for n in range(len(points)):
        kept[n], own = 1, 0
        for move in moves:
            low, high = 0, len(cells) - 1
            while low < high:
                middle = (low + high) >> 1
                low, high = (middle + 1, high) if cells[middle] < keys[n] + move else (low, middle)
            own = low if move == 0 else own
            if cells[low] == keys[n] + move and holders[low] >= 0:
                is_near = True
                for axis in range(len(gaps)):
                    is_near &= abs(points[n, axis] - points[holders[low], axis]) < gaps[axis]
                if is_near:
                    kept[n] = 0
                    break
        if kept[n]:
            holders[own] = n


def spaced(points: IntArray, gaps: Shape, shape: Shape) -> NDArray[np.bool_]:
    """Which `points` stay, if any two must be `gaps` apart along at least one axis.

    They are voxels of an array of `shape`, which is cut into cells with the edges `gaps`. Only one
    point can stay in each cell, so a point is compared only with those of the cells around it.
    """
    kept = np.ones(len(points), bool)
    if len(points) < 2 or max(gaps) <= 1:
        return kept
    counts = [-(-length // gap) + (2 if gap > 1 else 0) for length, gap in zip(shape, gaps)]
    strides = np.array([int(np.prod(counts[axis + 1 :])) for axis in range(len(counts))], np.int64)
    ways = itertools.product(*((0, -1, 1) if gap > 1 else (0,) for gap in gaps))
    keys = points // gaps @ strides
    cells = np.unique(keys)
    given = np.ascontiguousarray(points), np.array(gaps, np.int64), keys, cells, [*ways] @ strides
    on_arrays(_thin, given, [np.full(len(cells), -1, np.int64), kept.view(np.uint8)])
    return kept
