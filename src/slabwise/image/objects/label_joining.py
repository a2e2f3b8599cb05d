"""Finds the connected components of an array, reading it once.

1. Each block's runs are labelled on their own, and put on a shelf.
2. The array falls into *segments*: stretches that are contiguous in C order and lie in one block.
   Counting the components that begin in each gives every block's components provisional numbers
   in the whole array's C order.
3. Components that touch across blocks are united under the smallest number, so counting the roots
   in order gives SciPy's numbers, which replace each run's label.
"""

from __future__ import annotations

import functools
import itertools
import math
import threading
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.engine.plan.constraints import Constraints
from slabwise.engine.run.jobs import Job
from slabwise.engine.run.sinks import Digested, Output
from slabwise.geometry.grids import cell_box
from slabwise.geometry.indices import IntArray, Stride
from slabwise.geometry.regions import Region, Shape, shape_of
from slabwise.graph.node import Node, Run, Values
from slabwise.image.objects.label_blocks import Block, Components
from slabwise.kernels.cpu import runs
from slabwise.kernels.cpu.runs import Ints, Runs
from slabwise.kernels.devices import runs as device_runs
from slabwise.runtime.threads import for_each
from slabwise.storage.ragged import Shelf, Workspace

MAX_LABELS = 2**31 - 1
_MAX_PIECES = 2**32 - 2
_BLOCK_BYTES = 2**23
_STEP = 2**20
_SENT_BYTES = 2**22
"""Of runs, to each of a cluster's workers. They read the rest from scratch space."""


def neighbours(rank: int, joined: Sequence[int], connectivity: int) -> IntArray:
    """The steps to each row that a row touches, itself included, and then how far along it."""
    choices = [(-1, 0, 1) if axis in joined else (0,) for axis in range(rank - 1)]
    steps = [(step, np.count_nonzero(step)) for step in itertools.product(*choices)]
    is_along = rank - 1 in joined
    rows = [(*step, is_along and n < connectivity) for step, n in steps if n <= connectivity]
    return np.array(rows, np.int64)


