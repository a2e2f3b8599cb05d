"""The public `Patches`."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import numpy as np

from slabwise.array.migration_hints import explaining_keywords
from slabwise.cache.core import Cache
from slabwise.cache.warming import Fetch
from slabwise.formats.wrapped import library_of
from slabwise.geometry.regions import Shape
from slabwise.runtime.extras import require
from slabwise.runtime.prefetch import Prefetcher, Request
from slabwise.runtime.process_local import ProcessLocal
from slabwise.training.augmenting.recipe import Augment
from slabwise.training.counts import is_for_worker
from slabwise.training.cutting import Padding, augmented, in_levels
from slabwise.training.epochs import Epochs
from slabwise.training.fetching import Fetcher
from slabwise.training.items import Corner, Draw, Item, bare_item, current_draw, per_spatial_axis
from slabwise.training.loader.order import Ticket
from slabwise.training.margins import Margin
from slabwise.training.plain_values import copied
from slabwise.training.samplers import LabelSampler, UniformSampler
from slabwise.training.sanity_checks import Repeats, SanityChecks, check_plain_values
from slabwise.training.subjects import Subjects, noting

MAX_LABEL_LEVELS = 32
_ITEM_STREAM = 0

prefetcher = ProcessLocal(Prefetcher)


def _count(name: str, value: Any, least: int) -> int:
    if isinstance(value, bool) or not isinstance(value, int | np.integer):
        raise TypeError(f"{name} must be whole numbers, not {value!r}")
    if value < least:
        raise ValueError(f"{name} must be at least {least}, not {value}")
    return int(value)


def _counts(name: str, value: Any, least: int) -> int | Shape:
    if np.ndim(value) == 0:
        return _count(name, value, least)
    if not len(value):
        raise ValueError(f"{name} is empty")
    return tuple(_count(name, item, least) for item in value)


class Patches:
    """A map-style dataset of `per_subject` random patches from each subject.

    A subject is a dict of images, which are arrays or paths, and plain values. An item has the
    images' patches, channel first; the plain values; "subject", its index; and "corner".

    `labels` names the images that are label maps. `prepare(subject)` returns it with lazy
    preprocessing, whose result is cached. `sampler(subject, size, rng)` returns a corner.
    `transform(item, rng)` augments an item that is `margin` wider on each side, which is then
    cropped. `cache=None` caches what cannot be read in part, and `False` nothing. With a `seed`, an
    item depends only on that, the epoch and its index. Files are looked at now, and read when first
    needed.

    `augment` is an `Augment`, which acts before `transform`, and adds "matrix" to the item. A
    `size` of None gives whole subjects. `pad` is what lies outside an image: a number, which labels
    do not get, one of NumPy's modes, or a dict of those by name. Under a `key`, what `prepare`
    returns stays cached for later runs. With `label_levels`, a label map is a list of its levels.

    >>> import numpy as np, slabwise as sw
    >>> patches = sw.Patches([{"image": np.ones((9, 9)), "age": 61}], 4, per_subject=3, seed=0)
    >>> len(patches), patches[2]["image"].shape, patches[2]["age"]
    (3, (1, 4, 4), 61)
    """

    @explaining_keywords
    def __init__(
        self,
        subjects: Iterable[Mapping[str, Any]],
        size: int | Sequence[int] | None,
        *,
        per_subject: int = 1,
        labels: str | Iterable[str] = (),
        sampler: Callable[[Any, Shape, np.random.Generator], Any] | None = None,
        prepare: Callable[[Item], Mapping[str, Any]] | None = None,
        transform: Callable[[Item, np.random.Generator], Mapping[str, Any]] | None = None,
        margin: int | Sequence[int] = 0,
        pad: Any = "constant",
        cache: Cache | Literal[False] | None = None,
        seed: int | None = None,
        augment: Augment | None = None,
        key: str | None = None,
        label_levels: int = 1,
    ) -> None:
        self._size = None if size is None else _counts("size", size, 1)
        self._margin, self._augment = _counts("margin", margin, 0), augment
        self._label_levels = _count("label_levels", label_levels, 1)
        _check_choices(size, sampler, augment, label_levels)
        if label_levels > 1 and not labels:
            raise ValueError("label_levels needs labels=, which names the label maps")
        if key is not None and not (isinstance(key, str) and prepare and cache is not False):
            raise ValueError(f"key={key!r} must be text, and needs a prepare and a cache")
        self._per_subject = _count("per_subject", per_subject, 1)
        self._epochs = Epochs(None if seed is None else _count("seed", seed, 0))
        ranks = {len(given) for given in (self._size, self._margin) if isinstance(given, tuple)}
        if len(ranks) > 1:
            raise ValueError(f"size {self._size} and margin {self._margin} differ in length")
        rank = ranks.pop() if ranks else None
        self._padding = Padding(pad)
        _check_functions(sampler=sampler, prepare=prepare, transform=transform)
        if not (cache is None or cache is False or isinstance(cache, Cache)):
            raise TypeError(f"cache must be a sw.Cache(folder), None or False, not {cache!r}")
        if library_of(subjects) == "pandas":
            subjects = subjects.to_dict("records")  # type: ignore[attr-defined]
        if isinstance(subjects, Mapping) or not (subjects := list(subjects)):
            raise ValueError("subjects must be a list of dicts, with at least one in it")
        self._sampler, self._transform = sampler or UniformSampler(), transform
        self._labels = (labels,) if isinstance(labels, str) else tuple(labels)
        self.cache = Cache() if cache is None else cache or None
        folder = self.cache._folder if self.cache else None
        sampled = sampler._key if isinstance(sampler, LabelSampler) else None
        # Only TorchIO's transforms are told which images are labels.
        told = getattr(transform, "_labels", None)
        is_untold = bool(augment) or (told is not None and sampled not in told)
        checks = SanityChecks(sampled, is_untold, is_rank_guessed=rank is None)
        self._subjects = Subjects(subjects, self._labels, rank, prepare, folder, bool(cache), key)
        self._subjects.check_prepared = checks.check_prepared
        if not prepare:
            check_plain_values(self._subjects.given(0))
        self._repeats = Repeats(len(self))
        if size is None and not (augment or transform):
            self._repeats.allow()
        self._fetcher = Fetcher(self._subjects, rank, self._size, self._sampler, checks)

    def __getstate__(self) -> dict[str, Any]:
        state = dict(self.__dict__)
        if not is_for_worker():
            state["_repeats"] = self._repeats.anew()
        return state

    def __len__(self) -> int:
        return len(self._subjects) * self._per_subject

    def __iter__(self) -> Iterator[Item]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        return (
            f"Patches({len(self._subjects):,} subjects, {self._per_subject} of {self._size} each)"
        )

    @property
    def epoch(self) -> int:
        return self._epochs.current

    def set_epoch(self, epoch: int) -> None:
        """Sets the epoch of the items from now on. A `loader` goes on counting from there."""
        self._epochs.set(_count("epoch", epoch, 0))
        self._repeats.allow()

    def loader(self, batch_size: int | None = 1, *, shuffle: bool = True, **settings: Any) -> Any:
        """A PyTorch `DataLoader`, with any of its arguments. Each pass over it is the next epoch.

        It gives each `torch.distributed` rank an equal share, fetches coming subjects in the
        background, and keeps a subject's patches near each other if the cache is too small.
        """
        require("torch", "torch", "a loader")
        from slabwise.training.loader.loading import Loader, Tickets

        tickets = Tickets(self, self._epochs, self._fetcher, self._per_subject, shuffle, settings)
        return Loader.of(self, batch_size, tickets, settings)

    def _fetches(self, cache: Cache) -> list[Fetch]:
        if not self.cache or self.cache.folder != cache.folder:
            raise ValueError(f"these patches do not use the cache in {cache.folder}")
        fetch = functools.partial(self._fetcher.fetch, with_pieces=True)
        return [
            Fetch(functools.partial(fetch, number), self._subjects.source_bytes(number))
            for number in range(len(self._subjects))
        ]

    def _draw(self, ticket: Any) -> Draw:
        index = operator.index(ticket)
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for {len(self):,} patches")
        index, epoch = index % len(self), ticket.epoch if isinstance(ticket, Ticket) else self.epoch
        if self._epochs.seed is not None:
            self._repeats.count(index)
        self._prefetch(ticket)
        subject = self._fetcher.open(index // self._per_subject)
        size = per_spatial_axis(self._size, subject)
        rng = self._epochs.generator(_ITEM_STREAM, epoch, index)
        with noting("the sampler", subject._number):
            corner = np.asarray(given := self._sampler(subject, size, rng))
        if corner.shape != (len(size),) or corner.dtype.kind not in "iu":
            raise ValueError(
                f"the sampler must return a corner of {len(size)} whole numbers, not {corner!r}"
            )
        self._padding.check_names(subject)
        checked = Corner(corner.tolist())
        checked.voxel = getattr(given, "voxel", None)
        return Draw(subject, size, checked, rng)

    def _prefetch(self, ticket: Any) -> None:
        """Runs in the worker, since a parent's threads could hold a lock when it forks."""
        if isinstance(ticket, Ticket) and ticket.coming:
            fetch = self._fetcher.fetch
            requests = [Request(n, functools.partial(fetch, n)) for n in ticket.coming]
            prefetcher.get().add(self, requests, ticket.fetchers)
            ticket.coming = ()

    def __getitem__(self, index: int) -> Item:
        subject, size, corner, rng, _ = draw = self._draw(index)
        margin = per_spatial_axis(self._margin if self._transform else 0, subject)
        wide = Draw(
            subject,
            tuple(n + 2 * m for n, m in zip(size, margin)),
            tuple(c - m for c, m in zip(corner, margin)),
            rng,
        )
        item = bare_item(subject, corner)
        if self._augment:
            item |= augmented(draw, margin, self._augment, self._padding)
            to_narrow = np.eye(len(size) + 1)
            to_narrow[:-1, -1] = np.negative(margin)
            wide = wide._replace(matrix=item["matrix"] @ to_narrow)
        else:
            for name, image in subject._images.items():
                item[name] = image.patch(wide.corner, wide.size, self._padding.of(image))
        item = self._transformed(item, wide, margin) if self._transform else item
        if self._label_levels > 1:
            for name, image in subject._images.items():
                if image.is_label and name in item:
                    item[name] = in_levels(item[name], self._label_levels, len(size))
        return item

    def __getitems__(self, indices: Sequence[int]) -> Any:
        """PyTorch asks for a whole batch here."""
        for index in indices:
            self._prefetch(index)
        threads = getattr(indices[0], "threads", 0) if len(indices) else 0
        is_plain = not (self._transform or self._augment) and self._label_levels == 1
        if threads and is_plain and type(self).__getitem__ is Patches.__getitem__:
            from slabwise.training.loader.batches import filled

            return filled([self._draw(index) for index in indices], self._padding, threads)
        return [self[index] for index in indices]

    def _transformed(self, item: Item, wide: Draw, margin: Shape) -> Item:
        assert self._transform
        item = {k: v if k in wide.subject._images else copied(v) for k, v in item.items()}
        given, token = dict(item), current_draw.set(wide)
        try:
            with noting("the transform", wide.subject._number):
                result = self._transform(item, wide.rng)
        finally:
            current_draw.reset(token)
        if not isinstance(result, Mapping):
            raise TypeError(f"the transform must return the item, not {type(result).__name__}")
        item = dict(result)
        if any(margin):
            item = Margin(margin, wide.size).cropped(item, given, wide.subject._images)
        for name, value in item.items():
            if isinstance(value, np.ndarray):
                # PyTorch takes neither flipped views nor another byte order.
                value = np.require(value, value.dtype.newbyteorder("="), ["C", "W"])
                value = value.copy() if min(value.strides, default=0) < 0 else value
            item[name] = value
        return item


