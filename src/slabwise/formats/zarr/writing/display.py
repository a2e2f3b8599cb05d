"""Finds each channel's display limits while an image is being written."""

from __future__ import annotations

import base64
import contextlib
import math
import threading
import zlib
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.formats.metadata.display import (
    RED_GREEN_BLUE,
    default_display,
    usual_limits,
)
from slabwise.formats.metadata.record import Json
from slabwise.formats.zarr.documents import V2_ATTRIBUTES, Entry, read_entry, write_json
from slabwise.geometry.coverage import common, within
from slabwise.geometry.metadata.space import Meta
from slabwise.geometry.regions import Box, Shape, box_shape, crop
from slabwise.graph.node import Values
from slabwise.graph.reader import ChannelDisplay
from slabwise.storage.stores import join

_SAMPLES = 2**18
_OPACITY = ChannelDisplay("FFFFFF", None, False)


class DisplayLimits:
    """Collects each channel's exact finite range, and samples for its percentiles.

    The samples lie on a fixed lattice, so the limits do not depend on how the work was divided.
    """

    def __init__(self, shape: Shape, meta: Meta, dtype: np.dtype[np.generic]) -> None:
        self._axis = meta.find("c")
        self._count = 1 if self._axis is None else shape[self._axis]
        self._meta, self._dtype = meta, dtype
        steps = [1] * len(shape)

        def lengths() -> list[int]:
            return [
                1 if i == self._axis else -(-n // s) for i, (n, s) in enumerate(zip(shape, steps))
            ]

        while math.prod(lengths()) > max(_SAMPLES // self._count, 1):
            longest = int(np.argmax(lengths()))
            steps[longest] += max(steps[longest] // 2, 1)
        self._steps, self._lock = steps, threading.Lock()
        self._samples = np.full([-(-n // s) for n, s in zip(shape, steps)], np.nan)
        self._ranges = np.tile([np.inf, -np.inf], (self._count, 1))

    def see(self, box: Box, values: Values) -> None:
        on_lattice = (slice(-b.start % step, None, step) for b, step in zip(box, self._steps))
        self._samples_in(box)[...] = crop(values, tuple(on_lattice))
        first = 0 if self._axis is None else box[self._axis].start
        for channel, part in enumerate(self._by_channel(values), first):
            low, high = part.min(), part.max()
            if not (np.isfinite(low) and np.isfinite(high)):
                is_finite = np.isfinite(part)
                low, high = (
                    part.min(initial=np.inf, where=is_finite),
                    part.max(initial=-np.inf, where=is_finite),
                )
            with self._lock:
                known = self._ranges[channel]
                known[:] = min(known[0], float(low)), max(known[1], float(high))

    def _samples_in(self, box: Box) -> Values:
        pairs = zip(box, self._steps)
        return crop(
            self._samples, tuple(slice(-(-b.start // s), -(-b.stop // s)) for b, s in pairs)
        )

    def note(self, box: Box) -> list[str]:
        """What it has seen of a box, for another to `add`."""
        parts = self._ranges, self._samples_in(box)
        return [
            base64.b64encode(zlib.compress(part.astype("<f8").tobytes(), 1)).decode()
            for part in parts
        ]

    def add(self, box: Box, note: list[str]) -> None:
        ranges, samples = (np.frombuffer(zlib.decompress(base64.b64decode(t)), "<f8") for t in note)
        place = self._samples_in(box)
        place[...] = samples.reshape(place.shape)
        self._ranges[:, 0] = np.minimum(self._ranges[:, 0], ranges[::2])
        self._ranges[:, 1] = np.maximum(self._ranges[:, 1], ranges[1::2])

    def _by_channel(self, values: Values) -> Values:
        return values[None] if self._axis is None else np.moveaxis(values, self._axis, 0)

    def _window(self, channel: int) -> Json:
        low, high = self._ranges[channel].tolist()
        low, high = (0.0, 1.0) if low > high else (low, high if high > low else low + 1)
        start, end = usual_limits(self._by_channel(self._samples)[channel])
        start, end = (start, end) if start < end else (low, high)
        return {"min": low, "max": high, "start": start, "end": end}

    def _colour_window(self, windows: list[Json]) -> Json:
        """Red, green and blue keep their hues only under common limits that begin at black."""
        if self._dtype == np.uint8:
            return {"min": 0.0, "max": 255.0, "start": 0.0, "end": 255.0}
        lows = {name: min(0.0, *(each[name] for each in windows)) for name in ("min", "start")}
        return lows | {name: max(each[name] for each in windows) for name in ("max", "end")}

    def omero(self) -> Json:
        windows = [self._window(number) for number in range(self._count)]
        displays = [
            default_display(number, self._count, self._dtype) for number in range(self._count)
        ]
        if self._axis is not None and self._meta.axes[self._axis].is_colour:
            windows = [self._colour_window(windows[:3])] * self._count
            displays = [
                *(ChannelDisplay(colour, None, True) for colour in RED_GREEN_BLUE),
                _OPACITY,
            ]
        channels = []
        for number, (display, window) in enumerate(zip(displays, windows)):
            channel: Json = {"active": display.is_visible, "color": display.colour}
            if self._meta.channel_names:
                channel["label"] = self._meta.channel_names[number]
            channels.append(channel | {"window": window})
        return {
            "channels": channels,
            "rdefs": {"model": "greyscale" if self._count == 1 else "color"},
        }


class FirstLimits:
    """Finds the display limits of an image that was saved dark, from an update's values."""

    def __init__(self, image: Entry, meta: Meta, box: Box, dtype: np.dtype[Any]) -> None:
        self._image, axis = image, meta.find("c")
        self._first = 0 if axis is None else box[axis].start
        self._limits = DisplayLimits(box_shape(box), replace(meta, channel_names=None), dtype)

    @classmethod
    def of(
        cls, image: Entry | None, meta: Meta, box: Box, dtype: np.dtype[Any]
    ) -> FirstLimits | None:
        """None unless the image has a channel without limits of its own."""
        channels = _channels(image) if image else []
        return cls(image, meta, box, dtype) if image and any(map(_is_flat, channels)) else None

    def see(self, own: Box, box: Box, values: Values) -> None:
        """`own` is the part of the written boxes that holds the update's values."""
        if part := common(own, box):
            self._limits.see(within(part, own), crop(values, within(part, box)))

    def store(self) -> bool:
        """Returns whether the image's metadata has changed."""
        image = read_entry(self._image.store, self._image.key) or self._image
        pairs = zip(_channels(image)[self._first :], self._limits.omero()["channels"])
        changed = [(old, new) for old, new in pairs if _is_flat(old) and not _is_flat(new)]
        for old, new in changed:
            old["window"] = new["window"]
        if changed and image.zarr_format == 3:
            write_json(
                image.store, image.document_key, image.document | {"attributes": image.attrs}
            )
        elif changed:
            write_json(image.store, join(image.key, V2_ATTRIBUTES), image.attrs)
        return bool(changed)


def _channels(image: Entry) -> list[Json]:
    with contextlib.suppress(KeyError, TypeError):
        return [
            own for own in image.attrs.get("ome", image.attrs)["omero"]["channels"] if own["window"]
        ]
    return []


def _is_flat(channel: Json) -> bool:
    """Whether its window is the one that a channel of zeros gets."""
    return bool(channel["window"] == {"min": 0, "max": 1, "start": 0, "end": 1})
