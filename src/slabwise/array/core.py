"""The public `Array`."""

from __future__ import annotations

import copy
import operator
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from slabwise.array import display, elementwise, handover, migration_hints
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.protocols import Protocols
from slabwise.array.routines import compositions, indexing, rearranging
from slabwise.array.saving import storing
from slabwise.engine.computing import compute_nodes
from slabwise.geometry.metadata.describe import restated
from slabwise.geometry.regions import Shape
from slabwise.graph.node import natural_grid
from slabwise.graph.nodes.sources import Source
from slabwise.storage.locations import PathLike, StorageOptions


class Array(Protocols):
    """An immutable, lazy N-dimensional array, made by `open` or `asarray`.

    Slicing, operators and NumPy's functions give new arrays and read nothing. `compute` and `save`
    do the work, within the memory budget, and give what NumPy would give on the whole array.

    >>> import numpy as np, slabwise as sw
    >>> a = sw.asarray(np.arange(6).reshape(2, 3))
    >>> (np.clip(a, 1, 4) * 10)[:, ::-1].compute()
    array([[20, 10, 10],
           [40, 40, 30]])
    """

    __slots__ = ()

    @property
    def shape(self) -> Shape:
        return self._expression.shape

    @property
    def dtype(self) -> np.dtype[Any]:
        """Always in native byte order."""
        return self._expression.dtype

    @property
    def ndim(self) -> int:
        return self._expression.ndim

    @property
    def size(self) -> int:
        return self._expression.node.size

    @property
    def itemsize(self) -> int:
        return self.dtype.itemsize

    @property
    def nbytes(self) -> int:
        return self.size * self.itemsize

    @property
    def chunks(self) -> Shape:
        """The stored chunk shape, or for an expression the largest block that one chunk gives."""
        node = self._expression.node
        if isinstance(node, Source):
            return node.reader.chunks
        grid = natural_grid([node])
        return tuple(max(n if p is None else p.longest, 1) for p, n in zip(grid, self.shape))

    @property
    def shards(self) -> Shape | None:
        """The stored shard shape. None if there are no shards, or for an expression."""
        node = self._expression.node
        return node.reader.shards if isinstance(node, Source) else None

    @property
    def attrs(self) -> dict[str, Any]:
        """A copy of the user's attributes. `with_meta(attrs=...)` changes them."""
        return copy.deepcopy(dict(self._expression.meta.attrs))

    @property
    def axes(self) -> tuple[str | None, ...] | None:
        """The axis names, or None if no axis has one."""
        return self._expression.meta.names

    @property
    def spatial_axes(self) -> tuple[int, ...]:
        """The positions of the axes that are space, to which one factor, sigma or size applies.

        >>> import numpy as np, slabwise as sw
        >>> sw.asarray(np.zeros((3, 2, 8, 8)), axes=["well", "Time", "y", "x"]).spatial_axes
        (2, 3)
        """
        return self._expression.meta.spatial_axes

    @property
    def spacing(self) -> tuple[float, ...]:
        """The step along each axis: 1 where unknown, and negative once flipped."""
        return tuple(axis.spacing for axis in self._expression.meta.axes)

    @property
    def origin(self) -> tuple[float, ...]:
        """The first voxel's centre."""
        return tuple(axis.origin for axis in self._expression.meta.axes)

    @property
    def units(self) -> tuple[str | None, ...]:
        return tuple(axis.unit for axis in self._expression.meta.axes)

    @property
    def affine(self) -> NDArray[np.float64] | None:
        """The 4x4 map from the spatial axes, in array order, to RAS millimetres."""
        return self._expression.meta.affine

    @property
    def kind(self) -> str:
        """Either "image" or "labels"."""
        return self._expression.meta.kind

    @property
    def channel_names(self) -> tuple[str, ...] | None:
        return self._expression.meta.channel_names

    def with_meta(self, **changes: Any) -> Array:
        """The same values with other metadata. None resets a field.

        The fields are `axes`, `spatial`, `spacing`, `origin`, `units`, `affine`, `kind`,
        `channel_names` and `attrs`. `spatial` lists the axes that are space, as in "yx". Spacing,
        origin and units take one value for all spatial axes, one per axis, one per spatial axis, or
        a dict by axis name. An affine sets the spacing too, unless that is given with it. An axis
        whose new name does not fit its unit, such as a "t" in micrometres, loses unit and spacing.

        >>> import numpy as np, slabwise as sw
        >>> a = sw.asarray(np.zeros((2, 8, 8))).with_meta(axes="tyx", spacing=0.5)
        >>> a[:, 2::2].spacing, a[:, 2::2].origin
        ((1.0, 1.0, 0.5), (0.0, 1.0, 0.0))
        """
        node, meta = self._expression.node, self._expression.meta
        return Array(Expression(node, restated(meta, self.shape, **changes)))

    def __getitem__(self, key: Any) -> Array:
        """NumPy's indexing, lazily.

        An index that is itself lazy is computed now, unless this array is a table in memory. Such
        a lookup stays lazy, and its result has the axes and the place of the index.

        >>> import slabwise as sw
        >>> labels = sw.asarray([[0, 1], [2, 1]], axes="yx")
        >>> merged = sw.asarray([0, 7, 7])[labels]
        >>> merged.axes, merged.tolist()
        (('y', 'x'), [[0, 7], [7, 7]])
        """
        return type(self)(indexing.getitem(self._expression, key))

    @property
    def oindex(self) -> OuterIndexer:
        """Outer indexing: each list or mask selects along its own axis.

        >>> import numpy as np, slabwise as sw
        >>> sw.asarray(np.arange(9).reshape(3, 3)).oindex[[0, 2], [True, True, False]].compute()
        array([[0, 1],
               [6, 7]])
        """
        return OuterIndexer(self._expression)

    def isel(self, selections: Mapping[str, Any] | None = None, /, **named: Any) -> Array:
        """Outer indexing by axis name. Each axis takes an integer, a slice, a list or a mask.

        >>> import numpy as np, slabwise as sw
        >>> sw.asarray(np.zeros((5, 8, 8)), axes="tyx").isel(t=0, x=slice(4)).shape
        (8, 4)
        """
        return type(self)(indexing.isel(self._expression, {**(selections or {}), **named}))

    def sel(self, selections: Mapping[str, Any] | None = None, /, **named: Any) -> Array:
        """Picks channels by name. One name drops the axis, and a list of names keeps it.

        >>> import slabwise as sw
        >>> a = sw.asarray([[1, 2], [3, 4]], axes="cx").with_meta(channel_names=["DAPI", "GFP"])
        >>> a.sel(c="GFP").compute()
        array([3, 4])
        """
        return type(self)(indexing.sel(self._expression, {**(selections or {}), **named}))

    def take(self, indices: Any, axis: Any = None, out: None = None, mode: str = "raise") -> Array:
        return type(self)(indexing.take(self, indices, axis, out, mode))

    def compress(self, condition: Any, axis: Any = None, out: None = None) -> Array:
        return type(self)(compositions.compress(condition, self, axis, out))

    def __len__(self) -> int:
        if not self.shape:
            raise TypeError("len() of unsized object")
        return self.shape[0]

    def __iter__(self) -> Iterator[Array]:
        return (self[i] for i in range(len(self)))

    @explaining_keywords
    def astype(self, dtype: DTypeLike, *, casting: str = "unsafe", copy: bool = True) -> Array:
        return type(self)(elementwise.astype(self, dtype, casting=casting))

    def view(self, dtype: DTypeLike) -> Array:
        """The same bits as another dtype of the same size."""
        return type(self)(elementwise.view_as(self, dtype))

    def clip(self, min: Any = None, max: Any = None, out: None = None) -> Array:
        return type(self)(elementwise.clip(self, min, max, out))

    def round(self, decimals: int = 0, out: None = None) -> Array:
        return type(self)(elementwise.round_(self, decimals, out))

    @property
    def real(self) -> Array:
        return type(self)(elementwise.real(self))

    @property
    def imag(self) -> Array:
        return type(self)(elementwise.imag(self))

    def transpose(self, *axes: Any) -> Array:
        """As in NumPy, and also by name: `a.transpose("xyz")`."""
        return type(self)(rearranging.transpose(self, axes[0] if len(axes) == 1 else axes or None))

    @property
    def T(self) -> Array:
        return self.transpose()

    @property
    def mT(self) -> Array:
        return type(self)(compositions.matrix_transpose(self))

    def swapaxes(self, axis1: int | str, axis2: int | str) -> Array:
        return type(self)(rearranging.swapaxes(self, axis1, axis2))

    def squeeze(self, axis: Any = None) -> Array:
        return type(self)(rearranging.squeeze(self, axis))

    @explaining_keywords
    def copy(self) -> Array:
        return self

    @explaining_keywords
    def compute(self) -> NDArray[Any]:
        """The values, in a new NumPy array. Raises `MemoryError` at once if that cannot fit."""
        return compute_nodes([self._expression.node])[0]

    @explaining_keywords
    def persist(self) -> Array:
        """The same array, computed now into scratch space, which is freed with its last user.

        >>> import numpy as np, slabwise as sw
        >>> np.sqrt(sw.asarray([1.0, 4.0, 9.0])).persist()[1:].compute()
        array([2., 3.])
        """
        return type(self)(storing.persist(self._expression))

    @explaining_keywords
    def save(
        self,
        target: PathLike,
        key: str | None = None,
        *,
        overwrite: bool = False,
        resume: bool | str = False,
        chunks: Any = None,
        shards: Any = None,
        access: str = "auto",
        compression: str | None = "auto",
        zarr_format: int | None = None,
        levels: int | None = None,
        ome_version: str | None = None,
        storage_options: StorageOptions = None,
        append: str | int | None = None,
        region: Any = None,
        quality: int | None = None,
    ) -> Array:
        """Streams the values to the format that the name says, and returns the saved array, opened.

        The name ends in .zarr or .ome.zarr (which may be S3 URLs), .ozx, .h5, .tif, .ij.tif (for
        ImageJ), .nii, .nii.gz, .mrc, .npy or .png, as in "frames/t{t}.png". `key` puts the array in
        a Zarr group or an HDF5 file, or as "labels/NAME" beside an OME-Zarr image. `levels` is the
        size of a pyramid in OME-Zarr or TIFF, and `ome_version` may be "0.6". `access` says how the
        array will be read, and so shapes the chunks: "slices", "blocks", "series" or "auto".
        `chunks` and `shards` override that choice, and `shards=False` gives each chunk a file.
        `compression` is "auto", "gzip" or None; for Zarr also "zstd" or "lz4", and for TIFF "jpeg",
        with a `quality` from 1 to 100. The target appears, or with `overwrite` is replaced, only
        once it is complete.

        With `resume`, a save to Zarr records what it has finished, and goes on from an earlier
        record. It refuses if the expression or its files have changed, unless it is "anyway".

        `append="t"` adds the array at the end of that axis, and makes the store if there is none.
        `region=np.s_[4:8]` replaces that part of a stored array. Both work on local Zarr, OME-Zarr
        and HDF5, and return the whole stored array. An append shows all its frames or none. A
        region is replaced file by file, so after a kill, repeat the call.

        >>> import numpy as np, slabwise as sw
        >>> movie = sw.asarray(np.ones((3, 4, 500, 500), "u2"), axes="tzyx")
        >>> movie.save("movie.zarr").chunks
        (1, 1, 500, 500)
        """
        saved = storing.save(
            self._expression,
            target,
            key,
            overwrite=overwrite,
            resume=resume,
            chunks=chunks,
            shards=shards,
            access=access,
            compression=compression,
            zarr_format=zarr_format,
            levels=levels,
            ome_version=ome_version,
            storage_options=storage_options,
            append=append,
            region=region,
            quality=quality,
        )
        return Array(saved)

    def explain(
        self, target: PathLike | None = None, key: str | None = None, **settings: Any
    ) -> str:
        """The plan of `compute`, or with the arguments of `save` the plan of that. Runs nothing.

        >>> import numpy as np, slabwise as sw
        >>> stored = sw.asarray(np.ones((4, 4))).save("explained.zarr", chunks=(2, 2))
        >>> print((stored[0] + 1).explain())  # doctest: +ELLIPSIS
        result   float64 (4,), 32 B
        ...
        reads    2 chunks, 64 B decoded, read amplification 1.00
        ...
        """
        return storing.explain(self._expression, target, key, **settings)

    @explaining_keywords
    def to_dask(self, chunks: Any = None) -> Any:
        """A Dask array that computes its blocks from this one. By default they are whole chunks.

        >>> import numpy as np, slabwise as sw
        >>> int((sw.asarray(np.arange(4)) * 2).to_dask().sum().compute())
        12
        """
        return handover.to_dask(self._expression, chunks)

    def to_xarray(self) -> Any:
        """A lazy `xarray.DataArray`, with the axis names, and coordinates from the spacing.

        >>> import numpy as np, slabwise as sw
        >>> sw.asarray(np.ones((2, 3)), axes="yx", spacing=0.5).to_xarray().x.values
        array([0. , 0.5, 1. ])
        """
        return handover.to_xarray(self._expression)

    def __array__(self, dtype: DTypeLike | None = None, copy: bool | None = None) -> NDArray[Any]:
        if copy is False:
            raise ValueError("a lazy array has no values to share; copy=False is not possible")
        if dtype is not None and np.dtype(dtype).kind in "biufc":
            return self.astype(dtype).compute().astype(dtype, copy=False)
        return np.asarray(self.compute(), dtype)

    def item(self) -> Any:
        """Computes the only value, as a Python scalar."""
        if self.size != 1:
            raise ValueError(f"only an array of one value is a scalar, and this has {self.size:,}")
        return self.compute().item()

    def tolist(self) -> Any:
        """Computes the values, as nested Python lists."""
        return self.compute().tolist()

    def __bool__(self) -> bool:
        if self.size != 1:
            raise ValueError(f"the truth value of an array of {self.size:,} values is ambiguous")
        return bool(self.compute())

    def _scalar(self) -> Any:
        if self.ndim:
            raise TypeError(
                f"only an array without axes is a number, and this has shape {self.shape}"
            )
        return self.compute()[()]

    def __int__(self) -> int:
        return int(self._scalar())

    def __float__(self) -> float:
        return float(self._scalar())

    def __complex__(self) -> complex:
        return complex(self._scalar())

    def __index__(self) -> int:
        if self.dtype.kind not in "iu":
            raise TypeError(f"only integers can be indices, not {self.dtype}")
        return operator.index(self._scalar())

    def __format__(self, spec: str) -> str:
        return format(self._scalar(), spec) if spec or not self.ndim else repr(self)

    def __round__(self, digits: int | None = None) -> Any:
        return round(self._scalar().item(), digits)

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> Any:
            raise migration_hints.missing("a slabwise array", name, migration_hints.OF_ARRAYS)

    def __repr__(self) -> str:
        return display.as_text(self._expression, self.chunks)

    def _repr_html_(self) -> str:
        return display.as_html(self._expression, self.chunks)


class OuterIndexer:
    """What `Array.oindex` returns, to be indexed with square brackets."""

    def __init__(self, expression: Expression) -> None:
        self._expression = expression

    def __getitem__(self, key: Any) -> Array:
        return Array(indexing.oindex(self._expression, key))
