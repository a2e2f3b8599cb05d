"""Tells what a path, a URL or a list of them names, and opens it."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from slabwise.formats import kinds
from slabwise.formats.container import MAX_KEYS_SHOWN, Container, KeyNeeded, Opened, not_a_group
from slabwise.formats.folder_images import image_files
from slabwise.formats.metadata.unapplied import warn_of_attributes
from slabwise.formats.stacks import listing
from slabwise.formats.stacks.gaps import in_checked_order
from slabwise.formats.stacks.listing import Listing
from slabwise.formats.stacks.stack import open_stack
from slabwise.formats.zarr import ome
from slabwise.formats.zarr.documents import (
    ARRAY_DOCUMENT,
    GROUP_DOCUMENT,
    is_zarr_folder,
    read_entry,
    split_at_root,
)
from slabwise.formats.zarr.groups import ZarrGroup
from slabwise.formats.zarr.reading.objects import located
from slabwise.formats.zarr.reading.opening import find_entry, items, open_zarr
from slabwise.geometry.messages.warning import ignoring_warnings
from slabwise.storage import zips
from slabwise.storage.files import File
from slabwise.storage.locations import (
    PathLike,
    StorageOptions,
    as_text,
    base_name,
    existing_part,
    is_url,
    named_path,
    refuse_options,
)
from slabwise.storage.locks import between_updates
from slabwise.storage.remote.connection import Connection, shown
from slabwise.storage.remote.store import RemoteStore, is_store_name, remote_store
from slabwise.storage.stamps import Stamp, Watch, local_stamp
from slabwise.storage.stores import FolderStore, Store, clean_key, join

Sources = PathLike | Sequence[PathLike]
Key = str | int | None

_N5_DOCUMENT = "attributes.json"
_N5_ROOT = re.compile(r".*?\.n5(?=[/\\]|$)", re.IGNORECASE)


class Request(NamedTuple):
    """The arguments of `open_path`, in a form that holds in any working folder."""

    source: str | tuple[str, ...]
    key: Key = None
    level: int = 0
    options: StorageOptions = None

    @classmethod
    def of(
        cls, source: Sources, key: Key = None, level: int = 0, options: StorageOptions = None
    ) -> Request:
        if not isinstance(source, list | tuple):
            return cls(_absolute(source), key, level, options)
        if not source:
            raise ValueError("the list of files is empty")
        return cls(tuple(map(_absolute, source)), key, level, options)

    @property
    def sources(self) -> tuple[str, ...]:
        return (self.source,) if isinstance(self.source, str) else self.source

    @property
    def name(self) -> str:
        first, more = self.sources[0], len(self.sources) - 1
        first = shown(first) if is_url(first) else first
        return f"{first} and {more:,} more" if more else first


def _absolute(path: Any) -> str:
    return as_text(path) if is_url(path) else named_path(path)


class InStore(NamedTuple):
    """The location of an array or a group in a Zarr or N5 store."""

    store: Store
    key: str
    is_n5: bool = False


class InFile(NamedTuple):
    """The location of an array or a group in one file."""

    file: File
    kind: kinds.Kind
    key: Key


class InFiles(NamedTuple):
    """The location of an array that is stacked from a list of files."""

    listing: Listing
    name: str
    keeps_order: bool


def find(
    source: Sources | Store, key: Key, options: StorageOptions = None
) -> InStore | InFile | InFiles:
    if isinstance(source, Store):
        return InStore(source, "" if key is None else clean_key(key))
    if isinstance(source, list | tuple):
        request = Request.of(source)
        return InFiles(Listing(list(request.sources), (len(source),)), request.name, True)
    inner = "" if key is None else clean_key(key)
    if is_url(source):
        return _find_remote(as_text(source), key, inner, options)
    refuse_options(source, options)
    path = named_path(source)
    if not os.path.lexists(path):
        return _find_missing(path, key, inner)
    if os.path.basename(path) in {*ARRAY_DOCUMENT.values(), *GROUP_DOCUMENT.values(), _N5_DOCUMENT}:
        path = os.path.dirname(path)
    if not os.path.isdir(path):
        return _in_file(File(path), key, inner)
    root, outer = split_at_root(path := os.path.realpath(path))
    if is_zarr_folder(root) or is_zarr_folder(os.path.join(path, inner)):
        return InStore(FolderStore(root), join(outer, inner).rstrip("/"))
    if (match := _N5_ROOT.match(path)) or _is_unnamed_n5(path):
        root = match[0] if match else path
        return InStore(FolderStore(root), clean_key(f"{path.removeprefix(root)}/{inner}"), True)
    paths = image_files(path)
    return InFiles(Listing(paths, (len(paths),)), path, False)


def _is_unnamed_n5(folder: str) -> bool:
    if not os.path.isfile(os.path.join(folder, _N5_DOCUMENT)):
        return False
    return not any(map(kinds.has_common_suffix, listing.visible(os.listdir(folder))))


def _in_file(file: File, key: Key, inner: str) -> InStore | InFile:
    kind = kinds.kind_of(file)
    if kind is kinds.ZIP and not all(name.endswith(".npy") for name in zips.members(file)):
        return InStore(zips.ZipStore(file), inner)
    return InFile(file, kind, key)


def _find_missing(path: str, key: Key, inner: str) -> InStore | InFile | InFiles:
    """A path that does not exist may be a glob, a pattern, or a file and a key: "scan.h5/raw"."""
    outer = existing_part(path)
    if os.path.isfile(outer):
        inner = clean_key(f"{path.removeprefix(outer)}/{inner}")
        return _in_file(File(outer), inner, inner)
    if listing.is_template(path.removeprefix(outer)):
        return InFiles(listing.expand(path), path, listing.has_fields(path.removeprefix(outer)))
    raise FileNotFoundError(f"{path} does not exist")


def _find_remote(url: str, key: Key, inner: str, options: StorageOptions) -> InStore | InFile:
    store, outer = remote_store(url, options)
    whole = RemoteStore(url, store.connection)
    if kinds.kind_by_name(base_name(url)):
        return _in_file(whole.as_file(), key, inner)
    if not is_store_name(store.path) and not read_entry(store, ""):
        with contextlib.suppress(FileNotFoundError, PermissionError):
            if kinds.kind_by_content(file := whole.as_file()) or kinds.installed_kind(file):
                return _in_file(file, key, inner)
    is_n5 = store.path.lower().endswith(".n5")
    return InStore(store, join(outer, inner).rstrip("/"), is_n5)


def key_for_labels(source: Any) -> Key:
    """Labels are a PNG's indices, and not the colours that its palette gives them."""
    first = source[0] if isinstance(source, list | tuple) and source else source
    if not isinstance(first, str | os.PathLike):
        return None
    if not (kinds.kind_by_name(base_name(first)) or is_url(first)):
        # Opening it will raise the same error.
        with contextlib.suppress(OSError, ValueError):
            found = find(first, None)
            first = found.listing.paths[0] if isinstance(found, InFiles) else first
    is_png = kinds.kind_by_name(base_name(first)) is kinds.PNG
    return kinds.PNG.load().INDICES if is_png else None


