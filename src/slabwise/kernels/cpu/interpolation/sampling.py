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

from slabwise.geometry.indices import IntArray
from slabwise.geometry.interpolation.folding import GRID_WRAP, MIRROR, REFLECT, WRAP
from slabwise.geometry.interpolation.splines import Floats, spline_polynomials
from slabwise.geometry.regions import Box, Shape, crop
from slabwise.kernels.cpu.jit import compiled
from slabwise.kernels.cpu.lanes import (
    LANES,
    QUAD,
    at_most,
    chosen,
    clamp_lanes,
    floor_lanes,
    load_every,
    load_lanes,
    load_quad,
    splat,
    store_lanes,
    use_wide_vectors,
    weighed,
)
from slabwise.kernels.cpu.moving import mover
from slabwise.kernels.cpu.pointers import address_of, call, pointer
from slabwise.kernels.cpu.strides import aligned_empty

STORED_TYPES = "bBhHifd"
"""The codes of the dtypes to which the kernel can round."""
_FLOAT, _BITS = np.dtype(np.float64), np.dtype(np.uint64)
_SLOT = 8 * LANES
_STRETCH = 8 * LANES
"""How many points of a row, or values of a run, share one call of another kernel."""
_AXIS_FIELDS = 9
_BIAS = 1.5 * 2.0**52
_BIAS_BITS = int(np.float64(_BIAS).view(np.int64))
"""A whole number that is added to `_BIAS` adds itself to its bits, which saves converting it."""
(
    _RANK, _TAPS, _COUNT, _AXES, _POLYNOMIALS, _CORNERS, _OFFSETS, _CONSTANTS, _WEIGHTS, _NEAR,
    _STARTS, _STEPS, _POSITIONS, _ROWS, _LENGTH, _TARGETS, _FRAMES, _FRAME_COUNT, _RUN, _STEP,
    _SOURCE_BYTES, _TARGET_BYTES, _FETCH, _LOAD, _STORE, _RESULTS, _INSIDE, _FIELDS,
) = range(28)  # fmt: skip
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


def _weights_of(job: Any, group: int) -> Any:
    """A stretch is made of *groups* of `LANES` points. Each has a slot for each axis and tap."""
    return job[_WEIGHTS] + _SLOT * job[_RANK] * job[_TAPS] * group


