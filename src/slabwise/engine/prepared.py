"""An expression that serves many small regions, such as a viewer's planes, from any thread.

All of its requests count as one long job. A plan is made once for each kind of request, and what
the user's functions return is kept: a frame of `map_frames` serves all of that frame's planes.
"""

from __future__ import annotations

import threading
import weakref
from collections.abc import Hashable, Sequence
from dataclasses import replace
from typing import Any

from slabwise.engine.computing import goal_into, new_results
from slabwise.engine.plan.footprint import footprint
from slabwise.engine.plan.plan import Plan
from slabwise.engine.plan.planner import Planner
from slabwise.engine.run.jobs import Job
from slabwise.engine.run.runner import Runner
from slabwise.geometry.index_map import IndexMap
from slabwise.geometry.regions import Region, whole
from slabwise.graph.barriers.barrier import Barrier, lasting, upstream
from slabwise.graph.barriers.passes import Constraints
from slabwise.graph.barriers.results import Results
from slabwise.graph.node import Node, Values, natural_grid
from slabwise.graph.nodes.view import view
from slabwise.runtime.options import setting
from slabwise.runtime.process_local import ProcessLocal
from slabwise.runtime.progress import Progress

LABEL = "computing"
"""The label of a request's own progress. A barrier's passes add the barrier's name to it."""
_PLANS_KEPT = 256

_results = weakref.WeakValueDictionary[int, Results]()
"""Kept results, by the `id` of their node. The channels and levels of one layer share them."""
_locks = ProcessLocal(weakref.WeakValueDictionary[Hashable, Any])
_making_lock = ProcessLocal(threading.Lock)


class Prepared:
    """Computes parts of one node, and keeps plans and results from request to request."""

    def __init__(self, node: Node) -> None:
        # The original is kept, so that the numbers in `_results` stay those of its nodes.
        self._original, self._node = node, lasting(node, _results)
        self._readers, _ = upstream([node])
        self._plans: dict[Hashable, Plan] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Prepared, (self._original,)

    def state(self) -> Hashable:
        """Changes when a store that the expression reads is replaced."""
        for reader in self._readers:
            reader.replacements()
        return tuple(reader.identity for reader in self._readers)

    def compute(self, part: IndexMap, no_cache_hint: bool = False) -> Values:
        node, runner = view(self._node, part), Runner(LABEL)
        if not runner.cluster:
            runner.planner = _Remembering(self._plans)
        (values,) = new_results([node])
        Job(runner, _claim).run([goal_into(node, values, Constraints(no_cache_hint=no_cache_hint))])
        return values


def _claim(barrier: Barrier, scope: Region) -> Any:
    """Requests that need the same part of a barrier take turns, so only the first computes it."""
    Progress(f"{LABEL} ({barrier.name})", 0).update(0)
    with _making_lock.get():
        return _locks.get().setdefault((barrier.results.identity, scope), threading.RLock())


class _Remembering(Planner):
    """Gives a request the plan of an earlier one that reads and computes as much."""

    def __init__(self, plans: dict[Hashable, Plan]) -> None:
        super().__init__()
        self._plans = plans

    def plan(self, roots: Sequence[Node], constraints: Constraints, workers: int = 0) -> Plan:
        total = footprint(roots, whole(roots[0].shape))
        settings = map(setting, ("memory", "workers", "device"))
        kind = (roots[0].shape, total.work, total.used_bytes, constraints, workers, *settings)
        cuts = [None if p is None else p.cuts for p in natural_grid(roots)]
        exact = (kind, total.summed, total.distinct, self.held_bytes, *cuts)
        if (plan := self._plans.get(exact)) is None:
            # A plan that keeps all of its chunks serves wherever its regions cut them.
            plan = self._plans.get(kind)
            if plan and total.distinct.cached_bytes > plan.cache_bytes:
                plan = None
        if plan is None:
            plan = super().plan(roots, constraints, workers)
            if len(self._plans) >= _PLANS_KEPT:
                self._plans.clear()
            bare = replace(plan, roots=(), total=replace(total, cells={}))
            self._plans[exact] = bare
            if plan.keeps_all_chunks and plan.amplification <= 1:
                self._plans[kind] = bare
            return plan
        expected = plan.forecast
        if plan.keeps_all_chunks:
            expected = replace(expected, reads=total.distinct)
        return replace(plan, roots=tuple(roots), total=total, forecast=expected)
