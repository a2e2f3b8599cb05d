"""A job: runs the passes of some goals, and before them those of the barriers that they need.

Each goal and each barrier is a generator of passes. Passes that are ready at the same time and have
one shape run as one, and so share their reads.
"""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Callable, Hashable, Sequence
from typing import Any

from slabwise.engine.run.activities import Activities, Activity, Goal
from slabwise.engine.run.journal import name_of
from slabwise.engine.run.runner import Loan, Runner
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Region
from slabwise.graph.barriers.barrier import Barrier
from slabwise.graph.barriers.passes import Pass, Passes
from slabwise.graph.barriers.results import Result
from slabwise.graph.node import Node, walk

_MANY_REPEATS = 5


class _Running:
    """An activity whose generator has started."""

    def __init__(self, activity: Activity, passes: Passes[Any], loan: Loan) -> None:
        self.activity, self.passes, self.loan = activity, passes, loan
        self.wanted: Pass
        self.state: Hashable = None
        self.has_run = False


class Job:
    """Advances the generators of goals and barriers, and has `runner` run the passes they yield.

    `claim(barrier, scope)` can make it wait while another job runs the same barrier.
    """

    def __init__(
        self,
        runner: Runner,
        claim: Callable[[Barrier, Region], contextlib.AbstractContextManager[object]] | None = None,
    ) -> None:
        self._runner, self._claim, self._claims = runner, claim, contextlib.ExitStack()
        self._ready: collections.deque[Activity] = collections.deque()
        self._asking: list[_Running] = []
        self._answers: dict[Activity, Any] = {}
        self._to_keep: list[tuple[Barrier, Hashable, Result]] = []

    def run(self, goals: Sequence[Goal]) -> list[Any]:
        """What the generator of each goal returns."""
        with self._claims:
            try:
                with self._runner:
                    self._run(goals)
            finally:
                self._keep_results()
        return [self._answers[activity] for activity in self._activities.goals]

    def _run(self, goals: Sequence[Goal]) -> None:
        self._runner.prepare([node for goal in goals for node in goal.inputs])
        self._activities = activities = Activities(goals, self._recall)
        self._uses = collections.Counter(r for each in activities.all for r in each.readers)
        self._may_inline = len({goal.inputs[0].shape for goal in goals}) == 1
        self._numbers: dict[Node, int] = {}
        if self._runner.journal:
            nodes = walk(node for goal in goals for node in goal.inputs)
            self._numbers = {node: number for number, node in enumerate(nodes)}
        self._ready += (each for each in activities.all if not each.waits_for)
        while self._ready or self._asking:
            if self._ready:
                self._start(self._ready.popleft())
            else:
                self._run_next()

    def _recall(self, barrier: Barrier, scope: Region) -> Result | None:
        results = barrier.results
        self._runner.watch(results.readers)
        found = results.find(scope)
        if not found and self._claim:
            self._claims.enter_context(self._claim(barrier, scope))
            found = results.find(scope)
        if found:
            self._runner.account.held_bytes += found.held_bytes
        return found

    def _start(self, activity: Activity) -> None:
        inputs = self._activities.resolved(activity.inputs)
        if activity.goal:
            loan = Loan(self._runner)
            self._advance(_Running(activity, activity.goal.passes(inputs, loan), loan), None)
            return
        barrier, scope = activity.barrier, activity.scope
        loan = Loan(self._runner, barrier.name, barrier.results.newest(), barrier.is_data_dependent)
        if self._numbers:
            loan.name = name_of(self._numbers[barrier], [part.as_index() for part in scope])
        ready: Any = barrier.with_inputs(inputs)
        passes = ready.passes(scope, loan)
        running = _Running(activity, passes, loan)
        running.state = barrier.results.state()
        self._advance(running, None)

    def _advance(self, running: _Running, answer: Any) -> None:
        try:
            running.wanted = running.passes.send(answer)
        except StopIteration as stop:
            self._finish(running, stop.value)
        else:
            self._asking.append(running)

    def _finish(self, running: _Running, value: Any) -> None:
        activity, loan = running.activity, running.loan
        has_files = loan.finish()
        if activity.goal:
            self._answers[activity] = value
            return
        barrier = activity.barrier
        result = Result(activity.scope, value, loan.held_bytes, barrier.holds_values or has_files)
        self._activities.replace(barrier, result)
        if running.has_run and not self._runner.is_outline:
            self._to_keep.append((barrier, running.state, result))
        for consumer in activity.consumers:
            consumer.waits_for -= 1
            if not consumer.waits_for:
                self._ready.append(consumer)

    def _run_next(self) -> None:
        """Barriers go first, with any goals of their shape. Other goals may share a later pass."""
        groups: dict[Hashable, list[_Running]] = {}
        for running in sorted(self._asking, key=lambda each: each.activity.goal is not None):
            inputs = running.wanted.inputs
            groups.setdefault(inputs[0].shape if inputs else running, []).append(running)
        if inlined := [each for group in groups.values() for each in self._inlined(group)]:
            group, answers = inlined, [each.wanted.alternative for each in inlined]
        else:
            group = next(iter(groups.values()))
            uses = collections.Counter(r for each in group for r in each.activity.readers)
            is_read_again = any(self._uses[reader] > count for reader, count in uses.items())
            answers = self._runner.run([(each.wanted, each.loan) for each in group], is_read_again)
            for each in group:
                each.has_run = True
        answered = set(group)
        self._asking = [each for each in self._asking if each not in answered]
        for running, answer in zip(group, answers):
            self._advance(running, answer)

    def _inlined(self, group: list[_Running]) -> list[_Running]:
        """The group's barriers, if each can be replaced by its `alternative` and needs no pass.

        If one of them needs a pass, the others are cheaper to compute in that same pass.
        """
        barriers = [each for each in group if not each.activity.goal]
        can = all(e.wanted.alternative and not e.activity.is_repeated for e in barriers)
        return barriers if can and self._may_inline else []

    def _keep_results(self) -> None:
        for barrier, state, result in self._to_keep:
            results = barrier.results
            if not results.are_lasting:
                results.repeats += 1
                if results.repeats == _MANY_REPEATS:
                    warn(
                        "each job runs your function or model again, for a statistic of its "
                        "results; call .persist() or .save() on those results first"
                    )
            # Files in a draft go when the save ends.
            elif not self._runner.has_used_draft or result.node.values_in_memory() is not None:
                results.keep(state, result)


def run_passes(
    inputs: Sequence[Node], passes: Callable[[list[Node], Any], Passes[Any]], label: str
) -> Any:
    """Runs a generator without a node, for a result such as a table, and gives what it returns."""
    return Job(Runner(label)).run([Goal(inputs, passes)])[0]
