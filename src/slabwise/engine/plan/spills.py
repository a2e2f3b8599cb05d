"""Inserts a `Materialize` pass, a spill, where a plan would read or compute much again.

Where the source's chunks and the wanted regions clash, as planes do with time series, the budget
can force each chunk to be read many times. The expression is then computed once in the order that
suits its source, into blocks in scratch space that both orders read or write whole. Shuffled
indices clash with every order, and a compressed stream with all but its own. A filter is spilled
if the target's chunks would make its regions so thin that they consist mostly of halos, and
any step is if no region fits in the budget otherwise.

Spills are chosen as if there were two workers, so that the number of cores never adds one.
"""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from slabwise.engine.plan.cutting import HARMLESS_GROWTH, MODEST_GROWTH
from slabwise.engine.plan.footprint import footprint
from slabwise.engine.plan.forecast import forecast
from slabwise.engine.plan.plan import Plan
from slabwise.engine.plan.planner import Planner
from slabwise.geometry.grids import Grid, Partition, largest_shape, middle_region, subdivided
from slabwise.geometry.indices import IntArray
from slabwise.geometry.regions import (
    Region,
    Shape,
    bounds_of,
    enclosing,
    grown,
    region_in,
    shape_of,
    size_of,
    whole,
)
from slabwise.geometry.shuffles import in_two_steps, sorting
from slabwise.geometry.tuning import tuning
from slabwise.graph.barriers.passes import Constraints, Materialize, Passes
from slabwise.graph.barriers.results import Result
from slabwise.graph.fusing import fused
from slabwise.graph.node import Node, substituted, walk
from slabwise.graph.nodes.sources import Source, blank
from slabwise.graph.nodes.view import picked, region_view
from slabwise.graph.schedule import Schedule
from slabwise.runtime.buffers import item_bytes
from slabwise.storage.scratch.arrays import ScratchArray

_FEW_WORKERS = 2
_SPILL_EFFORT = 4
_STEPS_TRIED = 12
_BLOCK_BYTES = 2**18
"""Blocks are where written and read regions meet, so regions grow until blocks are this large."""
_SMALLEST_BLOCK_BYTES = 2**14
_LARGEST_BLOCK_BYTES = 2**22
_SPILL_REGION_BYTES = 2**24


@dataclass
class Spill(Materialize):
    """A pass that the planner inserts. The journal tells a pass's spills apart by `identity`."""

    identity: Any = None


class _Choice(NamedTuple):
    """A node to replace, how its values are spilled, and how they are read back."""

    node: Node
    own: Plan
    read_grid: Grid
    region: Region = ()
    """The part of the node that is spilled, if that is not all."""
    shuffle: tuple[int, IntArray] | None = None
    """An axis, and the positions along it that put the spilled values in order."""

    def restored(self, stored: Node) -> Node:
        in_order = picked(stored, *self.shuffle) if self.shuffle else stored
        return Result(self.region, in_order).standing_for(self.node)

    def blocks(self) -> Grid:
        size = block_bytes(self.own.budget_bytes) // item_bytes(self.node.dtype)
        return subdivided(tuple(map(Partition.refined, self.own.grid, self.read_grid)), size)


def block_bytes(budget_bytes: int) -> int:
    return min(_LARGEST_BLOCK_BYTES, int(budget_bytes * tuning.block_share))


def plan_with_spills(
    planner: Planner, roots: Sequence[Node], constraints: Constraints
) -> Passes[Plan]:
    """Yields the spills that a pass needs, and returns its plan, which reads them."""
    search = _Search(planner, constraints)
    try:
        plan: Plan | None = planner.plan(fused(roots), constraints)
    except MemoryError:
        if len(roots) > 1 or not (choice := search.making_room(roots[0])):
            raise
        direct, plan = (yield from search.spilled(roots, [choice])), None
    else:
        assert plan
        is_thin = bool(constraints.unit) and len(roots) == 1 and plan.halo_growth > MODEST_GROWTH
        if plan.amplification <= HARMLESS_GROWTH and not is_thin:
            return plan
        direct = search.plan(roots)
        if is_thin and (choice := search.thickened(roots[0], direct)):
            direct, plan = (yield from search.spilled(roots, [choice])), None
    steps: list[tuple[Callable[[Plan], Iterator[_Choice]], float]] = [
        (search.shuffles, HARMLESS_GROWTH),
        (search.clashes, tuning.most_amplification),
        (search.sources, tuning.most_amplification),
    ]
    for find, limit in steps:
        if direct.amplification > limit and (choices := list(find(direct))):
            direct, plan = (yield from search.spilled(direct.roots, choices)), None
    return plan or planner.plan(fused(direct.roots), constraints)


