"""Rank filters and grey morphology, with the names and arguments of `scipy.ndimage`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from slabwise.array import elementwise
from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Shape
from slabwise.graph.node import Values
from slabwise.image import filter_arguments as read
from slabwise.image.arguments import per_axis
from slabwise.image.filters.dense import median_type
from slabwise.image.filters.footprints import BySciPy, FlatExtreme
from slabwise.image.filters.linear import separable, windows_of
from slabwise.image.filters.neighbourhood import Neighbourhood, Stencil
from slabwise.image.filters.passes import Extreme


class Element(NamedTuple):
    """The arguments that say which neighbours count."""

    size: Any
    footprint: Any
    structure: Any
    mode: Any
    cval: Any
    origin: Any
    axes: Any

    @classmethod
    def of(cls, size: Any, footprint: Any, *others: Any) -> Element:
        """The element for these arguments. As SciPy does, it warns if `size` is ignored."""
        if size is not None and footprint is not None:
            warn("ignoring size because footprint is set; give only one of them")
        return cls(size, footprint, *others)

    def mask(self, array: Expression) -> tuple[Values, Shape]:
        """The footprint, with an axis for each of the array's, and its origins."""
        footprint, origin, axes = self.footprint, self.origin, self.axes
        if footprint is None and self.structure is not None:
            footprint = np.ones(np.shape(self.structure), bool)
        elif footprint is None and self.size is None:
            raise TypeError("give a size or a footprint")
        elif footprint is None:
            sizes = per_axis(array, "size", self.size, axes)
            origin, axes = read.spread(array, "origin", origin, list(sizes)), sorted(sizes)
            footprint = np.broadcast_to(
                True, [read.whole_number("size", sizes[i], 1) for i in axes]
            )
        mask, origins = read.expanded(array, "the footprint", footprint, origin, axes)
        if not mask.any():
            raise ValueError("the footprint is all zeros")
        return mask.astype(bool), origins

    def _box_size(self, array: Expression) -> Any:
        """The footprint's size if it is a full box, which can be filtered axis by axis, or None."""
        if self.footprint is None:
            return self.size
        if not np.all(self.footprint):
            return None
        self.mask(array)  # Raises if the footprint does not suit the array.
        return np.shape(self.footprint)

    def extreme(
        self, name: str, input: Any, pick: np.ufunc, output: Any = None, flips: bool = False
    ) -> Array:
        """A minimum or maximum filter, by the fastest method that suits the footprint."""
        array = read.filterable(name, input)
        is_flat = self.structure is None
        if is_flat and (size := self._box_size(array)) is not None:
            windows = windows_of(array, size, self.origin, self.mode, self.axes)
            passes = [
                Extreme(axis, n, n - 1 - before if flips else before, mode, pick)
                for axis, n, before, mode in windows
            ]
            return separable(name, array, passes, output, self.cval)
        mask, origins = self.mask(array)
        reach = read.mirrored(origins, mask.shape) if flips else origins
        border = read.border_mode(self.mode), read.constant_of(self.cval)
        if is_flat:
            flat = FlatExtreme(name, np.flip(mask) if flips else mask, reach, *border, pick)
            return _applied(flat, array, output)
        heights = read.expanded(array, "structure", self.structure, 0, self.axes)[0]
        if heights.shape != mask.shape:
            raise ValueError("structure and footprint must have the same shape")
        arguments = {"footprint": mask, "structure": heights, "origin": origins}
        return _applied(BySciPy(name, mask.shape, reach, *border, arguments), array, output)

    def ranked(self, array: Expression, rank: int | None, output: Any) -> Array:
        """The value of that rank in each window, counted from 0. None stands for the median."""
        mask, origins = self.mask(array)
        arguments: dict[str, Any] = {"footprint": mask, "origin": origins}
        name = "median_filter"
        if rank is not None:
            name, arguments["rank"] = "rank_filter", rank
            if rank in (0, mask.sum() - 1):
                return self.extreme(name, array, np.maximum if rank else np.minimum, output)
        border = read.border_mode(self.mode), read.constant_of(self.cval)
        kind = median_type(mask, array.dtype, *border)
        return _applied(kind(name, mask.shape, origins, *border, arguments), array, output)

    def erode(self, input: Any, output: Any = None) -> Array:
        return self.extreme("grey_erosion", input, np.minimum, output)

    def dilate(self, input: Any, output: Any = None) -> Array:
        return self.extreme("grey_dilation", input, np.maximum, output, flips=True)


def _applied(stencil: Stencil, array: Expression, output: Any) -> Array:
    node = Neighbourhood(stencil, [array.node], read.output_dtype(output, array.dtype))
    return Array(read.in_place_of(array, node))


