"""Arrays end to end. Stacking and padding are made of this and views."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from slabwise.geometry.grids import NaturalGrid, Partition, coarsest
from slabwise.geometry.regions import Region, shape_of
from slabwise.graph.node import Node, Run, Values, deliver
from slabwise.runtime.buffers import allocate


class Concatenate(Node):
    """Pieces of one dtype, none of them empty along `axis`. Only the touched ones are asked."""

    def __init__(self, pieces: Sequence[Node], axis: int) -> None:
        self.axis = axis
        self.seams = Partition.joined([Partition(piece.shape[axis]) for piece in pieces])
        shape = list(pieces[0].shape)
        shape[axis] = self.seams.length
        super().__init__(tuple(shape), pieces[0].dtype, pieces)

    def describe(self) -> str:
        return f"concatenate {len(self.inputs)} arrays along axis {self.axis}"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        grid = list(coarsest(input_grids))
        along = [input_grid[self.axis] for input_grid in input_grids]
        if any(p is not None for p in along):
            grid[self.axis] = Partition.joined(
                [p or Partition(piece.shape[self.axis]) for p, piece in zip(along, self.inputs)]
            )
        return tuple(grid)

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        before, after = region[: self.axis], region[self.axis + 1 :]
        return [
            (self.inputs[piece], (*before, within, *after))
            for piece, _, within in self.seams.split(region[self.axis])
        ]

    def destinations(self, region: Region, out: Values) -> Sequence[Values]:
        return list(self._places(region, out))

    def _places(self, region: Region, out: Values) -> Iterator[Values]:
        for _, stretch, _ in self.seams.split(region[self.axis]):
            yield out[(*(slice(None),) * self.axis, stretch)]

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if len(inputs) == 1:
            return deliver(inputs[0], out)
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        for place, values in zip(self._places(region, out), inputs):
            place[...] = values
        return out


def concatenate(pieces: Sequence[Node], axis: int) -> Node:
    filled = [piece for piece in pieces if piece.shape[axis]] or pieces[:1]
    return filled[0] if len(filled) == 1 else Concatenate(filled, axis)
