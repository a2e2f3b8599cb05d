"""Writes to an HDF5 file so that a failure or a kill leaves what it held untouched."""

from __future__ import annotations

import contextlib
import io
import os
from typing import Any

from slabwise.formats.hdf5.handles import unreadable
from slabwise.formats.hdf5.overlay import PAGE_BYTES, Overlay
from slabwise.storage.locks import open_as_only_writer
from slabwise.storage.staging import naming_failures


class Edit(contextlib.ExitStack):
    """An HDF5 file that h5py has open through an overlay. Closing it undoes what is not applied."""

    root: Any
    overlay: Overlay

    def start(self, path: str, name: str, is_new: bool) -> None:
        """`name` is for messages."""
        import h5py

        self._path, self._name, self._is_new, self._is_applied = path, name, is_new, False
        with naming_failures(name):
            self.overlay = self._new_file() if is_new else self._existing_file()
        try:
            self.root = h5py.File(self.overlay, "w" if is_new else "r+")
        except OSError as error:
            raise unreadable(path, error) from None
        self.callback(self._close_root)
        if not is_new:
            # HDF5 now says where its content ends. Beyond that lies only a killed save's rubbish.
            self.root.flush()
            self.overlay.protected_bytes = min(self.overlay.protected_bytes, self.overlay.size)

    def _new_file(self) -> Overlay:
        self._output = self.enter_context(io.FileIO(self._path, "x+"))
        # With the superblock held back, the draft is no HDF5 file until it is complete.
        return Overlay(self._output, PAGE_BYTES)

    def _existing_file(self) -> Overlay:
        try:
            self._output = file = self.enter_context(open_as_only_writer(self._path))
        except BlockingIOError:
            raise OSError("the file is open for writing; close it first") from None
        size = os.fstat(file.fileno()).st_size
        self.callback(lambda: self._is_applied or file.truncate(size))
        return Overlay(file, size)

    def _close_root(self) -> None:
        try:
            self.root.close()
        except (OSError, RuntimeError):
            self.overlay.check()
            raise

    def apply(self) -> None:
        """Closes the file, and makes the changes to its old bytes."""
        with naming_failures(self._name):
            self._close_root()
            runs = self.overlay.prepare(has_old_content=not self._is_new)
        if not os.path.samestat(os.fstat(self._output.fileno()), os.stat(self._path)):
            raise OSError(f"{self._path} was replaced during the save; try again")
        self._is_applied = True
        with naming_failures(self._name):
            self.overlay.apply(runs)
            self._output.close()
