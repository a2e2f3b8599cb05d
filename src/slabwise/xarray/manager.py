"""xarray's chunk manager for slabwise arrays."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np
from xarray.namedarray.parallelcompat import ChunkManagerEntrypoint

import slabwise as sw

_STORED_BYTES = 2**26
"""Blocks are joined up to this size when they are written, so that each job is worth starting."""


def _blocked(data: Any, blocks: Any = None) -> Any:
    from slabwise.array.groups.blocked import Blocked

    return Blocked(sw.asarray(data)._expression, blocks)


class Manager(ChunkManagerEntrypoint[Any]):
    """The engine plans its own regions, so chunks matter only to what is written."""

    def __init__(self) -> None:
        pass

    def is_chunked_array(self, data: Any) -> bool:
        return type(data).__module__.startswith("slabwise.") and isinstance(data, sw.Array)

    def chunks(self, data: Any) -> Any:
        return data.chunks if type(data) is not sw.Array else _blocked(data).chunks

    def normalize_chunks(
        self,
        chunks: Any,
        shape: Any = None,
        limit: int | None = None,
        dtype: Any = None,
        previous_chunks: Any = None,
    ) -> Any:
        """An axis keeps its blocks unless it is given a length, -1, or a tuple of lengths."""
        from slabwise.array.groups.blocked import blocks_of

        if not isinstance(chunks, dict):
            chunks = dict(
                enumerate(chunks if isinstance(chunks, tuple | list) else [chunks] * len(shape))
            )
        found = []
        for axis, length in enumerate(shape):
            if (own := chunks.get(axis)) in (None, "auto"):
                own = previous_chunks[axis] if previous_chunks else -1
            if not isinstance(own, tuple | list):
                (own,) = blocks_of((length,), (length if own == -1 else own,))
            if sum(own) != length:
                raise ValueError(f"the chunks {own} do not add up to the length {length}")
            found.append(tuple(own))
        return tuple(found)

    def from_array(self, data: Any, chunks: Any, **keywords: Any) -> Any:
        return self.rechunk(_blocked(data), chunks)

    def rechunk(self, data: Any, chunks: Any, **keywords: Any) -> Any:
        before = self.chunks(data)
        return _blocked(data, self.normalize_chunks(chunks, data.shape, previous_chunks=before))

    def unify_chunks(self, *arguments: Any, **keywords: Any) -> Any:
        pairs, blocks = list(zip(arguments[::2], arguments[1::2])), dict[Any, Any]()
        for data, names in pairs:
            blocks = dict(zip(names, self.chunks(data))) | blocks
        return blocks, [_blocked(data, tuple(map(blocks.get, names))) for data, names in pairs]

    def compute(self, *data: Any, **keywords: Any) -> tuple[Any, ...]:
        ours = [own for own in data if self.is_chunked_array(own)]
        found = iter(sw.compute(*ours))
        return tuple(np.asarray(next(found)) if self.is_chunked_array(own) else own for own in data)

    def persist(self, *data: Any, **keywords: Any) -> tuple[Any, ...]:
        return tuple(own.persist() if self.is_chunked_array(own) else own for own in data)

    @property
    def array_api(self) -> Any:
        return _Constants()

    def apply_gufunc(
        self,
        func: Callable[..., Any],
        signature: str,
        *args: Any,
        axes: Any = None,
        keepdims: bool = False,
        output_dtypes: Any = None,
        vectorize: bool | None = None,
        output_sizes: Any = None,
        allow_rechunk: bool = True,
        meta: Any = None,
        **keywords: Any,
    ) -> Any:
        if axes is not None or keepdims:
            raise NotImplementedError("slabwise takes core axes last, without axes= or keepdims=")
        function: Any = functools.partial(func, **keywords)
        if vectorize:
            function = np.vectorize(function, output_dtypes, signature=signature)
        found = sw.apply_gufunc(
            function, signature, *args, output_dtypes=output_dtypes, output_sizes=output_sizes
        )
        return tuple(map(_blocked, found)) if isinstance(found, tuple) else _blocked(found)

    def reduction(self, *arguments: Any, **keywords: Any) -> Any:
        raise NotImplementedError(
            "slabwise lacks xarray's `first` and `last`; call .compute() before"
        )

    def map_blocks(
        self,
        func: Callable[..., Any],
        *args: Any,
        dtype: Any = None,
        chunks: Any = None,
        drop_axis: Any = None,
        new_axis: Any = None,
        **keywords: Any,
    ) -> Any:
        """Maps a function that works value by value, as xarray's encoding and decoding do."""
        if chunks is not None or drop_axis is not None or new_axis is not None:
            raise NotImplementedError("slabwise maps only functions that keep a block's shape")
        found = sw.apply_gufunc(
            lambda block: func(block, *args[1:], **keywords), "()->()", args[0], output_dtypes=dtype
        )
        return _blocked(found, self.chunks(args[0]))

    def store(self, sources: Any, targets: Any, **keywords: Any) -> Any:
        if not keywords.get("compute", True):
            raise NotImplementedError("slabwise writes at once; leave out compute=False")
        lock: Any = keywords.get("lock") or contextlib.nullcontext()
        regions: Any = keywords.get("regions") or itertools.repeat(None)
        for source, target, region in zip(sources, targets, regions):
            starts = _starts(region, target) if region else [0] * source.ndim
            for box in _joined_blocks(self.chunks(source), source.dtype.itemsize):
                place = tuple(slice(p.start + at, p.stop + at) for p, at in zip(box, starts))
                values = source[box].compute()
                with lock:
                    target[place or ...] = values


def _starts(region: Sequence[slice], target: Any) -> list[int]:
    """Where a region begins along each axis. It may reach past the end of a target that grows."""
    starts = [part.start or 0 for part in region]
    return [max(at + target.shape[axis], 0) if at < 0 else at for axis, at in enumerate(starts)]


def _joined_blocks(blocks: Sequence[Sequence[int]], item_bytes: int) -> Iterator[tuple[slice, ...]]:
    """Boxes of whole blocks that cover the array."""
    from slabwise.geometry.grids import Partition, coarsened, regions_of
    from slabwise.geometry.regions import box_of

    if all(map(sum, blocks)):
        size = _STORED_BYTES // max(item_bytes, 1)
        grid = coarsened(tuple(map(Partition.of_lengths, blocks)), size)
        yield from map(box_of, regions_of(grid, range(len(grid))))


class _Constants:
    """What xarray's `full_like` asks of an array library."""

    def full(self, shape: Any, fill_value: Any, dtype: Any = None, **keywords: Any) -> Any:
        one: Any = sw.asarray(np.full((), fill_value, dtype))
        return _blocked(np.broadcast_to(one, shape), keywords.get("chunks"))
