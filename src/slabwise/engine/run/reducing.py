"""Collects the partial results of a reduction.

Partial results are merged in the order in which the plan hands out their regions, whichever
thread finishes first, so that the same plan always rounds in the same way.
"""

from __future__ import annotations

import functools
import math
import threading
from collections.abc import Callable, Sequence

from slabwise.engine.plan.planner import Plan
from slabwise.engine.run.sinks import Digested
from slabwise.geometry.grids import Grid, Partition
from slabwise.geometry.indices import Stride
from slabwise.geometry.regions import Region, Shape
from slabwise.graph.node import Run, Values
from slabwise.graph.reducers import Reducer, State

_WAITING_BYTES = 2**16
"""Partial results may queue for their turn up to this size; beyond it their workers wait."""
_PATIENCE_S = 0.05


class _Total:
    """One region of the result, in the making."""

    def __init__(self) -> None:
        self.state: State | None = None
        self.merged = 0
        self.early: dict[int, State] = {}
        self.turn = threading.Condition()


class Reducing(Digested):
    """Hands each region of the result to `deliver` as soon as it is complete."""

    deliver: Callable[[Region, Values, Run], None]

    def __init__(self, reducer: Reducer, axes: Shape) -> None:
        super().__init__(functools.partial(_partial, reducer, axes), self._merge)
        self._reducer, self._axes = reducer, axes
        self._totals: dict[Region, _Total] = {}

    def follow(self, plan: Plan) -> Grid:
        """Learns the plan's regions, and returns those of the result."""
        self._grid = plan.grid
        self._order = [axis for axis in plan.forecast.axis_order if axis in self._axes]
        self._count = math.prod(len(plan.grid[axis]) for axis in self._axes)
        return tuple(Partition(1) if i in self._axes else p for i, p in enumerate(plan.grid))

    def _merge(self, region: Region, state: State, run: Run) -> None:
        number = 0
        for axis in self._order:
            partition = self._grid[axis]
            number = number * len(partition) + partition.cuts.count_below(region[axis].first + 1)
        target = tuple(Stride(0, 1) if i in self._axes else part for i, part in enumerate(region))
        total = self._totals.setdefault(target, _Total())
        size = sum(array.nbytes + 128 for array in state)
        with total.turn:
            while number != total.merged and size * (len(total.early) + 1) > _WAITING_BYTES:
                run.check()
                total.turn.wait(_PATIENCE_S)
            total.early[number] = state
            while (more := total.early.pop(total.merged, None)) is not None:
                total.state = (
                    more if total.state is None else self._reducer.merge(total.state, more)
                )
                total.merged += 1
            total.turn.notify_all()
            finished = total.state if total.merged == self._count else None
        if finished is not None:
            del self._totals[target]
            self.deliver(target, self._reducer.finish(finished), run)


def _partial(
    reducer: Reducer, axes: Shape, region: Region, values: Sequence[Values], run: Run
) -> list[State]:
    return [reducer.partial(values, axes, region, run)]
