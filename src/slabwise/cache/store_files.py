"""Keeps a store's chunks out of the cache if they are not the files that its entry was named by.

A reader cannot know that a chunk which it does not find was there before, or that another process
cached the neighbours of a chunk that has since been rewritten. The listing of the store shows both.
"""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from typing import Any

from slabwise.engine.fingerprints.fingerprint import version_of
from slabwise.formats.bases.store_reader import StoreReader
from slabwise.formats.states import Survey
from slabwise.graph.node import Node
from slabwise.graph.nodes.sources import readers_of
from slabwise.storage.stamps import Stamp, Version
from slabwise.storage.stores import FolderStore

Listing = dict[str, tuple[int, int | str]]
"""Each file's size and modification time, by its path."""


class StoreFiles:
    """The files of one Zarr or N5 array in a folder."""

    def __init__(self, reader: StoreReader, survey: Survey, keeps_listing: bool) -> None:
        """Without `keeps_listing`, the store is listed for each fetch."""
        self._reader, self._keeps_listing = reader, keeps_listing
        self._version = version_of(reader.paths, None, survey)
        self._kept = self._listing(survey) if keeps_listing else None

    @classmethod
    def of(cls, node: Node, survey: Survey, keeps_listing: bool) -> list[StoreFiles]:
        return [
            cls(reader, survey, keeps_listing)
            for reader in readers_of([node])
            if isinstance(reader, StoreReader) and isinstance(reader.store, FolderStore)
        ]

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_kept": None}

    def _listing(self, survey: Survey) -> Listing:
        return {path: (size, time) for path, size, time in survey.states(self._reader.paths)}

    def _changed(self) -> OSError:
        return OSError(f"{self._reader.name} was changed after it was cached; cache it again")

    @contextlib.contextmanager
    def unchanged(self) -> Iterator[None]:
        """Surrounds a fetch, and raises at its end if a file that it read was not as listed."""
        reader, listing = self._reader, self._kept
        if listing is None:
            if version_of(reader.paths, None, survey := Survey()) != self._version:
                raise self._changed()
            listing = self._listing(survey)
            self._kept = listing if self._keeps_listing else None
        with reader.noting() as stamps:
            yield
        for key, stamp in stamps.copy().items():
            names = key.removeprefix(reader.key).strip("/").split("/")
            if listing.get(os.path.join(reader.paths[0], *names)) != _as_listed(stamp):
                # The reader must not give the next fetch what it has just decoded.
                reader.renew_identity()
                raise self._changed()


@contextlib.contextmanager
def all_unchanged(stores: Sequence[StoreFiles]) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        for store in stores:
            stack.enter_context(store.unchanged())
        yield


def _as_listed(stamp: Stamp | None) -> tuple[Any, Any] | None:
    if stamp is None:
        return None
    assert isinstance(stamp.tag, Version)
    return stamp.size, stamp.tag.modified_ns
