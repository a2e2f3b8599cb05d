"""Interpolates a block at any coordinates, with splines of orders 0 to 5.

It works on `LANES` points at once, and only fetching their neighbours cannot use vectors. A kernel
serves all ranks, orders and dtypes, since it calls the loops that depend on a dtype by address.
Its work lies in *slots* of memory, each of which holds a float64 for every lane.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.folding import GRID_WRAP, MIRROR, REFLECT, WRAP
from slabwise.geometry.indices import IntArray
from slabwise.geometry.regions import Box, Shape, crop
from slabwise.geometry.splines import Floats, spline_polynomials
from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.lanes import (
    LANES,
    QUAD,
    at_most,
    chosen,
    clamp_lanes,
    floor_lanes,
    load_lanes,
    load_quad,
    splat,
    store_lanes,
    use_wide_vectors,
)
from slabwise.kernels.cpu.moving import mover
from slabwise.kernels.cpu.pointers import address_of, call, pointer
from slabwise.kernels.cpu.strides import aligned_empty

STORED_TYPES = "bBhHifd"
"""The codes of the dtypes to which the kernel can round."""
_FLOAT, _BITS = np.dtype(np.float64), np.dtype(np.uint64)
_SLOT = 8 * LANES
_STRETCH = 8 * LANES
"""How many values of a run are weighed at a time."""
_AXIS_FIELDS = 9
_BIAS = 1.5 * 2.0**52
_BIAS_BITS = int(np.float64(_BIAS).view(np.int64))
"""A whole number that is added to `_BIAS` adds itself to its bits, which saves converting it."""
(
    _RANK, _TAPS, _COUNT, _AXES, _POLYNOMIALS, _CORNERS, _OFFSETS, _CONSTANTS, _WEIGHTS, _NEAR,
    _STARTS, _STEPS, _POSITIONS, _ROWS, _LENGTH, _TARGETS, _FRAMES, _FRAME_COUNT, _RUN, _STEP,
    _SOURCE_BYTES, _TARGET_BYTES, _FETCH, _LOAD, _STORE, _FIELDS,
) = range(26)  # fmt: skip
"""The places in a job's table, which holds counts and addresses."""


def _folded(at: Any, kind: float, size: float, taps: int) -> Any:
    """Brings coordinates onto the axis, with ties on the side on which SciPy leaves them."""
    last, zero = size - 1, splat(0)
    period = last if kind == WRAP else 2 * last if kind == MIRROR else 2 * size
    rest = at - floor_lanes(at / period) * period
    if kind == WRAP:
        below = at + (floor_lanes((zero - at) / period) + 1.0) * period
        return chosen(at_most(zero, at), chosen(at_most(at, splat(last)), at, rest), below)
    if kind == REFLECT:
        return chosen(at_most(splat(size), rest), splat(period - 1) - rest, rest)
    turn = chosen(at_most(at, zero), splat(last), splat(size if taps == 1 else last))
    return chosen(at_most(turn, rest), splat(period) - rest, rest)


def _locate(table: int, row: int, first_point: int) -> int:
    """Stores some points' weights and their first neighbours' offsets, and gives those inside.

    Whatever the coordinate, its neighbours lie in the block.
    """
    use_wide_vectors()
    job, inside, offsets = pointer(table, np.int64), -1, splat(_BIAS)
    taps, polynomials = job[_TAPS], pointer(job[_POLYNOMIALS], np.float64)
    for number in range(job[_RANK]):
        axis, line = (
            pointer(job[_AXES] + 8 * _AXIS_FIELDS * number, np.float64),
            number * job[_ROWS] + row,
        )
        if job[_STEPS]:
            at = (
                load_lanes(job[_POSITIONS] + 8 * first_point)
                * pointer(job[_STEPS], np.float64)[number]
            )
            at = at + pointer(job[_STARTS], np.float64)[line]
        else:
            at = load_lanes(job[_STARTS] + 8 * (line * job[_LENGTH] + first_point))
        kind, size, corner = axis[0], axis[1], axis[6] + (taps - 1) // 2
        inside &= at_most(splat(axis[4]), at) & at_most(at, splat(axis[5]))
        if not inside:
            return 0
        if MIRROR <= kind <= WRAP:
            at = _folded(at, kind, size, taps)
        at = clamp_lanes(at, axis[2], axis[3]) + 0.5 * (taps % 2)
        first = floor_lanes(at) - corner
        if kind == GRID_WRAP:
            part = at - floor_lanes(at)
            first = clamp_lanes(first - floor_lanes(first / size) * size, 0, axis[7] - taps)
        else:
            first = clamp_lanes(first, 0, axis[7] - taps)
            part = at - (first + corner)
        offsets = offsets + first * axis[8]
        for k in range(taps):
            weight = splat(polynomials[k * taps])
            for power in range(1, taps):
                weight = weight * part + polynomials[k * taps + power]
            store_lanes(job[_WEIGHTS] + _SLOT * (number * taps + k), weight)
    store_lanes(job[_OFFSETS], offsets)
    return inside


