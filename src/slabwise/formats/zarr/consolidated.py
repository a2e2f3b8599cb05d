"""Consolidated metadata: a group's copy of every document below it, which other readers trust."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Sequence

from slabwise.formats.metadata.documents import read_json
from slabwise.formats.metadata.record import Json
from slabwise.formats.zarr.documents import (
    GROUP_DOCUMENT,
    V2_ATTRIBUTES,
    Entry,
    read_entry,
    write_group,
    write_json,
)
from slabwise.geometry.warning import warn
from slabwise.storage.names import MAX_GROUP_DEPTH
from slabwise.storage.searching import Search
from slabwise.storage.stores import Store, join

_V2_SUMMARY = ".zmetadata"
_V3_FIELD = "consolidated_metadata"


def is_consolidated(group: Entry) -> bool:
    if group.zarr_format == 3:
        return bool(group.document.get(_V3_FIELD))
    return group.store.stamp(join(group.key, _V2_SUMMARY)) is not None


def summarised_keys(group: Entry) -> list[str] | None:
    """The keys below a group, relative to it, if it has a summary."""
    if group.zarr_format == 3:
        summary = group.document.get(_V3_FIELD)
    else:
        summary = read_json(group.store, join(group.key, _V2_SUMMARY))
    if not (isinstance(summary, dict) and isinstance(summary.get("metadata"), dict)):
        return None
    keys = summary["metadata"]
    keys = keys if group.zarr_format == 3 else {key.rpartition("/")[0] for key in keys}
    return sorted(filter(None, keys), key=lambda key: (key.count("/"), key))


def renew_summaries(store: Store, keys: Sequence[str]) -> None:
    """Of those groups that have one, from which other readers would get old metadata.

    `keys` go from the top down.
    """
    for key in reversed(keys):
        if (group := read_entry(store, key)) and is_consolidated(group):
            consolidate(group)


def consolidate(group: Entry) -> None:
    """Writes the summary of a group anew.

    One that would be past the limits of a document is left out, since in version 3 the whole group
    could no longer be opened.
    """
    name = _V2_SUMMARY if group.zarr_format == 2 else GROUP_DOCUMENT[3]
    key, summary = join(group.key, name), _summary(group)
    try:
        write_json(group.store, key, summary)
    except ValueError:
        warn(
            "the attributes in a group are too large or nest too deeply to be consolidated, so "
            "its consolidated metadata is left out; open it in xarray with consolidated=False"
        )
        if group.zarr_format == 3:
            write_group(group.store, group.key, 3, group.attrs)
        elif is_consolidated(group):
            group.store.remove(key)


def _summary(group: Entry) -> Json:
    prefix, search = join(group.key, ""), Search(group.store)
    documents: Json = {}
    if group.zarr_format == 2:
        for entry in (group, *_members(group, search)):
            documents[entry.document_key.removeprefix(prefix)] = entry.document
            documents[join(entry.key, V2_ATTRIBUTES).removeprefix(prefix)] = entry.attrs
        return {"metadata": documents, "zarr_consolidated_format": 1}
    for entry in _members(group, search):
        documents[entry.key.removeprefix(prefix)] = _v3_document(entry, {})
    return _v3_document(group, documents)


def _v3_document(entry: Entry, members: Json) -> Json:
    document = {**entry.document, "attributes": entry.attrs}
    if not entry.is_array:
        document[_V3_FIELD] = {"kind": "inline", "must_understand": False, "metadata": members}
    return document


def _members(group: Entry, search: Search, depth: int = 0) -> Iterator[Entry]:
    """Leaves out unfinished saves, which are hidden, and whatever no reader could open."""
    for name in search.members(group.key) if depth < MAX_GROUP_DEPTH else ():
        entry = None
        with contextlib.suppress(ValueError):
            entry = read_entry(group.store, join(group.key, name))
        if entry and entry.zarr_format == group.zarr_format:
            yield entry
            if not entry.is_array:
                yield from _members(entry, search, depth + 1)
