"""The nodes that find each voxel's nearest site, such as the nearest background or label.

The transform goes along one axis after another, and each pass needs whole lines. Axes whose lines
or planes fit in one region share a pass. Between two passes the values are stored.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.geometry.grids import NaturalGrid, Partition
from slabwise.geometry.indices import Stride
from slabwise.geometry.regions import Region, Shape, grown, places_in, select, shape_of, size_of
from slabwise.geometry.tuning import tuning
from slabwise.graph.barriers.barrier import PerFrame
from slabwise.graph.barriers.passes import Context, Materialize, Passes
from slabwise.graph.node import Node, Run, Values, deliver
from slabwise.kernels.cpu.objects import envelopes
from slabwise.kernels.cpu.objects.envelopes import COUNTS, DISTANCES, MASK, SQUARES
from slabwise.kernels.devices import envelopes as device_envelopes
from slabwise.kernels.devices import lines as device_lines
from slabwise.kernels.devices.device import Device
from slabwise.kernels.devices.session import DeviceArray, Session
from slabwise.runtime.buffers import allocate, contiguous

MAX_LENGTH = 2**31 - 2
_FLOAT = np.dtype(np.float64)
_BYTES_PER_VALUE = 16
_CARRYING_BYTES_PER_VALUE = 64
_BETWEEN_AXES_BYTES = 0, 8, 12
"""The bytes per value held between axes, in a pass along one, two, or three and more axes."""
_DEVICE_BYTES_PER_VALUE = 28
"""The input, the squares before and after one axis, and the stack of parabolas."""
_VALUES_PER_CALL = 2**23


class Search(NamedTuple):
    """What is wanted of each voxel's nearest site.

    That is its `"distance"`, its `"position"` among the voxels of the axes in `steps`, or its
    `"label"`. For a label the sites are the non-zero voxels, and otherwise the false ones.
    """

    wanted: str
    steps: Mapping[int, float]
    """The voxel's size along each axis that distances cross, in ascending order of the axes."""
    dtype: np.dtype[Any]
    limit: float = math.inf
    """A label that is further away than this gives 0."""

    def reach(self, axis: int) -> float:
        """How many voxels along an axis can lie within the limit, with one to spare."""
        return self.limit / self.steps[axis] + 1

    def runs_on(self, device: Device, lengths: Sequence[int]) -> bool:
        """Whether a device can run a pass along axes of these lengths, which it must hold whole."""
        fits = 2 * math.prod(lengths) * _DEVICE_BYTES_PER_VALUE <= device.room_bytes
        is_short = max(lengths) <= device_envelopes.LONGEST_LINE
        return self.wanted == "distance" and device.has_float64 and fits and is_short