def _combined(job: Any, near: int, pitch: int, weights: int) -> Any:
    """Weighs the neighbours, which lie `pitch` bytes apart, along one axis after another."""
    use_wide_vectors()
    taps, count, total = job[_TAPS], job[_COUNT], load_lanes(near)
    for axis in range(job[_RANK] - 1 if taps > 1 else -1, -1, -1):
        own, given, made = weights + _SLOT * taps * axis, 0, 0
        while given < count:
            total = load_lanes(near + pitch * given) * load_lanes(own)
            for k in range(1, taps):
                total = total + load_lanes(near + pitch * (given + k)) * load_lanes(own + _SLOT * k)
            store_lanes(near + pitch * made, total)
            given, made = given + taps, made + 1
        count = made
    return total


@functools.cache
def _gathering(given: np.dtype[Any], wanted: np.dtype[Any]) -> Callable[..., None]:
    given_type, wanted_type = given.type, wanted.type

    def _gather(table: int, source: int) -> None:
        """Leaves the points' values in the first slot of the neighbours."""
        job = pointer(table, np.int64)
        offsets, corners = pointer(job[_OFFSETS], np.int64), pointer(job[_CORNERS], np.int64)
        for c in range(0, job[_COUNT], 2):
            out = pointer(job[_NEAR] + _SLOT * c, wanted_type)
            a, b = source - _BIAS_BITS + corners[c], source - _BIAS_BITS + corners[c + 1]
            for n in range(LANES):
                offset = offsets[n]
                out[n] = wanted_type(pointer(a + offset, given_type)[0])
                out[n + LANES] = wanted_type(pointer(b + offset, given_type)[0])
        _combined(job, job[_NEAR], _SLOT, job[_WEIGHTS])

    return _gather


def _by_quads(table: int, source: int) -> None:
    """As `_gather`, for float64 neighbours that are adjacent along the last axis."""
    use_wide_vectors()
    job = pointer(table, np.int64)
    taps, weights, result = job[_TAPS], job[_WEIGHTS], job[_NEAR]
    offsets, corners = pointer(job[_OFFSETS], np.int64), pointer(job[_CORNERS], np.int64)
    sums, lines, count = result + _SLOT, result + _SLOT * (1 + QUAD), 1
    store_lanes(result, splat(0))
    store_lanes(lines, splat(1))
    for axis in range(job[_RANK] - 1):
        for line in range(count - 1, -1, -1):
            product = load_lanes(lines + _SLOT * line)
            for k in range(taps):
                weight = load_lanes(weights + _SLOT * (axis * taps + k))
                store_lanes(lines + _SLOT * (line * taps + k), product * weight)
        count *= taps
    last, out = weights + _SLOT * taps * (job[_RANK] - 1), pointer(result, np.float64)
    for left in range(0, taps, QUAD):
        start = source - _BIAS_BITS + 8 * left
        for n in range(0, LANES, 4):
            p, q = start + offsets[n], start + offsets[n + 1]
            r, s, own = (
                start + offsets[n + 2],
                start + offsets[n + 3],
                pointer(lines + 8 * n, np.float64),
            )
            a, b = load_quad(p) * own[0], load_quad(q) * own[1]
            c, d = load_quad(r) * own[2], load_quad(s) * own[3]
            for line in range(1, count):
                step, own = corners[line * taps], pointer(lines + _SLOT * line + 8 * n, np.float64)
                a, b = a + load_quad(p + step) * own[0], b + load_quad(q + step) * own[1]
                c, d = c + load_quad(r + step) * own[2], d + load_quad(s + step) * own[3]
            store_lanes(sums + 8 * QUAD * n, a)
            store_lanes(sums + 8 * QUAD * (n + 1), b)
            store_lanes(sums + 8 * QUAD * (n + 2), c)
            store_lanes(sums + 8 * QUAD * (n + 3), d)
        for k in range(left, min(left + QUAD, taps)):
            own, column = (
                pointer(last + _SLOT * k, np.float64),
                pointer(sums + 8 * (k - left), np.float64),
            )
            for n in range(LANES):
                out[n] += column[QUAD * n] * own[n]


