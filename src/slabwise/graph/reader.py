"""What a format must provide to be read."""

from __future__ import annotations

import contextlib
import functools
import math
import os
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.grids import Grid, largest_shape
from slabwise.geometry.indices import IntArray
from slabwise.geometry.regions import Box, Region, Shape
from slabwise.graph.cache import chunk_cache
from slabwise.kernels.cpu.chunks.placing import Placement
from slabwise.runtime.buffers import item_bytes

GENERATION = 2
"""The readers' version. Raise it when a fix changes the metadata or the values of any file.

The cache on disk then describes its entries anew, and checks their values against the source.
"""


class ChannelDisplay(NamedTuple):
    """How a file wants a channel to be shown."""

    colour: str | None = None
    """Six hexadecimal digits."""
    limits: tuple[float, float] | None = None
    is_visible: bool | None = None


class Reader(ABC):
    """Stored values on a grid of chunks.

    A reader is used from several threads at once. It holds paths and never open handles, so that
    it pickles and survives a fork. Values may come in any byte order and with any strides.
    """

    reads_parts = False
    """Whether a part of a chunk costs only its own bytes. Such chunks are not cached."""
    picks_values = False
    """Whether it has `fill`, since making a value costs more than reading its bytes."""
    part_order: Shape | None = None
    """If parts are read as runs of a file: its axes, slowest first. Short runs cost more."""
    paths: tuple[str, ...] = ()
    """The real paths of the files and folders that are read, which no save may replace."""
    stream_order: Shape | None = None
    """If chunks can only be decoded one after another: the axes in that order, slowest first."""
    bulk_order: Shape | None = None
    """If it has `read_many`: the order of the axes in memory, slowest first, in every chunk.

    The grid is then regular, and every chunk is contiguous, padded, and in native byte order.
    """
    notices_changes = False
    """Whether reading raises after a change, so that `has_changed` need not be asked."""
    concurrency = 1
    """How many reads one worker should have under way at once, because they mostly wait."""
    format = ""
    """For people: the format's name, and how it is compressed."""
    shards: Shape | None = None
    fill_value: Any = 0
    request: Any = None
    """What was asked of `open`, if the reader came from there."""
    channel_displays: tuple[ChannelDisplay, ...] = ()
    """One for each position on `channel_axis`, or one for all if that is None."""
    channel_axis: int | None = None
    is_counted = True
    """Whether `counters` counts its chunks. Those of a spill are not the user's."""
    has_fixed_layout = False
    """Whether the format alone says where each chunk lies, so that nothing was sorted or joined."""
    _replacements = 0

    def __init__(self, name: str, dtype: np.dtype[Any], grid: Grid) -> None:
        self.name = name
        self.dtype = native(dtype)
        self.grid = grid
        self.shape = tuple(partition.length for partition in grid)
        self.chunks = largest_shape(grid)
        self.renew_identity()

    def renew_identity(self) -> None:
        """Disowns whatever is cached. Each opening does, so none sees old chunks."""
        self.identity = os.urandom(16)

    @property
    def cache_name(self) -> Hashable:
        """What its chunks are cached under."""
        return self.identity

    @property
    def chunk_bytes(self) -> int:
        return math.prod(self.chunks) * item_bytes(self.dtype)

    @property
    def decoding_bytes(self) -> int:
        """The most that reading one chunk holds at once, the chunk included."""
        return 2 * self.chunk_bytes

    @abstractmethod
    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any] | None:
        """The values of one chunk, or None if it is all `fill_value`.

        An edge chunk may come padded. `part`, a box within the chunk, is given only to readers
        that declare `reads_parts`.
        """

    def fill(self, region: Region, out: NDArray[Any]) -> None:
        """Makes only the region's values, and none of those between them."""
        raise NotImplementedError

    def read_many(
        self,
        chunks: Sequence[Shape],
        as_array: IntArray,
        placement: Placement,
        kept: Sequence[NDArray[Any]],
        check: Callable[[], None],
    ) -> Collection[Shape]:
        """Places many chunks in compiled code, and also decodes the first ones into `kept`.

        It gives those that it leaves to `read`, such as absent and damaged ones. It calls `check`
        now and then, which may raise.
        """
        return chunks

    def cached(self, chunk: Shape, keep: bool, wait: bool = True) -> NDArray[Any] | None:
        """As `read`, by way of the chunk cache."""
        key, read = (self.cache_name, chunk), functools.partial(self.read, chunk)
        return chunk_cache.get(key, read, self.chunk_bytes, keep=keep, wait=wait)

    def chunk_before(self, chunk: Shape) -> Shape | None:
        """The first chunk of a stream that reading `chunk` would now decode and throw away."""
        return None

    def reading(self) -> contextlib.AbstractContextManager[object]:
        """Surrounds each pass, for a reader that keeps a file open meanwhile."""
        return contextlib.nullcontext()

    def usage(self) -> tuple[int, int] | None:
        """The number of files and their stored bytes, where that can be told."""
        return None

    def replacements(self) -> int:
        """How often the store has been found replaced, by whoever asked."""
        try:
            if self.has_changed():
                self._replacements += 1
        except OSError:
            # What was cached since the last call may come from what took the store's place.
            self.renew_identity()
            raise
        return self._replacements

    def has_changed(self) -> bool:
        """Whether the values were replaced since the last call; raises if they are unreadable."""
        return False


def native(dtype: np.dtype[Any]) -> np.dtype[Any]:
    return dtype if dtype.isnative else dtype.newbyteorder("=")
