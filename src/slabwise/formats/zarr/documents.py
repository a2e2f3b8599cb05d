"""Finds and reads the JSON documents of Zarr arrays and groups."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import dataclass

from slabwise.formats.metadata.documents import encode_json, read_json
from slabwise.formats.metadata.record import Json, broken
from slabwise.storage.stores import Store, join

ARRAY_DOCUMENT = {2: ".zarray", 3: "zarr.json"}
GROUP_DOCUMENT = {2: ".zgroup", 3: "zarr.json"}
V2_ATTRIBUTES = ".zattrs"


@dataclass(frozen=True)
class Entry:
    """An array or a group."""

    store: Store
    key: str
    zarr_format: int
    is_array: bool
    document: Json
    """Without the attributes."""
    attrs: Json

    @property
    def path(self) -> str:
        return self.store.locate(self.key)

    @property
    def document_key(self) -> str:
        names = ARRAY_DOCUMENT if self.is_array else GROUP_DOCUMENT
        return join(self.key, names[self.zarr_format])


def read_entry(store: Store, key: str) -> Entry | None:
    """What is stored under `key`, or None if it is neither an array nor a group."""
    refusals = []
    for name in (ARRAY_DOCUMENT[3], ARRAY_DOCUMENT[2], GROUP_DOCUMENT[2]):
        try:
            document = read_json(store, join(key, name))
        except PermissionError as refusal:
            # A bucket that may not be listed says this of the documents that it does not have.
            refusals.append(refusal)
            continue
        if document is not None and name == ARRAY_DOCUMENT[3]:
            return _v3_entry(store, key, document)
        if document is not None:
            attrs = read_json(store, join(key, V2_ATTRIBUTES)) or {}
            return Entry(store, key, 2, name == ARRAY_DOCUMENT[2], document, attrs)
    if refusals:
        raise refusals[0]
    return None


def _v3_entry(store: Store, key: str, document: Json) -> Entry:
    path = store.locate(join(key, ARRAY_DOCUMENT[3]))
    attrs = document.pop("attributes", None) or {}
    node_type = document.get("node_type")
    if document.get("zarr_format") != 3 or node_type not in ("array", "group"):
        raise broken(path, "it needs zarr_format 3 and a node_type")
    if not isinstance(attrs, dict):
        raise broken(path, "its attributes are not a JSON object")
    return Entry(store, key, 3, node_type == "array", document, attrs)


def is_zarr_folder(path: str) -> bool:
    names = {*ARRAY_DOCUMENT.values(), *GROUP_DOCUMENT.values()}
    return any(os.path.isfile(os.path.join(path, name)) for name in names)


def split_at_root(path: str) -> tuple[str, str]:
    """An absolute path as the outermost Zarr folder that it is part of, and a key in that."""
    root = folder = path
    while (parent := os.path.dirname(folder)) != folder:
        if is_zarr_folder(parent):
            root = parent
        elif os.path.exists(parent):
            break
        folder = parent
    return root, "" if root == path else os.path.relpath(path, root).replace(os.sep, "/")


def keys_above(key: str) -> list[str]:
    """The keys of the enclosing groups, from the root down: "", "a" and "a/b" for "a/b/c"."""
    parts = key.split("/") if key else []
    return ["/".join(parts[:count]) for count in range(len(parts))]


def write_json(store: Store, key: str, document: Json) -> None:
    store.put(key, encode_json(document, store.locate(key)))


def group_documents(zarr_format: int, attrs: Json) -> dict[str, Json]:
    """A group's documents by their file names, in the order in which to write them."""
    document: Json = {"zarr_format": zarr_format}
    if zarr_format == 3:
        return {GROUP_DOCUMENT[3]: document | {"node_type": "group", "attributes": attrs}}
    return ({V2_ATTRIBUTES: attrs} if attrs else {}) | {GROUP_DOCUMENT[2]: document}


def array_documents(
    document: Json, attrs: Json, axis_names: Sequence[str | None] | None
) -> dict[str, Json]:
    """As `group_documents`, for an array. `document` says how the chunks are stored."""
    if document["zarr_format"] == 2:
        return {V2_ATTRIBUTES: attrs, ARRAY_DOCUMENT[2]: document}
    naming = {"dimension_names": list(axis_names)} if axis_names else {}
    return {ARRAY_DOCUMENT[3]: document | {"attributes": attrs} | naming}


def check_documents(documents: dict[str, Json], path: str) -> None:
    """Raises if a document could not be read again. A writer asks before it begins."""
    for document in documents.values():
        encode_json(document, path)


def write_group(store: Store, key: str, zarr_format: int, attrs: Json) -> None:
    for name, document in group_documents(zarr_format, attrs).items():
        write_json(store, join(key, name), document)
