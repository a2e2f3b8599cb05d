"""Runs statistics that take several passes, for many frames at once.

A procedure is a generator for one frame. It yields a `Tally` and is sent the tally's total over
the frame, as often as it likes, and returns its result. The frames of a batch advance together,
so that each round is one pass over their chunks.
"""

from __future__ import annotations

import itertools
import math
import threading
from collections.abc import Callable, Generator, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.engine.plan.constraints import Constraints
from slabwise.engine.run.jobs import Job
from slabwise.engine.run.sinks import Digested, Output
from slabwise.geometry.index_map import IndexMap, Selection
from slabwise.geometry.regions import Box, Region, Shape, crop, slab_shape, tiles
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.view import view
from slabwise.runtime import budget as budget
from slabwise.runtime.options import setting

_TILE_BYTES_PER_VALUE = 48
"""A bound on the temporaries of any tally."""
_LARGEST_TILE = 2**19


@dataclass(frozen=True)
class Tally:
    part: Callable[..., Any]
    """The total of some values, given as one flat, contiguous array per node."""
    merge: Callable[[Any, Any], Any]
    """Joins two totals, in any order. It may reuse the first."""


Procedure = Generator[Tally, Any, Any]


def state_room_bytes() -> int:
    """How large one total may be, given that each worker holds a few."""
    return max(int(setting("memory")) // (32 * int(setting("workers"))), 2**12)


def run_per_frame(
    nodes: Sequence[Node],
    axes: Shape,
    start: Callable[[], Procedure],
    state_bytes: int,
    label: str,
) -> Values:
    """Runs `start()` over `axes` for each position on the other axes. None of `axes` is empty.

    Returns an array of objects, with length one along `axes`.
    """
    shape = nodes[0].shape
    frames = tuple(1 if axis in axes else n for axis, n in enumerate(shape))
    results = np.empty(frames, object)
    batch_size = min(int(setting("memory")) // (4 * max(state_bytes, 2**10)), 2**12)
    for batch in tiles(frames, slab_shape(frames, batch_size)) if results.size else ():
        chosen = {
            axis: Selection.of_range(range(part.start, part.stop))
            for axis, part in enumerate(batch)
            if axis not in axes
        }
        parts = tuple(view(node, IndexMap.along(shape, chosen)) for node in nodes)
        answers = crop(results, batch)
        with budget.reserve(answers.size * state_bytes, 0):
            _run_batch(parts, axes, start, answers, state_bytes, label)
    return results


def _run_batch(
    nodes: tuple[Node, ...],
    axes: Shape,
    start: Callable[[], Procedure],
    answers: Values,
    state_bytes: int,
    label: str,
) -> None:
    procedures = {frame: start() for frame in np.ndindex(answers.shape)}
    totals: dict[Shape, Any] = {}
    while True:
        tallies = {}
        for frame, procedure in list(procedures.items()):
            try:
                tallies[frame] = procedure.send(totals.pop(frame, None))
            except StopIteration as stop:
                answers[frame] = stop.value
                del procedures[frame]
        if not tallies:
            return
        totals = _one_pass(nodes, axes, tallies, state_bytes, label)


def _one_pass(
    nodes: tuple[Node, ...], axes: Shape, tallies: dict[Shape, Tally], state_bytes: int, label: str
) -> dict[Shape, Any]:
    totals: dict[Shape, Any] = {}
    lock = threading.Lock()
    tile_size = min(4 * state_room_bytes() // _TILE_BYTES_PER_VALUE, _LARGEST_TILE)
    tile_size = min(tile_size, math.prod(nodes[0].shape[axis] for axis in axes))

    def digest(region: Region, values: Sequence[Values], run: Run) -> Iterator[tuple[Shape, Any]]:
        positions = (
            [0] if i in axes else part.to_array().tolist() for i, part in enumerate(region)
        )
        for frame in itertools.product(*positions):
            if (tally := tallies.get(frame)) is None:
                continue
            box: Box = tuple(
                slice(None) if i in axes else slice(n - part.first, n - part.first + 1)
                for i, (n, part) in enumerate(zip(frame, region))
            )
            blocks, total = [crop(block, box) for block in values], None
            for tile in tiles(blocks[0].shape, slab_shape(blocks[0].shape, tile_size)):
                run.check()
                more = tally.part(*(crop(block, tile).ravel() for block in blocks))
                total = more if total is None else tally.merge(total, more)
            yield frame, total

    def take(region: Region, part: tuple[Shape, Any], run: Run) -> None:
        frame, total = part
        with lock:
            is_first = frame not in totals
            totals[frame] = total if is_first else tallies[frame].merge(totals[frame], total)

    needs = Constraints(fixed_bytes=tile_size * _TILE_BYTES_PER_VALUE + 2 * state_bytes)
    Job([Output(nodes, needs, Digested(digest, take))]).run(label)
    return totals
