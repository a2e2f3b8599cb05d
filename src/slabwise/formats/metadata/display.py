"""The colour and the limits of a channel whose file states none."""

from __future__ import annotations

import numpy as np

from slabwise.graph.node import Values
from slabwise.graph.reader import ChannelDisplay

_PERCENTILES = (0.1, 99.9)
_COLOURS = ("00FF00", "FF00FF", "00FFFF", "FFFF00", "FF0000", "0000FF")
RED_GREEN_BLUE = ("FF0000", "00FF00", "0000FF")
_CHANNELS_SHOWN = 4


def default_display(channel: int, count: int, dtype: np.dtype[np.generic]) -> ChannelDisplay:
    is_colour = count == 3 and dtype == np.uint8
    colours = ("FFFFFF",) if count == 1 else RED_GREEN_BLUE if is_colour else _COLOURS
    return ChannelDisplay(colours[channel % len(colours)], None, channel < _CHANNELS_SHOWN)


def usual_limits(samples: Values) -> tuple[float, float]:
    """The range of the finite samples, less the rare extremes. Zeros if there are none."""
    finite = samples[np.isfinite(samples)]
    low, high = np.percentile(finite, _PERCENTILES, method="nearest") if finite.size else (0, 0)
    return float(low), float(high)
