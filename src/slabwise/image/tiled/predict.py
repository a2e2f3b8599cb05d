"""Sliding-window inference, on the windows and with the weights that MONAI uses."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.array import elementwise
from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.wrapping import from_node
from slabwise.engine.computing import check_fit
from slabwise.geometry.grids import NaturalGrid
from slabwise.geometry.indices import Indices, IntArray, Stride, listed
from slabwise.geometry.metadata.anatomy import DIRECTIONS, nearest_columns
from slabwise.geometry.metadata.space import Axis
from slabwise.geometry.regions import Box, Region, Shape, select, shape_of, size_of
from slabwise.graph.node import Node, Run, Values
from slabwise.image import filter_arguments as read
from slabwise.image.filters.neighbourhood import extended, noting_region
from slabwise.image.masks import overlay
from slabwise.image.tiled.activations import ACTIVATIONS, activated
from slabwise.image.tiled.chosen import Choice, Masked, Spans
from slabwise.image.tiled.models import call_model, model_thread, training_modules
from slabwise.image.tiled.result_cache import result_cache
from slabwise.image.tiled.windows import Arrangement
from slabwise.runtime.buffers import allocate
from slabwise.runtime.torch_modes import TorchModes

BLENDS = ("gaussian", "constant")
_FLOAT = np.dtype(np.float32)
_SIGMA_PER_EDGE = 0.125
_LEAST_WEIGHT = 1e-3


class _Windows(NamedTuple):
    """Where the windows lie along one axis.

    The last window is moved back so that it ends with the axis. A window that is longer than the
    axis is centred on it.
    """

    length: int
    size: int
    step: int

    @property
    def last(self) -> int:
        return max(-(-(self.length - self.size) // self.step), 0)

    def starts(self, outputs: Indices) -> IntArray:
        """The first position of each window that covers one of `outputs`."""
        if self.size > self.length:
            return np.array([-((self.size - self.length) // 2)])
        first = max((outputs.first - self.size) // self.step + 1, 0)
        numbers = np.arange(
            min(first, self.last), min(outputs.last // self.step + 1, self.last) + 1
        )
        starts = np.minimum(numbers * self.step, self.length - self.size)
        return starts[outputs.rank(starts + self.size) > outputs.rank(starts)]

    def request(self, outputs: Indices) -> Indices:
        starts = self.starts(outputs)
        if self.size > self.length or np.diff(starts).max(initial=0) <= self.size:
            return Stride(max(int(starts[0]), 0), min(int(starts[-1]) + self.size, self.length))
        return listed(np.unique(np.add.outer(starts, np.arange(self.size))))


class _Meeting(NamedTuple):
    """Where one window meets a region, along one axis."""

    start: int
    """The window's first position in the array."""
    part: Indices
    """The positions in the window that the region wants."""
    target: slice
    """Where those lie in the region."""
    source: slice
    """Where the window lies in the values that were read. It may reach beyond them."""


class _Model:
    """The user's model, with the `torch.autocast` under which `predict` was called, if any."""

    def __init__(self, model: Callable[[Any], Any], mirrored: Shape = ()) -> None:
        """The answer is the mean over all ways to flip a batch along the axes `mirrored`."""
        self._model, self._autocasts = model, TorchModes.of_this_thread().autocasts
        self._mirrored = mirrored

    def __call__(self, batch: Values, modes: TorchModes) -> Values:
        """`modes` are those of the thread that asked for the values."""
        modes = modes._replace(autocasts=self._autocasts or modes.autocasts)
        if not self._mirrored:
            return call_model(self._model, batch, modes)
        counts, total = range(len(self._mirrored) + 1), np.zeros((), _FLOAT)
        for axes in (own for n in counts for own in itertools.combinations(self._mirrored, n)):
            answer = np.flip(call_model(self._model, np.flip(batch, axes).copy(), modes), axes)
            total = np.add(total, answer, out=total if axes else None, dtype=_FLOAT)
        total /= 2 ** len(self._mirrored)
        return total

    def is_training(self) -> bool:
        return bool(training_modules(self._model))


def _weights(size: Shape, blend: str) -> Values:
    if blend == "constant":
        return np.ones(size, _FLOAT)
    curves = (
        np.exp(-0.5 * ((np.arange(n) - (n - 1) / 2) / (n * _SIGMA_PER_EDGE)) ** 2) for n in size
    )
    return np.asarray(functools.reduce(np.multiply.outer, curves).clip(_LEAST_WEIGHT), _FLOAT)


