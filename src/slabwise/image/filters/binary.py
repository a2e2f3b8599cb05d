"""Binary morphology, with the names and arguments of `scipy.ndimage`."""

from __future__ import annotations

from typing import Any, NamedTuple

import numpy as np

from slabwise.array import elementwise
from slabwise.array.core import Array
from slabwise.array.expression import Expression
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines import joining
from slabwise.array.wrapping import from_node, to_expression
from slabwise.geometry.regions import Shape
from slabwise.graph.node import Node, Values
from slabwise.image import filter_arguments as read
from slabwise.image.arguments import mixed_axes
from slabwise.image.filters.footprints import FlatExtreme, Repeated
from slabwise.image.filters.neighbourhood import Neighbourhood, Stencil
from slabwise.image.filters.propagation import centre_of, propagated
from slabwise.image.objects.label import label

_BOOL = np.dtype(bool)


def _structure_of(
    array: Expression, structure: Any, origin: Any, axes: Any
) -> tuple[Values, Shape]:
    """The structure, with an axis for each of the array's, and its origins."""
    if structure is None:
        given = mixed_axes(array, axes)
        origin, axes = read.spread(array, "origin", origin, given), sorted(given)
        structure = read.neighbours(len(axes), 1)
    kernel, origins = read.expanded(array, "structure", structure, origin, axes)
    return kernel.astype(bool), origins


def with_mask(array: Expression, mask: Any) -> tuple[Expression, Expression]:
    """The array and its checked mask. An array with blank axes takes the mask's metadata."""
    allowed = to_expression(mask)
    if allowed.shape != array.shape:
        raise ValueError(f"the mask has the shape {allowed.shape}, not {array.shape}")
    return Expression(array.node, allowed.meta) if array.meta.has_blank_axes else array, allowed


def _as_output(output: Any, mask: Any) -> Array:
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
        return self.applied("binary_erosion", input, np.minimum)

    def dilate(self, input: Any, name: str = "binary_dilation") -> Expression:
        return self.applied(name, input, np.maximum, flips=True)

    def applied(self, name: str, input: Any, pick: np.ufunc, flips: bool = False) -> Expression:
        """The minimum or the maximum under the structure, which a dilation `flips`."""
        array = read.filterable(name, input)
        inputs = [array]
        if self.mask is not None:
            array, mask = with_mask(array, self.mask)
            inputs.append(mask)
        times = read.integer("iterations", self.iterations)
        kernel, origins = _structure_of(array, self.structure, self.origin, self.axes)
        if times < 1 and kernel.any() and not kernel[centre := centre_of(kernel, origins)]:
            raise ValueError(
                f"the structure must be true at its origin, which is at {centre}, or repeating it "
                "until nothing changes might never end; set it there, or give some iterations"
            )
        if flips:
            kernel, origins = np.asarray(np.flip(kernel)), read.mirrored(origins, kernel.shape)
        nodes = [elementwise.astype(own, bool).node for own in inputs]
        border = bool(self.border_value)
        if not kernel.any():
            node = _without_neighbours(nodes, pick)
        elif times < 1 or not array.ndim:
            node = _settled(nodes, kernel, origins, border, pick)
        else:
            once = FlatExtreme(name, kernel, origins, "constant", border, pick)
            is_single = times == 1 and self.mask is None
            stencil: Stencil = once if is_single else Repeated(once, times, array.shape)
            node = Neighbourhood(stencil, nodes, _BOOL)
        return read.in_place_of(array, node, "image")


def _filled(value: bool, shape: Shape) -> Node:
    return joining.constant(np.array(value), shape)


def _inverse(node: Node) -> Node:
    inverse: Expression = elementwise.apply_ufunc(np.logical_not, [from_node(node)])
    return inverse.node


def _without_neighbours(nodes: list[Node], pick: np.ufunc) -> Node:
    """Under a structure of zeros, an erosion sets all that may change, and a dilation clears it."""
    result = _filled(pick is np.minimum, nodes[0].shape)
    if len(nodes) == 1:
        return result
    return elementwise.where(*map(from_node, (nodes[1], result, nodes[0]))).node


