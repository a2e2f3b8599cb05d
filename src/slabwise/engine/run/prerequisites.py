"""Finds the summaries that a job must compute first, and which part of each it needs."""

from __future__ import annotations

import math
from collections.abc import Hashable, Sequence

from slabwise.geometry.indices import Stride, union
from slabwise.geometry.regions import Region, whole
from slabwise.geometry.warning import warn
from slabwise.graph.node import Node, natural_grid, walk
from slabwise.graph.prepared import Prepared
from slabwise.graph.reducers import Unchanged
from slabwise.graph.schedule import Schedule
from slabwise.graph.sources import InMemory, readers_of
from slabwise.graph.summaries import Partly, Reduction, Summary
from slabwise.graph.view import View
from slabwise.runtime.buffers import item_bytes

_LARGEST_INLINE_BLOCK_BYTES = 2**25
_SMALLEST_INLINE_RESULT = 2**12
_MANY_REPEATS = 5


def needed_parts(roots: Sequence[Node]) -> dict[Summary, Region]:
    """For each summary that the roots use, a region that holds all that they ask of it."""
    asked: dict[Summary, list[Region]] = {}
    for root in roots:
        if root.has_summary and root.size:
            for step in Schedule([root], whole(root.shape)).steps:
                if isinstance(step.node, Summary):
                    asked.setdefault(step.node, []).append(step.region)
    parts = {}
    for node, regions in asked.items():
        rank = len(node.inputs[0].shape)
        kept = [union(list(axis)) for axis in zip(*regions)][:rank]
        parts[node] = (*kept, *(Stride(0, n) for n in node.shape[rank:]))
    return parts


def source_state(node: Node) -> Hashable:
    """Changes when a store that the node reads is replaced."""
    readers = readers_of([node])
    for reader in readers:
        reader.replacements()
    return tuple(reader.identity for reader in readers)


def lasting_state(node: Summary) -> Hashable | None:
    """The key under which its result is remembered, or None if that lasts for only one job.

    A user's function may give other values next time, which an old statistic would not fit.
    """
    seen, pending = set[Node](), list[Node]([node])
    while pending:
        if (found := pending.pop()).calls_user:
            return None
        if found not in seen and (not isinstance(found, Prepared) or found.reads_input_again):
            seen.add(found)
            pending += found.inputs
    return source_state(node)


def count_repeat(node: Summary) -> None:
    node.memo.repeats += 1
    if node.memo.repeats == _MANY_REPEATS:
        warn(
            "each job runs your function or model again, for a statistic of its results; call "
            ".persist() or .save() on those results first"
        )


def remembered(node: Summary, region: Region, state: Hashable | None) -> Node | None:
    if state is None:
        return None
    if isinstance(node, Prepared):
        findings = node.latest.get(state)
        return None if findings is None else node.stand_in(findings)
    for known in (whole(node.shape), region):
        if (values := node.memo.get((state, known))) is not None:
            return standing_for(node, InMemory(values), known)
    return None


def standing_for(node: Summary, result: Node, region: Region) -> Node:
    return result if result.shape == node.shape else Partly(result, node.shape, region)


def must_run_first(roots: Sequence[Node], summaries: Sequence[Summary], room: int) -> list[Summary]:
    """All but the reductions that are better filled region by region, with no pass of their own.

    Those have a large result, and reduced axes that fit in `room` bytes together with a chunk's
    extent along the others. They must not be broadcast, which would compute them again and again.
    """
    repeated = set(
        walk(
            node.inputs[0]
            for node in walk(roots)
            if isinstance(node, View) and node.has_summary and node.index_map.broadcasts
        )
    )
    first = [node for node in summaries if node in repeated or not _is_short(node, room)]
    # What a pass is going to read anyway is cheaper to reduce in that pass.
    passing = {node.inputs[0].shape for node in first}
    if len({root.shape for root in roots}) > 1:
        passing |= {node.inputs[0].shape for node in summaries}
    return [node for node in summaries if node.inputs[0].shape in passing]


def _is_short(node: Summary, room: int) -> bool:
    if not isinstance(node, Reduction) or node.size < _SMALLEST_INLINE_RESULT:
        return False
    if isinstance(node.reducer, Unchanged):
        return False
    source = node.inputs[0]
    block = math.prod(
        length if axis in node.axes else 1 if partition is None else partition.longest
        for axis, (length, partition) in enumerate(zip(source.shape, natural_grid(node.inputs)))
    )
    per_value = item_bytes(source.dtype) + node.reducer.working_bytes
    return block * per_value <= min(room, _LARGEST_INLINE_BLOCK_BYTES)
