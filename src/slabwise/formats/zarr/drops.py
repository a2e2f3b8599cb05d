"""Lets any process put complete files into a draft, each in one step.

A drop belongs to one run of a save. It refuses a straggler from an earlier one.
"""

from __future__ import annotations

import contextlib
import os
import tempfile
from abc import ABC, abstractmethod
from contextlib import AbstractContextManager

from slabwise.storage.remote.lease import Lease
from slabwise.storage.remote.store import RemoteStore
from slabwise.storage.staging import flush, rename
from slabwise.storage.stores import FolderStore, Store


class Drop(ABC):
    store: Store

    @abstractmethod
    def private_folder(self) -> AbstractContextManager[str]:
        """Where to build the files."""

    @abstractmethod
    def put(self, path: str, key: str) -> None:
        """Moves a file from there."""


class FolderDrop(Drop):
    def __init__(self, draft: str, workshop: str, flushes: bool) -> None:
        """`workshop` lasts as long as the run."""
        self.store, self._workshop, self._flushes = FolderStore(draft), workshop, flushes

    def private_folder(self) -> AbstractContextManager[str]:
        if not os.path.isdir(self._workshop):
            raise OSError(f"the draft {self.store.path} is gone, or not on this machine")
        return tempfile.TemporaryDirectory(dir=self._workshop, ignore_cleanup_errors=True)

    def put(self, path: str, key: str) -> None:
        if self._flushes:
            flush(path)
        try:
            rename(path, self.store.locate(key))
        except FileNotFoundError:
            make_folders(self.store.path, key.split("/")[:-1] if os.path.exists(path) else [])
            rename(path, self.store.locate(key))


class RemoteDrop(Drop):
    def __init__(self, store: RemoteStore, lease: Lease, scratch: str) -> None:
        self.store = self._remote = store
        self._lease, self._scratch = lease, scratch

    def private_folder(self) -> AbstractContextManager[str]:
        os.makedirs(self._scratch, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix="slabwise-", dir=self._scratch)

    def put(self, path: str, key: str) -> None:
        self._lease.check()
        self._remote.upload(path, key)
        os.remove(path)


def make_folders(top: str, names: list[str]) -> None:
    """One level at a time: a straggler must not bring an aborted save's folder back."""
    for name in names:
        with contextlib.suppress(FileExistsError):
            os.mkdir(top := os.path.join(top, name))
