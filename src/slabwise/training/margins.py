"""Crops the margin from what a transform returns, also from arrays at another scale."""

from __future__ import annotations

import math
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Shape
from slabwise.training.images import LARGEST_MATRIX

_SHRINKINGS = (1, 2, 3, 4, 8, 16, 32)


def _is_scaled(lengths: Shape, size: Shape) -> bool:
    """Whether the lengths are all multiples of the size, or all usual parts, perhaps rounded."""
    pairs = list(zip(lengths, size))
    return all(n % edge == 0 for n, edge in pairs) or all(
        any(n in (edge // k, -(-edge // k)) for k in _SHRINKINGS) for n, edge in pairs
    )


class Margin(NamedTuple):
    """The extra border that a transform gets around a patch, and that is cropped afterwards."""

    widths: Shape
    wide: Shape
    """The size of a patch with its margin."""

    @property
    def size(self) -> Shape:
        return tuple(n - 2 * width for n, width in zip(self.wide, self.widths))

    def _lengths(self, value: Any) -> Shape:
        return tuple(getattr(value, "shape", ())[-len(self.wide) :])

    def cropped(
        self, item: Mapping[str, Any], given: Mapping[str, Any], images: Container[str]
    ) -> dict[str, Any]:
        """`item` is what the transform made of `given`, in which `images` name the patches."""
        arrays = (*item.values(), *given.values())
        patches = [value for value in arrays if self._lengths(value) == self.wide]
        cropped = {}
        for name, value in item.items():
            is_wide = self._lengths(value) == self.wide
            if name in images and not (is_wide or isinstance(value, list | tuple)):
                raise ValueError(
                    f"with a margin the transform must keep the size {self.wide}, but made "
                    f"{name!r} {self._lengths(value)}"
                )
            is_plain = name in given and name not in images and not is_wide
            cropped[name] = value if is_plain else self._crop(name, value, patches)
        return cropped

    def _middle(self, value: Any) -> Any:
        lengths = self._lengths(value)
        widths = [n * width // wide for n, width, wide in zip(lengths, self.widths, self.wide)]
        return value[(..., *(slice(width, n - width) for width, n in zip(widths, lengths)))]

    def _crop(self, name: str, value: Any, patches: Sequence[Any]) -> Any:
        if type(value) in (list, tuple):
            return type(value)(self._crop(name, level, patches) for level in value)
        if type(value) is dict:
            return {key: self._crop(name, level, patches) for key, level in value.items()}
        if (lengths := self._lengths(value)) == self.wide:
            return self._middle(value)
        if not self._is_a_level(value):
            return value
        made = f"the transform got patches of {self.wide} and made {name!r} {lengths}"
        remedy = "return it at the full size and shrink it in the batch, or change the margin"
        if self._is_cropped_shape(lengths):
            if self._is_sampled_from(value, map(self._middle, patches)):
                return value
            if not self._is_sampled_from(value, patches):
                doubt = f"{made}, which it could be with the margin {self.widths} or without"
                if lengths != self.size:
                    raise ValueError(f"{doubt}; {remedy}")
                warn(f"{doubt}. It is left as it is; otherwise {remedy}")
                return value
        if any(n * width % wide for n, width, wide in zip(lengths, self.widths, self.wide)):
            raise ValueError(
                f"{made}, in which the margin {self.widths} is no whole number of voxels; {remedy}"
            )
        return self._middle(value)

    def _is_a_level(self, value: Any) -> bool:
        """Whether it looks like the patch at another scale, and not like matrices or a vector."""
        shape, rank = tuple(getattr(value, "shape", ())), len(self.wide)
        voxels = math.prod(shape[-rank:])
        is_image = voxels > 1 if len(shape) > rank else voxels > LARGEST_MATRIX
        if rank == 2 and len(shape) > 2 and shape[0] > 1 and shape[-2:] in ((3, 3), (4, 4)):
            return False
        return len(shape) >= rank and is_image and _is_scaled(shape[-rank:], self.wide)

    def _is_cropped_shape(self, lengths: Shape) -> bool:
        """Whether a patch without its margin, halved some times, has this shape too."""
        return all(
            edge % n == 0 and (edge // n).bit_count() == 1 for n, edge in zip(lengths, self.size)
        )

    def _is_sampled_from(self, value: Any, patches: Iterable[Any]) -> bool:
        """Whether the transform has taken every n-th voxel of one of these."""
        for patch in patches:
            pairs = zip(self._lengths(value), self._lengths(patch))
            steps = (slice(0, None, max(edge // n, 1)) for n, edge in pairs)
            if np.array_equal(patch[(..., *steps)], value):
                return True
        return False
