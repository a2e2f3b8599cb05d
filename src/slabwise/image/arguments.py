"""Spreads an operation's arguments over the axes that it acts on."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.array.wrapping import is_lazy
from slabwise.geometry.interpolation.sampling import MODES
from slabwise.geometry.interpolation.splines import MAX_ORDER, Floats
from slabwise.geometry.messages.remedies import spelled
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.space import Meta
from slabwise.graph.reader import native

MAX_COORDINATE = 1e15


def per_axis(array: Expression, name: str, value: Any, axes: Any = None) -> dict[int, Any]:
    """One value for all of `axes`, one for each of them or of all axes, or a dict by axis.

    `axes` are by default the spatial ones.
    """
    if isinstance(value, Mapping):
        if axes is not None:
            raise ValueError(f"{name} names its axes, so leave axes= out")
        return {array.axis_number(axis): item for axis, item in value.items()}
    if np.ndim(value) == 0:
        return dict.fromkeys(mixed_axes(array, axes), value)
    if np.ndim(value) > 1:
        hint = "; give an array as footprint=" if name == "size" else ""
        raise TypeError(f"{name} must be a number or one per axis, not an array{hint}")
    acted = array.meta.spatial_axes if axes is None else array.axis_numbers(axes)
    meant = array.meta.axes_for(len(value)) if axes is None else acted
    if meant is not None and len(meant) == len(value):
        return dict(zip(meant, value))
    some = "" if len(acted) == array.ndim else f", of which it acts on {len(acted)}"
    raise ValueError(f"{name} has {len(value)} entries, but the array has {array.ndim} axes{some}")


def mixed_axes(array: Expression, axes: Any = None) -> tuple[int, ...]:
    """The axes along which an operation mixes values: the user's `axes`, or the spatial ones."""
    if axes is not None:
        return array.axis_numbers(axes)
    spatial = array.meta.spatial_axes
    if array.ndim and not spatial:
        warn(
            f"none of the axes {array.meta.names} is space, so nothing is done along them; give a "
            f"value for each axis, or list those that are space with {spelled('spatial')}"
        )
    array.meta.warn_of_mixing(axis for axis in spatial if array.shape[axis] > 1)
    return spatial


def channel_axes(meta: Meta) -> list[int]:
    """The axes that a user's function gets whole: the channels, and then the colours."""
    named = [i for i, name in enumerate(meta.usual_names) if name == "c"]
    return named + [i for i, axis in enumerate(meta.axes) if axis.is_colour and i not in named]


def as_dtype(output: Any, usual: np.dtype[Any]) -> np.dtype[Any]:
    """The dtype that SciPy's `output` names. An array to fill, which SciPy takes, is refused."""
    if isinstance(output, np.ndarray) or (is_lazy(output) and not isinstance(output, type)):
        raise TypeError("arrays are immutable, so output can only be a dtype; use the result")
    return usual if output is None else native(np.dtype(output))


def positive(name: str, value: Any) -> float:
    if isinstance(value, str | bytes | bool) or not np.isrealobj(value):
        raise TypeError(f"{name} must be numbers, not {value!r}")
    if not 0 < (number := float(value)) < np.inf:
        raise ValueError(f"{name} must be positive and finite, not {number:g}")
    return number


def finite(name: str, value: Any) -> Floats:
    """Checked coordinates, shifts or matrices. Beyond the limit, float64 is too coarse for them."""
    if (given := np.asarray(value)).dtype.kind not in "biuf":
        raise TypeError(f"{name} must be real numbers, not {value!r}")
    if not (is_fine := np.abs(numbers := given.astype(float)) < MAX_COORDINATE).all():
        found = numbers[~is_fine].flat[0]
        raise ValueError(f"{name} must be finite and below {MAX_COORDINATE:.0e}, not {found:g}")
    return numbers


def spline_order(array: Expression, order: Any, usual: int) -> int:
    """The checked order, or `usual` if it is None. Labels need 0, and masks get 0 by default."""
    is_labels = array.meta.kind == "labels"
    order = (0 if is_labels or array.dtype == bool else usual) if order is None else order
    if not isinstance(order, int | np.integer) or not 0 <= order <= MAX_ORDER:
        raise ValueError(f"order must be a whole number from 0 to {MAX_ORDER}, not {order}")
    if order and is_labels:
        raise ValueError(
            f"labels are never interpolated, so order must be 0, not {order}; to interpolate the "
            'numbers anyway, use .with_meta(kind="image")'
        )
    if order and array.dtype.kind not in "biufc":
        raise TypeError(f"only numbers can be interpolated, not {array.dtype}; use order=0")
    return int(order)


def check_mode(mode: Any, cval: Any) -> None:
    if mode not in MODES:
        raise ValueError(f"mode must be one of {', '.join(MODES)}, not {mode!r}")
    if np.ndim(cval) or np.asarray(cval).dtype.kind not in "biufc":
        raise TypeError(f"cval must be a number, not {cval!r}")


def can_hold(dtype: np.dtype[Any], number: Any) -> bool:
    """Whether `dtype` can hold the number. A float dtype may round it, but may not overflow."""
    if dtype.kind != "c" and np.imag(number):
        return False
    with np.errstate(invalid="ignore", over="ignore"):
        value = np.asarray(number if dtype.kind == "c" else np.real(number)).astype(dtype)
    if dtype.kind in "biu":
        return bool(value.item() == number)
    return bool(np.isfinite(value) or not np.isfinite(complex(number)))
