"""Shares what `prepare` returned among the workers, so that it runs about once per subject."""

from __future__ import annotations

import contextlib
import datetime
import json
import os
import sys
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.cache.description import Description
from slabwise.cache.entry import LARGE_BYTES, Entry, Opener, entry_behind
from slabwise.cache.sources import SeenPath
from slabwise.engine.fingerprints.fingerprint import fingerprint
from slabwise.engine.fingerprints.hashing import Hasher
from slabwise.formats.states import Survey
from slabwise.geometry.messages.warning import warn
from slabwise.storage.cache_folder import RECORD, Folder, Unstorable
from slabwise.storage.scratch.folders import ScratchFolder
from slabwise.storage.stamps import digest
from slabwise.storage.stores import FolderStore

UNKNOWN_SUBJECT = (
    "a subject holds an array or an object whose changes the cache cannot see, so key= does not "
    "keep it for later runs; give paths, NumPy arrays, numbers and text"
)


class PrepareCache:
    """One JSON file for each prepared subject, with its plain values and its images' cache entries.

    The images themselves lie in the cache on disk. Without a `key`, these files last only as long
    as the dataset. With one they are records in that cache, named by the key and the subject.
    """

    def __init__(self, cache: Folder, key: tuple[Any, ...] | None) -> None:
        self._cache, self._key = cache, key
        self._names: dict[int, str | None] = {}
        # Pickling turns the folder into its path.
        self._scratch: ScratchFolder | str = ScratchFolder()

    @property
    def _store(self) -> FolderStore:
        return FolderStore(getattr(self._scratch, "path", str(self._scratch)))

    def _path(self, number: int, given: Mapping[str, Any]) -> str:
        name = self.lasting_name(number, given)
        return self._cache.path(name, RECORD) if name else self._store.locate(str(number))

    def lasting_name(self, number: int, given: Mapping[str, Any]) -> str | None:
        """A name for the key and all that the subject holds, by which later runs find its results.

        It is None without a key, if the subject holds something whose changes cannot be seen, or
        while one of its paths has never been opened.
        """
        if self._key is not None and number not in self._names:
            paths = (value for value in given.values() if isinstance(value, SeenPath))
            if not all(path.known_version(self._cache) for path in paths):
                return None
            hasher = Hasher()
            hasher.add([sys.modules["slabwise"].__version__, self._key])
            hasher.add({name: self._identity(value) for name, value in given.items()})
            self._names[number] = None if hasher.unknown else digest(hasher.state.hexdigest())
            if hasher.unknown:
                warn(UNKNOWN_SUBJECT)
        return self._names.get(number)

    def _identity(self, value: Any) -> Any:
        if isinstance(value, SeenPath):
            return value.name, value.seen, value.known_version(self._cache)
        if isinstance(value, Expression):
            name, version, unknown = fingerprint(value.node, Survey(), self._cache.renewed)
            return name, version, value.meta, object() if unknown else None
        return repr(value) if isinstance(value, datetime.date | datetime.timedelta) else value

    def put(self, number: int, subject: Mapping[str, Any], given: Mapping[str, Any]) -> None:
        """Nothing is stored if the subject holds what JSON cannot."""
        fields = list[Any]()
        for name, value in subject.items():
            entry = entry_behind(value.node) if isinstance(value, Expression) else None
            if entry and entry.folder is self._cache:
                about = replace(entry.about, meta=value.meta).to_json()
                is_raw = getattr(given.get(name), "name", None) == about["name"]
                fields.append([name, "raw" if is_raw else "prepared", about])
            elif name in given and value is given[name]:
                fields.append([name, "given", None])
            elif type(value) in (bool, int, float, str, type(None)):
                fields.append([name, "plain", value])
            elif isinstance(value, np.ndarray | np.generic) and value.dtype.kind in "biuf":
                fields.append([name, "numpy", [value.tolist(), value.dtype.str]])
            else:
                if self._key is not None:
                    warn(
                        f"prepare's {name!r} is a {type(value).__name__}, which cannot stay "
                        "cached under the key; return numbers, text or NumPy arrays"
                    )
                return
        try:
            data = json.dumps(fields).encode()
        except TypeError:
            return
        if self.lasting_name(number, given):
            with (
                contextlib.suppress(Unstorable),
                self._cache.making(path := self._path(number, given)),
            ):
                if not os.path.exists(path):
                    self._cache.add_bytes(path, data)
        elif os.path.isdir(self._store.path):
            with contextlib.suppress(OSError):
                self._store.put(str(number), data)

    def get(
        self,
        number: int,
        given: Mapping[str, Any],
        opener_for: Callable[[str, Description, bool], Opener],
    ) -> dict[str, Any] | None:
        """`opener_for(name, about, is_raw)` says how to fetch an image that has been evicted."""
        try:
            with open(self._path(number, given), encoding="utf-8") as file:
                fields = json.load(file)
        except (OSError, ValueError):
            return None
        subject = {}
        for name, kind, value in fields:
            if kind in ("raw", "prepared"):
                about = Description.from_json(value)
                opener = opener_for(name, about, kind == "raw")
                value = Entry(self._cache, about, opener, LARGE_BYTES).as_expression()
            elif kind == "numpy":
                value = np.array(*value)[()]
            subject[name] = given[name] if kind == "given" else value
        return subject
