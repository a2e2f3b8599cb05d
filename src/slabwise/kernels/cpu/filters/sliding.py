"""The compiled pass of a separable filter. It equals the NumPy code in `windows` bit for bit.

Lines are converted into a tile that stays in the processor's cache, filtered as one long line, and
converted back. Neither array is read or written more than once.
"""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.lanes import LANES, load_lanes, store_lanes, use_wide_vectors
from slabwise.kernels.cpu.moving import mover
from slabwise.kernels.cpu.pointers import address_of, call, pointer
from slabwise.kernels.cpu.strides import aligned_empty

Flat = NDArray[Any]
_TILE_BYTES = 2**18
_GROUP_BYTES = 2**12
_WINDOW_BYTES = 20 * 2**10
"""The rows that one weighted sum reads must fit the first cache, or it takes twice as long."""
_FLOAT: np.dtype[Any] = np.dtype(np.float64)


class Window(NamedTuple):
    """What to compute over each window of `size` voxels.

    With `weights` it is a weighted sum. With only a `sign` it is the minimum or the maximum. With
    neither it is the mean.
    """

    size: int
    weights: Flat | None = None
    sign: float = 0.0
    """-1 for a minimum or for odd weights, and 1 for a maximum or for even ones.

    Weights that are neither have a sign of 0.
    """


# These four kernels slide over the first `held` values of `tile`, whose neighbours lie `step`
# apart. They may use `slid` and `spare`, and return the address of their result.


@functools.cache
def _extremes(name: str, is_maximum: bool) -> Callable[..., int]:
    kind, item_bytes = np.dtype(name).type, np.dtype(name).itemsize

    def _slide_extreme(
        tile: int, slid: int, spare: int, held: int, step: int, size: int, weights: int
    ) -> int:
        use_wide_vectors()
        covered = 1
        while covered < size:
            shift = min(covered, size - covered)
            held, covered = held - shift * step, covered + shift
            values, later = pointer(tile, kind), pointer(tile + shift * step * item_bytes, kind)
            out = pointer(slid, kind)
            for j in range(held):
                p, q = values[j], later[j]
                out[j] = p if ((p > q) if is_maximum else (p < q)) | (p != p) else q
            tile, slid = slid, tile
        return tile

    return _slide_extreme


def _slide_mean(
    tile: int, slid: int, spare: int, held: int, step: int, size: int, weights: int
) -> int:
    use_wide_vectors()
    total, out = held - (size - 1) * step, pointer(slid, np.float64)
    covered, done = 1, 0
    while covered <= size:
        values = pointer(tile, np.float64)
        if size & covered:
            for j in range(total):
                out[j] = out[j] + values[done * step + j] if done else values[j]
            done += covered
        if 2 * covered <= size:
            held, doubled = held - covered * step, pointer(spare, np.float64)
            for j in range(held):
                doubled[j] = values[j] + values[covered * step + j]
            tile, spare = spare, tile
        covered *= 2
    for j in range(total):
        out[j] /= size
    return slid


@functools.cache
def _sums(sign: float) -> Callable[..., int]:
    def _slide_sum(
        tile: int, slid: int, spare: int, held: int, step: int, size: int, weights: int
    ) -> int:
        use_wide_vectors()
        total, w = held - (size - 1) * step, pointer(weights, np.float64)
        for start in range(0, total, LANES):
            k = size >> 1
            middle = tile + 8 * (start + k * step)
            part = load_lanes(middle) * w[0]
            while k:
                before, after = load_lanes(middle - 8 * k * step), load_lanes(middle + 8 * k * step)
                part = part + (before + after if sign > 0 else before - after) * w[k]
                k -= 1
            store_lanes(slid + 8 * start, part)
        return slid

    return _slide_sum


def _slide_unpaired(
    tile: int, slid: int, spare: int, held: int, step: int, size: int, weights: int
) -> int:
    use_wide_vectors()
    last, w = size - 1, pointer(weights, np.float64)
    for start in range(0, held - last * step, LANES):
        part = load_lanes(tile + 8 * (start + last * step)) * w[last]
        for k in range(last):
            part = part + load_lanes(tile + 8 * (start + k * step)) * w[k]
        store_lanes(slid + 8 * start, part)
    return slid


