"""The one way in which a finished chunk or shard file gets into a draft.

A file is built in a staged write's `folder`, under its key, and then handed over with `put`. An
object store's staged write is in `uploading.py`.
"""

from __future__ import annotations

import contextlib
import os
import shutil
import tempfile

from slabwise.storage.staging import flush, naming_failures, rename
from slabwise.storage.stores import FolderStore, Store


class StagedWrite:
    """Builds files right in a local draft, so that `put` has nothing to do.

    That suits a save which writes each file once, and discards the whole draft if it fails.
    """

    def __init__(self, folder: str) -> None:
        self.folder = folder
        self.draft: Store = FolderStore(folder)

    def path_of(self, key: str) -> str:
        """Where the file with this key in the draft is built."""
        return os.path.join(self.folder, *key.split("/"))

    def put(self, key: str) -> None:
        """Takes a file that nothing will write to again. Any thread may call this."""

    def wait(self) -> None:
        """Returns when every file that was put is in the draft, or raises why one is not."""

    def close(self) -> None:
        """Removes the files that were not put, unless they lie in the draft."""


class RenamingWrite(StagedWrite):
    """Builds files in a temporary folder, and renames each into a local draft.

    The draft then holds only complete files, even if two workers write the same batch at once.
    """

    def __init__(self, target: str, draft: str, run_folder: str, flushes: bool) -> None:
        """`run_folder` lasts for one run of the save, so a task of an earlier run is refused."""
        with naming_failures(target):
            if not os.path.isdir(run_folder):
                raise OSError(f"the draft {draft} is gone, or not on this machine")
            self.folder = tempfile.mkdtemp(dir=run_folder)
        self.draft, self._target, self._flushes = FolderStore(draft), target, flushes

    def put(self, key: str) -> None:
        path = self.path_of(key)
        with naming_failures(self._target):
            # A worker that was cut off may finish a batch long after another has. Replacing the
            # file would look like a change to the pass that reads it for a pyramid's next level.
            if os.path.exists(self.draft.locate(key)):
                os.remove(path)
                return
            if self._flushes:
                flush(path)
            try:
                rename(path, self.draft.locate(key))
            except FileNotFoundError:
                make_folders(self.draft.path, key.split("/")[:-1] if os.path.exists(path) else [])
                rename(path, self.draft.locate(key))

    def close(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)


def make_folders(top: str, names: list[str]) -> None:
    """Never makes `top` itself: a late task must not bring an aborted save's folder back."""
    for name in names:
        with contextlib.suppress(FileExistsError):
            os.mkdir(top := os.path.join(top, name))
