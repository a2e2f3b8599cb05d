"""The public `Cache`."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import sys
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.wrapping import is_lazy, to_expression
from slabwise.cache.blocks import mappings
from slabwise.cache.copies import local_copy
from slabwise.cache.entry import LARGE_BYTES, Entry, entry_behind
from slabwise.cache.sources import SeenPath, entry_of_expression
from slabwise.cache.torchio_layout import as_torchio_reads, uses_torchio_2
from slabwise.cache.warming import Fetch, run_fetches
from slabwise.formats.kinds import is_image_path
from slabwise.formats.paths import Request
from slabwise.geometry.messages.text import format_bytes, parse_bytes
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.tuning import tuning
from slabwise.runtime.threads import for_each
from slabwise.storage.cache_folder import Folder, default_folder
from slabwise.storage.locations import PathLike, local_path

LOOKED_AT_AT_ONCE = 16
"""Asking a network file system about a file is mostly waiting."""


class CacheInfo(NamedTuple):
    """What `Cache.info` returns. The sizes are in bytes."""

    folder: str
    entries: int
    size: int
    max_size: int


class Cache:
    """Keeps arrays on a local disk, so that all processes together read their source once.

    `folder` is by default `SLABWISE_CACHE`, or else one in the scratch folder that only this user
    can read. Past `max_size`, by default 80% of the room on that disk, what was used longest ago
    is evicted. Entries are memory-mapped, unless `compress` trades some speed for room.

    >>> import numpy as np, slabwise as sw
    >>> _ = sw.asarray(np.arange(4)).save("slow.npy")
    >>> cache = sw.Cache("cache", max_size="1GB")
    >>> cache("slow.npy")[1:].compute(), cache.info().entries
    (array([1, 2, 3]), 1)
    """

    @explaining_keywords
    def __init__(
        self,
        folder: PathLike | None = None,
        *,
        max_size: str | float | None = None,
        compress: bool = False,
    ) -> None:
        if isinstance(folder, str) and re.fullmatch(r"[0-9.]+ ?[kKMGT]i?B", folder):
            raise ValueError(f"{folder!r} looks like a size; pass it as max_size={folder!r}")
        max_bytes = None if max_size is None else parse_bytes(max_size)
        path = local_path(default_folder() if folder is None else folder)
        self._folder = Folder(path, max_bytes, bool(compress))

    @property
    def folder(self) -> str:
        return self._folder.parent

    @property
    def max_size(self) -> int:
        return self._folder.max_bytes

    def __repr__(self) -> str:
        return f"Cache({self.folder!r}, max_size={format_bytes(self.max_size)!r})"

    def __call__(self, source: Any, *, key: str | None = None, refresh: bool = False) -> Array:
        """The values and metadata of a path, a URL or an array, served from the cache.

        Up to 64 MB, or a compressed stream, is fetched now. A larger array is fetched chunk by
        chunk as it is used. The entry is found by the expression and by its files' paths, sizes
        and modification times, which are looked at now and not again. An expression with a
        function or an array type of your own also needs a `key` that no other array has. `refresh`
        drops the entry first, and with it whatever was cached of expressions on it.
        """
        if key is not None and not isinstance(key, str):
            raise TypeError(f"key must be a string, not {type(key).__name__}")
        entry = self._entry(_seen(source, key), key, tuning.cached_at_once_bytes, refresh)
        entry.fetch()
        meta = entry.about.meta if _is_path(source) else to_expression(source).meta
        return Array(Expression(entry.as_expression().node, meta))

    def _entry(
        self, source: SeenPath | Expression, key: str | None, whole_bytes: int, refresh: bool
    ) -> Entry:
        if isinstance(source, SeenPath):
            if refresh:
                self._folder.refresh(source.name)
            source.check_record(self._folder)
            return source.entry(self._folder, whole_bytes)
        entry = entry_behind(source.node)
        if entry is None or entry.folder.parent != self.folder:
            entry = entry_of_expression(self._folder, source, key, whole_bytes)
            if refresh:
                self._folder.refresh(entry.about.name)
                entry = entry_of_expression(self._folder, source, key, whole_bytes)
        elif refresh:
            self._folder.refresh(name := entry.about.name)
            about = replace(entry.about, version=self._folder.renewed(name, entry.about.version))
            entry = Entry(self._folder, about, entry.opener, whole_bytes)
        return entry

    @explaining_keywords
    def warm(self, *sources: Any, threads: int = 8) -> None:
        """Fetches paths, arrays, subjects, lists of them, or all that a `Patches` will read.

        `threads` are fetched at once. If one fails, the others are still fetched.
        """
        if not isinstance(threads, int) or threads < 1:
            raise ValueError(f"threads must be a whole number from 1 on, not {threads!r}")
        fetches: list[Fetch] = []
        found: list[Any] = []
        for source in _flattened(sources):
            if hasattr(source, "_fetches"):
                fetches += source._fetches(self)
            else:
                found.append(source)

        def look_at(number: int) -> None:
            source, size = found[number], 0
            # The error comes again in the fetch, which lets the others go on.
            with contextlib.suppress(OSError):
                source = _seen(source, None)
                size = source.stored_bytes if isinstance(source, SeenPath) else source.node.nbytes
            found[number] = Fetch(functools.partial(self._warm_one, source), size)

        for_each(look_at, range(len(found)), min(LOOKED_AT_AT_ONCE, len(found)))
        fetches += found
        needed = run_fetches(fetches, threads)
        if needed > self.max_size:
            warn(
                f"the arrays need {format_bytes(needed)} and max_size is "
                f"{format_bytes(self.max_size)}, so only some of them are in the cache"
            )

    def _warm_one(self, source: Any) -> int:
        seen = source if isinstance(source, SeenPath) else _seen(source, None)
        entry = self._entry(seen, None, LARGE_BYTES, refresh=False)
        entry.fetch(with_pieces=True)
        return entry.stored_bytes()

    def file(self, path: PathLike) -> str:
        """The path of a local copy of a file, a folder or a URL, under its own name.

        A header's data file is copied with it. The copy may be evicted like any entry, so ask for
        it each time that you open it, and do not change it.
        """
        return local_copy(self._folder, Request.of(path))

    def torchio_reader(self, path: PathLike) -> tuple[Any, NDArray[np.float64]]:
        """A `reader=` for TorchIO's images, in the layout and dtype of TorchIO's own reader."""
        values, affine = as_torchio_reads(self._entry(_seen(path, None), None, LARGE_BYTES, False))
        return sys.modules["torch"].from_numpy(values) if uses_torchio_2() else values, affine

    def info(self) -> CacheInfo:
        """The folder, the number of entries, their bytes, and the limit."""
        items = self._folder.items()
        names = {os.path.dirname(item.path) for item in items if not item.is_record}
        return CacheInfo(self.folder, len(names), sum(item.size for item in items), self.max_size)

    def clear(self) -> None:
        """Removes all entries, and nothing else in the folder. Arrays in use fetch theirs again."""
        mappings.drop()
        self._folder.clear()


def names_an_image(value: Any) -> bool:
    """Whether a subject's value is an image's path, or a list of them to be stacked."""
    if isinstance(value, list | tuple):
        return bool(value) and all(map(is_image_path, value))
    return is_image_path(value)


def _is_path(source: Any) -> bool:
    first = source[0] if isinstance(source, list | tuple) and source else source
    return isinstance(first, str | os.PathLike)


def _seen(source: Any, key: str | None) -> SeenPath | Expression:
    return SeenPath(Request.of(source), key) if _is_path(source) else to_expression(source)


def _flattened(sources: Iterable[Any]) -> Iterator[Any]:
    for source in sources:
        if isinstance(source, Mapping):
            yield from (v for v in source.values() if names_an_image(v) or is_lazy(v))
        elif isinstance(source, Iterable) and not (
            isinstance(source, str | bytes)
            or hasattr(source, "dtype")
            or hasattr(source, "_fetches")
        ):
            yield from _flattened(source)
        else:
            yield source
