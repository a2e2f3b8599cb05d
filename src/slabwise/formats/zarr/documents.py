"""Finds and reads the JSON documents of Zarr arrays and groups."""

from __future__ import annotations

import json
import os
from dataclasses import dataclass
from typing import Any

from slabwise.formats.files import Damaged
from slabwise.formats.stores import Store, join

MAX_DOCUMENT_BYTES = 2**26
MAX_NESTING = 100
MAX_GROUP_DEPTH = 32
ARRAY_DOCUMENT = {2: ".zarray", 3: "zarr.json"}
GROUP_DOCUMENT = {2: ".zgroup", 3: "zarr.json"}
V2_ATTRIBUTES = ".zattrs"

Json = dict[str, Any]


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


def broken(path: str, problem: object) -> ValueError:
    return ValueError(f"the metadata in {path} is broken: {problem}")


def read_json(store: Store, key: str) -> Json | None:
    try:
        data = store.read(key, MAX_DOCUMENT_BYTES)
        if data is None:
            return None
        document = json.loads(data.tobytes())
    except NotADirectoryError:
        return None
    except (Damaged, json.JSONDecodeError, UnicodeDecodeError) as error:
        raise broken(store.locate(key), error) from None
    except RecursionError:
        document = _TOO_DEEP
    if document is _TOO_DEEP or _nests_too_deeply(document):
        raise broken(store.locate(key), f"it nests more than {MAX_NESTING} levels deep")
    if not isinstance(document, dict):
        raise broken(store.locate(key), "it is not a JSON object")
    return document


_TOO_DEEP = object()


def _nests_too_deeply(document: Any) -> bool:
    level = [document]
    for _ in range(MAX_NESTING):
        level = [
            child
            for item in level
            if isinstance(item, dict | list)
            for child in (item.values() if isinstance(item, dict) else item)
        ]
        if not level:
            return False
    return True


def read_entry(store: Store, key: str) -> Entry | None:
    """What is stored under `key`, or None if it is neither an array nor a group."""
    document_key = join(key, ARRAY_DOCUMENT[3])
    if (document := read_json(store, document_key)) is not None:
        attrs = document.pop("attributes", None) or {}
        node_type = document.get("node_type")
        if document.get("zarr_format") != 3 or node_type not in ("array", "group"):
            raise broken(store.locate(document_key), "it needs zarr_format 3 and a node_type")
        if not isinstance(attrs, dict):
            raise broken(store.locate(document_key), "its attributes are not a JSON object")
        return Entry(store, key, 3, node_type == "array", document, attrs)
    for is_array, names in ((True, ARRAY_DOCUMENT), (False, GROUP_DOCUMENT)):
        if (document := read_json(store, join(key, names[2]))) is not None:
            attrs = read_json(store, join(key, V2_ATTRIBUTES)) or {}
            return Entry(store, key, 2, is_array, document, attrs)
    return None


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


def write_json(path: str, document: Json) -> None:
    with open(path, "w", encoding="utf-8") as file:
        json.dump(document, file, indent=2)


def replace_json(path: str, document: Json) -> None:
    """In one step, since saves to other keys may be reading it at the same moment."""
    write_json(draft := f"{path}.{os.urandom(4).hex()}", document)
    os.replace(draft, path)


def write_group(folder: str, zarr_format: int, attrs: Json) -> None:
    os.makedirs(folder, exist_ok=True)
    document: Json = {"zarr_format": zarr_format}
    if zarr_format == 3:
        document |= {"node_type": "group", "attributes": attrs}
    elif attrs:
        replace_json(os.path.join(folder, V2_ATTRIBUTES), attrs)
    replace_json(os.path.join(folder, GROUP_DOCUMENT[zarr_format]), document)
