"""The compiled pass of a separable filter. It equals the NumPy code in `windows` bit for bit.

Lines are converted into a tile that stays in the processor's cache, filtered as one long line, and
converted back. Neither array is read or written more than once.
"""

from __future__ import annotations

import math
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.strides import aligned_empty, flat_rows

Flat = NDArray[Any]
_TILE_BYTES = 2**18
_GROUP_BYTES = 2**14


class Window(NamedTuple):
    """What to compute over each window of `size` voxels.

    With `weights` it is a weighted sum. With only a `sign` it is the minimum or the maximum. With
    neither it is the mean.
    """

    size: int
    weights: Flat | None = None
    sign: float = 0.0
    """-1 for a minimum or for odd weights, and 1 for a maximum or for even ones."""


def _slide(
    source: Any,
    starts: Any,
    places: Any,
    inside: Any,
    width: int,
    size: int,
    weights: Any,
    sign: float,
    cval: Any,
    tiles: Any,
    strip: int,
    out: Any,
    out_starts: Any,
    out_step: int,
    truncates: bool,
) -> None:
    # numba compiles only the branches that the type of `weights` leaves open. It uses vectors
    # only where it knows that an index is not negative, hence the unsigned ranges.
    rows, first, last = len(places), inside[0], inside[1]
    length, group = rows - size + 1, tiles.shape[1] // (rows * strip)
    for line in range(0, len(starts), group):
        lines = min(group, len(starts) - line)
        for left in range(0, width, strip):
            step, tile, slid, spare = min(strip, width - left), tiles[0], tiles[1], tiles[2]
            is_run = last > first + 1 and places[first + 1] - places[first] == step
            for number in range(lines):
                row = 0
                while row < rows:
                    count = last - first if is_run and row == first else 1
                    at, start = (number * rows + row) * step, starts[line + number] + left
                    if places[row] < 0:
                        for i in range(at, at + step):
                            tile[i] = cval[0]
                    elif count * step == 1:
                        tile[at] = source[start + places[row]]
                    else:
                        place, values = tile[at:], source[start + places[row] :]
                        for j in range(np.uint64(count * step)):
                            place[j] = values[j]
                    row += count

            held = lines * rows * step
            total = held - (size - 1) * step
            if weights is None:
                covered = 1
                while covered < size:
                    shift = min(covered, size - covered)
                    held, covered, later = (
                        held - shift * step,
                        covered + shift,
                        tile[shift * step :],
                    )
                    if sign > 0:
                        for j in range(np.uint64(held)):
                            p, q = tile[j], later[j]
                            slid[j] = p if (p > q) | (p != p) else q
                    else:
                        for j in range(np.uint64(held)):
                            p, q = tile[j], later[j]
                            slid[j] = p if (p < q) | (p != p) else q
                    tile, slid = slid, tile
                slid = tile
            if weights is not None and not len(weights):
                covered, done = 1, 0
                while covered <= size:
                    if size & covered:
                        later = tile[done * step :]
                        for j in range(np.uint64(total)):
                            slid[j] = slid[j] + later[j] if done else later[j]
                        done += covered
                    if 2 * covered <= size:
                        held, later = held - covered * step, tile[covered * step :]
                        for j in range(np.uint64(held)):
                            spare[j] = tile[j] + later[j]
                        tile, spare = spare, tile
                    covered *= 2
                for j in range(np.uint64(total)):
                    slid[j] /= size
            if weights is not None and len(weights):
                # In pieces that stay in the first-level cache while all terms are added to them.
                for start in range(0, total, 512):
                    place, count, k = slid[start:], min(512, total - start), size // 2
                    middle = start + k * step
                    centre, t = tile[middle:], weights[0]
                    for j in range(np.uint64(count)):
                        place[j] = centre[j] * t
                    while sign > 0 and k >= 4:
                        a, b = tile[middle - k * step :], tile[middle + k * step :]
                        c, d = tile[middle - (k - 1) * step :], tile[middle + (k - 1) * step :]
                        e, f = tile[middle - (k - 2) * step :], tile[middle + (k - 2) * step :]
                        g, h = tile[middle - (k - 3) * step :], tile[middle + (k - 3) * step :]
                        t, u, v, w = weights[k], weights[k - 1], weights[k - 2], weights[k - 3]
                        for j in range(np.uint64(count)):
                            part = place[j] + (a[j] + b[j]) * t + (c[j] + d[j]) * u
                            place[j] = part + (e[j] + f[j]) * v + (g[j] + h[j]) * w
                        k -= 4
                    while k >= 1:
                        a, b, t = tile[middle - k * step :], tile[middle + k * step :], weights[k]
                        for j in range(np.uint64(count)):
                            place[j] += (a[j] + sign * b[j]) * t
                        k -= 1

            count = length if out_step == step else 1
            for number in range(lines):
                for row in range(0, length, count):
                    target = out[out_starts[line + number] + left + row * out_step :]
                    place = slid[(number * rows + row) * step :]
                    if weights is not None and truncates:
                        for j in range(np.uint64(count * step)):
                            target[j] = np.int32(place[j])
                    else:
                        for j in range(np.uint64(count * step)):
                            target[j] = place[j]


