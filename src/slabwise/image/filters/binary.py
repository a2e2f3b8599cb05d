"""Binary morphology, with the names and arguments of `scipy.ndimage`."""

from __future__ import annotations

import operator
from typing import Any, NamedTuple

import numpy as np

from slabwise.array import elementwise, joining
from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.wrapping import from_node, to_expression
from slabwise.geometry.regions import Shape
from slabwise.graph.node import Values
from slabwise.image import filter_arguments as read
from slabwise.image.arguments import mixed_axes
from slabwise.image.filters.footprints import FlatExtreme, Repeated
from slabwise.image.filters.neighbourhood import Neighbourhood, Stencil
from slabwise.image.objects.label import label

_BOOL = np.dtype(bool)


def structure_of(array: Expression, structure: Any, origin: Any, axes: Any) -> tuple[Values, Shape]:
    if structure is None:
        axes = sorted(mixed_axes(array, axes))
        structure = read.neighbours(len(axes), 1)
    kernel, origins = read.expanded(array, "structure", structure, origin, axes)
    return kernel.astype(bool), origins


def with_mask(array: Expression, mask: Any) -> tuple[Expression, Expression]:
    """Both, checked. An array that says nothing about its axes takes the mask's."""
    allowed = to_expression(mask)
    if allowed.shape != array.shape:
        raise ValueError(f"the mask has the shape {allowed.shape}, not {array.shape}")
    return Expression(array.node, allowed.meta) if array.meta.has_blank_axes else array, allowed


def as_output(output: Any, mask: Any) -> Array:
    return Array(elementwise.astype(mask, read.output_dtype(output, _BOOL)))


class _Element(NamedTuple):
    """The arguments of a binary erosion or dilation, which opening and closing use twice."""

    structure: Any
    iterations: int
    mask: Any
    border_value: Any
    origin: Any
    axes: Any

    def erode(self, input: Any) -> Expression:
        return self._applied("binary_erosion", input, np.minimum)

    def dilate(self, input: Any) -> Expression:
        return self._applied("binary_dilation", input, np.maximum)

    def _applied(self, name: str, input: Any, pick: np.ufunc) -> Expression:
        masks = [array := read.numbers(name, input)]
        if self.mask is not None:
            array, mask = with_mask(array, self.mask)
            masks.append(mask)
        if (times := operator.index(self.iterations)) < 1:
            raise ValueError(
                f"iterations must be at least 1, not {times}: repeating until nothing changes has "
                "no halo; use sw.binary_propagation or sw.binary_fill_holes"
            )
        kernel, origins = structure_of(array, self.structure, self.origin, self.axes)
        if not kernel.any():
            raise ValueError("the structure is all zeros")
        if pick is np.maximum:
            kernel, origins = np.flip(kernel), read.mirrored(origins, kernel.shape)
        once = FlatExtreme(name, kernel, origins, "constant", bool(self.border_value), pick)
        stencil: Stencil = once if times == len(masks) == 1 else Repeated(once, times, array.shape)
        nodes = [elementwise.astype(mask, bool).node for mask in masks]
        return read.in_place_of(array, Neighbourhood(stencil, nodes, _BOOL), "image")


@explaining_keywords
def binary_erosion(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    mask: Any = None,
    output: Any = None,
    border_value: Any = 0,
    origin: Any = 0,
    brute_force: bool = False,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.binary_erosion`, lazily. `brute_force` makes no difference."""
    element = _Element(structure, iterations, mask, border_value, origin, axes)
    return as_output(output, element.erode(input))


@explaining_keywords
def binary_dilation(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    mask: Any = None,
    output: Any = None,
    border_value: Any = 0,
    origin: Any = 0,
    brute_force: bool = False,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.binary_dilation`, lazily.

    >>> import slabwise as sw
    >>> sw.binary_dilation([[0, 0, 0], [0, 1, 0], [0, 0, 0]], output=int).compute()
    array([[0, 1, 0],
           [1, 1, 1],
           [0, 1, 0]])
    """
    element = _Element(structure, iterations, mask, border_value, origin, axes)
    return as_output(output, element.dilate(input))


@explaining_keywords
def binary_opening(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    output: Any = None,
    origin: Any = 0,
    mask: Any = None,
    border_value: Any = 0,
    brute_force: bool = False,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.binary_opening`, lazily: removes what the structure does not fit into."""
    element = _Element(structure, iterations, mask, border_value, origin, axes)
    return as_output(output, element.dilate(element.erode(input)))


@explaining_keywords
def binary_closing(
    input: Any,
    structure: Any = None,
    iterations: int = 1,
    output: Any = None,
    origin: Any = 0,
    mask: Any = None,
    border_value: Any = 0,
    brute_force: bool = False,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.binary_closing`, lazily: bridges gaps that the structure does not fit into."""
    element = _Element(structure, iterations, mask, border_value, origin, axes)
    return as_output(output, element.erode(element.dilate(input)))


@explaining_keywords
def binary_fill_holes(
    input: Any, structure: Any = None, output: Any = None, origin: Any = 0, *, axes: Any = None
) -> Array:
    """`scipy.ndimage.binary_fill_holes`: sets the background that does not reach the border.

    It labels the background, in one pass over all of the input when a value is first needed.
    `structure` must be one that `generate_binary_structure` gives, on some of the axes.

    >>> import slabwise as sw
    >>> sw.binary_fill_holes([0, 1, 0, 0, 1, 0], output=int).compute()
    array([0, 1, 1, 1, 1, 0])
    """
    array = read.numbers("binary_fill_holes", input)
    joined, connectivity = read.connections(*structure_of(array, structure, origin, axes))
    if not array.node.size:
        return as_output(output, elementwise.astype(array, bool))
    # A rim of background joins all that reaches the border into one object.
    background = elementwise.apply_ufunc(np.logical_not, [from_node(array.node)])
    rims = [(int(axis in joined),) * 2 for axis in range(array.ndim)]
    labels = label(joining.pad(background, rims, constant_values=True), connectivity, axes=joined)

    def part(span: slice) -> Array:
        return labels[tuple(span if axis in joined else slice(None) for axis in range(array.ndim))]

    filled: Any = part(slice(1, -1)) != part(slice(1))
    if len(joined) == 1:
        filled &= part(slice(1, -1)) != part(slice(-1, None))
    return as_output(output, read.in_place_of(array, to_expression(filled).node, "image"))
