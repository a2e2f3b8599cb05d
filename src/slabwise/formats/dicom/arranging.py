"""Sorts DICOM frames into volumes. A geometry that is not a regular grid is never guessed."""

from __future__ import annotations

import itertools
import math
from collections import Counter
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field

import numpy as np

from slabwise.formats.dicom.fields import Vector
from slabwise.formats.dicom.frames import Frame
from slabwise.formats.dicom.marks import AXES, DAY_MS, SETTINGS, Key, time_order
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.placing import stated_axis
from slabwise.geometry.metadata.space import Axis
from slabwise.geometry.regions import Shape

MAX_SEGMENTED_SLICES = 2**16

_SAME_DIRECTION = 1e-3
_SAME_POSITION_MM = 1e-3
_OFF_GRID_PART = 0.05
"""As a share of the distance between slices. Positions are text, often with two decimals."""
_OFF_BEAT_PART = 0.1
"""As a share of the time between frames. Some scanners' clocks count in steps of 2.5 ms."""
_SAME_CORNER_MM = 0.1
_SAME_SETTING_PART = 0.02
_NEVER_ALONG_Z = ("segment", "energy_window", "detector", "echo", "part", "diffusion")
_AS_THEY_ARE = "pass a list of files to stack them as they are"


@dataclass
class Layout:
    """Frames on the axes that come before y and x."""

    axes: list[Axis]
    counts: Shape
    frames: dict[Shape, Frame]
    """Only a segmentation lacks some."""
    slices: list[Frame] = field(default_factory=list)
    """The frames of the first volume, if they have positions."""
    problem: str = ""
    """Why there is no affine, if the files lead one to expect it."""


def arranged(frames: list[Frame], name: str, advance: str, keeps_order: bool) -> Layout:
    """`advance` names the axis of frames that have no positions."""
    if any(frame.position is None or frame.orientation is None for frame in frames):
        layout = in_order(frames, advance) if keeps_order else unplaced(frames, advance)
        if advance == "z" and any(
            f.position is not None or f.orientation is not None for f in frames
        ):
            layout.problem = "its slices do not all state a position"
        if layout.axes[-1].name == "z":
            ordered, length = list(layout.frames.values()), layout.counts[-1]
            _warn_of_mixture([ordered[i : i + length] for i in range(0, len(frames), length)], name)
        return layout
    problem = difference(frames)
    if keeps_order:
        layout = in_order(frames, "z")
        layout.slices, layout.problem = frames, problem
        if not problem and len(_by_position(frames)) < len(frames):
            layout.axes = [Axis("z", is_space=False)]
            layout.problem = "its slices repeat their positions (open their folder to sort them)"
        else:
            _warn_of_mixture([frames], name)
        return layout
    if problem:
        raise ValueError(f"{name} is not one volume: {problem}; {_AS_THEY_ARE}")
    return _placed(_by_position(frames), name)


def difference(frames: Sequence[Frame]) -> str:
    """How the planes of the frames differ, if they do."""
    first = frames[0]
    for frame in frames:
        if differs(frame.orientation, first.orientation):
            return f"{frame.name} differs in orientation from {first.name}"
        if differs(frame.size.spacing, first.size.spacing):
            return f"{frame.name} differs in pixel spacing from {first.name}"
    return ""


def displacement(frames: Sequence[Frame]) -> str:
    """The problem, if frames that stand for the same slice do not lie in the same place."""
    is_moved = any(differs(f.position, frames[0].position, _SAME_CORNER_MM) for f in frames)
    return "its volumes lie in different places" if is_moved else ""


def differs(a: Vector | None, b: Vector | None, tolerance: float = _SAME_DIRECTION) -> bool:
    return a is not b and (a is None or b is None or np.abs(a - b).max() > tolerance)


def in_order(frames: list[Frame], name: str) -> Layout:
    cells: dict[Shape, Frame] = {(i,): frame for i, frame in enumerate(frames)}
    return Layout([_axis(name, frames)], (len(frames),), cells)


def unplaced(frames: list[Frame], advance: str) -> Layout:
    names, counts, groups = _split([sorted(frames, key=lambda frame: frame.marks.instance)])
    if len({_mark(frame, "diffusion") for frame in groups[0]}) > 1:
        advance = "diffusion"
    elif advance == "z" and len({frame.marks.phase for frame in groups[0]}) > 1:
        advance = "t"
        groups = list(map(_in_time, groups))
    if len(groups[0]) > 1 or not names:
        names.append("repeat" if advance in names else advance)
        counts.append(len(groups[0]))
    return _layout(names, counts, [frame for group in groups for frame in group])


def _heights(frames: Sequence[Frame]) -> Vector:
    """Along the normal, or against it for a file that is stacked so."""
    first = frames[0]
    normal = -first.normal if first.slice_spacing < 0 else first.normal
    return np.asarray(np.array([frame.position for frame in frames]) @ normal)


