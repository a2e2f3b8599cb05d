"""Where the files of a Zarr array or group are built, and how they come to stand at the target."""

from __future__ import annotations

import contextlib
import glob
import os
import shutil
import zipfile
from abc import ABC, abstractmethod

from slabwise.formats.zarr.documents import read_entry
from slabwise.formats.zarr.drops import Drop, FolderDrop
from slabwise.formats.zarr.target import Target
from slabwise.storage.files import File
from slabwise.storage.locks import claim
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


class DraftStore(FolderStore):
    """Nobody reads a draft, so its documents need no rename, which could be refused."""

    def put(self, key: str, data: bytes) -> None:
        os.makedirs(os.path.dirname(path := self.locate(key)), exist_ok=True)
        with open(path, "wb") as file:
            file.write(data)


class Place(ABC):
    """Nothing opens as an array at the target until `commit`."""

    path: str
    """What will be created or replaced."""
    folder: str
    """A local folder for the files, which exists after `begin`."""
    zarr_format: int

    @abstractmethod
    def begin(self) -> None: ...

    def finished(self, path: str) -> None:  # noqa: B027
        """Takes a chunk's or a shard's file, which nothing will write to again."""

    def draft(self) -> tuple[Store, str]:
        """Where the files that were finished so far can be read."""
        return FolderStore(self.folder), ""

    def drop(self) -> tuple[Drop, str] | None:
        """A way into the draft for other processes, and the draft's key in its store."""
        return None

    def state_folder(self) -> str | None:
        """See `Writer.state_folder`."""
        return None

    @abstractmethod
    def commit(self) -> None: ...

    @abstractmethod
    def abort(self) -> None:
        """Removes what is unfinished and cannot be resumed. Does nothing after `commit`."""

    @abstractmethod
    def saved(self) -> tuple[Store, str]: ...


class FolderPlace(Place):
    """A hidden folder beside the target, which is renamed."""

    def __init__(self, target: Target, overwrite: bool, resumes: bool = False) -> None:
        self._target, self._overwrite, self._resumes = target, overwrite, resumes
        self.path, self.zarr_format = target.path, target.zarr_format
        self._staged = StagedFolder(self.path, resumable_beside(self.path) if resumes else None)
        self.folder, self._cleanup = self._staged.path, contextlib.ExitStack()
        self._workshop = os.path.join(self.folder, f"{MARKER}.{os.urandom(4).hex()}")

    def begin(self) -> None:
        self._cleanup.enter_context(claim(self.path, self._resumes))
        self._target.check(self._overwrite)
        self._cleanup.callback(self._leave)
        with naming_failures(self.path):
            self._leave()
            os.makedirs(self.folder, exist_ok=True)

    def _leave(self) -> None:
        """Keeps only what can be resumed."""
        if self._resumes and os.path.exists(os.path.join(self.folder, MARKER)):
            self._tidy()
        else:
            self._staged.discard()

    def _tidy(self) -> None:
        for path in glob.glob(os.path.join(glob.escape(self.folder), f"{MARKER}.*")):
            if os.path.isdir(path):
                # Renamed first, since a straggler may still be adding to it.
                rename(path, aside := f"{path[:-8]}{os.urandom(4).hex()}")
                shutil.rmtree(aside, ignore_errors=True)
            else:
                os.remove(path)

    def drop(self) -> tuple[Drop, str]:
        with naming_failures(self.path):
            os.makedirs(self._workshop, exist_ok=True)
        return FolderDrop(self.folder, self._workshop, self._resumes), ""

    def state_folder(self) -> str:
        return os.path.join(self.folder, _STATE_FOLDER)

    def commit(self) -> None:
        # The save may have taken hours, and something else may stand there now.
        self._target.check(self._overwrite)
        with self._staged.keeping_on_failure():
            self._tidy()
            if os.path.exists(state := self.state_folder()):
                # Moved out first, so that a kill cannot leave half of it for a later run to trust.
                rename(state, aside := hidden_beside(self.path))
                shutil.rmtree(aside, ignore_errors=True)
            self._target.create_groups()
        self._staged.commit(replace=self._overwrite)
        # The record goes last, so that no moment's kill loses the work.
        with contextlib.suppress(FileNotFoundError):
            os.remove(os.path.join(self.path, MARKER))
        with naming_late_failures(self.path):
            self._target.update_summaries()

    def abort(self) -> None:
        with contextlib.suppress(OSError):
            self._cleanup.close()

    def saved(self) -> tuple[Store, str]:
        return self._target.store, self._target.key


class ZipPlace(Place):
    def __init__(self, path: str, zarr_format: int, overwrite: bool) -> None:
        self.path, self.zarr_format, self._overwrite = path, zarr_format, overwrite
        self._files, self._archive = StagedFolder(path), StagedFile(path)
        self.folder = os.path.join(self._files.path, "files")
        self._cleanup = contextlib.ExitStack()

    def begin(self) -> None:
        self._cleanup.enter_context(claim(self.path))
        self._check()
        with naming_failures(self.path):
            self._files.create()
            os.mkdir(self.folder)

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
            for folder, _, names in os.walk(self.folder):
                for file in (os.path.join(folder, name) for name in sorted(names)):
                    archive.write(file, os.path.relpath(file, self.folder))
                    os.remove(file)
        self._check()
        self._archive.commit()

    def abort(self) -> None:
        with self._cleanup:
            self._files.discard()
            self._archive.discard()

    def saved(self) -> tuple[Store, str]:
        return ZipStore(File(self.path)), ""


class InnerPlace(Place):
    """A member of a group that is being built, and is committed with it."""

    def __init__(self, group: Place, key: str) -> None:
        self._group, self._key = group, key
        self.path, self.zarr_format = f"{group.path}/{key}", group.zarr_format
        self.folder = os.path.join(group.folder, *key.split("/"))

    def begin(self) -> None:
        with naming_failures(self.path):
            os.makedirs(self.folder, exist_ok=True)

    def finished(self, path: str) -> None:
        self._group.finished(path)

    def draft(self) -> tuple[Store, str]:
        store, key = self._group.draft()
        return store, join(key, self._key)

    def drop(self) -> tuple[Drop, str] | None:
        found = self._group.drop()
        return found and (found[0], join(found[1], self._key))

    def state_folder(self) -> str | None:
        found = self._group.state_folder()
        return found and os.path.join(found, "members", *self._key.split("/"))

    def commit(self) -> None:
        pass

    def abort(self) -> None:
        pass

    def saved(self) -> tuple[Store, str]:
        store, key = self._group.saved()
        return store, join(key, self._key)