class _Predicted(Node):
    """Its axes, and its input's, are frames, channels and then those that windows slide along.

    Each window is run once in a job. They are added up in one order, whatever the regions.
    """

    has_own_halo = True
    calls_user = caches_results = True
    effort = 4

    def __init__(
        self,
        source: Node,
        choice: Choice | None,
        model: _Model,
        windows: Sequence[_Windows],
        channels: int,
        batch_size: int,
        blend: str,
    ) -> None:
        self._rank = rank = len(source.shape) - len(windows) - 1
        super().__init__(
            (*source.shape[:rank], channels, *source.shape[rank + 1 :]), _FLOAT, [source]
        )
        self._model, self._windows, self._batch_size = model, tuple(windows), batch_size
        self._choice = choice
        self._size = tuple(own.size for own in windows)
        self._weights = _weights(self._size, blend)

    def describe(self) -> str:
        count = math.prod(self.shape[: self._rank]) * math.prod(w.last + 1 for w in self._windows)
        return f"predict, on up to {count:,} windows of {self._size}"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return (*input_grids[0][: self._rank], *[None] * (len(self._size) + 1))

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        rank, source = self._rank, self.inputs[0]
        spatial = map(_Windows.request, self._windows, region[rank + 1 :])
        return [(source, (*region[:rank], Stride(0, source.shape[rank]), *spatial))]

    def working_bytes(self, region: Region, run: Run) -> int:
        channels = self.inputs[0].shape[self._rank] + 2 * self.shape[self._rank]
        values = (
            size_of(region[self._rank + 1 :])
            + (2 * self._batch_size + 1) * channels * self._weights.size
        )
        return _FLOAT.itemsize * values

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), _FLOAT)
        rank, given = self._rank, self.requests(region)[0][1]
        channels, spatial = region[rank], region[rank + 1 :]
        along = list(map(_meetings, self._windows, spatial, given[rank + 1 :]))
        # For each window: the four fields of `_Meeting`, each with an entry per axis.
        windows = [tuple(zip(*own)) for own in itertools.product(*along)]
        # For each frame: its place in `out`, and its place in the array.
        frames = list(
            zip(
                np.ndindex(out.shape[:rank]),
                itertools.product(*(p.to_array().tolist() for p in region[:rank])),
            )
        )
        jobs = list(itertools.product(frames, windows))
        if self._choice:
            corners = ([meeting.start for meeting in own] for own in along)
            is_chosen = self._choice.has([*(p.to_array() for p in region[:rank]), [0], *corners])
            jobs = list(itertools.compress(jobs, is_chosen.flat))
        thread, modes = model_thread(run), TorchModes.of_this_thread()
        if self._model.is_training():
            thread.must_finish = True

        def prepare(numbers: list[int]) -> Callable[[], list[Values]]:
            batch = np.empty((len(numbers), inputs[0].shape[rank], *self._size), _FLOAT)
            for window, ((place, _), (_, _, _, source)) in zip(
                batch, map(jobs.__getitem__, numbers)
            ):
                box = (slice(0, len(window)), *source)
                window[...] = extended(inputs[0][place], box, ["constant"] * window.ndim, 0)
            (_, frame), (starts, *_) = jobs[numbers[0]]
            box = tuple(
                slice(i, i + n)
                for i, n in zip((*frame, 0, *starts), (*[1] * rank, *batch.shape[1:]))
            )
            # What the model's thread allocated and kept would break up the heap that it reuses.
            results = [allocate((self.shape[rank], *self._size), _FLOAT) for _ in numbers]
            return functools.partial(self._run_batch, batch, results, box, run, modes)

        cache = result_cache(self, (self.shape[rank], *self._size), run)
        wanted = [((frame, starts), (channels, *part)) for (_, frame), (starts, part, _, _) in jobs]
        out[...] = 0
        for ((place, _), (_, _, target, _)), part in zip(
            jobs, cache.parts(wanted, prepare, run, self._batch_size, thread.submit)
        ):
            out[(*place, slice(None), *target)] += part
        total = np.zeros(shape_of(spatial), _FLOAT)
        for _, part, target, _ in windows:
            total[target] += select(self._weights, [indices.as_index() for indices in part])
        out /= total
        return out

    def _run_batch(
        self, batch: Values, outs: list[Values], box: Box, run: Run, modes: TorchModes
    ) -> list[Values]:
        """Fills `outs` with the model's answers times the weights. An error names `box`."""
        run.check()
        with noting_region("the model", box):
            results = self._model(batch, modes)
            if results.shape[1] != self.shape[self._rank]:
                raise ValueError(
                    f"the model returned {results.shape[1]} channels, not {self.shape[self._rank]}"
                )
        for result, out in zip(results, outs):
            np.multiply(result, self._weights, out=out, dtype=_FLOAT)
        return outs


def _meetings(windows: _Windows, outputs: Indices, given: Indices) -> list[_Meeting]:
    """Where each window that covers one of `outputs` meets them. `given` is what was read."""
    found = []
    for start in windows.starts(outputs).tolist():
        low, high = outputs.count_below(start), outputs.count_below(start + windows.size)
        first = given.count_below(start) + min(start, 0)
        part = outputs.part(low, high).shifted(-start)
        found.append(_Meeting(start, part, slice(low, high), slice(first, first + windows.size)))
    return found


