"""Filters over a footprint of any shape: the minimum and maximum, and what is left to SciPy."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.geometry.interpolation.splines import Border
from slabwise.geometry.regions import Box, Shape, box_of, box_shape, crop, tiles, whole
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Run, Values
from slabwise.image.filters.neighbourhood import Stencil, extended, with_halos
from slabwise.image.filters.passes import can_pick_on, holding, store
from slabwise.kernels.cpu.filters import windows
from slabwise.kernels.devices import footprints as on_device
from slabwise.kernels.devices.device import Device
from slabwise.kernels.devices.session import DeviceArray, Session

_TERMS_PER_TILE = 2**23
"""SciPy cannot be interrupted, so it gets work for a few tenths of a second at a time."""
_MOST_DEVICE_ROUNDS = 32
_RANKING = ("median_filter", "rank_filter")


@functools.lru_cache(maxsize=256)
def _tile_edges(shape: Shape, halos: Shape, size: int, most_size: int, halo_ratio: float) -> Shape:
    """Doubles a tile's edges until it has `size` voxels and its halo is a small enough share."""
    lengths, last = [1] * len(shape), len(shape) - 1
    # Each edge grows in proportion to its halo. Rows count as having 4 more, so that they are long.
    weights = [halo + 0.01 + (4 if axis == last else 0) for axis, halo in enumerate(halos)]
    while tuple(lengths) != shape:
        held = math.prod(length + 2 * halo for length, halo in zip(lengths, halos))
        own = math.prod(lengths)
        if own >= size and (held <= halo_ratio * own or held >= 2 * most_size):
            break
        short = (i for i in reversed(range(len(shape))) if lengths[i] < shape[i])
        axis = min(short, key=lambda i: lengths[i] / weights[i])
        lengths[axis] = min(2 * lengths[axis], shape[axis])
    return tuple(lengths)


def runs_of(footprint: Values) -> tuple[Values, Values]:
    """The first voxel and the length of each run of true values along a footprint's last axis."""
    changes = np.argwhere(np.diff(footprint, axis=-1, prepend=False, append=False))
    return changes[::2], changes[1::2, -1] - changes[::2, -1]


