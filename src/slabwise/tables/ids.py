"""Reads the ids of points as exact integers, which never pass through a float."""

from __future__ import annotations

import operator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.messages.remedies import spelled
from slabwise.tables.columns import column_named
from slabwise.tables.numbers import whole_number


def label_ids(ids: Any, offset: int, table: Any, count: int) -> NDArray[Any]:
    """The label of each of `count` points: int64, or uint64 if one needs it.

    `ids` is True for the row's number from 1, the name of a column of `table`, or the numbers.
    """
    if ids is True:
        ids = np.arange(1, count + 1)
    elif isinstance(ids, str):
        ids = column_of(table, ids, "ids")
    if np.shape(ids) != (count,):
        raise ValueError(f"ids must be True, a column's name or {count:,} numbers")
    numbers, offset = _integers(ids), operator.index(offset)
    if not count:
        return numbers.astype(np.int64)
    least, most = int(numbers.min()) + offset, int(numbers.max()) + offset
    if least < 1:
        raise ValueError(
            f"an id is {least}, and 0 is the background; "
            f"pass {spelled('id offset', offset + 1 - least)}"
        )
    if most >= 2**64:
        raise ValueError(f"an id is {most}, and the limit is 2**64 - 1; number the rows instead")
    # Counted from the least id, so that no step overflows.
    above_least: NDArray[np.uint64] = (numbers - numbers.min()).astype(np.uint64)
    return (above_least + np.uint64(least)).astype(np.int64 if most < 2**63 else np.uint64)


def column_of(table: Any, name: str, argument: str) -> Any:
    if table is None:
        raise TypeError(f"{argument}={name!r} names a column, but the points are not a table")
    return table.iloc[:, column_named(list(table.columns), name, "the table")]


def _integers(ids: Any) -> NDArray[Any]:
    """The ids as 64-bit integers, or as Python's integers if they came as text or objects."""
    # NumPy would turn a list of large integers, or a pandas column with a gap, into floats.
    is_plain = isinstance(getattr(ids, "dtype", None), np.dtype)
    values = np.asarray(ids) if is_plain else np.array(list(ids), object)
    if values.dtype.kind in "iu":
        return values.astype(np.uint64 if values.dtype.kind == "u" else np.int64)
    if values.dtype.kind == "f" and _are_exact(values).all():
        return values.astype(np.int64)
    numbers = list(map(_integer, values))
    if None not in numbers:
        return np.array(numbers, object)
    place = numbers.index(None)
    row = ids.index[place] if hasattr(ids, "iloc") else place
    value = values[place]
    if isinstance(value, float | np.floating) and float(value).is_integer():
        raise ValueError(
            f"the row with index {row} has the id {value}, a float so large that it may have been "
            "rounded; give the ids as integers or as text"
        )
    raise ValueError(
        f"ids must be whole numbers, and the row with index {row} has {str(value)[:40]!r}"
    )


def _are_exact(floats: Any) -> Any:
    """Whether each float is a whole number, and small enough that it cannot have been rounded."""
    bits = min(np.finfo(np.asarray(floats).dtype).nmant + 1, 53)
    return (floats == np.floor(floats)) & (np.abs(floats) < 2.0**bits)


def _integer(value: Any) -> int | None:
    if isinstance(value, float | np.floating):
        return int(value) if _are_exact(value) else None
    return whole_number(str(value), ".")
