"""Which positions a neighbourhood operation needs along one axis."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slabwise.geometry.indices import (
    Indices,
    IntArray,
    Stride,
    distinct,
    is_contiguous,
    listed,
    windows_from,
)

MAX_HALO = 2**20


class Reach(NamedTuple):
    """An output depends on the input up to `halo` positions away.

    A *block* is the outputs' neighbourhoods laid end to end. Where two of them do not touch, the
    join spoils only values in their halos, which nobody wants. The block ends where the axis does,
    so that folding at its end is folding at the array's; but if the axis `wraps`, it goes round.
    """

    length: int
    halo: int = 0
    wraps: bool = False

    def _block(self, outputs: Indices) -> Indices:
        """The block's positions. If the axis wraps, some may lie beyond its ends."""
        halo = self.halo
        if not halo:
            return outputs
        if self.wraps and is_contiguous(outputs) and len(outputs) == self.length:
            return outputs
        if isinstance(outputs, Stride) and outputs.step <= 2 * halo + 1:
            block: Indices = Stride(outputs.first - halo, outputs.last + halo + 1)
        else:
            block = listed(windows_from(outputs.to_array() - halo, 2 * halo + 1))
        return (
            block
            if self.wraps
            else block.part(block.count_below(0), block.count_below(self.length))
        )

    def block_length(self, outputs: Indices) -> int:
        return len(self._block(outputs))

    def request(self, outputs: Indices) -> Indices:
        block = self._block(outputs)
        if block.first >= 0 and block.last < self.length:
            return block
        return listed(distinct(np.sort(block.to_array() % self.length)))

    def arrangement(self, outputs: Indices) -> slice | IntArray:
        """The index that makes the block from the values read at `request(outputs)`."""
        block = self._block(outputs)
        if block.first >= 0 and block.last < self.length:
            return slice(None)
        return self.request(outputs).rank(block.to_array() % self.length)

    def places(self, outputs: Indices) -> Indices:
        """The positions of the outputs within their block."""
        block = self._block(outputs)
        if is_contiguous(block):
            return outputs.shifted(-block.first)
        return listed(block.rank(outputs.to_array())) if self.halo else Stride(0, len(outputs))
