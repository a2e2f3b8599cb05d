"""What the readers of single files share."""

from __future__ import annotations

from typing import Any

import numpy as np

from slabwise.geometry.grids import Grid
from slabwise.graph.reader import Reader
from slabwise.storage.files import File


class FileReader(Reader):
    """A reader of files that must stay as they were when it was made."""

    notices_changes = True

    def __init__(self, files: list[File], dtype: np.dtype[Any], grid: Grid, format: str) -> None:
        super().__init__(files[0].name, dtype, grid)
        self.files, self.format = list(dict.fromkeys(files)), format
        self.paths = tuple(file.guarded_path for file in self.files)
        self.concurrency = files[0].concurrency

    def has_changed(self) -> bool:
        # The other files are checked as they are read, if they are local.
        self.files[0].check()
        return False

    def usage(self) -> tuple[int, int]:
        return len(self.files), sum(file.size for file in self.files)