@explaining_keywords
def predict(
    a: Any,
    model: Callable[[Any], Any],
    size: Any,
    *,
    overlap: Any = 0.25,
    batch_size: int = 1,
    blend: str = "gaussian",
    channels: int | None = None,
    mirror: Any = False,
    activation: str | None = None,
    mask: Any = None,
) -> Array:
    """A model's answers on overlapping windows of `size`, blended, lazily and as float32.

    The model gets float32 `(batch, channel, *size)`, from one thread, and may change only the
    number of channels. A `torch.nn.Module` gets tensors on its device, in evaluation mode. Without
    `channels`, it is run once on zeros to count them. The result has the axes that count frames
    or wells, then `c`, and then the window's. `blend` is "gaussian" or "constant". `mirror` takes
    the mean over all flips of each window, along all its axes or the named ones. `activation`,
    "softmax" or "sigmoid", applies last, to the blended answers.

    With a `mask`, which may be coarser, windows without a voxel of it are neither read nor run.
    The result is the same within the mask, and 0 outside it.

    >>> import numpy as np, slabwise as sw
    >>> both = lambda batch: np.concatenate([batch, -batch], axis=1)
    >>> sw.predict(np.ones((30, 40)), both, 16)[:, 0, 0].compute()
    array([ 1., -1.], dtype=float32)
    """
    if not callable(model):
        raise TypeError(f"the model must be callable, and is a {type(model).__name__}")
    if blend not in BLENDS:
        raise ValueError(f"blend must be one of {', '.join(BLENDS)}, not {blend!r}")
    if activation not in ACTIVATIONS:
        raise ValueError(f'activation must be "softmax", "sigmoid" or None, not {activation!r}')
    arrangement = Arrangement.of(given := read.numbers("predict", a), size)
    array, sizes = arrangement.applied(given), arrangement.sizes
    rank = array.ndim - len(sizes) - 1
    overlaps = read.spread(given, "overlap", overlap, arrangement.slid)
    windows = [_windows(given.shape[i], n, overlaps[i]) for i, n in zip(arrangement.slid, sizes)]
    batch_size = read.whole_number("batch_size", batch_size, 1)
    mirroring = _Model(model, _mirrored(given, arrangement.slid, mirror))
    check_fit(4 * batch_size * array.shape[rank] * math.prod(sizes), "batch")
    if channels is None:
        channels = _count_channels(_Model(model), (1, array.shape[rank], *sizes))
    channels = read.whole_number("channels", channels, 1)
    make = functools.partial(
        _Predicted,
        model=mirroring,
        windows=windows,
        channels=channels,
        batch_size=batch_size,
        blend=blend,
    )
    if mask is None or not array.node.size:
        node = activated(make(array.node, None), rank, activation)
    else:
        placed = overlay(mask, given).rearranged(arrangement.order)
        slid = {
            i: Spans(w.starts(Stride(0, w.length)), w.size) for i, w in enumerate(windows, rank + 1)
        }
        inside = activated(Masked(array.node, make, placed, slid, None), rank, activation)
        node = elementwise.where(placed.as_mask().on_grid(), from_node(inside), _FLOAT.type(0)).node
    axes = (*array.meta.axes[:rank], Axis("c"), *array.meta.axes[rank + 1 :])
    meta = replace(array.meta.with_new_values(), axes=axes, kind="image", channel_names=None)
    return Array(Expression(node, meta))


def _mirrored(array: Expression, slid: list[int], mirror: Any) -> Shape:
    """The axes of a batch that `mirror` names. Windows slide along the array's axes `slid`."""
    if isinstance(mirror, bool | np.bool_ | None):
        return tuple(range(2, 2 + len(slid))) if mirror else ()
    names, meta = mirror if isinstance(mirror, list | tuple) else [mirror], array.meta
    if meta.affine is not None and all(str(name).lower() in DIRECTIONS for name in names):
        nearest, own = nearest_columns(meta.affine), meta.affine_axes
        columns = [nearest[DIRECTIONS[name.lower()]] for name in names]
        mirror = [own[i] for i in columns if i < len(own) and own[i] in slid]
    if not {*(axes := array.axis_numbers(mirror))} <= {*slid}:
        raise ValueError(f"mirror={mirror!r} must name axes of the window, which are {slid}")
    return tuple(sorted(2 + slid.index(axis) for axis in axes))


def _count_channels(model: _Model, shape: Shape) -> int:
    try:
        return int(model(np.zeros(shape, _FLOAT), TorchModes.of_this_thread()).shape[1])
    except Exception as error:
        error.add_note(
            f"The model was tried on zeros of (batch, channel, *size) = {shape}. Only a "
            "torch.nn.Module gets a tensor. An unnamed axis before the window's holds channels; "
            "if it does not, name it with .with_meta(axes=...)."
        )
        raise


def _windows(length: int, size: int, overlap: float) -> _Windows:
    if not 0 <= overlap < 1:
        raise ValueError(f"overlap must be at least 0 and less than 1, not {overlap}")
    return _Windows(length, size, max(int(size * (1 - overlap)), 1))
