"""Reads chunks and shards straight from a store, on the calling thread."""

from __future__ import annotations

import contextlib
import itertools
import operator
import os
import time
from collections.abc import Callable, Collection, Hashable, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.bases.store_reader import StoreReader
from slabwise.formats.zarr.documents import Entry, read_entry
from slabwise.formats.zarr.reading.decoding import PlainDecoder
from slabwise.formats.zarr.reading.growth import Growth
from slabwise.formats.zarr.reading.shards import ABSENT, Sharding
from slabwise.formats.zarr.reading.spec import SEPARATORS, chunk_key, parse_spec
from slabwise.geometry.grids import regular_grid
from slabwise.geometry.indices import IntArray
from slabwise.geometry.regions import Box, Shape
from slabwise.graph.cache import chunk_cache
from slabwise.kernels.cpu.chunks.placing import Placement, can_place
from slabwise.kernels.cpu.chunks.reading import (
    CHANGED_NS,
    FILE_BYTES,
    READ_BYTES,
    codecs_for,
    read_chunks,
)
from slabwise.runtime.counters import count
from slabwise.storage.files import Bytes, Damaged, removed
from slabwise.storage.stamps import Stamp, Version, differ
from slabwise.storage.stores import FolderStore, join

_KEPT_INDEX_BYTES = 2**16
_MAX_ENCODING_PROBES = 16
"""An array that is really empty must not cost two more requests for each of its chunks."""
_MAX_SHARD_READS = 100
"""Each append can replace the last shard between the reads of its index and of a chunk."""


