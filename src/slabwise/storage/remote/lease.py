"""Lets one save at a time write to a key of an object store, which has no locks.

The save writes a small object that names its process, and renews it regularly. This lease expires
when it has not been renewed for `LIFE_S` seconds, or at once if its process ran on this machine and
has ended.
"""

from __future__ import annotations

import contextlib
import json
import os
import socket
import threading
import time
from typing import Any

from slabwise.storage.locks import WriteLockError
from slabwise.storage.remote.store import RemoteStore
from slabwise.storage.stores import join

LEASE = ".slabwise-lease"
LIFE_S = 120
_RENEWALS = 6


def _read(store: RemoteStore, key: str) -> dict[str, Any]:
    data = store.read(join(key, LEASE), 2**12)
    return {} if data is None else dict(json.loads(data.tobytes()))


def holder(store: RemoteStore, key: str) -> str | None:
    """Describes the process that holds the lease, for a message, or None if the key is free."""
    import psutil

    found = _read(store, key)
    if not found or (left := found["renewed"] + LIFE_S - time.time()) <= 0:
        return None
    if found["host"] == socket.gethostname() and not psutil.pid_exists(found["process"]):
        return None
    who = f"process {found['process']} on {found['host']}"
    return f"{who}; if that was killed, try again in {left:.0f} s"


class Lease:
    """Holds the lease on a key within a `with` block. A copy in another process can `check` it."""

    def __init__(self, store: RemoteStore, key: str) -> None:
        self._store, self._key, self._token = store, key, os.urandom(8).hex()

    def __enter__(self) -> Lease:
        store, key = self._store, self._key
        if who := holder(store, key):
            raise WriteLockError(f"another save is writing to {store.locate(key)}: {who}")
        self._write()
        # Of two that began at once, the later write stands. The other learns of it in `check`.
        self.check()
        self._stop = threading.Event()
        self._renewer = threading.Thread(target=self._renew, name="slabwise", daemon=True)
        self._renewer.start()
        return self

    def __exit__(self, *exception: object) -> None:
        self._stop.set()
        self._renewer.join()
        with contextlib.suppress(OSError):
            self.check()
            self._store.remove(join(self._key, LEASE))

    def __getstate__(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in ("_store", "_key", "_token")}

    def check(self) -> None:
        if _read(self._store, self._key).get("token") != self._token:
            raise WriteLockError(f"another save has taken over {self._store.locate(self._key)}")

    def _write(self) -> None:
        owner = {"token": self._token, "host": socket.gethostname(), "process": os.getpid()}
        document = json.dumps(owner | {"renewed": time.time()})
        self._store.put(join(self._key, LEASE), document.encode())

    def _renew(self) -> None:
        while not self._stop.wait(LIFE_S / _RENEWALS):
            with contextlib.suppress(OSError):
                self.check()
                self._write()
