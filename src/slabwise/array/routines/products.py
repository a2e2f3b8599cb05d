"""Matrix products. BLAS multiplies blocks along the shared axis, and a reduction adds those up."""

from __future__ import annotations

import math
import operator
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array import elementwise
from slabwise.array.expression import Expression
from slabwise.array.routines.rearranging import expand_dims, squeeze, swapaxes, transpose
from slabwise.array.routines.reductions import REDUCTIONS
from slabwise.array.routines.reshaping import reshape
from slabwise.array.wrapping import from_node, to_operand
from slabwise.geometry.grids import NaturalGrid, Partition, coarsened, coarsest
from slabwise.geometry.indices import Stride
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.regions import Region, shape_of, size_of
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import Node, Run, Values, natural_grid
from slabwise.graph.nodes.elementwise import Elementwise
from slabwise.graph.nodes.sources import blank
from slabwise.graph.nodes.view import View
from slabwise.runtime.buffers import allocate

_TERMS_PER_EFFORT = 16


def _product(a: Values, b: Values | None, dtype: np.dtype[Any]) -> Values:
    """`a @ b`, or without `b`, `a` times its transpose, which takes BLAS half the time.

    Whole numbers go through floats where those hold every sum, since BLAS has no integers.
    """
    kind = dtype
    if dtype.kind in "biu":
        first, *second = (max(int(own.max()), -int(own.min())) for own in (a, b) if own is not None)
        largest = first * (second or [first])[0] * a.shape[-1]
        kind = np.dtype("f4" if largest < 2**24 else "f8" if largest < 2**53 else dtype)
    a = a.astype(kind, copy=False)
    found = np.asarray(a @ (a.swapaxes(-1, -2) if b is None else b.astype(kind, copy=False)))
    return found if kind == dtype else found.astype(np.int64).astype(dtype)


def _swapped(node: Node) -> Node:
    return swapaxes(from_node(node), -1, -2).node


def _is_transposed(node: Node) -> bool:
    """Whether it is an element-wise chain on values whose last two axes were swapped."""
    if not (isinstance(node, Elementwise) and isinstance(first := node.inputs[0], View)):
        return False
    rank = len(node.shape)
    return [axis for axis in first.index_map.view_axes if axis is not None][-1:] == [rank - 2]


class _BlockProducts(Node):
    """One product per block of the shared axis, with the axes (blocks, *batch, rows, columns)."""

    has_own_halo = stands_for_blocks = uses_blas = True

    def __init__(
        self, a: Node, b: Node, blocks: Partition, is_gram: bool, dtype: np.dtype[Any]
    ) -> None:
        # BLAS transposes for nothing, where a step such as `astype` would do it value by value.
        self._are_swapped = _is_transposed(a), _is_transposed(b)
        inputs = [_swapped(own) if flag else own for own, flag in zip((a, b), self._are_swapped)]
        super().__init__((len(blocks), *a.shape[:-1], b.shape[-1]), dtype, inputs)
        self._blocks, self._is_gram = blocks, is_gram
        self.effort = 1 + blocks.longest // _TERMS_PER_EFFORT

    def describe(self) -> str:
        return f"matrix products of {len(self._blocks):,} blocks"

    def natural_grid(self, input_grids: Sequence[NaturalGrid]) -> NaturalGrid:
        a, b = (
            (*grid[:-2], grid[-1], grid[-2]) if is_swapped else grid
            for grid, is_swapped in zip(input_grids, self._are_swapped)
        )
        return Partition.regular(self.shape[0], 1), *coarsest([a[:-2], b[:-2]]), a[-2], b[-1]

    def _is_square(self, region: Region) -> bool:
        return self._is_gram and region[-1] == region[-2]

    def requests(self, region: Region) -> Sequence[tuple[Node, Region]]:
        numbers, *batch, rows, columns = region
        shared = Stride(self._blocks.bounds(numbers.first)[0], self._blocks.bounds(numbers.last)[1])
        edges = (rows, shared), (shared, columns)
        both = [
            (node, (*batch, *(own[::-1] if is_swapped else own)))
            for node, own, is_swapped in zip(self.inputs, edges, self._are_swapped)
        ]
        return both[:1] if self._is_square(region) else both

    def working_bytes(self, region: Region, run: Run) -> int:
        edges = len(region[-1]) + len(region[-2])
        converted = size_of(region[1:-2]) * edges * self._blocks.longest
        return max(self.dtype.itemsize, 8) * (converted + 3 * size_of(region[1:]))

    def fill(
        self, region: Region, inputs: Sequence[Values], out: Values | None, run: Run
    ) -> Values:
        if out is None:
            out = allocate(shape_of(region), self.dtype)
        given = [x.swapaxes(-1, -2) if flag else x for x, flag in zip(inputs, self._are_swapped)]
        first = self._blocks.bounds(region[0].first)[0]
        for place, number in enumerate(region[0].as_list()):
            run.check()
            part = slice(*(end - first for end in self._blocks.bounds(number)))
            b = None if self._is_square(region) else given[1][..., part, :]
            out[place] = _product(given[0][..., part], b, self.dtype)
        return out


