"""Builds a Zarr array or group as a draft, and puts it at its target in one step.

There is one transaction for each kind of target. An object store's is in `uploading.py`.
"""

from __future__ import annotations

import contextlib
import functools
import glob
import json
import os
import shutil
import zipfile
from abc import ABC, abstractmethod
from collections.abc import Callable

from slabwise.formats.zarr.documents import read_entry
from slabwise.formats.zarr.writing.staged_writes import RenamingWrite, StagedWrite
from slabwise.formats.zarr.writing.target import Target
from slabwise.storage.files import File
from slabwise.storage.locks import write_lock
from slabwise.storage.staging import (
    MARKER,
    StagedFile,
    StagedFolder,
    already_there,
    hidden_beside,
    naming_failures,
    naming_late_failures,
    rename,
    resumable_beside,
)
from slabwise.storage.stores import FolderStore, Store, join
from slabwise.storage.zips import ZipStore

_STATE_FOLDER = ".slabwise-passes"


class _DraftStore(FolderStore):
    """Nobody reads a draft, so its documents need no rename, which could be refused."""

    def put(self, key: str, data: bytes) -> None:
        os.makedirs(os.path.dirname(path := self.locate(key)), exist_ok=True)
        with open(path, "wb") as file:
            file.write(data)


class Transaction(ABC):
    """One save of an array or a group. Nothing opens as an array at the target until `commit`."""

    path: str
    """What will be created or replaced."""
    zarr_format: int
    staged: StagedWrite
    """Takes the files that are not written in batches. It exists after `begin`."""
    key = ""
    """Where the array or group lies in the draft."""

    @abstractmethod
    def begin(self) -> None:
        """Takes the write lock, checks that the target may be written, and makes the draft."""

    def documents(self) -> FolderStore:
        """Where to write the metadata, which an object store gets only in `commit`."""
        return _DraftStore(os.path.normpath(self.staged.path_of(self.key)))

    def batch_stager(self) -> Callable[[], StagedWrite] | None:
        """A function that starts a batch's staged write, in any process, if the target allows."""
        return None

    def state_folder(self) -> str | None:
        """See `Writer.state_folder`."""
        return None

    @abstractmethod
    def commit(self) -> None:
        """Puts the draft at the target."""

    @abstractmethod
    def abort(self) -> None:
        """Removes what is unfinished and cannot be resumed. Does nothing after `commit`."""

    @abstractmethod
    def saved(self) -> tuple[Store, str]:
        """The store and key of the result, after `commit`."""


class FolderTransaction(Transaction):
    """Builds a hidden folder beside the target, and renames it."""

    def __init__(self, target: Target, overwrite: bool, resumes: bool) -> None:
        self._target, self._overwrite, self._resumes = target, overwrite, resumes
        self.path, self.zarr_format = target.path, target.zarr_format
        self._draft = StagedFolder(self.path, resumable_beside(self.path) if resumes else None)
        self.staged, self._cleanup = StagedWrite(self._draft.path), contextlib.ExitStack()
        self._run_folder = self.staged.path_of(f"{MARKER}.{os.urandom(4).hex()}")

    def begin(self) -> None:
        self._cleanup.enter_context(write_lock(self.path, self._resumes))
        self._target.check(self._overwrite)
        self._cleanup.callback(self._keep_only_resumable)
        with naming_failures(self.path):
            self._keep_only_resumable()
            os.makedirs(self.staged.folder, exist_ok=True)

    def _keep_only_resumable(self) -> None:
        if self._resumes and os.path.exists(self.staged.path_of(MARKER)):
            self._remove_temporary_files()
        else:
            self._draft.discard()

    def _remove_temporary_files(self) -> None:
        for path in glob.glob(os.path.join(glob.escape(self.staged.folder), f"{MARKER}.*")):
            if os.path.isdir(path):
                self._remove_folder(path)
            else:
                os.remove(path)

    def _remove_folder(self, path: str) -> None:
        """Moves it out of the draft first, since a kill or a late task could leave some of it."""
        rename(path, aside := hidden_beside(self.path))
        shutil.rmtree(aside, ignore_errors=True)

    def batch_stager(self) -> Callable[[], StagedWrite]:
        with naming_failures(self.path):
            os.makedirs(self._run_folder, exist_ok=True)
        folders = self.staged.folder, self._run_folder
        return functools.partial(RenamingWrite, self.path, *folders, flushes=self._resumes)

    def state_folder(self) -> str:
        return self.staged.path_of(_STATE_FOLDER)

    def commit(self) -> None:
        # The save may have taken hours, and something else may stand there now.
        self._target.check(self._overwrite)
        with self._draft.keeping_on_failure():
            self._remove_temporary_files()
            if os.path.exists(self.state_folder()):
                self._remove_folder(self.state_folder())
            self._target.create_groups()
        self._draft.commit(replace=self._overwrite)
        # The checkpoint goes last, so that no moment's kill loses the work.
        with contextlib.suppress(FileNotFoundError):
            os.remove(os.path.join(self.path, MARKER))
        with naming_late_failures(self.path):
            self._target.update_summaries()

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._cleanup.close()

    def saved(self) -> tuple[Store, str]:
        return self._target.store, self._target.key


