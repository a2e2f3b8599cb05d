"""Finds the connected components of an array, reading it once.

1. Each block's runs are labelled on their own, and kept in a ragged store.
2. The array falls into *segments*: stretches that are contiguous in C order and lie in one block.
   Counting the components that begin in each gives every block's components provisional numbers
   in the whole array's C order.
3. Components that touch across blocks are united under the smallest number, so counting the roots
   in order gives SciPy's numbers, which replace each run's label.
"""

from __future__ import annotations

import contextlib
import functools
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.geometry.grids import Grid, cell_box, cell_region
from slabwise.geometry.indices import IntArray, Stride
from slabwise.geometry.regions import Shape, shape_of
from slabwise.geometry.tuning import tuning
from slabwise.graph.barriers.passes import Constraints, Context, Map, Passes, Ragged, Tile
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.nodes.sources import readers_of
from slabwise.image.objects.label_blocks import Block, Painted
from slabwise.kernels.cpu.objects import runs
from slabwise.kernels.devices import runs as device_runs
from slabwise.kernels.devices.session import DeviceArray, DeviceMemoryError, Session
from slabwise.runtime.threads import for_each
from slabwise.storage.scratch.ragged import PagedArray, Tiles

MAX_LABELS = 2**31 - 1
_MAX_PIECES = 2**32 - 2
_STEP = 2**20


def neighbours(rank: int, joined: Sequence[int], connectivity: int | IntArray) -> IntArray:
    """The steps to each row that a row touches, itself included, in C order.

    Each ends with the least and the greatest step along the row. A row that is touched on both
    diagonals and not between them comes twice.
    """
    choices = [(-1, 0, 1) if axis in joined else (0,) for axis in range(rank)]
    if isinstance(connectivity, int):
        steps = [s for s in itertools.product(*choices) if np.count_nonzero(s) <= connectivity]
    else:
        listed = {(0,) * rank, *map(tuple, connectivity.tolist())}
        steps = [step for step in itertools.product(*choices) if step in listed]
    rows: list[list[int]] = []
    for *row, along in steps:
        if rows and rows[-1][:-2] == row and rows[-1][-1] == along - 1:
            rows[-1][-1] = along
        else:
            rows.append([*row, along, along])
    return np.array(rows, np.int64)


