"""Opens a dataset's subjects, fetches them into the cache, and estimates their size there."""

from __future__ import annotations

from typing import Any

from slabwise.geometry.regions import Shape
from slabwise.runtime.progress import quietly
from slabwise.training.images import Subject
from slabwise.training.items import per_spatial_axis
from slabwise.training.samplers import LabelSampler, WeightedSampler, map_of
from slabwise.training.sanity_checks import SanityChecks
from slabwise.training.subjects import Subjects, naming

_KEPT_OPEN = 2**11


class Fetcher:
    """Gets subjects ready for patches to be cut from them. Each process opens its own."""

    def __init__(
        self,
        subjects: Subjects,
        rank: int | None,
        size: int | Shape | None,
        sampler: Any,
        checks: SanityChecks,
    ) -> None:
        self._subjects, self._rank, self._size = subjects, rank, size
        self._sampler, self._checks = sampler, checks
        self._opened: dict[int, Subject] = {}
        self._probed: dict[int, int] = {}
        self._subject_bytes: int | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_opened": {}}

    def __len__(self) -> int:
        return len(self._subjects)

    def open(self, number: int) -> Subject:
        if (subject := self._opened.get(number)) is None:
            with quietly():
                opened, sampled = self._subjects.open(number), map_of(self._sampler)
                subject = Subject(number, opened, self._rank, self._subjects, sampled)
            self._checks.check(subject, per_spatial_axis(self._size, subject))
            if len(self._opened) >= _KEPT_OPEN:
                self._opened = {}
            self._opened[number] = subject
        return subject

    def fetch(self, number: int, with_pieces: bool = False) -> int:
        """Returns the bytes of the subject's entries that are now in the cache."""
        subject, size = self.open(number), 0
        for image in subject._images.values():
            if image.entry and (image.entry.is_whole or with_pieces):
                with naming(number, image.name, image.file), quietly():
                    image.entry.fetch(with_pieces)
                size += image.entry.stored_bytes()
        if isinstance(self._sampler, LabelSampler | WeightedSampler):
            self._sampler._index(subject).totals()
        return size

    def largest_subject_bytes(self, is_all_seen: bool) -> int:
        """An estimate of the room that the largest subject takes in the cache.

        At first this fetches the subject with the largest files, and if files differ much, the
        middle and the smallest ones too. After an epoch, the shapes of all subjects are known.
        """
        numbers = range(len(self._subjects))
        if not self._probed:
            size = self._subjects.source_bytes
            ranked = sorted(numbers, key=size, reverse=True)
            others = {
                n for n in (ranked[len(ranked) // 2], ranked[-1]) if 2 * size(n) < size(ranked[0])
            }
            self._probed = {number: self.fetch(number) for number in (ranked[0], *sorted(others))}
        probe = max(self._probed, key=self._probed.__getitem__)
        if is_all_seen and self._subject_bytes is None:
            known = list(map(self._subjects.known_bytes, numbers))
            growth = max(known) / known[probe] if known[probe] else 1
            self._subject_bytes = int(self._probed[probe] * growth)
        return self._subject_bytes or self._probed[probe]
