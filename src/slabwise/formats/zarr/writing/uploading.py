"""Saves Zarr to an object store, which cannot rename.

Each shard is built in scratch space and uploaded as soon as it is complete. The metadata goes
last, so an unfinished save is no array. A marker object says that such leftovers are ours, and
lets the next save clear them. An array that replaces another is uploaded aside; only then is the
old one removed and the new one copied over it, by the server.
"""

from __future__ import annotations

import contextlib
import functools
import os
import posixpath
import re
import threading
from collections.abc import Callable, Iterable, Iterator

from slabwise.formats.zarr.documents import Entry, read_entry
from slabwise.formats.zarr.reading.opening import descendants
from slabwise.formats.zarr.writing.staged_writes import StagedWrite
from slabwise.formats.zarr.writing.target import PART_OF_A_GROUP, PART_OF_AN_ARRAY, Target
from slabwise.formats.zarr.writing.transactions import Transaction
from slabwise.geometry.messages.remedies import spelled
from slabwise.runtime.prefetch import Prefetcher, Request
from slabwise.runtime.threads import for_each
from slabwise.storage.remote.lease import LEASE, Lease
from slabwise.storage.remote.store import RemoteStore
from slabwise.storage.scratch.folders import ScratchFolder
from slabwise.storage.staging import MARKER, RESUMABLE, naming_failures
from slabwise.storage.stores import Store, join

ASIDE = re.compile(r"\.(.*)\.(?:[0-9a-f]{8}|resume)\.partial", re.S)
_DOCUMENTS = (".zattrs", ".zmetadata", ".zarray", ".zgroup", "zarr.json")
"""In the order of writing."""
_UPLOADING_BYTES = 2**26
"""Files wait beyond this, because the client holds what it sends in memory."""


class RemoteTarget(Target):
    """Checks what lies at a key of an object store, which has no folders, by listing it."""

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


