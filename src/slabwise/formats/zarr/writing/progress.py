"""Tells how far a Zarr array has been filled, from its files alone."""

from __future__ import annotations

import itertools
import os
import re
from collections.abc import Iterator

from slabwise.formats.zarr.documents import Entry
from slabwise.formats.zarr.reading.reader import ZarrReader
from slabwise.formats.zarr.writing.stored_layout import has_own_document
from slabwise.storage.stores import FolderStore


def is_saved_whole(entry: Entry, reader: ZarrReader) -> bool:
    """A save writes the metadata last, so it leaves some chunks, and none that is newer.

    A store without any chunk is taken for one that waits to be filled.
    """
    if not (isinstance(entry.store, FolderStore) and has_own_document(entry, reader.spec)):
        return False
    saved_ns = os.stat(entry.store.locate(entry.document_key)).st_mtime_ns
    times = _chunk_times(entry.path)
    first = next(times, None)
    return first is not None and all(own <= saved_ns for own in itertools.chain([first], times))


def _chunk_times(path: str) -> Iterator[int]:
    for folder, _, names in os.walk(path):
        yield from (os.stat(os.path.join(folder, n)).st_mtime_ns for n in names if n.isdecimal())


def stored_length(reader: ZarrReader) -> int:
    """The length along the first axis that its files reach. A server's are not listed."""
    if not isinstance(reader.store, FolderStore):
        return reader.shape[0]
    folder = reader.store.locate(reader.key)
    if os.path.isdir(nested := os.path.join(folder, "c")):
        folder = nested
    numbers = (re.match(r"(?:c\.)?(\d+)", name) for name in os.listdir(folder))
    last = max((int(number[1]) for number in numbers if number), default=-1)
    return min((last + 1) * (reader.shards or reader.chunks)[0], reader.shape[0])
