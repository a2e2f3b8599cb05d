"""The metadata of Analyze 7.5, from which NIfTI grew, and of CIFTI, which lies in a NIfTI file."""

from __future__ import annotations

import os
import struct
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.formats.metadata.xml import naming_malformed, parsed
from slabwise.geometry.metadata.placing import placed, stated_axis
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.regions import Shape
from slabwise.storage.files import MAX_HEADER_BYTES, Damaged, File

CIFTI_INTENTS = range(3000, 3100)
_EXTENSIONS_START, _CIFTI_EXTENSION = 544, 32
_CIFTI_NAMES = {"BRAIN_MODELS": "grayordinate", "PARCELS": "parcel", "SCALARS": "c", "LABELS": "c"}


def analyze_meta(file: File, header: Any, shape: Shape) -> Meta:
    """Analyze does not say which side is left. nibabel's reading is SPM's, with its .mat file."""
    import nibabel

    steps = header["pixdim"][1:]
    axes = [stated_axis(name, abs(step), "mm") for name, step in zip("xyz", steps)]
    axes += [stated_axis("t", steps[3]), *[Axis()] * 3]
    affine = header.get_best_affine()
    if os.path.isfile(os.path.splitext(file.path.removesuffix(".gz"))[0] + ".mat"):
        affine = nibabel.Spm2AnalyzeImage.from_filename(file.path).affine
    return placed(Meta(tuple(axes[: len(shape)])), np.array(affine, float))


def _cifti_xml(file: File, header: Any) -> bytes:
    start = _EXTENSIONS_START
    while start + 8 <= header.get_data_offset():
        size, code = struct.unpack(f"{header.endianness}ii", file.read(start, 8).data)
        if not 8 <= size <= MAX_HEADER_BYTES:
            break
        if code == _CIFTI_EXTENSION:
            return file.read(start + 8, size - 8).tobytes().rstrip(b"\0")
        start += size
    raise Damaged("it lacks CIFTI's XML")


def cifti_meta(file: File, header: Any, shape: Shape) -> Meta:
    """No axis of its matrix is space."""
    meta, axes = Meta(()), [Axis(is_space=False)] * len(shape)
    maps = parsed(_cifti_xml(file, header), file.name).iterfind("Matrix/MatrixIndicesMap")
    with naming_malformed(file.name):
        for stated in maps:
            kind = stated.attrib["IndicesMapToDataType"].removeprefix("CIFTI_INDEX_TYPE_")
            axis = Axis(_CIFTI_NAMES.get(kind), is_space=False)
            if kind == "SERIES":
                scale, unit = 10.0 ** int(stated.get("SeriesExponent", 0)), stated.get("SeriesUnit")
                step, start = (
                    scale * float(stated.attrib[f"Series{n}"]) for n in ("Step", "Start")
                )
                axis = stated_axis(
                    "t" if unit == "SECOND" else None, step, str(unit).lower(), start
                )
            for number in map(int, stated.attrib["AppliesToMatrixDimension"].split(",")):
                is_taken = axis.name in (own.name for own in axes)
                axes[number] = replace(axis, name=None if is_taken else axis.name, is_space=False)
                names = tuple(own.text or "" for own in stated.iterfind("NamedMap/MapName"))
                if axes[number].name == "c" and len(names) == shape[number] and all(names):
                    meta = replace(meta, channel_names=names)
            meta = replace(meta, kind="labels") if kind == "LABELS" else meta
    return replace(meta, axes=tuple(axes))
