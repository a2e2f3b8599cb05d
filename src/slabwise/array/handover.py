"""Hands an array to Dask or xarray, without reading it."""

from __future__ import annotations

from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.routines.indexing import getitem
from slabwise.engine.computing import compute_nodes
from slabwise.geometry.grids import bounded_grid, coarsened
from slabwise.graph.node import Values, natural_grid
from slabwise.runtime.buffers import item_bytes
from slabwise.runtime.extras import require

_BLOCK_BYTES = 2**26


class _Sliced:
    """Wraps an expression for Dask, which needs slicing to return NumPy arrays."""

    def __init__(self, array: Expression) -> None:
        self._array, self.shape, self.dtype, self.ndim = array, array.shape, array.dtype, array.ndim

    def __getitem__(self, key: Any) -> Values:
        return compute_nodes([getitem(self._array, key).node])[0]


def to_dask(array: Expression, chunks: Any) -> Any:
    dask_array = require("dask.array", "dask", "to_dask")
    if chunks is None:
        chunks = _blocks(array)
    meta = np.empty((0,) * array.ndim, array.dtype)
    return dask_array.from_array(_Sliced(array), chunks, name=False, asarray=False, meta=meta)


def _blocks(array: Expression) -> tuple[tuple[int, ...], ...]:
    """Whole stored chunks, joined until a block is worth one of Dask's tasks."""
    size = _BLOCK_BYTES // item_bytes(array.dtype)
    grid = coarsened(bounded_grid(natural_grid([array.node]), array.shape, size), size)
    return tuple(tuple(np.diff(partition.edges()).tolist()) for partition in grid)


def to_xarray(array: Expression) -> Any:
    xarray = require("xarray", "xarray", "to_xarray")
    require("dask.array", "xarray", "to_xarray")
    meta, coordinates = array.meta, {}
    names = [axis.name or f"dim_{i}" for i, axis in enumerate(meta.axes)]
    for number, (name, axis, length) in enumerate(zip(names, meta.axes, array.shape)):
        if meta.channel_names and number == meta.find("c"):
            coordinates[name] = xarray.Variable(name, list(meta.channel_names))
        elif axis.is_calibrated:
            positions = axis.origin + axis.spacing * np.arange(length)
            coordinates[name] = xarray.Variable(name, positions, axis.unit and {"units": axis.unit})
    result = xarray.DataArray(to_dask(array, None), coordinates, names, attrs=dict(meta.attrs))
    # xarray would take Dask's random name for the array's.
    return result.rename(None)
