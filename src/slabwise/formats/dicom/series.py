"""Opens one series of DICOM files as an array, with its axes, its place and its meaning."""

from __future__ import annotations

import os
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from slabwise.formats.container import Opened, check_level, no_such_key, several_arrays
from slabwise.formats.dicom import arranging
from slabwise.formats.dicom.arranging import Layout
from slabwise.formats.dicom.fields import Vector
from slabwise.formats.dicom.frames import Frame, Image, NoImage, read_image
from slabwise.formats.dicom.meaning import COLOURS
from slabwise.formats.dicom.reader import DicomReader, TileReader
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.placing import LPS_TO_RAS, affine_of, placed, stated_axis
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.storage.files import File

_WITHOUT_SLICES = ("CR", "DX", "MG", "IO", "PX", "XA", "RF", "RTIMAGE", "US", "ES", "XC", "OP")
"""The modalities whose files are radiographs, stills or photographs, each taken on its own."""


def open_file(file: File, key: str | int | None, level: int) -> Opened:
    return open_series([file], file.name, key, level)


def open_series(
    files: Sequence[File], name: str, key: str | int | None, level: int, keeps_order: bool = False
) -> Opened:
    files = [file for file in files if not os.path.basename(file.name).startswith("._")]
    images = _chosen(_images(files), name, key)
    if not keeps_order:
        images = [image for image in images if not image.is_auxiliary] or images
    if all(image.tiling for image in images):
        return _open_slide(images, name, level)
    check_level(name, level)
    first = images[0].pixels
    for image in images:
        pixels = image.pixels
        if (pixels.shape, pixels.dtype) != (first.shape, first.dtype) or image.tiling:
            raise ValueError(
                f"{pixels.file.name} holds {pixels.dtype} {pixels.shape}, but "
                f"{first.file.name} holds {first.dtype} {first.shape}"
            )
    images = _with_one_dose_scale(images, name)
    if any(image.mosaic for image in images):
        return _open_mosaics(images, name, keeps_order)
    return _open_frames(images, name, keeps_order)


def _images(files: Sequence[File]) -> list[Image]:
    found = list(map(read_image, files))
    images = [image for image in found if isinstance(image, Image)]
    with_pixels = {image.storage for image in images}
    for other in found:
        if isinstance(other, NoImage) and other.storage in with_pixels:
            raise OSError(f"{other.name} is damaged: it is truncated before its pixels")
    return images


def _chosen(images: list[Image], name: str, key: str | int | None) -> list[Image]:
    """One series. Its key is its number, or its UID where the numbers do not tell them apart."""
    found = dict(image.series for image in images)
    if not found:
        raise ValueError(
            f"{name} is DICOM, but holds no image; beside a DICOMDIR, open the folder that holds "
            "a series' own files"
        )
    are_numbered = all(found.values()) and len(set(found.values())) == len(found)
    keys = {number if are_numbered else uid: uid for uid, number in found.items()}
    if key is None and len(keys) > 1:
        raise several_arrays(name, list(keys))
    uid = next(iter(found)) if key is None else keys.get(str(key), str(key))
    if uid not in found:
        raise no_such_key(name, key, list(keys))
    return [image for image in images if image.series[0] == uid]


def _with_one_dose_scale(images: list[Image], name: str) -> list[Image]:
    """Stored doses of different scales cannot share an array, so those are scaled."""
    scales = [image.meaning.attrs.get("DoseGridScaling", 1) for image in images]
    if len(set(scales)) == 1:
        if scales[0] != 1:
            warn(f"{name}: its dose scale is not applied; multiply by attrs['DoseGridScaling']")
        return images
    warn(f"{name}: its files differ in DoseGridScaling, so each is applied, and values are doses")
    scaled = []
    for image, scale in zip(images, scales):
        image.meaning.attrs.pop("DoseGridScaling", None)
        frames = [
            replace(frame, slope=frame.slope * scale, intercept=frame.intercept * scale)
            for frame in image.frames
        ]
        scaled.append(replace(image, frames=frames))
    return scaled


