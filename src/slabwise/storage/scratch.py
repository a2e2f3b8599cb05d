"""Temporary folders that go when nothing needs them any more."""

from __future__ import annotations

import contextlib
import itertools
import os
import shutil
import tempfile
import weakref
from collections.abc import Iterator
from typing import Any

from slabwise.geometry.remedies import spelled
from slabwise.runtime.options import setting


class ScratchFolder:
    """Removed by `remove`, when the last reference dies, or at exit; only by its own process."""

    def __init__(self) -> None:
        parent = setting("scratch")
        os.makedirs(parent, exist_ok=True)
        self.path = tempfile.mkdtemp(prefix="slabwise-", dir=parent)
        self.remove = weakref.finalize(self, _remove, self.path, os.getpid())

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy in another process is only the path, and owns nothing."""
        return str, (self.path,)

    def __deepcopy__(self, memo: object) -> ScratchFolder:
        return self


class Scratch:
    """Names for one job's temporary files. No folder is made until a name is needed."""

    def __init__(self) -> None:
        self._folder: ScratchFolder | None = None
        self._numbers = itertools.count()

    def new_path(self) -> str:
        self._folder = self._folder or ScratchFolder()
        return os.path.join(self._folder.path, str(next(self._numbers)))

    def close(self) -> None:
        if self._folder:
            self._folder.remove()


def _remove(path: str, owner: int) -> None:
    if os.getpid() == owner:
        shutil.rmtree(path, ignore_errors=True)


@contextlib.contextmanager
def naming_scratch_failures() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise OSError(
            error.errno,
            f"cannot write to scratch space: {error.strerror}; choose a folder with more room "
            f"with {spelled('scratch')}, or raise {spelled('memory')}",
        ) from None
