"""Computes expressions into memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from slabwise.engine import machine
from slabwise.engine.planner import Needs
from slabwise.engine.sinks import IntoArray
from slabwise.engine.stages import make_stages
from slabwise.geometry.regions import Shape
from slabwise.geometry.text import format_bytes
from slabwise.graph.node import Node, Values

_SURELY_FITS_BYTES = 2**25


def compute_nodes(nodes: Sequence[Node]) -> list[Values]:
    """The values of each node. Nodes of one shape are made in one pass, and share its reads."""
    _check_fit(sum(node.nbytes for node in nodes))
    results = [np.empty(node.shape, node.dtype) for node in nodes]
    passes: dict[Shape, list[int]] = {}
    for number, node in enumerate(nodes):
        passes.setdefault(node.shape, []).append(number)
    for numbers in passes.values():
        stages = make_stages([nodes[number] for number in numbers], Needs())
        stages.run([IntoArray(results[number]) for number in numbers], "computing")
    return results


def _check_fit(result_bytes: int) -> None:
    if result_bytes > _SURELY_FITS_BYTES and result_bytes > (free := machine.free_memory_bytes()):
        raise MemoryError(
            f"the result is {format_bytes(result_bytes)} and {format_bytes(free)} is free; "
            "save it with .save(path), or slice it first"
        )
