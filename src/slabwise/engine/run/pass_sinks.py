"""The sink for each kind of pass that a barrier can ask for."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from slabwise.engine.plan.plan import Plan
from slabwise.engine.plan.spills import Spill, block_bytes, blocks_like
from slabwise.engine.run.sinks import Mapped, Output, Parts, Sink, copy_into, unchanged
from slabwise.geometry.grids import Grid, Partition, cell_of, cell_region, cells_near, subdivided
from slabwise.geometry.regions import Region, Shape, region_in
from slabwise.geometry.tuning import tuning
from slabwise.graph.barriers.passes import Context, Fold, Map, Materialize, Pass, Ragged, Tile
from slabwise.graph.barriers.reduction import reduced_shape
from slabwise.graph.barriers.totals import Folding, Partial, Totals, largest_tile_size
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.nodes.sources import InMemory, Source, blank
from slabwise.runtime.buffers import item_bytes
from slabwise.storage.scratch.arrays import ScratchArray
from slabwise.storage.scratch.folders import ScratchFolder
from slabwise.storage.scratch.ragged import RaggedStore, Tiles

_BYTES_PER_TILE_VALUE = 48
"""A bound on what filling a fold's tile takes, for each value."""


class Lender(Context, Protocol):
    """What a sink may borrow from its job."""

    is_on_cluster: bool
    task_bytes: int
    """The budget of one task, which on a cluster is a part of its worker's."""

    def free_bytes(self) -> int:
        """The most that `hold` would take now."""

    def new_folder(self) -> ScratchFolder: ...

    def lasting_folder(self, name: str) -> str:
        """For files that the journal refers to."""


def _new_array(
    dtype: np.dtype[Any], blocks: Grid, lender: Lender, name: str | None = None
) -> ScratchArray:
    array = ScratchArray(dtype, blocks)
    if not lender.is_outline:
        array.create(lender.lasting_folder(name) if name else lender.new_folder())
    return array


