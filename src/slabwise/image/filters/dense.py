"""Filters that look at every voxel of a footprint: the median, and correlation."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.geometry.regions import Box, Shape, box_shape, crop
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Run, Values
from slabwise.image.filters.footprints import BySciPy, for_scipy
from slabwise.image.filters.passes import FLOAT, holding, repays_compiling, store
from slabwise.kernels.cpu import correlation, histograms, networks, windows
from slabwise.runtime.buffers import allocate

_TERMS_PER_TILE = 2**29
"""A kernel cannot be interrupted, so it gets work for a few tenths of a second at a time."""
_LARGEST_NETWORK = 2**11
"""The network for a larger footprint would take seconds to build."""
_STEP_COST, _RUN_COST, _SORTING_COST, _NETWORK_COST = 70, 11, 500, 0.11
"""In cycles: a histogram's step and each run in it, coding a wide value, and a network's byte."""
_BY_SCIPY = 8
"""What SciPy takes for each voxel of a footprint, in the unit of `repays_compiling`."""


class _Flat(BySciPy):
    """Gives flat tiles to a kernel, in sizes that let the job be interrupted."""

    def _own_size(self, itemsize: int, run: Run) -> int:
        most = min(tuning.footprint_tile_bytes // itemsize, _TERMS_PER_TILE // self._terms)
        return max(min(run.tile_size, most), 1)

    def _tile_bytes(self, block: Shape, itemsize: int, run: Run) -> int:
        return 4 * 8 * self.padded_size(self.edges(block, self._own_size(itemsize, run), run))

    def _with_results(
        self, block: Values, box: Box, dtype: np.dtype[np.generic], places: Values, run: Run
    ) -> Iterator[tuple[Box, Box, Values, Values, Values]]:
        """For each tile: its two boxes, its values, the offsets of `places`, and a flat result."""
        size, shifted = self._own_size(dtype.itemsize, run), places - self.befores + self.halos
        for place, part, tile, offsets, count in self.flat_tiles(
            block, box, size, dtype, shifted, run
        ):
            yield place, part, tile, offsets, allocate((count,), dtype)


class Weighted(_Flat):
    """A correlation or a convolution, of real values with real weights."""

    def working_bytes(self, block: Shape, itemsize: int, run: Run) -> int:
        return self._tile_bytes(block, FLOAT.itemsize, run) + 8 * self._terms * (3 + 3 * len(block))

    def apply(self, blocks: Sequence[Values], box: Box, out: Values, run: Run) -> None:
        weights = self._arguments["weights"].astype(FLOAT)
        weights = np.flip(weights) if self.name == "convolve" else weights
        # As in SciPy, a tiny weight counts as none, so that a NaN under it does not spread.
        counts = np.abs(weights) > np.finfo(FLOAT).eps
        compiles = repays_compiling(run.size * self._terms)
        for place, part, tile, offsets, flat in self._with_results(
            blocks[0], box, FLOAT, np.argwhere(counts), run
        ):
            with np.errstate(all="ignore"):
                correlation.weigh(tile.reshape(-1), offsets, weights[counts], flat, compiles)
                result = windows.laid_out(flat, box_shape(part), tile)
                store(result.astype("f4") if out.dtype == "f2" else result, crop(out, place))


class Median(_Flat):
    """Uses a network or a histogram. It leaves NaN, which has no place in an order, to SciPy."""

    may_need_scipy = True

    def _runs(self) -> tuple[Values, Values]:
        """Where the footprint's stretches along the last axis begin, and their lengths."""
        footprint = np.atleast_1d(self._arguments["footprint"])
        changes = np.argwhere(np.diff(footprint, axis=-1, prepend=False, append=False))
        return changes[::2], changes[1::2, -1] - changes[::2, -1]

    def _network(self, itemsize: int) -> tuple[Values, networks.Network] | None:
        """With the places where the footprint's lines begin. None if a histogram is faster."""
        footprint, lengths = self._arguments["footprint"], self._runs()[1]
        by_histogram = (
            _STEP_COST + _RUN_COST * len(lengths) + (_SORTING_COST if itemsize > 2 else 0)
        )
        by_network = _NETWORK_COST * itemsize * lengths.sum() * math.log2(lengths.sum() + 1)
        if self._terms > _LARGEST_NETWORK or by_histogram < by_network:
            return None
        is_used = footprint.any(-1, keepdims=True)
        window = tuple(map(tuple, footprint[is_used[..., 0]].tolist()))
        return np.argwhere(is_used), networks.network(window, int(footprint.sum()) // 2)

    def working_bytes(self, block: Shape, itemsize: int, run: Run) -> int:
        by_scipy = super().working_bytes(block, itemsize, run)
        if not block:
            return by_scipy
        own = self._tile_bytes(block, itemsize, run)
        if found := self._network(itemsize):
            own += networks.working_bytes(found[1], itemsize)
        else:
            own *= 2
        return max(own, by_scipy + own // 2) if self.may_need_scipy else own

    def apply(self, blocks: Sequence[Values], box: Box, out: Values, run: Run) -> None:
        (block,) = blocks
        dtype = np.dtype("u1") if block.dtype == bool else for_scipy(block.dtype).newbyteorder("=")
        found = self._network(block.itemsize) if block.ndim else None
        is_large = self._terms > _LARGEST_NETWORK
        slides = block.ndim and (is_large or repays_compiling(run.size * self._terms * _BY_SCIPY))
        if not (found or slides) or holding(dtype, self.cval, self.modes) != dtype:
            super().apply(blocks, box, out, run)
            return
        starts, lengths = self._runs()
        places = found[0] if found else starts
        for place, part, tile, offsets, flat in self._with_results(block, box, dtype, places, run):
            if dtype.kind == "f" and np.isnan(tile.min()):
                super().apply(blocks, part, crop(out, place), run)
                continue
            shape = box_shape(part)
            if found:
                work = run.size * math.ceil(len(found[1].steps) * dtype.itemsize / 16)
                networks.select(tile.reshape(-1), offsets, found[1], flat, repays_compiling(work))
                result = windows.laid_out(flat, shape, tile)
            else:
                rows = np.ravel_multi_index((*np.indices(shape[:-1], sparse=True), 0), tile.shape)
                runs, rank = (offsets, offsets + lengths), int(lengths.sum()) // 2
                arguments = tile.reshape(-1), np.ravel(rows), shape[-1], runs, rank, run.check
                result = histograms.select(*arguments).reshape(shape)
            with np.errstate(all="ignore"):
                store(result, crop(out, place))


class WholeMedian(Median):
    """Of whole numbers, in a footprint so large that SciPy's tables might not fit the budget."""

    may_need_scipy = False


def median_type(footprint: Values, dtype: np.dtype[Any], mode: str, cval: float) -> type[Median]:
    is_whole = dtype.kind in "biu" and holding(dtype, cval, [mode]) == dtype
    return WholeMedian if is_whole and footprint.sum() > _LARGEST_NETWORK else Median
