"""The node that filters and resamples one axis at a time.

The passes that shrink an axis go first, and then those that filter, each over the whole region. The
passes that enlarge go last, together, on tiles that stay in the processor's cache. That order is
the same for every region, so the result does not depend on how the array is cut.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from slabwise.geometry.grids import NaturalGrid
from slabwise.geometry.interpolation.sampling import Sampling, Steps, Table
from slabwise.geometry.regions import (
    Region,
    shape_of,
)
from slabwise.graph.node import Node, Run, Values
from slabwise.image.transform.separable_tiles import ENLARGED_TILE_SIZE, Work, constant_in
from slabwise.kernels.cpu import jit
from slabwise.kernels.devices import copying
from slabwise.kernels.devices.device import Device
from slabwise.kernels.devices.lines import Line, run_passes
from slabwise.kernels.devices.session import DeviceArray, Session
from slabwise.runtime.buffers import allocate, item_bytes

_FLOAT = np.dtype(np.float64)
_WORK_PER_TERM = 8
"""What NumPy takes for one term of a sum, in the unit of `jit.is_worth_starting`."""


class Separable(Node):
    """Applies one `Sampling` to each of some axes of its input.

    If the samplings only copy values, as at order 0, and the dtype stays, nothing is converted to
    float. Any dtype then stays exact.
    """

    has_own_halo = True

    def __init__(
        self,
        name: str,
        source: Node,
        samplings: Mapping[int, Sampling],
        dtype: np.dtype[Any],
        cval: Any,
    ) -> None:
        shape = (samplings[i].length if i in samplings else n for i, n in enumerate(source.shape))
        super().__init__(tuple(shape), dtype, [source])
        self.name, self.samplings, self.cval = name, dict(sorted(samplings.items())), cval
        self._is_exact = dtype == source.dtype and all(s.only_copies for s in samplings.values())
        self._shrinking = [i for i, s in self.samplings.items() if s.merges or abs(s.scale) > 1]

    def describe(self) -> str:
        return f"{self.name} to {self.shape}, along axes {tuple(self.samplings)}"

    def _cost(self, input_costs: Sequence[int]) -> int:
        return 4 * input_costs[0]

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return tuple(None if i in self.samplings else p for i, p in enumerate(input_grids[0]))

    def _input_region(self, region: Region) -> Region:
        return tuple(
            self.samplings[i].request(part) if i in self.samplings else part
            for i, part in enumerate(region)
        )

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return [(self.inputs[0], self._input_region(region))]

    def working_bytes(self, region: Region, run: Run) -> int:
        shape, itemsize = list(shape_of(self._input_region(region))), 8
        if self._is_exact:
            itemsize = item_bytes(self.dtype)
        sizes, tables, line = [0], 0, 1
        for axis in (*self._shrinking, *(i for i in self.samplings if i not in self._shrinking)):
            sampling, length = self.samplings[axis], len(region[axis])
            span, taps = sampling.span(region[axis]), sampling.taps
            taps = taps if sampling.coefficients is None else taps * len(sampling.coefficients)
            tables, line = tables + 40 * (length * taps + span), max(line, span)
            if axis in self._shrinking:
                shape[axis] = length
            elif sampling.kernel is not None or sampling.border.mode == "constant":
                shape[axis] = span - 2 * sampling.radius
            else:
                continue
            sizes.append(math.prod(shape))
        widest = max(
            max(sizes), math.prod(shape_of(region)), math.prod(shape_of(self._input_region(region)))
        )
        tile = max(min(run.tile_size, ENLARGED_TILE_SIZE, 4 * widest), line)
        return itemsize * (max(map(sum, itertools.pairwise([0, *sizes]))) + 4 * tile) + tables

    def runs_on(self, device: Device) -> bool:
        if not self.samplings:
            return False
        if self._is_exact:
            return copying.can_copy(self.dtype)
        # A mask must not depend on rounding errors.
        is_safe = device.has_float64 or self.dtype != bool
        return is_safe and all(device.can_compute_with(n.dtype) for n in (self, *self.inputs))

    def device_bytes(self, region: Region) -> int:
        shape = list(shape_of(self._input_region(region)))
        total = 0
        itemsize = self.dtype.itemsize if self._is_exact else _FLOAT.itemsize
        rest = [axis for axis in self.samplings if axis not in self._shrinking]
        for axis in (*self._shrinking, *rest):
            sampling, length = self.samplings[axis], len(region[axis])
            span = sampling.span(region[axis])
            taps = sampling.taps if sampling.coefficients is None else shape[axis]
            total += 12 * length * taps + 4 * span
            is_extended = sampling.kernel is not None or sampling.border.mode == "constant"
            if is_extended and not sampling.merges:
                shape[axis] = span - 2 * sampling.radius
                total += math.prod(shape) * itemsize
            if axis in self._shrinking:
                shape[axis] = length
                total += math.prod(shape) * itemsize
        for axis in reversed(rest):
            shape[axis] = len(region[axis])
            total += math.prod(shape) * (self.dtype.itemsize if axis == rest[0] else itemsize)
        return total

    def _passes(
        self, region: Region
    ) -> tuple[list[tuple[int, Steps]], dict[int, Table], dict[int, Any]]:
        """What shrinks or filters, what then enlarges, and which positions lie outside."""
        steps = {axis: sampling.steps(region[axis]) for axis, sampling in self.samplings.items()}
        passes = [(axis, steps[axis]) for axis in self._shrinking]
        rest = [(axis, own) for axis, own in steps.items() if axis not in self._shrinking]
        # The last axis is the slowest to filter, so it waits until the other halos are gone.
        passes += [(i, own._replace(table=None)) for i, own in rest if own.extension is not None]
        tables = {axis: own.table for axis, own in reversed(rest) if own.table is not None}
        outside = {axis: own.outside for axis, own in steps.items() if own.outside is not None}
        return passes, tables, outside

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        passes, tables, outside = self._passes(region)
        self._fill_here(inputs[0], passes, tables, out, run)
        for axis, positions in outside.items():
            np.moveaxis(out, axis, 0)[positions] = constant_in(self.cval, self.dtype)
        return out

    def _fill_here(
        self,
        block: Values,
        passes: list[tuple[int, Steps]],
        tables: dict[int, Table],
        out: Values,
        run: Run,
    ) -> None:
        terms = sum(sampling.width for sampling in self.samplings.values())
        compiles = jit.is_worth_starting(run.size * terms * _WORK_PER_TERM)
        work = Work(self._is_exact, self.cval, compiles, run)
        for number, (axis, some) in enumerate(passes, 1):
            is_last = number == len(passes) and not tables
            block = work.along(block, axis, some, out if is_last else None)
        if block is not out:
            work.enlarge(block, tables, out)

    def fill_on(
        self, session: Session, region: Region, inputs: Sequence[DeviceArray], run: Run
    ) -> DeviceArray:
        (block,), (passes, tables, outside) = inputs, self._passes(region)
        passes += [(axis, Steps(None, None, table, None)) for axis, table in tables.items()]
        work, result = session.real, self.dtype
        with np.errstate(over="ignore"):
            constant = constant_in(self.cval, result if self._is_exact else work)
        if self._is_exact:
            work = result = copying.bits_of(result)
            block, constant = block.view(work), constant.view(work)
        lines = []
        for axis, (extension, kernel, table, _) in passes:
            if kernel is not None and extension is not None:
                half = kernel[len(kernel) // 2 :]
                lines.append(Line("FILTER", axis, extension, len(kernel), work, half))
                extension = None
            if table is not None:
                rows = table.rows if extension is None else extension[table.rows]
                operation, weights = ("COPY", ()) if self._is_exact else ("TABLE", table.weights)
                lines.append(Line(operation, axis, rows, rows.shape[1], work, weights))
            elif extension is not None:
                lines.append(Line("COPY", axis, extension, 1, work))
        lines[-1] = lines[-1]._replace(result=result, rounds=True)
        values = run_passes(session, lines, block, constant).view(self.dtype)
        for axis, positions in outside.items():
            is_outside = np.zeros(values.shape[axis], bool)
            is_outside[positions] = True
            ends = np.flatnonzero(np.diff(is_outside, prepend=False, append=False)).tolist()
            box = [slice(None)] * len(region)
            for start, stop in zip(ends[::2], ends[1::2]):
                box[axis] = slice(start, stop)
                copying.fill(session, values[tuple(box)], constant_in(self.cval, self.dtype))
        return values
