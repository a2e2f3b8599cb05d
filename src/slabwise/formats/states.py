"""The paths, sizes and modification times of the files behind a source, without opening it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

from slabwise.formats import kinds
from slabwise.formats.paths import Request
from slabwise.formats.stacks import listing
from slabwise.geometry.regions import MAX_RANK
from slabwise.storage.locations import existing_part, is_from_macos, is_url
from slabwise.storage.names import MAX_GROUP_DEPTH
from slabwise.storage.remote.connection import Connection, shown
from slabwise.storage.remote.store import RemoteStore
from slabwise.storage.searching import Visits, leads_back

_DOCUMENTS = ("zarr.json", ".zarray", ".zattrs", ".zgroup", "attributes.json")


class FileState(NamedTuple):
    path: str
    size: int
    version: int | str


class Survey:
    """Looks at each path once, however often it is asked."""

    def __init__(self) -> None:
        self._known: dict[str, list[FileState]] = {}

    def states(self, paths: Iterable[str], request: Request | None = None) -> list[FileState]:
        """A folder stands for all that is in it. `request` has what a URL needs to be read."""
        found = set()
        for path in paths:
            if path not in self._known:
                states = _remote(path, request) if is_url(path) else _local(path)
                self._known[path] = list(states)
            found.update(self._known[path])
        return sorted(found)


def documents_above(path: str) -> list[str]:
    """The local files in which an image may state the spacing of its level at `path`."""
    if is_url(path) or not os.path.isdir(path):
        return []
    parent = os.path.dirname(path)
    places = itertools.product((parent, os.path.dirname(parent)), ("zarr.json", ".zattrs"))
    return list(filter(os.path.isfile, itertools.starmap(os.path.join, places)))


def _local(path: str) -> Iterator[FileState]:
    outer = existing_part(path)
    if os.path.isfile(outer):
        # What is left of the path is a key in that file.
        status = os.stat(outer)
        yield FileState(os.path.realpath(outer), status.st_size, status.st_mtime_ns)
    elif os.path.isdir(path):
        yield from below(os.path.realpath(path))
    elif listing.is_template(path.removeprefix(outer)):
        for member in listing.expand(path).paths:
            yield from _local(member)
    else:
        raise FileNotFoundError(f"{path} does not exist")


def below(folder: str) -> Iterator[FileState]:
    """Links are followed. What macOS adds to a folder is left out."""
    return _below(folder, (os.path.realpath(folder),), Visits())


def _below(folder: str, route: tuple[str, ...], visits: Visits) -> Iterator[FileState]:
    """`route` has the real paths of the folders that led here, and of this one."""
    if len(route) > (deepest := MAX_GROUP_DEPTH + MAX_RANK) + 1:
        raise ValueError(f"folders nest more than {deepest} deep in {folder}")
    visits.add(route[-1])
    with os.scandir(folder) as found:
        entries = [entry for entry in found if not is_from_macos(entry.name)]
    for entry in entries:
        if entry.is_dir():
            real = os.path.join(route[-1], entry.name)
            if not (entry.is_symlink() and leads_back(real := os.path.realpath(real), route)):
                yield from _below(entry.path, (*route, real), visits)
        elif entry.is_file():
            status = entry.stat()
            yield FileState(entry.path, status.st_size, status.st_mtime_ns)


def _remote(name: str, request: Request | None) -> Iterator[FileState]:
    """Over HTTP a store cannot be listed, so there its metadata stands for it."""
    urls = [source for source in request.sources if is_url(source)] if request else []
    url = name
    if urls and name not in urls:
        # Readers name their files without the password or the signature.
        like = next((other for other in urls if shown(other) == name), urls[0])
        url = urlsplit(like)._replace(path=urlsplit(name).path).geturl()
    connection = Connection(url, request.options if request else None)
    store = RemoteStore(_outer_file(url) or url, connection)
    if _outer_file(url):
        statuses = _statuses(store, [""])
    elif store.can_list:
        statuses = store.statuses("")
    else:
        statuses = _statuses(store, _DOCUMENTS) or _statuses(store, [""])
    if not statuses:
        raise FileNotFoundError(f"{shown(url)} does not exist")
    return (FileState(store.locate(key), *status) for key, status in statuses.items())


def _outer_file(url: str) -> str | None:
    """The URL up to a name with a file format's suffix. What follows is a key in that file."""
    parts = urlsplit(url)
    names = parts.path.split("/")
    for number, name in enumerate(names, 1):
        if kinds.kind_by_name(name):
            return parts._replace(path="/".join(names[:number])).geturl()
    return None


def _statuses(store: RemoteStore, keys: Iterable[str]) -> dict[str, tuple[int, str]]:
    return {key: found for key in keys if (found := store.connection.status(store.url(key)))}