def _locate(table: int, row: int, first_point: int, group: int) -> int:
    """Stores a group's weights and its first neighbours' offsets, and gives the points inside.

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
        at = clamp_lanes(at, axis[2], axis[3])
        if taps % 2:
            at = at + 0.5
        knot = floor_lanes(at)
        if kind == GRID_WRAP:
            first = knot - corner
            first = clamp_lanes(first - floor_lanes(first / size) * size, 0, axis[7] - taps)
        else:
            knot = clamp_lanes(knot, corner, corner + axis[7] - taps)
            first = knot - corner
        offsets, own = (
            weighed(offsets, first, axis[8]),
            _weights_of(job, group) + _SLOT * number * taps,
        )
        part = at - knot
        if taps == 2:
            store_lanes(own, splat(1) - part)
            store_lanes(own + _SLOT, part)
        for k in range(taps if taps > 2 else 0):
            weight = splat(polynomials[k * taps])
            for power in range(1, taps):
                weight = weighed(splat(polynomials[k * taps + power]), weight, part)
            store_lanes(own + _SLOT * k, weight)
    store_lanes(job[_OFFSETS] + _SLOT * group, offsets)
    return inside


def _combine(
    job: Any, near: int, into: int, pitch: int, weights: int, rank: int, count: int
) -> None:
    """Weighs the neighbours, which lie `pitch` bytes apart, axis by axis. `into` may be `near`."""
    use_wide_vectors()
    taps = job[_TAPS]
    for axis in range(rank - 1 if taps > 1 else -1, -1, -1):
        own, given, made = weights + _SLOT * taps * axis, 0, 0
        first, second = load_lanes(own), load_lanes(own + _SLOT)
        while given < count:
            at = near + pitch * given
            total = weighed(load_lanes(at) * first, load_lanes(at + pitch), second)
            for k in range(2, taps):
                total = weighed(total, load_lanes(at + pitch * k), load_lanes(own + _SLOT * k))
            store_lanes(into + pitch * made, total)
            given, made = given + taps, made + 1
        count, near = made, into


@functools.cache
def _gathering(size_bytes: int, in_pairs: bool) -> Callable[..., None]:
    """`in_pairs` is for linear neighbours that are adjacent, and together have `size_bytes`."""
    bits, width = np.dtype(f"u{size_bytes}").type, 2 if in_pairs else 1

    def _gather(table: int, source: int, groups: int) -> None:
        """Leaves the values of each group that has a point inside in its slot of the results."""
        use_wide_vectors()
        job, start = pointer(table, np.int64), source - _BIAS_BITS
        corners, inside = pointer(job[_CORNERS], np.int64), pointer(job[_INSIDE], np.int64)
        count, near, done = job[_COUNT], job[_NEAR], 0
        fetched = near + _SLOT * count * groups
        for group in range(groups):
            offsets = pointer(job[_OFFSETS] + _SLOT * group, np.int64)
            for c in range(0, count if inside[group] else 0, width):
                out, first = pointer(fetched + size_bytes * done, bits), start + corners[c]
                for n in range(LANES):
                    out[n] = pointer(first + offsets[n], bits)[0]
                done += LANES
        call(job[_LOAD], fetched, 0, near, 0, 1, done * width)
        for group in range(groups):
            if inside[group]:
                weights, rank = _weights_of(job, group), job[_RANK] - (width - 1)
                if in_pairs:
                    before, after = (
                        load_lanes(weights + 2 * _SLOT * rank),
                        load_lanes(weights + _SLOT * (2 * rank + 1)),
                    )
                    for c in range(count // 2):
                        pairs = near + 2 * _SLOT * c
                        total = weighed(
                            load_every(pairs, 2) * before, load_every(pairs + 8, 2), after
                        )
                        store_lanes(near + _SLOT * c, total)
                _combine(job, near, near, _SLOT, weights, rank, count // width)
                store_lanes(job[_RESULTS] + _SLOT * group, load_lanes(near))
                near += _SLOT * count

    return _gather


@functools.cache
def _summing_quads(taps: int) -> Callable[..., None]:
    def _by_quads(table: int, source: int, groups: int) -> None:
        """As `_gather`, for float64 neighbours that are adjacent along the last of several axes."""
        use_wide_vectors()
        job = pointer(table, np.int64)
        for group in range(groups):
            if not pointer(job[_INSIDE], np.int64)[group]:
                continue
            weights, zeros, outer = _weights_of(job, group), job[_NEAR], job[_RANK] - 2
            offsets, corners = (
                pointer(job[_OFFSETS] + _SLOT * group, np.int64),
                pointer(job[_CORNERS], np.int64),
            )
            sums, planes, count = zeros + _SLOT, zeros + _SLOT * (2 + QUAD), 1
            store_lanes(zeros, splat(0))
            store_lanes(planes, splat(1))
            for axis in range(outer):
                for plane in range(count - 1, -1, -1):
                    product = load_lanes(planes + _SLOT * plane)
                    for k in range(taps):
                        weight = load_lanes(weights + _SLOT * (axis * taps + k))
                        store_lanes(planes + _SLOT * (plane * taps + k), product * weight)
                count *= taps
            of_planes, step = pointer(planes, np.float64), corners[taps]
            of_rows, total = pointer(weights + _SLOT * taps * outer, np.float64), splat(0)
            for left in range(0, taps, QUAD):
                for n in range(LANES):
                    first, quad = source - _BIAS_BITS + 8 * left + offsets[n], load_quad(zeros)
                    for plane in range(count):
                        at = first + corners[plane * taps * taps]
                        rows = load_quad(at) * of_rows[n]
                        for k in range(1, taps):
                            rows = weighed(rows, load_quad(at + k * step), of_rows[k * LANES + n])
                        quad = weighed(quad, rows, of_planes[plane * LANES + n])
                    store_lanes(sums + 8 * QUAD * n, quad)
                for k in range(left, min(left + QUAD, taps)):
                    weight = load_lanes(weights + _SLOT * (taps * (outer + 1) + k))
                    total = weighed(total, load_every(sums + 8 * (k - left), QUAD), weight)
            store_lanes(job[_RESULTS] + _SLOT * group, total)

    return _by_quads


def _along_runs(table: int, source: int, target: int, count: int) -> None:
    """Each point has a run of adjacent values, which all get its weights."""
    use_wide_vectors()
    job = pointer(table, np.int64)
    corners, near, slots = pointer(job[_CORNERS], np.int64), job[_NEAR], job[_RANK] * job[_TAPS]
    repeated, pitch = _weights_of(job, _STRETCH // LANES), 8 * _STRETCH
    result = near + pitch * job[_COUNT] if job[_TAPS] > 1 else near
    for done in range(0, job[_RUN], _STRETCH):
        some, loaded = min(_STRETCH, job[_RUN] - done), 0
        for point in range(count):
            place = target + point * job[_STEP] + done * job[_TARGET_BYTES]
            group, lane = divmod(point, LANES)
            if not pointer(job[_INSIDE], np.int64)[group] >> lane & 1:
                call(job[_STORE], job[_CONSTANTS], 0, place, 0, 1, some)
                continue
            offset = pointer(job[_OFFSETS], np.int64)[point] - _BIAS_BITS
            start = source + offset + done * job[_SOURCE_BYTES]
            # Where the result is finer than the source, several points have the same neighbours.
            for c in range(job[_COUNT] if start != loaded else 0):
                call(job[_LOAD], start + corners[c], 0, near + pitch * c, 0, 1, some)
            loaded = start
            for slot in range(slots):
                weight = pointer(_weights_of(job, group) + _SLOT * slot, np.float64)[lane]
                store_lanes(repeated + _SLOT * slot, splat(weight))
            for n in range(0, 8 * some, _SLOT):
                _combine(job, near + n, result + n, pitch, repeated, job[_RANK], job[_COUNT])
            call(job[_STORE], result, 0, place, 0, 1, some)


def _sample(table: int) -> None:
    use_wide_vectors()
    job = pointer(table, np.int64)
    targets, frames = pointer(job[_TARGETS], np.int64), pointer(job[_FRAMES], np.int64)
    inside, results = pointer(job[_INSIDE], np.int64), job[_RESULTS]
    for row in range(job[_ROWS]):
        for first in range(0, job[_LENGTH], _STRETCH):
            count = min(_STRETCH, job[_LENGTH] - first)
            groups = (count + LANES - 1) // LANES
            for group in range(groups):
                inside[group] = _locate(table, row, first + LANES * group, group)
            for frame in range(job[_FRAME_COUNT]):
                target = frames[2 * frame + 1] + targets[row] + first * job[_STEP]
                if job[_RUN]:
                    call(job[_FETCH], table, frames[2 * frame], target, count)
                    continue
                call(job[_FETCH], table, frames[2 * frame], groups)
                for group in range(groups):
                    slot, constants = results + _SLOT * group, load_lanes(job[_CONSTANTS])
                    store_lanes(slot, chosen(inside[group], load_lanes(slot), constants))
                call(job[_STORE], results, 0, target, 0, 1, count)


def _offsets_of(shape: Shape, strides: Shape) -> IntArray:
    """Where each value of an array begins, in bytes from the first, in C order."""
    offsets = np.zeros((), np.int64)
    for length, stride in zip(shape, strides):
        offsets = np.add.outer(offsets, np.arange(length) * stride)
    return offsets.reshape(-1)


def working_bytes(order: int, rank: int) -> int:
    return 8 * _STRETCH * (2 * math.prod([order + 1] * rank) + 2 * rank * (order + 1) + 4)


class Rows(NamedTuple):
    """Rows of points, of one length. Its arrays are contiguous."""

    starts: Floats
    """For each of the block's axes and each row, the coordinate at position 0.

    If `steps` is None it has the coordinates of all points instead, and `LANES` more values must
    follow it in memory.
    """
    steps: Floats | None
    """For each of the block's axes: a point lies at `starts + steps * positions`."""
    positions: Floats | None = None