def label_runs(
    source: Node,
    joined: Sequence[int],
    connectivity: int | IntArray,
    by_value: bool,
    first: int,
    context: Context,
) -> Passes[Painted]:
    """The labels begin after `first`. `connectivity` may also be the steps to all neighbours."""
    steps = neighbours(len(source.shape), joined, connectivity)
    # The steps are symmetric, so the row itself is in the middle.
    middle = len(steps) // 2
    earlier, is_along = np.ascontiguousarray(steps[:middle]), bool(steps[middle, -1])
    per_value = (48 if by_value else 8 if is_along else 16) + 32 // source.shape[-1]
    is_mask = not by_value and source.dtype.kind in "biu"
    tiles = yield Map(
        [source],
        functools.partial(_label_tile, by_value, is_along, earlier),
        constraints=Constraints(
            bytes_per_value=per_value,
            region_bytes=tuning.label_tile_bytes,
            device_per_value=device_runs.bytes_per_value(by_value, is_along, source.shape[-1]),
            resident=(is_mask and source.shape[-1] <= device_runs.LONGEST_ROW,),
        ),
    )
    joining = _Joining(tiles, joined, steps, int(context.budget_bytes * tuning.held_share) // 4)
    count = joining.run(first, context.workers) if tiles.items else first
    return Painted(tiles.store, tiles.grid, joining.blocks, count, bool(readers_of([source])))


def _split_axis(grid: Grid) -> int:
    """The last axis that is cut. A segment spans a block along it and along all after it."""
    return max((axis for axis, cuts in enumerate(grid) if len(cuts) > 1), default=0)


def _label_tile(
    by_value: bool, is_along: bool, earlier: IntArray, tile: Tile, run: Run
) -> tuple[Ragged | None, None]:
    """The arrays of a `Block`, if the tile has any foreground."""
    (values,), found = tile.values, None
    if run.device:
        # The tiles are settled, so one that the device has no room for goes to the CPU.
        with contextlib.suppress(DeviceMemoryError), run.device.session() as session:
            found = _components_on(session, values, by_value, is_along, earlier)
        if not found and isinstance(values, DeviceArray):
            with run.device.session() as session:
                values = session.download(values)
    if not found:
        own = runs.find_runs(values, by_value, is_along)
        found = own, runs.connect(own, values.shape[:-1], earlier) if len(own.firsts) else None
    own, shape = found[0], values.shape
    if not found[1]:
        return None, None
    labels, begun = found[1]
    begun = np.ascontiguousarray(begun[:: math.prod(shape[_split_axis(tile.grid) : -1])])
    return (*own[:3], labels, begun, *([own.values] if by_value else [])), None


def _components_on(
    session: Session, values: Any, by_value: bool, is_along: bool, earlier: IntArray
) -> tuple[runs.Runs, tuple[runs.Ints, runs.Ints] | None]:
    """A tile's runs, and what `runs.connect` gives if there are any."""
    if isinstance(values, DeviceArray):
        own, there = device_runs.find_runs(session, values, is_along)
    else:
        own, there = runs.find_runs(values, by_value, is_along), None
    if not len(own.firsts):
        return own, None
    return own, device_runs.connect(session, own, values.shape[:-1], earlier, there)


class _Joining:
    """Steps 2 and 3, in this process."""

    def __init__(
        self, tiles: Tiles, joined: Sequence[int], steps: IntArray, room_bytes: int
    ) -> None:
        self._store, self._grid, self._joined = tiles.store, tiles.grid, joined
        self._steps: dict[tuple[int, int], list[list[int]]] = {}
        for *step, least, greatest in steps.tolist():
            self._steps.setdefault((least, greatest), []).append(step)
        self._room_bytes, self._split, self._lock = (
            room_bytes,
            _split_axis(tiles.grid),
            threading.Lock(),
        )
        self.blocks = {
            cell: Block(shape_of(cell_region(tiles.grid, cell)), *items)
            for cell, items in sorted(tiles.items.items())
        }

    def run(self, first: int, workers: int) -> int:
        """Gives each run its final label, and returns the highest."""
        lengths = [cuts.length for cuts in self._grid[: self._split]]
        segments = (*lengths, len(self._grid[self._split]))
        self._before = PagedArray.zeros(segments, np.int64, self._room_bytes)
        for cell, block in self.blocks.items():
            counts = np.diff(self._store.get(block.begun))
            self._segments(cell)[...] = counts.reshape(block.shape[: self._split])
            self._before.release()
        if (pieces := _accumulate(self._before)) > _MAX_PIECES:
            raise _too_many()
        self._parents = parents = PagedArray.zeros((pieces,), np.uint32, self._room_bytes)
        for_each(self._join, self.blocks, workers)
        count = first
        for start in range(0, pieces, _STEP):
            count = runs.number(parents.values, start, min(start + _STEP, pieces), count)
            parents.release()
        if count > MAX_LABELS:
            raise _too_many()
        for_each(self._renumber, self.blocks, workers)
        return count

    def _segments(self, cell: Shape) -> Values:
        """A block's entries in the table of segments."""
        index: Any = (*cell_box(self._grid, cell)[: self._split], cell[self._split], ...)
        return np.asarray(self._before.values[index])

    def _provisional(self, cell: Shape, labels: Values) -> IntArray:
        begun = self._store.get(self.blocks[cell].begun)
        shifts = self._segments(cell).reshape(-1) - begun[:-1]
        return np.asarray(labels + shifts[np.searchsorted(begun, labels, "right") - 1])

    def _earlier_cells(self, cell: Shape) -> Iterator[tuple[Shape, Shape]]:
        grid = self._grid
        choices = [
            (-1, 0, 1) if i in self._joined and len(p) > 1 else (0,) for i, p in enumerate(grid)
        ]
        for way in itertools.takewhile(any, itertools.product(*choices)):
            if (other := tuple(map(int.__add__, cell, way))) in self.blocks:
                yield other, way

    def _join(self, cell: Shape) -> None:
        store, blocks = self._store, self.blocks
        for other, way in self._earlier_cells(cell):
            both = blocks[cell], blocks[other]
            shift = (-both[1].shape[-1], 0, both[0].shape[-1])[way[-1] + 1]
            for reach, steps in self._steps.items():
                if way[-1] and way[-1] not in reach:
                    continue
                facing = [rows for step in steps if (rows := _facing(*both, way, step)) is not None]
                if not facing:
                    continue
                rows = np.concatenate(facing, axis=1)
                lows, highs = rows.min(axis=1), rows.max(axis=1)
                mine, theirs = (b.load(store, low, high) for b, low, high in zip(both, lows, highs))
                pairs = runs.touching(mine, theirs, rows - lows[:, None], shift, reach)
                numbers = np.stack(
                    [self._provisional(cell, pairs[0]), self._provisional(other, pairs[1])]
                )
                with self._lock:
                    runs.unite(self._parents.values, numbers)
        self._parents.release()
        self._before.release()

    def _renumber(self, cell: Shape) -> None:
        store, block = self._store, self.blocks[cell]
        begun = store.get(block.begun)
        shifts = np.repeat(self._segments(cell).reshape(-1) - begun[:-1], np.diff(begun))
        final = self._parents.values[np.arange(len(shifts)) + shifts].view(np.int32)
        store.replace(block.labels, final.take(store.get(block.labels)))
        self._parents.release()
        self._before.release()


def _facing(mine: Block, theirs: Block, way: Shape, step: list[int]) -> IntArray | None:
    """Our rows from which `step` leads into the block that lies `way` from us, and its rows."""
    ours, others = [], []
    for side, move, length, their_length in zip(way, step, mine.shape, theirs.shape):
        if side and side != move:
            return None
        if side:
            ours.append(Stride(0, 1) if side < 0 else Stride(length - 1, length))
            others.append(Stride(their_length - 1, their_length) if side < 0 else Stride(0, 1))
        else:
            ours.append(Stride(max(-move, 0), length - max(move, 0)))
            others.append(ours[-1].shifted(move))
    return np.stack([mine.rows(ours), theirs.rows(others)]) if all(map(len, ours)) else None


def _accumulate(counts: PagedArray) -> int:
    """Replaces each count by the sum of those before it, and returns the total."""
    flat, total = counts.values.reshape(-1), 0
    for start in range(0, len(flat), _STEP):
        part = flat[start : start + _STEP]
        sums = total + np.cumsum(part)
        part[...], total = sums - part, int(sums[-1])
        counts.release()
    return total


def _too_many() -> OverflowError:
    return OverflowError(
        f"there are more objects than the limit of {MAX_LABELS:,}; label it in parts"
    )
