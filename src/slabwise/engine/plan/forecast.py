"""Chooses the order of a grid's regions, and forecasts their reads from a sample of them."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

from slabwise.engine.plan.footprint import Footprint, Reads, footprint
from slabwise.geometry.grids import (
    Grid,
    Partition,
    cell_count,
    cell_region,
    sample_cells,
)
from slabwise.geometry.indices import Stride
from slabwise.geometry.regions import Region, whole
from slabwise.graph.cache import ENTRY_OVERHEAD_BYTES
from slabwise.graph.node import Node

_SAMPLES = 12
_CUTS_SAMPLED = 3
_PASSES_OUT_OF_ORDER = 4
"""About what a stream costs when it is not read in its order."""


def with_gaps(expected: Forecast, roots: Sequence[Node], grid: Grid, total: Footprint) -> Forecast:
    """Adds what regions lose by cutting a file's runs shorter than the whole job does."""
    if not any(reader.part_order for reader in total.readers) or cell_count(grid) == 1:
        return expected
    one = footprint(roots, cell_region(grid, [p.longest_cell() for p in grid]))
    extra: float = max(one.gap_bytes * cell_count(grid) - total.gap_bytes, 0)
    # Scaled, so that a job that is all gaps anyway does not look amplified.
    extra *= total.distinct.bytes / (total.distinct.bytes + total.gap_bytes or 1)
    return replace(expected, reads=expected.reads + Reads(0, extra))


def axes_in_stream_order(roots: Sequence[Node], total: Footprint) -> list[int]:
    """The axes, beginning with the one along which a step moves furthest in a stream."""
    steps = stream_steps(roots, total)
    return sorted(range(len(steps)), key=lambda axis: -abs(steps[axis]))


def stream_steps(roots: Sequence[Node], total: Footprint) -> list[float]:
    """For each axis, how far one step along it moves in the sources that are streams."""
    shape = roots[0].shape
    steps = [0.0] * len(shape)
    if total.stream_bytes:
        corner = tuple(Stride(0, 1) for _ in shape)
        start = footprint(roots, corner).stream_start
        for axis, length in enumerate(shape):
            end = (*corner[:axis], Stride(length - 1, length), *corner[axis + 1 :])
            steps[axis] = (footprint(roots, end).stream_start - start) / max(length - 1, 1)
    return steps


@dataclass(frozen=True)
class Forecast:
    """What a pass is expected to read, if it visits its regions in `axis_order`."""

    reads: Reads
    axis_order: tuple[int, ...]
    """The order in which to visit regions; the last axis varies fastest."""
    cache_bytes: float
    """How much cache those reads rely on."""


def forecast(
    roots: Sequence[Node],
    grid: Grid,
    total: Footprint,
    capacity_bytes: int,
    workers: int,
    inner_axes: Sequence[int] = (),
) -> Forecast:
    """Orders the axes so that neighbours that share chunks meet in the cache, and counts reads.

    If a slab of regions fits in the cache, a sweep of such slabs reads each chunk once. The sweeps
    are then counted by sampling. `inner_axes` vary fastest, whatever they share.
    """
    measure = functools.cache(lambda region: footprint(roots, region).summed)
    sharing = [_sharing(measure, grid, axis) for axis in range(len(grid))]
    steps = stream_steps(roots, total)
    order = tuple(
        sorted(range(len(grid)), key=lambda i: (i in inner_axes, -abs(steps[i]), sharing[i]))
    )
    expected = _in_order(order, measure, sharing, grid, total, capacity_bytes, workers)
    if total.summed != total.distinct:
        # A region that asks for a chunk twice finds it in the cache, if its chunks fit there.
        one = footprint(roots, cell_region(grid, [p.longest_cell() for p in grid]))
        needed = workers * one.distinct.cached_bytes
        if needed <= capacity_bytes and one.summed.bytes:
            reads = expected.reads * (one.distinct.bytes / one.summed.bytes)
            reads = max(reads, total.distinct, key=lambda r: r.bytes)
            expected = Forecast(reads, order, max(expected.cache_bytes, needed))
    expected = with_gaps(expected, roots, grid, total)
    if not total.stream_bytes or cell_count(grid) == 1:
        return expected
    window = _stream_window(roots, grid, order, steps, workers)
    window = min(window, total.stream_bytes) + int(total.distinct.chunks) * ENTRY_OVERHEAD_BYTES
    if window > capacity_bytes:
        return Forecast(expected.reads * _PASSES_OUT_OF_ORDER, order, capacity_bytes)
    return Forecast(expected.reads, order, max(expected.cache_bytes, window))


