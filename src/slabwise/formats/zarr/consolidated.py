"""Consolidated metadata: a group's copy of every document below it, which other readers trust."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator

from slabwise.formats.stores import join
from slabwise.formats.zarr.documents import (
    MAX_GROUP_DEPTH,
    V2_ATTRIBUTES,
    Entry,
    Json,
    read_entry,
    replace_json,
)

_V2_SUMMARY = ".zmetadata"
_V3_FIELD = "consolidated_metadata"


def is_consolidated(group: Entry) -> bool:
    if group.zarr_format == 3:
        return bool(group.document.get(_V3_FIELD))
    return group.store.read(join(group.key, _V2_SUMMARY), 0, 0) is not None


def consolidate(group: Entry) -> None:
    """Writes the summary of a group in a folder anew."""
    prefix = join(group.key, "")
    documents: Json = {}
    if group.zarr_format == 2:
        for entry in (group, *_members(group)):
            documents[entry.document_key.removeprefix(prefix)] = entry.document
            documents[join(entry.key, V2_ATTRIBUTES).removeprefix(prefix)] = entry.attrs
        summary = {"metadata": documents, "zarr_consolidated_format": 1}
        replace_json(os.path.join(group.path, _V2_SUMMARY), summary)
        return
    for entry in _members(group):
        documents[entry.key.removeprefix(prefix)] = _v3_document(entry, {})
    replace_json(group.store.locate(group.document_key), _v3_document(group, documents))


def _v3_document(entry: Entry, members: Json) -> Json:
    document = {**entry.document, "attributes": entry.attrs}
    if not entry.is_array:
        document[_V3_FIELD] = {"kind": "inline", "must_understand": False, "metadata": members}
    return document


def _members(group: Entry, depth: int = 0) -> Iterator[Entry]:
    """Leaves out unfinished saves, which are hidden, and whatever no reader could open."""
    for name in group.store.folders(group.key) if depth < MAX_GROUP_DEPTH else ():
        entry = None
        with contextlib.suppress(ValueError):
            entry = None if name.startswith(".") else read_entry(group.store, join(group.key, name))
        if entry and entry.zarr_format == group.zarr_format:
            yield entry
            if not entry.is_array:
                yield from _members(entry, depth + 1)
