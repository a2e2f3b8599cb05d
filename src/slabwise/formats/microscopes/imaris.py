"""Imaris 5.5, which is HDF5 with an array for each level, frame and channel."""

from __future__ import annotations

import datetime
import functools
import itertools
import re
from typing import Any

import numpy as np

from slabwise.formats.bases.joined import JoinedReader
from slabwise.formats.container import Container, Opened, check_level
from slabwise.formats.hdf5 import reader as hdf5
from slabwise.formats.hdf5.links import follow
from slabwise.formats.metadata.xml import naming_malformed
from slabwise.formats.microscopes.axes import stage_axis, warn_of_early_end, with_channels
from slabwise.geometry.metadata.placing import stated_axis
from slabwise.geometry.metadata.space import Axis
from slabwise.geometry.regions import Shape
from slabwise.graph.reader import ChannelDisplay, Reader
from slabwise.storage.files import File, naming_damage
from slabwise.storage.text import decoded

_EVEN_SHARE = 0.1


def open_container(file: File, key: str) -> Container:
    return hdf5.open_container(file, key)


def _texts(root: Any, key: str, name: str) -> dict[str, str]:
    """Imaris writes each attribute as an array of single characters."""
    group, found = follow(root, key, name), {}
    for field, value in () if group is None else group.attrs.items():
        is_bytes = (values := np.ravel(value)).dtype.kind == "S"
        found[field] = decoded(b"".join(values), name) if is_bytes else "".join(map(str, values))
    return found


def _count(group: Any, prefix: str) -> int:
    """How many of a group's members are numbered from 0 on."""
    names = set(group)
    return next(n for n in itertools.count() if f"{prefix} {n}" not in names)


def _member(file: File, level: str, index: Shape) -> Reader:
    return hdf5.open_dataset(file, f"{level}/TimePoint {index[0]}/Channel {index[1]}/Data")


def open_file(file: File, key: str | int | None, level: int) -> Opened:
    """A key names one of its HDF5 datasets."""
    with hdf5.reading(file) as root:
        is_image = "DataSet" in root
    if key not in (None, "", 0, "0") or not is_image:
        return hdf5.open_file(file, key, level)
    with hdf5.reading(file) as root, naming_damage(file.name), naming_malformed(file.name):
        texts = functools.partial(_texts, root, name=file.name)
        check_level(file.name, level, levels := _count(root["DataSet"], "ResolutionLevel"))
        folder = root[path := f"DataSet/ResolutionLevel {level % levels}"]
        frames, channels = _count(folder, "TimePoint"), _count(folder["TimePoint 0"], "Channel")
        if _count(folder[f"TimePoint {frames - 1}"], "Channel") < channels:
            warn_of_early_end(file.name, "t", frames - 1, frames)
            frames -= 1
        sizes, image = texts(f"{path}/TimePoint 0/Channel 0"), texts("DataSetInfo/Image")
        shape = tuple(int(sizes[f"ImageSize{name}"]) for name in "ZYX")
        axes = [
            stated_axis("t", _interval_s(texts("DataSetInfo/TimeInfo"), frames), "s"),
            Axis("c"),
        ]
        for number, name, length in zip((2, 1, 0), "zyx", shape):
            # The extent runs between the outer edges of the voxels.
            low, high = (float(image.get(f"Ext{end}{number}", 0)) for end in ("Min", "Max"))
            step = (high - low) / length
            axes.append(stage_axis(name, step, low + step / 2, image.get("Unit") or "um"))
        about = [texts(f"DataSetInfo/Channel {number}") for number in range(channels)]
    member = functools.partial(_member, file, path)
    reader = JoinedReader([file], "Imaris", member, (frames, channels), shape)
    reader.channel_axis, reader.channel_displays = 1, tuple(map(_display, about))
    names = [own.get("Name", "").replace("(name not specified)", "") for own in about]
    return reader, with_channels(axes, reader.shape, names)


def _interval_s(times: dict[str, str], frames: int) -> float:
    """0 unless the frames are evenly spaced."""
    try:
        stamps = [
            datetime.datetime.fromisoformat(times[f"TimePoint{n + 1}"]) for n in range(frames)
        ]
    except (KeyError, ValueError):
        return 0
    gaps = [(later - earlier).total_seconds() for earlier, later in itertools.pairwise(stamps)]
    return float(np.mean(gaps)) if gaps and np.allclose(gaps, np.mean(gaps), _EVEN_SHARE) else 0


def _display(channel: dict[str, str]) -> ChannelDisplay:
    shares = [min(float(text), 1) for text in re.findall(r"\d+\.?\d*", channel.get("Color", ""))]
    is_stated = len(shares) == 3 and any(shares)
    return ChannelDisplay(bytes(round(255 * own) for own in shares).hex() if is_stated else None)
