"""TorchIO's and MONAI's transforms as `transform(item, rng)`.

Both libraries draw from global generators too. Those are seeded from `rng` for each call, and then
put back as they were, so that augmentations follow the dataset's seed and leave the model's alone.
The generators are the process's, so its threads take turns.
"""

from __future__ import annotations

import contextlib
import random
import threading
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.cache.torchio_layout import uses_torchio_2
from slabwise.geometry.messages.warning import warn
from slabwise.runtime.process_local import ProcessLocal
from slabwise.training.counts import SharedCounts
from slabwise.training.ids import exceeds
from slabwise.training.items import Item, current_draw

generators_lock = ProcessLocal(threading.RLock)
"""Guards the global random generators."""


def from_torchio(transform: Any, *, labels: Iterable[str] = ()) -> _FromTorchio:
    """Label maps become `LabelMap`s, and all images get the patch's affine.

    `labels` is needed only outside `Patches`, which knows its own.

    >>> import numpy as np, slabwise as sw, torchio as tio
    >>> flip = sw.from_torchio(tio.Flip(axes=2))
    >>> flip({"image": np.arange(3).reshape(1, 1, 1, 3)}, np.random.default_rng())
    {'image': array([[[[2, 1, 0]]]])}
    """
    return _FromTorchio(transform, labels)


def from_monai(transform: Any) -> _FromMonai:
    """For a dictionary transform, such as `RandFlipd`. Images get the patch's affine.

    >>> import numpy as np, slabwise as sw, monai
    >>> flip = sw.from_monai(monai.transforms.Flipd("image", 1))
    >>> flip({"image": np.arange(3).reshape(1, 1, 3)}, np.random.default_rng())
    {'image': array([[[2, 1, 0]]])}
    """
    from monai import transforms

    steps = getattr(transform, "transforms", None) or [transform]
    kind = type(next(iter(steps)))
    if kind.__module__.startswith("monai.") and hasattr(transforms, f"{kind.__name__}d"):
        raise TypeError(
            f"an item is a dict, so use {kind.__name__}d(keys=...), not {kind.__name__}"
        )
    return _FromMonai(transform)


@contextlib.contextmanager
def _seeded(rng: np.random.Generator) -> Iterator[int]:
    import torch

    seed, generator = int(rng.integers(2**32 - 1)), torch.default_generator
    with generators_lock.get():
        states = generator.get_state(), np.random.get_state(legacy=False), random.getstate()
        try:
            generator.manual_seed(seed)
            np.random.seed(seed + 1)
            random.seed(seed)
            yield seed
        finally:
            generator.set_state(states[0])
            np.random.set_state(states[1])
            random.setstate(states[2])


def _images(item: Item) -> dict[str, NDArray[Any]]:
    """Also those that an earlier step of the transform added."""
    draw = current_draw.get()
    ranks = (len(draw.size) + 1,) if draw else (3, 4)
    return {
        name: value.copy() if min(value.strides) < 0 else value
        for name, value in item.items()
        if isinstance(value, np.ndarray) and value.ndim in ranks
    }


def _affine() -> NDArray[np.float64]:
    if (draw := current_draw.get()) is None:
        return np.eye(4)
    first = draw.subject._first
    affine = first.affine()
    if affine is None:
        steps = [*np.nan_to_num(first.spacing(), nan=1), 1, 1][:3]
        affine = np.diag([*steps, 1.0])
    to_subject, rank = np.eye(4), min(len(draw.corner), 3)
    to_subject[:rank, 3] = draw.corner[:rank]
    if draw.matrix is not None:
        to_subject[:rank, [*range(rank), 3]] = draw.matrix[:rank, [*range(rank), -1]]
    return affine @ to_subject


class _Adapter:
    def __init__(self, transform: Any) -> None:
        if not callable(transform):
            raise TypeError(
                f"expected a transform, not {type(transform).__name__}; join several with Compose"
            )
        self._transform, self._told = transform, SharedCounts(1)

    def _label_names(self) -> set[str]:
        draw = current_draw.get()
        known = draw.subject._images.items() if draw else ()
        return {name for name, image in known if image.is_label}

    def _checked(self, given: Item, result: Item) -> Item:
        """Both libraries resample in single precision, and MONAI interpolates by default."""
        for name in self._label_names():
            before, after = given.get(name), result.get(name)
            if not (isinstance(before, np.ndarray) and isinstance(after, np.ndarray)):
                continue
            if exceeds(before, np.float32) and _are_rounded(before, after):
                raise ValueError(
                    f"the transform has rounded the ids of {name!r}, which reach {before.max():,}, "
                    "since it holds only those up to 2**24; number them anew before it, as "
                    "np.unique(labels, return_inverse=True) does"
                )
            is_float = before.dtype.kind != "f" and after.dtype.kind == "f"
            if is_float and not self._told.values[0] and (after != np.rint(after)).any():
                self._told.is_first(0)
                warn(
                    f"the transform has blended the labels of {name!r}; have it take the nearest "
                    'voxel for them, as MONAI\'s mode=("bilinear", "nearest") does'
                )
        return result


def _are_rounded(before: NDArray[Any], after: NDArray[Any]) -> bool:
    """Ids that a transform has replaced by small ones, as for a mask, are not."""
    ids, found = set(np.unique(before).tolist()), set(np.unique(after).tolist())
    large = {number for number in found if abs(number) >= 2**24}
    return bool(large) and (exceeds(before, after.dtype) or not large <= ids)


class _FromTorchio(_Adapter):
    def __init__(self, transform: Any, labels: Iterable[str]) -> None:
        super().__init__(transform)
        self._labels = {labels} if isinstance(labels, str) else set(labels)

    def _label_names(self) -> set[str]:
        return super()._label_names() | self._labels

    def __call__(self, item: Item, rng: np.random.Generator) -> Item:
        import torchio

        images, subject, labels = _images(item), dict(item), self._label_names()
        is_first_major = not uses_torchio_2()
        is_flat = any(values.ndim == 3 for values in images.values())
        for name, values in images.items():
            kind = torchio.LabelMap if name in labels else torchio.ScalarImage
            values = values[..., None] if is_flat else values
            subject[name] = kind(
                **{"tensor" if is_first_major else "source": values}, affine=_affine()
            )
        with _seeded(rng):
            changed = self._transform(
                torchio.Subject(subject) if is_first_major else torchio.Subject(**subject)
            )
        result = dict(changed) if is_first_major else {**changed.metadata, **changed.images}
        for name, value in result.items():
            if isinstance(value, torchio.Image):
                values = value.data.numpy()
                result[name] = values[..., 0] if is_flat and values.shape[-1] == 1 else values
        return self._checked(item, result)


class _FromMonai(_Adapter):
    def __call__(self, item: Item, rng: np.random.Generator) -> Item:
        import torch
        from monai.data import MetaTensor

        given = dict(item)
        for name, values in _images(item).items():
            given[name] = MetaTensor(torch.from_numpy(values), affine=torch.from_numpy(_affine()))
        with _seeded(rng) as seed:
            if hasattr(self._transform, "set_random_state"):
                self._transform.set_random_state(seed=seed)
            result = self._transform(given)
        if isinstance(result, list) and len(result) == 1:
            result = result[0]
        if not isinstance(result, Mapping):
            raise TypeError(
                f"the MONAI transform must return one dict, not a {type(result).__name__}; to draw "
                "several patches, use per_subject and a sampler"
            )
        arrays = {
            name: value.detach().cpu().numpy() if isinstance(value, torch.Tensor) else value
            for name, value in result.items()
        }
        return self._checked(item, arrays)
