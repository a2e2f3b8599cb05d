"""Turns the user's subjects into cached, prepared arrays.

Every source is looked at once, when the dataset is made. What was seen travels to the workers, so
that they touch a source only to fetch it.
"""

from __future__ import annotations

import contextlib
import functools
import os
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.wrapping import is_lazy, to_expression
from slabwise.cache.core import LOOKED_AT_AT_ONCE, names_an_image
from slabwise.cache.description import Description
from slabwise.cache.entry import LARGE_BYTES, Entry, entry_behind
from slabwise.cache.sources import KeyRequired, SeenPath, entry_of_expression
from slabwise.formats.paths import Request, key_for_labels
from slabwise.formats.wrapped import library_of
from slabwise.geometry.messages.warning import warn
from slabwise.graph.node import Node, walk
from slabwise.graph.nodes.sources import InMemory, readers_of
from slabwise.runtime.threads import for_each
from slabwise.storage.cache_folder import Folder
from slabwise.training.plain_values import copied, is_unchanged
from slabwise.training.prepare_cache import UNKNOWN_SUBJECT, PrepareCache

RESERVED = ("subject", "corner")
_READING_ERRORS = (FileNotFoundError, PermissionError, OSError, ValueError, TypeError, KeyError)
_LARGEST_CHUNK_BYTES = 2**23
"""A source with larger chunks can hardly be read in part."""

Opened = dict[str, Any]
"""A subject's images as expressions, and its plain values."""


@contextlib.contextmanager
def naming(number: int, name: str, file: str = "") -> Iterator[None]:
    """Puts the subject and the image into the message of an error from reading.

    The new error takes one argument, since PyTorch rebuilds it from its message.
    """
    try:
        yield
    except _READING_ERRORS as error:
        if str(error).startswith(f"subject {number}"):
            raise
        kind = next(kind for kind in _READING_ERRORS if isinstance(error, kind))
        where = f" ({file})" if file and file not in str(error) else ""
        message = error.args[0] if kind is KeyError and error.args else error
        raise kind(f"subject {number}, {name!r}{where}: {message}") from error


@contextlib.contextmanager
def noting(role: str, number: int) -> Iterator[None]:
    """Surrounds the user's own function, whose errors keep their type and traceback."""
    try:
        yield
    except Exception as error:
        error.add_note(f"This happened in {role}, on subject {number}.")
        raise


def file_of(array: Expression) -> str:
    return next((reader.name for reader in readers_of([array.node])), "")


