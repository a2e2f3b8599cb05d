"""The user's own function, on whole frames."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines.rearranging import transpose
from slabwise.array.wrapping import from_node
from slabwise.geometry.grids import NaturalGrid, Partition, coarsest
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Region, Shape, box_of, shape_of, whole
from slabwise.graph.node import Node, Run, Values
from slabwise.image.arguments import channel_axes
from slabwise.image.filters.neighbourhood import noting_region
from slabwise.image.tiled.functions import (
    LARGER_PROBE_EDGE,
    LARGEST_PROBE_SIZE,
    PROBE_EDGE,
    Checked,
    operands_of,
    result_of,
)
from slabwise.image.tiled.result_cache import result_cache
from slabwise.runtime.buffers import allocate


class _Frames(Node):
    """Calls the function on each frame. The first `rank` axes of the inputs count the frames."""

    has_own_halo = True
    calls_user = caches_results = True

    def __init__(self, function: Checked, inputs: Sequence[Node], rank: int, order: Shape) -> None:
        super().__init__(inputs[0].shape, function.dtype, inputs)
        self._function, self._rank, self._order = function, rank, order

    @property
    def frame_axes(self) -> Shape:  # type: ignore[override]
        return tuple(range(self._rank, len(self.shape)))

    def describe(self) -> str:
        return f"{self._function.name} on frames of {self.shape[self._rank :]}"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        counted = coarsest([grid[: self._rank] for grid in input_grids])
        return (*counted, *map(Partition, self.shape[self._rank :]))

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        rank = self._rank
        return [(n, (*region[:rank], *whole(n.shape[rank:]))) for n in self.inputs]

    def working_bytes(self, region: Region, run: Run) -> int:
        sizes = [math.prod(node.shape[self._rank :]) for node in self.inputs]
        copies = sum(size * node.dtype.itemsize for size, node in zip(sizes, self.inputs))
        return copies + 2 * sizes[0] * self.dtype.itemsize

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        rank = self._rank
        places = list(np.ndindex(out.shape[:rank]))
        frames = list(itertools.product(*(part.to_array().tolist() for part in region[:rank])))

        def make(numbers: list[int]) -> list[Values]:
            (number,) = numbers
            box = [*(slice(i, i + 1) for i in frames[number]), *box_of(whole(self.shape[rank:]))]
            with noting_region("map_frames", tuple(box[i] for i in np.argsort(self._order))):
                result = self._function([values[places[number]].copy() for values in inputs])
            # The function may write its next result into the same array.
            return [result.astype(self.dtype)]

        cache = result_cache(self, self.shape[rank:], run)
        wanted = [(frame, region[rank:]) for frame in frames]
        parts = cache.parts(wanted, lambda numbers: functools.partial(make, numbers), run)
        for place, part in zip(places, parts):
            out[place] = part
        return out


def _warn_of_batches(array: Expression) -> None:
    meta = array.meta
    apart = {*meta.spatial_axes, *channel_axes(meta), meta.find("t")}
    others = [axis for axis, length in enumerate(array.shape) if axis not in apart and length > 1]
    if others:
        names = [meta.axes[axis].name or axis for axis in others]
        warn(
            f"each frame holds all of the axis {names[0]!r}, which is not space; give "
            f"per={[*names, 't']} to keep its positions apart, or per=['t'] if you mean that"
        )


@explaining_keywords
def map_frames(
    function: Callable[..., Any],
    *arrays: Any,
    per: Any = "t",
    dtype: DTypeLike | None = None,
    kind: str | None = None,
) -> Array:
    """`function(*frames)` for each position on the axes `per`, lazily.

    A frame lacks those axes, and must fit in the budget. The result has the shape of the first
    array; the others need only have as many frames. The function gets copies, on several threads at
    once. Without `dtype` it is first tried on a small made-up frame. `kind` says whether the result
    is "image" or "labels".

    >>> import slabwise as sw
    >>> movie = sw.asarray([[3, 1, 2], [9, 8, 7]], axes="tx")
    >>> sw.map_frames(lambda frame: frame - frame.min(), movie).compute()
    array([[2, 0, 1],
           [2, 1, 0]])
    """
    operands, orders = operands_of("map_frames", function, arrays), []
    # A NumPy array has no place or kind, and so takes those of another array of its shape.
    described = (a for a, given in zip(operands, arrays) if not isinstance(given, np.ndarray))
    first = next((a for a in described if a.shape == operands[0].shape), operands[0])
    for number, array in enumerate(operands):
        if array.meta.names is None and array.ndim == first.ndim:
            operands[number] = array = Expression(array.node, first.meta)
        counted = array.axis_numbers(() if per is None else per)
        orders.append((*counted, *(axis for axis in range(array.ndim) if axis not in counted)))
    if isinstance(per, str) and per == "t":
        _warn_of_batches(first)
    rank = len(counted)
    moved = list(map(transpose, operands, orders))
    if odd := [a.shape[:rank] for a in moved if a.shape[:rank] != moved[0].shape[:rank]]:
        raise ValueError(f"the arrays have {moved[0].shape[:rank]} and {odd[0]} frames")
    if any(array.ndim == rank for array in moved):
        raise ValueError(f"per={per!r} leaves a frame no axes")
    probes = [(tuple(min(n, PROBE_EDGE) for n in a.shape[rank:]), a.dtype) for a in moved]
    larger = [a.shape[rank:] for a in moved]
    if max(map(math.prod, larger)) > LARGEST_PROBE_SIZE:
        larger = [tuple(min(n, LARGER_PROBE_EDGE) for n in shape) for shape in larger]
    node = _Frames(
        Checked(function, dtype, probes, larger), [a.node for a in moved], rank, orders[0]
    )
    return result_of(first, transpose(from_node(node), np.argsort(orders[0]).tolist()).node, kind)
