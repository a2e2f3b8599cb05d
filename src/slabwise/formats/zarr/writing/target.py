"""The place in a Zarr hierarchy that a save writes to, and what it may replace there."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator

from slabwise.formats.zarr import ome
from slabwise.formats.zarr.consolidated import renew_summaries
from slabwise.formats.zarr.documents import Entry, keys_above, read_entry, write_group
from slabwise.formats.zarr.reading.opening import descendants
from slabwise.formats.zarr.writing import labels
from slabwise.geometry.messages.remedies import spelled
from slabwise.storage.staging import HIDDEN, already_there
from slabwise.storage.stores import Store, join

_LITTER = r"\.slabwise-(unfinished|lease|updates)|\.DS_Store|Thumbs\.db|desktop\.ini|\._.*"
PART_OF_AN_ARRAY = re.compile(rf"zarr\.json|\.z(array|attrs)|c|(c\.)?\d+(\.\d+)*|{_LITTER}")
PART_OF_A_GROUP = re.compile(rf"zarr\.json|\.z(group|attrs|metadata)|{_LITTER}")


class Target:
    """The key that a save writes to. It decides whether what is there may be replaced."""

    def __init__(
        self,
        store: Store,
        key: str,
        zarr_format: int | None,
        usual_format: int = 3,
        *,
        holds: str = "array",
    ) -> None:
        """What it `holds` is an "array", an "image" or a "group"."""
        self._holds = holds
        self.store, self.key = store, key
        self.path = self.store.guarded_path(key)
        self._parent_keys = keys_above(key)
        groups = [g for k in self._parent_keys if (g := read_entry(self.store, k))]
        for group in groups:
            if group.is_array:
                raise ValueError(f"cannot save inside {group.path}, which is an array, not a group")
            if ome.is_image(group) and ome.has_level(group, key):
                raise ValueError(
                    f"cannot save over {key!r}, a level of the image {group.path}, because its "
                    "other levels and its scales would no longer fit; save under another name"
                )
            if zarr_format not in (None, group.zarr_format):
                raise ValueError(
                    f"{group.path} is a Zarr version {group.zarr_format} group, and cannot hold "
                    f"an array of version {zarr_format}; leave {spelled('zarr_format')} out"
                )
        self.zarr_format = zarr_format or (groups[0].zarr_format if groups else usual_format)

    def check(self, overwrite: bool) -> None:
        """Raises unless the target is free, or is an array or group that may be replaced."""
        for key in self._parent_keys:
            path = self.store.locate(key)
            if os.path.isfile(path) or (
                not key and _entries(path) and not read_entry(self.store, "")
            ):
                raise self._not_a_group(path)
        if os.path.exists(self.path):
            self._check_existing(overwrite, not os.path.isdir(self.path), not _entries(self.path))

    def _not_a_group(self, path: str) -> FileExistsError:
        return FileExistsError(f"{path} exists and is not a Zarr group; choose another name")

    def _check_existing(self, overwrite: bool, is_file: bool, is_empty: bool) -> None:
        if problem := self._reason_to_keep(is_file, is_empty):
            raise FileExistsError(f"{self.path} exists and {problem}")
        if not overwrite:
            has_labels = not is_empty and read_entry(self.store, join(self.key, labels.FOLDER))
            raise already_there(self.path, ", which also removes its labels" if has_labels else "")

    def _reason_to_keep(self, is_file: bool, is_empty: bool) -> str | None:
        never = "so it is never replaced; choose another name"
        if is_file:
            return f"is a file, not a Zarr array, {never}"
        try:
            entry = read_entry(self.store, self.key)
        except ValueError:
            return f"has metadata that cannot be read, {never}"
        if entry is None:
            return None if is_empty else f"is not a Zarr array, {never}"
        is_alike = self._holds == "group" or (self._holds == "image" and ome.is_image(entry))
        if not (entry.is_array or is_alike):
            remedy = f"give {spelled('target key')}, or another name"
            return f"is a Zarr group, which an {self._holds} never replaces; {remedy}"
        if foreign := next(self._foreign_files(entry), None):
            return f"holds {foreign!r}, which is no part of it, {never}"
        return None

    def _foreign_files(self, entry: Entry) -> Iterator[str]:
        return (os.path.relpath(path, self.path) for path in _foreign_files(entry))

    def create_groups(self) -> None:
        for key in self._parent_keys:
            if not read_entry(self.store, key):
                write_group(self.store, key, self.zarr_format, {})

    def update_summaries(self) -> None:
        renew_summaries(self.store, self._parent_keys)


def _foreign_files(entry: Entry) -> Iterator[str]:
    """The files and folders below an array or a group that Zarr would not have put there."""
    for member in [entry] if entry.is_array else [entry, *descendants(entry)]:
        if member.is_array:
            for folder, folders, files in os.walk(member.path):
                names = (name for name in folders + files if not PART_OF_AN_ARRAY.fullmatch(name))
                yield from (os.path.join(folder, name) for name in names)
            continue
        for name in _entries(member.path):
            is_member = name[0] != "." and read_entry(entry.store, join(member.key, name))
            if not (is_member or PART_OF_A_GROUP.fullmatch(name)):
                yield os.path.join(member.path, name)


def _entries(path: str) -> list[str]:
    names = sorted(os.listdir(path)) if os.path.isdir(path) else []
    return [name for name in names if not HIDDEN.fullmatch(name)]