@explaining_keywords
def median_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.median_filter`, lazily.

    >>> import slabwise as sw
    >>> sw.median_filter([1, 1, 9, 2, 2], 3).compute()
    array([1, 1, 2, 2, 2])
    """
    array = read.filterable("median_filter", input)
    return Element.of(size, footprint, None, mode, cval, origin, axes).ranked(array, None, output)


@explaining_keywords
def rank_filter(
    input: Any,
    rank: int,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.rank_filter`, lazily. Rank 0 is a window's least value, and -1 its greatest.

    >>> import slabwise as sw
    >>> sw.rank_filter([1, 5, 9, 2, 3], -2, 5).compute()
    array([5, 5, 5, 5, 3])
    """
    array = read.filterable("rank_filter", input)
    element = Element.of(size, footprint, None, mode, cval, origin, axes)
    count = int(element.mask(array)[0].sum())
    rank = read.integer("rank", rank)
    if not -count <= rank < count:
        raise ValueError(
            f"the footprint has {count:,} voxels, so rank must be from {-count:,} to "
            f"{count - 1:,}, not {rank}"
        )
    return element.ranked(array, rank % count, output)


@explaining_keywords
def percentile_filter(
    input: Any,
    percentile: float,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.percentile_filter`, lazily. It picks a value, and never interpolates.

    >>> import slabwise as sw
    >>> sw.percentile_filter([1, 5, 9, 2, 3], 25, 5).compute()
    array([1, 1, 2, 3, 2])
    """
    array = read.filterable("percentile_filter", input)
    element = Element.of(size, footprint, None, mode, cval, origin, axes)
    count = int(element.mask(array)[0].sum())
    if np.ndim(percentile) or np.asarray(percentile).dtype.kind not in "iuf":
        raise TypeError(f"percentile must be a number, not {percentile!r}")
    if not -100 <= percentile <= 100:
        raise ValueError(f"percentile must be from -100 to 100, not {percentile}")
    share = percentile + 100.0 if percentile < 0 else percentile
    return element.ranked(array, min(int(float(count) * share / 100.0), count - 1), output)


@explaining_keywords
def minimum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.minimum_filter`, lazily."""
    element = Element.of(size, footprint, None, mode, cval, origin, axes)
    return element.extreme("minimum_filter", input, np.minimum, output)


@explaining_keywords
def maximum_filter(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.maximum_filter`, lazily.

    >>> import slabwise as sw
    >>> sw.maximum_filter([0, 0, 7, 0, 0], 3).compute()
    array([0, 7, 7, 7, 0])
    """
    element = Element.of(size, footprint, None, mode, cval, origin, axes)
    return element.extreme("maximum_filter", input, np.maximum, output)


@explaining_keywords
def grey_erosion(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.grey_erosion`, lazily."""
    return Element.of(size, footprint, structure, mode, cval, origin, axes).erode(input, output)


@explaining_keywords
def grey_dilation(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.grey_dilation`, lazily."""
    return Element.of(size, footprint, structure, mode, cval, origin, axes).dilate(input, output)


@explaining_keywords
def grey_opening(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.grey_opening`, lazily: an erosion, and then a dilation."""
    element = Element.of(size, footprint, structure, mode, cval, origin, axes)
    return element.dilate(element.erode(input), output)


@explaining_keywords
def grey_closing(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.grey_closing`, lazily: a dilation, and then an erosion."""
    element = Element.of(size, footprint, structure, mode, cval, origin, axes)
    return element.erode(element.dilate(input), output)


@explaining_keywords
def white_tophat(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.white_tophat`, lazily: the input less its opening, which is the background.

    >>> import slabwise as sw
    >>> sw.white_tophat([5, 5, 9, 5, 6, 6, 6], 3).compute()
    array([0, 0, 4, 0, 0, 0, 0])
    """
    array = read.filterable("white_tophat", input)
    element = Element.of(size, footprint, structure, mode, cval, origin, axes)
    opened = element.dilate(element.erode(array), output)
    return _difference(array, opened, opened.dtype)


def _difference(first: Any, second: Any, dtype: np.dtype[Any]) -> Array:
    """`first - second` in `dtype`. As in SciPy, the difference of two masks is their XOR."""
    less = np.bitwise_xor if first.dtype == second.dtype == bool else np.subtract
    return Array(elementwise.astype(elementwise.apply_ufunc(less, [first, second]), dtype))


@explaining_keywords
def black_tophat(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.black_tophat`, lazily: the closing less the input, which shows dark spots.

    >>> import slabwise as sw
    >>> sw.black_tophat([5, 5, 1, 5, 6, 6, 6], 3).compute()
    array([0, 0, 4, 0, 0, 0, 0])
    """
    array = read.filterable("black_tophat", input)
    element = Element.of(size, footprint, structure, mode, cval, origin, axes)
    closed = element.erode(element.dilate(array), output)
    return _difference(closed, array, closed.dtype)


@explaining_keywords
def morphological_gradient(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.morphological_gradient`, lazily: the dilation less the erosion.

    >>> import slabwise as sw
    >>> sw.morphological_gradient([1, 1, 1, 5, 5, 5], 3).compute()
    array([0, 0, 4, 4, 0, 0])
    """
    array = read.filterable("morphological_gradient", input)
    element = Element.of(size, footprint, structure, mode, cval, origin, axes)
    eroded = element.erode(array, output)
    return _difference(element.dilate(array), eroded, eroded.dtype)


@explaining_keywords
def morphological_laplace(
    input: Any,
    size: Any = None,
    footprint: Any = None,
    structure: Any = None,
    output: Any = None,
    mode: Any = "reflect",
    cval: Any = 0.0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.morphological_laplace`, lazily: dilation plus erosion, less twice the input.

    Give unsigned integers a signed `output`.

    >>> import slabwise as sw
    >>> sw.morphological_laplace([1, 1, 1, 5, 5, 5], 3).compute()
    array([ 0,  0,  4, -4,  0,  0])
    """
    array = read.filterable("morphological_laplace", input)
    element = Element.of(size, footprint, structure, mode, cval, origin, axes)
    eroded = element.erode(array, output)
    if (dtype := eroded.dtype).kind == "b":
        raise TypeError('morphological_laplace gives negative values too; give output="int8"')
    both = elementwise.apply_ufunc(np.add, [element.dilate(array), eroded])
    return _difference(_difference(elementwise.astype(both, dtype), array, dtype), array, dtype)
