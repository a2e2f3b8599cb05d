"""Saves in batches of whole files: the unit that is recorded, and that is a cluster's task.

Each batch is planned on its own, wherever it runs, so the driver's work does not grow with the
number of chunks.
"""

from __future__ import annotations

import contextlib
import functools
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace

import numpy as np

from slabwise.engine.plan.constraints import Constraints
from slabwise.engine.plan.planner import CHUNK_OVERHEAD_BYTES
from slabwise.engine.plan.reads import Footprint, axes_in_stream_order, footprint
from slabwise.engine.run.cluster import cluster_in_force
from slabwise.engine.run.executor import unchanged
from slabwise.engine.run.jobs import Job, Prerequisites
from slabwise.engine.run.sinks import Output, Streamed
from slabwise.formats.writer import BatchWriter, ManifestEntry
from slabwise.geometry.grids import (
    Grid,
    Partition,
    cell_count,
    largest_shape,
    middle_region,
    regions_of,
    regular_grid,
)
from slabwise.geometry.regions import Box, Region, Shape, box_of, crop, size_of, whole
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Node, Run, Values, natural_grid
from slabwise.graph.sources import readers_of
from slabwise.graph.view import part_of
from slabwise.runtime.progress import Progress, observed

_LARGEST_BATCH_BYTES = 2**32
_RECORDED_BATCHES = 32
"""How many to make of a small array, whose values may be slow to compute."""
_BATCHES_PER_THREAD = 4
_WORTHWHILE_SAVING = 0.8


def batch_grid(root: Node, reads: Footprint, file_shape: Shape, count: int) -> Grid:
    """Joins files, each time along the axis that saves the most work, into about `count` batches.

    Batches grow beyond that where it saves much, as when they would share their sources' chunks.
    """
    grid = regular_grid(root.shape, file_shape)
    total = max(root.nbytes, reads.distinct.bytes)
    goal = max(min(total / count, tuning.task_bytes), tuning.smallest_task_bytes)
    natural = natural_grid([root])
    while choices := [
        (round(_work(root, joined) / work, 2), -axis, joined)
        for work in [_work(root, grid)]
        for axis, cuts in enumerate(grid)
        if len(cuts) > 1
        for joined in [(*grid[:axis], _joined(cuts, natural[axis]), *grid[axis + 1 :])]
    ]:
        saving, _, joined = min(choices)
        size = total * math.prod(largest_shape(joined)) / root.size
        is_worthwhile = (
            saving < _WORTHWHILE_SAVING and cell_count(joined) >= count // _BATCHES_PER_THREAD
        )
        if size > (_LARGEST_BATCH_BYTES if is_worthwhile else goal):
            break
        grid = joined
    return grid


def _joined(cuts: Partition, natural: Partition | None) -> Partition:
    """Twice as long, or a little more if that ends where the source's chunks do."""
    edge = cuts.longest
    common = edge if natural is None else math.lcm(edge, natural.longest)
    return Partition.regular(cuts.length, common if edge < common <= 5 * edge else 2 * edge)


def _work(root: Node, grid: Grid) -> float:
    """Per value, of a batch in the middle."""
    region = middle_region(grid)
    found = footprint([root], region)
    reading = found.distinct.bytes + found.distinct.chunks * CHUNK_OVERHEAD_BYTES + found.gap_bytes
    return (found.work + reading) / size_of(region)


def save_batches(
    node: Node,
    writer: BatchWriter,
    needs: Constraints,
    label: str,
    done: Sequence[ManifestEntry],
    receive: Callable[[ManifestEntry], None],
) -> None:
    """All that `done` does not cover."""
    is_done = _Coverage(node.shape, writer.file_shape, done)
    if not node.size or is_done(box_of(whole(node.shape))):
        return
    first, cluster = Prerequisites(node), cluster_in_force()
    with unchanged(readers_of([node])), first.running(label):
        count = _BATCHES_PER_THREAD * cluster.threads if cluster else _RECORDED_BATCHES
        reads = footprint([first.root], whole(node.shape))
        grid = batch_grid(first.root, reads, writer.file_shape, count)
        regions = regions_of(grid, axes_in_stream_order([first.root], reads))
        boxes = (box for box in map(box_of, regions) if not is_done(box))
        task = functools.partial(
            _save_batch,
            first.root,
            writer,
            replace(needs, repeats=cell_count(grid), is_passing=True),
        )
        finished = is_done.fraction

        def show(share: float, label: str, part: float) -> None:
            progress.update(finished + part * share)

        def here() -> Iterator[tuple[Box, ManifestEntry]]:
            for box in boxes:
                with observed(functools.partial(show, is_done.missing(box))):
                    entry = task(box)
                yield box, entry

        with Progress(label, node.nbytes, finished) as progress, contextlib.ExitStack() as stack:
            results: Iterator[tuple[Box, ManifestEntry]] = here()
            if cluster:
                found = cluster.results(
                    label, [first.root], task, boxes, lambda: progress.update(finished)
                )
                results = stack.enter_context(contextlib.closing(found))
            for box, entry in results:
                receive(entry)
                finished += is_done.missing(box)
                progress.update(min(finished, 1))


class _Coverage:
    """Which files earlier runs have finished. Their batches may have had other shapes."""

    def __init__(self, shape: Shape, file_shape: Shape, done: Sequence[ManifestEntry]) -> None:
        self._file_shape = file_shape
        counts = tuple(map(len, regular_grid(shape, file_shape)))
        self._flags = np.zeros(counts, bool) if done else np.broadcast_to(False, counts)
        for entry in done:
            self._of(entry.box)[...] = True
        self.fraction = float(self._flags.mean()) if done else 0.0

    def _of(self, box: Box) -> Values:
        pairs = zip(box, self._file_shape)
        return crop(self._flags, tuple(slice(b.start // n, -(-b.stop // n)) for b, n in pairs))

    def __call__(self, box: Box) -> bool:
        return bool(self.fraction and self._of(box).all())

    def missing(self, box: Box) -> float:
        """The fraction of all files that are in the box and not finished."""
        flags = self._of(box)
        return (flags.size - int(self.fraction and flags.sum())) / self._flags.size


def _save_batch(root: Node, writer: BatchWriter, needs: Constraints, box: Box) -> ManifestEntry:
    def accept(region: Region, values: Sequence[Values], run: Run) -> None:
        moved = tuple(own.shifted(b.start) for own, b in zip(region, box))
        batch.write(box_of(moved), values[0], run)

    with contextlib.closing(writer.open(box)) as batch:
        Job([Output((part_of(root, box),), needs, Streamed(accept))]).run("saving")
        return batch.commit()
