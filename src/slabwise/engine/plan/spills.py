"""One pass as stages: first the spills that it needs, then the work itself.

Where the source's chunks and the wanted regions clash, as planes do with time series, the budget
can force each chunk to be read many times. The expression is then evaluated once in the order
that suits its source, into scratch blocks that both orders read or write whole. Shuffled indices
clash with every order, and a compressed stream with all but its own; both are treated likewise.
So are regions that the target's chunks make so thin that they consist mostly of halos.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from slabwise.engine.plan.constraints import Constraints
from slabwise.engine.plan.planner import Plan, make_plan
from slabwise.engine.plan.reads import footprint, forecast
from slabwise.engine.run.executor import execute
from slabwise.engine.run.sinks import Digested, Receivers
from slabwise.geometry.grids import Grid, Partition
from slabwise.geometry.index_map import IndexMap, Selection
from slabwise.geometry.regions import whole
from slabwise.geometry.remedies import spelled
from slabwise.geometry.shuffles import in_two_steps, shuffled_axes, sorting
from slabwise.geometry.text import format_bytes
from slabwise.geometry.warning import warn
from slabwise.graph.elementwise import Elementwise
from slabwise.graph.node import Node, substituted, walk
from slabwise.graph.sources import InMemory, Source
from slabwise.graph.view import View, view
from slabwise.runtime.options import setting
from slabwise.storage.scratch import Scratch
from slabwise.storage.scratch_array import BlockFile

MAX_AMPLIFICATION = 3
MAX_SHUFFLED_AMPLIFICATION = 1.05
_MAX_HALO_GROWTH = 1.25
_ALARMING_HALO_GROWTH = 20
_NOTICEABLE_WORK = 2**28
_SPILL_EFFORT = 4
_BLOCK_BYTES = 2**18
"""Blocks are where written and read regions meet, so regions grow until blocks are this large."""
_SPILL_REGION_BYTES = 2**24
_LARGEST_BLOCK_BYTES = 2**22


@dataclass(frozen=True)
class Spill:
    plan: Plan
    file: BlockFile
    replacement: Node

    def write(self, label: str) -> None:
        execute(self.plan, [(Digested(self.file.append, self.file.note), 1)], label)


@dataclass(frozen=True)
class Stages:
    spills: tuple[Spill, ...]
    final: Plan

    def run(self, receivers: Receivers, label: str, scratch: Scratch) -> None:
        for number, spill in enumerate(self.spills, 1):
            spill.file.create(scratch.new_path())
            spill.write(f"{label}, step {number} of {len(self.spills) + 1}")
        execute(self.final, receivers, f"{label}, last step" if self.spills else label)


def make_stages(roots: Sequence[Node], needs: Constraints) -> Stages:
    stages = _with_thick_regions(roots, needs)
    for find, limit in (
        (_shuffles, MAX_SHUFFLED_AMPLIFICATION),
        (_clashes, MAX_AMPLIFICATION),
        (_streams, MAX_AMPLIFICATION),
        (_clashes, MAX_AMPLIFICATION),
    ):
        if stages.final.amplification > limit and (spills := find(stages.final)):
            replacements = {node: spill.replacement for node, spill in spills.items()}
            final = make_plan(substituted(stages.final.roots, replacements), needs)
            stages = Stages((*stages.spills, *spills.values()), final)
    for plan in (*(spill.plan for spill in stages.spills), stages.final):
        if plan.halo_growth > _ALARMING_HALO_GROWTH and plan.halo_work > _NOTICEABLE_WORK:
            warn(
                f"the memory budget of {format_bytes(int(setting('memory')))} leaves regions that "
                f"are mostly halo, which takes {plan.halo_growth:,.0f} times the work; raise it "
                f"with {spelled('memory')}"
            )
    return stages


def _with_thick_regions(roots: Sequence[Node], needs: Constraints) -> Stages:
    if needs.unit is None or len(roots) > 1 or not roots[0].has_halo:
        return Stages((), make_plan(roots, needs))
    try:
        direct, refusal = make_plan(roots, needs), None
    except MemoryError as error:
        direct, refusal = make_plan(roots, Constraints()), error
    limit = math.inf if refusal else direct.halo_work / direct.workers / _MAX_HALO_GROWTH
    if refusal or direct.halo_growth > _MAX_HALO_GROWTH:
        own = _own_plan(roots[0], direct, math.inf)
        if own and (own.halo_work + _SPILL_EFFORT * roots[0].size) / own.workers < limit:
            blank = InMemory(np.broadcast_to(np.zeros((), roots[0].dtype), roots[0].shape))
            file = _file_for(own, make_plan([blank], needs).grid, direct)
            spill = Spill(own, file, Source(file))
            return Stages((spill,), make_plan([spill.replacement], needs))
    if refusal:
        raise refusal
    return Stages((), direct)


def _region_bytes(node: Node) -> int:
    return max(math.isqrt(node.nbytes * _BLOCK_BYTES), _SPILL_REGION_BYTES)


def _block_bytes(direct: Plan) -> int:
    return min(_LARGEST_BLOCK_BYTES, int(setting("memory")) // (32 * direct.workers))


def _own_plan(node: Node, direct: Plan, limit: float = MAX_AMPLIFICATION) -> Plan | None:
    """A plan for spilling `node` in the order that suits its sources, if there is a good one."""
    if node.dtype.hasobject or not node.size:
        return None
    needs = Constraints(fixed_bytes=2 * _block_bytes(direct), region_bytes=_region_bytes(node))
    try:
        plan = make_plan([node], needs)
    except MemoryError:
        return None
    return plan if (plan.total.readers or node.has_halo) and plan.amplification <= limit else None


def _file_for(own: Plan, read_grid: Grid, direct: Plan) -> BlockFile:
    blocks = tuple(map(Partition.refined, own.grid, read_grid))
    return BlockFile(own.roots[0].dtype, blocks, _block_bytes(direct))


def _clashes(direct: Plan) -> dict[Node, Spill]:
    """The nodes that cost far more to read in `direct`'s regions than in their own order."""
    spills: dict[Node, Spill] = {}
    seen, pending = set(), list(direct.roots)
    while pending:
        if (node := pending.pop()) in seen:
            continue
        seen.add(node)
        if own := _own_plan(node, direct):
            total = footprint([node], whole(node.shape))
            clashing = forecast([node], direct.grid, total, direct.capacity_bytes, direct.workers)
            saved_bytes = clashing.reads.bytes - own.forecast.reads.bytes
            if saved_bytes > max(clashing.reads.bytes / 2, node.nbytes):
                file = _file_for(own, direct.grid, direct)
                spills[node] = Spill(own, file, Source(file))
                continue
        if isinstance(node, Elementwise):
            # The clash may be between the operands, as in `a + a.T`.
            pending += node.inputs
    return spills


