"""Warns of subjects that give patches without an error, but hardly the ones that were meant."""

from __future__ import annotations

import contextlib
import copy
import os
from collections.abc import Mapping
from typing import Any

import numpy as np

from slabwise.array.expression import Expression
from slabwise.formats.kinds import kind_by_content
from slabwise.formats.stacks.listing import visible
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.regions import Shape
from slabwise.graph.node import Node, walk
from slabwise.image.transform.sampled import Sampled
from slabwise.image.transform.separable import Separable
from slabwise.storage.files import File
from slabwise.training.counts import SharedCounts
from slabwise.training.images import Subject
from slabwise.training.subjects import Opened

_MOST_COLOURS = 4
_MOST_WATCHED = 2**10
_MISTAKES = ("order", "channels", "planes", "doubt", "labels", "blended", "channel order")


def check_plain_values(subject: Mapping[str, Any]) -> None:
    """For one subject only, since it touches the file system."""
    for name, value in subject.items():
        if isinstance(value, str) and os.path.dirname(value):
            with contextlib.suppress(OSError, ValueError, StopIteration):
                path = value
                if os.path.isdir(value):
                    with os.scandir(value) as entries:
                        path = next(e.path for e in entries if e.is_file() and visible([e.name]))
                if os.path.isfile(path) and kind_by_content(File(path)):
                    warn(
                        f"{name!r} has no image's suffix, so items get the path {value} as a plain "
                        "value; to cut patches from it, pass sw.open(path)"
                    )


class SanityChecks:
    """Looks at each subject as it is opened, and warns of each mistake once."""

    def __init__(self, sampled: str | None, is_transform_untold: bool, is_rank_guessed: bool):
        """`sampled` names the map that the sampler takes for labels."""
        self._sampled, self._is_transform_untold = sampled or "", is_transform_untold
        self._is_rank_guessed = is_rank_guessed
        self._channels: dict[str, tuple[int, tuple[str, ...]]] = {}
        self._first: tuple[int, list[str | None]] | None = None
        self._told = SharedCounts(len(_MISTAKES))

    def _warn(self, mistake: str, message: str) -> None:
        if self._told.is_first(_MISTAKES.index(mistake)):
            warn(message)

    def check(self, subject: Subject, size: Shape) -> None:
        image, number = subject._first, subject._number
        names = image.names
        first, usual = self._first = self._first or (number, names)
        if all(names) and names != usual and set(names) == set(usual):
            self._warn(
                "order",
                f"subject {number} has the axes {tuple(names)}, and subject {first} has "
                f"{tuple(usual)}; to make them agree, use sw.reorient or transpose in prepare",
            )
        is_guessed = not image.array.meta.names and image.channels > _MOST_COLOURS
        if is_guessed and subject.shape[-1] <= _MOST_COLOURS < size[-1]:
            self._warn(
                "channels",
                f"subject {number}: {image} has the shape {image.array.shape}, whose first axis is "
                'taken for the channels; if they are last, name the axes, as in axes="zyxc"',
            )
        if self._is_rank_guessed:
            self._check_guess(subject, size)
        self._check_channels(subject)
        labels = subject._images.get(self._sampled)
        if self._is_transform_untold and labels and not labels.is_label:
            self._warn(
                "labels",
                f"the transform may interpolate {labels.name!r}; if it is a label map, pass "
                f"labels=[{labels.name!r}]",
            )

    def check_prepared(self, raw: Opened, prepared: Opened) -> None:
        before, after = raw.get(name := self._sampled), prepared.get(name)
        if not (isinstance(before, Expression) and isinstance(after, Expression)):
            return
        is_exact = before.meta.kind == "labels" or after.dtype == bool
        if not is_exact and any(map(_interpolates, {*walk([after.node])} - {*walk([before.node])})):
            self._warn(
                "blended",
                f"prepare interpolates {name!r}, which blends its labels into others; if it is a "
                f"label map, pass labels=[{name!r}]",
            )

    def _check_channels(self, subject: Subject) -> None:
        for name, image in subject._images.items():
            if own := image.array.meta.channel_names:
                first, usual = self._channels.setdefault(name, (subject._number, own))
                if own != usual and sorted(own) == sorted(usual):
                    self._warn(
                        "channel order",
                        f"subject {subject._number} has the channels {own} in {name!r}, and "
                        f"subject {first} has {usual}; to make them agree, use "
                        f".sel(c={list(usual)}) in prepare",
                    )

    def _check_guess(self, subject: Subject, size: Shape) -> None:
        """One number for the size leaves it to us which axes a patch is cut along."""
        image, number = subject._first, subject._number
        meta = image.array.meta
        for axis in meta.doubtful_axes:
            self._warn(
                "doubt",
                f"subject {number}: the axis {meta.axes[axis].name!r} of {image} is taken for "
                "space, so patches are cut along it. If it is not space, open the image with "
                "spatial='yx'; if it is, give size one entry for each axis",
            )
        files = subject._owner.listed_files(number, image.name) if subject._owner else 0
        if len(size) == 2 and image.channels >= files > _MOST_COLOURS and files >= size[0]:
            self._warn(
                "planes",
                f"subject {number}: the {files:,} files of {image.name!r} are taken for channels. "
                f"If they are the planes of a volume, pass the size {(size[0],) * 3}; if they are "
                f"channels, pass {size}",
            )


def _interpolates(node: Node) -> bool:
    if isinstance(node, Separable):
        return any(sampling.order for sampling in node.samplings.values())
    return isinstance(node, Sampled) and node._order > 0


class Repeats:
    """Notices a second pass over a seeded dataset whose epoch nobody has ever set.

    A look at a few items is no pass, so most of them must have been asked for twice.
    """

    def __init__(self, length: int) -> None:
        self._step = -(-length // _MOST_WATCHED)
        watched = -(-length // self._step)
        self._enough = max(-(-3 * watched // 4), 2)
        self._asked, self._told = SharedCounts(watched), SharedCounts(1)

    def anew(self) -> Repeats:
        """For a copy of the dataset, whose first pass repeats nothing."""
        fresh = copy.deepcopy(self)
        fresh._asked = SharedCounts(len(self._asked.values))
        return fresh

    def allow(self) -> None:
        self._told.is_first(0)

    def count(self, index: int) -> None:
        place, rest = divmod(index, self._step)
        if rest or self._told.values[0]:
            return
        asked = self._asked.values
        asked[place] += 1
        if asked[place] != 2:
            return
        repeated = np.count_nonzero(np.frombuffer(asked, np.int64) > 1)
        if repeated >= self._enough and self._told.is_first(0):
            warn(
                "these patches have a seed, so this pass repeats the ones before. Call "
                "patches.set_epoch(epoch) before each pass, or use patches.loader(...), which "
                "does. To repeat them on purpose, as for validation, call set_epoch(0) once"
            )
