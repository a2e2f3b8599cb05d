"""Saves Zarr to an object store, which cannot rename.

Each shard is built in scratch space and uploaded as soon as it is complete. The metadata goes
last, so an unfinished save is no array. A marker object says that such leftovers are ours, and
lets the next save clear them. An array that replaces another is uploaded aside; only then is the
old one removed and the new one copied over it, by the server.
"""

from __future__ import annotations

import contextlib
import os
import posixpath
import re
import shutil
import threading
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor

from slabwise.formats.zarr.documents import Entry, read_entry
from slabwise.formats.zarr.drops import Drop, RemoteDrop
from slabwise.formats.zarr.opening import descendants
from slabwise.formats.zarr.places import Place
from slabwise.formats.zarr.target import PART_OF_A_GROUP, PART_OF_AN_ARRAY, Target
from slabwise.geometry.remedies import spelled
from slabwise.runtime.threads import for_each
from slabwise.storage.remote.lease import LEASE, Lease
from slabwise.storage.remote.store import RemoteStore
from slabwise.storage.staging import MARKER, RESUMABLE, naming_failures
from slabwise.storage.stores import Store, join

ASIDE = re.compile(r"\.(.*)\.(?:[0-9a-f]{8}|resume)\.partial", re.S)
_DOCUMENTS = (".zattrs", ".zmetadata", ".zarray", ".zgroup", "zarr.json")
"""In the order of writing."""
_UPLOADS = 8
_UPLOADING_BYTES = 2**26
"""Files wait beyond this, because the client holds what it sends in memory."""


class RemoteTarget(Target):
    store: RemoteStore

    def check(self, overwrite: bool) -> None:
        if self.key and not read_entry(self.store, ""):
            present = self.store.folders("") + self.store.file_names("")
            if set(present) - {self.key.partition("/")[0]}:
                raise self._not_a_group(self.store.path)
        names = _names(self.store, self.key)
        if names and not (MARKER in names and not read_entry(self.store, self.key)):
            self._check_existing(overwrite, is_file="" in names, is_empty=False)

    def _foreign_files(self, entry: Entry) -> Iterator[str]:
        members = [entry] if entry.is_array else [entry, *descendants(entry)]
        is_array = {member.key: member.is_array for member in members}
        for name in _names(self.store, self.key):
            owner, parts = join(self.key, name), []
            while owner not in is_array:
                owner, _, part = owner.rpartition("/")
                parts.append(part)
            pattern = PART_OF_AN_ARRAY if is_array[owner] else PART_OF_A_GROUP
            if name != MARKER and not all(map(pattern.fullmatch, parts)):
                yield name


