"""A `DataLoader` that counts epochs, shares them among ranks, and suits its order to the cache."""

from __future__ import annotations

import os
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

from slabwise.cache.core import Cache
from slabwise.geometry.indices import IntArray
from slabwise.runtime.options import setting
from slabwise.training.epochs import Epochs
from slabwise.training.fetching import Fetcher
from slabwise.training.loader import order, sharing
from slabwise.training.loader.batches import collate
from slabwise.training.loader.order import Share, Ticket

_COMMON_STREAM, _OWN_STREAM = 1, 2
_FETCHERS = 4
"""Over all workers. More at once only make the subject that is needed first arrive later."""


class Tickets:
    """The loader's sampler, which plans the order of each epoch and what to prefetch during it.

    PyTorch may iterate over a sampler twice in an epoch, so only `begin` moves on to the next.
    Of `patches`, which may be the user's subclass, it uses only the public members.
    """

    def __init__(
        self,
        patches: Any,
        epochs: Epochs,
        fetcher: Fetcher,
        per_subject: int,
        shuffles: bool,
        settings: dict[str, Any],
    ) -> None:
        self._patches, self._epochs, self._fetcher = patches, epochs, fetcher
        self._per_subject = per_subject
        self._shuffles, self._given = shuffles, settings.get("sampler")
        self._drops_rest = bool(settings.get("drop_last"))
        processes = max(settings.get("num_workers", 0), 1)
        self.threads = max(setting("workers") // processes, 1)
        """How many threads fill a batch in place, or 0 if the user collates the items."""
        self._fetchers = max(_FETCHERS // processes, 1)
        self._tickets: list[Ticket] | None = None

    def _share(self) -> Share:
        group = torch.distributed
        if group.is_available() and group.is_initialized():
            return Share(group.get_rank(), group.get_world_size(), self._drops_rest)
        return Share(0, 1, self._drops_rest)

    def __len__(self) -> int:
        if self._given is not None:
            return len(self._given)
        return self._share().length(len(self._patches))

    def __iter__(self) -> Iterator[Ticket]:
        if self._tickets is None:
            self._plan(self._patches.epoch, is_first=False)
        return iter(self._tickets or ())

    def set_epoch(self, epoch: int) -> None:
        """For training loops that were written for a `DistributedSampler`."""
        self._patches.set_epoch(epoch)

    def begin(self) -> None:
        epochs, is_first = self._epochs, not self._epochs.any_has_begun
        epoch = self._patches.epoch
        self._patches.set_epoch(epoch + 1 if epochs.has_begun else epoch)
        epochs.has_begun = epochs.any_has_begun = True
        self._plan(self._patches.epoch, is_first)

    def _plan(self, epoch: int, is_first: bool) -> None:
        room = self._room(self._epochs.any_has_begun and not is_first)
        window = None if room is None else order.window_for(room)
        indices = self._order(epoch, window)
        depth = order.MOST_PREFETCHED if window is None else min(window // 2, order.MOST_PREFETCHED)
        is_fetching = self._patches.cache and depth and (is_first or window)
        coming = order.prefetches(indices, self._per_subject, depth) if is_fetching else {}
        self._tickets = list(map(Ticket, indices.tolist()))
        for position, ticket in enumerate(self._tickets):
            ticket.epoch, ticket.threads = epoch, self.threads
            if position in coming:
                ticket.coming, ticket.fetchers = coming[position], self._fetchers

    def _order(self, epoch: int, window: int | None) -> IntArray:
        patches, share = self._patches, self._share()
        if self._given is not None:
            if hasattr(self._given, "set_epoch"):
                self._given.set_epoch(epoch)
            return np.array([int(index) for index in self._given], np.int64)
        if not self._shuffles:
            return share.of(np.arange(len(patches)))
        common = self._epochs.generator(_COMMON_STREAM, epoch)
        if self._epochs.seed is None and share.ranks > 1:
            # The ranks must agree without talking, since not all of them may make this loader.
            common = np.random.default_rng(epoch)
        own = self._epochs.generator(_OWN_STREAM, epoch, share.rank)
        if epoch == 0:
            window = min(window or order.FIRST_WINDOW, order.FIRST_WINDOW)
        subjects = len(patches) // self._per_subject
        return order.shuffled(subjects, self._per_subject, window, share, common, own)

    def _room(self, is_all_seen: bool) -> int | None:
        """How many subjects this rank's part of the cache holds, or None if it holds them all."""
        cache: Cache | None = self._patches.cache
        if not cache:
            return None
        subject_bytes = self._fetcher.largest_subject_bytes(is_all_seen)
        if subject_bytes * len(self._fetcher) <= cache.max_size:
            return None
        ranks = self._share().ranks
        sharing = min(int(os.environ.get("LOCAL_WORLD_SIZE") or ranks), ranks)
        return cache.max_size // (subject_bytes * sharing)


class Loader(torch.utils.data.DataLoader):  # type: ignore[misc]
    """What `Patches.loader` returns: a `DataLoader` that begins a new epoch at each pass."""

    @classmethod
    def of(
        cls, patches: Any, batch_size: int | None, tickets: Tickets, settings: dict[str, Any]
    ) -> Loader:
        if settings.get("batch_sampler") is not None:
            raise TypeError(
                "loader() takes no batch_sampler; use DataLoader(patches, ...) for that"
            )
        if batch_size is not None and settings.get("collate_fn") is None:
            settings["collate_fn"] = collate
        else:
            tickets.threads = 0
        loader: Loader = cls(patches, batch_size, **settings | {"sampler": tickets})
        return loader

    def __iter__(self) -> Any:
        self.sampler.begin()
        if not self.persistent_workers:
            sharing.forget()
        return super().__iter__()

    def __del__(self, forget: Any = sharing.forget) -> None:
        forget()
