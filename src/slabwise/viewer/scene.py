"""What is to be shown: one picture for each channel of each array, all in one frame."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import numpy as np

from slabwise.array.elementwise import apply, astype
from slabwise.array.expression import Expression
from slabwise.array.routines.indexing import getitem
from slabwise.array.routines.joining import stack
from slabwise.array.wrapping import to_expression
from slabwise.engine.prepared import Prepared
from slabwise.formats.metadata.display import default_display, usual_limits
from slabwise.geometry.index_map import IndexMap
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.metadata.space import Axis
from slabwise.geometry.regions import Shape, region_in
from slabwise.graph.node import Node, Values
from slabwise.graph.nodes.sources import Source
from slabwise.graph.reader import ChannelDisplay
from slabwise.viewer.alignment import Frame, unaligned
from slabwise.viewer.levels import operands, origin_of, stored_levels
from slabwise.viewer.naming import with_names

MAX_CHANNELS = 64
_SAMPLED_EDGE = 1024
_SAMPLED_PLACES = (0.5, 0.25, 0.75)


@dataclass
class Picture:
    """One channel of one array, with how to show it. It becomes a layer, or part of a snapshot."""

    name: str
    source: Expression
    """The channel as the user has it, with its own axes."""
    array: Expression
    """The same channel, with the axes of the frame."""
    display: ChannelDisplay
    is_labels: bool
    as_given: Callable[[Expression], Expression] = to_expression
    """Gives an array like `array` the axes and the geometry of `source`."""
    array_name: str = ""
    """The name of the array that this is a channel of."""

    @functools.cached_property
    def levels(self) -> list[Expression]:
        return stored_levels(self.array)

    @functools.cached_property
    def _coarsest(self) -> Prepared:
        """It shares the frames of a user's function with the layer, which shows them next."""
        return Prepared(self.levels[-1].node)

    def limits(self) -> tuple[float, float]:
        if self.array.dtype == bool:
            return 0.0, 1.0
        return self.display.limits or limits_of(self.sample())

    def middle_of_plane(self, point: Sequence[float], edge: int = _SAMPLED_EDGE) -> Values:
        """A bounded part of the plane through a voxel, from the coarsest stored level."""
        array = self.levels[-1]
        sizes = zip(point, self.array.shape, array.shape[:-2])
        place = [min(max(int((index + 0.5) * n / full), 0), n - 1) for index, full, n in sizes]
        starts = (max((length - edge) // 2, 0) for length in array.shape[-2:])
        middle = ((a, min(a + edge, n)) for a, n in zip(starts, array.shape[-2:]))
        part = IndexMap.of_region(region_in((*((index, index + 1) for index in place), *middle)))
        return self._coarsest.compute(part).reshape(part.shape[-2:])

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


def compose(
    arrays: Sequence[tuple[str, Expression]], beside: Sequence[Expression] = ()
) -> tuple[Frame, list[Picture]]:
    """`beside` is what is shown already. A mask counts as labels, unless it comes first."""
    given = [_showable(name, array) for name, array in arrays]
    named = with_names([*beside, *given])
    frame, pictures = Frame(named), list[Picture]()
    for (name, _), source, array in zip(arrays, given, named[len(beside) :]):
        is_labels = array.meta.kind == "labels" or (
            array.dtype == bool and bool(pictures or beside)
        )
        names = array.meta.names or ()
        if array.ndim < (3 if "c" in names else 2):
            raise ValueError(f"{name} has the shape {array.shape}; a picture needs two axes")
        count = array.shape[names.index("c")] if "c" in names else 1
        if count > MAX_CHANNELS:
            raise ValueError(
                f"{name} has {count:,} channels, and {MAX_CHANNELS} can be shown; slice it, or "
                f"give that axis another name with {spelled('axes')} to get a slider"
            )
        for channel in range(count):
            index = tuple(channel if axis == "c" else slice(None) for axis in names)
            part, own = getitem(array, index), array.meta.channel_names
            title = f"{name} {own[channel] if own else channel}" if count > 1 else name
            display = _display(part, channel, count)
            channel_source = getitem(source, index)
            # A scan that was resampled to be shown stays on that grid.
            meta = channel_source.meta if array.node is source.node else part.meta
            as_given = functools.partial(unaligned, part.meta.names or (), meta)
            shown = frame.aligned(part)
            pictures.append(
                Picture(title, channel_source, shown, display, is_labels, as_given, name)
            )
        is_colour = any(axis.is_colour for axis in array.meta.axes if axis.name == "c")
        seems_colour = names[-1] == "c" and count in (3, 4) and not array.meta.channel_names
        if (is_colour or seems_colour) and not is_labels:
            _as_colours(pictures[-count:])
    return frame, pictures


def _display(part: Expression, channel: int, count: int) -> ChannelDisplay:
    stated, usual = _stored_display(part.node), default_display(channel, count, part.dtype)
    is_visible = usual.is_visible if stated.is_visible is None or count == 1 else stated.is_visible
    return ChannelDisplay(stated.colour or usual.colour, stated.limits, is_visible)


def _as_colours(channels: list[Picture]) -> None:
    """Red, green and blue keep their hues only under common limits. Opacity is hidden."""
    top = 255.0
    if channels[0].array.dtype != np.uint8:
        top = max(limits_of(channel.sample())[1] for channel in channels[:3])
    for number, channel in enumerate(channels):
        colour = default_display(number, 3, np.dtype(np.uint8)).colour
        channel.display = ChannelDisplay(colour, (0.0, top if top > 0 else 1.0), number < 3)


def _showable(name: str, array: Expression) -> Expression:
    if array.dtype.names in (tuple("RGB"), tuple("RGBA")):
        fields = [apply("colour", operator.getitem, [array, field]) for field in "RGB"]
        array = stack(fields, -1)
        axes = (*array.meta.axes[:-1], Axis("c"))
        array = Expression(array.node, replace(array.meta, axes=axes))
    if array.meta.kind == "labels" and array.dtype.kind == "f":
        # Masks of scans are often stored as floats.
        whole = apply("round", np.rint, [apply("finite", np.nan_to_num, [array])])
        array = replace(array, node=astype(whole, np.int32).node)
    _check(name, array)
    return array


def _check(name: str, array: Expression) -> None:
    if array.dtype.kind not in "biuf":
        raise TypeError(f"{name} holds {array.dtype}, and only real numbers can be shown")
    if array.ndim < 2 or not array.node.size:
        raise ValueError(
            f"{name} has the shape {array.shape}; a picture needs two axes with values"
        )


def _stored_display(node: Node) -> ChannelDisplay:
    """What is computed from a channel keeps its colour, but not its limits."""
    source, index_map = origin_of(operands(node)[0])
    if not isinstance(source, Source):
        return ChannelDisplay()
    axis, displays = source.reader.channel_axis, source.reader.channel_displays
    channels = [0] if axis is None else index_map.selections[axis].to_array()
    if len(channels) > 1 or channels[0] >= len(displays):
        return ChannelDisplay()
    display = displays[channels[0]]
    return display if operands(node)[0] is node else display._replace(limits=None)
