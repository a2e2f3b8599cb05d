"""`np.cumsum` and `np.cumprod` along an axis, with NumPy's own values, bit for bit."""

from __future__ import annotations

import functools
import itertools
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array import elementwise
from slabwise.array.expression import Expression
from slabwise.array.routines.reshaping import flat_if_none
from slabwise.geometry.indices import Stride
from slabwise.geometry.regions import Region, resized, size_of
from slabwise.graph.barriers.barrier import Barrier
from slabwise.graph.barriers.passes import Context, Passes
from slabwise.graph.barriers.scan import scan
from slabwise.graph.node import Node, Values
from slabwise.graph.nodes.sources import blank
from slabwise.kernels.cpu import jit
from slabwise.kernels.cpu.running_sums import add_up
from slabwise.runtime.buffers import allocate

_LONG_ROW_BYTES = 2**10
_EFFORT = 4
"""Across rows, NumPy takes several times as long for a value as in its plain loops."""


class _Accumulated(Barrier):
    """`ufunc.accumulate` along an axis, which carries the last plane from tile to tile."""

    def __init__(self, ufunc: np.ufunc, source: Node, axis: int, dtype: np.dtype[Any]) -> None:
        super().__init__(source.shape, dtype, [source])
        self.name, self._ufunc, self._axis = f"{ufunc.__name__} along axis {axis}", ufunc, axis

    def scope(self, region: Region) -> Region:
        """A value needs all that come before it, and none that come after."""
        axis, last = self._axis, int(region[self._axis].last)
        stop, earlier = last + 1, self.results.newest()
        if earlier and earlier.scope[axis].last < last:
            # A loop over the planes would take quadratic time if each began afresh.
            stop = min(max(stop, 2 * len(earlier.scope[axis])), self.shape[axis])
        return *region[:axis], Stride(0, stop), *region[axis + 1 :]

    def input_regions(self, scope: Region) -> list[Region]:
        return [scope]

    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        step = functools.partial(
            _accumulate, self._ufunc, self._axis, self.dtype, _EFFORT * size_of(scope)
        )
        return scan(self.parts(scope)[0], self._axis, step, self.dtype, context)


def _accumulate(
    ufunc: np.ufunc,
    axis: int,
    dtype: np.dtype[Any],
    size: int,
    values: Values,
    before: Values | None,
) -> Values:
    """Starts from the plane before, so that floats round as they would in one array."""
    blocks = [values] if before is None else [before, values]
    results = allocate(resized(values.shape, axis, values.shape[axis] + len(blocks) - 1), dtype)
    np.concatenate(blocks, axis, results, casting="unsafe")
    planes = np.moveaxis(results, axis, 0)
    if ufunc is np.add and dtype.kind in "iu" and jit.is_worth_starting(size):
        add_up(results, axis)
    # NumPy's own loop is slow across rows. Its vector code rounds complex products differently.
    elif abs(planes.strides[0]) >= _LONG_ROW_BYTES and dtype.kind in "biuf":
        for earlier, plane in itertools.pairwise(planes):
            ufunc(earlier, plane, out=plane)
    else:
        ufunc.accumulate(results, axis, dtype if dtype.kind in "biufc" else None, results)
    return np.moveaxis(planes[len(blocks) - 1 :], 0, axis)


def accumulate(
    ufunc: np.ufunc, a: Any, axis: Any = None, dtype: Any = None, out: Any = None
) -> Expression:
    elementwise.refuse_out(out)
    array, number = flat_if_none(a, axis)
    result = ufunc.accumulate(np.zeros(1, array.dtype), dtype=dtype).dtype
    node = _Accumulated(ufunc, array.node, number, result)
    meta = replace(array.meta, kind="image").with_new_values()
    return Expression(node if node.size else blank(node.shape, result), meta)