class ZipTransaction(Transaction):
    """Builds a hidden folder, packs it into a hidden zip file, and renames that."""

    def __init__(self, path: str, zarr_format: int, overwrite: bool) -> None:
        self.path, self.zarr_format, self._overwrite = path, zarr_format, overwrite
        self._files, self._archive = StagedFolder(path), StagedFile(path)
        self.staged = StagedWrite(os.path.join(self._files.path, "files"))
        self._cleanup = contextlib.ExitStack()

    def begin(self) -> None:
        self._cleanup.enter_context(write_lock(self.path))
        self._check()
        with naming_failures(self.path):
            self._files.create()
            os.mkdir(self.staged.folder)

    def _check(self) -> None:
        if not os.path.exists(self.path):
            return
        entry = None
        with contextlib.suppress(ValueError, OSError):
            entry = read_entry(ZipStore(File(self.path)), "")
        if entry is None:
            raise FileExistsError(
                f"{self.path} exists and is not a Zarr store, so it is never replaced; "
                "choose another name"
            )
        if not self._overwrite:
            raise already_there(self.path)

    def commit(self) -> None:
        with (
            naming_failures(self.path),
            zipfile.ZipFile(self._archive.path, "w", strict_timestamps=False) as archive,
        ):
            root = self.staged.folder
            files = [os.path.join(top, name) for top, _, names in os.walk(root) for name in names]
            # Zipped OME-Zarr wants the metadata first, from the root down, and its version stated.
            files.sort(key=lambda file: (not file.endswith("zarr.json"), file.count(os.sep), file))
            if self.path.lower().endswith(".ozx") and (top := read_entry(FolderStore(root), "")):
                version = top.attrs.get("ome", {}).get("version")
                archive.comment = json.dumps({"ome": {"version": version}}).encode()
            for file in files:
                archive.write(file, os.path.relpath(file, root))
                os.remove(file)
        self._check()
        self._archive.commit()

    def abort(self) -> None:
        with self._cleanup:
            self._files.discard()
            self._archive.discard()

    def saved(self) -> tuple[Store, str]:
        return ZipStore(File(self.path)), ""


class MemberTransaction(Transaction):
    """An array in a group or a pyramid that is being built. It is committed with that."""

    def __init__(self, group: Transaction, key: str) -> None:
        self._group, self.key = group, key
        self.path, self.zarr_format = f"{group.path}/{key}", group.zarr_format

    def begin(self) -> None:
        self.staged = self._group.staged

    def batch_stager(self) -> Callable[[], StagedWrite] | None:
        return self._group.batch_stager()

    def state_folder(self) -> str | None:
        found = self._group.state_folder()
        return found and os.path.join(found, "members", *self.key.split("/"))

    def commit(self) -> None:
        pass

    def abort(self) -> None:
        pass

    def saved(self) -> tuple[Store, str]:
        store, key = self._group.saved()
        return store, join(key, self.key)
