"""BigDataViewer: an XML file beside HDF5 or N5. Each tile, angle and illumination is a scene."""

from __future__ import annotations

import functools
import os
import re
from typing import Any
from xml.etree.ElementTree import Element

import numpy as np
from numpy.typing import NDArray

from slabwise.formats import n5
from slabwise.formats.bases.joined import JoinedReader
from slabwise.formats.container import Opened
from slabwise.formats.hdf5 import reader as hdf5
from slabwise.formats.hdf5.attributes import plain_attributes
from slabwise.formats.metadata.documents import read_json
from slabwise.formats.metadata.xml import naming_malformed, parsed
from slabwise.formats.microscopes.axes import stage_axis, with_channels
from slabwise.geometry.messages.warning import warn
from slabwise.geometry.metadata.placing import affine_of, placed
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.metadata.units import millimetres_in
from slabwise.geometry.regions import Shape
from slabwise.graph.reader import Reader
from slabwise.storage.files import MAX_HEADER_BYTES, File, require_local
from slabwise.storage.stores import FolderStore

MAX_FRAMES = 10**7
_SNIFFED_BYTES = 2**16


def is_mine(file: File) -> bool:
    """Tables of points are XML files too. A licence may stand before the first element."""
    return b"<SpimData" in file.head(_SNIFFED_BYTES)


@functools.lru_cache(maxsize=2)
def _root(file: File) -> Element:
    if not is_mine(file):
        raise ValueError(f"{file.name} is not BigDataViewer's XML, or is truncated or corrupt")
    if file.size > MAX_HEADER_BYTES:
        raise ValueError(f"{file.name} has {file.size:,} bytes; the limit is {MAX_HEADER_BYTES:,}")
    return parsed(file.head(file.size), file.name)


def _scenes(file: File) -> list[list[Element]]:
    """Setups that differ only in their channel are one scene."""
    found: dict[Any, list[Element]] = {}
    for number, setup in enumerate(
        _root(file).iterfind("SequenceDescription/ViewSetups/ViewSetup")
    ):
        stated = {own.tag: own.text for own in setup.iterfind("attributes/*")}
        channel = stated.pop("channel", None)
        place = (*sorted(stated.items()), setup.findtext("size"))
        seen = [own.findtext("attributes/channel") for own in found.get(place, ())]
        found.setdefault(number if channel is None or channel in seen else place, []).append(setup)
    return list(found.values())


def scenes(file: File) -> list[str]:
    return [first.findtext("name", "") for first, *_ in _scenes(file)]


def _numbers(text: Any) -> NDArray[np.float64]:
    return np.array(text.split(), float)


def _frames(root: Element) -> list[int]:
    stated: Any = root.find("SequenceDescription/Timepoints")
    pattern = stated.findtext("integerpattern") or ",".join(own.text for own in stated.iter("id"))
    if stated.get("type") == "range":
        pattern = f"{stated.findtext('first')}-{stated.findtext('last')}"
    found = re.findall(r"(\d+)(?:\s*-\s*(\d+)(?:\s*:\s*(\d+))?)?", pattern)
    runs = [
        range(int(first), int(last or first) + 1, int(step or 1)) for first, last, step in found
    ]
    if sum(map(len, runs)) > MAX_FRAMES:
        raise ValueError(f"it states more than the limit of {MAX_FRAMES:,} frames")
    return [frame for run in runs for frame in run]


class _Data:
    """Where one setup's arrays lie."""

    def __init__(self, file: File, setup: Element) -> None:
        self.setup, root = int(setup.findtext("id", "")), _root(file)
        loader: Any = root.find("SequenceDescription/ImageLoader")
        kind = loader.get("format")
        if kind not in ("bdv.hdf5", "bdv.n5"):
            raise ValueError(
                f"{file.name} keeps its images as {kind!r}; open those files themselves, or have "
                "BigStitcher resave them as HDF5 or N5"
            )
        name = os.path.join(root.findtext("BasePath", "."), loader.findtext(kind[4:]).strip())
        self.files, self._store = [file], None
        if kind == "bdv.hdf5":
            try:
                self.files.append(file.sibling(name))
            except FileNotFoundError as error:
                raise FileNotFoundError(f"{error}; {file.name} needs it beside it") from None
            with hdf5.reading(self.files[1]) as stored:
                about = plain_attributes(group := stored[f"s{self.setup:02}"])
                self.factors = group["resolutions"][...]
        else:
            require_local(file, "BigDataViewer N5")
            self._store = FolderStore(
                os.path.normpath(os.path.join(os.path.dirname(file.path), name))
            )
            if not (about := read_json(self._store, f"setup{self.setup}/{n5.DOCUMENT}") or {}):
                raise FileNotFoundError(f"{self._store.path} is missing; {file.name} needs it")
            self.factors = np.array(about.get("downsamplingFactors", [[1, 1, 1]]), float)
        self.stated_dtype = about.get("dataType")

    def member(self, frame: int, level: int) -> Reader:
        if self._store is None:
            key = f"t{frame:05}/s{self.setup:02}/{level}/cells"
            return hdf5.open_dataset(self.files[1], key)
        key = f"setup{self.setup}/timepoint{frame}/s{level}"
        if (attrs := read_json(self._store, f"{key}/{n5.DOCUMENT}")) is None:
            raise FileNotFoundError(f"{self._store.locate(key)} is missing")
        return n5.N5Reader(self._store, key, attrs)

    def dtype(self, stored: np.dtype[Any]) -> np.dtype[Any]:
        """Java has no unsigned numbers, and old files hold only uint16, without saying so."""
        stated = np.dtype(
            self.stated_dtype or ("u2" if stored == "i2" and not self._store else stored)
        )
        is_cast = {stated.kind, stored.kind} <= {"i", "u"} and stated.itemsize == stored.itemsize
        return stated if is_cast else stored


