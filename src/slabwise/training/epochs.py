"""A dataset's epoch and seed, from which all its random numbers follow."""

from __future__ import annotations

import numpy as np

from slabwise.training.counts import SharedCounts


class Epochs:
    """The epoch that a dataset and all its loaders share."""

    def __init__(self, seed: int | None) -> None:
        self.seed = seed
        # It is in shared memory, so that the persistent workers of any loader see it change.
        self._current = SharedCounts(1)
        self.has_begun = False
        """Whether a loader has begun the current epoch, so that its next pass is a new one."""
        self.any_has_begun = False

    @property
    def current(self) -> int:
        return int(self._current.values[0])

    def set(self, epoch: int) -> None:
        self._current.values[0], self.has_begun = epoch, False

    def generator(self, *keys: int) -> np.random.Generator:
        """Random numbers that depend only on the seed and `keys`, or new ones without a seed."""
        if self.seed is None:
            return np.random.default_rng()
        return np.random.default_rng(np.random.SeedSequence(self.seed, spawn_key=keys))
