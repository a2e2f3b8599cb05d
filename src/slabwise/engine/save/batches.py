"""Saves task by task, for a save that resumes or runs on a cluster. A task writes whole files."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.engine.run.sinks import Sink, TaskLog
from slabwise.formats.writer import BatchWriter, ManifestEntry
from slabwise.geometry.grids import Partition, regular_grid, touched_cells
from slabwise.geometry.indices import listed
from slabwise.geometry.regions import Region, Shape, box_of, crop, region_of
from slabwise.graph.barriers.passes import Constraints
from slabwise.graph.node import Node, Run, Values


class InBatches(TaskLog):
    """Knows which files earlier runs have finished. Their tasks may have had other shapes."""

    def __init__(
        self,
        shape: Shape,
        file_shape: Shape,
        writer: BatchWriter | None = None,
        done: Sequence[ManifestEntry] = (),
        receive: Callable[[ManifestEntry], None] = lambda entry: None,
    ) -> None:
        """`receive` is given the entry of each task that is finished. `explain` has no writer."""
        self._file_shape, self._writer, self._receive = file_shape, writer, receive
        self._grid = regular_grid(shape, file_shape)
        self._is_finished = np.zeros(tuple(map(len, self._grid)) if done else (), bool)
        for entry in done:
            self._flags(region_of(entry.box))[...] = True
        self.done = float(self._is_finished.mean())

    def _flags(self, task: Region) -> Values:
        return crop(self._is_finished, box_of(touched_cells(self._grid, task)))

    def _breaks(self, axis: int) -> Partition:
        """Where a finished file lies beside an unfinished one."""
        changes = np.nonzero(np.diff(self._is_finished, axis=axis))[axis]
        cuts = self._grid[axis]
        return Partition(cuts.length, cuts.cuts.pick(listed(np.unique(changes))))

    def has(self, task: Region) -> bool:
        return bool(self.done and self._flags(task).all())

    def add(self, task: Region, results: Sequence[Any]) -> None:
        self._receive(results[0])

    def sink(self, node: Node, constraints: Constraints) -> Sink:
        breaks = tuple(map(self._breaks, range(len(self._grid)))) if self.done else None
        sink = Sink([node], replace(constraints, files=self._file_shape, breaks=breaks))
        sink.open, sink.log = functools.partial(_Collector, self._writer), self
        return sink


class _Collector:
    def __init__(self, writer: BatchWriter | None, task: Region, argument: Any) -> None:
        assert writer
        self._batch = writer.open(box_of(task))

    def add(self, region: Region, values: Sequence[Values], run: Run) -> None:
        self._batch.write(box_of(region), values[0], run)

    def finish(self) -> ManifestEntry:
        return self._batch.commit()

    def close(self) -> None:
        self._batch.close()
