"""Keeps a region's values on a device from one step to the next.

The steps that run on a device and belong together form a *chain*. It begins once all that it needs
from the host is there, uploads each of those values once, and downloads only what the host needs.
So no worker holds the device while it reads a file or calls a user's function.
"""

from __future__ import annotations

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from slabwise.geometry.regions import places_in, shape_of
from slabwise.graph.node import Node, Run, Values, deliver
from slabwise.graph.steps import Request, Step
from slabwise.kernels.devices import lines
from slabwise.kernels.devices.copying import dense
from slabwise.kernels.devices.device import Device
from slabwise.kernels.devices.session import DeviceArray, Session
from slabwise.runtime.buffers import allocate


def placed_on(device: Device, nodes: Sequence[Node]) -> set[Node]:
    """Which of the nodes run on the device. Inputs must come before their consumers.

    Light work is not worth a transfer of its own, so it only follows heavy work there. Element-wise
    work may also lead to it, and a view only lies between two others.
    """
    able = {node for node in nodes if node.joins_chains and node.runs_on(device)}
    fed: set[Node] = set()
    for node in nodes:
        if node in able and (not node.is_light or not fed.isdisjoint(node.inputs)):
            fed.add(node)
    placed, wanted = set[Node](), set[Node]()
    for node in reversed(nodes):
        if node.rearranges:
            is_placed = node in fed and node in wanted
        else:
            is_placed = node in fed or (node in able and node.is_pointwise and node in wanted)
        if is_placed:
            placed.add(node)
            wanted.update(node.inputs)
    return placed


class Chain:
    """Steps that run on a device in one session, inputs before consumers."""

    def __init__(self, steps: list[Step]) -> None:
        self.steps = steps
        self.inputs = [request for step in steps for request in step.inputs]
        self._uses = Counter(request.step for request in self.inputs)
        own = set(steps)
        self.uploads = [step for step in self._uses if step not in own]
        self.results = [step for step in steps if step.consumers > self._uses[step]]

    def device_bytes(self) -> int:
        """The most that its arrays take on the device at once."""
        uses, sizes = self._uses.copy(), dict[Step, int]()
        peak = 0
        for step in self.steps:
            copies = 0
            for request in step.inputs:
                source = request.step
                sizes.setdefault(source, _bytes_of(source))
                if request.region != source.region or source.node.rearranges:
                    copies += 2 * source.node.result_bytes(request.region)
            peak = max(peak, sum(sizes.values()) + copies + step.node.device_bytes(step.region))
            # A view keeps its input alive.
            kept = sum(sizes[own.step] for own in step.inputs) if step.node.rearranges else 0
            for request in step.inputs:
                uses[request.step] -= 1
                if not uses[request.step]:
                    del sizes[request.step]
            if uses[step]:
                sizes[step] = _bytes_of(step) + kept
        return peak

    def working_bytes(self, run: Run) -> int:
        """What it holds in the host's memory, beside its inputs and its results."""
        assert run.device
        # What crosses the bus may need a contiguous copy, and a step may be left to the CPU.
        crossing = sum(map(_bytes_of, self.uploads)) + max(map(_bytes_of, self.results))
        declined = max(
            step.node.working_bytes(step.region, run)
            + sum(_bytes_of(own) for own in {step, *(request.step for request in step.inputs)})
            for step in self.steps
        )
        shared = 2 * self.device_bytes() if run.device.shares_memory else 0
        return crossing + declined + shared

    def evaluate(
        self,
        values: Mapping[Step, Values],
        outs: Mapping[Step, Values | None],
        resident: Collection[Step],
        run: Run,
    ) -> dict[Step, Any]:
        """Its results, in their `outs` where given. The `resident` ones may stay on the device."""
        assert run.device
        results, uses = dict[Step, Any](), self._uses.copy()
        with run.device.session(run.takes_whole_device) as session:
            held = _Held(session, {step: values[step] for step in self.uploads})
            for step in self.steps:
                run.check()
                held.fill(step, outs.get(step), run)
                if step in resident and step in held.there:
                    results[step] = dense(session, held.there[step])
                elif step in self.results:
                    results[step] = held.on_host(step, outs.get(step))
                uses.subtract(request.step for request in step.inputs)
                for own in (step, *(request.step for request in step.inputs)):
                    if not uses[own]:
                        held.drop(own)
        return results


def _bytes_of(step: Step) -> int:
    return step.node.result_bytes(step.region)


class _Held:
    """The values of a chain's steps. Each crosses the bus when the other side first needs it."""

    def __init__(self, session: Session, here: dict[Step, Values]) -> None:
        self._session, self._here = session, here
        self.there: dict[Step, DeviceArray] = {}

    def fill(self, step: Step, out: Values | None, run: Run) -> None:
        node, region = step.node, step.region
        given = [self._on_device(request) for request in step.inputs]
        if (result := node.fill_on(self._session, region, given, run)) is not None:
            self.there[step] = result
            return
        inputs = [request.served_from(self.on_host(request.step)) for request in step.inputs]
        self._here[step] = node.fill(region, inputs, out, run)

    def _on_device(self, request: Request) -> DeviceArray:
        if (step := request.step) not in self.there:
            self.there[step] = self._session.upload(self._here[step])
        return lines.select(self._session, self.there[step], places_in(step.region, request.region))

    def on_host(self, step: Step, out: Values | None = None) -> Values:
        if step in self._here:
            values = self._here[step]
            return values if values is out else deliver(values, out)
        out = allocate(shape_of(step.region), step.node.dtype) if out is None else out
        self._here[step] = self._session.download(dense(self._session, self.there[step]), out)
        return out

    def drop(self, step: Step) -> None:
        self._here.pop(step, None)
        self.there.pop(step, None)


def in_chains(steps: Sequence[Step], device: Device) -> list[Step | Chain]:
    """The same steps, as nearly in their order as can be, with those of the device in chains."""
    placed = placed_on(device, sorted({step.node for step in steps}, key=lambda node: node.depth))
    # A level counts the crossings of the bus on the way to a step. Odd ones are the device's.
    levels: dict[Step, int] = {}
    groups: dict[tuple[Step, int], list[tuple[Step, int]]] = {}
    for step in steps:
        level = max((levels[request.step] for request in step.inputs), default=0)
        if (level % 2 == 1) != (step.node in placed):
            level += 1
        levels[step] = level
        groups[step, level] = [(step, level)]
        # Two steps also belong together if they need the same values from the host.
        for request in step.inputs if level % 2 else ():
            other = groups.setdefault((request.step, level), [(request.step, level)])
            if other is not (own := groups[step, level]):
                other += own
                groups.update(dict.fromkeys(own, other))
    members: dict[int, list[Step]] = {}
    for step in sorted(steps, key=levels.__getitem__):
        members.setdefault(id(groups[step, levels[step]]), []).append(step)
    # A chain takes the place of its last step, and what needs its results waits for that.
    places = {step: number for number, step in enumerate(steps)}
    for unit in members.values():
        needed = [request.step for step in unit for request in step.inputs]
        places.update(dict.fromkeys(unit, max(places[step] for step in (*unit, *needed))))
    ordered = sorted(members.values(), key=lambda own: places[own[0]])
    return [Chain(own) if levels[own[0]] % 2 else own[0] for own in ordered]
