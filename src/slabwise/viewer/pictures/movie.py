"""The public `save_movie`."""

from __future__ import annotations

import contextlib
import math
import os
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
from PIL import Image

from slabwise.array.migration_hints import explaining_keywords
from slabwise.geometry.metadata.space import Axis
from slabwise.geometry.metadata.units import seconds_in, symbol
from slabwise.runtime.extras import require
from slabwise.runtime.progress import Progress, quietly
from slabwise.storage.locations import PathLike, local_path
from slabwise.storage.staging import drafted
from slabwise.viewer.pictures.snapshot import Sheets

MAX_GIF_PIXELS = 2**28
"""Pillow holds all the frames of a GIF in memory."""
_FASTEST_FPS = {".mp4": 240, ".gif": 50}
_MP4_QUALITY = 8
_COMMENT = "Drawn by slabwise"
"""Marks a movie that a later one may replace."""
_MP4_TAGS_BYTES = 256


@explaining_keywords
def save_movie(
    a: Any,
    path: PathLike,
    *,
    along: str = "t",
    fps: float = 10,
    labels: Any = None,
    at: Mapping[str, int] | None = None,
    projection: bool = False,
    limits: tuple[float, float] | None = None,
    size: int = 512,
    overwrite: bool = False,
) -> str:
    """Draws a plane for each position `along` an axis, as an mp4 or a GIF, and returns its path.

    Each frame has a scale bar and a time stamp. All share one contrast, from the first, the middle
    and the last frame. The other arguments are those of `snapshot`. An mp4 needs the extra `video`.
    An earlier movie by this function is replaced, and another file only with `overwrite`.

    >>> import numpy as np, slabwise as sw
    >>> movie = sw.asarray(np.arange(3 * 64).reshape(3, 8, 8), axes="tyx", spacing=(30, 1, 1))
    >>> _ = sw.save_movie(movie.with_meta(units=("s", "um", "um")), "cells.gif")
    """
    target = local_path(path)
    if (suffix := os.path.splitext(target)[1].lower()) not in _FASTEST_FPS:
        raise ValueError(f"a movie is an mp4 or a GIF, so {target} must end in .mp4 or .gif")
    if not 0 < fps <= _FASTEST_FPS[suffix]:
        raise ValueError(f"fps must be above 0 and at most {_FASTEST_FPS[suffix]}, not {fps}")
    is_mp4 = suffix == ".mp4"
    sheets = Sheets(a, labels, at, projection, limits, size)
    sheets.check_target(target, overwrite, "movie", _is_our_mp4 if is_mp4 else _is_our_gif)
    name, frame = sheets.axis_name(along), sheets.frame
    if name not in frame.names[:-2] or (projection and name in frame.spatial):
        raise ValueError(
            f"a movie cannot go along {along!r}; the axes are {', '.join(frame.names)}, of which "
            "the last two are drawn, and a projection takes up the other one in space"
        )
    count = frame.lengths[name]
    with quietly():
        sheets.fix_limits([{name: index} for index in {0, count // 2, count - 1}])

    def pictures() -> Iterator[Image.Image]:
        for index in range(count):
            with quietly():
                picture = sheets.draw({name: index}, _stamp(frame.axes[name], index, count))
            yield picture
            progress.update((index + 1) / count)

    with drafted(target) as draft, Progress("drawing", 3 * count * size**2) as progress:
        (_write_mp4 if is_mp4 else _write_gif)(draft, pictures(), count, fps)
    return target


def _stamp(axis: Axis, index: int, count: int) -> str:
    """
    >>> _stamp(Axis("t", 90, unit="second"), 41, 100), _stamp(Axis("t", 0.25, unit="second"), 3, 9)
    ('1:01:30', '0.75 s')
    """
    step = abs(axis.spacing)
    digits = next((n for n in range(6) if math.isclose(round(step, n), step, rel_tol=0.01)), 6)
    seconds = seconds_in(axis.unit) or 0
    is_whole = step * seconds >= 10 or float(step * seconds).is_integer()
    if is_whole and count * step * seconds > 120:
        minutes, rest = divmod(round(index * step * seconds), 60)
        return f"{minutes // 60}:{minutes % 60:02}:{rest:02}"
    if not axis.unit:
        return f"{axis.name} = {index}"
    lead = "" if seconds else f"{axis.name} = "
    return f"{lead}{index * step:.{digits}f} {symbol(axis.unit) or axis.unit}"


def _is_our_gif(path: str) -> bool:
    with contextlib.suppress(OSError), Image.open(path) as old:
        return old.info.get("comment") == _COMMENT.encode()
    return False


def _is_our_mp4(path: str) -> bool:
    """An mp4 is a series of boxes that begin with their size. Our second one ends with the tags."""
    with contextlib.suppress(OSError), open(path, "rb") as file:
        second = file.seek(int.from_bytes(file.read(4)))
        file.seek(max(second + int.from_bytes(file.read(4)) - _MP4_TAGS_BYTES, 0))
        return _COMMENT.encode() in file.read(_MP4_TAGS_BYTES)
    return False


def _write_gif(path: str, pictures: Iterator[Image.Image], count: int, fps: float) -> None:
    first = next(pictures)
    if count * first.width * first.height > MAX_GIF_PIXELS:
        raise ValueError(
            f"{count:,} frames of {first.size} pass the limit of {MAX_GIF_PIXELS:,} pixels in a "
            "GIF; take fewer or smaller frames, or save an mp4"
        )
    first.save(
        path,
        "GIF",
        save_all=True,
        append_images=pictures,
        duration=1000 / fps,
        loop=0,
        comment=_COMMENT,
    )


def _write_mp4(path: str, pictures: Iterator[Image.Image], count: int, fps: float) -> None:
    ffmpeg = require("imageio_ffmpeg", "video", "saving an mp4")
    first = next(pictures)
    # H.264 needs even sides. Padding keeps the scale bar true, where stretching would not.
    more = ["-vf", "pad=ceil(iw/2)*2:ceil(ih/2)*2", "-movflags", "+faststart", "-f", "mp4"]
    more += ["-metadata", f"comment={_COMMENT}"]
    settings = {"quality": _MP4_QUALITY, "macro_block_size": 1, "output_params": more}
    with contextlib.closing(ffmpeg.write_frames(path, first.size, fps=fps, **settings)) as writer:
        writer.send(None)
        writer.send(np.asarray(first))
        for picture in pictures:
            writer.send(np.asarray(picture))
    # The library does not report a failure of ffmpeg's at the end, as on a full disk.
    with contextlib.suppress(RuntimeError):
        if ffmpeg.count_frames_and_secs(path)[0] == count:
            return
    raise OSError("ffmpeg did not write all of the frames")