class _Pass(Node):
    """The transform along some of a search's axes. Its input has been through the earlier ones."""

    effort = 16

    def __init__(self, source: Node, search: Search, axes: Shape, has_halo: bool = False) -> None:
        """With `has_halo` it reads only what lies within the search's limit."""
        self._search, self._axes, self.has_own_halo = search, axes, has_halo
        order = [*search.steps]
        first = order[0]
        self._is_first, self._is_last = axes[0] == first, axes[-1] == order[-1]
        dtype: np.dtype[Any] = _FLOAT
        if self._is_last:
            dtype = search.dtype
        elif search.wanted != "distance":
            dtype = np.dtype([("square", _FLOAT), ("carried", search.dtype)])
        elif axes == (first,):
            dtype = np.min_scalar_type(source.shape[first])
        super().__init__(source.shape, dtype, [source])

    def describe(self) -> str:
        return f"the nearest {self._search.wanted} along axes {self._axes}"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        grid = list(input_grids[0])
        for axis in () if self.has_own_halo else self._axes:
            grid[axis] = Partition(self.shape[axis])
        return tuple(grid)

    def _needed(self, region: Region) -> Region:
        needed = list(region)
        for axis in self._axes:
            part, length = region[axis], self.shape[axis]
            more = int(min(self._search.reach(axis), length)) if self.has_own_halo else length
            needed[axis] = Stride(max(part.first - more, 0), min(part.last + 1 + more, length))
        return tuple(needed)

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return [(self.inputs[0], self._needed(region))]

    def worked_region(self, region: Region) -> Region:
        return self._needed(region)

    def working_bytes(self, region: Region, run: Run) -> int:
        needed = self._needed(region)
        longest = max(len(needed[axis]) for axis in self._axes)
        lines = min(longest * envelopes.BYTES_PER_LINE_VOXEL, 32 * size_of(needed))
        if self._search.wanted != "distance":
            return size_of(needed) * _CARRYING_BYTES_PER_VALUE + lines
        # A contiguous copy of the input, what lies between the axes, and the whole lines' result.
        per_value = self.inputs[0].dtype.itemsize + self.dtype.itemsize
        per_value += _BETWEEN_AXES_BYTES[min(len(self._axes) - 1, 2)]
        return size_of(needed) * per_value + lines

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        needed = self._needed(region)
        if self._search.wanted == "distance":
            is_direct = out is not None and needed == region and out.flags.c_contiguous
            result = self._distances(inputs[0], out if is_direct else None, run)
        else:
            result = self._carried(inputs[0], needed, run)
        return result if result is out else deliver(select(result, places_in(needed, region)), out)

    def _stages(self, shape: Shape) -> Iterator[tuple[int, tuple[int, int], np.dtype[Any]]]:
        """For distances: each axis, what its input and its result hold, and the result's dtype."""
        given = MASK if self._is_first else SQUARES if self.inputs[0].dtype == _FLOAT else COUNTS
        for axis in self._axes[:-1]:
            if given == MASK:
                wanted, dtype = COUNTS, np.min_scalar_type(shape[axis])
            else:
                wanted, dtype = SQUARES, _FLOAT
            yield axis, (given, wanted), dtype
            given = wanted
        wanted = DISTANCES if self._is_last else SQUARES if self.dtype == _FLOAT else COUNTS
        yield self._axes[-1], (given, wanted), self.dtype

    def _steps(self, axis: int) -> tuple[float, float]:
        return next(iter(self._search.steps.values())), self._search.steps[axis]

    def _distances(self, block: Values, out: Values | None, run: Run) -> Values:
        block = contiguous(block)
        for axis, kinds, dtype in self._stages(block.shape):
            if axis == self._axes[-1] and out is not None:
                result = out
            elif kinds == (SQUARES, SQUARES) and axis not in (self._axes[0], self._axes[-1]):
                result = block
            else:
                result = allocate(block.shape, dtype)
            self._along(axis, block, kinds, result, None, run)
            block = result
        return block

    def runs_on(self, device: Device) -> bool:
        return self._search.runs_on(device, [self.shape[axis] for axis in self._axes])

    def device_bytes(self, region: Region) -> int:
        return size_of(self._needed(region)) * (_DEVICE_BYTES_PER_VALUE - _FLOAT.itemsize)

    def fill_on(
        self, session: Session, region: Region, inputs: Sequence[DeviceArray], run: Run
    ) -> DeviceArray:
        (block,) = inputs
        for axis, kinds, dtype in self._stages(block.shape):
            run.check()
            block = device_envelopes.transform(
                session, block, axis, kinds, self._steps(axis), dtype
            )
        return device_lines.select(session, block, places_in(self._needed(region), region))

    def _carried(self, block: Values, needed: Region, run: Run) -> Values:
        """Takes a value from each voxel's site along with the distance to it."""
        search, given = self._search, MASK
        if not self._is_first:
            block, carried, given = block["square"], block["carried"], SQUARES
        elif search.wanted == "label":
            block, carried = block == 0, block
        else:
            grids = np.ix_(*(part.to_array() for part in needed))
            lengths = [self.shape[axis] for axis in search.steps]
            positions = np.ravel_multi_index([grids[axis] for axis in search.steps], lengths)
            carried = np.broadcast_to(positions, block.shape)
        block, squares = contiguous(block), allocate(block.shape, _FLOAT)
        sites = allocate(block.shape, np.dtype(np.int32))
        for axis in self._axes:
            self._along(axis, block, (given, SQUARES), squares, sites, run)
            block, given, carried = squares, SQUARES, np.take_along_axis(carried, sites, axis)
        if not self._is_last:
            result = allocate(shape_of(needed), self.dtype)
            result["square"], result["carried"] = squares, carried
            return result
        is_found = (np.sqrt(squares, out=squares) <= search.limit) & (sites >= 0)
        carried[~is_found] = 0 if search.wanted == "label" else -1
        return carried

    def _along(
        self,
        axis: int,
        block: Values,
        kinds: tuple[int, int],
        out: Values,
        sites: Values | None,
        run: Run,
    ) -> None:
        shape = math.prod(block.shape[:axis]), block.shape[axis], -1
        block, out = block.reshape(shape), out.reshape(shape)
        count = max(_VALUES_PER_CALL // block[0].size, 1)
        for start in range(0, len(block), count):
            run.check()
            part = slice(start, start + count)
            found = None if sites is None else sites.reshape(shape)[part]
            envelopes.transform(block[part], kinds, self._steps(axis), out[part], found)


def _bytes_per_value(search: Search) -> int:
    return _BYTES_PER_VALUE if search.wanted == "distance" else _CARRYING_BYTES_PER_VALUE


class _Transform(PerFrame):
    """A search in as few passes as the budget allows. The last one runs when it is read."""

    name = "distance transform"

    def __init__(self, source: Node, search: Search) -> None:
        super().__init__(source.shape, search.dtype, [source], tuple(search.steps))
        self._search = search

    def runs_on(self, device: Device) -> bool:
        return self._search.runs_on(device, [max(self.shape[axis] for axis in self.axes)])

    def passes(self, scope: Region, context: Context) -> Passes[Node]:
        room_bytes = context.budget_bytes * tuning.inline_share
        most = min(room_bytes, tuning.shared_transform_bytes) / _bytes_per_value(self._search)
        groups: list[Shape] = [()]
        for axis in reversed(self.axes):
            if groups[0] and math.prod(self.shape[i] for i in (axis, *groups[0])) > most:
                groups.insert(0, ())
            groups[0] = axis, *groups[0]
        (node,) = self.parts(scope)
        for axes, later in itertools.pairwise(groups):
            read_shape = self._region_shape(later, context.budget_bytes)
            node = yield Materialize([_Pass(node, self._search, axes)], read_shape=read_shape)
        return _Pass(node, self._search, groups[-1])

    def _region_shape(self, axes: Shape, budget_bytes: int) -> Shape:
        """A region that is whole along `axes`, and of which two workers can each hold one."""
        size = budget_bytes // (4 * (_bytes_per_value(self._search) + self.dtype.itemsize))
        frame = tuple(n if axis in self.axes else 1 for axis, n in enumerate(self.shape))
        lines = tuple(n if axis in axes else 1 for axis, n in enumerate(self.shape))
        return grown(lines, frame, lambda edges: 2 * math.prod(edges) > size)


def nearest(source: Node, search: Search) -> Node:
    """The node that does a search. One with a short limit needs only a halo, and no barrier."""
    axes = tuple(search.steps)
    if (longest := max(source.shape[axis] for axis in axes)) > MAX_LENGTH:
        raise ValueError(f"an axis has {longest:,} voxels, and the limit is {MAX_LENGTH:,}")
    if max(map(search.reach, axes)) <= tuning.widest_transform_halo:
        return _Pass(source, search, axes, has_halo=True)
    return _Transform(source, search)
