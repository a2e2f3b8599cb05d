"""Finds the entry of a path or of an expression.

A path's entry has a record of its shape and metadata, so that a process that knows the state of
the file needs nothing else from the source.
"""

from __future__ import annotations

import contextlib
import functools
import json
import os
import sys
import weakref
from collections.abc import Iterator

from slabwise.array.expression import Expression
from slabwise.array.wrapping import from_reader
from slabwise.cache.description import Description
from slabwise.cache.entry import Entry, fits_in_memory, streams_held
from slabwise.cache.store_files import StoreFiles, all_unchanged
from slabwise.engine.fingerprints.fingerprint import (
    fingerprint,
    memory_digest,
    name_of,
    version_of,
)
from slabwise.formats import kinds
from slabwise.formats.paths import Request, file_at, open_file, open_path
from slabwise.formats.states import Survey, documents_above
from slabwise.graph.node import Node, substituted, walk
from slabwise.graph.nodes.sources import InMemory, Source, readers_of
from slabwise.storage.cache_folder import (
    FORMAT_VERSION,
    RECORD,
    Folder,
    Unstorable,
    mark_used,
)
from slabwise.storage.files import File
from slabwise.storage.locations import base_name, is_url
from slabwise.storage.stamps import digest

_copies = weakref.WeakValueDictionary[str, InMemory]()
"""By their digests, so that many subjects share one copy of a common operand."""


class KeyRequired(ValueError):
    """An expression holds something whose values the cache cannot vouch for."""


def entry_of_expression(
    folder: Folder, array: Expression, key: str | None, whole_bytes: int
) -> Entry:
    node, survey = array.node, Survey()
    name, version, unknown = fingerprint(node, survey, folder.renewed)
    if unknown and key is None:
        raise KeyRequired(
            f"the cache cannot tell when {' or '.join(unknown)} changes; name the entry with "
            'key="...". Give each array its own key, and change it whenever the array changes'
        )
    if key is not None or not isinstance(node, Source):
        name = name if key is None else digest(name, key)
        version = folder.renewed(name, version)
    if any(isinstance(leaf, InMemory) and leaf.size >= node.size for leaf in walk([node])):
        # Pieces that were fetched later might hold other values than the name stands for.
        whole_bytes = sys.maxsize
    replacements = [reader.replacements() for reader in readers_of([node])]
    about = Description.of(array, name, version)
    entry = Entry(folder, about, functools.partial(streams_held, node), whole_bytes)
    stores = StoreFiles.of(node, survey, keeps_listing=not entry.is_whole)
    memory = memory_digest(node) if entry.is_whole else None
    node = node if entry.is_whole else _with_own_operands(node)
    entry.opener = functools.partial(_unchanged, node, replacements, stores, memory)
    return entry


def _with_own_operands(root: Node) -> Node:
    """The expression on copies of its NumPy arrays, as checking them for each piece is slow."""
    copies: dict[Node, Node] = {}
    for leaf in walk([root]):
        if isinstance(leaf, InMemory):
            key = memory_digest(leaf)
            copies[leaf] = _copies.get(key) or _copies.setdefault(key, InMemory(leaf.values.copy()))
    return substituted([root], copies)[0]


@contextlib.contextmanager
def _unchanged(
    node: Node,
    replacements: list[int],
    stores: list[StoreFiles],
    memory: str | None,
    is_for_all: bool,
) -> Iterator[Node]:
    """An `Opener`, which raises rather than add new values to the old ones in the cache.

    `memory` is the digest of the NumPy operands of an entry that is kept whole.
    """
    if is_for_all and memory and memory_digest(node) != memory:
        raise ValueError("a NumPy array was changed after it was cached; cache it again")
    # A part of an entry that is kept whole is read past the cache, and needs no listing.
    is_stored = is_for_all or memory is None
    with all_unchanged(stores if is_stored else []), streams_held(node, is_for_all):
        yield node
    for reader, count in zip(readers_of([node]), replacements):
        if reader.replacements() != count:
            raise OSError(f"{reader.name} was changed after it was cached; cache it again")


