"""The place in a Zarr hierarchy that a save writes to, and what it may replace there."""

from __future__ import annotations

import os
import re
import warnings

from slabwise.formats.stores import FolderStore
from slabwise.formats.zarr.documents import GROUP_DOCUMENT, Json, read_entry, write_json

_PART_OF_AN_ARRAY = re.compile(
    r"zarr\.json|\.z(array|attrs)|c|(c\.)?\d+(\.\d+)*|\.DS_Store|Thumbs\.db|desktop\.ini|\._.*"
)
_GROUPS: dict[int, Json] = {
    2: {"zarr_format": 2},
    3: {"zarr_format": 3, "node_type": "group", "attributes": {}},
}


class Target:
    def __init__(self, root: str, key: str, zarr_format: int | None) -> None:
        if zarr_format not in (None, 2, 3):
            raise ValueError(f"zarr_format must be 2 or 3, not {zarr_format!r}")
        self.store, self.key = FolderStore(root), key
        self.path = self.store.guarded_path(key)
        parts = key.split("/") if key else []
        self._parent_keys = ["/".join(parts[:count]) for count in range(len(parts))]
        groups = [g for k in self._parent_keys if (g := read_entry(self.store, k))]
        for group in groups:
            if group.is_array:
                raise ValueError(f"cannot save inside {group.path}, which is an array, not a group")
            if zarr_format not in (None, group.zarr_format):
                raise ValueError(
                    f"{group.path} is a Zarr version {group.zarr_format} group, and cannot hold "
                    f"an array of version {zarr_format}; leave zarr_format out"
                )
        self.zarr_format = zarr_format or (groups[0].zarr_format if groups else 3)

    def check(self, overwrite: bool) -> None:
        """Raises unless the target is free, or is an array that may be replaced."""
        for key in self._parent_keys:
            path = self.store.locate(key)
            if os.path.isfile(path) or (
                not key and _entries(path) and not read_entry(self.store, "")
            ):
                raise FileExistsError(f"{path} exists and is not a Zarr group; choose another name")
        if not os.path.exists(self.path):
            return
        problem = self._reason_to_keep()
        if problem:
            raise FileExistsError(f"{self.path} exists and {problem}")
        if not overwrite:
            raise FileExistsError(f"{self.path} exists; pass overwrite=True to replace it")

    def _reason_to_keep(self) -> str | None:
        never = "so it is never replaced; choose another name"
        if not os.path.isdir(self.path):
            return f"is a file, not a Zarr array, {never}"
        names = _entries(self.path)
        try:
            entry = read_entry(self.store, self.key)
        except ValueError:
            return f"has metadata that cannot be read, {never}"
        if entry is None:
            return f"is not a Zarr array, {never}" if names else None
        if not entry.is_array:
            return "is a Zarr group, which is never replaced whole; give a key, or another name"
        foreign = [name for name in names if not _PART_OF_AN_ARRAY.fullmatch(name)]
        return f"holds {foreign[0]!r}, which is no part of an array, {never}" if foreign else None

    def create_groups(self) -> None:
        for key in self._parent_keys:
            if not read_entry(self.store, key):
                os.makedirs(folder := self.store.locate(key), exist_ok=True)
                name = os.path.join(folder, GROUP_DOCUMENT[self.zarr_format])
                # Saves to other keys may be reading this document at the same moment.
                write_json(draft := f"{name}.{os.urandom(4).hex()}", _GROUPS[self.zarr_format])
                os.replace(draft, name)

    def update_summaries(self) -> None:
        """Renews consolidated metadata, from which other readers would get the old array's."""
        for key in reversed(self._parent_keys):
            group, path = read_entry(self.store, key), self.store.locate(key)
            is_summarised = group and group.document.get("consolidated_metadata")
            if is_summarised or os.path.exists(os.path.join(path, ".zmetadata")):
                import zarr

                with warnings.catch_warnings(action="ignore"):
                    zarr.consolidate_metadata(zarr.storage.LocalStore(path))


def _entries(path: str) -> list[str]:
    names = sorted(os.listdir(path)) if os.path.isdir(path) else []
    return [name for name in names if not (name.startswith(".") and name.endswith(".partial"))]
