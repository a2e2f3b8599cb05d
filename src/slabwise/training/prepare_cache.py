"""Shares what `prepare` returned among the workers, so that it runs about once per subject."""

from __future__ import annotations

import contextlib
import json
import os
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.cache.description import Description
from slabwise.cache.entry import LARGE_BYTES, Entry, Opener, entry_behind
from slabwise.cache.folder import Folder
from slabwise.storage.scratch import ScratchFolder
from slabwise.storage.stores import FolderStore


class PrepareCache:
    """One JSON file for each prepared subject, with its plain values and its images' cache entries.

    The images themselves lie in the cache on disk. These files last only as long as the dataset.
    """

    def __init__(self, cache: Folder) -> None:
        self._cache = cache
        # Pickling turns the folder into its path.
        self._scratch: ScratchFolder | str = ScratchFolder()

    @property
    def _store(self) -> FolderStore:
        return FolderStore(getattr(self._scratch, "path", str(self._scratch)))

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
                return
        if os.path.isdir(self._store.path):
            with contextlib.suppress(OSError, TypeError):
                self._store.put(str(number), json.dumps(fields).encode())

    def get(
        self,
        number: int,
        given: Mapping[str, Any],
        opener_for: Callable[[str, Description, bool], Opener],
    ) -> dict[str, Any] | None:
        """`opener_for(name, about, is_raw)` says how to fetch an image that has been evicted."""
        try:
            with open(self._store.locate(str(number)), encoding="utf-8") as file:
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
