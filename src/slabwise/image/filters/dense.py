"""Filters that look at every voxel of a footprint: ranks such as the median, and correlation."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.geometry.regions import Box, Shape, box_shape, crop
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Run, Values
from slabwise.image.filters.footprints import BySciPy, for_scipy, runs_of
from slabwise.image.filters.passes import (
    FLOAT,
    can_pick_on,
    can_weigh_on,
    holding,
    repays_compiling,
    store,
)
from slabwise.kernels.cpu.filters import correlation, histograms, networks, windows
from slabwise.kernels.devices import footprints as on_device
from slabwise.kernels.devices.device import Device
from slabwise.kernels.devices.session import DeviceArray, Session
from slabwise.runtime.buffers import allocate

_TERMS_PER_TILE = 2**29
"""A kernel cannot be interrupted, so it gets work for a few tenths of a second at a time."""
_LARGEST_NETWORK = 2**11
"""The network for a larger footprint would take seconds to build."""
_STEP_COST, _RUN_COST = 70, 11
"""The cycles that a histogram takes for each voxel, and in addition for each run of the window."""
_SORTING_COST = 500
"""The cycles that it takes to find the bin of a value that has more than 16 bits."""
_NETWORK_COST = 0.11
"""The cycles that a network takes for each byte that it compares."""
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
        """As `flat_tiles`, for `places` in the footprint, and with room for each flat result."""
        size, shifted = self._own_size(dtype.itemsize, run), places - self.befores + self.halos
        for place, part, tile, offsets, count in self.flat_tiles(
            block, box, size, dtype, shifted, run
        ):
            yield place, part, tile, offsets, allocate((count,), dtype)


class Weighted(_Flat):
    """A correlation or a convolution, of real values with real weights."""

    def working_bytes(self, block: Shape, itemsize: int, run: Run) -> int:
        return self._tile_bytes(block, FLOAT.itemsize, run) + 8 * self._terms * (3 + 3 * len(block))

    def _weights(self) -> Values:
        weights = self._arguments["weights"].astype(FLOAT)
        weights = np.flip(weights) if self.name == "convolve" else weights
        # As in SciPy, a tiny weight counts as none, so that a NaN under it does not spread.
        return np.where(np.abs(weights) > np.finfo(FLOAT).eps, weights, 0)

    def runs_on(self, device: Device, source: np.dtype[Any], result: np.dtype[Any]) -> bool:
        return self._terms <= on_device.MOST_WEIGHED and can_weigh_on(device, source, result)

    def apply_on(
        self, session: Session, block: DeviceArray, box: Box, result: np.dtype[Any]
    ) -> DeviceArray:
        padded = self.padded_on(session, block, box)
        return on_device.weigh(session, padded, self._weights(), result)

    def apply(self, blocks: Sequence[Values], box: Box, out: Values, run: Run) -> None:
        weights = self._weights()
        is_used = weights != 0
        compiles = repays_compiling(run.size * self._terms)
        for place, part, tile, offsets, flat in self._with_results(
            blocks[0], box, FLOAT, np.argwhere(is_used), run
        ):
            with np.errstate(all="ignore"):
                correlation.weigh(tile.reshape(-1), offsets, weights[is_used], flat, compiles)
                result = windows.laid_out(flat, box_shape(part), tile)
                store(result.astype("f4") if out.dtype == "f2" else result, crop(out, place))


class _Method(NamedTuple):
    """How a rank is found: by a network, or if there is none by a histogram."""

    network: networks.Network | None
    places: Values
    """Where each line of the footprint begins. For a histogram, where each of its runs begins."""
    lengths: Values
    """The length of each run of the footprint."""


@functools.lru_cache(maxsize=16)
def _method_for(shape: Shape, flags: bytes, itemsize: int, rank: int) -> _Method:
    footprint = np.frombuffer(flags, bool).reshape(shape)
    starts, lengths = runs_of(footprint)
    count = int(footprint.sum())
    by_histogram = _STEP_COST + _RUN_COST * len(lengths) + (_SORTING_COST if itemsize > 2 else 0)
    by_network = _NETWORK_COST * itemsize * count * math.log2(count + 1)
    if footprint.size > _LARGEST_NETWORK or by_histogram < by_network:
        return _Method(None, starts, lengths)
    is_used = np.asarray(footprint.any(-1, keepdims=True))
    window = tuple(map(tuple, footprint[is_used[..., 0]].tolist()))
    return _Method(networks.network(window, rank), np.argwhere(is_used), lengths)


class Median(_Flat):
    """The median, or the `rank` among its arguments, by a network or a histogram.

    It leaves NaN, which has no place in an order, to SciPy.
    """

    may_need_scipy = True

    @property
    def _rank(self) -> int:
        arguments = self._arguments
        return int(arguments.get("rank", np.count_nonzero(arguments["footprint"]) // 2))

    def _method(self, itemsize: int) -> _Method:
        footprint = np.atleast_1d(self._arguments["footprint"])
        flags = footprint.astype(bool, copy=False).tobytes()
        return _method_for(footprint.shape, flags, itemsize, self._rank)

    def working_bytes(self, block: Shape, itemsize: int, run: Run) -> int:
        by_scipy = super().working_bytes(block, itemsize, run)
        if not block:
            return by_scipy
        own = self._tile_bytes(block, itemsize, run)
        if network := self._method(itemsize).network:
            own += networks.working_bytes(network, itemsize)
        else:
            own *= 2
        return max(own, by_scipy + own // 2) if self.may_need_scipy else own

    def runs_on(self, device: Device, source: np.dtype[Any], result: np.dtype[Any]) -> bool:
        is_small = int(self._arguments["footprint"].sum()) <= on_device.MOST_RANKED
        return is_small and can_pick_on(device, source, result, self.cval, self.modes)

    def apply_on(
        self, session: Session, block: DeviceArray, box: Box, result: np.dtype[Any]
    ) -> DeviceArray | None:
        padded = self.padded_on(session, block, box)
        return on_device.ranked(session, padded, self._arguments["footprint"], self._rank)

    def apply(self, blocks: Sequence[Values], box: Box, out: Values, run: Run) -> None:
        (block,) = blocks
        dtype = np.dtype("u1") if block.dtype == bool else for_scipy(block.dtype).newbyteorder("=")
        network, places, lengths = self._method(block.itemsize)
        is_large = self._terms > _LARGEST_NETWORK
        is_ours = network or is_large or repays_compiling(run.size * self._terms * _BY_SCIPY)
        if not (block.ndim and is_ours) or holding(dtype, self.cval, self.modes) != dtype:
            super().apply(blocks, box, out, run)
            return
        for place, part, tile, offsets, flat in self._with_results(block, box, dtype, places, run):
            if dtype.kind == "f" and np.isnan(tile.min()):
                super().apply(blocks, part, crop(out, place), run)
                continue
            shape = box_shape(part)
            if network:
                work = run.size * math.ceil(len(network.steps) * dtype.itemsize / 16)
                networks.select(tile.reshape(-1), offsets, network, flat, repays_compiling(work))
                result = windows.laid_out(flat, shape, tile)
            else:
                rows = np.ravel_multi_index((*np.indices(shape[:-1], sparse=True), 0), tile.shape)
                runs, rank = (offsets, offsets + lengths), self._rank
                arguments = tile.reshape(-1), np.ravel(rows), shape[-1], runs, rank, run.check
                result = histograms.select(*arguments).reshape(shape)
            with np.errstate(all="ignore"):
                store(result, crop(out, place))


class WholeMedian(Median):
    """A `Median` of integers, which never needs SciPy and so reserves no memory for it.

    It is used for footprints so large that SciPy's tables might not fit the budget.
    """

    may_need_scipy = False


def median_type(footprint: Values, dtype: np.dtype[Any], mode: str, cval: float) -> type[Median]:
    is_whole = dtype.kind in "biu" and holding(dtype, cval, [mode]) == dtype
    return WholeMedian if is_whole and footprint.sum() > _LARGEST_NETWORK else Median
