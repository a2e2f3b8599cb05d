"""Interpolates a block at any coordinates, with splines of orders 0 to 5.

It takes a row of points at a time through short loops, of which only the one that fetches the
neighbours cannot use vectors. One kernel serves all ranks, orders and dtypes, since it calls the
few loops that depend on a dtype by their addresses.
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
from slabwise.geometry.regions import Box, crop
from slabwise.geometry.splines import MAX_ORDER, Floats, spline_polynomials
from slabwise.kernels.cpu.jit import compiled, on_arrays
from slabwise.kernels.cpu.lanes import QUAD, load_quad, store_lanes, use_wide_vectors
from slabwise.kernels.cpu.moving import mover
from slabwise.kernels.cpu.pointers import address_of, call, pointer
from slabwise.kernels.cpu.strides import aligned_empty

ROW = 128
"""The most points in a row."""
STORED_TYPES = "bBhHifd"
"""The codes of the dtypes to which the kernel can round."""
_FLOAT, _BITS = np.dtype(np.float64), np.dtype(np.uint64)
_SOURCE, _TARGET, _GATHER, _LOAD, _STORE, _SOURCE_BYTES, _TARGET_BYTES, _RUN, _QUADS = range(9)


@functools.cache
def _gathering(given: np.dtype[Any], wanted: np.dtype[Any]) -> Callable[..., None]:
    given_type, wanted_type = given.type, wanted.type

    def _gather(source: int, step: int, firsts: int, target: int, count: int) -> None:
        """With a `step` it also fetches the next neighbour of each, into the next row."""
        offsets, out = pointer(firsts, np.int64), pointer(target, wanted_type)
        for n in range(count):
            out[n] = wanted_type(pointer(source + offsets[n], given_type)[0])
            if step:
                out[n + ROW] = wanted_type(pointer(source + offsets[n] + step, given_type)[0])

    return _gather


def _fold(at: Any, count: Any, kind: float, size: float, taps: int) -> None:
    """Brings coordinates onto the axis, with ties on the side on which SciPy leaves them."""
    last = size - 1
    if kind == WRAP:
        for n in range(count):
            below = at[n] + last * (np.floor(-at[n] / last) + 1)
            above = at[n] - last * np.floor(at[n] / last)
            at[n] = below if at[n] < 0 else above if at[n] > last else at[n]
    elif kind == MIRROR:
        turn = size if taps == 1 else last
        for n in range(count):
            rest = at[n] - 2 * last * np.floor(at[n] / (2 * last))
            at[n] = 2 * last - rest if rest >= (turn if at[n] > 0 else last) else rest
    elif kind == REFLECT:
        for n in range(count):
            rest = at[n] - 2 * size * np.floor(at[n] / (2 * size))
            at[n] = 2 * size - 1 - rest if rest >= size else rest


def _locate(at: Any, count: Any, axis: Any, taps: int, firsts: Any, outside: Any) -> None:
    """Leaves in `at` how far each point is past a knot, and adds to its first neighbour's offset.

    Whatever the coordinate, its neighbours lie in the block.
    """
    use_wide_vectors()
    kind, size, low, high, least, most = axis[0], axis[1], axis[2], axis[3], axis[4], axis[5]
    corner, latest, stride = axis[6] + (taps - 1) // 2, axis[7] - taps, axis[8]
    for n in range(count):
        outside[n] = outside[n] if (least <= at[n]) & (at[n] <= most) else 1.0
    _fold(at, count, kind, size, taps)
    half = 0.5 * (taps % 2)
    if kind == GRID_WRAP:
        for n in range(count):
            below = np.floor(at[n] + half)
            first = below - corner - size * np.floor((below - corner) / size)
            firsts[n] += (min(first, latest) if first > 0 else 0.0) * stride
            at[n] = at[n] + half - below
        return
    for n in range(count):
        value = at[n] if at[n] > low else low
        value = (value if value < high else high) + half
        first = np.floor(value) - corner
        first = first if first > 0 else 0.0
        first = first if first < latest else latest
        firsts[n] += first * stride
        at[n] = value - (first + corner)


def _weigh(parts: Any, count: Any, polynomials: Any, weights: Any) -> None:
    use_wide_vectors()
    if len(polynomials) == 2:
        before, after = weights[0], weights[1]
        for n in range(count):
            before[n], after[n] = 1 - parts[n], parts[n]
        return
    for k in range(len(polynomials)):
        p, out = polynomials[k], weights[k]
        a, b, c, d, e, f = p[0], p[1], p[2], p[3], p[4], p[5]
        for n in range(count):
            x = parts[n]
            out[n] = ((((a * x + b) * x + c) * x + d) * x + e) * x + f


def _combine(near: Any, rows: int, weights: Any, point: int, count: Any) -> int:
    """Weighs the first `rows` of `near`, one axis after another, and gives the row of the result.

    If `point` is not negative, all columns get that point's weights.
    """
    use_wide_vectors()
    taps, given, made = weights.shape[1], 0, rows
    for axis in range(len(weights) - 1 if taps > 1 else -1, -1, -1):
        rows, own = rows // taps, weights[axis]
        for _ in range(rows):
            out, a, b, u, v = near[made], near[given], near[given + 1], own[0], own[1]
            if point < 0:
                for n in range(count):
                    out[n] = a[n] * u[n] + b[n] * v[n]
            else:
                first, second = u[point], v[point]
                for n in range(count):
                    out[n] = a[n] * first + b[n] * second
            for k in range(2, taps):
                a, u = near[given + k], own[k]
                if point < 0:
                    for n in range(count):
                        out[n] += a[n] * u[n]
                else:
                    first = u[point]
                    for n in range(count):
                        out[n] += a[n] * first
            given, made = given + taps, made + 1
    return made - 1


def _multiply(weights: Any, count: Any, near: Any) -> int:
    """The weights of a point's lines of neighbours, from the row of `near` that it gives on."""
    use_wide_vectors()
    taps, given, made, out = weights.shape[1], 0, 1, near[0]
    for n in range(count):
        out[n] = 1
    for axis in range(len(weights) - 1):
        end = made
        for row in range(given, end):
            for k in range(taps):
                out, a, u = near[made], near[row], weights[axis, k]
                for n in range(count):
                    out[n] = a[n] * u[n]
                made += 1
        given = end
    return given


