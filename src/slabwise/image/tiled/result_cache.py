"""Results that several regions of a job need, such as a network's answer for one window.

Each is made once. It is kept until all of it has been used, in memory while there is room and
otherwise in scratch space, and never beyond its job: the user's function may have changed by then.
"""

from __future__ import annotations

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterator, Sequence

import numpy as np

from slabwise.geometry.regions import Region, Shape, select
from slabwise.graph.node import Run, Values
from slabwise.runtime.counters import count
from slabwise.runtime.options import setting
from slabwise.storage.scratch import Scratch, naming_scratch_failures

_BUDGET_PART = 8
_LATTICE_POINTS = 8
_POLL_S = 0.05


def room_bytes() -> int:
    """For each worker."""
    return int(setting("memory") // _BUDGET_PART // setting("workers"))


class _Result:
    def __init__(self, shape: Shape) -> None:
        self.is_made = threading.Event()
        self.values: Values | None = None
        self.path = ""
        # Use is tracked on a lattice that includes both ends of each axis.
        self._lattice = [
            np.unique(np.linspace(0, n - 1, _LATTICE_POINTS).astype(int)) for n in shape
        ]
        self._is_unused = np.ones(list(map(len, self._lattice)), bool)
        self.users = 0

    def mark(self, part: Region) -> None:
        hits = (np.isin(points, own.to_array()) for points, own in zip(self._lattice, part))
        self._is_unused[np.ix_(*hits)] = False

    @property
    def is_spent(self) -> bool:
        return not self.users and not self._is_unused.any()


class Keeper:
    def __init__(self, shape: Shape) -> None:
        """Each result has this shape along its last axes, and is used in parts of those."""
        self._shape, self._room_bytes = shape, room_bytes() * setting("workers")
        self._results: dict[Hashable, _Result] = {}
        self._held: OrderedDict[Hashable, _Result] = OrderedDict()
        self._spent: OrderedDict[Hashable, _Result] = OrderedDict()
        self._held_bytes = 0
        self._lock, self._scratch = threading.Lock(), Scratch()

    def close(self) -> None:
        self._scratch.close()

    def parts(
        self,
        wanted: Sequence[tuple[Hashable, Region]],
        make: Callable[[list[int]], Sequence[Values]],
        batch_size: int,
        run: Run,
    ) -> Iterator[Values]:
        """A part of each result, in order. `make` gets the places in `wanted` of missing ones."""
        pinned: dict[int, _Result] = {}
        for number, (key, part) in enumerate(wanted):
            run.check()
            if number not in pinned and (
                missing := self._claim(wanted, number, batch_size, pinned)
            ):
                for place, values in zip(missing, make(missing)):
                    self._hold(wanted[place][0], pinned[place], values)
            result = pinned.pop(number)
            while not result.is_made.wait(_POLL_S):
                run.check()
            yield self._use(key, result, part)

    def _claim(
        self,
        wanted: Sequence[tuple[Hashable, Region]],
        start: int,
        most: int,
        pinned: dict[int, _Result],
    ) -> list[int]:
        """Pins the result at `start`. If that is missing, also the next ones that are."""
        missing: list[int] = []
        with self._lock:
            for number in range(start, len(wanted)):
                key = wanted[number][0]
                if number > start and (not missing or len(missing) == most):
                    break
                if key not in self._results:
                    self._results[key] = _Result(self._shape)
                    missing.append(number)
                elif number > start:
                    continue
                pinned[number] = self._results[key]
                pinned[number].users += 1
        return missing

    def _hold(self, key: Hashable, result: _Result, values: Values) -> None:
        with self._lock:
            result.values, self._held[key] = values, result
            self._held_bytes += values.nbytes
        result.is_made.set()

    def _use(self, key: Hashable, result: _Result, part: Region) -> Values:
        values = result.values
        if values is None:
            values = np.load(result.path, "r")
        values = select(
            values, [slice(None)] * (values.ndim - len(part)) + [i.as_index() for i in part]
        )
        values = np.array(values) if isinstance(values, np.memmap) else values
        with self._lock:
            result.users -= 1
            result.mark(part)
            if result.is_spent and result.values is None:
                os.remove(self._results.pop(key).path)
            elif result.is_spent:
                self._spent[key] = result
            self._make_room()
        return values

    def _make_room(self) -> None:
        """What is spent stays while there is room, since a halo may ask for it again."""
        while self._held_bytes > self._room_bytes:
            key, result = (
                self._spent.popitem(last=False) if self._spent else next(iter(self._held.items()))
            )
            assert result.values is not None
            if result.is_spent:
                del self._results[key]
            else:
                self._spill(result, result.values)
            self._held_bytes -= result.values.nbytes
            result.values = None
            del self._held[key]

    def _spill(self, result: _Result, values: Values) -> None:
        result.path = f"{self._scratch.new_path()}.npy"
        with naming_scratch_failures():
            np.save(result.path, values)
        count(bytes_spilled=values.nbytes)
