"""Checks and converts the arguments that SciPy's filters share, such as `mode` and `origin`."""

from __future__ import annotations

import operator
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.wrapping import to_expression
from slabwise.geometry.halos import MAX_HALO
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Shape
from slabwise.graph.node import Node, Values
from slabwise.image.arguments import as_dtype, mixed_axes, per_axis

MAX_FOOTPRINT_SIZE = 2**24
_MODES = {name: name for name in ("reflect", "constant", "nearest", "mirror", "wrap")}
_MODES |= {"grid-mirror": "reflect", "grid-constant": "constant", "grid-wrap": "wrap"}


class _DefaultAxis(int):
    """Equals SciPy's default of -1, but can be told from a -1 that the user wrote."""


LAST_AXIS = _DefaultAxis(-1)


def filterable(name: str, value: Any, kinds: str = "biuf") -> Expression:
    """An array of numbers, which may have no axes."""
    array = to_expression(value)
    if array.dtype.kind not in kinds:
        raise TypeError(f"{name} needs {'' if 'c' in kinds else 'real '}numbers, not {array.dtype}")
    return array


def numbers(name: str, value: Any, kinds: str = "biuf") -> Expression:
    """An array of numbers that has at least one axis."""
    array = filterable(name, value, kinds)
    if not array.ndim:
        raise ValueError(f"{name} needs an array that has axes")
    return array


def averageable(name: str, value: Any) -> Expression:
    """An array of real or complex numbers that are not labels."""
    array = filterable(name, value, "biufc")
    if array.meta.kind == "labels":
        raise ValueError(
            f"labels are never averaged; to apply {name} to the numbers anyway, use "
            '.with_meta(kind="image")'
        )
    return array


def one_axis(array: Expression, axis: Any) -> int:
    """The axis of a filter that has only one. By default it is the last spatial axis."""
    if not isinstance(axis, str | int | np.integer):
        raise TypeError(f"axis must be one axis's number or name, not {axis!r}")
    if not isinstance(axis, _DefaultAxis) or array.ndim <= 1:
        return array.axis_number(axis)
    if not (spatial := array.meta.spatial_axes):
        raise ValueError(f"none of the axes {array.meta.names} is space; choose one with axis=")
    array.meta.warn_of_mixing(spatial[-1:])
    return spatial[-1]


def output_dtype(output: Any, usual: np.dtype[Any]) -> np.dtype[Any]:
    dtype = as_dtype(output, usual)
    # SciPy promotes a type, and refuses a type's name.
    if usual.kind == "c" and dtype.kind in "biuf" and not isinstance(output, str):
        warn(f"promoting specified output dtype to complex, since {dtype} cannot hold the result")
        dtype = np.promote_types(dtype, np.complex64)
    if dtype.kind not in ("c" if usual.kind == "c" else "biuf"):
        raise TypeError(
            f"output must be a {'complex' if usual.kind == 'c' else 'real'} dtype, not {dtype}"
        )
    return dtype


def border_mode(mode: Any) -> str:
    if not isinstance(mode, str) or mode not in _MODES:
        raise ValueError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")
    return _MODES[mode]


def constant_of(cval: Any) -> float:
    if np.ndim(cval) or np.asarray(cval).dtype.kind not in "biuf":
        raise TypeError(f"cval must be a real number, not {cval!r}")
    number = np.asarray(cval).item()
    # A large id stays an integer, since the nearest float is another id.
    return number if isinstance(number, int) and abs(number) > 2**53 else float(number)


def integer(name: str, value: Any) -> int:
    """A single whole number of any size, which may be negative."""
    if np.ndim(value) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be a whole number, not {value!r}")
    return operator.index(value)


def whole_number(name: str, value: Any, least: int = 0) -> int:
    try:
        number = operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be whole numbers, not {value!r}") from None
    if not least <= number <= MAX_HALO:
        raise ValueError(f"{name} must be from {least:,} to {MAX_HALO:,}, not {number:,}")
    return number


