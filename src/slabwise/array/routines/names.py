"""Finds positions by their names, such as samples by their ids."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.wrapping import is_lazy
from slabwise.engine.computing import compute_nodes
from slabwise.graph.nodes.view import part_of

_NAMES_AT_ONCE = 2**18


def are_names(item: Any) -> bool:
    if isinstance(item, slice) or is_lazy(item):
        return False
    values = np.asarray(item)
    return values.ndim <= 1 and bool(values.size) and isinstance(values.flat[0], str)


def names_in(names: Expression) -> Iterator[Any]:
    for start in range(0, length := names.shape[0], _NAMES_AT_ONCE):
        part = part_of(names.node, (slice(start, min(start + _NAMES_AT_ONCE, length)),))
        for name in compute_nodes([part])[0].tolist():
            yield name.decode(errors="replace") if isinstance(name, bytes) else name


def positions_of(wanted: Any, dimension: str, names: Expression) -> int | list[int]:
    """The position of one name, or those of a list of names in the order of that list."""
    asked = np.asarray(wanted, object).reshape(-1).tolist()
    found: dict[Any, list[int]] = {name: [] for name in asked}
    for position, name in enumerate(names_in(names)):
        if name in found:
            found[name].append(position)
    for name, positions in found.items():
        if len(positions) != 1:
            many = (
                f"{len(positions):,} of the {dimension} are"
                if positions
                else f"none of the {dimension} is"
            )
            raise KeyError(f"{many} named {name!r}")
    return found[wanted][0] if isinstance(wanted, str) else [found[name][0] for name in asked]
