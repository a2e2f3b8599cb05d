"""Resampling onto a grid that is rotated or sheared against the source's.

A `Separable` node first extends the source beyond its borders, and for higher orders applies the
spline prefilter. The kernel here therefore needs no border modes: it only clamps coordinates.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.geometry.grids import NaturalGrid
from slabwise.geometry.indices import Stride
from slabwise.geometry.regions import Region, Shape, crop, even_edge, shape_of, size_of, tiles
from slabwise.geometry.sampling import EDGE_TOLERANCE, interpolation
from slabwise.geometry.splines import Floats, spline_polynomials
from slabwise.graph.node import Node, Run, Values
from slabwise.image.transform.separable import Separable
from slabwise.image.transform.separable_tiles import constant_in
from slabwise.kernels.cpu import lines, oblique
from slabwise.runtime.buffers import allocate, contiguous

_TILE_SIZE = 2**15
_LINEAR_TILE_SIZE = 2**18
_ROW = 256
_FLOAT = np.dtype(np.float64)


def _bounds(matrix: Floats, limits: Floats, ends: Sequence[tuple[int, int]], order: int) -> Region:
    """The region of the source that a box of the result needs.

    `ends` holds the box's first and last position along each axis.
    """
    corners = np.array([(*corner, 1) for corner in itertools.product(*ends)], float) @ matrix.T
    corners = np.clip(corners, limits[:, 0], limits[:, 1]) + 0.5 * (1 - order % 2)
    # The kernel adds in another order, and so may round to the other side of a whole number.
    lows = np.floor(corners.min(axis=0) - EDGE_TOLERANCE).astype(int) - order // 2
    highs = np.floor(corners.max(axis=0) + EDGE_TOLERANCE).astype(int) - order // 2 + order + 1
    return tuple(map(Stride, lows.tolist(), highs.tolist()))


class Oblique(Node):
    """Samples `source` on a rotated or sheared grid, along its last three axes.

    Voxel `v` of the result lies at `matrix @ (*v, 1)` in the source.
    """

    has_own_halo = True

    def __init__(
        self, source: Node, matrix: Floats, shape: Shape, order: int, mode: str, cval: float
    ) -> None:
        self._matrix, self._order, self._cval = np.ascontiguousarray(matrix), order, cval
        self.effort = 2 * (order + 1) ** 2
        lead, sizes = source.shape[:-3], source.shape[-3:]
        whole = [interpolation(n, n, (1, 0, 0), order, mode) for n in sizes]
        self._limits = np.array([_limits(n, s.border.padding, mode) for n, s in zip(sizes, whole)])
        box = _bounds(matrix, self._limits, [(0, n - 1) for n in shape], order)
        self._corner = np.array([part.first for part in box])
        samplings = {
            axis: replace(sampling, length=len(part), after=part.first, order=0, mode="")
            for axis, (sampling, part) in enumerate(zip(whole, box), len(lead))
        }
        is_plain = (
            order == 1 and mode != "grid-constant" and source.dtype.name not in ("bool", "float16")
        )
        dtype = source.dtype if order == 0 or is_plain else _FLOAT
        continued = Separable("continue", source, samplings, dtype, cval)
        super().__init__((*lead, *shape), source.dtype, [continued])

    def describe(self) -> str:
        return f"resample obliquely to {self.shape}, order {self._order}"

    def _cost(self, input_costs: Sequence[int]) -> int:
        return 4 * input_costs[0]

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return *input_grids[0][:-3], None, None, None

    def _box(self, region: Region) -> Region:
        ends = [(part.first, part.last) for part in region[-3:]]
        return _bounds(self._matrix, self._limits, ends, self._order)

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        box = (part.shifted(-int(start)) for part, start in zip(self._box(region), self._corner))
        return [(self.inputs[0], (*region[:-3], *box))]

    def working_bytes(self, region: Region, run: Run) -> int:
        return 48 * min(size_of(region), _TILE_SIZE, run.tile_size)

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        corner = np.array([part.first for part in self._box(region)])
        positions = [part.to_array().astype(float) for part in region[-3:]]
        polynomials, shape = spline_polynomials(self._order), out.shape[-3:]
        outside = constant_in(self._cval, self.dtype if self._order == 0 else _FLOAT)
        row = even_edge(shape[2], _ROW)
        size = _LINEAR_TILE_SIZE if self._order == 1 else min(_TILE_SIZE, run.tile_size)
        edge = math.isqrt(max(size // row, 1))
        blocks = {lead: contiguous(inputs[0][lead]) for lead in np.ndindex(out.shape[:-3])}
        for box in tiles(shape, (edge, edge, row)):
            run.check()
            grid = self._matrix, self._limits, [p[part] for p, part in zip(positions, box)]
            at = None if self._order == 1 else oblique.locate(*grid)
            for lead, block in blocks.items():
                place = crop(out[lead], box)
                if at is None:
                    oblique.sample_linearly(block, corner, *grid, float(outside), place)
                    continue
                values = oblique.sample(block, corner, at, outside, polynomials).reshape(
                    place.shape
                )
                if self._order:
                    lines.convert(values, place, True)
                else:
                    place[...] = values
        return out


def _limits(size: int, padding: int, mode: str) -> tuple[Any, ...]:
    """The range to clamp a coordinate to, and the range beyond which it is outside."""
    if mode not in ("constant", "grid-constant", "nearest"):
        return -np.inf, np.inf, -np.inf, np.inf
    reach = padding or (mode == "grid-constant")
    low, high = -float(reach), float(size - 1 + reach)
    slack = np.inf if mode == "nearest" else EDGE_TOLERANCE
    return low, high, low - slack, high + slack
