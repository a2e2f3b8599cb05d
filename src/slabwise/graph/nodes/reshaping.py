"""The two nodes that any reshape is made of: one joins adjacent axes, and one splits an axis."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from slabwise.geometry.grids import NaturalGrid, Partition
from slabwise.geometry.indices import Indices, IntArray, Stride, is_contiguous, listed
from slabwise.geometry.regions import (
    Region,
    Shape,
    enclosing_slab,
    select,
    shape_of,
    size_of,
    whole,
)
from slabwise.graph.node import Node, Run, Values, deliver
from slabwise.runtime.buffers import allocate

MOST_LISTED = 2**20
"""For more positions than this that are not adjacent, all that lies between them is read too."""


def _along(axis: int, index: slice | IntArray) -> list[slice | IntArray]:
    return [*[slice(None)] * axis, index]


class Unflattened(Node):
    """The input with one axis reshaped to `lead`."""

    def __init__(self, source: Node, lead: Shape, axis: int = 0) -> None:
        shape = (*source.shape[:axis], *lead, *source.shape[axis + 1 :])
        super().__init__(shape, source.dtype, [source])
        self._lead, self._axis = lead, axis

    def describe(self) -> str:
        return f"reshape to {self.shape}"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        before, (own, *after) = input_grids[0][: self._axis], input_grids[0][self._axis :]
        if own is None:
            return *before, *[None] * len(self._lead), *after
        row = math.prod(self._lead[1:])
        rows = Partition(self._lead[0], listed(own.on_multiples(row).cuts.to_array() // row))
        return *before, rows, *map(Partition, self._lead[1:]), *after

    def _own(self, region: Region) -> Region:
        return region[self._axis : self._axis + len(self._lead)]

    def _positions(self, own: Region) -> IntArray:
        mesh = np.ix_(*(indices.to_array() for indices in own))
        return np.asarray(np.ravel_multi_index(mesh, self._lead)).reshape(-1)

    def _flat(self, own: Region) -> Indices:
        ends = np.ravel_multi_index([(part.first, part.last) for part in own], self._lead)
        span = Stride(int(ends[0]), int(ends[1]) + 1)
        is_listed = size_of(own) < len(span) and size_of(own) <= MOST_LISTED
        return listed(self._positions(own)) if is_listed else span

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        before, after = region[: self._axis], region[self._axis + len(self._lead) :]
        return [(self.inputs[0], (*before, self._flat(self._own(region)), *after))]

    def working_bytes(self, region: Region, run: Run) -> int:
        own = self._own(region)
        return self.result_bytes(region) + 24 * size_of(own) if size_of(own) > MOST_LISTED else 0

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        values, own = inputs[0], self._own(region)
        if values.shape[self._axis] != size_of(own):
            positions = self._positions(own)
            values = select(values, _along(self._axis, positions - positions[0]))
        return deliver(values.reshape(shape_of(region)), out)


class Flattened(Node):
    """The input with `count` axes, from `axis` on, joined into one."""

    def __init__(self, source: Node, axis: int, count: int) -> None:
        self._axis, self._joined = axis, source.shape[axis : axis + count]
        shape = (*source.shape[:axis], math.prod(self._joined), *source.shape[axis + count :])
        super().__init__(shape, source.dtype, [source])

    def describe(self) -> str:
        return f"reshape to {self.shape}"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        grid, axis = input_grids[0], self._axis
        own, row = grid[axis], math.prod(self._joined[1:])
        if own is not None:
            own = Partition(self.shape[axis], own.cuts.scaled(row, 0))
        return *grid[:axis], own, *grid[axis + len(self._joined) :]

    def _parts(self, flat: Indices) -> list[Region]:
        """Of the joined axes: a few boxes that follow each other, or one that holds all."""
        if is_contiguous(flat):
            return list(_boxes(flat.first, flat.last + 1, self._joined))
        if len(flat) > MOST_LISTED:
            return [enclosing_slab(flat.first, flat.last, self._joined)]
        places = np.unravel_index(flat.to_array(), self._joined)
        return [tuple(listed(np.unique(own)) for own in places)]

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        before, (flat, *after) = region[: self._axis], region[self._axis :]
        return [(self.inputs[0], (*before, *part, *after)) for part in self._parts(flat)]

    def working_bytes(self, region: Region, run: Run) -> int:
        flat = region[self._axis]
        places = 0 if is_contiguous(flat) else 16 * len(flat) * len(self._joined)
        return self.result_bytes(region) + places

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        axis, flat, shape = self._axis, region[self._axis], shape_of(region)
        if not is_contiguous(flat):
            (part,), places = self._parts(flat), np.unravel_index(flat.to_array(), self._joined)
            index = [indices.rank(own) for indices, own in zip(part, places)]
            return deliver(inputs[0][(*[slice(None)] * axis, *index)], out)  # type: ignore[arg-type]
        pieces = [values.reshape(*shape[:axis], -1, *shape[axis + 1 :]) for values in inputs]
        if len(pieces) == 1:
            return deliver(pieces[0], out)
        return np.concatenate(pieces, axis, allocate(shape, self.dtype) if out is None else out)


def _boxes(start: int, stop: int, shape: Shape) -> Iterator[Region]:
    """The boxes that make up the flat positions from `start` up to `stop`, in order."""
    row = math.prod(shape[1:])
    while start < stop:
        first, rest = divmod(start, row)
        if not rest and stop - start >= row:
            end = stop // row * row
            yield Stride(first, stop // row), *whole(shape[1:])
        else:
            end = min(stop, (first + 1) * row)
            inner = _boxes(rest, end - first * row, shape[1:])
            yield from ((Stride(first, first + 1), *box) for box in inner)
        start = end