def _along_runs(table: int, source: int, target: int, inside: int, count: int) -> None:
    """Each point has a run of adjacent values, which all get its weights."""
    use_wide_vectors()
    job = pointer(table, np.int64)
    corners, near, slots = pointer(job[_CORNERS], np.int64), job[_NEAR], job[_RANK] * job[_TAPS]
    repeated = job[_WEIGHTS] + _SLOT * slots
    for point in range(count):
        is_inside, first = (
            inside >> point & 1,
            source - _BIAS_BITS + pointer(job[_OFFSETS], np.int64)[point],
        )
        for slot in range(slots * is_inside):
            weight = pointer(job[_WEIGHTS] + _SLOT * slot, np.float64)[point]
            store_lanes(repeated + _SLOT * slot, splat(weight))
        for done in range(0, job[_RUN], _STRETCH):
            some, start = min(_STRETCH, job[_RUN] - done), first + done * job[_SOURCE_BYTES]
            for c in range(job[_COUNT] * is_inside):
                call(job[_LOAD], start + corners[c], 0, near + 8 * _STRETCH * c, 0, 1, some)
            for n in range(0, some * is_inside, LANES):
                _combined(job, near + 8 * n, 8 * _STRETCH, repeated)
            place = target + point * job[_STEP] + done * job[_TARGET_BYTES]
            call(job[_STORE], near if is_inside else job[_CONSTANTS], 0, place, 0, 1, some)


def _sample(table: int) -> None:
    use_wide_vectors()
    job = pointer(table, np.int64)
    targets, frames = pointer(job[_TARGETS], np.int64), pointer(job[_FRAMES], np.int64)
    for row in range(job[_ROWS]):
        for first in range(0, job[_LENGTH], LANES):
            inside, count = _locate(table, row, first), min(LANES, job[_LENGTH] - first)
            for frame in range(job[_FRAME_COUNT]):
                source, result = frames[2 * frame], job[_CONSTANTS]
                target = frames[2 * frame + 1] + targets[row] + first * job[_STEP]
                if job[_RUN]:
                    call(job[_FETCH], table, source, target, inside, count)
                    continue
                if inside:
                    call(job[_FETCH], table, source)
                    values = chosen(inside, load_lanes(job[_NEAR]), load_lanes(result))
                    result = job[_NEAR]
                    store_lanes(result, values)
                call(job[_STORE], result, 0, target, 0, 1, count)


def offsets_of(shape: Shape, strides: Shape) -> IntArray:
    """Where each value of an array begins, in bytes from the first, in C order."""
    offsets = np.zeros((), np.int64)
    for length, stride in zip(shape, strides):
        offsets = np.add.outer(offsets, np.arange(length) * stride)
    return offsets.reshape(-1)


def working_bytes(order: int, rank: int) -> int:
    return 8 * _STRETCH * (math.prod([order + 1] * rank) + 2 * rank + 4)


