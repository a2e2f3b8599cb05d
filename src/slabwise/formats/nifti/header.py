"""Turns a NIfTI header into our metadata, and back."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.writer import SaveRequest
from slabwise.geometry.metadata import attributes
from slabwise.geometry.metadata.axis_names import SPACE
from slabwise.geometry.metadata.placing import placed, roles_of, stated_axis
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.metadata.units import millimetres_in, seconds_in, unit_name
from slabwise.geometry.regions import Shape

ROLES = "xyztcuv"
"""The format's seven dimensions. The last two have no names in our arrays."""
XFORM_CODES = range(1, 6)

_ALIGNED = 2
"""Higher codes are those of templates, into which an image has been moved and scaled."""
_LONGEST_IN_VERSION_1 = 2**15 - 1
_LABEL_INTENTS = (1002, 1003)
_VECTOR_INTENT = 1007
_COLOUR_INTENTS = (2003, 2004)
_COMPONENT_INTENTS = (*range(1004, 1012), *_COLOUR_INTENTS)
_COLOUR_NAMES = {3: b"RGB", 4: b"RGBA"}
_INTENT_FIELDS = ("intent_code", "intent_p1", "intent_p2", "intent_p3")
_LENGTH_CODES = {1: "meter", 2: "millimeter", 3: "micrometer"}
_TIME_CODES = {8: "second", 16: "millisecond", 24: "microsecond", 32: "Hz", 40: "ppm", 48: "rad/s"}
_SAME_PART = 0.01
"""Of a voxel's edge. The quaternion is coarse near half a turn."""


class Note(NamedTuple):
    """What the header states and we do not apply."""

    text: str
    unless_given: str | None = None
    """The argument of `sw.open` that settles it."""


def meta_of(header: Any, shape: Shape) -> tuple[Meta, Note | None]:
    units = int(header["xyzt_units"])
    length, time = _LENGTH_CODES.get(units & 7), _TIME_CODES.get(units & 56)
    steps, intent = header["pixdim"][1:], int(header["intent_code"])
    axes = [stated_axis(name, step, length) for name, step in zip("xyz", steps)]
    axes.append(stated_axis("t", steps[3], time, header["toffset"]))
    for name, step in zip(("c", None, None), steps[4:]):
        axes.append(Axis(name) if step == 1 else stated_axis(name, step))
    if len(shape) == 5 and (colours := _COLOUR_NAMES.get(shape[4])):
        is_colour = intent in _COLOUR_INTENTS or header["intent_name"].item() == colours
        axes[4] = replace(axes[4], is_colour=is_colour)
    attrs: dict[str, Any] = {}
    if text := header["descrip"].item().partition(b"\0")[0].decode(errors="replace"):
        attrs["description"] = text
    has_sform = header["sform_code"] and _is_invertible(header.get_sform())
    code = int(header["sform_code"] if has_sform else header["qform_code"])
    if code not in (0, _ALIGNED):
        attrs["xform_code"] = code
    if intent not in (0, _LABEL_INTENTS[0]):
        attrs["intent"] = [header[name].item() for name in _INTENT_FIELDS]
    kind = "labels" if intent in _LABEL_INTENTS else "image"
    affine = np.array(header.get_qform() if code and not has_sform else header.get_best_affine())
    note = _contradiction(header, len(shape)) if has_sform else None
    if header["sform_code"] and not has_sform:
        instead = "its qform is used" if code else "it has no affine"
        note = Note(f"its sform flattens space, so {instead}; .with_meta(affine=) gives another")
    affine[:3] *= millimetres_in(length) or 1
    return placed(Meta(tuple(axes[: len(shape)]), kind, attrs=attrs), affine), note


def _is_invertible(affine: NDArray[np.float64]) -> bool:
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)


def _is_sheared(affine: NDArray[np.float64]) -> bool:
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
    is_meant = header["qform_code"] != header["sform_code"] > _ALIGNED or _is_sheared(sform)
    is_same = np.allclose(sform, qform, rtol=1e-5, atol=_SAME_PART * steps.max())
    if is_same or (is_meant and not is_mirrored):
        return None
    return Note(
        f"its qform and its sform {'mirror each other' if is_mirrored else 'disagree'}, and the "
        "sform is used; for the other, give nibabel.load(path).get_qform(), in millimetres, to "
        ".with_meta(affine=)"
    )


