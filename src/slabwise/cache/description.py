"""All that is known of a cached array without reading it, and that as JSON."""

from __future__ import annotations

import contextlib
import math
from dataclasses import asdict, dataclass, fields
from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.formats.metadata.record import Json, as_json
from slabwise.geometry.grids import bounded_grid, largest_shape
from slabwise.geometry.metadata.space import Axis, Fill, Meta
from slabwise.geometry.regions import Shape, grown
from slabwise.geometry.tuning import tuning
from slabwise.graph.node import natural_grid
from slabwise.graph.nodes.sources import Source, readers_of

_LARGEST_PIECE_BYTES = 2**26
_FREE_PIECE_SIZE = 2**21


@dataclass(frozen=True)
class Description:
    """A cached array's identity, shape and metadata, which are known without reading its values."""

    name: str
    version: str
    label: str
    """For people."""
    shape: Shape
    dtype: np.dtype[Any]
    meta: Meta
    pieces: Shape | None
    """The shape of the parts that can be fetched alone, unless the source is a stream."""
    paths: tuple[str, ...]
    concurrency: int
    format: str
    is_source: bool
    """Whether the values are a reader's own, with nothing computed from them."""

    @classmethod
    def of(cls, array: Expression, name: str, version: str) -> Description:
        readers = readers_of([array.node])
        label = readers[0].name if readers else "an array in memory"
        if array.dtype.hasobject or not array.dtype.itemsize:
            raise TypeError(f"only values of a fixed size can be cached, not {array.dtype}")
        is_stream = any(reader.stream_order for reader in readers)
        return cls(
            *(name, version, label, array.shape, array.dtype, array.meta),
            None if is_stream or not array.node.size else _pieces_for(array),
            tuple(path for reader in readers for path in reader.paths),
            max((reader.concurrency for reader in readers), default=1),
            readers[0].format if readers else "",
            isinstance(array.node, Source),
        )

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def to_json(self) -> Json:
        plain = {field.name: getattr(self, field.name) for field in fields(self)}
        dtype = np.lib.format.dtype_to_descr(self.dtype)
        return {**plain, "dtype": dtype, "meta": _meta_to_json(self.meta, self.dtype)}

    @classmethod
    def from_json(cls, record: Json) -> Description:
        dtype = np.lib.format.descr_to_dtype(_descr(record["dtype"]))
        plain: Json = {name: _tuples(value) for name, value in record.items()}
        plain |= {"dtype": dtype, "meta": _meta_from_json(record["meta"], dtype)}
        return cls(**plain)


def _pieces_for(array: Expression) -> Shape:
    """The source's chunks, joined where they are not worth a file each."""
    shape, itemsize = array.shape, array.dtype.itemsize
    grid = bounded_grid(natural_grid([array.node]), shape, _FREE_PIECE_SIZE)
    size = tuning.smallest_cached_piece_bytes // itemsize
    edges = list(grown(largest_shape(grid), shape, lambda edges: math.prod(edges) >= size))
    # A stored chunk costs the same however little of it is wanted.
    while array.node.inputs and math.prod(edges) * itemsize > _LARGEST_PIECE_BYTES > itemsize:
        axis = edges.index(max(edges))
        edges[axis] = -(-edges[axis] // 2)
    return tuple(edges)


def _tuples(value: Any) -> Any:
    return tuple(map(_tuples, value)) if isinstance(value, list) else value


def _descr(stored: Any) -> Any:
    if isinstance(stored, str):
        return stored
    return [(_tuples(name), _descr(kind), *map(tuple, shape)) for name, kind, *shape in stored]


def _meta_to_json(meta: Meta, dtype: np.dtype[Any]) -> Json:
    attrs = {}
    for name, value in meta.attrs.items():
        # Files hold only what JSON can. An array that a user described keeps its own attributes.
        with contextlib.suppress(TypeError):
            attrs[str(name)] = as_json(name, value)
    fill = meta.fill_value
    if fill is not None:
        fill = "" if fill is Fill.NULL else np.array(fill, dtype).tobytes().hex()
    return {
        "axes": as_json("axes", list(map(asdict, meta.axes))),
        "kind": meta.kind,
        "channel_names": meta.channel_names,
        "attrs": attrs,
        "fill_value": fill,
        "world_corner": meta.world_corner,
        "spare_steps": meta.spare_steps,
    }


def _meta_from_json(record: Json, dtype: np.dtype[Any]) -> Meta:
    plain = {name: _tuples(value) for name, value in record.items()}
    if (fill := record["fill_value"]) is not None:
        fill = np.frombuffer(bytes.fromhex(fill), dtype).reshape(()) if fill else Fill.NULL
    axes = (Axis(**{name: _tuples(v) for name, v in axis.items()}) for axis in record["axes"])
    plain |= {"axes": tuple(axes), "fill_value": fill}
    return Meta(**plain)