def open_path(source: Sources, key: Key, level: int, options: StorageOptions = None) -> Opened:
    place, key, options = located(source, key, options)
    if isinstance(place, str | os.PathLike) and not is_url(place):
        path = named_path(place)
        if any(kinds.kind_by_name(name) is kinds.HDF5 for name in path.split(os.sep)):
            return between_updates(existing_part(path), lambda: _open(place, key, level, options))
    return _open(place, key, level, options)


def _open(place: Sources | Store, key: Key, level: int, options: StorageOptions) -> Opened:
    found = find(place, key, options)
    if isinstance(found, InFiles):
        reader, meta = _open_files(found, key, level, options)
    else:
        reader, meta = _open_one(found, level)
    if not isinstance(place, Store):
        reader.request = Request.of(place, key, level, options)
    return reader, meta


def open_file(file: File, key: Key = None) -> Opened:
    return _open_one(_in_file(file, key, ""), 0)


def _open_one(found: InStore | InFile, level: int, is_member: bool = False) -> Opened:
    if isinstance(found, InFile):
        is_part = is_member and found.kind is kinds.TIFF
        settings = {"is_alone": True} if is_part else {}
        reader, meta = found.kind.open(found.file, found.key, level, **settings)
    elif found.is_n5:
        from slabwise.formats.n5 import open_n5

        reader, meta = open_n5(found.store, found.key, level)
    else:
        reader, meta = open_zarr(found.store, found.key, level)
    warn_of_attributes(reader.name, meta)
    return reader, meta


