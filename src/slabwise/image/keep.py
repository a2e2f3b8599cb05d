"""Removes labels by their number or their size."""

from __future__ import annotations

import math
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.array import elementwise, rearranging
from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.wrapping import from_node
from slabwise.graph.node import Node, Values
from slabwise.graph.prepared import Findings, Prepared
from slabwise.image.labelling.tally import tally
from slabwise.image.measure import as_labels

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


def _kept(labels: Values, frames: Any, findings: Findings) -> Values:
    if not labels.size:
        return labels
    old, new, table, exceptions = findings.value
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


def _applied(source: Node, frame_axes: list[int], findings: Findings) -> Node:
    shape = [n if axis in frame_axes else 1 for axis, n in enumerate(source.shape)]
    frames: Any = np.arange(math.prod(shape)).reshape(shape) if math.prod(shape) > 1 else 0
    return elementwise.apply(
        "keep labels", _kept, [from_node(source), frames], inner_bytes=32, findings=findings
    ).node


class _Keep(Prepared):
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
        super().__init__(source, source.dtype)
        self._order, self._frame_rank = order, frame_rank
        self._ids, self._sizes, self._relabel = ids, sizes, relabel

    def prepare(self, findings: Findings, room_bytes: int) -> None:
        source = rearranging.transpose(from_node(self.inputs[0]), self._order)
        sums = tally(source.node, [], self._frame_rank)
        areas = sums.extents[:, 0]
        stays = (areas >= self._sizes[0]) & (areas <= self._sizes[1])
        if self._ids is not None:
            stays &= np.isin(sums.labels, self._ids)
        old = np.unique(sums.labels[stays])
        odd = ~stays & np.isin(sums.labels, old)
        counts = source.shape[: self._frame_rank]
        frames = np.ravel_multi_index(tuple(sums.frames[odd].T), counts) if counts else 0
        exceptions = np.sort(frames * len(old) + np.searchsorted(old, sums.labels[odd]))
        findings.value = _Choice.of(old, self._relabel, exceptions)

    def stand_in(self, findings: Findings) -> Node:
        return _applied(self.inputs[0], self._order[: self._frame_rank], findings)


def keep_labels(
    labels: Any,
    ids: Any = None,
    *,
    min_size: float | None = None,
    max_size: float | None = None,
    relabel: bool = False,
) -> Array:
    """`labels` with only those among `ids` that have `min_size` to `max_size` voxels, lazily.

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
    wanted = None if ids is None else _as_ids(ids, array.dtype)
    node: Node = array.node
    if relabel or sizes != (0, math.inf):
        node = _Keep(node, order, frame_rank, wanted, sizes, relabel)
    elif wanted is not None:
        findings = Findings()
        findings.value = _Choice.of(wanted, False, np.empty(0, np.int64))
        node = _applied(node, [], findings)
    return Array(Expression(node, replace(array.meta, kind="labels", fill_value=None)))


def _as_ids(ids: Any, dtype: np.dtype[Any]) -> Values:
    found = np.asarray(list(ids) if isinstance(ids, set | frozenset) else ids).reshape(-1)
    if found.size and (found.dtype.kind not in "iuf" or (found != np.floor(found)).any()):
        raise TypeError(f"ids must be whole numbers, not {found.dtype} such as {found[0]!r}")
    return np.unique(found[(found > 0) & (found <= np.iinfo(dtype).max)].astype(dtype))
