"""What tells apart the frames that lie at one position: a time, an echo, a detector and so on."""

from __future__ import annotations

import itertools
import math
import re
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from slabwise.formats.dicom.fields import Fields

Key = tuple[float, ...]

_FIELDS = {
    "segment": ("ReferencedSegmentNumber",),
    "stack": ("StackID",),
    "t": ("TemporalPositionIndex", "TemporalPositionIdentifier"),
    "respiration": ("NominalPercentageOfRespiratoryPhase",),
    "voltage": ("KVP",),
    "inversion": ("InversionTimes", "InversionTime"),
    "flip_angle": ("FlipAngle",),
    "echo": ("EffectiveEchoTime", "EchoTime"),
}
_VECTORS = {
    "EnergyWindowVector": "energy_window",
    "DetectorVector": "detector",
    "PhaseVector": "phase",
    "RotationVector": "rotation",
    "RRIntervalVector": "interval",
    "TimeSlotVector": "t",
}
"""Nuclear medicine lists these, with a number for each frame."""
AXES = (
    *("segment", "stack", "energy_window", "detector", "phase", "rotation", "interval"),
    *("respiration", "t", "voltage", "inversion", "flip_angle", "echo", "part"),
)
"""The marks that can become an axis, slowest first."""
SETTINGS = ("voltage", "inversion", "flip_angle", "echo")
"""The marks that are settings of the scanner, and not counts. They may come in any order."""
DAY_MS = 86_400_000
_PARTS = (
    *(("M", "MAGNITUDE"), ("P", "PHASE"), ("R", "REAL"), ("I", "IMAGINARY")),
    *(("W", "WATER"), ("F", "FAT"), ("IP", "IN_PHASE"), ("OP", "OUT_OF_PHASE", "OPP_PHASE")),
)
"""The words of ImageType for the parts of an MR signal, in the order of their axis."""
_PART_NUMBERS = {word: number for number, words in enumerate(_PARTS) for word in words}
_ADVANCES = {
    **dict.fromkeys(("FrameTime", "FrameTimeVector", "TimeSliceVector"), "t"),
    **dict.fromkeys(("AngularViewVector", "FramePrimaryAngleVector"), "angle"),
    "FrameSecondaryAngleVector": "angle",
    "PageNumberVector": "page",
}
_FILMING_MODALITIES = ("US", "IVUS", "XA", "RF", "ES")
_B_VALUES = (("SIEMENS MR HEADER", 0x0019, 0x0C), ("Philips Imaging DD 001", 0x2001, 0x03))


class Marks(NamedTuple):
    """The fields of one frame by which it is sorted among the frames at the same position."""

    values: dict[str, Key]
    """By the names in `AXES`, and "diffusion"."""
    phase: Key
    """The frame's stated place in a heartbeat or a dynamic scan, if it has one."""
    indices: tuple[Key, ...]
    """The indices that state the frame's place in time outright."""
    delay_ms: Key
    """Since the heartbeat or the start of the scan."""
    date: Key
    clock_ms: Key
    instance: Key
    others: tuple[Key | tuple[str, ...], ...]
    """What else may order the frames that lie at one position."""
    times_ms: tuple[float, ...]
    """By each of the clocks that a file may use, the best first, and NaN where it does not."""


def marks_of(fields: Fields, b_value: Key) -> Marks:
    values = {name: fields.hint(*keywords) for name, keywords in _FIELDS.items()}
    values["echo"] += fields.hint("EchoNumbers")
    kinds = fields.words("ComplexImageComponent") or fields.words("ImageType")[2:]
    values["part"] = tuple(_PART_NUMBERS[word] for word in kinds if word in _PART_NUMBERS)[-1:]
    direction = Fields((fields.get("DiffusionGradientDirectionSequence") or [])[:1], fields)
    values["diffusion"] = (fields.hint("DiffusionBValue") or b_value) + tuple(
        round(part, 2) for part in direction.hint("DiffusionGradientOrientation")
    )
    delay_ms = fields.hint("NominalCardiacTriggerDelayTime", "TriggerTime", "FrameReferenceTime")
    offset_ms = tuple(1000 * s for s in fields.hint("TemporalPositionTimeOffset"))
    percent = fields.hint("NominalPercentageOfCardiacPhase")
    clock_ms = _clock_ms(fields)
    instance = fields.hint("InstanceNumber")
    indices = values["t"], fields.hint("DimensionIndexValues"), percent, offset_ms
    # Some makers number each volume's slices from 1 again.
    others = (
        *(fields.hint("AcquisitionNumber"), fields.hint("RepetitionTime")),
        *(fields.words("ImageType"), fields.words("ConvolutionKernel")),
    )
    counted_ms = tuple(n * step for n, step in zip(values["t"], fields.hint("TemporalResolution")))
    times_ms = tuple((*each, math.nan)[0] for each in (offset_ms, delay_ms, counted_ms, clock_ms))
    phase, date = percent or offset_ms or delay_ms, fields.hint("AcquisitionDate")
    return Marks(values, phase, indices, delay_ms, date, clock_ms, instance, others, times_ms)


