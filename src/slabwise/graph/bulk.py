"""Fills a region from many chunks at once, so that Python does next to nothing for each."""

from __future__ import annotations

import itertools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from slabwise.geometry.grids import cell_array, cells_in
from slabwise.geometry.regions import Region, Shape
from slabwise.geometry.tuning import tuning
from slabwise.graph.cache import Busy, chunk_cache
from slabwise.graph.node import Run, Values
from slabwise.graph.reader import Reader
from slabwise.kernels.cpu import jit
from slabwise.kernels.cpu.chunks.placing import Placement
from slabwise.runtime.buffers import allocate

_MOST_CELLS = 2**10
_BYTES_PER_TILE_VALUE = 16
"""That is a 32nd of a worker's budget, and at most 8 MB."""
_WORK_PER_CHUNK = 2**16
"""What Python takes to read a chunk by itself, in the unit of `jit.is_worth_starting`."""


def repays_bulk(size: int, chunks: Shape) -> bool:
    """Whether a job on `size` values should read or write chunks of this shape in compiled code."""
    if size < tuning.smallest_bulk_size:
        return False
    return jit.is_worth_starting(size + size // math.prod(chunks) * _WORK_PER_CHUNK)


def suits_bulk(reader: Reader, size: int) -> bool:
    return repays_bulk(size, reader.chunks) and reader.bulk_order is not None


def chunks_at_once(chunk_bytes: int, run: Run) -> int:
    """How many chunks a worker may hold beside what the planner knows of."""
    return min(_BYTES_PER_TILE_VALUE * run.tile_size // chunk_bytes, _MOST_CELLS)


def fill_in_bulk(
    reader: Reader,
    region: Region,
    out: Values,
    run: Run,
    table: Values | None = None,
    ufunc: Any = None,
) -> None:
    """`table` and `ufunc` are those of `Placement`."""
    assert reader.bulk_order
    placement = Placement(region, out, reader.chunks, reader.bulk_order, reader.dtype, table, ufunc)
    room = chunks_at_once(reader.chunk_bytes, run)
    # Threads that need the same chunks share out the decoding, a few chunks at a time.
    count = max(4 * room, 1) if run.keeps_chunks else _MOST_CELLS
    wanted, postponed = cells_in(reader.grid, region), list[Shape]()
    while cells := list(itertools.islice(wanted, _MOST_CELLS)):
        run.check()
        cells = _place_cached(reader, cells, placement)
        for start in range(0, len(cells), count):
            some = cells[start : start + count]
            left = _read(reader, some, placement, run) if room else some
            postponed += _read_singly(reader, left, placement, run, wait=False)
    _read_singly(reader, postponed, placement, run, wait=True)


def _read_singly(
    reader: Reader, cells: list[Shape], placement: Placement, run: Run, wait: bool
) -> list[Shape]:
    """Without `wait`, it gives the cells that another thread is decoding."""
    absent, busy = [], []
    for cell in cells:
        run.check()
        try:
            if (chunk := reader.cached(cell, run.keeps_chunks, wait)) is None:
                absent.append(cell)
            else:
                placement.put(cell_array([cell]), [chunk])
        except Busy:
            busy.append(cell)
    _place(reader, absent, [None] * len(absent), placement)
    return busy


def _place(
    reader: Reader, cells: Sequence[Shape], chunks: Sequence[Values | None], placement: Placement
) -> None:
    if stored := [chunk for chunk in chunks if chunk is not None]:
        placement.put(cell_array([c for c, own in zip(cells, chunks) if own is not None]), stored)
    if len(stored) < len(chunks):
        absent = cell_array([cell for cell, own in zip(cells, chunks) if own is None])
        placement.put_constant(absent, np.asarray(reader.fill_value, reader.dtype))


def _place_cached(reader: Reader, cells: list[Shape], placement: Placement) -> list[Shape]:
    """Places the chunks that are in the cache, and gives the cells that are left."""
    if not (found := chunk_cache.peek_many(zip(itertools.repeat(reader.cache_name), cells))):
        return cells
    _place(reader, held := _cells_of(found), [*found.values()], placement)
    return [*itertools.filterfalse(set(held).__contains__, cells)]


def _cells_of(keys: Iterable[tuple[Any, Shape]]) -> list[Shape]:
    return [*map(operator.itemgetter(1), keys)]


def _read(reader: Reader, cells: list[Shape], placement: Placement, run: Run) -> list[Shape]:
    """Gives the cells that another thread has, and those that must be read one by one."""
    keys, order = [*zip(itertools.repeat(reader.cache_name), cells)], reader.bulk_order or ()
    with chunk_cache.claiming(keys, reader.chunk_bytes, run.keeps_chunks) as claim:
        if not (cells := _cells_of(claim.free)):
            return _cells_of(claim.taken)
        shape = tuple(reader.chunks[axis] for axis in order)
        kept = [allocate(shape, reader.dtype, populates=False) for _ in range(claim.count)]
        unread = reader.read_many(cells, cell_array(cells), placement, kept, run.check)
        axes = sorted(range(len(order)), key=order.__getitem__)
        for key, chunk in zip(claim.free, kept):
            if key[1] not in unread:
                claim.chunks[key] = chunk.transpose(axes)
    return [*unread, *_cells_of(claim.taken)]