def spread(array: Expression, name: str, value: Any, acted: Sequence[int]) -> dict[int, Any]:
    """A second argument, such as `mode`, for each of the axes that `sigma` or `size` acts on."""
    if not isinstance(value, Mapping) and np.ndim(value) == 0:
        return dict.fromkeys(acted, value)
    if not isinstance(value, Mapping) and len(value) == len(acted):
        return dict(zip(acted, value))
    found = per_axis(array, name, value)
    if name in ("order", "origin"):
        if odd := [axis for axis, own in found.items() if own and axis not in acted]:
            raise ValueError(
                f"{name} is {found[odd[0]]} for axis {odd[0]}, which is not filtered; give that "
                "axis a sigma or a size too"
            )
        found = dict.fromkeys(acted, 0) | found
    if missing := [axis for axis in acted if axis not in found]:
        raise ValueError(f"{name} has no entry for axis {missing[0]}")
    return found


def origin_in(origin: Any, size: int) -> int:
    shift = whole_number("origin", origin, -MAX_HALO)
    if not -(size // 2) <= shift <= (size - 1) // 2:
        raise ValueError(f"origin must be from {-(size // 2)} to {(size - 1) // 2}, not {origin}")
    return shift


def expanded(
    array: Expression, name: str, kernel: Any, origin: Any, axes: Any
) -> tuple[Values, Shape]:
    """A copy of a kernel, with length 1 along the axes that it does not act on, and its origins."""
    if (size := getattr(kernel, "size", 0)) > MAX_FOOTPRINT_SIZE:
        raise ValueError(f"{name} has {size:,} values, and the limit is {MAX_FOOTPRINT_SIZE:,}")
    kernel = np.array(kernel)
    meant = array.meta.axes_for(kernel.ndim) if axes is None else None
    acted = list(meant or mixed_axes(array, axes))
    if array.ndim and not kernel.ndim:
        raise ValueError(f"{name} must be an array, such as np.ones({(3,) * len(acted)})")
    if kernel.ndim != len(acted) or not kernel.size:
        raise ValueError(
            f"{name} has the shape {kernel.shape}, and is to act on {len(acted)} axes; choose "
            "those with axes="
        )
    if acted != sorted(acted):
        # SciPy's filters disagree on which of the kernel's axes goes with which of such `axes`.
        raise ValueError(f"with {name}, give axes in the array's order, not as {tuple(acted)}")
    kernel = np.expand_dims(kernel, [axis for axis in range(array.ndim) if axis not in acted])
    origins = spread(array, "origin", origin, acted)
    return kernel, tuple(origin_in(origins.get(i, 0), n) for i, n in enumerate(kernel.shape))


def mirrored(origins: Shape, shape: Shape) -> Shape:
    """The origins of a kernel once it is flipped along all its axes."""
    return tuple(-origin - (1 - length % 2) for origin, length in zip(origins, shape))


def neighbours(rank: int, connectivity: int) -> Values:
    """SciPy's `generate_binary_structure`."""
    return np.asarray(np.abs(np.indices((3,) * rank) - 1).sum(axis=0) <= connectivity)


def steps_of(kernel: Values, origins: Shape) -> Values:
    """The step to each neighbour in a structure, as a row each, in C order."""
    steps = np.argwhere(kernel) - np.array(kernel.shape, int) // 2 - np.array(origins, int)
    return np.asarray(steps[steps.any(axis=1)])


def connections(steps: Values) -> tuple[list[int], int | None]:
    """The axes along which `steps` join, and their connectivity.

    That is None unless `generate_binary_structure` gives those steps for those axes.
    """
    joined = np.flatnonzero(steps.any(axis=0)).tolist()
    if not joined or np.abs(steps).max() > 1:
        return joined, None
    connectivity = int(np.abs(steps).sum(axis=1).max())
    is_usual = len(steps) + 1 == neighbours(len(joined), connectivity).sum()
    return joined, connectivity if is_usual else None


def in_place_of(array: Expression, node: Node, kind: str | None = None) -> Expression:
    """The values of `node`, with the axes and the place in space of `array`."""
    return Expression(node, replace(array.meta, kind=kind or array.meta.kind).with_new_values())
