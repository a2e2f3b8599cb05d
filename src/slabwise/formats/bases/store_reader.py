"""What the readers of Zarr and N5 share, whose chunks are files that a store may leave out."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.geometry.grids import Grid
from slabwise.graph.reader import Reader
from slabwise.storage.files import Bytes, changed, removed
from slabwise.storage.stamps import Stamp, Watch, differ
from slabwise.storage.stores import Store


class StoreReader(Reader):
    """Takes a chunk for empty only while the array's metadata is still there, and unchanged."""

    _may_lack_document = False

    def __init__(
        self,
        store: Store,
        key: str,
        document_key: str,
        dtype: np.dtype[Any],
        grid: Grid,
        is_harmless: Callable[[str], bool] | None = None,
    ) -> None:
        """`is_harmless` says whether a file with this key may change, and no value with it."""
        self.store, self.key, self._document_key = store, key, document_key
        self._stamp = store.stamp(document_key, time.monotonic())
        if self._stamp is None and not self._may_lack_document:
            raise removed(store.locate(key))
        self._watch = Watch(store.stamp, store.concurrency, is_harmless)
        self._notes: dict[bytes, dict[str, Stamp | None]] = {}
        super().__init__(store.locate(key), dtype, grid)
        self.concurrency, self.paths = store.concurrency, (store.guarded_path(key),)

    def usage(self) -> tuple[int, int] | None:
        return self.store.usage(self.key)

    @property
    def cache_name(self) -> Hashable:
        """A copy, as on a cluster's worker, cannot vouch for chunks that another copy has read."""
        return self.identity, self._watch.name

    def renew_identity(self) -> None:
        super().renew_identity()
        self._watch.reset()

    def has_changed(self) -> bool:
        self._check_document(self._watch.first_read_at)
        if has := self._watch.has_changed():
            self.renew_identity()
        return has

    @contextlib.contextmanager
    def noting(self) -> Iterator[dict[str, Stamp | None]]:
        """Collects the stamp of each chunk's file that is read meanwhile, by its key."""
        self._notes[mine := os.urandom(8)] = {}
        try:
            yield self._notes[mine]
        finally:
            del self._notes[mine]

    def _accept_new_document(self) -> bool:
        """Raises, unless the metadata that is stored now describes the same array.

        Returns whether the array has only grown, so that what was read of it still holds.
        """
        raise changed(self.name)

    def _check_document(self, since: float) -> None:
        stamp = self.store.stamp(self._document_key, since)
        if not differ(stamp, self._stamp):
            return
        try:
            if stamp is None:
                raise removed(self.name)
            has_only_grown = self._accept_new_document()
        except OSError:
            # Other threads may be about to cache chunks that they did not find.
            self.renew_identity()
            raise
        self._stamp = stamp
        if not has_only_grown:
            self._watch.saw_change = True

    def _fetch(self, key: str, limit: int, start: int | None = None) -> tuple[Bytes, Stamp] | None:
        """As `Store.read_stamped`, but None only if the array is there and the file is not."""
        found = self.store.read_stamped(key, limit, start)
        if found is None:
            self._check_document(time.monotonic())
            # A mount may have come back in between. A server is too slow to ask twice.
            if self.store.has_cheap_stamps and self.store.stamp(key):
                found = self.store.read_stamped(key, limit, start)
            self._watch.note_time(self.store.last_removal_ns(key))
        self._note(key, found[1] if found else None)
        return found

    def _note_many(
        self, keys: Sequence[str], stamp_at: Callable[[int], Stamp], newest_ns: int
    ) -> None:
        self._watch.note_many(keys, stamp_at, newest_ns)
        for stamps in self._notes.copy().values():
            stamps.update({key: stamp_at(i) for i, key in enumerate(keys)})

    def _note(self, key: str, stamp: Stamp | None) -> None:
        self._watch.note(key, stamp)
        for stamps in self._notes.copy().values():
            stamps[key] = stamp
