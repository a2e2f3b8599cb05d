"""Computes expressions into memory."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from slabwise.engine.plan.constraints import Constraints
from slabwise.engine.run.jobs import Job
from slabwise.engine.run.sinks import IntoArray, Output, Streamed
from slabwise.geometry.index_map import IndexMap, Selection
from slabwise.geometry.indices import EMPTY, IntArray
from slabwise.geometry.regions import Region, box_of
from slabwise.geometry.shuffles import shuffled_axes, sorting
from slabwise.geometry.text import format_bytes
from slabwise.graph.elementwise import Elementwise
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.view import View, view
from slabwise.runtime import machine

_SURELY_FITS_BYTES = 2**25
_SMALLEST_SCATTERED_AXIS = 2**10
"""Shorter shuffles, such as of a cohort's columns, cost less to do within each region."""


def compute_nodes(nodes: Sequence[Node], *, is_passing: bool = False) -> list[Values]:
    """The values of each node, from as few passes as can be."""
    check_fit(sum(node.nbytes for node in nodes))
    # Large zeros cost nothing until they are written, and sparse nodes write few of them.
    results = [np.zeros(node.shape, node.dtype) for node in nodes]
    needs = Constraints(is_passing=is_passing)
    Job([output._replace(needs=needs) for output in map(output_into, nodes, results)]).run(
        "computing"
    )
    return results


def check_fit(size_bytes: int, what: str = "result") -> None:
    if size_bytes > _SURELY_FITS_BYTES and size_bytes > (free := machine.free_memory_bytes()):
        raise MemoryError(
            f"the {what} is {format_bytes(size_bytes)} and {format_bytes(free)} is free; "
            f"{'save it with .save(path), or ' * (what == 'result')}slice it first"
        )


def output_into(node: Node, result: Values) -> Output:
    """A shuffled axis is computed in the source's order, and scattered into the result."""
    orders: dict[int, IntArray] = {}
    for source in node.inputs if isinstance(node, Elementwise) else [node]:
        if isinstance(source, View):
            orders = shuffled_axes(source.index_map) | orders
    axis, order = max(orders.items(), key=lambda item: len(item[1]), default=(0, EMPTY.to_array()))
    if len(order) < _SMALLEST_SCATTERED_AXIS:
        return Output((node,), Constraints(), IntoArray(result))
    places = sorting(order)

    def scatter(region: Region, values: Sequence[Values], run: Run) -> None:
        index: list[slice | IntArray] = list(box_of(region))
        index[axis] = places[index[axis]]
        result[tuple(index)] = values[0]

    in_order = view(node, IndexMap.along(node.shape, {axis: Selection.of_array(places)}))
    return Output((in_order,), Constraints(), Streamed(scatter))
