"""The public samplers, which choose where patches are drawn."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from slabwise.array.migration_hints import explaining_keywords
from slabwise.array.wrapping import is_lazy, to_expression
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Shape
from slabwise.training.counts import SharedCounts
from slabwise.training.images import Subject
from slabwise.training.sampler_index import NON_ZERO, WEIGHTS, Rule, SamplerIndex

MAX_CLASSES = 256


class UniformSampler:
    """Every position at which the patch lies inside the image is as likely.

    >>> import numpy as np, slabwise as sw
    >>> sw.UniformSampler()({"image": np.zeros((8, 3))}, (8, 4), np.random.default_rng(0))
    (0, 0)
    """

    def __call__(self, subject: Mapping[str, Any], size: Any, rng: np.random.Generator) -> Shape:
        subject, size = _placed(subject, size)
        return tuple(int(rng.integers(max(n - m, 0) + 1)) for n, m in zip(subject.shape, size))


class LabelSampler:
    """Centres patches on labelled voxels of the image `key`.

    A share `foreground` of the patches is centred on a non-zero voxel, and the rest lie anywhere.
    Or `probabilities`, such as `{0: 1, 1: 2, 2: 2}`, weighs the labels; those that a subject lacks
    are passed over, with one warning for each label. Where none is found the patch lies anywhere.
    Near an edge the patch moves inwards, and still holds the voxel.

    >>> import numpy as np, slabwise as sw
    >>> labels = np.zeros((50, 50), "u1")
    >>> labels[20, 30] = 1
    >>> sw.LabelSampler("seg", foreground=1)({"seg": labels}, (8, 8), np.random.default_rng(0))
    (16, 26)
    """

    @explaining_keywords
    def __init__(self, key: str, probabilities: Any = None, *, foreground: float = 0.67) -> None:
        if not isinstance(key, str) or isinstance(probabilities, float | int | str):
            raise TypeError(
                "give the label map's name, as in LabelSampler('seg', foreground=0.5) or "
                f"LabelSampler('seg', {{0: 1, 1: 2}}), not {key!r} and {probabilities!r}"
            )
        if not 0 <= foreground <= 1:
            raise ValueError(f"foreground must be from 0 to 1, not {foreground!r}")
        self._key, self._foreground = key, foreground
        self._shares: dict[Rule, float] = {NON_ZERO: foreground}
        if probabilities is not None:
            is_named = isinstance(probabilities, Mapping)
            pairs = probabilities.items() if is_named else enumerate(probabilities)
            given = {_whole(label): float(share) for label, share in pairs}
            shares = list(given.values())
            if min(shares, default=-1) < 0 or not 0 < math.fsum(shares) < math.inf:
                raise ValueError(
                    f"probabilities must be finite, not negative and not all 0: {probabilities!r}"
                )
            if len(shares) > MAX_CLASSES:
                raise ValueError(
                    f"there are {len(shares):,} labels, and the limit is {MAX_CLASSES}"
                )
            self._shares = {label: share for label, share in sorted(given.items()) if share}
        self._told = SharedCounts(len(self._shares))

    def _index(self, subject: Subject) -> SamplerIndex:
        return SamplerIndex.of(subject, self._key, tuple(self._shares))

    def __call__(self, subject: Mapping[str, Any], size: Any, rng: np.random.Generator) -> Shape:
        subject, size = _placed(subject, size, self._key)
        index, shares = self._index(subject), list(self._shares.values())
        if lacking := np.flatnonzero(index.totals()[:, -1] == 0).tolist():
            self._tell(subject, [n for n in lacking if shares[n] and self._told.is_first(n)])
        if NON_ZERO in self._shares:
            shares = [float(self._foreground > rng.random())]
        return index.corner(subject, shares, size, rng) or UniformSampler()(subject, size, rng)

    def _tell(self, subject: Subject, lacking: list[int]) -> None:
        if not lacking:
            return
        image, rules = subject._images[self._key], list(self._shares)
        labels = " or ".join(str(rules[number]) for number in lacking)
        what = "non-zero label" if labels == NON_ZERO else f"label {labels}"
        who = f"subject {subject._number}" if subject._owner else "the subject"
        hint = ". Its values are floats: if they are only nearly whole, round them in prepare"
        warn(
            f"{who} has no {what} in {image}, so its patches are drawn elsewhere. Other subjects "
            f"that lack it are not reported{hint if image.dtype.kind == 'f' else ''}"
        )


class WeightedSampler:
    """Centres patches on voxels with chances in proportion to the image `key`.

    Where all weights are 0 the patch lies anywhere. Near an edge it moves inwards.

    >>> import numpy as np, slabwise as sw
    >>> sw.WeightedSampler("w")({"w": np.diag([0, 0, 0.5, 0])}, (1, 1), np.random.default_rng(0))
    (2, 2)
    """

    @explaining_keywords
    def __init__(self, key: str) -> None:
        self._key = key

    def _index(self, subject: Subject) -> SamplerIndex:
        return SamplerIndex.of(subject, self._key, (WEIGHTS,))

    def __call__(self, subject: Mapping[str, Any], size: Any, rng: np.random.Generator) -> Shape:
        subject, size = _placed(subject, size, self._key)
        return self._index(subject).corner(subject, [1], size, rng) or UniformSampler()(
            subject, size, rng
        )


def map_of(sampler: Any) -> str | None:
    """The name of the image by which one of our samplers draws."""
    return sampler._key if isinstance(sampler, LabelSampler | WeightedSampler) else None


def _whole(label: Any) -> int:
    if isinstance(label, str) or int(label) != label:
        raise TypeError(f"the labels in probabilities must be whole numbers, not {label!r}")
    return int(label)


def _placed(subject: Mapping[str, Any], size: Any, key: str | None = None) -> tuple[Subject, Shape]:
    """A sampler of the user's may call ours with a dict of its own."""
    if not isinstance(subject, Subject):
        rank = len(size) if np.ndim(size) else None
        arrays = {
            name: to_expression(value)
            for name, value in subject.items()
            if is_lazy(value) or (isinstance(value, np.ndarray) and value.ndim >= (rank or 2))
        }
        subject = Subject(0, arrays, rank, sampled=key)
    return subject, tuple(size) if np.ndim(size) else (size,) * len(subject.shape)
