"""Finds each frame's drift by phase correlation."""

from __future__ import annotations

import functools
import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from slabwise.array.core import Array
from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.routines import rearranging
from slabwise.array.wrapping import from_node, to_expression
from slabwise.engine.run.jobs import run_passes
from slabwise.geometry.interpolation.splines import Floats
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Region, Shape
from slabwise.graph.barriers.passes import Constraints, Context, Fold, Passes
from slabwise.graph.node import Node, Run, Values
from slabwise.image import filter_arguments as read
from slabwise.image.transform.downscale import downscale
from slabwise.image.transform.drift import frame_axis

LARGEST_FRAME_SIZE = 2**22
_BYTES_PER_VALUE = 40
_MOST_ROUNDS = 3
_FEWEST_WAVES = 2
"""Frequencies with fewer waves across the frame count for little."""
_ABOVE_NOISE, _NOISE_SAMPLES = 1000, 2**12


def _spectrum(values: Values) -> Values:
    """A window keeps the frame's edges, which do not move, from counting as content."""
    from scipy import fft

    values = values - values.mean()
    for axis, n in enumerate(values.shape):
        window = np.sin(np.pi * (np.arange(n, dtype="f4") + 0.5) / n)
        values *= window.reshape(-1, *[1] * (values.ndim - 1 - axis))
    return np.asarray(fft.rfftn(values / (np.abs(values).max() or 1)))