class Rows(NamedTuple):
    """Rows of points, of one length. Its arrays are contiguous."""

    starts: Floats
    """By the block's axis and the row: the first point's coordinate, or those of all points.

    In the second case `LANES` more values must follow in memory.
    """
    steps: Floats | None
    """By the block's axis: what each of `positions` adds to that. None if all are given."""
    positions: Floats | None = None


class Sampler:
    """Samples one block, whose first axes are frames, which share the points and never mix."""

    def __init__(
        self, block: NDArray[Any], axes: Floats, order: int, constant: NDArray[Any], way: str
    ) -> None:
        """`axes` has a row for each axis that is interpolated: a `Folding`, and its first position.

        `way` is "runs" if the block's last axis is one more of frames, and is contiguous. It is
        "quads" if the block is of float64, has contiguous rows, and is followed by `QUAD` more
        values in memory. An unsigned `constant` means that values are copied bit by bit.
        """
        rank, taps, self._has_run = len(axes), order + 1, way == "runs"
        self._block, self._lead = block, block.ndim - rank - self._has_run
        own = slice(self._lead, self._lead + rank)
        self._is_exact = constant.dtype.kind == "u"
        given = constant.dtype if self._is_exact else block.dtype
        self._kind: np.dtype[Any] = _BITS if self._is_exact else _FLOAT
        corners = offsets_of((taps,) * rank, block.strides[own])
        self._arrays = {
            _AXES: np.ascontiguousarray(
                np.column_stack([axes, block.shape[own], block.strides[own]])
            ),
            _POLYNOMIALS: spline_polynomials(order),
            # They are fetched in pairs.
            _CORNERS: np.append(corners, 0),
            _OFFSETS: aligned_empty((LANES,)),
            _CONSTANTS: np.full(_STRETCH, constant, self._kind),
            _WEIGHTS: aligned_empty((2 * rank * taps, LANES)),
            _NEAR: aligned_empty((len(corners) + 1, _STRETCH)),
        }
        self._job = job = np.zeros(_FIELDS, np.int64)
        job[[*self._arrays]] = [*map(address_of, self._arrays.values())]
        job[[_RANK, _TAPS, _COUNT, _SOURCE_BYTES]] = rank, taps, len(corners), block.itemsize
        if self._has_run:
            job[_LOAD], job[_FETCH] = (
                mover(given, self._kind),
                compiled(_along_runs, *["int64"] * 5).address,
            )
        else:
            fetch = _by_quads if way == "quads" else _gathering(given, self._kind)
            job[_FETCH] = compiled(fetch, "int64", "int64").address

    def sample(self, rows: Rows, frames: Box, out: NDArray[Any]) -> None:
        """`out` has the block's `frames`, and the points' axes in place of the interpolated ones.

        Its last axis must be contiguous.
        """
        job, lead, end = self._job, self._lead, out.ndim - 1 - self._has_run
        block = crop(self._block, frames[:lead])
        block = block[..., frames[-1]] if self._has_run else block
        pairs = [
            address_of(a) + offsets_of(out.shape[:lead], a.strides[:lead]) for a in (block, out)
        ]
        arrays = {
            _STARTS: rows.starts,
            _TARGETS: offsets_of(out.shape[lead:end], out.strides[lead:end]),
            _FRAMES: np.stack(pairs, axis=1),
        }
        if rows.steps is not None and rows.positions is not None:
            arrays |= {_STEPS: rows.steps, _POSITIONS: np.append(rows.positions, [np.nan] * LANES)}
        job[[*arrays]] = [*map(address_of, arrays.values())]
        job[[_ROWS, _LENGTH, _FRAME_COUNT]] = len(arrays[_TARGETS]), out.shape[end], len(pairs[0])
        job[[_RUN, _STEP, _TARGET_BYTES]] = (
            out.shape[-1] * self._has_run,
            out.strides[end],
            out.itemsize,
        )
        stored = np.dtype(f"u{out.itemsize}") if self._is_exact else out.dtype
        job[_STORE] = mover(self._kind, stored, rounds=True)
        compiled(_sample, "int64")(address_of(job))
