"""Removes labels by their number or their size."""

from __future__ import annotations

import math
from collections.abc import Set
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines import rearranging
from slabwise.array.wrapping import from_node
from slabwise.geometry.regions import Region
from slabwise.graph.barriers.barrier import Barrier
from slabwise.graph.barriers.passes import Context, Passes
from slabwise.graph.node import Node, Values
from slabwise.image.filter_arguments import whole_number
from slabwise.image.objects.label_sums import Sums, ranks_in_frames, sum_labels
from slabwise.image.objects.measure import as_labels, frame_columns
from slabwise.image.objects.renumbering import (
    Renumbering,
    columns_of,
    frames_and_labels,
    whole_numbers,
)


def _as_items(rows: Values) -> Values:
    """Each row as one value, so that whole rows are compared."""
    return np.ascontiguousarray(rows).view(f"V{rows.itemsize * rows.shape[1]}").ravel()


class _Keep(Barrier):
    """`ids` are labels, or rows of a position along each axis of frames and then a label."""

    name = "sizes of labels"

    def __init__(
        self,
        source: Node,
        order: list[int],
        frame_rank: int,
        ids: Values | None,
        sizes: tuple[float, float],
        relabel: bool,
        largest: int | None,
    ) -> None:
        super().__init__(source.shape, source.dtype, [source])
        self._order, self._frame_rank = order, frame_rank
        self._ids, self._sizes, self._relabel, self._largest = ids, sizes, relabel, largest

    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        source = rearranging.transpose(from_node(self.inputs[0]), self._order)
        sums = yield from sum_labels([source.node], self._frame_rank)
        areas = sums.extents[:, 0]
        stays = (areas >= self._sizes[0]) & (areas <= self._sizes[1])
        if self._ids is not None and self._ids.ndim == 1:
            stays &= np.isin(sums.labels, self._ids)
        elif self._ids is not None:
            rows = np.column_stack([sums.frames.astype(np.uint64), sums.labels.astype(np.uint64)])
            stays &= np.isin(_as_items(rows), _as_items(self._ids))
        if self._largest is not None:
            stays = _among_largest(sums, stays, self._largest)
        old = np.unique(sums.labels[stays])
        new = np.arange(1, len(old) + 1).astype(old.dtype) if self._relabel else old
        # A label may stay in one frame, and go in another.
        goes_here = ~stays & np.isin(sums.labels, old)
        counts = source.shape[: self._frame_rank]
        frames = np.ravel_multi_index(tuple(sums.frames[goes_here].T), counts) if counts else 0
        gone = sums.labels[goes_here]
        renumbering = Renumbering.of(old, new).with_exceptions(frames, gone, np.zeros_like(gone))
        return renumbering.applied(self.inputs[0], self._order[: self._frame_rank])


def _among_largest(sums: Sums, stays: Values, count: int) -> Values:
    """Which rows are among the `count` largest that stay in their frame. The lower label wins."""
    rows = np.flatnonzero(stays)
    rows = rows[np.lexsort((-sums.extents[rows, 0], *sums.frames[rows].T[::-1]))]
    return np.isin(np.arange(len(stays)), rows[ranks_in_frames(sums.frames[rows]) < count])


@explaining_keywords
def keep_labels(
    labels: Any,
    ids: Any = None,
    *,
    min_size: float | None = None,
    max_size: float | None = None,
    relabel: bool = False,
    largest: int | None = None,
) -> Array:
    """`labels` with only those among `ids` that have `min_size` to `max_size` voxels, lazily.

    `ids` may be rows of `measure`'s table, which with a `frame` column name an object in one frame.
    Sizes are counted in each frame, in one pass when first needed. Of those that meet these
    conditions, only the `largest` few of each frame stay, if that is given. `relabel` numbers what
    stays from 1, in the same order.

    >>> import slabwise as sw
    >>> sw.keep_labels([3, 3, 0, 5, 8, 8], min_size=2, relabel=True).compute()
    array([1, 1, 0, 0, 2, 2])
    """
    array, order, frame_rank = as_labels(labels)
    sizes = float(min_size or 0), math.inf if max_size is None else float(max_size)
    if not 0 <= sizes[0] <= sizes[1]:
        raise ValueError(f"min_size is {min_size} and max_size is {max_size}; no size lies between")
    wanted = None if ids is None else _wanted(ids, array, order[:frame_rank])
    node: Node = array.node
    largest = None if largest is None else whole_number("largest", largest)
    needs_sizes = sizes != (0, math.inf) or largest is not None
    if relabel or needs_sizes or (wanted is not None and wanted.ndim == 2):
        node = _Keep(node, order, frame_rank, wanted, sizes, relabel, largest)
    elif wanted is not None:
        node = Renumbering.of(wanted, wanted).applied(node)
    return Array(Expression(node, replace(array.meta, kind="labels").with_new_values()))


def _wanted(ids: Any, array: Expression, frame_axes: list[int]) -> Values:
    """The user's `ids` as `_Keep` takes them: sorted labels, or rows if a table names frames."""
    columns = columns_of(ids)
    if len(columns) > 1 and "label" not in columns:
        raise ValueError(f"a table of ids needs a column 'label', and this has {columns}")
    if "label" in columns:
        if {"frame", *frame_columns(array.meta, frame_axes)}.intersection(columns):
            rows = frames_and_labels(ids, array, frame_axes)
            if rows.shape[1] > 1:
                return rows
        ids = ids["label"]
    found = whole_numbers(list(ids) if isinstance(ids, Set) else ids, array.dtype)
    return np.unique(found[found > 0])
