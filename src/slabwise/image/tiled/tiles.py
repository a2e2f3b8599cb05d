"""A regular grid of whole tiles: their list, and a number or a vector for each."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines import rearranging
from slabwise.array.routines.indexing import getitem
from slabwise.engine.computing import check_fit
from slabwise.engine.run.jobs import run_passes
from slabwise.geometry.grids import NaturalGrid, Partition
from slabwise.geometry.indices import Indices, Stride, is_contiguous, listed
from slabwise.geometry.messages.warning import ignoring_warnings, warn
from slabwise.geometry.metadata.space import Axis
from slabwise.geometry.regions import Region, Shape, grown, shape_of
from slabwise.graph.barriers.barrier import Stored
from slabwise.graph.barriers.passes import Constraints, Context, Materialize, Passes
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.reader import native
from slabwise.image import filter_arguments as read
from slabwise.image.filters.neighbourhood import noting_region
from slabwise.image.masks import overlay
from slabwise.image.tiled.chosen import Choice, Masked, Spans, choose_tiles, spans_of
from slabwise.image.tiled.models import answer_of, model_thread, training_modules
from slabwise.image.tiled.windows import Arrangement
from slabwise.kernels.cpu.colour_planes import copy_tile
from slabwise.runtime.buffers import allocate
from slabwise.runtime.torch_modes import TorchModes

_FLOAT = np.dtype(np.float32)
_BLOCK_TILES, _REGIONS_IN_BUDGET = 64, 16


def _strides(array: Expression, axes: Arrangement, stride: Any, coverage: Any) -> list[int]:
    """The step between tiles along each axis. It also checks `coverage`, and that a tile fits."""
    if isinstance(coverage, bool) or not (
        isinstance(coverage, int | float | np.number) and 0 <= coverage <= 1
    ):
        raise ValueError(f"coverage is a share of a tile, from 0 to 1, and not {coverage!r}")
    if any(size > array.shape[axis] for axis, size in zip(axes.slid, axes.sizes)):
        warn(
            f"no whole tile of {tuple(axes.sizes)} fits into the shape {array.shape}; if an axis "
            'holds colours, name the axes, as in axes="yxc"'
        )
    if stride is None:
        return axes.sizes
    given = read.spread(array, "stride", stride, axes.slid)
    return [read.whole_number("stride", given[axis], 1) for axis in axes.slid]


def _spans(lengths: Sequence[int], sizes: Sequence[int], strides: Sequence[int]) -> list[Spans]:
    return [
        Spans(np.arange(0, n - size + 1, step), size)
        for n, size, step in zip(lengths, sizes, strides)
    ]


@explaining_keywords
def tile_grid(
    a: Any, size: Any, *, stride: Any = None, mask: Any = None, coverage: float = 0.5
) -> Any:
    """A DataFrame with the first voxel of each whole tile, in a column per spatial axis.

    The rows are in C order. With a `mask`, only the tiles of which it covers at least the share
    `coverage` are listed. A mask may be coarser: it lies where its metadata says, or without any
    covers the same extent. `a` is not read.

    >>> import numpy as np, slabwise as sw
    >>> sw.tile_grid(np.zeros((40, 50)), 20, mask=np.eye(2)).to_numpy().tolist()
    [[0, 0], [20, 20]]
    """
    import pandas as pd

    axes = Arrangement.of(array := read.numbers("tile_grid", a), size)
    strides = _strides(array, axes, stride, coverage)
    spans = dict(zip(axes.slid, _spans([array.shape[i] for i in axes.slid], axes.sizes, strides)))
    planes = [axis for axis in axes.frames if axis in array.meta.spatial_axes]
    spans |= {axis: Spans(np.arange(array.shape[axis]), 1) for axis in planes}
    shape = tuple(len(spans[axis].starts) for axis in sorted(spans))
    check_fit(16 * len(shape) * math.prod(shape), "grid of tiles")
    is_chosen = np.ones(shape, bool)
    if mask is not None and is_chosen.size:
        placed = overlay(mask, array).as_mask()
        if any(n > 1 for axis, n in enumerate(placed.values.shape) if axis not in spans):
            raise ValueError(
                "the mask differs from frame to frame; give one frame's, or use .any()"
            )
        how = placed.edges, spans_of(placed, spans), coverage
        choice = run_passes(
            [placed.values.node], lambda inputs, _: choose_tiles(inputs[0], *how), "tiles"
        )
        is_chosen = choice.is_chosen.reshape(shape)
    usual = (
        ["z", "y", "x"][-len(spans) :] if len(spans) <= 3 else [f"axis_{i}" for i in sorted(spans)]
    )
    places = zip(sorted(spans), usual, np.nonzero(is_chosen))
    return pd.DataFrame(
        {array.meta.axes[i].name or name: spans[i].starts[at] for i, name, at in places}
    )


class _Function:
    """The user's function, with the `torch.autocast` under which `map_tiles` was called, if any."""

    def __init__(self, function: Callable[[Any], Any], batch_shape: Shape) -> None:
        """It is tried once on zeros, for the length and the dtype of its answers."""
        self.function, self._autocasts = function, TorchModes.of_this_thread().autocasts
        try:
            with ignoring_warnings():
                first = self._answers(np.zeros(batch_shape, _FLOAT), TorchModes.of_this_thread())
        except Exception as error:
            error.add_note(
                f"The function was tried on zeros of (batch, channel, *size) = {batch_shape}. Only "
                "a torch.nn.Module gets a tensor."
            )
            raise
        self.shape, self.dtype = first.shape[1:], native(first.dtype)

    def _answers(self, batch: Values, modes: TorchModes) -> Values:
        modes = modes._replace(autocasts=self._autocasts or modes.autocasts)
        answers = np.asarray(answer_of(self.function, batch, modes))
        if (
            answers.dtype.kind not in "biufc"
            or answers.shape[:1] != batch.shape[:1]
            or answers.ndim > 2
        ):
            raise ValueError(
                f"the function was given a batch of {batch.shape} and returned {answers.dtype} "
                f"{answers.shape}; it must return a number or a vector for each tile. For an image "
                "per tile, use sw.predict"
            )
        return answers

    def __call__(self, batch: Values, modes: TorchModes) -> Values:
        """A row for each tile."""
        answers = self._answers(batch, modes)
        if answers.shape[1:] != self.shape or not np.can_cast(
            answers.dtype, self.dtype, "same_kind"
        ):
            raise ValueError(
                f"the function returned {answers.dtype} {answers.shape[1:]} for a tile, and for "
                f"one of zeros {self.dtype} {self.shape}; it must return the same for all"
            )
        return answers.reshape(len(batch), -1)


