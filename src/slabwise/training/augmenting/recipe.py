"""The public `Augment`, which says which changes happen, how often, and how strongly."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any

import numpy as np

from slabwise.array.migration_hints import explaining_keywords

Range = tuple[float, float]

PROBABILITIES = {
    "rotate": 0.2,
    "scale": 0.2,
    "elastic": 0.2,
    "mirror": 0.5,
    "noise": 0.1,
    "blur": 0.1,
    "brightness": 0.15,
    "contrast": 0.15,
    "low_resolution": 0.125,
    "inverted_gamma": 0.0,
    "gamma": 0.3,
}
"""nnU-Net's, per channel. It blurs and lowers the resolution twice as often, in half of them."""
_NNUNET: dict[str, Any] = {
    "rotate": 30,
    "scale": (0.7, 1.4),
    "mirror": True,
    "noise": (0, 0.1),
    "blur": (0.5, 1),
    "brightness": (0.75, 1.25),
    "contrast": (0.75, 1.25),
    "gamma": (0.7, 1.5),
    "low_resolution": (0.5, 1),
}
_LIMITS: dict[str, Range] = {
    "rotate": (-360, 360),
    "scale": (0.01, 100),
    "elastic": (0, 1000),
    "noise": (0, 1e30),
    "blur": (0, 100),
    "brightness": (0, 1e6),
    "contrast": (0, 1e6),
    "gamma": (0.01, 100),
    "low_resolution": (0.001, 1),
}
_AROUND_ONE = ("brightness", "contrast", "gamma")


class Augment:
    """Random changes for `Patches(augment=)`. Each is a (low, high) range, or one number.

    `rotate=30` turns up to 30 degrees either way about each axis, in physical space, and
    `{"z": 30}` only about z. A `scale` above 1 shrinks objects. `elastic` is the largest
    displacement, in voxels. `mirror` is True, or names the axes. `noise` is a standard deviation,
    `blur` a sigma in voxels, and `low_resolution` the share of the voxels that each axis keeps.
    `probabilities`, such as `{"rotate": 1}`, say how often each happens, or else nnU-Net's do.

    >>> import numpy as np, slabwise as sw
    >>> flip = sw.Augment(mirror="x", probabilities={"mirror": 1})
    >>> sw.Patches([{"image": np.array([[1, 2, 3]])}], (1, 3), augment=flip)[0]["image"]
    array([[[3., 2., 1.]]], dtype=float32)
    """

    @explaining_keywords
    def __init__(
        self,
        *,
        rotate: Any = 0,
        scale: Any = None,
        elastic: Any = None,
        mirror: Any = False,
        noise: Any = None,
        blur: Any = None,
        brightness: Any = None,
        contrast: Any = None,
        gamma: Any = None,
        low_resolution: Any = None,
        probabilities: Mapping[str, float] | None = None,
    ) -> None:
        given = {"scale": scale, "elastic": elastic, "noise": noise, "blur": blur, "gamma": gamma}
        given |= {"brightness": brightness, "contrast": contrast, "low_resolution": low_resolution}
        self._ranges = {name: _range(name, own) for name, own in given.items() if own is not None}
        by_axis = rotate if isinstance(rotate, Mapping) else {None: rotate}
        self._angles = {axis: _angles(own) for axis, own in by_axis.items()}
        """By the name of the axis to turn about, or under None for all."""
        if not isinstance(mirror, bool | np.bool_ | str | list | tuple | None):
            raise TypeError(f'mirror must be True, False, or axes such as "yx", not {mirror!r}')
        self._mirror = mirror
        self._probabilities = PROBABILITIES | _probabilities(probabilities)
        self._suits_patch = False
        """Whether the patch's shape decides the rotation, as it does in nnU-Net."""

    @classmethod
    def nnunet(cls, **changes: Any) -> Augment:
        """nnU-Net's default recipe, with any of the arguments changed, as in `mirror=False`.

        Unless `rotate` is given, a 2D patch turns by any angle, and so does a 3D one within its
        plane if it is less than a third as thick as it is long.
        """
        given = _probabilities(changes.get("probabilities"))
        inverted = {"inverted_gamma": given.get("gamma", PROBABILITIES["gamma"]) / 3}
        recipe = cls(**_NNUNET | changes | {"probabilities": inverted | given})
        recipe._suits_patch = "rotate" not in changes
        return recipe

    def __repr__(self) -> str:
        angles = {"rotate": self._angles.get(None, self._angles)}
        fields: dict[str, Any] = angles | {"mirror": self._mirror} | self._ranges
        if own := dict(sorted(self._probabilities.items() - PROBABILITIES.items())):
            fields["probabilities"] = own
        return f"Augment({', '.join(f'{name}={value!r}' for name, value in fields.items())})"

    def _happens(self, name: str, rng: np.random.Generator) -> bool:
        return bool(rng.random() < self._probabilities[name])

    def _drawn(self, name: str, rng: np.random.Generator, count: int | None = None) -> Any:
        """How strong a change is, or None if it does not happen."""
        kind = name.removeprefix("inverted_")
        if kind not in self._ranges or not self._happens(name, rng):
            return None
        low, high = self._ranges[kind]
        if kind in _AROUND_ONE and low < 1 < high:
            low, high = (low, 1) if rng.random() < 0.5 else (1, high)
        return rng.uniform(low, high, count)


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | np.integer | np.floating) and not isinstance(value, bool)


def _range(name: str, value: Any) -> Range:
    pair = tuple(value) if isinstance(value, list | tuple) or np.ndim(value) else (value, value)
    if len(pair) != 2 or not all(map(_is_number, pair)):
        raise TypeError(f"{name} must be a number or a range (low, high), not {value!r}")
    (low, high), (least, most) = map(float, pair), _LIMITS[name]
    if low > high:
        raise ValueError(f"{name}={value!r} is reversed; give (low, high)")
    if not least <= low <= high <= most:
        raise ValueError(f"{name} must be from {least:g} to {most:g}, not {value!r}")
    return low, high


def _angles(value: Any) -> Range:
    if value is None or value is False:
        return 0, 0
    return _range("rotate", (-abs(value), abs(value)) if _is_number(value) else value)


def _probabilities(given: Any) -> dict[str, float]:
    if not isinstance(given, Mapping | None):
        raise TypeError(f"probabilities must be a dict such as {{'rotate': 1}}, not {given!r}")
    for name, value in (given or {}).items():
        if name not in PROBABILITIES:
            raise ValueError(
                f"probabilities names {name!r}; choose from {', '.join(PROBABILITIES)}"
            )
        if not (_is_number(value) and 0 <= value <= 1):
            raise ValueError(f"the probability of {name} must be from 0 to 1, not {value!r}")
    return dict(given or {})