def levels(file: File, scene: int) -> int:
    with naming_malformed(file.name):
        return len(_Data(file, _scenes(file)[scene][0]).factors)


def _member(channels: list[_Data], frames: list[int], level: int, index: Shape) -> Reader:
    return channels[index[1] if len(index) > 1 else 0].member(frames[index[0]], level)


def open_image(file: File, scene: int, level: int) -> Opened:
    with naming_malformed(file.name):
        root, setups = _root(file), _scenes(file)[scene]
        first, *others = channels = [_Data(file, setup) for setup in setups]
        numbers = {str(own.setup) for own in channels}
        missing = root.iterfind("SequenceDescription/MissingViews/*")
        absent = {int(view.attrib["timepoint"]) for view in missing if view.get("setup") in numbers}
        frames = [frame for frame in _frames(root) if frame not in absent]
        if absent:
            warn(f"{file.name} lacks this scene's frames {sorted(absent)[:10]}, which are left out")
        member = functools.partial(_member, channels, frames, level)
        lead = (len(frames), len(channels)) if others else (len(frames),)
        dtype = first.dtype(member((0,)).dtype)
        reader = JoinedReader(first.files, "BigDataViewer", member, lead, dtype=dtype)
        # A voxel of a level lies in the middle of those that it stands for.
        factors = first.factors[level]
        of_level = np.vstack([np.c_[np.diag(factors), (factors - 1) / 2], (0, 0, 0, 1)])
        matrix = _place(file, setups) @ of_level
        return reader, _described(root, setups, matrix, reader.shape)


def _described(root: Element, setups: list[Element], matrix: NDArray[Any], shape: Shape) -> Meta:
    unit, linear = setups[0].findtext("voxelSize/unit"), matrix[:, :3]
    is_upright = not (linear - np.diag(np.diag(linear))).any()
    steps = np.diag(linear) if is_upright else np.linalg.norm(linear, axis=0)
    space = [stage_axis(name, step, at, unit) for name, step, at in zip("xyz", steps, matrix[:, 3])]
    path = "SequenceDescription/ViewSetups/Attributes[@name='channel']/*"
    known = {own.findtext("id"): own.findtext("name") for own in root.iterfind(path)}
    names = [known.get(setup.findtext("attributes/channel")) for setup in setups]
    meta = with_channels([Axis("t"), Axis("c")][: len(shape) - 3] + space[::-1], shape, names)
    in_mm = matrix * (millimetres_in(unit) or 1)
    return meta if is_upright else placed(meta, affine_of([*in_mm.T[2::-1]], in_mm[:, 3]))


def _registrations(root: Element, setup: Element) -> list[NDArray[Any]]:
    """One for each frame. Of a frame's transforms, the last that is listed applies first."""
    found = []
    for view in root.iterfind(f"ViewRegistrations/*[@setup='{int(setup.findtext('id', ''))}']"):
        rows = [_numbers(own.text).reshape(3, 4) for own in view.iterfind("ViewTransform/affine")]
        squares = [np.vstack([own, (0, 0, 0, 1)]) for own in rows]
        found.append(functools.reduce(np.matmul, squares, np.eye(4))[:3])
    return found or [np.eye(4)[:3]]


def _voxel_size(setup: Element) -> NDArray[np.float64]:
    return _numbers(setup.findtext("voxelSize/size", "1 1 1"))


def _place(file: File, setups: list[Element]) -> NDArray[Any]:
    """From x, y and z to the voxel size's unit. Registrations often count in pixels instead."""
    root = _root(file)
    matrices = [matrix for setup in setups for matrix in _registrations(root, setup)]
    if not np.allclose(matrices, matrices[0]):
        warn(f"{file.name} registers frames or channels apart; all are placed as the first one is")
    if np.array_equal(matrices[0][:, :3], np.eye(3)):
        # Such a file has left the calibration to its voxel size.
        return np.asarray(matrices[0] * _voxel_size(setups[0])[:, None])
    reference = _scenes(file)[0][0]
    length = np.linalg.norm(_registrations(root, reference)[0][:, 0])
    return np.asarray(matrices[0] * _voxel_size(reference)[0] / length)
