"""Pulls one region through an expression.

Requests travel backwards, consumers before their inputs, so that all requests to a node are known
before it makes its own. Equal and overlapping ones merge: a node with two consumers is evaluated
once. Values then travel forwards, and each is freed after its last use. The peak memory is known
before anything is read.
"""

from __future__ import annotations

import heapq
from collections.abc import Sequence

from slabwise.geometry.regions import Region, merged
from slabwise.graph.device_chains import Chain, in_chains
from slabwise.graph.node import Node, Run, Values, deliver
from slabwise.graph.steps import Request, Step

_MERGE_WINDOW = 8


class Schedule:
    """The steps that make one non-empty region of each of `roots`, into `outs` where given."""

    def __init__(
        self,
        roots: Sequence[Node],
        region: Region,
        outs: Sequence[Values | None] = (),
        is_rough: bool = False,
    ) -> None:
        """A rough one follows the nodes' `bounds`, and cannot be evaluated."""
        self._outs = outs or [None] * len(roots)
        self._results = [Request(region) for _ in roots]
        waiting: dict[Node, list[Request]] = {}
        deepest: list[tuple[int, int, Node]] = []

        def ask(node: Node, request: Request) -> None:
            if node not in waiting:
                heapq.heappush(deepest, (-node.depth, len(waiting), node))
            waiting.setdefault(node, []).append(request)

        for root, result in zip(roots, self._results):
            ask(root, result)
        while deepest:
            node = heapq.heappop(deepest)[2]
            for step in _serve(node, waiting[node]):
                for child, needed in (node.bounds if is_rough else node.requests)(step.region):
                    step.inputs.append(Request(needed))
                    ask(child, step.inputs[-1])
        self.steps = _depth_first([result.step for result in self._results])
        self._targets = self._hand_down_outs()
        self._chained: list[Step | Chain] | None = None

    def _order(self, run: Run) -> Sequence[Step | Chain]:
        if not run.device:
            return self.steps
        if self._chained is None:
            self._chained = in_chains(self.steps, run.device)
        return self._chained

    def chains(self, run: Run) -> list[Chain]:
        return [own for own in self._order(run) if isinstance(own, Chain)]

    def peak_bytes(self, run: Run) -> int:
        """The most memory that `evaluate` holds at once, beside `outs` and decoding."""
        uses = {step: step.consumers for step in self.steps}
        sizes: dict[Step, int] = {}
        held = peak = 0
        for step in self._order(run):
            if isinstance(step, Chain):
                results = (own for own in step.results if own not in self._targets)
                sizes |= dict.fromkeys(step.steps, 0)
                sizes |= {own: own.node.result_bytes(own.region) for own in results}
                held += sum(sizes[own] for own in step.results)
                peak = max(peak, held + step.working_bytes(run))
                for request in step.inputs:
                    uses[request.step] -= 1
                    held -= 0 if uses[request.step] else sizes[request.step]
                continue
            node = step.node
            made = (
                0 if node.returns_view or step in self._targets else node.result_bytes(step.region)
            )
            peak = max(peak, held + made + node.working_bytes(step.region, run))
            for request in step.inputs:
                uses[request.step] -= 1
                if not uses[request.step]:
                    held -= sizes[request.step]
                if node.returns_view:
                    made += sizes[request.step]
            sizes[step] = made
            held += made
        return peak

    def device_bytes(self, run: Run) -> int:
        """The most memory that `evaluate` holds on the device at once."""
        return max((chain.device_bytes() for chain in self.chains(run)), default=0)

    def resident_steps(self, resident: Sequence[bool]) -> list[Step]:
        """Those of the `resident` roots that nothing else needs on the host."""
        return [
            request.step
            for request, out, stays in zip(self._results, self._outs, resident)
            if stays and out is None and request.step.consumers == 1
        ]

    def evaluate(self, run: Run, resident: Sequence[bool] = ()) -> list[Values]:
        """The values of each root. Those that had no `out` may be views, and must stay as is.

        A root that is marked as `resident`, and is made on a device, gives a `DeviceArray`.
        """
        uses = {step: step.consumers for step in self.steps}
        values: dict[Step, Values] = {}
        for step in self._order(run):
            run.check()
            if isinstance(step, Chain):
                outs = {own: out for own, (out, _) in self._targets.items()}
                values |= step.evaluate(values, outs, self.resident_steps(resident), run)
            else:
                out, is_filled_by_inputs = self._targets.get(step, (None, False))
                if out is not None and is_filled_by_inputs:
                    values[step] = out
                else:
                    inputs = [request.served_from(values[request.step]) for request in step.inputs]
                    values[step] = step.node.fill(step.region, inputs, out, run)
                    del inputs
            for request in step.inputs:
                uses[request.step] -= 1
                if not uses[request.step]:
                    values.pop(request.step, None)
        return [
            deliver(
                request.served_from(values[request.step]),
                None if request.step in self._targets else out,
            )
            for request, out in zip(self._results, self._outs)
        ]

    def _hand_down_outs(self) -> dict[Step, tuple[Values, bool]]:
        """Hands each `out` as far towards the sources as it can go, to save copies."""
        targets = {}
        pending = [
            (request.step, out)
            for request, out in zip(self._results, self._outs)
            if out is not None and request.step.consumers == 1
        ]
        while pending:
            step, out = pending.pop()
            places = None
            if all(request.step.consumers == 1 for request in step.inputs):
                places = step.node.destinations(step.region, out)
            targets[step] = out, places is not None
            pending += zip((request.step for request in step.inputs), places or ())
        return targets


def _serve(node: Node, requests: list[Request]) -> list[Step]:
    """As few steps as serve all the requests without adding work."""
    steps: list[Step] = []
    by_region: dict[Region, Step] = {}
    for request in requests:
        step = by_region.get(request.region) or _widened(steps[-_MERGE_WINDOW:], request.region)
        if step is None:
            step = Step(node, request.region)
            steps.append(step)
        request.step = by_region[request.region] = step
        step.consumers += 1
    return steps


def _widened(steps: list[Step], region: Region) -> Step | None:
    for step in steps:
        if (both := merged(step.region, region)) is not None:
            step.region = both
            return step
    return None


def _depth_first(last_steps: list[Step]) -> list[Step]:
    """Inputs before consumers, and the deepest input first, which keeps the fewest values alive."""
    ordered: dict[Step, None] = {}
    pending = [(step, False) for step in reversed(last_steps)]
    while pending:
        step, is_ready = pending.pop()
        if is_ready or not step.inputs:
            ordered[step] = None
        elif step not in ordered:
            pending.append((step, True))
            inputs = sorted((r.step for r in reversed(step.inputs)), key=lambda s: s.node.depth)
            pending += [(needed, False) for needed in inputs]
    return list(ordered)