def _blocks_within(plan: Plan, grid: Grid, dtype: np.dtype[Any]) -> Grid:
    return subdivided(grid, block_bytes(plan.budget_bytes) // item_bytes(dtype))


class _Materializing(Mapped):
    def __init__(self, wanted: Materialize, lender: Lender) -> None:
        (node,), self._blocks, self._lender = wanted.inputs, wanted.blocks, lender
        self._read_shape = wanted.read_shape
        may_hold = wanted.blocks is None and node.nbytes <= wanted.most_held_bytes
        self.form = self._is_held = may_hold and (lender.hold(node.nbytes) or node.dtype.hasobject)
        constraints = replace(wanted.constraints, returned_per_value=item_bytes(node.dtype))
        if not self._is_held:
            fixed_bytes = wanted.constraints.fixed_bytes or 2 * block_bytes(lender.task_bytes)
            constraints = replace(wanted.constraints, fixed_bytes=fixed_bytes)
        super().__init__([node], constraints)

    def begin(self, plan: Plan, name: str | None) -> None:
        (node,) = self.inputs
        self._result: Node
        if self._is_held:
            self._result = InMemory(values := np.empty(node.shape, node.dtype))
            self.use(unchanged, functools.partial(copy_into, values))
        else:
            grid = plan.grid
            if self._read_shape:
                grid = tuple(map(Partition.refined, grid, blocks_like(self._read_shape, plan)))
            blocks = self._blocks or _blocks_within(plan, grid, node.dtype)
            self._array = _new_array(node.dtype, blocks, self._lender, name)
            self._result = Source(self._array)
            self.use(self._array.append, self._array.note)

    def can_take(self, result: Any) -> bool:
        return self._is_held or all(self._array.has(places) for _, places in result)

    def result(self) -> Node:
        return self._result


class _Folding(Sink):
    """A large result is folded part by part, and each part goes to scratch space once complete."""

    def __init__(self, wanted: Fold, lender: Lender) -> None:
        shape, constraints = wanted.inputs[0].shape, wanted.constraints
        self._folding = folding = Folding(
            shape, wanted.axes, wanted.tiles, wanted.partial, wanted.merge
        )
        self._finish, self._lender, self._is_held = wanted.finish, lender, True
        # The states that wait for their partners, in the tree of an ordered fold.
        depth = folding.tile_count.bit_length() if wanted.tiles else 1
        if wanted.tiles:
            per_value = _BYTES_PER_TILE_VALUE + constraints.bytes_per_value
            grace_bytes = largest_tile_size(wanted.tiles) * per_value + constraints.fixed_bytes
            constraints = replace(constraints, tiles=wanted.tiles, grace_bytes=grace_bytes)
        self._state_bytes = 0
        if finish := wanted.finish:
            size = math.prod(reduced_shape(shape, finish.axes))
            self._state_bytes = size * depth * finish.state_bytes
            fits = lender.hold(self._state_bytes + size * item_bytes(finish.dtype))
            self._is_held, self._state_bytes = fits, self._state_bytes if fits else 0
            states = ((finish.axes, (2 + depth) * finish.state_bytes),)
            constraints = replace(
                constraints, states=states, inner_axes=() if fits else finish.axes
            )
        super().__init__(wanted.inputs, constraints)
        self.open = functools.partial(_open_totals, folding)
        self._totals = Totals(folding)
        self._result: Node | None = None

    def begin(self, plan: Plan, name: str | None) -> None:
        if (finish := self._finish) is None:
            return
        if self._is_held or finish.dtype.hasobject:
            values = np.empty(reduced_shape(self._folding.shape, finish.axes), finish.dtype)
            self._result, write = InMemory(values), functools.partial(copy_into, values)
        else:
            grid = tuple(Partition(1) if i in finish.axes else p for i, p in enumerate(plan.grid))
            array = _new_array(finish.dtype, _blocks_within(plan, grid, finish.dtype), self._lender)
            self._result, write = Source(array), functools.partial(_write, array)

        def deliver(total: Partial, run: Run) -> None:
            write(region_in(total.target), [finish.function(total.state)], run)

        self._totals = Totals(self._folding, deliver)

    def add(self, region: Region, values: Sequence[Values], run: Run) -> None:
        self._totals.add(region, values, run)

    def take(self, task: Region, result: Any, run: Run) -> None:
        for partial in result:
            self._totals.put(partial, run)

    def result(self) -> Any:
        self._lender.release(self._state_bytes)
        return self._result or next((total.state for total in self._totals.finish()), None)


def _open_totals(folding: Folding, task: Region, argument: Any) -> Totals:
    return Totals(folding)


def _write(array: ScratchArray, region: Region, values: Sequence[Values], run: Run) -> None:
    array.note(region, array.append(region, values, run), run)


class _Mapping(Mapped):
    """Results come back to this process, whose store is private. A journal has its own copies."""

    def __init__(self, wanted: Map, lender: Lender) -> None:
        self._wanted, self._lender = wanted, lender
        self._earlier: Tiles | None = wanted.earlier
        inputs, constraints = wanted.inputs, wanted.constraints
        if self._earlier:
            grid, self._store = self._earlier.grid, self._earlier.store
            inputs = [blank(tuple(cuts.length for cuts in grid), np.dtype(bool))]
            constraints = replace(constraints, grid=grid, tasks=grid)
            self.tasks = [cell_region(grid, cell) for cell in wanted.cells]
        else:
            room = min(lender.free_bytes() // 2, constraints.bytes_per_value * inputs[0].size)
            room = min(room, tuning.sent_bytes) if lender.is_on_cluster else room
            self._store = RaggedStore(room if lender.hold(room) else 0, lender.new_folder)
        super().__init__(inputs, constraints)

    def begin(self, plan: Plan, name: str | None) -> None:
        self._tiles = Tiles(plan.grid, self._store)
        mapper = functools.partial(_map_tile, self._wanted.function, plan.grid, {})
        self.use(mapper, functools.partial(_keep, self._tiles))
        if self._earlier:
            self.open = functools.partial(_open_later_tile, self._wanted.function, plan.grid)

    def argument(self, task: Region) -> Mapping[Shape, Ragged] | None:
        if not (earlier := self._earlier):
            return None
        near = cells_near(earlier.grid, task, self._wanted.reach)
        own, shared = cell_of(earlier.grid, task), self._wanted.shared
        return {
            cell: earlier.load(cell, None if cell == own else shared)
            for cell in near
            if cell in earlier.items
        }

    def result(self) -> Tiles:
        """Only now do the new results replace the old, which the round's other tiles have read."""
        tiles = self._tiles
        if not self._earlier:
            # Later rounds need room for a tile's new result beside its old one.
            spare = max(self._store.room_bytes - 2 * self._store.held_bytes, 0)
            self._store.room_bytes -= spare
            self._lender.release(spare)
            return tiles
        for cell, items in tiles.items.items():
            for item in self._earlier.items.get(cell, ()):
                self._store.remove(item)
            self._earlier.items[cell] = items
        return replace(self._earlier, summaries=tiles.summaries)


def _keep(tiles: Tiles, region: Region, part: tuple[Ragged | None, Any], run: Run) -> None:
    cell, (arrays, summary) = cell_of(tiles.grid, region), part
    if arrays is not None:
        tiles.items[cell] = tuple(map(tiles.store.put, arrays))
    if summary is not None:
        tiles.summaries[cell] = summary


TileFunction = Callable[[Tile, Run], tuple[Ragged | None, Any]]


def _map_tile(
    function: TileFunction,
    grid: Grid,
    earlier: Mapping[Shape, Ragged],
    region: Region,
    values: Sequence[Values],
    run: Run,
) -> Any:
    return function(Tile(grid, region, values, earlier), run)


def _open_later_tile(function: TileFunction, grid: Grid, task: Region, earlier: Any) -> Parts:
    return Parts(functools.partial(_map_tile, function, grid, earlier), task, None)


_SINKS: dict[type[Pass], Callable[[Any, Lender], Sink]] = {
    Materialize: _Materializing,
    Spill: _Materializing,
    Fold: _Folding,
    Map: _Mapping,
    Output: lambda wanted, lender: wanted.sink,
}


def sink_for(wanted: Pass, lender: Lender) -> Sink:
    return _SINKS[type(wanted)](wanted, lender)