def _open_frames(images: list[Image], name: str, keeps_order: bool) -> Opened:
    frames = [frame for image in images for frame in image.frames]
    first, segments = frames[0], [number for image in images for number in image.segments]
    is_placed = all(f.position is not None and f.orientation is not None for f in frames)
    if segments and is_placed and not keeps_order:
        layout, step = arranging.segmented(frames, segments, name)
    else:
        advance = images[0].advance if len(frames) > len(images) else "z"
        layout = arranging.arranged(frames, name, advance, keeps_order)
        step = arranging.slice_step(layout.slices) if layout.slices else None
    problem = layout.problem or (_why_unplaced(layout.slices, step) if layout.slices else "")
    if problem:
        _warn_unplaced(name, problem)
    elif layout.slices:
        layout.axes[-1] = Axis("z", unit="millimeter")
    elif layout.axes[-1].name == "z":
        layout.axes[-1] = _unplaced_z(images[0], layout.counts[-1], name)
    meta = _meta(images, layout.axes, name)
    if layout.slices and not problem:
        meta = _with_place(meta, first, step, layout.slices[0].position)
    return DicomReader(layout.frames, layout.counts, name), meta


def _unplaced_z(image: Image, length: int, name: str) -> Axis:
    """The axis along pictures that state no positions."""
    spacing = abs(image.frames[0].slice_spacing)
    if spacing or length == 1:
        return stated_axis("z", spacing, "mm")
    if image.states_depth:
        warn(
            f"{name}: its slices state no positions, so they are not sorted by them, and z has no "
            "spacing; if their SliceThickness or SliceLocation tells it, pass spacing=",
            unless_given="spacing",
        )
    elif len(image.frames) == 1 and image.meaning.attrs.get("Modality") in _WITHOUT_SLICES:
        return Axis("z", is_space=False)
    return Axis("z")


def _why_unplaced(slices: list[Frame], step: Vector | None) -> str:
    if step is None:
        steps = np.diff(np.array([frame.position for frame in slices]), axis=0)
        strays = np.linalg.norm(steps - steps.mean(axis=0), axis=1)
        near = slices[int(strays.argmax()) + 1].name
        return f"its slices are not evenly spaced (is one missing or out of order near {near}?)"
    size = slices[0].size
    return "it states no pixel spacing" if size.spacing is None or not size.unit else ""


def _warn_unplaced(name: str, problem: str) -> None:
    warn(f"{name}: {problem}, so it has no affine and no z spacing; .with_meta() can give them")


def _with_place(meta: Meta, frame: Frame, step: Any, corner: Any) -> Meta:
    return placed(meta, LPS_TO_RAS @ affine_of([step, *_pixel_steps(frame)], corner))


def _pixel_steps(frame: Frame) -> Vector:
    """The step to the next row, and that to the next column."""
    directions = np.asarray(frame.orientation, float).reshape(2, 3)[::-1]
    return np.asarray(directions * np.asarray(frame.size.spacing).reshape(2, 1))


def _meta(images: list[Image], leading: list[Axis], name: str) -> Meta:
    """The axes, the kind and the attributes. It also says, once, what is not applied."""
    first, sizes = images[0], [frame.size for image in images for frame in image.frames]
    for note in dict.fromkeys(note for image in images for note in image.meaning.notes):
        warn(f"{name}: {note}", topic=note)
    spacing, unit, note = next((size for size in sizes if size.note), sizes[0])
    has_positions = all(frame.position is not None for image in images for frame in image.frames)
    if not has_positions and any(arranging.differs(size.spacing, spacing) for size in sizes):
        spacing = None
        note = "its frames differ in pixel spacing, so it has none; open one file, or pass spacing="
    if note:
        warn(f"{name}: {note}", unless_given="spacing")
    rows, columns = (None, None) if spacing is None else spacing
    axes = [*leading, stated_axis("y", rows, unit), stated_axis("x", columns, unit)]
    if len(first.pixels.shape) == 3:
        is_colour = first.pixels.options.get("photometric_interpretation") in COLOURS
        axes.append(Axis("c", is_colour=is_colour and first.pixels.shape[2] == 3))
    attrs = dict(first.meaning.attrs)
    for field in ("calibration", "palette", "photometric_interpretation"):
        if any(image.meaning.attrs.get(field) != attrs.get(field) for image in images):
            attrs.pop(field, None)
            warn(f"{name}: its files differ in their {field}, so attrs has none; open them singly")
    return Meta(tuple(axes), first.kind, attrs=attrs)


