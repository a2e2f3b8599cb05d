"""Shrinks by whole factors: each block becomes one value, such as its mean or its commonest."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence

import numpy as np

from slabwise.geometry.grids import NaturalGrid, Partition
from slabwise.geometry.indices import Indices, Stride, is_contiguous, listed
from slabwise.geometry.regions import Box, Region, Shape, crop, shape_of, size_of, slab_shape, tiles
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Node, Run, Values
from slabwise.kernels.cpu import jit
from slabwise.kernels.cpu.interpolation.halving import halved
from slabwise.runtime.buffers import allocate

METHODS = ("mean", "mode", "max", "min", "sum")
_TILE_SIZE = 2**18
_MOST_COMPARED = 32
"""The mode of a larger block is found by sorting it."""
_HALVED_GROWTH = 12
"""The compiled halving needs no wide sums, so it takes larger tiles in the same memory."""


class Binned(Node):
    """A block that the far edge cuts short is filled with its last values, or for a sum zeros."""

    def __init__(self, source: Node, factors: Shape, shape: Shape, method: str) -> None:
        dtype = np.zeros(0, source.dtype).sum().dtype if method == "sum" else source.dtype
        super().__init__(shape, dtype, [source])
        self._factors, self._method = factors, method

    def describe(self) -> str:
        return f"{self._method} of blocks of {self._factors}"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        grid: list[Partition | None] = []
        for partition, factor, length in zip(input_grids[0], self._factors, self.shape):
            if partition is not None:
                cuts = partition.on_multiples(factor).cuts.to_array() // factor
                partition = Partition(length, listed(cuts[cuts < length]))
            grid.append(partition)
        return tuple(grid)

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        source = self.inputs[0]
        return [(source, tuple(map(_blocks, region, self._factors, source.shape)))]

    def working_bytes(self, region: Region, run: Run) -> int:
        block = math.prod(self._factors)
        return 32 * max(min(size_of(region) * block, run.tile_size, _TILE_SIZE), block)

    def _halved_axis(self, region: Region, run: Run) -> int | None:
        """The axis of rows, if compiled code should average their pixels two by two."""
        ones = itertools.takewhile(lambda factor: factor == 1, self._factors)
        axis = len(list(ones))
        is_plain = self._factors[axis:] in ((2, 2), (2, 2, 1)) and self.dtype in ("u1", "u2")
        is_plain = is_plain and all(map(is_contiguous, region[axis:]))
        is_large = run.size >= tuning.smallest_bulk_size and jit.is_worth_starting(4 * run.size)
        return axis if is_plain and is_large else None

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        factors = self._factors
        size = min(run.tile_size, _TILE_SIZE) // math.prod(factors)
        axis = self._halved_axis(region, run) if self._method == "mean" else None
        size *= 1 if axis is None else _HALVED_GROWTH
        for box in tiles(out.shape, slab_shape(out.shape, size)):
            run.check()
            place = crop(out, box)
            tile = crop(
                inputs[0], tuple(slice(b.start * f, b.stop * f) for b, f in zip(box, factors))
            )
            missing = [(0, n * f - found) for n, f, found in zip(place.shape, factors, tile.shape)]
            if any(after for _, after in missing):
                tile = np.pad(tile, missing, "constant" if self._method == "sum" else "edge")
            if self._method == "mode":
                place[...] = _mode(tile, factors)
            elif axis is not None:
                planes = math.prod(tile.shape[:axis])
                corners = (*box[:axis], *(slice(b.start, b.start + 1) for b in box[axis:]))
                parities = _chequered(region, corners).reshape(planes)
                pixels = tile.reshape(planes, *tile.shape[axis : axis + 2], -1)
                place[...] = halved(pixels, parities).reshape(place.shape)
            elif self._method == "mean":
                place[...] = _mean(tile, factors, _chequered(region, box))
            elif self._method == "sum":
                wide = (
                    np.promote_types(self.dtype, float) if self.dtype.kind in "fc" else self.dtype
                )
                with np.errstate(invalid="ignore", over="ignore"):
                    place[...] = _sums(tile, factors, wide)
            else:
                place[...] = _reduced(
                    np.maximum if self._method == "max" else np.minimum, tile, factors
                )
        return out


def _blocks(indices: Indices, factor: int, length: int) -> Indices:
    if is_contiguous(indices):
        return Stride(indices.first * factor, min((indices.last + 1) * factor, length))
    positions = np.add.outer(indices.to_array() * factor, np.arange(factor)).reshape(-1)
    return listed(positions[positions < length])


def _reduced(join: Callable[[Values, Values], Values], tile: Values, factors: Shape) -> Values:
    for axis, factor in enumerate(factors):
        parts = [crop(tile, (*[slice(None)] * axis, slice(k, None, factor))) for k in range(factor)]
        tile = functools.reduce(join, parts)
    return tile


def _sums(tile: Values, factors: Shape, dtype: np.dtype[np.generic]) -> Values:
    return _reduced(functools.partial(np.add, dtype=dtype), tile, factors).astype(dtype, copy=False)


def _chequered(region: Region, box: Box) -> Values:
    """0 and 1 in turn, by the position in the whole array."""
    parities = [
        (indices.to_array()[part] & 1).astype(np.uint8) for indices, part in zip(region, box)
    ]
    return functools.reduce(np.bitwise_xor.outer, parities, np.zeros((), np.uint8))


def _mean(tile: Values, factors: Shape, rounds_up: Values) -> Values:
    """A tie between integers goes up where `rounds_up`.

    Any rule that looks at the value, such as half to even, makes a dim image drift.
    """
    count = math.prod(factors)
    if tile.dtype.kind in "fc":
        with np.errstate(invalid="ignore", over="ignore"):
            return np.asarray(_sums(tile, factors, np.promote_types(tile.dtype, float)) / count)
    if tile.itemsize == 8:
        # No wider integer exists, so the quotients and the remainders are summed apart.
        quotients, rests = (_sums(part, factors, tile.dtype) for part in np.divmod(tile, count))
        means, rests = quotients + rests // count, rests % count
    else:
        wide = np.dtype(f"{tile.dtype.kind}{max(2 * tile.itemsize, 2 if count <= 128 else 8)}")
        means = (sums := _sums(tile, factors, wide)) // count
        rests = sums - means * count
    return np.asarray(means + (2 * rests + rounds_up > count))


def _mode(tile: Values, factors: Shape) -> Values:
    """Among the commonest values, the smallest."""
    if math.prod(factors) > _MOST_COMPARED:
        return _mode_by_sorting(tile, factors)
    corners = itertools.product(*map(range, factors))
    parts = [tile[tuple(map(slice, c, [None] * len(c), factors))].copy() for c in corners]
    is_mixed = np.logical_or.reduce([part != parts[0] for part in parts])
    result, parts = parts[0], [part[is_mixed] for part in parts]
    best, most = parts[0].copy(), np.zeros(len(parts[0]), np.int16)
    for i, part in enumerate(parts):
        # A value's first occurrence counts all of them.
        count = np.ones(len(part), np.int16)
        for other in parts[i + 1 :]:
            count += part == other
        wins = (count > most) | ((count == most) & (part < best))
        best, most = np.where(wins, part, best), np.maximum(count, most)
    result[is_mixed] = best
    return result


def _mode_by_sorting(tile: Values, factors: Shape) -> Values:
    shape = [n // factor for n, factor in zip(tile.shape, factors)]
    blocks = tile.reshape([n for pair in zip(shape, factors) for n in pair])
    blocks = blocks.transpose(*range(0, blocks.ndim, 2), *range(1, blocks.ndim, 2))
    rows = np.sort(blocks.reshape(math.prod(shape), -1))
    positions, starts = np.arange(rows.shape[1], dtype=np.int32), np.zeros(rows.shape, np.int32)
    starts[:, 1:] = (rows[:, 1:] != rows[:, :-1]) * positions[1:]
    longest = (positions - np.maximum.accumulate(starts, axis=1)).argmax(axis=1)
    return np.asarray(rows[np.arange(len(rows)), longest].reshape(shape))