def roles_in_nifti(meta: Meta) -> list[str]:
    """A letter of `ROLES` for each axis. One that is not space takes x, y or z only by its name."""
    others = [
        i
        for i, name in enumerate(meta.usual_names)
        if i not in meta.spatial_axes and name not in SPACE
    ]
    # Frames and channels have their own dimensions, and the rest take those that are left.
    others.sort(key=lambda i: meta.usual_names[i] not in ("t", "c") and not meta.axes[i].is_colour)
    if len(others) > 4:
        raise ValueError(f"it has four axes that are not space, and not {len(others)}")
    late = dict(zip(others[2:], "uv"))
    kept = tuple(axis for i, axis in enumerate(meta.settled().axes) if i not in late)
    roles = iter(roles_of(replace(meta, axes=kept), ROLES[:5]))
    return [late.get(i) or next(roles) for i in range(len(meta.axes))]


def new_header(request: SaveRequest, roles: list[str]) -> tuple[bytes, list[str]]:
    """The header's bytes, and what it cannot hold or other programs will refuse."""
    import nibabel

    lengths, meta = dict(zip(roles, request.shape)), request.meta
    axes = {role: Axis(role) for role in ROLES}
    axes |= {role: replace(axis, name=role) for role, axis in zip(roles, meta.axes)}
    shape = [lengths.get(role, 1) for role in ROLES[: max(map(ROLES.index, roles)) + 1]]
    make: Any = nibabel.Nifti2Header if max(shape) > _LONGEST_IN_VERSION_1 else nibabel.Nifti1Header
    header = make(endianness="<")
    try:
        header.set_data_dtype(request.dtype.newbyteorder("<"))
    except Exception:
        raise request.unstorable("NIfTI", '"uint8"' if request.dtype == bool else "...") from None
    header.set_data_shape(shape)
    length, affine = _placement(replace(meta, axes=tuple(axes[role] for role in "xyz")), axes)
    code = meta.attrs.get("xform_code")
    code = code if type(code) is int and code in XFORM_CODES else _ALIGNED
    header.set_sform(affine, code)
    # The quaternion cannot shear, and readers that prefer it would misplace the voxels.
    if not _is_sheared(affine):
        header.set_qform(affine, code)
    time, scale = _nearest_unit(axes["t"].unit, _TIME_CODES, seconds_in, "second")
    header["pixdim"][1:4] = np.linalg.norm(affine[:3, :3], axis=0)
    header["pixdim"][4:] = axes["t"].spacing * scale, *(abs(axes[r].spacing) for r in "cuv")
    header["toffset"], header["xyzt_units"] = axes["t"].origin * scale, length + time
    for name, value in zip(_INTENT_FIELDS, _intent(meta, len(shape))):
        header[name] = value
    if request.colour_axis is not None and roles[request.colour_axis] == "c":
        header["intent_name"] = _COLOUR_NAMES.get(lengths["c"], b"")
    text = str(meta.attrs.get("description", "")).encode(errors="replace")[:79]
    header["descrip"] = text.decode(errors="ignore").encode()
    header.set_data_offset(header.single_vox_offset)
    header.set_slope_inter(1, 0)
    notes = [*_losses(meta, roles), *_refusals(shape, affine)]
    return bytes(header.binaryblock).ljust(header.single_vox_offset, b"\0"), notes


def _intent(meta: Meta, rank: int) -> list[Any]:
    kept: Any = meta.attrs.get("intent")
    if meta.kind == "labels":
        return [_LABEL_INTENTS[0]]
    if isinstance(kept, list) and list(map(type, kept)) == [int, float, float, float]:
        has_lost_components = kept[0] in _COMPONENT_INTENTS and rank < 4
        if not has_lost_components and kept[0] not in _LABEL_INTENTS:
            return kept
    # ITK reads a vector's first five dimensions, and would pass over any others.
    return [_VECTOR_INTENT] if rank == 5 else []


