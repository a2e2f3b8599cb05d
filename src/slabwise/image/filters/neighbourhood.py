"""The node for filters in which each voxel's result depends on its neighbours.

A `Stencil` does the arithmetic on a block in memory. A `Neighbourhood` is the node that requests
that block, with its halo, and passes it to the stencil.
"""

from __future__ import annotations

import contextlib
import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.geometry.halos import Reach
from slabwise.geometry.indices import is_contiguous
from slabwise.geometry.interpolation.splines import OUTSIDE, Border
from slabwise.geometry.regions import Box, Region, Shape, box_of, box_shape, select, shape_of
from slabwise.graph.node import Node, Run, Values
from slabwise.kernels.devices import lines as device_lines
from slabwise.kernels.devices.device import Device
from slabwise.kernels.devices.session import DeviceArray, Session
from slabwise.runtime.buffers import allocate, item_bytes

_FEW_LINES = 4


class Stencil(ABC):
    """Filters part of a block.

    The border mode applies at the block's edges, so pass the halo too.
    """

    name: str
    halos: Shape
    modes: tuple[str, ...]
    """The border mode of each axis, such as "reflect"."""
    effort = 4
    calls_user = False

    @abstractmethod
    def apply(self, blocks: Sequence[Values], box: Box, out: Values, run: Run) -> None:
        """Writes into `out` the filtered values of `box`, which is a part of the blocks."""

    @abstractmethod
    def working_bytes(self, block: Shape, itemsize: int, run: Run) -> int:
        """The temporary memory that `apply` needs for a block of this shape."""

    def runs_on(self, device: Device, source: np.dtype[Any], result: np.dtype[Any]) -> bool:
        return False

    def device_bytes(self, block: Shape, source: np.dtype[Any], result: np.dtype[Any]) -> int:
        """What `apply_on` holds beside a block of this shape, the result included."""
        return 0

    def apply_on(
        self, session: Session, block: DeviceArray, box: Box, result: np.dtype[Any]
    ) -> DeviceArray | None:
        """Does what `apply` does, on a device. It returns None to leave the block to the CPU."""
        return None

    def padded_size(self, block: Shape) -> int:
        return math.prod(length + 2 * halo for length, halo in zip(block, self.halos))


def extended(block: Values, box: Box, modes: Sequence[str], cval: Any, dtype: Any = None) -> Values:
    """A contiguous copy of `box`. What lies outside the block is filled in by the border modes."""
    out = allocate(box_shape(box), np.dtype(dtype or block.dtype))
    inside = [slice(max(part.start, 0), min(part.stop, n)) for part, n in zip(box, block.shape)]
    place = [slice(i.start - part.start, i.stop - part.start) for i, part in zip(inside, box)]
    out[tuple(place)] = block[tuple(inside)]
    for axis in (axis for axis, part in enumerate(box) if part != inside[axis]):
        part, known = box[axis], inside[axis]
        place[axis] = slice(None)
        lines = out[tuple(place)].swapaxes(0, axis)
        ends = part.start, known.start, known.stop, part.stop
        if (border := _border(block.shape[axis], modes[axis], *ends)) is None:
            return _gathered(block, box, modes, cval, out)
        for where, repeated in border:
            lines[where] = cval if repeated is None else lines[repeated]
    return out


@functools.lru_cache(maxsize=256)
def _border(
    length: int, mode: str, start: int, first: int, last: int, stop: int
) -> list[tuple[Any, Any]] | None:
    """How to fill the border of a copy that spans `start:stop` and already holds `first:last`.

    It returns pairs of the lines to fill and the lines to copy there, or None for the constant.
    If the border repeats lines that the copy does not hold, it returns None instead of a list.
    """
    beyond = np.r_[start:first, last:stop]
    folded = Border(length, mode).fold(beyond)
    if folded[0] == OUTSIDE:
        return [(beyond - start, None)]
    if not first <= folded.min() <= folded.max() < last:
        return None
    pairs = beyond - start, folded - start
    # A few single lines are copied faster than a list of them, and without the GIL.
    return [*zip(*(own.tolist() for own in pairs))] if len(beyond) <= _FEW_LINES else [pairs]