def _settled(
    nodes: list[Node], kernel: Values, origins: Shape, border: bool, pick: np.ufunc
) -> Node:
    """Takes the minimum or the maximum under `kernel` until nothing changes."""
    seeds, mask = nodes if len(nodes) > 1 else (nodes[0], _filled(True, nodes[0].shape))
    structure = np.flip(kernel), read.mirrored(origins, kernel.shape)
    if pick is np.maximum:
        return propagated(seeds, mask, *structure, border)
    # An erosion is a dilation of the background.
    return _inverse(propagated(_inverse(seeds), mask, *structure, not border))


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
    """`scipy.ndimage.binary_erosion`, lazily. `brute_force` makes no difference.

    With `iterations` below 1 it repeats until nothing changes, as `binary_propagation` does.
    """
    element = _Element(structure, iterations, mask, border_value, origin, axes)
    return _as_output(output, element.erode(input))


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
    return _as_output(output, element.dilate(input))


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
    return _as_output(output, element.dilate(element.erode(input)))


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
    return _as_output(output, element.erode(element.dilate(input)))


@explaining_keywords
def binary_propagation(
    input: Any,
    structure: Any = None,
    mask: Any = None,
    output: Any = None,
    border_value: Any = 0,
    origin: Any = 0,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.binary_propagation`: dilates `input` within `mask` until nothing changes.

    Both are read once, when a value of their frame is first needed. `structure` must be true at
    its origin, since dilating might otherwise never settle.

    >>> import slabwise as sw
    >>> sw.binary_propagation([1, 0, 0, 0, 0], mask=[1, 1, 1, 0, 1], output=int).compute()
    array([1, 1, 1, 0, 0])
    """
    element = _Element(structure, -1, mask, border_value, origin, axes)
    return _as_output(output, element.dilate(input, "binary_propagation"))


@explaining_keywords
def binary_hit_or_miss(
    input: Any,
    structure1: Any = None,
    structure2: Any = None,
    output: Any = None,
    origin1: Any = 0,
    origin2: Any = None,
    *,
    axes: Any = None,
) -> Array:
    """`scipy.ndimage.binary_hit_or_miss`, lazily: finds a pattern in a mask.

    It is true where all of `structure1` lies on the mask and none of `structure2` does. By default
    the second is the inverse of the first.

    >>> import slabwise as sw
    >>> sw.binary_hit_or_miss([0, 1, 0, 1, 1, 0], [0, 1, 0], output=int).compute()
    array([0, 1, 0, 0, 0, 0])
    """
    name = "binary_hit_or_miss"
    array = read.filterable(name, input)
    if structure1 is None:
        structure1 = read.neighbours(len(mixed_axes(array, axes)), 1)
    structure2 = np.logical_not(structure1) if structure2 is None else structure2
    origin2 = origin1 if origin2 is None else origin2
    hits = _Element(structure1, 1, None, 0, origin1, axes).applied(name, array, np.minimum)
    misses = _Element(structure2, 1, None, 0, origin2, axes).applied(name, array, np.maximum)
    return _as_output(output, elementwise.apply_ufunc(np.greater, [hits, misses]))


@explaining_keywords
def binary_fill_holes(
    input: Any, structure: Any = None, output: Any = None, origin: Any = 0, *, axes: Any = None
) -> Array:
    """`scipy.ndimage.binary_fill_holes`: sets the background that does not reach the border.

    It labels the background, in one pass over all of the input when a value is first needed.
    With a structure that `generate_binary_structure` would not give, it propagates instead.

    >>> import slabwise as sw
    >>> sw.binary_fill_holes([0, 1, 0, 0, 1, 0], output=int).compute()
    array([0, 1, 1, 1, 1, 0])
    """
    array = read.filterable("binary_fill_holes", input)
    kernel, origins = _structure_of(array, structure, origin, axes)
    joined, connectivity = read.connections(read.steps_of(kernel, origins))
    if not array.node.size:
        return _as_output(output, elementwise.astype(array, bool))
    background = from_node(_inverse(array.node))
    if connectivity is None:
        outside = propagated(_filled(False, array.shape), background.node, kernel, origins, True)
        return _as_output(output, read.in_place_of(array, _inverse(outside), "image"))
    # A rim of background joins all that reaches the border into one object.
    rims = [(1, 1) if axis in joined else (0, 0) for axis in range(array.ndim)]
    labels = label(joining.pad(background, rims, constant_values=True), connectivity, axes=joined)

    def part(span: slice) -> Array:
        return labels[tuple(span if axis in joined else slice(None) for axis in range(array.ndim))]

    filled: Any = part(slice(1, -1)) != part(slice(1))
    if len(joined) == 1:
        # Along a single axis, the two ends of the rim are separate objects.
        filled &= part(slice(1, -1)) != part(slice(-1, None))
    return _as_output(output, read.in_place_of(array, to_expression(filled).node, "image"))
