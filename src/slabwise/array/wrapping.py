"""Makes an expression from another library's array."""

from __future__ import annotations

import os
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.formats.paths import open_path
from slabwise.formats.wrapped import WrappedReader, library_of
from slabwise.geometry.metadata import acquired
from slabwise.geometry.metadata.space import STATED, UNPLACED, Axis, Meta
from slabwise.graph.node import Node
from slabwise.graph.nodes.sources import InMemory, Source
from slabwise.graph.reader import Reader

MAX_COPIED_BYTES = 2**26


def from_reader(reader: Reader, meta: Meta | None = None) -> Expression:
    return Expression(Source(reader), acquired.from_attrs(meta or Meta.blank(len(reader.shape))))


def from_node(node: Node) -> Expression:
    return Expression(node, Meta.blank(len(node.shape)))


def is_lazy(value: Any) -> bool:
    """Whether `value` is an array whose values NumPy does not hold."""
    is_array = all(hasattr(value, name) for name in ("shape", "dtype", "__getitem__"))
    is_in_memory = isinstance(value, np.ndarray | np.generic) or library_of(value) in (
        "pandas",
        "torch",
    )
    return isinstance(value, Expression) or (is_array and not is_in_memory)


def to_expression(value: Any, *, concurrent: bool = False) -> Expression:
    if isinstance(expression := getattr(value, "_expression", value), Expression):
        return expression
    if isinstance(value, str | os.PathLike):
        raise TypeError(f"expected an array, not the path {str(value)!r}; open it with sw.open")
    if library_of(value) == "xarray" and hasattr(value, "dtype"):
        return _from_xarray(value)
    if not is_lazy(value):
        return _from_numpy(value)
    meta = Meta.blank(len(value.shape))
    if library_of(value) == "zarr":
        if type(value.store).__name__ == "LocalStore":
            return from_reader(*open_path(value.store.root, value.path, 0))
        names = getattr(value.metadata, "dimension_names", None) or [None] * value.ndim
        meta = Meta(tuple(map(Axis, names)), attrs=dict(value.attrs), fill_value=value.fill_value)
    return from_reader(WrappedReader(value, concurrent=concurrent), meta)


def to_operand(value: Any) -> Expression:
    """Like `to_expression`, but a later change to a NumPy operand does not reach the result."""
    if type(value) is np.ndarray and value.nbytes <= MAX_COPIED_BYTES:
        value = value.copy()
    array = to_expression(value)
    meta = array.meta
    is_ours = array is getattr(value, "_expression", value)
    if is_ours or not meta.has_blank_axes:
        return array
    return replace(array, meta=replace(meta, axes=(Axis(authority=UNPLACED),) * array.ndim))


def _from_numpy(value: Any) -> Expression:
    if np.ma.isMaskedArray(value):
        raise TypeError("a masked array would lose its mask; pass .filled(value) instead")
    if isinstance(value, list | tuple) and _holds_lazy(value):
        raise TypeError("a list of lazy arrays would be loaded whole; join them with np.stack")
    values = np.asarray(value)
    if values.dtype == object and not values.ndim and not isinstance(value, np.ndarray):
        raise TypeError(
            f"cannot make an array from {type(value).__name__}: it needs shape, dtype and slicing"
        )
    return Expression(InMemory(values), Meta.blank(values.ndim))


def _holds_lazy(items: Any) -> bool:
    while isinstance(items, list | tuple) and items:
        if not isinstance(items[0], int | float) and any(map(is_lazy, items)):
            return True
        items = items[0]
    return False


def _from_xarray(array: Any) -> Expression:
    if array.chunks is not None:
        expression = to_expression(array.data)
    else:
        # Slicing the variable reads only that part of a file that xarray has not loaded.
        expression = from_reader(WrappedReader(getattr(array, "variable", array)))
    axes = tuple(_xarray_axis(array, name) for name in array.dims)
    meta = Meta(axes, attrs=dict(array.attrs))
    if (channel := meta.find("c")) is not None:
        names = getattr(array, "coords", {}).get(array.dims[channel])
        if names is not None and names.dtype.kind in "OTU":
            meta = replace(meta, channel_names=tuple(map(str, names.values)))
    return replace(expression, meta=meta)


def _xarray_axis(array: Any, name: Any) -> Axis:
    coordinate = array.coords[name] if name in getattr(array, "coords", ()) else None
    if coordinate is None or coordinate.dtype.kind not in "iuf" or not coordinate.size:
        return Axis(str(name))
    values = np.asarray(coordinate, float)
    step = (values[-1] - values[0]) / (len(values) - 1) if len(values) > 1 else 1.0
    if not step or not np.allclose(np.diff(values), step, rtol=1e-4, atol=0):
        return Axis(str(name))
    unit = coordinate.attrs.get("units")
    unit = unit if isinstance(unit, str) else None
    return Axis(str(name), float(step), float(values[0]), unit, authority=STATED)