class Subjects:
    """A dataset's subjects as the user gave them. `open` gives one's arrays, after `prepare`."""

    def __init__(
        self,
        subjects: Sequence[Mapping[str, Any]],
        labels: Sequence[str],
        rank: int | None,
        prepare: Callable[[dict[str, Any]], Mapping[str, Any]] | None,
        folder: Folder | None,
        caches_all: bool,
        key: str | None = None,
    ) -> None:
        """`rank` is the number of spatial axes, if the size says it. `key` names `prepare`."""
        self.folder, self._caches_all, self._key = folder, caches_all or key is not None, key
        self._labels, self._rank, self._prepare = labels, rank, prepare
        self._least_rank = min(rank or 2, 2)
        self._run = os.urandom(16).hex()
        self._prepare_cache: PrepareCache | None = None
        self.check_prepared: Callable[[Opened, Opened], None] | None = None
        """Is shown each subject before and after `prepare`."""
        if prepare and folder:
            with contextlib.suppress(OSError):
                self._prepare_cache = PrepareCache(
                    folder, None if key is None else (key, tuple(labels), rank)
                )
        self._given = [self._classified(s, n, "a subject") for n, s in enumerate(subjects)]
        for name in () if prepare else labels:
            if not any(isinstance(s.get(name), Expression | Request) for s in self._given):
                raise ValueError(f"labels names {name!r}, but no subject has such an image")
        for_each(self._look_at, range(len(self)), min(LOOKED_AT_AT_ONCE, len(self)))

    def __len__(self) -> int:
        return len(self._given)

    def given(self, number: int) -> Mapping[str, Any]:
        return self._given[number]

    def listed_files(self, number: int, name: str) -> int:
        """The length of an image's list of files, or 0 if it was not given as a list."""
        value = self._given[number].get(name)
        is_list = isinstance(value, SeenPath) and not isinstance(value.request.source, str)
        return len(value.request.sources) if is_list else 0  # type: ignore[union-attr]

    def _classified(self, subject: Any, number: int, role: str) -> dict[str, Any]:
        """Turns image paths into requests and arrays into expressions. The rest stay plain."""
        if not isinstance(subject, Mapping):
            raise TypeError(
                f"subject {number}: {role} must be a dict such as {{'image': path}}, "
                f"not {type(subject).__name__}"
            )
        found: dict[str, Any] = {}
        for name, value in subject.items():
            if name in RESERVED:
                raise ValueError(f"subject {number}: items have their own {name!r}; rename yours")
            with naming(number, name):
                if library_of(value) == "torchio":
                    raise TypeError("give a TorchIO image's path, and name label maps in labels=")
                if library_of(value) in ("nibabel", "SimpleITK"):
                    raise TypeError("give the image's path, which is then read only when needed")
                if names_an_image(value):
                    key = key_for_labels(value) if name in self._labels else None
                    found[name] = Request.of(value, key)
                elif (
                    hasattr(value, "dtype") and len(getattr(value, "shape", ())) >= self._least_rank
                ):
                    found[name] = to_expression(value)
                elif is_lazy(value):
                    found[name] = np.asarray(value)[()]
                else:
                    found[name] = os.fspath(value) if isinstance(value, os.PathLike) else value
        if not any(isinstance(value, Request | Expression) for value in found.values()):
            raise ValueError(
                f"subject {number} has no image among {list(found)}; give arrays, paths with an "
                "image's suffix, or sw.open(path) for any other path"
            )
        return found

    def _look_at(self, number: int) -> None:
        subject = self._given[number]
        for name, value in subject.items():
            with naming(number, name):
                if isinstance(value, Request):
                    subject[name] = seen = SeenPath(value)
                    if self.folder:
                        seen.check_record(self.folder)
                elif isinstance(value, Expression):
                    subject[name] = self._cached(value, number, name)

    def source_bytes(self, number: int) -> int:
        return sum(
            value.stored_bytes if isinstance(value, SeenPath) else value.node.nbytes
            for value in self._given[number].values()
            if isinstance(value, SeenPath | Expression)
        )

    def known_bytes(self, number: int) -> int:
        """The size of a subject's cached arrays, as far as is known without touching a source."""
        assert self.folder
        return sum(
            value.known_bytes(self.folder) if isinstance(value, SeenPath) else value.node.nbytes
            for value in (self._prepared_before(number) or self._given[number]).values()
            if isinstance(value, SeenPath | Expression)
        )

    def entry_for(self, array: Expression, number: int, name: str, stage: str) -> Entry:
        """The cache entry of a subject's image. `stage` is "given", "prepared" or "index".

        If the cache cannot tell when the array changes, only this dataset will find the entry.
        With a key, what `prepare` made is named by the key and the subject instead.
        """
        assert self.folder
        try:
            return entry_of_expression(self.folder, array, None, LARGE_BYTES)
        except KeyRequired:
            owner: object = self._run, number
            if self._prepare_cache and stage == "prepared":
                owner = self._prepare_cache.lasting_name(number, self._given[number]) or owner
            elif self._key is not None and stage == "given":
                warn(UNKNOWN_SUBJECT)
            key = repr((owner, (name, stage)))
            return entry_of_expression(self.folder, array, key, LARGE_BYTES)

    def _cached(
        self, array: Expression, number: int, name: str, stage: str = "given"
    ) -> Expression:
        node = array.node
        is_kept = self._key is not None and stage == "prepared"
        if not self.folder or (isinstance(node, InMemory) and not is_kept) or entry_behind(node):
            return array
        is_from_cache = stage == "prepared" and any(map(entry_behind, walk([node])))
        if not (self._caches_all or is_from_cache or _is_costly(node)):
            return array
        return replace(self.entry_for(array, number, name, stage).as_expression(), meta=array.meta)

    def _from_path(self, path: SeenPath) -> Expression:
        folder = self.folder
        if not (folder and (self._caches_all or path.is_gzipped or path.is_cached(folder))):
            array = path.open()
            if not (folder and _is_costly(array.node)):
                return array
        return path.entry(folder, LARGE_BYTES).as_expression()

    def _raw(self, number: int) -> Opened:
        subject = dict(self._given[number])
        for name, value in subject.items():
            if isinstance(value, SeenPath):
                with naming(number, name, value.request.name):
                    subject[name] = self._from_path(value)
        arrays = {name: value for name, value in subject.items() if isinstance(value, Expression)}
        lists = [name for name in arrays if self.listed_files(number, name)]
        ranks = (len(arrays[name].meta.spatial_axes) for name in arrays if name not in lists)
        rank = self._rank or min(ranks, default=0)
        subject |= {name: _with_channels(arrays[name], rank) for name in lists}
        return self._with_kinds(subject)

    def _with_kinds(self, subject: Opened) -> Opened:
        for name in self._labels:
            if isinstance(array := subject.get(name), Expression):
                subject[name] = replace(array, meta=replace(array.meta, kind="labels"))
        return subject

    def open(self, number: int) -> Opened:
        if self._prepare is None:
            return self._raw(number)
        if (earlier := self._prepared_before(number)) is not None:
            return earlier
        raw = self._raw(number)
        subject = self._prepared(number, raw)
        if self.check_prepared:
            self.check_prepared(raw, subject)
        for name, value in subject.items():
            if isinstance(value, Expression):
                with naming(number, name, file_of(value)):
                    subject[name] = self._stored(value, number, name, raw)
        _demote(raw, subject)
        if self._prepare_cache:
            self._prepare_cache.put(number, subject, self._given[number])
        return subject

    def _stored(self, array: Expression, number: int, name: str, raw: Opened) -> Expression:
        """What `prepare` computed itself goes to the cache too, and is not kept in memory."""
        given = set(walk([value.node for value in raw.values() if isinstance(value, Expression)]))
        is_eager = any(
            isinstance(node, InMemory) and node not in given and node.size >= array.node.size
            for node in walk([array.node])
        )
        if self.folder and is_eager:
            first = self.entry_for(array, number, name, "prepared")
            first.fetch(with_pieces=True)
            opener = functools.partial(self._prepared_again, number, name, first.about)
            return Entry(self.folder, first.about, opener, LARGE_BYTES).as_expression()
        array = self._cached(array, number, name, "prepared")
        if entry := entry_behind(array.node):
            entry.fetch()
        return array

    def _prepared(self, number: int, raw: Opened) -> Opened:
        assert self._prepare
        with noting("prepare", number), _naming_unopened_paths(raw):
            result = self._prepare(
                {k: Array(v) if isinstance(v, Expression) else copied(v) for k, v in raw.items()}
            )
        subject = self._classified(result, number, "what prepare returns")
        for name, value in subject.items():
            if isinstance(value, Request):
                raise TypeError(
                    f"subject {number}, {name!r}: prepare returned the path {value.name}; put it "
                    "in the subject, or open it with sw.open"
                )
            if name in raw and is_unchanged(value, raw[name]):
                # The prepare cache need not store a value that is the subject's own.
                subject[name] = raw[name]
        for name in self._labels:
            if name not in subject and not any(name in given for given in self._given):
                raise ValueError(
                    f"labels names {name!r}, but no subject has such an image, and prepare made "
                    f"none for subject {number}"
                )
        return self._with_kinds(subject)

    @contextlib.contextmanager
    def _prepared_again(
        self, number: int, name: str, about: Description, is_for_all: bool
    ) -> Iterator[Node]:
        """The `Opener` of an entry that the prepare cache names, but that has been evicted."""
        raw = self._raw(number)
        subject = self._prepared(number, raw)
        array = subject.get(name)
        entry = entry_behind(array.node) if isinstance(array, Expression) else None
        if entry and entry.about.name == about.name:
            # It was passed through, and reading it would wait for this very fetch.
            with entry.opener(is_for_all) as node:
                yield node
            return
        if not isinstance(array, Expression) or (
            self.entry_for(array, number, name, "prepared").about.name != about.name
        ):
            raise ValueError(
                "prepare gave another result this time; put what is random in transform"
            )
        yield array.node
        _demote(raw, subject)

    def _prepared_before(self, number: int) -> Opened | None:
        if not self._prepare_cache:
            return None

        def opener_for(name: str, about: Description, is_raw: bool) -> Any:
            again = functools.partial(self._prepared_again, number, name, about)
            return self._given[number][name].opener if is_raw else again

        return self._prepare_cache.get(number, self._given[number], opener_for)


