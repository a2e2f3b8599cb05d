"""Runs the passes of a `Separable` node on the CPU, in tiles that fit the processor's cache."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.geometry.indices import IntArray
from slabwise.geometry.interpolation.sampling import Steps, Table
from slabwise.geometry.interpolation.splines import OUTSIDE
from slabwise.geometry.regions import (
    Box,
    Shape,
    crop,
    even_edge,
    resized,
    select,
    slab_shape,
    tiles,
)
from slabwise.graph.node import Run, Values
from slabwise.kernels.cpu.filters import sliding, windows
from slabwise.kernels.cpu.interpolation import enlarging, lines
from slabwise.kernels.cpu.lanes import LANES
from slabwise.runtime.buffers import allocate, contiguous

_FLOAT = np.dtype(np.float64)
_LINES_TILE_SIZE = 2**17
ENLARGED_TILE_SIZE = 2**19
_TILES_PER_CALL = 64
_RING_SIZE = 2**16
_DEEPEST_TILE = 512
_HIGHEST_RING = 128
_VALUES_PER_CALL = 2**25
_MOST_RUNS = 6
_LONGEST_ROW = 2**11

Copies = list[tuple[Any, Any]]
"""Pairs of where to write and which rows to copy there. None for the rows means the constant."""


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


class Work:
    """Runs the passes for one region, with compiled kernels if `compiles`, and else with NumPy."""

    def __init__(self, is_exact: bool, cval: Any, compiles: bool, run: Run) -> None:
        self._is_exact, self._cval, self._compiles, self._run = is_exact, cval, compiles, run

    def along(self, block: Values, axis: int, steps: Steps, out: Values | None) -> Values:
        """Extends, filters and resamples `block` along one axis, in tiles of whole lines."""
        extension, kernel, table, _ = steps
        length = longest = block.shape[axis] if extension is None else len(extension)
        length -= 0 if kernel is None else len(kernel) - 1
        if out is None:
            shape = resized(block.shape, axis, length if table is None else len(table.rows))
            out = allocate(shape, block.dtype if self._is_exact else _FLOAT)
        copies = [] if extension is None else _copies(extension)
        others = resized(block.shape, axis, 1)
        size = min(self._run.tile_size, _LINES_TILE_SIZE)
        if kernel is not None and table is None and self._slides(kernel, block, out):
            # The compiled pass makes its own tiles, and needs only two numbers for each line.
            size *= min(max(longest // 2, 1), _TILES_PER_CALL)
        size //= max(longest, block.shape[axis])
        for box in tiles(others, slab_shape(others, size)):
            self._run.check()
            box = (*box[:axis], slice(None), *box[axis + 1 :])
            tile, place = crop(block, box), crop(out, box)
            if kernel is None or extension is None:
                tile = self._extended(tile, axis, copies, longest)
            else:
                is_direct = table is None and place.dtype == _FLOAT
                slid = place if is_direct else allocate(resized(tile.shape, axis, length), _FLOAT)
                self._slide(tile, axis, extension, copies, kernel, slid)
                tile = slid
            if tile is not place:
                self._finish(tile, axis, table, place)
        return out

    def _slides(self, kernel: Values, block: Values, out: Values) -> bool:
        """Whether the compiled pass can go straight from `block` to `out`."""
        window = sliding.Window(len(kernel), kernel, 1.0)
        return self._compiles and out.dtype == _FLOAT and sliding.takes(window, block, _FLOAT, out)

    def _slide(
        self, tile: Values, axis: int, rows: IntArray, copies: Copies, kernel: Values, out: Values
    ) -> None:
        weights = kernel[len(kernel) // 2 :]
        if self._slides(kernel, tile, out):
            window, room_bytes = sliding.Window(len(kernel), weights, 1.0), self._run.tile_size * 8
            sliding.slide(window, tile, axis, rows, self._cval, out, room_bytes)
            return
        tile = self._extended(tile, axis, copies, len(rows))
        step = math.prod(tile.shape[axis + 1 :])
        slid = allocate((tile.size - (len(kernel) - 1) * step,), _FLOAT)
        with np.errstate(invalid="ignore", over="ignore"):
            windows.correlate(tile.reshape(-1), step, weights, 1.0, slid)
        out[...] = windows.laid_out(slid, out.shape, tile)

    def _extended(self, tile: Values, axis: int, copies: Copies, length: int) -> Values:
        dtype = tile.dtype if self._is_exact else _FLOAT
        if not copies:
            return contiguous(tile, dtype)
        out = allocate(resized(tile.shape, axis, length), dtype)
        source, place = tile.swapaxes(0, axis), out.swapaxes(0, axis)
        for where, rows in copies:
            place[where] = constant_in(self._cval, dtype) if rows is None else source[rows]
        return out

    def _applied(self, tile: Values, axis: int, table: Table, out: Values | None = None) -> Values:
        if out is None:
            out = allocate(resized(tile.shape, axis, len(table.rows)), tile.dtype)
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
        """Applies the `tables` of all axes that grow, tile by tile.

        They come with the last axis first. It is the slowest, so it runs while there are few rows.
        """
        last_three = [out.ndim - 1, out.ndim - 2, out.ndim - 3]
        is_fused = self._compiles and list(tables) == last_three
        if is_fused and enlarging.takes(block, [*tables.values()], out):
            self._enlarge_at_once(block, [*tables.values()][::-1], out)
            return
        edges = _tile_shape(out.shape, list(tables), min(self._run.tile_size, ENLARGED_TILE_SIZE))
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

    def _enlarge_at_once(self, block: Values, tables: list[Table], out: Values) -> None:
        size = min(self._run.tile_size, _RING_SIZE) // tables[0].rows.shape[1]
        width = even_edge(out.shape[-1], size // 32)
        height = even_edge(out.shape[-2], min(size // max(width, LANES), _HIGHEST_RING))
        strips = max(_VALUES_PER_CALL // (min(_DEEPEST_TILE, out.shape[-3]) * height * width), 1)
        edges = (_DEEPEST_TILE, strips * height, width)
        for box in tiles(out.shape, (1,) * (out.ndim - 3) + edges):
            self._run.check()
            outer = tuple(part.start for part in box[:-3])
            z, y, x = (Table(t.rows[part], t.weights[part]) for t, part in zip(tables, box[-3:]))
            enlarging.enlarge(block[outer], z, y, x, out[outer + box[-3:]], height)

    def _gathered(self, block: Values, box: Box, rows: dict[int, slice | IntArray]) -> Values:
        index = [rows.get(axis, part) for axis, part in enumerate(box)]
        return contiguous(select(block, index), block.dtype if self._is_exact else _FLOAT)


def _copies(extension: IntArray) -> Copies:
    """Turns a list of rows into a few slices where it can, since slices copy far faster."""
    copies: Copies = []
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
    """The shape of a tile of about `size` voxels.

    It has long rows, and similar edges along `axes`, since neighbouring tiles share inputs there.
    """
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