def _open_mosaics(images: list[Image], name: str, keeps_order: bool) -> Opened:
    frames, mosaic = [frame for image in images for frame in image.frames], images[0].mosaic
    layout = arranging.in_order(frames, "t") if keeps_order else arranging.unplaced(frames, "t")
    if len(frames) == 1:
        layout = Layout([], (), {(): frames[0]})
    counts = {image.mosaic.slices if image.mosaic else 0 for image in images}
    if mosaic is None or counts != {mosaic.slices} or not mosaic.slices:
        warn(
            f"{name} is a Siemens mosaic whose number of slices is missing or wrong, so they are "
            "left side by side, with no affine; convert it with dcm2niix"
        )
        layout = layout if layout.axes else arranging.in_order(frames, "t")
        return DicomReader(layout.frames, layout.counts, name), _meta(images, layout.axes, name)
    first, reader = frames[0], DicomReader(layout.frames, layout.counts, name, mosaic)
    problem = arranging.difference(frames) or arranging.displacement(frames)
    needed = first.position, first.orientation, first.size.spacing, mosaic.normal
    if any(value is None for value in needed) or not first.slice_spacing:
        problem = "its mosaic does not state where its slices lie"
    meta = _meta(images, [*layout.axes, Axis("z", unit=None if problem else "millimeter")], name)
    if problem:
        _warn_unplaced(name, problem)
        return reader, meta
    # The stated position is the corner of a picture as large as the mosaic, about the same centre.
    margins = np.multiply(first.pixels.shape[:2], 1 - 1 / mosaic.side) / 2
    corner = margins @ _pixel_steps(first) + np.asarray(first.position)
    step = first.normal * np.copysign(first.slice_spacing, first.normal @ np.asarray(mosaic.normal))
    return reader, _with_place(meta, first, step, corner)


def _open_slide(images: list[Image], name: str, level: int) -> Opened:
    """Each file is a level of the pyramid."""
    tilings = {image.tiling.shape: (image, image.tiling) for image in images if image.tiling}
    if len(tilings) < len(images):
        raise ValueError(
            f"{name} keeps one level of a slide in several files, which slabwise does not join; "
            "open one file"
        )
    check_level(name, level, len(images))
    shapes = sorted(tilings, reverse=True)
    image, tiling = tilings[shapes[level]]
    first, indices = image.frames[0], tiling.indices
    if indices is None:
        warn(
            f"{name}: its tiles do not fill a grid, so they are left on an axis named tile; "
            "convert the slide to TILED_FULL, or to OME-TIFF"
        )
        indices = np.arange(image.pixels.frame_count).reshape(-1, 1, 1)
        reader = TileReader(first, indices, image.pixels.shape[:2], name)
        return reader, _meta([image], [Axis("tile")], name)
    is_grey = tiling.layer == "path" and len(image.pixels.shape) == 2
    layers = Axis("c") if is_grey else Axis(tiling.layer, is_space=False)
    axes = [layers, stated_axis("z", first.slice_spacing, "mm")]
    if indices.shape[0] == 1:
        axes, indices = axes[1:], indices[0]
    # All levels cover the same extent, so a coarser one's first centre lies further in.
    inwards = (1 - np.divide(tiling.shape, shapes[0])) / 2
    meta = _meta([image], axes, name)
    offsets = [*[0] * len(axes), *inwards.tolist(), 0][: len(meta.axes)]
    return TileReader(first, indices, tiling.shape, name), meta.moved(offsets)
