"""Runs tasks on a Dask cluster, a bounded number at a time.

Dask only places and retries them. Each runs on one thread, with its share of its worker's
budget. What all tasks of a pass have in common is pickled once, and unpickled once per worker.
"""

from __future__ import annotations

import collections
import contextlib
import os
import pickle
import re
import sys
import threading
import time
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from typing import Any

from slabwise.engine.run.shared_paths import ExpectedPath, expected_paths, first_problem
from slabwise.geometry.messages.remedies import spelled, spelling, spellings_in_force
from slabwise.graph.cache import chunk_cache
from slabwise.graph.node import Node
from slabwise.runtime.extras import require
from slabwise.runtime.options import (
    DEFAULT_BYTES_PER_CORE,
    DEFAULT_MEMORY_BYTES,
    is_chosen,
    overriding,
    setting,
)
from slabwise.runtime.process_local import ProcessLocal
from slabwise.runtime.progress import quietly

TASKS_PER_THREAD = 3
_INLINE_BYTES = 2**16
_ANSWER_S = 5
_CONNECT_S = 10
_SURVEY_S = 2.0
_TICK_S = 0.1


_clients = ProcessLocal(dict[str, Any])
"""By their schedulers' addresses. A client is served by a thread, which a fork does not copy."""


def _client_at(address: str) -> Any:
    clients = _clients.get()
    if address not in clients:
        clients[address] = _connect(address)
    return clients[address]


def _connect(address: str) -> Any:
    distributed = require("distributed", "cluster", "a cluster")
    where = {"scheduler_file" if address.endswith(".json") else "address": address}
    if "scheduler_file" in where and not os.path.exists(address):
        raise FileNotFoundError(f"the scheduler's file {address} does not exist")
    try:
        return distributed.Client(**where, timeout=_CONNECT_S, set_as_default=False)
    except OSError as error:
        raise ConnectionError(f"no Dask scheduler answers at {address}: {error}") from None


def cluster_in_force() -> Cluster | None:
    chosen = setting("cluster")
    if not chosen:
        return None
    client = _client_at(chosen) if isinstance(chosen, str) else chosen
    if client.status != "running":
        _clients.get().clear()
        raise ConnectionError(f"the cluster's client is {client.status}; make a new one")
    return Cluster(client)


