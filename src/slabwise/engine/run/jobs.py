"""A job: the passes over data that some outputs need, all planned before any is run.

Summaries go first, innermost first. Everything that can share a pass does: outputs and reductions
over one shape are filled from the same regions, and so from the same reads.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np

from slabwise.engine.plan.constraints import Constraints, combined
from slabwise.engine.plan.spills import Stages, make_stages
from slabwise.engine.run import prerequisites
from slabwise.engine.run.executor import unchanged
from slabwise.engine.run.reducing import Reducing
from slabwise.engine.run.sinks import Output, Sink
from slabwise.geometry.regions import Region, Shape, box_of, crop, shape_of, size_of
from slabwise.graph.node import Node, Run, Values, substituted, walk
from slabwise.graph.prepared import Findings, Prepared
from slabwise.graph.sources import InMemory, Source, readers_of
from slabwise.graph.summaries import Reduction, Statistic, Summary
from slabwise.runtime import budget as budget
from slabwise.runtime.buffers import item_bytes
from slabwise.runtime.options import setting
from slabwise.storage.scratch import Scratch
from slabwise.storage.scratch_array import BlockFile

_HELD_PART = 4
"""Results of prerequisites may take up one part in this many of the budget; the rest spill."""


@dataclass
class Pass:
    purpose: str
    """Empty for the pass that makes the job's own outputs."""
    stages: Stages
    held_bytes: int
    work: Callable[[str, Scratch], None]
    files: list[BlockFile] = field(default_factory=list)