def _open_files(found: InFiles, key: Key, level: int, options: StorageOptions) -> Opened:
    paths = found.listing.paths
    first = find(paths[0], key, options)
    kind = first.kind if isinstance(first, InFile) else None
    if kind is kinds.DICOM and found.listing.names in ((None,), ("z",)):
        files = [file_at(path, options) for path in paths]
        series: Callable[..., Opened] = kinds.DICOM.load().open_series
        return series(files, found.name, key, level, found.keeps_order)
    if kind is kinds.TIFF and isinstance(first, InFile) and not found.keeps_order:
        # The files may be one OME-TIFF, which knows its own axes.
        whole: Opened | None = kind.load().open_if_whole(first.file, paths, key, level)
        if whole:
            return whole
    if not found.keeps_order:
        ordered = found.listing._replace(paths=in_checked_order(found.name, paths))
        found = found._replace(listing=ordered)
    watch = Watch(functools.partial(_file_stamp, options))
    opener = functools.partial(_member, key, level, options)
    return open_stack(found.listing, found.name, opener, watch)


def _file_stamp(options: StorageOptions, path: str, since: float) -> Stamp | None:
    """None for a store, whose reader watches its own chunks."""
    if not is_url(path):
        file = existing_part(path)
        return local_stamp(file) if os.path.isfile(file) else None
    if kinds.kind_by_name(base_name(path)):
        return RemoteStore(path, Connection(path, options)).stamp("", since)
    return None


def file_at(path: str, options: StorageOptions) -> File:
    return RemoteStore(path, Connection(path, options)).as_file() if is_url(path) else File(path)


def open_member(path: str, key: Key) -> Opened:
    """One file of a stack, without the others that its metadata may name."""
    return _member(key, 0, None, path)


def _member(key: Key, level: int, options: StorageOptions, path: str) -> Opened:
    found = find(path, key, options)
    if isinstance(found, InFiles):
        return _open_files(found, key, level, options)
    return _open_one(found, level, is_member=True)


def open_container(source: PathLike, key: str | None, options: StorageOptions = None) -> Container:
    found = find(*located(source, key, options))
    if isinstance(found, InStore) and found.is_n5:
        from slabwise.formats.n5 import N5Group

        return N5Group(found.store, found.key)
    if isinstance(found, InStore):
        return ZarrGroup(found.store, found.key)
    if isinstance(found, InFiles):
        raise not_a_group(str(source))
    return found.kind.open_container(found.file, "" if found.key is None else clean_key(found.key))


def keys_to_choose(source: PathLike, key: str | None, options: StorageOptions = None) -> list[str]:
    """All the images or arrays that a container holds, if opening it needs one of their keys."""
    try:
        with ignoring_warnings():
            open_path(source, key, 0, options)
    except KeyNeeded as error:
        keys = list(error.keys)
    else:
        return []
    if len(keys) > MAX_KEYS_SHOWN and isinstance(found := find(source, key, options), InStore):
        # The error lists only the first ones of a store.
        if found.is_n5:
            keys = open_container(source, key, options).contents().arrays
        else:
            entries = items(group := find_entry(found.store, found.key))
            keys = [entry.key.removeprefix(join(group.key, "")) for entry in entries]
    return [f"{key}/{own}" if key else own for own in keys]


def is_group(source: PathLike, key: str | None, options: StorageOptions = None) -> bool:
    """Whether a path and a key name a Zarr group, or another container of several arrays."""
    found = find(source, key, options)
    if isinstance(found, InStore) and not found.is_n5:
        entry = find_entry(found.store, found.key)
        return not entry.is_array and not ome.is_image(entry)
    if isinstance(found, InFiles):
        return False
    if isinstance(found, InFile) and found.kind.holds_fields:
        return not found.key
    try:
        _open_one(found, 0)
    except KeyNeeded:
        return True
    return False
