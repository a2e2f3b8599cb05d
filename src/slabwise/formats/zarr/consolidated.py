"""Consolidated metadata: a group's copy of every document below it, which other readers trust."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator, Mapping, Sequence

from slabwise.formats.metadata.documents import read_json
from slabwise.formats.metadata.record import Json
from slabwise.formats.zarr.documents import (
    ARRAY_DOCUMENT,
    GROUP_DOCUMENT,
    V2_ATTRIBUTES,
    Entry,
    read_entry,
    write_group,
    write_json,
)
from slabwise.geometry.messages.warning import warn
from slabwise.storage.names import MAX_GROUP_DEPTH
from slabwise.storage.searching import Search
from slabwise.storage.stores import Store, join

_V2_SUMMARY = ".zmetadata"
_V3_FIELD = "consolidated_metadata"

Described = tuple[Json, Json]
"""The document of an array or a group, and its attributes."""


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
    """Rewrites the summary of each group that has one, lest other readers get old metadata.

    `keys` are those of the groups, from the top down.
    """
    for key in reversed(keys):
        if (group := read_entry(store, key)) and is_consolidated(group):
            consolidate(group)


def consolidate(group: Entry) -> None:
    """Writes the summary of a group anew.

    One that would be past the limits of a document is left out, since in version 3 the whole group
    could no longer be opened.
    """
    prefix = join(group.key, "")
    members = _members(group, Search(group.store))
    nodes = {entry.key.removeprefix(prefix): (entry.document, entry.attrs) for entry in members}
    name, summary = summary_of((group.document, group.attrs), nodes)
    key = join(group.key, name)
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


def summary_of(group: Described, members: Mapping[str, Described]) -> tuple[str, Json]:
    """The name of the file that holds the summary, and its content."""
    if group[0]["zarr_format"] == 3:
        documents = {key: _v3_document(*member, {}) for key, member in members.items()}
        return GROUP_DOCUMENT[3], _v3_document(*group, documents)
    documents = {}
    for key, (document, attrs) in {"": group, **members}.items():
        names = ARRAY_DOCUMENT if "shape" in document else GROUP_DOCUMENT
        documents |= {join(key, names[2]): document, join(key, V2_ATTRIBUTES): attrs}
    return _V2_SUMMARY, {"metadata": documents, "zarr_consolidated_format": 1}


def _v3_document(document: Json, attrs: Json, members: Json) -> Json:
    document = {**document, "attributes": attrs}
    if document["node_type"] == "group":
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
