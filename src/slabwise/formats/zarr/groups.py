"""Reads a Zarr group as a container, and writes a whole group to a folder or a zip file."""

from __future__ import annotations

import contextlib
import os
import zipfile
from collections.abc import Mapping

from slabwise.formats.container import Container, Contents
from slabwise.formats.staging import StagedFolder, naming_failures, replace_file
from slabwise.formats.stores import FolderStore, Store, join
from slabwise.formats.writer import SaveRequest, Writer
from slabwise.formats.zarr import opening
from slabwise.formats.zarr.attributes import storable
from slabwise.formats.zarr.consolidated import consolidate, is_consolidated
from slabwise.formats.zarr.documents import Entry, Json, read_entry, write_group
from slabwise.formats.zarr.target import Target
from slabwise.formats.zarr.writer import ZarrWriter
from slabwise.formats.zips import ZipStore
from slabwise.geometry.space import Meta
from slabwise.graph.reader import Reader


class ZarrGroup(Container):
    def __init__(self, store: Store, key: str) -> None:
        self._entry = entry = opening.find_entry(store, key)
        if entry.is_array:
            raise ValueError(f"{entry.path} is an array, not a group; open it with sw.open")
        self.name, self.zarr_format = entry.path, entry.zarr_format
        self.is_consolidated = is_consolidated(entry)

    def contents(self) -> Contents:
        prefix = join(self._entry.key, "")
        found: dict[str, Entry] = {
            entry.key.removeprefix(prefix): entry for entry in opening.descendants(self._entry)
        }
        groups = {key: entry.attrs for key, entry in found.items() if not entry.is_array}
        arrays = sorted(key for key, entry in found.items() if entry.is_array)
        return Contents(arrays, {"": self._entry.attrs, **groups})

    def open(self, key: str) -> tuple[Reader, Meta]:
        return opening.open_array(opening.find_entry(self._entry.store, join(self._entry.key, key)))


class GroupWriter:
    """Like a `Writer`, it builds everything aside and puts it in place in one step."""

    def __init__(self, root: str, key: str, zarr_format: int | None, usual_format: int) -> None:
        self._is_zip = root.lower().endswith(".zip") and not os.path.isdir(root)
        if self._is_zip and key:
            raise ValueError(f"a zip file is written whole, so {root} cannot take a key")
        self._target = Target(root, key, zarr_format, usual_format, is_group=True)
        self.path, self.zarr_format = self._target.path, self._target.zarr_format
        self._staged = StagedFolder(self.path)
        self._folder = FolderStore(os.path.join(self._staged.path, "group"))

    def array_writer(self, key: str, request: SaveRequest) -> Writer:
        writer = ZarrWriter(self._folder.locate(key), "", request)
        writer.shown_path = f"{self.path}/{key}"
        return writer

    def begin(self, groups: Mapping[str, Json], overwrite: bool) -> None:
        self._groups = {key: storable(attrs) for key, attrs in groups.items()}
        self._overwrite = overwrite
        self._check()
        with naming_failures(self.path):
            self._staged.create()
            for key in groups:
                os.makedirs(self._folder.locate(key), exist_ok=True)

    def _check(self) -> None:
        if not self._is_zip:
            self._target.check(self._overwrite)
        elif os.path.exists(self.path):
            entry = None
            with contextlib.suppress(ValueError):
                entry = read_entry(ZipStore(self.path), "")
            if entry is None:
                raise FileExistsError(
                    f"{self.path} exists and is not a Zarr store, so it is never replaced; "
                    "choose another name"
                )
            if not self._overwrite:
                raise FileExistsError(f"{self.path} exists; pass overwrite=True to replace it")

    def commit(self, consolidates: bool) -> None:
        with naming_failures(self.path):
            # The outermost last, so that an unfinished save is no group to any reader.
            for key in sorted(self._groups, reverse=True):
                write_group(self._folder.locate(key), self.zarr_format, self._groups[key])
            if consolidates:
                consolidate(opening.find_entry(self._folder, ""))
            archive = self._zipped() if self._is_zip else None
        self._check()
        with naming_failures(self.path):
            if archive:
                replace_file(archive, self.path)
                return
            self._target.create_groups()
            StagedFolder(self.path, self._folder.path).commit(self._overwrite)
        self._target.update_summaries()

    def _zipped(self) -> str:
        path = os.path.join(self._staged.path, "group.zip")
        with zipfile.ZipFile(path, "w", strict_timestamps=False) as archive:
            for folder, _, names in os.walk(self._folder.path):
                for file in (os.path.join(folder, name) for name in sorted(names)):
                    archive.write(file, os.path.relpath(file, self._folder.path))
                    os.remove(file)
        return path

    def abort(self) -> None:
        self._staged.discard()

    def reopen(self) -> Container:
        return ZarrGroup(
            ZipStore(self.path) if self._is_zip else self._target.store, self._target.key
        )
