"""Lists the members of groups and the files of folders, skipping links that form loops."""

from __future__ import annotations

import os
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import MAX_RANK
from slabwise.storage.locations import is_from_macos
from slabwise.storage.names import MAX_GROUP_DEPTH
from slabwise.storage.stores import FolderStore, Store

MAX_VISITS = 100


def leads_back(target: str, route: Iterable[str]) -> bool:
    """Whether a link's target is one of the folders that led to it, or holds one of them."""
    return any(os.path.join(folder, "").startswith(os.path.join(target, "")) for folder in route)


class Visits:
    """Counts how often a search reaches each folder, and raises above a limit.

    Links that form no loop can still double the number of routes at each level.
    """

    def __init__(self) -> None:
        self._counts = Counter[str]()

    def add(self, real_path: str) -> None:
        self._counts[real_path] += 1
        if self._counts[real_path] > MAX_VISITS:
            raise ValueError(
                f"links lead to {real_path} in more than the limit of {MAX_VISITS} ways; "
                "remove some, or open one array by its key"
            )


class FileState(NamedTuple):
    """A file as a listing shows it. The version is its modification time, or a server's tag."""

    path: str
    size: int
    version: int | str


def below(folder: str) -> Iterator[FileState]:
    """Yields all files below a folder, through links too, except those that macOS adds."""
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


class Search:
    """One search through the groups of a store."""

    def __init__(self, store: Store) -> None:
        self.store, self._visits = store, Visits()

    def members(self, key: str) -> list[str]:
        """The folders of a group that may be arrays or groups. Unfinished saves are hidden."""
        is_local = isinstance(self.store, FolderStore)
        names = self._without_loops(key) if is_local else self.store.folders(key)
        return [name for name in names if not (name.startswith(".") or is_from_macos(name))]

    def _without_loops(self, key: str) -> list[str]:
        parts = key.split("/")
        route = [self.store.guarded_path("/".join(parts[:n])) for n in range(len(parts) + 1)]
        self._visits.add(route[-1])
        with os.scandir(self.store.locate(key)) as found:
            entries = sorted(found, key=lambda entry: entry.name)
        names = []
        for entry in entries:
            if not entry.is_symlink():
                names += [entry.name] if entry.is_dir() else []
            elif not os.path.exists(entry.path):
                warn(f"{entry.path} is a link to something that does not exist, and is left out")
            elif entry.is_dir() and not leads_back(os.path.realpath(entry.path), route):
                names.append(entry.name)
        return names