class _Search:
    """Looks for the nodes to spill. `direct` is the plan without the spill in question."""

    def __init__(self, planner: Planner, constraints: Constraints) -> None:
        self._planner, self._constraints = planner, constraints

    def plan(self, roots: Sequence[Node]) -> Plan:
        return self._planner.plan(roots, self._constraints, _FEW_WORKERS)

    def spilled(self, roots: Sequence[Node], choices: Sequence[_Choice]) -> Passes[Plan]:
        nodes, replacements = walk(roots), {}
        texts = [node.describe() for node in nodes]
        for choice in choices:
            own, identity = choice.own, (texts, nodes.index(choice.node), choice.shuffle)
            fixed = Constraints(grid=own.grid, tasks=own.tasks)
            stored = yield Spill(own.roots, choice.blocks(), identity=identity, constraints=fixed)
            replacements[choice.node] = choice.restored(stored)
        return self.plan(substituted(roots, replacements))

    def own_plan(self, node: Node, limit: float = 0) -> Plan | None:
        """A plan for spilling `node` in the order that suits its sources, if that reads little."""
        if node.dtype.hasobject or not node.size:
            return None
        constraints = Constraints(
            fixed_bytes=2 * block_bytes(self._planner.budget_bytes),
            region_bytes=_region_bytes(node),
        )
        try:
            plan = self._planner.plan([node], constraints, _FEW_WORKERS)
        except MemoryError:
            return None
        is_thrifty = plan.amplification <= (limit or tuning.most_amplification)
        return plan if is_thrifty and (plan.total.cells or node.has_halo) else None

    def making_room(self, root: Node) -> _Choice | None:
        """The latest step that can be computed on its own, and without which a region fits."""
        unit = self._constraints.unit or (1,) * len(root.shape)
        last = region_in(tuple((max(n - edge, 0), n) for n, edge in zip(root.shape, unit)))
        wanted, asked = _asked([root], whole(root.shape)), _asked([root], last)
        for node in [node for node in reversed(asked) if node.inputs][:_STEPS_TRIED]:
            choice = self._boxed(node, wanted[node], shape_of(enclosing(asked[node])), math.inf)
            with contextlib.suppress(MemoryError):
                if choice and self._tried([root], choice):
                    return choice
        return None

    def _boxed(
        self, node: Node, wanted: Sequence[Region], asked: Shape, limit: float = 0
    ) -> _Choice | None:
        """Spills the box around what is wanted of a node, for requests of the shape `asked`."""
        box = region_in(bounds_of(region := enclosing(wanted)))
        if size_of(box) > 2 * size_of(region):
            return None
        own = self.own_plan(region_view(node, box), limit)
        return _Choice(node, own, blocks_like(asked, own), box) if own else None

    def _tried(self, roots: Sequence[Node], choice: _Choice) -> Plan:
        """The plan that would follow a spill."""
        trial = choice.restored(Source(ScratchArray(choice.node.dtype, choice.blocks())))
        return self.plan(substituted(roots, {choice.node: trial}))

    def thickened(self, root: Node, direct: Plan) -> _Choice | None:
        """Spills the root, if its own thicker regions would save enough work on halos."""
        if direct.halo_growth <= MODEST_GROWTH or not (own := self.own_plan(root, math.inf)):
            return None
        work = (own.work + _SPILL_EFFORT * root.size) / own.workers
        if work * MODEST_GROWTH >= direct.work / direct.workers:
            return None
        return _Choice(root, own, self.plan([blank(root.shape, root.dtype)]).grid)

    def clashes(self, direct: Plan) -> Iterator[_Choice]:
        """The nodes that cost far more to read in `direct`'s regions than in their own order."""
        seen, pending = set(), list(direct.roots)
        while pending:
            if (node := pending.pop()) in seen:
                continue
            seen.add(node)
            if own := self.own_plan(node):
                clashing = direct.forecast.reads.bytes
                if (node,) != direct.roots:
                    total, room = footprint([node], whole(node.shape)), direct.capacity_bytes
                    clashing = forecast(
                        [node], direct.grid, total, room, direct.workers
                    ).reads.bytes
                if clashing - own.forecast.reads.bytes > max(clashing / 2, node.nbytes):
                    yield _Choice(node, own, direct.grid)
                    continue
            if node.is_pointwise:
                # The clash may be between the operands, as in `a + a.T`.
                pending += node.inputs

    def sources(self, direct: Plan) -> Iterator[_Choice]:
        """Sources anywhere in the graph whose chunks do not suit what is asked of them."""
        wanted = _asked(direct.roots, whole(direct.roots[0].shape))
        typical = _asked(direct.roots, middle_region(direct.grid))
        for node in (n for n in typical if n.reader and n.reader.is_counted):
            asked = shape_of(enclosing(typical[node]))
            if any(root.has_halo for root in direct.roots):
                # A halo reaches into the blocks all around, so these must be small.
                asked = tuple(-(-length // 4) for length in asked)
            if choice := self._boxed(node, wanted[node], asked):
                after = self._tried(direct.roots, choice).forecast.reads.bytes
                if after + choice.own.forecast.reads.bytes < direct.forecast.reads.bytes:
                    yield choice

    def shuffles(self, direct: Plan) -> Iterator[_Choice]:
        chosen: set[Node] = set()
        for node, regions in _asked(direct.roots, whole(direct.roots[0].shape)).items():
            if len(regions) > 1 or not node.shuffled_axes():
                continue
            part = region_view(node, regions[0])
            if (orders := part.shuffled_axes()) and chosen.isdisjoint(walk(node.inputs)):
                axis = max(orders, key=lambda axis: len(orders[axis]))
                if choice := self._unshuffled(part, axis, orders[axis], direct):
                    chosen.add(node)
                    yield choice._replace(node=node, region=regions[0])

    def _unshuffled(self, node: Node, axis: int, order: IntArray, direct: Plan) -> _Choice | None:
        """Shuffles within the source's regions, spills, and shuffles within the target's."""
        # A small shuffle, such as a border's, is not what makes a job read again.
        if footprint([node], whole(node.shape)).distinct.bytes * 4 < direct.total.distinct.bytes:
            return None
        ascending = sorting(order)
        if (written := self.own_plan(picked(node, axis, ascending))) is None:
            return None
        room = min(_region_bytes(node), direct.budget_bytes // (8 * _FEW_WORKERS))
        read = Partition.regular(len(order), max(len(order) * room // node.nbytes, 1))
        first, second, blocks = in_two_steps(ascending, written.grid[axis], read)
        own = self.own_plan(picked(node, axis, first))
        if not own or len(read) == 1 or own.forecast.reads.bytes >= direct.forecast.reads.bytes:
            return None
        grid = tuple(blocks if i == axis else Partition(n) for i, n in enumerate(node.shape))
        return _Choice(node, own, grid, shuffle=(axis, second))


def _region_bytes(node: Node) -> int:
    return max(math.isqrt(node.nbytes * _BLOCK_BYTES), _SPILL_REGION_BYTES)


def _asked(roots: Sequence[Node], region: Region) -> dict[Node, list[Region]]:
    """What `region` asks of each node, with inputs before their consumers."""
    regions: dict[Node, list[Region]] = {}
    for step in Schedule(roots, region).steps:
        regions.setdefault(step.node, []).append(step.region)
    return regions


def blocks_like(asked: tuple[int, ...], own: Plan) -> Grid:
    """A grid of requests of that shape, made coarser if it would leave tiny blocks in scratch."""
    node, written = own.roots[0], largest_shape(own.grid)
    least = min(_SMALLEST_BLOCK_BYTES, block_bytes(own.budget_bytes)) // item_bytes(node.dtype)
    edges = grown(
        tuple(map(min, asked, node.shape)),
        node.shape,
        lambda edges: math.prod(map(min, edges, written)) >= least,
    )
    return tuple(map(Partition.regular, node.shape, edges))