class Job:
    def __init__(self, outputs: Sequence[Output]) -> None:
        self.passes: list[Pass] = []
        self._outputs = [output for output in outputs if output.nodes[0].size]
        self._given = _roots(self._outputs)
        self._held_bytes = 0
        self._budget_bytes = int(setting("memory"))
        self._results: list[tuple[Summary, Hashable, Values]] = []
        self._states: dict[object, Hashable | None] = {}
        while self._add_prerequisites():
            pass
        self._add_last_passes()

    def _add_last_passes(self) -> None:
        groups = _by_shape(self._outputs)
        readers = [set(readers_of(_roots(group))) for group in groups] if len(groups) > 1 else []
        are_shared = sum(map(len, readers)) > len(set().union(*readers))
        for group in groups:
            self._add_pass("", group, are_shared)

    def run(self, label: str) -> None:
        with self.running(label):
            pass

    @contextlib.contextmanager
    def running(self, label: str) -> Iterator[None]:
        """Runs the passes, and keeps their scratch files until the block ends."""
        # Each pass checks for itself.
        watched = readers_of(self._given) if len(self.passes) > 1 else []
        with unchanged(watched), contextlib.closing(Scratch()) as scratch:
            for work in self.passes:
                for file in work.files:
                    file.create(scratch.new_path())
                with budget.reserve(work.held_bytes, 0):
                    work.work(f"{label} ({work.purpose})" if work.purpose else label, scratch)
            for node, key, values in self._results:
                node.memo.put(key, values)
            with budget.reserve(self._held_bytes, 0):
                yield

    def _add_prerequisites(self) -> bool:
        """Plans the summaries whose inputs are ready, and says whether there were any."""
        roots = _roots(self._outputs)
        parts = prerequisites.needed_parts(roots)
        for node in parts:
            if node.memo not in self._states:
                self._states[node.memo] = prerequisites.lasting_state(node)
                if self._states[node.memo] is None:
                    prerequisites.count_repeat(node)
        found = {n: prerequisites.remembered(n, r, self._states[n.memo]) for n, r in parts.items()}
        results: dict[Node, Node] = {n: result for n, result in found.items() if result is not None}
        known = (node.latest.copy() for node in results if isinstance(node, Prepared))
        self._held_bytes += sum(found.held_bytes for each in known for found in each.values())
        if not results and parts:
            room = self._budget_bytes // (8 * setting("workers"))
            first = prerequisites.must_run_first(roots, list(parts), room)
            ready = {n: parts[n] for n in first if set(first).isdisjoint(walk(n.inputs))}
            results = self._add_summaries(ready)
        new_roots = iter(substituted(_roots(self._outputs), results) if results else roots)
        self._outputs = [
            output._replace(nodes=tuple(next(new_roots) for _ in output.nodes))
            for output in self._outputs
        ]
        return bool(results)

    def _add_summaries(self, parts: dict[Summary, Region]) -> dict[Node, Node]:
        results: dict[Node, Node] = {}
        groups: dict[tuple[Shape, Shape | None], list[tuple[Reduction, list[Node]]]] = {}
        streamed: dict[Node, bool] = {}
        for node, region in parts.items():
            if isinstance(node, Prepared):
                results[node] = self._add_preparation(node)
                continue
            inputs = node.inputs_for(region)
            if isinstance(node, Statistic):
                results[node] = self._add_statistic(node, region, inputs[0])
            elif isinstance(node, Reduction):
                per_value = node.reducer.state_bytes + item_bytes(node.dtype)
                streamed[node] = not self._hold(size_of(region) * per_value)
                key = inputs[0].shape, node.axes if streamed[node] else None
                groups.setdefault(key, []).append((node, inputs))
        for shape, axes in [key for key in groups if key[1] is not None]:
            groups[shape, axes] += groups.pop((shape, None), [])
        for (shape, axes), members in groups.items():
            sinks = [Reducing(node.reducer, node.axes) for node, _ in members]
            outputs = [
                Output(tuple(inputs), _needs_of(node, axes), sink)
                for (node, inputs), sink in zip(members, sinks)
            ]
            names = ", ".join(dict.fromkeys(node.reducer.name for node, _ in members))
            work = self._add_pass(names, outputs + self._take_outputs(shape))
            for (node, _), sink in zip(members, sinks):
                grid = sink.follow(work.stages.final)
                if streamed[node] and not node.dtype.hasobject:
                    work.files.append(file := BlockFile(node.dtype, grid, self._budget_bytes // 64))
                    sink.deliver, results[node] = file.write, Source(file)
                else:
                    values = self._new_result(node, parts[node])
                    sink.deliver, results[node] = functools.partial(_put, values), InMemory(values)
        return {n: prerequisites.standing_for(n, results[n], region) for n, region in parts.items()}

    def _add_statistic(self, node: Statistic, region: Region, source: Node) -> Node:
        values = self._new_result(node, region)
        self._held_bytes += values.nbytes

        def work(label: str, scratch: Scratch) -> None:
            values[...] = node.function(source, node.axes)

        # It plans its own passes when it runs. This plan is for `explain`.
        self.passes.append(
            Pass(node.name, make_stages([source], Constraints()), self._held_bytes, work)
        )
        return InMemory(values)

    def _add_preparation(self, node: Prepared) -> Node:
        findings, state = Findings(), self._states[node.memo]
        room_bytes = node.room_bytes(max(self._budget_bytes // _HELD_PART - self._held_bytes, 0))
        self._held_bytes += room_bytes

        def work(label: str, scratch: Scratch) -> None:
            node.prepare(findings, room_bytes)
            if state is not None:
                node.latest.keep(state, findings)

        stages = make_stages(node.inputs, Constraints())
        self.passes.append(Pass(node.name, stages, self._held_bytes, work))
        return node.stand_in(findings)

    def _hold(self, size_bytes: int) -> bool:
        fits = self._held_bytes + size_bytes <= max(self._budget_bytes // _HELD_PART, 2**10)
        self._held_bytes += size_bytes * fits
        return fits

    def _new_result(self, node: Summary, region: Region) -> Values:
        values = np.empty(shape_of(region), node.dtype)
        if (state := self._states[node.memo]) is not None:
            self._results.append((node, (state, region), values))
        return values

    def _take_outputs(self, shape: Shape) -> list[Output]:
        """The job's own outputs that can ride along on a pass over `shape`."""
        taken: list[Output] = []
        left: list[Output] = []
        for output in self._outputs:
            is_ready = not any(node.has_summary for node in output.nodes)
            (taken if is_ready and output.nodes[0].shape == shape else left).append(output)
        self._outputs = left
        return taken

    def _add_pass(self, purpose: str, outputs: list[Output], keeps_chunks: bool = False) -> Pass:
        placed = tuple(output.sink.has_places for output in outputs for _ in output.nodes)
        needs = combined([output.needs for output in outputs])
        with budget.reserve(self._held_bytes, 0):
            stages = make_stages(
                _roots(outputs), replace(needs, placed=placed, keeps_chunks=keeps_chunks)
            )
        work = functools.partial(stages.run, [(o.sink, len(o.nodes)) for o in outputs])
        self.passes.append(Pass(purpose, stages, self._held_bytes, work))
        return self.passes[-1]


class Prerequisites(Job):
    """Only the passes that must come first. `root` is the node with their results in place."""

    def __init__(self, node: Node) -> None:
        super().__init__([Output((node,), Constraints(), Sink())])
        self.root = self._outputs[0].nodes[0]

    def _add_last_passes(self) -> None:
        pass

    def _take_outputs(self, shape: Shape) -> list[Output]:
        return []


def _roots(outputs: Sequence[Output]) -> list[Node]:
    return [node for output in outputs for node in output.nodes]


def _by_shape(outputs: Sequence[Output]) -> list[list[Output]]:
    groups: dict[Shape, list[Output]] = {}
    for output in outputs:
        groups.setdefault(output.nodes[0].shape, []).append(output)
    return list(groups.values())


def _needs_of(node: Reduction, inner_axes: Shape | None) -> Constraints:
    # A worker's partial result, the total that it joins, and the temporaries of merging them.
    partials = ((node.axes, 3 * node.reducer.state_bytes),)
    return Constraints(
        None, node.reducer.working_bytes, partials=partials, inner_axes=inner_axes or ()
    )


def _put(result: Values, region: Region, values: Values, run: Run) -> None:
    crop(result, box_of(region))[...] = values
