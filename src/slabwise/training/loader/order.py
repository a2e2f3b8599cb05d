"""The order of an epoch's patches, for one rank.

A full shuffle makes a cache that is smaller than the data fetch each subject again and again. With
a *window*, the subjects are shuffled, and each one's patches are scattered only among those of its
next `window` neighbours.
"""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from slabwise.geometry.indices import IntArray

FIRST_WINDOW = 64
"""In the first epoch, so that fetching is spread over all of it."""
MOST_PREFETCHED = 8


class Ticket(int):
    """An index that brings a worker what it cannot learn from its own copy of the dataset."""

    epoch = 0
    coming: tuple[int, ...] = ()
    """The subjects to fetch in the background."""
    fetchers = 1
    """On how many threads."""
    threads = 0
    """If not 0, the batch is to be filled in place, on so many threads."""


class Share(NamedTuple):
    """The part of an epoch that belongs to one of the ranks of distributed training."""

    rank: int
    ranks: int
    drops_rest: bool
    """Whether to even out the shares by dropping patches, rather than by repeating some."""

    def length(self, total: int) -> int:
        return total // self.ranks if self.drops_rest else -(-total // self.ranks)

    def of(self, order: IntArray) -> IntArray:
        length = self.length(len(order))
        return np.resize(order, length * self.ranks)[self.rank * length : (self.rank + 1) * length]


def window_for(room: int) -> int:
    """The widest window that keeps its subjects in a cache of `room` subjects until they are done.

    Between two uses of a subject, up to two windows of others are used and one is prefetched.
    It is a power of two, so that a slight change in the free room seldom changes the order.
    """
    return 1 << (max((room + 1) // 3, 1).bit_length() - 1)


def shuffled(
    subjects: int,
    per_subject: int,
    window: int | None,
    share: Share,
    common: np.random.Generator,
    own: np.random.Generator,
) -> IntArray:
    """`common` draws the same on all ranks. It alone decides who gets which patch."""
    firsts = common.permutation(subjects) * per_subject
    mine = share.of(np.add.outer(firsts, np.arange(per_subject)).ravel())
    if window is None or window >= subjects:
        return own.permutation(mine)
    places = own.permutation(subjects)[mine // per_subject]
    dense = np.unique(places, return_inverse=True)[1]
    return mine[np.argsort(dense + window * own.random(len(mine)))]


def prefetches(order: IntArray, per_subject: int, depth: int) -> dict[int, tuple[int, ...]]:
    """The subjects to request at each position in `order`, so that the next `depth` are ready."""
    subjects, starts = np.unique(order // per_subject, return_index=True)
    turns = subjects[np.argsort(starts)].tolist()
    return {
        start: tuple(turns[turn + depth if turn else 1 : turn + depth + 1])
        for turn, start in enumerate(np.sort(starts).tolist())
    }
