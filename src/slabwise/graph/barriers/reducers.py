"""Reductions as three steps: a partial result of a block, merging two of those, and finishing.

Partial results keep the reduced axes, with length one. Whole numbers are summed exactly, and
floats in at least float64.
"""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.geometry.regions import Region, Shape
from slabwise.graph.node import Run, Values
from slabwise.kernels.cpu import jit, sums
from slabwise.runtime.buffers import allocate, contiguous, item_bytes

State = tuple[Values, ...]

_SHORT_AXIS = 8


class Reducer(ABC):
    """The arithmetic of one reduction. The engine decides where blocks are cut and merged."""

    name: str
    dtype: np.dtype[Any]
    state_bytes: int
    """Per value of the result."""
    working_bytes = 0
    """Per value of the input."""
    depends_on_order = False
    """Whether merging in another order could give other bits, as it does for sums of floats."""

    @abstractmethod
    def partial(self, inputs: Sequence[Values], axes: Shape, region: Region, run: Run) -> State:
        """The state after the values of `region`. It shares no memory with `inputs`."""

    @abstractmethod
    def merge(self, total: State, more: State) -> State:
        """May reuse the memory of either."""

    @abstractmethod
    def finish(self, state: State) -> Values: ...


def _rounds(ufunc: np.ufunc, dtype: np.dtype[Any]) -> bool:
    return ufunc in (np.add, np.multiply) and dtype.kind in "fc"


def _reduce_floats(ufunc: np.ufunc, values: Values, axes: Shape, dtype: Any) -> Values:
    """Each result's bits depend only on its own values, and not on the block's shape or strides.

    NumPy adds in pairs along the axis that is innermost in memory, and in sequence along others.
    """
    shape = tuple(1 if axis in axes else n for axis, n in enumerate(values.shape))
    size = math.prod(shape)
    if values.ndim - 1 in axes:
        rows = contiguous(np.moveaxis(values, axes, range(-len(axes), 0)), dtype)
        return np.asarray(ufunc.reduce(rows.reshape(size, -1), 1)).reshape(shape)
    columns = contiguous(np.moveaxis(values, axes, range(len(axes)))).reshape(-1, size)
    if size == 1:
        return np.array(ufunc.accumulate(columns, 0, dtype)[-1]).reshape(shape)
    return np.asarray(ufunc.reduce(columns, 0, dtype)).reshape(shape)


def _reduce(ufunc: np.ufunc, values: Values, axes: Shape, dtype: Any, run: Run) -> Values:
    """`ufunc.reduce` with kept axes, around NumPy's slow cases."""
    if ufunc is np.add and jit.is_worth_starting(run.size) and sums.can_sum(values, axes, dtype):
        return sums.sum_block(values, axes, dtype)
    last = values.ndim - 1
    if axes == (last,) and 1 < values.shape[last] <= _SHORT_AXIS and dtype.kind in "biufc":
        # NumPy spends far longer starting each short row than reducing it.
        total = values[..., :1].astype(dtype)
        for i in range(1, values.shape[last]):
            ufunc(total, values[..., i : i + 1], out=total, casting="unsafe", dtype=dtype)
        return total
    if axes and _rounds(ufunc, dtype):
        return _reduce_floats(ufunc, values, axes, dtype)
    # A ufunc takes only a kind of dtype, and not one with a time unit.
    stated = dtype if dtype.kind in "biufc" else None
    return np.array(
        ufunc.reduce(values, axes, stated, keepdims=True), dtype, copy=None if axes else True
    )


class ByUfunc(Reducer):
    """Reduces with a ufunc such as `np.add`, in `wide_dtype`, and casts to `dtype` at the end."""

    def __init__(
        self, name: str, ufunc: np.ufunc, dtype: np.dtype[Any], wide_dtype: np.dtype[Any]
    ) -> None:
        self.name, self.dtype, self._ufunc, self._wide = name, dtype, ufunc, wide_dtype
        self.state_bytes = item_bytes(wide_dtype)

    @property
    def ufunc(self) -> np.ufunc:
        return self._ufunc

    @property
    def depends_on_order(self) -> bool:  # type: ignore[override]
        return _rounds(self._ufunc, self._wide) or self._wide.hasobject

    @property
    def working_bytes(self) -> int:  # type: ignore[override]
        return self.state_bytes if _rounds(self._ufunc, self._wide) else 0

    def partial(self, inputs: Sequence[Values], axes: Shape, region: Region, run: Run) -> State:
        return (_reduce(self._ufunc, inputs[0], axes, self._wide, run),)

    def merge(self, total: State, more: State) -> State:
        return (self._ufunc(total[0], more[0], out=total[0]),)

    def finish(self, state: State) -> Values:
        return state[0].astype(self.dtype, copy=False)


