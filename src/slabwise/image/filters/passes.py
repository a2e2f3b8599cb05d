"""Filters that work along one axis after another.

As in SciPy, each pass computes in float64 and stores in the result's dtype, truncating integers.
A pass leaves out the halo along its own axis, so that later ones have less to do.
"""

from __future__ import annotations

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.geometry.interpolation.splines import Border
from slabwise.geometry.regions import Box, Shape, box_shape, crop, even_edge, slab_shape, tiles
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Run, Values
from slabwise.image.filters.neighbourhood import Stencil, extended
from slabwise.kernels.cpu import jit
from slabwise.kernels.cpu.filters import sliding, windows
from slabwise.kernels.devices.device import Device
from slabwise.kernels.devices.lines import Line, run_passes
from slabwise.kernels.devices.session import DeviceArray, Session
from slabwise.runtime.buffers import allocate

FLOAT = np.dtype(np.float64)
_MOST_WASTE = 64
_WORK_PER_CALL = 2**28
_LARGEST_MEAN_GAIN = 1 + 1e-12
"""Weights that add up to no more than this make a mean, but for rounding."""
_WORK_PER_TERM = 2
"""What NumPy takes for one term of a sum, in the unit of `jit.is_worth_starting`."""


def holding(dtype: np.dtype[Any], cval: float, modes: Sequence[str]) -> np.dtype[Any]:
    """`dtype`, or float64 if a constant border has a value that `dtype` cannot hold."""
    with np.errstate(all="ignore"):
        fits = "constant" not in modes or np.array(cval).astype(dtype).item() == cval
    return dtype if fits else FLOAT


def can_pick_on(
    device: Device, source: np.dtype[Any], result: np.dtype[Any], cval: float, modes: Sequence[str]
) -> bool:
    """Whether a device can run a filter that picks one value of each window."""
    return source == result == holding(result, cval, modes) and device.can_hold(result)


def can_weigh_on(device: Device, source: np.dtype[Any], result: np.dtype[Any]) -> bool:
    """Whether a device can run a filter that adds up each window."""
    # A truncated integer can turn on the last bit of a float64.
    results = "bBhHifd" if device.has_float64 else "f"
    return device.can_compute_with(source) and result.char in results


def store(values: Values, out: Values, is_signed: bool = True) -> None:
    """Casts as SciPy's C code does: it truncates floats, and wraps integers that overflow."""
    if values.dtype.kind == "f" and is_signed and out.dtype.char in "BH":
        values = values.astype(np.int32)
    elif values.dtype.kind == "f" and (out.dtype == bool or (is_signed and out.dtype.kind == "u")):
        values = (
            np.where(
                values < 0, values.astype(np.int64).astype(np.uint64), values.astype(np.uint64)
            )
            if out.itemsize == 8
            else values.astype(np.int64)
        )
    np.copyto(out, values, casting="unsafe")


@dataclass(frozen=True, eq=False)
class Pass(ABC):
    """A filter along one axis, which slides a window of `size` voxels over each line."""

    axis: int
    size: int
    before: int
    """How many of the window's voxels lie before the voxel that is being computed."""
    mode: str

    @property
    def halo(self) -> int:
        return max(self.before, self.size - 1 - self.before)

    @property
    def may_wrap(self) -> bool:
        """Whether a result can be negative, or larger than all the values in its window."""
        return False

    def working_dtype(self, dtype: np.dtype[Any], cval: float) -> np.dtype[Any]:
        return FLOAT

    @property
    def operation(self) -> str:
        """This pass's name in the device kernel, `lines.c`."""
        _, weights, sign = self.window
        return ("MEAN", "MAXIMUM", "MINIMUM")[int(sign)] if weights is None else "FILTER"

    @property
    @abstractmethod
    def window(self) -> sliding.Window:
        """This pass as the compiled CPU kernel takes it."""

    @abstractmethod
    def slide(self, line: Values, step: int) -> Values:
        """Runs this pass with NumPy, on a flat array whose neighbours lie `step` apart."""