def _check_choices(size: Any, sampler: Any, augment: Any, label_levels: int) -> None:
    if size is None and sampler is not None:
        raise ValueError(
            "a size of None gives whole subjects, so there is nothing for a sampler to do"
        )
    if not isinstance(augment, Augment | None):
        raise TypeError(
            f"augment must be a sw.Augment(...) or sw.Augment.nnunet(), not {augment!r}; give a "
            "function of your own as transform="
        )
    if label_levels > MAX_LABEL_LEVELS:
        raise ValueError(f"label_levels is {label_levels:,}, and the limit is {MAX_LABEL_LEVELS}")


def _check_functions(**functions: Any) -> None:
    for name, function in functions.items():
        if isinstance(function, Augment):
            raise TypeError(f"pass this as augment=, and not as {name}=")
        if function is not None and (not callable(function) or isinstance(function, type)):
            raise TypeError(f"{name} must be a function or a callable object, not {function!r}")
        is_adapter = type(function).__module__ == "slabwise.training.adapters"
        libraries = {base.__module__.partition(".")[0] for base in type(function).__mro__}
        if name == "prepare" and (is_adapter or libraries & {"torchio", "monai"}):
            raise TypeError(
                "prepare gets a dict of whole lazy arrays, so write it with those, as in "
                "lambda s: {**s, 'image': s['image'] / s['image'].std()}; "
                "TorchIO's and MONAI's transforms go in transform=, and see one patch"
            )
        for library in libraries & {"torchio", "monai"}:
            if name == "sampler":
                raise TypeError("use sw.UniformSampler, sw.LabelSampler or sw.WeightedSampler")
            raise TypeError(f"pass this transform as transform=sw.from_{library}(transform)")