class Labelling:
    def __init__(
        self,
        source: Node,
        joined: Sequence[int],
        connectivity: int,
        by_value: bool,
        room_bytes: int,
    ) -> None:
        self._shape, self._joined, self._by_value = source.shape, joined, by_value
        self._steps = neighbours(len(source.shape), joined, connectivity)
        self._earlier = np.ascontiguousarray(self._steps[: len(self._steps) // 2])
        self._is_along = len(source.shape) - 1 in joined
        per_value = (48 if by_value else 8 if self._is_along else 16) + 32 // source.shape[-1]
        there = device_runs.bytes_per_value(by_value, self._is_along, source.shape[-1])
        needs = Constraints(
            bytes_per_value=per_value, region_bytes=_BLOCK_BYTES, device_per_value=there
        )
        digest = functools.partial(_label_block, by_value, self._is_along, self._earlier)
        self._job = Job([Output((source,), needs, Digested(digest, self._shelve))])
        plan = self._job.passes[-1].stages.final
        held_bytes = min(room_bytes // 2, _SENT_BYTES) if plan.cluster else room_bytes // 2
        self._found = Components(Shelf(held_bytes), plan.grid)
        self._workers, self._room_bytes, self._lock = (
            plan.workers,
            room_bytes // 4,
            threading.Lock(),
        )
        self._split = max((axis for axis, cuts in enumerate(plan.grid) if len(cuts) > 1), default=0)

    def run(self) -> Components:
        found = self._found
        segments = (*self._shape[: self._split], len(found.grid[self._split]))
        self._before = found.shelf.workspace(segments, np.int64, self._room_bytes)
        self._job.run("labelling")
        # It refers back to us, which would keep the runs until the next garbage collection.
        del self._job
        if (pieces := _accumulate(self._before)) > _MAX_PIECES:
            raise _too_many()
        self._parents = parents = found.shelf.workspace((pieces,), np.uint32, self._room_bytes)
        for_each(self._join, sorted(found.blocks), self._workers)
        for start in range(0, pieces, _STEP):
            found.count = runs.number(
                parents.values, start, min(start + _STEP, pieces), found.count
            )
            parents.release()
        if found.count > MAX_LABELS:
            raise _too_many()
        for_each(self._renumber, sorted(found.blocks), self._workers)
        return found

    def _segments(self, cell: Shape) -> Values:
        """A block's entries in the table of segments."""
        index: Any = (*cell_box(self._found.grid, cell)[: self._split], cell[self._split], ...)
        return np.asarray(self._before.values[index])

    def _shelve(self, region: Region, block: tuple[Runs, Ints, Ints], run: Run) -> None:
        found, shape, (own, labels, begun) = self._found, shape_of(region), block
        begun = np.ascontiguousarray(begun[:: math.prod(shape[self._split : -1])])
        cell = tuple(p.cuts.count_below(part.first + 1) for p, part in zip(found.grid, region))
        self._segments(cell)[...] = np.diff(begun).reshape(shape[: self._split])
        self._before.release()
        starts, firsts, lasts, *rest = map(found.shelf.put, (*own[:3], labels, begun))
        bits = found.shelf.put(own.values) if self._by_value else None
        with self._lock:
            found.blocks[cell] = Block(shape, starts, firsts, lasts, bits, *rest)
            found.runs += len(labels)

    def _provisional(self, cell: Shape, labels: Values) -> IntArray:
        begun = self._found.shelf.get(self._found.blocks[cell].begun)
        shifts = self._segments(cell).reshape(-1) - begun[:-1]
        return np.asarray(labels + shifts[np.searchsorted(begun, labels, "right") - 1])

    def _earlier_cells(self, cell: Shape) -> Iterator[tuple[Shape, Shape]]:
        grid = self._found.grid
        choices = [
            (-1, 0, 1) if i in self._joined and len(p) > 1 else (0,) for i, p in enumerate(grid)
        ]
        for way in itertools.takewhile(any, itertools.product(*choices)):
            if (other := tuple(map(int.__add__, cell, way))) in self._found.blocks:
                yield other, way

    def _join(self, cell: Shape) -> None:
        shelf, blocks = self._found.shelf, self._found.blocks
        for other, way in self._earlier_cells(cell):
            both = blocks[cell], blocks[other]
            shift = (-both[1].shape[-1], 0, both[0].shape[-1])[way[-1] + 1]
            for reach in (0, 1)[abs(way[-1]) :]:
                steps = self._steps[self._steps[:, -1] == reach, :-1].tolist()
                facing = [rows for step in steps if (rows := _facing(*both, way, step)) is not None]
                if not facing:
                    continue
                rows = np.concatenate(facing, axis=1)
                lows, highs = rows.min(axis=1), rows.max(axis=1)
                mine, theirs = (b.load(shelf, low, high) for b, low, high in zip(both, lows, highs))
                pairs = runs.touching(mine, theirs, rows - lows[:, None], shift, reach)
                numbers = np.stack(
                    [self._provisional(cell, pairs[0]), self._provisional(other, pairs[1])]
                )
                with self._lock:
                    runs.unite(self._parents.values, numbers)
        self._parents.release()
        self._before.release()

    def _renumber(self, cell: Shape) -> None:
        shelf, block = self._found.shelf, self._found.blocks[cell]
        begun = shelf.get(block.begun)
        shifts = np.repeat(self._segments(cell).reshape(-1) - begun[:-1], np.diff(begun))
        final = self._parents.values[np.arange(len(shifts)) + shifts].view(np.int32)
        shelf.replace(block.labels, final.take(shelf.get(block.labels)))
        self._parents.release()
        self._before.release()


def _label_block(
    by_value: bool,
    is_along: bool,
    earlier: IntArray,
    region: Region,
    values: Sequence[Values],
    run: Run,
) -> Iterator[tuple[Runs, Ints, Ints]]:
    own = runs.find_runs(values[0], by_value, is_along)
    if len(own.firsts):
        connect = functools.partial(device_runs.connect, run.device) if run.device else runs.connect
        yield own, *connect(own, values[0].shape[:-1], earlier)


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


def _accumulate(counts: Workspace) -> int:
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
