"""The node that interpolates its source at any places: turned, sheared, or given one by one.

It first continues a box of the source beyond the borders, and for higher orders applies the spline
prefilter, as a `Separable` node does. The kernel then finds every neighbour in that block.
"""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.geometry.grids import NaturalGrid
from slabwise.geometry.indices import Stride, is_contiguous
from slabwise.geometry.interpolation.folding import folding
from slabwise.geometry.interpolation.sampling import Sampling, interpolation
from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.regions import (
    Box,
    Region,
    Shape,
    box_shape,
    crop,
    even_edge,
    places_in,
    select,
    shape_of,
    size_of,
    slab_shape,
    tiles,
)
from slabwise.graph.node import Node, Run, Values, natural_grid
from slabwise.graph.nodes.sources import blank
from slabwise.image.transform.places import Affine, Piece, Places, pieces_of, touched_boxes
from slabwise.image.transform.separable import Separable
from slabwise.image.transform.separable_tiles import constant_in
from slabwise.kernels.cpu.interpolation import lines, sampling
from slabwise.kernels.cpu.lanes import QUAD
from slabwise.kernels.cpu.strides import aligned_empty
from slabwise.kernels.devices import copying
from slabwise.kernels.devices import sampling as device_sampling
from slabwise.kernels.devices.device import Device
from slabwise.kernels.devices.session import DeviceArray, Session
from slabwise.runtime.buffers import allocate

MAX_NEIGHBOURS = 6**5
_MOST_CUTS, _PLANNED_CUTS = 6, 2
_TILE_SIZE = 2**18
_ROW = 128
_SLAB_SIZE, _THINNEST_SLAB = 2**19, 24
_FRAMES_AT_ONCE = 16
_SHORTEST_RUN = 16
_FLOAT = np.dtype(np.float64)


class Spline(NamedTuple):
    """How to interpolate, in SciPy's terms."""

    order: int
    mode: str
    cval: Any
    prefilter: bool = True
    tolerance: float = 0
    """In mode "constant", a point that is outside by no more than this counts as inside."""

    def sampling(
        self, size: int, length: int, mapping: tuple[float, ...], dtype: np.dtype[Any]
    ) -> Sampling:
        """How to sample an axis of `size` voxels at `length` points, for a result of `dtype`.

        `mapping` is `(scale, before, after)`: point `i` lies at `(i + before) * scale + after`.
        """
        own = interpolation(
            size, length, mapping, self.order, self.mode, prefilter=self.prefilter, dtype=dtype
        )
        return replace(own, tolerance=self.tolerance)