class ZarrReader(StoreReader):
    """Reads a Zarr array of version 2 or 3, with or without shards, from any store."""

    has_fixed_layout = True

    def __init__(self, entry: Entry) -> None:
        self.zarr_format = entry.zarr_format
        self.spec = spec = parse_spec(entry)
        grid, self._growth = regular_grid(spec.shape, spec.chunks), Growth(entry, spec)
        place = entry.store, entry.key, entry.document_key
        super().__init__(*place, spec.decoder.dtype, grid, self._growth.explains)
        self.chunks, self.shards = spec.chunks, spec.shards
        # The separator is known once a chunk has been found, or if no key contains one.
        has_separator = len(spec.key_prefix) + len(spec.shape) > 1
        self._separator = None if has_separator else spec.key_separators[0]
        self._encoding_probes = 0
        self._latest_index: tuple[Hashable, tuple[NDArray[Any], Stamp]] | None = None
        self.format = f"Zarr v{self.zarr_format}, {', '.join(spec.codec_names) or 'uncompressed'}"
        self.fill_value = spec.decoder.fill_value
        is_plain = isinstance(spec.decoder, PlainDecoder) and can_place(spec.decoder.dtype)
        self._is_plain = is_plain and isinstance(self.store, FolderStore) and bool(spec.shape)

    @property
    def bulk_order(self) -> Shape | None:  # type: ignore[override]
        spec = self.spec
        if self._is_plain and isinstance(spec.decoder, PlainDecoder):
            return spec.decoder.stored_order if codecs_for(spec.decompress.names) else None
        return None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_latest_index": None}

    def has_changed(self) -> bool:
        has = super().has_changed()
        if self._growth.has_new_region():
            self.renew_identity()
            return True
        return has

    @property
    def stored_identity(self) -> Hashable:
        """Tells the array from one that has taken its place."""
        return self._growth.folder

    def settle(self, count: int) -> None:
        """Only the first `count` frames are going to be read, so later ones may be written."""
        self._growth.regions.settled = count

    def _accept_new_document(self) -> bool:
        entry = read_entry(self.store, self.key)
        if entry is None:
            raise removed(self.name)
        return self._growth.accept(entry)

    def read(self, chunk: Shape, part: Box | None = None) -> NDArray[Any] | None:
        if (data := self.encoded(chunk)) is None:
            return None
        count(chunks_read=1, bytes_read=len(data))
        try:
            return self.spec.decoder.decode(self.spec.decompress(data))
        except Damaged as error:
            raise self._damaged(chunk, error) from None

    def encoded(self, chunk: Shape) -> Bytes | None:
        """A chunk's stored bytes, or None if it is absent."""
        try:
            if sharding := self.spec.sharding:
                file, within = zip(*map(divmod, chunk, sharding.counts))
                return self._read_from_shard(file, sharding, within)
            found = self._fetch_file(chunk, self.spec.decompress.limit)
        except Damaged as error:
            raise self._damaged(chunk, error) from None
        return found[0] if found else None

    def key_of_chunk(self, chunk: Shape) -> str:
        """The key of the file that holds it."""
        sharding = self.spec.sharding
        return self._key_of(
            tuple(map(operator.floordiv, chunk, sharding.counts)) if sharding else chunk
        )

    def _damaged(self, chunk: Shape, error: Damaged) -> OSError:
        return OSError(
            f"chunk {chunk} in {self.store.locate(self.key_of_chunk(chunk))} is damaged: {error}; "
            "restore that file, or read around it"
        )

    def read_many(
        self,
        chunks: Sequence[Shape],
        as_array: IntArray,
        placement: Placement,
        kept: Sequence[NDArray[Any]],
        check: Callable[[], None],
    ) -> Collection[Shape]:
        spec, codecs = self.spec, codecs_for(self.spec.decompress.names)
        if codecs is None:
            return chunks
        spans, versions = None, None
        if spec.sharding:
            keys, spans, versions = self._find_in_shards(as_array, spec.sharding)
        else:
            separator = self._separator or spec.key_separators[0]
            start = join(self.key, separator.join([*spec.key_prefix, ""]))
            pattern = start.replace("%", "%%") + separator.join(["%d"] * len(spec.shape))
            keys = [*map(pattern.__mod__, chunks)]
        folder = f"{self.store.path}/"
        paths = os.fsencode(folder + f"\0{folder}".join(keys) + "\0")
        rows = read_chunks(
            codecs, self.chunk_bytes, paths, spans, versions, as_array, placement, kept, check
        )
        unread = {}
        if not (is_read := rows[:, READ_BYTES] > 0).all():
            unread = dict.fromkeys(itertools.compress(chunks, ~is_read))
            keys, rows = [*itertools.compress(keys, is_read)], rows[is_read]
        if keys:
            if not (self._separator or spec.sharding):
                self._separator = separator
            self._note_many(keys, lambda i: _stamp(rows[i]), int(rows[:, CHANGED_NS].max()))
            count(chunks_read=len(keys), bytes_read=int(rows[:, READ_BYTES].sum()))
        return unread

    def _find_in_shards(
        self, chunks: IntArray, sharding: Sharding
    ) -> tuple[list[str], IntArray, IntArray]:
        """Each chunk's key, start and length, and the version of its shard that those are from."""
        files, within = np.divmod(chunks, sharding.counts)
        keys, spans = [""] * len(chunks), np.zeros((len(chunks), 2), np.int64)
        versions = np.zeros((len(chunks), 3), np.int64)
        places: dict[Shape, list[int]] = {}
        for i, file in enumerate(map(tuple, files.tolist())):
            places.setdefault(file, []).append(i)
        for file, own in places.items():
            with contextlib.suppress(Damaged):
                if found := self._index_of(file, sharding):
                    index, stamp = found
                    # An absent chunk has the length -1 here, and no such chunk is read.
                    spans[own] = index.view(np.int64)[(*within[own].T,)]
                    assert isinstance(stamp.tag, Version)
                    inode, modified_ns = stamp.tag.inode, stamp.tag.modified_ns
                    versions[own] = stamp.size or 0, _signed(inode), _signed(modified_ns)
                    key = self._key_of(file)
                    for i in own:
                        keys[i] = key
        return keys, spans, versions

    def _key_of(self, file: Shape, separator: str | None = None) -> str:
        separator = separator or self._separator or self.spec.key_separators[0]
        return join(self.key, chunk_key(self.spec.key_prefix, separator, file))

    def _fetch_file(
        self, file: Shape, limit: int, start: int | None = None
    ) -> tuple[Bytes, Stamp] | None:
        """Until a first chunk is found, one that seems absent may be under the other separator."""
        if self._separator:
            return self._fetch(self._key_of(file), limit, start)
        usual = self.spec.key_separators[0]
        try:
            found = self._fetch(self._key_of(file, usual), limit, start)
        except PermissionError:
            if not self._is_under_other_separator(file):
                raise
        else:
            if found:
                self._separator = usual
                return found
            if not self._is_under_other_separator(file):
                self._refuse_other_encoding(file)
                return None
        return self._fetch(self._key_of(file), limit, start)

    def _is_under_other_separator(self, file: Shape) -> bool:
        usual = self.spec.key_separators[0]
        (other,) = set(SEPARATORS) - {usual}
        key, found = self._key_of(file, other), None
        with contextlib.suppress(NotADirectoryError, PermissionError):
            found = self._fetch(key, 1, 0)
        if found and other not in self.spec.key_separators:
            raise ValueError(
                f"{self.name} states the chunk key separator {usual!r}, but has the chunk "
                f"{self.store.locate(key)}; change the separator in its metadata to {other!r}"
            )
        if found:
            self._separator = other
        return bool(found)

    def _refuse_other_encoding(self, file: Shape) -> None:
        """Metadata that was converted from version 2 may lack the name of that version's keys."""
        self._encoding_probes += 1
        if self.zarr_format == 2 or self._encoding_probes > _MAX_ENCODING_PROBES:
            return
        prefix, name = ((), "v2") if self.spec.key_prefix else (("c",), "default")
        for separator in SEPARATORS:
            key = join(self.key, chunk_key(prefix, separator, file))
            with contextlib.suppress(NotADirectoryError, IsADirectoryError, PermissionError):
                if self.store.read(key, 1, 0) is not None:
                    raise ValueError(
                        f"{self.name} has the chunk {self.store.locate(key)}, which its metadata "
                        f"does not lead to; change its chunk_key_encoding to {name!r}, with the "
                        f"separator {separator!r}"
                    )

    def _read_index(self, file: Shape, sharding: Sharding) -> tuple[NDArray[Any], Stamp] | None:
        found = self._fetch_file(file, sharding.index_bytes, sharding.index_start)
        if found is None:
            return None
        count(bytes_read=sharding.index_bytes)
        return sharding.parse_index(found[0]), found[1]

    def _index_of(self, file: Shape, sharding: Sharding) -> tuple[NDArray[Any], Stamp] | None:
        # A shard that was rewritten gets a new index. Asking a server would double the requests.
        version = self.store.stamp(self._key_of(file)) if self.store.has_cheap_stamps else None
        name = self.cache_name, "index", file, version
        # A job that reads each chunk once leaves the cache no room, even for an index.
        if (latest := self._latest_index) and latest[0] == name:
            return latest[1]
        found = chunk_cache.get(
            name, lambda: self._read_index(file, sharding), sharding.index_bytes
        )
        if found and version and sharding.index_bytes <= _KEPT_INDEX_BYTES:
            self._latest_index = name, found
        return found

    def _read_from_shard(self, file: Shape, sharding: Sharding, within: Shape) -> Bytes | None:
        for _ in range(_MAX_SHARD_READS):
            found = self._index_of(file, sharding)
            if found is None:
                return None
            index, stamp = found
            start, length = map(int, index[within])
            if start == length == ABSENT:
                return None
            if length > self.spec.decompress.limit:
                raise Damaged(f"the shard's index gives it {length:,} bytes")
            key = self._key_of(file)
            try:
                if (chunk := self._fetch(key, length, start)) and not differ(chunk[1], stamp):
                    return chunk[0]
            except Damaged:
                if not differ(self.store.stamp(key, time.monotonic()), stamp):
                    raise
            # An old index must not be used on a new shard.
            if self._watch.note_change(key):
                break
            self.identity = os.urandom(16)
        raise OSError(f"{self.store.locate(key)} was changed while it was being read; try again")


def _signed(number: int) -> int:
    return (number + 2**63) % 2**64 - 2**63


def _stamp(row: IntArray) -> Stamp:
    size, inode, modified_ns, changed_ns = row[FILE_BYTES:].tolist()
    return Stamp(size, Version(size, modified_ns, inode % 2**64, changed_ns), changed_ns)