class _Tiled(Node):
    """Its input's axes are frames, channels and the tiles'. The answer replaces the channels."""

    calls_user = True

    def __init__(
        self,
        source: Node,
        choice: Choice | None,
        function: _Function,
        sizes: Shape,
        strides: Shape,
        batch_size: int,
    ) -> None:
        self._rank = rank = len(source.shape) - len(sizes) - 1
        counts = (len(own.starts) for own in _spans(source.shape[rank + 1 :], sizes, strides))
        shape = (*source.shape[:rank], math.prod(function.shape), *counts)
        super().__init__(shape, function.dtype, [source])
        self._choice, self._function, self._batch_size = choice, function, batch_size
        self._sizes, self._strides = sizes, strides

    def describe(self) -> str:
        count = self.size // max(self.shape[self._rank], 1)
        return f"map_tiles, on up to {count:,} tiles of {self._sizes}"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        """A block of tiles that fills a batch. Each is called once, however the answer is cut."""
        counts = self.shape[self._rank + 1 :]
        block = grown((1,) * len(counts), counts, lambda e: math.prod(e) >= self._batch_size)
        answer = Partition(self.shape[self._rank])
        return (*input_grids[0][: self._rank], answer, *map(Partition.regular, counts, block))

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        rank, source = self._rank, self.inputs[0]
        spatial = map(_voxels, region[rank + 1 :], self._sizes, self._strides)
        return [(source, (*region[:rank], Stride(0, source.shape[rank]), *spatial))]

    def working_bytes(self, region: Region, run: Run) -> int:
        tiles = min(self._batch_size, math.prod(shape_of(region)))
        return _FLOAT.itemsize * tiles * self.inputs[0].shape[self._rank] * math.prod(self._sizes)

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        out[...] = 0
        rank, given = self._rank, self.requests(region)[0][1]
        if self._choice and not self._choice.is_chosen[self._choice.meeting(given)].any():
            return out
        starts = [own.to_array() * step for own, step in zip(region[rank + 1 :], self._strides)]
        corners = [*(own.to_array() for own in region[:rank]), np.zeros(1, int), *starts]
        is_chosen = (
            self._choice.has(corners) if self._choice else np.ones([*map(len, corners)], bool)
        )
        places = np.argwhere(is_chosen)
        firsts = np.transpose([own.rank(at)[i] for own, at, i in zip(given, corners, places.T)])
        shape = (*[1] * rank, inputs[0].shape[rank], *self._sizes)
        thread, modes = model_thread(run), TorchModes.of_this_thread()
        thread.must_finish |= bool(training_modules(self._function.function))

        def call(batch: Values, at: Values) -> None:
            run.check()
            box = tuple(
                slice(int(own[i]), int(own[i]) + n) for own, i, n in zip(corners, at[0], shape)
            )
            with noting_region("the function", box):
                answers = self._function(batch, modes)[:, region[rank].as_index()]
            np.moveaxis(out, rank, -1)[tuple(np.delete(at, rank, 1).T)] = answers

        most = min(self._batch_size, is_chosen.size)
        for first in range(0, len(places), self._batch_size):
            some = slice(first, first + self._batch_size)
            # Buffers of one size are used again, where others would have to be mapped anew.
            batch = allocate((most, *shape[rank:]), _FLOAT)[: len(places[some])]
            for tile, corner in zip(batch, firsts[some].tolist()):
                values = inputs[0][tuple(slice(i, i + n) for i, n in zip(corner, shape))]
                copy_tile(values[(0,) * rank], tile, self.inputs[0].size)
            thread.call(call, batch, places[some])
        return out


