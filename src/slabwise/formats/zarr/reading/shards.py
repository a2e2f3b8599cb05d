"""Where a shard keeps its chunks."""

from __future__ import annotations

import math
from dataclasses import dataclass
from functools import cached_property
from typing import Any

from numpy.typing import NDArray

from slabwise.geometry.regions import Shape
from slabwise.storage.compressors import CHECKSUM_BYTES, decode
from slabwise.storage.files import Bytes, Damaged

ABSENT = 2**64 - 1
"""In a shard's index, the offset and the length of a chunk that is not stored."""


@dataclass(frozen=True)
class Sharding:
    """The layout of an array's shards: their shape, their chunks, and where their index is."""

    shape: Shape
    chunks: Shape
    index_at_start: bool
    index_has_checksum: bool

    @cached_property
    def counts(self) -> Shape:
        """How many chunks a shard has along each axis."""
        return tuple(shard // edge for shard, edge in zip(self.shape, self.chunks))

    @cached_property
    def index_bytes(self) -> int:
        size = 16 * math.prod(self.counts)
        return size + CHECKSUM_BYTES if self.index_has_checksum else size

    @cached_property
    def index_start(self) -> int:
        """Negative if it counts from the end."""
        return 0 if self.index_at_start else -self.index_bytes

    def parse_index(self, data: Bytes) -> NDArray[Any]:
        """Each chunk's offset and length."""
        if self.index_has_checksum:
            try:
                data = decode("crc32c", data, None)
            except Damaged:
                raise Damaged("the shard is truncated, or its index is corrupt") from None
        return data.view("<u8").reshape(*self.counts, 2)
