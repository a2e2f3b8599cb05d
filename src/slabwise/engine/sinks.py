"""Where the regions of a job go."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, Protocol

import numpy as np

from slabwise.geometry.regions import Region, box_of, crop, shape_of
from slabwise.graph.buffers import allocate
from slabwise.graph.node import Run, Values


class Sink(Protocol):
    """Used from several threads at once, on contiguous regions that do not overlap."""

    def place(self, region: Region) -> Values:
        """An array for the region's values to be put in."""

    def accept(self, region: Region, values: Values, run: Run) -> None:
        """Takes the array from `place`, filled."""


class IntoArray:
    def __init__(self, result: Values) -> None:
        self.result = result

    def place(self, region: Region) -> Values:
        return crop(self.result, box_of(region))

    def accept(self, region: Region, values: Values, run: Run) -> None:
        """The values are already where they belong."""


class Streamed:
    """Hands each region to a function, in a buffer that lives only that long."""

    def __init__(
        self, dtype: np.dtype[Any], receive: Callable[[Region, Values, Run], None]
    ) -> None:
        self._dtype, self._receive = dtype, receive

    def place(self, region: Region) -> Values:
        return allocate(shape_of(region), self._dtype)

    def accept(self, region: Region, values: Values, run: Run) -> None:
        self._receive(region, values, run)
