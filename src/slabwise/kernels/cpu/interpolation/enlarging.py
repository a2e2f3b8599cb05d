"""Linear and cubic interpolation along three axes at once. It equals `lines` bit for bit.

Each plane of the input is enlarged once, into a ring of planes that stays in the processor's cache.
The output is then the only large array that is written.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.interpolation.sampling import Table
from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.lanes import LANES, load_lanes, store_lanes
from slabwise.kernels.cpu.moving import mover
from slabwise.kernels.cpu.pointers import address_of, call, pointer
from slabwise.kernels.cpu.strides import aligned_empty

_DTYPES = "bBhHifd"
_FLOAT = np.dtype(np.float64)


def _slot_of(held: Any, position: int) -> int:
    slot = 0
    while slot < len(held) and held[slot] != position:
        slot += 1
    return slot


def _combine(taps: int, a: int, b: int, c: int, d: int, weights: int, out: int, width: int) -> None:
    """Adds up the weighted rows at two or four addresses."""
    w = pointer(weights, np.float64)
    for at in range(0, 8 * width, 8 * LANES):
        total = load_lanes(a + at) * w[0] + load_lanes(b + at) * w[1]
        if taps == 4:
            total = total + load_lanes(c + at) * w[2] + load_lanes(d + at) * w[3]
        store_lanes(out + at, total)


def _along_x(
    taps: int, xs: int, weights: int, width: int, pair: int, gap: int, out: int, pitch: int
) -> None:
    """Enlarges two lines, `gap` bytes apart, which share each look into the table."""
    rows, w = pointer(xs, np.int64), pointer(weights, np.float64)
    one, two = pointer(pair, np.float64), pointer(pair + gap, np.float64)
    first, second = pointer(out, np.float64), pointer(out + pitch, np.float64)
    for j in range(width):
        p, q, s, t = rows[taps * j], rows[taps * j + 1], w[taps * j], w[taps * j + 1]
        a, b = s * one[p] + t * one[q], s * two[p] + t * two[q]
        if taps == 4:
            p, q, s, t = rows[4 * j + 2], rows[4 * j + 3], w[4 * j + 2], w[4 * j + 3]
            a, b = a + s * one[p] + t * one[q], b + s * two[p] + t * two[q]
        first[j], second[j] = a, b
    # What lies beyond a line's end is computed with it, and some bits would make that slow.
    for j in range(width, pitch >> 3):
        first[j] = second[j] = 0.0


def _list_lines(ys: Any, needed: Any, places: Any) -> int:
    """Lists the distinct lines among `ys`, and where each lies in that list. It has even length."""
    count = 0
    for row in range(len(ys)):
        for tap in range(ys.shape[1]):
            at = count - 1
            while at >= 0 and needed[at] != ys[row, tap]:
                at -= 1
            if at < 0:
                at, needed[count], count = count, ys[row, tap], count + 1
            places[row, tap] = at
    if count & 1:
        needed[count], count = needed[0], count + 1
    return count


@functools.cache
def _kernel(taps: int) -> Callable[..., None]:
    def _enlarge(
        load: int, store: int, block: int, out: int, strides: Any, zs: Any, z_weights: int,
        ys: Any, y_weights: int, xs: int, x_weights: int, width: int, low: int, span: int,
        held: Any, needed: Any, places: Any, work: int, pitch: int,
    ) -> None:  # fmt: skip
        """`work` holds a row, a ring of planes, two lines of input, and the needed lines."""
        planes, plane_bytes = work + pitch, len(places) * pitch
        pair = planes + taps * plane_bytes
        lines = pair + (16 * span + 63) // 64 * 64
        for top in range(0, len(ys), len(places)):
            height = min(len(places), len(ys) - top)
            count = _list_lines(ys[top : top + height], needed, places)
            for tap in range(taps):
                held[tap] = -1
            for i in range(len(zs)):
                for tap in range(taps):
                    z = zs[i, tap]
                    if _slot_of(held, z) < taps:
                        continue
                    for row in range(0, count, 2):
                        for n in range(2):
                            line = z * strides[0] + needed[row + n] * strides[1] + low * strides[2]
                            call(load, block + line, strides[2], pair + 8 * n * span, 8, span, 1)
                        place = lines + row * pitch
                        _along_x(taps, xs, x_weights, width, pair - 8 * low, 8 * span, place, pitch)
                    free = 0
                    while _slot_of(zs[i], held[free]) < taps:
                        free += 1
                    held[free] = z
                    for row in range(height):
                        a, b = lines + places[row, 0] * pitch, lines + places[row, 1] * pitch
                        c = lines + places[row, taps - 2] * pitch
                        d = lines + places[row, taps - 1] * pitch
                        place = planes + free * plane_bytes + row * pitch
                        _combine(taps, a, b, c, d, y_weights + 8 * taps * (top + row), place, width)
                a = planes + _slot_of(held, zs[i, 0]) * plane_bytes
                b = planes + _slot_of(held, zs[i, 1]) * plane_bytes
                c = planes + _slot_of(held, zs[i, taps - 2]) * plane_bytes
                d = planes + _slot_of(held, zs[i, taps - 1]) * plane_bytes
                for row in range(height):
                    at, weights = row * pitch, z_weights + 8 * taps * i
                    _combine(taps, a + at, b + at, c + at, d + at, weights, work, width)
                    call(
                        store, work, 0, out + i * strides[3] + (top + row) * strides[4], 0, 1, width
                    )

    return _enlarge


def takes(block: NDArray[Any], tables: Sequence[Table], out: NDArray[Any]) -> bool:
    """Whether `enlarge` supports these arrays. Other orders and dtypes are too rare to compile."""
    return (
        {table.rows.shape[1] for table in tables} in ({2}, {4})
        and all(a.dtype.char in _DTYPES and a.flags.aligned for a in (block, out))
        and out.strides[-1] == out.itemsize
    )


def enlarge(
    block: NDArray[Any], z: Table, y: Table, x: Table, out: NDArray[Any], height: int
) -> None:
    """Applies the tables along x, y and z. A few times `height` rows should fit the CPU's cache."""
    (width, taps), low = x.rows.shape, int(x.rows.min())
    span, pitch = int(x.rows.max()) + 1 - low, -(-width // LANES) * LANES
    lines = min(height * taps, block.shape[1]) + 1
    work = aligned_empty(((1 + taps * height + lines) * pitch + 2 * span + 8,))
    kept = [np.ascontiguousarray(own) for own in (z.weights, y.weights, x.rows, x.weights)]
    z_weights, y_weights, xs, x_weights = map(address_of, kept)
    numbers, table = ("int64", 1, "C", True), ("int64", 2, "C", False)
    types: Any = (
        *("int64", "int64", "int64", "int64", numbers, table, "int64", table, *["int64"] * 6),
        *(numbers, numbers, ("int64", 2, "C", True), "int64", "int64"),
    )
    compiled(_kernel(taps), *types)(
        *(mover(block.dtype, _FLOAT), mover(_FLOAT, out.dtype, rounds=True)),
        *(address_of(block), address_of(out), np.array(block.strides + out.strides, np.int64)),
        *(z.rows, z_weights, y.rows, y_weights, xs, x_weights, width, low, span),
        *(np.empty(shape, np.int64) for shape in (taps, lines, (height, taps))),
        *(address_of(work), 8 * pitch),
    )