class Cluster:
    """The workers of a Dask client, as one job sees them."""

    def __init__(self, client: Any) -> None:
        self._client, self._has_said_waiting = client, False
        self._is_memory_chosen = is_chosen("memory")
        self.settings: dict[str, Any] = {
            "workers": 1,
            "cluster": False,
            "device": setting("device"),
        }
        if is_chosen("scratch"):
            self.settings["scratch"] = setting("scratch")
        self._share_memory(self._survey(), setting("memory"))

    def _survey(self) -> dict[str, Any]:
        """The workers that are there now, by their addresses."""
        workers = dict(self._client.scheduler_info(n_workers=-1)["workers"])
        self.threads = max(sum(worker["nthreads"] for worker in workers.values()), 1)
        self._surveyed = time.monotonic()
        return workers

    def _share_memory(self, workers: Mapping[str, Any], memory: int) -> None:
        """`memory` is the budget of a worker that has no limit of Dask's."""
        sharers = max((worker["nthreads"] for worker in workers.values()), default=1)
        # Dask pauses and restarts a worker that comes near its limit.
        limits = [own["memory_limit"] // 2 for own in workers.values() if own["memory_limit"]]
        if limits and not self._is_memory_chosen:
            memory = min(*limits, max(DEFAULT_MEMORY_BYTES, DEFAULT_BYTES_PER_CORE * sharers))
        self.settings |= {"memory": memory // sharers, "sharers": sharers}

    def prepare(
        self, nodes: Sequence[Node], target: str | None, waiting: Callable[[], None]
    ) -> None:
        """Before a job is planned: waits for a worker, and raises if one cannot see the files."""
        while not (workers := self._survey()):
            self._say_waiting()
            # A cluster that adapts to its load starts a worker only once there is a task.
            first = self._client.submit(int, key=f"slabwise-waiting-{os.urandom(8).hex()}")
            while not _is_done(first):
                waiting()
        expected = expected_paths(nodes, target)
        answers = self._ask(workers, _look, expected)
        for name, (problem, _) in answers.items():
            if problem:
                raise FileNotFoundError(f"the worker {name} {problem}. {_shared_paths_remedy()}")
        own = [] if self._is_memory_chosen else [memory for _, memory in answers.values()]
        self._share_memory(
            workers, min(own, default=self.settings["memory"] * self.settings["sharers"])
        )

    def _ask(self, workers: Iterable[str], *call: Any) -> dict[str, Any]:
        """What each worker answers. One that is busy or cut off is not waited for long."""
        key, deadline = f"slabwise-check-{os.urandom(8).hex()}", time.monotonic() + _ANSWER_S
        futures = {
            name: self._client.submit(*call, key=(key, name), workers=[name], priority=1)
            for name in workers
        }
        while not all(map(_is_done, futures.values())) and time.monotonic() < deadline:
            pass
        return {name: own.result() for name, own in futures.items() if own.status == "finished"}

    def sees(self, folder: str) -> bool:
        """Whether every worker that answers has a folder that was just made here."""
        return all(self._ask(self._survey(), os.path.isdir, folder).values())

    def _say_waiting(self) -> None:
        if not self._has_said_waiting:
            self._has_said_waiting = True
            print("slabwise: waiting for the cluster to get a worker", file=sys.stderr)

    def _most_in_flight(self) -> int:
        if time.monotonic() - self._surveyed > _SURVEY_S and not self._survey():
            self._say_waiting()
        return TASKS_PER_THREAD * self.threads

    def results(
        self,
        label: str,
        roots: Sequence[Node],
        function: Callable[[Any], Any],
        items: Iterable[Any],
        waiting: Callable[[], None],
    ) -> Generator[tuple[Any, Any]]:
        """Each item with `function(item)`, in order. Closing it cancels what is under way."""
        words = re.findall("[a-z]+", label.lower())[:5]
        name = "-".join(["slabwise", *words, os.urandom(16).hex()])
        common: Any = self._pickled(roots, function)
        if len(common) > _INLINE_BYTES:
            # Not scattered, since that would be lost with its worker.
            common = self._client.submit(bytes, common, key=f"slabwise-plan-{name[-32:]}")
        pending: collections.deque[tuple[Any, Any]] = collections.deque()
        numbered = enumerate(items)
        try:
            while True:
                while len(pending) < self._most_in_flight() and (entry := next(numbered, None)):
                    arguments = _task, name, common, pickle.dumps(entry[1]), spellings_in_force()
                    pending.append(
                        (entry[1], self._client.submit(*arguments, key=(name, entry[0])))
                    )
                if not pending:
                    return
                if _is_done(pending[0][1]):
                    item, future = pending.popleft()
                    yield item, future.result()
                waiting()
        finally:
            with contextlib.suppress(Exception):
                self._client.cancel([future for _, future in pending])

    def _pickled(self, roots: Sequence[Node], function: Callable[[Any], Any]) -> bytes:
        import cloudpickle

        facts = sys.modules["slabwise"].__version__, expected_paths(roots, None)
        try:
            return pickle.dumps(
                (*facts, chunk_cache.generation, self.settings, cloudpickle.dumps(function))
            )
        except (TypeError, pickle.PicklingError) as error:
            raise TypeError(
                f"the expression cannot be sent to the cluster ({error}); open its files with "
                "sw.open, and let its functions hold no open files or locks"
            ) from None


def _shared_paths_remedy() -> str:
    return (
        f"Workers must see the sources, the target and {spelled('scratch')} under the same paths."
    )


def _look(expected: Sequence[ExpectedPath]) -> tuple[str | None, int]:
    """On a worker: what it cannot see, and the budget that suits its machine."""
    return first_problem(expected), setting("memory")


def _is_done(future: Any) -> bool:
    """Whether the task has ended, after waiting up to `_TICK_S` for that."""
    if not future.done():
        with contextlib.suppress(Exception):
            future.exception(_TICK_S)
    return bool(future.done())


_unpickled: dict[str, tuple[dict[str, Any], Callable[[Any], Any]]] = {}
_unpickling = ProcessLocal(threading.Lock)


def _unpickle(name: str, common: bytes) -> tuple[dict[str, Any], Callable[[Any], Any]]:
    with _unpickling.get():
        if name not in _unpickled:
            version, expected, generation, settings, function = pickle.loads(common)
            if version != (own := sys.modules["slabwise"].__version__):
                raise RuntimeError(f"the driver has slabwise {version}, and a worker has {own}")
            # This worker may have come after the job was prepared.
            if problem := first_problem(expected):
                raise FileNotFoundError(f"a worker {problem}")
            if generation != chunk_cache.generation:
                chunk_cache.clear()
                chunk_cache.generation = generation
            for old in list(_unpickled)[:-1]:
                del _unpickled[old]
            _unpickled[name] = settings, pickle.loads(function)
        return _unpickled[name]


def _task(name: str, common: bytes, item: bytes, spellings: dict[str, str]) -> Any:
    with spelling(spellings):
        try:
            settings, function = _unpickle(name, common)
            with overriding(settings), quietly():
                return function(pickle.loads(item))
        except OSError as error:
            error.add_note(f"This happened on a worker. {_shared_paths_remedy()}")
            raise