def _by_quads(
    source: int, offsets: Any, corners: Any, weights: Any, lines: Any, sums: Any, count: Any,
    out: Any,
) -> None:  # fmt: skip
    """For float64 neighbours that are adjacent along the last axis, which it fetches in fours."""
    taps, totals = weights.shape[1], pointer(sums, np.float64)
    rows = len(corners) // taps
    for n in range(count):
        out[n] = 0
    for left in range(0, taps, QUAD):
        for n in range(QUAD * np.int64(count)):
            totals[n] = 0
        row, start = 0, source + 8 * left
        while row + 4 <= rows:
            a, b = start + corners[row * taps], start + corners[(row + 1) * taps]
            c, d = start + corners[(row + 2) * taps], start + corners[(row + 3) * taps]
            t, u, v, w = lines[row], lines[row + 1], lines[row + 2], lines[row + 3]
            for n in range(count):
                at, place = offsets[n], sums + 8 * QUAD * np.int64(n)
                some = load_quad(a + at) * t[n] + load_quad(b + at) * u[n]
                more = load_quad(c + at) * v[n] + load_quad(d + at) * w[n]
                store_lanes(place, load_quad(place) + (some + more))
            row += 4
        for rest in range(row, rows):
            a, t = start + corners[rest * taps], lines[rest]
            for n in range(count):
                place = sums + 8 * QUAD * np.int64(n)
                store_lanes(place, load_quad(place) + load_quad(a + offsets[n]) * t[n])
        for k in range(left, min(left + QUAD, taps)):
            u, column = weights[len(weights) - 1, k], pointer(sums + 8 * (k - left), np.float64)
            for n in range(count):
                out[n] += column[QUAD * np.int64(n)] * u[n]


