"""Filters that look at every voxel of a footprint: the median, and correlation."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence

import numpy as np

from slabwise.geometry.regions import Box, Shape, box_shape, crop
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Run, Values
from slabwise.image.filters.footprints import BySciPy, for_scipy
from slabwise.image.filters.passes import FLOAT, holding, repays_compiling, store
from slabwise.kernels.cpu import correlation, networks, windows
from slabwise.runtime.buffers import allocate

_TERMS_PER_TILE = 2**29
"""A kernel cannot be interrupted, so it gets work for a few tenths of a second at a time."""
_LARGEST_NETWORK = 2**11
"""The network for a larger footprint would take seconds to build."""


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
    """Leaves NaN, which has no place in an order, and very large footprints to SciPy."""

    def _network(self) -> tuple[Values, networks.Network] | None:
        """With the places where the footprint's lines begin."""
        footprint = self._arguments["footprint"]
        if self._terms > _LARGEST_NETWORK or not footprint.ndim:
            return None
        is_used = footprint.any(-1, keepdims=True)
        window = tuple(map(tuple, footprint[is_used[..., 0]].tolist()))
        return np.argwhere(is_used), networks.network(window, int(footprint.sum()) // 2)

    def working_bytes(self, block: Shape, itemsize: int, run: Run) -> int:
        by_scipy = super().working_bytes(block, itemsize, run)
        if (found := self._network()) is None:
            return by_scipy
        own = self._tile_bytes(block, itemsize, run) + networks.working_bytes(found[1], itemsize)
        return max(own, by_scipy + own // 2)

    def apply(self, blocks: Sequence[Values], box: Box, out: Values, run: Run) -> None:
        (block,), found = blocks, self._network()
        dtype = np.dtype("u1") if block.dtype == bool else for_scipy(block.dtype).newbyteorder("=")
        if found is None or holding(dtype, self.cval, self.modes) != dtype:
            super().apply(blocks, box, out, run)
            return
        places, network = found
        compiles = repays_compiling(run.size * math.ceil(len(network.steps) * dtype.itemsize / 16))
        for place, part, tile, offsets, flat in self._with_results(block, box, dtype, places, run):
            if dtype.kind == "f" and np.isnan(tile.min()):
                super().apply(blocks, part, crop(out, place), run)
                continue
            networks.select(tile.reshape(-1), offsets, network, flat, compiles)
            with np.errstate(all="ignore"):
                store(windows.laid_out(flat, box_shape(part), tile), crop(out, place))
