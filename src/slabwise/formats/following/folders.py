"""The frames of a folder that TIFF files arrive in, one for each frame.

A TIFF file does not say that it is finished, and opens as soon as its first page is written. So a
file counts once it opens, is like the first, and has stayed unchanged for a moment.
"""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Hashable

from slabwise.formats import kinds
from slabwise.formats.container import Opened
from slabwise.formats.paths import Key, open_member, open_path
from slabwise.formats.stacks import listing
from slabwise.formats.tiff.pages import PageReader
from slabwise.geometry.messages.warning import ignoring_warnings, warn
from slabwise.geometry.tuning import tuning
from slabwise.graph.reader import Reader
from slabwise.storage.files import stamp_of


class FolderFrames:
    """Counts the whole TIFF files of `source`, which is a folder or a glob."""

    def __init__(self, source: str, key: Key) -> None:
        self._source, self._key = source, key
        self._paths: list[str] = []
        self._first: Reader | None = None
        self._seen: tuple[str, Hashable, float] | None = None
        """The next file, its stamp, and since when it has had that."""
        self._problem, self.is_settling = "", False

    @property
    def count(self) -> int:
        return len(self._paths)

    def _listed(self) -> list[str]:
        if not os.path.isdir(self._source):
            with contextlib.suppress(FileNotFoundError):
                return listing.expand(self._source).paths
            return []
        names = listing.visible(os.listdir(self._source))
        return [os.path.join(self._source, n) for n in names if kinds.kind_by_name(n) is kinds.TIFF]

    def look(self, is_last: bool) -> None:
        known = set(self._paths)
        waiting = [path for path in self._listed() if path not in known]
        self._problem, self.is_settling = "", False
        if (
            waiting
            and known
            and listing.natural_order(waiting[0]) < listing.natural_order(self._paths[-1])
        ):
            raise OSError(
                f"{waiting[0]} has arrived after {self._paths[-1]}, so the frames would be out of "
                "order; the files must arrive in the order of their names"
            )
        for path in waiting:
            if not self._is_whole(path, has_later=path != waiting[-1]):
                break
            self._paths.append(path)

    def _unchanged_s(self, path: str) -> float:
        """The file's own time may come from another clock, so it counts only if it is long ago."""
        stamp, now = stamp_of(path), time.monotonic()
        if self._seen is None or self._seen[:2] != (path, stamp):
            self._seen = path, stamp, now
        age_s = time.time() - os.stat(path).st_ctime
        return max(now - self._seen[2], age_s if age_s > tuning.follow_patience_s else 0)

    def _is_whole(self, path: str, has_later: bool) -> bool:
        """A later file shows that the writer has gone on."""
        unchanged_s = self._unchanged_s(path)
        try:
            with ignoring_warnings():
                self._check(reader := open_member(path, self._key)[0], path)
        except (OSError, ValueError) as error:
            if has_later and unchanged_s > tuning.follow_patience_s:
                raise
            self._problem = str(error)
            return False
        if self._first is None:
            needed_s = tuning.follow_settling_s * (0.25 if has_later else 2)
        else:
            needed_s = 0 if has_later else tuning.follow_settling_s
        if self._unchanged_s(path) < needed_s:
            self.is_settling = True
            return False
        self._first = self._first or reader
        return True

    def _check(self, reader: Reader, path: str) -> None:
        first = self._first or reader
        if (reader.shape, reader.dtype) != (first.shape, first.dtype):
            raise ValueError(
                f"{path} holds {reader.dtype} of the shape {reader.shape}, and the first frame "
                f"{first.dtype} of {first.shape}"
            )
        if isinstance(reader, PageReader) and reader.has_unwritten_page:
            raise ValueError(f"{path} has a page whose values are not written")

    def frame(self, number: int) -> tuple[Opened, None]:
        return open_member(self._paths[number], self._key), None

    def all_frames(self, level: int) -> Opened:
        return open_path(self._paths, self._key, level)

    def warn_of_rest(self) -> None:
        if self._problem:
            warn(f"the last file is left out, as it seems to be half written: {self._problem}")
