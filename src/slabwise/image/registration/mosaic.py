"""The node that blends tiles, and notices when their overlaps plainly disagree."""

from __future__ import annotations

import contextlib
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.geometry.grids import NaturalGrid, coarsest
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import (
    Box,
    Region,
    box_shape,
    crop,
    shape_of,
    size_of,
)
from slabwise.graph.node import Node, Run, Values
from slabwise.image.registration.layout import Tile, TileIndex
from slabwise.image.registration.overlaps import central, disagreement_message, do_agree
from slabwise.kernels.cpu.interpolation import blending, lines
from slabwise.kernels.cpu.interpolation.sampling import STORED_TYPES
from slabwise.kernels.devices import blending as device_blending
from slabwise.kernels.devices.copying import dense
from slabwise.kernels.devices.device import Device
from slabwise.kernels.devices.session import DeviceArray, Session
from slabwise.runtime.buffers import allocate, contiguous

_COMPARED_SIZE = 2**14
_MOST_COMPARED = 32

_Fetch = Callable[[Any, Box], Values]
"""Gives a box of an input in the host's memory."""


class _Part(NamedTuple):
    """What a region needs of one tile, and where in the region that lies."""

    number: int
    region: Region
    box: Box


class Mosaic(Node):
    """Blends tiles into one array, for `fuse`. No tile may have a negative start."""

    has_own_halo = True
    """Neighbouring regions share the chunks of tiles, whose grids are not in step."""
    effort = 2
    is_light = True

    def __init__(self, tiles: Sequence[Tile], blend: str, compares: bool) -> None:
        self._starts = np.array([tile.start for tile in tiles])
        stops, first = np.array([tile.stop for tile in tiles]), tiles[0].node
        self._lead = len(first.shape) - stops.shape[1]
        shape = (*first.shape[: self._lead], *stops.max(axis=0).tolist())
        super().__init__(shape, first.dtype, [tile.node for tile in tiles])
        self._index, self._blend, self._compares = TileIndex(self._starts, stops), blend, compares
        most = max(len(tile.faces) for tile in tiles)
        self._faces = np.array([np.resize(t.faces, (most, t.faces.shape[1])) for t in tiles])

    def describe(self) -> str:
        return f"fuse {len(self.inputs):,} tiles to {self.shape}, blending by {self._blend}"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        frames = coarsest([grid[: self._lead] for grid in input_grids])
        return *frames, *[None] * (len(self.shape) - self._lead)

    def _parts(self, region: Region) -> Iterator[_Part]:
        frames, space = region[: self._lead], region[self._lead :]
        everything = [slice(0, len(part)) for part in frames]
        for number in self._index.under([p.first for p in space], [p.last + 1 for p in space]):
            lengths, starts = self.inputs[number].shape[self._lead :], self._starts[number].tolist()
            box = [
                slice(part.count_below(start), part.count_below(start + n))
                for part, start, n in zip(space, starts, lengths)
            ]
            if all(own.stop > own.start for own in box):
                inside = (
                    p.part(b.start, b.stop).shifted(-at) for p, b, at in zip(space, box, starts)
                )
                yield _Part(number, (*frames, *inside), (*everything, *box))

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return [(self.inputs[part.number], part.region) for part in self._parts(region)]

    def working_bytes(self, region: Region, run: Run) -> int:
        """Tiles and results whose rows are not contiguous are copied."""
        copies = 3 * self.dtype.itemsize if self.dtype.char in STORED_TYPES else 48
        return size_of(region) * copies + 40 * len(region) * max(shape_of(region))

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        if not (parts := list(self._parts(region))):
            out[...] = 0
            return out
        if self._compares:
            self._compare(parts, inputs, crop, run.shared(self, _votes))
        faces = self._faces_of(parts)
        boxes, positions = [part.box for part in parts], [part.to_array() for part in region]

        def blended(blend: str, out: Values) -> Values:
            kind = blending.working_dtype(self.dtype, blend)
            given = self.dtype if self.dtype.char in STORED_TYPES or kind.kind != "f" else kind
            values = [own if _has_rows(own, given) else contiguous(own, given) for own in inputs]
            place = out if _has_rows(out, given) else allocate(out.shape, given)
            blending.blend_into(place, blend, kind, [*zip(values, boxes)], faces, positions)
            if given != self.dtype:
                lines.store(place, out)
            elif place is not out:
                out[...] = place
            return place

        means = blended(self._blend, out)
        if means.dtype != self.dtype and self.dtype.itemsize == 8 and np.abs(means).max() >= 2**53:
            # Where averaging has changed nothing, a large integer stays exact.
            blended("first", firsts := allocate(out.shape, self.dtype))
            np.copyto(out, firsts, where=firsts == means)
        return out

    def _faces_of(self, parts: list[_Part]) -> Values:
        numbers = [part.number for part in parts]
        faces = self._faces[numbers]
        # Positions count from the first tile's start, and here from the whole array's.
        faces[..., -2] -= (faces[..., :-2] * self._starts[numbers, None]).sum(axis=-1)
        return np.pad(faces, [(0, 0), (0, 0), (self._lead, 0)])

    def runs_on(self, device: Device) -> bool:
        return device.has_float64 and self.dtype.char in STORED_TYPES

    def device_bytes(self, region: Region) -> int:
        return size_of(region) * (16 + self.dtype.itemsize) + 8 * sum(shape_of(region))

    def fill_on(
        self, session: Session, region: Region, inputs: Sequence[DeviceArray], run: Run
    ) -> DeviceArray | None:
        def fetched(values: DeviceArray, box: Box) -> Values:
            return session.download(dense(session, values[box]))

        if not (parts := list(self._parts(region))):
            return None
        if self._compares:
            self._compare(parts, inputs, fetched, run.shared(self, _votes))
        tiles = [(values, part.box) for values, part in zip(inputs, parts)]
        positions = [part.to_array() for part in region]
        return device_blending.blended(
            session, self._blend, tiles, self._faces_of(parts), positions
        )

    def _compare(
        self, parts: list[_Part], inputs: Sequence[Any], fetch: _Fetch, votes: list[bool | None]
    ) -> None:
        """Looks at the middle of a few overlaps, in the first frame, as they pass by."""
        for pair in itertools.islice(itertools.combinations(zip(parts, inputs), 2), _MOST_COMPARED):
            boxes = zip(*(part.box[self._lead :] for part, _ in pair))
            both = tuple(slice(max(a.start, b.start), min(a.stop, b.stop)) for a, b in boxes)
            if len(votes) < _MOST_COMPARED and min(box_shape(both)) > 0:
                both = central(both, _COMPARED_SIZE)
                (a, in_a), (b, in_b) = (self._seen(*own, both, fetch) for own in pair)
                votes.append(do_agree(a, b, in_a & in_b))

    def _seen(self, part: _Part, values: Any, box: Box, fetch: _Fetch) -> tuple[Values, Values]:
        """A tile's first frame within a box of the region, and which voxels were acquired."""
        lead = self._lead
        own = tuple(
            slice(b.start - p.start, b.stop - p.start) for b, p in zip(box, part.box[lead:])
        )
        tile = Tile(self.inputs[part.number], self._starts[part.number], self._faces[part.number])
        region = tuple(p.part(b.start, b.stop) for p, b in zip(part.region[lead:], own))
        first_frame = fetch(values, (*[slice(0, 1)] * lead, *own))[(0,) * lead]
        return first_frame.astype(float), tile.covers(region)


def _has_rows(values: Values, dtype: np.dtype[np.generic]) -> bool:
    return values.dtype == dtype and values.strides[-1] == values.itemsize


@contextlib.contextmanager
def _votes() -> Iterator[list[bool | None]]:
    """Whether each compared overlap agrees, or None if it has no content."""
    votes: list[bool | None] = []
    yield votes
    if votes.count(False) > votes.count(True):
        warn(
            f"{disagreement_message()}. If the stage is only a few voxels off, give "
            f"{spelled('register')}"
        )
