"""The rewrite that joins reading with the step after it, before a pass is planned.

A view of a stored array, and after it a lookup table or a minimum or maximum, become one node. It
takes each chunk from its file to its place while the chunk is in the processor's cache.
"""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.geometry.grids import NaturalGrid
from slabwise.geometry.index_map import IndexMap
from slabwise.geometry.indices import Stride
from slabwise.geometry.regions import Region, Shape, shape_of
from slabwise.graph.barriers.barrier import along_whole
from slabwise.graph.barriers.reducers import ByUfunc
from slabwise.graph.barriers.reduction import ShortReduction
from slabwise.graph.bulk import fill_in_bulk, suits_bulk
from slabwise.graph.device_chains import placed_on
from slabwise.graph.node import Node, Run, Values, natural_grid, substituted, walk
from slabwise.graph.nodes.elementwise import Elementwise
from slabwise.graph.nodes.view import View
from slabwise.graph.programs.table import whole_table
from slabwise.graph.reader import Reader
from slabwise.kernels.cpu.chunks.placing import COMBINED
from slabwise.kernels.devices.choosing import device_in_force
from slabwise.runtime.buffers import allocate


class FusedRead(Node):
    """Reads a view of a stored array, through a `table`, or reduced along `axes` by a `ufunc`."""

    reader: Reader
    streams = True

    def __init__(
        self,
        last: Node,
        reader: Reader,
        index_map: IndexMap,
        table: Values | None = None,
        ufunc: Any = None,
        axes: Shape = (),
    ) -> None:
        """`last` ends the chain that this node stands for."""
        super().__init__(last.shape, last.dtype)
        self.reader, self._index_map, self._grid = reader, index_map, natural_grid([last])
        self._table, self._ufunc, self._axes = table, ufunc, axes

    def describe(self) -> str:
        return f"read {self.reader.name}, fused"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        return self._grid

    def _part(self, region: Region) -> IndexMap:
        if self._axes:
            region = along_whole(self._index_map.shape, self._axes, region)
        return self._index_map.restricted(region)

    def worked_region(self, region: Region) -> Region:
        return self._part(region).source_region()

    def working_bytes(self, region: Region, run: Run) -> int:
        return 16 * sum(
            len(own) for own in self.worked_region(region) if not isinstance(own, Stride)
        )

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        part, target = self._part(region), out
        if self._ufunc:
            limits = np.iinfo(self.dtype)
            out[...] = limits.min if self._ufunc is np.maximum else limits.max
            target = np.broadcast_to(out, part.shape)
        target = part.view_to_source(target)
        fill_in_bulk(self.reader, part.source_region(), target, run, self._table, self._ufunc)
        return out


def fused(roots: Sequence[Node]) -> Sequence[Node]:
    """The same values. Nothing is fused that has another consumer, which would read it again."""
    nodes = walk(roots)
    if not any(node.reader and suits_bulk(node.reader, node.size) for node in nodes):
        return roots
    uses = Counter[Any]([*roots, *(child for node in nodes for child in node.inputs)])
    uses.update(node.reader for node in nodes)
    placed = placed_on(device, nodes) if (device := device_in_force()) else ()
    reads: dict[Node, tuple[Reader, IndexMap]] = {}
    replacements: dict[Node, Node] = {}
    for node in nodes:
        if node.reader and uses[node.reader] == 1:
            reads[node] = node.reader, IndexMap.along(node.shape, {})
        elif len(node.inputs) == 1 and node.inputs[0] in reads and uses[node.inputs[0]] == 1:
            reader, index_map = reads[node.inputs[0]]
            if isinstance(node, View):
                if not (node.index_map.shuffles or node.index_map.broadcasts):
                    reads[node] = reader, index_map.then(node.index_map)
            elif node not in placed and suits_bulk(reader, math.prod(index_map.shape)):
                replacements |= _joined(node, reader, index_map)
    for root in roots:
        if root in reads and suits_bulk(reads[root][0], root.size):
            replacements[root] = FusedRead(root, *reads[root])
    return substituted(roots, replacements) if replacements else roots


def _joined(node: Node, reader: Reader, index_map: IndexMap) -> dict[Node, Node]:
    if isinstance(node, Elementwise):
        table = whole_table(node.program, reader.dtype, node.size)
        return {} if table is None else {node: FusedRead(node, reader, index_map, table)}
    if isinstance(node, ShortReduction) and isinstance(node.reducer, ByUfunc):
        ufunc = node.reducer.ufunc
        if ufunc in COMBINED and reader.dtype.kind in "iu" and node.dtype == reader.dtype:
            return {node: FusedRead(node, reader, index_map, None, ufunc, node.axes)}
    return {}
