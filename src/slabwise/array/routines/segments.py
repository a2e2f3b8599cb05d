"""`ufunc.reduceat`, which reduces each segment of an axis, as for windows along a genome."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.elementwise import refuse_out
from slabwise.array.expression import Expression
from slabwise.array.routines.reshaping import without_positions
from slabwise.array.wrapping import to_expression
from slabwise.geometry.grids import NaturalGrid
from slabwise.geometry.indices import IntArray, Stride
from slabwise.geometry.regions import Region, resized, select
from slabwise.graph.node import Node, Run, Values, deliver
from slabwise.graph.nodes.sources import blank


class _Segments(Node):
    """Each segment is reduced in one piece, and so must fit in the budget."""

    has_own_halo = True

    def __init__(
        self, ufunc: np.ufunc, source: Node, starts: IntArray, axis: int, dtype: np.dtype[Any]
    ) -> None:
        super().__init__(resized(source.shape, axis, len(starts)), dtype, [source])
        self._ufunc, self._axis, self._starts = ufunc, axis, starts
        # A segment that the next one does not follow is its first value alone.
        self._stops = np.maximum(np.append(starts[1:], source.shape[axis]), starts + 1)

    def describe(self) -> str:
        return f"{self._ufunc.__name__} of {len(self._starts):,} segments along axis {self._axis}"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return tuple(None if i == self._axis else cuts for i, cuts in enumerate(input_grids[0]))

    def worked_region(self, region: Region) -> Region:
        axis, own = self._axis, region[self._axis].as_index()
        span = Stride(int(self._starts[own].min()), int(self._stops[own].max()))
        return *region[:axis], span, *region[axis + 1 :]

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return [(self.inputs[0], self.worked_region(region))]

    def working_bytes(self, region: Region, run: Run) -> int:
        """NumPy converts all of its input first."""
        return self.result_bytes(self.worked_region(region)) + 2 * self.result_bytes(region)

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        axis, own = self._axis, region[self._axis].as_index()
        ends = (
            np.stack([self._starts[own], self._stops[own]], 1).reshape(-1) - self._starts[own].min()
        )
        # A segment that ends with the block cannot have its end listed, and must come last.
        is_last = ends[1::2] == inputs[0].shape[axis]
        kind = self.dtype if self.dtype.kind in "biufc" else None
        found = self._ufunc.reduceat(
            inputs[0], np.minimum(ends, inputs[0].shape[axis] - 1), axis, kind
        )
        result = select(found, [*[slice(None)] * axis, slice(None, None, 2)])
        for number in np.flatnonzero(is_last).tolist():
            place = (*[slice(None)] * axis, slice(number, number + 1))
            result[place] = self._ufunc.reduceat(inputs[0], ends[2 * number, None], axis, kind)
        return deliver(result, out)


def reduceat(
    ufunc: np.ufunc, a: Any, indices: Any, axis: Any = 0, dtype: Any = None, out: Any = None
) -> Expression:
    refuse_out(out)
    array, starts = to_expression(a), np.array(indices)
    number = array.axis_number(axis)
    if starts.ndim != 1 or (starts.size and starts.dtype.kind not in "iu"):
        raise TypeError(
            f"indices must be a list of whole numbers, not {starts.dtype} {starts.shape}"
        )
    if len(outside := starts[(starts < 0) | (starts >= array.shape[number])]):
        raise IndexError(
            f"index {outside[0]} is out of bounds for a length of {array.shape[number]}"
        )
    result = ufunc.reduceat(np.zeros(1, array.dtype), [0], dtype=dtype).dtype
    node = _Segments(ufunc, array.node, starts.astype(np.int64), number, result)
    meta = replace(without_positions(array.meta, number), kind="image").with_new_values()
    return Expression(node if node.size else blank(node.shape, result), meta)
