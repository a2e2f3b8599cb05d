"""The form of a lazy array that xarray can write, and a `Dataset` of such arrays."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.groups.members import Member
from slabwise.array.wrapping import from_node
from slabwise.geometry.regions import Shape
from slabwise.runtime.extras import require

Blocks = tuple[tuple[int, ...], ...]


def blocks_of(shape: Shape, chunks: Shape) -> Blocks:
    """The lengths of the chunks along each axis, in the form of Dask's `chunks`."""
    return tuple(map(_block_lengths, shape, chunks))


def _block_lengths(length: int, edge: int) -> tuple[int, ...]:
    if not (length and edge):
        return (0,)
    count, rest = divmod(length, edge)
    return (edge,) * count + ((rest,) if rest else ())


class Blocked(Array):
    """An array whose `chunks` lists the lengths of its blocks along each axis, as Dask's does.

    They say how it is stored, and not how it is computed. xarray alone keeps track of its axes.
    """

    __slots__ = ("_blocks",)

    def __init__(self, expression: Expression, blocks: Blocks | None = None) -> None:
        super().__init__(from_node(expression.node))
        self._blocks = blocks

    @property
    def chunks(self) -> Blocks:  # type: ignore[override]
        return self._blocks or blocks_of(self.shape, super().chunks)

    def __repr__(self) -> str:
        return f"slabwise.Array<shape={self.shape}, dtype={self.dtype}>"


def dataset_of(members: Mapping[str, Member], attrs: Mapping[str, Any]) -> Any:
    xarray, variables = require("xarray", "xarray", "to_xarray"), {}
    for key, member in members.items():
        array, chunks = member.array, member.chunks
        names = [axis.name or f"{key}_dim_{i}" for i, axis in enumerate(array.meta.axes)]
        variables[key] = xarray.Variable(
            names,
            Blocked(array, blocks_of(array.shape, chunks) if chunks else None),
            dict(array.meta.attrs),
            {"chunks": chunks} if chunks and array.dtype.kind in "OSTU" else {},
        )
    return xarray.Dataset(variables, attrs=attrs)