def _stream_window(
    roots: Sequence[Node], grid: Grid, order: Sequence[int], steps: Sequence[float], workers: int
) -> int:
    """How much of a stream the cache must hold for it to be inflated once."""
    first = cell_region(grid, [0] * len(grid))

    def spanning(axes: Sequence[int], region: Region = first) -> Footprint:
        parts = (Stride(0, grid[i].length) if i in axes else part for i, part in enumerate(region))
        return footprint(roots, tuple(parts))

    chunk_bytes = max(r.chunk_bytes for r in spanning(()).readers or spanning(order).readers)
    typical = cell_region(grid, [p.longest_cell() for p in grid])
    # Regions under way lie side by side, and the cache drops the oldest chunk, used or not.
    window = 2 * (workers - 1) * spanning((), typical).stream_bytes + chunk_bytes
    for position, axis in enumerate(order):
        if len(grid[axis]) > 1:
            sweep = spanning(order[position + 1 :])
            second = cell_region(grid, [int(i == axis) for i in range(len(grid))])
            advance = spanning(order[position + 1 :], second).stream_start - sweep.stream_start
            # Unless the next sweep starts where this one ends, all along this axis are mixed.
            if steps[axis] < 0 or advance < sweep.stream_bytes - chunk_bytes:
                return window + spanning(order[position:]).stream_bytes
    return window


def _in_order(
    order: tuple[int, ...],
    measure: Callable[[Region], Reads],
    sharing: Sequence[float],
    grid: Grid,
    total: Footprint,
    capacity_bytes: int,
    workers: int,
) -> Forecast:
    everything = whole(tuple(partition.length for partition in grid))
    is_single = total.summed == total.distinct
    if is_single and not any(sharing):
        return Forecast(total.summed, order, 0)

    def spanning(region: Region, axes: Sequence[int]) -> Region:
        return tuple(everything[i] if i in axes else part for i, part in enumerate(region))

    # The first region starts on a chunk's edge, and so may touch fewer chunks than the others.
    candidates = [[p.longest_cell() for p in grid], [min(1, len(p) - 1) for p in grid]]
    typical = max((cell_region(grid, c) for c in candidates), key=lambda r: measure(r).bytes)
    one = measure(typical)
    in_flight = one.cached_bytes * (workers - 1 / max(one.chunks, 1))
    swept: Sequence[int] = ()
    cache_bytes = 0.0
    for position in range(len(order)):
        needed = measure(spanning(typical, order[position + 1 :])).cached_bytes + in_flight
        if sharing[order[position]] and needed <= capacity_bytes:
            swept, cache_bytes = order[position:], needed
            break
    is_caught = not any(sharing[axis] for axis in order if axis not in swept)
    if total.distinct.cached_bytes <= capacity_bytes and not (is_caught and is_single):
        return Forecast(total.distinct, order, total.distinct.cached_bytes)
    if is_caught:
        return Forecast(total.summed, order, cache_bytes or in_flight + one.cached_bytes)
    outer = tuple(Partition(p.length) if axis in swept else p for axis, p in enumerate(grid))
    return Forecast(_sampled(measure, outer, total), order, cache_bytes)


def reads_apart(roots: Sequence[Node], grid: Grid, total: Footprint) -> Reads:
    """What the cells read if each has a cache of its own, as the tasks on a cluster do."""

    @functools.cache
    def measure(region: Region) -> Reads:
        found = footprint(roots, region)
        return found.distinct + Reads(0, max(found.stream_bytes - found.distinct.bytes, 0))

    if not any(_sharing(measure, grid, axis) for axis in range(len(grid))):
        return total.distinct
    return _sampled(measure, grid, total)


def _sampled(measure: Callable[[Region], Reads], grid: Grid, total: Footprint) -> Reads:
    cells = sample_cells(grid, _SAMPLES)
    sampled = sum((measure(cell_region(grid, cell)) for cell in cells), Reads())
    return max(sampled * (cell_count(grid) / len(cells)), total.distinct, key=lambda r: r.bytes)


def _sharing(measure: Callable[[Region], Reads], grid: Grid, axis: int) -> float:
    """The part of their bytes that neighbours along `axis` have in common."""
    partition = grid[axis]
    if len(partition) == 1:
        return 0
    middle = cell_region(grid, [len(p) // 2 for p in grid])

    def bytes_between(first_cell: int, last_cell: int) -> float:
        part = Stride(partition.bounds(first_cell)[0], partition.bounds(last_cell)[1])
        return measure((*middle[:axis], part, *middle[axis + 1 :])).bytes

    first = max((len(partition) - 1 - _CUTS_SAMPLED) // 2, 0)
    last = min(first + _CUTS_SAMPLED, len(partition) - 1)
    apart = sum(bytes_between(cell, cell) for cell in range(first, last + 1))
    return 1 - bytes_between(first, last) / apart if apart else 0