def _cross_power(reference: Values, frame: Values) -> Values:
    """Only the frequencies that stand far above the noise are whitened, and only halfway.

    The lowest are left out, since uneven lighting does not move with the content.
    """
    product = _spectrum(reference) * _spectrum(frame).conj()
    strengths = np.abs(product)
    noise = np.median(strengths.reshape(-1)[:: strengths.size // _NOISE_SAMPLES | 1])
    product /= np.sqrt(strengths + np.float32(_ABOVE_NOISE * noise + 1e-30))
    waves = [np.minimum(np.arange(m), n - np.arange(m)) for m, n in zip(product.shape, frame.shape)]
    lowest = [np.flatnonzero(own <= 3 * _FEWEST_WAVES) for own in waves]
    squares = sum(np.ix_(*(own[some] ** 2 for own, some in zip(waves, lowest))))
    product[np.ix_(*lowest)] *= np.expm1(-squares / _FEWEST_WAVES**2) ** 2
    return np.asarray(product)


def _between_voxels(power: Values, shape: Shape) -> Floats:
    """The correlation's peak near 0, which a small Fourier sum gives on ever finer grids."""
    best = np.zeros(len(shape))
    for step in (0.2, 0.04, 0.008):
        tried, values = step * np.array([0, 1, -1, 2, -2, 3, -3, 4, -4]), power
        for axis, n in enumerate(shape):
            is_halved = axis == len(shape) - 1
            frequencies = (np.fft.rfftfreq if is_halved else np.fft.fftfreq)(n)
            waves = np.exp(2j * np.pi * np.outer(frequencies, best[axis] + tried))
            # The highest frequency has no direction, and half of the last axis is left out.
            waves[np.abs(frequencies) == 0.5] = 0
            waves[1:] *= 2 if is_halved else 1
            values = np.einsum("i...,ij->...j", values, waves.astype(power.dtype))
        best += tried[list(np.unravel_index(values.real.argmax(), values.shape))]
    return best


def shift_between(reference: Values, frame: Values) -> Floats:
    """What moves `frame` onto `reference`, or NaN if one is blank.

    Each round cuts both down to what they have in common, since the window pulls towards no shift.
    """
    from scipy import fft

    total = np.zeros(frame.ndim, int)
    if not (np.ptp(reference) and np.ptp(frame)):
        return total + np.nan
    for rounds_left in range(_MOST_ROUNDS, -1, -1):
        a, b = (
            values[tuple(slice(max(at, 0), n + min(at, 0)) for at, n in zip(move, frame.shape))]
            for values, move in ((reference, total), (frame, -total))
        )
        power, shape = _cross_power(a, b), np.array(a.shape)
        peak = np.array(np.unravel_index(fft.irfftn(power, a.shape).argmax(), a.shape))
        if not (rounds_left and peak.any()):
            break
        total += np.where(peak > shape // 2, peak - shape, peak)
    return np.asarray(total + _between_voxels(power, a.shape))


def _finite(frame: Values) -> Values:
    """NaN takes the nearest value, since any other would be a landmark that does not move."""
    from scipy import ndimage

    values = frame.astype(np.float32)
    if (is_missing := ~np.isfinite(values)).all():
        values[...] = 0
    elif is_missing.any():
        values = values[tuple(ndimage.distance_transform_edt(is_missing, None, False, True))]
    return values


def _rows(reference: Values, region: Region, values: Sequence[Values], run: Run) -> list[Any]:
    rows = []
    for number, frame in zip(region[0].as_list(), values[0]):
        run.check()
        rows.append((number, shift_between(reference, _finite(frame))))
    return rows


def _all_rows(reference: Values, inputs: list[Node], context: Context) -> Passes[list[Any]]:
    work_bytes = reference.size * _BYTES_PER_VALUE
    limits = Constraints((1, *reference.shape), fixed_bytes=work_bytes, grace_bytes=2 * work_bytes)
    partial = functools.partial(_rows, reference)
    rows: list[Any] = yield Fold(inputs, partial, operator.iadd, constraints=limits)
    return rows


@explaining_keywords
def find_shifts(movie: Any, reference: int = 0) -> Floats:
    """For each frame, the shift along each spatial axis that puts it on the frame `reference`.

    It reads the movie now, and compares the means of the channels. `sw.shift(movie, shifts)` then
    corrects the drift, which must be less than half a frame.

    >>> import numpy as np, slabwise as sw
    >>> movie = np.stack([sw.balls([at], (40, 40), 4) for at in [(20, 20), (22, 17)]])
    >>> sw.find_shifts(movie).round(1) + 0
    array([[ 0.,  0.],
           [-2.,  3.]])
    """
    array = read.numbers("find_shifts", movie)
    frames, spatial = frame_axis(array)
    count, others = array.shape[frames], set(range(array.ndim)) - {frames, *spatial}
    if not -count <= operator.index(reference) < count:
        raise IndexError(f"reference is frame {reference}, but the movie has {count:,} frames")
    for axis in (array.meta.axes[i] for i in others if array.shape[i] > 1):
        if axis.usual_name != "c" and not axis.is_colour:
            raise ValueError(
                f"each position along {axis.name or 'an unnamed axis'!r} may drift in its own way; "
                "find the shifts of one at a time"
            )
    if not array.node.size:
        raise ValueError(f"the movie has the shape {array.shape}, which is empty")
    ordered = Array(rearranging.transpose(from_node(array.node), [frames, *others, *spatial]))
    if others:
        ordered = ordered.mean(axis=tuple(range(1, 1 + len(others))), dtype="f4")
    lengths, factors = np.array(ordered.shape[1:]), np.ones(len(spatial), int)
    while math.prod(-(-lengths // factors)) > LARGEST_FRAME_SIZE:
        factors[np.argmax(lengths / factors)] += 1
    if factors.max() > 1:
        ordered = downscale(ordered.astype("f4"), [1, *factors])
    passes = functools.partial(_all_rows, _finite(ordered[reference].compute()))
    rows = dict(run_passes([to_expression(ordered).node], passes, "finding shifts"))
    shifts = np.array([rows[number] for number in range(count)]) * factors
    if len(blank := np.flatnonzero(np.isnan(shifts[:, 0]))):
        which = "the reference" if reference % count in blank else f"frame {blank[0]}"
        warn(f"{which} is blank, so {len(blank):,} of the {count:,} frames get a shift of 0")
    return np.asarray(np.nan_to_num(shifts))