def _losses(meta: Meta, roles: list[str]) -> Iterator[str]:
    """What opening the file would not give back."""
    if scales := [name for name, value in meta.attrs.items() if attributes.scales(name, value)]:
        yield (
            f"NIfTI gets the stored values without {' and '.join(map(str, scales))} from attrs; "
            "apply that before saving, or save as .zarr"
        )
    spatial = meta.spatial_axes
    # An axis of no name is space only for want of a better idea, and goes by its position.
    if any(
        (i in spatial) != (role in SPACE) and (axis.is_space is not None or role in SPACE)
        for i, (axis, role) in enumerate(zip(meta.axes, roles))
    ):
        chosen = tuple(sorted(ROLES.index(roles[i]) for i in spatial))
        yield f"in NIfTI just the first three axes are space; open it with spatial={chosen}"
    renamed = (a for a, role in zip(meta.axes, roles) if a.name and a.usual_name != role)
    if names := [*(axis.name for axis in renamed), *(meta.channel_names or ())]:
        yield (
            f"NIfTI has only the axes x, y, z, t and c, and no channel names, so it loses "
            f"{reprlib.repr(names)}; to keep the names, save as .zarr"
        )
    for axis, role in zip(meta.axes, roles):
        unit = unit_name(axis.unit)
        is_time = seconds_in(unit) or unit in _TIME_CODES.values()
        is_held = millimetres_in(unit) if role in SPACE else role == "t" and is_time
        if unit and not is_held:
            yield f"NIfTI has no place for the unit {axis.unit!r}; to keep it, save as .zarr"


def _refusals(shape: list[int], affine: NDArray[np.float64]) -> Iterator[str]:
    """What is valid, and nibabel reads, but ITK and the programs built on it do not."""
    if _is_sheared(affine):
        yield (
            "its axes are not at right angles, so ITK and SimpleITK will refuse it; for them, "
            "first put it on an upright grid with sw.resample(like=)"
        )
    if max(shape) > _LONGEST_IN_VERSION_1:
        yield (
            f"an axis of {max(shape):,} needs NIfTI-2, which ITK and SimpleITK do not read; for "
            f"them, keep each axis within {_LONGEST_IN_VERSION_1:,}"
        )
    if len(shape) > 5:
        yield f"it has {len(shape)} axes, and SimpleITK reads up to 5; for that, save it in parts"


def _nearest_unit(
    unit: str | None, codes: dict[int, str], size_of: Any, fallback: str
) -> tuple[int, float]:
    """The code of `unit` or of `fallback`, and the factor that converts to it."""
    by_name = {name: code for code, name in codes.items()}
    if unit_name(unit) in by_name or not size_of(unit):
        return by_name.get(unit_name(unit) or "", 0), 1.0
    return by_name[fallback], size_of(unit) / size_of(fallback)


def _placement(space: Meta, axes: dict[str, Axis]) -> tuple[int, NDArray[np.float64]]:
    """The code of the unit of length, and the affine in that unit."""
    if any(axes[role].world_step for role in ROLES[3:]):
        raise ValueError("NIfTI needs the affine's axes as x, y and z; name them so")
    unit = next((axis.unit for axis in space.axes if millimetres_in(axis.unit)), None)
    affine = space.affine
    if unit is None and affine is not None:
        unit = "millimeter"
    fallback = "micrometer" if (millimetres_in(unit) or 1) < 1 else "millimeter"
    code, _ = _nearest_unit(unit, _LENGTH_CODES, millimetres_in, fallback)
    size = millimetres_in(_LENGTH_CODES.get(code)) or 1
    if affine is None:
        affine = np.eye(4)
        for i, axis in enumerate(space.axes):
            scale = millimetres_in(axis.unit) or size
            affine[i, [i, 3]] = axis.spacing * scale, axis.origin * scale
    affine[:3] /= size
    if not _is_invertible(affine):
        raise ValueError(f"NIfTI cannot store an affine that flattens space:\n{affine}")
    return code, affine
