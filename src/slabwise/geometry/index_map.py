"""The one normal form of every view: slices, index lists, transposes and broadcasts."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.grids import NaturalGrid, Partition
from slabwise.geometry.indices import Indices, IntArray, Stride, listed
from slabwise.geometry.regions import Region, Shape, select

_MANY_CHANNELS = 4
_MANY_SAMPLES = 64


@dataclass(frozen=True, eq=False, slots=True)
class Selection:
    """Positions along an axis, in any order and with repeats.

    They are `indices` as they are, `backwards`, or at the positions that `order` lists.
    """

    indices: Indices
    backwards: bool = False
    order: IntArray | None = None

    @classmethod
    def of_range(cls, values: range) -> Selection:
        if values.step > 0 or len(values) < 2:
            start = values[0] if values else 0
            return cls(Stride(start, values[-1] + 1 if values else 0, abs(values.step)))
        return cls(Stride(values[-1], values[0] + 1, -values.step), backwards=True)

    @classmethod
    def of_array(cls, values: IntArray) -> Selection:
        if (values[1:] > values[:-1]).all():
            return cls(listed(values))
        if (values[1:] < values[:-1]).all():
            return cls(listed(values[::-1].copy()), backwards=True)
        ascending, order = np.unique(values, return_inverse=True)
        return cls(listed(ascending), order=order)

    def __len__(self) -> int:
        return len(self.indices if self.order is None else self.order)

    @property
    def key(self) -> Hashable:
        return self.indices, self.backwards, id(self.order)

    def as_range(self) -> range | None:
        """The positions, if they are evenly spaced."""
        if self.order is not None or not isinstance(self.indices, Stride):
            return None
        return self.indices.values[::-1] if self.backwards else self.indices.values

    def to_array(self) -> IntArray:
        return self.indices.to_array()[self.arrangement()]

    def arrangement(self) -> slice | IntArray:
        """The index that puts values read at `indices` into this selection's order."""
        if self.order is not None:
            return self.order
        return slice(None, None, -1 if self.backwards else None)

    def then(self, inner: Selection) -> Selection:
        """The selection that `inner` makes from this one."""
        if self.order is not None:
            inner = Selection.of_array(self.order[inner.to_array()])
        elif self.backwards:
            inner = inner._mirrored(len(self))
        return Selection(self.indices.pick(inner.indices), inner.backwards, inner.order)

    def _mirrored(self, length: int) -> Selection:
        last = length - 1
        if (steps := self.as_range()) is not None:
            return Selection.of_range(range(last - steps.start, last - steps.stop, -steps.step))
        if self.order is None:
            return Selection(self.indices.scaled(-1, last), not self.backwards)
        return Selection.of_array(last - self.to_array())


