"""What a DICOM file says about its image, and about each of its frames."""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np

from slabwise.formats.dicom.fields import Fields, Vector
from slabwise.formats.dicom.marks import Marks, advance_of, listed_marks, marks_of, private_b_value
from slabwise.formats.dicom.meaning import Meaning, PixelSize, meaning_of, pixel_size_of
from slabwise.formats.dicom.pixels import PYDICOM_ERRORS, Pixels, read_header
from slabwise.formats.dicom.slides import Tiling, tiling_of
from slabwise.geometry.messages.warning import ignoring_warnings
from slabwise.runtime.extras import require
from slabwise.storage.files import Damaged, File, naming_damage

_AUXILIARY = {"LOCALIZER", "LABEL", "OVERVIEW"}
_WITH_PIXELS = ("Dose", "Segmentation", "Parametric Map", "Volume Storage")
"""Beside "Image Storage", the words that name a class whose rows must be followed by pixels."""


@dataclass(frozen=True, eq=False)
class Frame:
    """One picture in a DICOM file: where its pixels are stored, and where it lies in space."""

    pixels: Pixels
    index: int
    position: Vector | None
    orientation: Vector | None
    """The directions along a row and down a column."""
    size: PixelSize
    slice_spacing: float
    """Negative if the file stacks its frames against the normal, and 0 if it is not stated."""
    marks: Marks
    slope: float
    intercept: float

    @property
    def name(self) -> str:
        return self.pixels.file.name

    @property
    def normal(self) -> Vector:
        assert self.orientation is not None
        return np.cross(self.orientation[:3], self.orientation[3:])


class Mosaic(NamedTuple):
    """Siemens lays a volume's slices side by side in one square picture."""

    slices: int
    """0 if the file no longer says."""
    normal: Vector | None

    @property
    def side(self) -> int:
        return math.ceil(math.sqrt(self.slices))


@dataclass(frozen=True, eq=False)
class Image:
    """What one DICOM file says about its pixels, its series and its frames."""

    pixels: Pixels
    series: tuple[str, str]
    """Its series' UID and number."""
    storage: str
    """Its SOP class."""
    is_auxiliary: bool
    """Whether it only shows where the others lie, as a localiser or a slide's label does."""
    meaning: Meaning
    kind: str
    advance: str
    """The name of the axis along its frames, if they have no positions."""
    states_depth: bool
    """Whether it gives a slice's thickness or location, neither of which tells a step for sure."""
    segments: tuple[float, ...]
    """The numbers of a segmentation's segments, each of which leaves out its empty frames."""
    mosaic: Mosaic | None
    tiling: Tiling | None
    frames: list[Frame]
    """Of a tiled image, only the first."""


class NoImage(NamedTuple):
    """A report, a DICOMDIR or a maker's private file."""

    name: str
    storage: str


def read_image(file: File) -> Image | NoImage:
    pydicom = require("pydicom", "dicom", "DICOM")
    wrong_length = pydicom.errors.BytesLengthException
    # pydicom warns of every value that bends the standard.
    with naming_damage(file.name), ignoring_warnings():
        try:
            dataset, pixels = read_header(file)
            storage = dataset.file_meta.get("MediaStorageSOPClassUID") or dataset.get("SOPClassUID")
            if pixels is not None:
                return _image(dataset, pixels, str(storage))
            kind = getattr(storage, "name", "")
            has_pixels = "Rows" in dataset and any(word in kind for word in _WITH_PIXELS)
            if not kind or "Image Storage" in kind or has_pixels:
                raise Damaged(f"it is truncated at {file.size:,} bytes, before its pixels")
            return NoImage(file.name, str(storage))
        except NotImplementedError:
            raise ValueError(f"{file.name} has a compression that pydicom cannot decode") from None
        except (*PYDICOM_ERRORS, wrong_length, AttributeError, TypeError, OSError) as error:
            if isinstance(error, OSError) and (error.errno or file.concurrency > 1):
                raise
            raise Damaged(f"it is truncated or corrupt ({error})") from None


