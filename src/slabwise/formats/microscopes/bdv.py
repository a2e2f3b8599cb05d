"""BigDataViewer: an XML file beside HDF5 or N5. Each of its view setups is a scene."""

from __future__ import annotations

import contextlib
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
from slabwise.formats.microscopes.axes import stage_axis
from slabwise.geometry.regions import Shape
from slabwise.geometry.space import Axis, Meta
from slabwise.geometry.warning import warn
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


def _setups(file: File) -> list[Element]:
    return _root(file).findall("SequenceDescription/ViewSetups/ViewSetup")


def scenes(file: File) -> list[str]:
    return [setup.findtext("name", "") for setup in _setups(file)]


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

    def __init__(self, file: File, scene: int) -> None:
        self.setup, root = int(_setups(file)[scene].findtext("id", "")), _root(file)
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

    def member(self, frames: list[int], level: int, index: Shape) -> Reader:
        if self._store is None:
            key = f"t{frames[index[0]]:05}/s{self.setup:02}/{level}/cells"
            return hdf5.open_dataset(self.files[1], key)
        key = f"setup{self.setup}/timepoint{frames[index[0]]}/s{level}"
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
        return len(_Data(file, scene).factors)


def open_image(file: File, scene: int, level: int) -> Opened:
    with naming_malformed(file.name):
        data, root, setup = _Data(file, scene), _root(file), _setups(file)[scene]
        missing = root.iterfind(f"SequenceDescription/MissingViews/*[@setup='{data.setup}']")
        absent, stated = {int(view.attrib["timepoint"]) for view in missing}, _frames(root)
        frames = [frame for frame in stated if frame not in absent]
        if len(frames) < len(stated):
            warn(f"{file.name} lacks this setup's frames {sorted(absent)[:10]}, which are left out")
        member = functools.partial(data.member, frames, level)
        dtype = data.dtype(member((0,)).dtype)
        reader = JoinedReader(data.files, "BigDataViewer", member, (len(frames),), dtype=dtype)
        sizes = _numbers(setup.findtext("voxelSize/size", "1 1 1"))
        steps, corner = _place(file.name, root, data.setup, sizes)
        unit, factors = setup.findtext("voxelSize/unit"), data.factors[level]
        axes = [
            stage_axis(name, step * factor, start + step * (factor - 1) / 2, unit)
            for name, step, factor, start in zip("xyz", steps, factors, corner)
        ]
        return reader, Meta((Axis("t"), *axes[::-1]))


def _place(name: str, root: Element, setup: int, sizes: NDArray[Any]) -> tuple[Any, Any]:
    """The steps and the corner along x, y and z. Registrations often count in pixels of x."""
    matrices = []
    for view in root.iterfind(f"ViewRegistrations/ViewRegistration[@setup='{setup}']"):
        rows = [_numbers(own.text).reshape(3, 4) for own in view.iterfind("ViewTransform/affine")]
        # The last one that is listed applies first.
        squares = [np.vstack([own, (0, 0, 0, 1)]) for own in rows]
        matrices.append(functools.reduce(np.matmul, squares, np.eye(4))[:3])
    with contextlib.suppress(IndexError):
        first = matrices[0]
        if not np.allclose(matrices, first):
            warn(f"{name} registers each frame differently; all are placed as the first one is")
        scales = np.diag(first)
        is_upright = np.allclose(first[:, :3], np.diag(scales)) and scales.all()
        if is_upright:
            steps = sizes * np.sign(scales)
            return steps, first[:, 3] * steps / scales
        warn(
            f"{name} turns or shears the setup {setup} by {first.tolist()}, which is not applied; "
            "sw.affine_transform or sw.deskew can do that"
        )
    return sizes, np.zeros(3)