class UploadingWrite(StagedWrite):
    """Builds files in scratch space, and uploads each in the background while the work goes on."""

    draft: RemoteStore

    def __init__(self, target: str, draft: RemoteStore, lease: Lease) -> None:
        with naming_failures(target):
            self._scratch = ScratchFolder()
        self.folder, self.draft, self._lease = self._scratch.path, draft, lease
        self._background, self._changed = Prefetcher(), threading.Condition()
        self._uploading: dict[str, int] = {}
        self._error: BaseException | None = None

    def put(self, key: str) -> None:
        # Small files count as larger ones, which limits how many are sent at once.
        size = max(os.path.getsize(self.path_of(key)), _UPLOADING_BYTES // self.draft.concurrency)
        with self._changed:
            while self._uploading and sum(self._uploading.values()) + size > _UPLOADING_BYTES:
                self._changed.wait()
            if self._error:
                raise self._error
            upload = Request(key, functools.partial(self._upload, key))
            self._background.add(self, [upload], self.draft.concurrency)
            self._uploading[key] = size

    def _upload(self, key: str) -> None:
        """Keeps its error for `put` and `wait`, since the prefetcher would drop it."""
        try:
            self._lease.check()
            self.draft.upload(self.path_of(key), key)
            os.remove(self.path_of(key))
        except BaseException as error:
            self._error = self._error or error
        with self._changed:
            self._uploading.pop(key, None)
            self._changed.notify_all()

    def wait(self) -> None:
        with self._changed:
            self._changed.wait_for(lambda: not self._uploading)
        if self._error:
            raise self._error

    def close(self) -> None:
        """Waits for the uploads first, so that none arrives after the draft has been cleared."""
        with contextlib.suppress(Exception):
            self.wait()
        self._scratch.remove()


class RemoteTransaction(Transaction):
    """Uploads to the target itself, or beside it if an array is there, under a lease."""

    def __init__(self, target: RemoteTarget, overwrite: bool, resumes: bool) -> None:
        self._target, self._store, self._overwrite = target, target.store, overwrite
        self.path, self.zarr_format = target.path, target.zarr_format
        self._is_aside, self._resumes, self._is_kept = False, resumes, False
        self._lease, self._cleanup = Lease(target.store, target.key), contextlib.ExitStack()

    def begin(self) -> None:
        self._target.check(self._overwrite)
        self._cleanup.enter_context(self._lease)
        self._draft = self._choose_draft()
        has_checkpoint = _has_checkpoint(self._draft)
        if has_checkpoint and not (self._resumes or self._overwrite):
            raise FileExistsError(
                f"{self.path} is an unfinished save; pass {spelled('resume')} to go on with it, "
                f"or pass {spelled('overwrite')} to start afresh"
            )
        if not (has_checkpoint and self._resumes):
            clear(self._draft, "")
            self._draft.put(MARKER, b"")
        self._cleanup.callback(self._discard)
        self.staged = self.batch_stager()()
        self._cleanup.callback(self.staged.close)

    def _choose_draft(self) -> RemoteStore:
        url, connection = self._store.url(self._target.key), self._store.connection
        parent, name = posixpath.split(url)
        ending = RESUMABLE if self._resumes else f"{os.urandom(4).hex()}.partial"
        aside, has_parent = RemoteStore(f"{parent}/.{name}.{ending}", connection), parent[-1] != ":"
        replaces = bool(read_entry(self._store, self._target.key))
        if replaces and not has_parent:
            raise ValueError(f"cannot replace {self.path}, which is a whole bucket")
        self._is_aside = replaces or (self._resumes and has_parent and _has_checkpoint(aside))
        return aside if self._is_aside else RemoteStore(url, connection)

    def batch_stager(self) -> Callable[[], StagedWrite]:
        return functools.partial(UploadingWrite, self.path, self._draft, self._lease)

    def commit(self) -> None:
        self.staged.wait()
        for rank in _ranked(self.documents().sizes("")):
            for key in rank:
                self.staged.put(key)
            self.staged.wait()
        if self._is_aside:
            self._replace(self._draft)
        self._is_kept = True
        self._store.remove(join(self._target.key, MARKER))
        self._target.create_groups()
        self._target.update_summaries()

    def _replace(self, draft: RemoteStore) -> None:
        def copy(name: str) -> None:
            store.copy(draft.url(name), join(key, name))

        store, key = self._store, self._target.key
        self._target.check(self._overwrite)
        names = [name for name in draft.sizes("") if name != MARKER]
        store.put(join(key, MARKER), b"")
        # From here on the draft is the only whole array, and must outlive a failure.
        self._is_kept = True
        try:
            clear(store, key, keeps_marker=True)
            for rank in _ranked(names):
                for_each(copy, rank, min(len(rank), store.concurrency))
        except OSError as error:
            raise OSError(f"{error}; the new array is whole in {draft.path}") from None
        clear(draft, "")

    def _discard(self) -> None:
        with contextlib.suppress(OSError):
            if not (self._is_kept or (self._resumes and _has_checkpoint(self._draft))):
                self._lease.check()
                clear(self._draft, "")

    def abort(self) -> None:
        self._cleanup.close()

    def saved(self) -> tuple[Store, str]:
        return self._store, self._target.key


def _names(store: RemoteStore, key: str) -> list[str]:
    return [name for name in store.sizes(key) if name != LEASE]


def _has_checkpoint(draft: RemoteStore) -> bool:
    status = draft.connection.status(draft.url(MARKER))
    return bool(status and status[0])


def _ranked(names: Iterable[str]) -> list[list[str]]:
    """Data, then the documents of ever fewer levels, so that none describes what is not there."""
    ranks: dict[tuple[int, ...], list[str]] = {}
    for name in names:
        base = posixpath.basename(name)
        rank = (-name.count("/"), _DOCUMENTS.index(base)) if base in _DOCUMENTS else ()
        ranks.setdefault(rank, []).append(name)
    return [ranks[rank] for rank in sorted(ranks)]


def clear(store: RemoteStore, key: str, keeps_marker: bool = False) -> None:
    """The documents go first and the marker last."""
    names = _names(store, key)
    for batch in reversed(_ranked(name for name in names if name != MARKER)):
        for_each(lambda name: store.remove(join(key, name)), batch, store.concurrency)
    if MARKER in names and not keeps_marker:
        store.remove(join(key, MARKER))
