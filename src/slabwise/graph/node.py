"""The immutable nodes that an expression is made of.

Nothing here recurses, so an expression may be as deep as a loop can build it.
"""

from __future__ import annotations

import contextlib
import copy
import math
import threading
from abc import ABC, abstractmethod
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.grids import NaturalGrid, coarsest
from slabwise.geometry.indices import IntArray
from slabwise.geometry.regions import Region, Shape, check_shape, size_of
from slabwise.runtime.buffers import expect_few_writes, item_bytes
from slabwise.runtime.threads import Cancelled

if TYPE_CHECKING:
    from slabwise.graph.reader import Reader
    from slabwise.kernels.devices.device import Device
    from slabwise.kernels.devices.session import DeviceArray, Session

Values = NDArray[Any]
T = TypeVar("T")

_MAX_COST = 2**20


@dataclass
class Run:
    """What the nodes may know about the job that they work for."""

    size: int
    """How many values the largest step of the whole job makes."""
    tile_size: int
    """The most values that the budget allows in a tile."""
    keeps_chunks: bool
    device: Device | None = None
    result_cache_bytes: int = 0
    """What each node that `caches_results` may keep in memory, for all workers together."""
    overlaps: bool = False
    """Whether several regions ask those nodes for the same values, as halos do."""
    device_room_bytes: float = math.inf
    """What one chain may hold on the device. It shrinks when the device runs out of memory."""
    takes_whole_device: bool = False
    """Whether a chain runs alone, as the last attempt on a device that is nearly full."""
    cancelled: bool = False
    zeros: Sequence[Values] = ()
    """Results that begin as zeros. Each part of them is given to one node, once."""
    _advised: set[int] = field(default_factory=set)
    closing: contextlib.ExitStack = field(default_factory=contextlib.ExitStack)
    """Is closed when the job ends."""
    _shared: dict[Hashable, Any] = field(default_factory=dict)
    _lock: threading.Lock = field(default_factory=threading.Lock)

    def shared(self, key: Hashable, make: Callable[[], AbstractContextManager[T]]) -> T:
        """One thing for all workers, which lasts as long as the job."""
        with self._lock:
            if key not in self._shared:
                self._shared[key] = self.closing.enter_context(make())
        return cast(T, self._shared[key])

    def is_zeroed(self, out: Values, writes: int | None = None) -> bool:
        """`writes` is about how many short stretches the node will write in the whole job."""
        for zeros in self.zeros:
            if np.may_share_memory(out, zeros):
                if writes is not None and id(zeros) not in self._advised:
                    self._advised.add(id(zeros))
                    expect_few_writes(zeros, writes)
                return True
        return False

    def cancel(self) -> None:
        self.cancelled = True

    def check(self) -> None:
        """Nodes call this between short pieces of work, so that Ctrl-C is quick."""
        if self.cancelled:
            raise Cancelled


