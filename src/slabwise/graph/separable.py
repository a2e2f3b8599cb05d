"""Filtering and resampling, one axis at a time.

The passes that shrink an axis go first, and then those that filter, each over the whole region.
The passes that enlarge go last, together, on tiles that stay in the processor's cache. That order
depends on the node alone, so any region gives the same bits.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from slabwise.geometry.grids import NaturalGrid
from slabwise.geometry.indices import IntArray
from slabwise.geometry.regions import (
    Box,
    Region,
    Shape,
    crop,
    even_edge,
    select,
    shape_of,
    slab_shape,
    tiles,
)
from slabwise.geometry.sampling import Sampling, Steps, Table
from slabwise.geometry.splines import OUTSIDE
from slabwise.graph.buffers import allocate, contiguous, item_bytes
from slabwise.graph.node import Node, Run, Values
from slabwise.kernels import jit, lines

_FLOAT = np.dtype(np.float64)
_LINES_TILE_SIZE = 2**17
_ENLARGED_TILE_SIZE = 2**19
_MOST_RUNS = 6
_LONGEST_ROW = 2**11
_WORK_PER_TERM = 8
"""What NumPy takes for one term of a sum, in the unit of `jit.is_worth_starting`."""


def constant_in(value: Any, dtype: np.dtype[Any]) -> Values:
    """A border's constant, converted as interpolated values are."""
    out = np.zeros((), dtype)
    if dtype.kind in "biu" and not (dtype.itemsize == 8 and isinstance(value, int | np.integer)):
        lines.store(np.array([value], float), out.reshape(1))
    elif dtype.kind in "iu":
        out[...] = min(max(int(value), np.iinfo(dtype).min), np.iinfo(dtype).max)
    elif dtype.kind in "fc" or value:
        out[...] = value
    return out


class Separable(Node):
    """Where every sampling only copies and the dtype stays, values of any dtype stay exact."""

    has_own_halo = True

    def __init__(
        self,
        name: str,
        source: Node,
        samplings: Mapping[int, Sampling],
        dtype: np.dtype[Any],
        cval: Any,
    ) -> None:
        shape = (samplings[i].length if i in samplings else n for i, n in enumerate(source.shape))
        super().__init__(tuple(shape), dtype, [source])
        self.name, self.samplings, self.cval = name, dict(sorted(samplings.items())), cval
        self._is_exact = dtype == source.dtype and all(s.only_copies for s in samplings.values())
        self._shrinking = [i for i, s in self.samplings.items() if s.merges or abs(s.scale) > 1]

    def describe(self) -> str:
        return f"{self.name} to {self.shape}, along axes {tuple(self.samplings)}"

    def _cost(self, input_costs: Sequence[int]) -> int:
        return 4 * input_costs[0]

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return tuple(None if i in self.samplings else p for i, p in enumerate(input_grids[0]))

    def _input_region(self, region: Region) -> Region:
        return tuple(
            self.samplings[i].request(part) if i in self.samplings else part
            for i, part in enumerate(region)
        )

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return [(self.inputs[0], self._input_region(region))]

    def working_bytes(self, region: Region, run: Run) -> int:
        shape, itemsize = list(shape_of(self._input_region(region))), 8
        if self._is_exact:
            itemsize = item_bytes(self.dtype)
        sizes, tables, line = [0], 0, 1
        for axis in (*self._shrinking, *(i for i in self.samplings if i not in self._shrinking)):
            sampling, length = self.samplings[axis], len(region[axis])
            span = min(
                length * sampling.width,
                int(abs(sampling.scale) * _extent(region[axis])) + sampling.width + 1,
            )
            taps = sampling.width if sampling.merges else sampling.order + 1
            taps = taps if sampling.coefficients is None else taps * len(sampling.coefficients)
            tables, line = tables + 40 * (length * taps + span), max(line, span)
            if axis in self._shrinking:
                shape[axis] = length
            elif sampling.kernel is not None or sampling.border.mode == "constant":
                shape[axis] = span - 2 * sampling.radius
            else:
                continue
            sizes.append(math.prod(shape))
        widest = max(
            max(sizes), math.prod(shape_of(region)), math.prod(shape_of(self._input_region(region)))
        )
        tile = max(min(run.tile_size, _ENLARGED_TILE_SIZE, 4 * widest), line)
        return itemsize * (max(map(sum, itertools.pairwise([0, *sizes]))) + 4 * tile) + tables

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        steps = {axis: sampling.steps(region[axis]) for axis, sampling in self.samplings.items()}
        terms = sum(sampling.width for sampling in self.samplings.values())
        compiles = jit.is_worth_starting(run.size * terms * _WORK_PER_TERM)
        work = _Work(self._is_exact, self.cval, compiles, run)
        passes = [(axis, steps[axis]) for axis in self._shrinking]
        tables: dict[int, Table] = {}
        for axis in (i for i in reversed(steps) if i not in self._shrinking):
            if steps[axis].extension is not None:
                passes.append((axis, steps[axis]._replace(table=None)))
            if (table := steps[axis].table) is not None:
                tables[axis] = table
        block = inputs[0]
        for number, (axis, some) in enumerate(passes, 1):
            block = work.along(
                block, axis, some, out if number == len(passes) and not tables else None
            )
        if block is not out:
            work.enlarge(block, tables, out)
        for axis, own in steps.items():
            if own.outside is not None:
                np.moveaxis(out, axis, 0)[own.outside] = constant_in(self.cval, self.dtype)
        return out


