"""What a format must provide to be written."""

from __future__ import annotations

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import Any

import numpy as np

from slabwise.geometry.grids import NaturalGrid
from slabwise.geometry.regions import Box, Shape
from slabwise.geometry.space import Meta
from slabwise.graph.node import Run, Values
from slabwise.graph.reader import Reader


@dataclass(frozen=True)
class SaveRequest:
    """An array, and the options of `Array.save` as the user gave them."""

    shape: Shape
    dtype: np.dtype[Any]
    meta: Meta
    source_grid: NaturalGrid
    overwrite: bool = False
    chunks: Any = None
    shards: Any = None
    access: str = "auto"
    compression: str | None = "auto"
    zarr_format: int | None = None


class Writer(ABC):
    """Takes an array in boxes of whole chunks, from several threads and in any order.

    The target is untouched until `commit`, which puts the complete array in its place.
    """

    path: str
    """The real path of what will be created or replaced."""
    chunks: Shape
    encoding_bytes: int
    """The most that one call of `write` holds beside its values."""

    @abstractmethod
    def describe(self) -> str:
        """The layout, for `explain`."""

    @abstractmethod
    def begin(self) -> None:
        """Checks that the target may be written, and prepares a place beside it."""

    @abstractmethod
    def write(self, box: Box, values: Values, run: Run) -> None: ...

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """Removes whatever is unfinished. Does nothing after `commit`."""

    @abstractmethod
    def reopen(self) -> tuple[Reader, Meta]: ...