class SeenPath:
    """A source, and the state in which its files were seen. Only a miss touches them again."""

    def __init__(self, request: Request, key: str | None = None) -> None:
        self.request, self._survey = request, Survey()
        self.name = name_of(request) if key is None else digest(name_of(request), key)
        states = self._survey.states(request.sources, request)
        self.stored_bytes = sum(state.size for state in states)
        self.seen = self._state(self._survey)
        self._is_one_file = len(states) == 1 and (
            is_url(request.name) or os.path.isfile(request.name)
        )
        self._array: Expression | None = None
        self._stores: tuple[Node | None, list[StoreFiles]] = None, []
        self._stale_version: str | None = None
        self._known_version: str | None = None

    def _state(self, survey: Survey) -> str:
        sources = self.request.sources
        return version_of([*sources, *documents_above(sources[0])], self.request, survey)

    def _version(self, folder: Folder, paths: tuple[str, ...], survey: Survey) -> str:
        return folder.renewed(self.name, version_of(paths, self.request, survey))

    def check_record(self, folder: Folder) -> None:
        """Drops the record if a file that the named one refers to has changed."""
        survey, self._survey = self._survey, Survey()
        if about := self.recorded(folder):
            with contextlib.suppress(FileNotFoundError):
                if self._version(folder, about.paths, survey) == about.version:
                    self._known_version = about.version
                    return
            # The system may refuse to remove it.
            self._stale_version = about.version
            folder.discard(self.name)

    def known_version(self, folder: Folder) -> str | None:
        """The version of all its files, or None if only opening the source could tell.

        Unlike `seen`, it covers the files that a header refers to.
        """
        if self._known_version is None and (about := self.recorded(folder)):
            self._known_version = about.version
        return self._known_version

    def is_cached(self, folder: Folder) -> bool:
        return bool(self.recorded(folder)) or folder.holds_values(self.name)

    def known_bytes(self, folder: Folder) -> int:
        return about.nbytes if (about := self.recorded(folder)) else 0

    def recorded(self, folder: Folder) -> Description | None:
        try:
            with open(path := folder.path(self.name, RECORD), encoding="utf-8") as file:
                record = json.load(file)
            if (record["version"], record["seen"]) != (FORMAT_VERSION, self.seen):
                return None
            mark_used(path)
            about = Description.from_json(record["array"])
            return None if about.version == self._stale_version else about
        except (OSError, ValueError, TypeError, KeyError):
            return None

    def entry(self, folder: Folder, whole_bytes: int) -> Entry:
        """A source without a record is opened, and unless it is large, fetched at the same time."""
        if (about := self.recorded(folder)) is None:
            with folder.making(folder.path(self.name, RECORD)):
                about = self.recorded(folder) or self._first_fetched(folder, whole_bytes)
        self._known_version = about.version
        return Entry(folder, about, self.opener, whole_bytes)

    def _first_fetched(self, folder: Folder, whole_bytes: int) -> Description:
        # If the values may be there already, only the header is read at first.
        is_new = not folder.holds_values(self.name)
        held_bytes = min(whole_bytes, folder.max_bytes // 2) if is_new else None
        with self._opened(held_bytes, Survey()) as (array, is_held):
            paths = readers_of([array.node])[0].paths
            version = self._version(folder, paths, Survey())
            about = Description.of(array, self.name, version)
            opener = functools.partial(streams_held, array.node) if is_new else self.opener
            Entry(folder, about, opener, sys.maxsize if is_held else whole_bytes).fetch()
        record = {"version": FORMAT_VERSION, "seen": self.seen, "array": about.to_json()}
        try:
            folder.add_bytes(folder.path(self.name, RECORD), json.dumps(record).encode())
        except Unstorable as problem:
            folder.warn_once(about.label, problem)
        return about

    @contextlib.contextmanager
    def opener(self, is_for_all: bool) -> Iterator[Node]:
        survey = Survey()
        with self._opened(sys.maxsize if is_for_all else None, survey) as (array, _):
            stores = [] if is_for_all else self._stores_of(array.node, survey)
            with all_unchanged(stores):
                yield array.node

    def _stores_of(self, node: Node, survey: Survey) -> list[StoreFiles]:
        """The listings of the stores behind `node`. Threads may each have opened their own node."""
        opened, stores = self._stores
        if opened is not node:
            if stores := StoreFiles.of(node, survey, keeps_listing=True):
                self._check_state(survey)
            self._stores = node, stores
        return stores

    @contextlib.contextmanager
    def _opened(self, whole_bytes: int | None, survey: Survey) -> Iterator[tuple[Expression, bool]]:
        """A file that will be needed whole is read in one go, header and all."""
        if self._array is None or whole_bytes:
            self._check_state(survey)
        if whole_bytes is not None and (file := self._file_to_hold(whole_bytes)):
            with file.held():
                yield from_reader(*open_file(file, self.request.key)), True
        else:
            array = self._array = self._array or self.open()
            yield array, False
            if readers_of([array.node])[0].replacements():
                # Pieces of the store that took its place must not join those in the cache.
                self._array = None
                self._check_state(Survey())

    def _check_state(self, survey: Survey) -> None:
        if self._state(survey) != self.seen:
            raise OSError(f"{self.request.name} was changed after it was opened; open it again")

    def open(self) -> Expression:
        return from_reader(*open_path(*self.request))

    @property
    def is_gzipped(self) -> bool:
        return base_name(self.request.sources[0]).endswith(".gz")

    def _file_to_hold(self, whole_bytes: int) -> File | None:
        source = self.request.source
        if not (isinstance(source, str) and self._is_one_file):
            return None
        kind = kinds.kind_by_name(base_name(source))
        if kind is None or not kind.is_common:
            return None
        # h5py reads a local file itself, and tifffile looks for its companions only then.
        if kind in (kinds.HDF5, kinds.TIFF) and not is_url(source):
            return None
        if self.stored_bytes > whole_bytes and not self.is_gzipped:
            return None
        file = file_at(source, self.request.options)
        return file if fits_in_memory(file) else None