def _extent(indices: Any) -> int:
    return int(indices.last - indices.first)


def _resized(shape: Shape, axis: int, length: int) -> Shape:
    return (*shape[:axis], length, *shape[axis + 1 :])


class _Work:
    def __init__(self, is_exact: bool, cval: Any, compiles: bool, run: Run) -> None:
        self._is_exact, self._cval, self._compiles, self._run = is_exact, cval, compiles, run

    def along(self, block: Values, axis: int, steps: Steps, out: Values | None) -> Values:
        """All the steps of one axis, on tiles of whole lines."""
        extension, kernel, table, _ = steps
        length = longest = block.shape[axis] if extension is None else len(extension)
        length -= 0 if kernel is None else len(kernel) - 1
        if out is None:
            shape = _resized(block.shape, axis, length if table is None else len(table.rows))
            out = allocate(shape, block.dtype if self._is_exact else _FLOAT)
        copies = [] if extension is None else _copies(extension)
        others = _resized(block.shape, axis, 1)
        size = min(self._run.tile_size, _LINES_TILE_SIZE) // max(longest, block.shape[axis])
        for box in tiles(others, slab_shape(others, size)):
            self._run.check()
            box = (*box[:axis], slice(None), *box[axis + 1 :])
            tile, place = self._extended(crop(block, box), axis, copies, longest), crop(out, box)
            if kernel is not None:
                is_direct = table is None and place.flags.c_contiguous and place.dtype == _FLOAT
                slid = place if is_direct else allocate(_resized(tile.shape, axis, length), _FLOAT)
                lines.slide(tile, axis, kernel, slid, self._compiles)
                tile = slid
            if tile is not place:
                self._finish(tile, axis, table, place)
        return out

    def _extended(
        self, tile: Values, axis: int, copies: list[tuple[Any, Any]], length: int
    ) -> Values:
        dtype = tile.dtype if self._is_exact else _FLOAT
        if not copies:
            return contiguous(tile, dtype)
        out = allocate(_resized(tile.shape, axis, length), dtype)
        source, place = tile.swapaxes(0, axis), out.swapaxes(0, axis)
        for where, rows in copies:
            place[where] = constant_in(self._cval, dtype) if rows is None else source[rows]
        return out

    def _applied(self, tile: Values, axis: int, table: Table, out: Values | None = None) -> Values:
        if out is None:
            out = allocate(_resized(tile.shape, axis, len(table.rows)), tile.dtype)
        if not self._is_exact:
            lines.combine(tile, axis, *table, out, self._compiles)
        elif out.flags.c_contiguous:
            np.take(tile, table.rows[:, 0], axis, out, "clip")
        else:
            out[...] = self._applied(tile, axis, table)
        return out

    def _finish(self, tile: Values, axis: int, table: Table | None, place: Values) -> None:
        if table is None and tile.dtype == place.dtype:
            place[...] = tile
            return
        if table is None:
            lines.convert(tile, place, self._compiles)
        else:
            self._applied(tile, axis, table, place)

    def enlarge(self, block: Values, tables: dict[int, Table], out: Values) -> None:
        """Applies `tables`, which come innermost axis first, while rows are still few."""
        edges = _tile_shape(out.shape, list(tables), min(self._run.tile_size, _ENLARGED_TILE_SIZE))
        parts = {axis: list(_parts(table, edges[axis])) for axis, table in tables.items()}
        for box in tiles(out.shape, edges):
            self._run.check()
            chosen: list[Any] = [
                (axis, *parts[axis][box[axis].start // edges[axis]]) for axis in tables
            ]
            tile = self._gathered(block, box, {axis: rows for axis, rows, _ in chosen})
            for axis, _, table in chosen[:-1]:
                tile = self._applied(tile, axis, table)
            last: Any = chosen[-1] if chosen else (0, None, None)
            self._finish(tile, last[0], last[2], crop(out, box))

    def _gathered(self, block: Values, box: Box, rows: dict[int, slice | IntArray]) -> Values:
        index = [rows.get(axis, part) for axis, part in enumerate(box)]
        return contiguous(select(block, index), block.dtype if self._is_exact else _FLOAT)


def _copies(extension: IntArray) -> list[tuple[Any, Any]]:
    """Where to put which rows, or for None the constant. Slices copy far faster than lists do."""
    copies: list[tuple[Any, Any]] = []
    start, rows = 0, extension.tolist()
    while start < len(rows):
        if len(copies) == _MOST_RUNS:
            return [(slice(None), extension), (extension == OUTSIDE, None)]
        first, stop = rows[start], start + 1
        step = rows[stop] - first if stop < len(rows) else 0
        step = step if abs(step) <= 1 and OUTSIDE not in (first, first + step) else 0
        breaks = np.flatnonzero(extension[start:] != first + step * np.arange(len(rows) - start))
        stop = start + int(breaks[0]) if len(breaks) else len(rows)
        stop = min(stop, start + first + 1) if step < 0 else stop
        end = first + (step * (stop - start) or 1)
        picked = slice(first, end if end >= 0 else None, step or 1)
        copies.append((slice(start, stop), None if first == OUTSIDE else picked))
        start = stop
    return copies


def _parts(table: Table, edge: int) -> Iterator[tuple[slice | IntArray, Table]]:
    """For each tile along an axis: the input's rows that it needs, and its table over those."""
    for start in range(0, len(table.rows), edge):
        rows, weights = table.rows[start : start + edge], table.weights[start : start + edge]
        low, high = int(rows.min()), int(rows.max()) + 1
        if high - low <= len(rows) + rows.shape[1]:
            yield slice(low, high), Table(rows - low, weights)
        else:
            needed, places = np.unique(rows, return_inverse=True)
            yield needed, Table(places.reshape(rows.shape), weights)


def _tile_shape(shape: Shape, axes: Sequence[int], size: int) -> Shape:
    """Long rows, and otherwise even edges along `axes`, where each tile repeats a few inputs."""
    edges = [1] * len(shape)
    for axis in range(max(axes, default=0), len(shape))[::-1]:
        edges[axis] = even_edge(shape[axis], min(_LONGEST_ROW, size // 16) // math.prod(edges))
    rest = sorted((axis for axis in axes if axis < max(axes)), key=shape.__getitem__)
    for done, axis in enumerate(rest):
        room = size // math.prod(edges)
        edges[axis] = even_edge(shape[axis], int(room ** (1 / (len(rest) - done))))
    for axis in reversed(range(len(shape))):
        edges[axis] = even_edge(
            shape[axis], max(size * edges[axis] // math.prod(edges), edges[axis])
        )
    return tuple(edges)