class Variance(Reducer):
    """Counts, means and squared deviations, which merge without cancellation (Chan et al.).

    A mean is kept as a rough value and a small rest, so that a large offset costs no precision.
    A second input says which values count.
    """

    name = "variance"
    depends_on_order = True

    def __init__(self, source_dtype: np.dtype[Any], ddof: float) -> None:
        self._wide, self._ddof = np.promote_types(source_dtype, np.float64), ddof
        self.dtype = np.empty(0, self._wide).real.dtype
        self.state_bytes = 8 + 3 * self._wide.itemsize
        self.working_bytes = self._wide.itemsize + 1

    def partial(self, inputs: Sequence[Values], axes: Shape, region: Region, run: Run) -> State:
        values, *mask = inputs
        deviations = allocate(values.shape, self._wide)
        deviations[...] = values
        if mask:
            counts = _reduce(np.add, mask[0], axes, np.dtype(np.int64), run)
            np.copyto(deviations, 0, where=(ignored := ~mask[0]))
        else:
            counts = np.array(math.prod(values.shape[axis] for axis in axes))
        rough = _reduce(np.add, deviations, axes, self._wide, run) / np.maximum(counts, 1)
        deviations -= rough
        if mask:
            np.copyto(deviations, 0, where=ignored)
        rest = _reduce(np.add, deviations, axes, self._wide, run) / np.maximum(counts, 1)
        squares = _squared(deviations)
        squares = _reduce(np.add, squares, axes, self.dtype, run) - counts * _squared(rest.copy())
        return counts, np.asarray(rough), np.asarray(rest), np.asarray(np.maximum(squares, 0))

    def merge(self, total: State, more: State) -> State:
        (n, base, mean, squares), (m, other_base, other_mean, other_squares) = total, more
        base = np.where(n > 0, base, other_base)
        gap = np.where(m > 0, (other_base - base) + (other_mean - mean), 0)
        share = m / np.maximum(n + m, 1)
        squares = squares + other_squares + _squared(gap.copy()) * (n * share)
        return n + m, base, mean + gap * share, squares

    def finish(self, state: State) -> Values:
        return np.asarray(state[3] / np.maximum(state[0] - self._ddof, 0))


def _squared(values: Values) -> Values:
    """The squared magnitudes, in the memory of `values` if they are real."""
    if values.dtype.kind == "c":
        return np.asarray(values.real**2 + values.imag**2)
    values = np.asarray(values)
    return np.asarray(np.multiply(values, values, out=values))


class ArgExtreme(Reducer):
    """The flat position, within the reduced axes, of the first extreme or the first NaN."""

    dtype = np.dtype(np.intp)

    def __init__(self, name: str, source_dtype: np.dtype[Any], source_shape: Shape) -> None:
        self.name, self._shape = name, source_shape
        self._find = np.argmax if name == "argmax" else np.argmin
        self.state_bytes = 2 * (8 + item_bytes(source_dtype))
        self.working_bytes = item_bytes(source_dtype)

    def partial(self, inputs: Sequence[Values], axes: Shape, region: Region, run: Run) -> State:
        values = inputs[0]
        kept = tuple(1 if axis in axes else n for axis, n in enumerate(values.shape))
        rows = np.moveaxis(values, axes, range(-len(axes), 0)).reshape(math.prod(kept), -1)
        found = self._find(rows, axis=1)
        local = np.unravel_index(found, [values.shape[axis] for axis in axes])
        # The reduced axes are never selected from, so a region is contiguous along them.
        places = [i + region[axis].first for i, axis in zip(local, axes)]
        flat = np.ravel_multi_index(places, [self._shape[axis] for axis in axes])
        return rows[np.arange(len(rows)), found].reshape(kept), flat.reshape(kept)

    def merge(self, total: State, more: State) -> State:
        is_earlier = more[1] < total[1]
        first = [np.where(is_earlier, b, a) for a, b in zip(total, more)]
        second = [np.where(is_earlier, a, b) for a, b in zip(total, more)]
        # NumPy's own rule decides, so that ties, NaN and NaT go as they would in one array.
        second_wins = self._find(np.stack([first[0], second[0]], -1), axis=-1).astype(bool)
        return tuple(np.where(second_wins, b, a) for a, b in zip(first, second))

    def finish(self, state: State) -> Values:
        return state[1]