def _image(dataset: Any, pixels: Pixels, storage: str) -> Image:
    top = Fields([dataset])
    shared = top.within(top.get("SharedFunctionalGroupsSequence") or [])
    groups = (top.get("PerFrameFunctionalGroupsSequence") or [])[: pixels.frame_count]
    own = [shared.within([group]) for group in groups]
    b_value, advance = private_b_value(dataset), advance_of(shared)
    if tiling := tiling_of(shared, own, pixels):
        frames = [_frame(own[0] if own else shared, pixels, 0, b_value)]
    elif own:
        own += [shared] * (pixels.frame_count - len(own))
        frames = [_frame(fields, pixels, index, b_value) for index, fields in enumerate(own)]
    else:
        frames = _listed_frames(shared, _frame(shared, pixels, 0, b_value), advance)
    kinds, segmentation = top.words("ImageType"), top.get("SegmentationType")
    segments = top.get("SegmentSequence") if segmentation in ("BINARY", "FRACTIONAL") else None
    return Image(
        pixels,
        (str(top.get("SeriesInstanceUID") or ""), str(top.get("SeriesNumber") or "")),
        storage,
        bool(_AUXILIARY.intersection(kinds)),
        meaning_of(dataset, own or [shared]),
        "labels" if segmentation in ("BINARY", "LABELMAP") else "image",
        advance,
        bool(any(shared.hint("SliceThickness")) or shared.hint("SliceLocation")),
        tuple(Fields([segment]).number("SegmentNumber") for segment in segments or []),
        _mosaic(dataset, pixels) if "MOSAIC" in kinds else None,
        tiling,
        frames,
    )


def _frame(fields: Fields, pixels: Pixels, index: int, b_value: tuple[float, ...]) -> Frame:
    return Frame(
        pixels,
        index,
        fields.numbers("ImagePositionPatient", 3),
        _orientation(fields),
        pixel_size_of(fields),
        abs(fields.number("SpacingBetweenSlices")),
        marks_of(fields, b_value),
        fields.number("RescaleSlope") or 1,
        fields.number("RescaleIntercept"),
    )


def _orientation(fields: Fields) -> Vector | None:
    """Some programs write zeros for one that they do not know."""
    found = fields.numbers("ImageOrientationPatient", 6)
    return found if found is not None and found[:3].any() and found[3:].any() else None


def _listed_frames(fields: Fields, first: Frame, advance: str) -> list[Frame]:
    """The frames of a file that describes the first, and lists how the others differ from it."""
    length, step = first.pixels.frame_count, fields.number("SpacingBetweenSlices")
    if length == 1:
        return [first]
    numbers = fields.numbers("SliceVector", length)
    is_reconstructed = any(word.startswith("RECON") for word in fields.words("ImageType"))
    detectors = fields.get("DetectorInformationSequence")
    if detectors and (numbers is not None or is_reconstructed):
        detector = Fields(detectors[:1], fields)
        first = replace(
            first,
            position=detector.numbers("ImagePositionPatient", 3),
            orientation=_orientation(detector),
        )
    offsets: Any = fields.numbers("GridFrameOffsetVector", length)
    if offsets is not None:
        offsets = offsets - offsets[0]
    elif step and advance == "z":
        offsets = step * (np.arange(length) if numbers is None else numbers - 1)
        first = replace(first, slice_spacing=step)
    elif (locations := fields.numbers("SliceLocationVector", length)) is not None:
        steps = np.abs(np.diff(locations))
        first = replace(first, slice_spacing=steps[0] if np.allclose(steps, steps[0]) else 0)
    positions: Any = [None] * length
    if first.position is not None and first.orientation is not None:
        if offsets is not None:
            positions = first.position + np.outer(offsets, first.normal)
        elif advance == "t":
            first = replace(first, orientation=None)
    listed, times = listed_marks(fields, length), _frame_times_ms(fields, length)
    frames = []
    for index, (position, time_ms) in enumerate(zip(positions, times)):
        values = first.marks.values | {name: (each[index],) for name, each in listed.items()}
        marks = first.marks._replace(values=values, times_ms=(time_ms,) * len(first.marks.times_ms))
        frames.append(replace(first, index=index, position=position, marks=marks))
    return frames


def _frame_times_ms(fields: Fields, length: int) -> list[float]:
    steps = fields.hint("FrameTimeVector")
    if len(steps) != length:
        phases = [Fields([phase]) for phase in fields.get("PhaseInformationSequence") or []]
        step = fields.hint("FrameTime")
        if len(phases) == 1 and (step := phases[0].hint("ActualFrameDuration")):
            step = (step[0] + sum(phases[0].hint("PauseBetweenFrames")),)
        steps = step[:1] * length
    return np.cumsum(steps).tolist() or [math.nan] * length


def _mosaic(dataset: Any, pixels: Pixels) -> Mosaic:
    from nibabel.nicom import csareader

    try:
        header = csareader.get_csa_header(dataset) or {"tags": {}}
        normal = csareader.get_slice_normal(header)
        slices = csareader.get_n_mosaic(header)
        slices = slices or dataset.get_private_item(0x0019, 0x0A, "SIEMENS MR HEADER").value
        mosaic = Mosaic(int(slices), normal)
    except (*PYDICOM_ERRORS, csareader.CSAError, AssertionError, TypeError):
        return Mosaic(0, None)
    fits = mosaic.slices > 0 and not any(length % mosaic.side for length in pixels.shape[:2])
    return mosaic if fits else Mosaic(0, None)