class _Scores(Stored):
    """Computes the answers of `map_tiles` in a pass of their own, and stores them.

    The result has one voxel per tile, so a single chunk of it can stand for a whole slide. A
    consumer that asked `_Tiled` for that chunk would have the whole slide read at once.
    """

    def __init__(self, scores: Node, axis: int, tile_bytes: int) -> None:
        """`axis` is that of each tile's answer. The axes of the grid of tiles follow it."""
        super().__init__("map_tiles", scores, (axis,))
        self._tile_bytes = tile_bytes

    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        """Sets a least size for the regions, which works round a gap in the planner.

        The planner does not know that a mask spares reads: `_Covered.bounds` tells it that a region
        reads all of its tiles. Left alone, it would take tiny regions to spare reads that never
        happen. So regions must be made of blocks of up to `_BLOCK_TILES` tiles, which are smaller
        if the budget would not hold `_REGIONS_IN_BUDGET` of them.
        """
        (part,), first = self.parts(scope), self.axes[0] + 1
        most = max(context.budget_bytes // _REGIONS_IN_BUDGET // self._tile_bytes, 1)
        counts = part.shape[first:]
        block = grown(
            (1,) * len(counts), counts, lambda e: 2 * math.prod(e) > min(most, _BLOCK_TILES)
        )
        unit = (*[1] * first, *block)
        stored: Node = yield Materialize([part], constraints=Constraints(unit))
        return stored


def _voxels(tiles: Indices, size: int, stride: int) -> Indices:
    """The positions along one axis that the tiles with these numbers cover."""
    if is_contiguous(tiles) and (stride <= size or len(tiles) == 1):
        return Stride(tiles.first * stride, tiles.last * stride + size)
    return listed(np.unique(np.add.outer(tiles.to_array() * stride, np.arange(size))))


@explaining_keywords
def map_tiles(
    function: Callable[[Any], Any],
    a: Any,
    size: Any,
    *,
    stride: Any = None,
    mask: Any = None,
    coverage: float = 0.5,
    batch_size: int = 1,
) -> Array:
    """A number or a vector for each tile of `tile_grid`, lazily, as an image that lies on `a`.

    The function gets float32 `(batch, channel, *size)` as the model of `predict` does, and returns
    `(batch,)` or `(batch, n)`. It is run once on zeros, to learn which. The result has a voxel for
    each tile, at that tile's centre, and a vector becomes a first axis `c`. A tile that the `mask`
    leaves out is 0, and is never read.

    >>> import numpy as np, slabwise as sw
    >>> means = lambda batch: batch.mean(axis=(1, 2, 3))
    >>> scores = sw.map_tiles(means, np.ones((40, 40)), 20, mask=np.eye(2))
    >>> scores.tolist(), scores.origin, scores.spacing
    ([[1.0, 0.0], [0.0, 1.0]], (9.5, 9.5), (20.0, 20.0))
    """
    if not callable(function):
        raise TypeError(
            f"map_tiles takes a function and then an array, not a {type(function).__name__}"
        )
    axes = Arrangement.of(given := read.numbers("map_tiles", a), size)
    array, rank, sizes = axes.applied(given), len(axes.frames), tuple(axes.sizes)
    strides = tuple(_strides(given, axes, stride, coverage))
    batch_size = read.whole_number("batch_size", batch_size, 1)
    check_fit(_FLOAT.itemsize * batch_size * array.shape[rank] * math.prod(sizes), "batch")
    # With two tiles, an answer for the whole batch cannot pass for that of a tile.
    checked = _Function(function, (min(batch_size, 2), array.shape[rank], *sizes))
    make = functools.partial(
        _Tiled, function=checked, sizes=sizes, strides=strides, batch_size=batch_size
    )
    node: Node = make(array.node, None)
    if mask is not None and node.size:
        slid = dict(enumerate(_spans(array.shape[rank + 1 :], sizes, strides), rank + 1))
        node = Masked(array.node, make, overlay(mask, given).rearranged(axes.order), slid, coverage)
    meta = array.meta.with_new_values()
    for axis, (edge, step) in enumerate(zip(sizes, strides), rank + 1):
        meta = meta.resampled(axis, step, (edge - 1) / 2)
    answer = (*meta.axes[:rank], Axis("c"), *meta.axes[rank + 1 :])
    meta = replace(meta, axes=answer, kind="image", channel_names=None)
    tile_bytes = array.dtype.itemsize * array.shape[rank] * math.prod(sizes)
    result = Expression(_Scores(node, rank, tile_bytes) if node.size else node, meta)
    if checked.shape:
        return Array(rearranging.moveaxis(result, rank, 0))
    return Array(getitem(result, (*[slice(None)] * rank, 0)))
