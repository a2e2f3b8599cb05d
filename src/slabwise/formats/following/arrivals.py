"""Waits for a source to appear, and then counts its whole frames."""

from __future__ import annotations

import os
import time
from collections.abc import Hashable

from slabwise.formats import kinds
from slabwise.formats.container import KeyNeeded, Opened
from slabwise.formats.following.folders import FolderFrames
from slabwise.formats.following.stores import StoredFrames
from slabwise.formats.paths import Key
from slabwise.formats.stacks import listing
from slabwise.formats.zarr.documents import is_zarr_folder, split_at_root
from slabwise.geometry.messages.warning import warning_once
from slabwise.geometry.tuning import tuning
from slabwise.storage.locations import (
    PathLike,
    StorageOptions,
    as_text,
    existing_part,
    is_url,
    named_path,
)


class Arrivals:
    """A source that grows along its first axis. Each `look` brings `count` up to date."""

    def __init__(self, source: PathLike, key: Key, options: StorageOptions = None) -> None:
        self._source = as_text(source) if is_url(source) else named_path(source)
        self._key, self._options = key, options
        self._frames: FolderFrames | StoredFrames | None = None
        self._failing_since: float | None = None
        self._warned: set[Hashable] = set()
        if not is_url(source) and listing.has_fields(self._missing_part()):
            raise ValueError(
                f"{self._source} cannot be followed, since each frame must be one file; give a "
                "folder, or a glob such as '*_ch0.tif'"
            )

    def _missing_part(self) -> str:
        return self._source.removeprefix(existing_part(self._source))

    @property
    def count(self) -> int:
        """How many frames, from the first on, are known to be whole."""
        return self._frames.count if self._frames else 0

    @property
    def is_settling(self) -> bool:
        """Whether the next frame is there, and only has to stay unchanged a little longer."""
        return isinstance(self._frames, FolderFrames) and self._frames.is_settling

    def look(self, is_last: bool = False) -> None:
        """Counts the whole frames again. A look that `is_last` assumes that the writer has stopped.

        Earlier looks ignore errors for a while, since a writer may not have made its store yet, or
        be in the middle of writing its metadata.
        """
        try:
            with warning_once(self._warned):
                self._frames = self._frames or self._find()
                if self._frames:
                    self._frames.look(is_last)
                elif is_last and not os.path.isdir(self._source):
                    raise FileNotFoundError(f"{self._source} does not exist")
        except KeyNeeded:
            raise
        except (OSError, ValueError, KeyError) as error:
            self._failing_since = since = self._failing_since or time.monotonic()
            is_awaited = isinstance(error, FileNotFoundError | KeyError) and not self.count
            if is_last or not (is_awaited or time.monotonic() - since < tuning.follow_patience_s):
                raise
        else:
            self._failing_since = None

    def _find(self) -> FolderFrames | StoredFrames | None:
        """None until the source holds enough to tell a store from a folder of files."""
        path, stored = self._source, StoredFrames(self._source, self._key, self._options)
        if is_url(path) or os.path.isfile(existing_part(path)):
            return stored
        if listing.is_template(self._missing_part()):
            return FolderFrames(path, self._key)
        if not os.path.isdir(path):
            return None
        if is_zarr_folder(split_at_root(path)[0]):
            return stored
        names = listing.visible(os.listdir(path))
        has_tiffs = any(kinds.kind_by_name(name) is kinds.TIFF for name in names)
        return FolderFrames(path, self._key) if has_tiffs else None

    def frame(self, number: int) -> tuple[Opened, int | None]:
        """An array that holds a whole frame, and the frame's index if it holds others too."""
        assert self._frames
        with warning_once(self._warned):
            return self._frames.frame(number)

    def all_frames(self, level: int = 0) -> Opened:
        """An array that begins with the whole frames. Others may follow them."""
        assert self._frames
        with warning_once(self._warned):
            return self._frames.all_frames(level)

    def warn_of_rest(self) -> None:
        if self._frames:
            self._frames.warn_of_rest()
