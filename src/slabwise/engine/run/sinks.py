"""Where the regions of a pass go."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from slabwise.engine.plan.constraints import Constraints
from slabwise.geometry.regions import Region, box_of, crop
from slabwise.graph.node import Node, Run, Values


class Sink:
    """Used from several threads at once, on contiguous regions that do not overlap."""

    has_places = False
    zeros: Values | None = None
    """What the places are part of, if they hold zeros."""

    def place(self, region: Region) -> Values | None:
        """Where the region's values belong, if the sink `has_places`."""
        return None

    def accept(self, region: Region, values: Sequence[Values], run: Run) -> None:
        """Takes the region's values, one array per node, and must not change them."""


class Output(NamedTuple):
    """Nodes of one shape, and what receives them."""

    nodes: tuple[Node, ...]
    needs: Constraints
    sink: Sink


class IntoArray(Sink):
    has_places = True

    def __init__(self, zeros: Values) -> None:
        self._result = self.zeros = zeros

    def place(self, region: Region) -> Values:
        return crop(self._result, box_of(region))


class Streamed(Sink):
    def __init__(self, receive: Callable[[Region, Sequence[Values], Run], None]) -> None:
        self._receive = receive

    def accept(self, region: Region, values: Sequence[Values], run: Run) -> None:
        self._receive(region, values, run)


Digest = Callable[[Region, Sequence[Values], Run], Iterable[Any]]


class Digested(Sink):
    """Needs less than the values. On a cluster `digest` runs where they are, so it must pickle."""

    def __init__(self, digest: Digest, take: Callable[[Region, Any, Run], None]) -> None:
        self.digest, self.take = digest, take

    def accept(self, region: Region, values: Sequence[Values], run: Run) -> None:
        for part in self.digest(region, values, run):
            self.take(region, part, run)


Receivers = Sequence[tuple[Sink, int]]
"""Each sink, and how many of a plan's roots it takes, in their order."""
