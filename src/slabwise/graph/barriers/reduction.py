"""Reductions: a fold if the reduced axes are long, and an ordinary node if they are short."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence

from slabwise.geometry.grids import NaturalGrid
from slabwise.geometry.regions import Region, Shape, size_of, whole
from slabwise.geometry.tuning import tuning
from slabwise.graph.barriers.barrier import PerFrame, along_whole
from slabwise.graph.barriers.passes import Constraints, Context, Finish, Fold, Passes
from slabwise.graph.barriers.reducers import Reducer, State
from slabwise.graph.barriers.totals import Folding, Totals, fold_tiles
from slabwise.graph.node import Node, Run, Values, deliver, natural_grid
from slabwise.runtime.buffers import item_bytes

_LARGEST_INLINE_BYTES = 2**25


def reduced_shape(shape: Shape, axes: Shape) -> Shape:
    return tuple(1 if axis in axes else length for axis, length in enumerate(shape))


def column_size(source: Node, axes: Shape) -> int:
    """How many values lie in one chunk's extent across `axes`, and all along them."""
    return math.prod(_column(source, axes))


def _column(source: Node, axes: Shape) -> Shape:
    return tuple(
        length if axis in axes else 1 if cuts is None else cuts.longest
        for axis, (length, cuts) in enumerate(zip(source.shape, natural_grid([source])))
    )


def inline_bytes(context: Context) -> int:
    """The most bytes that a column of `column_size` may take, if one region is to hold it."""
    return min(int(context.budget_bytes * tuning.inline_share), _LARGEST_INLINE_BYTES)


class Reduction(PerFrame):
    """Folds its inputs along `axes` with a `Reducer`. Those axes stay, with length one."""

    def __init__(self, reducer: Reducer, inputs: Sequence[Node], axes: Shape) -> None:
        super().__init__(reduced_shape(inputs[0].shape, axes), reducer.dtype, inputs, axes)
        # What replaces the inputs' barriers depends on the budget, and so must not set the tiles.
        self.reducer, self._input_grid = reducer, natural_grid(inputs)

    @property
    def name(self) -> str:  # type: ignore[override]
        return self.reducer.name

    def describe(self) -> str:
        return f"{self.name} along axes {self.axes}" if self.axes else self.name

    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        reducer, source = self.reducer, self.inputs[0]
        value_bytes = item_bytes(source.dtype) + reducer.working_bytes
        column_bytes = column_size(source, self.axes) * value_bytes
        if source.stands_for_blocks:
            requests = source.requests(whole(_column(source, self.axes)))
            column_bytes += sum(node.result_bytes(region) for node, region in requests)
        fits = column_bytes <= inline_bytes(context)
        is_short = fits and self.size >= tuning.smallest_inline_result
        tiles = None
        if reducer.depends_on_order:
            tiles = fold_tiles(source.shape, self.axes, self._input_grid)
            if source.stands_for_blocks:
                tiles = self._input_grid[0], *tiles[1:]
        result: Node = yield Fold(
            self.parts(scope),
            functools.partial(_partial, reducer, self.axes),
            reducer.merge,
            tiles,
            Finish(self.axes, reducer.finish, self.dtype, reducer.state_bytes),
            constraints=Constraints(bytes_per_value=reducer.working_bytes),
            alternative=ShortReduction(self, tiles) if is_short else None,
        )
        return result


def _partial(
    reducer: Reducer, axes: Shape, region: Region, values: Sequence[Values], run: Run
) -> State:
    return reducer.partial(values, axes, region, run)


class ShortReduction(Node):
    """Folds each region on its own, in the same tiles, and so to the same bits."""

    def __init__(self, long: Reduction, tiles: NaturalGrid | None) -> None:
        super().__init__(long.shape, long.dtype, long.inputs)
        self.reducer, self._text, reducer = long.reducer, long.describe(), long.reducer
        self.axes, partial = long.axes, functools.partial(_partial, reducer, long.axes)
        self._folding = Folding(self.inputs[0].shape, long.axes, tiles, partial, reducer.merge)

    def describe(self) -> str:
        return self._text

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        grid = super().natural_grid(input_grids)
        return tuple(None if i in self.axes else cuts for i, cuts in enumerate(grid))

    def _input_region(self, region: Region) -> Region:
        return along_whole(self._folding.shape, self.axes, region)

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return [(node, self._input_region(region)) for node in self.inputs]

    def working_bytes(self, region: Region, run: Run) -> int:
        states = (1 + self._folding.tile_count.bit_length()) * size_of(region)
        read = size_of(self._input_region(region))
        return read * self.reducer.working_bytes + states * self.reducer.state_bytes

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        totals = Totals(self._folding)
        totals.add(self._input_region(region), inputs, run)
        return deliver(self.reducer.finish(totals.finish()[0].state), out)
