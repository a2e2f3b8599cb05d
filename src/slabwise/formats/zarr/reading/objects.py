"""Opens the store objects of the zarr library: by their path, or else through their own methods."""

from __future__ import annotations

import sys
from collections.abc import AsyncIterator
from typing import Any

import numpy as np

from slabwise.formats.wrapped import wait_for_zarr
from slabwise.storage.compressors import isal
from slabwise.storage.files import Bytes, Damaged
from slabwise.storage.locations import StorageOptions
from slabwise.storage.stamps import Stamp
from slabwise.storage.stores import Store, clean_key, join, span

_URL_PROTOCOLS = {"http", "https", "s3"}


def located(source: Any, key: Any, options: StorageOptions) -> tuple[Any, Any, StorageOptions]:
    """The source, key and options that stand for a store, an array or a group of zarr's.

    Any other source is returned as it is.
    """
    zarr = sys.modules.get("zarr")
    if isinstance(source, str) or not hasattr(zarr, "storage") or zarr is None:
        return source, key, options
    if isinstance(source, zarr.Group):
        source = source.store_path
    if isinstance(source, zarr.storage.StorePath):
        inner = clean_key(join(source.path, "" if key is None else clean_key(key)))
        source, key = source.store, inner or None
    if not isinstance(source, zarr.abc.store.Store):
        return source, key, options
    if options:
        raise ValueError("storage_options are for URLs; a store object has its own")
    if type(source) is zarr.storage.LocalStore:
        return source.root, key, None
    # One that is being written has no list of its members on disk yet.
    if type(source) is zarr.storage.ZipStore and source.read_only:
        return source.path, key, None
    if type(source) is zarr.storage.FsspecStore:
        system = getattr(source.fs, "sync_fs", source.fs)
        protocols = {system.protocol} if isinstance(system.protocol, str) else set(system.protocol)
        if "file" in protocols:
            return source.path, key, None
        if protocols & _URL_PROTOCOLS:
            own = {
                name: value
                for name, value in system.storage_options.items()
                if name != "asynchronous"
            }
            url = source.path if "://" in source.path else f"s3://{source.path}"
            return url, key, own
    return ObjectStore(source), key, None


async def _collected(items: AsyncIterator[str]) -> list[str]:
    return [item async for item in items]


class ObjectStore(Store):
    """Reads through a store object of zarr's. Its made-up URL matches no file and no target."""

    has_cheap_stamps = False

    def __init__(self, store: Any) -> None:
        super().__init__(f"zarr://{type(store).__name__}")
        self._store = store

    def locate(self, key: str) -> str:
        return join(self.path, key).rstrip("/")

    def guarded_path(self, key: str) -> str:
        return self.locate(key)

    def _get(self, key: str, part: Any = None) -> Bytes | None:
        from zarr.buffer import default_buffer_prototype

        found = wait_for_zarr(self._store.get(key, default_buffer_prototype(), part))
        return None if found is None else np.frombuffer(found.to_bytes(), np.uint8)

    def read_stamped(self, key: str, limit: int, start: int | None) -> tuple[Bytes, Stamp] | None:
        from zarr.abc.store import RangeByteRequest, SuffixByteRequest

        if start is None:
            if (data := self._get(key)) is None:
                return None
            span(len(data), limit, None)
            return data, _stamp(data)
        part = SuffixByteRequest(-start) if start < 0 else RangeByteRequest(start, start + limit)
        if (data := self._get(key, part)) is None:
            return None
        if len(data) < limit:
            raise Damaged("it is truncated")
        return data[:limit], Stamp()

    def stamp(self, key: str, since: float = 0) -> Stamp | None:
        data = self._get(key)
        return None if data is None else _stamp(data)

    def folders(self, key: str) -> list[str]:
        return sorted(set(wait_for_zarr(_collected(self._store.list_dir(key)))) - {"zarr.json"})

    def usage(self, key: str) -> None:
        return None


def _stamp(data: Bytes) -> Stamp:
    return Stamp(len(data), f"{isal().crc32(data.data):x}")
