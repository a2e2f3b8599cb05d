"""Computes expressions into memory, or hands them to a function region by region."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence

import numpy as np

from slabwise.engine.run.activities import Goal
from slabwise.engine.run.jobs import Job
from slabwise.engine.run.runner import Runner
from slabwise.engine.run.sinks import IntoArray, Output, Receiver, Sink, Streamed
from slabwise.geometry.indices import IntArray
from slabwise.geometry.messages.text import format_bytes
from slabwise.geometry.regions import Region, box_of
from slabwise.geometry.shuffles import sorting
from slabwise.geometry.tuning import tuning
from slabwise.graph.barriers.passes import Constraints, Context, Passes
from slabwise.graph.node import Node, Run, Values
from slabwise.graph.nodes.sources import from_cached_chunk
from slabwise.graph.nodes.view import picked
from slabwise.runtime import machine

_SURELY_FITS_BYTES = 2**25


def compute_nodes(nodes: Sequence[Node]) -> list[Values]:
    """The values of each node, from as few passes as can be."""
    if len(nodes) == 1 and (values := from_cached_chunk(nodes[0])) is not None:
        return [values]
    results = new_results(nodes)
    if nodes:
        Job(Runner("computing")).run(list(map(goal_into, nodes, results)))
    return results


def new_results(nodes: Sequence[Node]) -> list[Values]:
    check_fit(sum(node.nbytes for node in nodes))
    # Large zeros cost nothing until they are written, and sparse nodes write few of them.
    return [np.zeros(node.shape, node.dtype) for node in nodes]


def check_fit(size_bytes: int, what: str = "result") -> None:
    if size_bytes > _SURELY_FITS_BYTES and size_bytes > (free := machine.free_memory_bytes()):
        remedy = "save it with .save(path), or slice" if what == "result" else "slice"
        raise MemoryError(
            f"the {what} is {format_bytes(size_bytes)} and {format_bytes(free)} is free; "
            f"{remedy} it first"
        )


def stream(node: Node, constraints: Constraints, receive: Receiver, label: str) -> None:
    """Calls `receive(region, [values], run)` for each region, from several threads at once."""
    sink = functools.partial(Streamed, constraints=constraints, receive=receive)
    Job(Runner(label)).run([goal_of(node, sink)])


def goal_of(node: Node, sink: Callable[[Node], Sink]) -> Goal:
    """One pass over `node`. `sink` is given that node, with its barriers replaced."""

    def passes(inputs: list[Node], context: Context) -> Passes[None]:
        yield Output(inputs, sink(inputs[0]))

    return Goal([node], passes)


def goal_into(node: Node, zeros: Values, constraints: Constraints | None = None) -> Goal:
    """One pass that fills `zeros` with the node's values.

    A shuffled axis is computed in the source's order, and scattered into the result.
    """
    constraints, orders = constraints or Constraints(), dict[int, IntArray]()
    for source in node.inputs if node.is_pointwise else [node]:
        orders = source.shuffled_axes() | orders
    axis = max(orders, key=lambda axis: len(orders[axis]), default=None)
    if axis is None or len(orders[axis]) < tuning.smallest_scattered_axis:
        return goal_of(node, functools.partial(IntoArray, constraints=constraints, zeros=zeros))
    places = sorting(orders[axis])

    def scatter(region: Region, values: Sequence[Values], run: Run) -> None:
        index: list[slice | IntArray] = list(box_of(region))
        index[axis] = places[index[axis]]
        zeros[tuple(index)] = values[0]

    in_order = picked(node, axis, places)
    return goal_of(in_order, functools.partial(Streamed, constraints=constraints, receive=scatter))
