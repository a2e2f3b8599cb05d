"""The arrays that napari slices. They keep what was shown, and fetch what is likely to be next.

Planes lie in the chunk cache, and so within the budget. One background thread fetches ahead. Each
request replaces its layer's wishes, and a fetch that is no longer wished for is stopped.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import os
import threading
import time
from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import DTypeLike

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.engine.computing import compute_nodes
from slabwise.engine.run.prerequisites import source_state
from slabwise.geometry.index_map import IndexMap, Selection
from slabwise.geometry.regions import Shape
from slabwise.graph.cache import chunk_cache
from slabwise.graph.node import Cancelled, Values
from slabwise.graph.view import view
from slabwise.runtime import budget as budget
from slabwise.runtime.options import setting
from slabwise.runtime.progress import observed

STEPS_AHEAD = 2
PAUSE_S = 0.25
"""After this long without a step, the neighbours along every slider are fetched too."""
_BUDGET_PART = 32
"""Larger views are not fetched ahead."""

Ranges = tuple[range, ...]
_numbers = itertools.count()


class _Wish(NamedTuple):
    due: float
    key: Hashable
    fetch: Callable[[], object]


class _ReadAhead:
    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self._wishes: dict[object, list[_Wish]] = {}
        self._wanted: dict[object, set[Hashable]] = {}
        self._changed, self._is_running = threading.Condition(), False

    def wish(self, owner: object, wishes: list[_Wish], needed: Hashable = None) -> None:
        with self._changed:
            self._wishes[owner] = wishes
            self._wanted[owner] = {needed, *(wish.key for wish in wishes)}
            if wishes and not self._is_running:
                self._is_running = True
                threading.Thread(target=self._work, name="slabwise", daemon=True).start()
            self._changed.notify_all()

    def wait(self) -> None:
        """Until nothing is left to fetch."""
        with self._changed:
            self._changed.wait_for(lambda: not self._is_running)

    def _next(self) -> tuple[object, _Wish] | None:
        with self._changed:
            while firsts := [(owner, own[0]) for owner, own in self._wishes.items() if own]:
                owner, wish = min(firsts, key=lambda pair: pair[1].due)
                if wish.due <= time.monotonic():
                    return owner, self._wishes[owner].pop(0)
                self._changed.wait(wish.due - time.monotonic())
            self._wishes, self._wanted, self._is_running = {}, {}, False
            self._changed.notify_all()
            return None

    def _work(self) -> None:
        while found := self._next():
            # An error comes again, and is shown, if the plane is ever needed.
            stop = functools.partial(self._stop_if_stale, found[0], found[1].key)
            with contextlib.suppress(Exception, Cancelled), observed(stop):
                found[1].fetch()

    def _stop_if_stale(self, owner: object, key: Hashable, *progress: object) -> None:
        if key not in self._wanted.get(owner, ()):
            raise Cancelled


read_ahead = _ReadAhead()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=read_ahead.reset)


class _Level:
    def __init__(self, array: Expression, owner: object) -> None:
        self.array, self._owner, self._number = array, owner, next(_numbers)
        self._last: Ranges | None = None
        self._chunks = Array(array).chunks

    def _compute(self, ranges: Ranges, along: int | None) -> Values:
        selections = dict(enumerate(map(Selection.of_range, ranges)))
        node = view(self.array.node, IndexMap.along(self.array.shape, selections))
        # Playing a movie uses no chunk twice, and filling the cache with them only costs time.
        is_passing = along is not None and self._chunks[along] == 1
        return compute_nodes([node], is_passing=is_passing)[0]

    def _kept(self, ranges: Ranges, along: int | None) -> Values:
        """`along` is the axis of the step that leads there."""
        key = "plane", self._number, source_state(self.array.node), ranges
        values = chunk_cache.get(key, lambda: self._compute(ranges, along), self._bytes(ranges))
        assert values is not None
        return values

    def _bytes(self, ranges: Ranges) -> int:
        return math.prod(map(len, ranges)) * self.array.dtype.itemsize

    def fetch(self, ranges: Ranges) -> Values:
        budget.rebalance()
        read_ahead.wish(self._owner, [], (self._number, ranges))
        last, self._last = self._last or ranges, ranges
        sliders = [axis for axis, steps in enumerate(ranges) if len(steps) == len(last[axis]) == 1]
        moved = {i: ranges[i][0] - last[i][0] for i in sliders if ranges[i] != last[i]}
        values = self._kept(ranges, next(iter(moved), None))
        is_plane = sum(len(steps) > 1 for steps in ranges) > 1
        if is_plane and self._bytes(ranges) * _BUDGET_PART <= setting("memory"):
            read_ahead.wish(self._owner, self._wishes(ranges, sliders, moved))
        return values

    def _wishes(self, ranges: Ranges, sliders: list[int], moved: dict[int, int]) -> list[_Wish]:
        moves = []
        if len(moved) == 1:
            ((axis, step),) = moved.items()
            # After a jump, the next steps are likely to be single ones.
            step = step if abs(step) <= 4 else step // abs(step)
            moves += [(0.0, axis, step * count) for count in range(1, STEPS_AHEAD + 1)]
        moves += [(PAUSE_S, axis, step) for step in (1, -1) for axis in reversed(sliders)]
        wishes, now = [], time.monotonic()
        for delay, axis, step in moves:
            if 0 <= (place := ranges[axis][0] + step) < self.array.shape[axis]:
                near = (*ranges[:axis], range(place, place + 1), *ranges[axis + 1 :])
                wishes.append(
                    _Wish(
                        now + delay, (self._number, near), functools.partial(self._kept, near, axis)
                    )
                )
        return wishes


class Planes:
    """A level of a layer, or a box in it. Other kinds of index give a plain lazy `Array`."""

    def __init__(self, level: _Level, box: tuple[int | range, ...]) -> None:
        self._level, self._box = level, box
        self.dtype = level.array.dtype
        self.shape: Shape = tuple(len(part) for part in box if isinstance(part, range))
        self.ndim, self.size = len(self.shape), math.prod(self.shape)

    @classmethod
    def of(cls, levels: list[Expression]) -> list[Planes]:
        owner = object()
        return [cls(_Level(array, owner), tuple(map(range, array.shape))) for array in levels]

    @property
    def _expression(self) -> Expression:
        """Lets every function of slabwise take a layer's data."""
        array = self._level.array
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
        return Planes(self._level, tuple(box))

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> Values:
        values = self._level.fetch(self._ranges).reshape(self.shape)
        return np.array(values, dtype, copy=copy or None)

    def __repr__(self) -> str:
        return repr(Array(self._expression))