def _gathered(block: Values, box: Box, modes: Sequence[str], cval: Any, out: Values) -> Values:
    """The slow path of `extended`, for a border that repeats values from outside the box."""
    borders = map(Border, block.shape, modes)
    folded = [border.fold(np.arange(p.start, p.stop)) for border, p in zip(borders, box)]
    out[...] = block[np.ix_(*folded)]
    for axis, positions in enumerate(folded):
        if modes[axis] == "constant":
            out.swapaxes(0, axis)[positions == OUTSIDE] = cval
    return out


def with_halos(box: Box, halos: Sequence[int]) -> Box:
    return tuple(slice(part.start - halo, part.stop + halo) for part, halo in zip(box, halos))


class Neighbourhood(Node):
    """The node that applies a stencil to one or more inputs, all of the same shape."""

    has_own_halo = True

    def __init__(self, stencil: Stencil, inputs: Sequence[Node], dtype: np.dtype[Any]) -> None:
        super().__init__(inputs[0].shape, dtype, inputs)
        self.stencil, self.effort = stencil, stencil.effort
        self.calls_user = stencil.calls_user
        wraps = (mode == "wrap" for mode in stencil.modes)
        self._reaches = tuple(map(Reach, self.shape, stencil.halos, wraps))

    def describe(self) -> str:
        return f"{self.stencil.name}, with a halo of {self.stencil.halos}"

    def _cost(self, input_costs: Sequence[int]) -> int:
        return 4 * sum(input_costs)

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        needed = tuple(map(Reach.request, self._reaches, region))
        return [(node, needed) for node in self.inputs]

    def _copied_bytes(self, region: Region, itemsize: int) -> int:
        """The bytes per voxel for copies of a block that wraps around and of a strided result."""
        wraps = any(reach.wraps and reach.halo for reach in self._reaches)
        of_block = 2 * itemsize if wraps else 0
        of_result = 0 if all(map(is_contiguous, region)) else 2 * self.dtype.itemsize
        return of_block + of_result

    def working_bytes(self, region: Region, run: Run) -> int:
        block = tuple(map(Reach.block_length, self._reaches, region))
        itemsize = sum(item_bytes(node.dtype) for node in self.inputs)
        copies = self._copied_bytes(region, itemsize)
        return copies * math.prod(block) + self.stencil.working_bytes(block, itemsize, run)

    def runs_on(self, device: Device) -> bool:
        is_plain = len(self.inputs) == 1 and len(self.shape) > 0
        return is_plain and self.stencil.runs_on(device, self.inputs[0].dtype, self.dtype)

    def device_bytes(self, region: Region) -> int:
        block = tuple(map(Reach.block_length, self._reaches, region))
        source = self.inputs[0].dtype
        copies = self._copied_bytes(region, source.itemsize)
        return copies * math.prod(block) + self.stencil.device_bytes(block, source, self.dtype)

    def fill_on(
        self, session: Session, region: Region, inputs: Sequence[DeviceArray], run: Run
    ) -> DeviceArray | None:
        arrangement = list(map(Reach.arrangement, self._reaches, region))
        block = device_lines.select(session, inputs[0], arrangement)
        places = tuple(map(Reach.places, self._reaches, region))
        result = self.stencil.apply_on(session, block, box_of(places), self.dtype)
        wanted = [part.shifted(-part.first).as_index() for part in places]
        return result and device_lines.select(session, result, wanted)

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        arrangement = list(map(Reach.arrangement, self._reaches, region))
        blocks = [select(values, arrangement) for values in inputs]
        places = tuple(map(Reach.places, self._reaches, region))
        box = box_of(places)
        is_direct = all(map(is_contiguous, places))
        result = out if is_direct else allocate(box_shape(box), self.dtype)
        with noting_region(self.stencil.name, box_of(region)):
            self.stencil.apply(blocks, box, result, run)
        if not is_direct:
            out[...] = select(result, [part.shifted(-part.first).as_index() for part in places])
        return out


@contextlib.contextmanager
def noting_region(name: str, box: Box) -> Iterator[None]:
    """Adds a note with the region to any error. The error keeps its type and its traceback."""
    try:
        yield
    except Exception as error:
        where = ", ".join(f"{part.start}:{part.stop}" for part in box)
        error.add_note(f"This happened in {name}, on the region [{where}].")
        raise