class Sampler:
    """Samples one block, whose first axes are frames, which share the points and never mix."""

    def __init__(
        self, block: NDArray[Any], axes: Floats, order: int, constant: NDArray[Any], way: str
    ) -> None:
        """`axes` has a row for each axis that is interpolated: a `Folding`, and its first position.

        `way` is "runs" if the block's last axis is one more of frames, and is contiguous. It is
        "quads" if the block is of float64, has several axes and contiguous rows, and is followed
        by `QUAD` more values in memory. An unsigned `constant` means that values are copied bit
        by bit.
        """
        rank, taps, self._has_run = len(axes), order + 1, way == "runs"
        self._run_axes = 1 if self._has_run else 0
        self._block, self._lead = block, block.ndim - rank - self._run_axes
        own = slice(self._lead, self._lead + rank)
        self._is_exact = constant.dtype.kind == "u"
        given = constant.dtype if self._is_exact else block.dtype
        self._kind: np.dtype[Any] = _BITS if self._is_exact else _FLOAT
        corners = _offsets_of((taps,) * rank, block.strides[own])
        self._arrays = {
            _AXES: np.ascontiguousarray(
                np.column_stack([axes, block.shape[own], block.strides[own]])
            ),
            _POLYNOMIALS: spline_polynomials(order),
            _CORNERS: corners,
            _OFFSETS: aligned_empty((_STRETCH,)),
            _RESULTS: aligned_empty((_STRETCH,)),
            _INSIDE: np.empty(_STRETCH // LANES, np.int64),
            _CONSTANTS: np.full(_STRETCH, constant, self._kind),
            _WEIGHTS: aligned_empty((rank * taps, _STRETCH + LANES)),
            _NEAR: aligned_empty((2 * len(corners), _STRETCH)),
        }
        self._job = job = np.zeros(_FIELDS, np.int64)
        job[[*self._arrays]] = [*map(address_of, self._arrays.values())]
        job[[_RANK, _TAPS, _COUNT, _SOURCE_BYTES]] = rank, taps, len(corners), block.itemsize
        job[_LOAD] = mover(given, self._kind)
        if self._has_run:
            job[_FETCH] = compiled(_along_runs, *["int64"] * 4).address
        else:
            in_pairs = taps == 2 and bool(corners[1] == block.itemsize <= 4)
            fetch = _gathering(block.itemsize * (2 if in_pairs else 1), in_pairs)
            fetch = _summing_quads(taps) if way == "quads" else fetch
            job[_FETCH] = compiled(fetch, *["int64"] * 3).address

    def sample(self, rows: Rows, frames: Box, out: NDArray[Any]) -> None:
        """Samples some `frames` of the block at the points of `rows`, into `out`.

        `out` has the points' axes in place of the interpolated ones, and a contiguous last axis.
        """
        job, lead, end = self._job, self._lead, out.ndim - 1 - self._run_axes
        block = crop(self._block, frames[:lead])
        block = block[..., frames[-1]] if self._has_run else block
        pairs = [
            address_of(a) + _offsets_of(out.shape[:lead], a.strides[:lead]) for a in (block, out)
        ]
        arrays = {
            _STARTS: rows.starts,
            _TARGETS: _offsets_of(out.shape[lead:end], out.strides[lead:end]),
            _FRAMES: np.stack(pairs, axis=1),
        }
        if rows.steps is not None and rows.positions is not None:
            arrays |= {_STEPS: rows.steps, _POSITIONS: np.append(rows.positions, [np.nan] * LANES)}
        job[[*arrays]] = [*map(address_of, arrays.values())]
        job[[_ROWS, _LENGTH, _FRAME_COUNT]] = len(arrays[_TARGETS]), out.shape[end], len(pairs[0])
        run = out.shape[-1] if self._has_run else 0
        job[[_RUN, _STEP, _TARGET_BYTES]] = run, out.strides[end], out.itemsize
        stored = np.dtype(f"u{out.itemsize}") if self._is_exact else out.dtype
        job[_STORE] = mover(self._kind, stored, rounds=True)
        compiled(_sample, "int64")(address_of(job))
