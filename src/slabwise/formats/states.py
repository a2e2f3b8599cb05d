"""The paths, sizes and modification times of the files behind a source, without opening it."""

from __future__ import annotations

import itertools
import os
from collections.abc import Iterable, Iterator
from urllib.parse import urlsplit

from slabwise.formats import kinds
from slabwise.formats.paths import Request
from slabwise.formats.stacks import listing
from slabwise.storage.locations import existing_part, is_url
from slabwise.storage.remote.connection import Connection, shown
from slabwise.storage.remote.store import RemoteStore
from slabwise.storage.searching import FileState, below
from slabwise.storage.stamps import await_tick

DOCUMENTS = ("zarr.json", ".zarray", ".zattrs", ".zgroup", "attributes.json")


class Survey:
    """Collects the states of files, and looks at each path once however often it is asked."""

    def __init__(self) -> None:
        self._known: dict[str, list[FileState]] = {}

    def states(self, paths: Iterable[str], request: Request | None = None) -> list[FileState]:
        """A folder stands for all that is in it. `request` has what a URL needs to be read."""
        found = set()
        for path in paths:
            if path not in self._known:
                states = _remote(path, request) if is_url(path) else _local_after_tick(path)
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


def _local_after_tick(path: str) -> list[FileState]:
    """Where times are whole seconds, files that were written just now could change unnoticed."""
    states = list(_local(path))
    return list(_local(path)) if await_tick(int(own.version) for own in states) else states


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
        statuses = _statuses(store, DOCUMENTS) or _statuses(store, [""])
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
