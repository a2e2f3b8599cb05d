"""The arrays that napari slices. They keep what was shown, and fetch what is likely to be next.

Planes lie in the chunk cache, and so within the budget. One background thread prefetches for all
layers. Each step along a slider replaces that layer's earlier requests.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Hashable
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.engine.prepared import Prepared
from slabwise.geometry.index_map import IndexMap, Selection
from slabwise.geometry.regions import Shape, crop
from slabwise.geometry.tuning import tuning
from slabwise.graph.cache import chunk_cache
from slabwise.graph.node import Values
from slabwise.runtime import budget
from slabwise.runtime.options import setting
from slabwise.runtime.prefetch import Prefetcher, Request
from slabwise.runtime.process_local import ProcessLocal

Ranges = tuple[range, ...]
_numbers = itertools.count()
prefetcher = ProcessLocal(Prefetcher)


class Level:
    """One resolution of a layer. The levels of a layer share their `owner`."""

    def __init__(self, array: Expression, owner: object) -> None:
        self.array, self._owner, self._number = array, owner, next(_numbers)
        self._last: Ranges | None = None
        self._chunks, self._prepared = Array(array).chunks, Prepared(array.node)

    def expression(self) -> Expression:
        return self.array

    def _compute(self, ranges: Ranges, along: int | None) -> Values:
        selections = dict(enumerate(map(Selection.of_range, ranges)))
        # Playing a movie uses no chunk twice, and filling the cache with them only costs time.
        no_cache_hint = along is not None and self._chunks[along] == 1
        return self._prepared.compute(IndexMap.along(self.array.shape, selections), no_cache_hint)

    def _kept(self, ranges: Ranges, along: int | None) -> Values:
        """`along` is the axis of the step that leads there."""
        key = self._key(ranges)
        values = chunk_cache.get(key, lambda: self._compute(ranges, along), self._bytes(ranges))
        assert values is not None
        return values

    def _key(self, ranges: Ranges) -> Hashable:
        return "plane", self._number, self._prepared.state(), ranges

    def _part_of_last(self, ranges: Ranges) -> Values | None:
        """A smaller box within what was fetched last, such as a brush's, if that is still held."""
        last = self._last
        if last is None or last == ranges or any(steps.step != 1 for steps in (*last, *ranges)):
            return None
        if any(own.start < held.start or own.stop > held.stop for own, held in zip(ranges, last)):
            return None
        box = (
            slice(own.start - held.start, own.stop - held.start) for own, held in zip(ranges, last)
        )
        values = chunk_cache.peek(self._key(last))
        return None if values is None else crop(values, tuple(box))

    def _bytes(self, ranges: Ranges) -> int:
        return math.prod(map(len, ranges)) * self.array.dtype.itemsize

    def fetch(self, ranges: Ranges) -> Values:
        if (part := self._part_of_last(ranges)) is not None:
            return part
        budget.rebalance()
        prefetcher.get().replace(self._owner, [], needed=(self._number, ranges))
        last, self._last = self._last or ranges, ranges
        sliders = [axis for axis, steps in enumerate(ranges) if len(steps) == len(last[axis]) == 1]
        moved = {i: ranges[i][0] - last[i][0] for i in sliders if ranges[i] != last[i]}
        values = self._kept(ranges, next(iter(moved), None))
        is_plane = sum(len(steps) > 1 for steps in ranges) > 1
        if is_plane and self._bytes(ranges) <= setting("memory") * tuning.prefetched_plane_share:
            prefetcher.get().replace(self._owner, self._requests(ranges, sliders, moved))
        return values

    def _requests(self, ranges: Ranges, sliders: list[int], moved: dict[int, int]) -> list[Request]:
        """Further steps in the same direction, and after a pause the neighbours on every slider."""
        moves = []
        if len(moved) == 1:
            ((axis, step),) = moved.items()
            # After a jump, the next steps are likely to be single ones.
            step = step if abs(step) <= 4 else step // abs(step)
            moves += [(0.0, axis, step * count) for count in range(1, tuning.prefetched_steps + 1)]
        pause_s = tuning.prefetch_pause_s
        moves += [(pause_s, axis, step) for step in (1, -1) for axis in reversed(sliders)]
        requests = []
        for delay_s, axis, step in moves:
            if 0 <= (place := ranges[axis][0] + step) < self.array.shape[axis]:
                near = (*ranges[:axis], range(place, place + 1), *ranges[axis + 1 :])
                fetch = functools.partial(self._kept, near, axis)
                requests.append(Request((self._number, near), fetch, delay_s))
        return requests


class Planes:
    """A level of a layer, or a box in it. Other kinds of index give a plain lazy `Array`."""

    def __init__(self, level: Level, box: tuple[int | range, ...] | None = None) -> None:
        box = tuple(map(range, level.array.shape)) if box is None else box
        self._level, self._box = level, box
        self.dtype = level.array.dtype
        self.shape: Shape = tuple(len(part) for part in box if isinstance(part, range))
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    @classmethod
    def of(cls, levels: list[Expression]) -> list[Planes]:
        owner = object()
        return [cls(Level(array, owner)) for array in levels]

    @property
    def _expression(self) -> Expression:
        """Lets every function of slabwise take a layer's data."""
        array = self._level.expression()
        chosen = dict(enumerate(map(Selection.of_range, self._ranges)))
        part = Array(array.viewed(IndexMap.along(array.shape, chosen)))
        return part[
            tuple(slice(None) if isinstance(p, range) else 0 for p in self._box)
        ]._expression

    @property
    def _ranges(self) -> Ranges:
        return tuple(p if isinstance(p, range) else range(p, p + 1) for p in self._box)

    def __len__(self) -> int:
        return self.shape[0]

    def __getitem__(self, key: Any) -> Planes | Array:
        items = list(key) if isinstance(key, tuple) else [key]
        is_basic = all(
            isinstance(i, slice | int | np.integer) and type(i) is not bool for i in items
        )
        if not is_basic or len(items) > self.ndim:
            return Array(self._expression)[key]
        box = (p[items.pop(0)] if items and isinstance(p, range) else p for p in self._box)
        return type(self)(self._level, tuple(box))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Values:
        values = self._level.fetch(self._ranges).reshape(self.shape)
        return np.array(values, dtype, copy=copy or None)

    def __repr__(self) -> str:
        return repr(Array(self._expression))