class Sampled(Node):
    """Interpolates `source` along some of its axes, which the result replaces by `axes`.

    Its other axes are frames, which the result has too, in their order. If the coordinates are
    arrays, those are its further inputs, and have only the lengths of `axes`.
    """

    has_own_halo = True

    def __init__(
        self,
        name: str,
        inputs: Sequence[Node],
        source_axes: Shape,
        places: Places,
        shape: Shape,
        axes: Shape,
        spline: Spline,
        dtype: np.dtype[Any],
    ) -> None:
        super().__init__(shape, dtype, inputs)
        (source, *_), (order, mode, cval, _, tolerance) = inputs, spline
        if (count := (order + 1) ** len(source_axes)) > MAX_NEIGHBOURS:
            raise ValueError(
                f"order {order} along {len(source_axes)} axes needs {count:,} neighbours, and the "
                f"limit is {MAX_NEIGHBOURS:,}; lower the order"
            )
        self.name, self._places, self._order, self._cval = name, places, order, cval
        self._axes, self._source_axes = axes, source_axes
        self._frames = tuple(i for i in range(len(shape)) if i not in axes)
        self._source_frames = tuple(i for i in range(len(source.shape)) if i not in source_axes)
        self._is_exact = order == 0 and dtype == source.dtype
        samplings, foldings = {}, []
        for axis in source_axes:
            size = source.shape[axis]
            own = spline.sampling(size, size, (1, 0, 0), dtype)
            samplings[axis] = replace(own, order=0, mode="")
            foldings.append(folding(size, order, mode, own.border.padding, tolerance))
        self._foldings, self._halo = tuple(foldings), max(s.reach for s in samplings.values())
        is_plain = order <= 1 and mode != "grid-constant" and source.dtype.char not in "?e"
        kept = source.dtype if self._is_exact or is_plain else _FLOAT
        self._continued = Separable(name, blank(source.shape, source.dtype), samplings, kept, cval)
        self._wraps = mode == "grid-wrap"
        self.effort = 2 + count // 4

    def describe(self) -> str:
        return f"{self.name} to {self.shape}, order {self._order}"

    def as_matrix(self) -> tuple[Floats, int]:
        """For an affine map: the homogeneous matrix along all axes, and the order."""
        assert isinstance(self._places, Affine)
        matrix = np.eye(len(self.shape) + 1)
        matrix[np.ix_(self._source_axes, [*self._axes, -1])] = self._places.matrix
        return matrix, self._order

    def _cost(self, input_costs: Sequence[int]) -> int:
        return 4 * input_costs[0]

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        frames = dict(zip(self._frames, (input_grids[0][i] for i in self._source_frames)))
        given = dict(zip(self._axes, input_grids[1])) if len(input_grids) > 1 else {}
        return tuple((frames | given).get(axis) for axis in range(len(self.shape)))

    def _pieces(
        self, region: Region, cuts: int = _MOST_CUTS
    ) -> Iterator[tuple[Piece, Region | None]]:
        """Yields the region's pieces, each with the box of the source that it needs, or None.

        The box has all axes of the source, and may reach beyond its borders.
        """
        own = tuple(region[axis] for axis in self._axes)
        frames = dict(zip(self._source_frames, (region[axis] for axis in self._frames)))
        for piece in pieces_of(self._places, self._foldings, self._order, self._halo, own, cuts):
            if piece.needed is None:
                yield piece, None
                continue
            parts = frames | dict(zip(self._source_axes, piece.needed))
            if self._order == 1:
                for axis, own_sampling in self._continued.samplings.items():
                    # The last voxel's next neighbour is the one before it, and has no weight.
                    part, border = parts[axis], own_sampling.border
                    if border.mode == "mirror" and part.last == border.length > 1:
                        parts[axis] = Stride(min(part.first, part.last - 2), part.last)
            yield piece, tuple(parts[axis] for axis in sorted(parts))

    def _reads(self, piece: Piece, needed: Region) -> tuple[Region, list[Region]]:
        """The source's region from which `needed` is made, and the parts of it that are read."""
        ((_, region),), source = self._continued.requests(needed), self.inputs[0]
        if source.has_halo or not any(grid := natural_grid([source])):
            return region, [region]
        axes, sizes = self._source_axes, [[source.shape[i]] for i in self._source_axes]
        firsts, lasts = piece.firsts - self._halo, piece.lasts + self._halo
        if (firsts < 0).any() or (lasts >= sizes).any():
            if self._wraps:
                return region, [region]
            # What lies beyond an end is folded back no further than it sticks out.
            firsts, lasts = (
                np.minimum(firsts, np.multiply(sizes, 2) - 2 - lasts),
                np.maximum(lasts, -firsts),
            )
        if not all(is_contiguous(region[axis]) for axis in axes):
            return region, [region]
        return region, touched_boxes(grid, region, axes, firsts, lasts)

    def _of_inputs(self, region: Region, parts: Iterable[Region]) -> list[tuple[Node, Region]]:
        (source, *coordinates), own = self.inputs, tuple(region[axis] for axis in self._axes)
        return [(node, own) for node in coordinates] + [(source, part) for part in parts]

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        reads = (self._reads(piece, box)[1] for piece, box in self._pieces(region) if box)
        return self._of_inputs(region, itertools.chain.from_iterable(reads))

    def _rough_reads(self, region: Region) -> list[Region]:
        boxes = (box for _, box in self._pieces(region, _PLANNED_CUTS) if box)
        return [self._continued.requests(box)[0][1] for box in boxes]

    def bounds(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return self._of_inputs(region, self._rough_reads(region))

    def worked_region(self, region: Region) -> Region:
        """A stand-in for costing, in which a prefiltered voxel counts as much as a sampled one."""
        filtered = sum(map(size_of, self._rough_reads(region))) if self._halo else 0
        return (Stride(0, size_of(region) + filtered),)

    def working_bytes(self, region: Region, run: Run) -> int:
        most, continued = 0, self._continued
        for piece, box in self._pieces(region):
            if box:
                whole, parts = self._reads(piece, box)
                size = self.inputs[0].result_bytes(whole) if parts != [whole] else 0
                if not self._is_as_read(box, whole):
                    # A slab that wraps around picks its input by a list, which makes a copy.
                    size += self.inputs[0].result_bytes(whole) if self._wraps else 0
                    slab = max(self._slabs(piece, box), key=size_of)
                    size += continued.result_bytes(box) + continued.working_bytes(slab, run)
                most = max(most, size)
        tile = min(size_of(region), _TILE_SIZE, 4 * run.tile_size) * 8 * (len(self.inputs) + 3)
        return most + tile + sampling.working_bytes(self._order, len(self._source_axes))

    def _is_as_read(self, box: Region, read: Region) -> bool:
        """Whether the kernel can take the source's own values."""
        return box == read and self._order <= 1 and self._continued.dtype == self.inputs[0].dtype

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        given, read = inputs[: len(self.inputs) - 1], iter(inputs[len(self.inputs) - 1 :])
        arranged = out.transpose(*self._frames, *self._axes)
        for piece, box in self._pieces(region):
            if box is None:
                place = crop(arranged, (*[slice(None)] * len(self._frames), *piece.box))
                place[...] = constant_in(self._cval, self.dtype)
                continue
            block = self._block(piece, box, read, run)
            self._sample(region, piece.box, box, block, given, out, run)
            del block
        return out

    def _block(self, piece: Piece, box: Region, read: Iterator[Values], run: Run) -> Values:
        """The values of `box` for the kernel: continued beyond the borders, and prefiltered."""
        whole, parts = self._reads(piece, box)
        if parts == [whole]:
            values = next(read)
        else:
            values = allocate(shape_of(whole), self.inputs[0].dtype)
            values[...] = 0
            for part in parts:
                values[tuple(places_in(whole, part))] = next(read)
        if self._is_as_read(box, whole):
            return values
        room = aligned_empty((size_of(box) + QUAD,), self._continued.dtype)
        block = room[:-QUAD].reshape(shape_of(box))
        for slab in self._slabs(piece, box):
            given = select(values, places_in(whole, self._continued.requests(slab)[0][1]))
            place = select(block, places_in(box, slab))
            self._continued.fill(slab, [given], place, run)
        return block

    def _slabs(self, piece: Piece, box: Region) -> list[Region]:
        """Cuts the used parts of a box into slabs, which are prefiltered one at a time."""
        first, *others = self._source_axes
        part, slabs = box[first], []
        edge = even_edge(len(part), max(_SLAB_SIZE * len(part) // size_of(box), _THINNEST_SLAB))
        for at in range(0, len(part), edge):
            slab = list(box)
            slab[first] = own = part.part(at, min(at + edge, len(part)))
            if self._halo and not self._wraps:
                meets = (piece.firsts[0] <= own.last) & (piece.lasts[0] >= own.first)
                if not meets.any():
                    continue
                for axis, firsts, lasts in zip(others, piece.firsts[1:], piece.lasts[1:]):
                    slab[axis] = Stride(int(firsts[meets].min()), int(lasts[meets].max()) + 1)
            slabs.append(tuple(slab))
        return slabs

    @property
    def _has_quads(self) -> bool:
        """Whether the kernel adds up neighbours that are adjacent in memory side by side."""
        return self._order > 1 and len(self.inputs[0].shape) - 1 in self._source_axes[1:]

    def _folds(self, box: Region) -> Floats:
        corners = [box[axis].first for axis in self._source_axes]
        return np.column_stack([self._foldings, corners]).astype(float)

    def _constant(self) -> Values:
        constant = constant_in(self._cval, self.dtype if self._is_exact else _FLOAT)
        return constant.view(f"u{constant.itemsize}") if self._is_exact else constant

    def runs_on(self, device: Device) -> bool:
        """A device samples only at affine places, and needs float64 to compute them."""
        is_possible = isinstance(self._places, Affine) and device.has_float64
        is_stored = self._is_exact or device.can_hold(self.dtype)
        return is_possible and is_stored and self._continued.runs_on(device)

    def device_bytes(self, region: Region) -> int:
        most, continued = 0, self._continued
        for piece, box in self._pieces(region):
            if box:
                whole, parts = self._reads(piece, box)
                size = self.inputs[0].result_bytes(whole) if parts != [whole] else 0
                size += 0 if self._is_as_read(box, whole) else continued.device_bytes(box)
                most = max(most, size)
        return most + self.result_bytes(region) + 16 * len(region) * sum(shape_of(region))

    def fill_on(
        self, session: Session, region: Region, inputs: Sequence[DeviceArray], run: Run
    ) -> DeviceArray:
        assert isinstance(self._places, Affine)
        out, read = session.empty(shape_of(region), self.dtype), iter(inputs)
        for piece, box in self._pieces(region):
            run.check()
            parts = dict(zip(self._axes, piece.box))
            place = out[tuple(parts.get(axis, slice(None)) for axis in range(len(region)))]
            if box is None:
                copying.fill(session, place, constant_in(self._cval, self.dtype))
                continue
            block = self._block_on(session, piece, box, read, run)
            positions = {axis: region[axis].to_array()[part] for axis, part in parts.items()}
            points = device_sampling.Points(
                self._places.matrix, positions, self._source_axes, self._folds(box)
            )
            device_sampling.sample(
                session, block, points, self._order, self._constant(), self._has_quads, place
            )
            del block
        return out

    def _block_on(
        self, session: Session, piece: Piece, box: Region, read: Iterator[DeviceArray], run: Run
    ) -> DeviceArray:
        whole, parts = self._reads(piece, box)
        if parts == [whole]:
            values = next(read)
        else:
            values = session.empty(shape_of(whole), self.inputs[0].dtype)
            copying.fill(session, values, 0)
            for part in parts:
                place: Any = tuple(places_in(whole, part))
                copying.assign(session, values[place], next(read))
        if self._is_as_read(box, whole):
            return values
        return self._continued.fill_on(session, box, [values], run)

    def _sample(
        self,
        region: Region,
        part: Box,
        box: Region,
        block: Values,
        given: Sequence[Values],
        out: Values,
        run: Run,
    ) -> None:
        """Fills a `part` of the region in tiles, whose neighbours stay in the processor's cache."""
        ends_in_frames = block.ndim - 1 in self._source_frames and out.ndim - 1 in self._frames
        is_dense = block.strides[-1] == block.itemsize
        has_run = ends_in_frames and is_dense and out.shape[-1] >= _SHORTEST_RUN
        # The axes of frames go first, but a long, contiguous last one stays last, as a run.
        lead = len(self._frames) - 1 if has_run else len(self._frames)
        block = block.transpose(
            *self._source_frames[:lead], *self._source_axes, *self._source_frames[lead:]
        )
        out = out.transpose(*self._frames[:lead], *self._axes, *self._frames[lead:])
        way = "runs" if has_run else "quads" if self._has_quads else "gather"
        sampler = sampling.Sampler(block, self._folds(box), self._order, self._constant(), way)
        is_stored = self._is_exact or out.dtype.char in sampling.STORED_TYPES
        frames = out.shape[:lead] + (out.shape[-1:] if has_run else ())
        size = min(_TILE_SIZE, 4 * run.tile_size)
        group = slab_shape(frames[:lead], _FRAMES_AT_ONCE)
        group += tuple(even_edge(n, size // _ROW) for n in frames[lead:])
        edges = _tile_shape(box_shape(part), size // math.prod(group))
        own = tuple(region[axis] for axis in self._axes)
        for tile in tiles(box_shape(part), edges):
            tile = tuple(slice(p.start + t.start, p.start + t.stop) for p, t in zip(part, tile))
            rows = self._places.rows(own, tile, given)
            for some in tiles(frames, group):
                run.check()
                place = crop(out, (*some[:lead], *tile, *some[lead:]))
                if is_stored and place.strides[-1] == place.itemsize:
                    sampler.sample(rows, some, place)
                    continue
                staged = allocate(place.shape, place.dtype if is_stored else _FLOAT)
                sampler.sample(rows, some, staged)
                if is_stored:
                    place[...] = staged
                else:
                    lines.store(staged, place)


def _tile_shape(shape: Shape, size: int) -> Shape:
    """Short rows, and otherwise as near to a cube of `size` voxels as can be."""
    edges = [1] * (len(shape) - 1) + [min(shape[-1], _ROW)]
    rest = sorted(range(len(shape) - 1), key=shape.__getitem__)
    for done, axis in enumerate(rest):
        room = size // math.prod(edges)
        edges[axis] = even_edge(shape[axis], int(room ** (1 / (len(rest) - done))))
    return tuple(edges)