@dataclass(frozen=True, eq=False)
class Correlation(Pass):
    """A weighted sum. Its weights are symmetric (`sign` is 1), antisymmetric (-1) or neither."""

    weights: Values
    """Half of the weights, from the centre backwards. With a `sign` of 0, all of them in order."""
    sign: float

    @classmethod
    def of(cls, axis: int, weights: Values, origin: int, mode: str) -> Correlation:
        """It finds a symmetry within SciPy's tolerance, since that decides how terms are added."""
        size, half = len(weights), len(weights) // 2
        backwards, forwards = weights[half::-1], weights[half:]
        for sign in (1.0, -1.0) if size % 2 else ():
            with np.errstate(all="ignore"):
                gaps = np.abs(forwards - sign * backwards)[1:]
            if (gaps <= np.finfo(FLOAT).eps).all():
                return cls(axis, size, half + origin, mode, backwards.copy(), sign)
        return cls(axis, size, half + origin, mode, weights, 0.0)

    @property
    def may_wrap(self) -> bool:
        if self.sign <= 0 or self.weights.min() < 0:
            return True
        return bool(2 * self.weights.sum() - self.weights[0] > _LARGEST_MEAN_GAIN)

    @property
    def window(self) -> sliding.Window:
        return sliding.Window(self.size, self.weights, self.sign)

    def slide(self, line: Values, step: int) -> Values:
        out = allocate((len(line) - (self.size - 1) * step,), FLOAT)
        if self.sign:
            windows.correlate(line, step, self.weights, self.sign, out)
        else:
            windows.correlate_unpaired(line, step, self.weights, out)
        return out


class Mean(Pass):
    """The mean of the window, for `uniform_filter`."""

    @property
    def window(self) -> sliding.Window:
        return sliding.Window(self.size)

    def slide(self, line: Values, step: int) -> Values:
        return windows.sums(line, step, self.size) / self.size


@dataclass(frozen=True, eq=False)
class Extreme(Pass):
    """The minimum or the maximum of the window, whichever `pick` is."""

    pick: np.ufunc

    def working_dtype(self, dtype: np.dtype[Any], cval: float) -> np.dtype[Any]:
        return holding(dtype, cval, [self.mode])

    @property
    def window(self) -> sliding.Window:
        return sliding.Window(self.size, sign=1.0 if self.pick is np.maximum else -1.0)

    def slide(self, line: Values, step: int) -> Values:
        return windows.widen_extremes(line, step, 1, self.size, self.pick)