@dataclass(frozen=True, eq=False, slots=True)
class IndexMap:
    """Where each value of a view of `shape` lies in its source.

    Source axis `i` is read at `selections[i]` and becomes view axis `view_axes[i]`, or is dropped
    if that is None (its selection then has one position). View axes that no source axis becomes
    are broadcast.
    """

    shape: Shape
    view_axes: tuple[int | None, ...]
    selections: tuple[Selection, ...]

    @classmethod
    def moving(cls, source: Shape, view_axes: Sequence[int | None], shape: Shape) -> IndexMap:
        """Keeps every value, and only moves, drops and adds axes."""
        return cls(shape, tuple(view_axes), tuple(Selection(Stride(0, n)) for n in source))

    @classmethod
    def along(cls, source: Shape, selections: dict[int, Selection]) -> IndexMap:
        """Selects along some axes, and keeps the rest whole."""
        chosen = tuple(selections.get(i, Selection(Stride(0, n))) for i, n in enumerate(source))
        return cls(tuple(map(len, chosen)), tuple(range(len(source))), chosen)

    @classmethod
    def of_region(cls, region: Region) -> IndexMap:
        """Selects one region of the source."""
        return cls(
            tuple(map(len, region)), tuple(range(len(region))), tuple(map(Selection, region))
        )

    @classmethod
    def transposing(cls, source: Shape, axes: Sequence[int]) -> IndexMap:
        view_axes = [axes.index(axis) for axis in range(len(source))]
        return cls.moving(source, view_axes, tuple(source[axis] for axis in axes))

    @classmethod
    def inserting(cls, source: Shape, new_axes: Sequence[int]) -> IndexMap:
        """Adds axes of length one, at `new_axes` of the view."""
        rank = len(source) + len(new_axes)
        kept = [axis for axis in range(rank) if axis not in new_axes]
        lengths = dict(zip(kept, source))
        return cls.moving(source, kept, tuple(lengths.get(axis, 1) for axis in range(rank)))

    @classmethod
    def broadcasting(cls, source: Shape, shape: Shape) -> IndexMap:
        added = len(shape) - len(source)
        if added < 0 or any(n not in (1, m) for n, m in zip(source, shape[added:])):
            raise ValueError(f"cannot broadcast shape {source} to {shape}")
        view_axes = [i if n == shape[i] else None for i, n in enumerate(source, added)]
        return cls.moving(source, view_axes, shape)

    @property
    def key(self) -> Hashable:
        """Equal for maps that are known to select the same values."""
        return self.shape, self.view_axes, tuple(s.key for s in self.selections)

    @property
    def broadcasts(self) -> bool:
        return any(n > 1 and axis not in self.view_axes for axis, n in enumerate(self.shape))

    @property
    def broadcasts_widely(self) -> bool:
        """Whether it broadcasts along more than a few colours or channels.

        One region usually holds all of those, so it needs each source value only once.
        """
        added = [axis for axis in range(len(self.shape)) if axis not in self.view_axes]
        is_trailing = added == list(range(len(self.shape) - len(added), len(self.shape)))
        most = _MANY_SAMPLES if is_trailing else _MANY_CHANNELS
        return math.prod(self.shape[axis] for axis in added) > most

    @property
    def shuffles(self) -> bool:
        """Whether values must be copied to be put in order."""
        return any(selection.order is not None for selection in self.selections)

    @property
    def repeats(self) -> bool:
        """Whether some values appear more than once."""
        return self.broadcasts or any(len(s) > len(s.indices) for s in self.selections)

    def is_identity(self, source: Shape) -> bool:
        return (
            self.shape == source
            and self.view_axes == tuple(range(len(source)))
            and not any(s.backwards or s.order is not None for s in self.selections)
        )

    def then(self, inner: IndexMap) -> IndexMap:
        """The one map that equals this view followed by the view `inner`."""
        return IndexMap(
            inner.shape,
            tuple(None if axis is None else inner.view_axes[axis] for axis in self.view_axes),
            tuple(
                selection if axis is None else selection.then(inner.selections[axis])
                for axis, selection in zip(self.view_axes, self.selections)
            ),
        )

    def restricted(self, region: Region) -> IndexMap:
        """The map of one region of this view."""
        return self.then(IndexMap.of_region(region))

    def source_region(self) -> Region:
        return tuple(selection.indices for selection in self.selections)

    def source_to_view(self, values: NDArray[Any]) -> NDArray[Any]:
        """Arranges the values of `source_region()` as the view. Copies only if it `shuffles`."""
        values = select(values, [selection.arrangement() for selection in self.selections])
        values = values[(*(0 if axis is None else slice(None) for axis in self.view_axes), ...)]
        kept = [axis for axis in self.view_axes if axis is not None]
        values = values.transpose(sorted(range(len(kept)), key=kept.__getitem__))
        values = values[
            (*(slice(None) if i in kept else None for i in range(len(self.shape))), ...)
        ]
        return values if values.shape == self.shape else np.broadcast_to(values, self.shape)

    def view_to_source(self, out: NDArray[Any]) -> NDArray[Any]:
        """`out` as `source_region()` would fill it, for maps that neither shuffle nor broadcast."""
        kept = [axis for axis in self.view_axes if axis is not None]
        added = [axis for axis in range(len(self.shape)) if axis not in kept]
        out = out.transpose(kept + added).squeeze(tuple(range(len(kept), out.ndim)))
        steps = [
            None if axis is None else selection.arrangement()
            for axis, selection in zip(self.view_axes, self.selections)
        ]
        return out[(*steps, ...)]

    def view_grid(self, source: NaturalGrid) -> NaturalGrid:
        """Where the source's cuts fall in the view."""
        grid: list[Partition | None] = [None] * len(self.shape)
        for axis, selection, partition in zip(self.view_axes, self.selections, source):
            if axis is None or partition is None:
                continue
            seen = partition.seen_through(selection.indices)
            if selection.order is not None:
                seen = _uncrossed_cuts(seen, selection.order)
            grid[axis] = seen.mirrored() if selection.backwards else seen
        return tuple(grid)


def _uncrossed_cuts(ascending: Partition, order: IntArray) -> Partition:
    """The cuts in a rearranged axis that leave no cell of `ascending` on both sides."""
    cells = ascending.cuts.rank(order + 1)
    positions = np.arange(len(order))
    last_use = np.zeros(len(ascending), np.int64)
    np.maximum.at(last_use, cells, positions)
    closed = np.maximum.accumulate(last_use[cells]) == positions
    return Partition(len(order), listed(np.flatnonzero(closed[:-1]) + 1))