def _by_position(frames: list[Frame]) -> list[list[Frame]]:
    heights = _heights(frames)
    order = np.argsort(heights, kind="stable")
    parts = np.split(order, np.flatnonzero(np.diff(heights[order]) > _SAME_POSITION_MM) + 1)
    return [[frames[i] for i in sorted(part)] for part in parts]


def _mark(frame: Frame, name: str) -> Key:
    return frame.marks.values.get(name, ())


def _in_time(frames: list[Frame]) -> list[Frame]:
    return [frames[i] for i in time_order([frame.marks for frame in frames])]


def _only_wavers(values: Collection[Key]) -> bool:
    """Whether a setting differs only as much as a scanner adjusts it from frame to frame."""
    if not all(values) or len({value[1:] for value in values}) > 1:
        return False
    return math.isclose(min(values)[0], max(values)[0], rel_tol=_SAME_SETTING_PART)


def _sorted_by(groups: list[list[Frame]], name: str) -> list[list[Frame]]:
    """By value, but settings keep their order of acquisition if all positions share it."""
    # An echo's number, which follows its time, counts first.
    groups = [sorted(group, key=lambda frame: _mark(frame, name)[::-1]) for group in groups]
    if name not in SETTINGS or len({_mark(frame, name)[1:] for frame in groups[0]}) > 1:
        return groups
    orders = [list(dict.fromkeys(_mark(f, name) for f in _in_time(group))) for group in groups]
    if len({tuple(map(sorted(order).index, order)) for order in orders}) > 1:
        return groups
    return [
        sorted(group, key=lambda frame: order.index(_mark(frame, name)))
        for group, order in zip(groups, orders)
    ]


def _split(groups: list[list[Frame]]) -> tuple[list[str], list[int], list[list[Frame]]]:
    """Splits equally long groups by each mark whose values all of them have equally often."""
    names, counts = [], []
    for name in AXES:
        tallies = [Counter(_mark(frame, name) for frame in group) for group in groups]
        count = len(tallies[0])
        if count == 1 or len(set(tallies[0].values())) > 1:
            continue
        if any(sorted(tally.values()) != sorted(tallies[0].values()) for tally in tallies):
            continue
        if name in SETTINGS and _only_wavers(tallies[0]):
            continue
        size, ordered = len(groups[0]) // count, _sorted_by(groups, name)
        groups = [group[i : i + size] for group in ordered for i in range(0, len(group), size)]
        names.append(name)
        counts.append(count)
    return names, counts, groups