def _with_channels(stack: Expression, rank: int) -> Expression:
    """The files of a list are channels, unless patches of `rank` axes need them as planes."""
    meta = stack.meta
    files, *own = meta.axes
    if files.name or len({0, *meta.spatial_axes}) == rank:
        return stack
    files = replace(files, name="c" if meta.find("c") is None else None, is_space=False)
    return replace(stack, meta=replace(meta, axes=(files, *own)))


def _is_costly(node: Node) -> bool:
    """Whether a patch would cost much more than its own bytes."""
    return (
        node.has_barrier
        or node.has_halo
        or any(
            reader.stream_order
            or (
                not reader.reads_parts
                and (reader.chunks == reader.shape or reader.chunk_bytes > _LARGEST_CHUNK_BYTES)
            )
            for reader in readers_of([node])
        )
    )


def _demote(raw: Opened, prepared: Opened) -> None:
    """Has the sources that `prepare` replaced evicted first. Until then another may use them."""

    def entries(subject: Opened) -> dict[str, Entry]:
        nodes = (value.node for value in subject.values() if isinstance(value, Expression))
        return {entry.about.name: entry for entry in map(entry_behind, nodes) if entry}

    for name, entry in entries(raw).items():
        if name not in entries(prepared):
            entry.demote()


@contextlib.contextmanager
def _naming_unopened_paths(subject: Mapping[str, Any]) -> Iterator[None]:
    """`prepare` may open such a path itself, so it is only named when that fails."""
    try:
        yield
    except Exception as error:
        for name, value in subject.items():
            if isinstance(value, str) and os.path.exists(value):
                error.add_note(
                    f"{name!r} has no image's suffix, so prepare got it as text; if it is an "
                    "image, put sw.open(path) in the subject"
                )
        raise
