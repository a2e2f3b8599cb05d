"""Turns planes into a picture: colours, outlines, a scale bar and captions."""

from __future__ import annotations

import math
import unicodedata
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from slabwise.geometry.metadata.units import symbol
from slabwise.graph.node import Values

BACKGROUND = (40, 40, 40)
GAP = 8
_FONT_SIZE = 13
_LINE = 20
_LEAST_WIDTH = 240
_LABEL_OPACITY = 0.3


class Panel(NamedTuple):
    """One coloured plane of a snapshot."""

    pixels: Values
    """Rows, columns, and red, green and blue from 0 to 1."""
    sides: str = ""
    """The letters for its top and its left, if it shows a patient."""


def add_channel(pixels: Values, plane: Values, limits: tuple[float, float], colour: str) -> None:
    with np.errstate(all="ignore"):
        light = (plane.astype(float) - limits[0]) / (limits[1] - limits[0])
    pixels += np.nan_to_num(light.clip(0, 1))[..., None] * np.divide(
        list(bytes.fromhex(colour)), 255
    )
    np.minimum(pixels, 1, out=pixels)


def add_labels(pixels: Values, plane: Values) -> None:
    """A tint with a solid outline. Steps of the golden ratio keep neighbouring ids' hues apart."""
    hues = (plane.astype(np.uint64) * np.uint64(0x9E3779B97F4A7C15)) / 2.0**64
    colours = np.clip(np.abs((hues[..., None] * 6 + (0, 4, 2)) % 6 - 3) - 1, 0.15, 1)
    around = np.pad(plane, 1, "edge")
    neighbours = around[:-2, 1:-1], around[2:, 1:-1], around[1:-1, :-2], around[1:-1, 2:]
    is_edge = np.any([plane != other for other in neighbours], 0)
    pixels += (np.where(is_edge, 1, _LABEL_OPACITY) * (plane != 0))[..., None] * (colours - pixels)


def bar_length(longest: float) -> float:
    """The greatest round length up to `longest`.

    >>> bar_length(37), bar_length(0.9)
    (20.0, 0.5)
    """
    power = 10.0 ** math.floor(math.log10(longest))
    return max(step * power for step in (1, 2, 5) if step * power <= longest * (1 + 1e-9))


def sheet(
    rows: Sequence[Sequence[Panel]], pixel_size: float, unit: str | None, caption: str
) -> Image.Image:
    """The panels, and below them a scale bar and the caption."""
    heights = [max(len(panel.pixels) for panel in row) + GAP for row in rows]
    width = max(sum(panel.pixels.shape[1] + GAP for panel in row) for row in rows) + GAP
    picture = Image.new(
        "RGB", (max(width, _LEAST_WIDTH), sum(heights) + GAP + 2 * _LINE), BACKGROUND
    )
    draw, font = ImageDraw.Draw(picture), ImageFont.load_default(_FONT_SIZE)
    top = GAP
    for row, height in zip(rows, heights):
        left = GAP
        for panel in row:
            part = Image.fromarray(np.rint(panel.pixels * 255).astype(np.uint8))
            picture.paste(part, (left, top))
            places = (left + part.width // 2, top + GAP), (left + GAP, top + part.height // 2)
            for letter, place in zip(panel.sides, places):
                draw.text(place, letter, "yellow", font, "mm")
            left += part.width + GAP
        top += height
    length = bar_length(pixel_size * max(width, _LEAST_WIDTH) / 4)
    end = GAP + round(length / pixel_size)
    draw.rectangle((GAP, top + 5, end - 1, top + 9), "white")
    draw.text((end + GAP, top), _plain(f"{length:g} {symbol(unit) or unit or 'px'}"), "white", font)
    draw.text((GAP, top + _LINE), _plain(caption), "silver", font)
    return picture


def _plain(text: str) -> str:
    """Pillow's own font has only ASCII."""
    text = unicodedata.normalize("NFKD", text.replace("µ", "u").replace("Å", "angstrom"))
    return "".join(c if c.isascii() else "?" for c in text if not unicodedata.combining(c))