def _along_runs(
    job: Any, source: int, target: int, corners: Any, weights: Any, point: int, near: Any,
    work: Any,
) -> None:  # fmt: skip
    """One point's run of adjacent values, which all have the same weights."""
    for done in range(0, job[_RUN], ROW):
        count, start = min(ROW, job[_RUN] - done), source + done * job[_SOURCE_BYTES]
        for c in range(len(corners)):
            call(job[_LOAD], start + corners[c], 0, work + 8 * ROW * c, 0, 1, count)
        row = _combine(near, len(corners), weights, point, np.uint64(count))
        call(job[_STORE], work + 8 * ROW * row, 0, target + done * job[_TARGET_BYTES], 0, 1, count)


def _sample(
    job: Any, axes: Any, starts: Any, steps: Any, positions: Any, targets: Any, frames: Any,
    corners: Any, polynomials: Any, constants: Any, near: Any, weights: Any, rows: Any,
) -> None:  # fmt: skip
    """Without `steps`, `starts` has all of a row's coordinates, and not just its first."""
    use_wide_vectors()
    rank, taps, length = len(axes), len(polynomials), len(positions)
    whole, firsts, outside, values = np.uint64(length), rows[0], rows[1], rows[2]
    work, sums, constant = (
        np.int64(near.ctypes.data), np.int64(rows[4:].ctypes.data), np.int64(constants.ctypes.data),
    )  # fmt: skip
    listed, step = np.int64(rows[3].ctypes.data), job[_TARGET_BYTES] if job[_RUN] == 0 else 0
    offsets, pair = pointer(listed, np.int64), corners[1] if taps > 1 and taps % 2 == 0 else 0
    for row in range(len(targets)):
        for n in range(whole):
            firsts[n], outside[n] = 0, 0
        for axis in range(rank):
            at, given = rows[12 + axis], starts[axis, row]
            if len(steps):
                start, slope = given[0], steps[axis]
                for n in range(whole):
                    at[n] = start + slope * positions[n]
            else:
                for n in range(whole):
                    at[n] = given[n]
            _locate(at, whole, axes[axis], taps, firsts, outside)
        left, right = 0, length
        while left < right and outside[left]:
            left += 1
        while left < right and outside[right - 1]:
            right -= 1
        count = np.uint64(right - left)
        for axis in range(rank if taps > 1 else 0):
            _weigh(rows[12 + axis, left:], count, polynomials, weights[axis])
        inner, is_outside = firsts[left:], outside[left:]
        for n in range(count):
            offsets[n] = np.int64(inner[n])
        lines = _multiply(weights, count, near) if job[_QUADS] else 0
        for frame in range(len(frames)):
            source = job[_SOURCE] + frames[frame, 0]
            target = job[_TARGET] + targets[row, 0] + frames[frame, 1]
            if not step:
                for point in range(length):
                    place = target + point * targets[row, 1]
                    if not outside[point]:
                        first = source + offsets[point - left]
                        _along_runs(job, first, place, corners, weights, point - left, near, work)
                        continue
                    for done in range(0, job[_RUN], ROW):
                        some = min(ROW, job[_RUN] - done)
                        call(
                            job[_STORE], constant, 0, place + done * job[_TARGET_BYTES], 0, 1, some
                        )
                continue
            result = values
            if job[_QUADS]:
                _by_quads(source, offsets, corners, weights, near[lines:], sums, count, values)
            else:
                for c in range(0, len(corners), 2 if pair else 1):
                    call(job[_GATHER], source + corners[c], pair, listed, work + 8 * ROW * c, count)
                result = near[_combine(near, len(corners), weights, -1, count)]
            for n in range(count):
                result[n] = constants[n] if is_outside[n] else result[n]
            call(job[_STORE], constant, 0, target, 0, 1, left)
            call(job[_STORE], np.int64(result.ctypes.data), 0, target + left * step, 0, 1, count)
            call(job[_STORE], constant, 0, target + right * step, 0, 1, length - right)