def _is_same(a: Node, b: Node) -> bool:
    """Whether two nodes are known to give the same values.

    A view of an element-wise chain is a new node, with the same program over views of its inputs.
    """
    if isinstance(a, Elementwise) and isinstance(b, Elementwise) and a.program is b.program:
        return all(mine.key == theirs.key for mine, theirs in zip(a.inputs, b.inputs))
    return a.key == b.key


def _blocks_of(a: Node, b: Node, is_gram: bool) -> Partition:
    """Cuts the shared axis into blocks, by the chunks and the shapes and never by the budget."""
    edges = a.shape[-2] if is_gram else a.shape[-2] + b.shape[-1]
    longest = max(tuning.product_block_size // edges, tuning.shortest_product_block)
    (cuts,) = coarsest([natural_grid([a])[-1:], natural_grid([b])[-2:-1]])
    cuts = cuts or Partition.regular(a.shape[-1], longest)
    while cuts.longest > longest and (halved := cuts.halved()):
        cuts = halved
    return coarsened((cuts,), longest)[0]


def matmul(x1: Any, x2: Any, out: Any = None, *, dtype: Any = None) -> Expression:
    elementwise.refuse_out(out)
    given = to_operand(x1), to_operand(x2)
    if not (given[0].ndim and given[1].ndim):
        raise ValueError("matmul needs operands with at least one axis; for a number, use *")
    result = np.matmul(*(np.zeros((1, 1), own.dtype) for own in given), dtype=dtype).dtype
    if result.kind not in "biufc":
        raise TypeError(f"matmul of a slabwise array needs numbers, not {result}")
    a = given[0] if given[0].ndim > 1 else expand_dims(given[0], 0)
    b = given[1] if given[1].ndim > 1 else expand_dims(given[1], 1)
    if a.shape[-1] != b.shape[-2]:
        raise ValueError(f"matmul: the shapes {given[0].shape} and {given[1].shape} do not align")
    batch = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
    a, b = (own.broadcast_to(batch + own.shape[-2:]) for own in (a, b))
    shape = (*a.shape[:-1], b.shape[-1])
    node = blank(shape, result)
    if a.node.size and b.node.size:
        is_gram = _is_same(a.node, _swapped(b.node))
        blocks = _blocks_of(a.node, b.node, is_gram)
        wide = np.dtype("f4") if result == "f2" else result
        parts = from_node(_BlockProducts(a.node, b.node, blocks, is_gram, wide))
        total = squeeze(parts, 0) if len(blocks) == 1 else REDUCTIONS["sum"](parts, 0)
        node = elementwise.astype(total, result).node
    found = Expression(node, _meta_of([*a.meta.axes[:-1], b.meta.axes[-1]]))
    added = [axis for axis, own in zip((len(shape) - 2, len(shape) - 1), given) if own.ndim == 1]
    return squeeze(found, added) if added else found


def _meta_of(axes: Sequence[Axis]) -> Meta:
    """An axis keeps its name, unless another has it too."""
    names = [axis.name for axis in axes]
    return Meta(
        tuple(replace(a, world_step=None) if names.count(a.name) == 1 else Axis() for a in axes)
    )


def tensordot(a: Any, b: Any, axes: Any = 2) -> Expression:
    first, second = to_operand(a), to_operand(b)
    if not isinstance(axes, list | tuple | np.ndarray):
        axes = [*range(-operator.index(axes), 0)], [*range(operator.index(axes))]
    mine, theirs = (own.axis_numbers(some) for own, some in zip((first, second), axes))
    shared = [first.shape[axis] for axis in mine]
    if shared != [second.shape[axis] for axis in theirs]:
        raise ValueError(f"shape-mismatch for sum: {first.shape} and {second.shape} along {axes}")
    rows = [axis for axis in range(first.ndim) if axis not in mine]
    columns = [axis for axis in range(second.ndim) if axis not in theirs]
    height, width = [first.shape[axis] for axis in rows], [second.shape[axis] for axis in columns]
    left = reshape(transpose(first, [*rows, *mine]), (math.prod(height), math.prod(shared)))
    right = reshape(transpose(second, [*theirs, *columns]), (math.prod(shared), math.prod(width)))
    node = reshape(matmul(left, right), height + width).node
    kept = [*(first.meta.axes[i] for i in rows), *(second.meta.axes[i] for i in columns)]
    return Expression(node, _meta_of(kept))


def dot(a: Any, b: Any, out: Any = None) -> Expression:
    elementwise.refuse_out(out)
    first, second = to_operand(a), to_operand(b)
    if not (first.ndim and second.ndim):
        return elementwise.call(np.multiply, first, second)
    return tensordot(first, second, (-1, max(second.ndim - 2, 0)))
