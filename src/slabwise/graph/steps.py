"""What a schedule is made of."""

from __future__ import annotations

from slabwise.geometry.regions import Region, places_in, select
from slabwise.graph.node import Node, Values


class Step:
    """One region of one node."""

    __slots__ = ("consumers", "inputs", "node", "region")

    def __init__(self, node: Node, region: Region) -> None:
        self.node = node
        self.region = region
        self.consumers = 0
        self.inputs: list[Request] = []


class Request:
    """What a consumer wants of a node, and the step, perhaps larger, that will make it."""

    __slots__ = ("region", "step")
    step: Step

    def __init__(self, region: Region) -> None:
        self.region = region

    def served_from(self, values: Values) -> Values:
        if self.region == self.step.region:
            return values
        return select(values, places_in(self.step.region, self.region))