class Node(ABC):
    """Knows what a region needs from its inputs, and how to fill it from them."""

    returns_view = False
    """Whether `fill` without `out` only looks at values that are already in memory."""
    is_barrier = False
    """Whether it is a `Barrier`, which the engine runs before its consumers and then replaces."""
    is_pointwise = False
    """Whether each value depends only on its inputs' values at the same position."""
    repeats_input = False
    """Whether regions far apart ask for the same input, as those of a broadcast do."""
    reader: Reader | None = None
    """What it reads from, if it is a stored array."""
    streams = False
    """Whether it takes values straight to their place, and so gains nothing from small regions."""
    frame_axes: Shape | None = None
    """If it is computed a whole frame at a time: the axes of one frame."""
    caches_results = False
    """Whether it keeps results for other regions, in `Run.result_cache_bytes`."""
    effort = 1
    """The time that one value takes, where an addition takes 1."""
    has_own_halo = False
    """Whether neighbouring regions need some of the same input, so that each cut adds work."""
    stands_for_blocks = False
    """Whether each position on its first axis is made from a long block of its inputs."""
    uses_blas = False
    """Whether it calls BLAS, which has threads of its own."""
    calls_user = False
    """Whether it runs a function of the user's, which may give other values in the next job."""
    rearranges = False
    """Whether it only moves its input's values, as a slice or a transpose does."""
    is_light = False
    """Whether it does too little work to repay sending its inputs to a device."""
    joins_chains = True
    """False if it has kernels for a device, but its values are made on the host."""

    def __init__(self, shape: Shape, dtype: np.dtype[Any], inputs: Sequence[Node] = ()) -> None:
        check_shape(shape)
        self.shape = shape
        self.dtype = dtype
        self._connect(inputs)

    def _connect(self, inputs: Sequence[Node]) -> None:
        self.inputs = tuple(inputs)
        self.depth: int = 1 + max((node.depth for node in inputs), default=0)
        self._natural: NaturalGrid | None = None
        self.has_barrier: bool = self.is_barrier or any(node.has_barrier for node in inputs)
        self.has_halo: bool = self.has_own_halo or any(node.has_halo for node in inputs)
        self.cost: int = min(self._cost([node.cost for node in inputs]), _MAX_COST)

    def _cost(self, input_costs: Sequence[int]) -> int:
        """Roughly how many stored values go into making one value."""
        return 1 if self.is_barrier else max(input_costs, default=1)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * item_bytes(self.dtype)

    @property
    def key(self) -> Hashable:
        """Equal for nodes that are known to hold the same values."""
        return id(self)

    @abstractmethod
    def describe(self) -> str:
        """One line for `explain`."""

    @abstractmethod
    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        """The values of a non-empty region, given those of `requests(region)`.

        They go into `out` if that is given. `inputs` must not be changed.
        """

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        """The non-empty regions of inputs that `region` needs."""
        return [(node, region) for node in self.inputs]

    def bounds(self, region: Region) -> Sequence[tuple[Node, Region]]:
        """For planning: a few regions that hold the `requests`, where those would be many."""
        return self.requests(region)

    def worked_region(self, region: Region) -> Region:
        """What it works through to make `region`, or reads from its `reader`."""
        return region

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return coarsest(input_grids) if input_grids else (None,) * len(self.shape)

    def shuffled_axes(self) -> dict[int, IntArray]:
        """The axes whose positions go back and forth in the source, each with its order."""
        return {}

    def values_in_memory(self) -> Values | None:
        """All of its values, if it is a NumPy array."""
        return None

    def destinations(self, region: Region, out: Values) -> Sequence[Values] | None:
        """Views of `out` that the requests can fill directly, leaving `fill` nothing to do."""
        return None

    def working_bytes(self, region: Region, run: Run) -> int:
        """What `fill` holds beside its inputs and its result."""
        return 0

    def runs_on(self, device: Device) -> bool:
        """Whether it has a kernel for the device, and its dtypes suit that."""
        return False

    def device_bytes(self, region: Region) -> int:
        """What `fill_on` holds on the device beside its inputs, the result included."""
        return self.result_bytes(region)

    def fill_on(
        self, session: Session, region: Region, inputs: Sequence[DeviceArray], run: Run
    ) -> DeviceArray | None:
        """`fill`, on a device that it `runs_on`. None leaves this region to `fill`."""
        return None

    def result_bytes(self, region: Region) -> int:
        return size_of(region) * item_bytes(self.dtype)

    def with_inputs(self, inputs: Sequence[Node]) -> Node:
        """The same operation on other nodes with the same values."""
        node = copy.copy(self)
        node._connect(inputs)
        return node


def deliver(values: Values, out: Values | None) -> Values:
    """Ends a `fill` whose result was made elsewhere than in `out`."""
    if out is None:
        return values
    out[...] = values
    return out


def walk(roots: Iterable[Node], is_leaf: Callable[[Node], bool] | None = None) -> list[Node]:
    """Every node once, inputs before their consumers. What lies behind a leaf is left out."""
    found: dict[Node, None] = {}
    pending = list(roots)[::-1]
    while pending:
        node = pending.pop()
        if node not in found:
            found[node] = None
            if not (is_leaf and is_leaf(node)):
                pending += node.inputs[::-1]
    return sorted(found, key=lambda node: node.depth)


def natural_grid(roots: Sequence[Node]) -> NaturalGrid:
    """Where nodes of one shape can be cut without cutting through a stored chunk."""
    for node in walk(roots, lambda node: node._natural is not None):
        if node._natural is None:
            node._natural = node.natural_grid([child._natural or () for child in node.inputs])
    return coarsest([root._natural or () for root in roots])


def substituted(roots: Sequence[Node], replacements: Mapping[Node, Node]) -> list[Node]:
    """The expressions with some nodes replaced by others that hold the same values."""
    current = dict(replacements)
    for node in walk(roots, replacements.__contains__):
        if node not in current and any(child in current for child in node.inputs):
            current[node] = node.with_inputs([current.get(child, child) for child in node.inputs])
    return [current.get(root, root) for root in roots]
