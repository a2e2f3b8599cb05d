"""Ways to work through a shuffled axis in an order that keeps each chunk's values together."""

from __future__ import annotations

import numpy as np

from slabwise.geometry.grids import Partition
from slabwise.geometry.index_map import IndexMap
from slabwise.geometry.indices import IntArray, listed


def shuffled_axes(index_map: IndexMap) -> dict[int, IntArray]:
    """The view's axes whose positions go back and forth in the source, with their order."""
    return {
        axis: selection.order
        for axis, selection in zip(index_map.view_axes, index_map.selections)
        if axis is not None and selection.order is not None and (np.diff(selection.order) < 0).any()
    }


def sorting(order: IntArray) -> IntArray:
    """A shuffled axis's positions, in the source's order."""
    return np.argsort(order, kind="stable").astype(np.int64, copy=False)


def inverse(permutation: IntArray) -> IntArray:
    places = np.empty(len(permutation), np.int64)
    places[permutation] = np.arange(len(permutation))
    return places


def in_two_steps(
    ascending: IntArray, written: Partition, read: Partition
) -> tuple[IntArray, IntArray, Partition]:
    """Splits a shuffle in two, with blocks in between that each step handles whole.

    `ascending` is the shuffled axis's `sorting`; `written` cuts that order, and `read` cuts the
    shuffled axis. Returns the shuffled axis's positions in the halfway order, which mixes only
    within a cell of `written`; the positions that undo that; and the halfway order's blocks.
    """
    cells = written.cuts.rank(inverse(ascending) + 1)
    first = sorting(cells)
    pairs = cells[first] * len(read) + read.cuts.rank(first + 1)
    return first, inverse(first), Partition(len(first), listed(np.flatnonzero(np.diff(pairs)) + 1))