class _Tiled(Stencil):
    """A stencil that works through its block in small tiles, so that it can be interrupted."""

    def __init__(self, name: str, shape: Shape, origins: Shape, mode: str, cval: float) -> None:
        self.name, self.cval, self._window_shape = name, cval, shape
        self.modes = (mode,) * len(shape)
        self.befores = tuple(length // 2 + origin for length, origin in zip(shape, origins))
        self.halos = tuple(max(b, length - 1 - b) for b, length in zip(self.befores, shape))

    def edges(self, shape: Shape, size: int, run: Run) -> Shape:
        """The shape of a tile of about `size` voxels. Rows and axes with wide halos are longer."""
        return _tile_edges(shape, self.halos, size, run.tile_size, tuning.footprint_halo_ratio)

    def tiles(self, box: Box, size: int, run: Run) -> Iterator[tuple[Box, Box]]:
        """Yields two boxes for each tile: where it lies in the result, and where in the block."""
        for tile in tiles(box_shape(box), self.edges(box_shape(box), size, run)):
            run.check()
            yield tile, tuple(slice(b.start + t.start, b.start + t.stop) for b, t in zip(box, tile))

    def flat_tiles(
        self, block: Values, box: Box, size: int, dtype: np.dtype[Any], places: Values, run: Run
    ) -> Iterator[tuple[Box, Box, Values, Values, int]]:
        """Treats each tile as one flat array, in which a window is a set of offsets.

        `places` are the voxels of the first window, counted from the corner of the halo. For each
        tile this yields the two boxes of `tiles`, the tile's values with their halo, the flat
        offsets of `places` in those values, and the length of the flat result.
        """
        for place, part in self.tiles(box, size, run):
            tile = extended(block, with_halos(part, self.halos), self.modes, self.cval, dtype)
            offsets = np.asarray(np.ravel_multi_index(tuple(places.T), tile.shape))
            count = int(np.ravel_multi_index([n - 1 for n in box_shape(part)], tile.shape)) + 1
            yield place, part, tile, offsets, count

    def padded_on(self, session: Session, block: DeviceArray, box: Box) -> DeviceArray:
        """All values that the windows of `box` cover, in a dtype that can hold `cval` too."""
        rows = [
            Border(length, mode).fold(np.arange(part.start, part.stop + edge - 1) - before)
            for length, mode, part, edge, before in zip(
                block.shape, self.modes, box, self._window_shape, self.befores
            )
        ]
        is_kept = holding(block.dtype, self.cval, self.modes) == block.dtype
        with np.errstate(all="ignore"):
            constant = np.array(self.cval).astype(block.dtype if is_kept else session.real)
        return on_device.padded(session, block, rows, constant)

    def device_bytes(self, block: Shape, source: np.dtype[Any], result: np.dtype[Any]) -> int:
        padded = self.padded_size(block) * holding(source, self.cval, self.modes).itemsize
        tables = 12 * math.prod(self._window_shape) + 8 * (max(block) + 2 * max(self.halos))
        return padded + max(padded, math.prod(block) * result.itemsize) + tables


class FlatExtreme(_Tiled):
    """The minimum or maximum over a footprint.

    The footprint is split into runs along the last axis. A disc of radius 5 has 11 of them, so its
    result is put together from 11 shifted copies of a running minimum or maximum.
    """

    def __init__(
        self, name: str, footprint: Values, origins: Shape, mode: str, cval: float, pick: np.ufunc
    ) -> None:
        super().__init__(name, footprint.shape, origins, mode, cval)
        self._pick, self._whole_footprint = pick, footprint
        starts, lengths = runs_of(footprint)
        order = np.argsort(lengths, kind="stable")
        self._lengths = lengths[order].tolist()
        self._starts = starts[order] - self.befores + self.halos
        self.effort = 2 + len(order) // 8

    def working_bytes(self, block: Shape, itemsize: int, run: Run) -> int:
        edges = self.edges(block, min(run.tile_size, tuning.footprint_tile_bytes // itemsize), run)
        return 4 * 8 * self.padded_size(edges)

    def apply(self, blocks: Sequence[Values], box: Box, out: Values, run: Run) -> None:
        dtype = holding(blocks[0].dtype, self.cval, self.modes)
        most = min(run.tile_size, tuning.footprint_tile_bytes // blocks[0].itemsize)
        for place, part, tile, offsets, count in self.flat_tiles(
            blocks[0], box, most, dtype, self._starts, run
        ):
            line, size, result = tile.reshape(-1), 1, None
            for offset, length in zip(offsets.tolist(), self._lengths):
                run.check()
                line, size = windows.widen_extremes(line, 1, size, length, self._pick), length
                shifted = line[offset : offset + count]
                result = (
                    shifted.copy() if result is None else self._pick(result, shifted, out=result)
                )
            assert result is not None
            with np.errstate(all="ignore"):
                store(windows.laid_out(result, box_shape(part), tile), crop(out, place))

    def runs_on(self, device: Device, source: np.dtype[Any], result: np.dtype[Any]) -> bool:
        return can_pick_on(device, source, result, self.cval, self.modes)

    def apply_on(
        self, session: Session, block: DeviceArray, box: Box, result: np.dtype[Any]
    ) -> DeviceArray:
        padded = self.padded_on(session, block, box)
        return on_device.extreme(session, padded, self._whole_footprint, self._pick)


class Repeated(Stencil):
    """Repeats a binary erosion or dilation. A second input is a mask of what may change."""

    def __init__(self, once: FlatExtreme, times: int, lengths: Shape) -> None:
        self.name, self._once, self._times, self.modes = once.name, once, times, once.modes
        self.halos = tuple(min(halo * times, n) for halo, n in zip(once.halos, lengths))
        self.effort = once.effort * min(times, 64)

    def working_bytes(self, block: Shape, itemsize: int, run: Run) -> int:
        return 3 * math.prod(block) + self._once.working_bytes(block, 1, run)

    def apply(self, blocks: Sequence[Values], box: Box, out: Values, run: Run) -> None:
        block, everything = blocks[0], box_of(whole(blocks[0].shape))
        for _ in range(self._times):
            self._once.apply([block], everything, result := np.empty(block.shape, bool), run)
            if len(blocks) > 1:
                np.copyto(result, block, where=~blocks[1])
            if np.array_equal(result, block):
                break
            block = result
        out[...] = crop(block, box)

    def runs_on(self, device: Device, source: np.dtype[Any], result: np.dtype[Any]) -> bool:
        """A device does not notice that nothing changes any more, so it takes only a few rounds."""
        return self._times <= _MOST_DEVICE_ROUNDS

    def device_bytes(self, block: Shape, source: np.dtype[Any], result: np.dtype[Any]) -> int:
        return math.prod(block) + self._once.device_bytes(block, source, result)

    def apply_on(
        self, session: Session, block: DeviceArray, box: Box, result: np.dtype[Any]
    ) -> DeviceArray:
        everything = box_of(whole(block.shape))
        for _ in range(self._times):
            block = self._once.apply_on(session, block, everything, result)
        return block[box]


class BySciPy(_Tiled):
    """Calls the function `name` of `scipy.ndimage` on each tile.

    We fill in a tile's border before the call. Only a constant border is left to SciPy, because the
    tile's dtype may be unable to hold the constant.
    """

    def __init__(
        self,
        name: str,
        shape: Shape,
        origins: Shape,
        mode: str,
        cval: float,
        arguments: dict[str, Any],
    ) -> None:
        """`origins` say where the kernel lies, after flipping it to convolve or to dilate."""
        super().__init__(name, shape, origins, mode, cval)
        self._arguments, self._terms = arguments, math.prod(shape)
        self.effort = 4 + self._terms // 2

    def _size(self, run: Run) -> int:
        return min(run.tile_size, max(_TERMS_PER_TILE // self._terms, 1))

    def working_bytes(self, block: Shape, itemsize: int, run: Run) -> int:
        tile = self.padded_size(self.edges(block, self._size(run), run))
        # SciPy tabulates the footprint's offsets for each way of meeting a border.
        copies = 6 if itemsize == 8 and self.name in _RANKING else 3
        return copies * max(itemsize, 8) * tile + 8 * self._terms**2

    def apply(self, blocks: Sequence[Values], box: Box, out: Values, run: Run) -> None:
        from scipy import ndimage

        (block,) = blocks
        for place, part in self.tiles(box, self._size(run), run):
            wide = with_halos(part, self.halos)
            if "constant" in self.modes:
                wide = tuple(
                    slice(max(w.start, 0), min(w.stop, n)) for w, n in zip(wide, block.shape)
                )
            tile = extended(block, wide, self.modes, self.cval, for_scipy(block.dtype))
            arguments = self._arguments
            if self.name in _RANKING and tile.ndim == 1:
                # SciPy's path for one axis reads beyond a short line, writes in the input's dtype
                # whatever the output's, and lets a NaN spoil later windows.
                tile, arguments = tile[:, None], {**arguments, "axes": (0,)}
            if self.name in _RANKING and _exceeds_floats(tile):
                result = _by_ranks(self.name, tile, self.cval, arguments)
            else:
                result = getattr(ndimage, self.name)(
                    tile,
                    output=for_scipy(out.dtype),
                    mode="constant",
                    cval=self.cval,
                    **arguments,
                )
            inner = (slice(p.start - w.start, p.stop - w.start) for p, w in zip(part, wide))
            crop(out, place)[...] = crop(result.reshape(box_shape(wide)), tuple(inner))


def _exceeds_floats(values: Values) -> bool:
    """Whether SciPy, which computes in float64, would round these integers."""
    is_wide = values.dtype.kind in "iu" and values.itemsize == 8
    return is_wide and max(int(values.max()), -int(values.min())) > 2**53


def _by_ranks(name: str, tile: Values, cval: float, arguments: dict[str, Any]) -> Values:
    """An exact rank filter of large integers. It filters their ranks, which float64 can hold."""
    from scipy import ndimage

    limits = np.iinfo(tile.dtype)
    border = np.array([min(max(int(np.nan_to_num(cval)), limits.min), limits.max)], tile.dtype)
    values, ranks = np.unique(np.append(tile, border), return_inverse=True)
    chosen = getattr(ndimage, name)(
        ranks[:-1].reshape(tile.shape), mode="constant", cval=ranks[-1], **arguments
    )
    return np.asarray(values[chosen])


def for_scipy(dtype: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype in which SciPy gets such values. It cannot filter float16."""
    return np.dtype(np.float32) if dtype == np.float16 else dtype
