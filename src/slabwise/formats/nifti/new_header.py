"""Makes the NIfTI header for an array that is being saved."""

from __future__ import annotations

import reprlib
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.nifti.header import (
    ALIGNED,
    COLOUR_INTENTS,
    COLOUR_NAMES,
    INTENT_FIELDS,
    LABEL_INTENTS,
    LENGTH_CODES,
    TIME_CODES,
    XFORM_CODES,
    is_invertible,
    is_sheared,
)
from slabwise.formats.writer import SaveRequest
from slabwise.geometry.metadata import attributes
from slabwise.geometry.metadata.axis_names import SPACE
from slabwise.geometry.metadata.placing import roles_of
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.metadata.units import millimetres_in, seconds_in, unit_name

ROLES = "xyztcuv"
"""The format's seven dimensions. The last two have no names in our arrays."""
_LONGEST_IN_VERSION_1 = 2**15 - 1
_VECTOR_INTENT = 1007
_COMPONENT_INTENTS = (*range(1004, 1012), *COLOUR_INTENTS)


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
    code = code if type(code) is int and code in XFORM_CODES else ALIGNED
    header.set_sform(affine, code)
    # The quaternion cannot shear, and readers that prefer it would misplace the voxels.
    if not is_sheared(affine):
        header.set_qform(affine, code)
    time, scale = _nearest_unit(axes["t"].unit, TIME_CODES, seconds_in, "second")
    header["pixdim"][1:4] = np.linalg.norm(affine[:3, :3], axis=0)
    header["pixdim"][4:] = axes["t"].spacing * scale, *(abs(axes[r].spacing) for r in "cuv")
    header["toffset"], header["xyzt_units"] = axes["t"].origin * scale, length + time
    for name, value in zip(INTENT_FIELDS, _intent(meta, len(shape))):
        header[name] = value
    if request.colour_axis is not None and roles[request.colour_axis] == "c":
        header["intent_name"] = COLOUR_NAMES.get(lengths["c"], b"")
    text = str(meta.attrs.get("description", "")).encode(errors="replace")[:79]
    header["descrip"] = text.decode(errors="ignore").encode()
    header.set_data_offset(header.single_vox_offset)
    header.set_slope_inter(1, 0)
    notes = [*_losses(meta, roles), *_refusals(shape, affine)]
    return bytes(header.binaryblock).ljust(header.single_vox_offset, b"\0"), notes


def _intent(meta: Meta, rank: int) -> list[Any]:
    kept: Any = meta.attrs.get("intent")
    if meta.kind == "labels":
        return [LABEL_INTENTS[0]]
    if isinstance(kept, list) and list(map(type, kept)) == [int, float, float, float]:
        has_lost_components = kept[0] in _COMPONENT_INTENTS and rank < 4
        if not has_lost_components and kept[0] not in LABEL_INTENTS:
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
        is_time = seconds_in(unit) or unit in TIME_CODES.values()
        is_held = millimetres_in(unit) if role in SPACE else role == "t" and is_time
        if unit and not is_held:
            yield f"NIfTI has no place for the unit {axis.unit!r}; to keep it, save as .zarr"


def _refusals(shape: list[int], affine: NDArray[np.float64]) -> Iterator[str]:
    """What is valid, and nibabel reads, but ITK and the programs built on it do not."""
    if is_sheared(affine):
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
    code, _ = _nearest_unit(unit, LENGTH_CODES, millimetres_in, fallback)
    size = millimetres_in(LENGTH_CODES.get(code)) or 1
    if affine is None:
        affine = np.eye(4)
        for i, axis in enumerate(space.axes):
            scale = millimetres_in(axis.unit) or size
            affine[i, [i, 3]] = axis.spacing * scale, axis.origin * scale
    affine[:3] /= size
    if not is_invertible(affine):
        raise ValueError(f"NIfTI cannot store an affine that flattens space:\n{affine}")
    return code, affine
