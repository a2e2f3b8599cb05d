"""Makes batches of tensors, with each patch copied once: from the cache to its place."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import torch

from slabwise.geometry.regions import Shape
from slabwise.graph.node import Values
from slabwise.runtime.buffers import allocate
from slabwise.runtime.threads import for_each
from slabwise.training.cutting import Padding
from slabwise.training.ids import common_dtype, exceeds
from slabwise.training.images import Image
from slabwise.training.items import Draw, Item, Levels, bare_item
from slabwise.training.loader.sharing import Layouts, Parcel, as_tensors

_WORTH_A_THREAD_BYTES = 2**20
_WORTH_SHARING_BYTES = 2**16


class Batch:
    """Room for a batch's large arrays, in shared memory if this process is a worker."""

    def __init__(self, items: Sequence[Item], layouts: Layouts) -> None:
        is_in_worker = torch.utils.data.get_worker_info() is not None
        self._values = {name: None if name in layouts else _plain(items, name) for name in items[0]}
        self._parcel = Parcel(layouts, self._values) if is_in_worker else None
        self.arrays = (
            self._parcel.arrays
            if self._parcel
            else {name: allocate(*layout) for name, layout in layouts.items()}
        )

    def result(self) -> Any:
        return self._parcel or as_tensors(self._values | self.arrays)


def _check_alike(items: Sequence[Mapping[str, Any]], name: str, shapes: Sequence[Shape]) -> None:
    for item, shape in zip(items, shapes):
        if shape != shapes[0]:
            raise ValueError(
                f"cannot batch {name!r}: subject {items[0].get('subject')} gives the shape "
                f"{shapes[0]} and subject {item.get('subject')} gives {shape}"
            )


def _check_keys(items: Sequence[Mapping[str, Any]]) -> None:
    for item in items:
        if odd := item.keys() ^ items[0].keys():
            raise ValueError(
                f"cannot batch subjects {items[0].get('subject')} and {item.get('subject')}: "
                f"only one of them has {odd.pop()!r}"
            )


def _images_of(draws: Sequence[Draw]) -> list[Image]:
    return [image for draw in draws for image in draw.subject._images.values()]


def _may_round(image: Image, dtype: np.dtype[Any]) -> bool:
    stored = image.array.dtype
    return stored.kind in "iu" and stored.itemsize == 8 and dtype.kind in "fc"


def _batch_dtype(items: Sequence[Item], name: str, values: Sequence[Values]) -> np.dtype[Any]:
    if (dtype := common_dtype(values)) is None:
        found = {str(value.dtype): item.get("subject") for item, value in zip(items, values)}
        listing = " and ".join(f"subject {number} gives {kind}" for kind, number in found.items())
        raise ValueError(
            f"cannot batch {name!r}: {listing}, and together they would round whole numbers "
            "above 2**53; give them one dtype in prepare"
        )
    return dtype


def filled(draws: Sequence[Draw], padding: Padding, threads: int) -> Batch | list[Item]:
    """Cuts the patches straight into a batch, or returns items if `collate` must pick a dtype."""
    items = [bare_item(draw.subject, draw.corner) for draw in draws]
    _check_keys(items)
    layouts = {}
    for name in dict.fromkeys(name for draw in draws for name in draw.subject._images):
        images = [draw.subject._images.get(name) for draw in draws]
        shapes = [(i.channels, *d.size) if i else () for i, d in zip(images, draws)]
        _check_alike(items, name, shapes)
        layouts[name] = (len(draws), *shapes[0]), np.result_type(*{i.dtype for i in images if i})
    if any(_may_round(image, layouts[image.name][1]) for image in _images_of(draws)):
        # Only their values can tell which type holds them all, so `collate` is to choose it.
        for item, draw in zip(items, draws):
            for name, image in draw.subject._images.items():
                item[name] = image.patch(draw.corner, draw.size, padding.of(image))
        return items
    batch = Batch(items, layouts)

    def cut(number: int) -> None:
        for name, image in draws[number].subject._images.items():
            image.cut(draws[number].corner, batch.arrays[name][number], padding.of(image))

    size = sum(out.nbytes for out in batch.arrays.values())
    threads = min(threads, len(draws), size // _WORTH_A_THREAD_BYTES)
    for_each(cut, range(len(draws)), threads, are_brief=True)
    return batch


def collate(items: Batch | Sequence[Item]) -> Any:
    """As PyTorch's own, but mixed dtypes are promoted, and what is no number stays in a list."""
    if isinstance(items, Batch):
        return items.result()
    if not all(isinstance(item, Mapping) for item in items):
        return torch.utils.data.default_collate(items)
    _check_keys(items)
    layouts = {}
    for name in items[0]:
        values = [item[name] for item in items]
        if all(map(_is_large_array, values)):
            _check_alike(items, name, [value.shape for value in values])
            layouts[name] = (len(items), *values[0].shape), _batch_dtype(items, name, values)
    batch = Batch(items, layouts)
    for name, out in batch.arrays.items():
        np.stack([item[name] for item in items], out=out, casting="unsafe")
    return batch.result()


def _is_large_array(value: Any) -> bool:
    is_numeric = isinstance(value, np.ndarray) and value.dtype.kind in "biufc"
    return is_numeric and value.nbytes >= _WORTH_SHARING_BYTES


def _plain(items: Sequence[Item], name: str) -> Any:
    values = [item[name] for item in items]
    if all(isinstance(value, Levels) for value in values):
        levels = (
            [{**item, name: own} for item, own in zip(items, level)] for level in zip(*values)
        )
        return [torch.from_numpy(_plain(level, name)) for level in levels]
    if all(isinstance(value, torch.Tensor) for value in values):
        _check_alike(items, name, [tuple(value.shape) for value in values])
        stacked = torch.stack(values)
        if not stacked.is_floating_point() or all(value.is_floating_point() for value in values):
            return stacked
        # PyTorch has promoted whole numbers to the others' float type, however narrow it is.
        wholes = [value.numpy(force=True) for value in values if not value.is_floating_point()]
        if not any(exceeds(whole, np.float32) for whole in wholes):
            return stacked
        values = [value.numpy(force=True) for value in values]
    are_arrays = all(isinstance(value, np.ndarray) for value in values)
    if are_arrays:
        _check_alike(items, name, [value.shape for value in values])
    try:
        stacked = np.array(values)
    except ValueError:
        return values
    if stacked.dtype.kind not in "fc":
        return stacked if stacked.dtype.kind in "biu" else values
    arrays = list(map(np.asarray, values))
    dtype = _batch_dtype(items, name, arrays) if are_arrays else common_dtype(arrays)
    return values if dtype is None else np.stack(arrays, dtype=dtype, casting="unsafe")
