"""Slices, selections, transposes and broadcasts, collapsed into one node."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from slabwise.geometry.grids import NaturalGrid
from slabwise.geometry.index_map import IndexMap, Selection
from slabwise.geometry.indices import IntArray
from slabwise.geometry.regions import Box, Region, region_of
from slabwise.geometry.shuffles import shuffled_axes
from slabwise.graph.node import Node, Run, Values, deliver
from slabwise.graph.nodes.elementwise import Elementwise
from slabwise.kernels.devices import lines
from slabwise.kernels.devices.copying import can_copy
from slabwise.kernels.devices.device import Device
from slabwise.kernels.devices.session import DeviceArray, Session


class View(Node):
    """The node that rearranges its input's values by an `IndexMap`, without changing them."""

    rearranges = is_light = True

    def __init__(self, source: Node, index_map: IndexMap) -> None:
        super().__init__(index_map.shape, source.dtype, [source])
        self.index_map = index_map
        self.returns_view = not index_map.shuffles

    @property
    def repeats_input(self) -> bool:  # type: ignore[override]
        return self.index_map.broadcasts_widely

    def shuffled_axes(self) -> dict[int, IntArray]:
        return shuffled_axes(self.index_map)

    @property
    def key(self) -> Hashable:
        return id(self.inputs[0]), self.index_map.key

    def describe(self) -> str:
        return f"{'broadcast' if self.index_map.broadcasts else 'view'} as {self.shape}"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return self.index_map.view_grid(input_grids[0])

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        return [(self.inputs[0], self.index_map.restricted(region).source_region())]

    def destinations(self, region: Region, out: Values) -> Sequence[Values] | None:
        part = self.index_map.restricted(region)
        return None if part.shuffles or part.broadcasts else [part.view_to_source(out)]

    def working_bytes(self, region: Region, run: Run) -> int:
        return 0 if self.returns_view else self.result_bytes(region)

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        return deliver(self.index_map.restricted(region).source_to_view(inputs[0]), out)

    def runs_on(self, device: Device) -> bool:
        return can_copy(self.dtype)

    def device_bytes(self, region: Region) -> int:
        return 0 if self.returns_view else 2 * self.result_bytes(region)

    def fill_on(
        self, session: Session, region: Region, inputs: Sequence[DeviceArray], run: Run
    ) -> DeviceArray:
        part = self.index_map.restricted(region)
        values = lines.select(session, inputs[0], [own.arrangement() for own in part.selections])
        return values.rearranged(part.view_axes, part.shape)


def view(node: Node, index_map: IndexMap) -> Node:
    """A view of `node`, moved below an element-wise chain so that the chain stays in one piece."""
    if index_map.is_identity(node.shape):
        return node
    # Values that are broadcast or repeated are better computed once, before the view.
    if isinstance(node, Elementwise) and not index_map.repeats:
        return Elementwise(node.program, [_collapsed(child, index_map) for child in node.inputs])
    return _collapsed(node, index_map)


def region_view(node: Node, region: Region) -> Node:
    """One region of `node`, as a node of its own."""
    return view(node, IndexMap.of_region(region))


def part_of(node: Node, box: Box) -> Node:
    return region_view(node, region_of(box))


def picked(node: Node, axis: int, positions: IntArray) -> Node:
    """The values at `positions` along one axis, in that order, as `np.take` gives them."""
    return view(node, IndexMap.along(node.shape, {axis: Selection.of_array(positions)}))


def _collapsed(node: Node, index_map: IndexMap) -> Node:
    if isinstance(node, View):
        index_map, node = node.index_map.then(index_map), node.inputs[0]
    return node if index_map.is_identity(node.shape) else View(node, index_map)
