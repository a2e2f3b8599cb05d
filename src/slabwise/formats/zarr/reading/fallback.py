"""Lets zarr read the arrays whose chunks only it can find."""

from __future__ import annotations

import time
from typing import Any

from numpy.typing import NDArray

from slabwise.formats.bases.store_reader import StoreReader
from slabwise.formats.wrapped import WrappedReader
from slabwise.formats.zarr.documents import Entry
from slabwise.geometry.regions import Box, Shape
from slabwise.storage.stores import FolderStore, join


class FallbackReader(StoreReader):
    """Reads a local Zarr array through zarr-python, if `ZarrReader` does not know its layout."""

    def __init__(self, entry: Entry) -> None:
        import zarr

        try:
            if not isinstance(entry.store, FolderStore):
                raise ValueError("its layout is only read from a folder; unpack it")
            array = zarr.open_array(zarr.storage.LocalStore(entry.path), mode="r")
            self._wrapped = wrapped = WrappedReader(array)
        except Exception as error:
            raise ValueError(f"cannot use the metadata in {entry.path}: {error}") from None
        super().__init__(entry.store, entry.key, entry.document_key, wrapped.dtype, wrapped.grid)
        self.format, self.fill_value = f"Zarr v{entry.zarr_format}", array.fill_value
        self.reads_parts = wrapped.reads_parts

    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any]:
        array, file = self._wrapped.source, chunk
        if array.shards:
            file = tuple(i * edge // n for i, edge, n in zip(chunk, self.chunks, array.shards))
        key = join(self.key, array.metadata.encode_chunk_key(file))
        stamp = self.store.stamp(key)
        values = self._wrapped.read(chunk, part)
        self._check_document(time.monotonic())
        self._note(key, stamp)
        return values