def _slide(
    load: int, fill: int, compute: int, store: int, source: int, target: int, outer: Any, runs: Any,
    size: int, weights: int, cval: int, tiles: Any, item_bytes: int, group: int, strip: int,
) -> None:  # fmt: skip
    """`outer` has a row for each axis: its length, its strides in `source` and `target`, and a 0.

    The last but one is the axis that is slid along, and the last is a stretch of adjacent values.
    """
    along, width = len(outer) - 2, outer[-1, 0]
    length, step, out_step = outer[along, 0], outer[along, 1], outer[along, 2]
    rows, lines = length + size - 1, outer[along - 1, 0]
    tile, spacing = np.int64(tiles.ctypes.data), tiles.shape[1]
    while True:
        first, out_first = source, target
        for axis in range(along - 1):
            first += outer[axis, 3] * outer[axis, 1]
            out_first += outer[axis, 3] * outer[axis, 2]
        for line in range(0, lines, group):
            count = min(group, lines - line)
            for left in range(0, width, strip):
                own = min(strip, width - left)
                at, row_bytes = tile, own * item_bytes
                for number in range(line, line + count):
                    start = first + number * outer[along - 1, 1] + left * outer[-1, 1]
                    for run in range(len(runs)):
                        position, many, way = runs[run, 0], runs[run, 1], runs[run, 2]
                        if position < 0:
                            call(fill, cval, 0, at, item_bytes, many * own, 1)
                        else:
                            call(
                                load, start + position * step, way * step, at, row_bytes, many, own
                            )
                        at += many * row_bytes
                held, slid = count * rows * own, tile + spacing
                at = call(compute, tile, slid, slid + spacing, held, own, size, weights)
                for number in range(line, line + count):
                    start = out_first + number * outer[along - 1, 2] + left * outer[-1, 2]
                    call(store, at, row_bytes, start, out_step, length, own)
                    at += rows * row_bytes
        axis = along - 2
        while axis >= 0 and outer[axis, 3] + 1 == outer[axis, 0]:
            outer[axis, 3] = 0
            axis -= 1
        if axis < 0:
            return
        outer[axis, 3] += 1


def takes(window: Window, block: Flat, working: np.dtype[Any], out: Flat) -> bool:
    """Whether `slide` supports these arrays. Other dtypes are too rare to compile for."""
    if not (block.flags.aligned and out.flags.aligned):
        return False
    if window.weights is None and window.sign:
        return block.dtype == working == out.dtype and out.dtype.char != "e" and out.itemsize <= 8
    return block.dtype.char in "?bBhHifd" and out.dtype.char in "bBhHifd"


@functools.lru_cache(maxsize=64)
def _runs_of(data: bytes) -> Flat:
    """Positions along an axis, with -1 for a constant, as evenly spaced runs.

    Each run has its first position, its length and its step.
    """
    runs: list[list[int]] = []
    for row in np.frombuffer(data, np.int64).tolist():
        first, length, step = runs[-1] if runs else (0, 0, 0)
        step = row - first if length == 1 else step
        if length and (row < 0) == (first < 0) and row == first + length * step:
            runs[-1] = [first, length + 1, step]
        else:
            runs.append([row, 1, 0])
    return np.array(runs, np.int64)


def slide(
    window: Window, block: Flat, axis: int, positions: Flat, cval: float, out: Flat, room_bytes: int
) -> None:
    """Filters `block` along `axis` into `out`.

    `positions` are those in `block` that the windows cover, with -1 for the constant `cval`.
    """
    runs = _runs_of(positions.astype(np.int64, copy=False).tobytes())
    given, wanted = (np.dtype(np.uint8) if a.dtype == bool else a.dtype for a in (block, out))
    working, weights = _FLOAT, window.weights
    function: Callable[..., int] = _slide_mean
    if weights is not None:
        function = _sums(window.sign) if window.sign else _slide_unpaired
        weights = np.ascontiguousarray(weights, _FLOAT)
    elif window.sign:
        function, working = _extremes(given.name, window.sign > 0), given
    axes = [[*own, 0] for own in zip(out.shape, block.strides, out.strides)]
    along, stretch = axes.pop(axis), [1, given.itemsize, wanted.itemsize, 0]
    while len(axes) > axis and (
        axes[-1][0] == 1 or axes[-1][1:3] == [stretch[0] * size for size in stretch[1:3]]
    ):
        stretch[0] *= axes.pop()[0]
    outer = [own for own in axes if own[0] > 1] or [[1, 0, 0, 0]]
    rows = along[0] + window.size - 1
    strip = max(min(room_bytes, _TILE_BYTES) // working.itemsize // rows, 1)
    if weights is not None:
        strip = min(strip, max(_WINDOW_BYTES // _FLOAT.itemsize // window.size, LANES))
    strip = min(strip // LANES * LANES or strip, stretch[0])
    line_bytes = rows * strip * working.itemsize
    group = max(min(room_bytes, _GROUP_BYTES) // line_bytes, 1)
    # A sum's last lanes reach beyond the tile.
    tiles = aligned_empty((3, (group * line_bytes + 8 * LANES + 127) // 64 * 64), np.uint8)
    tiles[0, group * line_bytes :] = 0
    has_constant = -1 in runs[:, 0].tolist()
    constant = np.array([cval if has_constant else 0]).astype(working)
    kernel = compiled(
        _slide,
        *("int64",) * 6,
        *(("int64", 2, "C", True), ("int64", 2, "C", False), "int64", "int64", "int64"),
        *(("uint8", 2, "C", True), "int64", "int64", "int64"),
    )
    kernel(
        *(mover(given, working), mover(working, working) if has_constant else 0),
        *(compiled(function, *["int64"] * 7).address, mover(working, wanted)),
        *(address_of(block), address_of(out), np.array([*outer, along, stretch], np.int64), runs),
        *(window.size, 0 if weights is None else address_of(weights), address_of(constant)),
        *(tiles, working.itemsize, group, strip),
    )
