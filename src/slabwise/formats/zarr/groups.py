"""Reads a Zarr group as a container, and writes a whole group."""

from __future__ import annotations

import os
from collections.abc import Collection, Mapping
from pathlib import PurePosixPath

from slabwise.formats.container import Container, Contents, Opened, not_a_group
from slabwise.formats.metadata.record import Json
from slabwise.formats.writer import SaveRequest, Writer
from slabwise.formats.zarr.attributes import storable
from slabwise.formats.zarr.consolidated import consolidate, is_consolidated
from slabwise.formats.zarr.documents import Entry, check_documents, group_documents, write_group
from slabwise.formats.zarr.reading import opening
from slabwise.formats.zarr.writing.transactions import MemberTransaction, Transaction
from slabwise.formats.zarr.writing.writer import ZarrWriter
from slabwise.storage.locations import is_url
from slabwise.storage.names import check_local_names, check_zarr_key
from slabwise.storage.staging import naming_failures
from slabwise.storage.stores import Store, join


class ZarrGroup(Container):
    """A Zarr group, as a container of named arrays."""

    def __init__(self, store: Store, key: str) -> None:
        self._entry = entry = opening.find_entry(store, key)
        if entry.is_array:
            raise not_a_group(entry.path)
        self.name, self.zarr_format = entry.path, entry.zarr_format
        self.format = f"Zarr v{entry.zarr_format}"
        self.is_consolidated = is_consolidated(entry)

    def contents(self) -> Contents:
        prefix = join(self._entry.key, "")
        found: dict[str, Entry] = {
            entry.key.removeprefix(prefix): entry for entry in opening.descendants(self._entry)
        }
        if not (found or self._entry.store.can_list):
            raise opening.unlisted(self._entry)
        groups = {key: entry.attrs for key, entry in found.items() if not entry.is_array}
        arrays = sorted(key for key, entry in found.items() if entry.is_array)
        return Contents(arrays, {"": self._entry.attrs, **groups})

    def open(self, key: str) -> Opened:
        return opening.open_array(opening.find_entry(self._entry.store, join(self._entry.key, key)))


class GroupWriter:
    """Saves a group of arrays. Like a `Writer`, it builds a draft and commits it in one step."""

    def __init__(
        self, transaction: Transaction, keys: Collection[str], groups: Mapping[str, Json]
    ) -> None:
        """`keys` are those of the arrays, and `groups` has the attributes of each group."""
        self._transaction, self._keys = transaction, keys
        self.path, self.zarr_format = transaction.path, transaction.zarr_format
        for key in [*keys, *groups]:
            check_zarr_key(key)
        if not is_url(self.path):
            check_local_names(*keys, *groups)
        # The keys of an npz file may hold slashes, although it has no groups.
        parents = {str(parent) for key in keys for parent in PurePosixPath(key).parents[:-1]}
        if both := sorted({"", *parents}.intersection(keys)):
            raise ValueError(f"{both[0]!r} cannot be both an array and a group of {self.path}")
        self._groups = {key: storable(groups.get(key, {})) for key in {*groups, *parents}}
        for attrs in self._groups.values():
            check_documents(group_documents(self.zarr_format, attrs), self.path)

    def array_writer(self, key: str, request: SaveRequest) -> Writer:
        return ZarrWriter(MemberTransaction(self._transaction, key), request)

    def begin(self) -> None:
        self._transaction.begin()
        for key in sorted(filter(None, [*self._groups, *self._keys])):
            folder = self._transaction.staged.path_of(key)
            if os.path.exists(folder):
                raise ValueError(
                    f"cannot save {self.path}, because this file system cannot tell {key!r} from "
                    "a key that differs only in case; save it on another disk"
                )
            with naming_failures(self.path):
                os.mkdir(folder)

    def commit(self, consolidates: bool) -> None:
        folder = self._transaction.documents()
        with naming_failures(self.path):
            # The outermost last, so that an unfinished save is no group to any reader.
            for key in sorted(self._groups, reverse=True):
                write_group(folder, key, self.zarr_format, self._groups[key])
            if consolidates:
                consolidate(opening.find_entry(folder, ""))
        self._transaction.commit()

    def abort(self) -> None:
        self._transaction.abort()

    def reopen(self) -> Container:
        return ZarrGroup(*self._transaction.saved())
