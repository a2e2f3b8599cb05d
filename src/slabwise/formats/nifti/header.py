"""Turns a NIfTI header into our metadata."""

from __future__ import annotations

from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.geometry.metadata.placing import placed, stated_axis
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.metadata.units import millimetres_in
from slabwise.geometry.regions import Shape

XFORM_CODES = range(1, 6)

ALIGNED = 2
"""Higher codes are those of templates, into which an image has been moved and scaled."""
LABEL_INTENTS = (1002, 1003)
COLOUR_INTENTS = (2003, 2004)
COLOUR_NAMES = {3: b"RGB", 4: b"RGBA"}
INTENT_FIELDS = ("intent_code", "intent_p1", "intent_p2", "intent_p3")
LENGTH_CODES = {1: "meter", 2: "millimeter", 3: "micrometer"}
TIME_CODES = {8: "second", 16: "millisecond", 24: "microsecond", 32: "Hz", 40: "ppm", 48: "rad/s"}
_SAME_PART = 0.01
"""As a share of a voxel's edge. The quaternion is coarse near half a turn."""


class Note(NamedTuple):
    """What the header states and we do not apply."""

    text: str
    unless_given: str | None = None
    """The argument of `sw.open` that settles it."""


def meta_of(header: Any, shape: Shape) -> tuple[Meta, Note | None]:
    units = int(header["xyzt_units"])
    length, time = LENGTH_CODES.get(units & 7), TIME_CODES.get(units & 56)
    steps, intent = header["pixdim"][1:], int(header["intent_code"])
    axes = [stated_axis(name, step, length) for name, step in zip("xyz", steps)]
    axes.append(stated_axis("t", steps[3], time, header["toffset"]))
    for name, step in zip(("c", None, None), steps[4:]):
        axes.append(Axis(name) if step == 1 else stated_axis(name, step))
    if len(shape) == 5 and (colours := COLOUR_NAMES.get(shape[4])):
        is_colour = intent in COLOUR_INTENTS or header["intent_name"].item() == colours
        axes[4] = replace(axes[4], is_colour=is_colour)
    attrs: dict[str, Any] = {}
    if text := header["descrip"].item().partition(b"\0")[0].decode(errors="replace"):
        attrs["description"] = text
    has_sform = header["sform_code"] and is_invertible(header.get_sform())
    code = int(header["sform_code"] if has_sform else header["qform_code"])
    if code not in (0, ALIGNED):
        attrs["xform_code"] = code
    if intent not in (0, LABEL_INTENTS[0]):
        attrs["intent"] = [header[name].item() for name in INTENT_FIELDS]
    kind = "labels" if intent in LABEL_INTENTS else "image"
    affine = np.array(header.get_qform() if code and not has_sform else header.get_best_affine())
    note = _contradiction(header, len(shape)) if has_sform else None
    if header["sform_code"] and not has_sform:
        instead = "its qform is used" if code else "it has no affine"
        note = Note(f"its sform flattens space, so {instead}; .with_meta(affine=) gives another")
    affine[:3] *= millimetres_in(length) or 1
    return placed(Meta(tuple(axes[: len(shape)]), kind, attrs=attrs), affine), note


def is_invertible(affine: NDArray[np.float64]) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def is_sheared(affine: NDArray[np.float64]) -> bool:
    turn = affine[:3, :3] / np.linalg.norm(affine[:3, :3], axis=0)
    return not np.allclose(turn.T @ turn, np.eye(3), atol=1e-4)


def _contradiction(header: Any, rank: int) -> Note | None:
    """We follow the sform, as nibabel does. Other programs follow pixdim or the qform."""
    sform = header.get_sform()
    steps, stated = np.linalg.norm(sform[:3, :3], axis=0), header["pixdim"][1:4][:rank]
    # Ones are what a program leaves that sets only the sform.
    if (stated != 1).any() and not np.allclose(steps[:rank], stated, rtol=_SAME_PART, atol=0):
        used, other = (tuple(float(f"{n:.6g}") for n in each) for each in (steps[:rank], stated))
        return Note(
            f"its sform gives voxels of {used}, which is used, but its pixdim says {other}; if "
            f"that is right, pass spacing={other}",
            "spacing",
        )
    if not header["qform_code"]:
        return None
    try:
        qform = header.get_qform()
    except ValueError:
        return None
    is_mirrored = np.linalg.det(sform) * np.linalg.det(qform) < 0
    # A qform for the scanner beside an sform for a template is what the two are for.
    is_meant = header["qform_code"] != header["sform_code"] > ALIGNED or is_sheared(sform)
    is_same = np.allclose(sform, qform, rtol=1e-5, atol=_SAME_PART * steps.max())
    if is_same or (is_meant and not is_mirrored):
        return None
    return Note(
        f"its qform and its sform {'mirror each other' if is_mirrored else 'disagree'}, and the "
        "sform is used; for the other, give nibabel.load(path).get_qform(), in millimetres, to "
        ".with_meta(affine=)"
    )
