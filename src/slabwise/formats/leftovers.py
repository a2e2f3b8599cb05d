"""Finds and removes what killed saves and jobs have left."""

from __future__ import annotations

import os
import posixpath
import shutil
from collections.abc import Iterator
from typing import NamedTuple

from slabwise.formats.zarr.documents import ARRAY_DOCUMENT, read_entry
from slabwise.formats.zarr.writing.uploading import ASIDE, clear
from slabwise.storage.locations import PathLike, StorageOptions, as_text, is_url, local_path
from slabwise.storage.locks import locked
from slabwise.storage.remote.lease import LEASE, Lease, holder
from slabwise.storage.remote.store import RemoteStore, remote_store
from slabwise.storage.scratch.folders import abandoned
from slabwise.storage.staging import HIDDEN, MARKER, RESUMABLE, WHOLE, remove_draft, stems
from slabwise.storage.stores import join


class Leftover(NamedTuple):
    """What an unfinished save left. One that is `kept` says why."""

    path: str
    size_bytes: int
    is_resumable: bool
    kept: str = ""


def clean(
    path: PathLike,
    *,
    dry_run: bool = False,
    resumable: bool = False,
    storage_options: StorageOptions = None,
) -> list[Leftover]:
    """Removes what killed saves left of the target `path`, or anywhere in that folder.

    Given the scratch folder, it also removes the temporary files of killed processes.

    Returns all that it found, each with `path`, `size_bytes`, `is_resumable`, and in `kept` the
    reason if it must stay.

    It keeps saves that are running, an array's only whole copy, a finished save that could not be
    renamed, and unless `resumable` is true, what `save(resume=True)` could go on with.
    `dry_run` keeps all.

    >>> import slabwise as sw
    >>> sw.clean(".")
    []
    """
    if is_url(path):
        return list(_in_bucket(*remote_store(as_text(path), storage_options), dry_run, resumable))
    found = list(_in_scratch(local_path(path), dry_run))
    if os.path.exists(local_path(path)):
        found += _in_scratch(os.path.dirname(local_path(path)), dry_run, only_drafts=True)
    for stem, paths in _local_drafts(local_path(path)).items():
        with locked(f"{stem}.lock") as is_free:
            for draft in filter(os.path.lexists, paths):
                if draft.endswith(WHOLE) and draft.removesuffix(WHOLE) in paths:
                    continue
                found.append(own := _judged(stem, draft, is_free, resumable))
                if not (own.kept or dry_run):
                    (remove_draft if os.path.isdir(draft) else os.remove)(draft)
    return found


def _in_scratch(folder: str, dry_run: bool, only_drafts: bool = False) -> Iterator[Leftover]:
    """The drafts of appends and of regions are hidden scratch folders."""
    for path in abandoned(folder):
        if only_drafts and not os.path.basename(path).startswith("."):
            continue
        yield Leftover(path, _size_on_disk(path), False)
        if not dry_run:
            shutil.rmtree(path, ignore_errors=True)


def _local_drafts(path: str) -> dict[str, list[str]]:
    """The paths of the drafts of `path` and within it, by the stem of their hidden names."""
    own, drafts = list(stems(path)), dict[str, list[str]]()
    places = [os.path.dirname(stem) for stem in own if os.access(os.path.dirname(stem), os.R_OK)]
    listed = [(folder, name, False) for folder in places for name in os.listdir(folder)]
    for folder, folders, files in os.walk(path):
        listed += [(folder, name, True) for name in folders + files if name[0] == "."]
        # An array holds no drafts, and may hold millions of files.
        is_array = ARRAY_DOCUMENT[2] in files or (ARRAY_DOCUMENT[3] in files and folders == ["c"])
        folders[:] = [] if is_array else [name for name in folders if not HIDDEN.fullmatch(name)]
    for folder, name, is_inside in sorted(listed):
        match = HIDDEN.fullmatch(name)
        if match and (is_inside or os.path.join(folder, match[1]) in own):
            paths = drafts.setdefault(os.path.join(folder, match[1]), [])
            if match[3] != "lock":
                paths.append(os.path.join(folder, name))
    if not (drafts or os.path.exists(path)):
        raise FileNotFoundError(f"{path} does not exist, and no save to it has left anything")
    return drafts


def _judged(stem: str, draft: str, is_free: bool, removes_resumable: bool) -> Leftover:
    is_resumable = draft.endswith(RESUMABLE) and os.path.exists(os.path.join(draft, MARKER))
    is_only_copy = draft.endswith(".old") and not any(
        next(stems(entry.path)) == stem for entry in list(os.scandir(os.path.dirname(stem)))
    )
    kept = _reason(not is_free, is_only_copy, is_resumable and not removes_resumable)
    if os.path.exists(draft + WHOLE):
        kept = "it is a finished save whose rename was refused; rename it, or remove it yourself"
    return Leftover(draft, _size_on_disk(draft), is_resumable, kept)


def _size_on_disk(path: str) -> int:
    files = [os.path.join(folder, name) for folder, _, names in os.walk(path) for name in names]
    return sum(map(_size, files if os.path.isdir(path) else [path]))


def _size(path: str) -> int:
    try:
        return os.path.getsize(path)
    except FileNotFoundError:
        return 0


def _reason(is_running: bool, is_only_copy: bool, is_wanted: bool) -> str:
    if is_running:
        return "its save is still running"
    if is_only_copy and not is_wanted:
        return "it is the only whole copy of its array; rename it"
    return "it can be resumed" if is_wanted else ""


def _in_bucket(
    store: RemoteStore, key: str, dry_run: bool, removes_resumable: bool
) -> Iterator[Leftover]:
    # The draft of a replacement lies beside its target.
    parent, name = posixpath.split(store.url(key))
    if not parent.endswith(":"):
        store, key = RemoteStore(parent, store.connection), name
    beside = [n for n in store.folders("") if (m := ASIDE.fullmatch(n)) and m[1] == key]
    sizes = {join(top, n): size for top in (key, *beside) for n, size in store.sizes(top).items()}
    for draft, last in map(posixpath.split, sorted(sizes)):
        aside = ASIDE.fullmatch(posixpath.basename(draft))
        target = join(posixpath.dirname(draft), aside[1]) if aside else draft
        if last != MARKER or (not aside and read_entry(store, draft)):
            continue
        is_resumable = sizes[join(draft, MARKER)] > 0
        is_only_copy = bool(aside and read_entry(store, draft) and not read_entry(store, target))
        is_wanted = is_resumable and not removes_resumable
        kept = _reason(bool(holder(store, target)), is_only_copy, is_wanted)
        inside = (n for n in sizes if n.startswith(join(draft, "")) and not n.endswith(LEASE))
        yield Leftover(store.locate(draft), sum(map(sizes.__getitem__, inside)), is_resumable, kept)
        if not (kept or dry_run):
            with Lease(store, target):
                clear(store, draft)