class RemotePlace(Place):
    def __init__(self, target: RemoteTarget, overwrite: bool, scratch: str, resumes: bool) -> None:
        self._target, self._store, self._overwrite = target, target.store, overwrite
        self.path, self.zarr_format = target.path, target.zarr_format
        self.folder = os.path.join(scratch, f"slabwise-{os.urandom(8).hex()}")
        self._pool = ThreadPoolExecutor(_UPLOADS, "slabwise")
        self._room = threading.Condition()
        self._uploading: dict[Future[None], int] = {}
        self._errors: list[BaseException] = []
        self._draft: tuple[RemoteStore, str] | None = None
        self._is_aside, self._resumes, self._scratch = False, resumes, scratch
        self._lease, self._cleanup = Lease(target.store, target.key), contextlib.ExitStack()

    def begin(self) -> None:
        self._target.check(self._overwrite)
        self._cleanup.enter_context(self._lease)
        store, key = self._store, self._target.key
        parent, name = posixpath.split(store.url(key))
        ending = RESUMABLE if self._resumes else f"{os.urandom(4).hex()}.partial"
        aside, has_parent = (
            RemoteStore(f"{parent}/.{name}.{ending}", store.connection),
            parent[-1] != ":",
        )
        if read_entry(store, key) or (self._resumes and has_parent and _has_record(aside, "")):
            if not has_parent:
                raise ValueError(f"cannot replace {self.path}, which is a whole bucket")
            store, key, self._is_aside = aside, "", True
        has_record = _has_record(store, key)
        if has_record and not (self._resumes or self._overwrite):
            raise FileExistsError(
                f"{self.path} is an unfinished save; pass {spelled('resume')} to go on with it, "
                f"or pass {spelled('overwrite')} to start afresh"
            )
        with naming_failures(self.path):
            os.makedirs(self.folder, mode=0o700)
        if not (has_record and self._resumes):
            clear(store, key)
            store.put(join(key, MARKER), b"")
        self._draft = store, key

    def drop(self) -> tuple[Drop, str]:
        assert self._draft
        return RemoteDrop(self._draft[0], self._lease, self._scratch), self._draft[1]

    def finished(self, path: str) -> None:
        size = max(os.path.getsize(path), _UPLOADING_BYTES // (2 * _UPLOADS))
        with self._room:
            while self._uploading and sum(self._uploading.values()) + size > _UPLOADING_BYTES:
                self._room.wait()
            if self._errors:
                raise self._errors[0]
            self._uploading[upload := self._pool.submit(self._upload, path)] = size
        upload.add_done_callback(self._uploaded)

    def _upload(self, path: str) -> None:
        assert self._draft
        store, key = self._draft
        self._lease.check()
        store.upload(path, join(key, os.path.relpath(path, self.folder).replace(os.sep, "/")))
        os.remove(path)

    def _uploaded(self, upload: Future[None]) -> None:
        with self._room:
            if not upload.cancelled() and (error := upload.exception()):
                self._errors.append(error)
            del self._uploading[upload]
            self._room.notify_all()

    def draft(self) -> tuple[Store, str]:
        assert self._draft
        with self._room:
            self._room.wait_for(lambda: not self._uploading)
        if self._errors:
            raise self._errors[0]
        return self._draft

    def commit(self) -> None:
        assert self._draft
        self.draft()
        left = [os.path.join(at, name) for at, _, names in os.walk(self.folder) for name in names]
        _documents_last(self._upload, [path.replace(os.sep, "/") for path in left])
        if self._is_aside:
            self._replace(self._draft[0])
        self._draft = None
        self._store.remove(join(self._target.key, MARKER))
        self._target.create_groups()
        self._target.update_summaries()

    def _replace(self, draft: RemoteStore) -> None:
        store, key = self._store, self._target.key
        self._target.check(self._overwrite)
        names = [name for name in draft.sizes("") if name != MARKER]
        store.put(join(key, MARKER), b"")
        # From here on the draft is the only whole array, and must outlive a failure.
        self._draft = None
        try:
            clear(store, key, keeps_marker=True)
            _documents_last(lambda name: store.copy(draft.url(name), join(key, name)), names)
        except OSError as error:
            raise OSError(f"{error}; the new array is whole in {draft.path}") from None
        clear(draft, "")

    def abort(self) -> None:
        self._pool.shutdown(cancel_futures=True)
        shutil.rmtree(self.folder, ignore_errors=True)
        with self._cleanup, contextlib.suppress(OSError):
            if self._draft and not (self._resumes and _has_record(*self._draft)):
                self._lease.check()
                clear(*self._draft)

    def saved(self) -> tuple[Store, str]:
        return self._store, self._target.key


def _names(store: RemoteStore, key: str) -> list[str]:
    return [name for name in store.sizes(key) if name != LEASE]


def _has_record(store: RemoteStore, key: str) -> bool:
    status = store.connection.status(store.url(join(key, MARKER)))
    return bool(status and status[0])


def _ranked(names: Iterable[str]) -> list[list[str]]:
    """Data, then the documents of ever fewer levels, so that none describes what is not there."""
    ranks: dict[tuple[int, ...], list[str]] = {}
    for name in names:
        base = posixpath.basename(name)
        rank = (-name.count("/"), _DOCUMENTS.index(base)) if base in _DOCUMENTS else ()
        ranks.setdefault(rank, []).append(name)
    return [ranks[rank] for rank in sorted(ranks)]


def _documents_last(function: Callable[[str], None], names: Iterable[str]) -> None:
    for batch in _ranked(names):
        for_each(function, batch, min(len(batch), RemoteStore.concurrency))


def clear(store: RemoteStore, key: str, keeps_marker: bool = False) -> None:
    """The documents go first and the marker last."""
    names = _names(store, key)
    for batch in reversed(_ranked(name for name in names if name != MARKER)):
        for_each(lambda name: store.remove(join(key, name)), batch, store.concurrency)
    if MARKER in names and not keeps_marker:
        store.remove(join(key, MARKER))
