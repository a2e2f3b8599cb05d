"""Finds the barriers that a job must run, which part of each it needs, and what waits for what."""

from __future__ import annotations

import heapq
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from slabwise.geometry.regions import Region, enclosing, size_of, whole
from slabwise.graph.barriers.barrier import Barrier
from slabwise.graph.barriers.passes import Context, Passes
from slabwise.graph.barriers.results import Result
from slabwise.graph.node import Node, walk
from slabwise.graph.reader import Reader
from slabwise.graph.schedule import Schedule
from slabwise.graph.steps import Step


class Goal(NamedTuple):
    """What a job is for. `passes` is given the inputs once their barriers are replaced."""

    inputs: Sequence[Node]
    passes: Callable[[list[Node], Context], Passes[Any]]


class Activity:
    """A goal, or a barrier for one scope: a generator that starts when nothing holds it up."""

    def __init__(self, inputs: Sequence[Node], goal: Goal | None = None) -> None:
        self.inputs, self.goal = inputs, goal
        self.barrier: Barrier
        self.scope: Region
        self.is_repeated = False
        """Whether regions far apart ask for the same values of it, as through a broadcast."""
        self.readers: set[Reader] = set()
        """What it reads itself, and not through another barrier."""
        self.waits_for = 0
        self.consumers: list[Activity] = []


class Activities:
    """The goals of a job, and the barriers that must run before them.

    A barrier need not run if `recall(barrier, scope)` gives an earlier job's result.
    """

    def __init__(
        self, goals: Sequence[Goal], recall: Callable[[Barrier, Region], Result | None]
    ) -> None:
        self.goals = [Activity(goal.inputs, goal) for goal in goals]
        self.all = list(self.goals)
        self._replacements: dict[Node, Node] = {}
        self._asked: dict[Barrier, list[tuple[Activity, Region, bool]]] = {}
        self._deepest: list[tuple[int, bytes, int, Barrier]] = []
        if len(goals) > 1 or any(node.has_barrier for node in goals[0].inputs):
            for activity in self.goals:
                self._follow(activity, [whole(node.shape) for node in activity.inputs])
        # Consumers are deeper than their inputs, so all that is asked of each is known by its turn.
        while self._deepest:
            barrier = heapq.heappop(self._deepest)[-1]
            consumers, regions, repeats = zip(*self._asked[barrier])
            scope = barrier.scope(enclosing(regions))
            if known := recall(barrier, scope):
                self._replacements[barrier] = known.standing_for(barrier)
                continue
            self.all.append(activity := Activity(barrier.inputs))
            activity.barrier, activity.scope, activity.is_repeated = barrier, scope, any(repeats)
            activity.consumers = list(dict.fromkeys(consumers))
            for consumer in activity.consumers:
                consumer.waits_for += 1
            self._follow(activity, barrier.input_regions(scope))

    def _follow(self, activity: Activity, regions: Sequence[Region]) -> None:
        """Notes the barriers and the sources that these regions of its inputs reach first."""
        for root, region in zip(activity.inputs, regions):
            repeated: set[Step] = set()
            for step in reversed(Schedule([root], region).steps if size_of(region) else []):
                node = step.node
                if step in repeated or node.repeats_input:
                    repeated.update(request.step for request in step.inputs)
                if node.reader:
                    activity.readers.add(node.reader)
                elif node.is_barrier:
                    self._ask(node, (activity, step.region, step in repeated))

    def _ask(self, barrier: Any, request: tuple[Activity, Region, bool]) -> None:
        if barrier not in self._asked:
            rank = -barrier.depth, barrier.results.identity, len(self._asked)
            heapq.heappush(self._deepest, (*rank, barrier))
        self._asked.setdefault(barrier, []).append(request)

    def replace(self, barrier: Barrier, result: Result) -> None:
        self._replacements[barrier] = result.standing_for(barrier)

    def resolved(self, nodes: Sequence[Node]) -> list[Node]:
        """The nodes with their barriers replaced. Each node is visited once in the whole job."""
        known = self._replacements

        def is_settled(node: Node) -> bool:
            return node in known or node.is_barrier or not node.has_barrier

        made: dict[Node, Node] = {}
        for node in walk(nodes, is_settled):
            if is_settled(node):
                made[node] = known.get(node, node)
                continue
            made[node] = node.with_inputs([made[child] for child in node.inputs])
            # One that these consumers do not reach may be replaced later, for others.
            if not made[node].has_barrier:
                known[node] = made[node]
        return [made[node] for node in nodes]
