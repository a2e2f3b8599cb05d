"""Where the regions of a pass go."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import NamedTuple

from slabwise.engine.needs import Needs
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
    needs: Needs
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
