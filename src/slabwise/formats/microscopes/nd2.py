"""Nikon's ND2, through the nd2 package. Each stage position is a scene, and a frame is a chunk."""

from __future__ import annotations

import contextlib
import functools
import math
import struct
import zlib
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from slabwise.formats.microscopes.axes import (
    stage_axis,
    warn_of_early_end,
    with_channels,
)
from slabwise.geometry.indices import IntArray
from slabwise.geometry.messages.warning import ignoring_warnings
from slabwise.geometry.metadata.placing import stated_axis
from slabwise.geometry.metadata.space import Axis, Meta
from slabwise.geometry.regions import Box
from slabwise.runtime.extras import require
from slabwise.runtime.process_local import ProcessLocal
from slabwise.storage.files import Damaged, File, Handle

MAX_FRAMES = 10**8
_IN_A_FRAME = "CYXS"
_SAMPLES = "blue", "green", "red"
"""A colour camera's, in the order in which they are stored and nd2 gives them."""
_EVEN_SHARE = 0.1
"""The first interval may differ from the mean one by this much, for frames to count as even."""


@contextlib.contextmanager
def _parsing() -> Iterator[None]:
    try:
        yield
    except (ValueError, TypeError, LookupError, AssertionError, struct.error, zlib.error) as error:
        raise Damaged(
            f"it is truncated or corrupt ({error}); nd2.rescue_nd2 may find its frames"
        ) from None


def _open(file: File) -> Any:
    """nd2 gets a handle of ours, since it would map a real file into memory, beyond the budget."""
    nd2 = require("nd2", "microscopes", f"reading {file.name}")
    if file.head(4) not in (b"\xda\xce\xbe\n", b"\0\0\0\x0c"):
        raise Damaged("it is truncated, or is no ND2 file")
    with _parsing():
        return nd2.ND2File(Handle(file.name, file.size, file.read))


@functools.lru_cache(maxsize=2)
def _shared(file: File) -> ProcessLocal[Any]:
    return ProcessLocal(functools.partial(_open, file))


def _loop(stored: Any, kind: str) -> Any:
    return next((loop.parameters for loop in stored.experiment if loop.type == kind), None)


def scenes(file: File) -> list[str]:
    with _parsing():
        count = (stored := _shared(file).get()).sizes.get("P", 1)
        points = getattr(_loop(stored, "XYPosLoop"), "points", ())
        return [point.name or "" for point in points] if len(points) == count else [""] * count


def open_image(file: File, scene: int, level: int) -> _Position:
    with _parsing():
        return _Position(file, scene)


def _stored_frames(stored: Any, file_bytes: int) -> list[int]:
    """nd2 gives zeros for the other frames, and only this private table tells which they are."""
    fields = stored.attributes
    least = 0 if fields.compressionType == "lossless" else fields.heightPx * fields.widthBytes
    return [n for n, start in stored._rdr._frame_offsets.items() if start + least <= file_bytes]


class _Position:
    """The frames of one stage position, as an `Image`."""

    def __init__(self, file: File, scene: int) -> None:
        self._stored = _shared(file)
        stored = self._stored.get()
        loops = {name: n for name, n in stored.sizes.items() if name not in _IN_A_FRAME}
        if (total := math.prod(loops.values())) > MAX_FRAMES:
            raise ValueError(f"it states {total:,} frames, and the limit is {MAX_FRAMES:,}")
        frames = np.arange(total).reshape(*loops.values(), 1)
        frames = frames.take(scene, list(loops).index("P")) if "P" in loops else frames
        letters = [name for name in stored.sizes if name != "P"]
        if not stored.is_legacy:
            is_whole = np.isin(frames, _stored_frames(stored, file.size)).reshape(len(frames), -1)
            whole = int(np.argmin(np.append(is_whole.all(1), False)))
            warn_of_early_end(file.name, letters[0].lower(), whole, len(frames))
            frames = frames[:whole]
        self._frames = frames[..., 0]
        frame = tuple(n for name, n in stored.sizes.items() if name in _IN_A_FRAME)
        self.shape, self.dtype = (*self._frames.shape, *frame), stored.dtype
        self.chunks = (*[1] * self._frames.ndim, *frame)
        self.metadata = self._described(stored, letters)

    def _described(self, stored: Any, letters: list[str]) -> Meta:
        samples = Axis("s" if "C" in letters else "c", is_space=False)
        known = {name: Axis(name.lower()) for name in "TZCYX"} | {"S": samples}
        channels = [] if stored.is_legacy else stored.metadata.channels or []
        if channels:
            volume = channels[0].volume
            are_lengths = np.array([own == "distance" for own in volume.axesInterpretation])
            steps = np.where(are_lengths & volume.axesCalibrated, volume.axesCalibration, 0.0)
            corner = [0.0] * 3
            # A file need not hold its frames' times and positions.
            with contextlib.suppress(IndexError), ignoring_warnings():
                first = stored.frame_metadata(int(self._frames.flat[0])).channels[0]
                corner = _corner(volume, first.position.stagePositionUm, steps)
            if not getattr(_loop(stored, "ZStackLoop"), "bottomToTop", True):
                corner[2] = 0
            known |= {
                n: stage_axis(n.lower(), step, at) for n, step, at in zip("XYZ", steps, corner)
            }
            if "T" in letters:
                frames = np.moveaxis(self._frames, letters.index("T"), 0)
                with contextlib.suppress(IndexError), ignoring_warnings():
                    known["T"] = stated_axis("t", _interval_s(stored, frames), "second")
        elif stored.is_legacy:
            sizes = zip("XYZ", stored.voxel_size())
            known |= {n: stage_axis(n.lower(), size, 0) for n, size in sizes if size != 1}
        axes = [known.get(letter, Axis(is_space=False)) for letter in letters]
        names = [own.channel.name for own in channels]
        return with_channels(
            axes, self.shape, _SAMPLES if "S" in letters and "C" not in letters else names
        )

    def read(self, box: Box) -> NDArray[Any]:
        number = self._frames[tuple(part.start for part in box[: self._frames.ndim])]
        with _parsing():
            return np.reshape(self._stored.get().read_frame(int(number)), self.chunks)


def _corner(volume: Any, stage: Any, steps: NDArray[Any]) -> list[float]:
    """Along the image's x, y and z. The stage's position is that of the image's centre."""
    # The stage's y runs against that of the camera's matrix.
    turn = np.reshape(volume.cameraTransformationMatrix, (2, 2)) * [[1], [-1]]
    if volume.pixelToStageTransformationMatrix is not None:
        turn = np.reshape(volume.pixelToStageTransformationMatrix, (2, 3))[:, :2]
    lengths = np.linalg.norm(turn, axis=0)
    centre = np.linalg.pinv(turn / np.where(lengths, lengths, 1)) @ (stage.x, stage.y)
    return [*(centre - np.subtract(volume.voxelCount[:2], 1) * steps[:2] / 2), stage.z]


def _interval_s(stored: Any, frames: IntArray) -> float:
    """From the frames' own times, since a run that is as fast as possible states no period."""
    if len(frames) < 2:
        return 0
    first, second, last = (
        float(stored.frame_metadata(int(frames[i].flat[0])).channels[0].time.relativeTimeMs)
        for i in (0, 1, -1)
    )
    mean = (last - first) / (len(frames) - 1)
    return mean / 1000 if math.isclose(second - first, mean, rel_tol=_EVEN_SHARE) else 0