def _streams(direct: Plan) -> dict[Node, Spill]:
    """Sources that can only be read in order, where most of one is wanted in another order."""
    spills: dict[Node, Spill] = {}
    nodes = walk(direct.roots) if direct.forecast.rewinds else []
    for node in (n for n in nodes if isinstance(n, Source) and n.reader.stream_order):
        if 2 * direct.total.stream_bytes >= node.nbytes and (own := _own_plan(node, direct)):
            file = _file_for(own, own.grid, direct)
            spills[node] = Spill(own, file, Source(file))
    return spills


def _shuffles(direct: Plan) -> dict[Node, Spill]:
    spills: dict[Node, Spill] = {}
    for node in walk(direct.roots):
        if not (isinstance(node, View) and node.index_map.shuffles):
            continue
        if spills.keys().isdisjoint(walk(node.inputs)) and (spill := _unshuffled(node, direct)):
            spills[node] = spill
    return spills


def _unshuffled(node: View, direct: Plan) -> Spill | None:
    """Shuffles within the source's regions, spills, and shuffles within the target's."""
    orders = shuffled_axes(node.index_map)
    # A small shuffle, such as a border's, is not what makes a job read again.
    if (
        not orders
        or footprint([node], whole(node.shape)).distinct.bytes * 4 < direct.total.distinct.bytes
    ):
        return None
    axis, order = max(orders.items(), key=lambda item: len(item[1]))
    ascending = sorting(order)
    in_order = view(node, IndexMap.along(node.shape, {axis: Selection.of_array(ascending)}))
    if (written := _own_plan(in_order, direct)) is None:
        return None
    room = min(_region_bytes(node), int(setting("memory")) // (8 * direct.workers))
    read = Partition.regular(len(order), max(len(order) * room // node.nbytes, 1))
    first, second, blocks = in_two_steps(ascending, written.grid[axis], read)
    halfway = view(node, IndexMap.along(node.shape, {axis: Selection.of_array(first)}))
    own = _own_plan(halfway, direct)
    if own is None or len(read) == 1 or own.forecast.reads.bytes >= direct.forecast.reads.bytes:
        return None
    read_grid = tuple(blocks if i == axis else Partition(n) for i, n in enumerate(node.shape))
    file = _file_for(own, read_grid, direct)
    restored = view(Source(file), IndexMap.along(node.shape, {axis: Selection.of_array(second)}))
    return Spill(own, file, restored)
