"""A small picture of an image's middle plane, from a bounded part of it."""

from __future__ import annotations

import io

import numpy as np
from PIL import Image

from slabwise.array.expression import Expression
from slabwise.server.scenes import FIRST_VIEW_EDGE
from slabwise.viewer.pictures import drawing
from slabwise.viewer.scene import compose, first_point, limits_of

EDGE = 256


def thumbnail(name: str, array: Expression) -> bytes:
    """A PNG, turned as the viewer shows the image, whose longer side has `EDGE` pixels."""
    frame, pictures = compose([(name, array)])
    first, pixels = pictures[0], None
    point = first_point(frame.names, first.array.shape)
    for picture in (picture for picture in pictures if picture.display.is_visible):
        plane = picture.middle_of_plane(point, FIRST_VIEW_EDGE)
        extent = np.abs([axis.spacing for axis in picture.levels[-1].meta.axes[-2:]]) * plane.shape
        sides = np.maximum(np.rint(extent * EDGE / extent.max()), 1).astype(int)
        places = (
            (2 * np.arange(side) + 1) * n // (2 * side) for side, n in zip(sides, plane.shape)
        )
        small = plane[np.ix_(*places)]
        pixels = np.zeros((*small.shape, 3)) if pixels is None else pixels
        if picture.is_labels:
            drawing.add_labels(pixels, small)
        else:
            limits = picture.display.limits or limits_of(small.ravel())
            drawing.add_channel(pixels, small, limits, str(picture.display.colour))
    pixels = np.zeros((1, 1, 3)) if pixels is None else pixels
    for axis, name in enumerate(frame.names[-2:]):
        if not frame.do_indices_rise(name):
            pixels = np.flip(pixels, axis)
    if frame.shown_order() != frame.names:
        pixels = pixels.swapaxes(0, 1)
    Image.fromarray(np.rint(pixels * 255).astype(np.uint8)).save(file := io.BytesIO(), "PNG")
    return file.getvalue()