class Passes(Stencil):
    """The stencil of a separable filter, which runs its passes in turn, on the CPU or a device."""

    def __init__(
        self, name: str, rank: int, passes: Sequence[Pass], cval: float, dtype: np.dtype[Any]
    ) -> None:
        by_axis = {own.axis: own for own in passes}
        self.name, self._passes, self._cval, self._dtype = name, tuple(passes), cval, dtype
        self.halos = tuple(by_axis[i].halo if i in by_axis else 0 for i in range(rank))
        self.modes = tuple(by_axis[i].mode if i in by_axis else "nearest" for i in range(rank))

    def working_bytes(self, block: Shape, itemsize: int, run: Run) -> int:
        between = min(len(self._passes) - 1, 2) * math.prod(block) * self._dtype.itemsize
        line = max(
            min(block[own.axis], tuning.filter_line_length + own.size) + own.size
            for own in self._passes
        )
        tile = min(max(_tile_size(run, FLOAT), line), self.padded_size(block))
        return between + 5 * FLOAT.itemsize * tile

    def runs_on(self, device: Device, source: np.dtype[Any], result: np.dtype[Any]) -> bool:
        if isinstance(self._passes[0], Extreme):
            return can_pick_on(device, source, result, self._cval, self.modes)
        if any(isinstance(own, Correlation) and not own.sign for own in self._passes):
            return False
        return can_weigh_on(device, source, result)

    def device_bytes(self, block: Shape, source: np.dtype[Any], result: np.dtype[Any]) -> int:
        tables = max(4 * block[own.axis] + 12 * own.size for own in self._passes)
        return math.prod(block) * min(len(self._passes), 2) * result.itemsize + 2 * tables

    def apply_on(
        self, session: Session, block: DeviceArray, box: Box, result: np.dtype[Any]
    ) -> DeviceArray:
        lines = []
        for own in self._passes:
            first, last = box[own.axis].start - own.before, box[own.axis].stop - own.before
            rows = _folded(block.shape[own.axis], own.mode, first, last + own.size - 1)
            _, weights, sign = own.window
            given = () if weights is None else weights
            lines.append(Line(own.operation, own.axis, rows, own.size, result, given, sign))
        work = result if isinstance(self._passes[0], Extreme) else session.real
        with np.errstate(all="ignore"):
            constant = np.array(self._cval).astype(work)
        return run_passes(session, lines, block, constant)

    def apply(self, blocks: Sequence[Values], box: Box, out: Values, run: Run) -> None:
        block = blocks[0]
        for own in self._passes:
            shape = list(block.shape)
            shape[own.axis] = out.shape[own.axis]
            result = out if own is self._passes[-1] else allocate(tuple(shape), out.dtype)
            with np.errstate(all="ignore"):
                self._along(own, block, box[own.axis].start, result, run)
            block = result

    def _along(self, own: Pass, block: Values, start: int, out: Values, run: Run) -> None:
        axis, dtype = own.axis, own.working_dtype(block.dtype, self._cval)
        length = even_edge(out.shape[axis], tuning.filter_line_length + own.size)
        others = (*out.shape[:axis], 1, *out.shape[axis + 1 :])
        terms = own.size if isinstance(own, Correlation) else own.size.bit_length()
        compiles = repays_compiling(run.size * terms) and sliding.takes(
            own.window, block, dtype, out
        )
        lines = _tile_size(run, dtype) // (length + own.size - 1)
        if own.size > _MOST_WASTE * length and isinstance(own, Correlation):
            # Windows that straddle two lines would be nearly all of the work.
            lines = min(lines, math.prod(out.shape[axis + 1 :]))
        if compiles:
            lines = min(_tile_size(run, FLOAT), _WORK_PER_CALL // (length * terms))
        edges = list(slab_shape(others, lines))
        edges[axis] = length
        for box in tiles(out.shape, tuple(edges)):
            run.check()
            first = start + box[axis].start - own.before
            covered = slice(first, first + box_shape(box)[axis] + own.size - 1)
            if compiles:
                rows = _folded(block.shape[axis], own.mode, covered.start, covered.stop)
                part = block[(*box[:axis], slice(None), *box[axis + 1 :])]
                room_bytes = _tile_size(run, FLOAT) * FLOAT.itemsize
                sliding.slide(own.window, part, axis, rows, self._cval, crop(out, box), room_bytes)
                continue
            tile = extended(
                block, (*box[:axis], covered, *box[axis + 1 :]), self.modes, self._cval, dtype
            )
            # The tile is slid over as one long line. What straddles two of its own is not used.
            slid = own.slide(tile.reshape(-1), math.prod(tile.shape[axis + 1 :]))
            is_signed = own.may_wrap or block.dtype.kind in "if" or self._cval < 0
            store(windows.laid_out(slid, box_shape(box), tile), crop(out, box), is_signed)


@functools.lru_cache(maxsize=64)
def _folded(length: int, mode: str, start: int, stop: int) -> Values:
    return Border(length, mode).fold(np.arange(start, stop))


def repays_compiling(terms: int) -> bool:
    """Whether a job is large enough to compile for. Each pair of dtypes takes seconds, once."""
    return terms > tuning.uncompiled_filter_terms and jit.is_worth_starting(terms * _WORK_PER_TERM)


def _tile_size(run: Run, dtype: np.dtype[Any]) -> int:
    return min(run.tile_size * FLOAT.itemsize, tuning.separable_tile_bytes) // dtype.itemsize
