"""A job as stages: first the spills that it needs, then the work itself.

Where the source's chunks and the wanted regions clash, as planes do with time series, the budget
can force each chunk to be read many times. The expression is then evaluated once in the order
that suits its source, into a scratch file of blocks that both orders read or write whole.
"""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Sequence
from dataclasses import dataclass

from slabwise.engine.executor import execute
from slabwise.engine.options import setting
from slabwise.engine.planner import Needs, Plan, make_plan
from slabwise.engine.reads import footprint, forecast
from slabwise.engine.scratch import ScratchFolder
from slabwise.engine.sinks import Sink, Streamed
from slabwise.formats.blockfile import BlockFile
from slabwise.geometry.grids import Partition, subdivided
from slabwise.geometry.regions import Region, whole
from slabwise.graph.elementwise import Elementwise
from slabwise.graph.node import Node, Run, Values, substituted
from slabwise.graph.sources import Source

MAX_AMPLIFICATION = 3
_BLOCK_BYTES = 2**18
"""Blocks are where written and read regions meet, so regions grow until blocks are this large."""
_SPILL_REGION_BYTES = 2**24
_LARGEST_BLOCK_BYTES = 2**22


@dataclass(frozen=True)
class Spill:
    plan: Plan
    file: BlockFile


@dataclass(frozen=True)
class Stages:
    spills: tuple[Spill, ...]
    final: Plan

    def run(self, sinks: Sequence[Sink], label: str) -> None:
        with contextlib.ExitStack() as cleanup:
            if self.spills:
                folder = ScratchFolder()
                cleanup.callback(folder.remove)
            passes = len(self.spills) + 1
            for number, spill in enumerate(self.spills, 1):
                spill.file.create(os.path.join(folder.path, f"spill-{number}"))
                _write_spill(spill, f"{label} (pass {number} of {passes})")
            execute(self.final, sinks, f"{label} (last pass)" if self.spills else label)


def make_stages(roots: Sequence[Node], needs: Needs) -> Stages:
    direct = make_plan(roots, needs)
    if direct.amplification <= MAX_AMPLIFICATION:
        return Stages((), direct)
    spills: dict[Node, Spill] = {}
    seen, pending = set(), list(roots)
    while pending:
        node = pending.pop()
        if node in seen:
            continue
        seen.add(node)
        if spill := _helpful_spill(node, direct):
            spills[node] = spill
        elif isinstance(node, Elementwise):
            # The clash may be between the operands, as in `a + a.T`.
            pending += node.inputs
    if not spills:
        return Stages((), direct)
    sources = {node: Source(spill.file) for node, spill in spills.items()}
    return Stages(tuple(spills.values()), make_plan(substituted(roots, sources), needs))


def _helpful_spill(node: Node, direct: Plan) -> Spill | None:
    """A spill of `node`, if reading it in `direct`'s regions costs far more than its own order."""
    total = footprint([node], whole(node.shape))
    if node.dtype.hasobject or not total.readers:
        return None
    clashing = forecast([node], direct.grid, total, direct.capacity_bytes, direct.workers).reads
    region_bytes = max(math.isqrt(node.nbytes * _BLOCK_BYTES), _SPILL_REGION_BYTES)
    block_bytes = min(_LARGEST_BLOCK_BYTES, setting("memory") // (32 * direct.workers))
    try:
        own = make_plan([node], Needs(None, node.dtype.itemsize, 2 * block_bytes, 0, region_bytes))
    except MemoryError:
        return None
    saved_bytes = clashing.bytes - own.forecast.reads.bytes
    if own.amplification > MAX_AMPLIFICATION or saved_bytes <= max(clashing.bytes / 2, node.nbytes):
        return None
    blocks = tuple(map(Partition.refined, own.grid, direct.grid))
    blocks = subdivided(blocks, block_bytes // node.dtype.itemsize)
    return Spill(own, BlockFile(node.dtype, blocks))


def _write_spill(spill: Spill, label: str) -> None:
    def write(region: Region, values: Values, run: Run) -> None:
        try:
            spill.file.write(region, values, run)
        except OSError as error:
            raise OSError(
                error.errno,
                f"cannot write the spill {spill.file.path}: {error.strerror}; "
                "choose another folder with sw.options(scratch=...)",
            ) from None

    execute(spill.plan, [Streamed(spill.file.dtype, write)], label)
