"""Where arrays come from: the public `open`, `asarray` and `zeros`."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import DTypeLike

from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.wrapping import from_node, from_reader, to_expression
from slabwise.formats.paths import Sources, key_for_labels, open_path
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.warning import overriding, warn
from slabwise.geometry.metadata.adopting import adopted
from slabwise.geometry.regions import as_shape
from slabwise.graph.nodes.sources import blank
from slabwise.storage.locations import StorageOptions


def _given(**arguments: Any) -> dict[str, Any]:
    return {name: value for name, value in arguments.items() if value is not None}


def _name_of_channels(source: Expression, renamed: Expression) -> str | None:
    """The name z, y or x, if the source's channels have become that axis of space."""
    axis = source.meta.find("c")
    if axis is None or axis not in renamed.meta.spatial_axes:
        return None
    name = renamed.meta.usual_names[axis]
    return name if name in ("z", "y", "x") else None


def _described(expression: Expression, **stated: Any) -> Array:
    array = Array(expression).with_meta(**stated)
    own = expression.meta.names
    if own and all(own) and array.axes != own and set(array.axes or ()) == set(own):
        warn(
            f"the source's axes are {own}, and {spelled('axes on opening')} only renames them, "
            f"to {array.axes}{spelled('or transpose')}"
        )
    elif "axes" in stated and (name := _name_of_channels(expression, array._expression)):
        warn(
            f"the source's axes are {own}, and {spelled('axes on opening')} makes its channels "
            f"the axis {name}; if the source is right, leave that out, and if it is wrong, rename "
            "them with .with_meta(axes=...)"
        )
    return array


@explaining_keywords
def open(
    source: Sources,
    key: str | int | None = None,
    *,
    level: int = 0,
    axes: Any = None,
    spatial: Any = None,
    spacing: Any = None,
    origin: Any = None,
    units: Any = None,
    kind: str | None = None,
    storage_options: StorageOptions = None,
) -> Array:
    """A lazy array from a file, a store or a URL. Only metadata is read.

    A folder or a glob stacks its files in natural order on a new first axis, a list stacks them in
    its own order, and a pattern such as "emb_t{t}_ch{c}.tif" gives named axes. `key` names an
    array in a container or numbers a TIFF series; a container that holds only one needs none.
    `level` picks from a pyramid, 0 being the finest. `axes`, `spatial`, `spacing`, `origin`,
    `units` and `kind` override what the source says, as in `with_meta`, and never transpose.
    With `kind="labels"`, a PNG with a palette gives its indices. `storage_options` go to fsspec.

    >>> import numpy as np, slabwise as sw
    >>> _ = sw.asarray(np.eye(2)).save("group.zarr", "raw")
    >>> sw.open("group.zarr", "raw", axes="yx").axes
    ('y', 'x')
    """
    stated = _given(
        axes=axes, spatial=spatial, spacing=spacing, origin=origin, units=units, kind=kind
    )
    if kind == "labels" and key is None:
        key = key_for_labels(source)
    with overriding(stated):
        expression = from_reader(*open_path(source, key, level, storage_options))
    return _described(expression, **stated)


@explaining_keywords
def asarray(
    x: Any,
    *,
    like: Any = None,
    axes: Any = None,
    spatial: Any = None,
    spacing: Any = None,
    origin: Any = None,
    units: Any = None,
    kind: str | None = None,
    concurrent: bool = False,
) -> Array:
    """Wraps a NumPy, Zarr, h5py, Dask or xarray array, or anything with shape, dtype and slicing.

    Nothing is read or copied, so leave `x` unchanged while the result is in use. An object of
    another type is sliced by one thread at a time, unless `concurrent` says that it is thread-safe.

    With `like`, the result has that array's axes and place, and is labels if that is and `x` holds
    integers. `x` may lack its channels, or have only its spatial axes; otherwise name the axes of
    `x`. Where the spatial shapes differ, as for a thumbnail, both cover the same extent.

    >>> import numpy as np, slabwise as sw
    >>> slide = sw.asarray(np.zeros((8, 8)), axes="yx", spacing=0.5)
    >>> thumbnail = sw.asarray(np.zeros((2, 2)), like=slide)
    >>> thumbnail.axes, thumbnail.spacing, thumbnail.origin
    (('y', 'x'), (2.0, 2.0), (0.75, 0.75))
    """
    expression = to_expression(x, concurrent=concurrent)
    stated = _given(
        axes=axes, spatial=spatial, spacing=spacing, origin=origin, units=units, kind=kind
    )
    if like is not None:
        named = _described(expression, **_given(axes=stated.pop("axes", None)))
        expression = _placed_like(to_expression(named), to_expression(like))
    return _described(expression, **stated)


def zeros(shape: Any, dtype: DTypeLike = float, **meta: Any) -> Array:
    """A lazy array of zeros, with the metadata that `with_meta` takes.

    Saving it to Zarr or HDF5 writes no chunk, and gives the store that `save(region=)` fills.

    >>> import numpy as np, slabwise as sw
    >>> _ = sw.zeros((4, 2), "u1", axes="tx").save("empty.zarr")
    >>> sw.asarray(np.ones((1, 2), "u1")).save("empty.zarr", region=np.s_[2:3])[:, 0].tolist()
    [0, 0, 1, 0]
    """
    lengths = as_shape(shape)
    if min(lengths, default=0) < 0:
        raise ValueError(f"the shape {lengths} has a negative length")
    return Array(from_node(blank(lengths, np.dtype(dtype)))).with_meta(**meta)


def _placed_like(array: Expression, like: Expression) -> Expression:
    meta = adopted(array.meta, array.shape, like.meta, like.shape)
    if like.meta.kind == "labels" and array.dtype.kind in "iu":
        meta = replace(meta, kind="labels")
    return replace(array, meta=meta)
