"""How an item's patches are padded and augmented, and its labels put into levels."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from slabwise.geometry.regions import Shape
from slabwise.graph.node import Values
from slabwise.image.arguments import can_hold
from slabwise.training.augmenting.intensities import change_intensities
from slabwise.training.augmenting.placing import drawn_placement
from slabwise.training.augmenting.recipe import Augment
from slabwise.training.augmenting.warping import Warp
from slabwise.training.images import PAD_MODES, Image, Pad, Subject
from slabwise.training.items import Draw, Item, Levels
from slabwise.training.subjects import naming


class Padding:
    """What lies outside each image: a number, or one of NumPy's modes."""

    def __init__(self, pad: Any) -> None:
        self.by_name = (
            {name: _checked(own) for name, own in pad.items()} if isinstance(pad, Mapping) else {}
        )
        self._usual = 0 if isinstance(pad, Mapping) else _checked(pad)

    def of(self, image: Image, dtype: np.dtype[Any] | None = None) -> Pad:
        """For a patch of `dtype`, by default the image's. Labels get only a number of their own."""
        is_spared = image.is_discrete and not isinstance(self._usual, str)
        pad = self.by_name.get(image.name, 0 if is_spared else self._usual)
        dtype = image.dtype if dtype is None else dtype
        if pad and not isinstance(pad, str) and not can_hold(dtype, pad):
            raise ValueError(
                f"subject {image.number}: {image} is {dtype}, which cannot hold the padding "
                f"{pad}; convert it in prepare, with .astype()"
            )
        return pad

    def check_names(self, subject: Subject) -> None:
        if odd := [name for name in self.by_name if name not in subject._images]:
            raise ValueError(f"pad names {odd[0]!r}, but the images are {list(subject._images)}")


def _checked(pad: Any) -> Pad:
    if isinstance(pad, int | float | np.integer | np.floating):
        return np.array(pad).item()  # type: ignore[no-any-return]
    if not isinstance(pad, str) or pad not in PAD_MODES:
        raise ValueError(f"pad must be a number or one of {', '.join(PAD_MODES)}, not {pad!r}")
    return 0 if pad == "constant" else pad


def augmented(draw: Draw, margin: Shape, recipe: Augment, padding: Padding) -> Item:
    """The patches with their margin, and the matrix of those without."""
    subject, rng = draw.subject, draw.rng
    if "matrix" in subject:
        raise ValueError(f"subject {subject._number}: items have their own 'matrix'; rename yours")
    placement = drawn_placement(recipe, subject._first, draw.corner, draw.size, margin, rng)
    warp, item = Warp(placement, draw.size, margin), {"matrix": placement.matrix}
    for name, image in subject._images.items():
        with naming(image.number, name, image.file):
            dtype = _augmented_dtype(image)
            item[name] = patch = warp.patch(image, pad := padding.of(image, dtype), dtype)
            if image.is_discrete:
                continue
            if not (isinstance(pad, str) or np.isfinite(pad)):
                raise ValueError(f"an image that is augmented cannot be padded with {pad}")
            if image.dtype.kind == "f" and not np.isfinite([patch.min(), patch.max()]).all():
                raise ValueError("a patch holds NaN or infinity; use np.nan_to_num in prepare")
            for channel in patch:
                change_intensities(recipe, channel, placement, rng)
    return item


def _augmented_dtype(image: Image) -> np.dtype[Any]:
    if image.dtype.kind == "c" or image.dtype.itemsize > 8:
        raise TypeError(f"augmenting needs real numbers of up to 64 bits, not {image.dtype}")
    return image.dtype if image.is_discrete or image.dtype.char == "d" else np.dtype(np.float32)


def in_levels(labels: Values, count: int, rank: int) -> Levels:
    """Each level has every second voxel of the one before, along the last `rank` axes."""
    steps: Any = ((..., *[slice(None, None, 2**level)] * rank) for level in range(count))
    return Levels(np.ascontiguousarray(np.asarray(labels)[step]) for step in steps)
