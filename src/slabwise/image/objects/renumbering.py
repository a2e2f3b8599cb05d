"""Gives labels new numbers from a table, which may differ from frame to frame."""

from __future__ import annotations

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.array import elementwise
from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.wrapping import from_node
from slabwise.graph.node import Node, Values
from slabwise.image.objects.measure import as_labels, frame_columns
from slabwise.tables.ids import label_ids

_ENTRIES_PER_LABEL = 16
_SMALL_TABLE = 2**16


class Renumbering(NamedTuple):
    """Some labels, in ascending order, and what each becomes. All others become 0."""

    old: Values
    new: Values
    table: Values | None
    """The new number at each label's index, and a last 0 for all larger labels.

    It is None if the labels are so sparse that the table would be large.
    """
    exceptions: Values
    """`frame * len(old) + rank`, ascending, for the frames in which a label becomes another."""
    instead: Values
    """What the label becomes in each of the `exceptions`."""

    @classmethod
    def of(cls, old: Values, new: Values) -> Renumbering:
        table, largest = None, int(old.max(initial=0))
        if largest <= _SMALL_TABLE + _ENTRIES_PER_LABEL * len(old):
            table = np.zeros(largest + 2, new.dtype)
            table[old] = new
        return cls(old, new, table, np.empty(0, np.int64), new[:0])

    def with_exceptions(self, frames: Any, labels: Values, instead: Values) -> Renumbering:
        """With other numbers for some of `old`, each in one frame. Frames count in C order."""
        keys = frames * len(self.old) + np.searchsorted(self.old, labels)
        order = np.argsort(keys)
        return self._replace(exceptions=keys[order], instead=instead[order])

    def applied(self, source: Node, frame_axes: Sequence[int] = ()) -> Node:
        shape = [n if axis in frame_axes else 1 for axis, n in enumerate(source.shape)]
        frames: Any = np.arange(math.prod(shape)).reshape(shape) if math.prod(shape) > 1 else 0
        operands = [from_node(source), frames]
        return elementwise.apply("renumber", _renumbered, operands, inner_bytes=48, by=self).node


def _renumbered(labels: Values, frames: Any, by: Renumbering) -> Values:
    old, new, table, exceptions, instead = by
    if table is not None and not len(exceptions) and labels.dtype != np.uint64:
        return np.asarray(table.take(labels, mode="clip"))
    out, is_object = np.zeros(labels.shape, new.dtype), labels != 0
    if len(old):
        found = labels[is_object]
        ranks = np.minimum(np.searchsorted(old, found), len(old) - 1)
        numbers = new[ranks]
        if len(exceptions):
            keys = np.broadcast_to(frames, labels.shape)[is_object] * len(old) + ranks
            places = np.minimum(np.searchsorted(exceptions, keys), len(exceptions) - 1)
            numbers = np.where(exceptions[places] == keys, instead[places], numbers)
        out[is_object] = numbers * (old[ranks] == found)
    return out


def columns_of(table: Any) -> list[Any]:
    return list(table.keys()) if isinstance(table, Mapping) else list(getattr(table, "columns", ()))


def frames_and_labels(table: Any, array: Expression, frame_axes: Sequence[int]) -> Values:
    """The rows of a table as uint64: its columns for the frames if it has them, then `label`."""
    columns, names = columns_of(table), frame_columns(array.meta, frame_axes)
    stated = [name for name in names if name in columns]
    if "frame" in columns and "frame" not in names and len(set(table["frame"])) > 1:
        raise ValueError("the table has several frames, and the labels have none; choose its rows")
    if stated and stated != names:
        raise ValueError(f"the table needs all of the columns {names} or none, and has {stated}")
    rows = [whole_numbers(table[name], np.dtype(np.uint64)) for name in (*stated, "label")]
    if any(len(row) != len(table["label"]) for row in rows):
        raise ValueError(f"the columns {[*stated, 'label']} cannot be negative")
    return np.column_stack(rows)


def whole_numbers(values: Any, dtype: np.dtype[Any]) -> Values:
    """Those of the ids `values` that `dtype` can hold, in their order."""
    if isinstance(values, list | tuple) and values and all(isinstance(v, bool) for v in values):
        # Python's booleans are integers, so a choice of rows would pass for the ids 0 and 1.
        values = np.array(values)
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


@explaining_keywords
def relabel(labels: Any, table: Any, to: str, *, id_offset: int = 0) -> Array:
    """`labels` with the numbers in the column `to` of a table, such as the ids of tracks, lazily.

    The table has a column `label`, and may name each row's frame as `measure` does. Labels that
    it does not list become 0. `id_offset` is added to each new number, and none may then be 0.

    >>> import slabwise as sw
    >>> table = {"label": [3, 5], "particle": [1, 0]}
    >>> sw.relabel([3, 3, 0, 5, 8], table, "particle", id_offset=1).compute()
    array([2, 2, 0, 1, 0], dtype=int32)
    """
    array, order, frame_rank = as_labels(labels)
    if missing := [name for name in ("label", to) if name not in columns_of(table)]:
        raise ValueError(f"the table needs a column {missing[0]!r}, and has {columns_of(table)}")
    rows = frames_and_labels(table, array, frame_axes := order[:frame_rank])
    new = label_ids(table[to], id_offset, None, len(rows))
    new = new.astype(np.int32) if new.max(initial=0) < 2**31 else new
    rows, new = _distinct_rows(rows, new, to)
    counts = [array.shape[axis] for axis in frame_axes][: rows.shape[1] - 1]
    limits = np.array([*(count - 1 for count in counts), np.iinfo(array.dtype).max], np.uint64)
    is_possible = (rows <= limits).all(axis=1) & (0 not in array.shape)
    rows, new = rows[is_possible], new[is_possible]
    listed = rows[:, -1].astype(array.dtype)
    if counts:
        old, frames = np.unique(listed), rows[:, :-1].astype(np.int64)
        renumbering = Renumbering.of(old, np.zeros(len(old), new.dtype))
        numbers = np.ravel_multi_index(tuple(frames.T), counts) if len(rows) else 0
        renumbering = renumbering.with_exceptions(numbers, listed, new)
        node = renumbering.applied(array.node, frame_axes)
    else:
        node = Renumbering.of(listed, new).applied(array.node)
    return Array(Expression(node, replace(array.meta, kind="labels").with_new_values()))


def _distinct_rows(rows: Values, new: Values, to: str) -> tuple[Values, Values]:
    """In ascending order. An object may be listed twice, but only with the same new number."""
    if (rows[:, -1] == 0).any():
        raise ValueError("the table lists the label 0, which is the background; leave that row out")
    order = np.lexsort(rows.T[::-1])
    rows, new = rows[order], new[order]
    repeats = np.flatnonzero((rows[1:] == rows[:-1]).all(axis=1)) + 1
    if len(clashes := repeats[new[repeats] != new[repeats - 1]]):
        *frame, label = rows[clashes[0]].tolist()
        where = f" in frame {', '.join(map(str, frame))}" if frame else ""
        raise ValueError(f"the label {label}{where} has two values of {to!r}; keep one of its rows")
    return np.delete(rows, repeats, 0), np.delete(new, repeats)