def _placed(positions: list[list[Frame]], name: str) -> Layout:
    if len(set(map(len, positions))) > 1:
        raise ValueError(
            f"{name} has more slices at some positions than at others, such as at that of "
            f"{max(positions, key=len)[-1].name}; remove copies, or {_AS_THEY_ARE}"
        )
    names, counts, groups = _split(positions)
    groups = list(map(_in_time, groups))
    if len(groups[0]) > 1:
        groups = _in_step(groups, len(groups) // len(positions))
        repeats = _name_of_repeats(groups[0], name, "repeat" if "t" in names else "t")
        names.append(repeats)
        counts.append(len(groups[0]))
    table = np.array(groups, object).reshape(len(positions), *counts)
    if names[-1:] == ["t"]:
        names, counts, table = (
            ["t", *names[:-1]],
            [counts[-1], *counts[:-1]],
            np.moveaxis(table, -1, 1),
        )
    slices = table.reshape(len(positions), -1)[:, 0].tolist()
    problem = next(filter(None, map(displacement, positions)), "")
    if len({_mark(frame, "stack") for frame in slices}) > 1 and slice_step(slices) is None:
        table = table[sorted(range(len(slices)), key=lambda i: _mark(slices[i], "stack"))]
        problem = "it holds several stacks, which follow each other along z (slice them apart)"
    _warn_of_mixture(table.reshape(len(positions), -1).T.tolist(), name)
    frames = np.moveaxis(table, 0, -1).ravel().tolist()
    layout = _layout([*names, "z"], [*counts, len(positions)], frames)
    layout.slices, layout.problem = slices, problem
    return layout


def _in_step(groups: list[list[Frame]], per_position: int) -> list[list[Frame]]:
    """Sorts repeats by their marks, if they were acquired in another order at some position."""

    def marks(frame: Frame) -> list[Key]:
        return [_mark(frame, name) for name in _NEVER_ALONG_Z]

    sequences = [list(map(marks, group)) for group in groups]
    if all(each == sequences[i % per_position] for i, each in enumerate(sequences)):
        return groups
    if all(sorted(each) == sorted(sequences[i % per_position]) for i, each in enumerate(sequences)):
        return [sorted(group, key=marks) for group in groups]
    return groups


def _name_of_repeats(frames: list[Frame], name: str, otherwise: str) -> str:
    if len({_mark(frame, "diffusion") for frame in frames}) > 1:
        return "diffusion"
    if len({(frame.marks.phase, _mark(frame, "t")) for frame in frames}) < len(frames):
        warn(
            f"{name}: each slice position repeats {len(frames)} times; the repeats are on an axis "
            f"named {otherwise}, though they could be echoes or diffusion directions. If so, "
            "rename it with axes=",
            unless_given="axes",
        )
    return otherwise


def _warn_of_mixture(volumes: list[list[Frame]], name: str) -> None:
    for volume, mark in itertools.product(volumes, _NEVER_ALONG_Z):
        values = {_mark(frame, mark)[:1] for frame in volume} - {()}
        # A scanner adjusts an echo time or a b-value a little from slice to slice.
        if values and max(values)[0] > 1.2 * min(values)[0]:
            warn(
                f"{name}: the slices of one volume differ in {mark.replace('_', ' ')}, so they "
                "do not belong together; if no file is missing, slice them apart"
            )
            return


def _layout(names: list[str], counts: list[int], frames: list[Frame]) -> Layout:
    cells = dict(zip(np.ndindex(*counts), frames))
    axes = []
    for i, name in enumerate(names):
        line = ((0,) * i + (n,) + (0,) * (len(names) - i - 1) for n in range(counts[i]))
        axes.append(_axis(name, [cells[cell] for cell in line]))
    return Layout(axes, tuple(counts), cells)


def _axis(name: str, frames: list[Frame]) -> Axis:
    """`frames` are one for each position along it."""
    if name == "z":
        return Axis(name)
    if name != "t":
        return Axis(name, is_space=False)
    clocks = np.diff([frame.marks.times_ms for frame in frames], axis=0).T
    # The last clock starts again at midnight.
    clocks[-1] = (clocks[-1] + DAY_MS / 2) % DAY_MS - DAY_MS / 2
    steps = next((each for each in clocks if each.any() and np.isfinite(each).all()), None)
    if steps is None:
        return Axis(name)
    step = float(steps.mean())
    if step > 0 and np.abs(steps - step).max() <= _OFF_BEAT_PART * step:
        return stated_axis(name, round(step, 6), "ms")
    warn(
        f"{frames[0].name}: the frames are from {steps.min():g} to {steps.max():g} ms apart, so "
        "the axis t has no step; give one with spacing=",
        unless_given="spacing",
    )
    return Axis(name)


def slice_step(slices: Sequence[Frame]) -> Vector | None:
    """From one slice to the next, or None if they are not evenly spaced."""
    if len(slices) == 1:
        return slices[0].normal * (slices[0].slice_spacing or 1)
    # A tilted gantry makes this oblique to the slices, and the affine a shear.
    positions = np.array([frame.position for frame in slices])
    step = (positions[-1] - positions[0]) / (len(slices) - 1)
    drifts = positions - positions[0] - np.outer(range(len(slices)), step)
    is_even = np.linalg.norm(drifts, axis=1).max() <= _OFF_GRID_PART * np.linalg.norm(step)
    return step if step.any() and is_even else None


def segmented(
    frames: list[Frame], segments: Sequence[float], name: str
) -> tuple[Layout, Vector | None]:
    """A volume for each segment, and the step between its slices.

    A segmentation leaves out its empty frames, so the step may be shorter than any that is seen.
    """
    if problem := difference(frames):
        raise ValueError(f"{name} is not one volume: {problem}; {_AS_THEY_ARE}")
    positions = _by_position(frames)
    slices = [group[0] for group in positions]
    numbers, step = _slice_numbers(slices)
    ranks: dict[Key, int] = {(n,): i for i, n in enumerate(sorted({*segments}))}
    cells: dict[Shape, Frame] = {}
    for z, group in zip(numbers, positions):
        for frame in group:
            segment = ranks.get(_mark(frame, "segment"), 0 if len(ranks) == 1 else None)
            if segment is None or (segment, z) in cells:
                raise ValueError(
                    f"{name} has frames of no listed segment, or several of one segment at one "
                    f"position; open one file, or {_AS_THEY_ARE}"
                )
            cells[segment, z] = frame
    if len(ranks) == 1:
        cells = {cell[1:]: frame for cell, frame in cells.items()}
        return Layout([Axis("z")], (numbers[-1] + 1,), cells, slices), step
    axes = [Axis("segment", is_space=False), Axis("z")]
    return Layout(axes, (len(ranks), numbers[-1] + 1), cells, slices), step


def _slice_numbers(slices: list[Frame]) -> tuple[list[int], Vector | None]:
    offsets = np.array([frame.position for frame in slices]) - slices[0].position
    heights = _heights(slices) - _heights(slices[:1])
    spacing = slices[0].slice_spacing or min(np.diff(heights), default=1)
    numbers = np.rint(heights / spacing)
    if np.diff(numbers).all() and 0 < numbers[-1] < MAX_SEGMENTED_SLICES:
        step = offsets[-1] / numbers[-1]
        if np.abs(offsets - np.outer(numbers, step)).max() <= _OFF_GRID_PART * spacing:
            return numbers.astype(int).tolist(), step
    return list(range(len(slices))), slice_step(slices)