def time_order(marks: Sequence[Marks]) -> list[int]:
    """The order of frames that lie at one position. The first field that differs decides."""
    clocks = [each.clock_ms for each in marks]
    if all(clocks) and max(clocks)[0] - min(clocks)[0] > DAY_MS / 2:
        # The scan ran past midnight, which files without a date do not show.
        is_undated = len({each.date for each in marks}) == 1
        clocks = [((ms + DAY_MS / 2) % DAY_MS if is_undated else ms,) for (ms,) in clocks]
    is_gated = _are_phases(marks)

    def moment(i: int) -> tuple[Any, ...]:
        own = marks[i]
        phase = own.delay_ms if is_gated else ()
        return own.indices, phase, own.date, clocks[i], own.delay_ms, own.instance, own.others

    return sorted(range(len(marks)), key=moment)


def _are_phases(marks: Sequence[Marks]) -> bool:
    """Whether the delays step through one heartbeat. Its phases may be acquired in any order."""
    if len(marks) < 2 or not all(each.delay_ms for each in marks):
        return False
    ordered = sorted(marks, key=lambda each: each.delay_ms)
    delays = np.array([each.delay_ms[0] for each in ordered])
    steps = np.diff(delays)
    # A perfusion scan takes one frame from each beat, at nearly the same delay.
    if not steps.all() or delays[-1] < 1.2 * delays[0]:
        return False
    is_numbered = all(a.instance < b.instance for a, b in itertools.pairwise(ordered))
    return is_numbered or bool(steps.max() < 1.2 * steps.min())


def _clock_ms(fields: Fields) -> Key:
    """The time of the acquisition, counted from midnight."""
    text = "".join(fields.words("AcquisitionTime")).replace(":", "")
    if not (match := re.fullmatch(r"(\d\d)(\d\d)(\d\d(?:\.\d*)?)", text.strip())):
        return ()
    hours, minutes, seconds = map(float, match.groups())
    return (1000 * (3600 * hours + 60 * minutes + seconds),)


def private_b_value(dataset: Any) -> Key:
    """Where Siemens and Philips put it before there was a standard field."""
    for creator, group, element in _B_VALUES:
        try:
            return (float(dataset.get_private_item(group, element, creator).value),)
        except (KeyError, ValueError, TypeError):
            continue
    return ()


def listed_marks(fields: Fields, length: int) -> dict[str, Key]:
    """The marks that a file lists at its top, with a value for each of `length` frames."""
    listed = {name: fields.hint(keyword) for keyword, name in _VECTORS.items()}
    return {name: values for name, values in listed.items() if len(values) == length}


def advance_of(fields: Fields) -> str:
    """The name of the axis along which a file's frames follow each other, if they have no place."""
    from pydicom.datadict import keyword_for_tag

    pointers = fields.get("FrameIncrementPointer") or []
    named = map(keyword_for_tag, [pointers] if isinstance(pointers, int) else pointers)
    # Without a pointer, the field that is there tells.
    keywords = list(named) or [keyword for keyword in _ADVANCES if fields.words(keyword)]
    is_film = fields.words("CineRate") or fields.get("Modality") in _FILMING_MODALITIES
    is_volume = fields.words("SpacingBetweenSlices") or fields.words("SliceLocationVector")
    usual = "t" if is_film and not is_volume else "z"
    return next((_ADVANCES[keyword] for keyword in keywords if keyword in _ADVANCES), usual)