def takes(window: Window, block: Flat, working: np.dtype[Any], out: Flat) -> bool:
    """Whether `slide` supports these arrays. Other dtypes are too rare to compile for."""
    if not all(a.flags.aligned and min(a.strides) >= 0 for a in (block, out)):
        return False
    if window.weights is None and window.sign:
        return block.dtype == working == out.dtype and out.dtype.char != "e" and out.itemsize <= 8
    return block.dtype.char in "?bBhHifd" and out.dtype.char in "bBhHifd"


def slide(
    window: Window, block: Flat, axis: int, rows: Flat, cval: float, out: Flat, room_bytes: int
) -> None:
    """Filters `block` along `axis` into `out`.

    `rows` are the positions in `block` that the windows cover, with -1 for the constant `cval`.
    """
    block, out = (a.view(np.uint8) if a.dtype == bool else a for a in (block, out))
    is_extreme = window.weights is None and bool(window.sign)
    working = block.dtype if is_extreme else np.dtype(np.float64)
    # The axes from `split` on are one run of memory in both arrays.
    split = next(
        split
        for split in range(axis + 1, block.ndim + 1)
        if all(a[(0,) * split + (...,)].flags.c_contiguous for a in (block, out))
    )
    width = math.prod(block.shape[split:])
    (source, starts, step), (target, out_starts, out_step) = (
        _lines(values, axis, split) for values in (block, out)
    )
    capacity = min(room_bytes, _TILE_BYTES) // working.itemsize
    strip = max(capacity // len(rows), 1)
    strip = min(strip // 32 * 32 or strip, width)
    group = max(min(room_bytes, _GROUP_BYTES) // working.itemsize // (len(rows) * strip), 1)
    tiles = aligned_empty((3, group * len(rows) * strip), working)
    # The longest stretch of consecutive rows can be copied as one.
    ends = np.flatnonzero(np.r_[True, (np.diff(rows) != 1) | (rows[:-1] < 0), True])
    inside = ends[np.argmax(np.diff(ends)) :][:2]
    weights = None if is_extreme else np.empty(0) if window.weights is None else window.weights
    table = ("int64", 1, "C", False)
    kernel = compiled(
        _slide,
        *((block.dtype.name, 1, "C", False), table, table, table, "int64", "int64"),
        "none" if is_extreme else ("float64", 1, "C", False),
        *("float64", (working.name, 1, "C", False), (working.name, 2, "C", True), "int64"),
        *((out.dtype.name, 1, "C", True), table, "int64", "bool"),
    )
    places, constant = np.where(rows < 0, -1, rows * step), np.array([cval]).astype(working)
    kernel(
        *(source, starts, places, inside, width, window.size, weights, window.sign, constant),
        *(tiles, strip, target, out_starts, out_step, out.dtype.kind != "f"),
    )


def _lines(values: Flat, axis: int, split: int) -> tuple[Flat, Flat, int]:
    """The memory, where each line along `axis` starts in it, and the step along that axis."""
    step = values.strides[axis] // values.itemsize
    found = flat_rows(values[(slice(None),) * axis + (slice(1),)], split)
    assert found is not None
    span = len(found[0]) + (values.shape[axis] - 1) * step
    return np.lib.stride_tricks.as_strided(values, [span], [values.itemsize]), found[1], step
