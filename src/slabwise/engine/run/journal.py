"""The journal of a save that can be resumed: what the passes of its barriers have finished.

Barriers are deterministic, so resuming runs their generators again, and replays each finished
task's result instead of computing it. The journal is one file in the draft, to which entries are
appended. It only saves time: if it is damaged, or from another job or version, it is thrown away.
"""

from __future__ import annotations

import contextlib
import functools
import io
import os
import pickle
import shutil
import struct
import sys
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from slabwise.engine.fingerprints.hashing import Hasher
from slabwise.engine.plan.plan import Plan
from slabwise.engine.run.sinks import Sink, TaskLog
from slabwise.geometry.grids import Grid, Partition
from slabwise.geometry.indices import listed
from slabwise.geometry.regions import Bounds, Region, bounds_of, region_in, size_of
from slabwise.runtime.options import setting
from slabwise.storage.staging import naming_failures
from slabwise.storage.stamps import digest

FORMAT = 1
"""Raise it when a barrier's passes, or what their tasks return, change."""
_HEAD = struct.Struct("<32sQI")
"""Before each entry: its name, its length and its checksum."""


def name_of(*values: Any) -> str:
    """A short hash of plain values, arrays, regions and grids."""
    hasher = Hasher()
    hasher.add(values)
    return digest(hasher.state.hexdigest())


def edges_of(grid: Grid | None) -> list[Any]:
    return [cuts.edges() for cuts in grid or ()]


class Journal:
    """Records the finished tasks of a save's passes, and replays them when the save resumes.

    `facts` name the job. `begin` is called before the first entry is written.
    """

    def __init__(self, folder: str, facts: Any, begin: Callable[[], None]) -> None:
        self.folder, self._path, self._begin = folder, os.path.join(folder, "journal"), begin
        self._name = name_of(FORMAT, facts)
        self._places: dict[str, list[int]] = {}
        self._size = 0
        with contextlib.suppress(FileNotFoundError):
            self._read_index()
        self.budget_bytes = next(self._entries(self._name), 0)
        """Passes may depend on the budget, so a job that resumes keeps the one that it had."""
        if not 0 < self.budget_bytes <= setting("memory"):
            self.discard()

    def discard(self) -> None:
        shutil.rmtree(self.folder, ignore_errors=True)
        self._places, self._size, self.budget_bytes = {}, 0, int(setting("memory"))

    def _read_index(self) -> None:
        """A kill may have cut the last entry short. The next one will overwrite it."""
        with open(self._path, "rb") as file:
            end = os.fstat(file.fileno()).st_size
            while len(head := file.read(_HEAD.size)) == _HEAD.size:
                name, length, _ = _HEAD.unpack(head)
                if file.tell() + length > end:
                    break
                self._places.setdefault(name.decode("latin-1"), []).append(self._size)
                self._size = file.seek(length, os.SEEK_CUR)

    def _entries(self, name: str) -> Iterator[Any]:
        """The entries that earlier runs wrote under this name, and that can still be read."""
        for start in self._places.get(name, ()):
            with open(self._path, "rb") as file:
                file.seek(start)
                _, length, checksum = _HEAD.unpack(file.read(_HEAD.size))
                data = file.read(length)
            if zlib.crc32(data) == checksum:
                with contextlib.suppress(pickle.UnpicklingError):
                    yield _PlainUnpickler(io.BytesIO(data)).load()

    def write(self, name: str, value: Any) -> None:
        if not self._size and name != self._name:
            self._begin()
            self.write(self._name, self.budget_bytes)
        data = pickle.dumps(value, 4)
        with naming_failures(self._path):
            os.makedirs(self.folder, exist_ok=True)
            with open(self._path, "ab") as file:
                file.truncate(self._size)
                file.writelines([_HEAD.pack(name.encode(), len(data), zlib.crc32(data)), data])
        self._size += _HEAD.size + len(data)

    def grids(self, name: str) -> list[Grid]:
        """The regions and the tasks that an earlier run gave this pass, or nothing."""
        *_, found = (), *self._entries(name)
        return [tuple(Partition(int(e[-1]), listed(e[1:-1])) for e in edges) for edges in found]

    def replay(self, name: str, full_name: str, plan: Plan, sinks: Sequence[Sink]) -> TaskLog:
        """Hands the sinks what earlier runs finished. `full_name` also tells the plans apart."""
        log, run = _PassLog(self, name, full_name, plan), plan.start()
        for bounds, results in self._entries(full_name):
            pairs, task = list(zip(sinks, results)), region_in(bounds)
            if bounds not in log.finished and all(sink.can_take(own) for sink, own in pairs):
                for sink, result in pairs:
                    sink.take(task, result, run)
                log.finished.add(bounds)
                log.done += size_of(task) / plan.roots[0].size
        return log


class _PassLog(TaskLog):
    def __init__(self, journal: Journal, name: str, full_name: str, plan: Plan) -> None:
        self._journal, self._name, self._full_name = journal, name, full_name
        self._grids: Any = edges_of(plan.grid), edges_of(plan.tasks)
        self.finished: set[Bounds] = set()

    def has(self, task: Region) -> bool:
        return bounds_of(task) in self.finished

    def add(self, task: Region, results: Sequence[Any]) -> None:
        if self._grids:
            self._journal.write(self._name, self._grids)
            self._grids = None
        self._journal.write(self._full_name, (bounds_of(task), results))


@functools.cache
def _numpy_builders() -> list[Any]:
    return [np.ndarray, np.dtype, np.zeros(1).__reduce__()[0], np.float64().__reduce__()[0]]


class _PlainUnpickler(pickle.Unpickler):
    """Others may be able to write to the draft, so an entry must not be able to run code."""

    def find_class(self, module: str, name: str) -> Any:
        package = module.partition(".")[0]
        found = getattr(sys.modules.get(module), name, None)
        is_record = package == "slabwise" and isinstance(found, type) and issubclass(found, tuple)
        if is_record or (package == "numpy" and any(found is own for own in _numpy_builders())):
            return found
        raise pickle.UnpicklingError(f"{module}.{name} is not plain data")
