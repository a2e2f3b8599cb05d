"""Results that several regions of a job need, such as a network's answer for one window.

Each is made once, and kept in memory while there is room and otherwise in scratch space. It goes
soon after all of it has been used, and at the latest with its job: the user's function may have
changed by then. The chunk cache cannot hold these, since it may drop one that is still needed.
"""

from __future__ import annotations

import contextlib
import math
import threading
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Iterator, Sequence
from concurrent.futures import Future

import numpy as np

from slabwise.geometry.regions import Region, Shape, select
from slabwise.graph.node import Node, Run, Values
from slabwise.storage.scratch.folders import ScratchFolder
from slabwise.storage.scratch.ragged import Item, RaggedStore

_LATTICE_POINTS = 8
_POLL_S = 0.05


class _Result:
    """One result, which lies in `values` or is `filed` in scratch space, and how much is used."""

    def __init__(self, shape: Shape) -> None:
        self.is_made = threading.Event()
        self.values: Values | None = None
        self.filed: Item | None = None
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


def result_cache(node: Node, shape: Shape, run: Run) -> ResultCache:
    """The node's cache for this job. Each result has `shape`, and is used in parts."""
    return run.shared(node, lambda: contextlib.closing(ResultCache(shape, run)))


class ResultCache:
    """Lets all workers share the results of a user's function, so that it runs once for each key.

    A result is *pinned* while a worker waits to use it, and *spent* once all of it has been used.
    """

    def __init__(self, shape: Shape, run: Run) -> None:
        self._shape, self._room_bytes, self._overlaps = shape, run.result_cache_bytes, run.overlaps
        self._results: dict[Hashable, _Result] = {}
        self._held: OrderedDict[Hashable, _Result] = OrderedDict()
        self._spent: OrderedDict[Hashable, _Result] = OrderedDict()
        self._held_bytes = self._spent_kept = 0
        self._has_failed = False
        self._lock, self._store = threading.Lock(), RaggedStore(0, ScratchFolder)

    def close(self) -> None:
        self._results, self._store = {}, RaggedStore(0, ScratchFolder)

    def parts(
        self,
        wanted: Sequence[tuple[Hashable, Region]],
        prepare: Callable[[list[int]], Callable[[], Sequence[Values]]],
        run: Run,
        batch_size: int = 1,
        submit: Callable[[Callable[[], None]], Future[None]] | None = None,
    ) -> Iterator[Values]:
        """A part of each result, in order. Those that are missing are made in batches.

        `prepare` gets a batch's places in `wanted`, and returns the function that makes the batch.
        With `submit`, that function runs on another thread, up to two batches ahead of their use.
        """
        self._keep_for_halos(len(wanted))
        pinned, claimed = dict[int, _Result](), 0
        batches: deque[tuple[int, Future[None]]] = deque()
        for number, (key, part) in enumerate(wanted):
            while batches and batches[0][0] < number:
                batches.popleft()
            while claimed < len(wanted) and (claimed <= number or (submit and len(batches) < 2)):
                run.check()
                if claimed not in pinned and (
                    missing := self._claim(wanted, claimed, batch_size, pinned)
                ):
                    work = self._hold_all(wanted, missing, pinned, prepare(missing))
                    if submit:
                        batches.append((missing[-1], submit(work)))
                    else:
                        work()
                claimed += 1
            result = pinned.pop(number)
            while not result.is_made.wait(_POLL_S):
                run.check()
                for _, future in batches:
                    if future.done():
                        future.result()
            yield self._use(key, result, part)

    def _keep_for_halos(self, wanted: int) -> None:
        if self._overlaps:
            # A halo asks again for what the sweep of regions before its own has spent.
            in_use = len(self._results) - len(self._spent) + wanted
            self._spent_kept = max(self._spent_kept, 2 * in_use)

    def _hold_all(
        self,
        wanted: Sequence[tuple[Hashable, Region]],
        missing: list[int],
        pinned: dict[int, _Result],
        make: Callable[[], Sequence[Values]],
    ) -> Callable[[], None]:
        """A function that makes the missing results, and keeps them."""
        claims = [(wanted[place][0], pinned[place]) for place in missing]

        def work() -> None:
            if self._has_failed:
                # The job is about to end with that error, so a batch that waits is not run.
                return
            try:
                made = make()
            except BaseException:
                self._has_failed = True
                raise
            for (key, result), values in zip(claims, made):
                self._hold(key, result, values)

        return work

    def _claim(
        self,
        wanted: Sequence[tuple[Hashable, Region]],
        start: int,
        most: int,
        pinned: dict[int, _Result],
    ) -> list[int]:
        """Pins the result of `wanted[start]`, and returns the places that the caller must make.

        If that result is missing, later missing ones are pinned too, up to `most` in all.
        """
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
                self._spent.pop(key, None)
        return missing

    def _hold(self, key: Hashable, result: _Result, values: Values) -> None:
        with self._lock:
            result.values, self._held[key] = values, result
            self._held_bytes += values.nbytes
        result.is_made.set()

    def _use(self, key: Hashable, result: _Result, part: Region) -> Values:
        values, index = result.values, [indices.as_index() for indices in part]
        if values is None:
            assert result.filed is not None
            # Only the rows that hold the part are read.
            rows, row_size = part[0], math.prod(self._shape[1:])
            flat = self._store.get(result.filed, rows.first * row_size, (rows.last + 1) * row_size)
            values = flat.reshape(-1, *self._shape[1:])
            index[0] = rows.shifted(-rows.first).as_index()
        with self._lock:
            result.users -= 1
            result.mark(part)
            if result.is_spent:
                self._spent[key] = result
            self._make_room()
        return select(values, index)

    def _make_room(self) -> None:
        """The oldest spent results are dropped first, and then others go to scratch space."""
        while len(self._spent) > self._spent_kept:
            key, result = next(iter(self._spent.items()))
            if result.values is not None and self._held_bytes <= self._room_bytes:
                break
            del self._spent[key], self._results[key]
            if result.filed is not None:
                self._store.remove(result.filed)
            self._release(key)
        while self._held_bytes > self._room_bytes:
            key, result = next(iter(self._held.items()))
            assert result.values is not None
            result.filed = self._store.put(result.values.reshape(-1))
            self._release(key)

    def _release(self, key: Hashable) -> None:
        if (result := self._held.pop(key, None)) and result.values is not None:
            self._held_bytes -= result.values.nbytes
            result.values = None
