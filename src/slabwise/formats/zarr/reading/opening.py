"""Finds the array that a store, a key and a level name."""

from __future__ import annotations

import contextlib
import itertools
from collections import deque
from collections.abc import Iterator
from dataclasses import replace

from slabwise.formats.container import (
    MAX_KEYS_SHOWN,
    check_level,
    no_such_key,
    several_arrays,
)
from slabwise.formats.zarr import ome
from slabwise.formats.zarr.attributes import read_meta
from slabwise.formats.zarr.consolidated import summarised_keys
from slabwise.formats.zarr.documents import Entry, read_entry
from slabwise.formats.zarr.reading.fallback import FallbackReader
from slabwise.formats.zarr.reading.reader import ZarrReader
from slabwise.formats.zarr.reading.spec import UnusualLayout
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.space import Fill, Meta
from slabwise.graph.reader import Reader
from slabwise.storage.files import removed
from slabwise.storage.names import MAX_GROUP_DEPTH
from slabwise.storage.searching import Search
from slabwise.storage.stores import Store, clean_key, join

MAX_SERIES = 10_000


def open_zarr(store: Store, key: str, level: int) -> tuple[Reader, Meta]:
    return open_array(level_entry(_only_item(find_entry(store, key)), level))


def level_entry(entry: Entry, level: int) -> Entry:
    """The array of an image's level. A plain array is its own level 0."""
    keys = ome.level_keys(entry) if ome.is_image(entry) else [entry.key]
    check_level(entry.path, level, len(keys))
    if ome.is_image(entry):
        array = read_entry(entry.store, keys[level])
        if array is None or not array.is_array:
            raise FileNotFoundError(
                f"{entry.path} lists the level {keys[level]!r}, which is missing"
            )
        return array
    return entry


def open_array(entry: Entry) -> tuple[Reader, Meta]:
    try:
        reader: Reader = ZarrReader(entry)
    except UnusualLayout:
        reader = FallbackReader(entry)
    fill = Fill.NULL if entry.document.get("fill_value") is None else reader.fill_value
    meta = replace(read_meta(entry, reader.shape), fill_value=fill)
    if image := enclosing_image(entry.store, entry.key):
        meta = ome.level_meta(image, entry.key, reader.shape, meta)
        reader.channel_displays, names = ome.channel_displays(image), meta.names or ()
        reader.channel_axis = names.index("c") if "c" in names else None
    return reader, meta


def enclosing_image(store: Store, key: str) -> Entry | None:
    """The multiscale image that the array `key` may be a level of."""
    for _ in range(2):  # some writers put each level in a group of its own
        if not key:
            break
        key = key.rpartition("/")[0]
        if (group := read_entry(store, key)) and ome.is_image(group):
            return group
    return None


def find_entry(store: Store, key: str) -> Entry:
    if entry := read_entry(store, key):
        return entry
    root = read_entry(store, "")
    if root is None and store.concurrency > 1:
        raise FileNotFoundError(
            f"{store.locate(key)} does not exist, or is not a Zarr store; "
            "give a remote folder's images as a list"
        )
    if root is None:
        raise ValueError(
            f"{store.path} is not a Zarr store: it has no zarr.json, .zarray or .zgroup"
        )
    if root.is_array:
        raise KeyError(f"{store.path} is a single array, and has no key {key!r}")
    raise no_such_key(store.path, key, _keys(root))


def descendants(group: Entry) -> Iterator[Entry]:
    """Every array and group below a group, nearest first."""
    if not group.store.can_list and (keys := summarised_keys(group)) is not None:
        yield from filter(None, (_listed(group, clean_key(key)) for key in keys))
        return
    pending, search = deque([(group, 0)]), Search(group.store)
    while pending:
        parent, depth = pending.popleft()
        for name in _member_names(parent, search):
            if name.startswith(".") or not (entry := _member(parent, name)):
                continue
            yield entry
            if not entry.is_array:
                if depth >= MAX_GROUP_DEPTH:
                    raise ValueError(
                        f"groups nest more than {MAX_GROUP_DEPTH} deep in {group.path}"
                    )
                pending.append((entry, depth + 1))
    # Members that went out of reach meanwhile have looked like folders of some other kind.
    if group.document and not group.store.stamp(group.document_key):
        raise removed(group.path)


def _listed(group: Entry, name: str) -> Entry | None:
    """A member that the group's metadata promises."""
    if (entry := read_entry(group.store, join(group.key, name))) is None:
        warn(f"{group.path} lists {name!r}, which is missing or out of reach, and is left out")
    return entry


def _member_names(group: Entry, search: Search) -> list[str]:
    if group.store.can_list:
        return search.members(group.key)
    if names := ome.member_names(group) or _series(group):
        return names
    with contextlib.suppress(PermissionError):
        return search.members(group.key)
    return []


def _series(group: Entry) -> list[str]:
    """bioformats2raw lists its images in the group OME, or else numbers them from 0."""
    if not ome.is_bioformats2raw(group):
        return []
    described = read_entry(group.store, join(group.key, "OME"))
    if described and (names := ome.listed_series(described)):
        return [name for name in names if _listed(group, name)]
    numbers = map(str, range(MAX_SERIES + 1))
    names = list(itertools.takewhile(lambda name: _member(group, name), numbers))
    if len(names) > MAX_SERIES:
        raise ValueError(
            f"{group.path} has more than the limit of {MAX_SERIES:,} series; open one by its key"
        )
    return names


def items(group: Entry) -> Iterator[Entry]:
    """The multiscale images below a group, and the arrays that are not their levels."""
    levels = set(ome.level_keys(group) if ome.is_image(group) else ())
    for entry in descendants(group):
        if ome.is_image(entry):
            levels.update(ome.level_keys(entry))
        if ome.is_image(entry) or (entry.is_array and entry.key not in levels):
            yield entry


def _member(group: Entry, name: str) -> Entry | None:
    key = join(group.key, name)
    entry = read_entry(group.store, key)
    if entry is None and ome.is_plate(group):
        # Some writers leave a plate's rows as plain folders.
        return replace(group, key=key, document={}, attrs={})
    return entry


def _only_item(entry: Entry) -> Entry:
    if entry.is_array or ome.is_image(entry):
        return entry
    found = items(entry)
    first = next(found, None)
    if first is None and not entry.store.can_list:
        raise unlisted(entry)
    if first is None:
        raise ValueError(f"{entry.path} is a Zarr group that holds no array")
    # An image's own labels do not make it one of several.
    if any(not other.key.startswith(f"{first.key}/") for other in found):
        raise several_arrays(entry.path, _keys(entry))
    return first


def unlisted(group: Entry) -> ValueError:
    return ValueError(
        f"the server does not list what {group.path} holds, and the group has no consolidated "
        "metadata; open one array, by its key"
    )


def _keys(group: Entry) -> list[str]:
    keys = ome.level_keys(group) if ome.is_image(group) else []
    keys += [entry.key for entry in itertools.islice(items(group), MAX_KEYS_SHOWN + 1)]
    return [key.removeprefix(join(group.key, "")) for key in keys]