def offsets_of(shape: tuple[int, ...], strides: tuple[int, ...]) -> IntArray:
    """Where each value of an array begins, in bytes from the first, in C order."""
    offsets = np.zeros((), np.int64)
    for length, stride in zip(shape, strides):
        offsets = np.add.outer(offsets, np.arange(length) * stride)
    return offsets.reshape(-1)


def working_bytes(order: int, rank: int) -> int:
    return 8 * ROW * (2 * math.prod([order + 1] * rank) + (order + 2) * rank + 16)


class Rows(NamedTuple):
    """Rows of points of one length, which is at most `ROW`."""

    starts: Floats
    """By the block's axis and the row: the first point's coordinate, or those of all points."""
    steps: Floats
    """By the block's axis: what each of `positions` adds to that. Empty if all are given."""
    positions: Floats


class Sampler:
    """Samples one block, whose first axes are frames, which share the points and never mix."""

    def __init__(
        self,
        block: NDArray[Any],
        axes: Floats,
        order: int,
        constant: NDArray[Any],
        is_exact: bool,
        run: bool,
    ) -> None:
        """`axes` has a row for each axis that is interpolated.

        That is its kind of folding, its size, the range to clamp to, the range beyond which a
        point gets the `constant`, and the position of the block's first value. With `run`, the
        block has one more axis of frames, which comes last and is contiguous.

        `is_exact` copies values bit by bit, at order 0. Above order 1 the block must be of
        float64, and be followed by `QUAD` more values in memory.
        """
        rank, taps = len(axes), order + 1
        self._frames = block.ndim - rank - run
        own = slice(self._frames, self._frames + rank)
        self._block, self._has_run = block, run
        self._axes = np.column_stack([axes, block.shape[own], block.strides[own]])
        self._corners = offsets_of((taps,) * rank, block.strides[own])
        self._is_exact = is_exact
        self._given = np.dtype(f"u{block.itemsize}") if self._is_exact else block.dtype
        self._kind = _BITS if self._is_exact else _FLOAT
        bits = constant.view(self._given) if self._is_exact else constant
        self._constants = np.full(ROW, bits, self._kind).view(_FLOAT)
        self._polynomials = np.pad(spline_polynomials(order), [(0, 0), (MAX_ORDER - order, 0)])
        self._work = (
            aligned_empty((2 * taps**rank + 1, ROW)),
            aligned_empty((rank, taps, ROW)),
            aligned_empty((12 + rank, ROW)),
        )

    def sample(self, rows: Rows, frames: Box, out: NDArray[Any], quads: bool) -> None:
        """`out` has the block's `frames`, and the points' axes in place of the interpolated ones.

        Its last axis must be contiguous. `quads` says that the block's last axis is too.
        """
        block, lead = crop(self._block, frames[: self._frames]), self._frames
        block = block[..., frames[-1]] if self._has_run else block
        end = out.ndim - 1 - self._has_run
        places = offsets_of(out.shape[lead:end], out.strides[lead:end])
        targets = np.column_stack([places, np.full(len(places), out.strides[end])])
        pairs = [offsets_of(out.shape[:lead], each.strides[:lead]) for each in (block, out)]
        job = np.zeros(9, np.int64)
        job[[_SOURCE, _TARGET]] = address_of(block), address_of(out)
        job[[_SOURCE_BYTES, _TARGET_BYTES, _QUADS]] = block.itemsize, out.itemsize, quads
        job[_STORE] = mover(self._kind, self._given if self._is_exact else out.dtype, rounds=True)
        if self._has_run:
            job[[_RUN, _LOAD]] = out.shape[-1], mover(self._given, self._kind)
        elif not quads:
            job[_GATHER] = compiled(_gathering(self._given, self._kind), *["int64"] * 5).address
        assert len(rows.positions) <= ROW
        assert rows.starts.shape[1] == len(places)
        given = job, self._axes, *rows, targets, np.column_stack(pairs), self._corners
        on_arrays(_sample, (*given, self._polynomials, self._constants), self._work)
