"""What is to be shown: one picture for each channel of each array, all in one frame."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.indexing import getitem
from slabwise.engine.computing import compute_nodes
from slabwise.formats.zarr.display import usual_limits, usual_look
from slabwise.geometry.regions import Shape
from slabwise.graph.node import Node, Values
from slabwise.graph.reader import Look
from slabwise.graph.sources import Source
from slabwise.viewer.alignment import Frame, with_names
from slabwise.viewer.levels import operands, origin_of, stored_levels

MAX_CHANNELS = 64
_SAMPLED_EDGE = 1024
_SAMPLED_PLACES = (0.5, 0.25, 0.75)


@dataclass
class Picture:
    name: str
    source: Expression
    """The channel as the user has it, with its own axes."""
    array: Expression
    """The same in the frame."""
    look: Look
    is_labels: bool

    @functools.cached_property
    def levels(self) -> list[Expression]:
        return stored_levels(self.array)

    def limits(self) -> tuple[float, float]:
        if self.array.dtype == bool:
            return 0.0, 1.0
        return self.look.limits or limits_of(self.sample())

    def middle_of_plane(self, point: Sequence[float]) -> Values:
        """A bounded part of the plane through a voxel, from the coarsest stored level."""
        array = self.levels[-1]
        sizes = zip(point, self.array.shape, array.shape[:-2])
        place = [min(max(int((index + 0.5) * n / full), 0), n - 1) for index, full, n in sizes]
        starts = (max((length - _SAMPLED_EDGE) // 2, 0) for length in array.shape[-2:])
        middle = (slice(start, start + _SAMPLED_EDGE) for start in starts)
        return compute_nodes([getitem(array, (*place, *middle)).node])[0]

    def sample(self) -> Values:
        """From the plane that is shown first, or if that is blank, from up to two more."""
        array, planes = self.array, []
        for place in _SAMPLED_PLACES if array.ndim > 2 else _SAMPLED_PLACES[:1]:
            plane = self.middle_of_plane(first_point(array.meta.names or (), array.shape, place))
            planes.append(plane[np.isfinite(plane)])
            if planes[-1].size and planes[-1].min() < planes[-1].max():
                break
        return np.concatenate(planes)


def first_point(names: Sequence[str | None], shape: Shape, place: float = 0.5) -> list[int]:
    """Where a view begins: in the middle of the first frame."""
    return [0 if name == "t" else int(length * place) for name, length in zip(names, shape)]


def limits_of(sample: Values) -> tuple[float, float]:
    finite = sample[np.isfinite(sample)]
    least, most = (float(finite.min()), float(finite.max())) if finite.size else (0.0, 0.0)
    if sample.dtype == np.uint8 and most > 127:
        # Such an image was made to be shown as it is.
        return 0.0, 255.0
    low, high = usual_limits(finite[:: finite.size // 2**18 | 1].astype(float))
    if low < high:
        return low, high
    return (least, most) if least < most else (min(least, 0.0), most if most > 0 else most + 1)


def compose(arrays: Sequence[tuple[str, Expression]]) -> tuple[Frame, list[Picture]]:
    """A mask counts as labels, unless it comes first."""
    for name, array in arrays:
        _check(name, array)
    named = with_names([array for _, array in arrays])
    frame, pictures = Frame(named), list[Picture]()
    for number, ((name, given), array) in enumerate(zip(arrays, named)):
        is_labels = array.meta.kind == "labels" or (array.dtype == bool and number > 0)
        names = array.meta.names or ()
        if array.ndim - ("c" in names) < 2:
            raise ValueError(f"{name} has the shape {array.shape}; a picture needs two axes")
        count = array.shape[names.index("c")] if "c" in names else 1
        if count > MAX_CHANNELS:
            raise ValueError(
                f"{name} has {count:,} channels, and {MAX_CHANNELS} can be shown; slice it, or "
                "give that axis another name with .with_meta(axes=...) to get a slider"
            )
        for channel in range(count):
            index = tuple(channel if axis == "c" else slice(None) for axis in names)
            part, title = getitem(array, index), name
            if count > 1:
                own = array.meta.channel_names
                title = f"{name} {own[channel] if own else channel}"
            stated = _stored_look(part.node)
            usual = usual_look(channel, count, array.dtype)
            look = Look(
                stated.colour or usual.colour,
                stated.limits,
                usual.is_visible if stated.is_visible is None or count == 1 else stated.is_visible,
            )
            source = getitem(given, index)
            pictures.append(Picture(title, source, frame.aligned(part), look, is_labels))
    return frame, pictures


def _check(name: str, array: Expression) -> None:
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} holds {array.dtype}, and only real numbers can be shown")
    if array.meta.kind == "labels" and array.dtype.kind == "f":
        raise TypeError(f"{name} holds labels as {array.dtype}; use .astype('int32')")
    if array.ndim < 2 or not array.node.size:
        raise ValueError(
            f"{name} has the shape {array.shape}; a picture needs two axes with values"
        )


def _stored_look(node: Node) -> Look:
    """What is computed from a channel keeps its colour, but not its limits."""
    source, index_map = origin_of(operands(node)[0])
    if not isinstance(source, Source):
        return Look()
    axis, looks = source.reader.channel_axis, source.reader.looks
    channels = [0] if axis is None else index_map.selections[axis].to_array()
    if len(channels) > 1 or channels[0] >= len(looks):
        return Look()
    look = looks[channels[0]]
    return look if operands(node)[0] is node else look._replace(limits=None)
