"""What the readers of microscopes' files do alike: naming axes, placing them, and short runs."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.placing import stated_axis
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.regions import Shape
from slabwise.storage.files import Damaged


def stage_axis(name: str, step: Any, origin: float, unit: str | None = "micrometer") -> Axis:
    """An origin means nothing without a step."""
    axis = stated_axis(name, step, unit, origin if step else 0)
    return replace(axis, is_on_stage=bool(axis.origin))


def colour_axis(has_channels: bool) -> Axis:
    """Red, green and blue are the channels, unless there are channels beside them."""
    return Axis("s" if has_channels else "c", is_colour=True)


def with_channels(axes: Sequence[Axis], shape: Shape, names: Sequence[str | None]) -> Meta:
    """The names are kept only if each channel has one."""
    lengths = [n for axis, n in zip(axes, shape) if axis.name == "c" and not axis.is_colour]
    are_named = lengths == [len(names)] and all(names)
    return Meta(tuple(axes), channel_names=tuple(map(str, names)) if are_named else None)


def warn_of_early_end(name: str, axis: str | None, whole: int, planned: int) -> None:
    """For an acquisition that was stopped. Raises if nothing of it is whole."""
    if not whole:
        raise Damaged("it is truncated, or its acquisition was stopped before anything was whole")
    if whole < planned:
        warn(
            f"the acquisition in {name} was stopped early, or has a gap; of its {planned:,} "
            f"positions along {axis or 'the first axis'}, the first {whole:,} are whole, and only "
            "those are read"
        )
