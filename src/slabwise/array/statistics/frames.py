"""Runs statistics that take several passes, for many frames at once.

A procedure is a generator for one frame. It yields an `Accumulator`, is sent that one's total over
the frame, as often as it likes, and returns its result. The frames of a batch advance together, so
that each round is one `Fold` over their chunks.
"""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.engine.run.jobs import run_passes
from slabwise.geometry.regions import Box, Region, Shape, crop, region_of, slab_shape, tiles
from slabwise.geometry.tuning import tuning
from slabwise.graph.barriers.barrier import along_whole
from slabwise.graph.barriers.passes import Constraints, Context, Fold, Passes
from slabwise.graph.barriers.reduction import reduced_shape
from slabwise.graph.barriers.totals import fold_tiles, largest_tile_size
from slabwise.graph.node import Node, Run, Values, natural_grid
from slabwise.graph.nodes.gather import in_any_order
from slabwise.graph.nodes.view import region_view
from slabwise.runtime.options import setting

_TILE_BYTES_PER_VALUE = 48
"""A bound on the temporaries of any accumulator."""
_LARGEST_TILE = 2**19
_MOST_FRAMES = 2**12


@dataclass(frozen=True)
class Accumulator:
    """How a statistic makes a total from each tile of a frame, and merges those."""

    part: Callable[..., Any]
    """The total of some values, given as one flat, contiguous array per node."""
    merge: Callable[[Any, Any], Any]
    """Joins two totals. It may reuse the first."""
    is_last: bool = True
    """False if another round is likely to follow, for which the chunks are worth keeping."""


Procedure = Generator[Accumulator, Any, Any]


def state_room_bytes() -> int:
    """How large one total may be."""
    return max(int(setting("memory") * tuning.accumulator_share), 2**12)


def run_per_frame(
    nodes: Sequence[Node], axes: Shape, start: Callable[[], Procedure], state_bytes: int, label: str
) -> Values:
    """Runs `per_frame` now."""
    passes = functools.partial(per_frame, axes=axes, start=start, state_bytes=state_bytes)
    return np.asarray(run_passes(in_any_order(nodes, axes), passes, label))


def per_frame(
    nodes: Sequence[Node],
    context: Context,
    axes: Shape,
    start: Callable[[], Procedure],
    state_bytes: int,
) -> Passes[Values]:
    """Runs `start()` over `axes` for each position on the other axes. None of `axes` is empty.

    It returns an array of objects, with length one along `axes`. A second node holds weights.
    """
    shape = nodes[0].shape
    results = np.empty(frames := reduced_shape(shape, axes), object)
    room_bytes = int(context.budget_bytes * tuning.held_share)
    batch_size = min(room_bytes // max(state_bytes, 2**10), _MOST_FRAMES)
    for batch in tiles(frames, slab_shape(frames, batch_size)) if results.size else ():
        parts = [region_view(node, along_whole(shape, axes, region_of(batch))) for node in nodes]
        answers = crop(results, batch)
        is_held = context.hold(answers.size * state_bytes)
        procedures = {frame: start() for frame in np.ndindex(answers.shape)}
        totals: dict[Shape, Any] = {}
        while accumulators := _advance(procedures, totals, answers):
            totals = yield _fold(parts, axes, accumulators, state_bytes)
        context.release(answers.size * state_bytes if is_held else 0)
    return results


def _advance(
    procedures: dict[Shape, Procedure], totals: dict[Shape, Any], answers: Values
) -> dict[Shape, Accumulator]:
    """Sends each frame its total, and gives what those that are not finished want next."""
    accumulators = {}
    for frame, procedure in list(procedures.items()):
        try:
            accumulators[frame] = procedure.send(totals.pop(frame, None))
        except StopIteration as stop:
            answers[frame] = stop.value
            del procedures[frame]
    return accumulators


def _fold(
    nodes: Sequence[Node], axes: Shape, accumulators: dict[Shape, Accumulator], state_bytes: int
) -> Fold:
    shape, grid = nodes[0].shape, None
    tile_size = min(4 * state_room_bytes() // _TILE_BYTES_PER_VALUE, _LARGEST_TILE)
    if len(nodes) > 1:
        # Sums of weights are floats, which are added in one order.
        grid = fold_tiles(shape, tuple(range(len(shape))), natural_grid(nodes))
        tile_size = largest_tile_size(grid)
    tile_size = min(tile_size, math.prod(shape[axis] for axis in axes))
    constraints = Constraints(
        fixed_bytes=tile_size * _TILE_BYTES_PER_VALUE + state_bytes,
        states=((axes, state_bytes),),
        keeps_chunks=not all(each.is_last for each in accumulators.values()),
    )
    partial = functools.partial(_totals_of, axes, accumulators, tile_size)
    return Fold(
        nodes, partial, functools.partial(_merged, accumulators), grid, constraints=constraints
    )


def _totals_of(
    axes: Shape,
    accumulators: Mapping[Shape, Accumulator],
    tile_size: int,
    region: Region,
    values: Sequence[Values],
    run: Run,
) -> dict[Shape, Any]:
    """The region's share of the total of each frame that it touches."""
    totals = {}
    positions = ([0] if i in axes else part.to_array().tolist() for i, part in enumerate(region))
    for frame in filter(accumulators.__contains__, itertools.product(*positions)):
        box: Box = tuple(
            slice(None) if i in axes else slice(n - part.first, n - part.first + 1)
            for i, (n, part) in enumerate(zip(frame, region))
        )
        own, blocks, total = accumulators[frame], [crop(block, box) for block in values], None
        for tile in tiles(blocks[0].shape, slab_shape(blocks[0].shape, tile_size)):
            run.check()
            more = own.part(*(crop(block, tile).ravel() for block in blocks))
            total = more if total is None else own.merge(total, more)
        totals[frame] = total
    return totals


def _merged(
    accumulators: Mapping[Shape, Accumulator], totals: dict[Shape, Any], more: dict[Shape, Any]
) -> dict[Shape, Any]:
    for frame, total in more.items():
        totals[frame] = (
            accumulators[frame].merge(totals[frame], total) if frame in totals else total
        )
    return totals
