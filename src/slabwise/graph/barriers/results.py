"""What a barrier's passes gave, and how that is kept from one job to the next."""

from __future__ import annotations

import os
from collections.abc import Hashable, Sequence
from typing import Any, NamedTuple

from slabwise.geometry.grids import NaturalGrid, Partition
from slabwise.geometry.indices import Indices, Stride, is_contiguous
from slabwise.geometry.masks import mapped
from slabwise.geometry.regions import Region, Shape, holds
from slabwise.graph.cache import chunk_cache
from slabwise.graph.node import Node, Run, Values, deliver
from slabwise.graph.reader import Reader

_KEPT_BYTES = 2**20
_ENTRY_BYTES = 512
LARGE_RESULTS_KEPT = 32


class Result(NamedTuple):
    """A barrier's replacement for one scope, and the memory that it holds."""

    scope: Region
    node: Node
    held_bytes: int = 0
    is_pinned: bool = False
    """True if it stays with the barrier whatever its size, as one in scratch space does."""

    def standing_for(self, barrier: Node) -> Node:
        is_whole = self.node.shape == barrier.shape
        return self.node if is_whole else Partly(self.node, barrier.shape, self.scope)


class Results:
    """What a barrier's passes gave in earlier jobs. It holds until a source is replaced.

    The newest few stay here. Others that lie in memory go to the chunk cache, which may drop them.
    """

    def __init__(self, readers: tuple[Reader, ...], are_lasting: bool) -> None:
        self.readers, self.are_lasting = readers, are_lasting
        self.repeats = 0
        """How many jobs have computed a result that could not be kept."""
        self.identity = os.urandom(16)
        self._kept: tuple[Hashable, dict[Region, Result]] = None, {}

    def __getstate__(self) -> dict[str, Any]:
        """Files in scratch space belong to this process, so a copy gets only plain arrays."""
        state, kept = self._kept
        plain = {key: r for key, r in kept.items() if r.node.values_in_memory() is not None}
        return self.__dict__ | {"_kept": (state, plain)}

    def state(self) -> Hashable:
        return tuple(reader.identity for reader in self.readers)

    def _current(self) -> dict[Region, Result]:
        state, kept = self._kept
        return kept if state == self.state() else {}

    def newest(self) -> Result | None:
        return next(reversed(self._current().values()), None)

    def find(self, scope: Region) -> Result | None:
        kept = self._current()
        newest = list(kept.values())[-LARGE_RESULTS_KEPT:]
        found = kept.get(scope) or next((r for r in newest if holds(r.scope, scope)), None)
        if found and found.is_pinned and found is not newest[-1]:
            self.keep(self.state(), found)
        return found or chunk_cache.peek((self.identity, self.state(), scope))

    def keep(self, state: Hashable, result: Result) -> None:
        """`state` is the one from before the passes. Other threads never see a half-made change."""
        old = self._kept[1] if self._kept[0] == state else {}
        kept, room_bytes = dict[Region, Result](), _KEPT_BYTES
        for each in (result, *reversed(old.values())):
            if each is not result and holds(result.scope, each.scope):
                continue
            weight = _KEPT_BYTES // LARGE_RESULTS_KEPT if each.is_pinned else each.held_bytes
            if max(weight, _ENTRY_BYTES) <= room_bytes:
                kept[each.scope], room_bytes = each, room_bytes - max(weight, _ENTRY_BYTES)
            elif not each.is_pinned:
                chunk_cache.put((self.identity, state, each.scope), each, each.held_bytes)
        self._kept = state, dict(reversed(kept.items()))


class Partly(Node):
    """Stands for a node of `shape`, of which only `region` is known, and will be asked for."""

    returns_view = True

    def __init__(self, known: Node, shape: Shape, region: Region) -> None:
        super().__init__(shape, known.dtype, [known])
        self._region = region

    def describe(self) -> str:
        return "the needed part of a barrier"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return tuple(
            None if partition is None else Partition(length, indices.pick(partition.cuts))
            for partition, indices, length in zip(input_grids[0], self._region, self.shape)
        )

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return [(self.inputs[0], tuple(map(_places, self._region, region)))]

    def destinations(self, region: Region, out: Values) -> Sequence[Values]:
        return [out]

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        return deliver(inputs[0], out)


def _places(known: Indices, wanted: Indices) -> Indices:
    if is_contiguous(known):
        return wanted.shifted(-known.first)
    first, last = known.count_below(wanted.first), known.count_below(wanted.last)
    return (
        Stride(first, last + 1) if last - first + 1 == len(wanted) else mapped(wanted, known.rank)
    )
