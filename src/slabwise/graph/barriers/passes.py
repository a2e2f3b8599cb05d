"""The passes that a barrier can ask for. This describes them, and the engine runs them.

A barrier's generator yields one of these, and is sent its result. The functions in a pass may run
on a cluster, so they must pickle, and must not change anything but what they return. What they
return may be written to a journal, so it must be made of arrays, numbers and plain containers.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Generator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from slabwise.geometry.grids import Grid, NaturalGrid
from slabwise.geometry.regions import Region, Shape
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Node, Run, Values


@dataclass(frozen=True)
class Constraints:
    """What a pass asks of its plan, beside filling its inputs."""

    unit: Shape | None = None
    """Regions must be made of whole blocks of this shape."""
    bytes_per_value: int = 0
    """What the pass holds while it works on a region, beside the region's values."""
    fixed_bytes: int = 0
    """What it holds on each worker, whatever the region."""
    grace_bytes: int = 0
    """How far a lone worker may exceed the budget, for the sake of a unit that we chose."""
    tiles: NaturalGrid | None = None
    """Regions must be made of these tiles of a fold. One that does not fit is filled in parts."""
    region_bytes: int = field(default_factory=lambda: tuning.region_bytes)
    states: tuple[tuple[Shape, int], ...] = ()
    """For each fold: its axes, and the bytes that it holds per value of a region's result."""
    inner_axes: Shape = ()
    """These must vary fastest, so that each part of a fold is finished before the next."""
    device_per_value: int = 0
    """What it holds on the device, in bytes, if it uses one."""
    keeps_chunks: bool = False
    """True if another pass will read the same chunks."""
    no_cache_hint: bool = False
    """True if partly read chunks should not be cached, as when a movie plays."""
    placed: tuple[bool, ...] = ()
    """For each input, whether its values go straight to their place. By default none do."""
    resident: tuple[bool, ...] = ()
    """For each input, whether values that are made on a device stay there, as a `DeviceArray`."""
    returned_per_value: int = 0
    """What a task sends back for each value, in bytes."""
    files: Shape | None = None
    """Tasks must be made of whole blocks of this shape, so that each writes whole files."""
    breaks: Grid | None = None
    """Tasks must end at these cuts, where the files that an earlier run has finished end."""
    grid: Grid | None = None
    tasks: Grid | None = None
    """The regions and the tasks, if an earlier round or an interrupted run has settled them."""

    def buffer_bytes(self, shape: Shape) -> int:
        """What the pass holds for a region of this shape."""
        return math.prod(shape) * self.bytes_per_value + self.state_bytes(shape)

    def state_bytes(self, shape: Shape) -> int:
        return sum(
            size * math.prod(n for axis, n in enumerate(shape) if axis not in axes)
            for axes, size in self.states
        )


@dataclass
class Pass:
    """One reading of `inputs`, which have one shape."""

    inputs: Sequence[Node]
    constraints: Constraints = field(default_factory=Constraints, kw_only=True)
    alternative: Node | None = field(default=None, kw_only=True)
    """A node that needs no pass. The engine may send it instead of the pass's result."""


@dataclass
class Materialize(Pass):
    """Computes its one input, and gives a node that holds the values.

    They lie in memory if there is room, and otherwise in scratch space.
    """

    blocks: Grid | None = None
    """If given, they go to scratch space in any case, in these blocks."""
    most_held_bytes: float = math.inf
    """If they are more than this, they go there too."""
    read_shape: Shape | None = None
    """About the shape of the regions that will read them, if that clashes with this pass's."""


@dataclass
class Fold(Pass):
    """Makes a state of each region with `partial`, and joins the states in pairs with `merge`.

    It gives the total state. With `finish` it folds only along `axes`, and gives a node.
    """

    partial: Callable[[Region, Sequence[Values], Run], Any]
    merge: Callable[[Any, Any], Any]
    """It may reuse the memory of either state."""
    tiles: NaturalGrid | None = None
    """If the order matters, as it does for floats: the tiles that each get a state.

    Those are merged in one order, whatever the workers, the budget and the cluster.
    """
    finish: Finish | None = None

    @property
    def axes(self) -> Shape:
        return self.finish.axes if self.finish else tuple(range(len(self.inputs[0].shape)))


class Finish(NamedTuple):
    """How the states of a fold along `axes` become an array, with length one along those."""

    axes: Shape
    function: Callable[[Any], Values]
    dtype: np.dtype[Any]
    state_bytes: int
    """Per value of the array."""


Ragged = tuple[Values, ...]
"""One-dimensional, contiguous arrays of any lengths."""


class Tile(NamedTuple):
    """What the function of a `Map` is given."""

    grid: Grid
    region: Region
    values: Sequence[Values]
    """Of each input, in the first round."""
    earlier: Mapping[Shape, Ragged]
    """In a later round: the last results of the tiles within reach, by their cells."""


@dataclass
class Map(Pass):
    """Stores a ragged result for each tile, and gives them as `storage.scratch.ragged.Tiles`.

    A later round reads no input. It passes the `earlier` tiles, and names the `cells` to redo.
    """

    function: Callable[[Tile, Run], tuple[Ragged | None, Any]]
    """Gives the tile's new result, or None to leave it as it is, and a small summary."""
    earlier: Any = None
    cells: Sequence[Shape] = ()
    reach: Shape = ()
    """How many voxels beyond its edges a tile looks, along each axis, in a later round."""
    shared: int | None = None
    """If given, a tile sees only this many of the first arrays of its neighbours' results."""


class Context(Protocol):
    """What the engine tells and lends to a barrier's generator."""

    is_outline: bool
    """True under `explain`, which plans each pass, and sends results that hold no values."""
    budget_bytes: int
    workers: int
    """How many threads the last pass used on this machine."""

    def take_earlier(self) -> Node | None:
        """What replaced the barrier for the last scope that it ran for, if that still holds."""

    def hold(self, size_bytes: int) -> bool:
        """Takes that much memory from the budget for the rest of the job, if there is room."""

    def release(self, size_bytes: int) -> None:
        """Gives back what `hold` took."""


Returned = TypeVar("Returned")
Passes = Generator[Pass, Any, Returned]
"""A generator that yields passes, and returns its result. They compose by `yield from`."""
