"""Removes labels by their number or their size."""

from __future__ import annotations

import math
from collections.abc import Mapping, Set
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.array import elementwise, rearranging
from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.wrapping import from_node
from slabwise.geometry.regions import Region
from slabwise.graph.barrier import Barrier
from slabwise.graph.node import Node, Values
from slabwise.graph.passes import Context, Passes
from slabwise.image.objects.label_sums import sum_labels
from slabwise.image.objects.measure import as_labels, frame_columns

_ENTRIES_PER_LABEL = 16
_SMALL_TABLE = 2**16


class _Choice(NamedTuple):
    """The labels that stay, in order, and what each becomes."""

    old: Values
    new: Values
    table: Values | None
    """`new` by label, with a last entry for all larger ones, where that is small enough."""
    exceptions: Values
    """`frame * len(old) + rank` for the frames in which a label that stays elsewhere does not."""

    @classmethod
    def of(cls, old: Values, relabel: bool, exceptions: Values) -> _Choice:
        new = np.arange(1, len(old) + 1).astype(old.dtype) if relabel else old
        table, largest = None, int(old.max(initial=0))
        if largest <= _SMALL_TABLE + _ENTRIES_PER_LABEL * len(old):
            table = np.zeros(largest + 2, old.dtype)
            table[old] = new
        return cls(old, new, table, exceptions)


def _kept(labels: Values, frames: Any, choice: _Choice) -> Values:
    if not labels.size:
        return labels
    old, new, table, exceptions = choice
    if table is not None and not len(exceptions) and labels.dtype != np.uint64:
        return np.asarray(table.take(labels, mode="clip"))
    if not len(old):
        return np.zeros_like(labels)
    ranks = np.minimum(np.searchsorted(old, labels), len(old) - 1)
    stays = old[ranks] == labels
    if len(exceptions):
        keys = frames * len(old) + ranks
        stays &= exceptions.take(np.searchsorted(exceptions, keys), mode="clip") != keys
    return np.asarray(np.where(stays, new[ranks], labels.dtype.type(0)))


def _applied(source: Node, frame_axes: list[int], choice: _Choice) -> Node:
    shape = [n if axis in frame_axes else 1 for axis, n in enumerate(source.shape)]
    frames: Any = np.arange(math.prod(shape)).reshape(shape) if math.prod(shape) > 1 else 0
    return elementwise.apply(
        "keep labels", _kept, [from_node(source), frames], inner_bytes=32, choice=choice
    ).node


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
    ) -> None:
        super().__init__(source.shape, source.dtype, [source])
        self._order, self._frame_rank = order, frame_rank
        self._ids, self._sizes, self._relabel = ids, sizes, relabel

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
        old = np.unique(sums.labels[stays])
        odd = ~stays & np.isin(sums.labels, old)
        counts = source.shape[: self._frame_rank]
        frames = np.ravel_multi_index(tuple(sums.frames[odd].T), counts) if counts else 0
        exceptions = np.sort(frames * len(old) + np.searchsorted(old, sums.labels[odd]))
        choice = _Choice.of(old, self._relabel, exceptions)
        return _applied(self.inputs[0], self._order[: self._frame_rank], choice)


@explaining_keywords
def keep_labels(
    labels: Any,
    ids: Any = None,
    *,
    min_size: float | None = None,
    max_size: float | None = None,
    relabel: bool = False,
) -> Array:
    """`labels` with only those among `ids` that have `min_size` to `max_size` voxels, lazily.

    `ids` may be rows of `measure`'s table, which with a `frame` column name an object in one frame.
    Sizes are counted in each frame, in one pass when first needed. `relabel` numbers what stays
    from 1, in the same order.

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
    if relabel or sizes != (0, math.inf) or (wanted is not None and wanted.ndim == 2):
        node = _Keep(node, order, frame_rank, wanted, sizes, relabel)
    elif wanted is not None:
        node = _applied(node, [], _Choice.of(wanted, False, np.empty(0, np.int64)))
    return Array(Expression(node, replace(array.meta, kind="labels").with_new_values()))


def _wanted(ids: Any, array: Expression, frame_axes: list[int]) -> Values:
    columns = list(ids.keys()) if isinstance(ids, Mapping) else list(getattr(ids, "columns", ()))
    if len(columns) > 1 and "label" not in columns:
        raise ValueError(f"a table of ids needs a column 'label', and this has {columns}")
    if "label" not in columns:
        return _as_ids(ids, array.dtype)
    names = frame_columns(array.meta, frame_axes)
    stated = [name for name in names if name in columns]
    if "frame" in columns and "frame" not in names and len(set(ids["frame"])) > 1:
        raise ValueError("the table has several frames, and the labels have none; choose its rows")
    if not stated:
        return _as_ids(ids["label"], array.dtype)
    if stated != names:
        raise ValueError(f"the table needs all of the columns {names} or none, and has {stated}")
    rows = [_whole_numbers(ids[name], np.dtype(np.uint64)) for name in (*names, "label")]
    if any(len(row) != len(ids["label"]) for row in rows):
        raise ValueError(f"the columns {[*names, 'label']} cannot be negative")
    return np.column_stack(rows)


def _as_ids(ids: Any, dtype: np.dtype[Any]) -> Values:
    found = _whole_numbers(list(ids) if isinstance(ids, Set) else ids, dtype)
    return np.unique(found[found > 0])


def _whole_numbers(values: Any, dtype: np.dtype[Any]) -> Values:
    """Those that `dtype` can hold, in their order."""
    if (exact := elementwise.as_integers(values, dtype)) is not None:
        return exact
    found = np.asarray(values).reshape(-1)
    if found.dtype.kind != "f" or (found != np.floor(found)).any():
        raise TypeError(f"ids must be whole numbers, not {found.dtype} such as {found[0]!r}")
    found = found[(found >= 0) & (found <= np.iinfo(dtype).max)]
    if (largest := found.max(initial=0)) >= (limit := 2 ** (np.finfo(found.dtype).nmant + 1)):
        raise ValueError(
            f"ids from {limit:,} on are not exact in {found.dtype}, and one is {largest:,.0f}; "
            "read them as integers"
        )
    return np.asarray(found.astype(dtype))
