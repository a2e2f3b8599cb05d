"""The arrays of a `Group`, each of which is opened or made when it is first asked for."""

from __future__ import annotations

import functools
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from slabwise.array.elementwise import astype
from slabwise.array.expression import Expression
from slabwise.array.genetics import vcf_index
from slabwise.array.routines.index_items import Item
from slabwise.array.routines.indexing import select_along
from slabwise.array.wrapping import from_reader, to_operand
from slabwise.formats.container import Container
from slabwise.formats.zarr.writing import vcf
from slabwise.geometry.indices import IntArray
from slabwise.geometry.metadata.space import STATED, Axis
from slabwise.geometry.regions import Shape
from slabwise.graph.nodes.sources import InMemory


@dataclass(frozen=True)
class Member:
    """An array, with the layout of the store that it came from."""

    array: Expression
    chunks: Shape | None
    shards: Shape | None


class Lazy:
    """A member that is made when it is first asked for."""

    def __init__(self, make: Callable[..., Member], *arguments: Any) -> None:
        self._make = functools.partial(make, *arguments)

    @functools.cached_property
    def member(self) -> Member:
        return self._make()


def opened(source: Container, key: str) -> Member:
    reader, meta = source.open(key)
    return Member(from_reader(reader, meta), source.saved_chunks(reader, meta), reader.shards)


def selected(whole: Lazy, items: dict[str, Item]) -> Member:
    member = whole.member
    axes = member.array.meta.axes
    chosen = {i: items[axis.name] for i, axis in enumerate(axes) if axis.name in items}
    kept = [i for i in range(len(axes)) if not isinstance(chosen.get(i), int)]
    chunks, shards = (x and tuple(x[i] for i in kept) for x in (member.chunks, member.shards))
    array = select_along(member.array, chosen)
    # Samples and variants have no place in space that a step or an offset could change.
    plain = (
        axis
        if axis.authority == STATED or axis.is_colour or axis.usual_name in (None, *"tzyx")
        else axis.without_place()
        for axis in array.meta.axes
    )
    return Member(replace(array, meta=replace(array.meta, axes=tuple(plain))), chunks, shards)


def renumbered(contigs: Lazy, kept: IntArray, length: int) -> Member:
    return replace(contigs.member, array=vcf_index.renumbered(contigs.member.array, kept, length))


def rebuilt_index(old: Lazy, siblings: dict[str, Lazy]) -> Member:
    edges = _edges_along(vcf.VARIANTS, siblings)
    arrays, before = {key: lazy.member.array for key, lazy in siblings.items()}, old.member.array
    index = vcf_index.region_index(arrays, vcf.variants_per_chunk(edges), before.dtype)
    return Member(Expression(InMemory(index), before.meta), (max(len(index), 1), 6), None)


def as_field(value: Any) -> Expression:
    """A value to add to a group. Text held as objects, as pandas does, becomes a string dtype."""
    array = to_operand(value)
    values = array.node.values_in_memory() if array.dtype == object else None
    is_text = values is not None and all(isinstance(own, str) for own in values.flat)
    return astype(array, np.dtypes.StringDType()) if is_text else array


def with_dimensions(key: str, array: Expression, lengths: dict[str, dict[int, str]]) -> Expression:
    """Names each unnamed axis after the dimension of its length, and checks the named ones.

    `lengths` has, for each of a group's dimensions, its lengths and an array that has each.
    """
    axes = []
    for axis, length in zip(array.meta.axes, array.shape):
        if not axis.name and lengths:
            fitting = [name for name, own in lengths.items() if length in own]
            if len(fitting) != 1:
                known = {name: next(iter(own)) for name, own in lengths.items()}
                raise ValueError(
                    f"{key!r} has an axis of {length:,} without a name, and the group has {known}; "
                    "name its axes, as in sw.asarray(values, axes=['variants'])"
                )
            axis = Axis(fitting[0])
        elif axis.name in lengths and length not in lengths[axis.name]:
            own, other = next(iter(lengths[axis.name].items()))
            raise ValueError(f"{key!r} has {length:,} {axis.name}, and {other!r} has {own:,}")
        axes.append(axis)
    if len({axis.name for axis in axes}) < len(axes) and lengths:
        raise ValueError(f"two axes of {key!r} fit the same dimension; give each its own name")
    return replace(array, meta=replace(array.meta, axes=tuple(axes)))


def _edges_along(dimension: str, members: dict[str, Lazy]) -> dict[str, int]:
    return {
        key: edge
        for key, lazy in members.items()
        if key.rpartition("/")[2] != vcf.INDEX
        for axis, edge in zip(lazy.member.array.meta.axes, lazy.member.chunks or ())
        if axis.name == dimension
    }


def fitted(array: Expression, others: dict[str, Lazy]) -> Member:
    """A new member, with the others' chunks along the variants and the samples."""
    shared = {name: _edges_along(name, others) for name in (vcf.VARIANTS, vcf.SAMPLES)}
    wanted = {name: vcf.shared_edge(name, own) for name, own in shared.items() if own}
    names = [axis.name for axis in array.meta.axes]
    is_fitted = bool(wanted.keys() & {*names})
    return Member(array, vcf.field_chunks(names, array.shape, wanted) if is_fitted else None, None)
