"""Moves values between whole chunks and their places in a region, for many chunks in one call."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.indices import IntArray, Stride, is_contiguous
from slabwise.geometry.regions import Region, Shape
from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.pointers import DATA_OFFSET, address_of, call, pointer

_COPY, _LOOK_UP, _MAXIMUM, _MINIMUM = range(4)
COMBINED = {np.maximum: _MAXIMUM, np.minimum: _MINIMUM}
"""The ufuncs that can combine a chunk's whole numbers with what is in their place already."""

# A layout is a list of int64. It begins with these fields:
_RANK, _VALUES, _TABLE, _HEAD = range(4)
# Then each axis has these, the slowest first. Strides are in bytes. The region's positions are
# either at the address `_LIST`, or go from `_FIRST` by `_STEP`. The last three are for the kernel.
_AXIS, _EDGE, _CHUNK_STRIDE, _STRIDE, _LENGTH, _LIST, _FIRST, _STEP, _START, _STOP, _AT = range(11)
_FIELDS = 11

FROM_CHUNK, FROM_ONE_VALUE, TO_CHUNK = range(3)
_SHORT_ROW = 5


def _positions_below(axis: Any, limit: int) -> Any:
    if axis[_LIST] == 0:
        return min(max(-((axis[_FIRST] - limit) // axis[_STEP]), 0), axis[_LENGTH])
    positions, low, high = pointer(axis[_LIST], np.int64), 0, axis[_LENGTH]
    while low < high:
        middle = (low + high) >> 1
        if positions[middle] < limit:
            low = middle + 1
        else:
            high = middle
    return low


def _position(axis: Any, i: int) -> Any:
    return pointer(axis[_LIST], np.int64)[i] if axis[_LIST] else axis[_FIRST] + i * axis[_STEP]


@functools.cache
def _placing(stored_name: str, wanted_name: str, operation: int) -> Callable[..., Any]:
    stored, wanted = np.dtype(stored_name).type, np.dtype(wanted_name).type
    stored_bytes, wanted_bytes = np.dtype(stored).itemsize, np.dtype(wanted).itemsize

    def _place(layout: int, cell_address: int, chunk: int, direction: int) -> None:
        head, cell = pointer(layout, np.int64), pointer(cell_address, np.int64)
        rank, table, axes = head[_RANK], pointer(head[_TABLE], wanted), layout + 8 * _HEAD
        scale = 0 if direction == FROM_ONE_VALUE else 1
        planes = 1
        for a in range(rank):
            axis = pointer(axes + 8 * _FIELDS * a, np.int64)
            origin = cell[axis[_AXIS]] * axis[_EDGE]
            axis[_START] = axis[_AT] = _positions_below(axis, origin)
            axis[_STOP] = _positions_below(axis, origin + max(axis[_EDGE], 1))
            # From here on, `chunk` is where position 0 of the array would lie.
            chunk -= origin * axis[_CHUNK_STRIDE] * scale
            planes *= axis[_STOP] - axis[_START] if a < rank - 2 else 1
        rows = pointer(axes + 8 * _FIELDS * (rank - 2), np.int64)
        columns = pointer(axes + 8 * _FIELDS * (rank - 1), np.int64)
        start, count, step = columns[_START], columns[_STOP] - columns[_START], columns[_STRIDE]
        chunk_step, listed = columns[_CHUNK_STRIDE] * scale, 0
        if columns[_LIST] and scale:
            listed = columns[_LIST] + 8 * start
        else:
            chunk += _position(columns, start) * chunk_step
            chunk_step *= columns[_STEP]
        if chunk_step == step == 0:
            count = 1
        is_dense = listed == 0 and chunk_step == stored_bytes and step == wanted_bytes
        for _ in range(planes):
            in_chunk, in_values, carry = chunk, head[_VALUES] + start * step, 1
            for a in range(rank - 3, -1, -1):
                axis = pointer(axes + 8 * _FIELDS * a, np.int64)
                in_chunk += _position(axis, axis[_AT]) * axis[_CHUNK_STRIDE] * scale
                in_values += axis[_AT] * axis[_STRIDE]
                axis[_AT] += carry
                carry = 1 if axis[_AT] == axis[_STOP] else 0
                if carry:
                    axis[_AT] = axis[_START]
            for row in range(rows[_START], rows[_STOP]):
                source = in_chunk + _position(rows, row) * rows[_CHUNK_STRIDE] * scale
                target = in_values + row * rows[_STRIDE]
                if listed:
                    positions = pointer(listed, np.int64)
                    for i in range(count):
                        value = pointer(source + positions[i] * chunk_step, stored)[0]
                        _put(operation, table, value, pointer(target + i * step, wanted), 0)
                    continue
                source_step, target_step = chunk_step, step
                if direction == TO_CHUNK:
                    source, source_step, target, target_step = target, step, source, chunk_step
                if is_dense:
                    values, out = pointer(source, stored), pointer(target, wanted)
                    for i in range(count):
                        _put(operation, table, values[i], out, i)
                elif operation >= _MAXIMUM and step == 0 and chunk_step == stored_bytes:
                    values, out = pointer(source, stored), pointer(target, wanted)
                    best = out[0]
                    for i in range(count):
                        best = (
                            max(best, values[i]) if operation == _MAXIMUM else min(best, values[i])
                        )
                    out[0] = best
                elif source_step == 0 and target_step == wanted_bytes:
                    value, out = pointer(source, stored)[0], pointer(target, wanted)
                    for i in range(count):
                        _put(operation, table, value, out, i)
                else:
                    for i in range(count):
                        value = pointer(source + i * source_step, stored)[0]
                        _put(operation, table, value, pointer(target + i * target_step, wanted), 0)

    return _place


def _put(operation: int, table: Any, value: Any, out: Any, i: int) -> None:
    if operation == _LOOK_UP:
        out[i] = table[value]
    elif operation == _MAXIMUM:
        out[i] = max(out[i], value)
    elif operation == _MINIMUM:
        out[i] = min(out[i], value)
    else:
        out[i] = value


def _place_all(place: int, layout: int, cells: Any, arrays: Any, direction: int) -> None:
    for i in range(len(cells)):
        chunk = pointer(arrays[i] + DATA_OFFSET, np.int64)[0]
        call(place, layout, cells[i].ctypes.data, chunk, direction)


def can_place(dtype: np.dtype[Any]) -> bool:
    return dtype.kind in "biuf" and dtype.itemsize <= 8 and dtype.isnative


class Placement:
    """Copies between the `values` of one region and chunks of one shape, on one thread only.

    On their way from a chunk, values may be looked up in a `table` with an entry for every code,
    or combined with those in their place by a `ufunc`. `values` may then be broadcast.
    """

    def __init__(
        self,
        region: Region,
        values: NDArray[Any],
        chunks: Shape,
        order: Shape,
        dtype: np.dtype[Any],
        table: NDArray[Any] | None = None,
        ufunc: Any = None,
    ) -> None:
        """A chunk is contiguous, with its axes in `order`, the slowest first."""
        operation = _LOOK_UP if table is not None else COMBINED.get(ufunc, _COPY)
        self._kept: list[Any] = [values, table]
        axes, chunk_stride, strides = [], dtype.itemsize, values.strides
        for a in reversed(order):
            indices = region[a]
            if isinstance(indices, Stride):
                where = 0, indices.values.start, indices.values.step
            else:
                self._kept.append(positions := np.ascontiguousarray(indices.to_array(), np.int64))
                where = address_of(positions), 0, 1
            axes.append([a, chunks[a], chunk_stride, strides[a], len(indices), *where, 0, 0, 0])
            chunk_stride *= chunks[a]
        item_bytes, self._items = dtype.itemsize, 1
        # Few long rows are quicker than many short ones, such as a genotype's two calls.
        while len(axes) > 1 and _is_whole(axes[0], region):
            if _can_join(axes[0], axes[1], region):
                axes[:2] = [_joined(*axes[:2])]
            elif operation == _COPY and _is_word(axes[0], item_bytes):
                self._items *= axes[0][_EDGE]
                item_bytes *= axes.pop(0)[_EDGE]
            else:
                break
        axes.sort(key=lambda axis: axis[_LENGTH] == 1)
        if len(axes) > 1 and _span(axes[0]) < min(_SHORT_ROW, _span(axes[1])):
            axes[:2] = axes[1::-1]
        if len(axes) == 1:
            # The kernel needs rows. With an edge of 0, the one row lies in every chunk.
            axes.append([order[0], 0, 0, 0, 1, 0, 0, 1, 0, 0, 0])
        head = [len(axes), address_of(values), 0 if table is None else address_of(table)]
        self._layout = np.array(head + [x for axis in reversed(axes) for x in axis], np.int64)
        stored = wanted = f"{'i' if ufunc and dtype.kind == 'i' else 'u'}{item_bytes}"
        if table is not None:
            wanted = f"u{table.itemsize}"
        self.kernel = compiled(_placing(stored, wanted, operation), *["int64"] * 4).address
        """A kernel's address. It takes `layout`, a cell's address, its chunk's and a direction."""
        self.layout = address_of(self._layout)

    def put(self, cells: IntArray, chunks: Sequence[NDArray[Any]]) -> None:
        """Places the chunks of some cells, which are the rows of `cells`."""
        self._all(cells, chunks, FROM_CHUNK)

    def put_constant(self, cells: IntArray, value: NDArray[Any]) -> None:
        """Fills the places of these cells with one value."""
        self._all(cells, [np.repeat(value, self._items)] * len(cells), FROM_ONE_VALUE)

    def _all(self, cells: IntArray, arrays: Sequence[NDArray[Any]], direction: int) -> None:
        types = ("int64", 2, "C", False), ("int64", 1, "C", False)
        kernel = compiled(_place_all, "int64", "int64", *types, "int64")
        kernel(self.kernel, self.layout, cells, np.array([*map(id, arrays)], np.int64), direction)


def _span(axis: list[int]) -> int:
    return min(axis[_LENGTH], axis[_EDGE])


def _is_whole(axis: list[int], region: Region) -> bool:
    """Whether the region takes all of the first chunk along an axis, and nothing else."""
    is_first = is_contiguous(region[axis[_AXIS]]) and axis[_FIRST] == 0
    return is_first and axis[_LENGTH] == axis[_EDGE]


def _can_join(inner: list[int], outer: list[int], region: Region) -> bool:
    is_adjacent = outer[_STRIDE] == inner[_STRIDE] * inner[_LENGTH] or outer[_LENGTH] == 1
    return is_adjacent and is_contiguous(region[outer[_AXIS]])


def _joined(inner: list[int], outer: list[int]) -> list[int]:
    """One axis of a layout that stands for two adjacent ones."""
    joined = [*outer]
    joined[_CHUNK_STRIDE], joined[_STRIDE] = inner[_CHUNK_STRIDE], inner[_STRIDE]
    for field in (_EDGE, _LENGTH, _FIRST):
        joined[field] *= inner[_EDGE]
    return joined


def _is_word(axis: list[int], item_bytes: int) -> bool:
    """Whether all values along an axis can be copied as one integer of up to 8 bytes."""
    is_dense = axis[_STRIDE] == item_bytes or axis[_LENGTH] == 1
    return is_dense and axis[_EDGE] * item_bytes in (1, 2, 4, 8)
